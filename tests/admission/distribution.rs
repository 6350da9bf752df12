//! Shipping modules: revisions, GitOps and registries.

#![allow(clippy::unwrap_used, reason = "a test that cannot set itself up fails")]

mod allow_list;
mod commands;
mod connections;
mod gitops;
mod keyless;
mod pulling;
mod signatures;
mod sources;

use serde_json::{Value, json};
use witgate_sandbox::digest;
use witgate_tests::{Output, Registry, Reply, StubRequest};

use crate::support::*;

/// A policy on ConfigMaps that denies with its own name, if its source is the guest `misbehave`.
fn denying(name: &str, source: Value) -> Value {
    let parameters = json!({"mode": "deny", "message": format!("{name} is in force")});
    object("WasmPolicy", name, json!({"source": source, "match": kinds("", "ConfigMap"), "parameters": parameters}))
}

/// For the guest `misbehave-template`: one ConfigMap that holds `text`.
fn generating(name: &str, source: Value, text: &str) -> Value {
    let made = with(config_map(name, json!({"made": "here"})), json!({"data": {"text": text}}));
    object("WasmTemplate", name, json!({"source": source, "parameters": {"objects": [made]}}))
}

/// `witgate test` on a ConfigMap, under [`denying`] with this source.
async fn test_with(registry: &Registry, source: Value, flags: &str) -> Output {
    registry.write("all.yaml", format!("{}\n---\n{}\n", denying("pulled", source), config_map("judged", json!({}))));
    registry.witgate(format!("test -f all.yaml {flags}").trim_end()).await
}

#[track_caller]
fn was_judged(output: Output) {
    assert!(output.stdout.contains("pulled is in force"), "{output:?}");
}

/// An artifact for a stub to serve.
#[derive(Clone)]
struct Served {
    manifest: Vec<u8>,
    component: Vec<u8>,
}

impl Served {
    /// `layer` is merged into the component's descriptor.
    fn new(component: Vec<u8>, layer: Value) -> Self {
        let defaults = json!({"mediaType": "application/wasm", "digest": digest(&component), "size": component.len()});
        Self { manifest: json!({"schemaVersion": 2, "layers": [with(defaults, layer)]}).to_string().into(), component }
    }

    fn at(&self, repository: &str) -> String {
        format!("{repository}@{}", digest(&self.manifest))
    }

    fn reply(&self, request: &StubRequest) -> Reply {
        let found = [&self.manifest, &self.component].into_iter().find(|bytes| request.path.ends_with(&digest(bytes)));
        found.cloned().map_or(Reply::NotFound, Reply::Body)
    }
}
