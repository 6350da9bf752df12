//! The real kubectl, as a reader of files.

use std::{collections::BTreeMap, fs, process::Command};

use serde_json::Value;

/// An object with these further fields.
pub(crate) fn sample(name: &str, fields: &str) -> String {
    format!("apiVersion: v1\nkind: Sample\nmetadata: {{name: {name}}}\n{fields}")
}

/// The objects by name. Those of a text that kubectl refuses are missing.
pub(crate) fn read(texts: &[String]) -> BTreeMap<String, Value> {
    let folder = tempfile::tempdir().unwrap();
    for (index, text) in texts.iter().enumerate() {
        fs::write(folder.path().join(format!("{index}.yaml")), text).unwrap();
    }
    let output = Command::new("kubectl")
        .args(["patch", "--local", "--type=merge", "--patch={}", "--output=json", "--filename"])
        .arg(folder.path())
        .output()
        .expect("kubectl is on PATH");
    let objects = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>().map_while(Result::ok);
    objects.map(|object| (object["metadata"]["name"].as_str().unwrap_or_default().to_owned(), object)).collect()
}
