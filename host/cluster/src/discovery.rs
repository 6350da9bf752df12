//! Which kinds a cluster serves.
//!
//! Any extension server can put what it likes into discovery, so no answer is parsed into kube's strict types.

mod documents;
mod follow;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::{Duration, Instant},
};

pub use follow::follow_catalog;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject},
    core::GroupVersionKind,
};
use parking_lot::Mutex;

use crate::{Cluster, explain, names};

/// How long a kind is believed to be missing, so that asking for it in a loop does not load the API server.
const MISSING_FOR: Duration = Duration::from_millis(500);

/// The kinds of each API version that someone has asked about, and when they were read. They are read from that
/// version's own server, because a catalog may lag behind it.
pub(crate) type KnownVersions = Mutex<HashMap<String, (Vec<Resource>, Instant)>>;

/// A kind that the API server serves.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Resource {
    pub api: ApiResource,
    pub namespaced: bool,
}

impl Resource {
    fn new(group: &str, version: &str, kind: &str, plural: &str, namespaced: bool) -> Self {
        let api = ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, kind), plural);
        Self { api, namespaced }
    }

    /// Its objects in `namespace`, or everywhere without one. A cluster-scoped kind ignores the namespace.
    pub fn objects(&self, client: Client, namespace: Option<&str>) -> Api<DynamicObject> {
        match namespace.filter(|_| self.namespaced) {
            Some(namespace) => Api::namespaced_with(client, namespace, &self.api),
            None => Api::all_with(client, &self.api),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DiscoveryError {
    #[error("the cluster serves no kind {kind:?} in {api_version:?}; check the spelling, or install its CRD")]
    MissingKind { api_version: String, kind: String },
    /// It is not known whether the kind exists.
    #[error("cannot discover the kinds of {api_version}: {cause}")]
    Unavailable { api_version: String, cause: String },
}

impl Cluster {
    /// Where a kind is served. A kind that was found once costs no further request.
    pub async fn resolve(&self, api_version: &str, kind: &str) -> Result<Resource, DiscoveryError> {
        let missing = || DiscoveryError::MissingKind { api_version: api_version.to_owned(), kind: kind.to_owned() };
        let find = |kinds: &[Resource]| kinds.iter().find(|resource| resource.api.kind == kind).cloned();
        let versions = &self.account().connection.versions;
        if let Some((kinds, read_at)) = versions.lock().get(api_version) {
            let found = find(kinds);
            if found.is_some() || read_at.elapsed() < MISSING_FOR {
                return found.ok_or_else(missing);
            }
        }
        let (group, version) = names::split_api_version(api_version).ok_or_else(missing)?;
        let unavailable =
            |error| DiscoveryError::Unavailable { api_version: api_version.to_owned(), cause: explain(&error) };
        let kinds = documents::one_version(&self.client(), group, version).await.map_err(unavailable)?;
        let found = find(&kinds);
        let mut versions = versions.lock();
        // Anyone can invent API versions, so those that do not exist must not pile up.
        versions.retain(|_, (kinds, read_at)| !kinds.is_empty() || read_at.elapsed() < MISSING_FOR);
        versions.insert(api_version.to_owned(), (kinds, Instant::now()));
        found.ok_or_else(missing)
    }

    /// Drops what was discovered about an API version, for when one of its kinds turns out to be gone.
    pub fn forget(&self, api_version: &str) {
        self.account().connection.versions.lock().remove(api_version);
    }

    /// All kinds, as the API server lists them now. It fails only if the API server itself does.
    pub async fn discover(&self) -> kube::Result<Catalog> {
        Ok(Catalog::new(documents::all_versions(self.client()).await?))
    }
}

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
struct GroupVersion {
    group: String,
    version: String,
    kinds: Vec<ServedKind>,
    /// Subresources of resources that are not served themselves, by the name of that resource.
    parentless: Vec<(String, Subresource)>,
    /// Why its server cannot say what it serves.
    outage: Option<String>,
    is_aggregated: bool,
    /// The CRD that its one kind comes from.
    definition: Option<DefinitionRevision>,
}

/// Tells one state of a CRD's spec from every other.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DefinitionRevision {
    pub name: String,
    uid: Option<String>,
    generation: Option<i64>,
}

/// All kinds of a cluster. Policies name kinds, and webhook rules name resources.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Catalog {
    resources: BTreeSet<ServedResource>,
    kinds: Vec<ServedKind>,
    /// By group, then by kind.
    versions: BTreeMap<String, BTreeMap<String, BTreeSet<String>>>,
    unavailable: BTreeMap<String, String>,
    aggregated: BTreeSet<String>,
    /// By group and kind.
    definitions: BTreeMap<(String, String), DefinitionRevision>,
}

impl Catalog {
    /// A group's versions come in order of preference.
    fn new(versions: impl IntoIterator<Item = GroupVersion>) -> Self {
        let mut catalog = Self::default();
        let mut versions: Vec<_> = versions.into_iter().collect();
        versions.sort_by_key(|version| version.outage.is_some());
        for GroupVersion { group, kinds, parentless, outage, is_aggregated, definition, .. } in versions {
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
                // Of two CRDs that name one kind, only one is established.
                if let Some(definition) = definition.clone().filter(|_| !served.verbs.is_empty()) {
                    catalog.definitions.insert((group.clone(), api.kind.clone()), definition);
                } else if let Some(definition) = definition.clone() {
                    catalog.definitions.entry((group.clone(), api.kind.clone())).or_insert(definition);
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

    /// The CRD of a custom kind. Only a catalog that is followed knows of any.
    pub fn definition(&self, group: &str, kind: &str) -> Option<&DefinitionRevision> {
        self.definitions.get(&(group.to_owned(), kind.to_owned()))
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
