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
use kube::{ResourceExt, api::ObjectMeta, core::Version};
use serde::Deserialize;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{Catalog, DefinitionRevision, GroupVersion, Resource, ServedKind, Subresource, documents::all_versions};
use crate::{Backoff, Change, Cluster, explain};

/// The API server learns an extension server's kinds some time after its APIService changes, and then once a minute.
/// Nothing announces either, so discovery is repeated at intervals that grow from the shortest to the longest.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(500);
const LONGEST_INTERVAL: Duration = Duration::from_secs(60);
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
        let ObjectMeta { name, uid, generation, .. } = self.metadata;
        let revision = DefinitionRevision { name: name.unwrap_or_default(), uid, generation };
        let DefinitionSpec { group, names, scope, mut versions } = self.spec;
        let mut conditions = self.status.conditions.iter().flatten();
        let is_established = conditions.any(|condition| condition.type_ == "Established" && condition.status == "True");
        versions.sort_by_key(|version| Reverse((version.served, Version::parse(&version.name).priority())));
        let subresource = |name: &str, kind_group: &str, kind: &str| Subresource {
            name: name.to_owned(),
            kind_group: kind_group.to_owned(),
            kind: kind.to_owned(),
        };
        let of_version = |DefinitionVersion { name, served, subresources }| {
            let CustomResourceSubresources { scale, status } = subresources.unwrap_or_default();
            let scale = scale.map(|_| subresource("scale", "autoscaling", "Scale"));
            let status = status.map(|_| subresource("status", &group, &names.kind));
            let kind = ServedKind {
                resource: Resource::new(&group, &name, &names.kind, &names.plural, scope == "Namespaced"),
                verbs: if served && is_established { CUSTOM_VERBS.map(str::to_owned).into() } else { Vec::new() },
                subresources: scale.into_iter().chain(status).collect(),
            };
            let definition = Some(revision.clone());
            GroupVersion {
                group: group.clone(),
                version: name,
                kinds: vec![kind],
                definition,
                ..GroupVersion::default()
            }
        };
        versions.into_iter().map(of_version).collect()
    }
}

/// The version that an APIService names, without its kinds.
fn version_of(service: APIService) -> GroupVersion {
    let name = service.name_any();
    let spec = service.spec.unwrap_or_default();
    let mut conditions = service.status.and_then(|status| status.conditions).into_iter().flatten();
    let failed = conditions.find(|condition| condition.type_ == "Available" && condition.status != "True");
    let reason = failed.map(|condition| condition.reason.unwrap_or_default());
    GroupVersion {
        group: spec.group.unwrap_or_default(),
        version: spec.version.unwrap_or_default(),
        is_aggregated: spec.service.is_some(),
        outage: reason.map(|reason| format!("the APIService {name} is not available ({reason})")),
        ..GroupVersion::default()
    }
}

#[derive(Default)]
struct Sources {
    /// By the name of the CRD.
    custom: BTreeMap<String, Vec<GroupVersion>>,
    /// By the name of the APIService.
    api_services: BTreeMap<String, GroupVersion>,
    discovered: Option<Vec<GroupVersion>>,
}

impl Sources {
    fn is_registered(&self, version: &GroupVersion) -> bool {
        // The group of APIServices has no APIService of its own.
        version.group == "apiregistration.k8s.io"
            || self.api_services.contains_key(&format!("{}.{}", version.version, version.group))
    }

    /// Discovery also lags behind the deletion of an APIService.
    fn may_change_unannounced(&self) -> bool {
        self.api_services.values().any(|service| service.is_aggregated)
            || self.discovered.iter().flatten().any(|version| !self.is_registered(version))
    }

    /// A version that is down keeps the kinds that it had, for as long as it has an APIService.
    fn take_discovery(&mut self, mut found: Vec<GroupVersion>) {
        for old in self.discovered.take().into_iter().flatten() {
            match found.iter_mut().find(|new| new.group == old.group && new.version == old.version) {
                Some(new) if new.outage.is_some() && new.kinds.is_empty() => {
                    new.kinds = old.kinds;
                    new.parentless = old.parentless;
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
        for service in self.api_services.values().filter(|service| service.is_aggregated) {
            let GroupVersion { group, version, outage, .. } = service;
            if let Some(known) = versions.iter_mut().find(|known| known.group == *group && known.version == *version) {
                known.outage = outage.clone().or(known.outage.take());
                known.is_aggregated = true;
            } else {
                let unanswered = || Some(format!("the APIService {version}.{group} has not answered yet"));
                versions.push(GroupVersion { outage: outage.clone().or_else(unanswered), ..service.clone() });
            }
        }
        Some(Catalog::new(self.custom.values().flatten().cloned().chain(versions)))
    }
}

/// Keeps `catalog` current for ever, from `None` until it is complete. At rest it makes no request, unless the cluster
/// has an aggregated API. A webhook rule for a custom kind can be in place before its first object can be created.
pub async fn follow_catalog(cluster: Cluster, catalog: watch::Sender<Option<Arc<Catalog>>>) {
    // A change costs a pass over all kinds, so changes that come together are handled together.
    let mut definitions = pin!(cluster.watch::<Definition>().ready_chunks(1024));
    let mut services = pin!(cluster.watch::<APIService>().ready_chunks(1024));
    let mut sources = Sources::default();
    let (mut are_definitions_listed, mut are_services_listed) = (false, false);
    let mut due = None;
    let mut changed_at = Instant::now();
    let mut backoff = Backoff::default();
    let mut discovery: Option<BoxFuture<kube::Result<Vec<GroupVersion>>>> = None;
    loop {
        tokio::select! {
            Some(changes) = definitions.next() => for change in changes {
                match change {
                    Change::Put(crd) => sources.set_definition(crd.name_any(), Some(crd.versions())),
                    Change::Delete(key) => sources.set_definition(key.name, None),
                    Change::Unreadable { metadata, cause } => tracing::warn!(metadata.name, cause, "cannot read a CRD"),
                    Change::Synced => are_definitions_listed = true,
                }
            },
            Some(changes) = services.next() => for change in changes {
                let needs_discovery = match change {
                    Change::Put(service) => {
                        let name = service.name_any();
                        let new = version_of(service);
                        new.is_aggregated | sources.api_services.insert(name, new).is_some_and(|old| old.is_aggregated)
                    }
                    Change::Delete(key) => sources.api_services.remove(&key.name).is_some_and(|old| old.is_aggregated),
                    Change::Unreadable { .. } => true,
                    // An API server that has restarted may have been upgraded.
                    Change::Synced => {
                        are_services_listed = true;
                        true
                    }
                };
                if needs_discovery && are_services_listed {
                    changed_at = Instant::now();
                    due = Some(changed_at);
                }
            },
            Some(()) = OptionFuture::from(due.map(sleep_until)), if discovery.is_none() => {
                due = None;
                discovery = Some(all_versions(cluster.client()).boxed());
                continue;
            }
            Some(found) = OptionFuture::from(discovery.as_mut()) => {
                discovery = None;
                let pause = match found {
                    Ok(found) => {
                        backoff.reset();
                        sources.take_discovery(found);
                        let interval = (changed_at.elapsed() / 4).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
                        sources.may_change_unannounced().then_some(interval)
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
        if are_definitions_listed && let Some(new) = sources.catalog() {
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
        let resource = Resource::new("a.io", "v1", "Gadget", "gadgets", true);
        let kind = ServedKind { resource, verbs: Vec::new(), subresources: Vec::new() };
        let empty = GroupVersion { group: "a.io".into(), version: "v1".into(), ..GroupVersion::default() };
        let mut sources = Sources::default();
        sources.api_services.insert("v1.a.io".into(), GroupVersion { is_aggregated: true, ..empty.clone() });
        let after = |sources: &mut Sources, found: Vec<GroupVersion>| {
            sources.take_discovery(found);
            let catalog = sources.catalog().unwrap();
            (catalog.kind("a.io", "Gadget").is_some(), catalog.unavailable().contains_key("a.io"))
        };
        assert_eq!(after(&mut sources, Vec::new()), (false, true));
        assert_eq!(after(&mut sources, vec![GroupVersion { kinds: vec![kind], ..empty.clone() }]), (true, false));
        assert_eq!(after(&mut sources, vec![GroupVersion { outage: Some("down".into()), ..empty }]), (true, true));
        sources.api_services.clear();
        assert_eq!(after(&mut sources, Vec::new()), (false, false));
    }
}
