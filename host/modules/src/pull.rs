//! Turns `source.oci` into a revision in its owner's chunks, from where it loads as an uploaded module does.
//!
//! So a restart, a new replica or a change of parameters needs no registry, and no load ever waits for one.

mod fetch;

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use fetch::{Fetched, Fetcher, Order};
use parking_lot::Mutex;
use tokio::sync::watch;
use witgate_api::{
    model::{Artifact, Owner, Principal},
    resources::ModuleRevision,
};
use witgate_cluster::{explain, tasks};
use witgate_evaluate::Code;
use witgate_limits::Limits;
use witgate_lookups::ClusterWorld;

use crate::{
    ModuleError, ModuleKey, Modules,
    oci::{OciError, Registry},
    push::upload_chunks,
};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_RETRY: Duration = Duration::from_secs(60);
const SWEEP: Duration = Duration::from_secs(10);

type Outcome = Result<ModuleRevision, ModuleError>;

/// What pulling takes, and the pulls that something holds.
pub struct Puller {
    fetcher: Arc<Fetcher>,
    leader: watch::Receiver<bool>,
    /// By owner and receipt, so no owner ever gets what another has pulled.
    pulls: Mutex<HashMap<(Owner, String), Weak<Pull>>>,
    lost_chunk: watch::Sender<()>,
}

/// While it is held, the lease holder keeps its component in the owner's chunks, and retries until it is there.
/// [`Modules::subscribe`] tells of each change.
pub struct Pull {
    receipt: String,
    outcome: Arc<Mutex<Outcome>>,
    _task: tasks::Task,
}

impl Pull {
    /// [`ModuleError::Pulling`] until something is known.
    pub fn revision(&self) -> Outcome {
        self.outcome.lock().clone()
    }

    /// Stands for all that the pull was checked against. It is to be stored with the revision.
    pub fn receipt(&self) -> &str {
        &self.receipt
    }
}

impl Puller {
    pub fn new(registries: Vec<Registry>, world: ClusterWorld, limits: Limits, leader: watch::Receiver<bool>) -> Self {
        let fetcher = Arc::new(Fetcher::new(registries, world, limits));
        Self { fetcher, leader, pulls: Mutex::default(), lost_chunk: watch::Sender::default() }
    }

    pub(crate) fn chunk_lost(&self) {
        self.lost_chunk.send_replace(());
    }

    /// What has been pulled for an owner's specs, whether or not they have loaded.
    pub(crate) fn revisions(&self, owner: &Owner) -> Vec<ModuleRevision> {
        let pulls = self.pulls.lock();
        let own = pulls.iter().filter(|((holder, _), _)| holder == owner);
        own.filter_map(|(_, pull)| pull.upgrade()?.revision().ok()).collect()
    }

    pub(crate) async fn sweep(&self) {
        loop {
            tokio::time::sleep(SWEEP).await;
            self.pulls.lock().retain(|_, pull| pull.strong_count() > 0);
            self.fetcher.sweep();
        }
    }
}

impl Modules {
    /// Starts to pull, unless `earlier`, a receipt and its revision as the controller stored them, is still good.
    pub fn pull(
        &self,
        principal: &Principal,
        artifact: &Arc<Artifact>,
        earlier: Option<(&str, &ModuleRevision)>,
    ) -> Result<Arc<Pull>, ModuleError> {
        let order = self.puller().fetcher.order(principal, artifact).map_err(|error| failed(artifact, error))?;
        let earlier = earlier.filter(|(receipt, _)| *receipt == order.receipt).map(|(_, revision)| revision);
        let is_complete = earlier.is_some_and(|revision| self.catalog().is_complete(&principal.owner, revision));
        let mut pulls = self.puller().pulls.lock();
        let place = pulls.entry((principal.owner.clone(), order.receipt.clone())).or_default();
        let Some(pull) = place.upgrade() else {
            let outcome = Arc::new(Mutex::new(earlier.cloned().ok_or(ModuleError::Pulling)));
            let receipt = order.receipt.clone();
            let task = tasks::spawn("a pulled module", self.clone().keep(Arc::new(order), outcome.clone()));
            let pull = Arc::new(Pull { receipt, outcome, _task: task });
            *place = Arc::downgrade(&pull);
            return Ok(pull);
        };
        drop(pulls);
        // This is how the other replicas learn what the lease holder has pulled.
        if let (Some(revision), Err(error)) = (earlier, pull.revision())
            && (is_complete || error == ModuleError::Pulling || !*self.puller().leader.borrow())
        {
            *pull.outcome.lock() = Ok(revision.clone());
            self.announce(&key(&order));
        }
        Ok(pull)
    }

    /// The code that a spec would run, with nothing stored. The download goes on after `patience`, for a second try.
    pub async fn preview(
        &self,
        principal: &Principal,
        artifact: &Arc<Artifact>,
        patience: Duration,
    ) -> Result<Code, ModuleError> {
        let (puller, owner, deadline) = (self.puller(), &principal.owner, tokio::time::Instant::now() + patience);
        let order = puller.fetcher.order(principal, artifact).map_err(|error| failed(artifact, error))?;
        let held = puller.pulls.lock().get(&(owner.clone(), order.receipt.clone())).and_then(Weak::upgrade);
        let stored = held.and_then(|pull| pull.revision().ok());
        let loaded = match stored.filter(|revision| self.catalog().is_complete(owner, revision)) {
            Some(revision) => tokio::time::timeout_at(deadline, self.load(owner, &revision)).await,
            None => {
                let fetched = tokio::time::timeout_at(deadline, puller.fetcher.fetch_detached(Arc::new(order))).await;
                let late = |_| Err(OciError::Unavailable(format!("the download takes more than {patience:?}")));
                let package = fetched.unwrap_or_else(late).map_err(|error| failed(artifact, error))?.if_small();
                let package = package.ok_or(ModuleError::Pulling)?;
                tokio::time::timeout_at(deadline, self.loader().load_unstored(owner, package)).await
            }
        };
        loaded.map_err(|_| ModuleError::Unavailable("it is still being compiled".to_owned()))?.map(Code::Component)
    }

    async fn keep(self, order: Arc<Order>, outcome: Arc<Mutex<Outcome>>) {
        let (mut leader, mut lost_chunk) = (self.puller().leader.clone(), self.puller().lost_chunk.subscribe());
        let is_kept = || {
            let now = outcome.lock().clone();
            now.is_ok_and(|revision| self.catalog().is_complete(&order.principal.owner, &revision))
        };
        let mut delay = FIRST_RETRY;
        self.synced().await;
        // Another replica would otherwise only begin to compile when the spec is said to be in force.
        let is_new = *outcome.lock() == Err(ModuleError::Pulling);
        if is_new
            && !*leader.borrow()
            && let Ok(Some(package)) = Box::pin(self.puller().fetcher.fetch(&order)).await.map(Fetched::if_small)
        {
            // The lease holder reports what is wrong with it.
            let _ = Box::pin(self.loader().load_unstored(&order.principal.owner, package)).await;
        }
        while leader.wait_for(|leader| *leader).await.is_ok() {
            lost_chunk.mark_unchanged();
            if !is_kept() {
                // Boxed, since most of these tasks only ever wait.
                let stored = Box::pin(self.fetch_and_store(&order)).await;
                if stored.is_err() && is_kept() {
                    continue;
                }
                let before = std::mem::replace(&mut *outcome.lock(), stored.clone());
                if stored.is_ok() || stored != before {
                    let (owner, reason) =
                        (&order.principal.owner, stored.as_ref().map_or_else(ModuleError::reason, |_| "Pulled"));
                    tracing::info!(?owner, artifact = %order.artifact, reason, "asked a registry for a component");
                    self.announce(&key(&order));
                }
                // Also after a success, in case something keeps deleting the chunks.
                tokio::time::sleep(delay).await;
                delay = (delay * 2).min(SLOWEST_RETRY);
                // The digest fixes the size, and the limit changes only with a restart.
                let is_final = matches!(stored, Ok(_) | Err(ModuleError::Pull { cause: OciError::TooLarge(_), .. }));
                if !is_final {
                    continue;
                }
            }
            // The sender lives as long as `self`.
            let _ = lost_chunk.changed().await;
        }
    }

    async fn fetch_and_store(&self, order: &Order) -> Outcome {
        let fetched = self.puller().fetcher.fetch(order).await.map_err(|error| failed(&order.artifact, error))?;
        // The guard counts these towards the namespace's storage, as it does an upload.
        upload_chunks(&self.store(&order.principal.owner), &fetched.package, &|_| {}).await.map_err(|error| {
            let is_full = matches!(&error, kube::Error::Api(status) if status.message.contains("namespace-storage"));
            ModuleError::NotStored { is_full, cause: explain(&error) }
        })?;
        Ok(fetched.package.revision().clone())
    }
}

fn key(order: &Order) -> ModuleKey {
    ModuleKey { owner: order.principal.owner.clone(), name: order.artifact.digest.clone() }
}

fn failed(artifact: &Artifact, cause: OciError) -> ModuleError {
    ModuleError::Pull { repository: artifact.repository.to_string(), cause }
}
