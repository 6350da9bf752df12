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

use crate::templating::{
    definition::Definition,
    unit::{Finished, Job, Standing, Unit},
};

/// How long Kubernetes gets to take up a new quota. Its controller may not be running.
const QUOTA_PATIENCE: Duration = Duration::from_secs(2);
const QUOTA_POLL: Duration = Duration::from_millis(50);

pub(crate) enum Mark {
    InPlace,
    /// With the cause as the namespace's tenant may know it.
    Held(Reason, String),
    Absent,
}

/// Brings the marks of the pass's subject up to date. Without `requirement`, that removes them.
pub(crate) async fn update(
    job: &Job,
    definition: &Definition,
    requirement: Option<&Requirement>,
    unit: &Unit,
    finished: &mut Finished,
) {
    if let Err(problem) = try_update(job, definition, requirement, unit, finished).await {
        finished.outcome.retry_at(Instant::now() + retry_delay(problem.reason, 2));
        finished.outcome.problems.push(problem);
    }
}

async fn try_update(
    job: &Job,
    definition: &Definition,
    requirement: Option<&Requirement>,
    unit: &Unit,
    finished: &Finished,
) -> Result<(), Problem> {
    let Some(namespace) = namespace_of(job, definition, requirement.is_some()).await else { return Ok(()) };
    let (services, key) = (&job.context.services, Requirement::key_of(&definition.id.name));
    let is_exempt = services.is_exempt(&job.holder.subject.name);
    let is_held = !is_exempt && requirement.is_some_and(|requirement| requirement.holds(&namespace));
    let is_of_pass = unit.inputs.subject_uid.as_deref() == namespace["metadata"]["uid"].as_str();
    let failure = finished.outcome.problems.iter().filter(|problem| problem.reason != Reason::Unavailable).min();
    let mark = match (requirement, failure) {
        (None, _) => Mark::Absent,
        _ if Requirement::condition(&namespace, &key)["status"] == "True" => return Ok(()),
        _ if is_of_pass && is_in_place(unit, finished) => Mark::InPlace,
        _ if !is_held => Mark::Absent,
        (_, Some(problem)) if is_of_pass => Mark::Held(problem.reason, unit.inputs.disclose(definition, problem)),
        _ => return Ok(()),
    };
    if is_held && matches!(mark, Mark::InPlace) {
        let _ = timeout(QUOTA_PATIENCE, await_quotas(job, unit.output.desired())).await;
    }
    write(services.cluster.client(), &namespace, &key, mark).await
}

/// The subject, if it is a Namespace that may need a mark or have one.
async fn namespace_of(job: &Job, definition: &Definition, is_required: bool) -> Option<Value> {
    let name = &job.holder.subject.name;
    if !definition.may_be_required() || !job.holder.subject.is("", "Namespace") || !job.active.kind.is_namespace() {
        return None;
    }
    let watched = job.active.subjects.feed.watch.get(None, name)?;
    if !is_required && !watched.contains(REQUIRED_PREFIX) {
        return None;
    }
    // That watch keeps only the version of a large one.
    let namespace = match watched.parse().ok().filter(Value::is_object) {
        Some(namespace) => namespace,
        None => Value::clone(&*job.context.services.world.namespace(name).await.ok()??),
    };
    namespace["metadata"]["deletionTimestamp"].is_null().then_some(namespace)
}

/// Where the current revision fails to render, the objects of the last good one count.
fn is_in_place(unit: &Unit, finished: &Finished) -> bool {
    let has_output = match finished.standing {
        Standing::Rendered => true,
        Standing::Failed => !unit.output.desired().is_empty(),
        _ => false,
    };
    let leaves_them_written = |problem: &Problem| matches!(problem.reason, Reason::RenderFailed | Reason::Contested);
    has_output && finished.outcome.problems.iter().all(leaves_them_written)
}

/// The API server enforces a quota only once its status has been filled in.
async fn await_quotas(job: &Job, desired: &[Desired]) {
    for key in desired.iter().map(|desired| &desired.key).filter(|key| key.is("", "ResourceQuota")) {
        let namespace = key.namespace.as_deref().unwrap_or_default();
        let quotas = Api::<ResourceQuota>::namespaced(job.active.writer.account.client(), namespace);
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
    if metadata["annotations"][key] == annotation && ["status", "message"].iter().all(|it| stored[it] == wanted[it]) {
        return Ok(());
    }
    let mut patch = json!({"metadata": {"resourceVersion": metadata["resourceVersion"]}});
    if metadata["annotations"][key] != annotation {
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
