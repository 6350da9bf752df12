//! Judges what is already in a cluster, and reports it.
//!
//! A director gives each owner of policies a plan and a worker. Watches of metadata tell the workers which objects have
//! changed. A worker reads those, judges them and posts its results on a board. From there they go into Reports, the
//! status of Constraints, and metrics.
//!
//! - Only the lease holder audits, and only the kinds that some policy matches.
//! - Objects pass through a page at a time. What stays of each is its version and its results.
//! - A policy sees an object again only when something that its verdict follows from has changed.
//! - Owners do not wait for each other: each has its own reads, turns and Reports.
//! - A worker posts nothing before it has caught up, so a restart rewrites no Report.
//! - No result quotes a Secret, and no namespace's Report quotes another namespace.

mod board;
mod case;
mod constraints;
mod director;
mod fetch;
mod kinds;
mod mail;
mod memo;
mod metrics;
mod plan;
mod privacy;
mod reports;
mod worker;

use std::{
    collections::HashSet,
    future::pending,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    sync::Arc,
    time::Duration,
};

use prometheus_client::registry::Registry;
use tokio::sync::{Semaphore, watch};
use witgate_admission::Progress;
use witgate_api::model::Owner;
use witgate_cluster::{Account, tasks};
use witgate_evaluate::PolicySet;
use witgate_gatekeeper::{Gatekeeper, READER};
use witgate_services::Services;

use crate::{board::Board, mail::Post, metrics::Metrics};

/// How many tenants' objects are judged at a time. Tenants that are slow share one more turn.
const TENANT_TURNS: usize = 4;

#[derive(Clone, Debug)]
pub struct Options {
    /// How often to look at what no watch shows. Zero switches audit off.
    pub interval: Duration,
    /// The most entries in a Constraint's status.
    pub violations_limit: usize,
    pub reports: bool,
}

impl Options {
    /// A worker's rest after each pass, which bounds how often its results are written.
    fn rest(&self) -> Duration {
        (self.interval / 12).min(Duration::from_secs(5))
    }

    /// How long changes are gathered before they are acted on.
    fn gathering(&self) -> Duration {
        self.rest().min(Duration::from_millis(300))
    }
}

/// What the controller shares with this crate.
pub struct Setup {
    pub services: Services,
    pub options: Options,
    pub gatekeeper: Gatekeeper,
    pub sets: watch::Receiver<Option<Arc<PolicySet>>>,
    pub progress: watch::Receiver<Progress>,
    /// The owners whose policies in the set only stand in for those that are loading.
    pub loading: watch::Receiver<HashSet<Owner>>,
}

pub struct Audit {
    setup: Arc<Setup>,
    metrics: Arc<Metrics>,
}

/// What the parts share during one hold of the lease.
struct Term {
    setup: Arc<Setup>,
    metrics: Arc<Metrics>,
    /// Has the rights of `readRules`.
    reader: Account,
    post: Arc<Post>,
    board: Arc<Board>,
    quick_turns: Semaphore,
    slow_turns: Semaphore,
}

impl Audit {
    pub fn new(setup: Setup) -> Self {
        Self { setup: Arc::new(setup), metrics: Arc::default() }
    }

    pub fn register_metrics(&self, registry: &mut Registry) {
        self.metrics.register(registry);
    }

    /// Runs for ever.
    pub async fn run(self) {
        let mut leader = self.setup.services.leader.clone();
        while !self.setup.options.interval.is_zero() && leader.wait_for(|leads| *leads).await.is_ok() {
            tokio::select! {
                () = self.lead() => return,
                () = async { drop(leader.wait_for(|leads| !leads).await) } => {}
            }
            self.metrics.withdraw();
            self.setup.gatekeeper.report_audit(Default::default());
        }
        pending().await
    }

    /// Runs until it is dropped.
    async fn lead(&self) {
        let term = Arc::new(Term {
            setup: self.setup.clone(),
            metrics: self.metrics.clone(),
            reader: self.setup.services.cluster.as_service_account(&self.setup.services.namespace, READER),
            post: Arc::default(),
            board: Arc::default(),
            quick_turns: Semaphore::new(TENANT_TURNS),
            slow_turns: Semaphore::new(1),
        });
        let _director = tasks::spawn("directing audit", director::run(term.clone()));
        let _constraints = tasks::spawn("the audit results of Constraints", constraints::run(term.clone()));
        let reports = || reports::run(self.setup.services.clone(), self.setup.gatekeeper.world(), term.board.clone());
        let _reports = self.setup.options.reports.then(|| tasks::spawn("audit's Reports", reports()));
        pending().await
    }
}

/// Tells values apart within this process. It is never stored.
fn fingerprint(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
