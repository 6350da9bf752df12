//! Compiles an untrusted component in a child process, where a compiler that runs away or crashes harms nobody.
//!
//! The child takes its limits from an environment variable and the component on standard input. It writes machine
//! code to standard output, or a reason to standard error, and its exit status tells which.

use std::{
    env, fs,
    io::{self, Read, Write},
    os::unix::process::ExitStatusExt,
    process::{self, Child, Command, ExitCode, ExitStatus, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use rustix::{
    process::{Resource, Rlimit, Signal, getrlimit, setrlimit},
    time::ClockId,
};
use serde::{Deserialize, Serialize};
use witgate_limits::{Limit, Limits};

use crate::{LoadError, Sandbox, call::cpu_clock, codegen::Layout, error::excerpt};

const JOB_VARIABLE: &str = "WITGATE_COMPILE_JOB";

const EXIT_INVALID: u8 = 65;
const EXIT_OUT_OF_TIME: u8 = 66;
const EXIT_OUT_OF_MEMORY: u8 = 67;
const EXIT_PANIC: u8 = 101;
/// What a process brings on itself. Any other signal came from outside, as when the node is short of memory.
const CRASHES: [Signal; 5] = [Signal::ABORT, Signal::FPE, Signal::ILL, Signal::SEGV, Signal::TRAP];

/// No larger component compiles with [`Effort::Brief`].
const BRIEF_BYTES: usize = 4 << 20;

/// How much a compilation may take before it breaches `compile-time` or `compile-memory`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    /// A 24th of the time and a quarter of the memory, which is ample for a policy in Rust.
    Brief,
    Full,
}

#[derive(Serialize, Deserialize)]
struct Job {
    cpu_time: Duration,
    memory: u64,
    layout: Layout,
}

pub(crate) fn compile(sandbox: &Sandbox, effort: Effort, component: &[u8]) -> Result<Vec<u8>, LoadError> {
    let limits = sandbox.limits();
    let (cpu_time, memory) = match effort {
        Effort::Brief if component.len() > BRIEF_BYTES => return Err(limits.breach(Limit::CompileTime).into()),
        Effort::Brief => (limits.compile_time / 24, limits.compile_memory.0 / 4),
        Effort::Full => (limits.compile_time, limits.compile_memory.0),
    };
    let job = Job { cpu_time, memory: memory as u64, layout: sandbox.0.layout };
    let (program, arguments) =
        sandbox.0.config.compiler.split_first().ok_or_else(|| LoadError::host("no compiler is set"))?;
    let failed = |error| LoadError::host(format_args!("cannot run the compiler {}: {error}", program.display()));
    let mut child = Command::new(program)
        .args(arguments)
        .env(JOB_VARIABLE, serde_json::to_string(&job).map_err(LoadError::host)?)
        .env("RUST_BACKTRACE", "0")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(failed)?;

    // The child counts its own CPU time. This catches one that hangs, and leaves room for a busy machine.
    let patience = 5 * cpu_time + Duration::from_secs(5);
    let output = communicate(&mut child, component, patience);
    let status = child.wait().map_err(failed)?;
    match output.map_err(failed)? {
        None => Err(limits.breach(Limit::CompileTime).into()),
        Some((code, _)) if status.success() => Ok(code),
        Some((_, reason)) => Err(diagnose(status, &String::from_utf8_lossy(&reason), limits)),
    }
}

/// The child's standard output and error, or `None` if it had to be killed.
fn communicate(child: &mut Child, input: &[u8], patience: Duration) -> io::Result<Option<(Vec<u8>, Vec<u8>)>> {
    let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
    let (Some(mut stdin), Some(mut stdout), Some(mut stderr)) = pipes else {
        return Err(io::ErrorKind::BrokenPipe.into());
    };
    let (sender, finished) = mpsc::channel();
    thread::scope(|scope| {
        let exchange = move || {
            // A child that stops reading has failed, and its status says why.
            stdin.write_all(input).ok();
            drop(stdin);
            let (mut code, mut reason) = (Vec::new(), Vec::new());
            let read = stdout.read_to_end(&mut code).and_then(|_| stderr.read_to_end(&mut reason));
            sender.send(read.map(|_| (code, reason))).ok();
        };
        let started = thread::Builder::new().spawn_scoped(scope, exchange);
        let output = started.and_then(|_| finished.recv_timeout(patience).ok().transpose());
        if !matches!(output, Ok(Some(_))) {
            child.kill()?;
        }
        output
    })
}

fn diagnose(status: ExitStatus, reason: &str, limits: &Limits) -> LoadError {
    let code = status.code().and_then(|code| u8::try_from(code).ok());
    if code == Some(EXIT_INVALID) {
        LoadError::Invalid(reason.trim().to_owned())
    } else if code == Some(EXIT_OUT_OF_TIME) || status.signal() == Some(Signal::XCPU.as_raw()) {
        limits.breach(Limit::CompileTime).into()
    } else if code == Some(EXIT_OUT_OF_MEMORY) || reason.contains("memory allocation of") {
        limits.breach(Limit::CompileMemory).into()
    } else if code == Some(EXIT_PANIC) || CRASHES.iter().any(|crash| status.signal() == Some(crash.as_raw())) {
        LoadError::Crash(excerpt(&format!("{status} {reason}")))
    } else {
        LoadError::host(format_args!("the compiler ended with {status}: {}", excerpt(reason)))
    }
}

/// The whole work of the process that [`Config::compiler`](crate::Config::compiler) starts.
pub fn compile_child() -> ExitCode {
    let Some(job) = env::var(JOB_VARIABLE).ok().and_then(|text| serde_json::from_str(&text).ok()) else {
        eprintln!("witgate runs this command by itself, to compile a component");
        return ExitCode::FAILURE;
    };
    let Err(error) = confine(&job).map_err(wasmtime::Error::from).and_then(|()| compile_input(&job)) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("{}", excerpt(&format!("{error:#}")));
    match error.downcast_ref::<io::Error>().map(io::Error::kind) {
        Some(io::ErrorKind::OutOfMemory) => EXIT_OUT_OF_MEMORY.into(),
        Some(_) => ExitCode::FAILURE,
        None if error.is::<wasmtime::OutOfMemory>() => EXIT_OUT_OF_MEMORY.into(),
        None => EXIT_INVALID.into(),
    }
}

fn confine(job: &Job) -> io::Result<()> {
    // The kernel's limit counts whole seconds, so it only backs this thread up.
    let cpu_time = job.cpu_time;
    let (sender, started) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        sender.send(()).ok();
        while cpu_clock(ClockId::ProcessCPUTime) < cpu_time {
            thread::sleep(Duration::from_millis(10));
        }
        process::exit(EXIT_OUT_OF_TIME.into());
    })?;
    // A thread needs memory to start.
    started.recv().map_err(io::Error::other)?;
    lower(Resource::Cpu, cpu_time.as_secs() + 2)?;
    lower(Resource::Core, 0)?;
    lower(Resource::Data, data_in_use().unwrap_or(0) + job.memory)
}

fn lower(resource: Resource, value: u64) -> io::Result<()> {
    let Rlimit { current, maximum } = getrlimit(resource);
    Ok(setrlimit(resource, Rlimit { current: Some(current.unwrap_or(value).min(value)), maximum })?)
}

/// What the process had reserved before it was given any work.
fn data_in_use() -> Option<u64> {
    let pages: u64 = fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(5)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}

fn compile_input(job: &Job) -> wasmtime::Result<()> {
    let mut component = Vec::new();
    io::stdin().read_to_end(&mut component)?;
    let size = component.len();

    // One core, since the others are serving requests.
    let mut config = job.layout.config();
    config.parallel_compilation(false).memory_guaranteed_dense_image_size((1 << 20) + 4 * size as u64);
    let code = wasmtime::Engine::new(&config)?.precompile_component(&component)?;

    // The parent keeps this in memory, and `module-size` must bound that too. Real code grows about fourfold.
    let most = (4 << 20) + 16 * size;
    wasmtime::ensure!(code.len() <= most, "its {size} bytes compile to {}, and at most {most} may be kept", code.len());
    let mut stdout = io::stdout().lock();
    stdout.write_all(&code)?;
    Ok(stdout.flush()?)
}
