//! What the kinds of policies and templates share.

use std::sync::Arc;

use kube::{Resource, ResourceExt};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::InvalidSpec;
use crate::model::{Artifact, Id, Identity, Reference, Source};

pub(super) fn free_form(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

pub(super) fn cluster_id<K: Resource<DynamicType = ()>>(resource: &K) -> Id {
    Id { kind: K::kind(&()).into_owned(), namespace: None, name: resource.name_any() }
}

/// Only files can lack a namespace, and `kubectl` would put those in `default`.
pub(super) fn tenant_id<K: Resource<DynamicType = ()>>(resource: &K) -> Id {
    let namespace = resource.namespace().filter(|namespace| !namespace.is_empty());
    Id { namespace: Some(namespace.unwrap_or_else(|| "default".to_owned())), ..cluster_id(resource) }
}

/// The one source that is set among `(field, source)` pairs.
pub(super) fn one_source<const N: usize>(choices: [(&str, Option<Source>); N]) -> Result<Source, InvalidSpec> {
    let fields = choices.each_ref().map(|(field, _)| *field).join(", ");
    let mut given = choices.into_iter().filter_map(|(_, source)| source);
    match (given.next(), given.next()) {
        (Some(source), None) => Ok(source),
        _ => Err(InvalidSpec::new("spec.source", format!("set exactly one of {fields}"))),
    }
}

// The fields of a policy's or template's source that name a component in a registry.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OciSource {
    /// A component in a registry, as `HOST/PATH@sha256:…`. The cluster's administrator must allow the registry. The
    /// digest is required, and a tag before it is ignored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub oci: Option<String>,
    /// With `oci`: the name of a Secret of type kubernetes.io/dockerconfigjson. It is in the same namespace, or in
    /// witgate's namespace for a cluster policy or template. The ServiceAccount in `spec.serviceAccountName` must be
    /// allowed to get it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pull_secret: Option<String>,
    /// With `oci`: one or more cosign public keys, in PEM. One of the keys, or one of `identities`, must have
    /// signed the digest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub public_key: Option<String>,
    /// With `oci`: who may sign without a key. One of them, or one of the keys in `publicKey`, must have signed the
    /// digest. The cluster's administrator must have set `trustedRoots`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub identities: Option<Vec<Identity>>,
}

impl OciSource {
    pub(super) fn to_model(&self) -> Result<Option<Source>, InvalidSpec> {
        let Self { oci, pull_secret, public_key, identities } = self.clone();
        let Some(text) = oci else {
            let stray = pull_secret
                .map(|_| "pullSecret")
                .or(public_key.map(|_| "publicKey"))
                .or(identities.map(|_| "identities"));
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
        if identities.as_ref().is_some_and(Vec::is_empty) {
            return Err(InvalidSpec::new("spec.source.identities", "it names nobody; list a signer, or remove it"));
        }
        let identities = identities.unwrap_or_default();
        for (index, identity) in identities.iter().enumerate() {
            identity
                .check()
                .map_err(|problem| InvalidSpec::new(format!("spec.source.identities[{index}]"), problem))?;
        }
        let artifact = Artifact { repository: reference.repository, digest, pull_secret, public_key, identities };
        Ok(Some(Source::Oci(Arc::new(artifact))))
    }
}
