//! The flags of `witgate controller` that concern Gatekeeper's kinds.

use serde_json::Value;
use witgate_api::resources::Operation;
use witgate_controller::format::Mode;
use witgate_semantics::objects::text;

use crate::translate::Engines;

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

    pub(crate) fn engines(&self) -> Engines {
        Engines { cel: !self.no_cel, ignore_cel_errors: self.ignore_cel_errors }
    }

    /// Why a Config has no effect in its namespace, if it has none.
    pub(crate) fn misplaced_config(&self, config: &Value, witgate_namespace: &str) -> Option<String> {
        let namespace = text(config, "/metadata/namespace");
        if namespace == self.namespace || namespace == witgate_namespace {
            return None;
        }
        let fix = "move it, or set the chart's gatekeeper.namespace";
        Some(format!("a Config counts only in {} or {witgate_namespace}; {fix}", self.namespace))
    }
}
