//! The flags of `witgate controller` that concern the operator's kinds.

use clap::{
    ValueEnum,
    builder::{PossibleValuesParser, TypedValueParser},
};
use witgate_api::model::PROTECTED_KINDS;
use witgate_controller::format::Mode;

use crate::config::Settings;

/// Two controllers must never both delete, so there is no step between observing and owning.
const MODES: [Mode; 3] = [Mode::Off, Mode::Observe, Mode::Own];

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
