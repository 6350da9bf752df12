//! What the status of Gatekeeper's objects says: its own `byPod` and `created`, and witgate's conditions.

use std::sync::Arc;

use kube::api::ObjectMeta;
use serde_json::{Value, json};
use witgate_api::{
    model::{Id, Settings},
    schema::prune,
};
use witgate_controller::admission::{Covered, Obstacle, Reporter};
use witgate_evaluate::{Defects, Gap, LoadedPolicy};
use witgate_reconcile::{Problem, Reason, condition, ready};

use super::{Entry, Follower};
use crate::{audit::AuditStatus, definitions, kinds::Role, mirror::with_fix, reading::Meaning, sync, text};

/// One entry stands for all replicas, so a rollout writes nothing.
pub(super) const POD_ID: &str = "witgate";
const AUDIT_FIELDS: [&str; 3] = ["auditTimestamp", "totalViolations", "violations"];

/// A reason and a message.
type Trouble = (&'static str, String);
/// Whether something is in place. None while that is still to be seen.
type Outcome = Option<Result<(), Trouble>>;

/// An object's writer, and all that its last report followed from.
pub(super) struct Reported {
    reporter: Reporter,
    object: Arc<Value>,
    standing: Standing,
    audited: Option<Arc<AuditStatus>>,
}

#[derive(PartialEq)]
struct Standing {
    /// Why it is not in force as stored.
    problem: Option<Trouble>,
    /// What to add where it is.
    remark: Option<String>,
    /// Gatekeeper knows none of these, so they stay out of `byPod`.
    defects: Defects,
    /// Whether some revision is in force.
    enforced: bool,
    /// For what reads `data.inventory`, why it does not see all of it.
    inventory: Option<Option<Gap>>,
}

struct Judge<'a> {
    follower: &'a Follower<'a>,
    covered: Covered<'a>,
}

impl Follower<'_> {
    pub(super) fn report(&mut self) {
        let judge = Judge { follower: self, covered: Covered::new(&self.controller.services) };
        let standings: Vec<_> = self.entries.values().map(|entry| judge.standing(entry)).collect();
        let audits = self.controller.audited.lock();
        for (((role, id), entry), standing) in self.entries.iter_mut().zip(standings) {
            let Some((standing, schema)) = standing.zip(entry.served.status_schema.as_ref()) else { continue };
            let audited = audits.get(id).filter(|_| *role == Role::Constraint).cloned();
            let is_same = |old: &Reported| {
                Arc::ptr_eq(&old.object, &entry.object) && old.standing == standing && old.audited == audited
            };
            if entry.reported.as_ref().is_some_and(is_same) {
                continue;
            }
            let mut status = status(entry, &standing, audited.as_deref());
            // Gatekeeper's own CRDs keep less. What they drop must not look like a difference.
            prune(schema, &mut status);
            let reporter = entry.reported.take().map(|old| old.reporter);
            let reporter = reporter.unwrap_or_else(|| self.reporters.spawn(entry.served.resource.clone()));
            let metadata: ObjectMeta = serde_json::from_value(entry.object["metadata"].clone()).unwrap_or_default();
            reporter.report(&metadata, &entry.object["status"], &status);
            entry.reported = Some(Reported { reporter, object: entry.object.clone(), standing, audited });
        }
    }
}

impl Judge<'_> {
    /// None while the outcome is still to come.
    fn standing(&self, entry: &Entry) -> Option<Standing> {
        let controller = &self.follower.controller;
        let reader = entry.template().or(entry.basis.as_ref()).filter(|template| template.code.reads_inventory());
        let inventory = reader.map(|template| template.gap(controller.services.evaluator.synced_data()));
        let mut remark = None;
        let outcome = match (entry.meaning(), entry.candidate()) {
            _ if inventory == Some(Some(Gap::Listing)) => return None,
            (_, Some(policy)) => self.coverage_of(policy)?,
            (Some(Meaning::Template(_)), _) => self.kind_of(entry)?,
            (Some(Meaning::Settings(settings)), _) => match entry.misplacement(controller) {
                Some(message) => Err(("Misplaced", message)),
                None => self.sync_of(settings, &mut remark)?,
            },
            _ => Ok(()),
        };
        let mut problem = outcome.err();
        let enforced = entry.meaning().is_some() && problem.is_none();
        match &inventory {
            Some(Some(gap @ Gap::Unreadable(_))) => problem = problem.or(Some(("NotSynced", gap.to_string()))),
            Some(Some(gap)) => remark = Some(gap.to_string()),
            _ => {}
        }
        if let Some(fault) = entry.revisions.failure() {
            let meanwhile = match (entry.revisions.in_force(), entry.candidate()) {
                (Some(revision), _) => {
                    format!("What last loaded, generation {}, stays in force.", revision.generation)
                }
                (None, Some(_)) => "Until then, the Constraint fails on every request that it matches.".to_owned(),
                (None, None) => "It is not in force.".to_owned(),
            };
            problem = Some((fault.reason, format!("{}\n{meanwhile}", fault.message)));
        }
        let defects = match entry.meaning() {
            Some(Meaning::Policy(policy)) if problem.is_none() => {
                Defects::of_policy(policy, self.covered.coverage.facts.as_ref()?, true)
            }
            _ => Defects::default(),
        };
        Some(Standing { problem, remark, defects, enforced, inventory })
    }

    fn coverage_of(&self, policy: &Arc<LoadedPolicy>) -> Outcome {
        if let Some(cause) = self.covered.coverage.set.as_ref().and_then(|set| set.conflicts().get(policy.id())) {
            return Some(Err(("Conflict", cause.clone())));
        }
        Some(self.covered.of(policy)?.map_err(|Obstacle { reason, message }| (reason, message)))
    }

    /// A template is in force once its kind is served, and the Constraints of that kind have its code.
    fn kind_of(&self, template: &Entry) -> Outcome {
        let Follower { mirror, keepers, entries, .. } = self.follower;
        let name = text(&template.object, "/metadata/name");
        let kind = mirror.kinds.get(&definitions::name_for(name));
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
        let (kind, own) = (kind?, template.template()?);
        let first = (Role::Constraint, Id { kind: own.model.kind.clone(), namespace: None, name: String::new() });
        let constraints =
            entries.range(&first..).take_while(|((role, id), _)| *role == first.0 && id.kind == first.1.kind);
        let mut policies = constraints.filter_map(|(_, entry)| entry.candidate());
        let is_in_place = kind.served.template_revision == Some(revision) && kind.objects.is_some();
        (is_in_place && policies.all(|policy| self.coverage_of(policy).is_some())).then_some(Ok(()))
    }

    /// A kind that the cluster lacks is only remarked on, since one list often names the versions of several releases.
    fn sync_of(&self, settings: &Settings, remark: &mut Option<String>) -> Outcome {
        let states = settings.synced.iter().map(|kind| self.follower.synced.get(kind)?.as_ref());
        let problems = states.collect::<Option<Vec<_>>>()?.into_iter().filter_map(|state| state.as_ref().err());
        let (missing, others): (Vec<_>, Vec<_>) = problems.partition(|problem| problem.reason == Reason::MissingKind);
        let explain = |all: &[&Problem]| all.iter().map(|own| sync::explain(own)).collect::<Vec<_>>().join("; ");
        if let Some(problem) = others.first().or(missing.first().filter(|_| missing.len() == settings.synced.len())) {
            return Some(Err((problem.reason.name(), explain(&[others.as_slice(), &missing].concat()))));
        }
        *remark = (!missing.is_empty()).then(|| explain(&missing));
        let exclusions =
            self.follower.controller.services.format_policies.borrow().values().map(|format| &format.exclusions).sum();
        let coverage = &self.covered.coverage;
        let is_in_set = coverage.set.as_ref().is_some_and(|set| *set.exclusions() == exclusions);
        (is_in_set || coverage.obstacles.rules.is_some()).then_some(Ok(()))
    }
}

fn status(entry: &Entry, standing: &Standing, audited: Option<&AuditStatus>) -> Value {
    let (stored, generation) = (&entry.object["status"], entry.object["metadata"]["generation"].as_i64());
    let remarks = standing.defects.lines().chain(standing.remark.clone()).collect::<Vec<_>>().join(". ");
    let mut conditions = vec![match (&standing.problem, standing.defects.not_ready) {
        (Some((reason, message)), _) => ready(generation, false, reason, message),
        (None, Some(reason)) => ready(generation, false, reason, &remarks),
        (None, None) if remarks.is_empty() => ready(generation, true, "InForce", "it is in force"),
        (None, None) => ready(generation, true, "InForce", &format!("it is in force, but {remarks}")),
    }];
    conditions.extend(standing.inventory.as_ref().map(|gap| match gap {
        Some(gap) => condition("Synced", generation, false, "NotSynced", &gap.to_string()),
        None => condition("Synced", generation, true, "Synced", "data.inventory holds what it reads"),
    }));
    let mut status = json!({"byPod": [by_pod(entry, standing)], "conditions": conditions});
    match (entry.role, audited) {
        (Role::Template, _) => status["created"] = json!(stored["created"] == true || standing.enforced),
        (Role::Constraint, Some(AuditStatus { timestamp, total, violations })) => {
            let values =
                [Some(json!(timestamp)), Some(json!(total)), (!violations.is_empty()).then(|| json!(violations))];
            AUDIT_FIELDS.into_iter().zip(values).for_each(|(name, value)| put(&mut status, name, value));
        }
        (Role::Constraint, None) => {
            AUDIT_FIELDS.into_iter().for_each(|name| put(&mut status, name, stored.get(name).cloned()))
        }
        _ => {}
    }
    status
}

fn by_pod(entry: &Entry, standing: &Standing) -> Value {
    let metadata = &entry.object["metadata"];
    let (uid, operations) = match entry.role {
        Role::Template | Role::Expansion => ("templateUID", ["audit", "status", "webhook"]),
        Role::Constraint => ("constraintUID", ["audit", "status", "webhook"]),
        Role::Mutator => ("mutatorUID", ["mutation-controller", "mutation-status", "mutation-webhook"]),
        Role::Config => ("configUID", ["audit", "status", "webhook"]),
        Role::SyncSet => ("syncSetUID", ["audit", "status", "webhook"]),
        Role::Provider => ("providerUID", ["audit", "mutation-webhook", "webhook"]),
    };
    let mut pod = json!({"id": POD_ID, uid: metadata["uid"], "observedGeneration": metadata["generation"], "operations": operations});
    match entry.role {
        Role::Constraint | Role::Mutator => pod["enforced"] = json!(standing.enforced),
        Role::Provider => pod["active"] = json!(standing.enforced),
        _ => {}
    }
    let error = standing.problem.as_ref().map(|(reason, message)| match (entry.role, entry.revisions.failure()) {
        (Role::Template | Role::Constraint, Some(_)) => json!([{"code": "ingest_error", "message": message}]),
        (Role::Template | Role::Constraint, None) => json!([{"code": "create_error", "message": message}]),
        _ => json!([{"type": reason, "message": message}]),
    });
    put(&mut pod, "errors", error);
    put(&mut pod, "lastGood", entry.last_good().map(|revision| json!(revision)));
    pod
}

fn put(object: &mut Value, name: &str, value: Option<Value>) {
    if let Some(value) = value {
        object[name] = value;
    }
}
