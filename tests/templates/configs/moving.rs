//! From the operator to witgate and back. The operator is played by what its installation and its writes leave.

use witgate_tests::{NAMESPACE, Setup};

use super::*;

const OPERATOR: &str = "namespace-configuration-operator";

/// Its status keeps conditions and nothing of witgate's.
pub(super) fn operators_definition() -> Value {
    let open = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let status = json!({"type": "object", "properties": {"conditions": {"type": "array", "items": open}}});
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"spec": open, "status": status}}});
    let mut crd = definition("redhatcop.redhat.io", "Cluster");
    crd["metadata"]["name"] = json!("namespaceconfigs.redhatcop.redhat.io");
    crd["spec"]["names"] = json!({"kind": CONFIG, "plural": "namespaceconfigs"});
    crd["spec"]["versions"] = json!([{"name": "v1alpha1", "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}}]);
    crd
}

fn quota(hard: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "limits"}, "spec": {"hard": hard}})
}

fn workload(with_sidecar: bool) -> Value {
    let mut object = deployment("web", 1, "web:1");
    let containers = object["spec"]["template"]["spec"]["containers"].as_array_mut().expect("a list");
    if with_sidecar {
        containers.push(json!({"name": "sidecar", "image": "sidecar:1"}));
    }
    object
}

async fn check(site: &Site) -> Value {
    site.admin.witgate(["migrate", "check", "-o", "json"]).await.json()[1].take()
}

/// Waits for witgate to say that it only observes, and gives its words.
async fn observation(site: &Site) -> String {
    let events = site.admin.within(NAMESPACE);
    let said =
        async || events.list("events.k8s.io/v1", "Event").await.into_iter().find(|event| event["reason"] == "NcoFound");
    text(&wait("an Event", said).await["note"]).to_owned()
}

async fn switch(cluster: &TestCluster, mode: &str) {
    cluster.upgrade(json!({"nco": {"mode": mode}})).await.success();
    cluster.controller().stop().await;
    cluster.controller().start().await;
}

#[tokio::test]
async fn a_live_installation_is_observed_previewed_and_then_adopted_in_place() {
    let cluster = TestCluster::start(Setup::new().stopped()).await;
    let name = cluster.namespace("moving").await;
    let site = Site { admin: cluster.admin().within(&name), cluster, name };
    let (cluster, admin, operator) = (&site.cluster, &site.admin, site.admin.as_manager("manager"));
    admin.create(operators_definition()).await.unwrap();
    admin.create(deployment("operator", 1, &format!("registry.example.com/{OPERATOR}:1"))).await.unwrap();
    let made = [
        operator.create(quota(json!({"pods": "5", "services": "2", "secrets": "1"}))).await.unwrap(),
        operator.create(workload(true)).await.unwrap(),
    ];
    let tighter = json!({"spec": {"hard": {"configmaps": "9"}}});
    admin.patch("v1", "ResourceQuota", "limits", tighter).await.unwrap();
    let with = |hard: Value, with_sidecar: bool| {
        let parts = [part(quota(hard)), part(workload(with_sidecar)), part(config_map("suppressed", "a: b")), part("")];
        let mut config = for_site(&site, json!(parts));
        config["metadata"]["finalizers"] = json!(["namespaceconfig-controller"]);
        config
    };
    let stored = apply(cluster, &with(json!({"pods": 5, "services": 2}), true)).await;

    let audit = cluster.audit();
    cluster.controller().start().await;
    cluster.serving().await;
    assert_says(&observation(&site).await, &["the CRD namespaceconfigs"]);
    // The operator's users need no new right.
    let author = super::guard::author(&site).await;
    author.dry_run().apply(with(json!({"pods": 6}), true)).await.unwrap();
    let report = check(&site).await;
    assert_says(&report["state"].to_string(), &["is running", "is observe", "adopted unchanged: 1"]);
    assert_says(text(&report["nextStep"]), &["Stop the operator"]);
    let concerns: Vec<_> = items(&report["concerns"]).map(Value::to_string).collect();
    assert_eq!(concerns.len(), 2, "{concerns:#?}");
    assert_says(&concerns[0], &["ConfigMap", "suppressed", "would create"]);
    assert_says(&concerns[1], &["ResourceQuota", "would change spec.hard.secrets;"]);
    let file = cluster.file("config.yaml", stored.to_string());
    for arguments in [&["diff"][..], &["diff", "-f", file.to_str().unwrap()]] {
        let shown = admin.witgate(arguments).await.success();
        assert_says(&shown, &["+ create ConfigMap", "~ adopt Deployment", r#"spec.hard.secrets: "1" -> (absent)"#]);
    }
    assert_eq!(site.requests(&audit), []);
    assert!(audit.writes().iter().all(|write| !write.name.contains("redhatcop")));

    admin.delete("apps/v1", "Deployment", "operator").await.unwrap();
    assert_says(text(&check(&site).await["nextStep"]), &["nco.mode=own"]);
    switch(cluster, "own").await;
    assert_eq!(holding(&cluster.ready(&stored).await), SUCCESS);
    wait("the guard", async || author.dry_run().apply(with(json!({"pods": 6}), true)).await.is_err()).await;
    let adopted = admin.refresh(&made[0]).await.unwrap();
    assert_eq!(adopted["spec"]["hard"], json!({"pods": "5", "services": "2", "configmaps": "9"}));
    assert_eq!(admin.refresh(&made[1]).await.unwrap()["spec"], made[1]["spec"]);
    site.assert_at_rest().await;
    let report = check(&site).await;
    assert_eq!((&report["concerns"], text(&report["nextStep"])), (&json!([]), "None: witgate has taken over."));

    in_place(cluster, &with(json!({"pods": 5}), false)).await;
    let (limits, web) = (admin.refresh(&made[0]).await.unwrap(), admin.refresh(&made[1]).await.unwrap());
    assert_eq!([uid(&limits), uid(&web)], [uid(&made[0]), uid(&made[1])]);
    assert_eq!(limits["spec"]["hard"], json!({"pods": "5", "configmaps": "9"}));
    assert_eq!(items(&web["spec"]["template"]["spec"]["containers"]).count(), 1);

    let audit = cluster.audit().settled(SEVERAL_SECONDS).await;
    switch(cluster, "observe").await;
    admin.delete(NCO, CONFIG, &site.name).await.unwrap();
    let has_inventories = |entry: &witgate_tests::AuditEntry| entry.resource == "objectinventories";
    wait("the controller to take up its templates", async || audit.entries().iter().any(has_inventories)).await;
    audit.settled(SEVERAL_SECONDS).await;
    assert_eq!(site.requests(&audit), []);

    switch(cluster, "own").await;
    until_gone(admin, (NCO, CONFIG, &site.name)).await;
    until_gone(admin, ("v1", "ResourceQuota", "limits")).await;
}

#[tokio::test]
async fn witgate_lets_go_when_the_operator_appears_and_keeps_the_objects_when_the_crd_is_deleted() {
    let site = Site::alone("back").await;
    let (cluster, admin) = (&site.cluster, &site.admin);
    let mut first = for_site(&site, json!([part(config_map("kept", "a: b"))]));
    first["metadata"]["finalizers"] = json!(["namespaceconfig-controller"]);
    in_place(cluster, &first).await;

    let name = format!("{OPERATOR}-manager-rolebinding");
    let audit = cluster.audit();
    admin
        .create(binding("ClusterRoleBinding", &name, ("ClusterRole", "view"), (&site.name, "operator")))
        .await
        .unwrap();
    assert_says(&observation(&site).await, &[&name, "nco.mode"]);
    audit.settled(SEVERAL_SECONDS).await;
    admin.patch("v1", "ConfigMap", "kept", json!({"data": {"a": "edited"}})).await.unwrap();
    site.assert_at_rest().await;

    // witgate's CRD would keep this field, and the operator would overlook it.
    let misspelt = config(CONFIG, "misspelt", json!({"labelSelecter": {}}));
    assert_says(&admin.create(misspelt).await.unwrap_err().message, &["nco-observed", "spec.labelSelecter"]);
    cluster.controller().stop().await;
    admin.dry_run().create(config(CONFIG, "unguarded", json!({}))).await.expect("the operator works without witgate");
    cluster.controller().start().await;

    let mut operator = deployment("operator", 1, OPERATOR);
    operator["spec"]["template"]["spec"]["containers"][0]["env"] =
        json!([{"name": "ALLOW_SYSTEM_NAMESPACES", "value": "True"}]);
    admin.create(operator).await.unwrap();
    for (name, template) in
        [("one", config_map("twice", "a: b")), ("two", config_map("twice", "a: b")), ("dated", "{{ now }}".into())]
    {
        apply(cluster, &config(CONFIG, name, for_site(&site, json!([part(template)]))["spec"].take())).await;
    }
    let names = [site.name.clone(), cluster.namespace("other").await];
    let both = json!({"matchExpressions": [{"key": "kubernetes.io/metadata.name", "operator": "In", "values": names}]});
    let role = json!({"apiVersion": RBAC, "kind": "ClusterRole", "metadata": {"name": "alike"}}).to_string();
    apply(cluster, &config(CONFIG, "team", json!({"labelSelector": both, "templates": [part(role)]}))).await;
    let blocked = admin.witgate(["migrate", "check"]).await;
    assert_eq!(blocked.code, Some(1));
    assert_says(
        &blocked.stdout,
        &["nco.allowSystemNamespaces=true", "generates it too", "Unsupported: NamespaceConfig/dated"],
    );
    let mentions = ["ClusterRole alike", "generates it too"].map(|words| blocked.stdout.matches(words).count());
    assert_eq!(mentions, [1, 1], "subjects may share an identical object: {}", blocked.stdout);

    admin.delete(RBAC, "ClusterRoleBinding", &name).await.unwrap();
    let repaired = until_field(admin, ("v1", "ConfigMap", "kept"), "/data/a", json!("b")).await;
    let crd = admin.refresh(&operators_definition()).await.unwrap();
    admin.delete(text(&crd["apiVersion"]), text(&crd["kind"]), text(&crd["metadata"]["name"])).await.unwrap();
    wait("a new CRD", async || admin.refresh(&crd).await.is_some_and(|new| uid(&new) != uid(&crd))).await;
    let inventories = admin.within(NAMESPACE);
    wait("the inventories to go", async || inventories.list(WITGATE, "ObjectInventory").await.is_empty()).await;
    assert_eq!(site.config_map("kept").await, Some(repaired));
}
