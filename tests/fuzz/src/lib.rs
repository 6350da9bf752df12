//! Seeded fuzzing, for the tests of the host and the engines alike.
//!
//! A target is a test in a module named `fuzz` that calls [`run`]. It tries the same few cases every time, unless the
//! environment says otherwise:
//!
//! - `WITGATE_FUZZ_SECONDS`: each target goes on for this long, and reports its count.
//! - `WITGATE_FUZZ_SEED`: picks other cases.
//! - `WITGATE_FUZZ_TRACE`: prints each case first, for a crash that cannot be caught, such as a stack overflow.

mod case;
mod random;

use std::{
    cell::RefCell,
    collections::BTreeMap,
    env,
    io::{self, Write},
    panic::{self, AssertUnwindSafe},
    sync::{Mutex, Once, PoisonError, mpsc},
    thread,
    time::{Duration, Instant},
};

pub use case::Case;
pub use random::Random;

/// One case that takes this long has hung, however busy the machine is.
const PATIENCE: Duration = Duration::from_secs(60);
/// Unoptimised frames are many times the size of the real ones.
const STACK: usize = 32 << 20;
/// Attempts to make one failing case simpler.
const SHRINKS: usize = 3_000;

/// Checks `cases` generated cases. `check` panics on a fault, and says whether the code under test accepted the case: a
/// target whose cases are all refused tests little, and fails.
pub fn run<C: Case>(
    name: &str,
    cases: usize,
    generate: impl FnMut(&mut Random) -> C + Send,
    check: impl Fn(&C) -> bool + Send,
) {
    let (current, (running, ended)) = (&Mutex::new(None), mpsc::channel::<()>());
    let lock = move || current.lock().unwrap_or_else(PoisonError::into_inner);
    let watched = move |case: &C| {
        *lock() = Some((Instant::now(), case.clone()));
        attempt(|| check(case))
    };
    thread::scope(|scope| {
        let work = move || {
            let _running = running;
            explore(name, cases, generate, watched);
        };
        let worker = thread::Builder::new().stack_size(STACK).spawn_scoped(scope, work).expect("a thread");
        while ended.recv_timeout(Duration::from_secs(1)) == Err(mpsc::RecvTimeoutError::Timeout) {
            if let Some((_, case)) = lock().as_ref().filter(|(start, _)| start.elapsed() > PATIENCE) {
                say(format_args!("fuzz {name}: hung on {}", case.show()));
                std::process::exit(101);
            }
        }
        worker.join().unwrap_or_else(|cause| panic::resume_unwind(cause));
    });
}

/// The seed that the environment asks for.
pub fn seed() -> u64 {
    setting("WITGATE_FUZZ_SEED").unwrap_or(1)
}

/// How long the environment asks each target to go on.
pub fn length() -> Option<Duration> {
    setting("WITGATE_FUZZ_SECONDS").map(Duration::from_secs)
}

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// Where a check panicked, and what it said.
type Panic = (String, String);

fn explore<C: Case>(
    name: &str,
    cases: usize,
    mut generate: impl FnMut(&mut Random) -> C,
    check: impl Fn(&C) -> Result<bool, Panic>,
) {
    let (length, traces) = (length(), env::var_os("WITGATE_FUZZ_TRACE").is_some());
    let (mut random, start) = (Random::new(seed()), Instant::now());
    let (mut tried, mut accepted, mut failures) = (0, 0, BTreeMap::new());
    while tried < cases || length.is_some_and(|length| start.elapsed() < length) {
        let case = generate(&mut random);
        if traces {
            say(format_args!("{}", case.show()));
        }
        tried += 1;
        match check(&case) {
            Ok(was_accepted) => accepted += usize::from(was_accepted),
            Err((place, message)) => {
                failures.entry(place.clone()).or_insert_with(|| shrink(case, (place, message), &check));
            }
        }
    }
    if length.is_some() {
        say(format_args!("fuzz {name}: {tried} cases, {accepted} accepted, seed {}", seed()));
    }
    let failures: Vec<String> = failures.into_values().collect();
    assert!(failures.is_empty(), "fuzz {name}, seed {}:\n{}", seed(), failures.join("\n"));
    assert!(accepted * 50 >= tried, "fuzz {name}: only {accepted} of {tried} cases were accepted");
}

/// Describes the simplest case found that panics in the same place.
fn shrink<C: Case>(mut case: C, (place, mut message): Panic, check: impl Fn(&C) -> Result<bool, Panic>) -> String {
    let mut attempts = 0..SHRINKS;
    let still_fails =
        |simpler: C| check(&simpler).err().filter(|(at, _)| *at == place).map(|(_, message)| (simpler, message));
    loop {
        let found = case.simpler().zip(&mut attempts).find_map(|(simpler, _)| still_fails(simpler));
        let Some(found) = found else { break };
        (case, message) = found;
    }
    format!("{place}: {message:.2000}\n  on {}", case.show())
}

/// Catches a panic of `work` without printing it.
fn attempt<T>(work: impl FnOnce() -> T) -> Result<T, Panic> {
    thread_local!(static CAUGHT: RefCell<Option<Panic>> = const { RefCell::new(None) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            CAUGHT.with_borrow_mut(|caught| match (caught, panic.location()) {
                (Some(caught), Some(place)) => {
                    *caught = (place.to_string(), panic.payload_as_str().unwrap_or("").into())
                }
                _ => usual(panic),
            });
        }));
    });
    CAUGHT.set(Some(Panic::default()));
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    let caught = CAUGHT.take().unwrap_or_default();
    result.map_err(|_| caught)
}

/// Past the test harness, which shows nothing of a test that passes or is cut short.
fn say(line: std::fmt::Arguments) {
    _ = writeln!(io::stderr(), "{line}");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic = "holds a b\n  on \"b\""]
    fn a_failing_case_is_reported_in_its_simplest_form() {
        let check = |text: &String| {
            assert!(!text.contains('b'), "holds a b");
            true
        };
        run("letters", 100, |random| random.soup(30, "a a a b c"), check);
    }

    #[test]
    #[should_panic = "only 0 of"]
    fn a_target_that_accepts_nothing_fails() {
        run("refusals", 10, |random| random.json(2), |_| false);
    }
}
