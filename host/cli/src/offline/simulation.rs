//! All that differs between gator's way to check files and a cluster's, as settings of the one admission chain.

use serde_json::{Value, json};
use witgate_api::model::Point;

#[derive(Clone)]
pub(crate) struct Simulation {
    /// Selects among a Constraint's scoped actions.
    pub(super) point: Point,
    /// Who creates the objects, which then get the API server's checks, defaults and plugins. With None they are checked
    /// as they are written.
    pub(super) creator: Option<Value>,
    /// Whether each webhook entry is called on its own, and again after a change. Otherwise one call asks all policies.
    pub(super) by_lane: bool,
    pub(super) workloads: Workloads,
    /// The namespace of the objects that name none. With None they are in none, as in gator's suites.
    pub(super) home: Option<String>,
    pub(super) missing_namespace: MissingNamespace,
}

/// Which policies check the objects that controllers make of a workload.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Workloads {
    Ignored,
    /// Constraints keep gator's results, which know no Pods but those of an ExpansionTemplate.
    ByWitgatesPolicies,
    ByAllPolicies,
}

/// What comes of a policy that depends on a Namespace which the files do not hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MissingNamespace {
    /// An error that asks for the Namespace.
    Error,
    /// The same, but Gatekeeper's kinds get gator's answers: `default` has no labels, and a selector fails on a
    /// namespace that an object names itself.
    AsInGator,
}

impl Simulation {
    pub(crate) fn of_gator(home: Option<&str>) -> Self {
        Self {
            point: Point::Test,
            creator: None,
            by_lane: false,
            workloads: Workloads::ByWitgatesPolicies,
            home: home.map(str::to_owned),
            missing_namespace: MissingNamespace::AsInGator,
        }
    }

    pub(crate) fn of_cluster(home: &str, user: &str, groups: &[String]) -> Self {
        let groups: Vec<_> = groups.iter().map(String::as_str).chain(["system:authenticated"]).collect();
        Self {
            point: Point::Admission,
            creator: Some(json!({"username": user, "groups": groups})),
            by_lane: true,
            workloads: Workloads::ByAllPolicies,
            home: Some(home.to_owned()),
            missing_namespace: MissingNamespace::Error,
        }
    }

    pub(crate) fn without_workloads(self) -> Self {
        Self { workloads: Workloads::Ignored, ..self }
    }

    /// A controller's request is a cluster's, however its workload was checked.
    pub(super) fn for_controllers(&self) -> Self {
        let of_cluster = Self::of_cluster("", "", &[]);
        Self { home: self.home.clone(), missing_namespace: self.missing_namespace, ..of_cluster }
    }
}
