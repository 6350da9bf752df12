//! How replicas find and ask each other. Each keeps a Lease that holds its address.

use std::{net::SocketAddr, time::Duration};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Api, Client, Config, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams},
};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::json;
use tokio::sync::watch;
use witgate_cluster::explain;

use super::{Answer, Question};
use crate::Setup;

/// Where replicas ask each other.
pub const PATH: &str = "/decisions/replica";
const LABEL: &str = "witgate.dev/replica";
const ADDRESS: &str = "witgate.dev/address";
const RENEW: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(2);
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

fn leases(setup: &Setup) -> Api<Lease> {
    Api::namespaced(setup.services.cluster.client(), &setup.services.namespace)
}

fn lease_name(setup: &Setup) -> String {
    format!("replica-{}", setup.instance)
}

/// Keeps this replica's Lease for ever, and removes those of replicas that crashed.
pub(crate) async fn announce(setup: &Setup) {
    loop {
        let renewed = renew(setup).await;
        if let Err(error) = &renewed {
            tracing::warn!(cause = explain(error), "cannot announce this replica to the others");
        }
        tokio::time::sleep(if renewed.is_ok() { RENEW } else { RETRY }).await;
    }
}

async fn renew(setup: &Setup) -> kube::Result<()> {
    let lease = json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": lease_name(setup), "labels": {LABEL: "true"}, "annotations": {ADDRESS: setup.peers.address}},
        "spec": {
            "holderIdentity": setup.instance,
            "leaseDurationSeconds": LIFETIME.as_secs(),
            "renewTime": format!("{:.6}", Timestamp::now()),
        },
    });
    leases(setup).patch(&lease_name(setup), &PatchParams::apply("witgate").force(), &Patch::Apply(lease)).await?;
    if *setup.services.leader.borrow() {
        for lease in announced(setup).await?.iter().filter(|lease| !is_current(lease)) {
            leases(setup).delete(&lease.name_any(), &DeleteParams::default()).await?;
        }
    }
    Ok(())
}

pub(crate) async fn withdraw(setup: &Setup) {
    // One that stays behind expires.
    let _ = tokio::time::timeout(PATIENCE, leases(setup).delete(&lease_name(setup), &DeleteParams::default())).await;
}

async fn announced(setup: &Setup) -> kube::Result<Vec<Lease>> {
    Ok(leases(setup).list(&ListParams::default().labels(LABEL)).await?.items)
}

fn is_current(lease: &Lease) -> bool {
    let renewed = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
    renewed.is_some_and(|renewed| Timestamp::now().duration_since(renewed.0) < LIFETIME)
}

pub(super) async fn others(setup: &Setup) -> kube::Result<Vec<Peer>> {
    let peer = |lease: Lease| {
        Some(Peer { address: lease.annotations().get(ADDRESS)?.parse().ok()?, name: lease.spec?.holder_identity? })
    };
    let peers = announced(setup).await?.into_iter().filter(is_current).filter_map(peer);
    // A replica that is gone may have left its address to this one.
    Ok(peers.filter(|peer| peer.name != setup.instance && peer.address != setup.peers.address).collect())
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
