//! Running a command to its end.

use std::{
    env,
    path::{Path, PathBuf},
    process::Stdio,
};

use serde_json::Value;
use tokio::process::Command;

/// The root of the sources.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this crate is inside the repository")
}

/// The binary under test.
pub fn witgate_binary() -> PathBuf {
    let path = env::var_os("WITGATE_BIN").or_else(|| env::var_os("CARGO_BIN_EXE_witgate"));
    path.expect("set WITGATE_BIN, or run this as a test of the witgate package").into()
}

/// How a command ended.
#[derive(Clone, Debug)]
pub struct Output {
    command: String,
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Asserts that the command succeeded, and gives its standard output.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.code == Some(0), "{} failed:\n{}{}", self.command, self.stdout, self.stderr);
        self.stdout
    }

    /// Asserts that the command failed, and gives its standard error.
    #[track_caller]
    pub fn failure(self) -> String {
        assert!(self.code != Some(0), "{} should have failed:\n{}{}", self.command, self.stdout, self.stderr);
        self.stderr
    }

    /// Asserts that the command succeeded, and parses its standard output.
    #[track_caller]
    pub fn json(self) -> Value {
        let text = self.success();
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("{error} in {text}"))
    }
}

pub async fn run(command: &mut Command) -> Output {
    run_with(command, Stdio::null()).await
}

pub async fn run_with(command: &mut Command, input: Stdio) -> Output {
    let program = command.as_std().get_program().display().to_string();
    let arguments: Vec<_> = command.as_std().get_args().map(|argument| argument.to_string_lossy()).collect();
    let line = format!("`{program} {}`", arguments.join(" "));
    let output = command.stdin(input).kill_on_drop(true).output().await;
    let output = output.unwrap_or_else(|error| missing(&program, &error));
    Output {
        command: line,
        code: output.status.code(),
        stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
        stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
    }
}

pub(crate) fn missing(program: &str, error: &std::io::Error) -> ! {
    panic!("cannot run {program}: {error}; `make test` installs the tools that the tests need")
}
