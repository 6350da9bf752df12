//! A namespace takes no Pod until a required template's objects have been in place.

use serde_json::{Value, json};
use witgate_tests::{NAMESPACE, Refusal, Setup, TestCluster, User, wait};

use crate::site::*;

const GUARD_RAILS: &str = "
{% set tier = subject.metadata.labels.tier %}
{% if tier not in parameters %}{{ fail('there is no tier ' ~ tier) }}{% endif %}
apiVersion: v1
kind: ResourceQuota
metadata: {name: tier}
spec: {hard: {pods: {{ parameters[tier] }}}}
---
apiVersion: v1
kind: LimitRange
metadata: {name: tier}
spec: {limits: [{type: Container, default: {memory: 1Gi}}]}
";

/// The template selects the namespaces that have a label of the site's name.
fn spec(site: &Site, required: bool) -> Value {
    let for_each = json!({"labelSelector": {"matchLabels": {&site.name: "true"}}});
    json!({"required": required, "forEach": for_each, "parameters": {"gold": 50, "none": 0}})
}

fn mark(site: &Site) -> String {
    format!("required.witgate.dev/{}", site.name)
}

/// Gives the administrator there, as soon as Kubernetes itself would take a Pod.
async fn create_namespace(site: &Site, name: &str, tier: &str) -> User {
    let metadata = json!({"name": name, "labels": {&site.name: "true", "tier": tier}});
    site.admin.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})).await.expect("admitted");
    let admin = site.admin.within(name);
    let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "app"}});
    admin.create(account).await.expect("only Pods are held");
    admin
}

async fn new_namespace(site: &Site, tier: &str) -> User {
    create_namespace(site, &site.cluster.unique(&site.name), tier).await
}

fn pod() -> Value {
    let spec = json!({"serviceAccountName": "app", "containers": [{"name": "web", "image": "web:1"}]});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "web-"}, "spec": spec})
}

async fn relabel(user: &User, labels: Value) -> Result<Value, Refusal> {
    user.patch("v1", "Namespace", user.namespace(), json!({"metadata": {"labels": labels}})).await
}

async fn await_condition(site: &Site, namespace: &User, status: &str) {
    let (condition, name) = (format!("--for=condition={}={status}", mark(site)), namespace.namespace());
    site.admin.kubectl(["wait", &condition, "namespace", name, "--timeout=120s"]).await.success();
}

async fn assert_held(site: &Site, namespace: &User, cause: &str) {
    let refusal = namespace.create(pod()).await.expect_err("the namespace is held");
    assert_says(&refusal.message, &[&format!("required ClusterWasmTemplate {}", site.name), cause]);
}

#[tokio::test]
async fn a_mistyped_tier_keeps_pods_out_until_the_objects_have_been_in_place_once() {
    let site = Site::new("tiers").await;
    site.in_place(GUARD_RAILS, spec(&site, true)).await;
    let team = new_namespace(&site, "glod").await;
    await_condition(&site, &team, "False").await;
    assert_held(&site, &team, "there is no tier glod").await;

    relabel(&team, json!({"tier": "gold"})).await.unwrap();
    await_condition(&site, &team, "True").await;
    team.create(pod()).await.unwrap();
    relabel(&team, json!({"tier": "glod"})).await.unwrap();
    site.cluster.not_ready(&site.manifest(&site.name, "", json!({})), "RenderFailed").await;
    team.create(pod()).await.expect("once is enough");

    site.admin.delete("v1", "Namespace", team.namespace()).await.unwrap();
    until_gone(&site.admin, ("v1", "Namespace", team.namespace())).await;
    let successor = create_namespace(&site, team.namespace(), "glod").await;
    await_condition(&site, &successor, "False").await;
    assert_held(&site, &successor, "there is no tier glod").await;

    site.admin.delete(WITGATE, CLUSTER_TEMPLATE, &site.name).await.unwrap();
    wait("the namespace to be let go", async || successor.create(pod()).await).await;
    until_field(&site.admin, ("v1", "Namespace", successor.namespace()), "/metadata/annotations", Value::Null).await;
}

#[tokio::test]
async fn a_first_pod_waits_and_then_meets_the_quota_and_the_limits() {
    let site = Site::new("first").await;
    site.in_place(GUARD_RAILS, spec(&site, true)).await;
    // On a slow machine, the wait of a Pod may end before the objects are there.
    let patient = async |namespace: &User| {
        let is_early = |refusal: &Refusal| refusal.message.contains("takes no Pods");
        wait("a verdict", async || Some(namespace.create(pod()).await).filter(|it| !it.as_ref().is_err_and(is_early)))
            .await
    };
    // The objects may also be quicker than the Pod, which then has nothing to wait for.
    wait("a Pod that has waited", async || {
        let team = new_namespace(&site, "late").await;
        await_condition(&site, &team, "False").await;
        let (created, _) = tokio::join!(patient(&team), async {
            site.admin.get_text("/version").await.unwrap();
            relabel(&team, json!({"tier": "gold"})).await.unwrap()
        });
        let created = created.unwrap();
        assert_eq!(created["spec"]["containers"][0]["resources"]["limits"]["memory"], "1Gi");
        created["metadata"]["annotations"]["witgate.dev/waited-for"] == site.name
    })
    .await;
    assert_says(&patient(&new_namespace(&site, "none").await).await.unwrap_err().message, &["exceeded quota"]);
}

#[tokio::test]
async fn namespaces_that_exist_when_it_is_switched_on_or_widened_are_not_held() {
    let site = Site::new("existing").await;
    let optional = site.in_place(GUARD_RAILS, spec(&site, false)).await;
    let (sound, broken) = (new_namespace(&site, "gold").await, new_namespace(&site, "glod").await);
    // A status that was written just after the next spec would count as the moment of that spec.
    site.cluster.not_ready(&optional, "RenderFailed").await;
    until_field(&site.admin, (WITGATE, CLUSTER_TEMPLATE, &site.name), "/status/objects", json!(2)).await;
    let template = site.apply(GUARD_RAILS, spec(&site, true)).await;
    let newer = new_namespace(&site, "glod").await;
    site.cluster.not_ready(&template, "RenderFailed").await;
    await_condition(&site, &sound, "True").await;
    await_condition(&site, &newer, "False").await;
    assert_held(&site, &newer, "glod").await;
    broken.create(pod()).await.unwrap();

    let outside = new_namespace(&site, "glod").await;
    relabel(&outside, json!({&site.name: "later"})).await.unwrap();
    outside.create(pod()).await.expect("the administrator has deselected it");
    until_field(&site.admin, ("v1", "Namespace", outside.namespace()), "/metadata/annotations", Value::Null).await;
    let wider = json!({"forEach": {"labelSelector": {"matchExpressions": [{"key": site.name, "operator": "Exists"}]}}});
    site.cluster.not_ready(&site.apply(GUARD_RAILS, merged(spec(&site, true), wider)).await, "3 problems").await;
    outside.create(pod()).await.unwrap();
    assert_held(&site, &newer, "glod").await;

    site.apply(GUARD_RAILS, spec(&site, false)).await;
    wait("the namespace to be let go", async || newer.create(pod()).await).await;
    until_field(&site.admin, ("v1", "Namespace", newer.namespace()), "/status", json!({"phase": "Active"})).await;
}

#[tokio::test]
async fn widening_a_paused_template_lets_no_held_namespace_go() {
    let site = Site::new("widened").await;
    let template = site.in_place(GUARD_RAILS, spec(&site, true)).await;
    site.annotate("witgate.dev/paused", json!("true")).await;
    site.cluster.not_ready(&template, "Paused").await;
    let held = new_namespace(&site, "gold").await;
    let for_each = json!({"labelSelector": {"matchExpressions": [{"key": site.name, "operator": "Exists"}]}});
    site.apply(GUARD_RAILS, merged(spec(&site, true), json!({"forEach": for_each}))).await;
    until_field(
        &site.admin,
        (WITGATE, CLUSTER_TEMPLATE, &site.name),
        "/status/required/forEach/labelSelector",
        for_each["labelSelector"].clone(),
    )
    .await;
    assert_held(&site, &held, "not been written yet").await;
    site.annotate("witgate.dev/paused", Value::Null).await;
    await_condition(&site, &held, "True").await;
}

#[tokio::test]
async fn a_tenant_with_every_right_in_its_namespace_can_neither_lift_nor_trip_it() {
    let site = Site::new("forger").await;
    let old = new_namespace(&site, "glod").await;
    site.cluster.not_ready(&site.apply(GUARD_RAILS, spec(&site, true)).await, "RenderFailed").await;
    let held = new_namespace(&site, "glod").await;
    await_condition(&site, &held, "False").await;
    let tenant = site.cluster.user(&site.name, held.namespace()).await;
    for namespace in [old.namespace(), held.namespace()] {
        grant(&site, &tenant, Some(namespace), json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}])).await;
        wait("its rights", async || relabel(&tenant.within(namespace), json!({"owner": "me"})).await).await;
    }
    let conditions = json!({"status": {"conditions": [{"type": mark(&site), "status": "True"}]}}).to_string();
    let forged = tenant.kubectl(["patch", "namespace", held.namespace(), "--subresource=status", "-p", &conditions]);
    assert_says(&forged.await.failure(), &["only witgate writes"]);
    for (namespace, value) in [(held.namespace(), Value::Null), (old.namespace(), json!("held"))] {
        let patch = json!({"metadata": {"annotations": {mark(&site): value}}});
        assert_says(&tenant.patch("v1", "Namespace", namespace, patch).await.unwrap_err().message, &["only witgate"]);
    }
    assert_says(&relabel(&tenant, json!({&site.name: null})).await.unwrap_err().message, &["selection"]);

    tenant.create("{apiVersion: v1, kind: ResourceQuota, metadata: {name: tier}}").await.unwrap();
    relabel(&tenant, json!({"tier": "gold"})).await.expect("it may correct its tier");
    site.cluster.not_ready(&site.manifest(&site.name, "", json!({})), "2 problems").await;
    wait("the new cause", async || tenant.create(pod()).await.unwrap_err().message.contains("AlreadyExists")).await;
    tenant.delete("v1", "ResourceQuota", "tier").await.unwrap();
    await_condition(&site, &held, "True").await;
    tenant.delete("v1", "ResourceQuota", "tier").await.unwrap();
    // Kubernetes itself refuses Pods for a moment, while it counts for the repaired quota.
    let answer = tenant.create(pod()).await;
    assert!(!answer.is_err_and(|refusal| refusal.message.contains("witgate")));
    old.create(pod()).await.unwrap();
}

#[tokio::test]
async fn a_template_that_has_never_loaded_holds_its_namespaces_and_a_restore_keeps_them_held() {
    let site = Site::new("unloaded").await;
    let metadata = json!({"name": site.cluster.unique("restored"), "labels": {&site.name: "true"}, "annotations": {mark(&site): "held"}});
    let restored = site.admin.within(text(&metadata["name"]));
    site.admin.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})).await.unwrap();
    restored.create("{apiVersion: v1, kind: ServiceAccount, metadata: {name: app}}").await.unwrap();
    let template = site.apply("", merged(spec(&site, true), json!({"source": {"module": "absent"}}))).await;
    site.cluster.not_ready(&template, "LoadFailed").await;
    wait("the webhook's rule", async || restored.dry_run().create(pod()).await.is_err()).await;
    assert_held(&site, &new_namespace(&site, "gold").await, "LoadFailed").await;
}

#[tokio::test]
async fn only_a_cluster_template_over_namespaces_can_be_required() {
    let site = Site::new("misplaced").await;
    let over_pods = site.manifest(&site.name, "", json!({"required": true, "forEach": {"kind": "Pod"}}));
    let of_tenant = merged(site.manifest("own", "", json!({"required": true})), json!({"kind": "WasmTemplate"}));
    for template in [over_pods, of_tenant] {
        assert_says(&site.admin.apply(template).await.unwrap_err().message, &["spec.required", "over Namespaces"]);
    }
}

#[tokio::test]
async fn every_replica_holds_pods_and_so_does_an_outage_until_enforcement_is_switched_off() {
    let cluster = TestCluster::start(Setup::new().replicas(2)).await;
    let name = cluster.namespace("replicas").await;
    let site = Site { admin: cluster.admin().within(&name), cluster, name };
    let template = site.in_place(GUARD_RAILS, spec(&site, true)).await;
    let (sound, broken) = (new_namespace(&site, "gold").await, new_namespace(&site, "glod").await);
    await_condition(&site, &sound, "True").await;
    await_condition(&site, &broken, "False").await;
    for replica in site.cluster.replicas() {
        for (namespace, is_allowed) in [(&sound, true), (&broken, false)] {
            let request = json!({
                "uid": "1", "operation": "CREATE", "namespace": namespace.namespace(), "object": pod(),
                "kind": {"group": "", "version": "v1", "kind": "Pod"},
                "resource": {"group": "", "version": "v1", "resource": "pods"},
            });
            let answer = replica.post("/mutate/cluster-deny", json!({"request": request}).to_string()).await.unwrap();
            assert_eq!(answer.parse::<Value>().unwrap()["response"]["allowed"], is_allowed, "{answer}");
        }
    }

    site.cluster.replicas().for_each(|replica| replica.kill());
    assert_says(&broken.create(pod()).await.unwrap_err().message, &["failed calling webhook"]);
    let exempt = site.admin.within(NAMESPACE);
    exempt.create("{apiVersion: v1, kind: ServiceAccount, metadata: {name: app}}").await.unwrap();
    exempt.create(pod()).await.unwrap();
    site.admin
        .kubectl(["delete", "validatingwebhookconfiguration,mutatingwebhookconfiguration", "witgate"])
        .await
        .success();
    wait("enforcement to be off", async || broken.create(pod()).await).await;
    site.cluster.controller().start().await;
    relabel(&broken, json!({"tier": "gold"})).await.unwrap();
    assert_says(text(&site.cluster.not_ready(&template, "NotEnforced").await["message"]), &["switched off"]);
}

#[tokio::test]
async fn a_namespace_that_is_replaced_between_two_passes_inherits_no_objects_and_is_held() {
    let site = Site::new("replaced").await;
    let template = site.in_place(GUARD_RAILS, spec(&site, true)).await;
    let team = new_namespace(&site, "gold").await;
    await_condition(&site, &team, "True").await;
    site.annotate("witgate.dev/paused", json!("true")).await;
    site.cluster.not_ready(&template, "Paused").await;
    site.admin.delete("v1", "Namespace", team.namespace()).await.unwrap();
    until_gone(&site.admin, ("v1", "Namespace", team.namespace())).await;
    let successor = create_namespace(&site, team.namespace(), "glod").await;
    assert_held(&site, &successor, "Paused").await;

    site.annotate("witgate.dev/paused", Value::Null).await;
    await_condition(&site, &successor, "False").await;
    assert_eq!(successor.get("v1", "ResourceQuota", "tier").await, None);
}
