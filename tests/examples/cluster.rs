//! `make cluster`: runs a local cluster with witgate installed, until interrupted.

use std::{
    env, fs,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use tokio::signal::unix::{SignalKind, signal};
use witgate_tests::{Setup, TestCluster};

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<ExitCode> {
    let Some(dir) = env::args_os().nth(1).map(PathBuf::from) else {
        eprintln!("usage: cluster DIR");
        return Ok(ExitCode::from(2));
    };
    fs::create_dir_all(&dir)?;
    // The kubeconfig's arrival says that all is ready, so one from an earlier run must go. Anyone else's must stay.
    let (kubeconfig, log) = (dir.join("kubeconfig"), dir.join("controller.log"));
    if let Ok(old) = fs::read_to_string(&kubeconfig) {
        if !old.starts_with(HEADER) {
            eprintln!("{} exists and is not from `make cluster`; choose another DIR", kubeconfig.display());
            return Ok(ExitCode::FAILURE);
        }
        fs::remove_file(&kubeconfig)?;
    }

    let cluster = TestCluster::start(Setup::new()).await;
    cluster.start_workload_controllers().await;
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    if log.is_symlink() {
        fs::remove_file(&log)?;
    }
    std::os::unix::fs::symlink(cluster.controller().log_path(), &log)?;
    let mut file = tempfile::NamedTempFile::new_in(&dir)?;
    write!(file, "{HEADER}{}", fs::read_to_string(cluster.admin().kubeconfig())?)?;
    file.persist(&kubeconfig)?;
    println!("The cluster is ready, and runs until interrupted. The controller logs to {}.", log.display());
    println!("export KUBECONFIG={}", kubeconfig.canonicalize()?.display());

    loop {
        tokio::select! {
            _ = interrupt.recv() => break,
            _ = terminate.recv() => break,
            () = tokio::time::sleep(Duration::from_secs(1)) => cluster.controller().assert_running(),
        }
    }
    fs::remove_file(kubeconfig).and(fs::remove_file(log)).map(|()| ExitCode::SUCCESS)
}

const HEADER: &str = "# The administrator of witgate's local cluster.\n";
