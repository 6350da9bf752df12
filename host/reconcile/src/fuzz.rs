//! Damaged field sets, which whoever may write an object can set.

use serde_json::{Value, json};

use crate::fields::{entries, ours, overlaps_any, predecessor_fields, sole_ownership};

#[test]
fn a_field_set_names_only_what_is_there_and_ours_is_never_left_over() {
    let item = json!({".": {}, "f:name": {}});
    let applied = json!({"f:spec": {"f:ports": {r#"k:{"port":443}"#: item}, "f:tags": {r#"v:"a""#: {}}}});
    let ports = json!({".": {}, r#"k:{"port":443}"#: item, r#"k:{"port":80}"#: item});
    let theirs = json!({"f:spec": {"f:type": {}, "f:ports": ports, "f:tags": {"i:1": {}}}});
    let samples = [json!({
        "metadata": {"managedFields": [
            {"manager": "witgate", "operation": "Apply", "fieldsV1": applied},
            {"manager": "earlier", "operation": "Update", "fieldsV1": theirs},
        ]},
        "spec": {"type": "a", "tags": ["a", "b"], "ports": [{"port": 80, "name": "a"}, {"port": 443, "name": "b"}]},
    })];
    let words = r#". f:spec f:ports f:type f: k:{} k:{"port":80} k:[ v:"b" i:0 i:-1 i:99 subresource port"#;
    witgate_fuzz::run(
        "field sets",
        2_000,
        |random| random.damaged(&samples, words),
        |object: &Value| {
            let exists = |path: &witgate_api::model::FieldPath| object.pointer(&path.pointer()).is_some();
            for entry in entries(object) {
                assert!(entry.paths(object).iter().all(exists) && entry.with_values(object).is_object());
            }
            let Some(applied) = ours(object).map(|entry| entry.paths(object)) else { return false };
            for left in predecessor_fields(object, Some("earlier"), Vec::new()) {
                assert!(exists(&left) && !overlaps_any(&applied, &left), "{left}");
            }
            if let Some(reduced) = sole_ownership(object, Some("earlier")) {
                let mut after = object.clone();
                after["metadata"]["managedFields"] = reduced;
                assert_eq!(ours(&after).map(|entry| entry.paths(&after)), Some(applied));
            }
            true
        },
    );
}
