//! From what policies match to what a webhook entry asks the API server to send.
//!
//! An entry may be sent more than its policies match, because they match again. It is never sent less.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use witgate_api::resources::{KindSelector, Operation};
use witgate_cluster::{Catalog, ServedResource};
use witgate_evaluate::{Interest, Scaling, wildcards};
use witgate_semantics::kubernetes::{CONTROLLER_MANAGER, CONTROLLER_PREFIX};

use crate::tenants::{Requests, keeping_apart};

// The names of the match conditions that the controller owns.
const SPARING: &str = "wildcards-spare-the-control-plane";
const RISES: &str = "scaling-down-is-never-sent";
const APART: &str = "each-tenant-is-sent-its-own-kinds";
pub(crate) const CONDITIONS: [&str; 3] = [SPARING, RISES, APART];

/// The groups, resources and kinds for which GKE Autopilot refuses a rule, and so also a wildcard.
pub(crate) const REFUSED: [(&str, &str, &str); 4] = [
    ("", "nodes", "Node"),
    ("", "persistentvolumes", "PersistentVolume"),
    ("authentication.k8s.io", "tokenreviews", "TokenReview"),
    ("certificates.k8s.io", "certificatesigningrequests", "CertificateSigningRequest"),
];

/// The controller's share of one webhook entry.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Reach {
    rules: Vec<Value>,
    /// For a cluster that has refused those: without wildcards, and without what is [`REFUSED`].
    restricted_rules: Vec<Value>,
    conditions: Vec<Value>,
    /// The one test of a tenants' namespace selector.
    namespaces: Option<Value>,
}

/// Operations by group and resource.
type Coverage<'a> = BTreeMap<(&'a str, String), BTreeSet<Operation>>;

/// What some matches need between them.
#[derive(Default)]
struct Needs<'a> {
    covered: Coverage<'a>,
    /// The kinds that a policy names, which are never spared.
    named: BTreeSet<&'a str>,
    any_wildcard: bool,
    /// Whether a policy is sent Scales for their own sake, or only for a rise of its workload.
    scales: bool,
    rises: bool,
}

impl<'a> Needs<'a> {
    fn of(interests: impl IntoIterator<Item = &'a Interest>, catalog: &'a Catalog) -> Self {
        // Most policies match the same few kinds, and each distinct match costs a pass over the catalog.
        let (mut needs, mut seen) = (Self::default(), BTreeSet::new());
        for interest in interests {
            for selector in interest.kinds.iter().filter(|selector| seen.insert(identity(interest, selector))) {
                needs.add(interest, selector, catalog);
            }
        }
        needs
    }

    fn add(&mut self, interest: &Interest, selector: &'a KindSelector, catalog: &'a Catalog) {
        let mut selected = BTreeSet::new();
        for endpoint in catalog.iter().filter(|endpoint| is_judged(endpoint)) {
            let ServedResource { group, resource, subresource, kind_group, kind, .. } = endpoint;
            let (is_named, is_scale) = (selector.names(kind_group, kind), subresource.as_deref() == Some("scale"));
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
                self.cover(group, path(endpoint), &interest.operations);
            }
            self.scales |= is_scale;
        }
        if interest.scaling == Scaling::Rises {
            let scales = catalog.iter().filter(|endpoint| endpoint.subresource.as_deref() == Some("scale"));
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
fn identity<'a>(interest: &'a Interest, selector: &'a KindSelector) -> impl Ord + use<'a> {
    (&selector.api_groups, &selector.kinds, &interest.operations, interest.scaling)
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
            .flat_map(|&interest| interest.kinds.iter().map(move |selector| identity(interest, selector)));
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
        let Needs { covered, named, any_wildcard, scales, rises } = Needs::of(interests, catalog);
        let conditions = [
            any_wildcard.then(|| sparing(&named)),
            (rises && !scales).then(only_rises),
            keeping_apart(APART, &by_need(&tenants, catalog)),
        ];
        // A namespace selector lets every cluster-scoped object through, so tenants' rules must leave those out.
        let scope = if of_tenants { "Namespaced" } else { "*" };
        Self {
            restricted_rules: rules(restricted(&covered, &named, catalog), scope),
            rules: rules(covered, scope),
            conditions: conditions.into_iter().flatten().collect(),
            namespaces: of_tenants.then(|| selecting(tenants.into_keys().collect())),
        }
    }

    fn rules(&self, is_restricted: bool) -> &[Value] {
        if is_restricted { &self.restricted_rules } else { &self.rules }
    }

    pub(crate) fn write_into(&self, entry: &mut Value, is_restricted: bool) {
        entry["rules"] = json!(self.rules(is_restricted));
        if !self.conditions.is_empty() {
            entry["matchConditions"] = json!(self.conditions);
        }
        if let Some(test) = &self.namespaces {
            entry["namespaceSelector"] = json!({"matchExpressions": [test]});
        }
    }

    /// What others have added to its selectors is a [narrowing](crate::narrowing).
    pub(crate) fn is_in(&self, entry: &Value, is_restricted: bool) -> bool {
        let list = |field: &str| entry[field].as_array().map_or(&[][..], Vec::as_slice);
        let has_condition = |name: &str| {
            let is_it = |own: &&Value| own["name"] == name;
            list("matchConditions").iter().find(is_it) == self.conditions.iter().find(is_it)
        };
        let tests = entry["namespaceSelector"]["matchExpressions"].as_array();
        list("rules") == self.rules(is_restricted)
            && CONDITIONS.into_iter().all(has_condition)
            && self.namespaces.as_ref().is_none_or(|test| tests.is_some_and(|tests| tests.contains(test)))
    }
}

fn is_any(names: &[String]) -> bool {
    names.is_empty() || names.iter().any(|name| name == "*")
}

/// Subresources that can change what runs, such as a Pod's ephemeral containers, are judged. Controllers' bookkeeping
/// is not, except that a Service's status can divert traffic.
fn is_judged(endpoint: &ServedResource) -> bool {
    match endpoint.subresource.as_deref() {
        Some("status") => endpoint.group.is_empty() && endpoint.resource == "services",
        Some("finalize" | "log") => false,
        _ => true,
    }
}

fn path(ServedResource { resource, subresource, .. }: &ServedResource) -> String {
    subresource.as_ref().map_or_else(|| resource.clone(), |subresource| format!("{resource}/{subresource}"))
}

/// Spells wildcards out. A kind that arrives later is then sent once the rules have followed.
fn restricted<'a>(covered: &Coverage<'a>, named: &BTreeSet<&str>, catalog: &'a Catalog) -> Coverage<'a> {
    let mut listed = covered.clone();
    listed.retain(|(_, path), _| path != "*");
    for ((wanted, _), operations) in covered.iter().filter(|((_, path), _)| path == "*") {
        for ServedResource { group, resource, kind, .. } in
            catalog.iter().filter(|endpoint| endpoint.subresource.is_none())
        {
            let is_spared = wildcards::skips_kind(group, kind) && !named.contains(kind.as_str());
            if (*wanted == "*" || wanted == group) && !is_spared {
                listed.entry((group, resource.clone())).or_default().extend(operations);
            }
        }
    }
    listed.retain(|(group, path), _| {
        !REFUSED.iter().any(|refused| refused.0 == *group && path.split('/').next() == Some(refused.1))
    });
    listed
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
fn sparing(named: &BTreeSet<&str>) -> Value {
    let kinds: Value = wildcards::SKIPPED_KINDS.iter().map(|(group, kind)| format!("{group}/{kind}")).collect();
    let users = |controller| [CONTROLLER_MANAGER.to_owned(), format!("{CONTROLLER_PREFIX}{controller}")];
    let writes = wildcards::SKIPPED_WRITES
        .iter()
        .flat_map(|(group, kind, controller)| users(controller).map(|user| format!("{group}/{kind} {user}")));
    let (kind, user) = ("request.kind.group + '/' + request.kind.kind", "request.userInfo.username");
    let (writes, api_server) = (json!(writes.collect::<BTreeSet<_>>()), wildcards::API_SERVER);
    let expression = format!(
        "request.kind.kind in {} || !({kind} in {kinds} || request.kind.group + '/*' in {kinds} \
         || has({user}) && ({user} == '{api_server}' || {kind} + ' ' + {user} in {writes}))",
        json!(named)
    );
    json!({"name": SPARING, "expression": expression})
}

/// So that scaling down also works while no replica answers. A Scale leaves out a count of zero.
fn only_rises() -> Value {
    let expression = "request.kind.kind != 'Scale' || request.kind.group != 'autoscaling' \
        || has(object.spec.replicas) && (!has(oldObject.spec.replicas) || object.spec.replicas > oldObject.spec.replicas)";
    json!({"name": RISES, "expression": expression})
}

fn selecting(namespaces: BTreeSet<&str>) -> Value {
    let key = "kubernetes.io/metadata.name";
    // `In` needs a value, and every namespace has this label.
    if namespaces.is_empty() {
        return json!({"key": key, "operator": "DoesNotExist"});
    }
    json!({"key": key, "operator": "In", "values": namespaces})
}
