use std::collections::BTreeSet;

use serde_json::{Value, json};
use witgate_api::model::Policy;
use witgate_evaluate::{ClusterFacts, Defects, KnownKinds, LoadedPolicy, PolicySet};

/// `Ready`, or the reason why not, and then the warnings, in a cluster with the built-in kinds.
fn defects_of(policy: Policy) -> String {
    let kinds = KnownKinds::of_cluster(KnownKinds::built_in().all().cloned(), BTreeSet::new());
    let facts = ClusterFacts::new(kinds, &PolicySet::default(), vec!["kube-system".to_owned()]);
    let defects = Defects::of_policy(&LoadedPolicy::broken(policy, false, ""), &facts, true);
    format!("{} {defects}", defects.not_ready.unwrap_or("Ready")).trim_end().to_owned()
}

fn kind(group: &str, kind: &str) -> Value {
    json!({"kinds": [{"apiGroups": [group], "kinds": [kind]}]})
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

#[test]
fn a_mutator_is_checked_by_what_it_applies_to() {
    for ([groups, versions, kinds], matches, expected) in [
        (["apps,", "v1", "Deployment,Pod"], json!({}), "Ready"),
        (["", "v1", "Deployment"], json!({}), "MissingKind spec.applyTo|Deployment is in the group apps"),
        (["apps", "v1beta1", "Deployment"], json!({}), "MissingKind spec.applyTo|no version \"v1beta1\"; write v1"),
        (["*", "v1", "Pod"], json!({}), "MissingKind spec.applyTo|takes no *"),
        (["", "v1", "Pod"], kind("", "Service"), "NeverMatches spec.match.kinds|shares no kind"),
    ] {
        let list = |names: &str| names.split(',').map(str::to_owned).collect::<Vec<_>>();
        let apply_to = json!([{"groups": list(groups), "versions": list(versions), "kinds": list(kinds)}]);
        let spec = json!({"applyTo": apply_to, "match": matches, "location": "spec.a", "parameters": {"assign": {"value": 1}}});
        let mutator = json!({"apiVersion": "mutations.gatekeeper.sh/v1", "kind": "Assign", "metadata": {"name": "a"}, "spec": spec});
        assert_says(&defects_of(witgate_gatekeeper::translate::mutator(&mutator).unwrap()), expected, &spec);
    }
}
