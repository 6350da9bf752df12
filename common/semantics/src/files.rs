//! A set of manifests in place of a cluster.

pub mod fixtures;
mod lists;
mod scopes;
mod stored;

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, OnceLock},
};

use fixtures::Fixtures;
use lists::{List, Lists};
use serde_json::Value;
pub use stored::bare_namespace;

use crate::{
    Found, Lookup, Packed, access,
    index::{Labels, ObjectIndex, path_of},
    kubernetes::{PLUGIN_KINDS, Plugins, openapi::Schemas},
    names::group_of,
    objects::text,
    selector,
};

type GroupKind = (String, String);

/// The world of a set of manifests. It takes one version of a kind for another, and access reviews for RBAC.
#[derive(Debug, Default)]
pub struct Files {
    objects: HashMap<GroupKind, ObjectIndex<Held>>,
    lists: Lists,
    /// Each keeps its tree once it has been asked for, since every request in one reads it.
    namespaces: HashMap<String, (Packed, OnceLock<Arc<Value>>)>,
    /// Whether each kind that a CRD among the files defines is namespaced.
    custom_scopes: HashMap<GroupKind, bool>,
    /// The CRDs that have schemas, each with those once they have been asked for.
    definitions: HashMap<GroupKind, (Packed, OnceLock<Schemas>)>,
    /// They have no names, so they are not among `objects`.
    access_reviews: Vec<Value>,
    fixtures: Fixtures,
}

#[derive(Debug)]
struct Held {
    object: Packed,
    /// As lookups find it, once one has.
    text: OnceLock<Arc<str>>,
}

impl Held {
    fn text(&self, namespace: &str) -> Arc<str> {
        self.text.get_or_init(|| as_found(&self.object, namespace).into()).clone()
    }
}

impl Files {
    /// Of two objects with one identity, the later counts. A namespaced object without a namespace is in `default`.
    pub fn new<O: Into<Packed>>(objects: impl IntoIterator<Item = O>) -> Self {
        let objects: Vec<Packed> = objects.into_iter().map(Into::into).collect();
        let mut files = Self::default();
        for packed in objects.iter().filter(|object| object.kind() == "CustomResourceDefinition") {
            let crd = &*packed.unpacked();
            let kind = (text(crd, "/spec/group").to_owned(), text(crd, "/spec/names/kind").to_owned());
            if crd.pointer("/spec/versions/0/schema").is_some() {
                files.definitions.insert(kind.clone(), (packed.clone(), OnceLock::new()));
            }
            files.custom_scopes.insert(kind, text(crd, "/spec/scope") != "Cluster");
        }
        for (position, object) in objects.into_iter().enumerate() {
            let head = &object.unpacked_head().into_owned();
            let (api_version, kind) = (text(head, "/apiVersion"), text(head, "/kind"));
            if api_version == access::API_VERSION && [access::KIND, access::LOCAL_KIND].contains(&kind) {
                files.access_reviews.push(object.unpacked().into_owned());
                continue;
            }
            if fixtures::is_fixture(api_version) {
                files.fixtures.add(&object);
                continue;
            }
            let namespace = match text(head, "/metadata/namespace") {
                _ if !files.namespaced(api_version, kind) => "",
                "" => "default",
                namespace => namespace,
            };
            let name = text(head, "/metadata/name");
            let mut path = path_of(Some(namespace), name);
            if (group_of(api_version), kind) == ("", "Namespace") {
                files.namespaces.insert(name.to_owned(), (object.clone(), OnceLock::new()));
            }
            let of_kind = files.objects.entry((group_of(api_version).to_owned(), kind.to_owned())).or_default();
            // The API server would give each object with a `generateName` a name of its own.
            if name.is_empty() && of_kind.get(&path).is_some() {
                path = path_of(Some(namespace), &format!("#{position}"));
            }
            of_kind.insert(
                &path,
                Labels::from(&string_map(&head["metadata"]["labels"])),
                Held { object, text: OnceLock::new() },
            );
        }
        files
    }

    /// Among files, only a CRD tells that a custom kind is cluster-scoped. This is the least such CRD.
    pub fn cluster_scope_of(group: &str, kind: &str, plural: &str) -> Value {
        serde_json::json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {"group": group, "names": {"kind": kind, "plural": plural}, "scope": "Cluster"},
        })
    }

    /// A kind is taken for namespaced unless Kubernetes, witgate or a CRD among the files says otherwise.
    pub fn namespaced(&self, api_version: &str, kind: &str) -> bool {
        let group = group_of(api_version);
        let custom = self.custom_scopes.get(&(group.to_owned(), kind.to_owned()));
        custom.copied().unwrap_or_else(|| !scopes::is_cluster_scoped(group, kind))
    }

    /// A Namespace among the files, with the label that a cluster would add.
    pub fn held_namespace(&self, name: &str) -> Option<&Arc<Value>> {
        let (object, tree) = self.namespaces.get(name)?;
        Some(tree.get_or_init(|| {
            let mut namespace = object.unpacked().into_owned();
            stored::label_namespace(&mut namespace);
            Arc::new(namespace)
        }))
    }

    /// An object with the name that `lookup` asks for, if only a CRD could tell that it is not cluster-scoped. It is
    /// in another namespace or names none.
    pub fn namesake_of_unknown_scope(&self, lookup: &Lookup) -> Option<&Packed> {
        let kind = (group_of(&lookup.api_version).to_owned(), lookup.kind.clone());
        let (namespace, name) = (lookup.namespace.as_ref()?, lookup.name.as_ref()?);
        let is_unknown = !scopes::is_known(&kind.0) && !self.custom_scopes.contains_key(&kind);
        let of_kind = self.objects.get(&kind).filter(|_| is_unknown)?;
        // Objects in two namespaces show that the kind has them.
        let (first, last) = (namespace_in(of_kind.iter().next()?.0), namespace_in(of_kind.iter().next_back()?.0));
        let (_, namesake) = of_kind.get(&path_of(Some(first), name))?;
        (first == last && first != namespace).then_some(&namesake.object)
    }

    /// The API server's plugins, with the objects that they read. `home` is the namespace of those that name none.
    pub fn plugins(&self, home: &str) -> Plugins {
        let of_kind = |(group, kind): (&str, &str)| self.objects.get(&(group.to_owned(), kind.to_owned()));
        Plugins::new(
            PLUGIN_KINDS.into_iter().filter_map(of_kind).flat_map(|all| all.iter().map(|(_, held)| &*held.object)),
            home,
        )
    }

    /// The groups and kinds that the files have objects of.
    pub fn kinds(&self) -> impl Iterator<Item = (&str, &str)> {
        self.objects.keys().map(|(group, kind)| (group.as_str(), kind.as_str()))
    }

    /// Whether fixtures stand in for the registries.
    pub fn has_images(&self) -> bool {
        self.fixtures.has_images()
    }

    pub fn find(&self, lookup: &Lookup) -> Result<Found, String> {
        self.find_without(lookup, None)
    }

    /// As [`Self::find`], but a list leaves out the object whose [path](path_of) is `hidden`.
    pub fn find_without(&self, lookup: &Lookup, hidden: Option<&str>) -> Result<Found, String> {
        if let Some((provider, keys)) = lookup.external() {
            return self.fixtures.ask_provider(provider, &keys);
        }
        if let Some(image) = &lookup.image {
            return self.fixtures.look_up_image(image);
        }
        if let Some((group, version, kind)) = lookup.schema() {
            let Some((crd, schemas)) = self.definitions.get(&(group.to_owned(), kind.to_owned())) else {
                return Ok(Found::default());
            };
            let read = || Schemas::of(&crd.json().parse().unwrap_or_default());
            return Ok(schemas.get_or_init(read).find(version));
        }
        if let Some(review) = &lookup.access_review {
            return review.find_among(&self.access_reviews);
        }
        let selector = selector::parse(lookup.label_selector.as_deref().unwrap_or_default())?;
        let Some(of_kind) = self.objects.get(&(group_of(&lookup.api_version).to_owned(), lookup.kind.clone())) else {
            return Ok(Found::default());
        };
        let names_no_namespace = |object: &&Packed| text(object.head(), "/metadata/namespace").is_empty();
        if let Some(object) = self.namesake_of_unknown_scope(lookup).filter(names_no_namespace) {
            return Ok(Found::from_iter([object.json()]));
        }
        let namespace = lookup.namespace.as_deref();
        if let Some(name) = &lookup.name {
            let named = of_kind.get(&path_of(namespace, name));
            return Ok(named.iter().map(|(_, held)| held.text(namespace.unwrap_or_default())).collect());
        }
        let list = self.lists.get_or_select(lookup, || {
            let selected = of_kind.select(namespace, &selector);
            let found = selected.iter().map(|(path, held)| held.text(namespace_in(path))).collect();
            List { found, paths: selected.iter().map(|(path, _)| (*path).into()).collect() }
        });
        let position = hidden.and_then(|hidden| list.paths.binary_search_by(|path| (**path).cmp(hidden)).ok());
        Ok(position.into_iter().fold(list.found.clone(), Found::hiding))
    }
}

fn namespace_in(path: &str) -> &str {
    path.split_once('/').map_or("", |(namespace, _)| namespace)
}

/// As in a cluster, it names its namespace, or a guest could not tell its own object from a namesake elsewhere.
fn as_found(object: &Packed, namespace: &str) -> String {
    if namespace.is_empty() || object.namespace() == namespace {
        return object.json().to_owned();
    }
    let placed = with_namespace(object.outline().into_owned(), namespace);
    if object.is_large() { Packed::large(placed, object.json()).json().to_owned() } else { placed.to_string() }
}

/// The object, in that namespace.
pub(crate) fn with_namespace(mut placed: Value, namespace: &str) -> Value {
    if let Some(metadata) = placed.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.insert("namespace".to_owned(), namespace.into());
    }
    placed
}

/// Labels or annotations. Only a file can hold a value that is not a string, and there it stands for its text.
pub fn string_map(map: &Value) -> BTreeMap<String, String> {
    let text = |value: &Value| match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    };
    map.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), text(value))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn names(namespace: Option<&str>, name: Option<&str>, selector: &str) -> Result<String, String> {
        let map = |namespace: &str, name: &str, labels: Value| {
            let metadata = json!({"namespace": namespace, "name": name, "labels": labels});
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})
        };
        let files = Files::new([
            map("a", "x", json!({"tier": "web", "app.io/own": "1"})),
            map("a", "xy", json!({"tier": "db"})),
            map("ab", "z", Value::Null),
            map("", "d", Value::Null),
        ]);
        let lookup = Lookup::new("v1", "ConfigMap", namespace, name);
        let found = files.find(&Lookup { label_selector: Some(selector.into()), ..lookup })?;
        let name = |json: &str| text(&serde_json::from_str(json).unwrap(), "/metadata/name").to_owned();
        Ok(found.iter().map(name).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn lookups_keep_to_their_namespace_and_name() {
        assert_eq!(names(Some("a"), Some("x"), "").unwrap(), "x");
        assert_eq!(names(Some("a"), Some("z"), "").unwrap(), "");
        assert_eq!(names(Some("a"), None, "").unwrap(), "x xy");
        assert_eq!(names(Some("default"), None, "").unwrap(), "d");
        assert_eq!(names(None, None, "").unwrap(), "x xy z d");
    }

    #[test]
    fn equal_lists_share_their_objects_even_where_one_is_hidden() {
        let pod = |namespace, name| json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": namespace, "name": name}});
        let files = Files::new([pod("b", "x"), pod("a", "y"), pod("a", "x")]);
        let [all, of_a] = [None, Some("a")].map(|namespace| Lookup::new("v1", "Pod", namespace, None));
        let (whole, fewer) = (files.find(&all).unwrap(), files.find_without(&all, Some("a/y")).unwrap());
        assert!(whole.downgrade().is(&fewer) && whole != fewer);
        let expected = Found::from_iter([pod("a", "x"), pod("b", "x")].map(|pod| pod.to_string()));
        assert_eq!((&fewer, fewer.len(), fewer.bytes()), (&expected, 2, expected.bytes()));
        assert_eq!(files.find_without(&all, Some("a/z")).unwrap(), whole);
        let of_a = files.find(&of_a).unwrap();
        assert!(
            whole.reaches_beyond("a", false) && of_a.reaches_beyond("b", false) && !of_a.reaches_beyond("a", false)
        );
    }

    #[test]
    fn selectors_are_read_as_kubectl_reads_them() {
        for (selector, expected) in [
            ("tier=web", "x"),
            (" tier == web , app.io/own", "x"),
            ("tier!=web", "xy z d"),
            ("tier in (web, db),!app.io/own", "xy"),
            ("tier notin (db),tier", "x"),
        ] {
            assert_eq!(names(None, None, selector).unwrap(), expected, "{selector}");
        }
        for selector in ["tier in (web", "tier=a=b", "tier,", "tier is (web)"] {
            assert!(names(None, None, selector).unwrap_err().contains("label selector"), "{selector}");
        }
    }
}
