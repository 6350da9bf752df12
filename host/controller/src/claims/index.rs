//! The keys that the stored objects hold for one revision of a policy, worked out from watches of its kinds.

use std::{
    collections::HashMap,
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
use witgate_cluster::{
    Account, Backoff, Catalog, RawObject, Subscription, Target, WatchEvent, explain, is_missing_kind,
};
use witgate_evaluate::{CLAIMS_BATCH, LoadedPolicy, WorldError};
use witgate_lookups::MemoryPool;
use witgate_reconcile::Endpoint;
use witgate_semantics::{
    claims::{Claim, Claimant},
    names::group_kind,
};

use super::holders::{Event, Holders};
use crate::{
    Services,
    audit::fetch::{Object, Reader},
    changes::ChangeQueue,
};

/// The bytes of objects that may wait for the cluster's policy, and for a tenant's. Others are read again in their turn.
const QUEUED_BYTES: (usize, usize) = (32 << 20, 1 << 20);
/// A watch that does not deliver a change that is known to exist within this time is given up for a new list.
const OVERDUE: Duration = Duration::from_secs(2);

pub(super) struct HolderIndex {
    services: Services,
    reader: Account,
    policy: Weak<LoadedPolicy>,
    owner: Owner,
    state: Mutex<Holders>,
    /// Sent after each change of the state.
    progress: watch::Sender<()>,
    list_again: Notify,
}

#[derive(Default)]
struct Queued {
    events: Vec<(Arc<ApiResource>, Event)>,
    bytes: usize,
}

impl HolderIndex {
    pub(super) fn new(services: Services, policy: &Arc<LoadedPolicy>, memory: &MemoryPool) -> Self {
        let owner = policy.id().owner();
        let state = Holders::new((owner != Owner::Cluster).then(|| memory.open(&owner)));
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

    pub(super) fn lock(&self) -> MutexGuard<'_, Holders> {
        self.state.lock()
    }

    async fn until<T>(&self, check: impl Fn(&Holders) -> Option<T>) -> T {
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
        let refusal = |state: &Holders| state.problem(limits).map(|problem| Err(WorldError::Refused(problem)));
        self.until(|state| refusal(state).or(state.is_listed().then_some(Ok(())))).await
    }

    pub(super) fn problem(&self) -> Option<String> {
        self.lock().problem(self.services.evaluator.limits())
    }

    /// Waits for a change that the API server is known to have stored.
    pub(super) async fn catch_up(&self, has_arrived: impl Fn(&Holders) -> bool) -> Result<(), WorldError> {
        let began = Instant::now();
        let is_over = |state: &Holders| (has_arrived(state) || state.is_listed_since(began)).then_some(());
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
        let Some(resource) = self.lock().resource(&kind) else { return Ok(()) };
        let known = self.lock().uid_of(holder).map(str::to_owned);
        let namespace = Some(holder.namespace.as_str()).filter(|name| !name.is_empty());
        let found = Endpoint::new(self.reader.client(), &resource, namespace, &holder.name).get().await;
        // Its CRD may be gone, or have another scope by now.
        let found = found.or_else(|error| if is_missing_kind(&error) { Ok(None) } else { Err(error) });
        match found.map_err(|error| WorldError::Unavailable(explain(&error)))? {
            Some(object) => {
                let version = object["metadata"]["resourceVersion"].as_str().unwrap_or_default();
                self.catch_up(|state| state.has_reached(&kind, version)).await
            }
            None if known.is_none() => Ok(()),
            None => self.catch_up(|state| state.uid_of(holder) != known.as_deref()).await,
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
                && !self.lock().has(holder, *version)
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
