//! Warnings where a policy was probably meant for objects that it does not match, which would pass for allowed.

use std::collections::{BTreeMap, HashSet};

use witgate_api::resources::InvalidSpec;

use crate::offline::{self, Offline};

/// A tenant's policy, and objects that lack its namespace.
pub(super) fn warn_of_idle_tenants(offline: &Offline, home: &str) {
    let objects = offline.objects.iter().filter(|object| !object.is_configuration());
    let namespaces: HashSet<_> = objects.map(offline::namespace_of).collect();
    if !namespaces.contains(&None) {
        return;
    }
    let mut tenants: Vec<_> = offline.policies.policies().map(|policy| policy.id()).collect();
    tenants.retain(|id| id.namespace.as_deref().is_some_and(|own| own != home) && !namespaces.contains(&id.namespace));
    tenants.sort();
    for id in tenants {
        let cause =
            format!("{id} judges nothing: no object is in its namespace; --namespace places those that name none");
        offline.warn_about(id, InvalidSpec::new("metadata.namespace", cause));
    }
}

/// A policy for `pod` or `Pods`, and an object of the kind `Pod`. Or the other way round.
pub(super) fn warn_of_misspelt_kinds(offline: &Offline) {
    let kinds: HashSet<&str> = offline.objects.iter().map(|object| object.kind()).collect();
    let spellings = |kind: &&str| ["", "s", "es"].map(|ending| kind.to_ascii_lowercase() + ending);
    let near: BTreeMap<String, &str> =
        kinds.iter().flat_map(|kind| spellings(kind).map(|near| (near, *kind))).collect();
    for policy in offline.policies.policies() {
        let named = || policy.policy().matches.kinds.iter().flat_map(|selector| &selector.kinds);
        for own in named().filter(|own| !kinds.contains(own.as_str())) {
            if let Some(kind) = near.get(&own.to_ascii_lowercase()).filter(|kind| named().all(|own| own != **kind)) {
                let cause =
                    format!("{} is for the kind {own}, and so passes over the {kind} among the files", policy.id());
                offline.warn_about(policy.id(), InvalidSpec::new("spec.match.kinds", cause));
            }
        }
    }
}
