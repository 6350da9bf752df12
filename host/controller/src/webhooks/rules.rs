//! From what policies match to what a webhook entry asks the API server to send.
//!
//! An entry may be sent more than its policies match, because they match again. It is never sent less.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use itertools::Itertools;
use serde_json::{Value, json};
use witgate_api::resources::{KindSelector, Operation};
use witgate_cluster::{Catalog, ServedResource};
use witgate_evaluate::{Interest, Scaling, wildcards};
use witgate_semantics::{
    NAMESPACE_NAME_LABEL,
    kubernetes::{CONTROLLER_MANAGER, CONTROLLER_PREFIX, items},
};

// The names of the match conditions that the controller owns.
const WILDCARD_CONDITION: &str = "wildcards-spare-the-control-plane";
const SCALE_UP_CONDITION: &str = "scaling-down-is-never-sent";
const TENANT_CONDITION: &str = "each-tenant-is-sent-its-own-kinds";
const ROLLOUT_CONDITION: &str = "fails-open-where-nothing-denies";
pub(super) const CONDITIONS: [&str; 4] = [WILDCARD_CONDITION, SCALE_UP_CONDITION, TENANT_CONDITION, ROLLOUT_CONDITION];

/// The groups, resources and kinds for which GKE Autopilot refuses a rule, and so also a wildcard.
pub(super) const REFUSED: [(&str, &str, &str); 4] = [
    ("", "nodes", "Node"),
    ("", "persistentvolumes", "PersistentVolume"),
    ("authentication.k8s.io", "tokenreviews", "TokenReview"),
    ("certificates.k8s.io", "certificatesigningrequests", "CertificateSigningRequest"),
];

/// The API server compiles no more than 100,000 characters. Namespaces that do not fit are sent all of the rules.
pub(super) const LONGEST_EXPRESSION: usize = 90_000;

/// The fields of one webhook entry that decide what it is sent.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct EntryRules {
    rules: Vec<Value>,
    /// For a cluster that has refused `rules`: without wildcards, and without what is [`REFUSED`].
    restricted_rules: Vec<Value>,
    conditions: Vec<Value>,
    /// The one test of a tenants' namespace selector.
    namespaces: Option<Value>,
}

/// By group and resource.
type OperationsByResource<'a> = BTreeMap<(&'a str, String), BTreeSet<Operation>>;

/// Groups, resources without their subresource, and operations. A group or resource may be `*`.
pub(super) type Requests<'a> = BTreeSet<(&'a str, String, Operation)>;

pub(super) fn requests_of<'a>(interests: &'a [Interest], catalog: &'a Catalog) -> Requests<'a> {
    Needs::of(interests, catalog).requests()
}

/// What some matches need between them.
#[derive(Default)]
struct Needs<'a> {
    covered: OperationsByResource<'a>,
    /// The kinds that a policy names, which a wildcard never skips.
    named: BTreeSet<&'a str>,
    any_wildcard: bool,
    /// Whether a policy is sent Scales for their own sake, or only when a workload that it matches is scaled up.
    scales: bool,
    rises: bool,
}

impl<'a> Needs<'a> {
    fn of(interests: impl IntoIterator<Item = &'a Interest>, catalog: &'a Catalog) -> Self {
        // Most policies match the same few kinds, and each distinct match costs a pass over the catalog.
        let (mut needs, mut seen) = (Self::default(), BTreeSet::new());
        for interest in interests {
            for selector in interest.kinds.iter().filter(|selector| seen.insert(selector_key(interest, selector))) {
                needs.add(interest, selector, catalog);
            }
        }
        needs
    }

    fn add(&mut self, interest: &Interest, selector: &'a KindSelector, catalog: &'a Catalog) {
        let mut selected = BTreeSet::new();
        for served in catalog.iter().filter(|served| is_checked(served)) {
            let ServedResource { group, resource, subresource, kind_group, kind, .. } = served;
            let is_named = selector.names(kind_group, kind);
            let is_scale = subresource.as_deref() == Some("scale");
            if !wildcards::selects(selector, kind_group, kind)
                || is_scale && !is_named && interest.scaling != Scaling::AsKind
            {
                continue;
            }
            if subresource.is_none() {
                selected.insert((group, resource));
            }
            if is_named {
                self.named.insert(kind);
            }
            // A rule for all resources covers no subresource.
            if !is_any(&selector.kinds) || subresource.is_some() {
                self.cover(group, path(served), &interest.operations);
            }
            self.scales |= is_scale;
        }
        if interest.scaling == Scaling::Rises {
            let scales = catalog.iter().filter(|served| served.subresource.as_deref() == Some("scale"));
            for scale in scales.filter(|scale| selected.contains(&(&scale.group, &scale.resource))) {
                self.cover(&scale.group, path(scale), &[Operation::Update]);
                self.rises = true;
            }
        }
        if is_any(&selector.kinds) {
            self.any_wildcard = true;
            if is_any(&selector.api_groups) {
                self.cover("*", "*".to_owned(), &interest.operations);
            } else {
                for group in &selector.api_groups {
                    self.cover(group, "*".to_owned(), &interest.operations);
                }
            }
        }
    }

    fn cover(&mut self, group: &'a str, path: String, operations: &[Operation]) {
        self.covered.entry((group, path)).or_default().extend(operations);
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

/// All that decides what one selector of an interest needs.
fn selector_key<'a>(interest: &'a Interest, selector: &'a KindSelector) -> impl Ord + use<'a> {
    (&selector.api_groups, &selector.kinds, &interest.operations, interest.scaling)
}

/// Tenants by what they need.
fn by_need<'a>(
    tenants: &BTreeMap<&'a str, Vec<&'a Interest>>,
    catalog: &'a Catalog,
) -> BTreeMap<Requests<'a>, Vec<&'a str>> {
    let (mut known, mut needs) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    for (namespace, interests) in tenants {
        let keys = |interest: &'a Interest| interest.kinds.iter().map(move |selector| selector_key(interest, selector));
        let requests = known.entry(interests.iter().copied().flat_map(keys).collect::<BTreeSet<_>>());
        let requests = requests.or_insert_with(|| Needs::of(interests.iter().copied(), catalog).requests());
        needs.entry(requests.clone()).or_default().push(*namespace);
    }
    needs
}

impl EntryRules {
    /// A tenants' entry is confined to their namespaces. The chart gives the cluster's entries their selector.
    pub(super) fn new(interests: &[Interest], of_tenants: bool, catalog: &Catalog) -> Self {
        let of_tenant = interests.iter().filter_map(|interest| Some((interest.namespace.as_deref()?, interest)));
        let tenants: BTreeMap<_, _> = of_tenant.into_group_map().into_iter().collect();
        let Needs { covered, named, any_wildcard, scales, rises } = Needs::of(interests, catalog);
        let conditions = [
            any_wildcard.then(|| wildcard_condition(&named)),
            (rises && !scales).then(scale_up_condition),
            tenant_condition(&by_need(&tenants, catalog)),
        ];
        // A namespace selector lets every cluster-scoped object through, so tenants' rules must leave those out.
        let scope = if of_tenants { "Namespaced" } else { "*" };
        Self {
            restricted_rules: rules(restricted(&covered, &named, catalog), scope),
            rules: rules(covered, scope),
            conditions: conditions.into_iter().flatten().collect(),
            namespaces: of_tenants.then(|| namespace_test(tenants.into_keys().collect())),
        }
    }

    /// Two entries that share its requests between them: those for which `fails_open` is false, and the others.
    pub(super) fn divided_by(self, fails_open: &str) -> [Self; 2] {
        [format!("!({fails_open})"), fails_open.to_owned()].map(|expression| {
            let mut entry = self.clone();
            entry.conditions.push(json!({"name": ROLLOUT_CONDITION, "expression": expression}));
            entry
        })
    }

    fn rules(&self, is_restricted: bool) -> &[Value] {
        if is_restricted { &self.restricted_rules } else { &self.rules }
    }

    pub(super) fn write_into(&self, entry: &mut Value, is_restricted: bool) {
        entry["rules"] = json!(self.rules(is_restricted));
        if !self.conditions.is_empty() {
            entry["matchConditions"] = json!(self.conditions);
        }
        if let Some(test) = &self.namespaces {
            entry["namespaceSelector"] = json!({"matchExpressions": [test]});
        }
    }

    /// Whether `entry` has these rules. What others have added to its selectors is a [narrowing](super::narrowing).
    pub(super) fn is_in(&self, entry: &Value, is_restricted: bool) -> bool {
        let list = |field: &str| entry[field].as_array().map_or(&[][..], Vec::as_slice);
        let has_condition = |name: &str| {
            let is_it = |condition: &&Value| condition["name"] == name;
            list("matchConditions").iter().find(is_it) == self.conditions.iter().find(is_it)
        };
        let mut tests = items(&entry["namespaceSelector"]["matchExpressions"]);
        list("rules") == self.rules(is_restricted)
            && CONDITIONS.into_iter().all(has_condition)
            && self.namespaces.as_ref().is_none_or(|test| tests.any(|stored| stored == test))
    }
}

fn is_any(names: &[String]) -> bool {
    names.is_empty() || names.iter().any(|name| name == "*")
}

/// Subresources that can change what runs, such as a Pod's ephemeral containers, are judged. Controllers' bookkeeping
/// is not, except that a Service's status can divert traffic.
fn is_checked(served: &ServedResource) -> bool {
    match served.subresource.as_deref() {
        Some("status") => served.group.is_empty() && served.resource == "services",
        Some("finalize" | "log") => false,
        _ => true,
    }
}

fn path(ServedResource { resource, subresource, .. }: &ServedResource) -> String {
    subresource.as_ref().map_or_else(|| resource.clone(), |subresource| format!("{resource}/{subresource}"))
}

/// Spells wildcards out. A kind that arrives later is then sent once the rules have followed.
fn restricted<'a>(
    covered: &OperationsByResource<'a>,
    named: &BTreeSet<&str>,
    catalog: &'a Catalog,
) -> OperationsByResource<'a> {
    let mut listed = covered.clone();
    listed.retain(|(_, path), _| path != "*");
    for ((wanted, _), operations) in covered.iter().filter(|((_, path), _)| path == "*") {
        for ServedResource { group, resource, kind, .. } in catalog.iter().filter(|served| served.subresource.is_none())
        {
            let is_skipped = wildcards::skips_kind(group, kind) && !named.contains(kind.as_str());
            if (*wanted == "*" || wanted == group) && !is_skipped {
                listed.entry((group, resource.clone())).or_default().extend(operations);
            }
        }
    }
    listed.retain(|(group, path), _| {
        !REFUSED.iter().any(|refused| refused.0 == *group && path.split('/').next() == Some(refused.1))
    });
    listed
}

fn rules(covered: OperationsByResource, scope: &str) -> Vec<Value> {
    let mut grouped = BTreeMap::<_, Vec<String>>::new();
    for ((group, resource), operations) in covered {
        // The API server takes a wildcard only by itself.
        grouped.entry((group, operations, resource == "*")).or_default().push(resource);
    }
    let rule = |((group, operations, _), resources)| {
        json!({
            "apiGroups": [group], "apiVersions": ["*"], "resources": resources,
            "operations": operations, "scope": scope,
        })
    };
    grouped.into_iter().map(rule).collect()
}

/// A rule cannot say "all but", so a condition does. A JSON list of strings is also a CEL one.
fn wildcard_condition(named: &BTreeSet<&str>) -> Value {
    let kinds: Value = wildcards::SKIPPED_KINDS.iter().map(|(group, kind)| format!("{group}/{kind}")).collect();
    let users = |controller| [CONTROLLER_MANAGER.to_owned(), format!("{CONTROLLER_PREFIX}{controller}")];
    let writes = wildcards::SKIPPED_WRITES
        .iter()
        .flat_map(|(group, kind, controller)| users(controller).map(|user| format!("{group}/{kind} {user}")));
    let (kind, user) = ("request.kind.group + '/' + request.kind.kind", "request.userInfo.username");
    let writes = json!(writes.collect::<BTreeSet<_>>());
    let api_server = wildcards::API_SERVER;
    let expression = format!(
        "request.kind.kind in {} || !({kind} in {kinds} || request.kind.group + '/*' in {kinds} \
         || has({user}) && ({user} == '{api_server}' || {kind} + ' ' + {user} in {writes}))",
        json!(named)
    );
    json!({"name": WILDCARD_CONDITION, "expression": expression})
}

/// So that scaling down also works while no replica answers. A Scale leaves out a count of zero.
fn scale_up_condition() -> Value {
    let expression = "request.kind.kind != 'Scale' || request.kind.group != 'autoscaling' \
        || has(object.spec.replicas) && (!has(oldObject.spec.replicas) || object.spec.replicas > oldObject.spec.replicas)";
    json!({"name": SCALE_UP_CONDITION, "expression": expression})
}

fn namespace_test(namespaces: BTreeSet<&str>) -> Value {
    // `In` needs a value, and every namespace has this label.
    if namespaces.is_empty() {
        return json!({"key": NAMESPACE_NAME_LABEL, "operator": "DoesNotExist"});
    }
    json!({"key": NAMESPACE_NAME_LABEL, "operator": "In", "values": namespaces})
}

/// Tenants share a webhook entry, whose rules hold what any of them needs. This condition takes the rest away again,
/// so that one tenant's policies never decide what another is refused while no replica answers.
/// It takes namespaces by what they need. `None` where all need the same.
fn tenant_condition(needs: &BTreeMap<Requests, Vec<&str>>) -> Option<Value> {
    let all: BTreeSet<_> = needs.keys().flatten().filter(|(_, resource, _)| resource != "*").collect();
    let mut needs: Vec<_> = needs.iter().collect();
    needs.sort_by_key(|(_, namespaces)| Reverse(namespaces.len()));
    let requested = "request.operation + ' ' + request.resource.group + '/' + request.resource.resource";
    let (mut clauses, mut length) = (Vec::new(), 0);
    for (needed, namespaces) in needs {
        let is_needed = |(group, resource, operation): &(&str, String, Operation)| {
            let covers = |pattern: &str, name: &str| pattern == "*" || pattern == name;
            needed.iter().any(|need| covers(need.0, group) && covers(&need.1, resource) && need.2 == *operation)
        };
        let others = all.iter().filter(|request| !is_needed(request));
        let others: Vec<_> =
            others.map(|(group, resource, operation)| format!("{} {group}/{resource}", operation.name())).collect();
        let clause = format!("!(request.namespace in {} && {requested} in {})", json!(namespaces), json!(others));
        if !others.is_empty() && length + clause.len() <= LONGEST_EXPRESSION {
            length += clause.len() + " && ".len();
            clauses.push(clause);
        }
    }
    (!clauses.is_empty()).then(|| json!({"name": TENANT_CONDITION, "expression": clauses.join(" && ")}))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn creating<'a>(resources: &[(&'a str, &str)]) -> Requests<'a> {
        resources.iter().map(|(group, resource)| (*group, (*resource).to_owned(), Operation::Create)).collect()
    }

    #[test]
    fn nothing_that_a_wildcard_needs_is_taken_away() {
        let needs = [(creating(&[("x.io", "*")]), vec!["a"]), (creating(&[("x.io", "mice"), ("", "pods")]), vec!["b"])];
        let condition = tenant_condition(&needs.into()).unwrap();
        let expression = condition["expression"].as_str().unwrap();
        assert!(expression.starts_with(r#"!(request.namespace in ["a"] && "#), "{expression}");
        assert!(expression.ends_with(r#" in ["CREATE /pods"])"#) && !expression.contains("mice"), "{expression}");
    }

    #[test]
    fn the_expression_stays_within_what_the_api_server_compiles() {
        let names: Vec<_> = (0..300).map(|number| format!("tenant-{number}")).collect();
        let needs = names.iter().map(|name| (creating(&[("", name.as_str())]), vec![name.as_str()])).collect();
        let length = tenant_condition(&needs).unwrap()["expression"].as_str().unwrap().len();
        assert!((LONGEST_EXPRESSION / 2..=LONGEST_EXPRESSION).contains(&length));
    }
}
