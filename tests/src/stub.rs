//! An HTTP server that says what a test tells it to.

use std::{net::SocketAddr, sync::Arc};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{net::TcpListener, task::JoinSet};
use tokio_rustls::TlsAcceptor;

/// A request that a [`Stub`] has had.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StubRequest {
    /// With its query.
    pub path: String,
    pub authorization: Option<String>,
    pub body: String,
}

pub enum Reply {
    Body(Vec<u8>),
    Json(serde_json::Value),
    /// A body, and the address of the next page.
    Page(Vec<u8>, String),
    /// A status, with one header.
    Status(u16, &'static str, String),
    NotFound,
    Never,
}

/// Listens on loopback until it is dropped.
pub struct Stub {
    address: SocketAddr,
    requests: Arc<Mutex<Vec<StubRequest>>>,
    _server: JoinSet<()>,
}

impl Stub {
    pub async fn start(reply: impl Fn(&StubRequest) -> Reply + Send + Sync + 'static) -> Self {
        Self::listen(None, reply).await
    }

    pub(crate) async fn listen(
        tls: Option<TlsAcceptor>,
        reply: impl Fn(&StubRequest) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
        let (address, requests) = (listener.local_addr().expect("a bound socket"), Arc::<Mutex<Vec<_>>>::default());
        let log = requests.clone();
        let reply = Arc::new(move |request: StubRequest| {
            log.lock().push(request.clone());
            reply(&request)
        });
        let mut server = JoinSet::new();
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let (reply, tls) = (reply.clone(), tls.clone());
                let service = service_fn(move |request| answer(reply.clone(), request));
                connections.spawn(async move {
                    let http = http1::Builder::new();
                    match tls {
                        Some(tls) => {
                            http.serve_connection(TokioIo::new(tls.accept(stream).await.ok()?), service).await.ok()
                        }
                        None => http.serve_connection(TokioIo::new(stream), service).await.ok(),
                    }
                });
            }
        });
        Self { address, requests, _server: server }
    }

    /// With its port.
    pub fn host(&self) -> String {
        self.address.to_string()
    }

    pub(crate) fn port(&self) -> u16 {
        self.address.port()
    }

    pub fn requests(&self) -> Vec<StubRequest> {
        self.requests.lock().clone()
    }
}

async fn answer(
    reply: Arc<impl Fn(StubRequest) -> Reply>,
    request: Request<Incoming>,
) -> hyper::Result<Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let body = text(&body.collect().await?.to_bytes());
    let authorization = head.headers.get("authorization").map(|value| text(value.as_bytes()));
    let response = match reply(StubRequest { path: head.uri.to_string(), authorization, body }) {
        Reply::Body(bytes) => Response::builder().body(bytes.into()),
        Reply::Json(json) => {
            Response::builder().header("content-type", "application/json").body(json.to_string().into())
        }
        Reply::Page(bytes, next) => {
            Response::builder().header("link", format!("<{next}>; rel=\"next\"")).body(bytes.into())
        }
        Reply::Status(status, name, value) => {
            Response::builder().status(status).header(name, value).body(Full::default())
        }
        Reply::NotFound => Response::builder().status(404).body(Full::default()),
        Reply::Never => std::future::pending().await,
    };
    Ok(response.expect("a valid response"))
}
