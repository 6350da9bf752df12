use std::{error::Error, path::PathBuf, sync::Arc};

use http::{HeaderName, HeaderValue, Request};
use kube::{
    Client, Config,
    client::Body,
    config::{InferConfigError, KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use tower::BoxError;

use crate::{DiscoveryError, Resource, discovery::Discovery};

const IMPERSONATE_USER: HeaderName = HeaderName::from_static("impersonate-user");

/// Which cluster to talk to, chosen as `kubectl` chooses.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct ConnectOptions {
    /// The kubeconfig file [default: $KUBECONFIG, ~/.kube/config, then the Pod's ServiceAccount]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("cannot use the kubeconfig")]
    Kubeconfig(#[from] KubeconfigError),
    #[error("found no cluster; pass --kubeconfig or set KUBECONFIG")]
    NoCluster(#[from] InferConfigError),
    #[error("cannot set up a client from the kubeconfig")]
    Client(#[from] kube::Error),
}

/// A connection to one cluster. Clones share connections and what has been discovered.
#[derive(Clone)]
pub struct Cluster {
    client: Client,
    discovery: Arc<Discovery>,
}

impl Cluster {
    /// Reads the configuration. The first request is made by the first use.
    pub async fn connect(options: &ConnectOptions) -> Result<Self, ConnectError> {
        let chosen = KubeConfigOptions { context: options.context.clone(), ..KubeConfigOptions::default() };
        let config = match (&options.kubeconfig, &options.context) {
            (Some(path), _) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &chosen).await?,
            (None, Some(_)) => Config::from_kubeconfig(&chosen).await?,
            (None, None) => Config::infer().await?,
        };
        Ok(Self::new(Client::try_from(config)?))
    }

    pub fn new(client: Client) -> Self {
        Self { client, discovery: Arc::default() }
    }

    /// A client with the connection's own rights.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// The context's namespace, or the Pod's.
    pub fn default_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// A client with a ServiceAccount's rights alone, over the same connections.
    ///
    /// The API server does not check that the account exists, and bindings to its name outlive it.
    pub fn as_service_account(&self, namespace: &str, name: &str) -> Client {
        let (client, user) = (self.client(), service_account_user(namespace, name));
        let impersonate = tower::service_fn(move |mut request: Request<Body>| {
            let (client, user) = (client.clone(), HeaderValue::from_str(&user));
            async move {
                request.headers_mut().insert(IMPERSONATE_USER, user?);
                Ok::<_, BoxError>(client.send(request).await?)
            }
        });
        Client::new(impersonate, namespace)
    }

    /// Where a kind is served. A kind that was found once costs no further request.
    pub async fn resolve(&self, api_version: &str, kind: &str) -> Result<Resource, DiscoveryError> {
        self.discovery.resolve(&self.client, api_version, kind).await
    }

    /// Drops what was discovered about an API version, for when a kind of it turns out to be gone.
    pub fn forget(&self, api_version: &str) {
        self.discovery.forget(api_version);
    }
}

/// The user name that the API server gives a ServiceAccount.
pub fn service_account_user(namespace: &str, name: &str) -> String {
    format!("system:serviceaccount:{namespace}:{name}")
}

/// A failed request in words for people: the API server's own message, or else the root cause.
pub fn explain(error: &kube::Error) -> String {
    if let kube::Error::Api(status) = error {
        return status.message.clone();
    }
    let causes = std::iter::successors(Some(error as &dyn Error), |cause| (*cause).source());
    format!("the request to the API server failed: {}", causes.last().unwrap_or(error))
}
