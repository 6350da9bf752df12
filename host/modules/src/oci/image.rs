//! A container image's digest, manifest and config. No layer is ever downloaded.

use bytes::Bytes;
use reqwest::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use witgate_api::model::{Reference, Repository, is_digest};

use super::{
    Client, OciError,
    error::quoted,
    layout::{ANY_MANIFEST, DOCUMENT_SIZE, Descriptor, malformed},
    session::{Purpose, Session},
};

const DEFAULT_PLATFORM: &str = "linux/amd64";

/// Each document is as the registry has it, and has matched its digest.
#[derive(Serialize)]
pub(crate) struct Image {
    repository: Repository,
    digest: String,
    /// Set if `digest` is that of an index. The other two are then those of one platform.
    index: Option<Box<RawValue>>,
    manifest: Box<RawValue>,
    /// None if it is not JSON, as in some artifacts.
    config: Option<Box<RawValue>>,
}

/// A manifest or an index.
#[derive(Deserialize)]
struct Document {
    config: Option<Descriptor>,
    manifests: Option<Vec<IndexEntry>>,
}

#[derive(Deserialize)]
struct IndexEntry {
    digest: String,
    platform: Option<Platform>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
    variant: String,
}

impl IndexEntry {
    /// `wanted` is `OS/ARCHITECTURE`, or that and `/VARIANT`.
    fn is_for(&self, wanted: &str) -> bool {
        self.platform.as_ref().is_some_and(|Platform { os, architecture, variant }| {
            [format!("{os}/{architecture}"), format!("{os}/{architecture}/{variant}")].iter().any(|name| name == wanted)
        })
    }
}

impl Client {
    /// The digest that a reference stands for now. It fails unless this client may see an image there.
    pub(crate) async fn resolve(&self, reference: &Reference) -> Result<String, OciError> {
        let mut session = Session::new(self, &reference.repository, Purpose::Pull)?;
        let version = reference.version();
        // Docker Hub counts a GET against the limit on pulls, and not a HEAD.
        let response = session.ask(Method::HEAD, &format!("manifests/{version}"), ANY_MANIFEST, Bytes::new()).await?;
        if !matches!(response.status(), StatusCode::METHOD_NOT_ALLOWED | StatusCode::NOT_IMPLEMENTED) {
            let response = session.accepted(response).await?;
            let stated = response.headers().get("docker-content-digest").and_then(|value| value.to_str().ok());
            if let Some(digest) = reference.digest.as_deref().or(stated).filter(|digest| is_digest(digest)) {
                return Ok(digest.to_owned());
            }
        }
        session.manifest_text(version).await.map(|(digest, _)| digest)
    }

    pub(crate) async fn image(
        &self,
        repository: &Repository,
        digest: &str,
        platform: Option<&str>,
    ) -> Result<Image, OciError> {
        let mut session = Session::new(self, repository, Purpose::Pull)?;
        let (mut manifest, mut document) = session.image_document(digest).await?;
        let mut index = None;
        if let Some(entries) = &document.manifests {
            let chosen = choose(entries, platform)?.to_owned();
            index = Some(manifest);
            (manifest, document) = session.image_document(&chosen).await?;
        }
        let descriptor = document.config.ok_or_else(|| OciError::Invalid("the manifest has no config".to_owned()))?;
        if descriptor.size > DOCUMENT_SIZE {
            return Err(OciError::Invalid(format!("the config is larger than {DOCUMENT_SIZE} bytes")));
        }
        let mut config = Vec::new();
        session.blob(&descriptor, &mut config).await?;
        let config = serde_json::from_slice(&config).ok();
        Ok(Image { repository: repository.clone(), digest: digest.to_owned(), index, manifest, config })
    }
}

impl Session<'_> {
    async fn image_document(&mut self, digest: &str) -> Result<(Box<RawValue>, Document), OciError> {
        let (_, text) = self.manifest_text(digest).await?;
        let raw: Box<RawValue> = serde_json::from_slice(&text).map_err(malformed)?;
        let document = serde_json::from_str(raw.get()).map_err(malformed)?;
        Ok((raw, document))
    }
}

/// The digest of an index's manifest for `platform`. Without one, that for the usual platform, or else the first.
fn choose<'a>(entries: &'a [IndexEntry], platform: Option<&str>) -> Result<&'a str, OciError> {
    let wanted = platform.unwrap_or(DEFAULT_PLATFORM);
    // BuildKit lists its attestations as manifests of this platform.
    let first = || entries.iter().find(|entry| platform.is_none() && !entry.is_for("unknown/unknown"));
    let lacking = || OciError::Invalid(format!("the index has no manifest for {}", quoted(wanted)));
    let IndexEntry { digest, .. } =
        entries.iter().find(|entry| entry.is_for(wanted)).or_else(first).ok_or_else(lacking)?;
    if is_digest(digest) {
        Ok(digest)
    } else {
        Err(OciError::Invalid("a manifest's digest is not a SHA-256".to_owned()))
    }
}
