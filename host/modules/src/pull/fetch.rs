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
    format::stored_size,
    oci::{self, Client, Credentials, Keys, OciError, Registry},
};

/// How long a download is kept. The guard's is usually followed by the lease holder's at once.
const KEEP: Duration = Duration::from_secs(20);
/// More of a download than this waits on disk, so a slow one holds little memory.
const IN_MEMORY: usize = 1 << 20;
/// A tenant's component that is larger needs one of a few rooms, and takes it only once its download has ended.
const SMALL: usize = 8 << 20;
const ROOMS: usize = 2;
const SECRET_PATIENCE: Duration = Duration::from_secs(30);

type Turn = Arc<tokio::sync::Mutex<Option<Latest>>>;

pub(super) struct Fetcher {
    registries: Vec<Registry>,
    world: ClusterWorld,
    limits: Limits,
    /// An owner has one download under way from each registry, and shares its turns with nobody.
    turns: Mutex<HashMap<(Owner, String), Turn>>,
    rooms: Arc<Semaphore>,
}

pub(super) struct Fetched {
    pub(super) package: Arc<Package>,
    room: Option<OwnedSemaphorePermit>,
}

impl Fetched {
    /// For a use that may take long, for which no room is held.
    pub(super) fn if_small(self) -> Option<Arc<Package>> {
        self.room.is_none().then_some(self.package)
    }
}

/// A pull that the allow list admits.
pub(super) struct Order {
    pub(super) principal: Principal,
    pub(super) artifact: Arc<Artifact>,
    pub(super) receipt: String,
    reference: Reference,
    registry: Registry,
    signers: Vec<Keys>,
}

struct Latest {
    receipt: String,
    credentials: Credentials,
    package: Arc<Package>,
    time: Instant,
}

impl Fetcher {
    pub(super) fn new(registries: Vec<Registry>, world: ClusterWorld, limits: Limits) -> Self {
        Self { registries, world, limits, turns: Mutex::default(), rooms: Arc::new(Semaphore::new(ROOMS)) }
    }

    /// The longest prefix says how to connect. Every prefix that applies may ask for a signature.
    pub(super) fn order(&self, principal: &Principal, artifact: &Arc<Artifact>) -> Result<Order, OciError> {
        let (reference, mut signers) = oci::wanted_by(artifact)?;
        let entries = || self.registries.iter().filter(|entry| entry.prefix.contains(&artifact.repository));
        let registry = entries().max_by_key(|entry| entry.prefix.path().len()).ok_or(OciError::NotAllowed)?.clone();
        signers.extend(entries().filter_map(|entry| entry.keys.clone()));
        let secret = artifact.pull_secret.as_ref().map(|name| (name, &principal.service_account));
        let terms = json!([artifact.to_string(), secret, signers.iter().map(Keys::bits).collect::<Vec<_>>()]);
        let receipt = witgate_sandbox::digest(terms.to_string().as_bytes());
        Ok(Order { principal: principal.clone(), artifact: artifact.clone(), receipt, reference, registry, signers })
    }

    pub(super) async fn fetch(&self, order: &Order) -> Result<Fetched, OciError> {
        self.download(order, self.turn(order).await).await
    }

    /// Once it has its turn, it goes on even if the caller gives up.
    pub(super) async fn fetch_detached(self: &Arc<Self>, order: Arc<Order>) -> Result<Fetched, OciError> {
        let (fetcher, turn) = (self.clone(), self.turn(&order).await);
        tokio::spawn(async move { fetcher.download(&order, turn).await }).await.map_err(unavailable)?
    }

    async fn turn(&self, order: &Order) -> OwnedMutexGuard<Option<Latest>> {
        let key = (order.principal.owner.clone(), order.artifact.repository.host().to_owned());
        let turn = self.turns.lock().entry(key).or_default().clone();
        turn.lock_owned().await
    }

    async fn download(&self, order: &Order, mut latest: OwnedMutexGuard<Option<Latest>>) -> Result<Fetched, OciError> {
        let client = Client { registry: order.registry.clone(), credentials: self.credentials(order).await? };
        latest.take_if(|own| own.receipt != order.receipt || own.credentials != client.credentials);
        if let Some(latest) = &*latest {
            return Ok(Fetched { package: latest.package.clone(), room: None });
        }
        let mut spool = tempfile::spooled_tempfile(IN_MEMORY);
        client.pull(&order.reference, &order.signers, &self.limits, &mut spool).await?;
        let needs_room =
            order.principal.owner != Owner::Cluster && spool.stream_position().map_err(unavailable)? > SMALL as u64;
        let room = if needs_room { self.rooms.clone().acquire_owned().await.ok() } else { None };
        let pack = move || {
            let mut component = Vec::new();
            spool.rewind()?;
            spool.read_to_end(&mut component)?;
            let package = Arc::new(Package::new(&component)?);
            std::io::Result::Ok(Fetched { room: room.filter(|_| stored_size(package.revision()) > SMALL), package })
        };
        let fetched = tokio::task::spawn_blocking(pack).await.map_err(unavailable)?.map_err(unavailable)?;
        if fetched.room.is_none() {
            let (receipt, credentials) = (order.receipt.clone(), client.credentials);
            *latest = Some(Latest { receipt, credentials, package: fetched.package.clone(), time: Instant::now() });
        }
        Ok(fetched)
    }

    /// The controller may read no tenant's Secret. The API server decides whether the spec's ServiceAccount may.
    async fn credentials(&self, Order { principal, artifact, .. }: &Order) -> Result<Credentials, OciError> {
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
            tokio::time::timeout(SECRET_PATIENCE, read).await.map_err(|late| unreadable(late.to_string()))??;
        let secret = secret.ok_or_else(|| refuse(&format!("does not exist in {namespace}; {make}")))?;
        let credentials = Credentials::of_secret(&secret.data.unwrap_or_default(), &artifact.repository);
        credentials.map_err(|problem| refuse(&format!("{problem}; {make}")))
    }

    pub(super) fn sweep(&self) {
        let is_fresh = |latest: &Option<Latest>| latest.as_ref().is_some_and(|latest| latest.time.elapsed() < KEEP);
        self.turns.lock().retain(|_, turn| {
            let is_kept = turn.try_lock().is_ok_and(|mut latest| {
                if !is_fresh(&latest) {
                    *latest = None;
                }
                latest.is_some()
            });
            is_kept || Arc::strong_count(turn) > 1
        });
    }
}

fn unavailable(error: impl ToString) -> OciError {
    OciError::Unavailable(error.to_string())
}
