//! Policies that files would refuse. One of them must neither spoil the whole export nor turn into an allow.

use serde_json::Value;
use witgate_api::format::UNLOADED;
use witgate_manifest::KEEPS_MISTAKES;

use crate::{formats::FORMATS, offline::describe, terminal};

/// Has `policy` fail on all that it matches, as one that has never loaded does in the cluster.
pub(super) fn mark_unloaded(policy: &mut Value, cause: &str) {
    terminal::warn(format_args!("{} is exported to fail on all that it matches: {cause}", describe(policy)));
    policy["metadata"]["annotations"][UNLOADED] = terminal::printable(cause).into();
}

/// A policy that was stored with a slip is in force as it is.
pub(super) fn keep_slips(policy: &mut Value) {
    if let Some(slip) = FORMATS.mistakes(policy).refusals.first() {
        terminal::warn(format_args!("{} is exported with a slip: {slip}", describe(policy)));
        policy["metadata"]["annotations"][KEEPS_MISTAKES] = slip.field.as_str().into();
    }
}
