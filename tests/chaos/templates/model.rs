//! Which objects must stay and which must go, from what the run has done.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use witgate_tests::{User, items, text};

pub(super) const GROUP: &str = "chaos.example.com";
/// Holds the objects that subjects share.
pub(super) const COMMON: &str = "common";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Exists,
    /// It was deleted, and its objects were to go.
    Deleted,
    /// It was deleted, and its objects were to stay.
    Orphaned,
}

/// An object, or a label that a template sets on the ConfigMap `tenants`. A template's have names that end in its number.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Thing {
    pub(super) namespace: String,
    pub(super) kind: String,
    pub(super) name: String,
}

impl Thing {
    /// The template that has made it, if one has.
    pub(super) fn maker(&self) -> Option<usize> {
        let (role, number) = self.name.rsplit_once('-')?;
        number.parse().ok().filter(|_| role != "theirs")
    }

    pub(super) fn is_listed_as(&self, item: &Value) -> bool {
        let (kind, name) = if self.kind == "label" { ("ConfigMap", "tenants") } else { (&*self.kind, &*self.name) };
        let is_makers =
            self.maker().is_some_and(|number| text(item, "/message").contains(&format!("/chaos-{number}:")));
        is_makers && item["kind"] == kind && item["name"] == name && item["namespace"] == *self.namespace
    }
}

pub(super) struct Model {
    pub(super) templates: Vec<State>,
    /// Whether each namespace is selected. The first always is.
    pub(super) selected: Vec<bool>,
    pub(super) version: &'static str,
    /// With the UID that each must keep.
    pub(super) staying: BTreeMap<Thing, String>,
    /// The UIDs of the objects that a tenant has made under a generated name.
    pub(super) squatters: Vec<String>,
}

pub(super) fn namespace_name(index: usize) -> String {
    format!("chaos-{index}")
}

pub(super) fn adopts(number: usize) -> bool {
    number % 3 == 1
}

impl Model {
    pub(super) fn existing(&self) -> Vec<usize> {
        (0..self.templates.len()).filter(|number| self.templates[*number] == State::Exists).collect()
    }

    /// A third of the templates set fields, a third adopt, and the rest only create.
    pub(super) fn template(&self, number: usize) -> Value {
        let object =
            |api_version: &str, kind, metadata| json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
        let named = |role| json!({"name": format!("{role}-{number}")});
        let mut objects = vec![
            object("v1", "ConfigMap", named("made")),
            object(&format!("{GROUP}/{}", self.version), "Widget", named("made")),
            object("v1", "ConfigMap", json!({"name": format!("shared-{number}"), "namespace": COMMON})),
        ];
        if adopts(number) {
            objects.push(object("v1", "ConfigMap", named("theirs")));
        }
        let sets_fields = number % 3 == 2;
        if sets_fields {
            objects = vec![object(
                "v1",
                "ConfigMap",
                json!({"name": "tenants", "labels": {format!("label-{number}"): "set"}}),
            )];
        }
        let spec = json!({
            "ownership": if sets_fields { "Fields" } else { "Objects" },
            "adopt": adopts(number),
            "allowOtherNamespaces": true,
            "serviceAccountName": format!("chaos-{number}"),
            "pruneLimit": 1000,
            "forEach": {"labelSelector": {"matchLabels": {"chaos": "selected"}}},
            "source": {"jinja": objects.iter().map(|object| format!("{object:#}")).collect::<Vec<_>>().join("\n---\n")},
        });
        let metadata = json!({"name": format!("chaos-{number}")});
        json!({"apiVersion": "witgate.dev/v1alpha1", "kind": "ClusterWasmTemplate", "metadata": metadata, "spec": spec})
    }

    /// Lets go what the templates and namespaces that `is_affected` picks have made.
    pub(super) fn release(&mut self, is_affected: impl Fn(usize, &str) -> bool) {
        let may_go = |thing: &Thing| {
            thing
                .maker()
                .is_some_and(|number| self.templates[number] == State::Exists && is_affected(number, &thing.namespace))
        };
        self.staying.retain(|thing, uid| !may_go(thing) || self.squatters.contains(uid));
    }

    pub(super) fn must_go(&self, thing: &Thing, uid: &String) -> bool {
        let is_deselected =
            (0..self.selected.len()).any(|index| !self.selected[index] && namespace_name(index) == thing.namespace);
        let state = thing.maker().filter(|_| !self.squatters.contains(uid)).map(|number| self.templates[number]);
        state == Some(State::Deleted) || (state == Some(State::Exists) && is_deselected)
    }

    /// Each with its UID.
    pub(super) async fn things(&self, admin: &User) -> Option<BTreeMap<Thing, String>> {
        let (widgets, mut things) = (format!("/apis/{GROUP}/{}/widgets", self.version), BTreeMap::new());
        for (kind, path) in [("ConfigMap", "/api/v1/configmaps"), ("Widget", &widgets)] {
            let list: Value = admin.get_text(path).await.ok()?.parse().ok()?;
            for metadata in items(&list["items"]).map(|object| &object["metadata"]) {
                let labels = metadata["labels"].as_object().into_iter().flat_map(|labels| labels.keys());
                let labels = labels.filter(|key| key.starts_with("label-")).map(|key| ("label", key.as_str()));
                let namespace = text(metadata, "/namespace");
                for (kind, name) in
                    labels.chain([(kind, text(metadata, "/name"))]).filter(|_| !namespace.starts_with("kube-"))
                {
                    let thing = Thing { namespace: namespace.to_owned(), kind: kind.to_owned(), name: name.to_owned() };
                    things.insert(thing, text(metadata, "/uid").to_owned());
                }
            }
        }
        Some(things)
    }
}
