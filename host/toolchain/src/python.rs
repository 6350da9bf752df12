//! From a Python project to a component.

use std::{fs, io, path::Path, process::Command};

use crate::{Error, output};

/// Runs `componentize-py` on the `app.py` and `wit/` in `dir`. It is a template if `app.py` defines `render` and no
/// `review`. `scratch` is an absolute path that may be written.
pub fn build_python(dir: &Path, scratch: &Path) -> Result<Vec<u8>, Error> {
    let app = dir.join("app.py");
    let source = fs::read(&app).map_err(Error::file(&app))?;
    let source = String::from_utf8_lossy(&source);
    let defines = |function: &str| source.lines().any(|line| line.trim_start().starts_with(function));
    let world = if defines("def render(") && !defines("def review(") { "template" } else { "policy" };

    let mut command = Command::new("componentize-py");
    command.current_dir(dir).args(["--wit-path", "wit", "--world", world, "componentize", "app", "--output"]);
    match output(command.arg(scratch)) {
        Err(Error::Spawn { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => Err(Error::MissingPython),
        ran => ran?.ok_or_else(|| Error::Build(dir.to_owned())),
    }?;
    fs::read(scratch).map_err(Error::file(scratch))
}
