//! The flags of `witgate controller` that concern Gatekeeper's kinds.

use witgate_api::resources::Operation;
use witgate_controller::format::Mode;

use crate::translate::Engines;

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
#[group(id = "gatekeeper")]
pub struct Gatekeeper {
    /// What to do with Gatekeeper's kinds [default: own, or observe where Gatekeeper is installed]
    #[arg(id = "gatekeeper-mode", long, value_name = "MODE")]
    pub mode: Option<Mode>,
    /// Where Gatekeeper is or was installed, and so where its Config is
    #[arg(id = "gatekeeper-namespace", long, value_name = "NAME", default_value = "gatekeeper-system")]
    pub namespace: String,
    /// A namespace that may be labelled admission.gatekeeper.sh/ignore; may start or end with *, and be repeated
    #[arg(id = "gatekeeper-ignorable-namespace", long, value_name = "NAME")]
    pub ignorable_namespaces: Vec<String>,
    /// Has Constraints judge DELETE requests too
    #[arg(id = "gatekeeper-delete", long)]
    pub delete: bool,
    /// Has Constraints judge CONNECT requests too
    #[arg(id = "gatekeeper-connect", long)]
    pub connect: bool,
    /// Runs a ConstraintTemplate's Rego, and never its CEL
    #[arg(id = "gatekeeper-no-cel", long)]
    pub no_cel: bool,
    /// The most violations that a Constraint's status lists
    #[arg(long, value_name = "COUNT", default_value_t = 20, value_parser = clap::value_parser!(u16).range(..=500))]
    pub constraint_violations_limit: u16,
    /// Only the verbs over files have a flag for this.
    #[arg(skip)]
    pub ignore_cel_errors: bool,
}

impl Gatekeeper {
    /// What a Constraint judges unless its template says otherwise.
    pub fn operations(&self) -> Vec<Operation> {
        let optional = [self.delete.then_some(Operation::Delete), self.connect.then_some(Operation::Connect)];
        [Operation::Create, Operation::Update].into_iter().chain(optional.into_iter().flatten()).collect()
    }

    pub fn engines(&self) -> Engines {
        Engines { cel: !self.no_cel, ignore_cel_errors: self.ignore_cel_errors }
    }

    /// Why a Config in `namespace` has no effect, if it has none. `own` is witgate's namespace.
    pub fn misplaced_config(&self, namespace: &str, own: &str) -> Option<String> {
        (namespace != self.namespace && namespace != own).then(|| {
            format!(
                "a Config counts only in {} or {own}; move it, or set the chart's gatekeeper.namespace",
                self.namespace
            )
        })
    }
}
