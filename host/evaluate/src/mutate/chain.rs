//! One owner's mutators on one draft, and all of their work that needs no other thread.
//!
//! The chain moves to a guests' thread for a turn, where it runs mutator after mutator and applies their patches. It
//! comes back only for what it cannot do there: another kind of turn, lookups, and matching.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
    time::{Instant, SystemTime},
};

use json_patch::jsonptr::Pointer;
use witgate_api::model::{Owner, Point};
use witgate_sandbox::Verdict;
use witgate_semantics::patch::Change;

use super::draft::Draft;
use crate::{
    Evaluator, Failure, Finding, LoadedPolicy, Patched, Review,
    input::Input,
    run::{FinishedJob, Job, PatchJson},
    schedule::Work,
    set::Matched,
    validate::Evaluation,
};

/// Besides labels, a match reads these of an object.
const MATCHED_FIELDS: [&str; 3] = ["/metadata/name", "/metadata/generateName", "/metadata/deletionTimestamp"];
const LABELS: &str = "/metadata/labels";

/// A policy that matches, with all that the evaluation knows of it.
pub(super) struct Mutator {
    pub(super) policy: Arc<LoadedPolicy>,
    undecided: Option<Failure>,
    work: Work,
    deadline: Instant,
    denies: bool,
    has_effect: bool,
    is_waived: bool,
}

impl Mutator {
    pub(super) fn new(evaluation: Evaluation<'_>, Matched { policy, undecided }: Matched<'_>) -> Self {
        let Evaluation { set, review, options, .. } = evaluation;
        let denies = evaluation.denies(policy);
        let (work, deadline) = options.schedule(!denies);
        let (has_effect, is_waived) = (evaluation.has_effect(policy), set.waiver(policy, review, options).is_some());
        Self { policy: policy.clone(), undecided, work, deadline, denies, has_effect, is_waived }
    }

    /// One that only warns leaves some of its time to those that are `waiting`: half, or if it has been slow, an equal
    /// share each.
    fn deadline_before(&self, waiting: usize) -> Instant {
        if waiting == 0 || self.denies || !self.has_effect {
            return self.deadline;
        }
        let (now, parts) = (Instant::now(), if self.policy.guest.is_slow() { waiting + 1 } else { 2 });
        now + self.deadline.saturating_duration_since(now).div_f32(parts as f32)
    }
}

/// What a mutator did.
pub(super) struct Outcome {
    mutator: Mutator,
    input: Input,
    /// Its result is whether the patch, if any, could be applied.
    job: FinishedJob<()>,
    patched: Option<Patched>,
}

impl Outcome {
    pub(super) fn into_finding(self, evaluation: Evaluation<'_>) -> Finding {
        let Self { mutator, input: Input { json, changes }, job: FinishedJob { result, log, record }, patched } = self;
        let result = result.map(|()| Verdict { violations: Vec::new(), patch: None });
        let finding = evaluation.finding_of(&mutator.policy, json, FinishedJob { result, log, record });
        Finding { patched, earlier_changes: changes.unwrap_or_default(), ..finding }
    }
}

/// Why a turn has ended.
pub(super) enum Pause {
    /// No mutator is left for this kind of turn.
    Turn,
    Lookups,
    Match(Box<Pending>),
}

/// A patch that may change which policies match. It is in the draft until [`Chain::settle_match`].
pub(super) struct Pending {
    pub(super) review: Review,
    outcome: Outcome,
    changes: Vec<Change>,
}

impl Pending {
    pub(super) fn policy(&self) -> &Arc<LoadedPolicy> {
        &self.outcome.mutator.policy
    }
}

pub(super) struct Chain {
    evaluator: Evaluator,
    moment: (SystemTime, u64),
    confirms_absence: bool,
    /// The labels that a match may read. None if that may be any.
    selected_labels: Option<Arc<HashSet<String>>>,
    is_of_dry_runs: bool,
    pub(super) draft: Draft,
    pub(super) queue: VecDeque<Mutator>,
    current: Option<(Mutator, Job<PatchJson>)>,
    /// The `dryrun` mutators that it has passed over, with the review at their place.
    pub(super) dry_runs: Vec<(Review, VecDeque<Mutator>)>,
    /// Whether the last of `dry_runs` has the draft's review.
    is_at_dry_runs: bool,
    /// Only those with a patch, a failure or a log.
    pub(super) outcomes: Vec<Outcome>,
}

impl Chain {
    pub(super) fn new(evaluation: Evaluation<'_>, draft: Draft, queue: VecDeque<Mutator>) -> Self {
        let context = evaluation.call_context();
        Self {
            evaluator: evaluation.evaluator.clone(),
            moment: (context.now, context.seed),
            confirms_absence: evaluation.options.point == Point::Admission,
            // A replay lacks the policy that was dodged.
            selected_labels: evaluation.world.dodged().is_none().then(|| evaluation.set.selected_labels.clone()),
            is_of_dry_runs: false,
            draft,
            queue,
            current: None,
            dry_runs: Vec::new(),
            is_at_dry_runs: false,
            outcomes: Vec::new(),
        }
    }

    pub(super) fn of_dry_runs(evaluation: Evaluation<'_>, draft: Draft, queue: VecDeque<Mutator>) -> Self {
        Self { is_of_dry_runs: true, confirms_absence: false, ..Self::new(evaluation, draft, queue) }
    }

    /// The job of the mutator that is under way.
    pub(super) fn job(&mut self) -> Option<&mut Job<PatchJson>> {
        self.current.as_mut().map(|(_, job)| job)
    }

    /// The turn that the next mutator waits for, and its deadline. None when all are done.
    pub(super) fn next_turn(&mut self) -> Option<(Owner, Work, Instant)> {
        let (mutator, job) = self.next_runnable()?;
        Some((mutator.policy.guest.principal.owner.clone(), job.work, job.deadline))
    }

    /// Runs the next mutators for as long as they are for this kind of turn.
    pub(super) fn run(&mut self, owner: &Owner, work: Work, deadline: Instant) -> Pause {
        let evaluator = self.evaluator.clone();
        let mut session = evaluator.0.engines.session(owner, deadline, work.is_slow());
        while self.next_runnable().is_some_and(|(_, job)| job.work == work)
            && let Some((mutator, job)) = &mut self.current
        {
            if mutator.policy.guest.checked.is_none() {
                job.input = self.draft.as_json();
            }
            session.set_deadline(job.deadline);
            evaluator.step(job, &mut session, false);
            if job.needs_lookups() {
                return Pause::Lookups;
            }
            if let Some(pending) = self.finish() {
                return Pause::Match(pending);
            }
        }
        Pause::Turn
    }

    /// Says whether the patch stays in the draft.
    pub(super) fn settle_match(&mut self, pending: Pending, refusal: Option<Failure>) -> bool {
        let Pending { review, outcome, changes } = pending;
        self.settle(outcome, changes, refusal.map_or(Ok(Some(review)), Err))
    }

    fn next_runnable(&mut self) -> Option<&(Mutator, Job<PatchJson>)> {
        while !self.job().is_some_and(|job| job.is_runnable()) {
            // Only a failure ends a job outside `run`, so there is no patch to match.
            self.finish();
            let next = self.queue.pop_front()?;
            self.start(next);
        }
        let current = self.current.as_mut()?;
        // Another request may have found the guest slow meanwhile.
        current.1.work = current.1.work.of(&current.0.policy.guest);
        Some(current)
    }

    fn start(&mut self, mut mutator: Mutator) {
        if !mutator.has_effect && !self.is_of_dry_runs {
            match (self.dry_runs.last_mut().filter(|_| self.is_at_dry_runs), self.draft.review()) {
                (Some((_, queue)), _) => return queue.push_back(mutator),
                (None, Ok(review)) => {
                    self.is_at_dry_runs = true;
                    return self.dry_runs.push((review, [mutator].into()));
                }
                (None, Err(failure)) => mutator.undecided = Some(failure),
            }
        }
        let (guest, deadline) = (&mutator.policy.guest, mutator.deadline_before(self.queue.len()));
        let mut job = Job::new(guest, self.draft.as_changes(), mutator.work, deadline, self.moment);
        job.confirms_absence = self.confirms_absence;
        if let Some(failure) = mutator.undecided.take() {
            job.fail(failure);
        }
        self.current = Some((mutator, job));
    }

    /// Ends the mutator that is under way, and applies its patch.
    fn finish(&mut self) -> Option<Box<Pending>> {
        let (mutator, job) = self.current.take()?;
        let deadline = job.deadline;
        let FinishedJob { result, log, record } = self.evaluator.finish(job);
        let is_tenants = mutator.policy.id().namespace.is_some();
        let changes = result.and_then(|PatchJson { patch, .. }| {
            patch
                .map_or(Ok(Vec::new()), |patch| self.draft.apply(&patch, is_tenants, self.evaluator.limits(), deadline))
        });
        let (result, changes) = changes.map_or_else(|failure| (Err(failure), Vec::new()), |changes| (Ok(()), changes));
        if result.is_ok() && changes.is_empty() && log.is_empty() {
            return None;
        }
        let outcome = Outcome {
            mutator,
            input: self.draft.as_changes(),
            job: FinishedJob { result, log, record },
            patched: None,
        };
        if changes.is_empty() {
            self.outcomes.push(outcome);
        } else if changes.iter().any(|change| self.may_change_match(change)) {
            match self.draft.review_with_pending() {
                Ok(review) => return Some(Box::new(Pending { review, outcome, changes })),
                Err(failure) => self.settle(outcome, changes, Err(failure)),
            };
        } else {
            self.settle(outcome, changes, Ok(None));
        }
        None
    }

    fn may_change_match(&self, change: &Change) -> bool {
        let label = change.path.strip_prefix(LABELS).and_then(|rest| Pointer::parse(rest).ok()?.first());
        match (label, &self.selected_labels) {
            (Some(key), Some(selected)) => selected.contains(&*key.decoded()),
            _ => change.overlaps(LABELS) || MATCHED_FIELDS.iter().any(|field| change.overlaps(field)),
        }
    }

    /// Keeps or undoes a patch that is in the draft, and says which. `checked` may hold the review with that patch.
    fn settle(&mut self, mut outcome: Outcome, changes: Vec<Change>, checked: Result<Option<Review>, Failure>) -> bool {
        let Outcome { mutator, job, patched, .. } = &mut outcome;
        let (owner, bytes) = (&mutator.policy.guest.principal.owner, self.draft.cost_of(&changes));
        let checked = checked.and_then(|review| {
            self.evaluator.reserve(mutator.work, owner, &mut job.record.reservation, bytes).map(|()| review)
        });
        let is_applied = checked.is_ok() && mutator.has_effect && !mutator.is_waived;
        match checked {
            Ok(review) => {
                let changes = patched.insert(Patched { changes: changes.into(), is_applied }).changes.clone();
                if is_applied {
                    self.draft.keep(changes, review);
                    self.is_at_dry_runs = false;
                }
            }
            Err(failure) => job.result = Err(failure),
        }
        if !is_applied {
            self.draft.undo();
        }
        self.outcomes.push(outcome);
        is_applied
    }
}
