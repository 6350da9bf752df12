//! Warnings where a policy was probably meant for objects that it does not match, which would pass for allowed.

use std::collections::{BTreeMap, HashSet};

use witgate_api::resources::InvalidSpec;
use witgate_evaluate::KnownKinds;

use crate::{
    formats::FORMATS,
    offline::{self, Offline},
};

/// A tenant's policy, and objects that lack its namespace.
pub(super) fn warn_of_idle_tenants(offline: &Offline, home: &str) {
    let objects = offline.objects.iter().filter(|object| !FORMATS.is_configuration(object.group()));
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

/// A policy for `Pod`, and an object of the kind `pod` or `POD`. A policy's own misspelling is found when it loads.
pub(super) fn warn_of_misspelt_kinds(offline: &Offline) {
    let kinds: HashSet<&str> = offline.objects.iter().map(|object| object.kind()).collect();
    let (by_lower_case, built_in): (BTreeMap<_, _>, _) =
        (kinds.iter().map(|kind| (kind.to_ascii_lowercase(), *kind)).collect(), KnownKinds::built_in());
    for policy in offline.policies.policies() {
        let named = || policy.policy().matches.kinds.iter().flat_map(|selector| &selector.kinds);
        for wanted in named().filter(|kind| !kinds.contains(kind.as_str()) && built_in.named(kind).next().is_some()) {
            let found = by_lower_case.get(&wanted.to_ascii_lowercase());
            if let Some(kind) = found.filter(|kind| named().all(|other| other != **kind)) {
                let cause =
                    format!("{} is for the kind {wanted}, and so passes over the {kind} among the files", policy.id());
                offline.warn_about(policy.id(), InvalidSpec::new("spec.match.kinds", cause));
            }
        }
    }
}
