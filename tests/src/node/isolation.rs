//! Namespaces in which a kubelet can change no cgroup, kernel setting or file of the machine, and reach no network.

use std::{
    env,
    ffi::OsStr,
    fs,
    os::unix::fs::{PermissionsExt, chown},
    path::{Path, PathBuf},
    process::Stdio,
    thread,
};

use tokio::{io::AsyncWriteExt, process::Command, sync::OnceCell};

use super::{CURL_IMAGE, PAUSE_IMAGE};
use crate::{process::Group, repository, run, wait, witgate_binary};

/// The archives in the shared directory that every node loads.
pub(super) const IMAGES: [&str; 3] = ["pause.tar", "curl.tar", "witgate.tar"];

/// Set inside the namespaces, to the shared directory.
const INSIDE: &str = "WITGATE_NODE_INSIDE";
/// The machine's user that is root inside.
const FIRST_USER: u32 = 100_000;
const PROGRAMS: [&str; 9] = [
    "etcd",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kube-proxy",
    "kubelet",
    "kubectl",
    "helm",
    "curl",
];

/// Waits for its ID map, and drops the machine's user. A shell is process 1, since that must wait for orphans.
const ENTER: &str = r#"read -r _ && exec setpriv --reuid=0 --regid=0 --clear-groups --inh-caps=-all --ambient-caps=-all \
    --pdeathsig=KILL unshare --net --mount --pid --uts --ipc --fork --kill-child --mount-proc \
    sh -c '"$@"; exit' sh "$@""#;

pub(super) fn is_inside() -> bool {
    env::var_os(INSIDE).is_some()
}

/// Copies of all that the test needs, since the user inside cannot read a home directory.
pub(super) fn shared_dir() -> PathBuf {
    env::var_os(INSIDE).expect("this runs inside the namespaces").into()
}

/// Runs the calling test in a process of its own.
pub(super) async fn run_test_inside(inputs: &[PathBuf]) {
    static SHARED: OnceCell<Group> = OnceCell::const_new();
    static COPYING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let shared = SHARED.get_or_init(fill_shared_dir).await.path("");
    for input in inputs {
        let (_copying, to) = (COPYING.lock().await, shared.join(input.file_name().expect("a file name")));
        if !to.exists() {
            copy(input, &to).await;
        }
    }
    let state = Group::new();
    chown(state.path(""), Some(FIRST_USER), Some(FIRST_USER)).expect("the tests of the node run as root");

    let test = thread::current().name().expect("a test's thread has its name").to_owned();
    let roots = [shared.clone(), shared.join("debian"), shared.join("debian/usr"), "/usr".into(), "/".into()];
    let programs = roots.iter().flat_map(|root| [root.join("bin"), root.join("sbin")]);
    let libraries = roots.iter().map(|root| root.join(format!("lib/{}-linux-gnu", env::consts::ARCH)));
    let mut command = Command::new("unshare");
    command.args(["--user", "--keep-caps", "sh", "-c", ENTER, "sh"]).arg(shared.join("bin/test"));
    command.args(["--exact", &test, "--include-ignored", "--nocapture"]).current_dir(state.path("")).env_clear();
    command.env("PATH", env::join_paths(programs).expect("no colon in a path"));
    command.env("LD_LIBRARY_PATH", env::join_paths(libraries).expect("no colon in a path"));
    command.env(INSIDE, &shared).env("WITGATE_BIN", shared.join("bin/witgate"));
    command.env("HOME", state.path("")).env("TMPDIR", state.path(""));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().expect("util-linux is installed");

    // Only a process outside can map a range of IDs.
    let process = PathBuf::from(format!("/proc/{}", child.id().expect("it has not been waited for")));
    let outside = fs::read_link("/proc/self/ns/user").ok();
    wait("a user namespace", async || fs::read_link(process.join("ns/user")).ok() != outside).await;
    for map in ["uid_map", "gid_map"] {
        fs::write(process.join(map), format!("0 {FIRST_USER} 65536\n")).expect("root may map a range of IDs");
    }
    child.stdin.take().expect("a pipe").write_all(b"\n").await.expect("the shell waits for this");

    let output = child.wait_with_output().await.expect("the process is our child");
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    print!("{stderr}");
    assert!(output.status.success() && stdout.contains(" 1 passed;"), "it failed on the node:\n{stdout}");
}

async fn fill_shared_dir() -> Group {
    let shared = Group::new();
    let bin = shared.path("bin");
    fs::create_dir(&bin).expect("the temporary directory is writable");
    for directory in [&shared.path(""), &bin] {
        fs::set_permissions(directory, fs::Permissions::from_mode(0o755)).expect("the directory is ours");
    }
    for program in PROGRAMS {
        copy(&find(program), &bin.join(program)).await;
    }
    copy(&witgate_binary(), &bin.join("witgate")).await;
    copy(&env::current_exe().expect("this program has a path"), &bin.join("test")).await;
    copy(&repository().join("charts"), &shared.path("charts")).await;
    let debian = env::var_os("WITGATE_NODE_TOOLS").expect("`make test-node` installs the tools of the node");
    copy(Path::new(&debian), &shared.path("debian")).await;

    let [pause, curl, witgate] = IMAGES.map(|name| shared.path(name));
    pack(&find("sleep"), &pause, &[("IMAGE_NAME", PAUSE_IMAGE), ("IMAGE_ARGUMENT", "infinity")]).await;
    pack(&find("curl"), &curl, &[("IMAGE_NAME", CURL_IMAGE)]).await;
    match env::var_os("WITGATE_IMAGE").filter(|path| !path.is_empty()) {
        Some(archive) => copy(Path::new(&archive), &witgate).await,
        None => pack(&bin.join("witgate"), &witgate, &[]).await,
    }
    shared
}

fn find(program: &str) -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).map(|directory| directory.join(program)).find(|file| file.is_file());
    found.unwrap_or_else(|| panic!("{program} is not on PATH; `make test-node` installs the tools of the node"))
}

async fn copy(from: &Path, to: &Path) {
    run(Command::new("cp").args(["--recursive", "-H"]).args([from, to])).await.success();
    run(Command::new("chmod").args([OsStr::new("--recursive"), OsStr::new("a+rX"), to.as_os_str()])).await.success();
}

async fn pack(program: &Path, archive: &Path, variables: &[(&str, &str)]) {
    let mut script = Command::new(repository().join("scripts/image"));
    run(script.args([program, archive]).envs(variables.iter().copied())).await.success();
}
