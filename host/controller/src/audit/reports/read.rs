//! Reads results back from Reports, those of earlier releases included.

use std::{collections::HashMap, fmt};

use k8s_openapi::{api::core::v1::ObjectReference, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::api::ApiResource;
use serde::{Deserialize, Serialize};
use witgate_api::{
    model::{Id, Owner},
    resources::AuditCounts,
};
use witgate_reconcile::ObjectKey;
use witgate_semantics::names::group_of;

use super::{CLUSTER_REPORT, FOREIGN_WITHHELD, OVER_LIMIT, REPORT, resource, shards::scope_of};

/// The API server checks no length in an `ownerReference`, and nothing with a longer name can exist.
const LONGEST_NAME: usize = 253;

/// The value of a Report's field `result`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Fail,
    Warn,
    Error,
    Skip,
}

impl Status {
    pub(crate) const ALL: [Self; 4] = [Self::Fail, Self::Warn, Self::Error, Self::Skip];

    pub fn name(self) -> &'static str {
        match self {
            Self::Fail => "fail",
            Self::Warn => "warn",
            Self::Error => "error",
            Self::Skip => "skip",
        }
    }

    pub fn is_violation(self) -> bool {
        matches!(self, Self::Fail | Self::Warn)
    }

    pub fn add_to(self, counts: &mut AuditCounts) {
        *match self {
            Self::Fail | Self::Warn => &mut counts.violations,
            Self::Error => &mut counts.errors,
            Self::Skip => &mut counts.waived,
        } += 1;
    }
}

/// An object within a known namespace. It is written as `Kind.group/name`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct ObjectName {
    pub kind: String,
    pub group: String,
    pub name: String,
}

impl ObjectName {
    pub fn controller_among(owners: &[OwnerReference]) -> Option<Self> {
        let OwnerReference { api_version, kind, name, .. } =
            owners.iter().find(|owner| owner.controller == Some(true))?;
        let is_plausible = [api_version, kind, name].iter().all(|text| text.len() <= LONGEST_NAME)
            && kind.chars().all(|character| character.is_ascii_alphanumeric() || character == '-');
        // A static Pod belongs to its Node, which is no workload.
        (is_plausible && (api_version.as_str(), kind.as_str()) != ("v1", "Node")).then(|| Self {
            kind: kind.clone(),
            group: group_of(api_version).to_owned(),
            name: name.clone(),
        })
    }

    fn parse(text: &str) -> Option<Self> {
        let (kind, name) = text.split_once('/')?;
        let (kind, group) = kind.split_once('.').unwrap_or((kind, ""));
        Some(Self { kind: kind.to_owned(), group: group.to_owned(), name: name.to_owned() })
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dot = if self.group.is_empty() { "" } else { "." };
        write!(f, "{}{dot}{}/{}", self.kind, self.group, self.name)
    }
}

/// A Report or a ClusterReport.
#[derive(Deserialize)]
pub struct Report {
    metadata: Metadata,
    #[serde(default)]
    results: Vec<StoredResult>,
}

#[derive(Deserialize)]
struct Metadata {
    name: String,
    namespace: Option<String>,
}

/// Anyone who may write Reports can leave out any field.
#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredResult {
    policy: String,
    category: String,
    result: String,
    message: String,
    resources: Vec<ObjectReference>,
    properties: Properties,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Properties {
    action: String,
    waiver: Option<String>,
    controller: Option<String>,
}

impl Report {
    pub fn resource(namespaced: bool) -> ApiResource {
        resource(if namespaced { REPORT } else { CLUSTER_REPORT })
    }
}

/// One message of one policy about one object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct ReportedResult {
    /// Empty for a cluster-scoped object.
    pub namespace: String,
    pub object: ObjectName,
    pub policy: Id,
    pub result: Status,
    pub action: String,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiver: Option<String>,
    /// The owner that controls the object, if it has one. None if the Report does not say.
    #[serde(skip)]
    pub controller: Option<Option<ObjectName>>,
}

/// Why a result stands for others that are missing.
pub enum Unreported {
    UnreadKind,
    OverLimit,
}

impl ReportedResult {
    pub fn unreported(&self) -> Option<Unreported> {
        if self.object.name.is_empty() {
            return Some(Unreported::UnreadKind);
        }
        (self.result == Status::Error && self.message.starts_with(OVER_LIMIT)).then_some(Unreported::OverLimit)
    }

    fn is_withheld(&self) -> bool {
        self.message == FOREIGN_WITHHELD
    }
}

/// The results of any number of Reports.
#[derive(Default)]
pub struct Reports {
    results: Vec<ReportedResult>,
    /// The second copies, which hold the messages that namespaces may not read.
    copies: Vec<ReportedResult>,
}

impl Reports {
    /// A Report speaks only for the namespace and the owner that its name and place give.
    pub fn add(&mut self, Report { metadata, results }: Report) {
        let is_namespaced = metadata.namespace.is_some();
        let key = ObjectKey::new(&Report::resource(is_namespaced), metadata.namespace.as_deref(), &metadata.name);
        let Some(scope) = scope_of(&key) else { return };
        let tenant = (scope.owner != Owner::Cluster).then(|| scope.namespace.clone());
        let read = results.into_iter().map(|stored| {
            let ObjectReference { api_version, kind, name, .. } =
                stored.resources.into_iter().next().unwrap_or_default();
            let group = group_of(&api_version.unwrap_or_default()).to_owned();
            let Properties { action, waiver, controller } = stored.properties;
            ReportedResult {
                namespace: scope.namespace.clone(),
                object: ObjectName { kind: kind.unwrap_or_default(), group, name: name.unwrap_or_default() },
                policy: Id { kind: stored.category, namespace: tenant.clone(), name: stored.policy },
                result: Status::ALL.into_iter().find(|status| status.name() == stored.result).unwrap_or(Status::Error),
                action,
                message: stored.message,
                waiver,
                controller: controller.as_deref().map(ObjectName::parse),
            }
        });
        if is_namespaced || scope.namespace.is_empty() { &mut self.results } else { &mut self.copies }.extend(read);
    }

    /// Whether ClusterReports hold messages that these lack.
    pub fn has_withheld(&self) -> bool {
        self.results.iter().any(ReportedResult::is_withheld)
    }

    /// Keeps one namespace's results, and the errors that stand for these kinds in all namespaces.
    pub fn retain_within(&mut self, namespace: &str, unread_kinds: &[String]) {
        let is_unread = |object: &ObjectName| object.name.is_empty() && unread_kinds.contains(&object.kind);
        self.results.retain(|result| result.namespace == namespace || is_unread(&result.object));
    }

    /// With the withheld messages that have been read.
    pub fn into_results(mut self) -> Vec<ReportedResult> {
        let mut messages = HashMap::<_, Vec<_>>::new();
        for copy in self.copies {
            messages.entry((copy.namespace, copy.object, copy.policy, copy.result)).or_default().push(copy.message);
        }
        for result in self.results.iter_mut().filter(|result| result.is_withheld()) {
            let key = (result.namespace.clone(), result.object.clone(), result.policy.clone(), result.result);
            if let Some(message) = messages.get_mut(&key).and_then(Vec::pop) {
                result.message = message;
            }
        }
        self.results
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_controller_that_can_exist_counts_and_it_reads_back() {
        let controller = |api_version: &str, kind: &str, name: &str, controller| {
            let [api_version, kind, name] = [api_version, kind, name].map(str::to_owned);
            let reference = OwnerReference { api_version, kind, name, controller, ..OwnerReference::default() };
            ObjectName::controller_among(&[reference])
        };
        for (api_version, kind) in [("argoproj.io/v1alpha1", "Rollout"), ("v1", "ReplicationController")] {
            let found = controller(api_version, kind, "web.1", Some(true)).unwrap();
            assert_eq!(ObjectName::parse(&found.to_string()), Some(found));
        }
        assert_eq!(controller("apps/v1", "ReplicaSet", "web", None), None);
        assert_eq!(controller("v1", "Node", "node", Some(true)), None);
        assert_eq!(controller("v1", "Deployment.apps", "web", Some(true)), None);
        assert_eq!(controller("apps/v1", "ReplicaSet", &"x".repeat(254), Some(true)), None);
    }
}
