//! Knows which policies an object has yet to face, and has them judge it.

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
use crate::audit::{
    Term,
    case::Outcome,
    fetch::Object,
    memo::{Memo, Probe, Witness},
    plan::Plan,
    privacy,
};

/// A tenant whose last object took longer waits with the other slow ones.
const SLOW: Duration = Duration::from_millis(500);

pub(super) struct Judge {
    pub(super) term: Arc<Term>,
    pub(super) owner: Owner,
    pub(super) plan: Arc<Plan>,
    plans: watch::Receiver<Arc<Plan>>,
    pub(super) epoch: Epoch,
    standings: HashMap<Arc<Id>, Standing>,
    /// By the epoch at which an object was last judged.
    panels: HashMap<Epoch, Arc<Panel>>,
    /// As the verdicts so far saw them. The objects of one that was unknown have been passed over.
    pub(super) namespaces: HashMap<String, Option<Arc<Value>>>,
    pub(super) memo: Memo,
    is_slow: AtomicBool,
}

struct Standing {
    /// Its verdicts from before this do not count.
    since: Epoch,
    /// What it saw of `data.inventory` then, at the oldest.
    inventory: Option<(u64, Option<Gap>)>,
}

/// The policies that an object has yet to face.
pub(super) struct Panel {
    set: PolicySet,
    pub(super) ids: HashSet<Arc<Id>>,
}

pub(super) struct Job {
    pub(super) object: Object,
    pub(super) namespace: Option<Arc<Value>>,
    pub(super) panel: Arc<Panel>,
}

#[derive(Default)]
pub(super) struct Verdict {
    pub(super) outcomes: Vec<Outcome>,
    pub(super) probes: Vec<Arc<Probe>>,
    pub(super) is_unsure: bool,
}

impl Judge {
    pub(super) fn new(term: Arc<Term>, owner: Owner, mut plans: watch::Receiver<Arc<Plan>>) -> Self {
        plans.mark_changed();
        Self {
            memo: Memo::new(term.audit.world.clone()),
            term,
            owner,
            plan: Arc::default(),
            plans,
            epoch: 0,
            standings: HashMap::new(),
            panels: HashMap::new(),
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
        let (plan, is_same_shape) = (self.plan.clone(), self.plan.has_shape_of(&old));
        self.standings.retain(|id, _| {
            is_same_shape && plan.members.get(id).zip(old.members.get(id)).is_some_and(|(new, old)| new.is_same(old))
        });
        self.begin_epoch();
        Some(old)
    }

    /// Distrusts the verdicts of the policies that read the clock or a changed inventory, or else of `all`.
    pub(super) fn notice_unwatched_changes(&mut self, all: bool) {
        let is_stale = |loaded: &LoadedPolicy, standing: &Standing| {
            all || reads_the_clock(loaded) || standing.inventory != inventory_of(&self.term, loaded)
        };
        let members = &self.plan.members;
        self.standings.retain(|id, standing| members.get(id).is_some_and(|own| !is_stale(&own.loaded, standing)));
        if self.standings.len() < members.len() {
            self.begin_epoch();
        }
    }

    fn begin_epoch(&mut self) {
        self.epoch += 1;
        self.panels.clear();
        for (id, member) in &self.plan.members {
            let fresh = || Standing { since: self.epoch, inventory: inventory_of(&self.term, &member.loaded) };
            self.standings.entry(id.clone()).or_insert_with(fresh);
        }
    }

    /// An object of this kind is due if it was judged before this.
    pub(super) fn since(&self, kind: &ApiResource) -> Epoch {
        let concerned = self.plan.members.iter().filter(|(_, member)| member.concerns(kind));
        concerned.filter_map(|(id, _)| self.standings.get(id)).map(|standing| standing.since).fold(1, Epoch::max)
    }

    pub(super) fn panel(&mut self, judged: Epoch) -> Arc<Panel> {
        let panel = self.panels.entry(judged).or_insert_with(|| {
            let newer = self.standings.iter().filter(|(_, standing)| standing.since > judged);
            let ids: HashSet<_> = newer.map(|(id, _)| id.clone()).collect();
            Arc::new(Panel { set: self.plan.set_of(|id| ids.contains(id)), ids })
        });
        panel.clone()
    }

    /// How many objects to judge at a time. One more than the threads is prepared while those work.
    pub(super) fn width(&self) -> usize {
        match self.owner {
            Owner::Cluster => std::thread::available_parallelism().map_or(1, NonZero::get).min(16) + 1,
            Owner::Tenant(_) => 1,
        }
    }

    /// None once there is a new plan, which may not ask for it.
    pub(super) async fn hear(&self, job: Job) -> Option<(Job, Verdict)> {
        let turns = if self.is_slow.load(Relaxed) { &self.term.slow_turns } else { &self.term.quick_turns };
        let _turn = if self.owner == Owner::Cluster { None } else { turns.acquire().await.ok() };
        if self.is_replanned() {
            return None;
        }
        let start = Instant::now();
        let verdict = self.verdict(&job).await;
        self.is_slow.store(start.elapsed() > SLOW, Relaxed);
        self.term.audit.metrics.count_judgement();
        Some((job, verdict))
    }

    async fn verdict(&self, Job { object, namespace, panel }: &Job) -> Verdict {
        let review = match Review::from_json(&object.json) {
            Ok(review) => review.with_namespace(namespace.clone()),
            Err(_) => {
                let outcomes = self.errors(|id| panel.ids.contains(id), "the object's metadata cannot be read");
                return Verdict { outcomes, ..Verdict::default() };
            }
        };
        let witness = Witness { memo: &self.memo, probes: Default::default() };
        let findings = self.findings(panel, &review, &witness).await;
        let mut outcomes: Vec<_> = findings.iter().flat_map(|own| self.outcomes(panel, own, object)).collect();
        if privacy::is_secret(&review) && !outcomes.is_empty() {
            let harmless = match privacy::emptied(&review) {
                Some(emptied) => self.findings(panel, &emptied, &witness).await,
                None => Vec::new(),
            };
            let harmless: HashSet<_> = harmless.iter().flat_map(|own| self.outcomes(panel, own, object)).collect();
            outcomes.iter_mut().filter(|own| !harmless.contains(*own)).for_each(|own| own.message = None);
        }
        // A lookup of a kind that does not exist leaves no probe.
        let may_pass = |failure: &Failure| failure.is_transient() || matches!(failure, Failure::Lookup { .. });
        let is_unsure = findings.iter().filter_map(|finding| finding.error.as_ref()).any(may_pass);
        Verdict { outcomes, probes: witness.probes.into_inner(), is_unsure }
    }

    async fn findings(&self, panel: &Panel, review: &Review, world: &dyn World) -> Vec<Finding> {
        let evaluator = &self.term.audit.services.evaluator;
        evaluator.validate(&panel.set, review, EvalOptions::new(Point::Audit, evaluator.limits()), world).await
    }

    fn outcomes(&self, panel: &Panel, finding: &Finding, object: &Object) -> Vec<Outcome> {
        let Some(id) = panel.ids.get(finding.policy.id()) else { return Vec::new() };
        let action = finding.enforcement().actions(Point::Audit).next();
        let is_secret = privacy::has_read_secrets(finding, self.term.audit.services.evaluator.synced_data());
        let is_foreign = !is_secret && privacy::has_read_beyond(finding, &object.namespace);
        let outcomes = finding.messages().enumerate().map(|(position, message)| {
            let plain = Outcome::new(id, action, &message);
            Outcome {
                message: plain.message.filter(|_| !is_secret),
                is_foreign,
                is_error: position >= finding.violations.len(),
                waiver: finding.waiver.as_deref().map(Box::from),
                ..plain
            }
        });
        outcomes.collect()
    }

    /// The same failure for each chosen policy that audits.
    pub(super) fn errors(&self, is_chosen: impl Fn(&Id) -> bool, message: &str) -> Vec<Outcome> {
        let chosen = self.plan.members.iter().filter(|(id, _)| is_chosen(id));
        let errors = chosen.filter_map(|(id, member)| {
            let action = member.loaded.policy().enforcement.actions(Point::Audit).next()?;
            Some(Outcome { is_error: true, ..Outcome::new(id, Some(action), message) })
        });
        errors.collect()
    }
}

fn inventory_of(term: &Term, loaded: &LoadedPolicy) -> Option<(u64, Option<Gap>)> {
    let inventory = term.audit.services.evaluator.synced_data();
    loaded.reads_inventory().then(|| (inventory.version(), inventory.gap(loaded)))
}

/// Rego has one way to learn the time, and CEL none. A mention in a comment only costs work.
fn reads_the_clock(loaded: &LoadedPolicy) -> bool {
    loaded.source_mentions("now_ns")
}
