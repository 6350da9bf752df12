//! All lookups of one kind by one ServiceAccount: which watch serves each, and the requests that no watch can spare.

use std::{
    collections::HashMap,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};
use weak_table::WeakValueHashMap;
use witgate_api::model::Owner;
use witgate_cluster::{Account, Resource, Target, WatchError};
use witgate_evaluate::{Found, Freshness, Lookup, WorldError};
use witgate_limits::Limits;

use crate::{
    MemoryPool,
    fetch::{self, Fetched},
    store::{Listener, Scope},
    view::View,
    writes::RecentWrites,
};

/// With this many namespaces watched one by one, the next lookup watches all, so few lookups hold few objects.
const NAMESPACE_WATCHES: usize = 4;
/// A watch that nobody has read or listens to for this long is ended.
const IDLE_WATCH: Duration = Duration::from_secs(300);
/// How long a refused watch is not tried again: for a policy, which works without it, and for a template.
const POLICY_PAUSE: Duration = Duration::from_secs(60);
const TEMPLATE_PAUSE: Duration = Duration::from_secs(1);

/// What all of one owner's lookups share.
pub(crate) struct OwnerShare {
    pub(crate) owner: Owner,
    pub(crate) requests: Semaphore,
    /// For the watches that its policies start. A template's are not counted, since it cannot work without them.
    pub(crate) watches: Arc<Semaphore>,
    pub(crate) of_names: MemoryPool,
    pub(crate) of_objects: MemoryPool,
    pub(crate) limits: Limits,
}

pub(crate) struct KindReader {
    share: Arc<OwnerShare>,
    account: Account,
    resource: Resource,
    writes: Arc<Mutex<RecentWrites>>,
    views: Mutex<Views>,
    requests: Mutex<WeakValueHashMap<Lookup, Weak<Request>>>,
}

#[derive(Default)]
struct Views {
    open: HashMap<Scope, (Arc<View>, Option<OwnedSemaphorePermit>)>,
    refused: HashMap<Scope, (Instant, WatchError)>,
    last_lookup: Option<Instant>,
}

/// A request that all who can take its answer wait for.
#[derive(Default)]
struct Request {
    /// Unset while it waits for its turn.
    began: OnceLock<Instant>,
    answer: OnceCell<Result<Fetched, WorldError>>,
}

/// Keeps a lookup's watch running, and its listener informed, until it is dropped.
pub struct FollowedLookup {
    pub(crate) reader: Arc<KindReader>,
    pub(crate) view: Arc<View>,
    pub(crate) lookup: Lookup,
    number: u64,
}

impl Drop for FollowedLookup {
    fn drop(&mut self) {
        // The listener is dropped outside the lock.
        let _listener = self.view.store.lock().stop_listening(&self.lookup, self.number);
    }
}

impl KindReader {
    pub(crate) fn new(
        share: Arc<OwnerShare>,
        account: Account,
        resource: Resource,
        writes: Arc<Mutex<RecentWrites>>,
    ) -> Self {
        Self { share, account, resource, writes, views: Mutex::default(), requests: Mutex::default() }
    }

    /// For a policy. The second lookup of the kind starts a watch, and nobody waits for its list.
    pub(crate) async fn look_up(&self, lookup: &Lookup, freshness: Freshness) -> Result<Found, WorldError> {
        let may_start =
            freshness == Freshness::Watched && self.views.lock().last_lookup.replace(Instant::now()).is_some();
        let permit = || may_start.then(|| self.share.watches.clone().try_acquire_owned().ok().map(Some)).flatten();
        let Ok(view) = self.view(lookup, Instant::now(), POLICY_PAUSE, permit) else {
            return self.fetch(lookup, freshness.or_since(Instant::now())).await.map(|(_, fetched)| fetched.found);
        };
        let is_awaiting = || {
            let (writes, store) = (self.writes.lock(), view.store.lock());
            writes.within(lookup).any(|write| store.awaits(write, lookup))
        };
        let freshness = if freshness == Freshness::Watched && is_awaiting() { Freshness::now() } else { freshness };
        self.read(&view, lookup, freshness).await
    }

    /// For a template. An account with narrower rights gets a narrower watch.
    pub(crate) async fn follow(
        self: Arc<Self>,
        lookup: &Lookup,
        listener: Listener,
    ) -> Result<FollowedLookup, Option<WatchError>> {
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        let began = Instant::now();
        loop {
            let view = self.view(lookup, began, TEMPLATE_PAUSE, || Some(None))?;
            let number = NUMBERS.fetch_add(1, Relaxed);
            // Before the state is read, so that a refusal cannot fall between the two.
            view.store.lock().listen(lookup, number, listener.clone());
            let followed = FollowedLookup { reader: self.clone(), view, lookup: lookup.clone(), number };
            match followed.view.state.synced().await {
                Ok(()) => return Ok(followed),
                Err(error) if error.refusal.is_some() => {}
                Err(error) => return Err(Some(error)),
            }
        }
    }

    /// The watch for `lookup`, or the last refusal. A new one is started if `permit` gives anything.
    fn view(
        &self,
        lookup: &Lookup,
        began: Instant,
        pause: Duration,
        permit: impl Fn() -> Option<Option<OwnedSemaphorePermit>>,
    ) -> Result<Arc<View>, Option<WatchError>> {
        let home = if let Owner::Tenant(home) = &self.share.owner { Some(home.clone()) } else { None };
        let widest = (home.filter(|_| self.resource.namespaced), None);
        let of_namespace = (lookup.namespace.clone(), None);
        let mut views = self.views.lock();
        let mut refusal = None;
        for scope in [&widest, &of_namespace, &(lookup.namespace.clone(), lookup.name.clone())] {
            if let Some((view, _)) = views.open.get(scope) {
                let Some(error) = view.state.refusal() else {
                    *view.used.lock() = Instant::now();
                    return Ok(view.clone());
                };
                views.open.remove(scope);
                views.refused.insert(scope.clone(), (Instant::now(), error));
            }
            if let Some((_, error)) = views.refused.get(scope).filter(|(at, _)| began.duration_since(*at) < pause) {
                refusal = Some(error.clone());
                continue;
            }
            let stays_narrow = views.open.contains_key(&of_namespace) || views.open.len() < NAMESPACE_WATCHES;
            if *scope == widest && widest != of_namespace && stays_narrow {
                continue;
            }
            let Some(permit) = permit() else { continue };
            let view = Arc::new(self.open(scope));
            views.open.insert(scope.clone(), (view.clone(), permit));
            return Ok(view);
        }
        Err(refusal)
    }

    fn open(&self, (namespace, name): &Scope) -> View {
        let OwnerShare { owner, of_names, of_objects, .. } = &*self.share;
        let kind = &self.resource.api;
        // No Secret is held that nobody has read.
        let metadata_only = kind.group.is_empty() && kind.kind == "Secret";
        let target = Target {
            name: name.clone(),
            metadata_only,
            is_for_verdicts: true,
            ..Target::new(kind, namespace.as_deref())
        };
        View::open(&self.account, target, of_names.open(owner), of_objects.open(owner))
    }

    pub(crate) async fn read(&self, view: &View, lookup: &Lookup, freshness: Freshness) -> Result<Found, WorldError> {
        let is_trusted = view.store.lock().is_trusted();
        let is_trusted = freshness == Freshness::Watched && is_trusted && view.allows(&self.account, lookup).await;
        let since = {
            let mut store = view.store.lock();
            if is_trusted && store.is_trusted() {
                if let Some(mut found) = store.answer(lookup, self.share.limits.lookup_size.0) {
                    found.is_from_watch = true;
                    return Ok(found);
                }
                store.unchanged_since(lookup)
            } else {
                let since = freshness.or_since(Instant::now());
                if let Some(found) = store.fetched_since(lookup, since) {
                    return Ok(found);
                }
                since.max(store.unchanged_since(lookup))
            }
        };
        let asked = Instant::now();
        let answer = Box::pin(self.fetch(lookup, since)).await;
        let mut store = view.store.lock();
        if let Ok((began, fetched)) = &answer {
            store.save(lookup, *began, fetched);
        }
        store.release(lookup);
        let (began, Fetched { mut found, .. }) = answer?;
        found.is_from_watch = is_trusted && began < asked;
        Ok(found)
    }

    /// The API server's answer to a request that began at `since` or later, and when it began.
    async fn fetch(&self, lookup: &Lookup, since: Instant) -> Result<(Instant, Fetched), WorldError> {
        let request = {
            let mut requests = self.requests.lock();
            let joined = requests.get(lookup).filter(|request| request.began.get().is_none_or(|began| *began >= since));
            joined.unwrap_or_else(|| {
                let request = Arc::<Request>::default();
                requests.insert(lookup.clone(), request.clone());
                request
            })
        };
        let send = || async {
            let _turn = self.share.requests.acquire().await;
            request.began.get_or_init(Instant::now);
            fetch::objects(&self.account.client(), &self.resource, lookup, &self.share.limits).await
        };
        let fetched = request.answer.get_or_init(send).await.clone()?;
        Ok((request.began.get().copied().unwrap_or(since), fetched))
    }

    /// Ends the watches that nobody reads. Says whether anything is left.
    pub(crate) fn drop_idle(&self) -> bool {
        let mut views = self.views.lock();
        let Views { open, refused, last_lookup } = &mut *views;
        refused.retain(|_, (at, _)| at.elapsed() < POLICY_PAUSE);
        open.retain(|scope, (view, _)| {
            if let Some(error) = view.state.refusal() {
                refused.insert(scope.clone(), (Instant::now(), error));
                return false;
            }
            let has_listeners = view.store.lock().drop_idle();
            let is_for_policies = last_lookup.is_some() && view.used.lock().elapsed() < IDLE_WATCH;
            has_listeners || is_for_policies || Arc::strong_count(view) > 1
        });
        self.writes.lock().drop_old();
        last_lookup.take_if(|last| last.elapsed() >= IDLE_WATCH);
        !open.is_empty() || last_lookup.is_some()
    }
}
