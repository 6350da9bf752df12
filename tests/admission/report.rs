//! `witgate report`, and audit's counts in statuses and metrics. It reads all namespaces, so it has a cluster of its own.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod page;

use std::time::Duration;

use serde_json::{Value, json};
use witgate_tests::{NAMESPACE, Setup, TestCluster, User, items, text, wait};

use crate::support::*;

const REPORTS: &str = "openreports.io/v1alpha1";
const UNPINNED: &str = r#"package pinned
violation[{"msg": sprintf("%s is not pinned", [image])}] {
  image := input.review.object.spec.containers[_].image
  not contains(image, "@")
}
"#;
/// Says the annotation `note`.
const QUOTE: &str = r#"package quote
violation[{"msg": input.review.object.metadata.annotations.note}] { true }
"#;
const HOSTILE: &str = "=1+1;=2 \"</script><!-- data --><img src=x onerror=\"document.title='run'\">\n<script>document.title='run'</script>\u{1b}[2J";
const NOTE: &str = "Workloads that have no Pods now were not checked. Run this command with --local to check them.";

struct Site {
    cluster: TestCluster,
    /// Has a Deployment of three Pods, and a policy of its own.
    shop: User,
    /// Has a Deployment of the same name, a CronJob's Job, and a bare Pod.
    blog: User,
}

/// It leaves out witgate's own Pods.
fn of_cluster(name: &str, source: &str, matches: Value) -> Value {
    let matches = with(matches, json!({"excludedNamespaces": [NAMESPACE]}));
    object("ClusterWasmPolicy", name, json!({"source": {"rego": source}, "match": matches, "action": "dryrun"}))
}

fn noted(name: &str, note: &str) -> Value {
    with(config_map(name, json!({})), json!({"metadata": {"annotations": {"note": note}}}))
}

async fn report(user: &User, flags: &[&str]) -> Value {
    user.witgate([&["report", "-o", "json"], flags].concat()).await.json()
}

fn reasons(report: &Value) -> Vec<&str> {
    items(&report["gaps"]).map(|gap| text(gap, "/reason")).collect()
}

/// Waits for a report with exactly these gaps and this many violations.
async fn await_report(user: &User, flags: &[&str], gaps: &[&str], violations: usize) -> Value {
    wait(&format!("report {flags:?} to have {violations} violations and the gaps {gaps:?}"), async || {
        let found = report(user, flags).await;
        assert_eq!(found["complete"], reasons(&found).is_empty());
        let is_wanted = reasons(&found) == gaps && found["total"]["violations"] == violations;
        if is_wanted { Ok(found) } else { Err(json!([found["gaps"], found["total"]]).to_string()) }
    })
    .await
}

/// Each workload as `namespace Kind/name objects`.
fn workloads(report: &Value) -> Vec<String> {
    let line = |row: &Value| {
        let [namespace, kind, name] = ["/namespace", "/workload/kind", "/workload/name"].map(|path| text(row, path));
        format!("{namespace} {kind}/{name} {}", row["objects"])
    };
    items(&report["workloads"]).map(line).collect()
}

const WORKLOADS: [&str; 4] =
    ["shop Deployment/web 3", "blog Deployment/web 2", "blog CronJob/nightly 1", "blog Pod/bare 1"];

async fn fill(cluster: TestCluster) -> Site {
    let (shop, blog) = (cluster.tenant_named("shop").await, cluster.tenant_named("blog").await);
    cluster.start_workload_controllers().await;
    shop.create(workload("Deployment", "web", 3)).await.unwrap();
    blog.create(workload("Deployment", "web", 2)).await.unwrap();
    blog.create(pod("bare", "app:1")).await.unwrap();
    blog.create(pod("pinned", &format!("app@sha256:{}", "0".repeat(64)))).await.unwrap();
    blog.kubectl(["create", "cronjob", "nightly", "--image=app:1", "--schedule=0 0 30 2 *"]).await.success();
    blog.kubectl(["create", "job", "once", "--from=cronjob/nightly"]).await.success();
    shop.create(noted("hostile", HOSTILE)).await.unwrap();
    wait("the Pods", async || (shop.list("v1", "Pod").await.len(), blog.list("v1", "Pod").await.len()) == (3, 5)).await;
    Site { cluster, shop, blog }
}

/// Judges a policy from a file, applies it, and gives audit's report, which must have the same results.
async fn preview_and_apply(site: &Site, user: &User, scope: &str, policy: &Value, violations: usize) -> Value {
    let name = text(policy, "/metadata/name");
    let file = site.cluster.file(&format!("{name}.json"), policy.to_string());
    let previewed = report(user, &[scope, "-f", &file.to_string_lossy()]).await;
    enforce(&site.cluster, user, policy.clone()).await;
    let at_once = report(user, &[scope, "--policy", name]).await;
    assert!(at_once["complete"] == false || at_once["total"]["violations"] == violations, "{at_once}");
    let audited = await_report(user, &[scope, "--policy", name], &[], violations).await;
    assert_eq!(previewed["results"], audited["results"]);
    assert_eq!(previewed["complete"], user.name() == site.cluster.admin().name(), "{}", previewed["gaps"]);
    audited
}

async fn each_workload_counts_once(site: &Site) {
    let (admin, shop) = (site.cluster.admin(), &site.shop);
    let all = preview_and_apply(site, admin, "-A", &of_cluster("pinned", UNPINNED, kinds("", "Pod")), 7).await;
    assert_eq!(workloads(&all), WORKLOADS);
    assert_eq!(
        all["total"],
        json!({"namespaces": 2, "workloads": 4, "objects": 7, "violations": 7, "errors": 0, "waived": 0})
    );
    let own = with(rego("quote", QUOTE), json!({"spec": {"action": "warn"}}));
    assert_eq!(preview_and_apply(site, shop, "-n=shop", &own, 1).await["results"][0]["message"], HOSTILE);

    let table = admin.witgate(["report", "-A"]).await.success();
    let words = table.split_whitespace().collect::<Vec<_>>().join(" ");
    mentions(&words, &["ClusterWasmPolicy/pinned dryrun 2 4 7 7 0 0", "shop Deployment/web 3 3 0 0 pinned"]);
    mentions(&words, &["8 violations by 8 objects of 5 workloads, in 2 namespaces."]);
    let objects = shop.witgate(["report", "--workload", "deploy/web", "--by", "object"]).await.success();
    assert_eq!(objects.matches("app:1 is not pinned").count(), 3, "{objects}");
    let quoted = shop.witgate(["report", "--policy", "WasmPolicy/shop/quote", "--by", "object"]).await.success();
    mentions(&quoted, &[r"\n<script>", r"\u{1b}[2J"]);
    let csv = shop.witgate(["report", "--policy", "quote", "-o", "csv"]).await.success();
    assert_eq!(csv.lines().count(), 2, "{csv}");
    mentions(&csv, &[r#","'=1+1;'=2 ""</script>"#]);
    assert_eq!(shop.witgate(["report", "--exit-code"]).await.code, Some(1));
    let clean = admin.witgate(["report", "-n", "default", "--exit-code"]).await.success();
    assert_eq!(clean, format!("No violations in the namespace default, among the objects that exist.\n{NOTE}\n"));
}

async fn a_tenant_sees_its_own_namespace_and_is_told_so(site: &Site) {
    let (admin, blog) = (site.cluster.admin(), &site.blog);
    let own = await_report(blog, &[], &[], 4).await;
    assert_eq!(workloads(&own), WORKLOADS[1..]);
    let all = report(blog, &["-A"]).await;
    assert_eq!((&all["results"], &all["complete"]), (&own["results"], &json!(false)));
    assert!(!all.to_string().contains("shop"), "{all}");
    mentions(&blog.witgate(["report", "-n", "shop"]).await.failure(), &["forbidden"]);
    assert_eq!(reasons(&report(blog, &["--policy", "pined"]).await), ["Unknown"]);
    mentions(&admin.witgate(["report", "-A", "--policy", "pined"]).await.failure(), &["no policy named pined"]);
    mentions(&admin.witgate(["report", "-n", "shopp"]).await.failure(), &["no namespace shopp"]);
    blog.witgate(["report", "--workload=pinned", "--exit-code"]).await.success();
    for workload in ["nosuch", "sts/web", "job/once"] {
        mentions(&blog.witgate(["report", "--workload", workload]).await.failure(), &["no top-level workload named"]);
    }
}

async fn counts_reach_statuses_and_metrics_and_then_rest(site: &Site) {
    let (cluster, admin) = (&site.cluster, site.cluster.admin());
    let counts = async |user: &User, kind, name| user.get(API, kind, name).await.unwrap()["status"]["audit"].take();
    assert_eq!(counts(admin, "ClusterWasmPolicy", "pinned").await, json!({"violations": 7, "errors": 0, "waived": 0}));
    let columns = site.shop.kubectl(["get", "wasmpolicies"]).await.success();
    let words = columns.split_whitespace().collect::<Vec<_>>().join(" ");
    mentions(&words, &["REASON VIOLATIONS ERRORS", "InForce 1 0"]);

    let metrics = cluster.controller().scrape(&cluster.scraper_token().await).await.unwrap();
    let of_policy = r#"witgate_audit_policy_violations{kind="ClusterWasmPolicy",owner="",name="pinned"} 7"#;
    let of_tenants = [
        r#"witgate_audit_policy_violations{kind="WasmPolicy",owner="shop",name="quote"} 1"#,
        r#"witgate_audit_namespace_violations{policies="cluster",owner="blog"} 4"#,
        r#"witgate_audit_namespace_violations{policies="tenant",owner="shop"} 1"#,
    ];
    mentions(&metrics, &of_tenants);
    let public = cluster.controller().get("/metrics").await.unwrap();
    assert!(public.contains(of_policy) && !public.contains("shop") && !public.contains("blog"), "{public}");

    // Each round publishes the same counts again. A new lease holder finds them in place.
    let log = cluster.audit().settled(Duration::from_secs(2)).await;
    cluster.controller().stop().await;
    let stopped = admin.witgate(["report", "-n", "default"]).await.success();
    mentions(&stopped, &["It is not known whether there are violations", "no replica of witgate holds the lease"]);
    assert_eq!(reasons(&report(&site.blog, &[]).await), ["Unknown"]);
    cluster.controller().start().await;
    await_report(admin, &["-A"], &[], 8).await;
    log.settled(Duration::from_secs(2)).await;
    let mut writes = log.writes();
    writes.retain(|write| write.subresource == "status" || write.uri.contains(REPORTS));
    assert_eq!(writes, []);
}

async fn a_preview_has_the_clusters_waivers_lookups_claims_and_templates(site: &Site) {
    let (admin, shop, blog) = (site.cluster.admin(), &site.shop, &site.blog);
    let workloads = json!([{"namespace": "blog", "kind": "Deployment", "name": "web"}]);
    let waiver = json!({"policies": [{"name": "waived"}], "expires": "2999-01-01T00:00:00Z", "workloads": workloads});
    admin.create(object("PolicyWaiver", "legacy", waiver)).await.unwrap();
    let waived = preview_and_apply(site, admin, "-A", &of_cluster("waived", UNPINNED, kinds("", "Pod")), 5).await;
    assert_eq!(waived["total"]["waived"], 2);

    // Audit checks exempt namespaces too, and withholds from them what it has read of others.
    admin.within("kube-system").create(config_map("asking", json!({}))).await.unwrap();
    let query = json!({"apiVersion": "v1", "kind": "ConfigMap", "namespace": "shop", "name": "hostile"});
    let source = format!(r#"package far violation[{{"msg": witgate.get({query}).metadata.name}}] {{ true }}"#);
    let far = of_cluster("far", &source, with(kinds("", "ConfigMap"), json!({"name": "asking"})));
    assert_eq!(preview_and_apply(site, admin, "-n=kube-system", &far, 1).await["results"][0]["message"], "hostile");

    for user in [shop, blog] {
        user.create(ingress("web", "example.test")).await.unwrap();
    }
    let source = json!({"rego": null, "cel": {"claims": [{"expression": "object.spec.rules.map(rule, rule.host)"}]}});
    let hosts =
        with(of_cluster("hosts", "", kinds("networking.k8s.io", "Ingress")), json!({"spec": {"source": source}}));
    preview_and_apply(site, admin, "-A", &hosts, 2).await;

    let rego = r#"package seen violation[{"msg": name}] { data.inventory.namespace.shop[_].Ingress[name] }"#;
    let spec = json!({"crd": {"spec": {"names": {"kind": "Seen"}}}, "targets": [{"target": "admission.k8s.gatekeeper.sh", "rego": rego}]});
    let template =
        with(object("ConstraintTemplate", "seen", spec), json!({"apiVersion": "templates.gatekeeper.sh/v1"}));
    let synced = object(
        "SyncSet",
        "ingresses",
        json!({"gvks": [{"group": "networking.k8s.io", "version": "v1", "kind": "Ingress"}]}),
    );
    for manifest in [with(synced, json!({"apiVersion": "syncset.gatekeeper.sh/v1alpha1"})), template] {
        enforce(&site.cluster, admin, manifest).await;
    }
    let spec = json!({"enforcementAction": "dryrun", "match": kinds("apps", "Deployment")});
    let constraint = with(object("Seen", "seen", spec), json!({"apiVersion": "constraints.gatekeeper.sh/v1beta1"}));
    wait("the kind", async || admin.api(text(&constraint, "/apiVersion"), "Seen").await).await;
    preview_and_apply(site, admin, "-n=blog", &constraint, 1).await;
    assert_eq!(await_report(admin, &["-n=default", "--policy=Seen/seen"], &[], 0).await["results"], json!([]));
}

/// Gives a page with a policy and a Constraint of one name.
async fn workloads_without_pods_are_checked_locally(site: &Site) -> String {
    let (cluster, admin, idle) = (&site.cluster, site.cluster.admin(), site.cluster.tenant_named("idle").await);
    idle.create(workload("Deployment", "paused", 0)).await.unwrap();
    idle.kubectl(["create", "cronjob", "weekly", "--image=app:1", "--schedule=0 0 30 2 *"]).await.success();
    assert_eq!(await_report(admin, &["-n=idle", "--policy=pinned"], &[], 0).await["note"], NOTE);
    mentions(&idle.witgate(["report", "-o=csv"]).await.success(), &[&format!("Note: {NOTE}")]);

    let limits = json!({"limits": [{"type": "Container", "default": {"cpu": "1"}}]});
    admin
        .within("idle")
        .create(with(object("LimitRange", "usual", limits), json!({"apiVersion": "v1"})))
        .await
        .unwrap();
    let unlimited = r#"package l violation[{"msg": "no limit"}] { c := input.review.object.spec.containers[_]; not c.resources.limits }"#;
    let policies = [("draft", UNPINNED), ("limited", unlimited), ("mutator", ADDS_LABEL)];
    let policies = policies.map(|(name, source)| of_cluster(name, source, kinds("", "Pod")).to_string());
    let file = cluster.file("drafts.yaml", policies.join("\n---\n")).to_string_lossy().into_owned();
    let drafted = report(admin, &["-n=idle", "-f", &file]).await;
    assert_eq!(workloads(&drafted), ["idle CronJob/weekly 1", "idle Deployment/paused 1"]);
    assert_eq!(drafted["results"][0]["message"], "[Implied Pod] app:1 is not pinned");
    assert_eq!((&drafted["gaps"], &drafted["total"]["violations"]), (&json!([]), &json!(2)));

    let viewer = cluster.user("viewer", "idle").await;
    admin
        .kubectl(["create", "rolebinding", "viewer", "--clusterrole=view", "--user=viewer", "-n=idle"])
        .await
        .success();
    wait("the viewer's rights", async || viewer.witgate(["status"]).await.code == Some(0)).await;
    let viewed = report(&viewer, &["-f", &file]).await;
    assert_eq!((reasons(&viewed), &viewed["results"]), (vec!["Forbidden"], &drafted["results"]));

    let weekly = json!([{"namespace": "idle", "kind": "CronJob", "name": "weekly"}]);
    let waiver = json!({"policies": [{"name": "pinned"}], "expires": "2999-01-01T00:00:00Z", "workloads": weekly});
    admin.create(object("PolicyWaiver", "weekly", waiver)).await.unwrap();
    let local = report(admin, &["-A", "--policy=pinned", "--local"]).await;
    assert_eq!([&local["total"]["violations"], &local["total"]["waived"]], [8, 1], "{local}");

    let in_idle = with(kinds("apps", "Deployment"), json!({"namespaces": ["idle"]}));
    enforce(cluster, admin, of_cluster("seen", r#"package s violation[{"msg": "seen"}] { true }"#, in_idle)).await;
    await_report(admin, &["-n=idle", "--policy=seen"], &[], 2).await;
    admin.witgate(["report", "-n=idle", "--policy=seen", "-o=html"]).await.success()
}

async fn a_policy_that_checks_nothing_is_no_all_clear(site: &Site) {
    let (cluster, admin) = (&site.cluster, site.cluster.admin());
    let spec = json!({"enforcementAction": "dryrun", "match": kinds("", "Deployment")});
    let constraint = with(object("Seen", "astray", spec), json!({"apiVersion": "constraints.gatekeeper.sh/v1beta1"}));
    for policy in [of_cluster("lost", QUOTE, kinds("", "Deployment")), constraint] {
        cluster.not_ready(&admin.apply(&policy).await.unwrap(), "MissingKind").await;
        let found = await_report(admin, &["-A", "--policy", text(&policy, "/metadata/name")], &["NotAudited"], 0).await;
        mentions(text(&found, "/gaps/0/message"), &["Deployment is in the group apps"]);
    }

    let source = json!({"spec": {"source": {"rego": null, "module": "absent"}}});
    admin.apply(with(of_cluster("unloaded", "", kinds("", "ReplicationController")), source)).await.unwrap();
    let found = await_report(&site.blog, &[], &["UnreadKind", "NotAudited"], 8).await;
    mentions(text(&found, "/gaps/1/message"), &["not in force: ClusterWasmPolicy unloaded"]);
    for name in ["lost", "unloaded"] {
        admin.delete(API, "ClusterWasmPolicy", name).await.unwrap();
    }
}

async fn what_is_missing_is_said(site: &Site) {
    let (cluster, admin, blog) = (&site.cluster, site.cluster.admin(), &site.blog);
    let secrets = of_cluster("secrets", QUOTE, kinds("", "Secret"));
    enforce(cluster, admin, secrets).await;
    let unread = await_report(admin, &["-A", "--policy=secrets"], &["UnreadKind"], 0).await;
    mentions(text(&unread, "/gaps/0/message"), &["cannot audit the kind Secret"]);
    // The error is in a ClusterReport, and concerns every namespace.
    await_report(admin, &["-n=blog", "--policy=secrets"], &["UnreadKind"], 0).await;
    await_report(blog, &[], &["UnreadKind"], 8).await;
    admin.delete(API, "ClusterWasmPolicy", "secrets").await.unwrap();

    let file = cluster.file("templates.json", of_cluster("templates", QUOTE, kinds("", "PodTemplate")).to_string());
    let refused = report(blog, &["-f", &file.to_string_lossy()]).await;
    assert_eq!(reasons(&refused), ["Forbidden", "UnreadKind"]);

    let deletions = with(rego("deletions", QUOTE), json!({"spec": {"match": {"operations": ["DELETE"]}}}));
    enforce(cluster, blog, deletions).await;
    await_report(blog, &["--policy=deletions"], &["NotAudited"], 0).await;

    for name in ["long-1", "long-2", "long-3", "long-4", "long-5"] {
        blog.create(noted(name, &"x".repeat(16_000))).await.unwrap();
    }
    enforce(cluster, blog, with(rego("wordy", QUOTE), json!({"spec": {"action": "dryrun"}}))).await;
    await_report(blog, &["--policy=wordy"], &["OverLimit"], 4).await;
    enforce(cluster, blog, rego("zero", NO_BAD_LABEL)).await;
    await_report(blog, &["--policy=zero"], &["OverLimit"], 0).await;

    let full = cluster.tenant_named("full").await;
    let none = json!({"count/reports.openreports.io": "0"});
    admin.kubectl(["create", "quota", "reports", "-n=full", "--hard=count/reports.openreports.io=0"]).await.success();
    let status = json!({"status": {"hard": none, "used": none}}).to_string();
    admin.kubectl(["patch", "quota", "reports", "-n=full", "--subresource=status", "-p", &status]).await.success();
    full.create(pod("bare", "app:1")).await.unwrap();
    await_report(&full, &[], &["NotFinished"], 0).await;
    assert!(!report(&site.shop, &[]).await.to_string().contains("full"));
}

async fn reports_of_the_first_release_are_read_while_audit_is_off(site: &Site) {
    let (cluster, admin) = (&site.cluster, site.cluster.admin());
    cluster.upgrade(json!({"audit": {"interval": "0s"}})).await.success();
    cluster.controller().stop().await;
    cluster.controller().start().await;
    for namespace in ["shop", "blog"] {
        let admin = admin.within(namespace);
        let mut results = admin.get(REPORTS, "Report", "witgate-cluster-1").await.unwrap()["results"].take();
        for result in results.as_array_mut().unwrap() {
            result["properties"].as_object_mut().unwrap().remove("controller");
        }
        admin.patch(REPORTS, "Report", "witgate-cluster-1", json!({"results": results})).await.unwrap();
    }
    assert_eq!(workloads(&await_report(admin, &["-A", "--policy=pinned"], &["AuditOff"], 7).await), WORKLOADS);
    await_report(&site.blog, &["--policy=pinned"], &["AuditOff"], 4).await;
    let csv = admin.witgate(["report", "-n=default", "-o=csv"]).await;
    mentions(&csv.stderr, &["incomplete: audit is switched off"]);
    mentions(&csv.success(), &["\"Incomplete: audit is switched off"]);
    let policy = async || admin.get(API, "ClusterWasmPolicy", "pinned").await.unwrap();
    wait("the counts to go", async || policy().await["status"]["audit"].is_null()).await;
}

#[tokio::test]
async fn a_report_says_who_breaks_what_and_what_it_does_not_know() {
    let readable = json!({"apiGroups": ["", "apps", "networking.k8s.io"], "resources": ["configmaps", "deployments", "ingresses", "pods"]});
    let values = json!({"audit": {"interval": "1s"}, "readRules": [readable], "limits": {"namespace-output": "64Ki"}});
    let site = fill(TestCluster::start(Setup::new().values(values)).await).await;
    each_workload_counts_once(&site).await;
    let page = site.cluster.admin().witgate(["report", "-A", "-o", "html"]).await.success();
    a_tenant_sees_its_own_namespace_and_is_told_so(&site).await;
    counts_reach_statuses_and_metrics_and_then_rest(&site).await;
    a_preview_has_the_clusters_waivers_lookups_claims_and_templates(&site).await;
    let namesakes = workloads_without_pods_are_checked_locally(&site).await;
    a_policy_that_checks_nothing_is_no_all_clear(&site).await;
    what_is_missing_is_said(&site).await;
    reports_of_the_first_release_are_read_while_audit_is_off(&site).await;
    let incomplete = site.cluster.admin().witgate(["report", "-n=default", "-o", "html"]).await.success();
    drop(site);
    page::sorts_filters_and_keeps_text_as_text(&page, &namesakes, &incomplete).await;
}
