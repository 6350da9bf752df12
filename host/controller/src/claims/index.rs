//! The keys that the stored objects hold for one revision of a policy, worked out from watches of its kinds.

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use kube::api::ApiResource;
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use witgate_api::model::{Owner, READER};
use witgate_cluster::{Account, Backoff, Catalog, RawObject, Subscription, Target, WatchError, WatchEvent, explain};
use witgate_evaluate::{CLAIMS_BATCH, LoadedPolicy, WorldError};
use witgate_limits::{Limit, Limits};
use witgate_lookups::{MemoryPool, MemoryUse};
use witgate_reconcile::Endpoint;
use witgate_semantics::{
    claims::{Claim, ClaimIndex, Claimant},
    names::group_kind,
};

use crate::{
    Services,
    audit::fetch::{Object, Reader},
    changes::ChangeQueue,
};

/// The bytes of objects that may wait for the cluster's policy, and for a tenant's. Others are read again in their turn.
const QUEUED_BYTES: (usize, usize) = (32 << 20, 1 << 20);
/// What an object or a claim costs in the index, besides its text.
const OVERHEAD: usize = 400;
/// A watch that does not deliver a change that is known to exist within this time is given up for a new list.
const OVERDUE: Duration = Duration::from_secs(2);
/// Longer than any reservation lasts.
const REMEMBER_DELETED: Duration = Duration::from_secs(120);

pub(super) struct HolderIndex {
    services: Services,
    reader: Account,
    policy: Weak<LoadedPolicy>,
    owner: Owner,
    state: Mutex<State>,
    /// Sent after each change of the state.
    progress: watch::Sender<()>,
    list_again: Notify,
}

pub(super) struct State {
    pub(super) claims: ClaimIndex,
    pub(super) clash_version: u64,
    /// By `group/Kind`. None until the cluster's kinds are known.
    kinds: Option<BTreeMap<String, KindState>>,
    objects: HashMap<Claimant, Stored>,
    deleted: HashSet<String>,
    deleted_in_order: VecDeque<(Instant, String)>,
    is_working: bool,
    /// None for the cluster's policy, whose objects all count whatever their number.
    memory: Option<MemoryUse>,
    /// How many objects did not fit.
    overflowed: usize,
}

struct KindState {
    resource: Arc<ApiResource>,
    /// When the last complete list was asked for, or why the watch is broken. None while a list is awaited.
    listed: Option<Result<Instant, WatchError>>,
    list_began: Instant,
    lists: u32,
    /// Every change up to this version is in the index.
    reached: u64,
    /// The newest version of an object, which every other replica's watch will show too.
    newest: u64,
}

struct Stored {
    uid: String,
    version: u64,
    listed: u32,
    /// Its part of the memory. None if it did not fit.
    bytes: Option<usize>,
}

#[derive(Default)]
struct Queued {
    events: Vec<(Arc<ApiResource>, Event)>,
    bytes: usize,
}

enum Event {
    /// `json` is None for an object that did not fit the queue, and for a deleted one.
    Object {
        holder: Claimant,
        uid: String,
        version: u64,
        json: Option<Arc<RawObject>>,
        is_deleted: bool,
    },
    Other(WatchEvent),
}

impl HolderIndex {
    pub(super) fn new(services: Services, policy: &Arc<LoadedPolicy>, memory: &MemoryPool) -> Self {
        let owner = policy.id().owner();
        let state = State {
            claims: ClaimIndex::default(),
            clash_version: 0,
            kinds: None,
            objects: HashMap::new(),
            deleted: HashSet::new(),
            deleted_in_order: VecDeque::new(),
            is_working: false,
            memory: (owner != Owner::Cluster).then(|| memory.open(&owner)),
            overflowed: 0,
        };
        Self {
            reader: services.cluster.as_service_account(&services.namespace, READER),
            services,
            policy: Arc::downgrade(policy),
            owner,
            state: Mutex::new(state),
            progress: watch::Sender::new(()),
            list_again: Notify::new(),
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    async fn until<T>(&self, check: impl Fn(&State) -> Option<T>) -> T {
        let mut progress = self.progress.subscribe();
        loop {
            if let Some(value) = check(&self.lock()) {
                return value;
            }
            // The sender lives as long as `self`.
            let _ = progress.changed().await;
        }
    }

    /// Waits until every kind is listed, or one has failed.
    pub(super) async fn first_list(&self) {
        self.until(|state| (state.is_listed() || state.errors().next().is_some()).then_some(())).await;
    }

    /// Waits until every kind is listed, through an outage too.
    pub(super) async fn current(&self) -> Result<(), WorldError> {
        let limits = self.services.evaluator.limits();
        let refusal = |state: &State| state.problem(limits).map(|problem| Err(WorldError::Refused(problem)));
        self.until(|state| refusal(state).or(state.is_listed().then_some(Ok(())))).await
    }

    pub(super) fn problem(&self) -> Option<String> {
        self.lock().problem(self.services.evaluator.limits())
    }

    /// Waits for a change that the API server is known to have stored.
    pub(super) async fn catch_up(&self, has_arrived: impl Fn(&State) -> bool) -> Result<(), WorldError> {
        let began = Instant::now();
        let is_over = |state: &State| (has_arrived(state) || state.is_listed_since(began)).then_some(());
        while timeout(OVERDUE, self.until(is_over)).await.is_err() {
            self.current().await?;
            let state = self.lock();
            if !state.is_working && is_over(&state).is_none() {
                self.list_again.notify_one();
            }
        }
        self.current().await
    }

    /// Waits until the index shows `holder` at least as the API server has it now.
    pub(super) async fn confirm(&self, holder: &Claimant) -> Result<(), WorldError> {
        let kind = group_kind(&holder.group, &holder.kind);
        let Some(resource) = self.lock().kind(&kind).map(|kind| kind.resource.clone()) else { return Ok(()) };
        let known = self.lock().objects.get(holder).map(|stored| stored.uid.clone());
        let namespace = Some(holder.namespace.as_str()).filter(|name| !name.is_empty());
        let found = Endpoint::new(self.reader.client(), &resource, namespace, &holder.name).get().await;
        match found.map_err(|error| WorldError::Unavailable(explain(&error)))? {
            Some(object) => {
                let version = object["metadata"]["resourceVersion"].as_str().unwrap_or_default();
                self.catch_up(|state| state.has_reached(&kind, version)).await
            }
            None if known.is_none() => Ok(()),
            None => self.catch_up(|state| state.objects.get(holder).map(|stored| &stored.uid) != known.as_ref()).await,
        }
    }

    /// Runs until it is dropped.
    pub(super) async fn run(self: Arc<Self>) {
        let mut catalog = self.services.catalog.clone();
        let kinds_in = |catalog: &Option<Arc<Catalog>>| catalog.as_deref().and_then(|catalog| self.kinds_in(catalog));
        loop {
            let kinds = kinds_in(&catalog.borrow_and_update());
            let queue = Arc::<ChangeQueue<Queued>>::default();
            self.lock().begin(kinds.as_deref());
            self.progress.send_replace(());
            let _watches: Vec<_> = kinds.iter().flatten().map(|kind| self.watch(kind, queue.clone())).collect();
            loop {
                tokio::select! {
                    () = queue.changed() => self.take_in(queue.take().events).await,
                    () = self.list_again.notified() => break,
                    Ok(()) = catalog.changed() => {
                        if kinds_in(&catalog.borrow_and_update()) != kinds {
                            break;
                        }
                    }
                }
            }
        }
    }

    /// A tenant's policy learns nothing of a kind that it may not judge.
    fn kinds_in(&self, catalog: &Catalog) -> Option<Vec<Arc<ApiResource>>> {
        let (policy, rules) = (self.policy.upgrade()?, self.services.options.tenant_rules());
        let served = catalog.kinds().iter().filter(|kind| kind.supports("list")).map(|kind| &kind.resource);
        let visible = served.filter(|resource| {
            let is_allowed =
                || rules.kinds.iter().any(|allowed| allowed.covers(&resource.api.group, &resource.api.kind));
            self.owner == Owner::Cluster || resource.namespaced && is_allowed()
        });
        let claimed = visible.filter(|resource| policy.claims_for(&resource.api.group, &resource.api.kind));
        Some(claimed.map(|resource| Arc::new(resource.api.clone())).collect())
    }

    fn watch(&self, kind: &Arc<ApiResource>, queue: Arc<ChangeQueue<Queued>>) -> Subscription {
        let (namespace, room) = match &self.owner {
            Owner::Cluster => (None, QUEUED_BYTES.0),
            Owner::Tenant(namespace) => (Some(namespace.as_str()), QUEUED_BYTES.1),
        };
        let (target, kind) = (Target { is_for_verdicts: true, ..Target::new(kind, namespace) }, kind.clone());
        Subscription::of_all(&self.reader, target, move |event| {
            queue.add(|queued| {
                let (WatchEvent::Listed(object) | WatchEvent::Put(object) | WatchEvent::Deleted(object)) = event else {
                    return queued.events.push((kind.clone(), Event::Other(event.clone())));
                };
                let [namespace, name, uid] = [&object.metadata.namespace, &object.metadata.name, &object.metadata.uid]
                    .map(|text| text.clone().unwrap_or_default());
                let holder = Claimant { namespace, name, kind: kind.kind.clone(), group: kind.group.clone() };
                let is_deleted = matches!(event, WatchEvent::Deleted(_));
                let size = object.json.get().len();
                let json = (!is_deleted && queued.bytes + size <= room).then(|| object.clone());
                queued.bytes += if json.is_some() { size } else { 0 };
                queued
                    .events
                    .push((kind.clone(), Event::Object { holder, uid, version: object.revision(), json, is_deleted }));
            });
        })
    }

    async fn take_in(&self, events: Vec<(Arc<ApiResource>, Event)>) {
        self.lock().is_working = true;
        let mut last = HashMap::new();
        for (position, (_, event)) in events.iter().enumerate() {
            if let Event::Object { holder, .. } = event {
                last.insert(holder, position);
            }
        }
        // Of an object that changed several times, only the last state is worked out.
        let mut due = Vec::new();
        for (position, (kind, event)) in events.iter().enumerate() {
            if let Event::Object { holder, version, json, is_deleted: false, .. } = event
                && last[holder] == position
                && !self
                    .lock()
                    .objects
                    .get(holder)
                    .is_some_and(|stored| stored.version == *version && *version > 0 && stored.bytes.is_some())
            {
                due.push((position, &**kind, holder, json.as_deref()));
            }
        }
        let mut claims = HashMap::new();
        for batch in due.chunks(CLAIMS_BATCH) {
            claims.extend(batch.iter().map(|(position, ..)| *position).zip(self.claims_of(batch).await));
        }
        let mut state = self.lock();
        for (position, (kind, event)) in events.iter().enumerate() {
            state.apply(&group_kind(&kind.group, &kind.kind), event, claims.remove(&position).flatten());
        }
        state.is_working = false;
        drop(state);
        self.progress.send_replace(());
    }

    /// None for an object that is gone or that the policy fails on, which keeps the keys that it had.
    async fn claims_of(
        &self,
        batch: &[(usize, &ApiResource, &Claimant, Option<&RawObject>)],
    ) -> Vec<Option<Vec<Claim>>> {
        let mut objects = Vec::new();
        for (_, kind, holder, json) in batch {
            objects.push(match json {
                Some(object) => Some(Object::new(object.json.get(), kind).json),
                None => self.read(kind, holder).await,
            });
        }
        let mut claims = vec![None; batch.len()];
        let mut backoff = Backoff::default();
        while let Some(policy) = self.policy.upgrade() {
            let waiting = objects.iter().enumerate().filter_map(|(position, json)| Some((position, json.as_deref()?)));
            let (positions, texts): (Vec<_>, Vec<_>) = waiting.unzip();
            for (position, result) in
                positions.into_iter().zip(self.services.evaluator.claims_of_stored(&policy, &texts).await)
            {
                if !result.as_ref().is_err_and(witgate_evaluate::Failure::is_transient) {
                    objects[position] = None;
                    claims[position] = result.ok();
                }
            }
            if objects.iter().all(Option::is_none) {
                break;
            }
            drop(policy);
            sleep(backoff.pause()).await;
        }
        claims
    }

    /// The answer may be newer than the event that is being taken in. The events in between then follow.
    async fn read(&self, kind: &ApiResource, holder: &Claimant) -> Option<String> {
        let reader = Reader { client: &self.reader.client(), kind };
        let namespace = Some(holder.namespace.as_str()).filter(|name| !name.is_empty());
        let mut backoff = Backoff::default();
        loop {
            match reader.get(namespace, &holder.name).await {
                Ok(found) => return found.map(|object| object.json),
                Err(_) => sleep(backoff.pause()).await,
            }
        }
    }
}

impl State {
    fn kinds(&self) -> impl Iterator<Item = (&String, &KindState)> {
        self.kinds.iter().flatten()
    }

    fn kind(&self, kind: &str) -> Option<&KindState> {
        self.kinds.as_ref()?.get(kind)
    }

    fn is_listed(&self) -> bool {
        self.kinds.is_some() && self.kinds().all(|(_, kind)| matches!(kind.listed, Some(Ok(_))))
    }

    fn is_listed_since(&self, time: Instant) -> bool {
        self.kinds.is_some() && self.kinds().all(|(_, kind)| matches!(kind.listed, Some(Ok(began)) if began >= time))
    }

    fn errors(&self) -> impl Iterator<Item = &WatchError> {
        self.kinds().filter_map(|(_, kind)| kind.listed.as_ref()?.as_ref().err())
    }

    fn problem(&self, limits: &Limits) -> Option<String> {
        if self.overflowed > 0 {
            return Some(format!("the index of the stored objects' keys {}", limits.breach(Limit::LookupCache)));
        }
        let error = self.errors().find(|error| error.refusal.is_some())?;
        Some(format!("the stored objects' keys are not known: {error}; add the kind to the chart's readRules"))
    }

    /// A kind that this revision does not follow has nothing to wait for.
    pub(super) fn has_reached(&self, kind: &str, version: &str) -> bool {
        self.kind(kind).is_none_or(|kind| kind.reached >= version.parse().unwrap_or_default())
    }

    /// What another replica must have reached to know all that this index knows.
    pub(super) fn versions(&self) -> impl Iterator<Item = (String, String)> {
        self.kinds().map(|(name, kind)| (name.clone(), kind.newest.to_string()))
    }

    /// Whether the index shows the end of a request that replaces `version` of an object. The API server stores a
    /// request only on top of that version, so any later one has settled it.
    pub(super) fn has_settled(&self, holder: &Claimant, uid: &str, version: &str) -> bool {
        let is_later = |stored: &Stored| stored.uid == uid && stored.version > version.parse().unwrap_or_default();
        self.deleted.contains(uid) || self.objects.get(holder).is_some_and(is_later)
    }

    fn begin(&mut self, kinds: Option<&[Arc<ApiResource>]>) {
        let mut before = self.kinds.take().unwrap_or_default();
        let state = |resource: &Arc<ApiResource>| {
            let name = group_kind(&resource.group, &resource.kind);
            let (lists, newest) = before.remove(&name).map_or((0, 0), |kind| (kind.lists, kind.newest));
            let (resource, list_began) = (resource.clone(), Instant::now());
            (name, KindState { resource, listed: None, list_began, lists, reached: 0, newest })
        };
        self.kinds = kinds.map(|kinds| kinds.iter().map(state).collect());
        for kind in before.keys() {
            self.remove_unlisted(kind, None);
        }
    }

    fn apply(&mut self, name: &str, event: &Event, claims: Option<Vec<Claim>>) {
        let Some(kind) = self.kinds.as_mut().and_then(|kinds| kinds.get_mut(name)) else { return };
        let lists = kind.lists;
        match event {
            Event::Object { holder, uid, version, is_deleted, .. } => {
                kind.newest = kind.newest.max(*version);
                if kind.listed.is_some() {
                    kind.reached = kind.reached.max(*version);
                }
                if *is_deleted {
                    self.remove(holder);
                    self.note_deleted(uid.clone());
                } else {
                    self.put(
                        holder,
                        Stored { uid: uid.clone(), version: *version, listed: lists, bytes: None },
                        claims,
                    );
                }
            }
            Event::Other(WatchEvent::ListEnded(revision)) => {
                kind.listed = Some(Ok(kind.list_began));
                // Versions start again after etcd has been restored.
                kind.newest = kind.newest.min(*revision);
                kind.reached = *revision;
                self.remove_unlisted(name, Some(lists));
            }
            Event::Other(WatchEvent::Failed(error)) => kind.listed = Some(Err(error.clone())),
            Event::Other(_) => {
                kind.listed = None;
                kind.lists = lists.wrapping_add(1);
            }
        }
    }

    fn remove_unlisted(&mut self, kind: &str, list: Option<u32>) {
        let is_unlisted = |(holder, stored): &(&Claimant, &Stored)| {
            Some(stored.listed) != list && group_kind(&holder.group, &holder.kind) == kind
        };
        let unlisted =
            self.objects.iter().filter(is_unlisted).map(|(holder, stored)| (holder.clone(), stored.uid.clone()));
        for (holder, uid) in unlisted.collect::<Vec<_>>() {
            self.remove(&holder);
            self.note_deleted(uid);
        }
    }

    /// Without `claims`, the object keeps those that it has.
    fn put(&mut self, holder: &Claimant, mut stored: Stored, claims: Option<Vec<Claim>>) {
        let old = self.forget(holder);
        let replaced = old.map(|old| old.uid).filter(|uid| *uid != stored.uid);
        let kept = || if replaced.is_some() { Vec::new() } else { self.claims.held_by(holder).to_vec() };
        let mut claims = claims.unwrap_or_else(kept);
        let text_of = |claim: &Claim| {
            [&claim.key].into_iter().chain(&claim.parent).chain(&claim.shared_by).map(String::len).sum::<usize>()
        };
        let bytes = OVERHEAD + claims.iter().map(|claim| OVERHEAD + 2 * text_of(claim)).sum::<usize>();
        if self.memory.as_mut().is_none_or(|memory| memory.take(bytes)) {
            stored.bytes = Some(bytes);
        } else {
            self.overflowed += 1;
            claims = Vec::new();
        }
        self.objects.insert(holder.clone(), stored);
        self.set_claims(holder, claims);
        if let Some(uid) = replaced {
            self.note_deleted(uid);
        }
    }

    fn remove(&mut self, holder: &Claimant) {
        self.forget(holder);
        self.set_claims(holder, Vec::new());
    }

    fn forget(&mut self, holder: &Claimant) -> Option<Stored> {
        let stored = self.objects.remove(holder)?;
        match (stored.bytes, &mut self.memory) {
            (None, _) => self.overflowed -= 1,
            (Some(bytes), Some(memory)) => memory.give_back(bytes),
            (Some(_), None) => {}
        }
        Some(stored)
    }

    fn set_claims(&mut self, holder: &Claimant, claims: Vec<Claim>) {
        let old = self.claims.held_by(holder);
        if old != claims {
            let has_clashes = [old, &claims].iter().any(|claims| !self.claims.clashes(holder, claims).is_empty());
            self.clash_version += u64::from(has_clashes);
            self.claims.put(holder, claims);
        }
    }

    fn note_deleted(&mut self, uid: String) {
        while let Some((_, old)) = self.deleted_in_order.pop_front_if(|(at, _)| at.elapsed() >= REMEMBER_DELETED) {
            self.deleted.remove(&old);
        }
        if !uid.is_empty() && self.deleted.insert(uid.clone()) {
            self.deleted_in_order.push_back((Instant::now(), uid));
        }
    }
}
