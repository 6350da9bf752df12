//! Audit, for Constraints and for witgate's own policies. It counts work and restarts, so it has a cluster of its own.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use witgate_tests::{Setup, TestCluster, User, items, metric_in, text, wait};

use crate::{settings::lister, support::*};

const API: &str = "witgate.dev/v1alpha1";
const REPORTS: &str = "openreports.io/v1alpha1";
/// Says the value of the label `bad`.
const QUOTE: &str = r#"violation[{"msg": input.review.object.metadata.labels.bad}] { true }"#;
const SECRET_WITHHELD: &str = "the message is withheld, since it may quote a Secret";
const FOREIGN_WITHHELD: &str =
    "the message is withheld, since it may quote another namespace; an administrator can read it";

async fn store(user: &User, name: &str, labels: Value) {
    user.apply(with(config_map(labels), "metadata.name", json!(name))).await.unwrap();
}

/// A tenant's, which only warns.
fn policy(name: &str, kind: &str, rules: &str) -> Value {
    let matches = json!({"kinds": [{"apiGroups": [""], "kinds": [kind]}]});
    let spec = json!({"source": {"rego": format!("package test\n{rules}")}, "match": matches, "action": "warn"});
    object(API, "WasmPolicy", name, spec)
}

fn cluster_policy(name: &str, kind: &str, namespace: &str, rules: &str) -> Value {
    let policy = with(policy(name, kind, rules), "spec.match.namespaces", json!([namespace]));
    with(policy, "kind", json!("ClusterWasmPolicy"))
}

/// Each result of a policy, as `result name: message`, with a waiver's name after it.
async fn results(reader: &User, kind: &str, policy: &str) -> Vec<String> {
    let line = |result: &Value| {
        let name = result["resources"][0]["name"].as_str().unwrap_or_default();
        let waiver = result["properties"]["waiver"].as_str().map(|name| format!(" ({name})")).unwrap_or_default();
        format!("{} {name}: {}{waiver}", text(result, "/result"), text(result, "/message"))
    };
    let reports = reader.list(REPORTS, kind).await;
    let all = reports.iter().flat_map(|report| items(&report["results"]));
    let mut lines: Vec<_> = all.filter(|result| result["policy"] == policy).map(line).collect();
    lines.sort();
    lines
}

async fn await_results(reader: &User, policy: &str, expected: &[impl AsRef<str>]) {
    let expected: Vec<_> = expected.iter().map(AsRef::as_ref).collect();
    wait(&format!("{policy} to report {:.300}", expected.join("; ")), async || {
        let found = results(reader, "Report", policy).await;
        if found == expected { Ok(()) } else { Err(format!("{} results: {:.600}", found.len(), found.join("; "))) }
    })
    .await;
}

async fn await_no_report(reader: &User) {
    wait("the Reports to go", async || reader.list(REPORTS, "Report").await.is_empty()).await;
}

async fn await_total(cluster: &TestCluster, constraint: &Value, total: usize) -> Value {
    wait(&format!("{total} violations"), async || {
        let status = cluster.admin().refresh(constraint).await.unwrap()["status"].take();
        if status["totalViolations"] == total { Ok(status) } else { Err(status) }
    })
    .await
}

async fn metric(cluster: &TestCluster, name: &str) -> Option<f64> {
    metric_in(&cluster.controller().get("/metrics").await.unwrap(), name)
}

async fn await_rounds(cluster: &TestCluster) {
    let latest = async || metric(cluster, "gatekeeper_audit_last_run_time").await;
    for _ in 0..3 {
        let before = latest().await;
        wait("another round", async || latest().await > before).await;
    }
}

async fn remove(cluster: &TestCluster, object: &Value) {
    let [api_version, kind, name] = ["/apiVersion", "/kind", "/metadata/name"].map(|path| text(object, path));
    let admin = cluster.admin().within(object["metadata"]["namespace"].as_str().unwrap_or("default"));
    admin.delete(api_version, kind, name).await.unwrap();
}

async fn status_is_capped_and_reports_are_complete(cluster: &TestCluster) {
    let (tenant, neighbour) = (cluster.tenant("many").await, cluster.tenant("neighbour").await);
    let (names, long): (Vec<_>, _) = ((10..55).map(|number| format!("map-{number}")).collect(), "x".repeat(9000));
    for name in &names {
        store(&tenant, name, bad()).await;
    }
    store(&tenant, "good", json!({})).await;
    let rules = r#"violation[{"msg": input.parameters.word}] { input.review.object.metadata.labels.bad }"#;
    enforce(cluster, &template("Wordy", rules)).await;
    let wordy = with(constraint("Wordy", "wordy", &[tenant.namespace()]), "spec.parameters.word", json!(long));
    let wordy = enforce(cluster, &wordy).await;

    let status = await_total(cluster, &wordy, 45).await;
    let listed = |name: &String| {
        json!({
            "group": "", "version": "v1", "kind": "ConfigMap", "namespace": tenant.namespace(), "name": name,
            "message": format!("{}...", &long[..253]), "enforcementAction": "deny",
        })
    };
    assert_eq!(status["violations"], names[..20].iter().rev().map(listed).collect::<Value>());
    let stamp = text(&status, "/auditTimestamp");
    assert_eq!(stamp.parse::<Timestamp>().unwrap().strftime("%FT%TZ").to_string(), stamp);
    await_metric(cluster, r#"gatekeeper_violations{enforcement_action="deny"} 45"#).await;
    let lines: Vec<_> = names.iter().map(|name| format!("fail {name}: {long}")).collect();
    await_results(&tenant, "wordy", &lines).await;
    let reports = tenant.list(REPORTS, "Report").await;
    assert!(
        reports.len() > 1
            && reports.iter().all(|report| report["summary"]["fail"] == items(&report["results"]).count())
    );
    assert_eq!(neighbour.list(REPORTS, "Report").await, [] as [Value; 0]);
    let tenant_reports = format!("/apis/{REPORTS}/namespaces/{}/reports", tenant.namespace());
    assert_eq!(neighbour.get_text(&tenant_reports).await.unwrap_err().code, 403);
    assert_eq!(tenant.delete(REPORTS, "Report", text(&reports[0], "/metadata/name")).await.unwrap_err().code, 403);

    // At rest only the time moves. One change is one judgement and one write.
    await_rounds(cluster).await;
    let judgements = async || metric(cluster, "witgate_audit_judgements_total").await.unwrap();
    let (log, before) = (cluster.audit(), judgements().await);
    await_rounds(cluster).await;
    let is_stamp = |uri: &str| uri.contains("/wordy/wordy/status");
    let requests = log.requests();
    assert!(!requests.is_empty() && requests.iter().all(|request| is_stamp(&request.uri)), "{requests:#?}");
    store(&tenant, "map-10", json!({})).await;
    await_results(&tenant, "wordy", &lines[1..]).await;
    await_rounds(cluster).await;
    let others = log.requests().into_iter().filter(|request| !is_stamp(&request.uri));
    let others: Vec<_> = others.map(|request| format!("{} {}", request.verb, request.resource)).collect();
    assert_eq!((others.join(", "), judgements().await - before), ("get configmaps, patch reports".to_owned(), 1.0));

    let admin = cluster.admin().within(tenant.namespace());
    admin.patch(REPORTS, "Report", text(&reports[0], "/metadata/name"), json!({"results": []})).await.unwrap();
    remove(cluster, &reports[1]).await;
    await_results(&tenant, "wordy", &lines[1..]).await;

    let scoped = json!([{"action": "warn", "enforcementPoints": [{"name": "audit.gatekeeper.sh"}]}]);
    let spec = json!({"enforcementAction": "scoped", "scopedEnforcementActions": scoped, "match": {"name": "map-11"}});
    admin.patch(CONSTRAINTS, "Wordy", "wordy", json!({"spec": spec})).await.unwrap();
    let only = &await_total(cluster, &wordy, 1).await["violations"][0];
    assert_eq!((&only["enforcementAction"], &only["enforcementActions"]), (&json!("scoped"), &json!(["warn"])));
    await_results(&tenant, "wordy", &[format!("warn map-11: {long}")]).await;
    tenant.delete("v1", "ConfigMap", "map-11").await.unwrap();
    assert_eq!(await_total(cluster, &wordy, 0).await.get("violations"), None);
    await_no_report(&tenant).await;
    remove(cluster, &wordy).await;
}

async fn results_follow_namespaces_and_waivers(cluster: &TestCluster) {
    let tenant = cluster.tenant("labelled").await;
    let (admin, home) = (cluster.admin(), tenant.namespace());
    store(&tenant, "legacy", json!({"bad": "old"})).await;
    store(&tenant, "recent", json!({"bad": "new"})).await;
    enforce(cluster, &cluster_policy("steady", "ConfigMap", home, QUOTE)).await;
    let selector = json!({"matchLabels": {"strict": "yes"}});
    let strict = with(cluster_policy("strict", "ConfigMap", home, QUOTE), "spec.match.namespaceSelector", selector);
    let strict = enforce(cluster, &strict).await;
    let both = ["warn legacy: old", "warn recent: new"];
    await_results(&tenant, "steady", &both).await;
    await_rounds(cluster).await;
    assert_eq!(results(&tenant, "Report", "strict").await, [""; 0]);
    admin.patch("v1", "Namespace", home, json!({"metadata": {"labels": {"strict": "yes"}}})).await.unwrap();
    await_results(&tenant, "strict", &both).await;

    let waiver = |seconds| {
        let expires = format!("{:.0}", Timestamp::now() + SignedDuration::from_secs(seconds));
        let workloads = json!([{"namespace": home, "name": "legacy"}]);
        object(
            API,
            "PolicyWaiver",
            "grace",
            json!({"policies": [{"name": "strict"}], "expires": expires, "workloads": workloads}),
        )
    };
    admin.apply(waiver(600)).await.unwrap();
    await_results(&tenant, "strict", &["skip legacy: old (grace)", both[1]]).await;
    admin.apply(waiver(4)).await.unwrap();
    await_results(&tenant, "strict", &both).await;
    remove(cluster, &strict).await;
    await_results(&tenant, "strict", &[""; 0]).await;
    assert_eq!(results(&tenant, "Report", "steady").await, both);
}

async fn results_follow_lookups_and_keep_other_namespaces_out(cluster: &TestCluster) {
    let (tenant, other) = (cluster.tenant("asking").await, cluster.tenant("asked").await);
    store(&tenant, "app", bad()).await;
    for (name, owner) in [("near", &tenant), ("far", &other)] {
        store(owner, "settings", json!({"word": name})).await;
        let query =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "namespace": owner.namespace(), "name": "settings"});
        let rules = format!(
            r#"violation[{{"msg": msg}}] {{ input.review.object.metadata.labels.bad; msg := witgate.get({query}).metadata.labels.word }}"#
        );
        enforce(cluster, &cluster_policy(name, "ConfigMap", tenant.namespace(), &rules)).await;
    }
    await_results(&tenant, "near", &["warn app: near"]).await;
    await_results(&tenant, "far", &[format!("warn app: {FOREIGN_WITHHELD}")]).await;
    wait("the full message", async || results(cluster.admin(), "ClusterReport", "far").await == ["warn app: far"])
        .await;
    store(&tenant, "settings", json!({"word": "changed"})).await;
    await_results(&tenant, "near", &["warn app: changed"]).await;
    other.delete("v1", "ConfigMap", "settings").await.unwrap();
    await_results(&tenant, "far", &[""; 0]).await;
    wait("its ClusterReport to go", async || results(cluster.admin(), "ClusterReport", "far").await.is_empty()).await;
}

async fn results_follow_the_inventory(cluster: &TestCluster) {
    let tenant = cluster.tenant("synced").await;
    store(&tenant, "app", bad()).await;
    enforce(cluster, &sync_set("accounts", &[("", "ServiceAccount")])).await;
    enforce(cluster, &template("Seeing", &lister("v1", "ServiceAccount"))).await;
    let seeing = enforce(cluster, &constraint("Seeing", "seeing", &[tenant.namespace()])).await;
    assert_eq!(await_total(cluster, &seeing, 1).await["violations"][0]["message"], r#"sees ["default"]"#);
    tenant.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "more"}})).await.unwrap();
    let said = async || await_total(cluster, &seeing, 1).await["violations"][0]["message"].take();
    wait("the new account to count", async || said().await == r#"sees ["default", "more"]"#).await;
    await_results(&tenant, "seeing", &[format!("fail app: {FOREIGN_WITHHELD}")]).await;
}

async fn no_result_quotes_a_secret(cluster: &TestCluster) {
    let tenant = cluster.tenant("secretive").await;
    let secret =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "key"}, "stringData": {"word": "hunter2"}});
    tenant.create(with(secret, "metadata.annotations.original", json!("word: hunter2"))).await.unwrap();
    store(&tenant, "app", json!({})).await;
    let rules = r#"violation[{"msg": input.review.object.metadata.annotations.original}] { true }"#;
    enforce(cluster, &cluster_policy("copied", "Secret", tenant.namespace(), rules)).await;
    await_results(&tenant, "copied", &[format!("warn key: {SECRET_WITHHELD}")]).await;
    let rules = r#"violation[{"msg": "it has no owner"}] { not input.review.object.metadata.labels.owner }
violation[{"msg": upper(base64.decode(input.review.object.data.word))}] { true }"#;
    enforce(cluster, &cluster_policy("judging", "Secret", tenant.namespace(), rules)).await;
    await_results(&tenant, "judging", &["warn key: it has no owner", &format!("warn key: {SECRET_WITHHELD}")]).await;
    let rules =
        r#"violation[{"msg": witgate.get({"apiVersion": "v1", "kind": "Secret", "name": "key"}).data.word}] { true }"#;
    enforce(cluster, &cluster_policy("peeking", "ConfigMap", tenant.namespace(), rules)).await;
    await_results(&tenant, "peeking", &[format!("warn app: {SECRET_WITHHELD}")]).await;
}

async fn workloads_are_expanded_and_an_unreadable_kind_is_an_error(cluster: &TestCluster) {
    let tenant = cluster.tenant("expanded").await;
    let pod =
        json!({"metadata": {"labels": {"bad": "child"}}, "spec": {"containers": [{"name": "app", "image": "app"}]}});
    let spec = json!({"selector": {"matchLabels": {"bad": "child"}}, "template": pod});
    tenant.create(object("apps/v1", "Deployment", "web", spec)).await.unwrap();
    let spec = json!({
        "applyTo": [{"groups": ["apps"], "versions": ["v1"], "kinds": ["Deployment"]}],
        "templateSource": "spec.template",
        "generatedGVK": {"group": "", "version": "v1", "kind": "Pod"},
    });
    enforce(cluster, &object("expansion.gatekeeper.sh/v1beta1", "ExpansionTemplate", "pods", spec)).await;
    for (name, kind) in [("pods", "Pod"), ("services", "Service")] {
        cluster.ready(&tenant.apply(policy(name, kind, QUOTE)).await.unwrap()).await;
    }
    await_results(&tenant, "pods", &["warn web: [Implied by pods] child"]).await;
    let refusal =
        "error : cannot audit the kind Service: witgate-reader may not read it; add it to the chart's readRules";
    await_results(&tenant, "services", &[refusal]).await;
}

/// The slow tenant has far more than a test's patience of work.
async fn a_slow_tenant_holds_up_nobody(cluster: &TestCluster) {
    let (slow, quick) = (cluster.tenant("slow").await, cluster.tenant("quick").await);
    for number in 0..200 {
        store(&slow, &format!("map-{number}"), json!({})).await;
    }
    let rules = r#"violation[{"msg": "never"}] { all := numbers.range(1, 2000); all[_] + all[_] + all[_] == 0 }"#;
    let spinning = cluster.ready(&slow.apply(policy("spinning", "ConfigMap", rules)).await.unwrap()).await;
    let failures =
        format!(r#"witgate_guest_failures_total{{kind="WasmPolicy",owner="{}",name="spinning"}}"#, slow.namespace());
    let token = cluster.scraper_token().await;
    let failed = async || metric_in(&cluster.controller().scrape(&token).await.unwrap(), &failures);
    wait("its audit to be under way", async || failed().await > Some(0.0)).await;

    store(&quick, "app", bad()).await;
    cluster.ready(&quick.apply(policy("own", "ConfigMap", QUOTE)).await.unwrap()).await;
    await_results(&quick, "own", &["warn app: yes"]).await;
    await_rounds(cluster).await;
    assert!(failed().await.unwrap() < 200.0);

    // Nor can it fill the controller or etcd with results.
    let loud = policy("spinning", "ConfigMap", r#"violation[{"msg": input.parameters.word}] { true }"#);
    slow.apply(with(loud, "spec.parameters.word", json!("x".repeat(9000)))).await.unwrap();
    let lines =
        wait("its results", async || Some(results(&slow, "Report", "spinning").await).filter(|all| all.len() == 200))
            .await;
    let (kept, cut): (Vec<_>, Vec<_>) = lines.iter().partition(|line| line.starts_with("warn"));
    assert!((100..117).contains(&kept.len()), "{} results were kept", kept.len());
    cut.iter().for_each(|line| assert_says(line, &["error map-", "exceeded the namespace-output limit of 1Mi"]));
    remove(cluster, &spinning).await;
    await_no_report(&slow).await;
}

async fn a_restart_writes_only_what_changed_meanwhile(cluster: &TestCluster) {
    let tenant = cluster.tenant("leaving").await;
    store(&tenant, "app", bad()).await;
    let tenant_policy = tenant.apply(policy("own", "ConfigMap", QUOTE)).await.unwrap();
    await_results(&tenant, "own", &["warn app: yes"]).await;
    let short_names = json!({"spec": {"names": {"shortNames": ["rep"]}}});
    cluster.admin().as_manager("another").patch(CRDS, CRD, "reports.openreports.io", short_names).await.unwrap();
    await_rounds(cluster).await;
    cluster.controller().stop().await;
    remove(cluster, &tenant_policy).await;

    let log = cluster.audit();
    cluster.controller().start().await;
    await_no_report(&tenant).await;
    await_rounds(cluster).await;
    let writes = log.writes().into_iter().filter(|write| write.uri.contains("openreports.io"));
    assert_eq!(
        writes.map(|write| write.verb + " " + &write.namespace).collect::<Vec<_>>(),
        [format!("delete {}", tenant.namespace())]
    );
    let reads = log
        .entries()
        .into_iter()
        .filter(|entry| entry.impersonated.as_ref().is_some_and(|name| name.ends_with("-reader")));
    let audited = ["configmaps", "deployments", "pods", "secrets", "serviceaccounts", "services"];
    assert_eq!(reads.filter(|entry| !audited.contains(&&*entry.resource)).collect::<Vec<_>>(), []);
}

#[tokio::test]
async fn audit_reports_what_exists_and_does_only_the_work_that_changes_call_for() {
    let readable = json!({"apiGroups": ["", "apps"], "resources": ["configmaps", "deployments", "pods", "secrets", "serviceaccounts"]});
    let values = json!({"audit": {"interval": "1s"}, "readRules": [readable], "limits": {"namespace-output": "1Mi"}});
    let cluster = TestCluster::start(Setup::new().values(values)).await;
    wait("the Report CRDs", async || cluster.admin().api(REPORTS, "ClusterReport").await).await;
    cluster.audit().settled(Duration::from_secs(1)).await;
    status_is_capped_and_reports_are_complete(&cluster).await;
    tokio::join!(
        results_follow_namespaces_and_waivers(&cluster),
        results_follow_lookups_and_keep_other_namespaces_out(&cluster),
        results_follow_the_inventory(&cluster),
        no_result_quotes_a_secret(&cluster),
        workloads_are_expanded_and_an_unreadable_kind_is_an_error(&cluster),
    );
    a_slow_tenant_holds_up_nobody(&cluster).await;
    a_restart_writes_only_what_changed_meanwhile(&cluster).await;
}

#[tokio::test]
async fn what_a_constraint_quotes_of_synced_secrets_is_kept_nowhere() {
    let cluster = TestCluster::start(Setup::new()).await;
    let (admin, tenant) = (cluster.admin(), cluster.tenant("synced").await);
    let secret =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "key"}, "stringData": {"word": "hunter2"}});
    tenant.create(secret).await.unwrap();
    store(&tenant, "app", json!({})).await;
    enforce(&cluster, &sync_set("secrets", &[("", "Secret")])).await;
    let rules = r#"violation[{"msg": base64.decode(data.inventory.namespace[_].v1.Secret.key.data.word)}] { true }"#;
    enforce(&cluster, &template("Quoting", rules)).await;
    let quoting = enforce(&cluster, &constraint("Quoting", "quoting", &[tenant.namespace()])).await;
    assert_says(&tenant.create(config_map(json!({}))).await.unwrap_err().message, &["hunter2"]);

    await_results(&tenant, "quoting", &[format!("fail app: {SECRET_WITHHELD}")]).await;
    let (status, system) = (await_total(&cluster, &quoting, 1).await, admin.within("kube-system"));
    let is_denial = |event: &Value| event["reason"] == "Denied";
    let event = wait("the Event", async || system.list("v1", "Event").await.into_iter().find(is_denial)).await;
    let decisions = admin.witgate(["decisions", "-n", witgate_tests::NAMESPACE]).await.success();
    assert_says(&decisions, &["quoting", "the policy was shown a Secret"]);
    let (tenant_decisions, reports) =
        (tenant.witgate(["decisions"]).await.success(), admin.list(REPORTS, "ClusterReport").await);
    let kept = json!([status, event, decisions, tenant_decisions, reports, cluster.controller().log()]).to_string();
    assert!(!kept.contains("hunter2"), "{kept}");
}
