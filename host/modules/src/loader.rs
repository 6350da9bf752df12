//! Compiles each revision once for its owner.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use weak_table::WeakValueHashMap;
use witgate_api::{model::Owner, resources::ModuleRevision};
use witgate_evaluate::Evaluator;
use witgate_limits::{Breach, Limit, Limits};
use witgate_sandbox::Component;

use crate::ModuleError;

/// How long a component that nothing uses, or a refusal, is kept. A policy usually follows its module at once, and
/// many may name the same broken one.
const KEEP: Duration = Duration::from_secs(30);
/// Without this limit, all tenants would hold their bytes while they wait to compile after a restart. Fewer than this
/// can compile at once, so the limit adds no wait.
const TENANTS_AT_ONCE: usize = 8;

pub(crate) struct Loader {
    pub(crate) evaluator: Evaluator,
    owners: Mutex<HashMap<Owner, Loads>>,
    tenants_turns: Semaphore,
}

#[derive(Default)]
struct Loads {
    turn: Arc<tokio::sync::Mutex<()>>,
    recent: HashMap<ModuleRevision, (Instant, Result<Arc<Component>, ModuleError>)>,
    in_use: WeakValueHashMap<ModuleRevision, Weak<Component>>,
}

impl Loads {
    /// A module that compresses well may be a thousand times its stored size once it is loaded.
    fn make_room(&mut self, new: &Component, limits: &Limits) -> Result<(), Breach> {
        let fits = |loads: &Self| {
            let loaded = loads.in_use.values().map(|component| component.code_size());
            loaded.sum::<usize>() + new.code_size() <= limits.namespace_code.0
        };
        if !fits(self) {
            self.recent.retain(|_, (_, compiled)| compiled.is_err());
        }
        if fits(self) { Ok(()) } else { Err(limits.breach(Limit::NamespaceCode)) }
    }
}

impl Loader {
    pub(crate) fn new(evaluator: Evaluator) -> Self {
        Self { evaluator, owners: Mutex::default(), tenants_turns: Semaphore::new(TENANTS_AT_ONCE) }
    }

    /// Unless the chunks are known to be `complete`, `bytes` are fetched even if the component is already loaded. A
    /// revision that could not be loaded after a restart must not become the last good one.
    pub(crate) async fn load(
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
        let compiled = match self.evaluator.compile(owner, bytes).await.map_err(ModuleError::from) {
            Err(error) if error.is_transient() => return Err(error),
            compiled => compiled,
        };
        let mut owners = self.owners.lock();
        let loads = owners.entry(owner.clone()).or_default();
        if let Ok(component) = &compiled {
            if *owner != Owner::Cluster {
                loads.make_room(component, self.evaluator.limits()).map_err(ModuleError::NamespaceFull)?;
            }
            loads.in_use.insert(revision.clone(), component.clone());
        }
        loads.recent.insert(revision.clone(), (Instant::now(), compiled.clone()));
        compiled
    }

    fn known(&self, owner: &Owner, revision: &ModuleRevision) -> Option<Result<Arc<Component>, ModuleError>> {
        let owners = self.owners.lock();
        let loads = owners.get(owner)?;
        loads.in_use.get(revision).map(Ok).or_else(|| Some(loads.recent.get(revision)?.1.clone()))
    }

    /// Runs for ever, and drops what is no longer needed.
    pub(crate) async fn sweep(&self) {
        loop {
            tokio::time::sleep(KEEP / 4).await;
            self.owners.lock().retain(|_, loads| {
                loads.recent.retain(|_, (loaded, _)| loaded.elapsed() < KEEP);
                loads.in_use.remove_expired();
                Arc::strong_count(&loads.turn) > 1 || !loads.recent.is_empty() || !loads.in_use.is_empty()
            });
        }
    }
}
