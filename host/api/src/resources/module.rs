//! How a component is stored in a cluster, where one object holds little more than a megabyte.
//!
//! A revision is compressed as a whole and then cut into chunks. A chunk's name is derived from its bytes, so it never
//! changes, revisions cannot be mixed up, and writing the module switches from one to the next in a single step.

use k8s_openapi::{ByteString, apimachinery::pkg::apis::meta::v1::Condition};
use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// The revisions of a component, as `witgate push` writes them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "witgate.dev", version = "v1alpha1", kind = "WasmModule", namespaced, category = "witgate")]
#[kube(doc = "A component for the policies and templates of its own namespace.", status = "ModuleStatus")]
pub struct ModuleSpec {
    /// The current revision, then earlier ones. `source.module: NAME` runs the current revision, and `NAME@DIGEST` runs
    /// the one with that digest.
    #[schemars(length(min = 1, max = 32))]
    pub revisions: Vec<ModuleRevision>,
}

/// The revisions of a component, as `witgate push --cluster` writes them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "witgate.dev", version = "v1alpha1", kind = "ClusterWasmModule", category = "witgate")]
#[kube(doc = "A component for cluster policies and templates.", status = "ModuleStatus")]
#[serde(transparent)]
pub struct ClusterModuleSpec(pub ModuleSpec);

/// One build of a component, and where its bytes are.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct ModuleRevision {
    /// The SHA-256 of the component, as `sha256:` and 64 hexadecimal digits.
    #[schemars(regex(pattern = "^sha256:[0-9a-f]{64}$"))]
    pub digest: String,
    /// The component's length in bytes.
    #[schemars(range(min = 0))]
    pub size: i64,
    pub compression: Compression,
    /// The names of the chunks that hold the compressed component, in order.
    #[schemars(length(min = 1, max = 4096), inner(regex(pattern = "^sha256-[0-9a-f]{64}-[1-9][0-9]{0,6}$")))]
    pub chunks: Vec<String>,
}

/// How the component was compressed before it was cut into chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Compression {
    Zstd,
}

/// The state of the module's current revision.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ModuleStatus {
    /// `Ready` is true when the revision is complete, matches its digest and compiles.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The interface that the component implements: `policy` or `template`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub world: Option<String>,
    /// The component's own description of what it does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub summary: Option<String>,
}

/// A piece of a compressed component. Its name is `sha256-DIGEST-LENGTH`, with the digest and length of `data`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "witgate.dev", version = "v1alpha1", kind = "WasmModuleChunk", namespaced)]
#[kube(doc = "A piece of a WasmModule. It is deleted once nothing uses it.")]
pub struct ChunkSpec {
    /// The bytes, in base64. They cannot be changed.
    #[schemars(schema_with = "immutable_bytes")]
    pub data: ByteString,
}

/// A piece of a compressed component. Its name is `sha256-DIGEST-LENGTH`, with the digest and length of `data`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "witgate.dev", version = "v1alpha1", kind = "ClusterWasmModuleChunk")]
#[kube(doc = "A piece of a ClusterWasmModule. It is deleted once nothing uses it.")]
#[serde(transparent)]
pub struct ClusterChunkSpec(pub ChunkSpec);

/// Not `format: byte`, which the API server's CEL decodes with another base64 alphabet than its schema check does.
fn immutable_bytes(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "string",
        "maxLength": 1 << 20,
        "x-kubernetes-validations": [{"rule": "self == oldSelf", "message": "a chunk cannot be changed"}],
    })
}

/// What `source.module` names: a module, and after `@` the digest of one of its revisions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ModuleReference<'a> {
    pub name: &'a str,
    pub digest: Option<&'a str>,
}

impl<'a> ModuleReference<'a> {
    pub fn parse(text: &'a str) -> Self {
        match text.split_once('@') {
            Some((name, digest)) => Self { name, digest: Some(digest) },
            None => Self { name: text, digest: None },
        }
    }
}
