//! Unknown fields in Gatekeeper's kinds. gator ignores them all. witgate ignores one, with a warning, unless
//! the resource would then select more or check less than its author wrote.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::Value;
use witgate_api::{format::misspelling_of, resources::InvalidSpec, schema::schema_of};
use witgate_semantics::{kubernetes::type_of, schema::Place};

use super::{Faults, mutator, rule, settings, template};
use crate::kinds::Group;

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

/// A copy of one of Gatekeeper's resources, for its reader to decode strictly.
pub(crate) fn without_harmless(object: &Value) -> Value {
    let mut copy = object.clone();
    drop_harmless(&mut copy);
    copy
}

/// Gives a warning for each field that it drops.
pub(crate) fn drop_harmless(object: &mut Value) -> Faults {
    let (schema, significant) = match Group::named(type_of(object).0) {
        Some(Group::Templates) => return drop_from_template(object),
        Some(Group::Mutations) => return drop_from_mutator(object),
        // gator refuses a Constraint's unknown fields too, except those in its metadata.
        Some(Group::Constraints) => {
            let mut walk = Walk { significant: OF_SELECTIONS, warnings: Vec::new() };
            walk.metadata(object);
            return walk.warnings;
        }
        Some(Group::Expansion) => (schema_of::<rule::Resource>(), OF_SELECTIONS),
        Some(Group::Config) => (schema_of::<settings::Resource<settings::ConfigSpec>>(), OF_SELECTIONS),
        Some(Group::SyncSet) => (schema_of::<settings::Resource<settings::SyncSetSpec>>(), OF_SELECTIONS),
        Some(Group::ExternalData) => (schema_of::<settings::Resource<settings::ProviderSpec>>(), ""),
        None => return Vec::new(),
    };
    drop_unknown_fields(&schema, object, significant)
}

/// Drops the harmless unknown fields of a whole object, with a warning for each. A field stays, for the decoder to
/// refuse, if it looks like a misspelling of a known one, or is among `significant`, which are separated by spaces.
pub fn drop_unknown_fields(schema: &Value, object: &mut Value, significant: &str) -> Vec<InvalidSpec> {
    let mut walk = Walk { significant, warnings: Vec::new() };
    walk.metadata(object);
    walk.value(schema, object, &Place::Root);
    walk.warnings
}

fn drop_from_template(object: &mut Value) -> Faults {
    let warnings = drop_unknown_fields(&schema_of::<template::Resource>(), object, OF_TEMPLATES);
    let mut walk = Walk { significant: OF_TEMPLATES, warnings };
    let entries = object.pointer_mut("/spec/targets/0/code").and_then(Value::as_array_mut);
    for (index, code) in entries.into_iter().flatten().enumerate() {
        let schema = match code["engine"].as_str() {
            Some(template::REGO) => schema_of::<template::RegoSource>(),
            Some(template::CEL) => schema_of::<template::NativeSource>(),
            _ => continue,
        };
        if let Some(source) = code.get_mut("source") {
            let field = format!("spec.targets[0].code[{index}].source");
            walk.value(&schema, source, &Place::Field(&Place::Root, &field));
        }
    }
    walk.warnings
}

fn drop_from_mutator(object: &mut Value) -> Faults {
    let mut warnings = drop_unknown_fields(&schema_of::<mutator::Resource>(), object, OF_SELECTIONS);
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

struct Walk<'a> {
    significant: &'a str,
    warnings: Faults,
}

impl Walk<'_> {
    fn metadata(&mut self, object: &mut Value) {
        if let Some(metadata) = object.get_mut("metadata") {
            self.value(&schema_of::<ObjectMeta>(), metadata, &Place::Field(&Place::Root, "metadata"));
        }
    }

    fn value(&mut self, schema: &Value, value: &mut Value, place: &Place) {
        if let Value::Array(items) = value {
            for (index, item) in items.iter_mut().enumerate() {
                self.value(&schema["items"], item, &Place::Item(place, index));
            }
        }
        let Some((known, fields)) = schema["properties"].as_object().zip(value.as_object_mut()) else { return };
        let is_descriptive = matches!(place, Place::Field(_, name) if DESCRIPTIVE.contains(name));
        let names: Vec<_> = known.keys().map(String::as_str).collect();
        fields.retain(|name, field| {
            let inner = Place::Field(place, name);
            if let Some(schema) = known.get(name) {
                if !STRICT.contains(&name.as_str()) {
                    self.value(schema, field, &inner);
                }
                return true;
            }
            let is_common =
                matches!(place, Place::Root) && ["apiVersion", "kind", "metadata", "status"].contains(&&**name);
            let is_significant = self.significant.split_whitespace().any(|significant| significant == name);
            let stays = is_common || is_significant || !is_descriptive && is_meant_for(name, &names);
            if !stays && self.warnings.len() < MOST_WARNINGS {
                self.warnings.push(InvalidSpec::new(inner.to_string(), "unknown field, which is ignored"));
            }
            stays
        });
    }
}
