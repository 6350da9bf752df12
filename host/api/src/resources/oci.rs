use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::InvalidSpec;
use crate::model::{Artifact, Reference, Source};

// The fields of a policy's or template's source that name a component in a registry.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OciSource {
    /// A component in a registry that the cluster's administrator allows, as `HOST/PATH@sha256:…`. A tag before the
    /// digest is ignored, and a tag alone is refused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub oci: Option<String>,
    /// With `oci`: a Secret of type kubernetes.io/dockerconfigjson, in the same namespace or for a cluster kind in
    /// witgate's. It is read as `spec.serviceAccountName`, which must be allowed to get it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pull_secret: Option<String>,
    /// With `oci`: a cosign public key in PEM, or several. One of them must have signed the digest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub public_key: Option<String>,
}

impl OciSource {
    pub(super) fn to_model(&self) -> Result<Option<Source>, InvalidSpec> {
        let Self { oci, pull_secret, public_key } = self.clone();
        let Some(text) = oci else {
            let stray = pull_secret.map(|_| "pullSecret").or(public_key.map(|_| "publicKey"));
            let refuse =
                |field| InvalidSpec::new(format!("spec.source.{field}"), "it has no effect without spec.source.oci");
            return stray.map_or(Ok(None), |field| Err(refuse(field)));
        };
        let invalid = |problem: String| InvalidSpec::new("spec.source.oci", problem);
        let reference: Reference = text.parse().map_err(|error| invalid(format!("{error}")))?;
        let Some(digest) = reference.digest.clone() else {
            return Err(invalid(format!(
                "a tag can be moved to other code, so write {reference}@sha256:…; `witgate push` prints the digest, and \
                 so does `witgate inspect oci://{reference}`"
            )));
        };
        Ok(Some(Source::Oci(Arc::new(Artifact { repository: reference.repository, digest, pull_secret, public_key }))))
    }
}
