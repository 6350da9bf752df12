//! The API server's own mutating admission plugins, which run before any webhook.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    defaults::{CONTAINERS, FILE_MODE},
    each, fill, fill_defaults, fill_entries, items, push, text, type_of,
};

/// The groups and kinds that they read.
pub const PLUGIN_KINDS: [(&str, &str); 5] = [
    ("", "LimitRange"),
    ("", "ServiceAccount"),
    ("scheduling.k8s.io", "PriorityClass"),
    ("storage.k8s.io", "StorageClass"),
    ("networking.k8s.io", "IngressClass"),
];
const TOKEN_VOLUME: &str = "kube-api-access-xxxxx";
const TOKEN_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// The objects of [`PLUGIN_KINDS`], by kind and namespace and then by name.
pub struct Plugins(BTreeMap<(String, String), BTreeMap<String, Value>>);

impl Plugins {
    /// `home` is the namespace of the objects that name none.
    pub fn new<'a>(objects: impl IntoIterator<Item = &'a Value>, home: &str) -> Self {
        let mut known = BTreeMap::<_, BTreeMap<_, _>>::new();
        for object in objects.into_iter().filter(|object| PLUGIN_KINDS.contains(&type_of(object))) {
            let (kind, metadata) = (text(&object["kind"]), &object["metadata"]);
            let stated = Some(text(&metadata["namespace"])).filter(|own| !own.is_empty());
            let namespace = if kind.ends_with("Class") { "" } else { stated.unwrap_or(home) };
            let mut value = object.clone();
            fill_defaults(&mut value);
            known.entry((kind.into(), namespace.into())).or_default().insert(text(&metadata["name"]).into(), value);
        }
        Self(known)
    }

    /// A second call changes only what was added since the first.
    pub fn admit(&self, object: &mut Value) {
        let namespace = text(&object["metadata"]["namespace"]).to_owned();
        match type_of(object) {
            ("", "Pod") => each(object, "spec", &mut |spec| {
                self.limit_ranges(spec, &namespace);
                self.service_account(spec, &namespace);
                self.priority(spec);
                tolerate_lost_nodes(spec);
            }),
            ("", "PersistentVolumeClaim") => {
                let class = self.default_class("StorageClass", "storageclass.kubernetes.io/is-default-class");
                if object["metadata"]["annotations"]["volume.beta.kubernetes.io/storage-class"].is_null() {
                    each(object, "spec", &mut |spec| _ = fill(spec, "storageClassName", class.clone()));
                }
                fill(object, "metadata.finalizers", json!(["kubernetes.io/pvc-protection"]));
            }
            ("networking.k8s.io", "Ingress") => {
                let class = self.default_class("IngressClass", "ingressclass.kubernetes.io/is-default-class");
                if object["metadata"]["annotations"]["kubernetes.io/ingress.class"].is_null() {
                    each(object, "spec", &mut |spec| _ = fill(spec, "ingressClassName", class.clone()));
                }
            }
            _ => {}
        }
    }

    fn of(&self, kind: &str, namespace: &str) -> &BTreeMap<String, Value> {
        static NONE: BTreeMap<String, Value> = BTreeMap::new();
        self.0.get(&(kind.to_owned(), namespace.to_owned())).unwrap_or(&NONE)
    }

    fn limit_ranges(&self, spec: &mut Value, namespace: &str) {
        let limits = self.of("LimitRange", namespace).values().flat_map(|range| items(&range["spec"]["limits"]));
        for limit in limits.filter(|limit| limit["type"] == "Container") {
            each(spec, CONTAINERS, &mut |container| {
                fill_entries(container, "resources.limits", &limit["default"]);
                fill_entries(container, "resources.requests", &limit["defaultRequest"]);
            });
        }
    }

    fn service_account(&self, spec: &mut Value, namespace: &str) {
        let Some(name) = fill(spec, "serviceAccountName", "default".into()).cloned() else { return };
        let account = self.of("ServiceAccount", namespace).get(text(&name)).unwrap_or(&Value::Null);
        fill(spec, "serviceAccount", name);
        fill(spec, "imagePullSecrets", account["imagePullSecrets"].clone());
        if [&*spec, account].iter().find_map(|own| own["automountServiceAccountToken"].as_bool()) == Some(false) {
            return;
        }
        let mut is_mounted = false;
        each(spec, CONTAINERS, &mut |container| {
            if items(&container["volumeMounts"]).all(|mount| mount["mountPath"] != TOKEN_PATH) {
                push(
                    container,
                    "volumeMounts",
                    json!({"name": TOKEN_VOLUME, "readOnly": true, "mountPath": TOKEN_PATH}),
                );
                is_mounted = true;
            }
        });
        if is_mounted && items(&spec["volumes"]).all(|volume| volume["name"] != TOKEN_VOLUME) {
            let namespace =
                json!({"path": "namespace", "fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.namespace"}});
            let sources = json!([
                {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
                {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
                {"downwardAPI": {"items": [namespace]}},
            ]);
            push(
                spec,
                "volumes",
                json!({"name": TOKEN_VOLUME, "projected": {"defaultMode": FILE_MODE, "sources": sources}}),
            );
        }
    }

    fn priority(&self, spec: &mut Value) {
        let classes = self.of("PriorityClass", "");
        let class = match spec["priorityClassName"].as_str() {
            Some(name) => classes.get(name),
            None => classes.values().filter(|own| own["globalDefault"] == true).min_by_key(|own| own["value"].as_i64()),
        };
        let class = class.unwrap_or(&Value::Null);
        fill(spec, "priorityClassName", class["metadata"]["name"].clone());
        fill(spec, "priority", class["value"].as_i64().unwrap_or(0).into());
        fill(spec, "preemptionPolicy", class["preemptionPolicy"].as_str().unwrap_or("PreemptLowerPriority").into());
    }

    /// The name of the newest that is marked, or null.
    fn default_class(&self, kind: &str, annotation: &str) -> Value {
        let all = self.of(kind, "").values().map(|class| &class["metadata"]);
        let marked = all.rev().filter(|metadata| metadata["annotations"][annotation] == "true");
        marked
            .max_by_key(|metadata| text(&metadata["creationTimestamp"]))
            .map_or(Value::Null, |own| own["name"].clone())
    }
}

fn tolerate_lost_nodes(spec: &mut Value) {
    for key in ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"] {
        let covers =
            |own: &Value| ["", key].contains(&text(&own["key"])) && ["", "NoExecute"].contains(&text(&own["effect"]));
        if !items(&spec["tolerations"]).any(covers) {
            let toleration = json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300});
            push(spec, "tolerations", toleration);
        }
    }
}
