use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde_json::Value;

use super::{Id, Principal, Source, Upkeep};
use crate::resources::ForEach;

/// A guest bound to parameters and to the subjects that it renders for.
#[derive(Clone, Debug, PartialEq)]
pub struct Template {
    pub id: Id,
    pub source: Source,
    /// Always an object.
    pub parameters: Value,
    pub for_each: ForEach,
    /// The names of subjects that are never selected. Each may start or end with `*`.
    pub skipped: Vec<String>,
    pub companion: Option<Companion>,
    pub service_account: Option<String>,
    /// Whether output may be cluster-scoped or lie outside the subject's namespace. Never true for a tenant.
    pub other_namespaces: bool,
    pub upkeep: Upkeep,
}

/// A cluster-scoped object that must belong to a subject for it to get any objects, as an Identity belongs to a User.
#[derive(Clone, Debug, PartialEq)]
pub struct Companion {
    pub api_version: &'static str,
    pub kind: &'static str,
    /// The subject's field that lists the names of the candidates. Where it lists none, every object is one.
    pub listed_in: &'static str,
    /// The companion's field that holds the subject's `uid` and `name`.
    pub reference: &'static str,
    /// A field of the companion, and the text that it must hold.
    pub equals: Option<(&'static str, String)>,
    /// The companion's map that `selector` must match.
    pub selected_field: &'static str,
    pub selector: Option<LabelSelector>,
    /// Where the selector was written, for messages.
    pub selector_origin: &'static str,
}

impl Template {
    pub fn principal(&self) -> Principal {
        Principal { owner: self.id.owner(), service_account: self.service_account.clone() }
    }
}
