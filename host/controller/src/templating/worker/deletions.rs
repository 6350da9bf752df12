//! Decides when the deletions that subjects wait for go ahead.

use kube::ResourceExt;
use serde_json::json;
use tokio::time::Instant;
use witgate_api::resources::ACKNOWLEDGE_PRUNE;
use witgate_reconcile::{Digester, PendingDeletions, Problem, Reason};

use super::{Worker, reporting::GATHER};
use crate::templating::stored_state::StoredState;

impl Worker {
    /// Decides on all waiting deletions together, once every subject has had a pass. Gives the time of the next call, if
    /// no event would cause one.
    pub(super) fn decide_deletions(&mut self) -> Option<Instant> {
        let limit = self.working().filter(|_| self.queue.is_swept())?.template().upkeep.prune_limit;
        if self.queue.waiting.is_empty() {
            self.waiting_since = None;
            if self.is_idle() && self.queue.unknown.is_empty() {
                self.stored_state.prune_limiter.release();
                // A deletion may come up later, when a handover falls through.
                if self.queue.with_objects > 0 || self.inventory.objects() == 0 {
                    self.stored_state.prune_limiter.forget_edit();
                }
                self.reporting.is_stale |= self.reporting.held.take().is_some();
            }
            return None;
        }
        let since = *self.waiting_since.get_or_insert_with(Instant::now);
        if !(self.is_idle() || since.elapsed() > GATHER) {
            return None;
        }
        // If a revision fails for every subject, its selectors may be wrong too.
        if !self.stored_state.proven && self.queue.failed > 0 && self.queue.failed == self.queue.selected {
            self.queue.hold_deletions();
        } else {
            let last = self.queue.last_dropped.unwrap_or(since);
            let delay = self.context.activity.delay(&self.definition.id, since, last);
            if delay.is_some() && self.reporting.held.is_none() {
                return delay;
            }
            self.apply_prune_limit(limit);
        }
        self.waiting_since = None;
        None
    }

    fn apply_prune_limit(&mut self, limit: Option<u32>) {
        let objects = self.queue.waiting.values().sum();
        let pending = PendingDeletions {
            objects,
            subjects: self.queue.waiting.values().filter(|count| **count > 0).count(),
            listed: self.inventory.objects(),
            leaves_nothing: self.queue.with_objects == 0,
        };
        let StoredState { uid, prune_limiter, .. } = &mut self.stored_state;
        let digest = Digester::default().digest(json!([uid, prune_limiter.round])).to_string();
        let token = format!("prune-{}", &digest[..8]);
        let is_acknowledged = self.definition.object.annotations().get(ACKNOWLEDGE_PRUNE) == Some(&token);
        let held = if prune_limiter.allows(pending, limit, is_acknowledged, Instant::now()) {
            self.queue.allow_deletions();
            None
        } else {
            self.queue.hold_deletions();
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
