//! What the status of Gatekeeper's objects says: its own `byPod` and `created`, and witgate's conditions.

use std::sync::Arc;

use itertools::Itertools;
use kube::api::ObjectMeta;
use serde_json::{Value, json};
use witgate_api::{
    model::{Id, Settings},
    schema::prune,
};
use witgate_controller::admission::{Covered, Obstacle, Reporter};
use witgate_evaluate::{Defects, Gap, LoadedPolicy};
use witgate_reconcile::{Problem, Reason, condition, ready};
use witgate_semantics::objects::text;

use super::{ControlLoop, TrackedObject};
use crate::{
    Controller, definitions,
    kinds::Group,
    loader::{LoadedObject, POD_ID},
    sync,
    watches::with_fix,
};

/// A reason and a message.
type NotReady = (&'static str, String);
/// Whether something is in place. None while that is not known yet.
type Progress = Option<Result<(), NotReady>>;

/// The writer of an object's status, and the inputs of the last status that it was given.
pub(super) struct Reported {
    reporter: Reporter,
    object: Arc<Value>,
    readiness: Readiness,
    audited: Option<Arc<Value>>,
}

#[derive(PartialEq)]
struct Readiness {
    /// Why the stored spec is not in force.
    problem: Option<NotReady>,
    /// A warning for an object that is in force.
    remark: Option<String>,
    /// Gatekeeper knows none of these, so they stay out of `byPod`.
    defects: Defects,
    /// Whether some revision is in force.
    enforced: bool,
    /// For code that reads `data.inventory`, what is missing there.
    inventory: Option<Option<Gap>>,
}

impl ControlLoop<'_> {
    pub(super) fn report(&mut self) {
        let covered = Covered::new(&self.controller.services);
        let results: Vec<_> = self.objects.values().map(|tracked| self.readiness(tracked, &covered)).collect();
        let audits = self.controller.audited.lock();
        for (((group, id), tracked), readiness) in self.objects.iter_mut().zip(results) {
            let Some((readiness, schema)) = readiness.zip(tracked.served.status_schema.as_ref()) else { continue };
            let audited = audits.get(id).filter(|_| *group == Group::Constraints).cloned();
            let is_same = |old: &Reported| {
                Arc::ptr_eq(&old.object, &tracked.object) && old.readiness == readiness && old.audited == audited
            };
            if tracked.reported.as_ref().is_some_and(is_same) {
                continue;
            }
            let mut status = status(tracked, &readiness, audited.as_deref());
            // Gatekeeper's own CRDs keep less. What they drop must not look like a difference.
            prune(schema, &mut status);
            let reporter = tracked.reported.take().map(|old| old.reporter);
            let reporter = reporter.unwrap_or_else(|| self.reporters.spawn(tracked.served.resource.clone()));
            let metadata: ObjectMeta = serde_json::from_value(tracked.object["metadata"].clone()).unwrap_or_default();
            reporter.report(&metadata, &tracked.object["status"], &status);
            tracked.reported = Some(Reported { reporter, object: tracked.object.clone(), readiness, audited });
        }
    }

    /// None while the result is not known yet.
    fn readiness(&self, tracked: &TrackedObject, covered: &Covered) -> Option<Readiness> {
        let Controller { services, options, .. } = &**self.controller;
        let (evaluator, namespace) = (&services.evaluator, &services.namespace);
        let reads_inventory =
            tracked.template().or(tracked.loaded_with.as_ref()).filter(|template| template.code.reads_inventory());
        let inventory = reads_inventory.map(|template| template.gap(evaluator.synced_data()));
        let mut remark = None;
        let progress = match (tracked.loaded(), tracked.candidate()) {
            _ if inventory == Some(Some(Gap::Listing)) => return None,
            (_, Some(policy)) => policy_progress(policy, covered)?,
            (Some(LoadedObject::Template(_)), _) => self.template_progress(tracked, covered)?,
            (Some(LoadedObject::Settings(settings)), _) => match options.misplaced_config(&tracked.object, namespace) {
                Some(message) => Err(("Misplaced", message)),
                None => self.sync_progress(settings, covered, &mut remark)?,
            },
            _ => Ok(()),
        };
        let mut problem = progress.err();
        let enforced = tracked.loaded().is_some() && problem.is_none();
        match &inventory {
            Some(Some(gap @ Gap::Unreadable(_))) => problem = problem.or(Some(("NotSynced", gap.to_string()))),
            Some(Some(gap)) => remark = Some(gap.to_string()),
            _ => {}
        }
        if let Some(fault) = tracked.revisions.failure() {
            let meanwhile = match (tracked.revisions.in_force(), tracked.candidate()) {
                (Some(revision), _) => {
                    format!("What last loaded, generation {}, stays in force.", revision.generation)
                }
                (None, Some(_)) => "Until then, the Constraint fails on every request that it matches.".to_owned(),
                (None, None) => "It is not in force.".to_owned(),
            };
            problem = Some((fault.reason, format!("{}\n{meanwhile}", fault.message)));
        }
        let defects = match tracked.loaded() {
            Some(LoadedObject::Policy(policy)) if problem.is_none() => {
                Defects::of_policy(policy, covered.coverage.facts.as_ref()?, true)
            }
            _ => Defects::default(),
        };
        Some(Readiness { problem, remark, defects, enforced, inventory })
    }

    /// A template is in force once its kind is served, and the Constraints of that kind have its code.
    fn template_progress(&self, template: &TrackedObject, covered: &Covered) -> Progress {
        let Self { watches, keepers, objects, .. } = self;
        let name = text(&template.object, "/metadata/name");
        let kind = watches.kinds.get(&definitions::name_for(name));
        let failed = |problem: Problem, what| {
            let cause = with_fix(&problem, "the ClusterRole witgate-gatekeeper");
            Err((problem.reason.name(), format!("{what}: {cause}")))
        };
        if let Some(problem) = keepers.as_ref()?.problem(name).filter(|problem| problem.reason != Reason::Unavailable) {
            return Some(failed(problem, "cannot write the CRD of its Constraints"));
        }
        if let Some(problem) = kind?.problem() {
            return Some(failed(problem, "cannot read its Constraints"));
        }
        let revision = definitions::revision_of(&template.object, template.revisions.in_force()?.generation);
        let kind = kind?;
        let first = Id { kind: template.template()?.model.kind.clone(), namespace: None, name: String::new() };
        let is_of_kind = |(group, id): &(Group, Id)| *group == Group::Constraints && id.kind == first.kind;
        let constraints = objects.range((Group::Constraints, first.clone())..).take_while(|(key, _)| is_of_kind(key));
        let mut policies = constraints.filter_map(|(_, tracked)| tracked.candidate());
        let is_in_place = kind.served.template_revision == Some(revision) && kind.objects.is_some();
        (is_in_place && policies.all(|policy| policy_progress(policy, covered).is_some())).then_some(Ok(()))
    }

    /// A kind that the cluster lacks gets only a warning, since one list often names the versions of several releases.
    fn sync_progress(&self, settings: &Settings, covered: &Covered, remark: &mut Option<String>) -> Progress {
        let states = settings.synced.iter().map(|kind| self.syncer.states.get(kind)?.as_ref());
        let problems = states.collect::<Option<Vec<_>>>()?.into_iter().filter_map(|state| state.as_ref().err());
        let (missing, others): (Vec<_>, Vec<_>) = problems.partition(|problem| problem.reason == Reason::MissingKind);
        let explain = |all: &[&Problem]| all.iter().map(|problem| sync::explain(problem)).join("; ");
        if let Some(problem) = others.first().or(missing.first().filter(|_| missing.len() == settings.synced.len())) {
            return Some(Err((problem.reason.name(), explain(&[others.as_slice(), &missing].concat()))));
        }
        *remark = (!missing.is_empty()).then(|| explain(&missing));
        let formats = &self.controller.services.format_policies;
        let exclusions = formats.borrow().values().map(|format| &format.exclusions).sum();
        let coverage = &covered.coverage;
        let is_in_set = coverage.set.as_ref().is_some_and(|set| *set.exclusions() == exclusions);
        (is_in_set || coverage.obstacles.rules.is_some()).then_some(Ok(()))
    }
}

fn policy_progress(policy: &Arc<LoadedPolicy>, covered: &Covered) -> Progress {
    if let Some(cause) = covered.coverage.set.as_ref().and_then(|set| set.conflicts().get(policy.id())) {
        return Some(Err(("Conflict", cause.clone())));
    }
    Some(covered.of(policy)?.map_err(|Obstacle { reason, message }| (reason, message)))
}

fn status(tracked: &TrackedObject, readiness: &Readiness, audited: Option<&Value>) -> Value {
    let stored = &tracked.object["status"];
    let generation = tracked.object["metadata"]["generation"].as_i64();
    let remarks = readiness.defects.lines().chain(readiness.remark.clone()).join(". ");
    let mut conditions = vec![match (&readiness.problem, readiness.defects.not_ready) {
        (Some((reason, message)), _) => ready(generation, false, reason, message),
        (None, Some(reason)) => ready(generation, false, reason, &remarks),
        (None, None) if remarks.is_empty() => ready(generation, true, "InForce", "it is in force"),
        (None, None) => ready(generation, true, "InForce", &format!("it is in force, but {remarks}")),
    }];
    if let Some(gap) = &readiness.inventory {
        conditions.push(match gap {
            Some(gap) => condition("Synced", generation, false, "NotSynced", &gap.to_string()),
            None => condition("Synced", generation, true, "Synced", "data.inventory holds what it reads"),
        });
    }
    let mut status = json!({"byPod": [by_pod(tracked, readiness)], "conditions": conditions});
    if tracked.group == Group::Templates {
        status["created"] = json!(stored["created"] == true || readiness.enforced);
    } else if tracked.group == Group::Constraints {
        for name in ["auditTimestamp", "totalViolations", "violations"] {
            if let Some(value) = audited.unwrap_or(stored).get(name) {
                status[name] = value.clone();
            }
        }
    }
    status
}

fn by_pod(tracked: &TrackedObject, readiness: &Readiness) -> Value {
    let metadata = &tracked.object["metadata"];
    let (uid, operations) = match tracked.group {
        Group::Templates | Group::Expansion => ("templateUID", ["audit", "status", "webhook"]),
        Group::Constraints => ("constraintUID", ["audit", "status", "webhook"]),
        Group::Mutations => ("mutatorUID", ["mutation-controller", "mutation-status", "mutation-webhook"]),
        Group::Config => ("configUID", ["audit", "status", "webhook"]),
        Group::SyncSet => ("syncSetUID", ["audit", "status", "webhook"]),
        Group::ExternalData => ("providerUID", ["audit", "mutation-webhook", "webhook"]),
    };
    let mut pod = json!({"id": POD_ID, uid: metadata["uid"], "observedGeneration": metadata["generation"], "operations": operations});
    match tracked.group {
        Group::Constraints | Group::Mutations => pod["enforced"] = json!(readiness.enforced),
        Group::ExternalData => pod["active"] = json!(readiness.enforced),
        _ => {}
    }
    if let Some((reason, message)) = &readiness.problem {
        pod["errors"] = match (tracked.group, tracked.revisions.failure()) {
            (Group::Templates | Group::Constraints, Some(_)) => json!([{"code": "ingest_error", "message": message}]),
            (Group::Templates | Group::Constraints, None) => json!([{"code": "create_error", "message": message}]),
            _ => json!([{"type": reason, "message": message}]),
        };
    }
    if let Some(revision) = tracked.last_good() {
        pod["lastGood"] = json!(revision);
    }
    if let Some(template) = tracked.earlier_template() {
        pod["lastGoodTemplate"] = json!(template);
    }
    pod
}
