//! The API server's own mutating admission plugins, which run before any webhook.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    defaults::{CONTAINERS, FILE_MODE, PREEMPTS},
    each, fill, fill_defaults, fill_entries, items, push, text, type_of,
};

/// The groups and kinds that they read.
pub const PLUGIN_KINDS: [(&str, &str); 6] = [
    ("", "LimitRange"),
    ("", "ServiceAccount"),
    ("scheduling.k8s.io", "PriorityClass"),
    ("storage.k8s.io", "StorageClass"),
    ("networking.k8s.io", "IngressClass"),
    ("node.k8s.io", "RuntimeClass"),
];
/// What five random letters follow in the name of the volume with a Pod's token.
pub const TOKEN_PREFIX: &str = "kube-api-access-";
/// The classes that every cluster has.
const SYSTEM_PRIORITIES: [(&str, i64); 2] =
    [("system-cluster-critical", 2_000_000_000), ("system-node-critical", 2_000_001_000)];
const TOKEN_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// The objects of [`PLUGIN_KINDS`], by kind and namespace and then by name.
pub struct Plugins(BTreeMap<(String, String), BTreeMap<String, Value>>);

impl Plugins {
    /// `home` is the namespace of the objects that name none.
    pub fn new<'a>(objects: impl IntoIterator<Item = &'a Value>, home: &str) -> Self {
        let mut known = BTreeMap::<_, BTreeMap<_, _>>::new();
        for object in objects.into_iter().filter(|object| PLUGIN_KINDS.contains(&type_of(object))) {
            let (kind, metadata) = (text(&object["kind"]), &object["metadata"]);
            let stated = Some(text(&metadata["namespace"])).filter(|name| !name.is_empty());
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
            ("", "Pod") => {
                for range in self.of("LimitRange", &namespace).values() {
                    apply_limit_range(object, range);
                }
                each(object, "spec", &mut |spec| {
                    self.service_account(spec, &namespace);
                    self.priority(spec);
                    tolerate_lost_nodes(spec);
                    self.runtime_class(spec);
                });
            }
            ("", "PersistentVolume") => push_once(object, "metadata.finalizers", "kubernetes.io/pv-protection".into()),
            ("", "PersistentVolumeClaim") => {
                let class = self.default_class("StorageClass", "storageclass.kubernetes.io/is-default-class");
                if object["metadata"]["annotations"]["volume.beta.kubernetes.io/storage-class"].is_null() {
                    each(object, "spec", &mut |spec| _ = fill(spec, "storageClassName", class.clone()));
                }
                push_once(object, "metadata.finalizers", "kubernetes.io/pvc-protection".into());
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

    fn service_account(&self, spec: &mut Value, namespace: &str) {
        let Some(name) = fill(spec, "serviceAccountName", "default".into()).cloned() else { return };
        let account = self.of("ServiceAccount", namespace).get(text(&name)).unwrap_or(&Value::Null);
        fill(spec, "serviceAccount", name);
        fill(spec, "imagePullSecrets", account["imagePullSecrets"].clone());
        if [&*spec, account].iter().find_map(|source| source["automountServiceAccountToken"].as_bool()) == Some(false) {
            return;
        }
        let names = items(&spec["volumes"]).map(|volume| text(&volume["name"]));
        let present = names.map(str::to_owned).find(|name| name.starts_with(TOKEN_PREFIX));
        let (name, mut is_mounted) = (present.clone().unwrap_or(format!("{TOKEN_PREFIX}xxxxx")), false);
        each(spec, CONTAINERS, &mut |container| {
            if items(&container["volumeMounts"]).all(|mount| mount["mountPath"] != TOKEN_PATH) {
                push(container, "volumeMounts", json!({"name": name, "readOnly": true, "mountPath": TOKEN_PATH}));
                is_mounted = true;
            }
        });
        if is_mounted && present.is_none() {
            let namespace =
                json!({"path": "namespace", "fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.namespace"}});
            let sources = json!([
                {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
                {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
                {"downwardAPI": {"items": [namespace]}},
            ]);
            push(spec, "volumes", json!({"name": name, "projected": {"defaultMode": FILE_MODE, "sources": sources}}));
        }
    }

    fn priority(&self, spec: &mut Value) {
        let classes = self.of("PriorityClass", "");
        let class = match spec["priorityClassName"].as_str() {
            Some(name) => classes.get(name),
            None => classes
                .values()
                .filter(|class| class["globalDefault"] == true)
                .min_by_key(|class| class["value"].as_i64()),
        };
        let class = class.unwrap_or(&Value::Null);
        fill(spec, "priorityClassName", class["metadata"]["name"].clone());
        let of_system = SYSTEM_PRIORITIES.into_iter().find(|(name, _)| spec["priorityClassName"] == *name);
        fill(spec, "priority", class["value"].as_i64().or(of_system.map(|(_, value)| value)).unwrap_or(0).into());
        fill(spec, "preemptionPolicy", class["preemptionPolicy"].as_str().unwrap_or(PREEMPTS).into());
    }

    fn runtime_class(&self, spec: &mut Value) {
        let Some(class) = self.of("RuntimeClass", "").get(text(&spec["runtimeClassName"])) else { return };
        fill(spec, "overhead", class["overhead"]["podFixed"].clone());
        fill_entries(spec, "nodeSelector", &class["scheduling"]["nodeSelector"]);
        for toleration in items(&class["scheduling"]["tolerations"]) {
            push_once(spec, "tolerations", toleration.clone());
        }
    }

    /// The name of the newest that is marked, or null.
    fn default_class(&self, kind: &str, annotation: &str) -> Value {
        let all = self.of(kind, "").values().map(|class| &class["metadata"]);
        let marked = all.rev().filter(|metadata| metadata["annotations"][annotation] == "true");
        marked
            .max_by_key(|metadata| text(&metadata["creationTimestamp"]))
            .map_or(Value::Null, |metadata| metadata["name"].clone())
    }
}

/// Fills in its defaults, and lists them in an annotation.
fn apply_limit_range(pod: &mut Value, range: &Value) {
    let mut filled = Vec::new();
    for (list, noun) in [("spec.containers.*", "container"), ("spec.initContainers.*", "init container")] {
        each(pod, list, &mut |container| {
            for (field, defaults, word) in [("requests", "defaultRequest", "request"), ("limits", "default", "limit")] {
                let before = container["resources"][field].clone();
                for limit in items(&range["spec"]["limits"]).filter(|limit| limit["type"] == "Container") {
                    fill_entries(container, &format!("resources.{field}"), &limit[defaults]);
                }
                let resources = container["resources"][field].as_object().into_iter().flat_map(|map| map.keys());
                let mut added: Vec<_> =
                    resources.map(String::as_str).filter(|name| before.get(name).is_none()).collect();
                added.sort_unstable();
                if !added.is_empty() {
                    filled.push(format!("{} {word} for {noun} {}", added.join(", "), text(&container["name"])));
                }
            }
        });
    }
    if !filled.is_empty()
        && let Some(Value::Object(annotations)) = fill(pod, "metadata.annotations", json!({}))
    {
        let note = format!("LimitRanger plugin set: {}", filled.join("; "));
        annotations.insert("kubernetes.io/limit-ranger".to_owned(), note.into());
    }
}

fn push_once(object: &mut Value, path: &str, item: Value) {
    if let Some(Value::Array(list)) = fill(object, path, json!([]))
        && !list.contains(&item)
    {
        list.push(item);
    }
}

fn tolerate_lost_nodes(spec: &mut Value) {
    for key in ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"] {
        let covers = |toleration: &Value| {
            ["", key].contains(&text(&toleration["key"])) && ["", "NoExecute"].contains(&text(&toleration["effect"]))
        };
        if !items(&spec["tolerations"]).any(covers) {
            let toleration = json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300});
            push(spec, "tolerations", toleration);
        }
    }
}
