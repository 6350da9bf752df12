//! The guard's checks that need no cluster. `witgate test` makes them too, and so refuses what a cluster would.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value;
use witgate_api::resources::{ChunkSpec, InvalidSpec};
use witgate_limits::{Breach, Limit, Limits};
use witgate_modules::ModuleError;

use super::census::{Census, Claim, Counted};

/// Checks the sizes in one of witgate's resources, and a chunk's name.
pub fn check_resource(object: &Value, limits: &Limits) -> Result<(), InvalidSpec> {
    let spec = &object["spec"];
    match counted(object) {
        // The status holds a second copy of the spec, and both must fit in one object.
        Some(Counted::Policies | Counted::Templates) if spec["parameters"].to_string().len() > limits.source_size.0 => {
            Err(InvalidSpec::new("spec.parameters", limits.breach(Limit::SourceSize).to_string()))
        }
        Some(Counted::Modules) if spec["revisions"][0]["size"].as_u64() > Some(limits.module_size.0 as u64) => {
            Err(InvalidSpec::new("spec.revisions", ModuleError::TooLarge(limits.breach(Limit::ModuleSize)).to_string()))
        }
        Some(Counted::Chunks) => {
            let chunk = ChunkSpec::deserialize(spec).map_err(|error| InvalidSpec::new("spec", error.to_string()))?;
            let name = witgate_modules::chunk_name(&chunk.data.0);
            if object["metadata"]["name"] == name {
                return Ok(());
            }
            Err(InvalidSpec::new("metadata.name", format!("a chunk with this data must be named {name}")))
        }
        _ => Ok(()),
    }
}

/// Counts resources against their namespaces' limits, as if they were applied in turn to a cluster without any.
#[derive(Default)]
pub struct NamespaceUsage {
    census: Census,
    specs: HashMap<(Counted, String, String), Value>,
}

impl NamespaceUsage {
    /// The error is the guard's refusal.
    pub fn add(&mut self, object: &Value, namespace: &str, limits: &Limits) -> Result<(), String> {
        let (kind_name, spec) = (object["kind"].as_str().unwrap_or_default(), &object["spec"]);
        let Some(kind) = counted(object).filter(|_| !kind_name.starts_with("Cluster")) else { return Ok(()) };
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let earlier = self.specs.insert((kind, namespace.to_owned(), name.to_owned()), spec.clone());
        let claim = Claim { kind, namespace, name, spec, old_spec: earlier.as_ref(), dry_run: false };
        self.census.take_room(&claim, limits, None).map_err(|breach| past_limit(kind_name, namespace, &breach))
    }
}

pub(super) fn past_limit(kind: &str, namespace: &str, breach: &Breach) -> String {
    let fix = match breach.limit {
        Limit::NamespaceStorage => "delete modules that are not needed; their chunks go a few minutes later",
        Limit::NamespaceSpecs => "make it smaller, or delete another",
        _ => "delete one that is not needed",
    };
    format!("with this {kind}, the namespace {namespace} {breach}; {fix}")
}

pub(super) fn counted(object: &Value) -> Option<Counted> {
    let kind = object["kind"].as_str()?;
    Some(match kind.strip_prefix("Cluster").unwrap_or(kind) {
        "WasmPolicy" => Counted::Policies,
        "WasmTemplate" => Counted::Templates,
        "WasmModule" => Counted::Modules,
        "WasmModuleChunk" => Counted::Chunks,
        _ => return None,
    })
}
