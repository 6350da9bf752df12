//! The cluster as guests see it.
//!
//! - Every request and every watch is made as the guest's ServiceAccount, so the API server authorises it. Nothing that
//!   one account has read answers another.
//! - A watch answers only while it works, is not known to be behind, and its account may still make the lookup itself.
//! - That account must exist. The API server would let a deleted one keep its bindings.
//! - Only the API server's answer that an object does not exist reads as not found. Anything else is an error.
//! - A response is read only up to the `lookup-size` limit, and each owner has few requests in progress.

mod access;
mod fetch;
mod memory;
mod reader;
mod store;
mod view;
mod writes;

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::api::core::v1::{Namespace, ServiceAccount};
use kube::{Api, api::ApiResource};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use weak_table::WeakValueHashMap;
use witgate_api::model::{FieldNames, Owner, Principal};
use witgate_cluster::{
    Account, Cluster, DiscoveryError, ObjectKey, Resource, Target, Watch, WatchError, explain, names,
};
use witgate_evaluate::{Found, Freshness, Lookup, Review, World, WorldError};
use witgate_limits::{Limit, Limits};
use witgate_semantics::access::AccessReview;

pub use crate::{
    memory::{MemoryPool, MemoryUse},
    reader::FollowedLookup,
};
use crate::{
    reader::{KindReader, OwnerShare},
    writes::RecentWrites,
};

/// Why a tenant's lookup is refused without being made.
pub const NO_ACCOUNT: &str = "it has no rights, since it sets no spec.serviceAccountName";
/// The ServiceAccount of cluster policies and templates that name none.
pub const WRITER: &str = "witgate-writer";

/// The requests that an owner may have in progress, and the watches that its policies may start.
const TENANT_SHARE: (usize, usize) = (8, 32);
const CLUSTER_SHARE: (usize, usize) = (64, 1024);
const CLEANUP_INTERVAL: Duration = Duration::from_secs(10);

type GroupKind = (String, String);

/// Clones share their caches.
#[derive(Clone)]
pub struct ClusterWorld(Arc<Shared>);

struct Shared {
    cluster: Cluster,
    own_namespace: String,
    limits: Limits,
    /// An object that is missing from these watches may be new, so the API server is then asked.
    namespaces: OnceLock<Watch<Option<Arc<Value>>>>,
    accounts: OnceLock<Watch<()>>,
    readers: Mutex<HashMap<(Principal, ApiResource), Arc<KindReader>>>,
    shares: Mutex<WeakValueHashMap<Owner, Weak<OwnerShare>>>,
    /// For the kinds that are looked up.
    writes: Mutex<WeakValueHashMap<GroupKind, Weak<Mutex<RecentWrites>>>>,
    of_names: MemoryPool,
    of_objects: MemoryPool,
}

impl ClusterWorld {
    /// `namespace` is witgate's own, which holds the cluster's ServiceAccounts.
    pub fn new(cluster: Cluster, namespace: impl Into<String>, limits: Limits) -> Self {
        Self(Arc::new(Shared {
            cluster,
            own_namespace: namespace.into(),
            of_names: MemoryPool::new(&limits),
            of_objects: MemoryPool::new(&limits),
            limits,
            namespaces: OnceLock::new(),
            accounts: OnceLock::new(),
            readers: Mutex::default(),
            shares: Mutex::default(),
            writes: Mutex::default(),
        }))
    }

    /// Watches Namespaces and the names of ServiceAccounts for ever, and lets lookups start watches. Without it, each
    /// use of one and each lookup costs a request.
    pub async fn run(self) {
        let account = self.0.cluster.account();
        let namespaces = Target::new(&ApiResource::erase::<Namespace>(&()), None);
        let parse = |json: &str| serde_json::from_str(json).ok().map(as_value);
        self.0.namespaces.get_or_init(|| Watch::spawn(account, namespaces, parse, |_| {}));
        let accounts = Target { metadata_only: true, ..Target::new(&ApiResource::erase::<ServiceAccount>(&()), None) };
        self.0.accounts.get_or_init(|| Watch::spawn(account, accounts, |_| (), |_| {}));
        loop {
            tokio::time::sleep(CLEANUP_INTERVAL).await;
            self.0.readers.lock().retain(|_, reader| reader.drop_idle() || Arc::strong_count(reader) > 1);
        }
    }

    /// The namespace and name of the ServiceAccount that `principal` acts as.
    pub fn account_of<'a>(&'a self, principal: &'a Principal) -> Result<(&'a str, &'a str), WorldError> {
        let (namespace, name) = match (&principal.owner, principal.service_account.as_deref()) {
            (Owner::Cluster, name) => (&self.0.own_namespace, name.unwrap_or(WRITER)),
            (Owner::Tenant(namespace), Some(name)) => (namespace, name),
            (Owner::Tenant(_), None) => return Err(WorldError::Refused(NO_ACCOUNT.to_owned())),
        };
        if !names::is_label(namespace) || !names::is_subdomain(name) {
            return Err(WorldError::Refused(format!("{name:?} in {namespace:?} cannot name a ServiceAccount")));
        }
        Ok((namespace, name))
    }

    /// `principal`'s rights alone, if its ServiceAccount exists.
    pub async fn account_for(&self, principal: &Principal) -> Result<Account, WorldError> {
        self.account_or_advise(principal, FieldNames::WITGATE.missing_account).await
    }

    /// As [`Self::account_for`], with other advice for a ServiceAccount that does not exist.
    pub async fn account_or_advise(&self, principal: &Principal, advice: &str) -> Result<Account, WorldError> {
        let (namespace, name) = self.existing_account(principal, advice).await?;
        Ok(self.0.cluster.as_service_account(namespace, name))
    }

    async fn existing_account<'a>(
        &'a self,
        principal: &'a Principal,
        advice: &str,
    ) -> Result<(&'a str, &'a str), WorldError> {
        let (namespace, name) = self.account_of(principal)?;
        if self.0.accounts.get().and_then(|watch| watch.get(Some(namespace), name)).is_none() {
            let accounts = Api::<ServiceAccount>::namespaced(self.0.cluster.client(), namespace);
            if Box::pin(accounts.get_metadata_opt(name)).await.map_err(unavailable)?.is_none() {
                return Err(WorldError::Refused(format!(
                    "the ServiceAccount {namespace}/{name} does not exist; {advice}"
                )));
            }
        }
        Ok((namespace, name))
    }

    async fn read_namespace(&self, name: &str) -> Result<Option<Arc<Value>>, WorldError> {
        Ok(Api::all(self.0.cluster.client()).get_opt(name).await.map_err(unavailable)?.map(as_value))
    }

    async fn resolve(&self, api_version: &str, kind: &str) -> Result<Resource, WorldError> {
        self.0.cluster.resolve(api_version, kind).await.map_err(|error| match error {
            DiscoveryError::MissingKind { api_version, kind } => WorldError::MissingKind { api_version, kind },
            DiscoveryError::Unavailable { .. } => WorldError::Unavailable(error.to_string()),
        })
    }

    async fn reader(&self, principal: &Principal, lookup: &Lookup) -> Result<Arc<KindReader>, WorldError> {
        let (namespace, name) = self.existing_account(principal, FieldNames::WITGATE.missing_account).await?;
        let resource = self.resolve(&lookup.api_version, &lookup.kind).await?;
        if let Owner::Tenant(namespace) = &principal.owner
            && resource.namespaced
            && lookup.namespace.as_ref() != Some(namespace)
        {
            return Err(WorldError::Refused(format!("it may read only its own namespace {namespace}")));
        }
        let mut readers = self.0.readers.lock();
        let reader = readers.entry((principal.clone(), resource.api.clone())).or_insert_with(|| {
            let kind = (resource.api.group.clone(), resource.api.kind.clone());
            let writes = self.0.writes.lock().entry(kind).or_insert_with(Arc::default);
            let account = self.0.cluster.as_service_account(namespace, name);
            Arc::new(KindReader::new(self.share_of(&principal.owner), account, resource, writes))
        });
        Ok(reader.clone())
    }

    async fn review_access(&self, principal: &Principal, asked: &AccessReview) -> Result<Found, WorldError> {
        let account = self.account_for(principal).await?;
        let share = self.share_of(&principal.owner);
        let _permit = share.requests.acquire().await;
        access::review(account.client(), &principal.owner, asked).await
    }

    fn share_of(&self, owner: &Owner) -> Arc<OwnerShare> {
        let (requests, watches) = if *owner == Owner::Cluster { CLUSTER_SHARE } else { TENANT_SHARE };
        self.0.shares.lock().entry(owner.clone()).or_insert_with(|| {
            Arc::new(OwnerShare {
                owner: owner.clone(),
                requests: Semaphore::new(requests),
                watches: Arc::new(Semaphore::new(watches)),
                of_names: self.0.of_names.clone(),
                of_objects: self.0.of_objects.clone(),
                limits: self.0.limits.clone(),
            })
        })
    }

    /// Calls `listener` whenever the answer to `lookup` may have changed, with the object that did if that is known.
    /// None where the lookup itself fails, and says why.
    pub async fn follow(
        &self,
        principal: &Principal,
        lookup: &Lookup,
        listener: impl Fn(Option<&ObjectKey>) + Send + Sync + 'static,
    ) -> Option<Result<FollowedLookup, WatchError>> {
        let reader = self.reader(principal, lookup).await.ok()?;
        reader
            .follow(lookup, Arc::new(listener))
            .await
            .map_or_else(|error| error.map(Err), |followed| Some(Ok(followed)))
    }

    /// The answer from the watch that tells of its changes. Another watch might be behind that one.
    pub async fn read(&self, followed: &FollowedLookup, freshness: Freshness) -> Result<Found, WorldError> {
        self.in_time(followed.reader.read(&followed.view, &followed.lookup, freshness)).await
    }

    async fn in_time(&self, reading: impl Future<Output = Result<Found, WorldError>>) -> Result<Found, WorldError> {
        let limits = &self.0.limits;
        let late = |_| Err(WorldError::Unavailable(limits.breach(Limit::RequestTime).to_string()));
        let found = tokio::time::timeout(limits.request_time, reading).await.unwrap_or_else(late);
        if let Err(WorldError::MissingKind { api_version, .. }) = &found {
            self.0.cluster.forget(api_version);
        }
        found
    }
}

impl World for ClusterWorld {
    fn namespace<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<Arc<Value>>, WorldError>> {
        Box::pin(async move {
            let known = self.0.namespaces.get().and_then(|watch| watch.get(None, name)?);
            if known.is_some() || !names::is_label(name) {
                return Ok(known);
            }
            self.read_namespace(name).await
        })
    }

    fn reread_namespace<'a>(&'a self, name: &'a str) -> Option<BoxFuture<'a, Result<Option<Arc<Value>>, WorldError>>> {
        names::is_label(name).then(|| self.read_namespace(name).boxed())
    }

    fn is_namespaced<'a>(&'a self, api_version: &'a str, kind: &'a str) -> BoxFuture<'a, Result<bool, WorldError>> {
        self.resolve(api_version, kind).map(|resource| Ok(resource?.namespaced)).boxed()
    }

    fn lookup<'a>(
        &'a self,
        as_whom: &'a Principal,
        lookup: &'a Lookup,
        freshness: Freshness,
    ) -> BoxFuture<'a, Result<Found, WorldError>> {
        if let Some(asked) = &lookup.access_review {
            return self.in_time(self.review_access(as_whom, asked)).boxed();
        }
        let freshness = if self.0.accounts.get().is_some() { freshness } else { Freshness::now() };
        self.in_time(async move { self.reader(as_whom, lookup).await?.look_up(lookup, freshness).await }).boxed()
    }

    fn note_admitted(&self, review: &Review) {
        let writes = self.0.writes.lock().get(&(review.group().to_owned(), review.kind().to_owned()));
        if let Some(writes) = writes {
            writes.lock().note(review);
        }
    }
}

fn as_value(mut namespace: Namespace) -> Arc<Value> {
    namespace.metadata.managed_fields = None;
    Arc::new(json!(namespace))
}

fn forbidden(message: &str) -> WorldError {
    WorldError::Forbidden(format!("{message}; bind a role that allows it to that account"))
}

fn unavailable(error: kube::Error) -> WorldError {
    WorldError::Unavailable(explain(&error))
}
