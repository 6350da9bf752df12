//! What the schemas of Gatekeeper's kinds let pass, and no author meant.

use serde_json::Value;
use witgate_api::{
    format::{Mistakes, misspelling_of, misspelt},
    resources::{InvalidSpec, Match},
    schema::schema_of,
};
use witgate_semantics::kubernetes::{items, text, type_of};

use super::{Faults, config, provider, sync_set, template::ENGINES, unknown_fields::drop_harmless};
use crate::kinds::Group;

/// The keywords of a schema whose loss lets more pass, then others that are spelt much like them.
const KEYWORDS: &str = "type properties items required enum default pattern format minimum maximum minLength \
    maxLength minItems maxItems additionalProperties nullable allOf anyOf oneOf minProperties maxProperties \
    x-kubernetes-preserve-unknown-fields x-kubernetes-int-or-string";

pub(crate) fn find_mistakes(object: &Value, found: &mut Mistakes) {
    let spec = &object["spec"];
    match Group::named(type_of(object).0) {
        Some(Group::Constraints) => check_policy(found, spec, &schema_of::<Match>()),
        // A mutator's parameters hold values of any shape, and no other field.
        Some(Group::Mutations) => check_policy(found, spec, &Value::Bool(false)),
        Some(Group::Templates) => {
            check_engines(found, &spec["targets"][0]);
            let schema = &spec["crd"]["spec"]["validation"]["openAPIV3Schema"];
            let known: Vec<_> = KEYWORDS.split(' ').collect();
            check_keywords(found, "spec.crd.spec.validation.openAPIV3Schema", schema, &known);
        }
        Some(Group::Config) => found.refusals = unknown_fields(config(object).err()),
        Some(Group::SyncSet) => found.refusals = unknown_fields(sync_set(object).err()),
        Some(Group::ExternalData) => found.refusals = unknown_fields(provider(object).err()),
        Some(Group::Expansion) | None => {}
    }
    found.warnings.extend(drop_harmless(&mut object.clone()));
}

fn check_policy(found: &mut Mistakes, spec: &Value, match_schema: &Value) {
    found.check_selection(spec, "match", match_schema);
    for (name, _) in spec["parameters"].as_object().into_iter().flatten().filter(|(_, value)| value.is_null()) {
        found.add(false, InvalidSpec::new(format!("spec.parameters.{name}"), "has no value"));
    }
    found.refusals.extend(misspelt("spec.match.scope", &spec["match"]["scope"], &["Cluster", "Namespaced"]));
}

fn unknown_fields(faults: Option<Faults>) -> Faults {
    faults.into_iter().flatten().filter(InvalidSpec::is_unknown_field).collect()
}

/// Gatekeeper ignores an engine that it does not know, and runs another.
fn check_engines(found: &mut Mistakes, target: &Value) {
    let has_other = !text(&target["rego"]).is_empty()
        || items(&target["code"]).any(|code| ENGINES.contains(&text(&code["engine"])));
    for (index, code) in items(&target["code"]).enumerate() {
        if let Some(mistake) = misspelt(&format!("spec.targets[0].code[{index}].engine"), &code["engine"], &ENGINES) {
            found.add(!has_other, mistake);
        }
    }
}

/// A lost keyword lets more parameters pass. It changes a verdict only if a default is lost with it.
fn check_keywords(found: &mut Mistakes, field: &str, schema: &Value, known: &[&str]) {
    let Some(given) = schema.as_object() else { return };
    for (word, value) in given {
        // Where the keyword is there too, this is some other word.
        if let Some(meant) = misspelling_of(word, known).filter(|meant| !given.contains_key(*meant)) {
            let problem = format!("unknown field; did you mean {meant:?}?");
            found.add(meant == "default" || holds_default(value), InvalidSpec::new(format!("{field}.{word}"), problem));
        }
    }
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        check_keywords(found, &format!("{field:.200}.properties.{name}"), property, known);
    }
    for name in ["items", "additionalProperties"] {
        check_keywords(found, &format!("{field:.200}.{name}"), &schema[name], known);
    }
}

fn holds_default(schema: &Value) -> bool {
    schema.as_object().is_some_and(|fields| fields.contains_key("default") || fields.values().any(holds_default))
}
