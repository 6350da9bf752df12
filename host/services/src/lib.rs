//! What the controllers of one replica share. It stands below them all, so that none depends on another for it.

use std::sync::Arc;

use tokio::sync::watch;
use witgate_cluster::{Catalog, Cluster, Events};
use witgate_evaluate::{Evaluator, Glob};
use witgate_lookups::ClusterWorld;
use witgate_modules::Modules;

/// Clones share everything. Whoever makes it follows `catalog`, and runs `world` and `modules`.
#[derive(Clone)]
pub struct Services {
    pub cluster: Cluster,
    /// The cluster's kinds, kept current on every replica. None until they are known.
    pub catalog: watch::Receiver<Option<Arc<Catalog>>>,
    pub evaluator: Evaluator,
    pub world: ClusterWorld,
    pub modules: Modules,
    pub events: Events,
    /// witgate's own.
    pub namespace: String,
    /// The namespaces that the webhook rules leave out. A name may start or end with `*`.
    pub exempt_namespaces: Vec<String>,
    /// Whether this replica holds the lease.
    pub leader: watch::Receiver<bool>,
}

impl Services {
    pub fn is_exempt(&self, namespace: &str) -> bool {
        Glob::any_matches(&self.exempt_namespaces, namespace)
    }
}
