//! Which subjects wait for a pass, and how the last pass of each went. No step takes longer with more subjects.

use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    time::Duration,
};

use tokio::time::Instant;
use witgate_reconcile::{Problem, Reason};

use crate::templating::{
    changes::{Subject, Trigger},
    subject::{PassResult, Phase, SubjectState},
};

/// Spreads retries, so that the load on the API server does not grow with the number of subjects that fail.
const BETWEEN_RETRIES: Duration = Duration::from_millis(50);

#[derive(Default)]
struct TrackedSubject {
    /// Absent during a pass.
    state: Option<SubjectState>,
    phase: Phase,
    has_objects: bool,
    due: Option<Instant>,
}

#[derive(Default)]
pub(super) struct SubjectQueue {
    subjects: HashMap<Subject, TrackedSubject>,
    woken: HashMap<Subject, Trigger>,
    /// The woken subjects that are not in a pass.
    ready: VecDeque<Subject>,
    timers: BTreeSet<(Instant, Subject)>,
    /// The subjects that have not had a pass since the last sweep began.
    unswept: HashSet<Subject>,
    problems: HashMap<Subject, Vec<Problem>>,
    /// The subjects that have dropped objects, with the number of deletions among those.
    pub(super) waiting: HashMap<Subject, usize>,
    /// When a subject last dropped more objects.
    pub(super) last_dropped: Option<Instant>,
    /// Subjects whose deletions are allowed or newly held, and that have not had their pass yet.
    allowed: HashSet<Subject>,
    /// Subjects that get another pass when the sweep ends.
    deferred: HashSet<Subject>,
    pub(super) selected: usize,
    /// How many subjects are to have any object.
    pub(super) with_objects: usize,
    pub(super) failed: usize,
    pub(super) refused: usize,
    /// Subjects that could not be read.
    pub(super) unknown: HashSet<Subject>,
}

impl SubjectQueue {
    /// Events are `urgent`, so that a repair does not wait for a sweep.
    pub(super) fn wake(&mut self, subject: Subject, trigger: Trigger, urgent: bool) {
        if let Some(earlier) = self.woken.get_mut(&subject) {
            return earlier.merge(trigger);
        }
        self.woken.insert(subject.clone(), trigger);
        match self.subjects.get(&subject) {
            Some(TrackedSubject { state: None, .. }) => {}
            _ if urgent => self.ready.push_front(subject),
            _ => self.ready.push_back(subject),
        }
    }

    pub(super) fn wake_due(&mut self, now: Instant) {
        while self.next_due().is_some_and(|due| due <= now)
            && let Some((_, subject)) = self.timers.pop_first()
        {
            self.wake(subject, Trigger::default(), false);
        }
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due)
    }

    /// Gives a pass to `subjects` and to all that are known. With `anew`, each renders again.
    pub(super) fn sweep(&mut self, subjects: impl Iterator<Item = Subject>, anew: bool) {
        if anew {
            self.subjects.values_mut().filter_map(|tracked| tracked.state.as_mut()).for_each(SubjectState::invalidate);
            self.waiting.clear();
        }
        let all: BTreeSet<_> = subjects.chain(self.subjects.keys().cloned()).collect();
        for subject in all {
            self.unswept.insert(subject.clone());
            self.wake(subject, Trigger::default(), false);
        }
    }

    pub(super) fn is_swept(&self) -> bool {
        self.unswept.is_empty()
    }

    pub(super) fn is_pruning(&self) -> bool {
        !self.allowed.is_empty()
    }

    /// Whether all that lost a claim are about to ask again, as when a shared object's holder has followed their change.
    pub(super) fn is_reclaiming(&self) -> bool {
        let has_lost = |problems: &[Problem]| problems.iter().any(|problem| problem.reason == Reason::Claimed);
        let mut losers = self.problems.iter().filter(|(_, problems)| has_lost(problems)).peekable();
        let is_in_pass = |subject: &Subject| self.subjects.get(subject).is_some_and(|tracked| tracked.state.is_none());
        losers.peek().is_some() && losers.all(|(subject, _)| self.woken.contains_key(subject) || is_in_pass(subject))
    }

    pub(super) fn is_drained(&self) -> bool {
        self.ready.is_empty()
    }

    pub(super) fn pop(&mut self) -> Option<(Subject, Trigger, SubjectState)> {
        let subject = self.ready.pop_front()?;
        let trigger = self.woken.remove(&subject).unwrap_or_default();
        let state = self.subjects.entry(subject.clone()).or_default().state.take().unwrap_or_default();
        Some((subject, trigger, state))
    }

    pub(super) fn finish(&mut self, subject: Subject, state: SubjectState, result: PassResult) {
        let PassResult { mut reconciled, phase, waiting, is_deferred, pruned, .. } = result;
        let is_pressing = |problem: &Problem| matches!(problem.reason, Reason::Contested | Reason::Unavailable);
        if !reconciled.problems.is_empty() && !reconciled.problems.iter().any(is_pressing) {
            let turn =
                Instant::now() + BETWEEN_RETRIES.saturating_mul(self.problems.len().try_into().unwrap_or(u32::MAX));
            reconciled.next_attempt = reconciled.next_attempt.map(|due| due.max(turn));
        }
        let before = self.subjects.remove(&subject).unwrap_or_default();
        let count = |total: usize, counts: fn(Phase) -> bool| {
            total + usize::from(counts(phase)) - usize::from(counts(before.phase))
        };
        self.selected = count(self.selected, Phase::is_selected);
        self.failed = count(self.failed, |phase| phase == Phase::Failed);
        self.refused = count(self.refused, |phase| phase == Phase::Refused);
        let has_objects = !state.output.desired().is_empty();
        self.with_objects = self.with_objects + usize::from(has_objects) - usize::from(before.has_objects);
        if let Some(due) = before.due {
            self.timers.remove(&(due, subject.clone()));
        }
        let due = reconciled.next_attempt;
        if let Some(due) = due {
            self.timers.insert((due, subject.clone()));
        }
        self.unswept.remove(&subject);
        self.allowed.remove(&subject);
        self.unknown.remove(&subject);
        if phase == Phase::Unknown {
            self.unknown.insert(subject.clone());
        }
        if waiting > self.waiting.remove(&subject) {
            self.last_dropped = Some(Instant::now());
        }
        if let Some(count) = waiting {
            self.waiting.insert(subject.clone(), count);
        }
        let is_over = matches!(phase, Phase::Gone | Phase::Unselected);
        if !is_over || is_deferred || waiting.is_some() || due.is_some() || !reconciled.problems.is_empty() {
            self.subjects.insert(subject.clone(), TrackedSubject { state: Some(state), phase, has_objects, due });
        }
        self.problems.remove(&subject);
        if !reconciled.problems.is_empty() {
            self.problems.insert(subject.clone(), reconciled.problems);
        }
        if is_deferred {
            self.deferred.insert(subject.clone());
        }
        if self.woken.contains_key(&subject) {
            self.ready.push_back(subject.clone());
        }
        if pruned.is_unfinished {
            self.continue_pruning(subject);
        }
        if self.is_swept() {
            for subject in std::mem::take(&mut self.deferred) {
                self.continue_pruning(subject);
            }
        }
    }

    /// Lets the waiting deletions go ahead. A subject that is in a pass will ask again, and counts as pruning until then.
    pub(super) fn allow_deletions(&mut self) {
        for (subject, count) in std::mem::take(&mut self.waiting) {
            self.allowed.insert(subject.clone());
            if let Some(state) = self.subjects.get_mut(&subject).and_then(|tracked| tracked.state.as_mut()) {
                state.pruning.allowance = Some(count);
                self.wake(subject, Trigger::default(), false);
            }
        }
    }

    /// Has the objects whose deletion waits repaired until it goes ahead.
    pub(super) fn hold_deletions(&mut self) {
        let mut newly_held = Vec::new();
        for subject in self.waiting.keys() {
            if let Some(state) = self.subjects.get_mut(subject).and_then(|tracked| tracked.state.as_mut())
                && !std::mem::replace(&mut state.pruning.is_held, true)
            {
                newly_held.push(subject.clone());
            }
        }
        newly_held.into_iter().for_each(|subject| self.continue_pruning(subject));
    }

    fn continue_pruning(&mut self, subject: Subject) {
        self.allowed.insert(subject.clone());
        self.wake(subject, Trigger::default(), false);
    }

    pub(super) fn into_states(self) -> impl Iterator<Item = (Subject, SubjectState)> {
        self.subjects.into_iter().filter_map(|(subject, tracked)| Some((subject, tracked.state?)))
    }

    pub(super) fn problems(&self) -> impl Iterator<Item = &Problem> {
        self.problems.values().flatten()
    }
}

#[cfg(test)]
mod tests {
    use witgate_reconcile::ObjectKey;

    use super::*;

    #[test]
    fn deletions_that_are_allowed_during_a_pass_are_not_taken_for_done() {
        let subject = Subject::new(ObjectKey::of(&serde_json::json!({"kind": "Namespace", "metadata": {"name": "a"}})));
        let mut queue = SubjectQueue::default();
        let start_pass = |queue: &mut SubjectQueue| {
            queue.wake(subject.clone(), Trigger::default(), true);
            queue.pop().unwrap().2
        };
        let state = start_pass(&mut queue);
        queue.finish(subject.clone(), state, PassResult { waiting: Some(3), ..PassResult::default() });
        start_pass(&mut queue);
        queue.allow_deletions();
        assert!(queue.is_pruning());
    }
}
