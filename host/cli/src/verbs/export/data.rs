//! The objects that verdicts depend on: Namespaces, what is synced, looked up or holds keys, and what the API server's plugins read.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    sync::LazyLock,
};

use kube::api::ApiResource;
use regex::Regex;
use serde_json::{Value, json};
use witgate_api::resources::KindSelector;
use witgate_cluster::Resource;
use witgate_evaluate::{Files, KnownKinds};
use witgate_semantics::{
    kubernetes::{PLUGIN_KINDS, text, type_of},
    names::group_of,
};

use super::{
    Exporter,
    directory::Directory,
    reader::{Found, Reader},
};
use crate::{
    formats::FORMATS,
    offline::{ExportedKind, Index},
    terminal::{self, Progress},
};

/// The kinds whose objects the export must hold.
#[derive(Default)]
pub(super) struct Needs {
    /// By API version and kind.
    kinds: BTreeMap<(String, String), Need>,
    /// The kinds that CEL's mutations match, which take the schemas of the custom ones.
    schemas: Vec<KindSelector>,
}

/// Who wants the objects of one kind.
struct Need {
    resource: Resource,
    /// The namespaces whose own policies read the kind.
    tenants: BTreeSet<String>,
    /// Whether a cluster policy reads the kind.
    by_cluster: bool,
    /// Whether the user or the API server's plugins want the kind.
    requested: bool,
    /// Also beyond the namespaces that the export is for.
    everywhere: bool,
}

impl Needs {
    fn of(&mut self, resource: Resource) -> &mut Need {
        let key = (resource.api.api_version.clone(), resource.api.kind.clone());
        let new = Need { resource, tenants: BTreeSet::new(), by_cluster: false, requested: false, everywhere: false };
        self.kinds.entry(key).or_insert(new)
    }

    pub(super) fn request(&mut self, resource: Resource, everywhere: bool) {
        let need = self.of(resource);
        need.requested = true;
        need.everywhere |= everywhere || !is_per_namespace(&need.resource);
    }

    /// Notes that a policy of `tenant` reads the kind. `None` stands for a cluster policy.
    pub(super) fn add_read(&mut self, resource: Resource, tenant: Option<&str>) {
        let need = self.of(resource);
        need.by_cluster |= tenant.is_none();
        need.tenants.extend(tenant.map(str::to_owned));
    }

    /// An empty list stands for every kind.
    pub(super) fn add_schemas(&mut self, kinds: &[KindSelector]) {
        self.schemas.extend(kinds.iter().cloned().chain(kinds.is_empty().then(KindSelector::default)));
    }

    /// Rego does not declare what it looks up, but nearly always spells it out.
    pub(super) fn add_lookups(&mut self, reader: &Reader, rego: &str, namespace: Option<&str>) {
        static FIELD: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r#""(apiVersion|kind)"\s*:\s*"([^"]*)""#).expect("a fixed pattern"));
        if !rego.contains("witgate.get") && !rego.contains("witgate.list") {
            return;
        }
        let fields: BTreeSet<_> = FIELD.captures_iter(rego).map(|found| found.extract::<2>().1).collect();
        let groups = fields.iter().filter(|[field, _]| *field == "apiVersion");
        let groups: BTreeSet<_> = groups.map(|[_, api_version]| group_of(api_version)).collect();
        let is_named =
            |Resource { api, .. }: &&Resource| groups.contains(&*api.group) && fields.contains(&["kind", &api.kind]);
        for resource in reader.kinds.iter().filter(is_named) {
            self.add_read(resource.clone(), namespace);
        }
    }
}

impl Exporter {
    /// Notes that a policy of `tenant` claims keys for these kinds.
    pub(super) fn add_claims(&mut self, selectors: &[KindSelector], tenant: Option<&str>) {
        for (selector, kind) in selectors.iter().flat_map(|one| one.kinds.iter().map(move |kind| (one, kind))) {
            let is_named = |Resource { api, .. }: &&Resource| api.kind == *kind && selector.names(&api.group, kind);
            let served: Vec<_> = self.reader.kinds.iter().filter(is_named).collect();
            if served.is_empty() && !self.reader.unavailable.keys().any(|group| selector.names(group, kind)) {
                // The cluster does not serve the kind, so no objects of it are missing.
                let group = selector.api_groups.first().map_or("*", String::as_str).to_owned();
                self.index.data.push(ExportedKind { group, kind: kind.clone(), namespaces: Vec::new() });
            }
            served.into_iter().for_each(|resource| self.needs.add_read(resource.clone(), tenant));
        }
    }

    pub(super) async fn export_data(&mut self) -> anyhow::Result<()> {
        let kinds = [("", "Namespace")].into_iter().chain(PLUGIN_KINDS);
        for resource in kinds.filter_map(|(group, kind)| self.reader.kind(group, kind)) {
            self.needs.request(resource, false);
        }
        self.write_definitions().await?;
        let needs = std::mem::take(&mut self.needs.kinds);
        let progress = Progress::new("Exporting data", Some(needs.len()));
        for need in needs.into_values() {
            self.export_kind(need).await?;
            progress.advance(1);
        }
        Ok(())
    }

    /// An export for some namespaces is handed to their tenants, so it holds nothing of others unless that is asked for.
    /// Nor is a tenant's lookup a reason to read a cluster-scoped kind with the caller's rights.
    async fn export_kind(&mut self, need: Need) -> anyhow::Result<()> {
        let Need { resource, tenants: mut namespaces, by_cluster, requested, everywhere } = need;
        let ApiResource { group, kind, plural, .. } = resource.api.clone();
        if FORMATS.is_configuration(&group, &kind) {
            self.index.left_out.push(format!("{plural} as data: in files they are policies"));
            return Ok(());
        }
        if !self.secret_values && group.is_empty() && kind == "Secret" {
            self.index.left_out.push("the values and annotations of Secrets, for want of --secret-values".into());
        }
        let is_whole = everywhere || (by_cluster || requested) && self.index.namespaces.is_empty();
        if is_whole && self.copy(&resource, None).await? {
            self.index.data.push(ExportedKind { group, kind, namespaces: Vec::new() });
            return Ok(());
        }
        if by_cluster || requested {
            namespaces.extend(self.index.namespaces.iter().cloned());
        }
        namespaces.retain(|_| is_per_namespace(&resource));
        let mut held = Vec::new();
        for namespace in &namespaces {
            if self.copy(&resource, Some(namespace)).await? {
                held.push(namespace.clone());
            }
        }
        let lacking = if held.is_empty() { plural } else { format!("{plural} outside {}", held.join(" and ")) };
        if is_whole || held.len() < namespaces.len() {
            self.forbidden.push(lacking);
        } else if by_cluster || namespaces.is_empty() {
            let readers = if by_cluster { "the cluster's policies read" } else { "only a tenant's policy looks up" };
            let advice = Index::flag_for(&group, &kind, !namespaces.is_empty());
            self.index.left_out.push(format!("{lacking}, which {readers}; {advice} adds them"));
        }
        if !held.is_empty() {
            self.index.data.push(ExportedKind { group, kind, namespaces: held });
        }
        Ok(())
    }

    /// Exports the objects of a kind. Returns false if the user may not read them.
    async fn copy(&mut self, resource: &Resource, namespace: Option<&str>) -> anyhow::Result<bool> {
        let mut write = |objects: Vec<Value>| {
            self.objects += objects.len();
            objects.into_iter().try_for_each(|object| write_object(&mut self.directory, object, self.secret_values))
        };
        let Some(name) = namespace.filter(|_| is_namespace(resource)) else {
            return self.reader.for_each_page(resource, namespace, write).await;
        };
        match self.reader.get(resource, None, name).await? {
            Found::Object(object) => write(vec![object]).map(|()| true),
            Found::Absent => {
                terminal::warn(format_args!("the cluster has no namespace {name}"));
                Ok(true)
            }
            Found::Forbidden => Ok(false),
        }
    }

    /// In files, only a CRD tells that a custom kind is cluster-scoped, or what its schema is. Few may read CRDs, so this
    /// writes minimal ones from what the API server publishes.
    pub(super) async fn write_definitions(&mut self) -> anyhow::Result<()> {
        let (assumed, known) = (Files::default(), KnownKinds::built_in());
        let mut documents = BTreeMap::new();
        for Resource { api, namespaced } in &self.reader.kinds {
            let mut versions = Vec::new();
            let is_mutated = self.needs.schemas.iter().any(|kinds| kinds.covers(&api.group, &api.kind));
            if is_mutated && known.named(&api.kind).all(|known| known.group != api.group) {
                for version in self.reader.catalog.versions(&api.group, &api.kind) {
                    let document = match documents.entry((&api.group, version)) {
                        Entry::Occupied(known) => known.into_mut(),
                        Entry::Vacant(new) => new.insert(self.reader.schemas(&api.group, version).await?),
                    };
                    let of_kind = json!({"group": api.group, "version": version, "kind": api.kind});
                    let mut schemas = document.as_object().into_iter().flat_map(|schemas| schemas.values());
                    let schema = schemas.find(|schema| schema["x-kubernetes-group-version-kind"][0] == of_kind);
                    versions.extend(
                        schema.map(
                            |schema| json!({"name": version, "served": true, "schema": {"openAPIV3Schema": schema}}),
                        ),
                    );
                }
            }
            if versions.is_empty() && (*namespaced || !assumed.namespaced(&api.api_version, &api.kind)) {
                continue;
            }
            let mut definition = Files::cluster_scope_of(&api.group, &api.kind, &api.plural);
            if *namespaced {
                definition["spec"]["scope"] = "Namespaced".into();
            }
            if !versions.is_empty() {
                definition["spec"]["versions"] = versions.into();
            }
            // It is read before the whole CRDs, which replace these where they are exported.
            self.directory.add_object(&["data", "_scopes"], &definition)?;
        }
        Ok(())
    }
}

fn write_object(directory: &mut Directory, mut object: Value, secret_values: bool) -> anyhow::Result<()> {
    if type_of(&object) == ("", "Secret") && !secret_values {
        // Tools copy a Secret's values into annotations of their own.
        for map in ["/data", "/metadata/annotations"] {
            let entries = object.pointer_mut(map).and_then(Value::as_object_mut).into_iter().flatten();
            entries.for_each(|(_, value)| *value = "".into());
        }
    }
    let (group, kind) = type_of(&object);
    let kind = format!("{kind}.{group}").to_lowercase();
    let namespace = text(&object["metadata"]["namespace"]);
    let path = ["data", kind.trim_end_matches('.'), namespace];
    directory.add_object(&path[..if namespace.is_empty() { 2 } else { 3 }], &object)
}

/// Whether each of its objects belongs to one namespace.
fn is_per_namespace(resource: &Resource) -> bool {
    resource.namespaced || is_namespace(resource)
}

fn is_namespace(resource: &Resource) -> bool {
    resource.api.group.is_empty() && resource.api.kind == "Namespace"
}
