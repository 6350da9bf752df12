//! Gatekeeper's kinds, in files and in a cluster. [`Gatekeeper`] is the format, with its flags.
//!
//! [`translate`] turns the objects into the model. In a cluster, the controller watches templates, Constraints and
//! mutators, and adds them to admission's one set of policies. It also fills `data.inventory`, asks providers of
//! external data, and guards these kinds when they are written.
//!
//! - Only the lease holder in [`Mode::Own`] writes Gatekeeper's objects, and no CRD is ever deleted.
//! - No policy is published before all objects are listed and loaded, and `data.inventory` is filled.
//! - A broken update leaves the last good revision in force. A Constraint that has none fails under its action.
//! - At rest its only requests are watches, and a rare search for a synced kind that the cluster lacks.

mod audit;
mod control_loop;
mod definitions;
mod guard;
mod kinds;
mod loader;
mod metrics;
mod migrate;
mod providers;
mod sync;
pub mod translate;
mod watches;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use futures::future::{BoxFuture, LocalBoxFuture};
use kinds::Group;
use parking_lot::{Mutex, RwLock};
use prometheus_client::registry::Registry;
use serde_json::Value;
use tokio::sync::{Notify, watch};
use translate::Engines;
use witgate_api::{model::Id, resources::Operation};
use witgate_controller::{
    Services,
    format::{ClusterFormat, Export, FormatController, FormatPolicies, Mode},
    installation::{Installation, ReadError},
    migration::Report,
};
use witgate_evaluate::{Evaluator, Lookup};
use witgate_semantics::objects::text;
use witgate_webhook::{Answered, Route};

const NAME: &str = "Gatekeeper";
const DOMAIN: &str = ".gatekeeper.sh";

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
#[group(id = "gatekeeper")]
pub struct Gatekeeper {
    /// What to do with Gatekeeper's kinds [default: own, or observe where Gatekeeper is installed]
    #[arg(id = "gatekeeper-mode", long, value_name = "MODE")]
    pub mode: Option<Mode>,
    /// The namespace where Gatekeeper is or was installed. witgate reads Gatekeeper's Config there
    #[arg(id = "gatekeeper-namespace", long, value_name = "NAME", default_value = "gatekeeper-system")]
    pub namespace: String,
    /// A namespace that may have the label admission.gatekeeper.sh/ignore; may start or end with *; may be repeated
    #[arg(id = "gatekeeper-ignorable-namespace", long, value_name = "NAME")]
    pub ignorable_namespaces: Vec<String>,
    /// Makes Constraints also check DELETE requests
    #[arg(id = "gatekeeper-delete", long)]
    pub delete: bool,
    /// Makes Constraints also check CONNECT requests
    #[arg(id = "gatekeeper-connect", long)]
    pub connect: bool,
    /// Runs a ConstraintTemplate's Rego, and never its CEL
    #[arg(id = "gatekeeper-no-cel", long)]
    pub no_cel: bool,
    /// The maximum number of violations listed in a Constraint's status
    #[arg(long, value_name = "COUNT", default_value_t = 20, value_parser = clap::value_parser!(u16).range(..=500))]
    pub constraint_violations_limit: u16,
    /// Only the commands that read files have a flag for this.
    #[arg(skip)]
    pub ignore_cel_errors: bool,
}

impl Gatekeeper {
    /// The operations that a Constraint checks, unless its template lists others.
    pub fn operations(&self) -> Vec<Operation> {
        let mut operations = vec![Operation::Create, Operation::Update];
        if self.delete {
            operations.push(Operation::Delete);
        }
        if self.connect {
            operations.push(Operation::Connect);
        }
        operations
    }

    fn engines(&self) -> Engines {
        Engines { cel: !self.no_cel, ignore_cel_errors: self.ignore_cel_errors }
    }

    /// If `object` is a Config that has no effect in its namespace, says why.
    fn misplaced_config(&self, object: &Value, witgate_namespace: &str) -> Option<String> {
        let namespace = text(object, "/metadata/namespace");
        if Group::of(object) != Some(Group::Config) || namespace == self.namespace || namespace == witgate_namespace {
            return None;
        }
        let fix = "move it, or set the chart's gatekeeper.namespace";
        Some(format!("a Config counts only in {} or {witgate_namespace}; {fix}", self.namespace))
    }
}

impl ClusterFormat for Gatekeeper {
    fn controller(&self, services: &Services) -> Arc<dyn FormatController> {
        let awaited = (self.mode != Some(Mode::Off)).then(|| "the list of Gatekeeper's kinds".to_owned());
        services.format_policies.send_modify(|all| {
            all.insert(NAME, FormatPolicies { awaited, ..FormatPolicies::default() });
        });
        services.evaluator.synced_data().declare(Vec::new());
        Arc::new(Controller {
            services: services.clone(),
            options: self.clone(),
            wake: Notify::new(),
            kinds_changed: watch::Sender::default(),
            view: watch::Sender::default(),
            audited: Mutex::default(),
            providers: RwLock::default(),
            metrics: metrics::Metrics::default(),
        })
    }

    fn check_migration<'a>(&'a self, installation: &'a Installation) -> LocalBoxFuture<'a, Result<Report, ReadError>> {
        Box::pin(migrate::check(self, installation))
    }

    fn export<'a>(
        &'a self,
        stored: &'a [Value],
        evaluator: &'a Evaluator,
        namespace: &'a str,
    ) -> BoxFuture<'a, Export> {
        Box::pin(loader::export(self, stored, evaluator, namespace))
    }
}

struct Controller {
    services: Services,
    options: Gatekeeper,
    /// Starts a round of the control loop.
    wake: Notify,
    /// Changes when any CRD comes or goes.
    kinds_changed: watch::Sender<()>,
    view: watch::Sender<Arc<View>>,
    /// Audit's fields of each Constraint's status. A Constraint that is missing here keeps those that it has.
    audited: Mutex<HashMap<Id, Arc<Value>>>,
    providers: RwLock<HashMap<String, Arc<providers::Provider>>>,
    metrics: metrics::Metrics,
}

/// What the control loop has last published.
#[derive(Default)]
struct View {
    /// [`Mode::Off`] until the first policies are published.
    mode: Mode,
    /// The stored objects, with their status.
    constraints: BTreeMap<Id, Arc<Value>>,
}

impl FormatController for Controller {
    fn run(self: Arc<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            if self.options.mode == Some(Mode::Off) {
                return audit::run(&self).await;
            }
            tokio::join!(control_loop::run(&self), audit::run(&self));
        })
    }

    fn routes(self: Arc<Self>) -> Vec<Arc<dyn Route>> {
        guard::PATHS.map(|path| Arc::new(guard::Guard { controller: self.clone(), path }) as Arc<dyn Route>).into()
    }

    fn register_metrics(&self, registry: &mut Registry) {
        self.metrics.register(registry, self.options.mode == Some(Mode::Off));
    }

    fn count_request(&self, answered: &Answered) {
        self.metrics.count_request(answered);
    }

    fn external_data<'a>(&'a self, lookup: &'a Lookup) -> Option<BoxFuture<'a, witgate_evaluate::Found>> {
        let (name, keys) = lookup.external()?;
        Some(Box::pin(async move { self.ask_provider(name, keys).await.into_objects() }))
    }
}

fn id_of(object: &Value) -> Id {
    let namespace = object["metadata"]["namespace"].as_str().map(str::to_owned);
    Id { kind: text(object, "/kind").to_owned(), namespace, name: text(object, "/metadata/name").to_owned() }
}
