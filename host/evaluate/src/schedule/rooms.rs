//! Bounds the memory of all tenants' running guests together.
//!
//! Nearly every call is small, and runs at once. One that grows large first waits for one of a few rooms, each of which
//! stands for the whole `memory` limit. So it never waits twice, and is late rather than failed for its neighbours.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use parking_lot::{Condvar, Mutex};
use witgate_api::model::Owner;

const ROOMS: usize = 4;

/// A tenant, or None for the policies of any tenant that cannot deny.
type Occupant = Option<Owner>;

#[derive(Default)]
pub(super) struct Rooms {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    occupants: Vec<Occupant>,
    waiting: VecDeque<(u64, Occupant)>,
    tickets: u64,
}

/// It is free again when this is dropped.
pub(super) struct Room {
    rooms: Arc<Rooms>,
    owner: Occupant,
}

impl State {
    /// The first in line, except that the last two rooms are for tenants that have none, and for work that can deny.
    fn next(&self) -> Option<u64> {
        let most = |owner: &Occupant| if owner.is_none() || self.occupants.contains(owner) { ROOMS - 2 } else { ROOMS };
        self.waiting.iter().find(|(_, owner)| self.occupants.len() < most(owner)).map(|(ticket, _)| *ticket)
    }
}

impl Rooms {
    /// Blocks until there is one, or until `deadline`.
    pub(super) fn enter(self: &Arc<Self>, owner: &Occupant, deadline: Instant) -> Option<Room> {
        let mut state = self.state.lock();
        state.tickets += 1;
        let ticket = state.tickets;
        state.waiting.push_back((ticket, owner.clone()));
        self.changed.wait_while_until(&mut state, |state| state.next() != Some(ticket), deadline);
        let is_admitted = state.next() == Some(ticket);
        state.waiting.retain(|(own, _)| *own != ticket);
        state.occupants.extend(is_admitted.then(|| owner.clone()));
        self.changed.notify_all();
        is_admitted.then(|| Room { rooms: self.clone(), owner: owner.clone() })
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        let mut state = self.rooms.state.lock();
        if let Some(position) = state.occupants.iter().position(|owner| *owner == self.owner) {
            state.occupants.swap_remove(position);
        }
        self.rooms.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn one_tenant_leaves_rooms_to_others_and_a_waiter_gets_the_next_free_one() {
        let rooms = Arc::<Rooms>::default();
        let enter = |name: &str, wait| rooms.enter(&Some(Owner::Tenant(name.to_owned())), Instant::now() + wait);
        let mut held = ["hog", "hog", "hog", "b", "c", "d"].map(|name| enter(name, Duration::ZERO));
        assert_eq!(held.each_ref().map(Option::is_some), [true, true, false, true, true, false]);
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| enter("d", Duration::from_secs(600)).is_some());
            held[0] = None;
            assert!(waiter.join().unwrap());
        });
    }
}
