use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use kube::Client;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use witgate_api::{model::Owner, resources::ModuleRevision};
use witgate_evaluate::Evaluator;
use witgate_limits::{Breach, Limit, Limits};
use witgate_sandbox::Component;

use crate::{ModuleError, Package, Store};

/// How long a component that nothing uses, or a refusal, is kept. A policy usually follows its module at once, and
/// many may name the same broken one.
const KEEP: Duration = Duration::from_secs(30);
/// After a restart, all tenants would otherwise hold their bytes while they wait to compile. It is more than compile
/// at once, so it adds no wait.
const TENANTS_AT_ONCE: usize = 8;

/// Fetches and compiles each revision once for its owner.
pub(crate) struct Loader {
    client: Client,
    evaluator: Evaluator,
    owners: Mutex<HashMap<Owner, Loads>>,
    tenants_turns: Semaphore,
}

#[derive(Default)]
struct Loads {
    turn: Arc<tokio::sync::Mutex<()>>,
    recent: HashMap<ModuleRevision, (Instant, Result<Arc<Component>, ModuleError>)>,
    in_use: HashMap<ModuleRevision, Weak<Component>>,
}

impl Loads {
    /// A module that compresses well may be a thousand times its stored size once it is loaded.
    fn make_room(&mut self, new: &Component, limits: &Limits) -> Result<(), Breach> {
        let fits = |loads: &Self| {
            let loaded = loads.in_use.values().filter_map(Weak::upgrade).map(|component| component.code_size());
            loaded.sum::<usize>() + new.code_size() <= limits.namespace_code.0
        };
        if !fits(self) {
            self.recent.retain(|_, (_, outcome)| outcome.is_err());
        }
        if fits(self) { Ok(()) } else { Err(limits.breach(Limit::NamespaceCode)) }
    }
}

impl Loader {
    pub(crate) fn new(client: Client, evaluator: Evaluator) -> Self {
        Self { client, evaluator, owners: Mutex::default(), tenants_turns: Semaphore::new(TENANTS_AT_ONCE) }
    }

    /// Unless the chunks are known to be `complete`, they are fetched even if the component is at hand. A revision that
    /// could not be loaded after a restart must not become the last good one.
    pub(crate) async fn load(
        &self,
        owner: &Owner,
        revision: &ModuleRevision,
        complete: bool,
    ) -> Result<Arc<Component>, ModuleError> {
        let store = Store::new(self.client.clone(), owner.clone());
        self.load_from(owner, revision, complete, store.fetch(revision, self.evaluator.limits())).await
    }

    /// For what the owner has just pulled.
    pub(crate) async fn load_unstored(
        &self,
        owner: &Owner,
        package: Arc<Package>,
    ) -> Result<Arc<Component>, ModuleError> {
        let (revision, limits) = (package.revision().clone(), self.evaluator.limits().clone());
        let bytes = async {
            let unpacked = tokio::task::spawn_blocking(move || package.component(&limits)).await;
            unpacked.map_err(|error| ModuleError::Unavailable(error.to_string()))?
        };
        self.load_from(owner, &revision, true, bytes).await
    }

    async fn load_from(
        &self,
        owner: &Owner,
        revision: &ModuleRevision,
        complete: bool,
        bytes: impl Future<Output = Result<Vec<u8>, ModuleError>>,
    ) -> Result<Arc<Component>, ModuleError> {
        if complete && let Some(known) = self.known(owner, revision) {
            return known;
        }
        let turn = self.owners.lock().entry(owner.clone()).or_default().turn.clone();
        let _turn = turn.lock().await;
        if complete && let Some(known) = self.known(owner, revision) {
            return known;
        }
        let _shared_turn = if *owner == Owner::Cluster { None } else { self.tenants_turns.acquire().await.ok() };
        let bytes = bytes.await?;
        if let Some(known) = self.known(owner, revision) {
            return known;
        }
        let outcome = match self.evaluator.compile(owner, bytes).await {
            Err(error) if error.is_transient() => return Err(ModuleError::Unavailable(error.to_string())),
            outcome => outcome.map_err(|error| ModuleError::Refused(error.to_string())),
        };
        let mut owners = self.owners.lock();
        let loads = owners.entry(owner.clone()).or_default();
        if let (Owner::Tenant(_), Ok(component)) = (owner, &outcome) {
            loads.make_room(component, self.evaluator.limits()).map_err(ModuleError::NoRoom)?;
        }
        loads.in_use.extend(outcome.iter().map(|component| (revision.clone(), Arc::downgrade(component))));
        loads.recent.insert(revision.clone(), (Instant::now(), outcome.clone()));
        outcome
    }

    fn known(&self, owner: &Owner, revision: &ModuleRevision) -> Option<Result<Arc<Component>, ModuleError>> {
        let owners = self.owners.lock();
        let loads = owners.get(owner)?;
        let in_use = loads.in_use.get(revision).and_then(Weak::upgrade).map(Ok);
        in_use.or_else(|| Some(loads.recent.get(revision)?.1.clone()))
    }

    /// Lets go of what is no longer needed, for ever.
    pub(crate) async fn sweep(&self) {
        loop {
            tokio::time::sleep(KEEP / 4).await;
            self.owners.lock().retain(|_, loads| {
                loads.recent.retain(|_, (loaded, _)| loaded.elapsed() < KEEP);
                loads.in_use.retain(|_, component| component.strong_count() > 0);
                Arc::strong_count(&loads.turn) > 1 || !loads.recent.is_empty() || !loads.in_use.is_empty()
            });
        }
    }
}
