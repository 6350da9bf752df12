//! Damaged schemas, patches and lookups of images.

use serde_json::{Value, json};
use witgate_fuzz::run;
use witgate_limits::Limits;

use crate::{
    Files,
    image::{self, PodSpec, Reference},
    lookup::{LookupLoop, Query, Reader},
    patch,
    schema::check,
};

#[test]
fn a_lookup_of_an_image_is_refused_or_names_a_plain_path_and_gets_only_what_it_asked_for() {
    let name = format!("example.com:5000/team/app:1@sha256:{:064}", 1);
    let attestation = json!({"publicKey": "a", "predicateType": "b", "predicate": {"c": 1}});
    let samples = [json!({
        "argument": {"image": name, "publicKeys": ["a"], "attestations": ["b"], "pullSecrets": ["c"]},
        "fixture": {"apiVersion": "fixtures.witgate.dev/v1", "kind": "Image", "metadata": {"name": name}, "attestations": [attestation]},
        "spec": {"template": {"spec": {"containers": [{"image": "nginx"}], "imagePullSecrets": [{"name": "a"}]}}},
    })];
    let words =
        "/ // .. : @ ? # %2e [::1] é oci:// docker.io localhost sha256: image platform signatures error issuer spec";
    run(
        "images",
        3_000,
        |random| random.damaged(&samples, words),
        |case: &Value| {
            let spec = PodSpec::within(&case.to_string());
            for reference in spec.images().chain(case["argument"]["image"].as_str()).flat_map(Reference::of_image) {
                let path = format!("{}/{}", reference.repository.path(), reference.version());
                assert!(
                    !path.contains(['?', '#', '%', '@', '\\'])
                        && path.split('/').all(|part| !matches!(part, "" | "." | ".."))
                );
                assert_eq!(Reference::of_image(&reference.to_string()), Ok(reference));
            }
            assert!(spec.pull_secrets().names.iter().all(|name| !name.contains('/')));
            let (api_version, kind) = (image::API_VERSION.to_owned(), image::SIGNATURES.to_owned());
            let query = Query {
                api_version,
                kind,
                namespace: None,
                name: None,
                label_selector: Some(case["argument"].to_string()),
            };
            let reader = Reader { tenant: None, home: None, requester: None, reads: None, limits: &Limits::default() };
            let Ok(Some(lookup)) = LookupLoop::default().accept(query, &reader) else { return false };
            let Ok(found) = Files::new([&case["fixture"]]).find(&lookup) else { return false };
            let answer: Value = found.iter().next().unwrap().parse().unwrap();
            assert!(
                answer["attestations"][0]["predicate"].is_null()
                    && image::is_digest(answer["digest"].as_str().unwrap())
            );
            true
        },
    );
}

#[test]
fn a_value_fits_a_schema_or_its_negation_and_never_both() {
    let words = "type items prefixItems properties patternProperties additionalProperties propertyNames required enum const \
        pattern format minimum multipleOf minLength uniqueItems contains allOf anyOf oneOf not if then else $ref nullable \
        #/$defs/a # string integer array object date-time cidr int32 a ^ ( { \\pL {999} [";
    let text = json!({"type": "string", "pattern": "^a+$", "maxLength": 3, "format": "ipv4"});
    let list = json!({"type": "array", "items": {"oneOf": [{"multipleOf": 0.5}, text]}, "uniqueItems": true});
    let tree = json!({"anyOf": [{"type": "null"}, {"additionalProperties": {"$ref": "#/$defs/a"}}]});
    let samples = [
        json!({"$defs": {"a": {"properties": {"a": list}, "required": ["a"]}}, "value": {"a": [1, 2.5, -3]}}),
        json!({"$defs": {"a": tree}, "value": {"a": {"b": null}}}),
        json!({"$defs": {"a": {"if": {"const": 1}, "else": {"contains": {"enum": ["a", 1]}}}}, "value": ["a"]}),
    ];
    run(
        "schemas",
        2_000,
        |random| random.damaged(&samples, words),
        |case: &Value| {
            let [fits, fits_negation] = ["allOf", "not"].map(|keyword| {
                let reference = json!({"$ref": "#/$defs/a"});
                let schema =
                    json!({"$defs": case["$defs"], keyword: if keyword == "not" { reference } else { json!([reference]) }});
                check(&schema, &case["value"])
            });
            let is_unusable = |faults: &Vec<crate::InvalidSpec>| faults[0].problem.contains("its schema");
            let is_decided = ![&fits, &fits_negation].iter().any(|result| result.as_ref().is_err_and(is_unusable));
            // A schema that refers to the root sees the negation too.
            assert!(fits.is_ok() != fits_negation.is_ok() || !is_decided || case.to_string().contains("\"#\""));
            fits.is_ok()
        },
    );
}

#[test]
fn a_tenants_patch_is_refused_or_leaves_what_is_closed_to_it() {
    let metadata = json!({"name": "a", "namespace": "b", "finalizers": ["c"], "labels": {"a/b": "c"}});
    let object = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"a": [1, {"b": 2}]}});
    let samples = [
        json!([{"op": "add", "path": "/spec/a/-", "value": {}}, {"op": "remove", "path": "/metadata/labels/a~1b"}]),
        json!([{"op": "copy", "from": "/metadata", "path": "/spec/b"}, {"op": "move", "from": "/spec/b", "path": "/metadata"}]),
        json!([{"op": "test", "path": "/kind", "value": "Pod"}, {"op": "replace", "path": "/spec/a/0", "value": 3}]),
    ];
    let words =
        "/ /metadata /finalizers /name /spec /a /0 /- /01 /18446744073709551616 ~ ~0 ~2 add remove move copy from é";
    run(
        "patches",
        3_000,
        |random| random.damaged(&samples, words),
        |patch: &Value| {
            let patched = patch::apply(&object.to_string(), &patch.to_string(), true, &Limits::default());
            let Ok(Some(patched)) = patched else { return false };
            for closed in ["/apiVersion", "/kind", "/metadata/name", "/metadata/namespace", "/metadata/finalizers"] {
                assert_eq!(patched.pointer(closed), object.pointer(closed));
            }
            assert_eq!(patched.to_string().parse::<Value>().unwrap(), patched);
            true
        },
    );
}

#[test]
fn a_draft_follows_the_standard_and_its_changes_can_be_redone_and_undone() {
    let object = json!({"metadata": {"labels": {"a/b": "c"}}, "spec": {"a": [1, {"b": 2}]}, "a~": 3, "status": {}});
    let samples = [
        json!([{"op": "add", "path": "/spec/a/-", "value": {}}, {"op": "remove", "path": "/metadata/labels/a~1b"}]),
        json!([{"op": "copy", "from": "", "path": "/spec/b"}, {"op": "move", "from": "/spec/a/0", "path": "/a~0"}]),
        json!([{"op": "test", "path": "/a~0", "value": 3}, {"op": "replace", "path": "/spec/a/0", "value": 3}]),
        json!([{"op": "replace", "path": "", "value": {"b": []}}, {"op": "add", "path": "/b/0", "value": 4}]),
    ];
    let words = "/ /metadata /status /spec /a /b /0 /1 /- /01 ~ ~0 add remove replace move copy from";
    run(
        "drafts",
        3_000,
        |random| random.damaged(&samples, words),
        |patch: &Value| {
            let mut expected = object.clone();
            let operations = serde_json::from_value::<json_patch::Patch>(patch.clone());
            let fits = operations.is_ok_and(|operations| json_patch::patch(&mut expected, &operations).is_ok());
            let mut draft = patch::Draft::new(&object.to_string()).unwrap();
            let applied = draft.apply(&patch.to_string(), false, &Limits::default(), || false);
            assert_eq!(applied.is_ok(), fits && expected.is_object(), "{applied:?}");
            if let Ok(changes) = &applied {
                assert_eq!(draft.to_json().parse::<Value>().unwrap(), expected);
                let mut redone = object.clone();
                changes.iter().for_each(|change| change.redo(&mut redone).unwrap());
                assert_eq!(redone, expected);
                draft.undo();
            }
            assert_eq!(draft.to_json().parse::<Value>().unwrap(), object);
            assert!(draft.into_patch(&json_patch::Patch::default()).unwrap().is_empty());
            applied.is_ok()
        },
    );
}
