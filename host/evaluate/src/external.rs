//! Questions to providers of external data, which travel as lookups of a kind that no API server serves.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use witgate_api::model::Owner;
use witgate_sandbox::Query;

use crate::{Lookup, names};

const API_VERSION: &str = "externaldata.gatekeeper.sh/v1beta1";
const KIND: &str = "ProviderRequest";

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

impl Lookup {
    pub(crate) fn of_provider(provider: &str, keys: &[String]) -> Self {
        let (name, label_selector) = (Some(provider.to_owned()), Some(json!(keys).to_string()));
        Self { api_version: API_VERSION.to_owned(), kind: KIND.to_owned(), namespace: None, name, label_selector }
    }

    /// The provider and the keys, if this asks for external data.
    pub fn external(&self) -> Option<(&str, Vec<String>)> {
        let keys = self.label_selector.as_deref().filter(|_| self.api_version == API_VERSION && self.kind == KIND)?;
        Some((self.name.as_deref()?, serde_json::from_str(keys).ok()?))
    }
}

/// None for a query about anything else.
pub(crate) fn settle(query: &Query, owner: &Owner) -> Option<Result<Lookup, String>> {
    if query.api_version != API_VERSION || query.kind != KIND {
        return None;
    }
    let Query { api_version, kind, name, label_selector, .. } = query.clone();
    let lookup = Lookup { api_version, kind, namespace: None, name, label_selector };
    Some(match lookup.external() {
        _ if *owner != Owner::Cluster => Err("only a cluster policy may ask for external data".to_owned()),
        Some((provider, _)) if names::is_object_name(provider) => Ok(lookup),
        _ => Err("external data takes the name of a Provider, and a list of strings as keys".to_owned()),
    })
}
