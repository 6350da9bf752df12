//! Runs commands as someone, and shows them as a terminal would.

use std::{fs, path::Path};

use tempfile::TempDir;
use witgate_tests::{Output, User, repository, run, witgate_binary};
use witgate_toolchain::script::nested;

/// A working directory that holds the manifests, with the sources of the ready-made policies under `policies`.
pub(crate) struct Workdir(TempDir);

impl Workdir {
    pub(crate) fn new() -> std::io::Result<Self> {
        let dir = tempfile::tempdir()?;
        for manifest in fs::read_dir(repository().join("tests/demo/manifests"))? {
            let manifest = manifest?;
            fs::copy(manifest.path(), dir.path().join(manifest.file_name()))?;
        }
        std::os::unix::fs::symlink(repository().join("policies"), dir.path().join("policies"))?;
        Ok(Self(dir))
    }

    pub(crate) fn dir(&self) -> &Path {
        self.0.path()
    }

    /// Runs a line whose words are split at spaces.
    pub(crate) async fn run(&self, user: &User, line: &str) -> Output {
        println!("  {}$ {line}", user.name());
        let mut words = line.split(' ');
        let program = words.next().filter(|name| *name != "witgate").map_or_else(witgate_binary, Into::into);
        let mut command = user.command(program);
        // `witgate build` finds the SDK's dependencies compiled there, and leaves nothing among the sources.
        nested(command.as_std_mut(), witgate_test_guests::target_dir());
        let output = run(command.args(words).current_dir(self.dir())).await;
        // A command that succeeds may report progress at length, of which the last line is the result.
        let skipped = if output.code == Some(0) { output.stderr.lines().count().saturating_sub(1) } else { 0 };
        output.stderr.lines().skip(skipped).chain(output.stdout.lines()).for_each(|line| println!("    {line}"));
        output
    }

    /// Shows a manifest, applies it and waits until it is in force.
    pub(crate) async fn apply(&self, user: &User, file: &str) {
        self.run(user, &format!("cat {file}")).await.success();
        self.run(user, &format!("kubectl apply -f {file}")).await.success();
        self.run(user, &format!("kubectl wait -f {file} --for=condition=Ready --timeout=2m")).await.success();
    }

    /// Runs a line that must fail, and say all of `reasons`.
    pub(crate) async fn refused(&self, user: &User, line: &str, reasons: &[&str]) {
        let error = self.run(user, line).await.failure();
        for reason in reasons {
            assert!(error.contains(reason), "the refusal does not say {reason:?}");
        }
    }
}

pub(crate) fn chapter(title: &str) {
    println!("\n{title}\n{}", "=".repeat(title.len()));
}

pub(crate) fn say(text: &str) {
    println!("\n{text}");
}
