//! Fair turns on the threads that run guests.
//!
//! Each owner has a few turns of its own and a bounded queue for them, so its backlog is its own. Among an owner's
//! policies, those that cannot deny and those that have been slow have turns apart, so neither delays the others.
//! Running calls are threads, which the kernel shares out.
//! The cluster's policies judge every namespace, so there each namespace first waits in a queue of its own.

use std::{
    collections::VecDeque,
    num::NonZero,
    sync::{Arc, OnceLock, Weak},
    time::Instant,
};

use parking_lot::{Condvar, Mutex};
use tokio::{
    runtime::{Builder, Runtime},
    sync::{OwnedSemaphorePermit, Semaphore},
};
use weak_table::WeakValueHashMap;
use witgate_api::model::Owner;
use witgate_limits::{Limit, Limits};

use crate::{Failure, guest::Guest};

/// Each has its own turns, so that none delays another. The more urgent come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Work {
    /// Policies that can deny a request.
    Admission,
    SlowAdmission,
    /// Policies that only warn or record.
    Advisory,
    SlowAdvisory,
    /// The lookups of advisory policies, which leave half of the owner's requests to the API server to the policies
    /// that can deny.
    AdvisoryLookup,
    /// Loading sources, rendering and audit.
    Background,
    /// With little time and memory, so that the turn soon passes on.
    BriefCompilation,
    Compilation,
}

impl Work {
    /// The same work for a guest that may have been slow.
    pub(crate) fn of(self, guest: &Guest) -> Self {
        match self {
            Self::Admission if guest.is_slow() => Self::SlowAdmission,
            Self::Advisory if guest.is_slow() => Self::SlowAdvisory,
            other => other,
        }
    }

    pub(crate) fn is_slow(self) -> bool {
        matches!(self, Self::SlowAdmission | Self::SlowAdvisory)
    }

    fn is_advisory(self) -> bool {
        matches!(self, Self::Advisory | Self::SlowAdvisory)
    }

    /// Whether an admission request waits for it.
    fn is_of_request(self) -> bool {
        self <= Self::SlowAdvisory
    }

    /// The position, in [`ALL_TENANTS`], of the turns that all tenants share for it.
    fn pool(self) -> usize {
        match self {
            Self::Admission | Self::SlowAdmission => 0,
            Self::Advisory | Self::AdvisoryLookup => 1,
            Self::SlowAdvisory => 2,
            Self::Background => 3,
            Self::BriefCompilation => 4,
            Self::Compilation => 5,
        }
    }
}

const ALL_TENANTS: [usize; 6] = [32, 16, 2, 8, 2, 1];
const CLUSTER_QUEUE_FACTOR: usize = 16;

/// With a namespace, the queue in which its requests wait to join the owner's.
type QueueKey = (Work, Owner, Option<String>);

pub(crate) struct Scheduler {
    limits: Limits,
    cores: usize,
    stack_size: usize,
    /// Only its pool of blocking threads is used.
    threads: OnceLock<Result<Runtime, String>>,
    queues: Mutex<WeakValueHashMap<QueueKey, Weak<Semaphore>>>,
    /// By [`Work::pool`], the turns that all tenants share. They are given in order, and each tenant waits for few.
    all_tenants: [Arc<Semaphore>; ALL_TENANTS.len()],
    slots: Arc<Slots>,
}

/// The right to run one piece of work.
pub(crate) struct Turn<'a> {
    scheduler: &'a Scheduler,
    work: Work,
    owner: Owner,
    permits: (OwnedSemaphorePermit, Option<OwnedSemaphorePermit>),
}

impl Scheduler {
    pub(crate) fn new(limits: &Limits, stack_size: usize) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self {
            limits: limits.clone(),
            cores,
            stack_size,
            threads: OnceLock::new(),
            queues: Mutex::default(),
            all_tenants: ALL_TENANTS.map(|turns| Arc::new(Semaphore::new(turns))),
            slots: Arc::default(),
        }
    }

    fn width(&self, work: Work, owner: &Owner) -> usize {
        match (work, owner) {
            (Work::Admission | Work::SlowAdmission | Work::Advisory | Work::Background, Owner::Cluster) => {
                self.cores.clamp(2, 16)
            }
            (Work::SlowAdvisory, Owner::Cluster) => (self.cores / 4).clamp(1, 4),
            (Work::AdvisoryLookup, Owner::Cluster) => 32,
            (Work::AdvisoryLookup, Owner::Tenant(_)) => 4,
            (Work::Admission | Work::Advisory, Owner::Tenant(_)) => (self.cores / 2).clamp(1, 4),
            _ => 1,
        }
    }

    /// An owner's queue lives only while someone is in it.
    fn join_queue(&self, work: Work, owner: &Owner, home: Option<&str>) -> Result<Arc<Semaphore>, Failure> {
        let width = self.width(work, owner);
        let length = self.limits.queue * if *owner == Owner::Cluster { CLUSTER_QUEUE_FACTOR } else { 1 };
        let key = (work, owner.clone(), home.map(str::to_owned));
        let mut queues = self.queues.lock();
        let queue = queues.entry(key).or_insert_with(|| Arc::new(Semaphore::new(width)));
        if work.is_of_request() && Arc::strong_count(&queue) > width + length {
            return Err(self.limits.breach(Limit::Queue).into());
        }
        Ok(queue)
    }

    /// What bounds the lookups of `work` that are under way, besides the world's own bound.
    pub(crate) fn lookup_permits(&self, work: Work, owner: &Owner) -> Option<Arc<Semaphore>> {
        if work.is_advisory() { self.join_queue(Work::AdvisoryLookup, owner, None).ok() } else { None }
    }

    /// Runs `task` in a turn of `owner`'s, however long that takes to come.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: Work,
        owner: &Owner,
        task: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Failure> {
        self.turn(work, owner, None).await?.run(task).await
    }

    async fn turn(&self, work: Work, owner: &Owner, home: Option<&str>) -> Result<Turn<'_>, Failure> {
        let closed = |error: tokio::sync::AcquireError| Failure::Thread(error.to_string());
        let of_home = match (owner, home) {
            (Owner::Cluster, Some(_)) if work.is_of_request() => {
                Some(self.join_queue(work, owner, home)?.acquire_owned().await.map_err(closed)?)
            }
            _ => None,
        };
        let of_owner = self.join_queue(work, owner, None)?.acquire_owned().await.map_err(closed)?;
        let shared = match owner {
            Owner::Cluster => of_home,
            Owner::Tenant(_) => Some(self.all_tenants[work.pool()].clone().acquire_owned().await.map_err(closed)?),
        };
        Ok(Turn { scheduler: self, work, owner: owner.clone(), permits: (of_owner, shared) })
    }

    /// `home` is the namespace of the request.
    pub(crate) async fn turn_before(
        &self,
        deadline: Instant,
        work: Work,
        owner: &Owner,
        home: Option<&str>,
    ) -> Result<Turn<'_>, Failure> {
        let turn = tokio::time::timeout_at(deadline.into(), self.turn(work, owner, home)).await;
        turn.unwrap_or_else(|_| Err(self.limits.breach(Limit::RequestTime).into()))
    }

    fn threads(&self) -> Result<&Runtime, Failure> {
        let start = || Builder::new_current_thread().thread_name("guest").thread_stack_size(self.stack_size).build();
        let threads = self.threads.get_or_init(|| start().map_err(|error| error.to_string()));
        threads.as_ref().map_err(|cause| Failure::Thread(cause.clone()))
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        // Dropping a runtime would block, which async callers may not.
        if let Some(Ok(threads)) = self.threads.take() {
            threads.shutdown_background();
        }
    }
}

impl Turn<'_> {
    /// The turn lasts until `work` returns, even if the caller has stopped waiting.
    pub(crate) async fn run<T: Send + 'static>(self, work: impl FnOnce() -> T + Send + 'static) -> Result<T, Failure> {
        let Self { scheduler, work: kind_of_work, owner, permits } = self;
        let slots = scheduler.slots.clone();
        let task = scheduler.threads()?.spawn_blocking(move || {
            let _permits = permits;
            if owner == Owner::Cluster {
                return work();
            }
            let holder = Some(owner).filter(|_| !kind_of_work.is_advisory());
            let mut slot = None;
            let may_be_large = move |deadline| {
                slot = slot.take().or_else(|| slots.acquire(&holder, deadline));
                slot.is_some()
            };
            witgate_sandbox::with_growth_permission(may_be_large, work)
        });
        task.await.map_err(|error| Failure::Thread(error.to_string()))
    }
}

const SLOTS: usize = 4;

/// A tenant, or None for the policies of any tenant that cannot deny.
type Holder = Option<Owner>;

/// Bounds the memory of all tenants' running guests together.
///
/// Nearly every call is small, and runs at once. One that grows large first waits for one of a few slots, each of which
/// stands for the whole `memory` limit. So it never waits twice, and is late rather than failed for its neighbours.
#[derive(Default)]
struct Slots {
    state: Mutex<SlotState>,
    changed: Condvar,
}

#[derive(Default)]
struct SlotState {
    holders: Vec<Holder>,
    waiting: VecDeque<(u64, Holder)>,
    tickets: u64,
}

/// It is free again when this is dropped.
struct Slot {
    slots: Arc<Slots>,
    owner: Holder,
}

impl SlotState {
    /// The first in line, except that the last two slots are for tenants that have none, and for work that can deny.
    fn next(&self) -> Option<u64> {
        let most = |owner: &Holder| if owner.is_none() || self.holders.contains(owner) { SLOTS - 2 } else { SLOTS };
        self.waiting.iter().find(|(_, owner)| self.holders.len() < most(owner)).map(|(ticket, _)| *ticket)
    }
}

impl Slots {
    /// Blocks until a slot is free, or until `deadline`.
    fn acquire(self: &Arc<Self>, owner: &Holder, deadline: Instant) -> Option<Slot> {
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

    use futures::{FutureExt, poll};

    use super::*;

    #[tokio::test]
    async fn a_full_queue_refuses_its_own_tenant_alone() {
        let scheduler = Scheduler::new(&Limits { queue: 2, ..Limits::default() }, 1 << 20);
        let (noisy, quiet) = (Owner::Tenant("noisy".into()), Owner::Tenant("quiet".into()));
        let mut running = Vec::new();
        for _ in 0..scheduler.width(Work::Admission, &noisy) {
            running.push(scheduler.turn(Work::Admission, &noisy, None).await.unwrap());
        }
        let mut waiting = [(); 2].map(|()| scheduler.turn(Work::Admission, &noisy, None).boxed());
        for waiter in &mut waiting {
            assert!(poll!(waiter).is_pending());
        }
        let refusal = scheduler.turn(Work::Admission, &noisy, None).await.err().unwrap();
        assert_eq!(refusal.to_string(), "exceeded the queue limit of 2");
        for (work, owner) in [(Work::Admission, &quiet), (Work::Admission, &Owner::Cluster), (Work::Background, &noisy)]
        {
            assert_eq!(scheduler.turn(work, owner, None).await.unwrap().run(|| 7).await, Ok(7));
        }
        running.pop();
        assert!(poll!(&mut waiting[0]).is_ready());
    }

    #[tokio::test]
    async fn a_namespace_that_floods_the_clusters_policies_waits_behind_itself_alone() {
        let scheduler = Scheduler::new(&Limits { queue: 2, ..Limits::default() }, 1 << 20);
        let cluster = Owner::Cluster;
        let turn = |home| scheduler.turn(Work::Admission, &cluster, Some(home)).boxed();
        let mut running = Vec::new();
        for _ in 0..scheduler.width(Work::Admission, &cluster) {
            running.push(turn("noisy").await.unwrap());
        }
        let mut waiting: Vec<_> = (0..2 * CLUSTER_QUEUE_FACTOR).map(|_| turn("noisy")).collect();
        for waiter in &mut waiting {
            assert!(poll!(waiter).is_pending());
        }
        assert_eq!(turn("noisy").await.err().unwrap().to_string(), "exceeded the queue limit of 2");
        let mut quiet = turn("quiet");
        assert!(poll!(&mut quiet).is_pending());
        running.pop();
        assert!(poll!(&mut waiting[0]).is_pending());
        assert!(matches!(poll!(&mut quiet), std::task::Poll::Ready(Ok(_))));
    }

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
