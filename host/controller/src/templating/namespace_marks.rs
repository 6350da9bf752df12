//! Records on a Namespace whether a required template's objects have been in place, for every replica to read.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Namespace, ResourceQuota};
use kube::{
    Api, Client,
    api::{ApiResource, Patch, PatchParams},
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};
use witgate_api::resources::REQUIRED_PREFIX;
use witgate_evaluate::{Requirement, World};
use witgate_reconcile::{Desired, Grant, MANAGER, Problem, Reason, condition, retry_delay};

use super::subject::{Pass, PassResult, Phase, SubjectState};

/// How long Kubernetes gets to take up a new quota. Its controller may not be running.
const QUOTA_TIMEOUT: Duration = Duration::from_secs(2);
const QUOTA_POLL: Duration = Duration::from_millis(50);

pub(crate) enum Mark {
    InPlace,
    /// With the cause as the namespace's tenant may know it.
    Held(Reason, String),
    Absent,
}

/// Brings the marks of the pass's subject up to date. If the template is not required, that removes them.
pub(crate) async fn update(pass: &Pass, state: &SubjectState, result: &mut PassResult) {
    if let Err(problem) = try_update(pass, state, result).await {
        result.reconciled.retry_at(Instant::now() + retry_delay(problem.reason, 2));
        result.reconciled.problems.push(problem);
    }
}

async fn try_update(pass: &Pass, state: &SubjectState, result: &PassResult) -> Result<(), Problem> {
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
    write(services.cluster.client(), &namespace, &key, mark).await
}

/// The subject, if it is a Namespace that may need a mark or have one.
async fn namespace_of(pass: &Pass) -> Option<Value> {
    let Pass { definition, active, holder, .. } = pass;
    let name = &holder.subject.name;
    if !definition.may_be_required() || !holder.subject.is("", "Namespace") || !active.kind.is_namespace() {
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
pub(crate) async fn write(client: Client, namespace: &Value, key: &str, mark: Mark) -> Result<(), Problem> {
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
