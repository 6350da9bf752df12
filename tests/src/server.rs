//! Somebody else's HTTPS server.

use std::{net::SocketAddr, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::{net::TcpListener, task::JoinSet};
use tokio_rustls::TlsAcceptor;

use crate::authority::Authority;

type Handler = Arc<dyn Fn(&str, &Value) -> Value + Send + Sync>;

/// Answers JSON with JSON on loopback, under an authority of its own, until it is dropped.
pub struct JsonServer {
    address: SocketAddr,
    authority: Authority,
    _server: JoinSet<()>,
}

impl JsonServer {
    /// `answer` gets each request's path and body.
    pub async fn start(answer: impl Fn(&str, &Value) -> Value + Send + Sync + 'static) -> Self {
        Self::listen(Authority::new(), None, Arc::new(answer)).await
    }

    /// With a certificate that is its own authority, and only for clients whom `clients`, in PEM, vouches for.
    pub async fn start_mutual(clients: &[u8], answer: impl Fn(&str, &Value) -> Value + Send + Sync + 'static) -> Self {
        Self::listen(Authority::self_signed_on_loopback(), Some(clients), Arc::new(answer)).await
    }

    async fn listen(authority: Authority, clients: Option<&[u8]>, handler: Handler) -> Self {
        let acceptor = authority.acceptor_for(clients);
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
        let address = listener.local_addr().expect("a bound socket");
        let mut server = JoinSet::new();
        server.spawn(serve(listener, acceptor, handler));
        Self { address, authority, _server: server }
    }

    pub fn url(&self, path: &str) -> String {
        format!("https://{}/{path}", self.address)
    }

    /// PEM, in base64.
    pub fn ca_bundle(&self) -> String {
        BASE64_STANDARD.encode(self.authority.pem())
    }
}

async fn serve(listener: TcpListener, acceptor: TlsAcceptor, handler: Handler) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        let (acceptor, handler) = (acceptor.clone(), handler.clone());
        connections.spawn(async move {
            stream.set_nodelay(true).ok()?;
            let stream = TokioIo::new(acceptor.accept(stream).await.ok()?);
            http1::Builder::new().serve_connection(stream, service_fn(|request| answer(&handler, request))).await.ok()
        });
    }
}

async fn answer(handler: &Handler, request: Request<Incoming>) -> hyper::Result<Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    let body = serde_json::from_slice(&body.collect().await?.to_bytes()).expect("the client sends JSON");
    let response = Response::builder().header("content-type", "application/json");
    Ok(response.body(handler(head.uri.path(), &body).to_string().into()).expect("a valid response"))
}
