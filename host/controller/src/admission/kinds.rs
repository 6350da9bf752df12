//! A cluster's discovery, as the checks of policies take it.

use std::collections::HashSet;

use witgate_cluster::{Catalog, ServedKind};
use witgate_evaluate::{KnownKind, KnownKinds};

pub fn known_kinds(catalog: &Catalog) -> KnownKinds {
    let mut kinds = Vec::new();
    for ServedKind { resource, verbs, subresources } in catalog.kinds() {
        let (group, kind, namespaced) = (&resource.api.group, &resource.api.kind, Some(resource.namespaced));
        let verbs = Some(verbs.as_slice()).filter(|verbs| !verbs.is_empty());
        kinds.push(KnownKind::new(group, kind, namespaced, verbs).in_versions(catalog.versions(group, kind)));
        // Discovery does not say which subresources take a CONNECT.
        for other in
            subresources.iter().filter(|other| catalog.versions(&other.kind_group, &other.kind).next().is_none())
        {
            kinds.push(KnownKind::new(&other.kind_group, &other.kind, namespaced, None));
        }
    }
    // Some subresources have no parent, or exist only in a version that is not the preferred one.
    let listed: HashSet<_> = kinds.iter().map(|known| (known.group.clone(), known.kind.clone())).collect();
    for endpoint in catalog.iter() {
        if !listed.contains(&(endpoint.kind_group.clone(), endpoint.kind.clone())) {
            kinds.push(KnownKind::new(&endpoint.kind_group, &endpoint.kind, None, None));
        }
    }
    KnownKinds::of_cluster(kinds, catalog.unavailable().keys().cloned().collect())
}
