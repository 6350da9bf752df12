//! Damaged admission requests, globs and mutators.

use serde_json::{Value, json};
use witgate_api::model::{Origin, Rule};
use witgate_fuzz::{Random, run};

use crate::{Glob, Review, rules};

#[test]
fn a_request_is_refused_or_reaches_a_guest_as_json_that_means_the_same() {
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "a-", "labels": {"b": "c"}}});
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "a"}});
    let user = json!({"username": "u", "groups": ["g"], "extra": {"k": ["v"]}});
    let samples = [
        json!({"uid": "1", "operation": "UPDATE", "namespace": "a", "userInfo": user, "object": pod, "oldObject": pod}),
        json!({"operation": "DELETE", "kind": {"kind": "Namespace"}, "name": "a", "oldObject": namespace, "options": {}}),
    ];
    let generate = |random: &mut Random| match random.one_in(2) {
        true => {
            random.damaged(&samples, "object metadata name namespace kind dryRun subResource CONNECT * /").to_string()
        }
        false => random
            .edited(&samples.each_ref().map(Value::to_string), r#"{ } [ ] , : " \ \u0041 \ud83d null "object":{},"#),
    };
    run("admission requests", 2_000, generate, |text: &String| {
        let Ok(review) = Review::from_request(text) else { return false };
        let again = Review::from_request(&review.input(Origin::Witgate)).unwrap();
        let facts = |own: &Review| {
            json!([own.uid(), own.operation(), own.group(), own.kind(), own.name(), own.user(), own.object_json()])
        };
        assert_eq!(facts(&again), facts(&review));
        true
    });
}

#[test]
fn a_glob_matches_itself_with_anything_for_its_stars() {
    run(
        "globs",
        2_000,
        |random| random.soup(5, "* * a b - é"),
        |pattern: &String| {
            let inner = pattern.strip_prefix('*').unwrap_or(pattern);
            let inner = inner.strip_suffix('*').unwrap_or(inner);
            let glob = &Glob::list(std::slice::from_ref(pattern))[0];
            assert!(glob.matches(inner));
            assert_eq!(glob.matches(&format!("x{inner}")), pattern.starts_with('*') || pattern == "*");
            assert_eq!(glob.matches(&format!("{inner}x")), pattern.ends_with('*'));
            true
        },
    );
}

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
            let (Ok(policy), mut once) = (witgate_compat::mutator(&mutator), case["object"].clone()) else {
                return false;
            };
            let Some(Rule::Edit(edit)) = policy.rule() else { panic!("a mutator is an edit") };
            if rules::edit::apply(edit, &mut once, None).is_err() {
                return false;
            }
            let mut twice = once.clone();
            rules::edit::apply(edit, &mut twice, None).unwrap();
            assert_eq!(twice, once);
            true
        },
    );
}
