//! The cluster as guests see it.
//!
//! - Every lookup is a request made as the guest's ServiceAccount, so the API server authorises it. No answer is cached.
//! - That account must exist. The API server would let a deleted one keep its bindings.
//! - Only the API server's answer that an object does not exist reads as not found. Anything else is an error.
//! - A response is read only up to the `lookup-size` limit, and each owner has few requests in progress.

mod fetch;

use std::sync::{Arc, OnceLock, Weak};

use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::api::core::v1::{Namespace, ServiceAccount};
use kube::{Api, api::ApiResource};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use weak_table::WeakValueHashMap;
use witgate_api::model::{FieldNames, Owner, Principal};
use witgate_cluster::{Account, Cluster, DiscoveryError, Resource, Target, Watch, explain, names};
use witgate_evaluate::{Lookup, World, WorldError};
use witgate_limits::{Limit, Limits};

/// Why a tenant's lookup is refused without being made.
pub const NO_ACCOUNT: &str = "it has no rights, since it sets no spec.serviceAccountName";
/// The ServiceAccount of cluster policies and templates that name none.
pub const WRITER: &str = "witgate-writer";

const TENANT_REQUESTS: usize = 8;
const CLUSTER_REQUESTS: usize = 64;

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
    turns: Mutex<WeakValueHashMap<Owner, Weak<Semaphore>>>,
}

impl ClusterWorld {
    /// `namespace` is witgate's own, which holds the cluster's ServiceAccounts.
    pub fn new(cluster: Cluster, namespace: impl Into<String>, limits: Limits) -> Self {
        Self(Arc::new(Shared {
            cluster,
            own_namespace: namespace.into(),
            limits,
            namespaces: OnceLock::new(),
            accounts: OnceLock::new(),
            turns: Mutex::default(),
        }))
    }

    /// Watches Namespaces and the names of ServiceAccounts for ever. Without it, each use of one costs a request.
    pub async fn run(self) {
        let account = self.0.cluster.account();
        let namespaces = Target::new(&ApiResource::erase::<Namespace>(&()), None);
        let parse = |json: &str| serde_json::from_str(json).ok().map(as_value);
        self.0.namespaces.get_or_init(|| Watch::spawn(account, namespaces, parse, |_| {}));
        let accounts = Target { metadata_only: true, ..Target::new(&ApiResource::erase::<ServiceAccount>(&()), None) };
        self.0.accounts.get_or_init(|| Watch::spawn(account, accounts, |_| (), |_| {}));
        std::future::pending().await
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
        let (namespace, name) = self.account_of(principal)?;
        if self.0.accounts.get().and_then(|watch| watch.get(Some(namespace), name)).is_none() {
            let accounts = Api::<ServiceAccount>::namespaced(self.0.cluster.client(), namespace);
            if accounts.get_metadata_opt(name).await.map_err(unavailable)?.is_none() {
                return Err(WorldError::Refused(format!(
                    "the ServiceAccount {namespace}/{name} does not exist; {advice}"
                )));
            }
        }
        Ok(self.0.cluster.as_service_account(namespace, name))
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

    async fn read(&self, principal: &Principal, lookup: &Lookup) -> Result<Vec<String>, WorldError> {
        let turns = self.turns(&principal.owner);
        let _turn = turns.acquire().await;
        let client = self.account_for(principal).await?.client();
        let resource = self.resolve(&lookup.api_version, &lookup.kind).await?;
        if let Owner::Tenant(namespace) = &principal.owner
            && resource.namespaced
            && lookup.namespace.as_ref() != Some(namespace)
        {
            return Err(WorldError::Refused(format!("it may read only its own namespace {namespace}")));
        }
        let found = fetch::objects(&client, &resource, lookup, &self.0.limits).await;
        if let Err(WorldError::MissingKind { api_version, .. }) = &found {
            self.0.cluster.forget(api_version);
        }
        found
    }

    fn turns(&self, owner: &Owner) -> Arc<Semaphore> {
        let at_once = if *owner == Owner::Cluster { CLUSTER_REQUESTS } else { TENANT_REQUESTS };
        let mut turns = self.0.turns.lock();
        turns.get(owner).unwrap_or_else(|| turns.entry(owner.clone()).or_insert(Arc::new(Semaphore::new(at_once))))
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
    ) -> BoxFuture<'a, Result<Vec<String>, WorldError>> {
        let limits = &self.0.limits;
        let late = |_| Err(WorldError::Unavailable(limits.breach(Limit::RequestTime).to_string()));
        tokio::time::timeout(limits.request_time, self.read(as_whom, lookup))
            .map(move |read| read.unwrap_or_else(late))
            .boxed()
    }
}

fn as_value(mut namespace: Namespace) -> Arc<Value> {
    namespace.metadata.managed_fields = None;
    Arc::new(json!(namespace))
}

fn unavailable(error: kube::Error) -> WorldError {
    WorldError::Unavailable(explain(&error))
}
