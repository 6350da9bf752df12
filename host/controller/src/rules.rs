//! From what policies match to what a webhook entry asks the API server to send.
//!
//! An entry may be sent more than its policies match, because they match again. It is never sent less.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use witgate_api::resources::Operation;
use witgate_cluster::{Catalog, Endpoint};
use witgate_evaluate::{Interest, SPARED};

use crate::tenants::{Requests, keeping_apart};

// The names of the match conditions that the controller owns.
const SPARING: &str = "wildcards-spare-the-control-plane";
const APART: &str = "each-tenant-is-sent-its-own-kinds";

/// The controller's share of one webhook entry.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Reach {
    rules: Vec<Value>,
    conditions: Vec<Value>,
    namespace_selector: Option<Value>,
}

/// Operations by group and resource.
type Coverage<'a> = BTreeMap<(&'a str, String), BTreeSet<Operation>>;

/// What some matches need between them.
#[derive(Default)]
struct Needs<'a> {
    covered: Coverage<'a>,
    /// The spared resources that a policy names.
    named: BTreeSet<String>,
    any_wildcard: bool,
}

impl<'a> Needs<'a> {
    fn of(interests: impl IntoIterator<Item = &'a Interest>, catalog: &'a Catalog) -> Self {
        // Most policies match the same few kinds, and each distinct match costs a pass over the catalog.
        let (mut needs, mut seen) = (Self::default(), BTreeSet::new());
        let matches = interests.into_iter().flat_map(|own| own.kinds.iter().map(|kinds| (kinds, &own.operations)));
        let distinct = matches.filter(|&(own, operations)| seen.insert((&own.api_groups, &own.kinds, operations)));
        for (selector, operations) in distinct {
            let mut cover = |group, resource| needs.covered.entry((group, resource)).or_default().extend(operations);
            let wildcard = is_any(&selector.kinds);
            let endpoints = catalog.iter().filter(|own| selector.covers(&own.kind_group, &own.kind) && is_judged(own));
            for endpoint in endpoints {
                match (wildcard, is_spared(endpoint)) {
                    (true, spared) if spared || matches!(endpoint.subresource.as_deref(), None | Some("token")) => {
                        continue;
                    }
                    (false, true) => drop(needs.named.insert(format!("{}/{}", endpoint.group, endpoint.resource))),
                    _ => {}
                }
                cover(endpoint.group.as_str(), path(endpoint));
            }
            if wildcard && is_any(&selector.api_groups) {
                cover("*", "*".to_owned());
            } else if wildcard {
                selector.api_groups.iter().for_each(|group| cover(group.as_str(), "*".to_owned()));
            }
            needs.any_wildcard |= wildcard;
        }
        needs
    }

    fn requests(self) -> Requests<'a> {
        let mut requests = Requests::new();
        for ((group, path), operations) in self.covered {
            let resource = path.split_once('/').map_or(path.as_str(), |(resource, _)| resource);
            requests.extend(operations.into_iter().map(|operation| (group, resource.to_owned(), operation)));
        }
        requests
    }
}

/// Tenants by what they need.
fn by_need<'a>(
    tenants: &BTreeMap<&'a str, Vec<&'a Interest>>,
    catalog: &'a Catalog,
) -> BTreeMap<Requests<'a>, Vec<&'a str>> {
    let (mut known, mut needs) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    for (namespace, interests) in tenants {
        let matches = interests
            .iter()
            .flat_map(|own| own.kinds.iter().map(|selector| (&selector.api_groups, &selector.kinds, &own.operations)));
        let requests = known.entry(matches.collect::<BTreeSet<_>>());
        let requests = requests.or_insert_with(|| Needs::of(interests.iter().copied(), catalog).requests());
        needs.entry(requests.clone()).or_default().push(*namespace);
    }
    needs
}

impl Reach {
    /// A tenants' entry is confined to their namespaces. The chart gives the cluster's entries their selector.
    pub(crate) fn new(interests: &[Interest], of_tenants: bool, catalog: &Catalog) -> Self {
        let mut tenants = BTreeMap::<_, Vec<_>>::new();
        for (namespace, interest) in interests.iter().filter_map(|own| Some((own.namespace.as_deref()?, own))) {
            tenants.entry(namespace).or_default().push(interest);
        }
        let Needs { covered, named, any_wildcard } = Needs::of(interests, catalog);
        let conditions = [any_wildcard.then(|| sparing(&named)), keeping_apart(APART, &by_need(&tenants, catalog))];
        // A namespace selector lets every cluster-scoped object through, so tenants' rules must leave those out.
        let scope = if of_tenants { "Namespaced" } else { "*" };
        Self {
            rules: rules(covered, scope),
            conditions: conditions.into_iter().flatten().collect(),
            namespace_selector: of_tenants.then(|| selecting(tenants.into_keys().collect())),
        }
    }

    pub(crate) fn write_into(&self, entry: &mut Value) {
        entry["rules"] = json!(self.rules);
        if !self.conditions.is_empty() {
            entry["matchConditions"] = json!(self.conditions);
        }
        if let Some(selector) = &self.namespace_selector {
            entry["namespaceSelector"] = selector.clone();
        }
    }

    pub(crate) fn is_in(&self, entry: &Value) -> bool {
        let list = |field: &str| entry[field].as_array().map_or(&[][..], Vec::as_slice);
        let has_condition = |name: &str| {
            let is_it = |own: &&Value| own["name"] == name;
            list("matchConditions").iter().find(is_it) == self.conditions.iter().find(is_it)
        };
        list("rules") == self.rules
            && [SPARING, APART].into_iter().all(has_condition)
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

/// What only a policy that names the kind gets to see, as groups and resources. A cluster needs them to recover,
/// or witgate to report.
fn spared() -> impl Iterator<Item = (&'static str, &'static str)> {
    SPARED.into_iter().map(|(group, resource, _)| (group, resource))
}

fn is_spared(endpoint: &Endpoint) -> bool {
    spared().any(|(group, resource)| group == endpoint.group && (resource == "*" || resource == endpoint.resource))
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
    let spared = spared().map(|(group, resource)| format!("{group}/{resource}")).collect::<Value>();
    let own = "request.resource.group + '/' + request.resource.resource";
    let mut expression = format!("!({own} in {spared} || request.resource.group + '/*' in {spared})");
    if !named.is_empty() {
        expression += &format!(" || {own} in {}", json!(named));
    }
    json!({"name": SPARING, "expression": expression})
}

fn selecting(namespaces: BTreeSet<&str>) -> Value {
    let key = "kubernetes.io/metadata.name";
    // `In` needs a value, and every namespace has this label.
    if namespaces.is_empty() {
        return json!({"matchExpressions": [{"key": key, "operator": "DoesNotExist"}]});
    }
    json!({"matchExpressions": [{"key": key, "operator": "In", "values": namespaces}]})
}
