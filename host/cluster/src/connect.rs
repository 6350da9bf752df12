use std::{net::IpAddr, path::PathBuf, sync::Arc, time::Duration};

use kube::{
    Client, Config,
    config::{InferConfigError, KubeConfigOptions, Kubeconfig, KubeconfigError},
};

use crate::{
    BrokenWatch, Catalog, DiscoveryError, Resource,
    connection::{Connection, Unanswered, is_from_pod},
    discovery::{self, Versions},
    outbound::{InvalidProxy, Proxy, describe},
    watch::Registry,
};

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
    #[error("cannot use the kubeconfig's {field}: {cause}")]
    Field { field: &'static str, cause: String },
    #[error(transparent)]
    Proxy(#[from] InvalidProxy),
}

/// A connection to one cluster. Clones share connections, watches and what has been discovered.
#[derive(Clone)]
pub struct Cluster {
    account: Account,
    versions: Arc<Versions>,
}

/// Someone's rights in a cluster: the connection's own, or a ServiceAccount's alone.
#[derive(Clone)]
pub struct Account {
    /// Whom `client` impersonates. Watches are shared by this name, so only this file puts the two together.
    user: Option<Arc<str>>,
    client: Client,
    pub(crate) connection: Arc<Connection>,
    pub(crate) watches: Arc<Registry>,
}

impl Account {
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    pub(crate) fn impersonated(&self) -> Option<&Arc<str>> {
        self.user.as_ref()
    }
}

impl Cluster {
    /// Reads the configuration. The first request is made by the first use.
    pub async fn connect(options: &ConnectOptions) -> Result<Self, ConnectError> {
        let chosen = KubeConfigOptions { context: options.context.clone(), ..KubeConfigOptions::default() };
        let file = options.kubeconfig.as_ref().map(Kubeconfig::read_from).transpose()?;
        let config = match (&file, &options.context) {
            (Some(file), _) => Config::from_custom_kubeconfig(file.clone(), &chosen).await?,
            (None, Some(_)) => Config::from_kubeconfig(&chosen).await?,
            (None, None) => Config::infer().await?,
        };
        let proxy = choose_proxy(&config, file, options.context.as_ref())?;
        let namespace = config.default_namespace.clone();
        let connection = Arc::new(Connection::new(config, proxy)?);
        let client = connection.client(None, &namespace);
        Ok(Self {
            account: Account { user: None, client, connection, watches: Arc::default() },
            versions: Arc::default(),
        })
    }

    /// The connection's own rights.
    pub fn account(&self) -> &Account {
        &self.account
    }

    /// A client with the connection's own rights.
    pub fn client(&self) -> Client {
        self.account.client()
    }

    /// The context's namespace, or the Pod's.
    pub fn default_namespace(&self) -> &str {
        self.account.client.default_namespace()
    }

    /// A ServiceAccount's rights alone, over the same connections.
    ///
    /// The API server does not check that the account exists, and bindings to its name outlive it.
    pub fn as_service_account(&self, namespace: &str, name: &str) -> Account {
        let user = service_account_user(namespace, name);
        let client = self.account.connection.client(Some(&user), namespace);
        Account { user: Some(user.into()), client, ..self.account.clone() }
    }

    /// Where a kind is served. A kind that was found once costs no further request.
    pub async fn resolve(&self, api_version: &str, kind: &str) -> Result<Resource, DiscoveryError> {
        self.versions.resolve(&self.account.client, api_version, kind).await
    }

    /// Drops what was discovered about an API version, for when a kind of it turns out to be gone.
    pub fn forget(&self, api_version: &str) {
        self.versions.forget(api_version);
    }

    /// All kinds, as the API server lists them now. It fails only if the API server itself does.
    pub async fn discover(&self) -> kube::Result<Catalog> {
        Ok(Catalog::new(discovery::all_versions(&self.account.client).await?))
    }

    /// For when a request has got no answer. Waits until the API server answers on a new connection, and then gives up
    /// the old ones, which may hang for ever. Every watch tries again at once.
    pub async fn reconnect(&self) {
        self.account.connection.reconnect().await;
    }

    /// How long [`Self::reconnect`] has been waiting, if it is.
    pub fn unreachable_for(&self) -> Option<Duration> {
        self.account.connection.unreachable_since.lock().map(|since| since.elapsed())
    }

    /// The watches, of every account, that are not following their objects just now.
    pub fn broken_watches(&self) -> Vec<BrokenWatch> {
        self.account.watches.broken()
    }
}

/// `config` has the kubeconfig's `proxy-url` or else `HTTPS_PROXY`, and `NO_PROXY` concerns only the latter.
fn choose_proxy(
    config: &Config,
    file: Option<Kubeconfig>,
    context: Option<&String>,
) -> Result<Option<Proxy>, InvalidProxy> {
    let host = config.cluster_url.host().unwrap_or_default().trim_matches(['[', ']']);
    // That is the address of the Service `kubernetes`, which no proxy outside the cluster can reach.
    if is_from_pod(config) && host.parse::<IpAddr>().is_ok() {
        return Ok(None);
    }
    let proxy_url = config.proxy_url.as_ref().and_then(|_| {
        let file = file.or_else(|| Kubeconfig::read().ok())?;
        let name = context.or(file.current_context.as_ref())?;
        let context = file.contexts.iter().find(|context| context.name == *name)?.context.as_ref()?;
        file.clusters.iter().find(|cluster| cluster.name == context.cluster)?.cluster.as_ref()?.proxy_url.clone()
    });
    match proxy_url.filter(|url| !url.is_empty()) {
        Some(url) => Proxy::parse(&url, "the kubeconfig's proxy-url").map(Some),
        None => Proxy::from_environment(&config.cluster_url),
    }
}

/// The user name that the API server gives a ServiceAccount.
pub fn service_account_user(namespace: &str, name: &str) -> String {
    format!("system:serviceaccount:{namespace}:{name}")
}

/// A failed request in words for people: the API server's own message, or else the causes.
pub fn explain(error: &kube::Error) -> String {
    if let kube::Error::Api(status) = error {
        let is_silent = status.message.is_empty();
        return if is_silent { format!("the API server answered {}", status.code) } else { status.message.clone() };
    }
    match Unanswered::of(error) {
        Some(unanswered) => unanswered.to_string(),
        None => format!("the request to the API server failed: {}", describe(error)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_reaches_the_address_of_the_api_servers_service_without_a_proxy() {
        let file = "{current-context: a, contexts: [{name: a, context: {cluster: a}}], \
                    clusters: [{name: a, cluster: {proxy-url: 'http://proxy'}}]}";
        let is_proxied = |server: &str, is_pod: bool| {
            let mut config = Config::new(server.parse().unwrap());
            (config.proxy_url, config.root_cert_file) = ("http://proxy".parse().ok(), is_pod.then(PathBuf::new));
            choose_proxy(&config, Some(Kubeconfig::from_yaml(file).unwrap()), None).unwrap().is_some()
        };
        assert!(!is_proxied("https://10.96.0.1", true) && !is_proxied("https://[fd00::1]", true));
        assert!(is_proxied("https://10.96.0.1", false) && is_proxied("https://api.example.com", true));
    }
}
