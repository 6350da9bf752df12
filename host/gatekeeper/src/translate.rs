//! Gatekeeper's kinds, translated into the model.
//!
//! Everything here is a pure function of JSON objects, so files and a cluster get the same answers. What gator runs is
//! accepted, unless a cluster would reject it or it would match or check the wrong things. Every fault names its field.

mod constraint;
mod crd;
mod files;
mod location;
mod matching;
mod mistakes;
mod mutator;
mod parameters;
mod rule;
mod settings;
mod template;
mod unknown_fields;

pub use constraint::outline;
pub(crate) use files::{settings_in, translate_all};
pub(crate) use mistakes::find_mistakes;
pub use mutator::mutator;
pub use rule::expansion;
use serde_json::Value;
pub(crate) use settings::{ProviderSpec, provider, sync_set};
pub use settings::{config, required_sync};
pub use template::{ConstraintTemplate, Engines};
pub use unknown_fields::drop_unknown_fields;
use witgate_api::resources::InvalidSpec;
use witgate_semantics::{kubernetes::text, names::is_subdomain};

use crate::kinds::served_versions;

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

type Faults = Vec<InvalidSpec>;

fn refuse<T>(field: impl Into<String>, problem: impl Into<String>) -> Result<T, Faults> {
    Err(vec![InvalidSpec::new(field, problem)])
}

/// The version of an object that must be in `group`, and in a version that a cluster serves.
fn version<'a>(object: &'a Value, group: &str) -> Result<&'a str, Faults> {
    let versions = served_versions(group, text(&object["kind"]));
    match object["apiVersion"].as_str().and_then(|api_version| api_version.split_once('/')) {
        Some((written, version)) if written == group && versions.contains(&version) => Ok(version),
        _ => refuse("apiVersion", format!("expected {group}/{}", versions.join(" or "))),
    }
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
