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
    pub service_account: Option<String>,
    /// Whether output may be cluster-scoped or lie outside the subject's namespace. Never true for a tenant.
    pub other_namespaces: bool,
    pub upkeep: Upkeep,
}

impl Template {
    pub fn principal(&self) -> Principal {
        Principal { owner: self.id.owner(), service_account: self.service_account.clone() }
    }
}
