//! Damaged mutators.

use serde_json::{Value, json};
use witgate_api::model::Rule;
use witgate_evaluate::apply_edit;
use witgate_fuzz::run;

#[test]
fn a_mutator_that_has_run_changes_nothing_more() {
    let containers = json!([{"name": "a", "image": "b.io/c:d@sha256:e", "args": ["x"]}, {"name": "b", "image": "c"}]);
    let case = |kind: &str, location: &str, parameters: Value| json!({kind: {"location": location, "parameters": parameters}, "object": {"spec": {"containers": containers}}});
    let samples = [
        case("Assign", "spec.containers[name: *].env[name: A]", json!({"assign": {"value": {"name": "A"}}})),
        case("ModifySet", "spec.containers[name: a].args", json!({"values": {"fromList": ["x", "y"]}})),
        case("AssignImage", "spec.containers[name: *].image", json!({"assignDomain": "a.io", "assignTag": ":1"})),
        case("AssignImage", "spec.containers[name: *].image", json!({"assignPath": "a/b"})),
    ];
    run(
        "mutators",
        2_000,
        |random| random.damaged(&samples, "name a . / : @ * [ ] localhost"),
        |case: &Value| {
            let Some((kind, Value::Object(spec))) = case.as_object().and_then(|case| case.iter().next()) else {
                return false;
            };
            let mut mutator = json!({"apiVersion": "mutations.gatekeeper.sh/v1alpha1", "kind": kind, "metadata": {"name": "a"}, "spec": spec});
            mutator["spec"]["applyTo"] = json!([{"groups": [""], "versions": ["v1"], "kinds": ["Pod"]}]);
            let (Ok(policy), mut once) = (witgate_gatekeeper::translate::mutator(&mutator), case["object"].clone())
            else {
                return false;
            };
            let Some(Rule::Edit(edit)) = policy.rule() else { panic!("a mutator is an edit") };
            if apply_edit(edit, &mut once, None).is_err() {
                return false;
            }
            let mut twice = once.clone();
            apply_edit(edit, &mut twice, None).unwrap();
            assert_eq!(twice, once);
            true
        },
    );
}
