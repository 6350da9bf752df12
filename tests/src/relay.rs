//! The network between a replica and the API server.

use std::net::Ipv4Addr;

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};

use crate::TestCluster;

/// Passes connections on to the API server until it is dropped. See [`Replica::spawn_behind`](crate::Replica::spawn_behind).
pub struct Relay {
    pub(crate) port: u16,
    is_cut: watch::Sender<bool>,
    _server: JoinSet<()>,
}

impl Relay {
    pub async fn start(cluster: &TestCluster) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.expect("a free port");
        let (port, api_port) = (listener.local_addr().expect("a bound socket").port(), cluster.plane().port);
        let ((is_cut, cut), mut server) = (watch::channel(false), JoinSet::new());
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, api_port, cut.clone()));
            }
        });
        Self { port, is_cut, _server: server }
    }

    /// From now on no byte passes, and no connection is closed.
    pub fn cut(&self) {
        self.is_cut.send_replace(true);
    }

    /// New connections work again. The old ones hang for ever, as when an API server's machine has lost power.
    pub fn restore(&self) {
        self.is_cut.send_replace(false);
    }
}

async fn relay(mut client: TcpStream, api_port: u16, mut cut: watch::Receiver<bool>) -> Option<()> {
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, api_port)).await.ok()?;
    client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
    tokio::select! {
        biased;
        () = async { drop(cut.wait_for(|is_cut| *is_cut).await) } => std::future::pending().await,
        copied = copy_bidirectional(&mut client, &mut server) => copied.ok().map(drop),
    }
}
