//! Damaged resources and paths of all formats.

use serde_json::{Value, json};
use witgate_api::model::FieldPath;
use witgate_fuzz::run;
use witgate_gatekeeper::translate::*;
use witgate_nco::config as nco;

use super::FORMATS;

const WORDS: &str = "name kinds match parameters type object array string items properties default required enum pattern $ref nullable additionalProperties scoped deny * Cluster In values value MustExist v1 . [ ] : ' a (";
const PATH: &str = r#". . [ ] : * ' " \ · = / $ ~0 ~1 a name 0 80 -1 99999999999999999999 é"#;

fn object(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn resources() -> Vec<Value> {
    let selector = json!({"matchLabels": {"a": "b"}, "matchExpressions": [{"key": "c", "operator": "Exists"}]});
    let matches = json!({"kinds": [{"kinds": ["Pod"]}], "scope": "Cluster", "name": "a*", "labelSelector": selector});
    let list = json!({"type": "array", "items": {"type": "string", "pattern": "^a"}, "default": ["a"]});
    let validation = json!({"openAPIV3Schema": {"type": "object", "properties": {"list": list}}});
    let code = json!([{"engine": "K8sNativeValidation", "source": {"validations": [{"expression": "a"}]}}]);
    let target = json!({"target": TARGET, "rego": "a", "libs": ["b"], "code": code});
    let template = json!({"crd": {"spec": {"names": {"kind": "Own"}, "validation": validation}}, "targets": [target]});
    let scoped = json!([{"action": "deny", "enforcementPoints": [{"name": "*"}]}]);
    let constraint = json!({"match": matches, "parameters": {"list": ["a"]}, "enforcementAction": "scoped", "scopedEnforcementActions": scoped});
    let apply_to = json!([{"groups": [""], "versions": ["v1"], "kinds": ["Pod"]}]);
    let mutator = |kind, location: &str, parameters: Value| {
        let spec = json!({"applyTo": apply_to, "match": matches, "location": location, "parameters": parameters});
        object("mutations.gatekeeper.sh/v1alpha1", kind, "a", spec)
    };
    let tests = json!([{"subPath": "a[k: *]", "condition": "MustExist"}]);
    let expansion =
        json!({"applyTo": apply_to, "templateSource": "a.b", "generatedGVK": {"version": "v1", "kind": "A"}});
    let parts = json!([{"objectTemplate": "a", "excludedPaths": [".a[0].b", "$.c['d.e']"]}, {"objectTemplate": ""}]);
    let config = json!({"match": [{"excludedNamespaces": ["a*"], "processes": ["*"]}]});
    vec![
        object("templates.gatekeeper.sh/v1beta1", "ConstraintTemplate", "own", template),
        object("constraints.gatekeeper.sh/v1beta1", "Own", "a", constraint),
        mutator("Assign", "a[k: *].b[k: v]", json!({"assign": {"value": {"k": "v"}}, "pathTests": tests})),
        mutator("AssignImage", "a", json!({"assignDomain": "a.io:1", "assignPath": "b/c", "assignTag": ":d"})),
        mutator("ModifySet", "a.'b'", json!({"operation": "prune", "values": {"fromList": [1]}})),
        object("expansion.gatekeeper.sh/v1beta1", "ExpansionTemplate", "a", expansion),
        object("config.gatekeeper.sh/v1alpha1", "Config", "config", config),
        object(
            "redhatcop.redhat.io/v1alpha1",
            "UserConfig",
            "a",
            json!({"labelSelector": selector, "templates": parts}),
        ),
    ]
}

#[test]
fn a_resource_is_translated_or_refused_with_a_cause() {
    let sound = resources();
    let template = ConstraintTemplate::read(&sound[0], Engines::default()).unwrap();
    let translate = |object: &Value| {
        let text = |field: &str| object[field].as_str().unwrap_or_default();
        drop((
            FORMATS.check_type(text("apiVersion"), text("kind")),
            FORMATS.mistakes(object),
            outline(object, Some(&template)),
            required_sync(object),
        ));
        let results = [
            ConstraintTemplate::read(object, Engines::default()).map(|read| drop((read.crd(), read.policy(&sound[1])))),
            template.policy(object).map(drop).map_err(|invalid| invalid.faults),
            mutator(object).map(drop),
            expansion(object).map(drop),
            config(object).map(drop),
            nco::KINDS[2]
                .read(object, &nco::Settings::default())
                .map(|_| drop(nco::KINDS[2].warnings(&object["spec"]))),
        ];
        for faults in results.iter().filter_map(|result| result.as_ref().err()) {
            assert!(!faults.is_empty() && faults.iter().all(|fault| !fault.problem.is_empty()));
        }
        results.iter().any(Result::is_ok)
    };
    assert!(sound.iter().all(translate));
    run("Gatekeeper's and NCO's resources", 1_000, |random| random.damaged(&sound, WORDS), translate);
}

#[test]
fn a_field_path_reads_back_as_it_prints() {
    let samples = [r#"spec.containers[name=web].ports[0]["a.b/\"c"]"#, "$.a.0[*].b~1c['d.e']", "/a/b"];
    run(
        "field paths",
        3_000,
        |random| random.edited(&samples, PATH),
        |text: &String| {
            let spec = json!({"templates": [{"objectTemplate": "", "excludedPaths": [text]}]});
            let excluded = nco::KINDS[0].template("a", &spec, &nco::Settings::default()).unwrap().upkeep.fields;
            let parsed = text.parse::<FieldPath>();
            for path in excluded.iter().map(|rule| &rule.path).chain(&parsed) {
                assert_eq!(path.to_string().parse().as_ref(), Ok(path));
            }
            parsed.is_ok()
        },
    );
}
