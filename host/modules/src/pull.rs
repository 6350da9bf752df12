//! Turns `source.oci` into a revision in its owner's chunks, from where it loads as an uploaded module does.
//!
//! So a restart, a new replica or a change of parameters needs no registry, and no load ever waits for one.

use std::{
    collections::{HashMap, HashSet},
    io::{Read, Seek},
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::Secret;
use kube::{Api, core::Status};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit, Semaphore};
use witgate_api::{
    model::{Artifact, Owner, Principal, Reference},
    resources::ModuleRevision,
};
use witgate_cluster::{explain, names, tasks};
use witgate_evaluate::Code;
use witgate_limits::{Limit, Limits};
use witgate_lookups::ClusterWorld;
use witgate_sandbox::Component;

use crate::{
    ModuleError, ModuleKey, Modules, Package,
    oci::{self, Client, Credentials, OciError, Registry, RequiredSignatures, TrustedRoots},
    package::stored_size,
    push::upload_chunks,
};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_RETRY: Duration = Duration::from_secs(60);

type PullResult = Result<ModuleRevision, ModuleError>;

/// How long a download is kept. The guard's download is usually followed by the lease holder's at once.
const KEEP: Duration = Duration::from_secs(20);
/// More of a download than this waits on disk, so a slow one holds little memory.
const IN_MEMORY: usize = 1 << 20;
/// A tenant's larger component needs one of a few permits to be in memory. It takes the permit after its download.
const SMALL: usize = 8 << 20;
const PERMITS: usize = 2;
const SECRET_TIMEOUT: Duration = Duration::from_secs(30);

type Turn = Arc<tokio::sync::Mutex<Option<LastDownload>>>;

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
        let is_complete = earlier.is_some_and(|revision| self.is_complete(&principal.owner, revision));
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
        let loaded = match stored.filter(|revision| self.is_complete(owner, revision)) {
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
            now.is_ok_and(|revision| self.is_complete(owner, &revision))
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
            let is_full = matches!(&error, kube::Error::Api(status) if is_breach(status, Limit::NamespaceStorage));
            ModuleError::NotStored { is_full, cause: explain(&error) }
        })?;
        Ok(download.package.revision().clone())
    }
}

/// Whether the guard refused a write because of `limit`.
fn is_breach(refusal: &Status, limit: Limit) -> bool {
    let mut causes = refusal.details.iter().flat_map(|details| &details.causes);
    causes.any(|cause| cause.reason == witgate_limits::EXCEEDED && cause.field == limit.name())
}

fn key(allowed: &AllowedPull) -> ModuleKey {
    ModuleKey { owner: allowed.principal.owner.clone(), name: allowed.artifact.digest.clone() }
}

fn failed(artifact: &Artifact, cause: OciError) -> ModuleError {
    ModuleError::Pull { repository: artifact.repository.to_string(), cause }
}

/// Downloads for an owner: within the allow list, with that owner's credentials, and in that owner's turn.
pub(crate) struct Downloader {
    registries: Vec<Registry>,
    roots: TrustedRoots,
    world: ClusterWorld,
    limits: Limits,
    /// An owner has one download in progress from each registry, and shares its turns with nobody.
    turns: Mutex<HashMap<(Owner, String), Turn>>,
    permits: Arc<Semaphore>,
}

struct Download {
    package: Arc<Package>,
    permit: Option<OwnedSemaphorePermit>,
}

impl Download {
    /// The package, unless it needs a permit. A permit must not be held during a use that may take long.
    fn if_small(self) -> Option<Arc<Package>> {
        self.permit.is_none().then_some(self.package)
    }
}

/// A pull that the allow list admits.
struct AllowedPull {
    principal: Principal,
    artifact: Arc<Artifact>,
    receipt: String,
    reference: Reference,
    registry: Registry,
    required: RequiredSignatures,
}

struct LastDownload {
    receipt: String,
    credentials: Credentials,
    package: Arc<Package>,
    time: Instant,
}

impl Downloader {
    pub(crate) fn new(registries: Vec<Registry>, roots: TrustedRoots, world: ClusterWorld, limits: Limits) -> Self {
        Self { registries, roots, world, limits, turns: Mutex::default(), permits: Arc::new(Semaphore::new(PERMITS)) }
    }

    /// The longest prefix says how to connect. Every prefix that applies may ask for a signature.
    fn allow(&self, principal: &Principal, artifact: &Arc<Artifact>) -> Result<AllowedPull, OciError> {
        let (reference, mut required) = oci::to_pull(artifact, &self.roots)?;
        let registry = Registry::closest(&self.registries, &artifact.repository)?.clone();
        let entries = self.registries.iter().filter(|entry| entry.prefix.contains(&artifact.repository));
        required.signers.extend(entries.filter_map(|entry| entry.signers.clone()));
        let secret = artifact.pull_secret.as_ref().map(|name| (name, &principal.service_account));
        let terms = json!([artifact.to_string(), secret, required.terms()]);
        let receipt = witgate_sandbox::digest(terms.to_string().as_bytes());
        Ok(AllowedPull {
            principal: principal.clone(),
            artifact: artifact.clone(),
            receipt,
            reference,
            registry,
            required,
        })
    }

    async fn fetch(&self, pull: &AllowedPull) -> Result<Download, OciError> {
        self.download(pull, self.turn(pull).await).await
    }

    /// Once the download has its turn, it goes on even if the caller gives up.
    async fn fetch_detached(self: &Arc<Self>, pull: AllowedPull) -> Result<Download, OciError> {
        let turn = self.turn(&pull).await;
        let downloader = self.clone();
        tokio::spawn(async move { downloader.download(&pull, turn).await }).await.map_err(unavailable)?
    }

    async fn turn(&self, pull: &AllowedPull) -> OwnedMutexGuard<Option<LastDownload>> {
        let key = (pull.principal.owner.clone(), pull.artifact.repository.host().to_owned());
        let turn = self.turns.lock().entry(key).or_default().clone();
        turn.lock_owned().await
    }

    async fn download(
        &self,
        pull: &AllowedPull,
        mut latest: OwnedMutexGuard<Option<LastDownload>>,
    ) -> Result<Download, OciError> {
        let client = Client { registry: pull.registry.clone(), credentials: self.credentials(pull).await? };
        latest.take_if(|last| last.receipt != pull.receipt || last.credentials != client.credentials);
        if let Some(latest) = &*latest {
            return Ok(Download { package: latest.package.clone(), permit: None });
        }
        let mut spool = tempfile::spooled_tempfile(IN_MEMORY);
        client.pull(&pull.reference, &pull.required, &self.limits, &mut spool).await?;
        let needs_permit =
            pull.principal.owner != Owner::Cluster && spool.stream_position().map_err(unavailable)? > SMALL as u64;
        let permit = if needs_permit { self.permits.clone().acquire_owned().await.ok() } else { None };
        let pack = move || {
            let mut component = Vec::new();
            spool.rewind()?;
            spool.read_to_end(&mut component)?;
            let package = Arc::new(Package::new(&component)?);
            let permit = permit.filter(|_| stored_size(package.revision()) > SMALL);
            std::io::Result::Ok(Download { package, permit })
        };
        let download = tokio::task::spawn_blocking(pack).await.map_err(unavailable)?.map_err(unavailable)?;
        if download.permit.is_none() {
            *latest = Some(LastDownload {
                receipt: pull.receipt.clone(),
                credentials: client.credentials,
                package: download.package.clone(),
                time: Instant::now(),
            });
        }
        Ok(download)
    }

    /// The controller may read no tenant's Secret. The API server decides whether the spec's ServiceAccount may.
    async fn credentials(&self, pull: &AllowedPull) -> Result<Credentials, OciError> {
        let AllowedPull { principal, artifact, .. } = pull;
        let Some(name) = &artifact.pull_secret else {
            return Ok(Credentials::None("there is no pull secret".to_owned()));
        };
        let refuse = |problem: &str| OciError::PullSecret(format!("the pull secret {name:?} {problem}"));
        let unreadable = |cause: String| refuse(&format!("cannot be read: {cause}"));
        let make = "make it with `kubectl create secret docker-registry`";
        if !names::is_subdomain(name) {
            return Err(refuse("cannot be the name of a Secret"));
        }
        if principal.owner != Owner::Cluster && principal.service_account.is_none() {
            return Err(refuse(
                "is read as the spec's ServiceAccount; set spec.serviceAccountName to one that may get it",
            ));
        }
        let (namespace, account) = self.world.account_of(principal).map_err(|error| unreadable(error.to_string()))?;
        let read = async {
            let client =
                self.world.account_for(principal).await.map_err(|error| unreadable(error.to_string()))?.client();
            Api::<Secret>::namespaced(client, namespace).get_opt(name).await.map_err(|error| match error {
                kube::Error::Api(status) if status.is_forbidden() => refuse(&format!(
                    "is forbidden to the ServiceAccount {namespace}/{account}; bind it to a Role that may get that Secret"
                )),
                other => unreadable(explain(&other)),
            })
        };
        let secret =
            tokio::time::timeout(SECRET_TIMEOUT, read).await.map_err(|late| unreadable(late.to_string()))??;
        let secret = secret.ok_or_else(|| refuse(&format!("does not exist in {namespace}; {make}")))?;
        let credentials = Credentials::of_secret(&secret.data.unwrap_or_default(), &artifact.repository);
        credentials.map_err(|problem| refuse(&format!("{problem}; {make}")))
    }

    /// Runs for ever, and drops old downloads.
    pub(crate) async fn sweep(&self) {
        loop {
            tokio::time::sleep(KEEP / 2).await;
            self.turns.lock().retain(|_, turn| {
                let Ok(mut latest) = turn.try_lock() else { return true };
                latest.take_if(|last| last.time.elapsed() >= KEEP);
                latest.is_some() || Arc::strong_count(turn) > 1
            });
        }
    }
}

fn unavailable(error: impl ToString) -> OciError {
    OciError::Unavailable(error.to_string())
}
