//! What a provider of external data sends, and what policies and mutators are given of it.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Found;

#[derive(Deserialize)]
pub struct ProviderResponse {
    pub response: Response,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Response {
    pub idempotent: bool,
    items: Option<Vec<Item>>,
    system_error: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Item {
    key: String,
    value: Value,
    error: Option<String>,
}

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
    pub fn add(&mut self, response: Response) {
        self.system_error = response.system_error.unwrap_or_default();
        self.idempotent &= response.idempotent;
        for Item { key, value, error } in response.items.unwrap_or_default() {
            match error.filter(|error| !error.is_empty()) {
                Some(error) => self.errors.push((key, error)),
                None => self.responses.push((key, value)),
            }
        }
    }

    /// As a lookup returns it: what Rego sees, then the rest.
    pub fn into_objects(self) -> Found {
        Found::from_iter([json!(self).to_string(), json!({"idempotent": self.idempotent}).to_string()])
    }

    pub fn from_objects(objects: &Found) -> Option<Self> {
        let mut objects = objects.iter();
        let (seen, rest) = (objects.next()?, objects.next()?);
        let idempotent = serde_json::from_str::<Value>(rest).ok()?["idempotent"] == true;
        Some(Self { idempotent, ..serde_json::from_str(seen).ok()? })
    }
}
