//! Keeps a cluster's policies in force.
//!
//! `Admission` follows policies and waivers and hands each new set of them to the webhook. It also guards witgate's
//! own kinds when they are written, and keeps the record that `witgate decisions` reads.
//!
//! - A policy that should be in force and is not fails under its action. It never passes as an allow.
//! - A broken update leaves the last good revision in force. The status holds that revision, so it outlives a restart.
//! - `Ready` is written only once the API server's webhook rules cover the policy, and is withdrawn when they
//!   stop doing so or a watch that the policy rests on stays broken.
//! - Each policy loads on its own, so no tenant waits for another.
//! - What a tenant can read holds no Secret data and nothing from another namespace, nor from an earlier one
//!   of the same name.

mod coverage;
pub mod decisions;
pub mod guard;
mod kinds;
mod namespaces;
mod observer;
mod policies;
mod reporter;
mod required;
mod routes;
mod waivers;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

pub use coverage::{Coverage, Covered, Dependants, Narrowed, Obstacle, Obstacles, StaleView};
pub(crate) use decisions::Peers;
pub use kinds::known_kinds;
use parking_lot::{Mutex, RwLock};
pub use reporter::{Reporter, Reporters};
use tokio::sync::watch;
use witgate_api::model::{Id, Owner};
use witgate_evaluate::TenantRules;
use witgate_webhook::Admitter;

use crate::Services;

/// How far this replica has come. It only moves forward. The text says what it waits for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    /// The policies are not known, so the webhook must not answer and no rules may be derived.
    Starting(String),
    /// Every policy is in the set, though some only fail in their own name until they have loaded.
    Serving(String),
    /// The cluster's policies have loaded, and so have the tenants', but for any that are slow.
    Ready,
}

pub(crate) struct Admission {
    services: Services,
    tenant_rules: Arc<TenantRules>,
    peers: Peers,
    progress: watch::Sender<Progress>,
    /// The owners whose requests should wait for a load.
    behind: watch::Sender<HashSet<Owner>>,
    published: RwLock<HashMap<Id, Arc<observer::Published>>>,
    census: guard::Census,
    requirements: required::Requirements,
    record: Mutex<decisions::Record>,
}

impl Admission {
    pub(crate) fn new(services: Services, peers: Peers) -> Arc<Self> {
        Arc::new(Self {
            tenant_rules: Arc::new(services.options.tenant_rules()),
            services,
            peers,
            progress: watch::Sender::new(Progress::Starting("the list of policies".to_owned())),
            behind: watch::Sender::default(),
            published: RwLock::default(),
            census: guard::Census::default(),
            requirements: required::Requirements::default(),
            record: Mutex::default(),
        })
    }

    /// The owners of whose policies some are still loading after a restart.
    pub(crate) fn loading(&self) -> watch::Receiver<HashSet<Owner>> {
        self.behind.subscribe()
    }

    pub(crate) fn progress(&self) -> watch::Receiver<Progress> {
        self.progress.subscribe()
    }

    /// Runs for ever.
    pub(crate) async fn run(self: Arc<Self>, admitter: Admitter) {
        tokio::join!(
            policies::run(&self, admitter.clone()),
            self.census.run(&self.services.cluster),
            namespaces::forget_ended(&self, &admitter)
        );
    }
}
