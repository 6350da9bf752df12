//! What a namespace's admin can do unaided, and what it cannot.

use serde_json::{Value, json};
use witgate_tests::{NAMESPACE, Setup, TestCluster, User, wait};

use crate::site::*;

const BUDGET: &str = "
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ subject.metadata.name }}
spec:
  maxUnavailable: 1
  selector: {{ subject.spec.selector }}
";

async fn with_account(cluster: &TestCluster, prefix: &str) -> User {
    let tenant = cluster.tenant(prefix).await;
    tenant
        .create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "robot"}}))
        .await
        .expect("an admin may");
    tenant
}

async fn with_editor(cluster: &TestCluster, prefix: &str) -> User {
    let tenant = with_account(cluster, prefix).await;
    tenant
        .create(binding("RoleBinding", "robot", ("ClusterRole", "edit"), (tenant.namespace(), "robot")))
        .await
        .expect("an admin may");
    tenant
}

async fn grant(tenant: &User, name: &str, rules: Value) {
    tenant
        .apply(json!({"apiVersion": RBAC, "kind": "Role", "metadata": {"name": name}, "rules": rules}))
        .await
        .expect("an admin may");
    tenant
        .apply(binding("RoleBinding", name, ("Role", name), (tenant.namespace(), "robot")))
        .await
        .expect("an admin may");
}

async fn apply(tenant: &User, name: &str, jinja: &str, more: Value) -> Value {
    let spec = merged(json!({"serviceAccountName": "robot", "source": {"jinja": jinja}}), more);
    tenant
        .apply(json!({"apiVersion": WITGATE, "kind": "WasmTemplate", "metadata": {"name": name}, "spec": spec}))
        .await
        .expect("an admin may")
}

#[tokio::test]
async fn an_admin_gives_each_deployment_a_disruption_budget_with_the_roles_that_the_status_names() {
    let cluster = TestCluster::shared().await;
    let (tenant, neighbour) = (with_account(&cluster, "budgets").await, cluster.tenant("neighbour").await);
    for user in [&tenant, &neighbour] {
        user.create(deployment("web", 2, "web:1")).await.unwrap();
    }
    let audit = cluster.audit();
    let template =
        apply(&tenant, "budgets", BUDGET, json!({"forEach": {"apiVersion": "apps/v1", "kind": "Deployment"}})).await;
    for resource in ["deployments", "poddisruptionbudgets"] {
        grant(&tenant, resource, rules_in(&cluster.not_ready(&template, &format!("resources: [{resource}]")).await))
            .await;
    }
    cluster.ready(&template).await;
    let budget = |name| ("policy/v1", "PodDisruptionBudget", name);
    tenant.create(deployment("api", 2, "api:1")).await.unwrap();
    until_field(&tenant, budget("api"), "/spec/selector/matchLabels/app", json!("api")).await;
    assert_eq!(tenant.witgate(["diff"]).await.success(), "Nothing would change.\n");
    tenant.delete("apps/v1", "Deployment", "web").await.unwrap();
    until_gone(&tenant, budget("web")).await;
    assert_eq!(neighbour.list("policy/v1", "PodDisruptionBudget").await, [] as [Value; 0]);

    let robot = Some(format!("system:serviceaccount:{}:robot", tenant.namespace()));
    let mut entries = audit.entries();
    entries.retain(|entry| {
        entry.namespace == tenant.namespace() && ["deployments", "poddisruptionbudgets"].contains(&&*entry.resource)
    });
    assert!(
        entries.iter().any(|entry| entry.verb == "watch") && entries.iter().all(|entry| entry.impersonated == robot),
        "{entries:#?}"
    );

    cluster.admin().delete("v1", "Namespace", tenant.namespace()).await.unwrap();
    until_gone(cluster.admin(), ("v1", "Namespace", tenant.namespace())).await;
    let (system, home) = (cluster.admin().within(NAMESPACE), format!("/{}/", tenant.namespace()));
    let is_forgotten = async || {
        system.list(WITGATE, "ObjectInventory").await.iter().all(|page| !text(&page["spec"]["owner"]).contains(&home))
    };
    wait("the inventory to go", is_forgotten).await;
}

#[tokio::test]
async fn a_tenant_gains_nothing_from_what_the_cluster_already_watches_and_stays_in_its_namespace() {
    let site = Site::new("caches").await;
    let secrets = json!({"forEach": {"kind": "Secret", "labelSelector": {"matchLabels": {"site": site.name}}}});
    site.in_place("", secrets).await;
    let tenant = with_account(&site.cluster, "curious").await;
    tenant
        .create(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"}, "stringData": {"a": "b"}}))
        .await
        .unwrap();
    grant(
        &tenant,
        "maps",
        json!([{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "list", "watch", "create", "patch"]}]),
    )
    .await;

    let copy = config_map("copy", "a: {{ subject | to_json }}");
    let of_secrets = apply(&tenant, "secrets", &copy, json!({"forEach": {"kind": "Secret"}})).await;
    site.cluster.not_ready(&of_secrets, "resources: [secrets]").await;
    let of_namespace = apply(&tenant, "namespace", &copy, json!({})).await;
    grant(&tenant, "namespace", rules_in(&site.cluster.not_ready(&of_namespace, "resources: [namespaces]").await))
        .await;
    let looks_up =
        format!(r#"{{% set s = lookup("v1", "Secret", name="s") %}}{}"#, config_map("copy", "a: {{ s is none }}"));
    site.cluster.not_ready(&apply(&tenant, "namespace", &looks_up, json!({})).await, "resources: [secrets]").await;
    let elsewhere =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "copy", "namespace": site.name}});
    site.cluster
        .not_ready(&apply(&tenant, "namespace", &elsewhere.to_string(), json!({})).await, "own namespace only")
        .await;
    site.cluster
        .not_ready(&apply(&tenant, "nodes", "", json!({"forEach": {"kind": "Node"}})).await, "its own Namespace")
        .await;

    assert!(site.config_map("copy").await.is_none());
    let copied = tenant.get("v1", "ConfigMap", "copy").await.map(|copy| copy["data"].to_string()).unwrap_or_default();
    assert!(!copied.contains("Secret") && !copied.contains("true"), "{copied}");
    let forged = json!({"apiVersion": WITGATE, "kind": "ObjectInventory", "metadata": {"name": "x"}, "spec": {"owner": "x", "page": 1, "records": ""}});
    assert_eq!(tenant.within(NAMESPACE).create(forged).await.unwrap_err().code, 403);
}

#[tokio::test]
async fn a_template_renders_again_when_a_lookup_changes_and_stops_with_its_account() {
    let cluster = TestCluster::shared().await;
    let tenant = with_editor(&cluster, "lookups").await;
    let lookup = r#"{% set settings = lookup("v1", "ConfigMap", name="settings") %}"#;
    let jinja = lookup.to_owned() + &config_map("out", "size: {{ settings.data.size if settings else 'none' }}");
    let (template, out) = (apply(&tenant, "sized", &jinja, json!({})).await, ("v1", "ConfigMap", "out"));
    until_field(&tenant, out, "/data/size", json!("none")).await;
    for size in ["small", "large"] {
        tenant.apply(config_map("settings", &format!("size: {size}"))).await.unwrap();
        until_field(&tenant, out, "/data/size", json!(size)).await;
    }

    tenant.delete("v1", "ServiceAccount", "robot").await.unwrap();
    cluster.not_ready(&template, "MissingServiceAccount").await;
    tenant.delete("v1", "ConfigMap", "settings").await.unwrap();
    tokio::time::sleep(SEVERAL_SECONDS).await;
    assert_eq!(tenant.get(out.0, out.1, out.2).await.unwrap()["data"]["size"], "large");
    tenant.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "robot"}})).await.unwrap();
    until_field(&tenant, out, "/data/size", json!("none")).await;
    cluster.ready(&template).await;
}

#[tokio::test]
async fn a_tenants_claim_yields_to_the_clusters() {
    let cluster = TestCluster::shared().await;
    let tenant = with_editor(&cluster, "squatter").await;
    let quota = "{apiVersion: v1, kind: ResourceQuota, metadata: {name: limits}, spec: {hard: {pods: 3}}}";
    let squatter = apply(&tenant, "squat", &quota.replace('3', "1000"), json!({})).await;
    cluster.not_ready(&squatter, "Forbidden").await;

    let site = Site { admin: cluster.admin().within(tenant.namespace()), name: tenant.namespace().to_owned(), cluster };
    site.in_place(quota, json!({})).await;
    let message = site.cluster.not_ready(&squatter, "Claimed").await["message"].take();
    assert_says(text(&message), &["already generates it; rename"]);
    tenant.delete(WITGATE, "WasmTemplate", "squat").await.unwrap();
    until_field(&tenant, ("v1", "ResourceQuota", "limits"), "/spec/hard/pods", json!("3")).await;
}

#[tokio::test]
async fn a_tenants_template_writes_nothing_against_the_clusters_whichever_owns_only_fields() {
    for (clusters, tenants) in [("Objects", "Fields"), ("Fields", "Objects")] {
        let cluster = TestCluster::shared().await;
        let tenant = with_editor(&cluster, "rival").await;
        let name = tenant.namespace().to_owned();
        let site = Site { admin: cluster.admin().within(&name), name, cluster };
        tenant.create(config_map("shared", "a: first")).await.unwrap();
        let spec = |ownership| json!({"ownership": ownership, "adopt": ownership == "Objects"});
        site.in_place(&config_map("shared", "a: clusters"), spec(clusters)).await;
        let before = site.config_map("shared").await;
        let rival = apply(&tenant, "rival", &config_map("shared", "a: tenants"), spec(tenants)).await;
        let message = site.cluster.not_ready(&rival, "Claimed").await["message"].take();
        assert_says(text(&message), &[&format!("ClusterWasmTemplate/{} writes it too, and comes first;", site.name)]);
        assert_eq!(site.config_map("shared").await, before);

        site.admin.delete(WITGATE, CLUSTER_TEMPLATE, &site.name).await.unwrap();
        until_field(&tenant, ("v1", "ConfigMap", "shared"), "/data/a", json!("tenants")).await;
    }
}

#[tokio::test]
async fn no_secret_value_reaches_a_status_an_event_the_log_the_inventory_or_a_diff() {
    let cluster = TestCluster::shared().await;
    let tenant = with_editor(&cluster, "secrets").await;
    let secret =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "source"}, "stringData": {"a": "hunter2 !"}});
    let encoded = text(&tenant.create(secret).await.unwrap()["data"]["a"]).to_owned();
    let read = r#"{% set value = lookup("v1", "Secret", name="source").data.a | b64decode %}"#;
    let uses = [
        ("copy", "{apiVersion: v1, kind: Secret, metadata: {name: copy}, stringData: {a: '{{ value }}'}}", ""),
        ("plain", "{apiVersion: v1, kind: ConfigMap, metadata: {name: plain}, data: {a: '{{ value }}'}}", ""),
        ("failed", "{{ fail(value | upper) }}", "RenderFailed"),
        ("named", "{apiVersion: v1, kind: '{{ value }}', metadata: {name: x}}", "RenderFailed"),
        (
            "label",
            "{apiVersion: v1, kind: ConfigMap, metadata: {name: label, labels: {a: '{{ value }}'}}}",
            "metadata.labels",
        ),
    ];
    for (name, jinja, cause) in uses {
        let template = apply(&tenant, name, &format!("{read}\n{jinja}"), json!({})).await;
        let _ =
            if cause.is_empty() { cluster.ready(&template).await } else { cluster.not_ready(&template, cause).await };
    }
    tenant.kubectl(["annotate", "wasmtemplates", "copy", "plain", "witgate.dev/paused=true"]).await.success();
    for (kind, name) in [("Secret", "copy"), ("ConfigMap", "plain")] {
        cluster.not_ready(&tenant.get(WITGATE, "WasmTemplate", name).await.unwrap(), "Paused").await;
        tenant.patch("v1", kind, name, json!({"data": {"a": "ZWRpdGVk"}})).await.unwrap();
    }
    let diff = tenant.witgate(["diff"]).await.success();
    assert_eq!(diff.matches(r#"data.a: "(hidden)" -> "(hidden)""#).count(), 2, "{diff}");

    let events =
        wait("Events", async || Some(tenant.list("v1", "Event").await).filter(|events| events.len() >= 3)).await;
    let inventories = cluster.admin().within(NAMESPACE).list(WITGATE, "ObjectInventory").await;
    let shown =
        json!([tenant.list(WITGATE, "WasmTemplate").await, events, inventories, diff, cluster.controller().log()]);
    let shown = shown.to_string().to_lowercase();
    assert!(!shown.contains("hunter2") && !shown.contains(&encoded.to_lowercase()), "{shown}");
}

#[tokio::test]
async fn a_value_from_a_secret_stays_hidden_in_a_diff_after_the_template_stops_reading_it() {
    let cluster = TestCluster::shared().await;
    let tenant = with_editor(&cluster, "stopped").await;
    tenant.create("{apiVersion: v1, kind: Secret, metadata: {name: source}, stringData: {a: hunter2}}").await.unwrap();
    let read = "{% set value = lookup('v1', 'Secret', name='source').data.a | b64decode %}";
    let reading = format!("{read}\n{}", config_map("made", "{a: '{{ value }}', '{{ value }}': b}"));
    let plain = config_map("made", "{a: plain}");
    let diff_of = async |user: &User, name: &str, jinja: &str| {
        let spec = json!({"serviceAccountName": "robot", "source": {"jinja": jinja}});
        let metadata = json!({"name": name, "namespace": tenant.namespace()});
        let template = json!({"apiVersion": WITGATE, "kind": "WasmTemplate", "metadata": metadata, "spec": spec});
        let file = cluster.file("template.json", template.to_string());
        user.witgate(["diff", "-f", file.to_str().unwrap()]).await.stdout
    };
    let assert_hidden = |diff: String| {
        assert_says(&diff, &[r#"data.a: "(hidden)" -> "#]);
        assert!(!diff.contains("hunter2"), "{diff}");
    };
    let template = apply(&tenant, "reader", &reading, json!({})).await;
    cluster.ready(&template).await;
    for name in ["reader", "successor"] {
        assert_hidden(diff_of(&tenant, name, &plain).await);
    }
    let paused = async |value: Value| {
        let patch = json!({"metadata": {"annotations": {"witgate.dev/paused": value}}});
        tenant.patch(WITGATE, "WasmTemplate", "reader", patch).await.unwrap();
    };
    paused(json!("true")).await;
    cluster.not_ready(&apply(&tenant, "reader", &plain, json!({})).await, "Paused").await;
    assert_hidden(tenant.witgate(["diff"]).await.stdout);

    apply(&tenant, "reader", &plain, json!({"setOnce": [{"path": "data.a"}]})).await;
    paused(Value::Null).await;
    cluster.ready(&template).await;
    for user in [&tenant, cluster.admin()] {
        assert_hidden(diff_of(user, "reader", &plain).await);
    }
    cluster.ready(&apply(&tenant, "reader", &plain, json!({})).await).await;
    assert_says(&diff_of(&tenant, "reader", &config_map("made", "{a: new}")).await, &[r#"data.a: "plain" -> "new""#]);
}

#[tokio::test]
async fn a_name_or_key_that_is_made_of_a_secret_is_hidden_and_any_other_is_shown() {
    let cluster = TestCluster::shared().await;
    let tenant = with_editor(&cluster, "names").await;
    let secret =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "source"}, "stringData": {"a": "SWORDFISH"}});
    tenant.create(secret).await.unwrap();
    tenant.create(config_map("taken-swordfish", "a: b")).await.unwrap();
    let read = r#"{% set value = lookup("v1", "Secret", name="source").data.a | b64decode | lower %}"#;
    let using = async |name, jinja: &str| apply(&tenant, name, &format!("{read}\n{jinja}"), json!({})).await;
    let claim = "{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: '{{ value }}'}, \
                 spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}";
    let grant = "{apiVersion: v1, kind: ResourceQuota, metadata: {name: '{{ value }}'}}";
    let hidden = |kind| format!("{kind} {}/(hidden)", tenant.namespace());
    for (name, jinja, cause) in [
        ("taken", config_map("taken-{{ value }}", "a: b"), hidden("ConfigMap")),
        ("invalid", config_map("'{{ value }}_'", "a: b"), hidden("ConfigMap")),
        (
            "key",
            config_map("plain", "'{{ value }}!': b"),
            "/plain: the API server answered 422; data.(hidden)".to_owned(),
        ),
        ("forbidden", grant.to_owned(), hidden("ResourceQuota")),
        (
            "kind",
            "{apiVersion: '{{ value }}.example.com/v1', kind: X, metadata: {name: x}}".to_owned(),
            "withheld".to_owned(),
        ),
    ] {
        cluster.not_ready(&using(name, &jinja).await, &cause).await;
    }
    for jinja in [claim, ""] {
        cluster.ready(&using("kept", jinja).await).await;
    }
    cluster.ready(&using("fine", &config_map("{{ value }}", "'{{ value }}': b")).await).await;
    tenant.kubectl(["annotate", "wasmtemplates", "fine", "witgate.dev/paused=true"]).await.success();
    cluster.not_ready(&tenant.get(WITGATE, "WasmTemplate", "fine").await.unwrap(), "Paused").await;
    tenant.patch("v1", "ConfigMap", "swordfish", json!({"data": {"swordfish": "edited"}})).await.unwrap();
    let updates = tenant.witgate(["diff"]).await.stdout;
    assert_says(&updates, &[&format!("~ update {}", hidden("ConfigMap")), "data.(hidden): "]);
    tenant.patch(WITGATE, "WasmTemplate", "fine", json!({"spec": {"source": {"jinja": ""}}})).await.unwrap();
    let deletions = cluster.admin().witgate(["diff", "-n", tenant.namespace(), "fine"]).await.success();
    assert_says(&deletions, &[&format!("- delete {}", hidden("ConfigMap"))]);

    let is_kept = |event: &Value| event["reason"] == "Kept";
    let events =
        async || Some(tenant.list("v1", "Event").await).filter(|all| all.len() >= 6 && all.iter().any(is_kept));
    let (events, json) = (wait("Events", events).await, tenant.witgate(["diff", "-o=json"]).await.stdout);
    let templates = tenant.list(WITGATE, "WasmTemplate").await;
    let shown = json!([templates, events, updates, deletions, json, cluster.controller().log()]).to_string();
    assert!(!shown.to_lowercase().contains("swordfish"), "{shown}");
}

#[tokio::test]
async fn a_tenant_whose_renders_never_end_does_not_hold_up_another() {
    let cluster = TestCluster::shared().await;
    let (busy, quiet) = (with_editor(&cluster, "busy").await, with_editor(&cluster, "quiet").await);
    for number in 0..100 {
        busy.create(config_map(&format!("subject-{number}"), "a: b")).await.unwrap();
    }
    let spin = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    let spinning = apply(&busy, "spin", spin, json!({"forEach": {"kind": "ConfigMap"}})).await;
    cluster.not_ready(&spinning, "Progressing").await;

    cluster.ready(&apply(&quiet, "quick", &config_map("out", "a: b"), json!({})).await).await;
    let status = busy.refresh(&spinning).await.unwrap()["status"].clone();
    assert_eq!(status["conditions"][0]["reason"], "Progressing", "the other tenant's work is still under way");
    busy.delete(WITGATE, "WasmTemplate", "spin").await.unwrap();
}

#[tokio::test]
async fn a_namespaces_templates_share_a_limit_on_their_output_and_a_large_subject_is_read_whole() {
    let cluster = TestCluster::start(Setup::new().values(json!({"limits": {"namespace-objects": "2"}}))).await;
    let tenant = with_editor(&cluster, "budget").await;
    let data = json!({"big": "x".repeat(100_000)});
    tenant
        .create(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"}, "stringData": data}))
        .await
        .unwrap();
    let two = config_map("one", "size: {{ subject.data.big | b64decode | length }}") + &config_map("two", "a: b");
    cluster.ready(&apply(&tenant, "first", &two, json!({"forEach": {"kind": "Secret"}})).await).await;
    assert_eq!(tenant.get("v1", "ConfigMap", "one").await.unwrap()["data"]["size"], "100000");

    let second = apply(&tenant, "second", &config_map("three", "a: b"), json!({})).await;
    cluster.not_ready(&second, "exceeded the namespace-objects limit of 2").await;
    tenant.delete(WITGATE, "WasmTemplate", "first").await.unwrap();
    cluster.ready(&second).await;
}
