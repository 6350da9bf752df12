//! A subject's objects: those of its last render, and earlier ones that stand in for any that are refused.

use witgate_reconcile::{Desired, Holding, Outcome, Pass, Problem, Reason, Record};

use crate::budget::Amount;

#[derive(Default)]
pub(crate) struct Output {
    current: Holding,
    /// Objects as they were last written, where the current render differs or lacks them.
    earlier: Vec<Desired>,
    standby: Holding,
}

/// Whether the API server will not take an object as it is rendered now.
pub(crate) fn is_refusal(problem: &Problem) -> bool {
    use Reason::{Forbidden, Immutable, Invalid, MissingKind, Refused};
    matches!(problem.reason, Forbidden | Immutable | Invalid | MissingKind | Refused)
}

pub(crate) fn was_written(desired: &Desired, records: &[Record]) -> bool {
    records.iter().any(|record| record.key == desired.key && record.has_applied(desired))
}

/// What it takes to hold `desired`, beside the `records` that have not been pruned yet.
pub(crate) fn amount(desired: &[Desired], records: &[Record]) -> Amount {
    let unpruned = records.iter().filter(|record| desired.iter().all(|own| own.key != record.key)).count();
    Amount { objects: desired.len() + unpruned, bytes: desired.iter().map(Desired::size).sum() }
}

impl Output {
    pub(crate) fn desired(&self) -> &[Desired] {
        self.current.desired()
    }

    pub(crate) fn desire(&mut self, pass: Pass, desired: Vec<Desired>) {
        self.remember(self.current.desired().to_vec());
        self.current.desire(pass, desired);
    }

    /// Offers objects of an earlier render. Only those that are live in that form are used.
    pub(crate) fn remember(&mut self, mut earlier: Vec<Desired>) {
        earlier.retain(|own| !self.earlier.contains(own));
        self.earlier.append(&mut earlier);
    }

    pub(crate) fn forget_failures(&mut self) {
        self.current.retry_now();
    }

    /// A refused update must not switch off the repair of what it was to replace.
    pub(crate) async fn settle(&mut self, pass: Pass<'_>) -> Outcome {
        let mut outcome = self.current.settle(pass).await;
        if outcome.problems.is_empty() {
            (self.earlier, self.standby) = Default::default();
            return outcome;
        }
        let records = pass.inventory.records(&pass.holder.subject);
        self.earlier.retain(|own| was_written(own, &records) && !self.current.desired().contains(own));
        if !self.earlier.is_empty() && outcome.problems.iter().any(is_refusal) {
            self.standby.desire(pass, self.earlier.clone());
            self.standby.settle(pass).await.again.into_iter().for_each(|due| outcome.retry_at(due));
        }
        outcome
    }
}
