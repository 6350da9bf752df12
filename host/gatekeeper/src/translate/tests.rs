use serde_json::{Value, json};
use witgate_api::{
    format::Invalid,
    model::{Enforcement, Language, Point, Policy},
    resources::{Action, Operation},
};

use super::*;

fn template_object(version: &str, validation: Value, mut target: Value) -> Value {
    target["target"] = TARGET.into();
    json!({
        "apiVersion": format!("{TEMPLATES_GROUP}/{version}"),
        "kind": "ConstraintTemplate",
        "metadata": {"name": "owners", "labels": {"team": "a"}},
        "spec": {
            "crd": {"spec": {"names": {"kind": "Owners", "shortNames": ["own"]}, "validation": validation}},
            "targets": [target],
        },
    })
}

fn read(object: &Value) -> Result<ConstraintTemplate, Faults> {
    ConstraintTemplate::read(object, Engines::default())
}

fn template(version: &str, validation: Value) -> Result<ConstraintTemplate, Faults> {
    read(&template_object(version, validation, json!({"rego": "package a"})))
}

fn with_target(target: Value) -> Result<ConstraintTemplate, Faults> {
    read(&template_object("v1", Value::Null, target))
}

fn bind(template: &ConstraintTemplate, spec: Value) -> Result<Policy, Invalid> {
    let api_version = format!("{CONSTRAINTS_GROUP}/v1beta1");
    template.policy(&json!({"apiVersion": api_version, "kind": "Owners", "metadata": {"name": "all"}, "spec": spec}))
}

#[track_caller]
pub(crate) fn assert_refused<T: std::fmt::Debug>(result: Result<T, Faults>, reason: &str) {
    let shown: Vec<String> = result.unwrap_err().iter().map(ToString::to_string).collect();
    assert!(shown.iter().any(|fault| fault.contains(reason)), "{reason}: {shown:?}");
}

#[test]
fn the_rego_field_replaces_the_code_entry_and_is_always_v0() {
    let code = json!([{"engine": "Other", "source": 1}, {"engine": "Rego", "source": {"rego": "b", "libs": ["c"], "version": "v1"}}]);
    let program = with_target(json!({"code": code})).unwrap().program;
    assert_eq!((program.dialect.as_str(), program.files[0].text.as_str()), ("v1", "b"));
    assert_eq!(program.files[1].name, "spec.targets[0].code[1].source.libs[0]");
    let program = with_target(json!({"code": code, "rego": "a"})).unwrap().program;
    assert_eq!((program.dialect.as_str(), program.files.len(), program.files[0].text.as_str()), ("v0", 1, "a"));
}

#[test]
fn cel_wins_over_rego_and_takes_the_generated_policys_point() {
    let target = |source: Value| json!({"rego": "a", "code": [{"engine": "K8sNativeValidation", "source": source}]});
    let object =
        template_object("v1", Value::Null, target(json!({"matchCondition": [{"name": "a", "expression": "b"}]})));
    let language =
        |cel| ConstraintTemplate::read(&object, Engines { cel, ..Engines::default() }).unwrap().program.language;
    assert_eq!([language(true), language(false)], [Language::Cel, Language::Rego]);

    let template = read(&object).unwrap();
    let field = "spec.targets[0].code[0].source.matchCondition[0].expression";
    assert_eq!(template.program.part("matchConditions[0].expression"), (field.to_owned(), Some("b".to_owned())));
    let scoped = json!([{"action": "deny", "enforcementPoints": [{"name": "vap.k8s.io"}]}]);
    let policy = bind(&template, json!({"enforcementAction": "scoped", "scopedEnforcementActions": scoped})).unwrap();
    assert_eq!(policy.enforcement, Enforcement::Scoped(vec![(Point::Admission, Action::Deny)]));
    assert_eq!(policy.parameters["metadata"]["name"], "all");
    assert_refused(with_target(target(json!({"matchConditions": []}))), "did you mean \"matchCondition\"");
}

#[test]
fn a_faulty_template_is_refused_at_its_field() {
    let sound = template_object("v1", Value::Null, json!({"rego": "package a"}));
    let cases = [
        ("/apiVersion", json!("templates.gatekeeper.sh/v2"), "apiVersion: expected"),
        ("/metadata/name", json!("other"), "metadata.name: must be \"owners\""),
        ("/spec/crd/spec/names/kind", json!("Own ers"), "names.kind: expected"),
        ("/spec/targets", json!([]), "exactly one target"),
        ("/spec/targets/0/target", json!("other"), "targets[0].target: expected"),
        ("/spec/targets/0/rego", json!(""), "expected rego"),
    ];
    for (pointer, value, reason) in cases {
        let mut object = sound.clone();
        *object.pointer_mut(pointer).unwrap() = value;
        assert_refused(read(&object), reason);
    }
    assert_refused(with_target(json!({"rego": "a", "lib": []})), "did you mean \"libs\"");
    assert_refused(with_target(json!({"rego": "a", "operations": ["*", "CREATE"]})), "cannot be combined");
}

#[test]
fn only_a_legacy_schema_may_be_loose() {
    let loose = json!({"openAPIV3Schema": {"properties": {"labels": {"type": "array", "items": "string"}}}});
    assert_refused(template("v1", loose.clone()), "openAPIV3Schema.type: is required");
    let parameters = json!({"labels": [1, {"a": "b"}], "other": true});
    for legacy in
        [template("v1beta1", loose), template("v1alpha1", Value::Null), template("v1", json!({"legacySchema": true}))]
    {
        assert_eq!(bind(&legacy.unwrap(), json!({"parameters": parameters})).unwrap().parameters, parameters);
    }
    let closed = template("v1", Value::Null).unwrap();
    assert_refused(bind(&closed, json!({"parameters": {"a": 1}})).map_err(|error| error.faults), "takes no parameters");
    assert_eq!(bind(&closed, Value::Null).unwrap().parameters, json!({}));
}

#[test]
fn parameters_are_checked_and_defaulted() {
    let schema = json!({"type": "object", "properties": {"label": {"type": "string", "default": "owner"}}});
    let template = template("v1", json!({"openAPIV3Schema": schema})).unwrap();
    assert_eq!(bind(&template, json!({"parameters": {}})).unwrap().parameters, json!({"label": "owner"}));
    let wrong = bind(&template, json!({"parameters": {"label": 1}})).unwrap_err();
    assert!(wrong.breaks_schema && wrong.faults[0].field == "spec.parameters.label");
    let unknown = bind(&template, json!({"parameters": {"labels": "a"}})).unwrap_err();
    assert!(!unknown.breaks_schema && unknown.faults[0].problem.contains("did you mean \"label\""));
}

#[test]
fn every_match_field_reaches_the_policy() {
    let template = with_target(json!({"rego": "a", "operations": ["DELETE"]})).unwrap();
    let matches = json!({
        "kinds": [{"apiGroups": [""], "kinds": ["Pod"]}], "scope": "Namespaced", "name": "web-*", "source": "Generated",
        "namespaces": ["*-prod"], "excludedNamespaces": ["kube-*"], "labelSelector": {"matchLabels": {"a": "b"}},
        "namespaceSelector": {"matchExpressions": [{"key": "a", "operator": "Exists"}]},
    });
    let policy = bind(&template, json!({"match": matches})).unwrap();
    assert_eq!((json!(policy.matches), policy.admission_operations), (matches, vec![Operation::Delete]));
    assert_eq!(bind(&template, json!({"match": {"scope": "any", "name": ""}})).unwrap().matches, Default::default());
    for (matches, reason) in
        [(json!({"namespace": []}), "did you mean"), (json!({"namespaces": ["a*b"]}), "does not match")]
    {
        assert_refused(bind(&template, json!({"match": matches})).map_err(|error| error.faults), reason);
    }
}

#[test]
fn scoped_actions_are_united_per_point() {
    let template = template("v1", Value::Null).unwrap();
    let entry = |action: &str, point: &str| json!({"action": action, "enforcementPoints": [{"name": point}]});
    let enforcement = |action: &str, scoped: Value| {
        let spec = json!({"enforcementAction": action, "scopedEnforcementActions": scoped});
        bind(&template, spec).map(|policy| policy.enforcement).map_err(|error| error.faults)
    };
    let entries = json!([entry("warn", "*"), entry("deny", "gator.gatekeeper.sh"), entry("deny", "vap.k8s.io")]);
    let scoped = enforcement("scoped", entries.clone()).unwrap();
    assert_eq!(scoped.actions(Point::Test).collect::<Vec<_>>(), [Action::Deny, Action::Warn]);
    assert_eq!(scoped.actions(Point::Admission).collect::<Vec<_>>(), [Action::Warn]);
    assert_eq!(enforcement("dryrun", entries), Ok(Enforcement::Everywhere(Action::Dryrun)));
    assert_refused(enforcement("Deny", Value::Null), "did you mean \"deny\"");
    assert_refused(enforcement("scoped", Value::Null), "needs at least one item");
    assert_refused(enforcement("scoped", json!([entry("deny", "audit")])), "enforcementPoints[0].name: unknown");
}

#[test]
fn the_crd_has_gatekeepers_names_and_versions() {
    let crd = json!(template("v1beta1", Value::Null).unwrap().crd());
    let labels = json!({"team": "a", "gatekeeper.sh/constraint": "yes"});
    assert_eq!(crd["metadata"], json!({"name": "owners.constraints.gatekeeper.sh", "labels": labels}));
    let names = json!({"kind": "Owners", "listKind": "OwnersList", "plural": "owners", "singular": "owners",
        "shortNames": ["own"], "categories": ["constraint", "constraints"]});
    assert_eq!(crd["spec"]["names"], names);
    let versions = &crd["spec"]["versions"];
    assert_eq!([&versions[0]["name"], &versions[1]["name"]], ["v1beta1", "v1alpha1"]);
    assert_eq!([&versions[0]["storage"], &versions[1]["storage"]], [true, false]);
    let spec = &versions[0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"];
    assert_eq!(spec["parameters"], json!({"x-kubernetes-preserve-unknown-fields": true}));
    assert_eq!(spec["enforcementAction"]["default"], "deny");
}

fn pointers(value: &Value, here: String) -> Vec<String> {
    let inner: Vec<(String, &Value)> = match value {
        Value::Object(fields) => fields.iter().map(|(name, field)| (name.clone(), field)).collect(),
        Value::Array(items) => items.iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect(),
        _ => Vec::new(),
    };
    inner
        .into_iter()
        .flat_map(|(step, value)| pointers(value, format!("{here}/{step}")))
        .chain([here.clone()])
        .collect()
}

/// Puts values of every type in every place of a sound object.
fn assert_every_damage_is_survived(sound: &Value, read: impl Fn(&Value) -> Result<(), Faults>) {
    assert_eq!(read(sound), Ok(()));
    for pointer in pointers(sound, String::new()) {
        for junk in [json!(null), json!(true), json!(-1.5), json!(""), json!("é[*"), json!([]), json!([[]]), json!({})]
        {
            let mut damaged = sound.clone();
            *damaged.pointer_mut(&pointer).unwrap() = junk;
            let explained = |faults: Faults| !faults.is_empty() && faults.iter().all(|fault| !fault.field.is_empty());
            assert!(read(&damaged).err().is_none_or(explained), "{damaged}");
        }
    }
}

#[test]
fn damage_anywhere_is_accepted_or_refused_at_a_field() {
    let list = json!({"type": "array", "items": {"type": "string", "pattern": "a", "enum": ["a"]}, "default": ["a"]});
    let validation = json!({"openAPIV3Schema": {"type": "object", "properties": {"list": list}}});
    let code = json!([{"engine": "K8sNativeValidation", "source": {"validations": [{"expression": "a"}]}}]);
    let sound = template_object("v1beta1", validation, json!({"code": code, "operations": ["CREATE"]}));
    let matches = json!({"kinds": [{"kinds": ["Pod"]}], "labelSelector": {"matchLabels": {"a": "b"}}});
    let scoped = json!([{"action": "deny", "enforcementPoints": [{"name": "*"}]}]);
    let spec = json!({"match": matches, "parameters": {"list": ["a"]}, "enforcementAction": "scoped", "scopedEnforcementActions": scoped});
    let object = |group: &str, kind: &str, spec: &Value| json!({"apiVersion": format!("{group}/v1beta1"), "kind": kind, "metadata": {"name": "a"}, "spec": spec});
    let (template, constraint) = (read(&sound).unwrap(), object(CONSTRAINTS_GROUP, "Owners", &spec));
    assert_every_damage_is_survived(&sound, |damaged| {
        read(damaged).map(|read| drop((read.crd(), read.policy(&constraint))))
    });
    assert_every_damage_is_survived(&constraint, |damaged| {
        template.policy(damaged).map(drop).map_err(|error| error.faults)
    });

    let apply_to = json!([{"groups": [""], "versions": ["v1"], "kinds": ["Pod"]}]);
    let parameters =
        json!({"assign": {"value": {"k": "v"}}, "pathTests": [{"subPath": "a", "condition": "MustExist"}]});
    let spec = json!({"applyTo": apply_to, "match": matches, "location": "a[k: v]", "parameters": parameters});
    assert_every_damage_is_survived(&object(MUTATIONS_GROUP, "Assign", &spec), |damaged| mutator(damaged).map(drop));
    let spec = json!({"applyTo": apply_to, "templateSource": "a", "generatedGVK": {"version": "v1", "kind": "A"}});
    assert_every_damage_is_survived(&object(EXPANSION_GROUP, "ExpansionTemplate", &spec), |damaged| {
        expansion(damaged).map(drop)
    });
}
