//! Questions to providers of external data, which travel as lookups of a kind that no API server serves.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use witgate_api::model::Owner;
use witgate_semantics::{Lookup, names};

/// What a provider said, in the shape that Rego's `external_data` returns.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProviderAnswer {
    pub responses: Vec<(String, Value)>,
    pub errors: Vec<(String, String)>,
    pub status_code: u16,
    pub system_error: String,
    /// Whether a value, asked as a key, would come back unchanged.
    #[serde(skip)]
    pub idempotent: bool,
}

impl ProviderAnswer {
    /// As [`World::lookup`](crate::World::lookup) returns it: what Rego sees, then the rest.
    pub fn into_objects(self) -> Vec<String> {
        vec![json!(self).to_string(), json!({"idempotent": self.idempotent}).to_string()]
    }

    pub(crate) fn from_objects(objects: &[String]) -> Option<Self> {
        let [seen, rest] = objects else { return None };
        let idempotent = serde_json::from_str::<Value>(rest).ok()?["idempotent"] == true;
        Some(Self { idempotent, ..serde_json::from_str(seen).ok()? })
    }
}

/// Checks a lookup of the external kind.
pub(crate) fn check(lookup: &Lookup, owner: &Owner) -> Result<(), String> {
    match lookup.external() {
        _ if *owner != Owner::Cluster => Err("only a cluster policy may ask for external data".to_owned()),
        Some((provider, _)) if names::is_object_name(provider) => Ok(()),
        _ => Err("external data takes the name of a Provider, and a list of strings as keys".to_owned()),
    }
}
