//! Decides which namespaces a required template holds, marks them, and learns when the webhook holds them.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{Namespace, ResourceQuota};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ApiResource, ListParams, Patch, PatchParams, VersionMatch},
};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use witgate_api::resources::{ClusterWasmTemplate, ForEach, REQUIRED_PREFIX, RequiredStatus};
use witgate_evaluate::{Requirement, World};
use witgate_reconcile::{Desired, Grant, MANAGER, Problem, Reason, condition};

use super::Worker;
use crate::templating::subject::{Pass, PassResult, Phase, SubjectState};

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
        if definition.spec_field("required") != true {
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
                write_mark(client.clone(), &namespace, &key, mark).await?;
            }
        }
        Ok(())
    }

    /// The namespaces are listed as they were when the template was written, if the API server still knows that.
    async fn exempt_existing_namespaces(&self, for_each: ForEach) -> Result<RequiredStatus, Problem> {
        let namespaces = Api::<Namespace>::all(self.context.services.cluster.client());
        let version = self.definition.object.resource_version().unwrap_or_default();
        let as_written = ListParams::default().at(&version).matching(VersionMatch::Exact);
        let listed = match namespaces.list_metadata(&as_written).await {
            Ok(listed) => listed.items,
            Err(_) => namespaces.list_metadata(&ListParams::default()).await.map_err(unlisted)?.items,
        };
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
                && let Err(problem) = write_mark(client, &namespace, &key, Mark::Absent).await
            {
                tracing::warn!(template = %self.definition.id, %problem, "cannot remove a deleted template's mark");
            }
        }
    }
}

fn unlisted(error: kube::Error) -> Problem {
    Problem::unavailable(error).about("spec.required")
}

/// How long Kubernetes gets to take up a new quota. Its controller may not be running.
const QUOTA_TIMEOUT: Duration = Duration::from_secs(2);
const QUOTA_POLL: Duration = Duration::from_millis(50);

/// Records on a Namespace whether a required template's objects have been in place, for every replica to read.
enum Mark {
    InPlace,
    /// With the cause as the namespace's tenant may know it.
    Held(Reason, String),
    Absent,
}

/// Brings the marks of the pass's subject up to date. If the template is not required, that removes them.
pub(super) async fn update_mark(pass: &Pass, state: &SubjectState, result: &PassResult) -> Result<(), Problem> {
    let Some(namespace) = namespace_of(pass).await else { return Ok(()) };
    let services = &pass.context.services;
    let requirement = pass.requirement.as_deref();
    let key = Requirement::key_of(&pass.definition.id.name);
    let is_exempt = services.is_exempt(&pass.holder.subject.name);
    let is_held = !is_exempt && requirement.is_some_and(|requirement| requirement.holds(&namespace));
    let is_of_pass = state.inputs.subject_uid.as_deref() == namespace["metadata"]["uid"].as_str();
    let failure = result.reconciled.problems.iter().filter(|problem| problem.reason != Reason::Unavailable).min();
    let mark = match (requirement, failure) {
        (None, _) => Mark::Absent,
        _ if Requirement::condition(&namespace, &key)["status"] == "True" => return Ok(()),
        _ if is_of_pass && is_in_place(state, result) => Mark::InPlace,
        _ if !is_held => Mark::Absent,
        (_, Some(problem)) if is_of_pass => {
            Mark::Held(problem.reason, state.inputs.disclose(&pass.definition, problem))
        }
        _ => return Ok(()),
    };
    if is_held && matches!(mark, Mark::InPlace) {
        let _ = timeout(QUOTA_TIMEOUT, await_quotas(pass, state.output.desired())).await;
    }
    write_mark(services.cluster.client(), &namespace, &key, mark).await
}

/// The subject, if it is a Namespace that may need a mark or have one.
async fn namespace_of(pass: &Pass) -> Option<Value> {
    let Pass { definition, active, holder, .. } = pass;
    let name = &holder.subject.name;
    let may_be_required = definition.id.kind == ClusterWasmTemplate::kind(&());
    if !may_be_required || !holder.subject.is("", "Namespace") || !active.kind.is_namespace() {
        return None;
    }
    let watched = active.subjects.watch().get(None, name)?;
    if pass.requirement.is_none() && !watched.contains(REQUIRED_PREFIX) {
        return None;
    }
    // That watch keeps only the version of a large one.
    let namespace = match watched.parse().ok().filter(Value::is_object) {
        Some(namespace) => namespace,
        None => Value::clone(&*pass.context.services.world.namespace(name).await.ok()??),
    };
    namespace["metadata"]["deletionTimestamp"].is_null().then_some(namespace)
}

/// Where the current revision fails to render, the objects of the last good one count.
fn is_in_place(state: &SubjectState, result: &PassResult) -> bool {
    let has_output = match result.phase {
        Phase::Rendered => true,
        Phase::Failed => !state.output.desired().is_empty(),
        _ => false,
    };
    let leaves_them_written = |problem: &Problem| matches!(problem.reason, Reason::RenderFailed | Reason::Contested);
    has_output && result.reconciled.problems.iter().all(leaves_them_written)
}

/// The API server enforces a quota only once its status has been filled in.
async fn await_quotas(pass: &Pass, desired: &[Desired]) {
    for key in desired.iter().map(|desired| &desired.key).filter(|key| key.is("", "ResourceQuota")) {
        let namespace = key.namespace.as_deref().unwrap_or_default();
        let quotas = Api::<ResourceQuota>::namespaced(pass.active.writer.account.client(), namespace);
        let is_idle = |quota: ResourceQuota| {
            quota.spec.is_some_and(|spec| spec.hard != quota.status.and_then(|status| status.hard))
        };
        while quotas.get(&key.name).await.is_ok_and(is_idle) {
            sleep(QUOTA_POLL).await;
        }
    }
}

/// Writes only what differs, and only if the Namespace is still as given. Its change brings another pass.
async fn write_mark(client: Client, namespace: &Value, key: &str, mark: Mark) -> Result<(), Problem> {
    let (wanted, annotation) = match mark {
        Mark::InPlace => (json!(condition(key, None, true, "InPlace", "its objects have been in place")), Value::Null),
        Mark::Held(reason, cause) => (json!(condition(key, None, false, reason.name(), &cause)), json!("held")),
        Mark::Absent => (json!({"type": key, "$patch": "delete"}), Value::Null),
    };
    let (metadata, stored) = (&namespace["metadata"], Requirement::condition(namespace, key));
    let has_annotation = metadata["annotations"][key] == annotation;
    if has_annotation && ["status", "message"].iter().all(|field| stored[field] == wanted[field]) {
        return Ok(());
    }
    let mut patch = json!({"metadata": {"resourceVersion": metadata["resourceVersion"]}});
    if !has_annotation {
        patch["metadata"]["annotations"] = json!({key: annotation});
    }
    if !(stored.is_null() && wanted["status"].is_null()) {
        patch["status"] = json!({"conditions": [wanted]});
    }
    let params = PatchParams { field_manager: Some(MANAGER.to_owned()), ..PatchParams::default() };
    let name = metadata["name"].as_str().unwrap_or_default();
    match Api::<Namespace>::all(client).patch_status(name, &params, &Patch::Strategic(patch)).await {
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
        Err(error) => {
            let problem = Problem::of_request(&error, Grant::new(&ApiResource::erase::<Namespace>(&()), &["patch"]));
            // The right would be the controller's, and not the template's ServiceAccount's.
            Err(Problem { grant: None, ..problem.about(format!("cannot set the condition of Namespace {name}")) })
        }
        Ok(_) => Ok(()),
    }
}
