//! Damaged admission requests and globs.

use serde_json::{Value, json};
use witgate_api::model::Conventions;
use witgate_fuzz::{Random, run};

use crate::{Glob, Review};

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
        let again = Review::from_request(&review.input(Conventions::WITGATE)).unwrap();
        let facts = |review: &Review| {
            json!([
                review.uid(),
                review.operation(),
                review.group(),
                review.kind(),
                review.name(),
                review.user(),
                review.object_json()
            ])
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
