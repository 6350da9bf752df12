//! Which resources serve which kinds. Policies name kinds, and webhook rules name resources.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::{
        CustomResourceDefinition, CustomResourceDefinitionNames, CustomResourceSubresources,
    },
    kube_aggregator::pkg::apis::apiregistration::v1::{APIService, APIServiceSpec},
};
use kube::{Client, Resource, api::ObjectMeta, core::discovery::v2, runtime::watcher};
use serde::Deserialize;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout},
};
use witgate_cluster::{Change, Key, explain};

use crate::publish;

const PATIENCE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);
/// The API server learns an extension server's kinds some time after its APIService changes.
const AGGREGATION: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(70)];

/// A resource or subresource, with the kind of the objects that admission sees there.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Endpoint {
    pub(crate) group: String,
    pub(crate) resource: String,
    pub(crate) subresource: Option<String>,
    pub(crate) kind_group: String,
    pub(crate) kind: String,
}

pub(crate) type Catalog = BTreeSet<Endpoint>;

/// A CRD without its schemas, which can be large.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = CustomResourceDefinition)]
struct Definition {
    metadata: ObjectMeta,
    spec: DefinitionSpec,
}

#[derive(Clone, Debug, Deserialize)]
struct DefinitionSpec {
    group: String,
    names: CustomResourceDefinitionNames,
    versions: Vec<DefinitionVersion>,
}

#[derive(Clone, Debug, Deserialize)]
struct DefinitionVersion {
    subresources: Option<CustomResourceSubresources>,
}

impl DefinitionSpec {
    fn endpoints(self) -> Vec<Endpoint> {
        let Self { group, names, versions } = self;
        let scales = versions.iter().filter_map(|version| version.subresources.as_ref()).any(|sub| sub.scale.is_some());
        let own =
            Endpoint { kind_group: group.clone(), group, resource: names.plural, subresource: None, kind: names.kind };
        let (subresource, kind_group, kind) = (Some("scale".into()), "autoscaling".into(), "Scale".into());
        scales.then(|| Endpoint { subresource, kind_group, kind, ..own.clone() }).into_iter().chain([own]).collect()
    }
}

/// Keeps `catalog` current for ever, from `None` until it is complete. It makes no request at rest.
///
/// Custom kinds come straight from their CRDs, which is ahead of discovery: a rule can be in place before the first
/// object can be created.
pub(crate) async fn follow(client: Client, catalog: watch::Sender<Option<Arc<Catalog>>>) {
    let paged = watcher::Config::default().page_size(25);
    let mut definitions = pin!(witgate_cluster::watch::<Definition>(client.clone(), paged));
    let mut services = pin!(witgate_cluster::watch::<APIService>(client.clone(), watcher::Config::default()));
    let (mut custom, mut custom_listed) = (BTreeMap::new(), false);
    // It only grows, so that an extension server that is down for a moment keeps its rules.
    let mut discovered: Option<Catalog> = None;
    let mut due = BTreeSet::new();
    loop {
        let next = due.first().copied();
        tokio::select! {
            Some(change) = definitions.next() => match change {
                Change::Put(crd) => drop(custom.insert(Key::of(&crd.metadata), crd.spec.endpoints())),
                Change::Delete(key) => drop(custom.remove(&key)),
                Change::Unreadable { metadata, cause } => tracing::warn!(metadata.name, cause, "cannot read a CRD"),
                Change::Synced => custom_listed = true,
            },
            Some(change) = services.next() => match change {
                Change::Synced => drop(due.insert(Instant::now())),
                Change::Put(APIService { spec: Some(APIServiceSpec { service: Some(_), .. }), .. })
                    if discovered.is_some() => due = AGGREGATION.map(|delay| Instant::now() + delay).into(),
                _ => continue,
            },
            () = sleep_until(next.unwrap_or_else(Instant::now)), if next.is_some() => {
                due.pop_first();
                match discover(&client).await {
                    Ok(found) => discovered.get_or_insert_default().extend(found),
                    Err(cause) => {
                        tracing::warn!(cause, "cannot discover the cluster's kinds");
                        due.insert(Instant::now() + RETRY);
                    }
                }
            }
        }
        if let Some(discovered) = discovered.as_ref().filter(|_| custom_listed) {
            publish(&catalog, Some(Arc::new(discovered.iter().chain(custom.values().flatten()).cloned().collect())));
        }
    }
}

async fn discover(client: &Client) -> Result<Vec<Endpoint>, String> {
    let both =
        async { tokio::try_join!(client.list_core_api_versions_aggregated(), client.list_api_groups_aggregated()) };
    let answer = timeout(PATIENCE, both).await.map_err(|_| format!("no answer within {PATIENCE:?}"))?;
    let (core, others) = answer.map_err(|error| explain(&error))?;
    Ok(core.items.into_iter().chain(others.items).flat_map(endpoints).collect())
}

fn endpoints(discovery: v2::APIGroupDiscovery) -> Vec<Endpoint> {
    let group = discovery.metadata.and_then(|metadata| metadata.name).unwrap_or_default();
    let mut found = Vec::new();
    for served in discovery.versions.into_iter().flat_map(|version| version.resources) {
        let Some(resource) = served.resource else { continue };
        let subresources = served.subresources.into_iter().map(|sub| (sub.subresource, sub.response_kind));
        for (subresource, kind) in subresources.chain([(None, served.response_kind)]) {
            let Some(v2::GroupVersionKind { group: kind_group, kind: Some(kind), .. }) = kind else { continue };
            let kind_group = kind_group.filter(|own| !own.is_empty()).unwrap_or_else(|| group.clone());
            found.push(Endpoint { group: group.clone(), resource: resource.clone(), subresource, kind_group, kind });
        }
    }
    found
}
