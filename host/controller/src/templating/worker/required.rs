//! Decides which namespaces a required template holds, and learns when the webhook does so.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Api, ResourceExt,
    api::{ListParams, VersionMatch},
};
use serde_json::Value;
use witgate_api::resources::{ForEach, RequiredStatus};
use witgate_evaluate::Requirement;
use witgate_reconcile::{Problem, Reason};

use super::Worker;
use crate::templating::{
    context::unavailable,
    namespace_marks::{self, Mark},
};

impl Worker {
    /// The requirement follows from the spec alone, so that a template which cannot be loaded holds its namespaces too.
    pub(super) async fn update_requirement(&mut self) -> Result<(), Problem> {
        let (definition, name) = (self.definition.clone(), &self.definition.id.name);
        let in_memory = self.requirement.take().filter(|_| self.stored_state.uid == definition.uid());
        let stored = || definition.status.required.clone();
        self.requirement = in_memory.or_else(|| Requirement::new(name, stored()?, None).ok().map(Arc::new));
        // After a broken update it stays as it was.
        if definition.spec().is_err() {
            return Ok(());
        }
        if !definition.is_required {
            self.requirement = None;
        } else if let Ok(template) = definition.to_model()
            && self.requirement.as_ref().is_none_or(|earlier| earlier.status.for_each != template.for_each)
        {
            self.mark_held_namespaces().await?;
            let status = self.exempt_existing_namespaces(template.for_each).await?;
            self.requirement = Requirement::new(name, status, None).ok().map(Arc::new).or(self.requirement.take());
        }
        Ok(())
    }

    /// A new selection exempts the namespaces that exist, unless they are marked. So the held ones are marked first.
    async fn mark_held_namespaces(&self) -> Result<(), Problem> {
        let (Some(requirement), services) = (&self.requirement, &self.context.services) else { return Ok(()) };
        let (client, key) = (services.cluster.client(), Requirement::key_of(&self.definition.id.name));
        for namespace in Api::<Namespace>::all(client.clone()).list(&ListParams::default()).await.map_err(unlisted)? {
            let is_unmarked = !namespace.annotations().contains_key(&key) && !services.is_exempt(&namespace.name_any());
            let namespace = serde_json::json!(namespace);
            if is_unmarked && requirement.holds(&namespace) {
                let mark = Mark::Held(Reason::Waiting, "they have not been written yet".to_owned());
                namespace_marks::write(client.clone(), &namespace, &key, mark).await?;
            }
        }
        Ok(())
    }

    /// The namespaces are listed as they were when the template was written, if the API server still knows that.
    async fn exempt_existing_namespaces(&self, for_each: ForEach) -> Result<RequiredStatus, Problem> {
        let namespaces = Api::<Namespace>::all(self.context.services.cluster.client());
        let version = self.definition.object.resource_version().unwrap_or_default();
        let listed =
            match namespaces.list_metadata(&ListParams::default().at(&version).matching(VersionMatch::Exact)).await {
                Ok(listed) => Ok(listed),
                Err(_) => namespaces.list_metadata(&ListParams::default()).await,
            };
        let listed = listed.map_err(unlisted)?.items;
        let newest = listed.iter().filter_map(ResourceExt::creation_timestamp).max();
        let of_that_second = listed.iter().filter(|namespace| namespace.creation_timestamp() == newest);
        let existing = of_that_second.filter_map(ResourceExt::uid).collect();
        let since = newest.ok_or_else(|| Problem::new(Reason::Unavailable, "the cluster has no namespaces yet"))?;
        Ok(RequiredStatus { for_each, since, existing })
    }

    /// Whether the API server sends the Pods that it has to hold. None while that is still to be seen.
    pub(super) fn enforcement(&self) -> Option<Result<(), Problem>> {
        let Some(requirement) = &self.requirement else { return Some(Ok(())) };
        let coverage = self.coverage.borrow();
        if let Some(obstacle) = &coverage.obstacles.narrowed.requirements {
            return Some(Err(Problem::new(Reason::NotEnforced, &obstacle.message).about("spec.required")));
        }
        let mut covered = coverage.set.iter().flat_map(|set| set.requirements());
        if covered.any(|other| (&other.template, &other.status) == (&requirement.template, &requirement.status)) {
            return Some(Ok(()));
        }
        let message = &coverage.obstacles.rules.as_ref()?.message;
        Some(Err(Problem::new(Reason::NotEnforced, message).about("spec.required")))
    }

    /// For a deleted template. A mark that stays holds nothing, so a failure is only logged.
    pub(super) async fn unmark_held_namespaces(&self) {
        let Some(active) = self.revisions.loaded().filter(|_| self.requirement.is_some()) else { return };
        let key = Requirement::key_of(&self.definition.id.name);
        for watched in active.subjects.watch().values() {
            let Ok(namespace) = watched.parse::<Value>() else { continue };
            let client = self.context.services.cluster.client();
            if !namespace["metadata"]["annotations"][&key].is_null()
                && let Err(problem) = namespace_marks::write(client, &namespace, &key, Mark::Absent).await
            {
                tracing::warn!(template = %self.definition.id, %problem, "cannot remove a deleted template's mark");
            }
        }
    }
}

fn unlisted(error: kube::Error) -> Problem {
    unavailable(error).about("spec.required")
}
