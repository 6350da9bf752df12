//! From a connection and a request's path to what answers it.

use std::{
    convert::Infallible,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::future::{BoxFuture, OptionFuture};
use http::{
    HeaderMap, HeaderValue, Method, Request, StatusCode, Uri,
    header::{AUTHORIZATION, CONNECTION},
};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::{
    body::{Body, Incoming},
    service::service_fn,
};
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
    time::{timeout, timeout_at},
};
use tokio_rustls::TlsAcceptor;
use tracing::{Instrument, debug_span, field::Empty};
use witgate_evaluate::{Lane, Review};
use witgate_limits::Limit;

use crate::{
    Admitter, Response, Stage,
    connections::{Connection, Connections},
    metrics::{self, Durations, names_tenant},
    protocol::respond,
    request_of, text,
};

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// Longer than the 90 s after which Go's clients close an idle connection, so that they never race us to it.
const IDLE_TIME: Duration = Duration::from_secs(120);
/// After a failure to accept, such as running out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Serves `/validate` and `/mutate`, each also by lane, and `/readyz`, `/healthz` and `/metrics`.
pub struct Server {
    admitter: Admitter,
    tls: Option<TlsAcceptor>,
    durations: Durations,
    pub routes: Vec<Arc<dyn Route>>,
    /// A condition of `/readyz`. Its error says what it waits for, and ends each connection after its answer.
    pub readiness: Box<dyn Fn() -> Result<(), String> + Send + Sync>,
    pub gate: Option<Box<dyn Gate>>,
    /// A second listener, which serves only probes and metrics, since a gate cannot tell who calls there.
    pub probes: Option<TcpListener>,
    /// Is told of every admission request, on that request's path.
    pub tally: Box<dyn Fn(&Answered) + Send + Sync>,
    /// What `/metrics` shows.
    pub registry: Registry,
}

/// Answers POST requests on one more path.
pub trait Route: Send + Sync {
    fn path(&self) -> &'static str;

    /// The body has been read within the request-size limit. The caller gives up soon after `deadline`.
    fn handle(&self, request: Request<Bytes>, deadline: Instant) -> BoxFuture<'_, Response>;
}

/// How an admission request ended.
#[derive(Clone, Copy, Debug)]
pub struct Answered {
    pub stage: Stage,
    pub lane: Option<Lane>,
    /// `allow`, `deny` or `error`.
    pub outcome: &'static str,
    pub is_dry_run: bool,
    pub is_patched: bool,
    pub took: Duration,
}

/// Who may ask for a verdict, and who may learn of tenants' policies. Without a gate, anybody may do either.
pub trait Gate: Send + Sync {
    /// Turns the path of every request but probes and scrapes into its route, or refuses it before its body is read.
    fn route<'a>(&'a self, caller: IpAddr, path: &'a str) -> BoxFuture<'a, Result<&'a str, Box<Response>>>;

    /// Is told of a request that was given up before its answer. The API server shows its path to whoever made it.
    fn note_unanswered(&self, path: &str);

    /// Refuses a scrape's bearer token, unless it may see all series. A scrape without one sees no tenant's.
    fn admit_scraper<'a>(&'a self, token: &'a str) -> BoxFuture<'a, Result<(), Box<Response>>>;
}

/// Tells the gate if it is dropped with the request still in it, as it is when the client closes the connection.
struct Pending<'a>(Option<(&'a dyn Gate, Uri)>);

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if let Some((gate, uri)) = &self.0 {
            gate.note_unanswered(uri.path());
        }
    }
}

/// Marks the answer to a request whose body broke off or stalled. Its client will hardly read it.
#[derive(Clone, Copy)]
struct Unread;

/// The other end of a connection.
#[derive(Clone)]
struct Peer {
    /// None on the listener for probes and metrics.
    caller: Option<IpAddr>,
    connection: Arc<Connection>,
}

enum Target<'a> {
    Admission(Stage, Option<Lane>),
    Extra(&'a dyn Route),
}

impl Server {
    /// A server of plain HTTP.
    pub fn new(admitter: Admitter) -> Self {
        let mut registry = Registry::default();
        Self {
            durations: metrics::register(&admitter, &mut registry),
            admitter,
            tls: None,
            routes: Vec::new(),
            readiness: Box::new(|| Ok(())),
            gate: None,
            probes: None,
            tally: Box::new(|_| {}),
            registry,
        }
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

    /// Serves until `shutdown` completes, then finishes the requests under way.
    pub async fn serve(mut self, listener: TcpListener, shutdown: impl Future<Output = ()>) {
        let probes = self.probes.take();
        let server = Arc::new(self);
        let (connections, open) = (GracefulShutdown::new(), Connections::within_descriptors());
        let accept = async {
            loop {
                let (accepted, is_probe) = tokio::select! {
                    accepted = listener.accept() => (accepted, false),
                    Some(accepted) = OptionFuture::from(probes.as_ref().map(TcpListener::accept)) => (accepted, true),
                };
                match accepted {
                    Ok((stream, address)) => {
                        let client = address.ip().to_canonical();
                        let connection = open.admit(client).await;
                        let peer = Peer { caller: (!is_probe).then_some(client), connection: connection.clone() };
                        let serving = server.clone().connect(stream, peer, connections.watcher());
                        tokio::spawn(async move {
                            tokio::select! {
                                () = serving => {}
                                () = connection.closed() => {}
                            }
                        });
                    }
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        open.close_one();
                        tokio::time::sleep(ACCEPT_PAUSE).await;
                    }
                }
            }
        };
        tokio::select! {
            _ = accept => {}
            () = shutdown => {}
        }
        drop((listener, probes));
        if timeout(server.admitter.limits().request_time, connections.shutdown()).await.is_err() {
            tracing::warn!("stopped with connections still open");
        }
    }

    async fn connect(self: Arc<Self>, stream: TcpStream, peer: Peer, watcher: Watcher) {
        let _ = stream.set_nodelay(true);
        let Some(tls) = self.tls.clone() else { return self.serve_connection(stream, peer, watcher).await };
        match timeout(HANDSHAKE_TIME, tls.accept(stream)).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(stream) => self.serve_connection(stream, peer, watcher).await,
            Err(error) => tracing::debug!(%error, "TLS handshake failed"),
        }
    }

    async fn serve_connection<S>(self: Arc<Self>, stream: S, peer: Peer, watcher: Watcher)
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let service = service_fn(move |request| self.clone().answer(peer.clone(), request));
        let mut builder = auto::Builder::new(TokioExecutor::new()).http1_only();
        builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_TIME);
        if let Err(error) = watcher.watch(builder.serve_connection(TokioIo::new(stream), service)).await {
            tracing::debug!(%error, "connection ended");
        }
    }

    async fn answer(self: Arc<Self>, peer: Peer, request: Request<Incoming>) -> Result<Response, Infallible> {
        let mut pending = Pending(self.gate.as_deref().map(|gate| (gate, request.uri().clone())));
        peer.connection.wait();
        let mut response = self.handle(&peer, request).await;
        peer.connection.answered();
        if response.extensions().get::<Unread>().is_none() {
            pending.0.take();
        }
        // A client that is told to reconnect finds a ready replica. One whose idle connection is closed under it
        // may lose a request.
        if (self.readiness)().is_err() || peer.connection.should_end() {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(response)
    }

    async fn handle(&self, peer: &Peer, request: Request<Incoming>) -> Response {
        let start = Instant::now();
        let route = match (request.uri().path(), peer.caller, &self.gate) {
            ("/healthz", ..) => return text(StatusCode::OK, "ok"),
            ("/readyz", ..) => return self.readiness(),
            ("/metrics", ..) => return self.metrics(request.headers()).await,
            (_, None, _) => {
                return text(StatusCode::FORBIDDEN, "this address serves only /readyz, /healthz and /metrics");
            }
            (path, _, None) => path,
            (path, Some(address), Some(gate)) => match gate.route(address, path).await {
                Ok(route) => route,
                Err(refusal) => return *refusal,
            },
        };
        let Some(target) = self.target(route) else {
            return text(StatusCode::NOT_FOUND, "the paths are /validate, /mutate, /readyz, /healthz and /metrics");
        };
        if request.method() != Method::POST {
            return text(StatusCode::METHOD_NOT_ALLOWED, "POST an AdmissionReview as JSON");
        }
        let deadline = start + time_allowed(request.uri(), self.admitter.limits().request_time);
        let (head, body) = request.into_parts();
        let body = match self.read(body, deadline).await {
            Ok(body) => body,
            Err((status, cause)) => {
                let mut refusal = text(status, format_args!("the request {cause}"));
                if status != StatusCode::PAYLOAD_TOO_LARGE {
                    refusal.extensions_mut().insert(Unread);
                }
                return refusal;
            }
        };
        peer.connection.work();
        let (stage, lane) = match target {
            Target::Extra(route) => return route.handle(Request::from_parts(head, body), deadline).await,
            Target::Admission(stage, lane) => (stage, lane),
        };
        let traceparent = head.headers.get("traceparent").and_then(|header| header.to_str().ok());
        let span = debug_span!("admission", ?stage, lane = lane.map(Lane::path), outcome = Empty, traceparent);
        let mut answered =
            Answered { stage, lane, outcome: "error", is_dry_run: false, is_patched: false, took: Duration::ZERO };
        let response = self.admit(&mut answered, &body, deadline).instrument(span.clone()).await;
        span.record("outcome", answered.outcome);
        answered.took = start.elapsed();
        let stage = if stage == Stage::Mutate { "mutate" } else { "validate" };
        let labels = [("stage", stage), ("outcome", answered.outcome)];
        self.durations.get_or_create(&labels).observe(answered.took.as_secs_f64());
        (self.tally)(&answered);
        response
    }

    fn target(&self, path: &str) -> Option<Target<'_>> {
        let (stage, rest) = match (path.strip_prefix("/validate"), path.strip_prefix("/mutate")) {
            (Some(rest), _) => (Stage::Validate, rest),
            (_, Some(rest)) => (Stage::Mutate, rest),
            _ => return self.routes.iter().find(|route| route.path() == path).map(|route| Target::Extra(&**route)),
        };
        let lane = Lane::ALL.into_iter().find(|lane| rest.strip_prefix('/') == Some(lane.path()));
        (rest.is_empty() || lane.is_some()).then_some(Target::Admission(stage, lane))
    }

    async fn read(&self, mut body: Incoming, deadline: Instant) -> Result<Bytes, (StatusCode, String)> {
        let limits = self.admitter.limits();
        let too_large = |body| {
            tokio::spawn(timeout_at(deadline.into(), discard(body)));
            (StatusCode::PAYLOAD_TOO_LARGE, limits.breach(Limit::RequestSize).to_string())
        };
        if body.size_hint().lower() > limits.request_size.0 as u64 {
            return Err(too_large(body));
        }
        let read = timeout_at(deadline.into(), Limited::new(&mut body, limits.request_size.0).collect()).await;
        match read {
            Ok(Ok(body)) => Ok(body.to_bytes()),
            Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large(body)),
            Ok(Err(error)) => Err((StatusCode::BAD_REQUEST, format!("could not be read: {error}"))),
            Err(_) => Err((StatusCode::REQUEST_TIMEOUT, limits.breach(Limit::RequestTime).to_string())),
        }
    }

    async fn admit(&self, answered: &mut Answered, body: &[u8], deadline: Instant) -> Response {
        let (review, version) = match request_of::<Review>(body) {
            Ok(parsed) => parsed,
            Err(error) => return text(StatusCode::BAD_REQUEST, error),
        };
        answered.is_dry_run = review.is_dry_run();
        match self.admitter.admit(answered.stage, answered.lane, review, deadline).await {
            Ok(answer) => {
                answered.outcome = answer.outcome();
                answered.is_patched = answer.patch.is_some();
                answer.into_response(version)
            }
            Err(cause) => text(StatusCode::SERVICE_UNAVAILABLE, cause),
        }
    }

    fn readiness(&self) -> Response {
        match (self.readiness)() {
            Err(waiting) => text(StatusCode::SERVICE_UNAVAILABLE, waiting),
            Ok(()) if self.admitter.set.borrow().is_none() => {
                text(StatusCode::SERVICE_UNAVAILABLE, "waiting for the policies")
            }
            Ok(()) => text(StatusCode::OK, "ok"),
        }
    }

    async fn metrics(&self, headers: &HeaderMap) -> Response {
        let token = headers.get(AUTHORIZATION).and_then(|header| header.to_str().ok()?.strip_prefix("Bearer "));
        if let Some((gate, token)) = self.gate.as_ref().zip(token)
            && let Err(refusal) = gate.admit_scraper(token).await
        {
            return *refusal;
        }
        let mut body = String::new();
        if let Err(error) = prometheus_client::encoding::text::encode(&mut body, &self.registry) {
            return text(StatusCode::INTERNAL_SERVER_ERROR, error);
        }
        if self.gate.is_some() && token.is_none() {
            body = body.split_inclusive('\n').filter(|line| !names_tenant(line)).collect();
        }
        respond(StatusCode::OK, "application/openmetrics-text; version=1.0.0; charset=utf-8", body)
    }
}

/// A client that is cut off while it writes never reads why. The API server would then show the user the whole URL.
async fn discard(mut body: Incoming) {
    while let Some(Ok(_)) = body.frame().await {}
}

/// The API server sends its timeout rounded up to a second. Answering before it ends lets the user see which policy
/// was slow.
fn time_allowed(uri: &Uri, request_time: Duration) -> Duration {
    let mut query = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    let seconds =
        query.find(|(key, _)| key == "timeout").and_then(|(_, value)| value.strip_suffix('s')?.parse::<u32>().ok());
    seconds.map_or(request_time, |seconds| request_time.min(Duration::from_secs(seconds.into()) * 4 / 5))
}
