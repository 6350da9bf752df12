//! The kinds that can be audited, and the watches that say when their objects change.

use std::{collections::HashSet, sync::Arc, time::Duration};

use k8s_openapi::{
    api::core::v1::Namespace, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    kube_aggregator::pkg::apis::apiregistration::v1::APIService,
};
use kube::{
    Client,
    api::ApiResource,
    core::{GroupVersionKind, discovery::v2},
};
use serde_json::{Value, json};
use tokio::sync::Notify;
use witgate_api::resources::KindSelector;
use witgate_cluster::{Key, explain};
use witgate_reconcile::{Notice, Problem, Target, Watch, Watches};

use crate::{Term, fetch::Head, reports};

const PATIENCE: Duration = Duration::from_secs(10);
/// These change all the time, so only a policy that names them is shown them.
const RESTLESS: [(&str, &str); 3] = [("", "Event"), ("events.k8s.io", "Event"), ("coordination.k8s.io", "Lease")];

/// A kind that can be listed and watched, in its preferred version.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Served {
    pub(crate) api: Arc<ApiResource>,
    pub(crate) namespaced: bool,
}

pub(crate) fn selects(selector: &KindSelector, kind: &ApiResource) -> bool {
    let is_spared = kind.group == witgate_api::GROUP || RESTLESS.contains(&(&kind.group, &kind.kind));
    selector.covers(&kind.group, &kind.kind) && (!is_spared || selector.kinds.contains(&kind.kind))
}

pub(crate) async fn discover(client: &Client) -> Result<Vec<Served>, String> {
    let both =
        futures::future::try_join(client.list_core_api_versions_aggregated(), client.list_api_groups_aggregated());
    let answer = tokio::time::timeout(PATIENCE, both).await.map_err(|late| late.to_string())?;
    let (core, others) = answer.map_err(|error| explain(&error))?;
    // Judging the Reports would change them.
    let groups = core.items.into_iter().chain(others.items).flat_map(served_by);
    Ok(groups.filter(|served| served.api.group != reports::GROUP).collect())
}

/// A group's versions come in order of preference.
fn served_by(discovery: v2::APIGroupDiscovery) -> Vec<Served> {
    let group = discovery.metadata.and_then(|metadata| metadata.name).unwrap_or_default();
    let (mut served, mut seen) = (Vec::new(), HashSet::new());
    for v2::APIVersionDiscovery { version, resources, .. } in discovery.versions {
        for resource in resources {
            let is_readable = ["get", "list", "watch"].iter().all(|verb| resource.verbs.iter().any(|own| own == verb));
            let kind = resource.response_kind.and_then(|own| own.kind);
            let (Some(version), Some(kind), Some(plural)) = (&version, kind, resource.resource) else { continue };
            if is_readable && seen.insert(kind.clone()) {
                let api = ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(&group, version, &kind), &plural);
                served.push(Served { api: Arc::new(api), namespaced: resource.scope.as_deref() == Some("Namespaced") });
            }
        }
    }
    served
}

/// The watches that exist while anything is audited.
pub(crate) struct Surroundings {
    namespaces: Arc<Watch<Arc<Value>>>,
    feeds: Watches<Feed>,
    _definitions: [Watch<u64>; 2],
}

/// Tells all workers about one kind.
pub(crate) struct Feed {
    pub(crate) served: Served,
    namespaces: Arc<Watch<Arc<Value>>>,
    watch: Watch<u64>,
}

fn watch_versions(client: Client, target: Target, notify: impl Fn(Notice<u64>) + Send + Sync + 'static) -> Watch<u64> {
    Watch::spawn(client, Target { metadata_only: true, ..target }, |json| Head::of(json).version(), notify)
}

impl Surroundings {
    /// `redefined` is told when the cluster's kinds may have changed.
    pub(crate) fn new(term: &Term, redefined: &Arc<Notify>) -> Self {
        let (client, post) = (term.setup.services.cluster.client(), term.post.clone());
        let kinds = [ApiResource::erase::<CustomResourceDefinition>(&()), ApiResource::erase::<APIService>(&())];
        let definitions = kinds.map(|kind| {
            let redefined = redefined.clone();
            watch_versions(client.clone(), Target::new(&kind, None), move |_| redefined.notify_one())
        });
        let target = Target::new(&ApiResource::erase::<Namespace>(&()), None);
        let namespaces = Watch::spawn(client, target, namespace_of, move |notice| match notice {
            Notice::Object(key, _) => post.send(Some(&key.name), |mail| {
                mail.namespaces.insert(key.name.clone());
            }),
            Notice::State => post.send_to_all(|mail| mail.all_namespaces = true),
        });
        Self { namespaces: Arc::new(namespaces), feeds: Watches::default(), _definitions: definitions }
    }

    pub(crate) fn feed(&self, term: &Term, served: &Served) -> Arc<Feed> {
        self.feeds.share("", Target::new(&served.api, None), |target| {
            let (kind, post) = (served.api.clone(), term.post.clone());
            let watch = watch_versions(term.reader.clone(), target, move |notice| match notice {
                Notice::Object(key, version) => post.send(key.namespace.as_deref(), |mail| {
                    let key = Key { namespace: key.namespace.clone(), name: key.name.clone() };
                    mail.objects.entry(kind.clone()).or_default().insert(key, version.copied());
                }),
                Notice::State => post.send_to_all(|mail| {
                    mail.relisted.insert(kind.clone());
                }),
            });
            Feed { served: served.clone(), namespaces: self.namespaces.clone(), watch }
        })
    }
}

impl Feed {
    /// Whether every change from now on will be told. None until that is known, which is told too.
    pub(crate) fn state(&self) -> Option<Result<(), Problem>> {
        Some(self.watch.state()?.and(self.namespaces.state()?))
    }

    pub(crate) fn namespace(&self, name: &str) -> Option<Arc<Value>> {
        self.namespaces.get(None, name)
    }
}

/// As policies see it at admission.
fn namespace_of(json: &str) -> Arc<Value> {
    let mut namespace: Namespace = serde_json::from_str(json).unwrap_or_default();
    namespace.metadata.managed_fields = None;
    Arc::new(json!(namespace))
}
