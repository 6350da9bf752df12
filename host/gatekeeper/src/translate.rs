//! Gatekeeper's kinds, translated into the model.
//!
//! Everything here is a pure function of JSON objects, so files and a cluster get the same answers. What gator runs is
//! accepted, unless a cluster would reject it or it would match or check the wrong things. Every fault names its field.

mod constraint;
mod crd;
mod location;
mod mistakes;
mod mutator;
mod rule;
mod settings;
mod template;

use std::collections::{BTreeMap, HashSet};

pub use constraint::outline;
use itertools::Itertools;
pub use mistakes::drop_unknown_fields;
pub use mutator::mutator;
pub use rule::expansion;
use schemars::JsonSchema;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
pub(crate) use settings::{ProviderSpec, provider, sync_set};
pub use settings::{config, required_sync};
pub use template::{ConstraintTemplate, Engines};
use witgate_api::{
    format::{Format, Invalid, Kind, Meaning, Mistakes, Translation, UNLOADED},
    model::Settings,
    resources::InvalidSpec,
    schema::{decode_resource, suggest},
};
use witgate_semantics::{Packed, kubernetes::text, names::is_subdomain};

use crate::{
    DOMAIN, Gatekeeper, NAME,
    kinds::{Group, table},
};

pub const TEMPLATES_GROUP: &str = "templates.gatekeeper.sh";
pub const CONSTRAINTS_GROUP: &str = "constraints.gatekeeper.sh";
pub const MUTATIONS_GROUP: &str = "mutations.gatekeeper.sh";
pub(crate) const EXPANSION_GROUP: &str = "expansion.gatekeeper.sh";
pub const CONFIG_GROUP: &str = "config.gatekeeper.sh";
pub(crate) const SYNC_SET_GROUP: &str = "syncset.gatekeeper.sh";
pub(crate) const EXTERNAL_DATA_GROUP: &str = "externaldata.gatekeeper.sh";
pub(crate) const STATUS_GROUP: &str = "status.gatekeeper.sh";
/// A Namespace with this label is left alone by Gatekeeper's kinds at the webhooks.
pub(crate) const IGNORE_LABEL: &str = "admission.gatekeeper.sh/ignore";
/// The one target that a ConstraintTemplate may have.
pub const TARGET: &str = "admission.k8s.gatekeeper.sh";
/// If one of these keys comes twice in a ConstraintTemplate, code, a default or a whole object is lost.
const KEYS_OF_CODE: &str = "code crd default expression items kind libs matchCondition openAPIV3Schema operations \
    properties rego source spec targets validation validations variables";

type Faults = Vec<InvalidSpec>;
/// By the kind of their Constraints, each with the index of its object.
type Templates = BTreeMap<String, (ConstraintTemplate, usize)>;

#[derive(Deserialize, JsonSchema)]
struct Resource<Spec> {
    spec: Spec,
}

impl Format for Gatekeeper {
    fn name(&self) -> &'static str {
        NAME
    }

    fn keyword(&self) -> &'static str {
        "gatekeeper"
    }

    fn domain(&self) -> Option<&'static str> {
        Some(DOMAIN)
    }

    fn kinds(&self) -> Vec<&'static Kind> {
        table().collect()
    }

    fn find_mistakes(&self, object: &Value, mistakes: &mut Mistakes) {
        mistakes::find_mistakes(object, mistakes);
    }

    fn may_repeat(&self, group: &str, key: &str) -> bool {
        match group {
            TEMPLATES_GROUP => KEYS_OF_CODE.split_whitespace().all(|of_code| of_code != key),
            _ => key == "description",
        }
    }

    fn translate(&self, objects: &[&Packed]) -> Vec<Translation> {
        let mut templates = Templates::new();
        let mut translations = Vec::new();
        for index in objects.iter().positions(|object| Group::of(&object.unpacked_head()) == Some(Group::Templates)) {
            let result = ConstraintTemplate::read(&objects[index].unpacked(), self.engines()).map(|template| {
                let code = Meaning::Code(template.code_only());
                templates.insert(template.kind.clone(), (template, index));
                code
            });
            translations.push(Translation { object: index, result: result.map_err(Invalid::from) });
        }
        for (index, object) in objects.iter().enumerate() {
            let as_policy = |policy: Result<_, Faults>| Ok(Meaning::Policy(policy?, index));
            let result = match Group::of(&object.unpacked_head()) {
                Some(Group::Constraints) => constraint(&object.unpacked(), index, &templates),
                _ if is_misplaced_constraint(object, &templates) => {
                    let kind = object.kind();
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

    /// The settings of all Configs and SyncSets together. Of two with one name, the later counts.
    fn settings(&self, objects: &[&Packed]) -> Result<Settings, (usize, Faults)> {
        let mut settings = Settings::default();
        let mut seen = HashSet::new();
        for (index, object) in objects.iter().enumerate().rev() {
            let identity = [object.kind(), object.namespace(), object.name()];
            let read = match Group::of(&object.unpacked_head()) {
                Some(Group::Config) if seen.insert(identity) => config(object),
                Some(Group::SyncSet) if seen.insert(identity) => sync_set(object),
                Some(Group::ExternalData) => provider(object).map(|_| Settings::default()),
                _ => continue,
            };
            settings.add(&read.map_err(|faults| (index, faults))?);
        }
        settings.exclusions.label = Some(IGNORE_LABEL);
        Ok(settings)
    }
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
    templates.contains_key(object.kind())
        && (["match", "parameters", "enforcementAction"]
            .iter()
            .any(|field| object.outline()["spec"].get(field).is_some())
            || ["gatekeeper", "constraint"].iter().any(|word| object.api_version().contains(word)))
}

fn refuse<T>(field: impl Into<String>, problem: impl Into<String>) -> Result<T, Faults> {
    Err(vec![InvalidSpec::new(field, problem)])
}

/// The version of an object that must be in `group`, and in a version that a cluster serves.
fn version<'a>(object: &'a Value, group: &str) -> Result<&'a str, Faults> {
    // A misspelt kind gets the versions of its group.
    let kind = table().find(|kind| kind.is(group, text(&object["kind"])));
    let versions = kind.or_else(|| table().find(|kind| kind.group == group)).map_or(&[][..], |kind| kind.versions);
    match object["apiVersion"].as_str().and_then(|api_version| api_version.split_once('/')) {
        Some((written, version)) if written == group && versions.contains(&version) => Ok(version),
        _ => refuse("apiVersion", format!("expected {group}/{}", versions.join(" or "))),
    }
}

/// Reads an object strictly, apart from the unknown fields that are harmless.
fn read_spec<Spec: JsonSchema + DeserializeOwned + 'static>(object: &Value) -> Result<Spec, Faults> {
    Ok(decode_resource::<Resource<Spec>>(mistakes::without_harmless(object))?.spec)
}

/// Gatekeeper puts names into labels, which bounds their length.
fn name(object: &Value) -> Result<String, Faults> {
    let name = text(&object["metadata"]["name"]);
    if name.len() > 63 || !is_subdomain(name) {
        let rule = "up to 63 lower-case letters, digits, dots and dashes, with a letter or digit at each end";
        return refuse("metadata.name", format!("expected {rule}, found {name:?}"));
    }
    Ok(name.to_owned())
}

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;
