//! Logs, metrics and `witgate status`.

use std::{fs, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use witgate_tests::{Collector, JsonServer, Setup, TestCluster, User, items, repository, text, wait};

use crate::support::*;

/// Each item of `witgate status` as "trouble name", and the exit code.
pub(crate) async fn status(user: &User, scope: &str) -> (Vec<String>, Option<i32>) {
    let output = user.witgate(["status", scope, "--output=json"]).await;
    let report: Value = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{}", output.stderr));
    let brief = |item: &Value| format!("{} {}", text(item, "/trouble"), text(item, "/name"));
    (items(&report["items"]).map(brief).collect(), output.code)
}

pub(crate) async fn await_status(user: &User, scope: &str, wanted: &str) {
    wait(wanted, async || {
        let (found, _) = status(user, scope).await;
        if found.iter().any(|item| item == wanted) { Ok(()) } else { Err(found) }
    })
    .await;
}

#[tokio::test]
async fn status_and_metrics_tell_what_is_failing_fought_over_paused_or_denying() {
    let cluster = TestCluster::start(Setup::new().values(json!({"log": {"format": "json"}}))).await;
    let (admin, tenant, controller) = (cluster.admin(), cluster.tenant("seen").await, cluster.controller());
    let own_namespace = format!("--namespace={}", tenant.namespace());
    generate_quota(&cluster).await;
    cluster.ready(&tenant.apply(policy("WasmPolicy", "strict", "", &["ConfigMap"])).await.unwrap()).await;
    assert_eq!(admin.witgate(["status", "-A"]).await.success(), "2 of 2 ready.\n");

    cluster.audited().await;
    let log = controller.log();
    assert!(log.lines().all(|line| serde_json::from_str::<Value>(line).unwrap()["level"] == "INFO"), "{log}");
    cluster.audit().settled(Duration::from_secs(3)).await;
    assert_eq!(controller.log(), log, "the log is quiet at rest");

    tenant.create(object("v1", "ConfigMap", "bad")).await.unwrap_err();
    await_status(&tenant, &own_namespace, "denying strict").await;
    assert!(tenant.witgate(["status"]).await.success().contains(DENIAL));
    assert!(tenant.witgate(["status", "-A"]).await.failure().contains("forbidden"));

    let mut orphan = policy("WasmPolicy", "orphan", "", &["Service"]);
    orphan["spec"]["source"] = json!({"module": "absent"});
    cluster.not_ready(&tenant.apply(orphan).await.unwrap(), "absent").await;
    let mut rival = admin.get("witgate.dev/v1alpha1", "ClusterWasmTemplate", "quota").await.unwrap();
    (rival["metadata"], rival["status"]) = (json!({"name": "rival"}), json!({}));
    cluster.not_ready(&admin.create(rival).await.unwrap(), "Claimed").await;
    admin.kubectl(["annotate", "clusterwasmtemplate", "quota", "witgate.dev/paused=true"]).await.success();
    await_status(admin, "-A", "paused quota").await;
    let (mut found, code) = status(admin, "-A").await;
    found.retain(|item| !item.starts_with("slow"));
    assert_eq!(found, ["failing orphan", "foughtOver rival", "paused quota", "denying strict"]);
    assert_eq!(code, Some(1));

    let token = cluster.scraper_token().await;
    let metrics = controller.scrape(&token).await.unwrap();
    let owned = |name: &str| format!(r#"{{kind="WasmPolicy",owner="{}",name="{name}""#, tenant.namespace());
    for series in [
        format!(r#"witgate_policy_findings_total{},action="deny",result="violation"}} 1"#, owned("strict")),
        format!("witgate_guest_calls_total{}}} 1", owned("strict")),
        format!("witgate_not_ready{}", owned("orphan")),
        r#"witgate_template_objects{kind="ClusterWasmTemplate",owner="",name="quota"} 1"#.to_owned(),
        r#"witgate_resources{kind="WasmPolicy",state="Ready"} 1"#.to_owned(),
        "witgate_leader 1".to_owned(),
        "witgate_enforcing 1".to_owned(),
        "witgate_certificate_remaining_ratio 0.99".to_owned(),
    ] {
        assert!(metrics.lines().any(|line| line.starts_with(&series)), "no {series} in {metrics}");
    }
    for file in ["charts/witgate/files/alerts.yaml", "charts/witgate/files/dashboard.json"] {
        let queries = fs::read_to_string(repository().join(file)).unwrap();
        for word in
            queries.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| word.starts_with("witgate_"))
        {
            assert!(metrics.lines().any(|line| line.starts_with(word)), "{file} asks for {word}");
        }
    }

    tenant.kubectl(["delete", "wasmpolicies", "--all"]).await.success();
    wait("their series to go", async || !controller.scrape(&token).await.unwrap().contains(tenant.namespace())).await;
    controller.stop().await;
    let spec = json!({"holderIdentity": "nobody", "renewTime": "2999-01-01T00:00:00.000000Z"});
    let decoy =
        json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "witgate"}, "spec": spec});
    tenant.create(decoy).await.unwrap();
    await_status(admin, "-A", "failing witgate").await;
}

#[tokio::test]
async fn a_policy_that_nears_its_time_limit_is_reported_as_slow() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("slow").await;
    let module = witgate_test_guests::path("misbehave");
    tenant.witgate(["push".as_ref(), module.as_os_str()]).await.success();
    let mut busy = policy("WasmPolicy", "busy", "", &["ConfigMap"]);
    busy["spec"]["source"] = json!({"module": "misbehave"});
    // On any machine, doubling the work passes through the range between a tenth of the limit and the limit.
    for amount in (20..40).map(|power| 1_u64 << power) {
        busy["spec"]["parameters"] = json!({"mode": "spin", "amount": amount});
        cluster.ready(&tenant.apply(&busy).await.unwrap()).await;
        submit(&tenant, "good").await.expect("it is reported before it reaches the limit");
        if status(&tenant, &format!("--namespace={}", tenant.namespace())).await.0 == ["slow busy"] {
            return;
        }
    }
    panic!("the policy never became slow");
}

#[tokio::test]
async fn admissions_and_renders_reach_a_collector_as_spans_and_its_absence_fails_nothing() {
    let collector = Collector::start().await;
    let cluster = TestCluster::start(Setup::new().values(json!({"log": {"otlpEndpoint": collector.url()}}))).await;
    guard_config_maps(&cluster).await;
    assert_enforced(cluster.admin()).await;
    generate_quota(&cluster).await;

    for (name, key, value) in [("admission", "outcome", "deny"), ("render", "template", "ClusterWasmTemplate quota")] {
        let attribute = json!({"key": key, "value": {"stringValue": value}});
        let is_wanted =
            |span: &Value| span["name"] == name && items(&span["attributes"]).any(|found| *found == attribute);
        let span = wait(name, async || collector.spans().into_iter().find(is_wanted)).await;
        let child = collector.spans().into_iter().find(|child| child["parentSpanId"] == span["spanId"]).unwrap();
        assert_eq!((text(&child, "/name"), &child["traceId"]), ("guests", &span["traceId"]));
    }

    drop(collector);
    wait("the log to tell of it", async || {
        assert_enforced(cluster.admin()).await;
        cluster.controller().log().contains("cannot export spans")
    })
    .await;
}

#[tokio::test]
async fn spans_reach_a_collector_over_https() {
    let (sender, posted) = std::sync::mpsc::channel();
    let collector =
        JsonServer::start(move |path, body| json!(sender.send((path.to_owned(), body.clone())).is_ok())).await;
    let authority = String::from_utf8(BASE64_STANDARD.decode(collector.ca_bundle()).unwrap()).unwrap();
    let values = json!({"log": {"otlpEndpoint": collector.url("otlp"), "otlpCA": authority}});
    let cluster = TestCluster::start(Setup::new().values(values)).await;
    generate_quota(&cluster).await;
    let (path, body) = wait("spans", async || posted.try_recv()).await;
    assert_eq!(path, "/otlp/v1/traces");
    assert!(body["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["name"].is_string(), "{body}");
}

#[test]
fn the_manual_says_what_to_do_about_every_alert() {
    let read = |file| fs::read_to_string(repository().join(file)).unwrap();
    let (alerts, manual) = (
        witgate_tests::documents(&read("charts/witgate/files/alerts.yaml")),
        read("docs/administrators/operations.md"),
    );
    let names: Vec<_> = items(&alerts[0]["groups"][0]["rules"]).map(|rule| text(rule, "/alert")).collect();
    assert!(!names.is_empty());
    for name in names {
        assert!(manual.contains(&format!("| `{name}` |")), "{name}");
    }
}
