//! Knows which policies have yet to check an object, and runs them.

use std::{
    collections::{HashMap, HashSet},
    num::NonZero,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use kube::api::ApiResource;
use serde_json::Value;
use tokio::sync::watch;
use witgate_api::model::{Id, Owner, Point};
use witgate_evaluate::{EvalOptions, Failure, Finding, Gap, LoadedPolicy, PolicySet, Review, World};

use super::records::Epoch;
use crate::{
    audit::{
        Context,
        fetch::Object,
        lookups::{LookupCache, LookupRecorder, RecordedLookup},
        plan::Plan,
        privacy,
        result::AuditResult,
    },
    world::HookedWorld,
};

/// A tenant whose last object took longer waits with the other slow ones.
const SLOW: Duration = Duration::from_millis(500);

pub(super) struct Checker {
    pub(super) context: Arc<Context>,
    pub(super) owner: Owner,
    pub(super) plan: Arc<Plan>,
    plans: watch::Receiver<Arc<Plan>>,
    pub(super) epoch: Epoch,
    validities: HashMap<Arc<Id>, Validity>,
    /// By the epoch at which an object was last checked.
    due_policies: HashMap<Epoch, Arc<DuePolicies>>,
    /// The Namespaces as the verdicts so far saw them. The objects in an unknown Namespace have been skipped.
    pub(super) namespaces: HashMap<String, Option<Arc<Value>>>,
    pub(super) cache: LookupCache,
    is_slow: AtomicBool,
}

struct Validity {
    /// The policy's verdicts from before this epoch do not count.
    since: Epoch,
    /// What the policy saw of `data.inventory` then, at the oldest.
    synced_data: Option<(u64, Option<Gap>)>,
}

/// The policies that have yet to check an object.
pub(super) struct DuePolicies {
    set: PolicySet,
    pub(super) ids: HashSet<Arc<Id>>,
}

pub(super) struct DueObject {
    pub(super) object: Object,
    pub(super) namespace: Option<Arc<Value>>,
    pub(super) policies: Arc<DuePolicies>,
}

#[derive(Default)]
pub(super) struct Verdict {
    pub(super) results: Vec<AuditResult>,
    pub(super) lookups: Vec<Arc<RecordedLookup>>,
    pub(super) is_unsure: bool,
}

impl Checker {
    pub(super) fn new(context: Arc<Context>, owner: Owner, mut plans: watch::Receiver<Arc<Plan>>) -> Self {
        plans.mark_changed();
        Self {
            cache: LookupCache::default(),
            context,
            owner,
            plan: Arc::default(),
            plans,
            epoch: 0,
            validities: HashMap::new(),
            due_policies: HashMap::new(),
            namespaces: HashMap::new(),
            is_slow: AtomicBool::new(false),
        }
    }

    pub(super) fn is_replanned(&self) -> bool {
        self.plans.has_changed().unwrap_or(true)
    }

    /// Takes up a new plan, if there is one, and gives the old.
    pub(super) fn follow_plan(&mut self) -> Option<Arc<Plan>> {
        let new = self.is_replanned().then(|| self.plans.borrow_and_update().clone())?;
        let old = std::mem::replace(&mut self.plan, new);
        let (plan, has_same_inputs) = (self.plan.clone(), self.plan.has_inputs_of(&old));
        self.validities.retain(|id, _| {
            has_same_inputs && plan.members.get(id).zip(old.members.get(id)).is_some_and(|(new, old)| new.is_same(old))
        });
        self.begin_epoch();
        Some(old)
    }

    /// Invalidates the verdicts of the policies that read the clock or changed synced data, or else of `all`.
    pub(super) fn notice_unwatched_changes(&mut self, all: bool) {
        let is_stale = |loaded: &LoadedPolicy, validity: &Validity| {
            all || reads_the_clock(loaded) || validity.synced_data != synced_data_of(&self.context, loaded)
        };
        let members = &self.plan.members;
        self.validities
            .retain(|id, validity| members.get(id).is_some_and(|member| !is_stale(&member.loaded, validity)));
        if self.validities.len() < members.len() {
            self.begin_epoch();
        }
    }

    fn begin_epoch(&mut self) {
        self.epoch += 1;
        self.due_policies.clear();
        for (id, member) in &self.plan.members {
            let fresh = || Validity { since: self.epoch, synced_data: synced_data_of(&self.context, &member.loaded) };
            self.validities.entry(id.clone()).or_insert_with(fresh);
        }
    }

    /// An object of this kind is due if it was checked before this.
    pub(super) fn since(&self, kind: &ApiResource) -> Epoch {
        let concerned = self.plan.members.iter().filter(|(_, member)| member.concerns(kind));
        concerned.filter_map(|(id, _)| self.validities.get(id)).map(|validity| validity.since).fold(1, Epoch::max)
    }

    pub(super) fn policies(&mut self, checked: Epoch) -> Arc<DuePolicies> {
        let policies = self.due_policies.entry(checked).or_insert_with(|| {
            let newer = self.validities.iter().filter(|(_, validity)| validity.since > checked);
            let ids: HashSet<_> = newer.map(|(id, _)| id.clone()).collect();
            Arc::new(DuePolicies { set: self.plan.set_of(|id| ids.contains(id)), ids })
        });
        policies.clone()
    }

    /// How many objects to check at a time. One more than the threads is prepared while those work.
    pub(super) fn width(&self) -> usize {
        match self.owner {
            Owner::Cluster => std::thread::available_parallelism().map_or(1, NonZero::get).min(16) + 1,
            Owner::Tenant(_) => 1,
        }
    }

    /// None once there is a new plan, which may not cover the object.
    pub(super) async fn check(&self, due: DueObject) -> Option<(DueObject, Verdict)> {
        let turns = if self.is_slow.load(Relaxed) { &self.context.slow_turns } else { &self.context.quick_turns };
        let _turn = if self.owner == Owner::Cluster { None } else { turns.acquire().await.ok() };
        if self.is_replanned() {
            return None;
        }
        let start = Instant::now();
        let verdict = self.verdict(&due).await;
        self.is_slow.store(start.elapsed() > SLOW, Relaxed);
        self.context.audit.metrics.checks.inc();
        Some((due, verdict))
    }

    async fn verdict(&self, DueObject { object, namespace, policies }: &DueObject) -> Verdict {
        let Ok(review) = Review::from_json(&object.json) else {
            let results = self.errors(|id| policies.ids.contains(id), "the object's metadata cannot be read");
            return Verdict { results, ..Verdict::default() };
        };
        let review = review.with_namespace(namespace.clone());
        let recorder = LookupRecorder { cache: &self.cache, lookups: Default::default() };
        let world = HookedWorld(&*self.context.audit.world, &recorder);
        let findings = self.findings(policies, &review, &world).await;
        let mut results: Vec<_> = findings.iter().flat_map(|finding| self.results(policies, finding, object)).collect();
        if privacy::is_secret(&review) && !results.is_empty() {
            let harmless = match privacy::emptied(&review) {
                Some(emptied) => self.findings(policies, &emptied, &world).await,
                None => Vec::new(),
            };
            let harmless: HashSet<_> =
                harmless.iter().flat_map(|finding| self.results(policies, finding, object)).collect();
            for result in results.iter_mut().filter(|result| !harmless.contains(*result)) {
                result.message = None;
            }
        }
        // A lookup of a kind that does not exist is not recorded.
        let may_pass = |failure: &Failure| failure.is_transient() || matches!(failure, Failure::Lookup { .. });
        let is_unsure = findings.iter().filter_map(|finding| finding.error.as_ref()).any(may_pass);
        Verdict { results, lookups: recorder.lookups.into_inner(), is_unsure }
    }

    async fn findings(&self, policies: &DuePolicies, review: &Review, world: &dyn World) -> Vec<Finding> {
        let evaluator = self.context.evaluator();
        evaluator.validate(&policies.set, review, EvalOptions::new(Point::Audit, evaluator.limits()), world).await
    }

    fn results(&self, policies: &DuePolicies, finding: &Finding, object: &Object) -> Vec<AuditResult> {
        let Some(id) = policies.ids.get(finding.policy.id()) else { return Vec::new() };
        let action = finding.enforcement().actions(Point::Audit).next();
        let is_secret = privacy::has_read_secrets(finding, self.context.evaluator().synced_data());
        let is_foreign = !is_secret && privacy::has_read_beyond(finding, &object.namespace);
        let results = finding.messages().enumerate().map(|(position, message)| {
            let plain = AuditResult::new(id, action, &message);
            AuditResult {
                message: plain.message.filter(|_| !is_secret),
                is_foreign,
                is_error: position >= finding.violations.len(),
                waiver: finding.waiver.as_deref().map(Box::from),
                ..plain
            }
        });
        results.collect()
    }

    /// The same failure for each chosen policy that audits.
    pub(super) fn errors(&self, is_chosen: impl Fn(&Id) -> bool, message: &str) -> Vec<AuditResult> {
        let chosen = self.plan.members.iter().filter(|(id, _)| is_chosen(id));
        let errors = chosen.filter_map(|(id, member)| {
            let action = member.loaded.policy().enforcement.actions(Point::Audit).next()?;
            Some(AuditResult { is_error: true, ..AuditResult::new(id, Some(action), message) })
        });
        errors.collect()
    }
}

fn synced_data_of(context: &Context, loaded: &LoadedPolicy) -> Option<(u64, Option<Gap>)> {
    let synced_data = context.evaluator().synced_data();
    loaded.reads_inventory().then(|| (synced_data.version(), synced_data.gap(loaded)))
}

/// Rego has one way to learn the time, and CEL none. A mention in a comment only costs work.
fn reads_the_clock(loaded: &LoadedPolicy) -> bool {
    loaded.source_mentions("now_ns")
}
