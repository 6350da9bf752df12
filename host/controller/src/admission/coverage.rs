//! Whether a loaded policy really judges requests: the API server has its rules, and what it rests on is current.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use kube::api::ApiResource;
use witgate_api::{
    format::{Formats, Role},
    model::{Id, Source},
    resources::KINDS,
};
use witgate_evaluate::{ClusterFacts, LoadedPolicy, PolicySet, SyncedData};

use crate::{Services, admission::known_kinds};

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
    pub undiscovered: BTreeMap<Id, Obstacle>,
    pub stale: Vec<StaleView>,
    pub narrowed: Narrowed,
}

/// What follows from the selectors that others have added to the webhook entries, and from rules that were refused.
#[derive(Clone, Default, PartialEq)]
pub struct Narrowed {
    /// The policies that are not sent what they are for.
    pub obstacles: BTreeMap<Id, Obstacle>,
    /// The cluster's policies that are in force with an exception.
    pub caveats: BTreeMap<Id, String>,
    /// Why required templates are not sent the Pods that they have to hold.
    pub requirements: Option<Obstacle>,
    /// All of it, for the administrator.
    pub notices: Vec<String>,
}

/// The reason and the message of a `Ready` condition that is false.
#[derive(Clone, Debug, PartialEq)]
pub struct Obstacle {
    pub reason: &'static str,
    pub message: String,
}

/// A broken watch of objects that verdicts rest on.
#[derive(Clone, PartialEq)]
pub struct StaleView {
    pub resource: ApiResource,
    pub dependants: Dependants,
    /// None while it may be only a moment's break. Until then no status changes, for better or worse.
    pub obstacle: Option<Obstacle>,
}

/// The policies whose verdicts rest on some kind of object.
#[derive(Clone, Copy, PartialEq)]
pub enum Dependants {
    All,
    /// Those that are objects of the kind.
    Themselves,
    ModuleUsers {
        of_tenants: bool,
    },
    ServiceAccountUsers,
    /// Those of other projects' kinds.
    OfFormats,
    InventoryReaders,
}

impl Dependants {
    /// For a kind that the controller watches with its own rights. None if no verdict rests on it.
    pub fn of(ApiResource { group, kind, .. }: &ApiResource, formats: &Formats) -> Option<Self> {
        Some(match (group.as_str(), kind.as_str()) {
            ("", "Namespace") | (witgate_api::GROUP, "PolicyWaiver") => Self::All,
            // The webhook rules follow from these.
            ("admissionregistration.k8s.io" | "apiextensions.k8s.io" | "apiregistration.k8s.io", _) => Self::All,
            ("", "ServiceAccount") => Self::ServiceAccountUsers,
            (witgate_api::GROUP, "WasmModule" | "WasmModuleChunk") => Self::ModuleUsers { of_tenants: true },
            (witgate_api::GROUP, "ClusterWasmModule" | "ClusterWasmModuleChunk") => {
                Self::ModuleUsers { of_tenants: false }
            }
            (witgate_api::GROUP, "WasmPolicy" | "ClusterWasmPolicy" | "ClusterWasmTemplate") => Self::Themselves,
            (witgate_api::GROUP, _) => return None,
            _ => match formats.role(group, kind)? {
                Role::Policy => Self::Themselves,
                Role::Support => Self::OfFormats,
                Role::Template | Role::Unread => return None,
            },
        })
    }
}

impl StaleView {
    fn affects(&self, loaded: &LoadedPolicy, inventory: &SyncedData) -> bool {
        let policy = loaded.policy();
        match self.dependants {
            Dependants::All => true,
            Dependants::Themselves => policy.id.kind == self.resource.kind,
            Dependants::ModuleUsers { of_tenants } => {
                matches!(policy.source, Source::Module(_) | Source::Oci(_))
                    && policy.id.namespace.is_some() == of_tenants
            }
            Dependants::ServiceAccountUsers => policy.service_account.is_some(),
            Dependants::OfFormats => KINDS.iter().all(|kind| kind.name != policy.id.kind),
            Dependants::InventoryReaders => inventory.shows(loaded, &self.resource.api_version, &self.resource.kind),
        }
    }
}

/// A [`Coverage`] that is ready to be asked about many policies.
pub struct Covered<'a> {
    pub coverage: Coverage,
    /// The addresses of the covered policies, which hold for as long as `coverage` lives.
    addresses: HashSet<*const LoadedPolicy>,
    inventory: &'a SyncedData,
}

impl<'a> Covered<'a> {
    pub fn new(services: &'a Services) -> Self {
        let coverage = services.coverage.borrow().clone();
        let addresses = coverage.set.iter().flat_map(|set| set.policies()).map(Arc::as_ptr).collect();
        Self { coverage, addresses, inventory: services.evaluator.synced_data() }
    }

    /// None while that is still to be seen.
    pub fn of(&self, policy: &Arc<LoadedPolicy>) -> Option<Result<(), Obstacle>> {
        let Obstacles { rules, undiscovered, stale, narrowed } = &self.coverage.obstacles;
        let has_rules = self.addresses.contains(&Arc::as_ptr(policy));
        let stale: Vec<_> = stale.iter().filter(|view| view.affects(policy, self.inventory)).collect();
        let obstacle = rules.as_ref().filter(|_| !has_rules);
        let obstacle =
            obstacle.or(stale.iter().find_map(|view| view.obstacle.as_ref())).or(undiscovered.get(policy.id()));
        match obstacle.or(narrowed.obstacles.get(policy.id())) {
            Some(obstacle) => Some(Err(obstacle.clone())),
            None => (has_rules && stale.is_empty()).then_some(Ok(())),
        }
    }
}
