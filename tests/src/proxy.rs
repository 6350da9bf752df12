//! What kube-proxy does for a Service with several Pods.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::Replica;

const PROBE_PERIOD: Duration = Duration::from_millis(250);

/// Hands each new connection to the next ready replica, and leaves open ones alone. It never retries, so a replica
/// that stops listening before it has been seen unready loses requests here as it would in a cluster.
pub(crate) struct Proxy {
    endpoints: Arc<Mutex<Vec<SocketAddr>>>,
    _tasks: JoinSet<()>,
}

impl Proxy {
    pub(crate) async fn start(service: SocketAddr, replicas: Vec<Arc<Replica>>) -> Self {
        let listener = TcpListener::bind(service).await.expect("the Service's address is free");
        let endpoints = Arc::<Mutex<Vec<SocketAddr>>>::default();
        let mut tasks = JoinSet::new();
        tasks.spawn(probe(replicas, endpoints.clone()));
        tasks.spawn(forward(listener, endpoints.clone()));
        Self { endpoints, _tasks: tasks }
    }

    pub(crate) fn endpoints(&self) -> Vec<SocketAddr> {
        self.endpoints.lock().clone()
    }
}

async fn probe(replicas: Vec<Arc<Replica>>, endpoints: Arc<Mutex<Vec<SocketAddr>>>) {
    loop {
        let mut ready = Vec::new();
        for replica in &replicas {
            if replica.get("/readyz").await.is_ok() {
                ready.push(replica.address());
            }
        }
        *endpoints.lock() = ready;
        tokio::time::sleep(PROBE_PERIOD).await;
    }
}

async fn forward(listener: TcpListener, endpoints: Arc<Mutex<Vec<SocketAddr>>>) {
    for turn in 0_usize.. {
        let (mut client, _) = listener.accept().await.expect("a connection");
        let ready = endpoints.lock().clone();
        let Some(endpoint) = turn.checked_rem(ready.len()).map(|index| ready[index]) else { continue };
        tokio::spawn(async move {
            let mut replica = TcpStream::connect(endpoint).await?;
            client.set_nodelay(true).and(replica.set_nodelay(true))?;
            copy_bidirectional(&mut client, &mut replica).await
        });
    }
}
