//! Servers that end with the test process.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    net::TcpListener,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{Mutex, PoisonError},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};

use crate::command::missing;

/// A temporary directory and a process group, which both go when this is dropped or the test process ends.
///
/// The group's leader waits for its standard input to close. That needs no destructor, so it also works for a cluster
/// held in a static and for a test process that is killed.
pub(crate) struct Group {
    leader: Child,
    dir: PathBuf,
}

impl Group {
    pub(crate) fn new() -> Self {
        let dir = tempfile::Builder::new().prefix("witgate-").tempdir().expect("a temporary directory").keep();
        let mut leader = Command::new("sh");
        leader.args(["-c", r#"read -r _; rm -rf "$1"; kill -KILL 0"#, "sh"]).arg(&dir).process_group(0);
        leader.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Self { leader: leader.spawn().expect("sh starts"), dir }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::write(&path, contents).expect("the temporary directory is writable");
        path
    }

    /// Starts `command` in the directory, appending its output to `NAME.log`.
    pub(crate) fn spawn(&self, name: &str, command: &mut Command) -> Process {
        let log = self.path(&format!("{name}.log"));
        let open = || File::options().create(true).append(true).open(&log).expect("the log is writable");
        command.current_dir(&self.dir).process_group(self.leader.id().cast_signed());
        command.stdin(Stdio::null()).stdout(open()).stderr(open());
        let child = command.spawn().unwrap_or_else(|error| missing(name, &error));
        Process { child, log }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // Waiting closes the leader's standard input.
        let _ = self.leader.wait();
    }
}

/// A server, killed when dropped.
pub(crate) struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn terminate(&self) {
        kill_process(Pid::from_child(&self.child), Signal::TERM).expect("the process is our child");
    }

    pub(crate) fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("the process is our child")
    }

    pub(crate) fn assert_running(&mut self) {
        if let Some(status) = self.exit_status() {
            panic!("{status}; {} ends with:\n{}", self.log.display(), tail(&self.log));
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(crate) fn read_log(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

pub(crate) fn tail(path: &Path) -> String {
    let log = read_log(path);
    let lines: Vec<_> = log.lines().collect();
    lines[lines.len().saturating_sub(60)..].join("\n")
}

/// A port that nothing else takes before its server starts, or while it restarts: it is below the ephemeral range, and
/// no other test of this process is given it.
pub(crate) fn free_port() -> u16 {
    static GIVEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    let mut candidates = std::iter::repeat_with(|| rand::random_range(10_000..32_000)).take(1000);
    let is_new = |port: u16| GIVEN.lock().unwrap_or_else(PoisonError::into_inner).insert(port);
    candidates.find(|port| is_new(*port) && TcpListener::bind(("127.0.0.1", *port)).is_ok()).expect("a free port")
}

/// What a process has used.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// User and system time since it started.
    pub cpu: Duration,
    /// The same of the children that it has waited for.
    pub cpu_of_children: Duration,
    /// Resident bytes now.
    pub memory: u64,
    /// The most resident bytes so far.
    pub peak_memory: u64,
}

impl Usage {
    pub fn of(process: u32) -> Self {
        let read = |name: &str| fs::read_to_string(format!("/proc/{process}/{name}")).expect("the process is running");
        let number = |text: &str| text.parse::<u64>().expect("a number");

        let stat = read("stat");
        let (_, after_name) = stat.rsplit_once(')').expect("a name in parentheses");
        let cpu = |field: usize| {
            let ticks: u64 = after_name.split_whitespace().skip(field).take(2).map(number).sum();
            Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second())
        };

        let status = read("status");
        let bytes = |field: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(field)).expect("a memory field");
            number(line.trim_end_matches("kB").trim()) << 10
        };
        Self { cpu: cpu(11), cpu_of_children: cpu(13), memory: bytes("VmRSS:"), peak_memory: bytes("VmHWM:") }
    }
}
