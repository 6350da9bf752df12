//! The objects that verdicts depend on: Namespaces, what is synced or looked up, and what the API server's plugins read.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::LazyLock,
};

use regex::Regex;
use serde_json::{Value, json};
use witgate_cluster::Resource;
use witgate_compat::Settings;
use witgate_evaluate::Files;
use witgate_semantics::kubernetes::{PLUGIN_KINDS, text, type_of};

use super::{
    Exporter,
    directory::Directory,
    reader::{Found, Reader},
};
use crate::{
    offline::Held,
    terminal::{self, Progress},
};

/// Among them, none stands for all.
type Namespaces = BTreeSet<Option<String>>;

#[derive(Default)]
pub(super) struct Needs {
    /// By API version and kind.
    kinds: BTreeMap<(String, String), (Resource, Namespaces)>,
    /// Cluster-scoped kinds that a tenant's policy asks for, which is no reason to read them with the caller's rights.
    withheld: Vec<Resource>,
    /// Those of all Configs and SyncSets.
    pub(super) settings: Settings,
}

impl Needs {
    pub(super) fn add(&mut self, resource: Resource, namespace: Option<&str>) {
        let namespace = namespace.filter(|_| resource.namespaced || is_namespace(&resource)).map(str::to_owned);
        let key = (resource.api.api_version.clone(), resource.api.kind.clone());
        self.kinds.entry(key).or_insert_with(|| (resource, BTreeSet::new())).1.insert(namespace);
    }

    /// For a lookup by a policy of the tenant `home`, or without one of the cluster.
    pub(super) fn add_lookup(&mut self, resource: Resource, home: Option<&str>) {
        if home.is_none() || resource.namespaced || is_namespace(&resource) {
            self.add(resource, home);
        } else if !self.withheld.contains(&resource) {
            self.withheld.push(resource);
        }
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
        reader.kinds.iter().filter(is_named).for_each(|resource| self.add_lookup(resource.clone(), namespace));
    }
}

impl Exporter {
    pub(super) async fn data(&mut self, secret_values: bool) -> anyhow::Result<()> {
        let chosen: Vec<_> = self.index.namespaces.iter().cloned().map(Some).collect();
        let kinds = [("", "Namespace")].into_iter().chain(PLUGIN_KINDS);
        for resource in kinds.filter_map(|(group, kind)| self.reader.kind(group, kind)) {
            let namespaces = if chosen.is_empty() { &[None][..] } else { &chosen };
            namespaces.iter().for_each(|namespace| self.needs.add(resource.clone(), namespace.as_deref()));
        }
        self.write_scopes()?;
        let needs = std::mem::take(&mut self.needs.kinds);
        let progress = Progress::new("Exporting data", Some(needs.len()));
        for (resource, namespaces) in needs.into_values() {
            let (group, kind) = (resource.api.group.clone(), resource.api.kind.clone());
            if group == witgate_api::GROUP || group.ends_with(".gatekeeper.sh") {
                self.index.left_out.push(format!("{} as data: in files they are policies", resource.api.plural));
                continue;
            }
            if !secret_values && group.is_empty() && kind == "Secret" {
                self.index.left_out.push("the values and annotations of Secrets, for want of --secret-values".into());
            }
            let (is_whole, mut held) = (namespaces.contains(&None), Vec::new());
            if is_whole && self.copy(&resource, None, secret_values).await? {
                self.index.data.push(Held { group, kind, namespaces: held });
            } else {
                let has_parts = resource.namespaced || is_namespace(&resource);
                let fallback = chosen.iter().filter(|_| is_whole && has_parts);
                let parts: BTreeSet<_> = namespaces.iter().chain(fallback).flatten().collect();
                for namespace in &parts {
                    held.extend(
                        self.copy(&resource, Some(namespace), secret_values).await?.then(|| (*namespace).clone()),
                    );
                }
                let outside = if held.is_empty() { String::new() } else { format!(" outside {}", held.join(" and ")) };
                self.forbidden.extend((is_whole || held.len() < parts.len()).then(|| resource.api.plural + &outside));
                self.index.data.extend((!held.is_empty()).then_some(Held { group, kind, namespaces: held }));
            }
            progress.advance(1);
        }
        for Resource { api, .. } in &self.needs.withheld {
            let gap =
                format!("{}, which only a tenant's policy looks up; --include {} adds them", api.plural, api.kind);
            self.index.left_out.extend((!self.index.holds(&api.group, &api.kind, None)).then_some(gap));
        }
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

fn is_namespace(resource: &Resource) -> bool {
    resource.api.group.is_empty() && resource.api.kind == "Namespace"
}
