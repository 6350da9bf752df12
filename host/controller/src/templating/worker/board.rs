//! Which subjects wait for a pass, and how the last pass of each went. No step takes longer with more subjects.

use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    time::Duration,
};

use tokio::time::Instant;
use witgate_reconcile::{Problem, Reason};

use crate::templating::{
    mailbox::{Subject, Why},
    unit::{Finished, Standing, Unit},
};

/// Spreads retries, so that the load on the API server does not grow with the number of subjects that fail.
const BETWEEN_RETRIES: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Row {
    /// Absent during a pass.
    unit: Option<Unit>,
    standing: Standing,
    has_objects: bool,
    due: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Board {
    rows: HashMap<Subject, Row>,
    woken: HashMap<Subject, Why>,
    /// The woken subjects that are not in a pass.
    queue: VecDeque<Subject>,
    timers: BTreeSet<(Instant, Subject)>,
    /// Those that have not had a pass since the last sweep began.
    unswept: HashSet<Subject>,
    problems: HashMap<Subject, Vec<Problem>>,
    /// The subjects that have objects to let go of, with the number of deletions among those.
    pub(super) waiting: HashMap<Subject, usize>,
    /// When the latest of those came up.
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

impl Board {
    /// Events are `urgent`, so that a repair does not wait for a sweep.
    pub(super) fn wake(&mut self, subject: Subject, why: Why, urgent: bool) {
        if let Some(earlier) = self.woken.get_mut(&subject) {
            return earlier.merge(why);
        }
        self.woken.insert(subject.clone(), why);
        match self.rows.get(&subject) {
            Some(Row { unit: None, .. }) => {}
            _ if urgent => self.queue.push_front(subject),
            _ => self.queue.push_back(subject),
        }
    }

    pub(super) fn wake_due(&mut self, now: Instant) {
        while self.next_due().is_some_and(|due| due <= now)
            && let Some((_, subject)) = self.timers.pop_first()
        {
            self.wake(subject, Why::default(), false);
        }
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due)
    }

    /// Gives a pass to `subjects` and to all that are known. With `anew`, each renders again.
    pub(super) fn sweep(&mut self, subjects: impl Iterator<Item = Subject>, anew: bool) {
        if anew {
            self.rows.values_mut().filter_map(|row| row.unit.as_mut()).for_each(Unit::invalidate);
            self.waiting.clear();
        }
        let all: BTreeSet<_> = subjects.chain(self.rows.keys().cloned()).collect();
        for subject in all {
            self.unswept.insert(subject.clone());
            self.wake(subject, Why::default(), false);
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
        let is_in_pass = |subject: &Subject| self.rows.get(subject).is_some_and(|row| row.unit.is_none());
        losers.peek().is_some() && losers.all(|(subject, _)| self.woken.contains_key(subject) || is_in_pass(subject))
    }

    pub(super) fn is_drained(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn next(&mut self) -> Option<(Subject, Why, Unit)> {
        let subject = self.queue.pop_front()?;
        let why = self.woken.remove(&subject).unwrap_or_default();
        let unit = self.rows.entry(subject.clone()).or_default().unit.take().unwrap_or_default();
        Some((subject, why, unit))
    }

    pub(super) fn finish(&mut self, subject: Subject, unit: Unit, finished: Finished) {
        let Finished { mut outcome, standing, waiting, is_deferred, pruned } = finished;
        let is_pressing = |problem: &Problem| matches!(problem.reason, Reason::Contested | Reason::Unavailable);
        if !outcome.problems.is_empty() && !outcome.problems.iter().any(is_pressing) {
            let turn =
                Instant::now() + BETWEEN_RETRIES.saturating_mul(self.problems.len().try_into().unwrap_or(u32::MAX));
            outcome.next_attempt = outcome.next_attempt.map(|due| due.max(turn));
        }
        let before = self.rows.remove(&subject).unwrap_or_default();
        let count = |total: usize, counts: fn(Standing) -> bool| {
            total + usize::from(counts(standing)) - usize::from(counts(before.standing))
        };
        self.selected = count(self.selected, Standing::is_selected);
        self.failed = count(self.failed, |standing| standing == Standing::Failed);
        self.refused = count(self.refused, |standing| standing == Standing::Refused);
        let has_objects = !unit.output.desired().is_empty();
        self.with_objects = self.with_objects + usize::from(has_objects) - usize::from(before.has_objects);
        before.due.into_iter().for_each(|due| _ = self.timers.remove(&(due, subject.clone())));
        self.timers.extend(outcome.next_attempt.map(|due| (due, subject.clone())));
        self.unswept.remove(&subject);
        self.allowed.remove(&subject);
        self.unknown.remove(&subject);
        self.unknown.extend((standing == Standing::Unknown).then(|| subject.clone()));
        if waiting > self.waiting.remove(&subject) {
            self.last_dropped = Some(Instant::now());
        }
        self.waiting.extend(waiting.map(|count| (subject.clone(), count)));
        let is_over = matches!(standing, Standing::Gone | Standing::Unselected);
        if !is_over
            || is_deferred
            || waiting.is_some()
            || outcome.next_attempt.is_some()
            || !outcome.problems.is_empty()
        {
            self.rows
                .insert(subject.clone(), Row { unit: Some(unit), standing, has_objects, due: outcome.next_attempt });
        }
        self.problems.remove(&subject);
        self.problems.extend((!outcome.problems.is_empty()).then(|| (subject.clone(), outcome.problems)));
        self.deferred.extend(is_deferred.then(|| subject.clone()));
        if self.woken.contains_key(&subject) {
            self.queue.push_back(subject.clone());
        }
        if pruned.is_unfinished {
            self.allowed.insert(subject.clone());
            self.wake(subject, Why::default(), false);
        }
        if self.is_swept() {
            for subject in std::mem::take(&mut self.deferred) {
                self.allowed.insert(subject.clone());
                self.wake(subject, Why::default(), false);
            }
        }
    }

    /// Lets the waiting deletions go ahead. A subject that is in a pass will ask again, and counts as pruning until then.
    pub(super) fn allow_deletions(&mut self) {
        for (subject, count) in std::mem::take(&mut self.waiting) {
            self.allowed.insert(subject.clone());
            if let Some(unit) = self.rows.get_mut(&subject).and_then(|row| row.unit.as_mut()) {
                unit.pruning.allowance = Some(count);
                self.wake(subject, Why::default(), false);
            }
        }
    }

    /// Has the objects whose deletion waits repaired until it goes ahead.
    pub(super) fn hold_deletions(&mut self) {
        let mut newly_held = Vec::new();
        for subject in self.waiting.keys() {
            if let Some(unit) = self.rows.get_mut(subject).and_then(|row| row.unit.as_mut())
                && !std::mem::replace(&mut unit.pruning.is_held, true)
            {
                newly_held.push(subject.clone());
            }
        }
        self.allowed.extend(newly_held.iter().cloned());
        newly_held.into_iter().for_each(|subject| self.wake(subject, Why::default(), false));
    }

    pub(super) fn into_units(self) -> impl Iterator<Item = (Subject, Unit)> {
        self.rows.into_iter().filter_map(|(subject, row)| Some((subject, row.unit?)))
    }

    pub(super) fn problems(&self) -> impl Iterator<Item = &Problem> {
        self.problems.values().flatten()
    }

    pub(super) fn has(&self, reason: Reason) -> bool {
        self.problems().any(|problem| problem.reason == reason)
    }
}

#[cfg(test)]
mod tests {
    use witgate_reconcile::ObjectKey;

    use super::*;

    #[test]
    fn deletions_that_are_allowed_during_a_pass_are_not_taken_for_done() {
        let subject = Subject::new(ObjectKey::of(&serde_json::json!({"kind": "Namespace", "metadata": {"name": "a"}})));
        let mut board = Board::default();
        let start_pass = |board: &mut Board| {
            board.wake(subject.clone(), Why::default(), true);
            board.next().unwrap().2
        };
        let unit = start_pass(&mut board);
        board.finish(subject.clone(), unit, Finished { waiting: Some(3), ..Finished::default() });
        start_pass(&mut board);
        board.allow_deletions();
        assert!(board.is_pruning());
    }
}
