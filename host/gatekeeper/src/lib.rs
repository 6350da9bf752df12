//! Serves Gatekeeper's kinds in a cluster.
//!
//! [`Gatekeeper`] follows templates, Constraints, mutators and the rest, has `witgate_compat` translate them, and
//! contributes the result to admission's one set of policies. It also fills `data.inventory`, asks providers of
//! external data, and guards these kinds when they are written. [`check`] says what stands in the way of moving over.
//!
//! - Nothing of Gatekeeper's is written but by the lease holder in [`Mode::Own`], and no CRD is ever deleted.
//! - Nothing is contributed before all objects are listed and loaded, and `data.inventory` is filled.
//! - A broken update leaves the last good revision in force. A Constraint that has none fails under its action.
//! - At rest it makes no request but watches, and a rare search for a synced kind that the cluster lacks.

mod definitions;
mod follower;
mod guard;
mod kinds;
mod metrics;
mod migrate;
mod mirror;
mod options;
mod presence;
mod providers;
mod reading;
mod sync;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

pub use definitions::served_kinds;
pub use migrate::check;
pub use options::Options;
use parking_lot::{Mutex, RwLock};
use prometheus_client::registry::Registry;
use rustls::client::ResolvesClientCert;
use serde_json::Value;
use tokio::sync::{Notify, watch};
use witgate_admission::{Contribution, Coverage};
use witgate_api::model::Id;
pub use witgate_cluster::Mode;
use witgate_compat::IGNORE_LABEL;
use witgate_evaluate::World;
use witgate_services::Services;
use witgate_webhook::{Answered, Route};

pub use witgate_api::model::READER;

/// What the controller shares with this crate.
pub struct Setup {
    pub services: Services,
    pub options: Options,
    pub coverage: watch::Receiver<Coverage>,
    /// For Providers that ask for a client certificate.
    pub identity: Arc<dyn ResolvesClientCert>,
}

/// What audit needs to know.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct View {
    /// [`Mode::Off`] until the first policies are contributed.
    pub mode: Mode,
    /// As stored, with their status.
    pub constraints: BTreeMap<Id, Arc<Value>>,
}

/// Audit's share of a Constraint's status.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AuditStatus {
    /// RFC 3339.
    pub timestamp: String,
    pub total: usize,
    pub violations: Vec<Value>,
}

/// Clones share everything.
#[derive(Clone)]
pub struct Gatekeeper(Arc<Shared>);

struct Shared {
    setup: Setup,
    /// Has the follower look at everything again.
    wake: Arc<Notify>,
    contribution: watch::Sender<Contribution>,
    view: watch::Sender<Arc<View>>,
    audited: Mutex<HashMap<Id, Arc<AuditStatus>>>,
    providers: RwLock<HashMap<String, Arc<providers::Provider>>>,
    metrics: metrics::Metrics,
}

impl Gatekeeper {
    pub fn new(setup: Setup) -> Self {
        let awaited = (setup.options.mode != Some(Mode::Off)).then(|| "the list of Gatekeeper's kinds".to_owned());
        setup.services.evaluator.inventory().declare(Vec::new());
        Self(Arc::new(Shared {
            setup,
            wake: Arc::default(),
            contribution: watch::Sender::new(Contribution { awaited, ..Contribution::default() }),
            view: watch::Sender::default(),
            audited: Mutex::default(),
            providers: RwLock::default(),
            metrics: metrics::Metrics::default(),
        }))
    }

    /// For admission. While it only observes, the policies have actions in audit alone.
    pub fn contribution(&self) -> watch::Receiver<Contribution> {
        self.0.contribution.subscribe()
    }

    pub fn view(&self) -> watch::Receiver<Arc<View>> {
        self.0.view.subscribe()
    }

    /// Replaces the last report. A Constraint that is not in it keeps what its status says.
    pub fn report_audit(&self, statuses: HashMap<Id, AuditStatus>) {
        *self.0.audited.lock() = statuses.into_iter().map(|(id, status)| (id, Arc::new(status))).collect();
        self.0.wake.notify_one();
    }

    /// The setup's world, with external data.
    pub fn world(&self) -> Arc<dyn World> {
        self.0.clone()
    }

    /// For the [`Server`](witgate_webhook::Server).
    pub fn routes(&self) -> Vec<Arc<dyn Route>> {
        guard::routes(&self.0)
    }

    pub fn register_metrics(&self, registry: &mut Registry) {
        if self.0.setup.options.mode != Some(Mode::Off) {
            self.0.metrics.register(registry);
        }
    }

    /// Counts a request in Gatekeeper's metrics.
    pub fn tally(&self, answered: &Answered) {
        self.0.metrics.count_request(answered);
    }

    /// Runs for ever.
    pub async fn run(self) {
        if self.0.setup.options.mode == Some(Mode::Off) {
            return std::future::pending().await;
        }
        follower::run(&self.0).await;
    }
}

/// The text at a JSON pointer, or none.
fn text<'a>(value: &'a Value, pointer: &str) -> &'a str {
    value.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

/// The items of a list that may be absent.
fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn id_of(object: &Value) -> Id {
    let namespace = object["metadata"]["namespace"].as_str().map(str::to_owned);
    Id { kind: text(object, "/kind").to_owned(), namespace, name: text(object, "/metadata/name").to_owned() }
}
