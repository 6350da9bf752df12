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
mod detection;
mod export;
mod guard;
mod kinds;
mod loader;
mod metrics;
mod migrate;
mod options;
mod providers;
mod sync;
pub mod translate;
mod watches;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use futures::future::{BoxFuture, LocalBoxFuture};
pub use options::Gatekeeper;
use parking_lot::{Mutex, RwLock};
use prometheus_client::registry::Registry;
use serde_json::Value;
use tokio::sync::{Notify, watch};
use translate::TEMPLATES_GROUP;
use witgate_api::{
    format::{Format, Kind, Mistakes, Translation},
    model::{Id, Settings},
    resources::InvalidSpec,
};
use witgate_controller::{
    Services,
    format::{ClusterFormat, Export, FormatController, FormatPolicies, Mode},
    installation::{Installation, ReadError},
    migration::Report,
};
use witgate_evaluate::{Evaluator, Lookup};
use witgate_semantics::{Packed, objects::text};
use witgate_webhook::{Answered, Route};

const NAME: &str = "Gatekeeper";
const DOMAIN: &str = ".gatekeeper.sh";
/// If one of these keys comes twice in a ConstraintTemplate, code, a default or a whole object is lost.
const KEYS_OF_CODE: &str = "code crd default expression items kind libs matchCondition openAPIV3Schema operations \
    properties rego source spec targets validation validations variables";

impl Format for Gatekeeper {
    fn name(&self) -> &'static str {
        NAME
    }

    fn keyword(&self) -> &'static str {
        "gatekeeper"
    }

    fn domain(&self) -> Option<&'static str> {
        Some(DOMAIN)
    }

    fn kinds(&self) -> Vec<&'static Kind> {
        kinds::table().collect()
    }

    fn find_mistakes(&self, object: &Value, mistakes: &mut Mistakes) {
        translate::find_mistakes(object, mistakes);
    }

    fn may_repeat(&self, group: &str, key: &str) -> bool {
        match group {
            TEMPLATES_GROUP => KEYS_OF_CODE.split_whitespace().all(|of_code| of_code != key),
            _ => key == "description",
        }
    }

    fn translate(&self, objects: &[&Packed]) -> Vec<Translation> {
        translate::translate_all(objects, self.engines())
    }

    fn settings(&self, objects: &[&Packed]) -> Result<Settings, (usize, Vec<InvalidSpec>)> {
        translate::settings_in(objects)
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
            wake: Arc::default(),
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
        Box::pin(export::export(self, stored, evaluator, namespace))
    }
}

struct Controller {
    services: Services,
    options: Gatekeeper,
    /// Starts a round of the control loop.
    wake: Arc<Notify>,
    view: watch::Sender<Arc<View>>,
    /// A Constraint that is missing here keeps the audit results in its status.
    audited: Mutex<HashMap<Id, Arc<audit::AuditStatus>>>,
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
        guard::routes(&self)
    }

    fn register_metrics(&self, registry: &mut Registry) {
        self.metrics.register_counts(registry);
        if self.options.mode != Some(Mode::Off) {
            self.metrics.register(registry);
        }
    }

    fn count_request(&self, answered: &Answered) {
        self.metrics.count_request(answered);
    }

    fn external_data<'a>(&'a self, lookup: &'a Lookup) -> Option<BoxFuture<'a, Vec<String>>> {
        let (name, keys) = lookup.external()?;
        Some(Box::pin(async move { self.ask_provider(name, keys).await.into_objects() }))
    }
}

fn id_of(object: &Value) -> Id {
    let namespace = object["metadata"]["namespace"].as_str().map(str::to_owned);
    Id { kind: text(object, "/kind").to_owned(), namespace, name: text(object, "/metadata/name").to_owned() }
}
