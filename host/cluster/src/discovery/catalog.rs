//! All kinds of a cluster. Policies name kinds, and webhook rules name resources.

use std::collections::{BTreeMap, BTreeSet};

use super::Resource;

/// A resource or subresource, with the kind of the objects that admission sees there.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ServedResource {
    pub group: String,
    pub resource: String,
    pub subresource: Option<String>,
    pub kind_group: String,
    pub kind: String,
}

/// A kind in one version.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServedKind {
    pub resource: Resource,
    /// Empty while its CRD is not established, or if its server names none.
    pub verbs: Vec<String>,
    pub subresources: Vec<Subresource>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subresource {
    pub name: String,
    pub kind_group: String,
    pub kind: String,
}

impl ServedKind {
    pub fn supports(&self, verb: &str) -> bool {
        self.verbs.iter().any(|supported| supported == verb)
    }
}

/// What is known of one version of one API group.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct GroupVersion {
    pub(super) group: String,
    pub(super) version: String,
    pub(super) kinds: Vec<ServedKind>,
    /// Subresources of resources that are not served themselves, by the name of that resource.
    pub(super) parentless: Vec<(String, Subresource)>,
    /// Why its server cannot say what it serves.
    pub(super) outage: Option<String>,
    pub(super) is_aggregated: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Catalog {
    resources: BTreeSet<ServedResource>,
    kinds: Vec<ServedKind>,
    /// By group, then by kind.
    versions: BTreeMap<String, BTreeMap<String, BTreeSet<String>>>,
    unavailable: BTreeMap<String, String>,
    aggregated: BTreeSet<String>,
}

impl Catalog {
    /// A group's versions come in order of preference.
    pub(super) fn new(versions: impl IntoIterator<Item = GroupVersion>) -> Self {
        let mut catalog = Self::default();
        let mut versions: Vec<_> = versions.into_iter().collect();
        versions.sort_by_key(|version| version.outage.is_some());
        for GroupVersion { group, kinds, parentless, outage, is_aggregated, .. } in versions {
            let mut add = |resource: &str, subresource: Option<&String>, kind_group: &str, kind: &str| {
                catalog.resources.insert(ServedResource {
                    group: group.clone(),
                    resource: resource.to_owned(),
                    subresource: subresource.cloned(),
                    kind_group: kind_group.to_owned(),
                    kind: kind.to_owned(),
                });
            };
            for (resource, Subresource { name, kind_group, kind }) in &parentless {
                add(resource, Some(name), kind_group, kind);
            }
            for served in kinds {
                let api = &served.resource.api;
                add(&api.plural, None, &group, &api.kind);
                for Subresource { name, kind_group, kind } in &served.subresources {
                    add(&api.plural, Some(name), kind_group, kind);
                }
                let versions = catalog.versions.entry(group.clone()).or_default().entry(api.kind.clone()).or_default();
                let is_preferred = versions.is_empty();
                versions.insert(api.version.clone());
                if is_preferred {
                    catalog.kinds.push(served);
                }
            }
            if is_aggregated {
                catalog.aggregated.insert(group.clone());
            }
            if let Some(cause) = outage {
                catalog.unavailable.entry(group).or_insert(cause);
            }
        }
        let name = |served: &ServedKind| (served.resource.api.group.clone(), served.resource.api.kind.clone());
        catalog.kinds.sort_by_cached_key(name);
        catalog
    }

    /// Every resource and subresource, of any version.
    pub fn iter(&self) -> impl Iterator<Item = &ServedResource> {
        self.resources.iter()
    }

    /// Every kind in its preferred version, in order of group and name.
    pub fn kinds(&self) -> &[ServedKind] {
        &self.kinds
    }

    /// None says that the kind is not served, unless its group is among the [`Self::unavailable`].
    pub fn kind(&self, group: &str, kind: &str) -> Option<&ServedKind> {
        self.kinds.iter().find(|served| served.resource.api.group == group && served.resource.api.kind == kind)
    }

    /// Every version of a kind.
    pub fn versions(&self, group: &str, kind: &str) -> impl Iterator<Item = &str> + use<'_> {
        self.versions.get(group).and_then(|kinds| kinds.get(kind)).into_iter().flatten().map(String::as_str)
    }

    /// Whether an extension server serves the group. Only a catalog that is followed knows of any.
    pub fn is_aggregated(&self, group: &str) -> bool {
        self.aggregated.contains(group)
    }

    /// The groups whose discovery is down, each with the cause. They have the kinds that were last known, if any.
    pub fn unavailable(&self) -> &BTreeMap<String, String> {
        &self.unavailable
    }
}
