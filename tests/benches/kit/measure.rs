//! The cost of a command or of a request.
//!
//! The kernel reports CPU time in steps of 10 ms, so a short job is repeated until that no longer matters.

use std::{
    fs::{self, File},
    io::{self, Seek},
    process::{Command, Stdio},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use witgate_tests::Usage;

const ENOUGH_CPU: Duration = Duration::from_millis(500);
const MOST_ROUNDS: usize = 200;

/// What one job took. A zero stands for what was not measured.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cost {
    pub(crate) cpu: Duration,
    /// The median on the clock.
    pub(crate) time: Duration,
    /// The 99th percentile, where there are enough samples for one.
    pub(crate) tail: Duration,
    /// The most resident bytes.
    pub(crate) peak: u64,
}

impl Cost {
    pub(crate) fn of_time(time: Duration) -> Self {
        Self { time, ..Self::default() }
    }

    /// `cpu` is that of all the samples together.
    pub(crate) fn of_samples(mut times: Vec<Duration>, cpu: Duration, peak: u64) -> Self {
        times.sort_unstable();
        let count = times.len();
        let tail = if count < 100 { Duration::ZERO } else { times[count * 99 / 100] };
        Self { cpu: cpu.div_f64(count as f64), time: times[count / 2], tail, peak }
    }
}

/// The cost of one of `inputs` to the server whose `usage` is given, and the answers to all. The first tenth warm it up.
pub(crate) async fn requests<I, A>(
    usage: impl Fn() -> Usage,
    clients: usize,
    inputs: &[I],
    ask: impl AsyncFn(&I) -> Result<A>,
) -> Result<(Cost, Vec<A>)> {
    let timed = async |(number, input): (usize, &I)| {
        let start = Instant::now();
        anyhow::Ok((number, ask(input).await?, start.elapsed()))
    };
    let round = async |count: usize| {
        let asked = stream::iter(inputs.iter().enumerate().take(count)).map(&timed);
        asked.buffer_unordered(clients).try_collect::<Vec<_>>().await
    };
    round(inputs.len().div_ceil(10).max(clients)).await?;
    let (before, mut times, mut answers) = (usage().cpu, Vec::new(), Vec::new());
    for _ in 0..MOST_ROUNDS {
        answers = round(inputs.len()).await?;
        times.extend(answers.iter().map(|(_, _, time)| *time));
        if usage().cpu - before >= ENOUGH_CPU {
            break;
        }
    }
    let after = usage();
    answers.sort_by_key(|(number, ..)| *number);
    let answers = answers.into_iter().map(|(_, answer, _)| answer).collect();
    Ok((Cost::of_samples(times, after.cpu - before, after.peak_memory), answers))
}

/// The cost of one run of `command`, which must exit with `code`, and what it prints. A first run warms the caches.
pub(crate) fn command(mut command: Command, code: i32) -> Result<(Cost, String)> {
    let first = run(&mut command, code)?;
    let (before, mut times, mut peak) = (cpu_of_children(), Vec::new(), 0);
    while times.len() < MOST_ROUNDS && cpu_of_children() - before < ENOUGH_CPU {
        let Run { time, peak: peak_of_run, .. } = run(&mut command, code)?;
        times.push(time);
        peak = peak.max(peak_of_run);
    }
    Ok((Cost::of_samples(times, cpu_of_children() - before, peak), read(first.printed)?))
}

struct Run {
    time: Duration,
    peak: u64,
    printed: File,
}

/// The peak is sampled, because the one that the kernel reports at the end starts from this process's own.
fn run(command: &mut Command, code: i32) -> Result<Run> {
    let (printed, errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
    command.stdin(Stdio::null()).stdout(printed.try_clone()?).stderr(errors.try_clone()?);
    let (start, has_ended) = (Instant::now(), AtomicBool::new(false));
    let mut child = command.spawn().with_context(|| format!("cannot run {command:?}"))?;
    let process = child.id();
    let (status, time, peak) = thread::scope(|scope| {
        let sampler = scope.spawn(|| {
            let mut peak = 0;
            while !has_ended.load(Ordering::Relaxed) {
                thread::sleep(Duration::from_millis(1));
                peak = peak_of(process).unwrap_or(peak);
            }
            peak
        });
        let (status, time) = (child.wait(), start.elapsed());
        has_ended.store(true, Ordering::Relaxed);
        (status, time, sampler.join().expect("sampling does not panic"))
    });
    let status = status?;
    ensure!(status.code() == Some(code), "{command:?} ended with {status}: {}", read(errors)?);
    Ok(Run { time, peak, printed })
}

fn read(mut file: File) -> io::Result<String> {
    file.rewind()?;
    io::read_to_string(file)
}

/// None once the process has ended.
fn peak_of(process: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    Some(status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

fn cpu_of_children() -> Duration {
    Usage::of(std::process::id()).cpu_of_children
}
