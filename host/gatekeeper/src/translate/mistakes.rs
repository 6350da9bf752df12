//! What the schemas of Gatekeeper's kinds let pass, and no author meant.
//!
//! gator ignores all unknown fields. witgate ignores one, with a warning, unless the resource would then select more or
//! check less than its author wrote.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::Value;
use witgate_api::{
    format::{Mistakes, misspelling_of, misspelt},
    resources::{InvalidSpec, Match},
    schema::schema_of,
};
use witgate_semantics::{
    kubernetes::{items, text},
    schema::Place,
};

use super::{Faults, Resource, config, mutator, provider, rule, settings, sync_set, template};
use crate::kinds::Group;

const ENGINES: [&str; 2] = [template::REGO, template::CEL];
/// Everything below these fields selects or asserts something, so no unknown field there is harmless.
const STRICT: [&str; 7] = ["applyTo", "assertions", "generatedGVK", "gvks", "match", "parameters", "syncOnly"];
/// Nothing below these fields affects a verdict, unless its absence is an error already.
const DESCRIPTIVE: [&str; 2] = ["metadata", "names"];
/// What decides which requests a template's code is asked about, and what it checks.
const OF_TEMPLATES: &str = "matchCondition matchConditions matchConstraints operations validations";
/// What decides which objects the other kinds select.
const OF_SELECTIONS: &str = "applyTo assignIf excludedNamespaces gvks kinds labelSelector match name namespaceSelector \
    namespaces operation operations parameters pathTests processes scope source spec sync syncOnly";
const MOST_WARNINGS: usize = 20;
/// The keywords of a schema whose loss lets more pass, then others that are spelt much like them.
const KEYWORDS: &str = "type properties items required enum default pattern format minimum maximum minLength \
    maxLength minItems maxItems additionalProperties nullable allOf anyOf oneOf minProperties maxProperties \
    x-kubernetes-preserve-unknown-fields x-kubernetes-int-or-string";

pub(crate) fn find_mistakes(object: &Value, found: &mut Mistakes) {
    let spec = &object["spec"];
    match Group::of(object) {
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

/// A copy of one of Gatekeeper's resources, for its reader to decode strictly.
pub(crate) fn without_harmless(object: &Value) -> Value {
    let mut copy = object.clone();
    drop_harmless(&mut copy);
    copy
}

/// Gives a warning for each field that it drops.
fn drop_harmless(object: &mut Value) -> Faults {
    let (schema, significant) = match Group::of(object) {
        Some(Group::Templates) => return drop_from_template(object),
        Some(Group::Mutations) => return drop_from_mutator(object),
        // gator refuses a Constraint's unknown fields too, except those in its metadata.
        Some(Group::Constraints) => (Value::Null.into(), OF_SELECTIONS),
        Some(Group::Expansion) => (schema_of::<Resource<rule::Spec>>(), OF_SELECTIONS),
        Some(Group::Config) => (schema_of::<Resource<Option<settings::ConfigSpec>>>(), OF_SELECTIONS),
        Some(Group::SyncSet) => (schema_of::<Resource<Option<settings::SyncSetSpec>>>(), OF_SELECTIONS),
        Some(Group::ExternalData) => (schema_of::<Resource<Option<settings::ProviderSpec>>>(), ""),
        None => return Vec::new(),
    };
    drop_unknown_fields(&schema, object, significant)
}

/// Drops the harmless unknown fields of a whole object, with a warning for each. A field stays, for the decoder to
/// refuse, if it looks like a misspelling of a known one, or is among `significant`, which are separated by spaces.
pub fn drop_unknown_fields(schema: &Value, object: &mut Value, significant: &str) -> Vec<InvalidSpec> {
    let mut warnings = Vec::new();
    if let Some(metadata) = object.get_mut("metadata") {
        let place = Place::Field(&Place::Root, "metadata");
        drop_below(&schema_of::<ObjectMeta>(), metadata, &place, significant, &mut warnings);
    }
    drop_below(schema, object, &Place::Root, significant, &mut warnings);
    warnings
}

fn drop_from_template(object: &mut Value) -> Faults {
    let mut warnings = drop_unknown_fields(&schema_of::<Resource<template::Spec>>(), object, OF_TEMPLATES);
    let entries = object.pointer_mut("/spec/targets/0/code").and_then(Value::as_array_mut);
    for (index, code) in entries.into_iter().flatten().enumerate() {
        let schema = match code["engine"].as_str() {
            Some(template::REGO) => schema_of::<template::RegoSource>(),
            Some(template::CEL) => schema_of::<template::NativeSource>(),
            _ => continue,
        };
        if let Some(source) = code.get_mut("source") {
            let field = format!("spec.targets[0].code[{index}].source");
            drop_below(&schema, source, &Place::Field(&Place::Root, &field), OF_TEMPLATES, &mut warnings);
        }
    }
    warnings
}

fn drop_from_mutator(object: &mut Value) -> Faults {
    let mut warnings = drop_unknown_fields(&schema_of::<Resource<mutator::Spec>>(), object, OF_SELECTIONS);
    // AssignMetadata has no `applyTo`. Without kinds in its match, it would change every kind.
    let names_kinds = object["spec"]["match"]["kinds"].as_array().is_some_and(|kinds| !kinds.is_empty());
    if object["kind"] == "AssignMetadata"
        && names_kinds
        && object["spec"].as_object_mut().and_then(|spec| spec.remove("applyTo")).is_some()
    {
        warnings.push(InvalidSpec::new("spec.applyTo", "is ignored; AssignMetadata selects objects by match alone"));
    }
    warnings
}

/// Whether `name` is a misspelling or the plural of a known field. That field may be there too, as a default.
fn is_meant_for(name: &str, known: &[&str]) -> bool {
    let singulars = [Some(name), name.strip_suffix("es")];
    singulars.into_iter().flatten().any(|word| known.contains(&word) || misspelling_of(word, known).is_some())
}

fn drop_below(schema: &Value, value: &mut Value, place: &Place, significant: &str, warnings: &mut Faults) {
    if let Value::Array(items) = value {
        for (index, item) in items.iter_mut().enumerate() {
            drop_below(&schema["items"], item, &Place::Item(place, index), significant, warnings);
        }
    }
    let Some((known, fields)) = schema["properties"].as_object().zip(value.as_object_mut()) else { return };
    let is_descriptive = matches!(place, Place::Field(_, name) if DESCRIPTIVE.contains(name));
    let names: Vec<_> = known.keys().map(String::as_str).collect();
    fields.retain(|name, field| {
        let inner = Place::Field(place, name);
        if let Some(schema) = known.get(name) {
            if !STRICT.contains(&name.as_str()) {
                drop_below(schema, field, &inner, significant, warnings);
            }
            return true;
        }
        let is_common = matches!(place, Place::Root) && ["apiVersion", "kind", "metadata", "status"].contains(&&**name);
        let is_significant = significant.split_whitespace().any(|significant| significant == name);
        let stays = is_common || is_significant || !is_descriptive && is_meant_for(name, &names);
        if !stays && warnings.len() < MOST_WARNINGS {
            warnings.push(InvalidSpec::new(inner.to_string(), "unknown field, which is ignored"));
        }
        stays
    });
}
