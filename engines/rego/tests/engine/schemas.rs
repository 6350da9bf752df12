//! Generated JSON Schemas and documents, beside the real `opa`.

use serde_json::{Value, json};
use witgate_fuzz::Random;
use witgate_rego::Dialect;

use crate::{differential::opa::Opa, engine_with, x509::compare};

/// OPA lists the errors of an object's properties in any order.
const SORTED: &str = "[[r[0], sort(r[1])] | r := json.match_schema(json.marshal(a[0]), a[1])]";

const SCALARS: &str = r#"null true 0 1 2 1.0 2.5 -3 0.3 1e21 1e-7 "" "a" "ab" "éb" "<""#;
const TYPES: &str = r#""object" "array" "string" "integer" "number" "null" ["string","null"] ["boolean","array"] []"#;

fn parsed(text: &str) -> Value {
    text.parse().expect("JSON")
}

fn document(random: &mut Random, depth: usize) -> Value {
    match random.below(if depth == 0 { 1 } else { 3 }) {
        0 => parsed(random.pick(SCALARS)),
        1 => random.several(3, |random| document(random, depth - 1)).into(),
        _ => random.several(3, |random| (random.pick("a b ab"), document(random, depth - 1))).into_iter().collect(),
    }
}

/// `references` are what `$ref` may be. None leads back to the schema, which would crash OPA.
fn schema(random: &mut Random, depth: usize, references: &str) -> Value {
    if random.one_in(12) {
        return random.one_in(2).into();
    }
    if !references.is_empty() && random.one_in(8) {
        return json!({"$ref": random.pick(references)});
    }
    (0..=random.below(3)).map(|_| keyword(random, depth, references)).collect()
}

fn keyword(random: &mut Random, depth: usize, references: &str) -> (&'static str, Value) {
    let inner = |random: &mut Random| schema(random, depth - 1, references);
    let named = |random: &mut Random, names| {
        random.several(2, |random| (random.pick(names), inner(random))).into_iter().collect()
    };
    match random.below(if depth == 0 { 7 } else { 15 }) {
        0 => ("type", parsed(random.pick(TYPES))),
        1 => (random.pick("minLength maxLength minItems maxItems minProperties maxProperties"), random.below(3).into()),
        2 => (
            random.pick("minimum maximum exclusiveMinimum exclusiveMaximum multipleOf"),
            parsed(random.pick("1 2 0.1 2.5 1e6")),
        ),
        3 => (
            random.pick("uniqueItems uniqueItems additionalProperties additionalItems exclusiveMinimum"),
            random.one_in(2).into(),
        ),
        4 => (random.pick("required enum"), parsed(random.pick(r#"["a"] ["b","ab"]"#))),
        5 if random.one_in(2) => ("const", document(random, 1)),
        5 => ("enum", random.several(3, |random| document(random, 1)).into()),
        6 => ("pattern", random.pick(r"^a b$ \p{L}{2}").into()),
        7 | 8 => (random.pick("items additionalItems additionalProperties contains propertyNames not"), inner(random)),
        9 | 10 => (random.pick("anyOf oneOf allOf items"), random.several(3, inner).into()),
        11 => (random.pick("if if then else"), inner(random)),
        12 => (random.pick("properties properties dependencies"), named(random, "a b")),
        13 => ("patternProperties", named(random, "^a b")),
        _ => ("dependencies", json!({"a": ["b", "ab"]})),
    }
}

#[test]
fn generated_documents_have_the_errors_that_opa_finds() {
    let mut random = Random::new(witgate_fuzz::seed());
    let mut calls = Vec::new();
    for _ in 0..600 {
        let mut whole = json!({"allOf": [], "definitions": {"a/b": schema(&mut random, 1, "")}});
        whole["definitions"]["named"] = json!({"$id": "#name", "not": schema(&mut random, 0, "")});
        for _ in 0..3 {
            let (name, value) = keyword(&mut random, 2, "#/definitions/a~1b #/definitions/named/not #name");
            whole[name] = value;
        }
        if random.one_in(4) {
            whole["$schema"] = format!("http://json-schema.org/draft-0{}/schema#", random.pick("4 6 7")).into();
        }
        calls.extend((0..4).map(|_| json!([document(&mut random, 2), whole])));
    }
    let results = compare(&Opa::start(Dialect::V0), SORTED, &calls);
    for start in ["[[true", "[[false", "[]"] {
        assert!(results.iter().filter(|result| result.starts_with(start)).count() > 50, "{start}");
    }
}

#[test]
fn formats_and_references_are_read_as_opa_reads_them() {
    let formats = "date time date-time hostname email ipv4 ipv6 uri uri-reference uri-template uuid regex json-pointer \
        relative-json-pointer unknown";
    let texts = r#"|a|2024-02-29|2023-02-29|9999-12-31|0000-01-01|23:59:59|23:59:60|1:02:03.5+01:00|2024-01-02T03:04:05.6Z|2024-01-02t03:04:05z|a.b-c|-a.b|a..b|a.|é.b|a@b|a.b+c@d.e|a..b@c|a@|@b|a@b@c|A B <a@b>|<a@b>|"a b"@c|a b@c| a@b |a@b (c)|a@b,c@d|é@é|a@[1.2.3.4]|1.2.3.4|01.2.3.4|::1|::ffff:1.2.3.4|fe80::1%a|https://a/b?c#d|//a/b|/a/{b}|/a/{b|a\b|%zz|urn:a|123E4567-e89b-12d3-a456-426614174000|(|/a~0/~1|/a~|0#|1/a|01"#;
    let pairs = formats
        .split_whitespace()
        .flat_map(|format| texts.split('|').map(move |text| json!([text, {"format": format}])));
    let tree = json!({"type": "object", "properties": {"a": {"$ref": "#"}}});
    let named = |id: &str, inner: &str, reference: &str| json!({"$id": id, "$defs": {"x y": {"$id": inner, "type": "string"}}, "properties": {"a": {"$ref": reference}}});
    // Each address is an ID in its schema, so OPA has nothing to fetch.
    let references = [
        tree,
        named("urn:a", "urn:b", "urn:b"),
        named("a.json", "b.json", "b.json#"),
        named("unfetched://a/b/c.json", "../d/e.json", "/d/e.json"),
        named("unfetched://a/b.json#", "#c", "#/$defs/x%20y"),
    ];
    let calls: Vec<_> = pairs.chain(references.map(|schema| json!([{"a": {"a": 1}}, schema]))).collect();
    let results = compare(&Opa::start(Dialect::V0), SORTED, &calls);
    assert!(results.iter().rev().take(5).all(|result| result.contains("invalid_type")));
}

#[test]
fn a_schema_is_refused_with_opas_cause() {
    let keywords = "$schema id $id title type definitions properties patternProperties dependencies additionalProperties \
        additionalItems propertyNames items contains not if oneOf required enum uniqueItems multipleOf minimum \
        exclusiveMaximum minLength maxItems pattern format const";
    let values = r#"null true 0 -1 1.5 2.0 "a" "(" [] ["a","a"] [1] [{}] {} {"a":1} {"(":{}} {"a":[1]}"#;
    let mut schemas = vec![json!("{"), json!("1"), json!("true"), json!(1), json!({"$ref": "#/a"}), json!({"$ref": 1})];
    schemas.extend([
        json!({"minLength": 2, "maxLength": 1}),
        json!({"$ref": "a.json"}),
        json!({"$ref": "#/a", "a": 1}),
    ]);
    for draft in ["", "http://json-schema.org/draft-04/schema#", "http://json-schema.org/draft-06/schema"] {
        for keyword in keywords.split_whitespace() {
            schemas.extend(values.split(' ').map(|value| json!({"$schema": draft, keyword: parsed(value)})));
        }
    }
    compare(&Opa::start(Dialect::V0), "json.verify_schema(a)", &schemas);
}

#[test]
fn a_schema_that_cannot_be_applied_fails_the_policy() {
    for (reference, cause) in [("https://schemas.invalid/a.json", "witgate fetches none"), ("#", "512 levels")] {
        let rules = r#"violation[{"msg": "m"}] { json.match_schema({}, input.review)[0] == false }"#;
        let (mut engine, id) = engine_with(rules, "{}", &json!({"$ref": reference}).to_string());
        assert!(engine.review(id, Vec::new()).0.unwrap_err().to_string().contains(cause), "{reference}");
    }
}
