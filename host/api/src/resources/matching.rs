use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use witgate_semantics::request::Operation;

/// The requests that a policy checks. Every field that is set must match. It is enough for the new or the old object to
/// match. Names may start or end with `*`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Match {
    /// Matches any of these kinds. The default is the kinds that the module declares.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kinds: Vec<KindSelector>,
    /// Matches any of these operations. The default is CREATE and UPDATE.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub operations: Vec<Operation>,
    /// Matches only cluster-scoped objects, or only namespaced objects.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scope: Option<Scope>,
    /// Matches objects in these namespaces, and the Namespaces themselves. Other cluster-scoped objects always match.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub namespaces: Vec<String>,
    /// Excludes objects in these namespaces, and the Namespaces themselves.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub excluded_namespaces: Vec<String>,
    /// Selects by the object's labels.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label_selector: Option<LabelSelector>,
    /// Selects by the labels of the object's Namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace_selector: Option<LabelSelector>,
    /// The object's name or generateName.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Matches only objects as they were submitted (Original), or only objects that an ExpansionTemplate makes from a
    /// workload (Generated).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<Provenance>,
}

/// Kinds in API groups, in any version. An empty list or `*` means any.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KindSelector {
    /// API groups, such as apps. The core group is the empty string.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub api_groups: Vec<String>,
    /// Kinds, such as Pod.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kinds: Vec<String>,
}

impl KindSelector {
    pub fn covers(&self, group: &str, kind: &str) -> bool {
        let listed =
            |names: &[String], name| names.is_empty() || names.iter().any(|listed| listed == name || listed == "*");
        listed(&self.api_groups, group) && listed(&self.kinds, kind)
    }

    /// Whether it covers a kind by its name, and not by a wildcard.
    pub fn names(&self, group: &str, kind: &str) -> bool {
        self.kinds.iter().any(|listed| listed == kind) && self.covers(group, kind)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Scope {
    Cluster,
    Namespaced,
    #[serde(rename = "*")]
    Any,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Provenance {
    All,
    Original,
    Generated,
}
