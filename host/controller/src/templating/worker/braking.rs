//! Decides when the deletions that subjects wait for go ahead.

use serde_json::json;
use tokio::time::Instant;
use witgate_api::resources::ACKNOWLEDGE_PRUNE;
use witgate_reconcile::{Digester, PendingDeletions, Problem, Reason};

use super::{Worker, reporting::GATHER};

impl Worker {
    /// Judges all waiting deletions together, once every subject has had its say. Gives the time to come back at, if
    /// nothing else would bring it back.
    pub(super) fn brake(&mut self) -> Option<Instant> {
        let limit = self.working().filter(|_| self.board.is_swept())?.template().upkeep.prune_limit;
        if self.board.waiting.is_empty() {
            self.waiting_since = None;
            if self.is_idle() && self.board.unknown.is_empty() {
                self.head.brake.release();
                // A deletion may come up later, when a handover falls through.
                if self.board.with_objects > 0 || self.inventory.objects() == 0 {
                    self.head.brake.forget_edit();
                }
                self.reporting.is_stale |= self.reporting.held.take().is_some();
            }
            return None;
        }
        let since = *self.waiting_since.get_or_insert_with(Instant::now);
        if !(self.is_idle() || since.elapsed() > GATHER) {
            return None;
        }
        // A revision that renders for nobody is no ground for believing its selectors either.
        if !self.head.proven && self.board.failed > 0 && self.board.failed == self.board.selected {
            self.board.hold_deletions();
        } else {
            let last = self.board.last_dropped.unwrap_or(since);
            let delay = self.context.activity.delay(&self.definition.id, since, last);
            if delay.is_some() && self.reporting.held.is_none() {
                return delay;
            }
            self.judge_deletions(limit);
        }
        self.waiting_since = None;
        None
    }

    fn judge_deletions(&mut self, limit: Option<u32>) {
        let (objects, subjects) =
            (self.board.waiting.values().sum(), self.board.waiting.values().filter(|count| **count > 0).count());
        let pending = PendingDeletions {
            objects,
            subjects,
            listed: self.inventory.objects(),
            leaves_nothing: self.board.with_objects == 0,
        };
        let digest = Digester::default().digest(json!([self.head.uid, self.head.brake.round()])).to_string();
        let token = format!("prune-{}", &digest[..8]);
        let held = if self.head.brake.allows(pending, limit, self.definition.acknowledges(&token), Instant::now()) {
            self.board.allow_deletions();
            None
        } else {
            self.board.hold_deletions();
            let id = &self.definition.id;
            let namespace = id.namespace.as_ref().map(|namespace| format!(" -n {namespace}")).unwrap_or_default();
            let what = if self.inventory.has_fields() { "lose their fields" } else { "be deleted" };
            let message = format!(
                "{objects} objects would {what}, which `witgate diff` lists; undo the change, or go ahead with: \
                 kubectl annotate --overwrite {} {}{namespace} {ACKNOWLEDGE_PRUNE}={token}",
                id.kind.to_lowercase(),
                id.name,
            );
            Some(Problem::new(Reason::PruneHeld, message))
        };
        self.reporting.is_stale |= self.reporting.held != held;
        self.reporting.held = held;
    }
}
