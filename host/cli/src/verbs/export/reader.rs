//! Reads the cluster with the caller's own rights. Being forbidden is an answer; any other failure ends the export.

use std::{collections::BTreeMap, pin::pin};

use anyhow::{anyhow, bail};
use futures::StreamExt;
use kube::api::{DynamicObject, ListParams};
use serde_json::{Value, json};
use witgate_api::schema::suggest;
use witgate_cluster::{Catalog, Cluster, Resource, explain, pages};

const PAGE: u32 = 500;
/// kubectl's short names for workloads.
const SHORT_NAMES: [(&str, &str); 7] = [
    ("cj", "CronJob.batch"),
    ("deploy", "Deployment.apps"),
    ("ds", "DaemonSet.apps"),
    ("po", "Pod"),
    ("rc", "ReplicationController"),
    ("rs", "ReplicaSet.apps"),
    ("sts", "StatefulSet.apps"),
];

pub(crate) struct Reader {
    pub(super) cluster: Cluster,
    pub(super) catalog: Catalog,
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
    pub(crate) async fn new(cluster: Cluster) -> anyhow::Result<Self> {
        let catalog = cluster.discover().await;
        let catalog = catalog.map_err(|error| anyhow!("cannot discover the cluster's kinds: {}", explain(&error)))?;
        let unavailable = catalog.unavailable().clone();
        let kinds = catalog.kinds().iter().filter(|kind| kind.supports("list")).map(|kind| kind.resource.clone());
        let kinds = kinds.filter(|resource| !unavailable.contains_key(&resource.api.group)).collect();
        Ok(Self { cluster, catalog, kinds, unavailable })
    }

    pub(crate) fn kind(&self, group: &str, kind: &str) -> Option<Resource> {
        self.kinds.iter().find(|Resource { api, .. }| api.group == group && api.kind == kind).cloned()
    }

    /// The kind that a user means by `Kind`, `Kind.group`, a plural or a workload's short name.
    pub(crate) fn named(&self, name: &str) -> anyhow::Result<Resource> {
        let name = SHORT_NAMES.iter().find(|(short, _)| *short == name).map_or(name, |(_, long)| long);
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
            [first, ..] => Ok(Resource::clone(first)),
            [] => {
                let hint = suggest(kind, self.kinds.iter().map(|resource| resource.api.kind.as_str()));
                bail!("the cluster serves no such kind{hint}")
            }
        }
    }

    pub(super) async fn get(&self, resource: &Resource, namespace: Option<&str>, name: &str) -> anyhow::Result<Found> {
        match resource.objects(self.cluster.client(), namespace).get_opt(name).await {
            Ok(found) => Ok(found.map_or(Found::Absent, |object| Found::Object(typed(resource, &object)))),
            Err(kube::Error::Api(status)) if status.is_forbidden() => Ok(Found::Forbidden),
            Err(error) => bail!("cannot read the {} {name}: {}", resource.api.kind, explain(&error)),
        }
    }

    /// The OpenAPI schemas of one version of a group, by name. Null if it has none, or if they are forbidden.
    pub(super) async fn schemas(&self, group: &str, version: &str) -> anyhow::Result<Value> {
        let request = http::Request::get(format!("/openapi/v3/apis/{group}/{version}")).body(Vec::new())?;
        match self.cluster.client().request::<Value>(request).await {
            Ok(mut document) => Ok(document.pointer_mut("/components/schemas").map(Value::take).unwrap_or_default()),
            Err(kube::Error::Api(status)) if status.is_forbidden() || status.is_not_found() => Ok(Value::Null),
            Err(error) => bail!("cannot read the schemas of {group}/{version}: {}", explain(&error)),
        }
    }

    /// Gives `take` one page of objects at a time. False if listing them is forbidden.
    pub(super) async fn for_each_page(
        &self,
        resource: &Resource,
        namespace: Option<&str>,
        mut take: impl FnMut(Vec<Value>) -> anyhow::Result<()>,
    ) -> anyhow::Result<bool> {
        let api = resource.objects(self.cluster.client(), namespace);
        let mut pages = pin!(pages(api, ListParams::default().limit(PAGE)).enumerate());
        while let Some((index, page)) = pages.next().await {
            match page {
                Ok(objects) => take(objects.iter().map(|object| typed(resource, object)).collect())?,
                Err(kube::Error::Api(status)) if status.is_forbidden() && index == 0 => return Ok(false),
                Err(error) => bail!("cannot list {}: {}", resource.api.plural, explain(&error)),
            }
        }
        Ok(true)
    }

    /// None if listing is forbidden.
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
        Ok(self.for_each_page(resource, namespace, take).await?.then_some(all))
    }
}

/// Adds the object's type, and drops the metadata that changes by itself or repeats the object.
fn typed(resource: &Resource, object: &DynamicObject) -> Value {
    let mut object = json!(object);
    object["apiVersion"] = json!(resource.api.api_version);
    object["kind"] = json!(resource.api.kind);
    if let Some(metadata) = object["metadata"].as_object_mut() {
        metadata.remove("managedFields");
        metadata.remove("resourceVersion");
        if let Some(Value::Object(annotations)) = metadata.get_mut("annotations") {
            annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
        }
    }
    object
}
