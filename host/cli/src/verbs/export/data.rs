//! The objects that verdicts depend on: Namespaces, what is synced or looked up, and what the API server's plugins read.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::LazyLock,
};

use regex::Regex;
use serde_json::{Value, json};
use witgate_api::model::Settings;
use witgate_cluster::Resource;
use witgate_evaluate::Files;
use witgate_semantics::kubernetes::{PLUGIN_KINDS, text, type_of};

use super::{
    Exporter,
    directory::Directory,
    reader::{Found, Reader},
};
use crate::{
    offline::{Held, Index},
    terminal::{self, Progress},
};

#[derive(Default)]
pub(super) struct Needs {
    /// By API version and kind.
    kinds: BTreeMap<(String, String), Need>,
    /// Those of all Configs and SyncSets.
    pub(super) settings: Settings,
}

/// Who wants the objects of one kind.
struct Need {
    resource: Resource,
    /// The namespaces whose own policies read them.
    tenants: BTreeSet<String>,
    by_cluster: bool,
    /// By the user, or for the API server's plugins.
    asked: bool,
    /// Also beyond the namespaces that the export is for.
    everywhere: bool,
}

impl Needs {
    fn of(&mut self, resource: Resource) -> &mut Need {
        let key = (resource.api.api_version.clone(), resource.api.kind.clone());
        let new = Need { resource, tenants: BTreeSet::new(), by_cluster: false, asked: false, everywhere: false };
        self.kinds.entry(key).or_insert(new)
    }

    pub(super) fn ask(&mut self, resource: Resource, everywhere: bool) {
        let need = self.of(resource);
        need.asked = true;
        need.everywhere |= everywhere || !has_parts(&need.resource);
    }

    /// For a policy of the tenant `home`, or without one of the cluster.
    pub(super) fn add_read(&mut self, resource: Resource, home: Option<&str>) {
        let need = self.of(resource);
        need.by_cluster |= home.is_none();
        need.tenants.extend(home.map(str::to_owned));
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
        let groups: BTreeSet<_> = groups.map(|[_, own]| own.split_once('/').map_or("", |(group, _)| group)).collect();
        let is_named = |own: &&Resource| groups.contains(&*own.api.group) && fields.contains(&["kind", &own.api.kind]);
        reader.kinds.iter().filter(is_named).for_each(|resource| self.add_read(resource.clone(), namespace));
    }
}

impl Exporter {
    pub(super) async fn data(&mut self, secret_values: bool) -> anyhow::Result<()> {
        let kinds = [("", "Namespace")].into_iter().chain(PLUGIN_KINDS);
        for resource in kinds.filter_map(|(group, kind)| self.reader.kind(group, kind)) {
            self.needs.ask(resource, false);
        }
        self.write_scopes()?;
        let needs = std::mem::take(&mut self.needs.kinds);
        let progress = Progress::new("Exporting data", Some(needs.len()));
        for need in needs.into_values() {
            self.meet(need, secret_values).await?;
            progress.advance(1);
        }
        Ok(())
    }

    /// An export for some namespaces is handed to their tenants, so it holds nothing of others unless that is asked for.
    /// Nor is a tenant's lookup a reason to read a cluster-scoped kind with the caller's rights.
    async fn meet(&mut self, need: Need, secret_values: bool) -> anyhow::Result<()> {
        let Need { resource, tenants: mut parts, by_cluster, asked, everywhere } = need;
        let (group, kind, plural) = (resource.api.group.clone(), resource.api.kind.clone(), &resource.api.plural);
        if group == witgate_api::GROUP || group.ends_with(".gatekeeper.sh") {
            self.index.left_out.push(format!("{plural} as data: in files they are policies"));
            return Ok(());
        }
        if !secret_values && group.is_empty() && kind == "Secret" {
            self.index.left_out.push("the values and annotations of Secrets, for want of --secret-values".into());
        }
        let is_whole = everywhere || (by_cluster || asked) && self.index.namespaces.is_empty();
        if is_whole && self.copy(&resource, None, secret_values).await? {
            self.index.data.push(Held { group, kind, namespaces: Vec::new() });
            return Ok(());
        }
        parts.extend(self.index.namespaces.iter().filter(|_| by_cluster || asked).cloned());
        parts.retain(|_| has_parts(&resource));
        let mut held = Vec::new();
        for namespace in &parts {
            held.extend(self.copy(&resource, Some(namespace), secret_values).await?.then(|| namespace.clone()));
        }
        let lacking = if held.is_empty() { plural.clone() } else { format!("{plural} outside {}", held.join(" and ")) };
        if is_whole || held.len() < parts.len() {
            self.forbidden.push(lacking);
        } else if by_cluster || parts.is_empty() {
            let readers = if by_cluster { "the cluster's policies read" } else { "only a tenant's policy looks up" };
            let advice = Index::flag_for(&group, &kind, !parts.is_empty());
            self.index.left_out.push(format!("{lacking}, which {readers}; {advice} adds them"));
        }
        self.index.data.extend((!held.is_empty()).then_some(Held { group, kind, namespaces: held }));
        Ok(())
    }

    /// False if it is forbidden.
    async fn copy(
        &mut self,
        resource: &Resource,
        namespace: Option<&str>,
        secret_values: bool,
    ) -> anyhow::Result<bool> {
        let mut write = |objects: Vec<Value>| {
            self.objects += objects.len();
            objects.into_iter().try_for_each(|object| write_object(&mut self.directory, object, secret_values))
        };
        let Some(name) = namespace.filter(|_| is_namespace(resource)) else {
            return self.reader.pages(resource, namespace, write).await;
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

    /// Files know a custom kind to be cluster-scoped by its CRD, so this writes that much of each.
    fn write_scopes(&mut self) -> anyhow::Result<()> {
        let assumed = Files::default();
        let is_unknown = |own: &&Resource| !own.namespaced && assumed.namespaced(&own.api.api_version, &own.api.kind);
        self.reader.kinds.iter().filter(is_unknown).try_for_each(|Resource { api, .. }| {
            let definition = json!({
                "apiVersion": "apiextensions.k8s.io/v1",
                "kind": "CustomResourceDefinition",
                "metadata": {"name": format!("{}.{}", api.plural, api.group)},
                "spec": {"group": api.group, "names": {"kind": api.kind, "plural": api.plural}, "scope": "Cluster"},
            });
            // It is read before the whole CRDs, which replace these where they are exported.
            self.directory.add_object(&["data", "_scopes"], &definition)
        })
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
    let (kind, namespace) = (format!("{kind}.{group}").to_lowercase(), text(&object["metadata"]["namespace"]));
    let path = ["data", kind.trim_end_matches('.'), namespace];
    directory.add_object(&path[..if namespace.is_empty() { 2 } else { 3 }], &object)
}

/// Whether each of its objects belongs to one namespace.
fn has_parts(resource: &Resource) -> bool {
    resource.namespaced || is_namespace(resource)
}

fn is_namespace(resource: &Resource) -> bool {
    resource.api.group.is_empty() && resource.api.kind == "Namespace"
}
