use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::future::OptionFuture;
use http::{HeaderValue, header::CONNECTION};
use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::{
        conn::auto,
        graceful::{GracefulShutdown, Watcher},
    },
};
use prometheus_client::registry::Registry;
use rustls::{ServerConfig, server::ResolvesServerCert};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::TlsAcceptor;

use crate::{
    Admitter, Answered, Gate, Route,
    gate::{Pending, Unread},
    metrics::Costs,
    routes::{Caller, Routes},
};

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// Longer than the 90 s after which Go's clients close an idle connection, so that they never race us to it.
const IDLE_TIME: Duration = Duration::from_secs(120);
/// After a failure to accept, such as running out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Serves `/validate` and `/mutate`, each also by lane, and `/readyz`, `/healthz` and `/metrics`.
pub struct Server {
    routes: Routes,
    tls: Option<TlsAcceptor>,
    probes: Option<TcpListener>,
}

impl Server {
    /// A server of plain HTTP.
    pub fn new(admitter: Admitter) -> Self {
        let mut registry = Registry::default();
        admitter.metrics.register(&mut registry);
        registry.register_collector(Box::new(Costs(admitter.evaluator.clone())));
        let routes = Routes {
            admitter,
            extra: Vec::new(),
            readiness: Box::new(|| Ok(())),
            gate: None,
            tally: Box::new(|_| {}),
            registry,
        };
        Self { routes, tls: None, probes: None }
    }

    /// Speaks TLS instead. `certificates` is asked at each handshake, so they may change.
    #[must_use]
    #[expect(deprecated, reason = "this takes ring, which kube's client uses too; aws-lc would be a second library")]
    pub fn with_tls(self, certificates: Arc<dyn ResolvesServerCert>) -> Self {
        let mut config = ServerConfig::builder().with_no_client_auth().with_cert_resolver(certificates);
        // Over HTTP/2 the API server would send everything down one connection, and so to one replica.
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Self { tls: Some(Arc::new(config).into()), ..self }
    }

    #[must_use]
    pub fn with_routes(mut self, routes: impl IntoIterator<Item = Arc<dyn Route>>) -> Self {
        self.routes.extra.extend(routes);
        self
    }

    /// Adds a condition to `/readyz`. Its error says what it waits for, and ends each connection after its answer.
    #[must_use]
    pub fn with_readiness(mut self, check: impl Fn() -> Result<(), String> + Send + Sync + 'static) -> Self {
        self.routes.readiness = Box::new(check);
        self
    }

    #[must_use]
    pub fn with_gate(mut self, gate: impl Gate + 'static) -> Self {
        self.routes.gate = Some(Box::new(gate));
        self
    }

    /// Serves probes and metrics on a second listener, and nothing else, since a gate cannot tell who calls there.
    #[must_use]
    pub fn with_probes_on(self, listener: Option<TcpListener>) -> Self {
        Self { probes: listener, ..self }
    }

    /// Tells `tally` of every admission request, on that request's path.
    #[must_use]
    pub fn with_tally(mut self, tally: impl Fn(&Answered) + Send + Sync + 'static) -> Self {
        self.routes.tally = Box::new(tally);
        self
    }

    /// What `/metrics` shows.
    pub fn registry(&mut self) -> &mut Registry {
        &mut self.routes.registry
    }

    /// Serves until `shutdown` completes, then finishes the requests under way.
    pub async fn serve(self, listener: TcpListener, shutdown: impl Future<Output = ()>) {
        let routes = Arc::new(self.routes);
        let connections = GracefulShutdown::new();
        let accept = async {
            loop {
                let accepted = tokio::select! {
                    accepted = listener.accept() => {
                        accepted.map(|(stream, address)| (stream, Caller::At(address.ip().to_canonical())))
                    }
                    Some(accepted) = OptionFuture::from(self.probes.as_ref().map(TcpListener::accept)) => {
                        accepted.map(|(stream, _)| (stream, Caller::Unknown))
                    }
                };
                match accepted {
                    Ok((stream, caller)) => {
                        tokio::spawn(connect(stream, caller, self.tls.clone(), routes.clone(), connections.watcher()));
                    }
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        tokio::time::sleep(ACCEPT_PAUSE).await;
                    }
                }
            }
        };
        tokio::select! {
            _ = accept => {}
            () = shutdown => {}
        }
        drop((listener, self.probes));
        if tokio::time::timeout(routes.admitter.limits().request_time, connections.shutdown()).await.is_err() {
            tracing::warn!("stopped with connections still open");
        }
    }
}

async fn connect(stream: TcpStream, caller: Caller, tls: Option<TlsAcceptor>, routes: Arc<Routes>, watcher: Watcher) {
    let _ = stream.set_nodelay(true);
    let Some(tls) = tls else { return serve_connection(stream, caller, routes, watcher).await };
    match tokio::time::timeout(HANDSHAKE_TIME, tls.accept(stream)).await.unwrap_or_else(|late| Err(late.into())) {
        Ok(stream) => serve_connection(stream, caller, routes, watcher).await,
        Err(error) => tracing::debug!(%error, "TLS handshake failed"),
    }
}

async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    caller: Caller,
    routes: Arc<Routes>,
    watcher: Watcher,
) {
    let service = service_fn(move |request: http::Request<_>| {
        let routes = routes.clone();
        async move {
            let pending = Pending::new(routes.gate.as_deref(), request.uri());
            let mut response = routes.handle(caller, request).await;
            if response.extensions().get::<Unread>().is_none() {
                pending.answered();
            }
            // A client that is told to reconnect finds a ready replica. One whose idle connection is closed under it
            // may lose a request.
            if (routes.readiness)().is_err() {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response)
        }
    });
    let mut builder = auto::Builder::new(TokioExecutor::new()).http1_only();
    builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_TIME);
    if let Err(error) = watcher.watch(builder.serve_connection(TokioIo::new(stream), service)).await {
        tracing::debug!(%error, "connection ended");
    }
}
