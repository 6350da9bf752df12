//! From what policies match to what a webhook entry asks the API server to send.
//!
//! An entry may be sent more than its policies match, because they match again. It is never sent less.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use witgate_api::resources::{KindSelector, Operation};

use crate::catalog::{Catalog, Endpoint};

/// The name of the one match condition that the controller owns.
const CONDITION: &str = "wildcards-spare-the-control-plane";

/// What only a policy that names the kind gets to see, as groups and resources. A cluster needs them to recover.
const SPARED: [(&str, &str); 5] = [
    ("", "nodes"),
    ("authentication.k8s.io", "*"),
    ("authorization.k8s.io", "*"),
    ("coordination.k8s.io", "*"),
    (witgate_api::GROUP, "*"),
];

/// The controller's share of one webhook entry.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Reach {
    rules: Vec<Value>,
    condition: Option<Value>,
    namespace_selector: Option<Value>,
}

/// Operations by group and resource.
type Coverage<'a> = BTreeMap<(&'a str, String), BTreeSet<Operation>>;

impl Reach {
    /// `namespaces` confines a tenants' entry. The chart gives the cluster's entries their selector.
    pub(crate) fn new<'a>(
        interests: impl IntoIterator<Item = (&'a KindSelector, &'a [Operation])>,
        namespaces: Option<BTreeSet<&str>>,
        catalog: &'a Catalog,
    ) -> Self {
        let (mut covered, mut named, mut any_wildcard) = (Coverage::new(), BTreeSet::new(), false);
        for (selector, operations) in interests {
            let mut cover = |group, resource| covered.entry((group, resource)).or_default().extend(operations);
            let wildcard = is_any(&selector.kinds);
            let endpoints = catalog.iter().filter(|own| selector.covers(&own.kind_group, &own.kind) && is_judged(own));
            for endpoint in endpoints {
                match (wildcard, is_spared(endpoint)) {
                    (true, spared) if spared || matches!(endpoint.subresource.as_deref(), None | Some("token")) => {
                        continue;
                    }
                    (false, true) => drop(named.insert(format!("{}/{}", endpoint.group, endpoint.resource))),
                    _ => {}
                }
                cover(endpoint.group.as_str(), path(endpoint));
            }
            if wildcard && is_any(&selector.api_groups) {
                cover("*", "*".to_owned());
            } else if wildcard {
                selector.api_groups.iter().for_each(|group| cover(group.as_str(), "*".to_owned()));
            }
            any_wildcard |= wildcard;
        }
        // A namespace selector lets every cluster-scoped object through, so tenants' rules must leave those out.
        let scope = if namespaces.is_some() { "Namespaced" } else { "*" };
        Self {
            rules: rules(covered, scope),
            condition: any_wildcard.then(|| sparing(&named)),
            namespace_selector: namespaces.map(selecting),
        }
    }

    pub(crate) fn write_into(&self, entry: &mut Value) {
        entry["rules"] = json!(self.rules);
        if let Some(condition) = &self.condition {
            entry["matchConditions"] = json!([condition]);
        }
        if let Some(selector) = &self.namespace_selector {
            entry["namespaceSelector"] = selector.clone();
        }
    }

    pub(crate) fn is_in(&self, entry: &Value) -> bool {
        let list = |field: &str| entry[field].as_array().map_or(&[][..], Vec::as_slice);
        list("rules") == self.rules
            && list("matchConditions").iter().find(|own| own["name"] == CONDITION) == self.condition.as_ref()
            && self.namespace_selector.as_ref().is_none_or(|selector| entry["namespaceSelector"] == *selector)
    }
}

fn is_any(names: &[String]) -> bool {
    names.is_empty() || names.iter().any(|name| name == "*")
}

/// Subresources that can change what runs, such as a Pod's ephemeral containers, are judged. Controllers' bookkeeping
/// is not, except that a Service's status can divert traffic.
fn is_judged(endpoint: &Endpoint) -> bool {
    match endpoint.subresource.as_deref() {
        Some("status") => endpoint.group.is_empty() && endpoint.resource == "services",
        Some("finalize" | "log") => false,
        _ => true,
    }
}

fn is_spared(endpoint: &Endpoint) -> bool {
    SPARED.iter().any(|(group, resource)| *group == endpoint.group && ["*", &endpoint.resource].contains(resource))
}

fn path(Endpoint { resource, subresource, .. }: &Endpoint) -> String {
    subresource.as_ref().map_or_else(|| resource.clone(), |subresource| format!("{resource}/{subresource}"))
}

fn rules(covered: Coverage, scope: &str) -> Vec<Value> {
    let mut grouped = BTreeMap::<_, Vec<String>>::new();
    for ((group, resource), operations) in covered {
        // The API server takes a wildcard only by itself.
        grouped.entry((group, operations, resource == "*")).or_default().push(resource);
    }
    let rule = |((group, operations, _), resources)| json!({"apiGroups": [group], "apiVersions": ["*"], "resources": resources, "operations": operations, "scope": scope});
    grouped.into_iter().map(rule).collect()
}

/// A rule cannot say "all but", so a condition does. A JSON list of strings is also a CEL one.
fn sparing(named: &BTreeSet<String>) -> Value {
    let spared = json!(SPARED.map(|(group, resource)| format!("{group}/{resource}")));
    let own = "request.resource.group + '/' + request.resource.resource";
    let mut expression = format!("!({own} in {spared} || request.resource.group + '/*' in {spared})");
    if !named.is_empty() {
        expression += &format!(" || {own} in {}", json!(named));
    }
    json!({"name": CONDITION, "expression": expression})
}

fn selecting(namespaces: BTreeSet<&str>) -> Value {
    let key = "kubernetes.io/metadata.name";
    // `In` needs a value, and every namespace has this label.
    if namespaces.is_empty() {
        return json!({"matchExpressions": [{"key": key, "operator": "DoesNotExist"}]});
    }
    json!({"matchExpressions": [{"key": key, "operator": "In", "values": namespaces}]})
}
