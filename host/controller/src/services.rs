//! What the controllers of one replica share.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rustls::client::ResolvesClientCert;
use tokio::sync::watch;
use witgate_api::format::Formats;
use witgate_cluster::{Catalog, Cluster, Events};
use witgate_evaluate::{Evaluator, Glob};
use witgate_lookups::ClusterWorld;
use witgate_modules::Modules;

use crate::{
    Options,
    admission::Coverage,
    audit::AuditResults,
    format::{FormatPolicies, GuardedKinds},
    templating::TemplateKinds,
};

/// Clones share everything.
#[derive(Clone)]
pub struct Services {
    pub options: Arc<Options>,
    pub formats: Arc<Formats>,
    pub template_kinds: TemplateKinds,
    pub cluster: Cluster,
    /// The cluster's kinds, kept current on every replica. None until they are known.
    pub catalog: watch::Receiver<Option<Arc<Catalog>>>,
    pub evaluator: Evaluator,
    pub world: ClusterWorld,
    pub modules: Modules,
    pub events: Events,
    /// The namespace that witgate is installed in.
    pub namespace: String,
    /// The namespaces that the webhook rules leave out. A name may start or end with `*`.
    pub exempt_namespaces: Vec<String>,
    /// Whether this replica holds the lease.
    pub leader: watch::Receiver<bool>,
    pub coverage: watch::Receiver<Coverage>,
    /// For servers that ask witgate for a client certificate.
    pub client_certificate: Arc<dyn ResolvesClientCert>,
    /// What the cluster's policies say of existing objects. Only the lease holder has any.
    pub audit_results: watch::Sender<Option<Arc<AuditResults>>>,
    /// Each format's policies, by the format's name. The formats write this channel and the next two.
    pub format_policies: watch::Sender<BTreeMap<&'static str, FormatPolicies>>,
    /// The kinds that are sent to each of the formats' guards, by the guard's path.
    pub guarded_kinds: watch::Sender<BTreeMap<&'static str, GuardedKinds>>,
    /// The names of the formats' template kinds that exist and are witgate's to serve.
    pub served_template_kinds: watch::Sender<BTreeSet<&'static str>>,
}

impl Services {
    pub fn is_exempt(&self, namespace: &str) -> bool {
        Glob::any_matches(&self.exempt_namespaces, namespace)
    }
}
