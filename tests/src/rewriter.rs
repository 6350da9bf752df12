//! A platform that changes webhook configurations as they are written.
//!
//! The API server shows those to no mutating webhook or policy, so this stands in front of it.

use std::{net::Ipv4Addr, sync::Arc};

use http_body_util::BodyExt;
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use kube::{Client, Config, client::Body};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::Value;
use tokio::{net::TcpListener, task::JoinSet};

use crate::TestCluster;

type Rewrite = Arc<dyn Fn(&mut Value) + Send + Sync>;

/// Passes requests on with their tokens until it is dropped. See [`Replica::spawn_through`](crate::Replica::spawn_through).
pub struct Rewriter {
    pub(crate) port: u16,
    _server: JoinSet<()>,
}

impl Rewriter {
    /// `rewrite` gets each body that is JSON.
    pub async fn start(cluster: &TestCluster, rewrite: impl Fn(&mut Value) + Send + Sync + 'static) -> Self {
        let (plane, rewrite): (_, Rewrite) = (cluster.plane(), Arc::new(rewrite));
        let mut config = Config::new(format!("https://127.0.0.1:{}", plane.port).parse().expect("a valid address"));
        let authority = CertificateDer::from_pem_slice(plane.authority.pem().as_bytes()).expect("PEM");
        (config.root_cert, config.default_retry) = (Some(vec![authority.to_vec()]), false);
        let (client, acceptor) = (Client::try_from(config).expect("a client"), plane.authority.acceptor());
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.expect("a free port");
        let (port, mut server) = (listener.local_addr().expect("a bound socket").port(), JoinSet::new());
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let (client, rewrite, acceptor) = (client.clone(), rewrite.clone(), acceptor.clone());
                let service = service_fn(move |request| forward(client.clone(), rewrite.clone(), request));
                connections.spawn(async move {
                    stream.set_nodelay(true).ok()?;
                    let stream = TokioIo::new(acceptor.accept(stream).await.ok()?);
                    http1::Builder::new().serve_connection(stream, service).await.ok()
                });
            }
        });
        Self { port, _server: server }
    }
}

async fn forward(client: Client, rewrite: Rewrite, request: Request<Incoming>) -> kube::Result<Response<Body>> {
    let (mut head, body) = request.into_parts();
    let mut body = body.collect().await.map_err(kube::Error::HyperError)?.to_bytes().to_vec();
    if let Ok(mut object) = serde_json::from_slice(&body) {
        rewrite(&mut object);
        body = object.to_string().into_bytes();
        head.headers.remove("content-length");
    }
    client.send(Request::from_parts(head, Body::from(body))).await
}
