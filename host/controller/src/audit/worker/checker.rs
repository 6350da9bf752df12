//! Knows which policies have yet to check an object, and runs them.
//!
//! A policy can rewrite what it reads in any way, so what its message may give away is judged by what it has read.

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
use serde_json::{Value, json};
use tokio::sync::watch;
use witgate_api::model::{Id, Owner, Point};
use witgate_evaluate::{
    EvalOptions, Evaluator, Failure, Finding, Gap, LoadedPolicy, PolicySet, Review, SyncedData, World,
};
use witgate_semantics::kubernetes::Plugins;

use super::records::Epoch;
use crate::{
    audit::{
        Context,
        fetch::Object,
        lookups::{LookupCache, LookupRecorder, RecordedLookup},
        plan::Plan,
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
    /// Likewise of the clashes among its keys.
    clashes: Option<u64>,
}

/// The policies that have yet to check an object.
pub(crate) struct DuePolicies {
    set: PolicySet,
    pub(super) ids: HashSet<Arc<Id>>,
}

impl DuePolicies {
    pub(crate) fn new(plan: &Plan, ids: HashSet<Arc<Id>>) -> Arc<Self> {
        Arc::new(Self { set: plan.set_of(|id| ids.contains(id)), ids })
    }
}

pub(crate) struct DueObject {
    pub(crate) object: Object,
    pub(crate) namespace: Option<Arc<Value>>,
    pub(crate) policies: Arc<DuePolicies>,
}

/// All that a verdict needs besides its object.
pub(crate) struct ObjectCheck<'a> {
    pub(crate) evaluator: &'a Evaluator,
    pub(crate) plan: &'a Plan,
    pub(crate) world: &'a dyn World,
    pub(crate) cache: &'a LookupCache,
}

#[derive(Default)]
pub(crate) struct Verdict {
    pub(crate) results: Vec<AuditResult>,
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
        let is_stale = |loaded: &Arc<LoadedPolicy>, validity: &Validity| {
            // Rego has one way to learn the time, and CEL none. A mention in a comment only costs work.
            all || loaded.source_mentions("now_ns")
                || validity.synced_data != synced_data_of(&self.context, loaded)
                || validity.clashes != self.context.audit.services.claims.clash_version(loaded)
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
            let fresh = || Validity {
                since: self.epoch,
                clashes: self.context.audit.services.claims.clash_version(&member.loaded),
                synced_data: synced_data_of(&self.context, &member.loaded),
            };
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
            DuePolicies::new(&self.plan, newer.map(|(id, _)| id.clone()).collect())
        });
        policies.clone()
    }

    /// How many objects to check at a time.
    pub(super) fn width(&self) -> usize {
        match self.owner {
            Owner::Cluster => cluster_width(),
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
        let (evaluator, world) = (self.context.evaluator(), &*self.context.audit.world);
        let verdict = ObjectCheck { evaluator, plan: &self.plan, world, cache: &self.cache }.verdict(&due).await;
        self.is_slow.store(start.elapsed() > SLOW, Relaxed);
        self.context.audit.checks.inc();
        Some((due, verdict))
    }
}

impl ObjectCheck<'_> {
    pub(crate) async fn verdict(&self, DueObject { object, namespace, policies }: &DueObject) -> Verdict {
        let Ok(review) = Review::from_json(&object.json) else {
            let results = self.plan.errors(|id, _| policies.ids.contains(id), "the object's metadata cannot be read");
            return Verdict { results, ..Verdict::default() };
        };
        let review = review.with_namespace(namespace.clone());
        let recorder = LookupRecorder { cache: self.cache, lookups: Default::default() };
        let world = HookedWorld(self.world, &recorder);
        let mut verdict = self.validate(policies, &review, object, &world).await;
        if review.group().is_empty() && review.kind() == "Secret" && !verdict.results.is_empty() {
            let mut harmless = HashSet::new();
            if let Some(emptied) = emptied(&review) {
                harmless.extend(self.validate(policies, &emptied, object, &world).await.results);
            }
            for result in verdict.results.iter_mut().filter(|result| !harmless.contains(*result)) {
                result.message = None;
            }
        }
        Verdict { lookups: recorder.lookups.into_inner(), ..verdict }
    }

    /// The results of what a workload would make after the mutators of `set`, as results of the workload.
    pub(crate) async fn implied(
        &self,
        set: &PolicySet,
        plugins: &Plugins,
        workload: &Value,
        due: &DueObject,
    ) -> Vec<AuditResult> {
        let (Some(namespace), mut all) = (&due.namespace, Vec::new()) else { return Vec::new() };
        for (made, _) in self.evaluator.made_for(set, plugins, workload, namespace, self.world).await {
            let Ok(review) = Review::from_object(&made) else { continue };
            let review = review.with_namespace(Some(namespace.clone())).with_workload(workload);
            for result in self.validate(&due.policies, &review, &due.object, self.world).await.results {
                let message = result.message.map(|message| format!("[Implied {}] {message}", review.kind()).into());
                all.push(AuditResult { message, ..result });
            }
        }
        all
    }

    async fn validate(&self, policies: &DuePolicies, review: &Review, object: &Object, world: &dyn World) -> Verdict {
        let evaluator = self.evaluator;
        let options = EvalOptions::new(Point::Audit, evaluator.limits());
        let mut verdict = Verdict::default();
        for finding in evaluator.validate(&policies.set, review, options, world).await {
            // A lookup of a kind that does not exist is not recorded.
            let may_pass = |failure: &Failure| {
                failure.is_transient() || matches!(failure, Failure::Lookup { .. } | Failure::Claims(_))
            };
            verdict.is_unsure |= finding.error.as_ref().is_some_and(may_pass);
            let Some(id) = policies.ids.get(finding.policy.id()) else { continue };
            let action = finding.enforcement().actions(Point::Audit).next();
            let is_secret = has_read_secrets(&finding, evaluator.synced_data());
            let is_foreign = !is_secret && has_read_beyond(&finding, &object.namespace);
            for (position, message) in finding.messages().enumerate() {
                let plain = AuditResult::new(id, action, &message);
                verdict.results.push(AuditResult {
                    message: plain.message.filter(|_| !is_secret),
                    is_foreign,
                    is_error: position >= finding.violations.len(),
                    waiver: finding.waiver.as_deref().map(Box::from),
                    ..plain
                });
            }
        }
        verdict
    }
}

/// One more object than there are threads is prepared while those work.
pub(crate) fn cluster_width() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get).min(16) + 1
}

fn synced_data_of(context: &Context, loaded: &LoadedPolicy) -> Option<(u64, Option<Gap>)> {
    let synced_data = context.evaluator().synced_data();
    loaded.reads_inventory().then(|| (synced_data.version(), synced_data.gap(loaded)))
}

/// Whether the policy has read a Secret besides the object that it checked.
fn has_read_secrets(finding: &Finding, synced_data: &SyncedData) -> bool {
    let mut found = finding.answers.iter().filter(|answer| !answer.objects.is_empty());
    found.any(|answer| answer.query.api_version == "v1" && answer.query.kind == "Secret")
        || synced_data.shows(&finding.policy, "v1", "Secret")
}

/// Whether the policy may have read something of another namespace. A tenant's policy has only the tenant's rights.
fn has_read_beyond(finding: &Finding, namespace: &str) -> bool {
    let mut answers = finding.answers.iter();
    !namespace.is_empty()
        && finding.policy.id().owner() == Owner::Cluster
        && (finding.policy.reads_inventory()
            || answers.any(|answer| answer.objects.reaches_beyond(namespace, answer.query.kind == "Namespace")))
}

/// The same Secret with empty values and annotations. What a policy says of that too owes nothing to the real ones.
fn emptied(secret: &Review) -> Option<Review> {
    let mut object: Value = serde_json::from_str(secret.object_json()?).ok()?;
    // kubectl and other tools keep a copy of the values in an annotation, each under a key and in a form of its own.
    for map in ["/data", "/metadata/annotations"] {
        let values =
            object.pointer_mut(map).and_then(Value::as_object_mut).into_iter().flat_map(|map| map.values_mut());
        values.for_each(|value| *value = json!(""));
    }
    secret.with_object(&object).ok()
}
