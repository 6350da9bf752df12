//! Gatekeeper's objects among those of some files.

use std::collections::{BTreeMap, HashSet};

use serde_json::Value;
use witgate_api::{
    format::{Invalid, Meaning, Translation, UNLOADED},
    model::Settings,
    schema::suggest,
};
use witgate_semantics::{
    Packed,
    kubernetes::{text, type_of},
};

use super::{
    CONSTRAINTS_GROUP, ConstraintTemplate, Engines, Faults, IGNORE_LABEL, config, expansion, mutator, outline,
    provider, refuse, sync_set,
};
use crate::kinds::Group;

/// By the kind of their Constraints, each with the index of its object.
type Templates = BTreeMap<String, (ConstraintTemplate, usize)>;

fn group_of(object: &Packed) -> Option<Group> {
    Group::named(type_of(object.head()).0)
}

pub(crate) fn translate_all(objects: &[&Packed], engines: Engines) -> Vec<Translation> {
    let mut templates = Templates::new();
    let mut translations = Vec::new();
    for (index, object) in objects.iter().enumerate().filter(|(_, object)| group_of(object) == Some(Group::Templates)) {
        let result = ConstraintTemplate::read(&object.unpacked(), engines).map(|template| {
            let code = Meaning::Code(template.code_only());
            templates.insert(template.kind.clone(), (template, index));
            code
        });
        translations.push(Translation { object: index, result: result.map_err(Invalid::from) });
    }
    for (index, object) in objects.iter().enumerate() {
        let as_policy = |policy: Result<_, Faults>| Ok(Meaning::Policy(policy?, index));
        let result = match group_of(object) {
            Some(Group::Constraints) => constraint(&object.unpacked(), index, &templates),
            _ if is_misplaced_constraint(object, &templates) => {
                let kind = text(&object.head()["kind"]);
                as_policy(refuse("apiVersion", format!("expected {CONSTRAINTS_GROUP}/v1beta1 for {kind}")))
            }
            Some(Group::Mutations) => as_policy(mutator(&object.unpacked())),
            Some(Group::Expansion) => as_policy(expansion(object)),
            _ => continue,
        };
        translations.push(Translation { object: index, result });
    }
    translations
}

fn constraint(object: &Value, index: usize, templates: &Templates) -> Result<Meaning, Invalid> {
    let kind = text(&object["kind"]);
    let defined = templates.get(kind);
    if object["metadata"]["annotations"][UNLOADED].is_string() {
        return Ok(Meaning::Policy(outline(object, defined.map(|(template, _)| template)), index));
    }
    let Some((template, code)) = defined else {
        let hint = suggest(kind, templates.keys().map(String::as_str));
        return Ok(refuse("kind", format!("no ConstraintTemplate among the files defines {kind}{hint}"))?);
    };
    Ok(Meaning::Policy(template.policy(object)?, *code))
}

/// Whether an object of another group has the kind and the look of a Constraint.
fn is_misplaced_constraint(object: &Packed, templates: &Templates) -> bool {
    let head = object.head();
    templates.contains_key(text(&head["kind"]))
        && (["match", "parameters", "enforcementAction"].iter().any(|field| object["spec"].get(field).is_some())
            || ["gatekeeper", "constraint"].iter().any(|word| text(&head["apiVersion"]).contains(word)))
}

/// The settings of all Configs and SyncSets together. Of two with one name, the later counts.
pub(crate) fn settings_in(objects: &[&Packed]) -> Result<Settings, (usize, Faults)> {
    let mut settings = Settings::default();
    let mut seen = HashSet::new();
    for (index, object) in objects.iter().enumerate().rev() {
        let head = object.head();
        let mut is_latest =
            || seen.insert([&head["kind"], &head["metadata"]["namespace"], &head["metadata"]["name"]].map(text));
        let read = match group_of(object) {
            Some(Group::Config) if is_latest() => config(object),
            Some(Group::SyncSet) if is_latest() => sync_set(object),
            Some(Group::ExternalData) => provider(object).map(|_| Settings::default()),
            _ => continue,
        };
        settings.add(&read.map_err(|faults| (index, faults))?);
    }
    settings.exclusions.label = Some(IGNORE_LABEL);
    Ok(settings)
}
