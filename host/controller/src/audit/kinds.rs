//! The kinds that can be audited, and the watches that say when their objects change.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Namespace;
use kube::api::ApiResource;
use serde_json::{Value, json};
use witgate_api::resources::KindSelector;
use witgate_cluster::{Catalog, Key, Notice, ServedKind, Target, Watch, Watches};
use witgate_reconcile::Problem;

use crate::audit::{Term, fetch::Head, reports};

/// A kind that can be listed and watched, in its preferred version.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Served {
    pub(crate) api: Arc<ApiResource>,
    pub(crate) namespaced: bool,
    pub(crate) is_aggregated: bool,
}

pub(crate) fn selects(selector: &KindSelector, kind: &ApiResource) -> bool {
    witgate_evaluate::wildcards::selects(selector, &kind.group, &kind.kind)
}

pub(crate) fn auditable(catalog: &Catalog) -> Vec<Served> {
    let is_readable = |kind: &&ServedKind| ["get", "list", "watch"].iter().all(|verb| kind.supports(verb));
    let resources = catalog.kinds().iter().filter(is_readable).map(|kind| &kind.resource);
    // Judging the Reports would change them.
    let served = resources.filter(|resource| resource.api.group != reports::GROUP).map(|resource| Served {
        api: Arc::new(resource.api.clone()),
        namespaced: resource.namespaced,
        is_aggregated: catalog.is_aggregated(&resource.api.group),
    });
    served.collect()
}

/// The watches that exist while anything is audited.
pub(crate) struct Surroundings {
    namespaces: Arc<Watch<Arc<Value>>>,
    feeds: Watches<Feed>,
}

/// Tells all workers about one kind.
pub(crate) struct Feed {
    pub(crate) served: Served,
    namespaces: Arc<Watch<Arc<Value>>>,
    watch: Watch<u64>,
}

impl Surroundings {
    pub(crate) fn new(term: &Term) -> Self {
        let (account, post) = (term.audit.services.cluster.account(), term.post.clone());
        let target = Target::new(&ApiResource::erase::<Namespace>(&()), None);
        let namespaces = Watch::spawn(account, target, namespace_of, move |notice| match notice {
            Notice::Object(key, _) => post.send(Some(&key.name), |mail| {
                mail.namespaces.insert(key.name.clone());
            }),
            Notice::State => post.send_to_all(|mail| mail.all_namespaces = true),
        });
        Self { namespaces: Arc::new(namespaces), feeds: Watches::default() }
    }

    pub(crate) fn feed(&self, term: &Term, served: &Served) -> Arc<Feed> {
        let target = Target { metadata_only: true, ..Target::new(&served.api, None) };
        self.feeds.share(&term.reader, target, |target| {
            let (kind, post) = (served.api.clone(), term.post.clone());
            let version = |json: &str| Head::of(json).version();
            let watch = Watch::spawn(&term.reader, target, version, move |notice| match notice {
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
        Some(self.watch.state()?.and(self.namespaces.state()?).map_err(Problem::from))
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
