//! What every replica knows of the required templates, and the guard of their marks on Namespaces.

use std::{collections::BTreeMap, sync::Arc};

use kube::ResourceExt;
use parking_lot::RwLock;
use serde_json::Value;
use witgate_api::resources::{ClusterWasmTemplate, REQUIRED_PREFIX};
use witgate_cluster::Change;
use witgate_evaluate::Requirement;
use witgate_semantics::kubernetes::{items, text};

use super::guard::{Refusal, Request};

/// The reasons of `Ready` that concern a whole template. Any other may be about another namespace.
const TEMPLATE_WIDE_REASONS: [&str; 4] = ["InvalidSpec", "LoadFailed", "MissingServiceAccount", "Paused"];

/// The required templates, by name.
#[derive(Default)]
pub(crate) struct Requirements(RwLock<BTreeMap<String, Arc<Requirement>>>);

impl Requirements {
    pub(crate) fn all(&self) -> Vec<Arc<Requirement>> {
        self.0.read().values().cloned().collect()
    }

    /// Says whether that changed anything. A template that cannot be read stays as it was.
    pub(crate) fn apply(&self, change: Change<ClusterWasmTemplate>) -> bool {
        let (name, new) = match change {
            Change::Put(template) => (template.name_any(), requirement_of(template)),
            Change::Delete(key) => (key.name, None),
            Change::Unreadable { .. } | Change::Synced => return false,
        };
        let mut all = self.0.write();
        let Some(new) = new else { return all.remove(&name).is_some() };
        let is_same = all.get(&name).is_some_and(|old| (&old.status, &old.setback) == (&new.status, &new.setback));
        if !is_same {
            all.insert(name, Arc::new(new));
        }
        !is_same
    }

    /// Checks a write to a Namespace. The chart sends only those of users who may not write templates' status.
    pub(crate) fn guard(&self, request: &Request) -> Result<(), Refusal> {
        let (new, old) = (request.object()?, request.old_object()?.unwrap_or_default());
        if marks(&new) != marks(&old) {
            let message =
                format!("only witgate writes the conditions and annotations that begin with {REQUIRED_PREFIX}");
            return Err(Refusal::forbidden(message));
        }
        match self.all().iter().find(|requirement| requirement.holds(&old) && !requirement.selects(&new)) {
            Some(requirement) => Err(Refusal::forbidden(format!(
                "the namespace waits for the objects of the required ClusterWasmTemplate {}, so only the cluster's \
                 administrator may take it out of that template's selection",
                requirement.template
            ))),
            None => Ok(()),
        }
    }
}

/// The spec alone switches a requirement off, so that this works without a lease holder.
fn requirement_of(template: ClusterWasmTemplate) -> Option<Requirement> {
    let name = template.name_any();
    let status =
        template.status.filter(|_| template.spec.0.required && template.metadata.deletion_timestamp.is_none())?;
    let mut reasons = status.conditions.into_iter().map(|condition| condition.reason);
    Requirement::new(&name, status.required?, reasons.find(|reason| TEMPLATE_WIDE_REASONS.contains(&reason.as_str())))
        .ok()
}

fn marks(namespace: &Value) -> (Vec<&Value>, Vec<(&String, &Value)>) {
    let conditions = items(&namespace["status"]["conditions"]);
    let is_mark = |condition: &&Value| text(&condition["type"]).starts_with(REQUIRED_PREFIX);
    let annotations = namespace["metadata"]["annotations"].as_object().into_iter().flatten();
    (conditions.filter(is_mark).collect(), annotations.filter(|(key, _)| key.starts_with(REQUIRED_PREFIX)).collect())
}
