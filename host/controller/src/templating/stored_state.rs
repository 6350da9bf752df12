//! What is stored with a template's inventory: its last good revisions, and how it ended.

use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use witgate_api::model::Id;
use witgate_reconcile::{Evidence, Inventory, Problem, PruneLimiter, definitions::Defined, history::Deleted, plan};

use super::{
    context::Context,
    definition::Definition,
    revision::{Active, Revision},
};

/// Tenants cannot write it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct StoredState {
    pub(crate) uid: String,
    /// A `resourceVersion` of the template, from which its history is searched.
    version: String,
    /// The UID of the template's CRD. A template that vanished along with it was not deleted on purpose.
    definition_uid: String,
    /// The UID of the CRD of its subjects, if they have one.
    subject_definition_uid: String,
    /// The last revision that loaded.
    pub(crate) latest: Option<Revision>,
    /// Until `latest` is proven, the last revision before it that was sound.
    pub(crate) fallback: Option<Revision>,
    /// Whether `latest` has worked for every subject.
    pub(crate) proven: bool,
    /// Whether `latest` has worked well enough to be the next fallback.
    pub(crate) sound: bool,
    /// Whether some objects have moved on from `fallback`.
    pub(crate) mixed: bool,
    #[serde(rename = "brake")]
    pub(crate) prune_limiter: PruneLimiter,
    /// Once the template is gone: what its history showed, and its spec at that moment.
    pub(crate) end: Option<(Evidence, Value)>,
}

impl StoredState {
    pub(crate) fn of(inventory: &Inventory) -> Self {
        serde_json::from_str(&inventory.owner_state()).unwrap_or_default()
    }

    pub(crate) async fn store(&self, inventory: &Inventory) -> Result<(), Problem> {
        inventory.store_owner_state(serde_json::to_string(self).unwrap_or_default()).await
    }

    /// Another template of the same name gets none of the old one's code. It inherits the inventory, and may prune by
    /// it only if the old one's objects were to go.
    pub(crate) async fn belong_to(
        &mut self,
        definition: &Definition,
        context: &Context,
        inventory: &Inventory,
    ) -> Result<(), Problem> {
        if self.uid != definition.uid() {
            if inventory.objects() > 0 && self.find_end(context, &definition.id).await? != Evidence::TemplateDeleted {
                inventory.unconfirm(|_| true);
                inventory.flush().await?;
            }
            let definition_uid = defined(context, &definition.id).await?.uid().to_owned();
            let subject_definition_uid = std::mem::take(&mut self.subject_definition_uid);
            *self =
                Self { uid: definition.uid().to_owned(), definition_uid, subject_definition_uid, ..Self::default() };
        }
        if self.version.is_empty() {
            self.version = definition.object.resource_version().unwrap_or_default();
        }
        Ok(())
    }

    /// Puts a revision in force. Subjects that are missing under another CRD than before were not deleted one by one.
    pub(crate) async fn promote(&mut self, active: &Active, inventory: &Inventory) -> Result<(), Problem> {
        let revision = &active.loaded.revision;
        if self.subject_definition_uid != active.defined.uid() {
            inventory.unconfirm(|subject| active.kind.includes(subject));
            inventory.flush().await?;
            active.defined.uid().clone_into(&mut self.subject_definition_uid);
        }
        if self.latest.as_ref() != Some(revision) {
            let replaced = self.latest.replace(revision.clone());
            self.proven = false;
            if std::mem::take(&mut self.sound) {
                self.fallback = replaced;
                self.mixed = false;
            }
            self.prune_limiter.note_edit(inventory.objects());
        }
        Ok(())
    }

    /// For a template that is gone. Fills in `end`, which must be stored before any object is deleted.
    pub(crate) async fn find_end(&mut self, context: &Context, id: &Id) -> Result<Evidence, Problem> {
        if let Some((evidence, _)) = &self.end {
            return Ok(*evidence);
        }
        let end = if self.uid.is_empty() {
            (Evidence::None, Value::Null)
        } else if defined(context, id).await?.uid() != self.definition_uid {
            // A CRD is marked for deletion before its objects go.
            (Evidence::TemplateOrphaned, Value::Null)
        } else {
            let api = context.templates_like(id);
            let states = Deleted { api, name: &id.name, uid: &self.uid, since: &self.version }.last_states().await?;
            let finalizers = context.services.template_kinds.of(id).finalizers();
            let evidence = plan::of_deletion(states.as_ref(), finalizers);
            (evidence, states.map_or(Value::Null, |mut states| states.last["spec"].take()))
        };
        // Its code will not run again.
        self.fallback = None;
        Ok(self.end.insert(end).0)
    }
}

async fn defined(context: &Context, id: &Id) -> Result<Defined, Problem> {
    Defined::read(context.services.cluster.client(), &context.services.template_kinds.of(id).kind().resource()).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_state_of_the_first_version_is_read() {
        let stored = concat!(
            r#"{"uid":"aded666b-1fb3-42e8-9630-e8b8fb1c3348","definitionUid":"8ac99494-c2bb-430a-bea1-7885c99da3df""#,
            r#","outlive":false,"latest":{"generation":1,"spec":{"forEach":{"labelSelector":{"matchLabels":{"kubern"#,
            r#"etes.io/metadata.name":"default"}}},"parameters":{"pods":9},"source":{"jinja":"{apiVersion: v1, kind"#,
            r#": ResourceQuota, metadata: {name: kept}, spec: {hard: {pods: {{ parameters.pods }}}}}\n"}}},"fallbac"#,
            r#"k":null,"proven":true,"sound":true,"mixed":true,"brake":{"round":0}}"#,
        );
        let stored_state: StoredState = serde_json::from_str(stored).unwrap();
        assert_eq!(stored_state.latest.unwrap().spec["parameters"]["pods"], 9);
        assert!(stored_state.proven && stored_state.version.is_empty() && stored_state.end.is_none());
    }
}
