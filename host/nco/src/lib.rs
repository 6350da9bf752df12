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
mod template_kind;

use std::sync::Arc;

use clap::{
    ValueEnum,
    builder::{PossibleValuesParser, TypedValueParser},
};
use futures::future::LocalBoxFuture;
use serde_json::Value;
use witgate_api::{
    format::{self, Format, Meaning, Mistakes, Translation},
    model::PROTECTED_KINDS,
};
use witgate_controller::{
    Services,
    format::{ClusterFormat, FormatController, Mode},
    installation::{Installation, ReadError},
    migration::Report,
    templating::TemplateKind,
};
use witgate_semantics::{Packed, kubernetes::type_of};

use self::{
    config::{KINDS, Kind, Settings},
    detection::Controller,
};

const OPERATOR: &str = "namespace-configuration-operator";
/// Two controllers must never both delete, so there is no step between observing and owning.
const MODES: [Mode; 3] = [Mode::Off, Mode::Observe, Mode::Own];

// The flags of `witgate controller` that concern the operator's kinds.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
#[group(id = "nco")]
pub struct Nco {
    /// What to do with namespace-configuration-operator's kinds [default: own, or observe where it is installed]
    #[arg(id = "nco-mode", long, value_name = "MODE")]
    #[arg(value_parser = PossibleValuesParser::new(MODES.map(Mode::name)).try_map(|name| Mode::from_str(&name, false)))]
    pub mode: Option<Mode>,
    /// Lets a NamespaceConfig select the namespaces default, kube-* and openshift-*
    #[arg(id = "nco-allow-system-namespaces", long)]
    pub system_namespaces: bool,
    /// A protected kind that witgate may delete when a config no longer generates the object; may be repeated
    #[arg(id = "nco-allow-deletion-of", long, value_name = "KIND", value_parser = PROTECTED_KINDS.map(|(_, kind)| kind))]
    pub deletable: Vec<String>,
}

impl Nco {
    pub(crate) fn config_settings(&self) -> Settings {
        Settings { system_namespaces: self.system_namespaces, deletable: self.deletable.clone() }
    }
}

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
            let head = object.unpacked_head();
            let (group, name) = type_of(&head);
            // Other operators' kinds share the group.
            let kind = Kind::named(name).filter(|_| group == config::GROUP)?;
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
