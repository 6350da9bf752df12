//! Downloads for an owner: within the allow list, with that owner's credentials, and in that owner's turn.

use std::{
    collections::HashMap,
    io::{Read, Seek},
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit, Semaphore};
use witgate_api::model::{Artifact, Owner, Principal, Reference};
use witgate_cluster::{explain, names};
use witgate_limits::Limits;
use witgate_lookups::ClusterWorld;

use crate::{
    Package,
    oci::{self, Client, Credentials, Keys, OciError, Registry},
    package::stored_size,
};

/// How long a download is kept. The guard's download is usually followed by the lease holder's at once.
const KEEP: Duration = Duration::from_secs(20);
/// More of a download than this waits on disk, so a slow one holds little memory.
const IN_MEMORY: usize = 1 << 20;
/// A tenant's larger component needs one of a few permits to be in memory. It takes the permit after its download.
const SMALL: usize = 8 << 20;
const PERMITS: usize = 2;
const SECRET_TIMEOUT: Duration = Duration::from_secs(30);

type Turn = Arc<tokio::sync::Mutex<Option<LastDownload>>>;

pub(crate) struct Downloader {
    registries: Vec<Registry>,
    world: ClusterWorld,
    limits: Limits,
    /// An owner has one download in progress from each registry, and shares its turns with nobody.
    turns: Mutex<HashMap<(Owner, String), Turn>>,
    permits: Arc<Semaphore>,
}

pub(super) struct Download {
    pub(super) package: Arc<Package>,
    permit: Option<OwnedSemaphorePermit>,
}

impl Download {
    /// The package, unless it needs a permit. A permit must not be held during a use that may take long.
    pub(super) fn if_small(self) -> Option<Arc<Package>> {
        self.permit.is_none().then_some(self.package)
    }
}

/// A pull that the allow list admits.
pub(super) struct AllowedPull {
    pub(super) principal: Principal,
    pub(super) artifact: Arc<Artifact>,
    pub(super) receipt: String,
    reference: Reference,
    registry: Registry,
    signers: Vec<Keys>,
}

struct LastDownload {
    receipt: String,
    credentials: Credentials,
    package: Arc<Package>,
    time: Instant,
}

impl Downloader {
    pub(crate) fn new(registries: Vec<Registry>, world: ClusterWorld, limits: Limits) -> Self {
        Self { registries, world, limits, turns: Mutex::default(), permits: Arc::new(Semaphore::new(PERMITS)) }
    }

    /// The longest prefix says how to connect. Every prefix that applies may ask for a signature.
    pub(super) fn allow(&self, principal: &Principal, artifact: &Arc<Artifact>) -> Result<AllowedPull, OciError> {
        let (reference, mut signers) = oci::reference_and_keys(artifact)?;
        let entries = || self.registries.iter().filter(|entry| entry.prefix.contains(&artifact.repository));
        let registry = entries().max_by_key(|entry| entry.prefix.path().len()).ok_or(OciError::NotAllowed)?.clone();
        signers.extend(entries().filter_map(|entry| entry.keys.clone()));
        let secret = artifact.pull_secret.as_ref().map(|name| (name, &principal.service_account));
        let terms = json!([artifact.to_string(), secret, signers.iter().map(Keys::bits).collect::<Vec<_>>()]);
        let receipt = witgate_sandbox::digest(terms.to_string().as_bytes());
        Ok(AllowedPull {
            principal: principal.clone(),
            artifact: artifact.clone(),
            receipt,
            reference,
            registry,
            signers,
        })
    }

    pub(super) async fn fetch(&self, pull: &AllowedPull) -> Result<Download, OciError> {
        self.download(pull, self.turn(pull).await).await
    }

    /// Once the download has its turn, it goes on even if the caller gives up.
    pub(super) async fn fetch_detached(self: &Arc<Self>, pull: AllowedPull) -> Result<Download, OciError> {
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
        client.pull(&pull.reference, &pull.signers, &self.limits, &mut spool).await?;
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
