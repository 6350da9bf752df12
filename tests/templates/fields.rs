//! `ownership: Fields`.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use witgate_tests::{NAMESPACE, items, wait};

use crate::site::*;

const PULL_SECRET: &str =
    "{apiVersion: v1, kind: ServiceAccount, metadata: {name: default}, imagePullSecrets: [{name: regcred}]}";

fn labelling(key: &str, value: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Namespace\nmetadata:\n  name: {{{{ subject.metadata.name }}}}\n  labels:\n    {key}: {value}\n"
    )
}

/// The part of a spec that sets fields as a new account, which may neither create nor delete.
async fn patching(site: &Site, group: &str, resources: &[&str]) -> Value {
    let (name, system) = (&site.name, site.admin.within(NAMESPACE));
    let rules = json!([{"apiGroups": [group], "resources": resources, "verbs": ["get", "list", "watch", "patch"]}]);
    for object in [
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}}),
        json!({"apiVersion": RBAC, "kind": "ClusterRole", "metadata": {"name": name}, "rules": rules}),
        binding("ClusterRoleBinding", name, ("ClusterRole", name), (NAMESPACE, name)),
    ] {
        system.apply(object).await.expect("the administrator may");
    }
    json!({"ownership": "Fields", "serviceAccountName": name})
}

/// Every Namespace and ServiceAccount, without what any write changes.
async fn snapshot(site: &Site) -> BTreeMap<String, Value> {
    let listed = site.admin.kubectl(["get", "namespaces,serviceaccounts", "-A", "-o", "json"]).await.json();
    let entry = |object: &Value| {
        let mut object = object.clone();
        object["metadata"]["resourceVersion"].take();
        (uid(&object).to_owned(), object)
    };
    items(&listed["items"]).map(entry).collect()
}

#[tokio::test]
async fn three_templates_share_objects_rest_and_leave_each_as_it_was() {
    let count: usize = std::env::var("WITGATE_NAMESPACES").map_or(12, |count| count.parse().unwrap());
    let site = Site::alone("fields").await;
    let (cluster, admin) = (&site.cluster, &site.admin);
    let tenant = |number: usize| admin.within(&format!("tenant-{number}"));
    let set_secrets = async |number, names: &[&str]| {
        let patch = json!({"imagePullSecrets": names.iter().map(|name| json!({"name": name})).collect::<Vec<_>>()});
        wait("the account", async || tenant(number).patch("v1", "ServiceAccount", "default", patch.clone()).await).await
    };
    for number in 0..count {
        let labels = [json!({}), json!({"tier": "theirs"}), json!({"tier": "gold"})][number % 3].clone();
        admin.create(namespace(tenant(number).namespace(), merged(labels, json!({"tenant": "yes"})))).await.unwrap();
    }
    for number in 0..count {
        set_secrets(number, [&[][..], &["theirs"], &["regcred"], &["a", "b"]][number % 4]).await;
    }
    let spec = merged(patching(&site, "", &["namespaces", "serviceaccounts"]).await, selecting("tenant", "yes"));
    let mut expected = snapshot(&site).await;

    let sources =
        [("tier", labelling("tier", "gold")), ("zone", labelling("zone", "1")), ("pull", PULL_SECRET.to_owned())];
    let templates = sources.map(|(name, jinja)| site.manifest(name, &jinja, spec.clone()));
    for template in &templates {
        admin.apply(template).await.unwrap();
    }
    for template in &templates {
        assert_eq!(cluster.ready(template).await["status"]["objects"], count);
    }
    let labelled = admin.kubectl(["get", "namespaces", "-l", "tier=gold,zone=1", "-o", "name"]).await.success();
    assert_eq!(labelled.lines().count(), count);

    // The tenant replaces the whole list, and changes a label.
    let account = set_secrets(0, &["later"]).await;
    expected.get_mut(uid(&account)).unwrap()["imagePullSecrets"] = json!([{"name": "later"}]);
    let both = json!([{"name": "later"}, {"name": "regcred"}]);
    until_field(&tenant(0), ("v1", "ServiceAccount", "default"), "/imagePullSecrets", both).await;
    let edit = json!({"metadata": {"labels": {"zone": "2", "theirs": "later"}}});
    let edited = admin.patch("v1", "Namespace", "tenant-0", edit).await.unwrap();
    expected.get_mut(uid(&edited)).unwrap()["metadata"]["labels"]["theirs"] = json!("later");
    until_field(admin, ("v1", "Namespace", "tenant-0"), "/metadata/labels/zone", json!("1")).await;

    let audit = cluster.audit().settled(SEVERAL_SECONDS).await;
    tokio::time::sleep(SEVERAL_SECONDS).await;
    assert_eq!(audit.requests(), []);
    let restart = site.restart().await;
    assert_eq!(restart.writes_after_outage(), []);
    assert!(restart.requests().iter().all(|entry| !(entry.namespace.clone() + &entry.name).starts_with("tenant-")));
    assert_eq!(admin.witgate(["diff"]).await.success(), "Nothing would change.\n");

    admin.kubectl(["delete", CLUSTER_TEMPLATE, "--all"]).await.success();
    for name in ["tier", "zone", "pull"] {
        site.until_forgotten(name).await;
    }
    assert_eq!(snapshot(&site).await, expected);
}

#[tokio::test]
async fn it_waits_for_its_object_reports_a_clash_and_shares_a_value_until_the_last_lets_go() {
    let site = Site::new("clash").await;
    let (cluster, admin, shared) = (&site.cluster, &site.admin, ("v1", "ConfigMap", "shared"));
    let spec = patching(&site, "", &["configmaps"]).await;
    let manifest = |suffix: &str, data: &str| {
        site.manifest(&format!("{}-{suffix}", site.name), &config_map("shared", data), spec.clone())
    };
    let delete = async |suffix: &str| {
        let name = format!("{}-{suffix}", site.name);
        admin.delete(WITGATE, CLUSTER_TEMPLATE, &name).await.unwrap();
        site.until_forgotten(&name).await;
    };
    let first = admin.apply(manifest("first", "{a: first, port: 80}")).await.unwrap();
    cluster.not_ready(&first, "Waiting").await;
    admin.create(config_map("shared", "a: theirs")).await.unwrap();
    cluster.ready(&first).await;
    cluster.ready(&admin.apply(manifest("same", "a: first")).await.unwrap()).await;
    let rival = admin.apply(manifest("rival", "{a: rival, b: rival}")).await.unwrap();
    assert_says(text(&cluster.not_ready(&rival, "Claimed").await["message"]), &["-first already sets data.a"]);

    let file = cluster.file(&site.name, manifest("first", "{a: first, c: new}").to_string());
    let shown = admin.witgate(["diff", "-f", file.to_str().unwrap()]).await.success();
    assert_says(&shown, &[r#"data.c: (absent) -> "new""#, r#"data.port: "80" -> (absent)"#, "In all: 1 to update."]);

    // Two templates that share a value can change it together.
    let together = [manifest("first", "{a: both, port: 80}"), manifest("same", "a: both")].map(|it| it.to_string());
    let file = cluster.file(&site.name, together.join("\n---\n"));
    let shown = admin.witgate(["diff", "-f", file.to_str().unwrap()]).await.success();
    assert!(shown.contains(r#"data.a: "first" -> "both""#) && !shown.contains("blocked"), "{shown}");

    delete("first").await;
    assert_eq!(site.config_map("shared").await.unwrap()["data"], json!({"a": "first", "b": "rival"}));
    delete("same").await;
    until_field(admin, shared, "/data/a", json!("rival")).await;
    admin.delete(RBAC, "ClusterRoleBinding", &site.name).await.unwrap();
    admin.delete(WITGATE, CLUSTER_TEMPLATE, &format!("{}-rival", site.name)).await.unwrap();
    admin.shell(&site.leftover("shared", "lacks a right").await).await.success();
    assert_eq!(site.config_map("shared").await.unwrap()["data"], json!({"a": "theirs"}));
}

#[tokio::test]
async fn items_and_quantities_settle_in_a_workload_and_leave_it_alone() {
    let site = Site::new("tolerations").await;
    let mut web = deployment("web", 1, "web:1");
    web["spec"]["template"]["spec"]["tolerations"] = json!([{"key": "theirs", "operator": "Exists"}]);
    let original = site.admin.create(web).await.unwrap();
    let containers =
        json!([{"name": "web", "resources": {"limits": {"cpu": 0.5}}}, {"name": "proxy", "image": "proxy:1"}]);
    let pod = json!({"tolerations": [{"key": "ours", "operator": "Exists", "value": ""}], "containers": containers});
    let fields = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": {"template": {"spec": pod}}});
    site.in_place(&fields.to_string(), patching(&site, "apps", &["deployments"]).await).await;
    let scaled = site.admin.patch("apps/v1", "Deployment", "web", json!({"spec": {"replicas": 2}})).await.unwrap();
    let pod = &scaled["spec"]["template"]["spec"];
    assert_eq!((items(&pod["tolerations"]).count(), items(&pod["containers"]).count()), (2, 2));
    assert_eq!(pod["containers"][0]["resources"]["limits"]["cpu"], "500m");
    assert_eq!(site.admin.witgate(["diff", &site.name]).await.success(), "Nothing would change.\n");
    assert_eq!(site.admin.refresh(&original).await, Some(scaled));

    site.admin.delete(WITGATE, CLUSTER_TEMPLATE, &site.name).await.unwrap();
    until_field(&site.admin, ("apps/v1", "Deployment", "web"), "/spec/template", original["spec"]["template"].clone())
        .await;
}

#[tokio::test]
async fn it_writes_a_custom_subjects_status_and_is_stopped_if_that_never_settles() {
    let site = Site::new("status").await;
    let group = format!("{}.example.com", site.name);
    let mut crd = definition(&group, "Cluster");
    let version = &mut crd["spec"]["versions"][0];
    version["subresources"] = json!({"status": {}});
    version["schema"]["openAPIV3Schema"]["properties"]["status"] =
        json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    site.admin.apply(crd).await.unwrap();
    let api_version = format!("{group}/v1");
    let (one, head) = (
        (&*api_version, "Widget", "one"),
        format!("apiVersion: {api_version}\nkind: Widget\nmetadata: {{name: one}}\n"),
    );
    wait("the kind", async || site.admin.apply(format!("{head}spec: {{size: 0}}")).await).await;
    let for_each = json!({"forEach": {"apiVersion": api_version, "kind": "Widget"}});
    let spec = merged(patching(&site, &group, &["widgets", "widgets/status"]).await, for_each);
    site.in_place(&format!("{head}status:\n  size: {{{{ subject.spec.size }}}}"), spec.clone()).await;
    for size in 1..10 {
        site.admin.patch(one.0, one.1, one.2, json!({"spec": {"size": size}})).await.unwrap();
        until_field(&site.admin, one, "/status/size", json!(size)).await;
    }
    let counting = site.apply(&format!("{head}status:\n  size: {{{{ subject.status.size + 1 }}}}"), spec).await;
    site.cluster.not_ready(&counting, "Feedback").await;
    site.admin.delete(WITGATE, CLUSTER_TEMPLATE, &site.name).await.unwrap();
    until_field(&site.admin, one, "/status", Value::Null).await;
}

#[tokio::test]
async fn render_lets_it_name_its_own_subject_and_no_other_namespace() {
    let site = Site::new("render").await;
    let render = async |jinja: &str| {
        let template = site.manifest("label", jinja, json!({"ownership": "Fields"}));
        let subject = namespace(&site.name, json!({"kubernetes.io/metadata.name": site.name}));
        let file = site.cluster.file(&site.name, format!("{template}\n---\n{subject}"));
        site.admin.witgate(["render", "-o", "json", "-f", file.to_str().unwrap()]).await
    };
    assert_eq!(
        render(&labelling("tier", "gold")).await.json(),
        json!([namespace(&site.name, json!({"tier": "gold"}))])
    );
    assert_says(&render(&namespace("other", json!({})).to_string()).await.failure(), &["spec.allowOtherNamespaces"]);
}

#[tokio::test]
async fn a_refused_write_leaves_nothing_to_withdraw() {
    let site = Site::new("refused").await;
    let metadata = json!({"name": "frozen", "labels": {"a": "ours"}});
    let mut object =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "frozen"}, "immutable": true});
    site.admin.create(&object).await.unwrap();
    (object["metadata"], object["data"]) = (metadata.clone(), json!({"a": "b"}));
    site.cluster.not_ready(&site.apply(&object.to_string(), json!({"ownership": "Fields"})).await, "Immutable").await;
    let labelled = site.admin.patch("v1", "ConfigMap", "frozen", json!({"metadata": metadata})).await.unwrap();
    site.admin.delete(WITGATE, CLUSTER_TEMPLATE, &site.name).await.unwrap();
    site.until_forgotten(&site.name).await;
    assert_eq!(site.config_map("frozen").await, Some(labelled));
}

#[tokio::test]
async fn one_command_withdraws_all_leftover_fields_of_an_object_and_spares_a_later_edit() {
    let site = Site::new("left-fields").await;
    let (admin, spec) = (&site.admin, patching(&site, "", &["serviceaccounts"]).await);
    let set = async |names: Value| {
        admin.patch("v1", "ServiceAccount", "default", json!({"imagePullSecrets": names})).await.unwrap()
    };
    set(json!([{"name": "theirs"}])).await;
    let names = ["one", "two"].map(|name| format!("{}-{name}", site.name));
    for name in &names {
        let template = site.manifest(name, &PULL_SECRET.replace("regcred", name), spec.clone());
        site.cluster.ready(&admin.apply(template).await.unwrap()).await;
    }
    admin.within(NAMESPACE).delete("v1", "ServiceAccount", &site.name).await.unwrap();
    admin.delete(RBAC, "ClusterRoleBinding", &site.name).await.unwrap();
    admin.kubectl(["delete", CLUSTER_TEMPLATE, &names[0], &names[1]]).await.success();
    let listed = async || {
        let mut all = admin.leftovers().await;
        all.retain(|item| item["namespace"] == *site.name && text(&item["message"]).contains("ServiceAccount is gone"));
        (all.len() == 2).then(|| all.iter().filter_map(|item| item["command"].as_str()).collect::<Vec<_>>().join("; "))
    };
    let outdated = wait("two leftovers", &listed).await;
    set(json!([{"name": "theirs"}, {"name": names[0]}, {"name": names[1]}, {"name": "later"}])).await;
    admin.shell(&outdated).await.failure();
    admin.shell(&listed().await.unwrap()).await.success();
    let account = admin.get("v1", "ServiceAccount", "default").await.unwrap();
    assert_eq!(account["imagePullSecrets"], json!([{"name": "theirs"}, {"name": "later"}]));
}
