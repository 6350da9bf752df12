//! namespace-configuration-operator's kinds, where witgate owns them.

mod cases;
mod guard;
mod moving;
mod users;

use serde_json::{Value, json};
use witgate_tests::{TestCluster, items, wait};

use crate::site::*;

const NCO: &str = "redhatcop.redhat.io/v1alpha1";
const CONFIG: &str = "NamespaceConfig";

fn config(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": NCO, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// A config for the site's namespace, and named after it.
fn for_site(site: &Site, templates: Value) -> Value {
    let here = json!({"matchLabels": {"kubernetes.io/metadata.name": site.name}});
    config(CONFIG, &site.name, json!({"labelSelector": here, "templates": templates}))
}

fn part(template: impl ToString) -> Value {
    json!({"objectTemplate": template.to_string()})
}

async fn served(cluster: &TestCluster, api_version: &str, kind: &str) {
    wait(kind, async || cluster.admin().api(api_version, kind).await).await;
}

async fn apply(cluster: &TestCluster, config: &Value) -> Value {
    served(cluster, NCO, text(&config["kind"])).await;
    cluster.admin().apply(config).await.expect("the config is admitted")
}

async fn in_place(cluster: &TestCluster, config: &Value) -> Value {
    cluster.ready(&apply(cluster, config).await).await
}

async fn edit_namespace(site: &Site, metadata: Value) {
    site.admin.patch("v1", "Namespace", &site.name, json!({"metadata": metadata})).await.expect("the namespace exists");
}

/// The type and reason of each condition that is true.
fn holding(config: &Value) -> Vec<(&str, &str)> {
    let true_ones = items(&config["status"]["conditions"]).filter(|condition| condition["status"] == "True");
    true_ones.map(|condition| (text(&condition["type"]), text(&condition["reason"]))).collect()
}

const SUCCESS: [(&str, &str); 2] = [("Ready", "InPlace"), ("ReconcileSuccess", "LastReconcileCycleSucceded")];

#[tokio::test]
async fn a_false_guard_skips_one_template_and_a_failed_render_deletes_nothing() {
    let site = Site::new("guards").await;
    edit_namespace(&site, json!({"annotations": {"ledger": "l-1"}})).await;
    let guarded = format!("{{{{ if .Labels.lab }}}}\n{}{{{{ end }}}}", config_map("lab", "a: b"));
    let billing = config_map("billing", r#"ledger: {{ required "set the ledger" .Annotations.ledger }}"#);
    let stored = in_place(&site.cluster, &for_site(&site, json!([part(guarded), part(billing)]))).await;
    assert_eq!(holding(&stored), SUCCESS);
    assert_eq!(site.config_map("lab").await, None);
    let made = site.config_map("billing").await.unwrap();

    edit_namespace(&site, json!({"annotations": {"ledger": null}})).await;
    let condition = site.cluster.not_ready(&stored, "RenderFailed").await;
    assert_says(text(&condition["message"]), &[&site.name, "spec.templates[1].objectTemplate", "set the ledger"]);
    assert_eq!(holding(&site.admin.refresh(&stored).await.unwrap()), [("ReconcileError", "LastReconcileCycleFailed")]);
    assert_says(&site.event("ProcessingError").await, &["set the ledger"]);
    assert_eq!(site.config_map("billing").await.unwrap(), made);

    edit_namespace(&site, json!({"annotations": {"ledger": "l-2"}})).await;
    let recovered = site.cluster.ready(&stored).await;
    assert_eq!((holding(&recovered), &recovered["metadata"]["generation"]), (SUCCESS.into(), &json!(1)));
    assert_eq!(site.config_map("billing").await.unwrap()["data"]["ledger"], "l-2");
    site.assert_at_rest().await;
}

#[tokio::test]
async fn each_failing_object_is_listed_as_the_operator_lists_it_until_it_is_in_place() {
    let site = Site::new("locked").await;
    let with = |data| for_site(&site, json!([part(config_map("sound", "a: b")), part(config_map("flawed", data))]));
    let config = apply(&site.cluster, &with("'not a key': b")).await;
    site.cluster.not_ready(&config, "Invalid").await;
    site.assert_at_rest().await;
    let failing = site.admin.refresh(&config).await.unwrap()["status"]["lockedResourceStatuses"].take();
    let key = format!("v1/ConfigMap/{}/flawed", site.name);
    assert_eq!(failing.as_object().unwrap().keys().collect::<Vec<_>>(), [&key]);
    assert_eq!(failing[&key][0]["type"], "ReconcileError");
    assert_says(text(&failing[&key][0]["message"]), &["not a key"]);
    assert_eq!(in_place(&site.cluster, &with("a: b")).await["status"].get("lockedResourceStatuses"), None);
}

#[tokio::test]
async fn an_annotation_with_a_line_break_adds_neither_a_key_nor_an_object() {
    let site = Site::new("notes").await;
    edit_namespace(&site, json!({"annotations": {"note": "plain"}})).await;
    let bare = for_site(&site, json!([part(config_map("note", "note: {{ .Annotations.note }}"))]));
    let stored = in_place(&site.cluster, &bare).await;
    let object = format!("x\n{}", config_map("extra", "a: b"));
    for note in ["x\n  extra: key", &object] {
        edit_namespace(&site, json!({"annotations": {"note": note}})).await;
        site.cluster.not_ready(&stored, "would change the structure").await;
        assert_eq!(site.config_map("note").await.unwrap()["data"], json!({"note": "plain"}));
        edit_namespace(&site, json!({"annotations": {"note": "plain"}})).await;
        site.cluster.ready(&stored).await;
    }
    edit_namespace(&site, json!({"annotations": {"note": object}})).await;
    apply(&site.cluster, &for_site(&site, json!([part(config_map("note", "note: {{ quote .Annotations.note }}"))])))
        .await;
    until_field(&site.admin, ("v1", "ConfigMap", "note"), "/data", json!({"note": object})).await;
    assert_eq!(site.config_map("extra").await, None);
}

#[tokio::test]
async fn excluded_paths_are_set_once_inside_lists_too_and_only_for_their_own_template() {
    let site = Site::new("excluded").await;
    let with = |excluded: Value| {
        let template = |name| {
            let mut object = deployment(name, 2, "web:1");
            object["metadata"]["labels"] = json!({"tier": "first"});
            object["spec"]["minReadySeconds"] = json!(5);
            part(object)
        };
        for_site(&site, json!([template("kept"), merged(template("loose"), json!({"excludedPaths": excluded}))]))
    };
    in_place(&site.cluster, &with(json!([".spec.template.spec.containers[0].image"]))).await;
    let image = "/spec/template/spec/containers/0/image";
    for (name, expected) in [("kept", "web:1"), ("loose", "web:2")] {
        let mut edit = deployment(name, 7, "web:2");
        (edit["metadata"]["labels"], edit["spec"]["minReadySeconds"]) = (json!({"tier": "edited"}), json!(9));
        site.admin.patch("apps/v1", "Deployment", name, edit).await.unwrap();
        let live = until_field(&site.admin, ("apps/v1", "Deployment", name), "/spec/minReadySeconds", json!(5)).await;
        let seen = [image, "/spec/replicas", "/metadata/labels/tier"].map(|pointer| live.pointer(pointer).unwrap());
        assert_eq!(json!(seen), json!([expected, 7, "edited"]));
    }
    apply(&site.cluster, &with(json!([]))).await;
    until_field(&site.admin, ("apps/v1", "Deployment", "loose"), image, json!("web:1")).await;
}

#[tokio::test]
async fn deleting_a_config_clears_the_operators_finalizers_and_deletes_its_objects_unless_told_to_orphan() {
    let site = Site::new("finalized").await;
    for (name, cascade) in [("orphan", "--cascade=orphan"), ("pruned", "--cascade=background")] {
        let mut config = for_site(&site, json!([part(config_map(name, "a: b"))]));
        config["metadata"]["finalizers"] = json!(["namespaceconfig-controller", "namespace-config-operator"]);
        in_place(&site.cluster, &config).await;
        site.admin.kubectl(["delete", "namespaceconfig", &site.name, cascade, "--timeout=120s"]).await.success();
    }
    until_gone(&site.admin, ("v1", "ConfigMap", "pruned")).await;
    assert!(site.config_map("orphan").await.is_some());
}

#[tokio::test]
async fn a_list_that_repeats_a_key_is_written_repaired_and_adopted_as_the_operator_would() {
    const ENV: &str = "/spec/template/spec/containers/0/env";
    let site = Site::new("repeated").await;
    let env = |values: &[&str]| values.iter().map(|value| json!({"name": "OPTS", "value": value})).collect::<Value>();
    let workload = |name, values| {
        let mut object = deployment(name, 0, "web:1");
        object["spec"]["template"]["spec"]["containers"][0]["env"] = env(values);
        object
    };
    let (once, twice, changed) = (&["-a"][..], &["-a", "$(OPTS) -b"][..], &["-a", "$(OPTS) -c"][..]);
    let operators = site.admin.as_manager("manager").create(workload("adopted", twice)).await.unwrap();
    let with = |values| for_site(&site, json!(["made", "adopted"].map(|name| part(workload(name, values)))));
    for values in [twice, once, changed] {
        in_place(&site.cluster, &with(values)).await;
        for name in ["made", "adopted"] {
            let edit = json!({"spec": workload(name, &["-a", "edited"])["spec"]});
            until_field(&site.admin, ("apps/v1", "Deployment", name), ENV, env(values)).await;
            if values.len() > 1 {
                site.admin.patch("apps/v1", "Deployment", name, edit).await.unwrap();
                until_field(&site.admin, ("apps/v1", "Deployment", name), ENV, env(values)).await;
            }
        }
    }
    assert_eq!(uid(&site.admin.refresh(&operators).await.unwrap()), uid(&operators));
    site.admin.witgate(["diff", "--exit-code", &site.name]).await.success();
    site.assert_at_rest().await;

    let more = json!({"serviceAccountName": site.powerful_account().await});
    let template = site.apply(&workload("own", twice).to_string().replace("}}", "} }"), more).await;
    site.cluster.not_ready(&template, "merge the items").await;
}

#[tokio::test]
async fn a_binding_may_be_named_after_a_group_with_a_space() {
    let site = Site::new("spaced").await;
    let named = binding("RoleBinding", "Domain Admins", ("ClusterRole", "view"), (&site.name, "default"));
    let bindings = async || site.admin.list(RBAC, "RoleBinding").await;
    in_place(&site.cluster, &for_site(&site, json!([part(named)]))).await;
    assert_eq!(bindings().await[0]["metadata"]["name"], "Domain Admins");
    site.acknowledge(&apply(&site.cluster, &for_site(&site, json!([]))).await).await;
    wait("the binding to go", async || bindings().await.is_empty()).await;
}

#[tokio::test]
async fn render_skips_system_namespaces_and_places_a_fault_in_its_template() {
    let cluster = TestCluster::shared().await;
    let render = async |last: &str, flags: &[&str]| {
        let mut file = format!(
            "apiVersion: {NCO}\nkind: {CONFIG}\nmetadata: {{name: all}}\nspec:\n  templates:\n  - objectTemplate: '[]'\n  \
             - objectTemplate: |\n      - {{apiVersion: v1, kind: Service, metadata: {{name: a}}, on: 010}}\n      {last}\n"
        );
        for name in ["default", "kube-public", "openshift-config", "openshift"] {
            file += &format!("---\n{{apiVersion: v1, kind: Namespace, metadata: {{name: {name}}}}}\n");
        }
        let path = cluster.file("all.yaml", file);
        cluster.admin().witgate([&["render", "-o", "json", "-f", path.to_str().unwrap()], flags].concat()).await
    };
    let skipping = render("", &[]).await;
    assert_says(&skipping.stderr, &["selects every Namespace"]);
    let metadata = json!({"name": "a", "namespace": "openshift"});
    assert_eq!(skipping.json(), json!([{"apiVersion": "v1", "kind": "Service", "metadata": metadata, "true": 8}]));
    assert_eq!(items(&render("", &["--allow-system-namespaces"]).await.json()).count(), 4);
    assert_says(&render("{{ .metadata }}", &[]).await.failure(), &["all.yaml:9", "metadata"]);
    assert_says(&render("{{ now }}", &[]).await.failure(), &["all.yaml:9", "now"]);
}
