//! A module as objects to apply.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use serde_json::{Value, json};
use witgate_api::GROUP;

use crate::Package;

/// Whose module it is to be.
#[derive(Clone, Copy, Debug)]
pub enum Home<'a> {
    Cluster,
    /// With none, whoever applies it chooses.
    Namespace(Option<&'a str>),
}

impl Package {
    /// Its chunks, and then the module `name`. Equal components give equal objects.
    pub fn manifests(&self, name: &str, home: Home) -> Vec<Value> {
        let object = |kind: &str, name: &str, spec: Value| {
            let (kind, metadata) = match home {
                Home::Cluster => (format!("Cluster{kind}"), json!({"name": name})),
                Home::Namespace(None) => (kind.to_owned(), json!({"name": name})),
                Home::Namespace(Some(namespace)) => (kind.to_owned(), json!({"name": name, "namespace": namespace})),
            };
            json!({"apiVersion": format!("{GROUP}/v1alpha1"), "kind": kind, "metadata": metadata, "spec": spec})
        };
        let chunk = |(name, data): (&str, &[u8])| {
            let mut chunk = object("WasmModuleChunk", name, json!({"data": ByteString(data.to_vec())}));
            // A tool that pruned the chunks of the last good revision would take it out of force at the next restart.
            // The controller deletes them once nothing needs them.
            chunk["metadata"]["annotations"] = json!({
                "argocd.argoproj.io/compare-options": "IgnoreExtraneous",
                "argocd.argoproj.io/sync-options": "Prune=false",
                "helm.sh/resource-policy": "keep",
                "kustomize.toolkit.fluxcd.io/prune": "disabled",
            });
            chunk
        };
        let chunks: BTreeMap<_, _> = self.chunks().collect();
        let module = object("WasmModule", name, json!({"revisions": [self.revision()]}));
        chunks.into_iter().map(chunk).chain([module]).collect()
    }
}
