//! Which cluster to talk to, and with whose rights.

use std::{net::IpAddr, path::PathBuf, sync::Arc};

use kube::{
    Client, Config,
    config::{InferConfigError, KubeConfigOptions, Kubeconfig, KubeconfigError},
};

use crate::{
    Watches,
    connection::{Connection, is_from_pod},
    discovery::KnownVersions,
    outbound::{InvalidProxy, Proxy},
    watch::Reflector,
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
    pub(crate) versions: Arc<KnownVersions>,
}

/// Someone's rights in a cluster: the connection's own, or a ServiceAccount's alone.
#[derive(Clone)]
pub struct Account {
    /// Whom `client` impersonates. Watches are shared by this name, so only this file puts the two together.
    user: Option<Arc<str>>,
    client: Client,
    pub(crate) connection: Arc<Connection>,
    pub(crate) watches: Arc<Watches<Reflector>>,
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
        let account = Account { user: None, client, connection, watches: Arc::default() };
        Ok(Self { account, versions: Arc::default() })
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
}

/// `config` has the kubeconfig's `proxy-url` or else `HTTPS_PROXY`, and `NO_PROXY` applies only to `HTTPS_PROXY`.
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
