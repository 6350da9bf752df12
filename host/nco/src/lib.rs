//! namespace-configuration-operator's kinds, in files and in a cluster. [`Nco`] is the format, with its flags.
//!
//! Its kinds are templates like any other: [`config`] translates them, and the template controller serves them. This
//! crate's own controller decides whether it may. It looks for the operator's installation, and installs the CRDs.
//!
//! - Where the operator is found, nothing of its kinds is written until the mode is [`Mode::Own`].
//! - The objects that show the operator are cluster-scoped, so no tenant can forge them to stop the repairs.
//! - No CRD is ever deleted, and someone else's is never changed.

pub mod config;
mod detection;
mod guard;
mod migrate;
mod options;
mod template_kind;

use std::sync::Arc;

use config::{KINDS, Kind};
use detection::InstallationWatch;
use futures::future::{BoxFuture, LocalBoxFuture};
pub use options::Nco;
use serde_json::Value;
use tokio::sync::Notify;
use witgate_api::format::{self, Format, Meaning, Mistakes, Translation};
use witgate_cluster::tasks::while_leading;
use witgate_controller::{
    Services,
    format::{ClusterFormat, FormatController, Mode},
    installation::{Installation, ReadError},
    migration::Report,
    templating::TemplateKind,
};
use witgate_reconcile::definitions;
use witgate_semantics::{Packed, kubernetes::type_of};
use witgate_webhook::Route;

const OPERATOR: &str = "namespace-configuration-operator";

impl Format for Nco {
    fn name(&self) -> &'static str {
        OPERATOR
    }

    fn keyword(&self) -> &'static str {
        "redhatcop"
    }

    fn kinds(&self) -> Vec<&'static format::Kind> {
        KINDS.iter().map(|kind| &kind.row).collect()
    }

    fn find_mistakes(&self, config: &Value, mistakes: &mut Mistakes) {
        mistakes.check_labels("spec", &config["spec"]);
    }

    fn translate(&self, objects: &[&Packed]) -> Vec<Translation> {
        let translate = |(index, object): (usize, &&Packed)| {
            let (group, name) = type_of(object.head());
            let kind = Kind::of(group, name)?;
            let template = kind.read(object, &self.config_settings());
            let result = template.map(|template| Meaning::Template(template, kind.warnings(&object["spec"])));
            Some(Translation { object: index, result: result.map_err(Into::into) })
        };
        objects.iter().enumerate().filter_map(translate).collect()
    }
}

impl ClusterFormat for Nco {
    fn controller(&self, services: &Services) -> Arc<dyn FormatController> {
        guard::set_mode(services, None);
        Arc::new(Controller { services: services.clone(), chosen: self.mode })
    }

    fn template_kinds(&self) -> Vec<Arc<dyn TemplateKind>> {
        template_kind::all(self)
    }

    fn check_migration<'a>(&'a self, installation: &'a Installation) -> LocalBoxFuture<'a, Result<Report, ReadError>> {
        Box::pin(migrate::check(self, installation))
    }
}

struct Controller {
    services: Services,
    chosen: Option<Mode>,
}

impl FormatController for Controller {
    fn run(self: Arc<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            while self.chosen != Some(Mode::Off) {
                while_leading(&self.services.leader, self.lead()).await;
                self.set_served(false);
                guard::set_mode(&self.services, None);
            }
            std::future::pending().await
        })
    }

    fn routes(self: Arc<Self>) -> Vec<Arc<dyn Route>> {
        guard::routes(&self.services)
    }
}

impl Controller {
    async fn lead(&self) {
        let services = &self.services;
        let account = services.cluster.account();
        let wake = Arc::new(Notify::new());
        let watch = InstallationWatch::watch(account, &wake);
        let mut current = None;
        let mut keepers = Vec::new();
        loop {
            wake.notified().await;
            // While a watch fails, the last decision stands.
            let Some(installation) = watch.read() else { continue };
            let (mode, warning) = installation.mode(self.chosen);
            if current.replace(mode) != Some(mode) {
                keepers.clear();
                guard::set_mode(services, Some(mode));
                if mode == Mode::Own {
                    for kind in &KINDS {
                        keepers.push(definitions::offer(account, kind.row.crd_name(), kind.definition()));
                    }
                }
                match warning {
                    Some(note) => services.events.warn_of_installation(&services.namespace, "NcoFound", note),
                    None => tracing::info!(mode = mode.name(), "serving {OPERATOR}'s kinds"),
                }
            }
            self.set_served(mode == Mode::Own && installation.is_served);
        }
    }

    fn set_served(&self, is_served: bool) {
        self.services.served_template_kinds.send_if_modified(|served| {
            let before = served.len();
            served.retain(|name| Kind::named(name).is_none());
            if is_served {
                served.extend(KINDS.iter().map(|kind| kind.row.name));
            }
            served.len() != before
        });
    }
}
