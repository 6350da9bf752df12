//! What is known of why a subject's objects are no longer desired.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use witgate_api::resources::PAUSED;
use witgate_semantics::kubernetes::items;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Evidence {
    /// A render of the subject has succeeded.
    Rendered,
    /// The subject exists, and is not selected.
    Deselected,
    /// The API server has answered that this very subject is not found, and its CRD is still there.
    SubjectDeleted,
    /// The API server's history shows that the template was deleted, and its objects were to go.
    TemplateDeleted,
    /// The template was deleted in a way that keeps its objects.
    TemplateOrphaned,
    None,
}

/// A deleted template, as the API server had stored it.
#[derive(Clone, Debug)]
pub struct LastStates {
    /// Just before it went.
    pub last: Value,
    /// If finalizers held it: just after it was marked for deletion, unless the history no longer reaches that far.
    pub marked: Option<Value>,
}

/// `finalizers` are those by which another program deletes the template's objects, however it is deleted.
pub fn of_deletion(states: Option<&LastStates>, finalizers: &[&str]) -> Evidence {
    let Some(LastStates { last, marked }) = states else { return Evidence::None };
    let has =
        |template: &Value, name: &str| items(&template["metadata"]["finalizers"]).any(|finalizer| finalizer == name);
    let is_orphaning = [last].into_iter().chain(marked).any(|state| has(state, "orphan"));
    if is_orphaning || last["spec"]["deletionPolicy"] == "Orphan" || last["metadata"]["annotations"][PAUSED] == "true" {
        return Evidence::TemplateOrphaned;
    }
    // The garbage collector removes the finalizer `orphan` at once, so its absence at the end shows nothing.
    let is_start_known = last["metadata"]["deletionTimestamp"].is_null() || marked.is_some();
    if is_start_known || finalizers.iter().any(|name| has(last, name)) {
        Evidence::TemplateDeleted
    } else {
        Evidence::None
    }
}
