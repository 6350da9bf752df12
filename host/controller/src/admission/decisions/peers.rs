//! How replicas find and ask each other. Each keeps a Lease that holds its address.

use std::{net::SocketAddr, time::Duration};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Api, Client, Config, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams},
};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{Answer, Question};
use crate::admission::Admission;

/// Where replicas ask each other.
pub const PATH: &str = "/decisions/replica";
const LABEL: &str = "witgate.dev/replica";
const ADDRESS: &str = "witgate.dev/address";
const LIFETIME: SignedDuration = SignedDuration::from_secs(150);
const PATIENCE: Duration = Duration::from_secs(3);

/// How replicas reach each other's webhook port.
#[derive(Clone)]
pub struct Peers {
    /// This replica's, as the others dial it.
    pub address: SocketAddr,
    /// A name in every replica's certificate.
    pub server_name: String,
    /// The authorities that sign those certificates, in PEM.
    pub ca: watch::Receiver<String>,
}

pub(super) struct Peer {
    pub(super) name: String,
    address: SocketAddr,
}

/// The Leases of all replicas, as one of them sees them.
#[derive(Clone)]
pub struct ReplicaLeases {
    api: Api<Lease>,
    instance: String,
    address: SocketAddr,
}

impl ReplicaLeases {
    /// For the replica that is named `instance` and listens on `address`.
    pub fn new(client: Client, namespace: &str, instance: String, address: SocketAddr) -> Self {
        Self { api: Api::namespaced(client, namespace), instance, address }
    }

    /// The name of this replica's Lease.
    pub fn name(&self) -> String {
        format!("replica-{}", self.instance)
    }

    /// Writes this replica's Lease, with these annotations beside its address.
    pub async fn renew(&self, mut annotations: Value) -> kube::Result<()> {
        annotations[ADDRESS] = json!(self.address);
        let lease = json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": self.name(), "labels": {LABEL: "true"}, "annotations": annotations},
            "spec": {
                "holderIdentity": self.instance,
                "leaseDurationSeconds": LIFETIME.as_secs(),
                "renewTime": format!("{:.6}", Timestamp::now()),
            },
        });
        self.api.patch(&self.name(), &PatchParams::apply("witgate").force(), &Patch::Apply(lease)).await.map(drop)
    }

    pub async fn list(&self) -> kube::Result<Vec<Lease>> {
        Ok(self.api.list(&ListParams::default().labels(LABEL)).await?.items)
    }

    pub async fn delete(&self, name: &str) -> kube::Result<()> {
        self.api.delete(name, &DeleteParams::default()).await.map(drop)
    }

    /// Whether a Lease has not expired.
    pub fn is_current(lease: &Lease) -> bool {
        let renewed = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
        renewed.is_some_and(|renewed| Timestamp::now().duration_since(renewed.0) < LIFETIME)
    }
}

pub(super) async fn others(Admission { services, peers, .. }: &Admission) -> kube::Result<Vec<Peer>> {
    let instance = &services.options.pod_name;
    let leases = ReplicaLeases::new(services.cluster.client(), &services.namespace, instance.clone(), peers.address);
    let peer = |lease: Lease| {
        Some(Peer { address: lease.annotations().get(ADDRESS)?.parse().ok()?, name: lease.spec?.holder_identity? })
    };
    let announced = leases.list().await?.into_iter().filter(ReplicaLeases::is_current).filter_map(peer);
    // A replica that is gone may have left its address to this one.
    Ok(announced.filter(|peer| peer.name != *instance && peer.address != peers.address).collect())
}

impl Peer {
    /// The peer checks the question's secret for itself, so replicas need no credentials for each other.
    pub(super) async fn ask(
        &self,
        peers: &Peers,
        question: &Question,
    ) -> Result<Answer, Box<dyn std::error::Error + Send + Sync>> {
        let ca = peers.ca.borrow().clone();
        let authorities = CertificateDer::pem_slice_iter(ca.as_bytes()).map(|der| der.map(|der| der.to_vec()));
        let mut config = Config::new(format!("https://{}", self.address).parse()?);
        config.root_cert = Some(authorities.collect::<Result<_, _>>()?);
        config.tls_server_name = Some(peers.server_name.clone());
        config.default_retry = false;
        let client = Client::try_from(config)?;
        let request =
            http::Request::post(PATH).header("content-type", "application/json").body(serde_json::to_vec(question)?)?;
        Ok(tokio::time::timeout(PATIENCE, client.request(request)).await??)
    }
}
