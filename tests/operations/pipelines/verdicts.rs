//! The verdicts from an export are the cluster's.

use std::{collections::BTreeSet, fs, os::unix::fs::PermissionsExt, path::Path};

use serde_json::{Value, json};
use witgate_tests::{Setup, TestCluster, User, documents, text, wait};

use super::{contents, enforce, export, fixture, helm_template, push, results, test};

const BAD: &str = "image=nginx,host=taken.example.com,settings=absent";
const GOOD: &str = "settings=shared";

async fn cluster_with_policies() -> (TestCluster, User) {
    let values = json!({"webhook": {"exemptNamespaces": ["exem*"]}, "tenants": {"kinds": ["Pod", "Secret"]}});
    let cluster = TestCluster::start(Setup::new().values(values)).await;
    let (admin, team) = (cluster.admin(), cluster.tenant_named("team").await);
    for name in ["plain", "prod", "mutated", "excluded", "exempt"] {
        cluster.tenant_named(name).await;
    }
    for name in ["team", "prod", "mutated", "excluded", "exempt"] {
        admin.patch("v1", "Namespace", name, json!({"metadata": {"labels": {"tier": "prod"}}})).await.unwrap();
    }
    for line in [
        "-n team create serviceaccount reader",
        "-n team create rolebinding reader --clusterrole=view --serviceaccount=team:reader",
        "-n team create configmap shared",
        "-n prod create ingress first --rule=taken.example.com/=web:80",
        "-n excluded create ingress unsynced --rule=web.example.com/=web:80",
        "-n prod create secret generic password --from-literal=word=swordfish --save-config",
        "-n prod annotate secret password example.com/copy=swordfish",
        "-n prod run stored --image=nginx",
    ] {
        admin.kubectl(line.split(' ')).await.success();
    }
    push(admin, &cluster, "pinned-images", &["--cluster", "--name=pinned-images"]).await;
    push(&team, &cluster, "default-labels", &["--name=default-labels"]).await;
    enforce(&cluster, &fs::read_to_string(fixture("policies.yaml")).unwrap()).await;
    // A template cannot be a policy, so the first revision stays in force.
    push(admin, &cluster, "namespace-starter", &["--cluster", "--name=pinned-images", "--no-wait"]).await;
    let pinned = admin.get("witgate.dev/v1alpha1", "ClusterWasmPolicy", "pinned").await.unwrap();
    cluster.not_ready(&pinned, "stays in force").await;
    (cluster, team)
}

/// Each denial as `Kind name: [policy] message`.
async fn offline(user: &User, exported: &Path, chart: &str, flags: &[&str]) -> BTreeSet<String> {
    let output = test(user, exported, chart, flags).await;
    let line = |result: &Value| {
        let parts = ["/violatingObject/kind", "/violatingObject/metadata/name", "/constraint/metadata/name", "/msg"];
        let [kind, name, policy, message] = parts.map(|pointer| text(result, pointer));
        format!("{kind} {name}: [{policy}] {message}")
    };
    let lines: BTreeSet<_> = results(&output).iter().map(line).collect();
    assert_eq!(output.code, Some(i32::from(!lines.is_empty())), "{}", output.stderr);
    lines
}

/// The API server reports the first entry that denies, so each of its lines must be among the offline ones.
async fn assert_same(user: &User, chart: &str, expected: &BTreeSet<String>) {
    for object in documents(chart).iter().filter(|object| !object.is_null()) {
        let name = format!("{} {}: ", text(object, "/kind"), text(object, "/metadata/name"));
        let of_object: Vec<_> = expected.iter().filter_map(|line| line.strip_prefix(&name)).collect();
        let direct: Vec<_> = of_object.into_iter().filter(|line| !line.contains("[Implied ")).collect();
        match user.dry_run().create(object).await {
            Ok(_) => assert_eq!(direct, [""; 0], "{name}in {}", user.namespace()),
            Err(refusal) if refusal.code == 409 => assert_eq!(direct, [""; 0]),
            Err(refusal) => {
                let said = refusal.message.split_once("denied the request: ").expect(&refusal.message).1;
                assert!(said.lines().all(|line| direct.contains(&line)), "{name}{said} is not among {direct:?}");
            }
        }
    }
}

#[tokio::test]
async fn a_chart_gets_the_clusters_verdict_from_an_export() {
    let ((cluster, team), directory) = (cluster_with_policies().await, tempfile::tempdir().unwrap());
    let (admin, exported) = (cluster.admin(), directory.path().join("all"));
    let said = export(admin, &exported, &[]).await;
    assert!(said.contains("left out: the values and annotations of Secrets") && !said.contains("may not"), "{said}");
    let written = contents(&exported);
    assert!(written.contains("name: password") && !written.contains("swordfish") && !written.contains("c3dvcmRmaXNo"));
    let idle = test(admin, &exported, "", &[]).await.failure();
    assert!(idle.contains("error: found nothing to judge"), "{idle}");

    for (namespace, values, policies) in [
        ("plain", GOOD, ""),
        ("plain", BAD, "cached pinned unique"),
        ("prod", GOOD, "owned"),
        ("mutated", GOOD, ""),
        ("excluded", BAD, ""),
        ("exempt", BAD, ""),
        ("team", GOOD, "sealed"),
        ("team", BAD, "pinned sealed settings unique"),
    ] {
        let chart = helm_template(admin, namespace, values).await;
        let denials = offline(admin, &exported, &chart, &["-n", namespace]).await;
        let names: BTreeSet<_> = denials.iter().filter_map(|line| line.split(['[', ']']).nth(1)).collect();
        assert_eq!(Vec::from_iter(names).join(" "), policies, "in {namespace} with {values}: {denials:#?}");
        assert_same(&admin.within(namespace), &chart, &denials).await;
    }

    // The API server admits these workloads, and their controllers are then refused the Pods.
    cluster.start_workload_controllers().await;
    let (prod, chart) = (admin.within("prod"), helm_template(admin, "prod", GOOD).await);
    prod.apply(fs::read_to_string(fixture("surroundings.yaml")).unwrap()).await.unwrap();
    let denials = offline(admin, &exported, &chart, &["-n", "prod"]).await;
    for object in documents(&chart).iter().filter(|object| !object.is_null() && object["kind"] != "Pod") {
        prod.create(object).await.unwrap();
    }
    prod.kubectl("-n prod create job nightly-now --from=cronjob/nightly".split(' ')).await.success();
    for workload in ["Deployment server", "StatefulSet store", "DaemonSet agent", "Job migrate", "CronJob nightly"] {
        assert!(denials.contains(&format!("{workload}: [owned] [Implied Pod] CREATE needs an owner")), "{denials:#?}");
        let is_refusal = |event: &Value| {
            text(event, "/involvedObject/name").starts_with(workload.split(' ').nth(1).unwrap())
                && text(event, "/message").contains("[owned] CREATE needs an owner")
        };
        wait(&format!("the refusal of a Pod of {workload}"), async || {
            prod.list("v1", "Event").await.iter().any(is_refusal)
        })
        .await;
    }

    an_export_for_one_namespace_holds_nothing_of_others(admin, &exported).await;
    a_tenant_gets_its_own_policies_and_is_told_of_the_rest(&team, &directory.path().join("team")).await;
}

async fn an_export_for_one_namespace_holds_nothing_of_others(admin: &User, exported: &Path) {
    let said = export(admin, exported, &["--secret-values", "-n", "plain", "--include", "pods"]).await;
    let advice = "--everywhere Ingress.networking.k8s.io";
    assert!(said.contains(&format!("ingresses outside plain, which the cluster's policies read; {advice}")), "{said}");
    let data = contents(&exported.join("data"));
    assert!(data.contains("name: plain") && !data.contains(": prod") && !data.contains("taken"), "{data}");
    let chart = helm_template(admin, "plain", "host=taken.example.com").await;
    let unanswered = Vec::from_iter(offline(admin, exported, &chart, &[]).await);
    assert!(
        matches!(&unanswered[..], [message] if message.contains("[unique]") && message.contains(advice)),
        "{unanswered:?}"
    );

    export(admin, exported, &["--secret-values", "-n", "plain", "--everywhere=ingresses", "--everywhere=Secret"]).await;
    let denials = Vec::from_iter(offline(admin, exported, &chart, &[]).await);
    assert!(matches!(&denials[..], [denial] if denial.ends_with("[unique] prod has that host")), "{denials:?}");
    let secrets = exported.join("data/secret/prod.yaml");
    assert!(fs::read_to_string(&secrets).unwrap().contains("c3dvcmRmaXNo") && !contents(exported).contains("sealed"));
    assert_eq!(fs::metadata(secrets).unwrap().permissions().mode() & 0o077, 0);
}

async fn a_tenant_gets_its_own_policies_and_is_told_of_the_rest(team: &User, exported: &Path) {
    let said = export(team, exported, &[]).await;
    let chart = helm_template(team, "team", BAD).await;
    for warned in [said, test(team, exported, &chart, &[]).await.stderr] {
        let lacking =
            ["may not read: witgate's settings", "clusterwasmpolicies", "policywaivers", "all of Gatekeeper's"];
        assert!(lacking.iter().all(|part| warned.contains(part)), "{warned}");
    }
    let expected = ["Pod single: [settings] there is no ConfigMap absent", "Secret web: [sealed] seal the Secret"];
    assert_eq!(Vec::from_iter(offline(team, exported, &chart, &[]).await), expected);
    let elsewhere = test(team, exported, &chart, &["-n", "prod"]).await.failure();
    assert!(elsewhere.contains("this is in prod, but the export holds the policies of team alone"), "{elsewhere}");
}

#[tokio::test]
async fn constraints_that_files_would_refuse_act_as_in_the_cluster() {
    let (cluster, directory) = (TestCluster::start(Setup::new()).await, tempfile::tempdir().unwrap());
    let (admin, exported) = (cluster.admin(), directory.path());
    for name in ["prod", "team", "plain", "excluded"] {
        cluster.tenant_named(name).await;
    }
    for object in documents(&fs::read_to_string(fixture("policies.yaml")).unwrap()) {
        if object["kind"] == "ConstraintTemplate" || object["kind"] == "Config" {
            enforce(&cluster, &object.to_string()).await;
        }
    }
    wait("the template's kind", async || admin.api("constraints.gatekeeper.sh/v1beta1", "Owned").await).await;
    let waiver = "{apiVersion: witgate.dev/v1alpha1, kind: PolicyWaiver, metadata: {name: broken}, spec: \
        {policies: [{kind: Owned, name: broken}], namespaces: [plain], expires: '2999-01-01T00:00:00Z'}}";
    let constraint = |name: &str, matches: Value| {
        let (metadata, spec) = (json!({"name": name}), json!({"match": matches}));
        json!({"apiVersion": "constraints.gatekeeper.sh/v1beta1", "kind": "Owned", "metadata": metadata, "spec": spec})
    };
    let selector = json!({"matchExpressions": [{"key": "a", "operator": "In"}]});
    let broken = constraint("broken", json!({"kinds": [{"kinds": ["ConfigMap"]}], "labelSelector": selector}));
    let kinds = json!([{"apiGroups": ["", "apps/v1"], "kinds": ["ConfigMap"]}]);
    let slipped = constraint("slipped", json!({"kinds": kinds, "namespaces": ["team"]}));
    admin.apply(waiver).await.unwrap();
    // No guard refuses them while the controller is down.
    cluster.controller().stop().await;
    let (broken, slipped) = (admin.apply(broken).await.unwrap(), admin.apply(slipped).await.unwrap());
    cluster.controller().start().await;
    cluster.not_ready(&broken, "fails on every request").await;
    cluster.ready(&slipped).await;

    export(admin, exported, &[]).await;
    let object = "{apiVersion: v1, kind: ConfigMap, metadata: {name: new}}";
    for (namespace, policies) in [("prod", "broken"), ("team", "broken slipped"), ("plain", ""), ("excluded", "")] {
        let denials = offline(admin, exported, object, &["-n", namespace]).await;
        let names = Vec::from_iter(denials.iter().filter_map(|line| line.split(['[', ']']).nth(1)));
        assert_eq!(names.join(" "), policies, "in {namespace}: {denials:#?}");
        assert_same(&admin.within(namespace), object, &denials).await;
    }
}
