//! Flags that the verbs over files share with gator's.

use clap::{ArgAction, ValueEnum};

use crate::formats::FormatOptions;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Format {
    Json,
    Yaml,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "verbatim")]
enum FailurePolicy {
    Fail,
    Ignore,
}

/// Which of a ConstraintTemplate's engines runs.
#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct EngineFlags {
    /// Run a ConstraintTemplate's CEL where it has both CEL and Rego
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    enable_k8s_native_validation: bool,
    /// What an error in a ConstraintTemplate's CEL leads to, where the template does not say
    #[arg(long, value_name = "POLICY", default_value = "Fail")]
    default_k8s_native_validation_failure_policy: FailurePolicy,
}

impl From<EngineFlags> for FormatOptions {
    fn from(flags: EngineFlags) -> Self {
        let mut options = Self::default();
        options.gatekeeper.no_cel = !flags.enable_k8s_native_validation;
        options.gatekeeper.ignore_cel_errors =
            flags.default_k8s_native_validation_failure_policy == FailurePolicy::Ignore;
        options
    }
}
