//! Keeps a catalog current.

use std::{cmp::Reverse, collections::BTreeMap, pin::pin, sync::Arc, time::Duration};

use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
};
use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::{
        CustomResourceDefinition, CustomResourceDefinitionNames, CustomResourceDefinitionStatus,
        CustomResourceSubresources,
    },
    kube_aggregator::pkg::apis::apiregistration::v1::APIService,
};
use kube::{
    ResourceExt,
    api::{ApiResource, ObjectMeta},
    core::{GroupVersionKind, Version},
};
use serde::Deserialize;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{Catalog, Resource, ServedKind, Subresource, all_versions, catalog::GroupVersion};
use crate::{Backoff, Change, Cluster, explain};

/// The API server learns an extension server's kinds some time after its APIService changes, and then once a minute.
/// Nothing announces either, so discovery is repeated at intervals that grow from the first to the second.
const REPEAT: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(60));
const CUSTOM_VERBS: [&str; 8] = ["create", "delete", "deletecollection", "get", "list", "patch", "update", "watch"];

/// A CRD without its schemas, which can be large.
#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = CustomResourceDefinition)]
struct Definition {
    metadata: ObjectMeta,
    spec: DefinitionSpec,
    #[serde(default)]
    status: CustomResourceDefinitionStatus,
}

#[derive(Clone, Debug, Deserialize)]
struct DefinitionSpec {
    group: String,
    names: CustomResourceDefinitionNames,
    scope: String,
    versions: Vec<DefinitionVersion>,
}

#[derive(Clone, Debug, Deserialize)]
struct DefinitionVersion {
    name: String,
    served: bool,
    subresources: Option<CustomResourceSubresources>,
}

impl Definition {
    fn versions(self) -> Vec<GroupVersion> {
        let DefinitionSpec { group, names, scope, mut versions } = self.spec;
        let mut conditions = self.status.conditions.iter().flatten();
        let is_established = conditions.any(|condition| condition.type_ == "Established" && condition.status == "True");
        versions.sort_by_key(|version| Reverse((version.served, Version::parse(&version.name).priority())));
        let subresource = |name: &str, kind_group: &str, kind: &str| {
            let verbs = ["get", "patch", "update"].map(str::to_owned).into();
            Subresource { name: name.to_owned(), kind_group: kind_group.to_owned(), kind: kind.to_owned(), verbs }
        };
        let of_version = |DefinitionVersion { name, served, subresources }| {
            let api =
                ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(&group, &name, &names.kind), &names.plural);
            let CustomResourceSubresources { scale, status } = subresources.unwrap_or_default();
            let scale = scale.map(|_| subresource("scale", "autoscaling", "Scale"));
            let status = status.map(|_| subresource("status", &group, &names.kind));
            let kind = ServedKind {
                resource: Resource { api, namespaced: scope == "Namespaced" },
                verbs: if served && is_established { CUSTOM_VERBS.map(str::to_owned).into() } else { Vec::new() },
                subresources: scale.into_iter().chain(status).collect(),
            };
            GroupVersion { group: group.clone(), version: name, kinds: vec![kind], ..GroupVersion::default() }
        };
        versions.into_iter().map(of_version).collect()
    }
}

/// What an APIService says of the version that it names.
struct Registration {
    group: String,
    version: String,
    /// Whether an extension server serves it.
    is_aggregated: bool,
    outage: Option<String>,
}

impl Registration {
    fn of(service: APIService) -> Self {
        let (name, spec) = (service.name_any(), service.spec.unwrap_or_default());
        let mut conditions = service.status.and_then(|status| status.conditions).into_iter().flatten();
        let failed = conditions.find(|condition| condition.type_ == "Available" && condition.status != "True");
        let outage = failed.map(|condition| {
            format!("the APIService {name} is not available ({})", condition.reason.unwrap_or_default())
        });
        let (group, version) = (spec.group.unwrap_or_default(), spec.version.unwrap_or_default());
        Self { group, version, is_aggregated: spec.service.is_some(), outage }
    }
}

#[derive(Default)]
struct Sources {
    /// By the name of the CRD.
    custom: BTreeMap<String, Vec<GroupVersion>>,
    registrations: BTreeMap<String, Registration>,
    discovered: Option<Vec<GroupVersion>>,
}

impl Sources {
    fn is_registered(&self, version: &GroupVersion) -> bool {
        // The group of APIServices has none of its own.
        version.group == "apiregistration.k8s.io"
            || self.registrations.contains_key(&format!("{}.{}", version.version, version.group))
    }

    /// Discovery also lags behind the deletion of an APIService.
    fn may_change_unannounced(&self) -> bool {
        self.registrations.values().any(|api| api.is_aggregated)
            || self.discovered.iter().flatten().any(|version| !self.is_registered(version))
    }

    /// A version that is down keeps the kinds that it had, for as long as it has an APIService.
    fn take_discovery(&mut self, mut found: Vec<GroupVersion>) {
        for old in self.discovered.take().into_iter().flatten() {
            match found.iter_mut().find(|new| new.group == old.group && new.version == old.version) {
                Some(new) if new.outage.is_some() && new.kinds.is_empty() => {
                    (new.kinds, new.parentless) = (old.kinds, old.parentless);
                }
                None if self.is_registered(&old) => found.push(old),
                _ => {}
            }
        }
        self.discovered = Some(found);
    }

    /// Custom kinds come straight from their CRDs, which is ahead of discovery both when they come and when they go.
    fn set_definition(&mut self, name: String, versions: Option<Vec<GroupVersion>>) {
        let (plural, group) = name.split_once('.').unwrap_or_default();
        for version in self.discovered.iter_mut().flatten().filter(|version| version.group == group) {
            version.kinds.retain(|kind| kind.resource.api.plural != plural);
        }
        match versions {
            Some(versions) => self.custom.insert(name, versions),
            None => self.custom.remove(&name),
        };
    }

    fn catalog(&self) -> Option<Catalog> {
        let mut versions = self.discovered.clone()?;
        for Registration { group, version, outage, .. } in self.registrations.values().filter(|api| api.is_aggregated) {
            if let Some(known) = versions.iter_mut().find(|known| known.group == *group && known.version == *version) {
                (known.outage, known.is_aggregated) = (outage.clone().or(known.outage.take()), true);
            } else {
                let outage =
                    outage.clone().or_else(|| Some(format!("the APIService {version}.{group} has not answered yet")));
                versions.push(GroupVersion {
                    group: group.clone(),
                    outage,
                    is_aggregated: true,
                    ..GroupVersion::default()
                });
            }
        }
        Some(Catalog::new(self.custom.values().flatten().cloned().chain(versions)))
    }
}

/// Keeps `catalog` current for ever, from `None` until it is complete. At rest it makes no request, unless the cluster
/// has an aggregated API. A webhook rule for a custom kind can be in place before its first object can be created.
pub async fn follow_catalog(cluster: Cluster, catalog: watch::Sender<Option<Arc<Catalog>>>) {
    // A change costs a pass over all kinds, so those that come together are taken together.
    let mut definitions = pin!(
        cluster
            .watch::<Definition>()
            .map(|change| change.map(|crd| (crd.name_any(), crd.versions())))
            .ready_chunks(1024)
    );
    let mut services = pin!(cluster.watch::<APIService>().ready_chunks(1024));
    let (mut sources, mut are_definitions_listed, mut are_services_listed) = (Sources::default(), false, false);
    let (mut due, mut changed_at, mut backoff) = (None, Instant::now(), Backoff::default());
    let mut discovery: Option<BoxFuture<kube::Result<Vec<GroupVersion>>>> = None;
    loop {
        tokio::select! {
            Some(changes) = definitions.next() => for change in changes {
                match change {
                    Change::Put((name, versions)) => sources.set_definition(name, Some(versions)),
                    Change::Delete(key) => sources.set_definition(key.name, None),
                    Change::Unreadable { metadata, cause } => tracing::warn!(metadata.name, cause, "cannot read a CRD"),
                    Change::Synced => are_definitions_listed = true,
                }
            },
            Some(changes) = services.next() => for change in changes {
                let is_news = match change {
                    Change::Put(service) => {
                        let (name, new) = (service.name_any(), Registration::of(service));
                        new.is_aggregated | sources.registrations.insert(name, new).is_some_and(|old| old.is_aggregated)
                    }
                    Change::Delete(key) => sources.registrations.remove(&key.name).is_some_and(|old| old.is_aggregated),
                    Change::Unreadable { .. } => true,
                    // An API server that has restarted may have been upgraded.
                    Change::Synced => {
                        are_services_listed = true;
                        true
                    }
                };
                if is_news && are_services_listed {
                    (due, changed_at) = (Some(Instant::now()), Instant::now());
                }
            },
            Some(()) = OptionFuture::from(due.map(sleep_until)), if discovery.is_none() => {
                let client = cluster.client();
                (due, discovery) = (None, Some(async move { all_versions(&client).await }.boxed()));
                continue;
            }
            Some(found) = OptionFuture::from(discovery.as_mut()) => {
                discovery = None;
                let pause = match found {
                    Ok(found) => {
                        backoff.reset();
                        sources.take_discovery(found);
                        sources.may_change_unannounced().then(|| (changed_at.elapsed() / 4).clamp(REPEAT.0, REPEAT.1))
                    }
                    Err(error) => {
                        if !backoff.is_failing() {
                            tracing::warn!(cause = explain(&error), "cannot discover the cluster's kinds");
                        }
                        Some(backoff.pause())
                    }
                };
                due = due.or(pause.map(|pause| Instant::now() + pause));
            }
        }
        if let Some(new) = are_definitions_listed.then(|| sources.catalog()).flatten() {
            publish(&catalog, new);
        }
    }
}

fn publish(catalog: &watch::Sender<Option<Arc<Catalog>>>, new: Catalog) {
    let old = catalog.borrow().clone();
    if old.as_deref() == Some(&new) {
        return;
    }
    let old = old.unwrap_or_default();
    for (group, cause) in new.unavailable().iter().filter(|(group, _)| !old.unavailable().contains_key(*group)) {
        tracing::warn!(group, cause, "cannot discover the kinds of an API group");
    }
    catalog.send_replace(Some(Arc::new(new)));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_that_is_down_keeps_its_kinds_until_its_api_service_goes() {
        let api = ApiResource::from_gvk(&GroupVersionKind::gvk("a.io", "v1", "Gadget"));
        let kind =
            ServedKind { resource: Resource { api, namespaced: true }, verbs: Vec::new(), subresources: Vec::new() };
        let empty = GroupVersion { group: "a.io".into(), version: "v1".into(), ..GroupVersion::default() };
        let mut sources = Sources::default();
        let registration =
            Registration { group: "a.io".into(), version: "v1".into(), is_aggregated: true, outage: None };
        sources.registrations.insert("v1.a.io".into(), registration);
        let after = |sources: &mut Sources, found: Vec<GroupVersion>| {
            sources.take_discovery(found);
            let catalog = sources.catalog().unwrap();
            (catalog.kind("a.io", "Gadget").is_some(), catalog.unavailable().contains_key("a.io"))
        };
        assert_eq!(after(&mut sources, Vec::new()), (false, true));
        assert_eq!(after(&mut sources, vec![GroupVersion { kinds: vec![kind], ..empty.clone() }]), (true, false));
        assert_eq!(after(&mut sources, vec![GroupVersion { outage: Some("down".into()), ..empty }]), (true, true));
        sources.registrations.clear();
        assert_eq!(after(&mut sources, Vec::new()), (false, false));
    }
}
