use serde_json::json;
use witgate_api::GROUP;
use witgate_gatekeeper::translate::{CONFIG_GROUP, CONSTRAINTS_GROUP, MUTATIONS_GROUP, TEMPLATES_GROUP};
use witgate_manifest::File;
use witgate_nco::config as nco;

use super::*;

#[test]
fn a_duplicate_key_is_an_error_in_the_policy_or_template_of_any_format() {
    for (group, kind) in [(CONSTRAINTS_GROUP, "A"), (nco::GROUP, "UserConfig")] {
        let text = format!("apiVersion: {group}/v1alpha1\nkind: {kind}\nspec:\n  a: 1\n  a: 2\n");
        let refusal = File::from_text("in.yaml", &text).manifests(&FORMATS).unwrap_err();
        assert_eq!(refusal.brief(), "in.yaml:5:3: duplicate key \"a\"");
    }
}

fn checked(written: &str) -> Result<(), String> {
    let (api_version, kind) = written.split_once(' ').unwrap();
    FORMATS.check_type(api_version, kind).map_err(|fault| fault.to_string())
}

#[test]
fn a_misspelt_type_is_refused_with_the_one_that_was_meant() {
    let cases = [
        ("witgate.dev/v1alpha1 Wasmpolicy", "did you mean \"WasmPolicy\""),
        ("witgate.dev/v1 WasmPolicy", "expected witgate.dev/v1alpha1"),
        ("witgate.dev WasmPolicy", "expected witgate.dev/v1alpha1"),
        ("example.com/v1 wasmpolicy", "expected witgate.dev/v1alpha1"),
        ("Witgate.dev/v1alpha1 WasmPolcy", "expected witgate.dev/v1alpha1"),
        ("templates.gatekeeper.sh/v1 ConstraintTemplates", "did you mean \"ConstraintTemplate\""),
        ("templates.gatekeeper.sh/v1 ExpansionTemplate", "expected expansion.gatekeeper.sh/v1beta1"),
        ("gatekeeper.sh/v1 ConstraintTemplate", "expected templates.gatekeeper.sh/v1"),
        ("constraints.gatekeeper.io/v1beta1 Any", "expected constraints.gatekeeper.sh/v1beta1"),
        ("gatekeeper.sh/v1 Assign", "expected mutations.gatekeeper.sh/v1"),
        ("v1 AssignMetadata", "expected mutations.gatekeeper.sh/v1"),
        ("mutations.gatekeeper.sh/v1 AssignImage", "expected mutations.gatekeeper.sh/v1alpha1; no cluster serves"),
        ("config.gatekeeper.sh/v1 Config", "expected config.gatekeeper.sh/v1alpha1; no cluster serves"),
        ("redhatcop.redhat.io/v1 UserConfig", "expected redhatcop.redhat.io/v1alpha1; no cluster serves"),
        ("policy.gatekeeper.sh/v1 Any", "unknown group"),
        ("redhatcop.redhat.io/v1alpha1 NamespaceConfg", "did you mean \"NamespaceConfig\""),
        ("redhat-cop.redhat.io/v1alpha1 UserConfig", "expected redhatcop.redhat.io/v1alpha1"),
    ];
    for (written, reason) in cases {
        assert!(checked(written).is_err_and(|fault| fault.contains(reason)), "{written}: {:?}", checked(written));
    }
}

#[test]
fn other_projects_kinds_pass() {
    let others = "v1 Pod,v1 Config,pkg.crossplane.io/v1 Provider,example.com/v1 UserConfig,\
            kubermatic.k8c.io/v1 ConstraintTemplate,\
            redhatcop.redhat.io/v1alpha1 GroupSync,operator.gatekeeper.sh/v1alpha1 Gatekeeper,\
            constraints.gatekeeper.sh/v1beta1 Provider,mutations.gatekeeper.sh/v1beta1 Assign";
    for written in others.split(',') {
        assert_eq!(checked(written), Ok(()), "{written}");
    }
}

/// The fields that are refused, then in brackets those with a warning.
fn found(group: &str, kind: &str, spec: Value) -> String {
    let metadata = json!({"name": "config"});
    let object = json!({"apiVersion": format!("{group}/v1alpha1"), "kind": kind, "metadata": metadata, "spec": spec});
    let doubtful = FORMATS.mistakes(&object).warnings.into_iter().map(|fault| format!("({})", fault.field));
    FORMATS.mistakes(&object).refusals.into_iter().map(|fault| fault.field).chain(doubtful).collect()
}

#[test]
fn a_selection_among_the_parameters_is_a_mistake_unless_the_spec_has_its_own() {
    let parameters = json!({"limits": {"match": {"namespaces": ["a"]}}});
    for (group, kind) in [(GROUP, "WasmPolicy"), (CONSTRAINTS_GROUP, "Any")] {
        assert_eq!(found(group, kind, json!({"parameters": parameters})), "spec.parameters.limits.match");
        assert_eq!(found(group, kind, json!({"parameters": parameters, "match": {}})), "");
        assert_eq!(found(group, kind, json!({"parameters": {"match": {"prefix": "a"}}})), "");
    }
    let template = json!({"parameters": {"forEach": {"kind": "Service"}}});
    assert_eq!(found(GROUP, "ClusterWasmTemplate", template), "spec.parameters.forEach");
    assert_eq!(found(MUTATIONS_GROUP, "Assign", json!({"parameters": parameters})), "");
}

#[test]
fn what_would_be_passed_over_is_a_mistake() {
    let scoped = |scope| found(CONSTRAINTS_GROUP, "Any", json!({"match": {"scope": scope}}));
    assert_eq!(
        ["namespaced", "Namespace", "Cluster", "*"].map(scoped),
        ["spec.match.scope", "spec.match.scope", "", ""]
    );
    let selector = json!({"labelSelector": {"matchLabels": {"a": null}}});
    assert_eq!(found(nco::GROUP, "UserConfig", selector), "spec.labelSelector.matchLabels.a");
    assert_eq!(found(CONFIG_GROUP, "Config", json!({"mtach": []})), "spec.mtach");
    assert_eq!(found(CONFIG_GROUP, "Config", json!({"matches": []})), "spec.matches");
    assert_eq!(found(CONFIG_GROUP, "Config", json!({"note": "a"})), "(spec.note)");
}

#[test]
fn an_impossible_kind_is_refused_only_where_nothing_else_can_match() {
    for (kinds, expected) in [
        (json!([{"apiGroups": ["apps/v1"]}]), "spec.match.kinds[0].apiGroups"),
        (json!([{"apiGroups": ["v1"], "kinds": ["Pod"]}]), "spec.match.kinds[0].apiGroups"),
        (json!([{"kinds": ["Pod, Job"]}]), "spec.match.kinds[0].kinds"),
        (json!([{"kinds": ["Pod"]}, {"apiGroups": ["apps/v1"]}]), ""),
        (json!([{"apiGroups": ["core", ""]}]), ""),
        (json!([{"kinds": ["Pod", "pods/exec"]}]), ""),
        (json!([{"apiGroups": ["", "*"], "kinds": ["*"]}]), ""),
    ] {
        for (group, kind) in [(GROUP, "WasmPolicy"), (CONSTRAINTS_GROUP, "Any")] {
            assert_eq!(found(group, kind, json!({"match": {"kinds": kinds}})), expected, "{kinds}");
        }
    }
}

#[test]
fn a_near_miss_in_a_template_is_refused_only_where_it_changes_verdicts() {
    let of_schema = |schema| {
        let spec = json!({"crd": {"spec": {"validation": {"openAPIV3Schema": schema}}}});
        found(TEMPLATES_GROUP, "ConstraintTemplate", spec).replace("spec.crd.spec.validation.openAPIV3Schema.", "")
    };
    let lax = json!({"minItems": 1, "properties": {"types": {"items": {"requird": ["a"]}}}});
    assert_eq!(of_schema(lax), "(properties.types.items.requird)");
    assert_eq!(of_schema(json!({"properties": {"a": {"defualt": 1}}})), "properties.a.defualt");
    assert_eq!(of_schema(json!({"propertes": {"a": {"default": 1}}})), "propertes");
    let of_code = |code| found(TEMPLATES_GROUP, "ConstraintTemplate", json!({"targets": [{"code": code}]}));
    assert_eq!(of_code(json!([{"engine": "rego"}])), "spec.targets[0].code[0].engine");
    let both = json!([{"engine": "Rego"}, {"engine": "K8sNativeValidaton"}]);
    assert_eq!(of_code(both), "(spec.targets[0].code[1].engine)");
}
