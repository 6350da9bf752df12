//! The connections that all requests to one API server go over.
//!
//! kube's own retry is not used. It would try an aggregated API that is down 15 times, with pauses that grow to minutes.

mod reachability;
mod transport;

use std::{io, sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use http::{HeaderName, HeaderValue, Method, Request, Response, StatusCode};
use kube::{Client, Config, client::Body};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tower::BoxError;

use self::reachability::Reachability;
pub(crate) use self::reachability::Unanswered;
use crate::{Backoff, Cluster, ConnectError, outbound::Proxy};

const IMPERSONATE_USER: HeaderName = HeaderName::from_static("impersonate-user");
/// How often a request is sent again after the API server has said that it is too busy to start on it.
const RETRIES_WHEN_BUSY: usize = 20;
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

/// An extension for a write request that does no harm if it arrives after it was given up. Like a read, such a write
/// fails as soon as its connection is replaced.
#[derive(Clone, Copy)]
pub struct Repeatable;

pub(crate) struct Connection {
    config: Config,
    proxy: Option<Proxy>,
    reachability: Arc<Reachability>,
    /// Its receivers learn when the connections are replaced.
    pub(crate) pool: watch::Sender<Client>,
    unreachable_since: Mutex<Option<Instant>>,
}

impl Connection {
    pub(crate) fn new(config: Config, proxy: Option<Proxy>) -> Result<Self, ConnectError> {
        let reachability = Arc::new(Reachability::new(&config, proxy.as_ref()));
        let pool = watch::Sender::new(transport::client(&config, proxy.clone(), reachability.clone())?);
        Ok(Self { config, proxy, reachability, pool, unreachable_since: Mutex::default() })
    }

    /// A client with the rights of `user` alone. Without a user, it has the connection's own rights.
    pub(crate) fn client(self: &Arc<Self>, user: Option<&str>, namespace: &str) -> Client {
        let connection = self.clone();
        let user = user.map(str::to_owned);
        let send = tower::service_fn(move |mut request: Request<Body>| {
            let connection = connection.clone();
            let user = user.as_deref().map(HeaderValue::from_str);
            async move {
                if let Some(user) = user {
                    request.headers_mut().insert(IMPERSONATE_USER, user?);
                }
                connection.send(request).await
            }
        });
        Client::new(send, namespace)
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
            self.reachability.note_failure(&io::Error::other(format!("nothing came within {PROBE_TIMEOUT:?}")));
        }
        matches!(outcome, Ok(Ok(_) | Err(kube::Error::Api(_))))
    }
}

impl Cluster {
    /// For when a request has got no answer. Waits until the API server answers on a new connection, and then gives up
    /// the old ones, which may hang for ever. Every watch tries again at once.
    pub async fn reconnect(&self) {
        let connection = &self.account().connection;
        connection.unreachable_since.lock().get_or_insert_with(Instant::now);
        // A kubeconfig's files or its plugin may have stopped working, and then the old pool is all that there is.
        let fresh = transport::client(&connection.config, connection.proxy.clone(), connection.reachability.clone());
        let fresh = fresh.unwrap_or_else(|_| connection.pool.borrow().clone());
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
        self.account().connection.unreachable_since.lock().map(|since| since.elapsed())
    }
}

/// Whether the configuration comes from a Pod's ServiceAccount. Only then does kube name the authority's file.
pub(crate) fn is_from_pod(config: &Config) -> bool {
    config.root_cert_file.is_some()
}
