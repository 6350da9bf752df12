//! Reads the cluster with the caller's own rights. Being forbidden is an answer; any other failure ends the export.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, bail};
use kube::api::{DynamicObject, ListParams};
use serde_json::{Value, json};
use witgate_api::schema::suggest;
use witgate_cluster::{Cluster, Resource, explain};

const PAGE: u32 = 500;

pub(super) struct Reader {
    pub(super) cluster: Cluster,
    /// Each kind that can be listed, in its preferred version.
    pub(super) kinds: Vec<Resource>,
    /// The groups whose kinds are not known, each with the cause.
    pub(super) unavailable: BTreeMap<String, String>,
}

pub(super) enum Found {
    Object(Value),
    Absent,
    Forbidden,
}

impl Reader {
    pub(super) async fn new(cluster: Cluster) -> anyhow::Result<Self> {
        let catalog = cluster.discover().await;
        let catalog = catalog.map_err(|error| anyhow!("cannot discover the cluster's kinds: {}", explain(&error)))?;
        let unavailable = catalog.unavailable().clone();
        let kinds = catalog.kinds().iter().filter(|kind| kind.supports("list")).map(|kind| kind.resource.clone());
        let kinds = kinds.filter(|resource| !unavailable.contains_key(&resource.api.group)).collect();
        Ok(Self { cluster, kinds, unavailable })
    }

    pub(super) fn kind(&self, group: &str, kind: &str) -> Option<Resource> {
        self.kinds.iter().find(|own| own.api.group == group && own.api.kind == kind).cloned()
    }

    /// The kind that a user means by `Kind`, `Kind.group` or a plural.
    pub(super) fn named(&self, name: &str) -> anyhow::Result<Resource> {
        let (kind, group) = name.split_once('.').map_or((name, None), |(kind, group)| (kind, Some(group)));
        if let Some(cause) = group.and_then(|group| self.unavailable.get(group)) {
            bail!("{cause}");
        }
        let is_meant = |Resource { api, .. }: &&Resource| {
            (api.kind.eq_ignore_ascii_case(kind) || api.plural == kind) && group.is_none_or(|group| group == api.group)
        };
        let meant: Vec<_> = self.kinds.iter().filter(is_meant).collect();
        match meant.as_slice() {
            [one, other, ..] if !one.api.group.is_empty() => {
                bail!("both {} and {} have this kind; add the group", one.api.group, other.api.group)
            }
            _ => meant.first().map(|own| Resource::clone(own)).with_context(|| {
                let hint = suggest(kind, self.kinds.iter().map(|own| own.api.kind.as_str()));
                format!("the cluster serves no such kind{hint}")
            }),
        }
    }

    pub(super) async fn get(&self, resource: &Resource, namespace: Option<&str>, name: &str) -> anyhow::Result<Found> {
        match resource.objects(self.cluster.client(), namespace).get_opt(name).await {
            Ok(found) => Ok(found.map_or(Found::Absent, |object| Found::Object(typed(resource, &object)))),
            Err(kube::Error::Api(status)) if status.is_forbidden() => Ok(Found::Forbidden),
            Err(error) => bail!("cannot read the {} {name}: {}", resource.api.kind, explain(&error)),
        }
    }

    /// Gives `take` one page of objects at a time. False if listing them is forbidden.
    pub(super) async fn pages(
        &self,
        resource: &Resource,
        namespace: Option<&str>,
        mut take: impl FnMut(Vec<Value>) -> anyhow::Result<()>,
    ) -> anyhow::Result<bool> {
        let (api, mut params) = (resource.objects(self.cluster.client(), namespace), ListParams::default().limit(PAGE));
        loop {
            let page = match api.list(&params).await {
                Ok(page) => page,
                Err(kube::Error::Api(status)) if status.is_forbidden() && params.continue_token.is_none() => {
                    return Ok(false);
                }
                Err(error) => bail!("cannot list {}: {}", resource.api.plural, explain(&error)),
            };
            take(page.items.iter().map(|object| typed(resource, object)).collect())?;
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(true);
            }
        }
    }

    /// None if it is forbidden.
    pub(super) async fn list(
        &self,
        resource: &Resource,
        namespace: Option<&str>,
    ) -> anyhow::Result<Option<Vec<Value>>> {
        let mut all = Vec::new();
        let take = |page| {
            all.extend(page);
            Ok(())
        };
        Ok(self.pages(resource, namespace, take).await?.then_some(all))
    }
}

/// With its type, and without what changes by itself or repeats the object.
fn typed(resource: &Resource, object: &DynamicObject) -> Value {
    let mut object = json!(object);
    (object["apiVersion"], object["kind"]) = (json!(resource.api.api_version), json!(resource.api.kind));
    if let Some(metadata) = object["metadata"].as_object_mut() {
        metadata.remove("managedFields");
        metadata.remove("resourceVersion");
        if let Some(Value::Object(annotations)) = metadata.get_mut("annotations") {
            annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
        }
    }
    object
}

/// A policy as its author would write it, with `spec` in place of the stored one.
pub(super) fn as_written(stored: &Value, spec: Value) -> Value {
    let mut metadata = stored["metadata"].as_object().cloned().unwrap_or_default();
    metadata.retain(|field, value| {
        ["name", "namespace", "labels", "annotations"].contains(&&**field) && *value != json!({})
    });
    json!({"apiVersion": stored["apiVersion"], "kind": stored["kind"], "metadata": metadata, "spec": spec})
}
