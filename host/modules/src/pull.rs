//! Turns `source.oci` into a revision in its owner's chunks, from where it loads as an uploaded module does.
//!
//! So a restart, a new replica or a change of parameters needs no registry, and no load ever waits for one.

mod download;

use std::{collections::HashSet, sync::Arc, time::Duration};

pub(crate) use download::Downloader;
use download::{AllowedPull, Download};
use parking_lot::Mutex;
use witgate_api::{
    model::{Artifact, Owner, Principal},
    resources::ModuleRevision,
};
use witgate_cluster::{explain, tasks};
use witgate_evaluate::Code;
use witgate_limits::Limit;
use witgate_sandbox::Component;

use crate::{ModuleError, ModuleKey, Modules, Package, oci::OciError, push::upload_chunks};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_RETRY: Duration = Duration::from_secs(60);

type PullResult = Result<ModuleRevision, ModuleError>;

/// While it is held, the lease holder keeps its component in the owner's chunks, and retries until it is there.
/// [`Modules::subscribe`] tells of each change.
pub struct Pull {
    receipt: String,
    result: Arc<Mutex<PullResult>>,
    _task: tasks::Task,
}

impl Pull {
    /// [`ModuleError::Pulling`] until something is known.
    pub fn revision(&self) -> PullResult {
        self.result.lock().clone()
    }

    /// A digest of all that the pull was checked against. It is to be stored with the revision.
    pub fn receipt(&self) -> &str {
        &self.receipt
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
        let allowed = self.0.downloader.allow(principal, artifact).map_err(|error| failed(artifact, error))?;
        let earlier = earlier.filter(|(receipt, _)| *receipt == allowed.receipt).map(|(_, revision)| revision);
        let is_complete = earlier.is_some_and(|revision| self.cache().is_complete(&principal.owner, revision));
        let pull_key = (principal.owner.clone(), allowed.receipt.clone());
        let mut pulls = self.0.pulls.lock();
        let Some(pull) = pulls.get(&pull_key) else {
            let result = Arc::new(Mutex::new(earlier.cloned().ok_or(ModuleError::Pulling)));
            let receipt = allowed.receipt.clone();
            let task = tasks::spawn("a pulled module", self.clone().keep_stored(allowed, result.clone()));
            let pull = Arc::new(Pull { receipt, result, _task: task });
            pulls.insert(pull_key, pull.clone());
            return Ok(pull);
        };
        drop(pulls);
        // This is how the other replicas learn what the lease holder has pulled.
        if let (Some(revision), Err(error)) = (earlier, pull.revision())
            && (is_complete || error == ModuleError::Pulling || !self.is_leader())
        {
            *pull.result.lock() = Ok(revision.clone());
            self.announce(&key(&allowed));
        }
        Ok(pull)
    }

    /// The code that a spec would run, with nothing stored. The download goes on after `timeout`, for a second try.
    pub async fn preview(
        &self,
        principal: &Principal,
        artifact: &Arc<Artifact>,
        timeout: Duration,
    ) -> Result<Code, ModuleError> {
        let owner = &principal.owner;
        let deadline = tokio::time::Instant::now() + timeout;
        let allowed = self.0.downloader.allow(principal, artifact).map_err(|error| failed(artifact, error))?;
        let held = self.0.pulls.lock().get(&(owner.clone(), allowed.receipt.clone()));
        let stored = held.and_then(|pull| pull.revision().ok());
        let loaded = match stored.filter(|revision| self.cache().is_complete(owner, revision)) {
            Some(revision) => tokio::time::timeout_at(deadline, self.load(owner, &revision)).await,
            None => {
                let download = tokio::time::timeout_at(deadline, self.0.downloader.fetch_detached(allowed)).await;
                let late = |_| Err(OciError::Unavailable(format!("the download takes more than {timeout:?}")));
                let package = download.unwrap_or_else(late).map_err(|error| failed(artifact, error))?.if_small();
                let package = package.ok_or(ModuleError::Pulling)?;
                tokio::time::timeout_at(deadline, self.load_unstored(owner, package)).await
            }
        };
        loaded.map_err(|_| ModuleError::Unavailable("it is still being compiled".to_owned()))?.map(Code::Component)
    }

    /// The chunks that have been pulled for an owner's specs, whether or not those have loaded.
    pub(crate) fn pulled_chunks(&self, owner: &Owner) -> HashSet<String> {
        let pulls = self.0.pulls.lock();
        let of_owner = pulls.iter().filter(|((puller, _), _)| puller == owner);
        of_owner.filter_map(|(_, pull)| pull.revision().ok()).flat_map(|revision| revision.chunks).collect()
    }

    async fn load_unstored(&self, owner: &Owner, package: Arc<Package>) -> Result<Arc<Component>, ModuleError> {
        let revision = package.revision().clone();
        self.0.loader.load(owner, &revision, true, package.component(self.limits())).await
    }

    /// It does not use `while_leading`, because an upload that has begun goes on when the lease is lost.
    async fn keep_stored(self, allowed: AllowedPull, result: Arc<Mutex<PullResult>>) {
        let owner = &allowed.principal.owner;
        let mut leader = self.0.leader.clone();
        let mut lost_chunk = self.0.lost_chunk.subscribe();
        let is_stored = || {
            let now = result.lock().clone();
            now.is_ok_and(|revision| self.cache().is_complete(owner, &revision))
        };
        let mut delay = FIRST_RETRY;
        self.synced().await;
        // A replica without the lease compiles now. Otherwise it would only begin when the spec is said to be in force.
        let is_new = *result.lock() == Err(ModuleError::Pulling);
        if is_new
            && !self.is_leader()
            && let Ok(Some(package)) = Box::pin(self.0.downloader.fetch(&allowed)).await.map(Download::if_small)
        {
            // The lease holder reports what is wrong with it.
            let _ = Box::pin(self.load_unstored(owner, package)).await;
        }
        while leader.wait_for(|leader| *leader).await.is_ok() {
            lost_chunk.mark_unchanged();
            if !is_stored() {
                // Boxed, since most of these tasks only ever wait.
                let stored = Box::pin(self.fetch_and_store(&allowed)).await;
                if stored.is_err() && is_stored() {
                    continue;
                }
                let before = std::mem::replace(&mut *result.lock(), stored.clone());
                if stored.is_ok() || stored != before {
                    let reason = stored.as_ref().map_or_else(ModuleError::reason, |_| "Pulled");
                    tracing::info!(?owner, artifact = %allowed.artifact, reason, "asked a registry for a component");
                    self.announce(&key(&allowed));
                }
                // The pause also follows a success, in case something keeps deleting the chunks.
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

    async fn fetch_and_store(&self, allowed: &AllowedPull) -> PullResult {
        let download = self.0.downloader.fetch(allowed).await.map_err(|error| failed(&allowed.artifact, error))?;
        // The guard counts these towards the namespace's storage, as it does an upload.
        upload_chunks(&self.store(&allowed.principal.owner), &download.package, &|_| {}).await.map_err(|error| {
            // A webhook's refusal has no field for its cause, so only the limit's fixed name tells it from the others.
            let limit = Limit::NamespaceStorage.name();
            let is_full = matches!(&error, kube::Error::Api(status) if status.message.contains(limit));
            ModuleError::NotStored { is_full, cause: explain(&error) }
        })?;
        Ok(download.package.revision().clone())
    }
}

fn key(allowed: &AllowedPull) -> ModuleKey {
    ModuleKey { owner: allowed.principal.owner.clone(), name: allowed.artifact.digest.clone() }
}

fn failed(artifact: &Artifact, cause: OciError) -> ModuleError {
    ModuleError::Pull { repository: artifact.repository.to_string(), cause }
}
