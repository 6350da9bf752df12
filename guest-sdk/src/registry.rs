//! Asking an image's registry.

use std::collections::BTreeMap;

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{Cluster, Result, export::types::Query, json::print};

pub(crate) const GROUP: &str = "images.witgate.dev";
pub(crate) const API_VERSION: &str = "images.witgate.dev/v1";

/// An image to ask about. A reference such as `"nginx:1"` converts to one.
#[derive(Clone, Debug)]
#[must_use]
pub struct ImageLookup(Value);

impl ImageLookup {
    pub fn new(reference: &str) -> Self {
        Self(json!({"image": reference}))
    }

    /// Secrets in the namespace of the guest's owner, which are tried after those of the Pod.
    pub fn pull_secrets(self, names: &[String]) -> Self {
        self.with("pullSecrets", names.into())
    }

    /// For [`Cluster::image`]: which manifest of an index to read, such as `linux/arm64`.
    pub fn platform(self, platform: &str) -> Self {
        self.with("platform", platform.into())
    }

    /// For [`Cluster::signatures`]: the keys to try, in PEM. Keyless signatures need none.
    pub fn public_keys(self, keys: &[String]) -> Self {
        self.with("publicKeys", keys.into())
    }

    /// For [`Cluster::signatures`]: lists the attestations of these predicate types.
    pub fn attestations(self, predicate_types: &[String]) -> Self {
        self.with("attestations", predicate_types.into())
    }

    /// Gives those attestations their predicates, which can be large.
    pub fn predicates(self) -> Self {
        self.with("predicates", true.into())
    }

    fn with(mut self, field: &str, value: Value) -> Self {
        self.0[field] = value;
        self
    }
}

impl From<&str> for ImageLookup {
    fn from(reference: &str) -> Self {
        Self::new(reference)
    }
}

/// What a registry holds under a reference.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ImageDetails {
    /// In full, with its host.
    pub repository: String,
    pub digest: String,
    /// Null unless `digest` is that of an index. The manifest and the config are then those of one platform.
    pub index: Value,
    pub manifest: Value,
    pub config: Value,
}

/// What has verified for an image. The guest decides which of the signers it accepts.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Signatures {
    /// In full, with its host.
    pub repository: String,
    /// What was verified. A tag may stand for another digest a moment later.
    pub digest: String,
    pub signatures: Vec<Signature>,
    pub attestations: Vec<Signature>,
    /// Why others did not verify.
    pub rejected: Vec<String>,
    /// Why the registry may hold more than is listed.
    pub incomplete: Option<String>,
}

/// A signature or an attestation. It has either a `public_key`, or an `issuer` and a `subject`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Signature {
    /// One of the lookup's keys, as it was given.
    pub public_key: Option<String>,
    pub issuer: Option<String>,
    pub subject: Option<String>,
    /// What else the signer's certificate says, such as `sourceRepositoryURI`.
    pub claims: BTreeMap<String, String>,
    /// When a keyless one was made, in RFC 3339.
    pub time: Option<String>,
    pub predicate_type: Option<String>,
    /// Null unless the lookup asks for [predicates](ImageLookup::predicates).
    pub predicate: Value,
}

/// Declare these lookups with [`About::reads_images`](crate::About::reads_images). An image that does not exist, or a
/// registry that does not answer, fails the guest.
impl Cluster {
    pub fn image(&self, lookup: impl Into<ImageLookup>) -> Result<ImageDetails> {
        self.ask_registry("Image", &lookup.into())
    }

    pub fn signatures(&self, lookup: impl Into<ImageLookup>) -> Result<Signatures> {
        self.ask_registry("Signatures", &lookup.into())
    }

    fn ask_registry<T: DeserializeOwned>(&self, kind: &str, ImageLookup(argument): &ImageLookup) -> Result<T> {
        let (api_version, kind, label_selector) = (API_VERSION.into(), kind.into(), Some(print(argument)));
        let mut objects = self.read(Query { api_version, kind, namespace: None, name: None, label_selector })?;
        Ok(objects.pop().ok_or("the answer about an image is empty")?)
    }
}
