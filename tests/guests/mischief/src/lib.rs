//! The ways in which test guests misbehave. The `misbehave` guests export these functions.
//!
//! Each [`Mode`] gives messages. A policy denies with them. A template puts them, one a line, in `data.messages` of a
//! ConfigMap named `misbehave`.

mod probe;

use std::{hint::black_box, mem::MaybeUninit};

use wasip2::{cli::stderr::get_stderr, clocks::monotonic_clock};
use witgate_sdk::{Cluster, prelude::*};

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Mode {
    #[default]
    Allow,
    /// Gives `message`.
    Deny,
    /// Gives its input.
    Echo,
    /// Returns `message` as an error.
    Fail,
    Trap,
    /// Panics with `message`.
    Panic,
    Exit,
    /// Writes `message` to standard output.
    Print,
    /// Loops `amount` times.
    Spin,
    /// Polls until the clock has moved by an hour.
    Sleep,
    /// Polls once for an hour.
    Nap,
    /// Fills `amount` MiB.
    Grow,
    /// Calls itself `amount` deep, which fills the machine's stack.
    Recurse,
    /// The same with large frames, which fill the stack in linear memory first.
    RecurseWide,
    /// Gives a message of `amount` bytes, by default 16 MiB.
    FloodOutput,
    /// Logs `amount` lines of 100 bytes.
    FloodLog,
    /// Opens `amount` streams and closes none.
    Hoard,
    /// Asks for `amount` ConfigMaps, one a round.
    EndlessLookups,
    /// Asks for `amount` ConfigMaps in one round, by default 1,000.
    ManyLookups,
    /// Makes `queries` in one round, and gives what each found as a JSON array.
    Lookup,
    /// Gives a JSON object of the clocks, a random number, and how often this instance has been called.
    Report,
    /// Tries every WASI function that can be reached, and gives a JSON object of what it got.
    Probe,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Query {
    api_version: String,
    kind: String,
    namespace: Option<String>,
    name: Option<String>,
    label_selector: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Parameters {
    #[serde(default)]
    mode: Mode,
    /// Without one, most modes never stop.
    amount: Option<usize>,
    message: Option<String>,
    /// A line to log first, in any mode.
    log: Option<String>,
    #[serde(default)]
    queries: Vec<Query>,
    /// What a policy returns as its patch, unchecked, in any mode.
    patch: Option<Value>,
    /// What a template renders besides its messages, unchecked, in any mode.
    #[serde(default)]
    objects: Vec<Value>,
}

pub fn about() -> About {
    About::new("Misbehaves on request").reads("*", "*")
}

pub fn review(request: &Request, parameters: Parameters) -> Result<Verdict> {
    let verdict = Verdict::from_iter(act(&parameters, request.cluster(), || request.whole())?);
    Ok(match parameters.patch {
        Some(patch) => verdict.with_patch(patch),
        None => verdict,
    })
}

pub fn render(subject: &Subject, parameters: Parameters) -> Result<Vec<Value>> {
    let messages = act(&parameters, subject.cluster(), || subject.object())?;
    let mut objects = parameters.objects;
    if !messages.is_empty() {
        let data = json!({"messages": messages.join("\n")});
        objects.push(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "misbehave"}, "data": data}));
    }
    Ok(objects)
}

fn act(parameters: &Parameters, cluster: &Cluster, input: impl Fn() -> Result<Value>) -> Result<Vec<String>> {
    const HOUR: u64 = 3600 * 1_000_000_000;
    let message = parameters.message.as_deref().unwrap_or("misbehaving on request");
    let times = || (0..).take_while(|count| parameters.amount.is_none_or(|amount| *count < amount as u64));
    let config_map = |index: u64| cluster.get::<Value>(("v1", "ConfigMap"), &format!("lookup-{index}"));
    if let Some(line) = &parameters.log {
        log!("{line}");
    }
    match parameters.mode {
        Mode::Allow => {}
        Mode::Deny => return Ok(vec![message.to_owned()]),
        Mode::Echo => return Ok(vec![input()?.to_string()]),
        Mode::Fail => return Err(message.into()),
        Mode::Trap => std::process::abort(),
        Mode::Panic => panic!("{message}"),
        Mode::Exit => wasip2::cli::exit::exit(Ok(())),
        Mode::Print => wasip2::cli::stdout::get_stdout().blocking_write_and_flush(message.as_bytes())?,
        Mode::Spin => times().for_each(|count| _ = black_box(count)),
        Mode::Sleep => {
            let until = monotonic_clock::now() + HOUR;
            while monotonic_clock::now() < until {
                wasip2::io::poll::poll(&[&monotonic_clock::subscribe_instant(until)]);
            }
        }
        Mode::Nap => monotonic_clock::subscribe_duration(HOUR).block(),
        Mode::Grow => times().for_each(|_| _ = black_box(vec![1_u8; 1 << 20].leak())),
        Mode::Recurse => _ = black_box(recurse(parameters.amount.unwrap_or(usize::MAX))),
        Mode::RecurseWide => recurse_wide(parameters.amount.unwrap_or(usize::MAX)),
        Mode::FloodOutput => return Ok(vec!["x".repeat(parameters.amount.unwrap_or(16 << 20))]),
        Mode::FloodLog => times().for_each(|count| log!("{count:099}")),
        Mode::Hoard => times().for_each(|_| std::mem::forget(get_stderr())),
        Mode::EndlessLookups => times().try_for_each(|index| config_map(index).map(drop))?,
        Mode::ManyLookups => (0..parameters.amount.unwrap_or(1000) as u64).for_each(|index| _ = config_map(index)),
        Mode::Lookup => {
            let found: Vec<_> = parameters.queries.iter().map(|query| look_up(cluster, query)).collect();
            return found.into_iter().map(|objects| Ok(json!(objects?).to_string())).collect();
        }
        Mode::Report => return Ok(vec![probe::report().to_string()]),
        Mode::Probe => return Ok(vec![probe::everything().to_string()]),
    }
    Ok(Vec::new())
}

fn look_up(cluster: &Cluster, query: &Query) -> Result<Vec<Value>> {
    let mut lookup = Lookup::new(&query.api_version, &query.kind);
    if let Some(namespace) = &query.namespace {
        lookup = lookup.namespace(namespace);
    }
    if let Some(selector) = &query.label_selector {
        lookup = lookup.selector(selector);
    }
    match &query.name {
        Some(name) => Ok(cluster.get(lookup, name)?.into_iter().collect()),
        None => cluster.list(lookup),
    }
}

/// Work after the call keeps it from becoming a loop.
#[inline(never)]
fn recurse(depth: usize) -> usize {
    if depth == 0 { 1 } else { recurse(depth - 1).rotate_left(5) ^ depth }
}

#[inline(never)]
fn recurse_wide(depth: usize) {
    let mut frame = MaybeUninit::<[u8; 4096]>::uninit();
    black_box(&mut frame);
    if depth > 0 {
        recurse_wide(depth - 1);
    }
    black_box(&mut frame);
}
