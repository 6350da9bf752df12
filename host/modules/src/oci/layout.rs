//! Manifests and blobs, and the Wasm artifact that is made of them.

use std::{collections::BTreeMap, io::Write};

use bytes::Bytes;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};
use wasmparser::{Parser, Payload};
use witgate_api::model::is_digest;
use witgate_limits::{Limit, Limits};
use witgate_sandbox::digest;

use super::{
    OciError,
    error::quoted,
    session::{Session, copy, read},
};

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
/// Some registries hide what is not accepted, which would read as a wrong digest.
pub(super) const ANY_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json, application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, application/vnd.docker.distribution.manifest.list.v2+json";
const CONFIG: &str = "application/vnd.wasm.config.v0+json";
const LAYER: &str = "application/wasm";
/// What tools wrote before the layout was agreed.
const OLDER_LAYERS: [&str; 2] =
    ["application/vnd.wasm.content.layer.v1+wasm", "application/vnd.module.wasm.content.layer.v1+wasm"];
const BYTES: &str = "application/octet-stream";
/// The largest size of a manifest, an index or a signature.
pub(super) const DOCUMENT_SIZE: usize = 1 << 20;

/// A manifest or an index. The config only describes the component, so it is never downloaded.
#[derive(Deserialize)]
pub(super) struct Manifest {
    #[serde(default)]
    pub(super) layers: Vec<Descriptor>,
    pub(super) manifests: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Descriptor {
    pub(super) media_type: String,
    pub(super) artifact_type: Option<String>,
    pub(super) digest: String,
    pub(super) size: usize,
    pub(super) annotations: Option<BTreeMap<String, String>>,
}

impl Manifest {
    pub(super) fn component(&self, limits: &Limits) -> Result<&Descriptor, OciError> {
        let found = match self.layers.as_slice() {
            [only] if only.media_type == LAYER || OLDER_LAYERS.contains(&only.media_type.as_str()) => {
                let fits = only.size <= limits.module_size.0;
                return if fits { Ok(only) } else { Err(OciError::TooLarge(limits.breach(Limit::ModuleSize))) };
            }
            [only] => format!("its layer is {}", quoted(&only.media_type)),
            [] if self.manifests.is_some() => "it is an index of manifests".to_owned(),
            layers => format!("it has {} layers", layers.len()),
        };
        Err(OciError::Invalid(format!(
            "it is not a Wasm artifact with one layer of {LAYER}: {found}; push it with `witgate push FILE oci://…`"
        )))
    }
}

impl Session<'_> {
    /// The manifest with this tag or digest, and its digest.
    pub(super) async fn manifest(&mut self, version: &str) -> Result<(String, Manifest), OciError> {
        let (found, text) = self.manifest_text(version).await?;
        Ok((found, serde_json::from_slice(&text).map_err(malformed)?))
    }

    /// As [`Self::manifest`], and unread.
    pub(super) async fn manifest_text(&mut self, version: &str) -> Result<(String, Vec<u8>), OciError> {
        let response = self.ask(Method::GET, &format!("manifests/{version}"), ANY_MANIFEST, Bytes::new()).await?;
        let text = read(self.accepted(response).await?, DOCUMENT_SIZE, "the manifest").await?;
        let found = digest(&text);
        if is_digest(version) && found != version {
            return Err(not_its_digest(version));
        }
        Ok((found, text))
    }

    /// Writes a blob into `to`. The caller has checked the blob's size. After an error, `to` may hold anything.
    pub(super) async fn blob(&mut self, wanted: &Descriptor, to: &mut impl Write) -> Result<(), OciError> {
        if !is_digest(&wanted.digest) {
            return Err(OciError::Invalid("a layer's digest is not a SHA-256".to_owned()));
        }
        let response = self.ask(Method::GET, &format!("blobs/{}", wanted.digest), "*/*", Bytes::new()).await?;
        let found = copy(self.accepted(response).await?, wanted.size, "the layer", to).await?;
        if found == wanted.digest { Ok(()) } else { Err(not_its_digest(&wanted.digest)) }
    }

    /// The manifest goes last, so a push that fails moves no tag.
    pub(super) async fn push(&mut self, tag: &str, component: Vec<u8>) -> Result<String, OciError> {
        let unfit = |error| OciError::Invalid(format!("it is not a valid component: {error}"));
        let config = config(&component).map_err(unfit)?.to_string();
        let config = self.upload(CONFIG, config.into()).await?;
        let mut layer = self.upload(LAYER, component.into()).await?;
        // The name under which `oras pull` saves it.
        let name = self.repository.path().rsplit('/').next().unwrap_or_default();
        layer["annotations"] = json!({"org.opencontainers.image.title": format!("{name}.wasm")});
        let manifest =
            json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [layer]}).to_string();
        let pushed = digest(manifest.as_bytes());
        let response = self.ask(Method::PUT, &format!("manifests/{tag}"), MANIFEST, manifest.into()).await?;
        self.accepted(response).await.map(|_| pushed)
    }

    /// Gives the blob's descriptor.
    async fn upload(&mut self, media_type: &str, bytes: Bytes) -> Result<Value, OciError> {
        let name = digest(&bytes);
        let size = bytes.len();
        if !self.ask(Method::HEAD, &format!("blobs/{name}"), "*/*", Bytes::new()).await?.status().is_success() {
            let started = self.ask(Method::POST, "blobs/uploads/", BYTES, Bytes::new()).await?;
            let mut place = self.location(&self.accepted(started).await?)?;
            place.query_pairs_mut().append_pair("digest", &name);
            let ended = self.send(Method::PUT, place, BYTES, bytes).await?;
            self.accepted(ended).await?;
        }
        Ok(json!({"mediaType": media_type, "digest": name, "size": size}))
    }
}

pub(super) fn malformed(error: serde_json::Error) -> OciError {
    OciError::Invalid(format!("the manifest is malformed: {}", quoted(&error.to_string())))
}

fn not_its_digest(wanted: &str) -> OciError {
    OciError::Invalid(format!("the registry sent other bytes than those of {wanted}; push it again"))
}

/// The artifact's config. Its date is fixed, so that pushing a file again keeps its digest and its signatures.
fn config(component: &[u8]) -> wasmparser::Result<Value> {
    let (mut imports, mut exports) = (Vec::new(), Vec::new());
    let mut depth = 0;
    for payload in Parser::new(0).parse_all(component) {
        match payload? {
            Payload::Version { .. } => depth += 1,
            Payload::End(_) => depth -= 1,
            Payload::ComponentImportSection(section) if depth == 1 => {
                for import in section {
                    let import = import?;
                    if !matches!(import.ty, wasmparser::ComponentTypeRef::Type(_)) {
                        imports.push(import.name.name);
                    }
                }
            }
            Payload::ComponentExportSection(section) if depth == 1 => {
                for export in section {
                    exports.push(export?.name.name);
                }
            }
            _ => {}
        }
    }
    Ok(json!({
        "created": "1970-01-01T00:00:00Z",
        "architecture": "wasm",
        "os": "wasip2",
        "layerDigests": [digest(component)],
        "component": {"exports": exports, "imports": imports},
    }))
}
