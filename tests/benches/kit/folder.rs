//! The files of one job, and the commands that read them.

use std::{ffi::OsStr, fs, path::Path, process::Command};

use anyhow::Result;
use serde_json::Value;
use tempfile::TempDir;
use witgate_tests::witgate_binary;

pub(crate) struct Folder(TempDir);

impl Folder {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self(tempfile::tempdir()?))
    }

    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().unwrap_or(self.path()))?;
        Ok(fs::write(path, contents)?)
    }

    /// Writes a YAML stream, and beside it the built guests that its `source.file`s name.
    pub(crate) fn write_yaml(&self, name: &str, documents: &[Value]) -> Result<()> {
        for file in documents.iter().filter_map(|document| document["spec"]["source"]["file"].as_str()) {
            if !self.path().join(file).exists() {
                self.write(file, witgate_test_guests::bytes(file.trim_end_matches(".wasm")))?;
            }
        }
        self.write(name, witgate_manifest::to_yaml_stream(documents))
    }

    /// A command that runs here. `arguments` are split at spaces.
    pub(crate) fn command(&self, program: impl AsRef<OsStr>, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).current_dir(self.path());
        command
    }

    /// All jobs share one cache of compiled code, which is not the user's.
    pub(crate) fn witgate(&self, arguments: &str) -> Command {
        let mut command = self.command(witgate_binary(), arguments);
        command.env("WITGATE_CACHE_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("bench-cache"));
        command
    }
}
