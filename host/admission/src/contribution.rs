//! Policies of other kinds than witgate's own, which join the same set.

use std::sync::Arc;

use witgate_api::model::Exclusions;
use witgate_evaluate::LoadedPolicy;

/// Its sender loads the policies and writes their status.
#[derive(Clone, Default)]
pub struct Contribution {
    /// What the policies are still waiting for. No set is published before it is None, which it then stays.
    pub awaited: Option<String>,
    pub policies: Vec<Contributed>,
    pub exclusions: Exclusions,
}

#[derive(Clone)]
pub struct Contributed {
    pub policy: Arc<LoadedPolicy>,
    /// Of the object that it came from, which gets its Events.
    pub api_version: String,
    pub uid: Option<String>,
}
