//! Which cluster to talk to, with whose rights, and the connections that all its requests go over.
//!
//! kube's own retry is not used. It would try an aggregated API that is down 15 times, with pauses that grow to minutes.

mod transport;

use std::{io, net::IpAddr, path::PathBuf, sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use http::{HeaderName, HeaderValue, Method, Request, Response, StatusCode};
use kube::{
    Client, Config,
    client::Body,
    config::{InferConfigError, KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tower::BoxError;

use self::transport::Transport;
pub(crate) use self::transport::Unanswered;
use crate::{
    Backoff, Watches,
    discovery::KnownVersions,
    outbound::{InvalidProxy, Proxy},
    watch::Reflector,
};

const IMPERSONATE_USER: HeaderName = HeaderName::from_static("impersonate-user");
/// How often a request is sent again after the API server has said that it is too busy to start on it.
const RETRIES_WHEN_BUSY: usize = 20;
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

/// An extension for a write request that does no harm if it arrives after it was given up. Like a read, such a write
/// fails as soon as its connection is replaced.
#[derive(Clone, Copy)]
pub struct Repeatable;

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
}

/// Someone's rights in a cluster: the connection's own, or a ServiceAccount's alone.
#[derive(Clone)]
pub struct Account {
    /// Whom `client` impersonates. Watches are shared by this name, so only this file puts the two together.
    user: Option<Arc<str>>,
    client: Client,
    pub(crate) connection: Arc<Connection>,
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
        let transport = Transport::new(config, proxy);
        let connection = Connection {
            pool: watch::Sender::new(transport.clone().new_pool()?),
            transport,
            unreachable_since: Mutex::default(),
            versions: KnownVersions::default(),
            watches: Watches::default(),
        };
        Ok(Self { account: Arc::new(connection).account(None, &namespace) })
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
        self.account.connection.clone().account(Some(service_account_user(namespace, name).into()), namespace)
    }

    /// For when a request has got no answer. Waits until the API server answers on a new connection, and then gives up
    /// the old ones, which may hang for ever. Every watch tries again at once.
    pub async fn reconnect(&self) {
        let connection = &self.account.connection;
        connection.unreachable_since.lock().get_or_insert_with(Instant::now);
        // A kubeconfig's files or its plugin may have stopped working, and then the old pool is all that there is.
        let fresh = connection.transport.clone().new_pool().unwrap_or_else(|_| connection.pool.borrow().clone());
        // The probes overlap, since one that was sent during the outage may hang beyond its end.
        let mut probes = FuturesUnordered::new();
        let mut backoff = Backoff::up_to(Duration::from_millis(500));
        let mut next_probe = Instant::now();
        loop {
            tokio::select! {
                () = tokio::time::sleep_until(next_probe) => {
                    probes.push(connection.answers(&fresh));
                    next_probe = Instant::now() + backoff.pause();
                }
                Some(has_answered) = probes.next() => if has_answered { break },
            }
        }
        connection.pool.send_replace(fresh.clone());
        *connection.unreachable_since.lock() = None;
    }

    /// How long [`Self::reconnect`] has been waiting, if it is.
    pub fn unreachable_for(&self) -> Option<Duration> {
        self.account.connection.unreachable_since.lock().map(|since| since.elapsed())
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

/// What all accounts of one cluster share.
pub(crate) struct Connection {
    transport: Arc<Transport>,
    /// Its receivers learn when the connections are replaced.
    pub(crate) pool: watch::Sender<Client>,
    unreachable_since: Mutex<Option<Instant>>,
    pub(crate) versions: KnownVersions,
    pub(crate) watches: Watches<Reflector>,
}

impl Connection {
    /// The rights of `user` alone. Without a user, the connection's own rights.
    fn account(self: Arc<Self>, user: Option<Arc<str>>, namespace: &str) -> Account {
        let connection = self.clone();
        let impersonated = user.clone();
        let send = tower::service_fn(move |mut request: Request<Body>| {
            let connection = connection.clone();
            let user = impersonated.as_deref().map(HeaderValue::from_str);
            async move {
                if let Some(user) = user {
                    request.headers_mut().insert(IMPERSONATE_USER, user?);
                }
                connection.send(request).await
            }
        });
        Account { user, client: Client::new(send, namespace), connection: self }
    }

    async fn send(&self, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let (head, body) = request.into_parts();
        let body = body.collect_bytes().await?;
        let is_repeatable = head.method == Method::GET || head.extensions.get::<Repeatable>().is_some();
        let mut backoff = Backoff::default();
        let mut retries = 0;
        loop {
            let mut pool = self.pool.subscribe();
            let client = pool.borrow_and_update().clone();
            let response = tokio::select! {
                response = client.send(Request::from_parts(head.clone(), body.clone().into())) => response?,
                _ = pool.changed(), if is_repeatable => return Err(io::Error::other("the connection was lost").into()),
            };
            if response.status() != StatusCode::TOO_MANY_REQUESTS || retries == RETRIES_WHEN_BUSY {
                return Ok(response);
            }
            retries += 1;
            sleep(backoff.pause()).await;
        }
    }

    /// Whether the API server answers at all. A refusal is an answer too.
    async fn answers(&self, client: &Client) -> bool {
        let outcome = timeout(PROBE_TIMEOUT, client.apiserver_version()).await;
        if outcome.is_err() {
            self.transport.note_failure(&io::Error::other(format!("nothing came within {PROBE_TIMEOUT:?}")));
        }
        matches!(outcome, Ok(Ok(_) | Err(kube::Error::Api(_))))
    }
}

/// Whether the configuration comes from a Pod's ServiceAccount. Only then does kube name the authority's file.
fn is_from_pod(config: &Config) -> bool {
    config.root_cert_file.is_some()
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
