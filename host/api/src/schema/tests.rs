use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde_json::{Value, json};

use super::*;
use crate::resources::{Action, InvalidSpec, PolicyWaiver, WasmPolicy};

fn lines<T>(result: Result<T, Vec<InvalidSpec>>) -> Vec<String> {
    let faults = result.err().unwrap_or_default();
    faults.iter().map(|fault| format!("{}: {}", fault.field, fault.problem)).collect()
}

#[test]
fn each_keyword_accepts_and_refuses() {
    let cases = [
        (json!({"type": "integer"}), json!(2.0), json!(2.5), "expected an integer, found 2.5"),
        (json!({"type": ["string", "null"]}), json!(null), json!(1), "expected a string, found 1; quote it"),
        (json!({"type": "string", "nullable": true}), json!(null), json!([]), "found a list"),
        (json!({"x-kubernetes-int-or-string": true}), json!("1%"), json!({}), "an integer or a string"),
        (json!({"enum": ["a", 1]}), json!(1.0), json!("b"), r#"one of "a", 1, found "b""#),
        (json!({"const": [1]}), json!([1]), json!([2]), "expected one of"),
        (json!({"minimum": 1, "exclusiveMinimum": true}), json!(2), json!(1), "more than 1"),
        (json!({"exclusiveMaximum": 1}), json!(0), json!(1), "less than 1"),
        (json!({"minimum": 1}), json!(1), json!(0), "at least 1"),
        (json!({"format": "int32"}), json!(1), json!(1u64 << 31), "at most 2147483647"),
        (json!({"multipleOf": 0.1}), json!(0.3), json!(0.35), "a multiple of 0.1"),
        (json!({"maxLength": 2}), json!("éé"), json!("abc"), "at most 2"),
        (json!({"pattern": r"^\w{1,8}$"}), json!("ab"), json!("a b"), "does not match"),
        (json!({"format": "cidr"}), json!("10.0.0.0/8"), json!("10.0.0.0/33"), "a network"),
        (json!({"minItems": 1}), json!([0]), json!([]), "at least 1"),
        (json!({"uniqueItems": true}), json!([1, 2]), json!([1, 1]), "[1]: repeats"),
        (json!({"prefixItems": [true], "items": false}), json!([1]), json!([1, 2]), "[1]: is not allowed"),
        (json!({"contains": {"const": 1}}), json!([2, 1]), json!([2]), "has 0 items"),
        (json!({"required": ["a"]}), json!({"a": 1}), json!({}), "a: is required"),
        (json!({"dependentRequired": {"a": ["b"]}}), json!({}), json!({"a": 1}), "b: is required"),
        (json!({"propertyNames": {"maxLength": 1}}), json!({"a": 1}), json!({"ab": 1}), "ab: has 2"),
        (json!({"patternProperties": {"^x": false}}), json!({"a": 1}), json!({"xa": 1}), "xa: is not allowed"),
        (json!({"allOf": [true, {"maximum": 1}]}), json!(1), json!(2), "at most 1"),
        (json!({"oneOf": [{"minimum": 1}, {"maximum": 2}]}), json!(3), json!(1), "more than one"),
        (json!({"anyOf": [{"type": "string"}, {"type": "array"}]}), json!([]), json!(1), "none of the forms"),
        (json!({"not": {"type": "string"}}), json!(1), json!("a"), "excludes"),
        (json!({"if": {"minimum": 5}, "then": false}), json!(4), json!(5), "is not allowed"),
    ];
    for (schema, good, bad, reason) in cases {
        assert_eq!(check(&schema, &good), Ok(()), "{schema}");
        let faults = lines(check(&schema, &bad)).join("\n");
        assert!(faults.contains(reason), "{schema}: {faults}");
    }
}

#[derive(JsonSchema)]
#[serde(deny_unknown_fields)]
#[expect(dead_code, reason = "only its schema is used")]
struct Parameters {
    registries: BTreeSet<String>,
    limits: Option<BTreeMap<String, u8>>,
    action: Option<Action>,
    nested: Option<Box<Parameters>>,
}

#[test]
fn a_schema_from_schemars_is_followed_through_its_references() {
    let schema = schemars::schema_for!(Parameters).to_value();
    assert_eq!(check(&schema, &json!({"registries": [], "nested": {"registries": ["a"], "action": null}})), Ok(()));
    let value = json!({"registires": [], "limits": {"cpu": 256}, "action": "stop", "nested": {"registries": [1]}});
    let expected = [
        "registries: is required",
        r#"action: expected one of "deny", "dryrun", "warn", found "stop""#,
        "limits.cpu: must be at most 255, found 256",
        "nested.registries[0]: expected a string, found 1; quote it",
        r#"registires: unknown field; did you mean "registries"?"#,
    ];
    assert_eq!(lines(check(&schema, &value)), expected);
}

#[test]
fn a_schema_that_cannot_be_checked_never_passes() {
    let mut doubling = json!({"$ref": "#/$defs/0", "$defs": {"60": true}});
    for level in 0..60 {
        let next = json!({"$ref": format!("#/$defs/{}", level + 1)});
        doubling["$defs"][level.to_string()] = json!({"allOf": [next, next]});
    }
    let cases = [
        (doubling, "steps"),
        (json!({"not": {"$ref": "#"}}), "levels deep"),
        (json!({"not": {"$ref": "other.json"}}), "not a part of it"),
        (json!({"not": {"pattern": "("}}), "invalid pattern"),
        (json!({"pattern": "(a{1000}){1000}"}), "too large"),
    ];
    for (schema, reason) in cases {
        let faults = lines(check(&schema, &json!("a"))).join("\n");
        assert!(faults.contains(reason), "{reason}: {faults}");
    }
}

#[test]
fn conforming_drops_nulls_fills_defaults_and_refuses_unknown_fields() {
    let schema = json!({"type": "object", "properties": {
        "replicas": {"type": "integer", "default": 1},
        "kept": {"type": "string", "nullable": true},
        "free": {"type": "object", "x-kubernetes-preserve-unknown-fields": true},
        "ports": {"type": "array", "items": {"type": "object", "properties": {"name": {"default": "http"}}}},
    }});
    let mut value = json!({"replicas": null, "kept": null, "free": {"any": null}, "ports": [{}]});
    assert_eq!(conform(&schema, &mut value), Ok(()));
    assert_eq!(value, json!({"replicas": 1, "kept": null, "free": {"any": null}, "ports": [{"name": "http"}]}));
    let faults = lines(conform(&schema, &mut json!({"ports": [{"protocol": "TCP"}]})));
    assert_eq!(faults, ["ports[0].protocol: unknown field; expected one of name"]);
}

fn policy(metadata: Value, spec: Value) -> Result<WasmPolicy, Vec<InvalidSpec>> {
    decode_resource(
        json!({"apiVersion": "witgate.dev/v1alpha1", "kind": "WasmPolicy", "metadata": metadata, "spec": spec}),
    )
}

#[test]
fn an_exported_resource_decodes_with_its_free_form_parameters_intact() {
    let metadata = json!({"name": "a", "creationTimestamp": null, "managedFields": [{"fieldsV1": {"f:spec": {}}}]});
    let spec = json!({"source": {"module": "m"}, "parameters": {"a": {"b": null}}, "match": {"kinds": null}});
    assert_eq!(policy(metadata, spec).unwrap().to_model().unwrap().parameters, json!({"a": {"b": null}}));
}

#[test]
fn every_misspelt_field_of_a_resource_is_reported() {
    let spec = json!({"source": {"module": "m"}, "match": {"labelSelector": {"matchLabel": {}}, "scope": "cluster"}});
    let expected = [
        r#"metadata.namepsace: unknown field; did you mean "namespace"?"#,
        r#"spec.match.labelSelector.matchLabel: unknown field; did you mean "matchLabels"?"#,
        r#"spec.match.scope: expected one of "Cluster", "Namespaced", "*", found "cluster""#,
    ];
    assert_eq!(lines(policy(json!({"namepsace": "a"}), spec)), expected);
    let waiver = json!({"spec": {"policies": [{"name": "a"}], "expires": "tomorrow"}});
    assert!(lines(decode_resource::<PolicyWaiver>(waiver))[0].starts_with("spec.expires: expected a time"));
}

#[test]
fn a_pattern_that_only_go_can_read_is_read_as_the_api_server_reads_it() {
    let schema = json!({"pattern": r"^{[\w-.]+}$"});
    assert_eq!(["{a-b.c}", "a"].map(|text| check(&schema, &json!(text)).is_ok()), [true, false]);
}
