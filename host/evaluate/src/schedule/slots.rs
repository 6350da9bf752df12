//! Bounds the memory of all tenants' running guests together.
//!
//! Nearly every call is small, and runs at once. One that grows large first waits for one of a few slots, each of which
//! stands for the whole `memory` limit. So it never waits twice, and is late rather than failed for its neighbours.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use parking_lot::{Condvar, Mutex};
use witgate_api::model::Owner;

const SLOTS: usize = 4;

/// A tenant, or None for the policies of any tenant that cannot deny.
type Holder = Option<Owner>;

#[derive(Default)]
pub(super) struct Slots {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    holders: Vec<Holder>,
    waiting: VecDeque<(u64, Holder)>,
    tickets: u64,
}

/// It is free again when this is dropped.
pub(super) struct Slot {
    slots: Arc<Slots>,
    owner: Holder,
}

impl State {
    /// The first in line, except that the last two slots are for tenants that have none, and for work that can deny.
    fn next(&self) -> Option<u64> {
        let most = |owner: &Holder| if owner.is_none() || self.holders.contains(owner) { SLOTS - 2 } else { SLOTS };
        self.waiting.iter().find(|(_, owner)| self.holders.len() < most(owner)).map(|(ticket, _)| *ticket)
    }
}

impl Slots {
    /// Blocks until a slot is free, or until `deadline`.
    pub(super) fn acquire(self: &Arc<Self>, owner: &Holder, deadline: Instant) -> Option<Slot> {
        let mut state = self.state.lock();
        state.tickets += 1;
        let ticket = state.tickets;
        state.waiting.push_back((ticket, owner.clone()));
        self.changed.wait_while_until(&mut state, |state| state.next() != Some(ticket), deadline);
        let is_admitted = state.next() == Some(ticket);
        state.waiting.retain(|(waiter, _)| *waiter != ticket);
        self.changed.notify_all();
        if !is_admitted {
            return None;
        }
        state.holders.push(owner.clone());
        Some(Slot { slots: self.clone(), owner: owner.clone() })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut state = self.slots.state.lock();
        if let Some(position) = state.holders.iter().position(|owner| *owner == self.owner) {
            state.holders.swap_remove(position);
        }
        self.slots.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn one_tenant_leaves_slots_to_others_and_a_waiter_gets_the_next_free_one() {
        let slots = Arc::<Slots>::default();
        let acquire = |name: &str, wait| slots.acquire(&Some(Owner::Tenant(name.to_owned())), Instant::now() + wait);
        let mut held = ["hog", "hog", "hog", "b", "c", "d"].map(|name| acquire(name, Duration::ZERO));
        assert_eq!(held.each_ref().map(Option::is_some), [true, true, false, true, true, false]);
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| acquire("d", Duration::from_secs(600)).is_some());
            held[0] = None;
            assert!(waiter.join().unwrap());
        });
    }
}
