//! What registries have answered, for each owner, and the turns in which they are asked.
//!
//! A cluster policy is asked about every tenant's images. So turns and memory are divided by the namespace that a
//! lookup is made for, and a step is joined only once it has its turn: nobody waits in another namespace's queue.

use std::{
    any::Any,
    collections::HashMap,
    hash::{Hash, Hasher},
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use witgate_api::model::Owner;
use witgate_limits::{Limit, Limits};
use witgate_lookups::{MemoryPool, MemoryUse};

use crate::oci::OciError;

/// Also how old an answer may be and still confirm a denial, so a controller that retries cannot flood a registry.
pub(super) const FAILURE_LIFE: Duration = Duration::from_secs(2);
/// The shortest life of an answer that came so slowly that the request which asked for it has probably failed.
const SLOW_ANSWER_LIFE: Duration = Duration::from_secs(120);
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// What an entry costs besides its value.
const OVERHEAD: usize = 512;

type Key = [u8; 32];
type AnyValue = Arc<dyn Any + Send + Sync>;
type Outcome = Result<AnyValue, OciError>;
type Fetch = BoxFuture<'static, Result<Kept<AnyValue>, OciError>>;
type Pending = Shared<BoxFuture<'static, Outcome>>;

#[derive(Clone)]
pub(super) struct Asker {
    pub(super) owner: Owner,
    /// That of the request or the subject. It is empty for a cluster-scoped one.
    pub(super) namespace: String,
    /// Whether what may have changed must be asked again.
    pub(super) is_confirming: bool,
}

/// Something to fetch or to compute.
pub(super) struct Step {
    key: Key,
    queue: Queue,
    pub(super) may_change: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Queue {
    Registry(String),
    Cpu,
    /// Lookups that may outlast their requests.
    Unattended,
}

impl Step {
    /// `what` is all that the result depends on.
    pub(super) fn at(host: &str, what: impl Hash) -> Self {
        Self { queue: Queue::Registry(host.to_owned()), ..Self::on_cpu(what) }
    }

    pub(super) fn on_cpu(what: impl Hash) -> Self {
        let mut hasher = KeyHasher(Sha256::new());
        what.hash(&mut hasher);
        Self { key: hasher.0.finalize().into(), queue: Queue::Cpu, may_change: false }
    }
}

/// A key is a digest, so it is small and holds no password.
struct KeyHasher(Sha256);

impl Hasher for KeyHasher {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        self.0.clone().finalize().iter().fold(0, |all, byte| all << 8 | u64::from(*byte))
    }
}

/// A step's result, with the memory that it holds.
pub(super) struct Kept<T> {
    value: T,
    bytes: usize,
    life: Duration,
}

impl<T> Kept<T> {
    pub(super) fn new(value: T, bytes: usize, life: Duration) -> Self {
        Self { value, bytes, life }
    }
}

pub(super) struct Cache {
    limits: Limits,
    /// A step that takes this long has outlasted the lookup that began it.
    patience: Duration,
    memory: MemoryPool,
    state: Mutex<State>,
}

struct State {
    owners: HashMap<Owner, Entries>,
    pending: HashMap<(Owner, Key), Pending>,
    turns: HashMap<(Owner, String, Queue), (Arc<Turns>, Instant)>,
    swept: Instant,
}

struct Turns {
    permits: Arc<Semaphore>,
    /// Whether the last step timed out. Lookups then wait only briefly, or audit would wait in full for each image.
    is_silent: AtomicBool,
}

impl Cache {
    pub(super) fn new(limits: &Limits, patience: Duration) -> Self {
        let state =
            State { owners: HashMap::new(), pending: HashMap::new(), turns: HashMap::new(), swept: Instant::now() };
        Self { limits: limits.clone(), patience, memory: MemoryPool::new(limits), state: state.into() }
    }

    pub(super) fn permit_to_go_on(&self, asker: &Asker) -> Option<OwnedSemaphorePermit> {
        self.state.lock().turns(asker, Queue::Unattended).permits.clone().try_acquire_owned().ok()
    }

    /// Once `fetch` has its turn, it goes on even if the caller gives up.
    pub(super) async fn get<T: Send + Sync + 'static>(
        self: &Arc<Self>,
        asker: &Asker,
        step: Step,
        fetch: impl Future<Output = Result<Kept<T>, OciError>> + Send + 'static,
    ) -> Result<Arc<T>, OciError> {
        let cached = self.state.lock().cached(asker, &step);
        let outcome = match cached {
            Some(outcome) => outcome,
            None => {
                let erase = |Kept { value, bytes, life }| Kept::new(Arc::new(value) as AnyValue, bytes, life);
                Box::pin(self.join_or_begin(asker, step, fetch.map(move |kept| kept.map(erase)).boxed())).await
            }
        };
        outcome?.downcast().map_err(|_| OciError::Invalid("two steps of a lookup have the same key".to_owned()))
    }

    async fn join_or_begin(self: &Arc<Self>, asker: &Asker, step: Step, fetch: Fetch) -> Outcome {
        let id = (asker.owner.clone(), step.key);
        let (turns, joined) = {
            let mut state = self.state.lock();
            (state.turns(asker, step.queue.clone()), state.pending.get(&id).cloned())
        };
        let is_silent = turns.is_silent.load(Relaxed);
        let silent = || OciError::Unavailable("the registry does not answer".to_owned());
        let pending = match joined {
            Some(pending) => pending,
            None => {
                let permits = turns.permits.clone();
                let permit =
                    if is_silent { permits.try_acquire_owned().ok() } else { permits.acquire_owned().await.ok() };
                let permit = permit.ok_or_else(silent)?;
                let mut state = self.state.lock();
                if let Some(outcome) = state.cached(asker, &step) {
                    return outcome;
                }
                let begin = || {
                    let task = tokio::spawn(self.clone().run(asker.clone(), step.key, fetch, turns, permit));
                    task.map(|joined| joined.unwrap_or_else(|error| Err(OciError::Unavailable(error.to_string()))))
                        .boxed()
                        .shared()
                };
                state.pending.entry(id).or_insert_with(begin).clone()
            }
        };
        if is_silent { timeout(self.patience / 6, pending).await.map_err(|_| silent())? } else { pending.await }
    }

    async fn run(
        self: Arc<Self>,
        asker: Asker,
        key: Key,
        fetch: Fetch,
        turns: Arc<Turns>,
        _permit: OwnedSemaphorePermit,
    ) -> Outcome {
        let began = Instant::now();
        let fetched = match timeout(self.limits.pull_time, AssertUnwindSafe(fetch).catch_unwind()).await {
            Ok(Ok(fetched)) => fetched,
            Ok(Err(_)) => Err(OciError::Unavailable("the lookup stopped at a fault in witgate".to_owned())),
            Err(_) => Err(OciError::Unavailable(format!("the lookup {}", self.limits.breach(Limit::PullTime)))),
        };
        let took = began.elapsed();
        turns.is_silent.store(took >= self.patience && matches!(fetched, Err(OciError::Unavailable(_))), Relaxed);
        let (outcome, bytes, life) = match fetched {
            Ok(Kept { value, bytes, life }) if took >= self.patience / 2 => {
                (Ok(value), bytes, life.max(SLOW_ANSWER_LIFE))
            }
            Ok(Kept { value, bytes, life }) => (Ok(value), bytes, life),
            Err(error) => (Err(error), 0, FAILURE_LIFE),
        };
        let Asker { owner, namespace, .. } = asker;
        let entry = Entry { outcome: outcome.clone(), bytes: OVERHEAD + bytes, ended: Instant::now(), life, namespace };
        let mut state = self.state.lock();
        state.sweep();
        state.pending.remove(&(owner.clone(), key));
        let open = |owner: &Owner| Entries { all: HashMap::new(), memory: self.memory.open(owner) };
        state.owners.entry(owner).or_insert_with_key(open).insert(key, entry);
        outcome
    }
}

impl State {
    fn cached(&self, asker: &Asker, step: &Step) -> Option<Outcome> {
        let entry = self.owners.get(&asker.owner)?.all.get(&step.key)?;
        let life = if asker.is_confirming && step.may_change { FAILURE_LIFE } else { entry.life };
        (entry.ended.elapsed() < life).then(|| entry.outcome.clone())
    }

    fn turns(&mut self, asker: &Asker, queue: Queue) -> Arc<Turns> {
        let permits = match queue {
            Queue::Registry(_) => 8,
            Queue::Cpu => 1,
            Queue::Unattended => 64,
        };
        let new = || Turns { permits: Arc::new(Semaphore::new(permits)), is_silent: AtomicBool::new(false) };
        let id = (asker.owner.clone(), asker.namespace.clone(), queue);
        let (turns, used) = self.turns.entry(id).or_insert_with(|| (Arc::new(new()), Instant::now()));
        *used = Instant::now();
        turns.clone()
    }

    fn sweep(&mut self) {
        if self.swept.elapsed() < SWEEP_INTERVAL {
            return;
        }
        self.swept = Instant::now();
        self.turns
            .retain(|_, (turns, used)| Arc::strong_count(&turns.permits) > 1 || used.elapsed() < 2 * SWEEP_INTERVAL);
        self.owners.retain(|_, entries| {
            entries.remove(|entry| entry.ended.elapsed() >= entry.life);
            !entries.all.is_empty()
        });
    }
}

/// One owner's, within its share of memory.
struct Entries {
    all: HashMap<Key, Entry>,
    memory: MemoryUse,
}

struct Entry {
    outcome: Outcome,
    bytes: usize,
    ended: Instant,
    life: Duration,
    /// For which it was fetched.
    namespace: String,
}

impl Entries {
    /// To make room, the namespace that holds the most loses the older half of its entries, and so on.
    fn insert(&mut self, key: Key, new: Entry) {
        if let Some(old) = self.all.remove(&key) {
            self.memory.give_back(old.bytes);
        }
        while !self.memory.take(new.bytes) {
            let mut held = HashMap::from([(new.namespace.as_str(), new.bytes)]);
            self.all.values().for_each(|entry| *held.entry(&entry.namespace).or_default() += entry.bytes);
            let Some((largest, _)) = held.into_iter().max_by_key(|(_, bytes)| *bytes) else { return };
            let largest = largest.to_owned();
            let mut times: Vec<_> =
                self.all.values().filter(|entry| entry.namespace == largest).map(|entry| entry.ended).collect();
            times.sort_unstable();
            let Some(&middle) = times.get(times.len().saturating_sub(1) / 2) else { return };
            self.remove(|entry| entry.namespace == largest && entry.ended <= middle);
        }
        self.all.insert(key, new);
    }

    fn remove(&mut self, is_unwanted: impl Fn(&Entry) -> bool) {
        let freed = self.all.extract_if(|_, entry| is_unwanted(entry)).map(|(_, entry)| entry.bytes).sum();
        self.memory.give_back(freed);
    }
}

#[cfg(test)]
mod tests;
