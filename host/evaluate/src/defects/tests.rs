use std::collections::BTreeSet;

use serde_json::{Value, json};
use witgate_api::{
    model::{Id, Policy},
    resources::{PolicySpec, TemplateSpec},
};

use super::*;

/// The built-in kinds and one CRD, with `down.example.com` unavailable if `is_any_down`.
fn cluster(is_any_down: bool) -> KnownKinds {
    let verbs = |verbs: &[&str]| verbs.iter().map(|verb| (*verb).to_owned()).collect::<Vec<_>>();
    let custom = [
        KnownKind::new("example.com", "Widget", Some(true), Some(&verbs(&["create", "patch", "delete"]))),
        KnownKind::new("metrics.k8s.io", "PodMetrics", Some(true), Some(&verbs(&["get", "list"]))),
    ];
    let down = BTreeSet::from_iter(is_any_down.then(|| "down.example.com".to_owned()));
    KnownKinds::of_cluster(KnownKinds::built_in().all().cloned().chain(custom), down)
}

/// `Ready`, or the reason why not, and then the warnings.
fn said(kinds: &KnownKinds, find: impl FnOnce(&ClusterFacts) -> Defects) -> String {
    let defects = find(&ClusterFacts::new(kinds.clone(), &PolicySet::default(), vec!["kube-system".to_owned()]));
    format!("{} {defects}", defects.not_ready.unwrap_or("Ready")).trim_end().to_owned()
}

fn id(kind: &str, tenant: Option<&str>) -> Id {
    Id { kind: kind.to_owned(), namespace: tenant.map(str::to_owned), name: "p".to_owned() }
}

fn policy(tenant: Option<&str>, matches: &Value) -> Policy {
    let spec: PolicySpec = serde_json::from_value(json!({"source": {"module": "m"}, "match": matches})).unwrap();
    spec.to_model(id("WasmPolicy", tenant)).unwrap()
}

fn of_policy(kinds: &KnownKinds, policy: Policy) -> String {
    said(kinds, |facts| Defects::of_policy(&LoadedPolicy::broken(policy, false, ""), facts, true))
}

/// Groups and kinds are separated by commas.
fn on(groups: &str, kinds: &str, more: Value) -> Value {
    let list = |names: &str| names.split(',').map(str::to_owned).collect::<Vec<_>>();
    let mut matches = json!({"kinds": [{"apiGroups": list(groups), "kinds": list(kinds)}]});
    json_patch::merge(&mut matches, &more);
    matches
}

fn kind(groups: &str, kinds: &str) -> Value {
    on(groups, kinds, json!({}))
}

/// `expected` is the start of what is said, then after a bar a part of the rest. Without a bar it is all.
#[track_caller]
fn assert_says(said: &str, expected: &str, input: &Value) {
    let fits = match expected.split_once('|') {
        Some((start, part)) => said.starts_with(start) && said.contains(part),
        None => said == expected,
    };
    assert!(fits, "{input}\nexpected {expected}\nfound    {said}");
}

fn check(kinds: &KnownKinds, tenant: Option<&str>, cases: &[(Value, &str)]) {
    for (matches, expected) in cases {
        assert_says(&of_policy(kinds, policy(tenant, matches)), expected, matches);
    }
}

#[test]
fn a_kind_that_is_not_served_gets_its_likely_fix_from_a_cluster_and_from_files() {
    let cases = [
        (kind("", "Deployment"), "MissingKind|Deployment is in the group apps"),
        (kind("apps", "Pod"), "MissingKind|Pod is in the core group"),
        (kind("extensions", "Ingress"), "MissingKind|Ingress is in the group networking.k8s.io"),
        (kind("apps/v1", "Deployment"), "MissingKind|Deployment is in the group apps"),
        (kind("v1", "Pod"), "MissingKind|which is written \"\""),
        (kind("core", "*"), "MissingKind|did you mean the core group"),
        (kind("Apps", "*"), "MissingKind|did you mean the group apps?"),
        (kind("", "Services"), "MissingKind|did you mean Service?"),
        (kind("", "pod"), "MissingKind|did you mean Pod?"),
        (kind("networking.k8s.io", "networkpolicies"), "MissingKind|did you mean NetworkPolicy?"),
        (kind("apps", "Deplyoment"), "MissingKind|did you mean Deployment?"),
        (kind("", "deployments"), "MissingKind|did you mean Deployment? Deployment is in the group apps"),
        (kind("*", "Pod Job"), "MissingKind|one kind to an item"),
        (kind("policy", "PodSecurityPolicy"), "MissingKind|install its CRD"),
        (kind("", "Pod,pods/exec"), "Ready spec.match.kinds[0]: |PodExecOptions"),
        (kind(",apps", "Pod,Deployment,Job"), "Ready spec.match.kinds[0]: Job|Job is in the group batch"),
        (kind(",apps", "Pod,Deployment"), "Ready"),
        (kind("extensions,networking.k8s.io", "Ingress"), "Ready"),
        (kind("*", "*"), "Ready"),
        (kind("*", "Event"), "Ready"),
        (json!({}), "Ready"),
    ];
    check(&cluster(false), None, &cases);
    check(&KnownKinds::built_in(), None, &cases);
}

#[test]
fn what_may_exist_unseen_is_at_most_a_doubt() {
    let unseen = [
        (kind("down.example.com", "Gadget"), "Ready"),
        (kind("down.example.com", "*"), "Ready"),
        (kind("down.example.com", "Deployment"), "Ready"),
        (kind("*", "Gadget"), "Ready"),
        (kind("*", "Rule"), "Ready"),
        (kind("*", "Services"), "Ready spec.match.kinds[0]: |did you mean Service?"),
    ];
    check(&cluster(true), None, &unseen);
    check(&KnownKinds::built_in(), None, &unseen);
    for (matches, _) in &unseen {
        assert_says(&of_policy(&cluster(false), policy(None, matches)), "MissingKind|nothing can match", matches);
    }

    let mut files = KnownKinds::built_in();
    let spec = json!({"group": "example.com", "names": {"kind": "Widget"}, "scope": "Cluster"});
    files.add_definition(&json!({"spec": spec}));
    files.add_object(&json!({"apiVersion": "policy/v1beta1", "kind": "PodSecurityPolicy"}));
    let cases = [
        (kind("example.com", "Sprocket"), "Ready"),
        (kind("example.com", "widgets"), "Ready spec|did you mean Widget?"),
        (on("example.com", "Widget", json!({"scope": "Namespaced"})), "NeverMatches|Widget is cluster-scoped"),
        (kind("networking.k8s.oi", "Ingress"), "Ready spec|Ingress is in the group networking.k8s.io"),
        (kind("policy", "PodSecurityPolicy"), "Ready"),
    ];
    check(&files, None, &cases);
}

#[test]
fn a_kind_has_to_come_with_one_of_the_operations_and_in_the_scope() {
    let during = |groups, kinds, operations: &[&str]| on(groups, kinds, json!({"operations": operations}));
    let cases = [
        (kind("", "PodExecOptions"), "NeverMatches|PodExecOptions comes only with CONNECT"),
        (during("", "PodExecOptions", &["CONNECT"]), "Ready"),
        (during("", "PodExecOptions", &["*"]), "Ready"),
        (during("", "Pod,Service,Node", &["CONNECT"]), "Ready"),
        (during("", "ConfigMap", &["CONNECT"]), "NeverMatches|ConfigMap comes only with CREATE, UPDATE, DELETE"),
        (during("", "ConfigMap", &["CREATE", "CONNECT"]), "Ready spec.match.operations|CONNECT"),
        (during("", "ConfigMap,Pod", &["CONNECT"]), "Ready spec.match.kinds[0]|ConfigMap"),
        (during("autoscaling", "Scale", &["CREATE"]), "NeverMatches|Scale comes only with UPDATE"),
        (kind("autoscaling", "Scale"), "Ready"),
        (kind("policy", "Eviction"), "Ready"),
        (kind("admissionregistration.k8s.io", "ValidatingWebhookConfiguration"), "NeverMatches|calls no webhook"),
        (kind("metrics.k8s.io", "PodMetrics"), "NeverMatches|calls no webhook"),
        (kind("coordination.k8s.io", "*"), "NeverMatches|a wildcard does not cover Lease"),
        (kind("coordination.k8s.io", "Lease"), "Ready"),
        (on("", "Pod", json!({"scope": "Cluster"})), "NeverMatches|Pod is namespaced"),
        (on("", "Namespace", json!({"scope": "Namespaced"})), "NeverMatches|Namespace is cluster-scoped"),
        (on("", "Pod", json!({"source": "Generated"})), "Ready spec.match.source|ExpansionTemplate"),
    ];
    check(&cluster(false), None, &cases);

    let deleting = LoadedPolicy::broken(policy(None, &during("", "Pod", &["DELETE"])), true, "");
    let said = said(&cluster(false), |facts| Defects::of_policy(&deleting, facts, true));
    assert_says(&said, "Ready spec.match.operations|its patch is never applied", &Value::Null);
}

#[test]
fn namespaces_and_selectors_may_leave_nothing() {
    let pods = |more| on("", "Pod", more);
    let expression = |operator, values: &[&str]| json!({"key": "a", "operator": operator, "values": values});
    let labelled = |value, expressions: Value| json!({"matchLabels": {"a": value}, "matchExpressions": expressions});
    let named = |name| json!({"matchLabels": {"kubernetes.io/metadata.name": name}});
    let cases = [
        (pods(json!({"namespaces": ["kube-system"]})), "NamespaceExempt|kube-system is exempt"),
        (pods(json!({"namespaces": ["kube-system", "a"]})), "Ready spec.match.namespaces[0]|exempt"),
        (pods(json!({"namespaces": ["kube-*"]})), "Ready"),
        (on("", "Pod,Node", json!({"namespaces": ["kube-system"]})), "Ready spec.match.namespaces[0]|exempt"),
        (on("", "Namespace", json!({"namespaces": ["kube-system"]})), "NamespaceExempt|exempt"),
        (pods(json!({"namespaces": ["Team-A"]})), "NeverMatches|in lower case"),
        (
            pods(json!({"namespaces": ["a", "team-x*"], "excludedNamespaces": ["team-*", "a"]})),
            "NeverMatches|leaves out",
        ),
        (pods(json!({"namespaces": ["team-*"], "excludedNamespaces": ["team-x*"]})), "Ready"),
        (pods(json!({"excludedNamespaces": ["*"]})), "NeverMatches|every namespace"),
        (on("*", "*", json!({"excludedNamespaces": ["*"]})), "Ready"),
        (pods(json!({"namespaceSelector": named("kube-system")})), "NamespaceExempt|exempt"),
        (pods(json!({"namespaceSelector": named("a"), "namespaces": ["b"]})), "NeverMatches|leaves out"),
        (
            pods(json!({"labelSelector": labelled("x", json!([expression("NotIn", &["x"])]))})),
            "NeverMatches|contradict",
        ),
        (pods(json!({"labelSelector": labelled("x", json!([expression("In", &["y"])]))})), "NeverMatches|contradict"),
        (pods(json!({"namespaceSelector": labelled("x", json!([expression("DoesNotExist", &[])]))})), "NeverMatches|a"),
        (pods(json!({"labelSelector": labelled("x", json!([expression("In", &["x", "y"])]))})), "Ready"),
        (pods(json!({"labelSelector": labelled("prod-*", json!([]))})), "NeverMatches|cannot have the value"),
    ];
    check(&cluster(false), None, &cases);
}

#[test]
fn a_tenant_sees_only_its_namespace_and_the_allowed_kinds() {
    let cases = [
        (kind("", "Pod"), "Ready"),
        (kind("*", "*"), "Ready"),
        (on("", "Pod", json!({"operations": ["CONNECT"], "namespaces": ["team-*"]})), "Ready"),
        (kind("", "Secret"), "KindNotAllowed|tenants.kinds"),
        (kind("example.com", "Widget"), "KindNotAllowed|tenants.kinds"),
        (kind("rbac.authorization.k8s.io", "*"), "KindNotAllowed|tenants.kinds"),
        (kind("", "Secret,Pod"), "Ready spec.match.kinds[0]|never asked about Secret"),
        (kind("", "Services"), "MissingKind|did you mean Service?"),
        (kind("", "Deployment"), "MissingKind|Deployment is in the group apps"),
        (kind("", "PodExecOptions"), "KindNotAllowed|name Pod, with the operation CONNECT"),
        (json!({"scope": "Cluster"}), "NeverMatches spec.match.scope|ClusterWasmPolicy"),
        (json!({"namespaces": ["team-b"]}), "NeverMatches spec.match.namespaces|only its own namespace, team-a"),
        (json!({"namespaces": ["team-a", "team-b"]}), "Ready spec.match.namespaces[1]|only its own"),
        (json!({"excludedNamespaces": ["team-*"]}), "NeverMatches spec.match.excludedNamespaces|team-a"),
    ];
    check(&cluster(false), Some("team-a"), &cases);
    check(&KnownKinds::built_in(), Some("team-a"), &cases);
    check(&cluster(false), Some("kube-system"), &[(kind("", "Pod"), "NamespaceExempt|exempt")]);
}

#[test]
fn templates_and_waivers_are_checked_for_the_same_mistakes() {
    let never = json!({"matchLabels": {"a": "b"}, "matchExpressions": [{"key": "a", "operator": "DoesNotExist"}]});
    for (tenant, for_each, expected) in [
        (None, json!({}), "Ready"),
        (Some("a"), json!({}), "Ready"),
        (None, json!({"kind": "Deployment"}), "MissingKind spec.forEach|Deployment is in the group apps"),
        (None, json!({"apiVersion": "apps/v2", "kind": "Deployment"}), "MissingKind|write v1"),
        (None, json!({"kind": "Namespaces"}), "MissingKind|did you mean Namespace?"),
        (Some("a"), json!({"kind": "Node"}), "NeverMatches|Node is cluster-scoped"),
        (None, json!({"annotationSelector": never}), "NeverMatches spec.forEach.annotationSelector|contradict"),
        (None, json!({"annotationSelector": {"matchLabels": {"a": "any text"}}}), "Ready"),
    ] {
        let spec = json!({"source": {"jinja": ""}, "forEach": for_each, "serviceAccountName": "a"});
        let template =
            serde_json::from_value::<TemplateSpec>(spec).unwrap().to_model(id("WasmTemplate", tenant)).unwrap();
        assert_says(&said(&cluster(false), |facts| Defects::of_template(&template, facts)), expected, &for_each);
    }
    let workload = |kind, namespace| json!({"kind": kind, "namespace": namespace, "name": "agent"});
    for (more, expected) in [
        (json!({"workloads": [workload("DaemonSet", "ops"), workload("Node", ""), workload("Node", "*")]}), "Ready"),
        (json!({"workloads": [workload("daemonsets", "ops")]}), "MissingKind|did you mean DaemonSet?"),
        (json!({"workloads": [workload("Pod", "ops"), workload("Pod", "")]}), "Ready spec.workloads[1]|its namespace"),
        (json!({"workloads": [workload("Pod", "ops")], "namespaces": ["dev"]}), "NeverMatches|both lists"),
        (json!({"namespaces": ["ops, dev"]}), "NeverMatches|one name to an item"),
        (
            json!({"users": ["a"], "policies": [{"kind": "WasmPolicy", "name": "p"}]}),
            "Ready spec.policies[0]|namespace",
        ),
    ] {
        let mut spec = json!({"policies": [{"name": "p"}], "expires": "2100-01-01T00:00:00Z"});
        json_patch::merge(&mut spec, &more);
        let waiver = serde_json::from_value(spec).unwrap();
        assert_says(&said(&cluster(false), |facts| Defects::of_waiver(&waiver, facts)), expected, &more);
    }
}

#[test]
fn very_many_dead_entries_give_few_and_short_warnings() {
    let kinds: Vec<_> = (0..400).map(|number| format!("{}{number}", "K".repeat(5000))).collect();
    let said = of_policy(&cluster(false), policy(None, &kind("", &kinds.join(","))));
    assert!(said.starts_with("MissingKind") && said.len() < 3000, "{said}");
}
