//! The receiving end of OTLP.

use std::{net::SocketAddr, sync::Arc};

use http_body_util::BodyExt;
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{net::TcpListener, task::JoinSet};

use crate::items;

/// Keeps the spans that are posted to it, until it is dropped.
pub struct Collector {
    address: SocketAddr,
    spans: Arc<Mutex<Vec<Value>>>,
    _server: JoinSet<()>,
}

impl Collector {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
        let (address, spans) = (listener.local_addr().expect("a bound socket"), Arc::<Mutex<Vec<Value>>>::default());
        let (mut server, received) = (JoinSet::new(), spans.clone());
        server.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let receive = service_fn(|request| receive(request, &received));
                let _ = http1::Builder::new().serve_connection(TokioIo::new(stream), receive).await;
            }
        });
        Self { address, spans, _server: server }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn spans(&self) -> Vec<Value> {
        self.spans.lock().clone()
    }
}

async fn receive(request: Request<Incoming>, spans: &Mutex<Vec<Value>>) -> hyper::Result<Response<String>> {
    assert_eq!(request.uri().path(), "/v1/traces");
    let body: Value = serde_json::from_slice(&request.into_body().collect().await?.to_bytes()).expect("JSON");
    spans.lock().extend(items(&body["resourceSpans"][0]["scopeSpans"][0]["spans"]).cloned());
    Ok(Response::new("{}".to_owned()))
}
