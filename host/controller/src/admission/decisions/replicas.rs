//! How replicas find and ask each other. Each keeps a Lease that holds its address.

use std::{error::Error, net::SocketAddr, time::Duration};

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
use crate::Services;

/// Where replicas ask each other.
pub(crate) const REPLICA_PATH: &str = "/decisions/replica";
const LABEL: &str = "witgate.dev/replica";
const ADDRESS: &str = "witgate.dev/address";
const LIFETIME: SignedDuration = SignedDuration::from_secs(150);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

/// All replicas, as one of them sees them.
#[derive(Clone)]
pub(crate) struct Replicas {
    api: Api<Lease>,
    this: Replica,
    /// A name in every replica's certificate.
    server_name: String,
    /// The authorities that sign those certificates, in PEM.
    ca: watch::Receiver<String>,
}

#[derive(Clone)]
pub(super) struct Replica {
    pub(super) name: String,
    address: SocketAddr,
}

impl Replicas {
    pub(crate) fn new(Services { cluster, options, .. }: &Services, ca: watch::Receiver<String>) -> Self {
        let this = Replica { name: options.pod_name.clone(), address: SocketAddr::new(options.address, options.port) };
        Self {
            api: Api::namespaced(cluster.client(), &options.namespace),
            this,
            server_name: options.server_name(),
            ca,
        }
    }

    pub(crate) fn lease_name(&self) -> String {
        format!("replica-{}", self.this.name)
    }

    /// Writes this replica's Lease, with these annotations beside its address.
    pub(crate) async fn renew(&self, mut annotations: Value) -> kube::Result<()> {
        annotations[ADDRESS] = json!(self.this.address);
        let lease = json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": self.lease_name(), "labels": {LABEL: "true"}, "annotations": annotations},
            "spec": {
                "holderIdentity": self.this.name,
                "leaseDurationSeconds": LIFETIME.as_secs(),
                "renewTime": format!("{:.6}", Timestamp::now()),
            },
        });
        self.api.patch(&self.lease_name(), &PatchParams::apply("witgate").force(), &Patch::Apply(lease)).await.map(drop)
    }

    pub(crate) async fn leases(&self) -> kube::Result<Vec<Lease>> {
        Ok(self.api.list(&ListParams::default().labels(LABEL)).await?.items)
    }

    pub(crate) async fn delete(&self, name: &str) -> kube::Result<()> {
        self.api.delete(name, &DeleteParams::default()).await.map(drop)
    }

    /// Whether a Lease has not expired.
    pub(crate) fn is_current(lease: &Lease) -> bool {
        let renewed = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
        renewed.is_some_and(|renewed| Timestamp::now().duration_since(renewed.0) < LIFETIME)
    }

    pub(super) async fn others(&self) -> kube::Result<Vec<Replica>> {
        let replica = |lease: Lease| {
            let address = lease.annotations().get(ADDRESS)?.parse().ok()?;
            Some(Replica { name: lease.spec?.holder_identity?, address })
        };
        let announced = self.leases().await?.into_iter().filter(Self::is_current).filter_map(replica);
        // A replica that is gone may have left its address to this one.
        Ok(announced.filter(|other| other.name != self.this.name && other.address != self.this.address).collect())
    }

    /// The other replica checks the question's secret for itself, so replicas need no credentials for each other.
    pub(super) async fn ask(
        &self,
        other: &Replica,
        question: &Question,
    ) -> Result<Answer, Box<dyn Error + Send + Sync>> {
        let ca = self.ca.borrow().clone();
        let authorities = CertificateDer::pem_slice_iter(ca.as_bytes()).map(|der| der.map(|der| der.to_vec()));
        let mut config = Config::new(format!("https://{}", other.address).parse()?);
        config.root_cert = Some(authorities.collect::<Result<_, _>>()?);
        config.tls_server_name = Some(self.server_name.clone());
        config.default_retry = false;
        let client = Client::try_from(config)?;
        let request = http::Request::post(REPLICA_PATH)
            .header("content-type", "application/json")
            .body(serde_json::to_vec(question)?)?;
        Ok(tokio::time::timeout(REQUEST_TIMEOUT, client.request(request)).await??)
    }
}
