//! A directory of files to run witgate in, and the manifests that most tests start from.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use serde_json::Value;
use tempfile::TempDir;

pub(crate) const TEMPLATE: &str = r#"apiVersion: templates.gatekeeper.sh/v1
kind: ConstraintTemplate
metadata: {name: needslabel}
spec:
  crd:
    spec:
      names: {kind: NeedsLabel}
      validation:
        openAPIV3Schema:
          type: object
          properties:
            label: {type: string, default: owner}
  targets:
  - target: admission.k8s.gatekeeper.sh
    rego: |
      package needslabel
      violation[{"msg": msg, "details": {"label": label}}] {
        label := input.parameters.label
        not input.review.object.metadata.labels[label]
        msg := sprintf("%v needs the label %q", [input.review.name, label])
      }
"#;

/// A Constraint of [`TEMPLATE`] on Pods. `spec` and `matches` are more of its fields, in flow style.
pub(crate) fn constraint(name: &str, spec: &str, matches: &str) -> String {
    format!(
        "apiVersion: constraints.gatekeeper.sh/v1beta1\nkind: NeedsLabel\nmetadata: {{name: {name}}}\n\
         spec: {{parameters: {{}}, match: {{kinds: [{{kinds: [Pod]}}], {matches}}}, {spec}}}\n"
    )
}

pub(crate) fn manifest(kind: &str, metadata: &str, spec: &str) -> String {
    format!("apiVersion: witgate.dev/v1alpha1\nkind: {kind}\nmetadata: {{{metadata}}}\nspec:\n{spec}\n")
}

pub(crate) fn pod(metadata: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Pod\nmetadata: {{{metadata}}}\nspec: {{containers: [{{name: app, image: nginx}}]}}\n"
    )
}

pub(crate) fn namespace(metadata: &str) -> String {
    format!("apiVersion: v1\nkind: Namespace\nmetadata: {{{metadata}}}\n")
}

/// `WITGATE_BIN` names another build to test.
pub(crate) fn binary() -> PathBuf {
    std::env::var_os("WITGATE_BIN").map_or(env!("CARGO_BIN_EXE_witgate").into(), PathBuf::from)
}

pub(crate) struct Project(TempDir);

impl Project {
    pub(crate) fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// With these documents in `all.yaml`.
    pub(crate) fn of(documents: &[&str]) -> Self {
        Self::new().file("all.yaml", documents.join("---\n"))
    }

    pub(crate) fn file(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
        self
    }

    /// Adds a component that was built from source, as `NAME.wasm`.
    pub(crate) fn guest(self, name: &str) -> Self {
        self.file(&format!("{name}.wasm"), witgate_test_guests::bytes(name))
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `arguments` are separated by spaces.
    pub(crate) fn run(&self, arguments: &str) -> Ran {
        self.pipe("", arguments)
    }

    pub(crate) fn pipe(&self, input: &str, arguments: &str) -> Ran {
        run_in(self.0.path(), Command::new(binary()).args(arguments.split(' ')), input)
    }
}

pub(crate) fn run_in(directory: &Path, command: &mut Command, input: &str) -> Ran {
    command.current_dir(directory).env("WITGATE_CACHE_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("compiled"));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran { code: output.status.code(), out: text(output.stdout), err: text(output.stderr) }
}

#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) code: Option<i32>,
    pub(crate) out: String,
    pub(crate) err: String,
}

impl Ran {
    #[track_caller]
    pub(crate) fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub(crate) fn prints(self, text: &str) -> Self {
        assert!(self.out.contains(text), "{text:?} is not in:\n{}{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub(crate) fn warns(self, text: &str) -> Self {
        assert!(self.err.contains(text), "{text:?} is not in:\n{}", self.err);
        self
    }

    /// Fails for this reason, with no result.
    #[track_caller]
    pub(crate) fn refuses(self, reason: &str) {
        assert_eq!(self.exits(1).warns(reason).out, "");
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|error| panic!("{error}: {}{}", self.out, self.err))
    }

    /// The messages of `test -o json`, in order.
    #[track_caller]
    pub(crate) fn messages(&self) -> Vec<String> {
        self.json().as_array().into_iter().flatten().map(|result| result["msg"].as_str().unwrap().to_owned()).collect()
    }
}
