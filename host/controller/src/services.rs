//! What the controllers of one replica share.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures::future::BoxFuture;
use rustls::client::ResolvesClientCert;
use serde_json::Value;
use tokio::sync::watch;
use witgate_api::{format::Formats, model::Principal};
use witgate_cluster::{Catalog, Cluster, Events};
use witgate_evaluate::{Evaluator, Glob, Lookup, World, WorldError};
use witgate_lookups::ClusterWorld;
use witgate_modules::Modules;

use crate::{
    Options,
    admission::Coverage,
    audit::AuditResults,
    format::{FormatController, FormatPolicies, GuardedKinds},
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

/// The cluster, with the formats' external data.
pub(crate) struct PolicyWorld {
    pub(crate) cluster: ClusterWorld,
    pub(crate) formats: Vec<Arc<dyn FormatController>>,
}

pub(crate) type Answer<'a, T> = BoxFuture<'a, Result<T, WorldError>>;

impl World for PolicyWorld {
    fn namespace<'a>(&'a self, name: &'a str) -> Answer<'a, Option<Arc<Value>>> {
        self.cluster.namespace(name)
    }

    fn reread_namespace<'a>(&'a self, name: &'a str) -> Option<Answer<'a, Option<Arc<Value>>>> {
        self.cluster.reread_namespace(name)
    }

    fn is_namespaced<'a>(&'a self, api_version: &'a str, kind: &'a str) -> Answer<'a, bool> {
        self.cluster.is_namespaced(api_version, kind)
    }

    fn lookup<'a>(&'a self, as_whom: &'a Principal, lookup: &'a Lookup) -> Answer<'a, Vec<String>> {
        match self.formats.iter().find_map(|format| format.external_data(lookup)) {
            Some(objects) => Box::pin(async { Ok(objects.await) }),
            None => self.cluster.lookup(as_whom, lookup),
        }
    }
}
