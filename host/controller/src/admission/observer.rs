//! Holds requests for policies that are about to load, and tells owners what their policies did.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::BoxFuture;
use itertools::Itertools;
use k8s_openapi::{api::core::v1::ObjectReference, apimachinery::pkg::apis::meta::v1::Time};
use kube::{Resource, api::ApiResource};
use parking_lot::Mutex;
use serde_json::json;
use witgate_api::{
    model::{Id, Owner},
    resources::{ClusterWasmPolicy, ModuleRevision, PolicyFailure, PolicyStatus, WasmPolicy},
};
use witgate_cluster::{Event, Severity, explain};
use witgate_evaluate::{Finding, Lane, LoadedPolicy, Review};
use witgate_reconcile::Endpoint;
use witgate_webhook::{AuditAnnotations, Observer, Stage};

use super::{
    Admission,
    decisions::{Audience, Decision, Origin, Outcome, Record, RecordedPolicy, Replay, TenantPolicy},
    policies::PolicyState,
};
use crate::format::FormatPolicy;

/// A policy's failures reach its status at most this often from one replica.
const FAILURE_INTERVAL: Duration = Duration::from_secs(30);

/// What the request path knows of a policy in the current set.
pub(crate) struct PolicyInfo {
    reference: ObjectReference,
    of_tenant: Option<TenantPolicy>,
    /// The generation in force, for a policy of witgate's own kinds, whose status gets its failures.
    generation: Option<i64>,
    /// None for a policy that is not loaded, whose status says why already.
    recorded: Option<(Arc<LoadedPolicy>, RecordedPolicy)>,
    failure: Mutex<ReportedFailure>,
}

#[derive(Default)]
struct ReportedFailure {
    stored: Option<PolicyFailure>,
    last_write: Option<Instant>,
}

impl PolicyInfo {
    pub(super) fn new(id: &Id, state: &PolicyState) -> Self {
        let stored = &state.stored;
        let in_force = state.revisions.in_force().zip(state.loaded());
        let reference = reference(&WasmPolicy::api_version(&()), id, &stored.metadata.uid);
        let generation = in_force.map(|(revision, _)| revision.generation);
        let recorded = in_force.map(|(revision, loaded)| record(loaded, revision.module.clone()));
        let failure = Mutex::new(ReportedFailure { stored: stored.status.last_failure.clone(), last_write: None });
        let identity = stored.metadata.uid.clone().zip(stored.metadata.creation_timestamp.as_ref());
        let identity = identity.filter(|_| id.namespace.is_some());
        let of_tenant = identity.map(|(uid, created)| TenantPolicy { uid, created: created.0 });
        Self { reference, of_tenant, generation, recorded, failure }
    }

    /// `old` is kept if it is of the same policy.
    pub(crate) fn of_format(of_format: &FormatPolicy, old: Option<Arc<Self>>) -> Arc<Self> {
        let FormatPolicy { policy, api_version, uid } = of_format;
        old.filter(|old| old.recorded_for(policy).is_some()).unwrap_or_else(|| {
            let recorded = (!policy.digest().is_empty()).then(|| record(policy, None));
            let reference = reference(api_version, policy.id(), uid);
            Arc::new(Self { reference, of_tenant: None, generation: None, recorded, failure: Mutex::default() })
        })
    }

    fn recorded_for(&self, policy: &Arc<LoadedPolicy>) -> Option<&RecordedPolicy> {
        self.recorded.as_ref().filter(|(loaded, _)| Arc::ptr_eq(loaded, policy)).map(|(_, recorded)| recorded)
    }

    pub(crate) fn describes(&self, state: &PolicyState) -> bool {
        self.reference.uid == state.stored.metadata.uid
            && self.recorded.as_ref().map(|(loaded, _)| Arc::as_ptr(loaded)) == state.loaded().map(Arc::as_ptr)
    }

    pub(crate) fn note_status(&self, status: &PolicyStatus) {
        self.failure.lock().stored.clone_from(&status.last_failure);
    }

    fn should_report(&self, failure: &PolicyFailure) -> bool {
        let mut reported = self.failure.lock();
        let is_same =
            |stored: &PolicyFailure| PolicyFailure { time: failure.time.clone(), ..stored.clone() } == *failure;
        let should_report = !reported.stored.as_ref().is_some_and(is_same)
            && reported.last_write.is_none_or(|written| written.elapsed() >= FAILURE_INTERVAL);
        if should_report {
            reported.last_write = Some(Instant::now());
        }
        should_report
    }
}

pub(super) fn reference(api_version: &str, id: &Id, uid: &Option<String>) -> ObjectReference {
    ObjectReference {
        api_version: Some(api_version.to_owned()),
        kind: Some(id.kind.clone()),
        namespace: id.namespace.clone(),
        name: Some(id.name.clone()),
        uid: uid.clone(),
        ..ObjectReference::default()
    }
}

fn record(loaded: &Arc<LoadedPolicy>, module: Option<ModuleRevision>) -> (Arc<LoadedPolicy>, RecordedPolicy) {
    (loaded.clone(), RecordedPolicy::new(loaded.policy().clone(), module))
}

impl Observer for Admission {
    fn before<'a>(&'a self, lane: Option<Lane>, namespace: Option<&'a str>) -> Option<BoxFuture<'a, ()>> {
        if self.behind.borrow().is_empty() {
            return None;
        }
        let cluster = lane.is_none_or(|lane| !lane.tenant).then_some(Owner::Cluster);
        let tenant =
            namespace.filter(|_| lane.is_none_or(|lane| lane.tenant)).map(|name| Owner::Tenant(name.to_owned()));
        // The policies that have loaded need the other half of the time.
        let timeout = self.services.evaluator.limits().request_time / 2;
        Some(Box::pin(async move {
            let mut behind = self.behind.subscribe();
            let caught_up =
                behind.wait_for(|behind| !cluster.iter().chain(&tenant).any(|owner| behind.contains(owner)));
            drop(tokio::time::timeout(timeout, caught_up).await);
        }))
    }

    fn after(&self, stage: Stage, review: &Review, findings: &[Finding]) -> AuditAnnotations {
        let origin = Origin::of(review);
        let mut logged = Vec::new();
        for finding in findings {
            let info = self.policy_info.read().get(finding.policy.id()).cloned();
            let view = self.decision_log.views_of(review, finding);
            let (for_owner, for_reader) = (view(Audience::Owner), view(Audience::Reader));
            let for_others = match (&for_owner.policy.namespace, for_owner.outcome) {
                (None, Outcome::Denied | Outcome::Warned | Outcome::Patched) => Some(view(Audience::Requester)),
                (None, _) | (_, Outcome::Allowed) => None,
                (Some(_), _) => Some(for_reader.clone()),
            };
            let recorded = info.as_ref().and_then(|info| info.recorded_for(&finding.policy));
            let replay = recorded.and_then(|recorded| Replay::new(recorded, stage, review, finding));
            let policy = info.as_ref().and_then(|info| info.of_tenant.clone());
            self.decisions.lock().add(&origin, Record { for_owner, for_others, policy }, replay);
            if let Some(info) = info.as_ref().filter(|_| finding.objects() && !review.is_dry_run()) {
                self.report(info, info.generation.filter(|_| recorded.is_some()), &for_reader);
            }
            logged.extend(finding.objects().then_some(for_reader));
        }
        self.decision_log.write(review, &logged)
    }

    fn after_refusal(&self, review: &Review, by: Id, message: &str) -> AuditAnnotations {
        let decision = self.decision_log.refusal(review, by, message);
        let record = Record { for_owner: decision.clone(), for_others: Some(decision.clone()), policy: None };
        self.decisions.lock().add(&Origin::of(review), record, None);
        self.decision_log.write(review, &[decision])
    }
}

impl Admission {
    fn report(&self, info: &PolicyInfo, generation: Option<i64>, decision: &Decision) {
        let (severity, reason) = match decision.outcome {
            Outcome::Waived | Outcome::Patched | Outcome::Allowed => (Severity::Normal, "Waived"),
            _ if decision.failure.is_some() => (Severity::Warning, "Failed"),
            Outcome::Denied => (Severity::Warning, "Denied"),
            Outcome::Warned => (Severity::Warning, "Warned"),
            Outcome::DryRun => (Severity::Normal, "WouldDeny"),
        };
        let note = format!("{}: {}", decision.request(), decision.lines().join("; "));
        self.services.events.record(Event { regarding: info.reference.clone(), severity, reason, note });

        let (Some(message), Some(generation)) = (decision.failure.clone(), generation) else { return };
        let failure = PolicyFailure { time: Time(decision.time), digest: decision.digest.clone(), generation, message };
        if info.should_report(&failure) {
            tokio::spawn(write_failure(self.services.cluster.client(), info.reference.clone(), failure));
        }
    }
}

/// Only the replica that saw a failure knows of it, so this one field is not left to the lease holder.
async fn write_failure(client: kube::Client, policy: ObjectReference, failure: PolicyFailure) {
    let resource = match policy.namespace {
        Some(_) => ApiResource::erase::<WasmPolicy>(&()),
        None => ApiResource::erase::<ClusterWasmPolicy>(&()),
    };
    let name = policy.name.unwrap_or_default();
    // A write to a status ignores `metadata`, so only a test keeps this from a later policy of the same name.
    let operations = vec![
        json!({"op": "test", "path": "/metadata/uid", "value": policy.uid}),
        json!({"op": "add", "path": "/status/lastFailure", "value": failure}),
    ];
    let endpoint = Endpoint::new(client, &resource, policy.namespace.as_deref(), &name);
    if let Err(error) = endpoint.patch("/status", operations, false).await {
        tracing::debug!(policy.namespace, name, cause = explain(&error), "cannot note a failure in a policy's status");
    }
}
