//! Whether a loaded policy really judges requests: the API server has its rules, and what it rests on is current.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use kube::api::ApiResource;
use witgate_api::{
    GROUP,
    format::{Formats, Role},
    model::{Id, Source},
    resources::KINDS,
};
use witgate_cluster::{Catalog, ServedKind};
use witgate_evaluate::{ClusterFacts, KnownKind, KnownKinds, LoadedPolicy, PolicySet, SyncedData};

use crate::Services;

/// What one replica knows. By default it knows nothing yet, and every status is left as it is.
#[derive(Clone, Default)]
pub struct Coverage {
    /// The newest set whose webhook rules the API server has. None also if the lease holder is late with later ones.
    pub set: Option<Arc<PolicySet>>,
    pub obstacles: Obstacles,
    /// As of those rules, so that a policy for a new kind turns Ready only once that kind is sent.
    pub facts: Option<Arc<ClusterFacts>>,
}

impl Services {
    /// For a guard, with the newest kinds, since a CRD and its policy are often applied together.
    pub fn newest_facts(&self) -> Option<ClusterFacts> {
        let mut facts = ClusterFacts::clone(self.coverage.borrow().facts.as_ref()?);
        let catalog = self.catalog.borrow().clone()?;
        facts.kinds = known_kinds(&catalog);
        Some(facts)
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Obstacles {
    /// Why the policies outside the covered set have no rules, unless those are just on their way.
    pub rules: Option<Obstacle>,
    /// The policies that name a kind whose API group is down, so that no rule can name its resource.
    pub(crate) undiscovered: BTreeMap<Id, Obstacle>,
    pub(crate) stale: Vec<StaleWatch>,
    pub(crate) narrowed: Narrowed,
}

/// What follows from the selectors that others have added to the webhook entries, and from rules that were refused.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Narrowed {
    /// The policies that are not sent what they are for.
    pub(crate) obstacles: BTreeMap<Id, Obstacle>,
    /// The cluster's policies that are in force with an exception.
    pub(crate) caveats: BTreeMap<Id, String>,
    /// Why required templates are not sent the Pods that they have to hold.
    pub(crate) requirements: Option<Obstacle>,
    /// A line about each narrowing, for the administrator.
    pub(crate) notices: Vec<String>,
}

/// The reason and the message of a `Ready` condition that is false.
#[derive(Clone, Debug, PartialEq)]
pub struct Obstacle {
    pub reason: &'static str,
    pub message: String,
}

/// A broken watch of objects that verdicts rest on.
#[derive(Clone, PartialEq)]
pub(crate) struct StaleWatch {
    pub(crate) resource: ApiResource,
    pub(crate) dependents: Dependents,
    /// None while the break may still be a short one. Until then no status changes, for better or worse.
    pub(crate) obstacle: Option<Obstacle>,
}

/// The policies whose verdicts rest on some kind of object.
#[derive(Clone, PartialEq)]
pub(crate) enum Dependents {
    All,
    /// The policies that are objects of the watched kind.
    Themselves,
    ModuleUsers,
    ServiceAccountUsers,
    /// The policies of other projects' kinds.
    OfFormats,
    InventoryReaders,
    /// The policies of one namespace, or the cluster's, that claim keys for objects of the watched kind.
    Claimants(Option<String>),
}

impl Dependents {
    /// For a kind that the controller watches with its own rights. None if no verdict rests on it.
    pub(crate) fn of(ApiResource { group, kind, .. }: &ApiResource, formats: &Formats) -> Option<Self> {
        Some(match (group.as_str(), kind.as_str()) {
            ("", "Namespace") | (GROUP, "PolicyWaiver") => Self::All,
            // The webhook rules follow from these.
            ("admissionregistration.k8s.io" | "apiextensions.k8s.io" | "apiregistration.k8s.io", _) => Self::All,
            ("", "ServiceAccount") => Self::ServiceAccountUsers,
            (GROUP, "WasmModule" | "WasmModuleChunk" | "ClusterWasmModule" | "ClusterWasmModuleChunk") => {
                Self::ModuleUsers
            }
            (GROUP, "WasmPolicy" | "ClusterWasmPolicy" | "ClusterWasmTemplate") => Self::Themselves,
            (GROUP, _) => return None,
            _ => match formats.role(group, kind)? {
                Role::Policy => Self::Themselves,
                Role::Support => Self::OfFormats,
                Role::Template | Role::Unread => return None,
            },
        })
    }
}

impl StaleWatch {
    fn affects(&self, loaded: &LoadedPolicy, synced_data: &SyncedData) -> bool {
        let policy = loaded.policy();
        match self.dependents {
            Dependents::All => true,
            Dependents::Themselves => policy.id.kind == self.resource.kind,
            Dependents::ModuleUsers => {
                matches!(policy.source, Source::Module(_) | Source::Oci(_))
                    && policy.id.namespace.is_none() == self.resource.kind.starts_with("Cluster")
            }
            Dependents::ServiceAccountUsers => policy.service_account.is_some(),
            Dependents::OfFormats => KINDS.iter().all(|kind| kind.name != policy.id.kind),
            Dependents::Claimants(ref namespace) => {
                policy.id.namespace == *namespace && loaded.claims_for(&self.resource.group, &self.resource.kind)
            }
            Dependents::InventoryReaders => synced_data.shows(loaded, &self.resource.api_version, &self.resource.kind),
        }
    }
}

/// A [`Coverage`] that is ready to be asked about many policies.
pub struct Covered<'a> {
    pub coverage: Coverage,
    /// The addresses of the covered policies, which hold for as long as `coverage` lives.
    addresses: HashSet<*const LoadedPolicy>,
    synced_data: &'a SyncedData,
}

impl<'a> Covered<'a> {
    pub fn new(services: &'a Services) -> Self {
        let coverage = services.coverage.borrow().clone();
        let addresses = coverage.set.iter().flat_map(|set| set.policies()).map(Arc::as_ptr).collect();
        Self { coverage, addresses, synced_data: services.evaluator.synced_data() }
    }

    /// Whether `policy` checks requests, or why not. None while that is not known yet.
    pub fn of(&self, policy: &Arc<LoadedPolicy>) -> Option<Result<(), Obstacle>> {
        let Obstacles { rules, undiscovered, stale, narrowed } = &self.coverage.obstacles;
        let has_rules = self.addresses.contains(&Arc::as_ptr(policy));
        let stale: Vec<_> = stale.iter().filter(|watch| watch.affects(policy, self.synced_data)).collect();
        let obstacle = rules.as_ref().filter(|_| !has_rules);
        let obstacle =
            obstacle.or(stale.iter().find_map(|watch| watch.obstacle.as_ref())).or(undiscovered.get(policy.id()));
        match obstacle.or(narrowed.obstacles.get(policy.id())) {
            Some(obstacle) => Some(Err(obstacle.clone())),
            None => (has_rules && stale.is_empty()).then_some(Ok(())),
        }
    }
}

/// A cluster's discovery, as the checks of policies take it.
pub fn known_kinds(catalog: &Catalog) -> KnownKinds {
    let mut kinds = Vec::new();
    for ServedKind { resource, verbs, subresources } in catalog.kinds() {
        let ApiResource { group, kind, .. } = &resource.api;
        let namespaced = Some(resource.namespaced);
        let verbs = Some(verbs.as_slice()).filter(|verbs| !verbs.is_empty());
        kinds.push(KnownKind::new(group, kind, namespaced, verbs).in_versions(catalog.versions(group, kind)));
        // Discovery does not say which subresources take a CONNECT.
        for other in
            subresources.iter().filter(|other| catalog.versions(&other.kind_group, &other.kind).next().is_none())
        {
            kinds.push(KnownKind::new(&other.kind_group, &other.kind, namespaced, None));
        }
    }
    // Some subresources have no parent, or exist only in a version that is not the preferred one.
    let listed: HashSet<_> = kinds.iter().map(|known| (known.group.clone(), known.kind.clone())).collect();
    for endpoint in catalog.iter() {
        if !listed.contains(&(endpoint.kind_group.clone(), endpoint.kind.clone())) {
            kinds.push(KnownKind::new(&endpoint.kind_group, &endpoint.kind, None, None));
        }
    }
    KnownKinds::of_cluster(kinds, catalog.unavailable().keys().cloned().collect())
}
