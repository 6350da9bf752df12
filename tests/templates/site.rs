//! A namespace of one test's own, and the templates that select it.

use std::time::Duration;

use serde_json::{Value, json};
use witgate_tests::{Audit, AuditEntry, NAMESPACE, Setup, TestCluster, User, documents, wait};

pub(crate) const WITGATE: &str = "witgate.dev/v1alpha1";
pub(crate) const CLUSTER_TEMPLATE: &str = "ClusterWasmTemplate";
pub(crate) const RBAC: &str = "rbac.authorization.k8s.io/v1";
pub(crate) const NETWORKING: &str = "networking.k8s.io/v1";
/// Some loops turn once in each second of the API server's clock.
pub(crate) const SEVERAL_SECONDS: Duration = Duration::from_secs(3);

pub(crate) struct Site {
    pub(crate) cluster: TestCluster,
    /// The cluster's administrator, in the site's namespace.
    pub(crate) admin: User,
    /// The namespace's name, which its first template has too.
    pub(crate) name: String,
}

impl Site {
    pub(crate) async fn new(prefix: &str) -> Self {
        Self::on(TestCluster::shared().await, prefix).await
    }

    /// For a test that stops a process or needs the whole audit log.
    pub(crate) async fn alone(prefix: &str) -> Self {
        Self::on(TestCluster::start(Setup::new()).await, prefix).await
    }

    pub(crate) async fn on(cluster: TestCluster, prefix: &str) -> Self {
        let name = cluster.namespace(prefix).await;
        Self { admin: cluster.admin().within(&name), cluster, name }
    }

    /// A cluster template for this namespace. `more` holds other fields of the spec.
    pub(crate) fn manifest(&self, name: &str, jinja: &str, more: Value) -> Value {
        let here = json!({"labelSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.name}}});
        let spec = merged(json!({"forEach": here, "source": {"jinja": jinja}}), more);
        json!({"apiVersion": WITGATE, "kind": CLUSTER_TEMPLATE, "metadata": {"name": name}, "spec": spec})
    }

    pub(crate) async fn apply(&self, jinja: &str, more: Value) -> Value {
        self.admin.apply(self.manifest(&self.name, jinja, more)).await.expect("the template is admitted")
    }

    pub(crate) async fn in_place(&self, jinja: &str, more: Value) -> Value {
        self.cluster.ready(&self.apply(jinja, more).await).await
    }

    /// Waits for a prune to be held, lets it go ahead, and waits for its end.
    pub(crate) async fn acknowledge(&self, template: &Value) {
        let condition = self.cluster.not_ready(template, "PruneHeld").await;
        let (_, command) = text(&condition["message"]).split_once("with: ").expect("the status gives a command");
        self.admin.shell(command).await.success();
        self.cluster.ready(template).await;
    }

    /// Labels the namespace, where null removes the label.
    pub(crate) async fn label(&self, key: &str, value: Value) {
        let patch = json!({"metadata": {"labels": {key: value}}});
        self.admin.patch("v1", "Namespace", &self.name, patch).await.expect("the namespace exists");
    }

    /// Waits until nothing more can happen to the objects of a deleted template.
    pub(crate) async fn until_forgotten(&self, name: &str) {
        let (system, suffix) = (self.admin.within(NAMESPACE), format!("/{name}"));
        let is_its = |page: &Value| text(&page["spec"]["owner"]).ends_with(&suffix);
        wait("the inventory to go", async || !system.list(WITGATE, "ObjectInventory").await.iter().any(is_its)).await;
    }

    /// Waits until `witgate status` lists an object of the namespace as left over for `cause`, and gives its command.
    pub(crate) async fn leftover(&self, name: &str, cause: &str) -> String {
        let is_it = |item: &&Value| {
            item["namespace"] == *self.name && item["name"] == name && text(&item["message"]).contains(cause)
        };
        wait("a leftover", async || {
            let all = self.admin.leftovers().await;
            all.iter().find(is_it).map(|item| text(&item["command"]).to_owned()).ok_or(all)
        })
        .await
    }

    /// The name of a new ServiceAccount for cluster templates, which may do anything.
    pub(crate) async fn powerful_account(&self) -> &str {
        let (name, admin) = (&self.name, self.cluster.admin().within(NAMESPACE));
        admin
            .apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}}))
            .await
            .expect("an account");
        admin
            .apply(binding("ClusterRoleBinding", name, ("ClusterRole", "cluster-admin"), (NAMESPACE, name)))
            .await
            .expect("a binding");
        name
    }

    pub(crate) async fn config_map(&self, name: &str) -> Option<Value> {
        self.admin.get("v1", "ConfigMap", name).await
    }

    pub(crate) async fn annotate(&self, key: &str, value: Value) {
        let patch = json!({"metadata": {"annotations": {key: value}}});
        self.admin.patch(WITGATE, CLUSTER_TEMPLATE, &self.name, patch).await.expect("the template exists");
    }

    /// The requests since `audit` for this site's objects, template and inventory.
    pub(crate) fn requests(&self, audit: &Audit) -> Vec<AuditEntry> {
        let inventory = format!("-{}-", self.name);
        let concerns = |entry: &AuditEntry| {
            [&entry.namespace, &entry.name].contains(&&self.name) || entry.name.contains(&inventory)
        };
        audit.requests().into_iter().filter(concerns).collect()
    }

    pub(crate) async fn assert_at_rest(&self) {
        let audit = self.cluster.audit();
        tokio::time::sleep(SEVERAL_SECONDS).await;
        assert_eq!(self.requests(&audit), []);
    }

    /// Waits for an Event on the site's template, and gives its note.
    pub(crate) async fn event(&self, reason: &str) -> String {
        let matches = |event: &&Value| event["regarding"]["name"] == *self.name && event["reason"] == reason;
        wait("an Event", async || {
            let path = "/apis/events.k8s.io/v1/events";
            let events: Value = self.admin.get_text(path).await.ok()?.parse().ok()?;
            events["items"].as_array()?.iter().find(matches).map(|event| text(&event["note"]).to_owned())
        })
        .await
    }

    /// Gives the audit log from the restart on, once the new controller has listed what it watches and come to rest.
    pub(crate) async fn restart(&self) -> Audit {
        self.cluster.controller().kill();
        let audit = self.cluster.audit();
        self.cluster.controller().start().await;
        let is_working = |entry: &AuditEntry| entry.verb == "list" && entry.resource == "objectinventories";
        wait("the controller to take up its templates", async || audit.entries().iter().any(is_working)).await;
        audit.settled(SEVERAL_SECONDS).await;
        audit
    }
}

pub(crate) fn merged(mut base: Value, more: Value) -> Value {
    base.as_object_mut().expect("a map").extend(more.as_object().expect("a map").clone());
    base
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

pub(crate) fn uid(object: &Value) -> &str {
    text(&object["metadata"]["uid"])
}

#[track_caller]
pub(crate) fn assert_says(message: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}

/// A YAML document.
pub(crate) fn config_map(name: &str, data: &str) -> String {
    format!("---\napiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {name}\ndata:\n  {data}\n")
}

pub(crate) fn binding(kind: &str, name: &str, role: (&str, &str), account: (&str, &str)) -> Value {
    json!({
        "apiVersion": RBAC, "kind": kind, "metadata": {"name": name},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": role.0, "name": role.1},
        "subjects": [{"kind": "ServiceAccount", "namespace": account.0, "name": account.1}],
    })
}

/// The rules that a condition asks for.
pub(crate) fn rules_in(condition: &Value) -> Value {
    let (_, rules) = text(&condition["message"]).split_once("with these rules: ").expect("the status names the rules");
    documents(rules).remove(0)
}

/// Waits until the field at `pointer` has `value`, where null stands for its absence. Gives the object.
pub(crate) async fn until_field(user: &User, object: (&str, &str, &str), pointer: &str, value: Value) -> Value {
    wait(&format!("{pointer} of {object:?} to be {value}"), async || {
        let found = user.get(object.0, object.1, object.2).await.ok_or(Value::Null)?;
        if *found.pointer(pointer).unwrap_or(&Value::Null) == value { Ok(found) } else { Err(found) }
    })
    .await
}

pub(crate) async fn until_gone(user: &User, object: (&str, &str, &str)) {
    wait(&format!("{object:?} to go"), async || user.get(object.0, object.1, object.2).await.is_none()).await;
}

pub(crate) fn definition(group: &str, scope: &str) -> Value {
    let spec = json!({"type": "object", "properties": {"code": {"type": "string"}, "size": {"type": "integer"}}});
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("widgets.{group}")},
        "spec": {
            "group": group, "scope": scope, "names": {"kind": "Widget", "plural": "widgets"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    })
}

/// A namespaced kind in two versions, of which only those in `served` are.
pub(crate) fn definition_serving(group: &str, served: &[&str]) -> Value {
    let mut crd = definition(group, "Namespaced");
    let first = crd["spec"]["versions"][0].clone();
    let version =
        |name| merged(first.clone(), json!({"name": name, "served": served.contains(&name), "storage": name == "v1"}));
    crd["spec"]["versions"] = json!(["v1", "v2"].map(version));
    crd
}

pub(crate) fn selecting(key: &str, value: &str) -> Value {
    json!({"forEach": {"labelSelector": {"matchLabels": {key: value}}}})
}

pub(crate) fn namespace(name: &str, labels: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
}

pub(crate) fn deployment(name: &str, replicas: u32, image: &str) -> Value {
    let pod = json!({"metadata": {"labels": {"app": name}}, "spec": {"containers": [{"name": "web", "image": image}]}});
    let spec = json!({"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": pod});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec})
}

/// A mutating webhook that stamps a new value on every write in `namespace`.
pub(crate) async fn stamper(cluster: &TestCluster, namespace: &str) -> witgate_tests::Mutator {
    let stamp = |request: &Value| {
        let mut annotations = request["object"]["metadata"]["annotations"].clone();
        annotations["example.com/stamp"] = request["uid"].clone();
        json!([{"op": "add", "path": "/metadata/annotations", "value": annotations}])
    };
    witgate_tests::Mutator::start(cluster, namespace, &["*"], stamp).await
}

/// Gives `user` these rules in one namespace, or in the whole cluster.
pub(crate) async fn grant(site: &Site, user: &User, namespace: Option<&str>, rules: Value) {
    let (name, role) = (site.cluster.unique("granted"), if namespace.is_some() { "Role" } else { "ClusterRole" });
    let admin = site.admin.within(namespace.unwrap_or("default"));
    let mut binding = binding(&format!("{role}Binding"), &name, (role, &name), ("", ""));
    binding["subjects"] = json!([{"kind": "User", "name": user.name()}]);
    for object in [json!({"apiVersion": RBAC, "kind": role, "metadata": {"name": name}, "rules": rules}), binding] {
        admin.create(object).await.expect("the administrator may grant it");
    }
}
