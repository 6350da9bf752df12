//! Turning a policy on by namespace and by date, over workloads that break it.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use witgate_tests::{Refusal, Setup, TestCluster, User, items, text, wait};

use crate::support::*;

/// A violation for each annotation that begins with `flaw-`. The message holds the object's name.
const NO_FLAWS: &str = r#"package flaws
violation contains {"msg": sprintf("%s has %s", [input.review.object.metadata.name, key])} if {
  some key, _ in input.review.object.metadata.annotations
  startswith(key, "flaw-")
}
violation contains {"msg": sprintf("%s makes %s", [input.review.object.metadata.name, key])} if {
  some key, _ in input.review.object.spec.template.metadata.annotations
  startswith(key, "flaw-")
}
"#;
const UNREACHABLE: &str = "failed calling webhook";
const FAR: &str = "2999-01-01T00:00:00Z";

fn flaw(name: &str) -> Value {
    json!({"metadata": {"annotations": {format!("flaw-{name}"): "yes"}}})
}

fn in_template(patch: Value) -> Value {
    json!({"spec": {"template": patch}})
}

fn flawed(kind: &str, name: &str, replicas: u32) -> Value {
    with(workload(kind, name, replicas), in_template(flaw("old")))
}

fn job(name: &str) -> Value {
    let template =
        with(flawed("Job", name, 1)["spec"]["template"].clone(), json!({"spec": {"restartPolicy": "Never"}}));
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": {"template": template}})
}

fn ring(ring: &str, action: &str) -> Value {
    json!({"namespaceSelector": {"matchLabels": {"ring": ring}}, "action": action})
}

fn soon(seconds: i64) -> Timestamp {
    Timestamp::from_second((Timestamp::now() + SignedDuration::from_secs(seconds)).as_second()).expect("a valid time")
}

async fn move_to_ring(cluster: &TestCluster, tenant: &User, ring: &str) -> Result<Value, Refusal> {
    cluster.admin().patch("v1", "Namespace", tenant.namespace(), json!({"metadata": {"labels": {"ring": ring}}})).await
}

async fn bare_pod(tenant: &User) -> Result<Value, Refusal> {
    tenant.dry_run().create(with(pod("bare", "app:1"), flaw("old"))).await
}

/// What kubectl prints on standard error for a Pod that is admitted.
async fn warnings(tenant: &User) -> String {
    let line = "kubectl run bare --image=app:1 --annotations=flaw-old=yes --dry-run=server 2>&1 >/dev/null";
    tenant.shell(line).await.success()
}

async fn pods_of(tenant: &User, app: &str) -> Vec<Value> {
    let mut pods = tenant.list("v1", "Pod").await;
    pods.retain(|pod| pod["metadata"]["labels"]["app"] == app && pod["metadata"]["deletionTimestamp"].is_null());
    pods
}

/// Waits until the workload has `count` Pods, whose JSON holds `part`.
async fn has_pods(tenant: &User, app: &str, count: usize, part: &str) -> Vec<Value> {
    wait(&format!("{count} Pods of {app} with {part:?}"), async || {
        let pods = pods_of(tenant, app).await;
        let are_wanted = pods.len() == count && pods.iter().all(|pod| pod.to_string().contains(part));
        if are_wanted { Ok(pods) } else { Err(json!(pods).to_string()) }
    })
    .await
}

async fn gets_its_pod_back(tenant: &User, app: &str) {
    let lost = has_pods(tenant, app, 1, "").await.remove(0);
    tenant.delete("v1", "Pod", text(&lost, "/metadata/name")).await.expect("the Pod can be deleted");
    wait(&format!("another Pod of {app}"), async || {
        pods_of(tenant, app).await.iter().any(|pod| pod["metadata"]["uid"] != lost["metadata"]["uid"])
    })
    .await;
}

/// Waits until a controller is refused a Pod of the workload for `flaw`.
async fn is_refused_pods(tenant: &User, app: &str, flaw: &str) {
    wait(&format!("a Pod of {app} to be refused for {flaw}"), async || {
        let events = tenant.list("v1", "Event").await;
        events.iter().any(|event| {
            let message = text(event, "/message");
            event["reason"] == "FailedCreate" && message.contains(&format!("] {app}-")) && message.contains(flaw)
        })
    })
    .await;
}

/// Waits until the cluster's policies deny in the namespace or not, and record these workloads.
async fn is_recorded(cluster: &TestCluster, tenant: &User, denies: bool, expected: &[&str]) {
    wait(&format!("the baseline to hold {expected:?}"), async || {
        let name = format!("{}.cluster", tenant.namespace());
        let stored = cluster.admin().get(API, "ViolationBaseline", &name).await.ok_or("there is none")?;
        let policy = &stored["spec"]["policies"]["ClusterWasmPolicy flaws"];
        let workloads = policy["workloads"].as_object().into_iter().flat_map(|all| all.values());
        let mut names: Vec<_> = workloads.filter_map(|one| text(one, "/name").split(' ').nth(1)).collect();
        names.sort_unstable();
        if policy["denies"] == denies && names == expected { Ok(()) } else { Err(stored["spec"].to_string()) }
    })
    .await;
}

async fn change_policy(cluster: &TestCluster, spec: Value) -> Value {
    let changed = cluster
        .admin()
        .patch(API, "ClusterWasmPolicy", "flaws", json!({"spec": spec}))
        .await
        .expect("the change is admitted");
    cluster.ready(&changed).await
}

async fn start_all(cluster: &TestCluster) {
    futures::future::join_all(cluster.replicas().map(|replica| replica.start())).await;
    cluster.serving().await;
}

#[tokio::test]
async fn a_rule_goes_from_dryrun_to_deny_ring_by_ring_and_by_date_over_workloads_that_break_it() {
    let cluster = TestCluster::start(Setup::new().replicas(2)).await;
    cluster.start_workload_controllers().await;
    let (early, late) = (cluster.tenant("early").await, cluster.tenant("late").await);
    let recreated = json!({"spec": {"strategy": {"type": "Recreate"}}});
    let suspended = json!({"spec": {"suspend": true}});
    let schedule = json!({"schedule": "* * * * *", "suspend": true, "jobTemplate": {"spec": job("cron")["spec"]}});
    let cron_job = json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "cron"}, "spec": schedule});
    for object in [
        with(flawed("Deployment", "web", 1), recreated.clone()),
        with(flawed("Deployment", "fixed", 1), recreated.clone()),
        flawed("Deployment", "worse", 1),
        with(flawed("Deployment", "idle", 0), recreated.clone()),
        flawed("StatefulSet", "db", 1),
        with(flawed("DaemonSet", "agent", 1), json!({"spec": {"replicas": null}})),
        flawed("ReplicaSet", "plain", 1),
        with(job("once"), suspended),
        cron_job,
    ] {
        early.create(object).await.unwrap();
    }
    early.kubectl(["create", "job", "by-hand", "--from=cronjob/cron"]).await.success();
    early.patch("batch/v1", "Job", "by-hand", json!({"spec": {"suspend": true}})).await.unwrap();
    let spec = json!({"source": {"rego": NO_FLAWS}, "match": kinds("", "Pod"), "action": "dryrun", "existingViolations": "Allow"});
    enforce(&cluster, cluster.admin(), object("ClusterWasmPolicy", "flaws", spec)).await;
    assert_eq!(warnings(&early).await, "");

    let policy = change_policy(&cluster, json!({"action": "warn", "actionOverrides": [ring("1", "deny")]})).await;
    assert_eq!(policy["status"]["action"], "warn, deny by namespace");
    wait("one warning", async || warnings(&early).await == "Warning: [flaws] bare has flaw-old\n").await;
    has_pods(&early, "worse", 1, "flaw-old").await;

    // The first ring. What is changed or created right after it gains nothing.
    move_to_ring(&cluster, &early, "1").await.unwrap();
    refused(bare_pod(&early).await, &["bare has flaw-old"]);
    early.patch("apps/v1", "Deployment", "worse", in_template(flaw("new"))).await.unwrap();
    early.create(flawed("Deployment", "fresh", 1)).await.unwrap();
    let old = ["agent", "by-hand", "cron", "db", "fixed", "idle", "once", "plain", "web", "worse"];
    is_recorded(&cluster, &early, true, &old).await;
    has_pods(&early, "cron", 0, "").await;
    early.patch("batch/v1", "Job", "by-hand", json!({"spec": {"suspend": false}})).await.unwrap();
    has_pods(&early, "cron", 1, "flaw-old").await;
    early.kubectl(["delete", "job", "by-hand"]).await.success();
    has_pods(&early, "cron", 0, "").await;
    bare_pod(&late).await.unwrap();
    is_refused_pods(&early, "worse", "flaw-new").await;
    is_refused_pods(&early, "fresh", "flaw-old").await;
    for (kind, name) in [("CronJob", "cron"), ("Job", "once")] {
        early.patch("batch/v1", kind, name, json!({"spec": {"suspend": false}})).await.unwrap();
    }
    has_pods(&early, "once", 1, "flaw-old").await;
    old_workloads_go_on(&early).await;
    forged_owners_gain_nothing(&early).await;
    wait("a Pod of the CronJob", async || !pods_of(&early, "cron").await.is_empty()).await;
    early.delete("batch/v1", "CronJob", "cron").await.unwrap();

    // A violation that is fixed does not come back.
    let fix = json!({"metadata": {"annotations": {"flaw-old": null, "mended": "yes"}}});
    early.patch("apps/v1", "Deployment", "fixed", in_template(fix)).await.unwrap();
    has_pods(&early, "fixed", 1, "mended").await;
    is_recorded(&cluster, &early, true, &["agent", "db", "idle", "once", "plain", "web", "worse"]).await;
    early.kubectl(["rollout", "undo", "deployment/fixed"]).await.success();
    is_refused_pods(&early, "fixed", "flaw-old").await;

    // While no replica answers, each ring has its own failure policy, and keeps its namespaces.
    late.create(with(flawed("Deployment", "shop", 1), recreated)).await.unwrap();
    late.create(flawed("Deployment", "spare", 0)).await.unwrap();
    is_recorded(&cluster, &late, false, &["shop", "spare"]).await;
    cluster.replicas().for_each(|replica| replica.kill());
    bare_pod(&late).await.unwrap();
    refused(bare_pod(&early).await, &[UNREACHABLE, "cluster-deny"]);
    refused(move_to_ring(&cluster, &late, "1").await, &[UNREACHABLE]);
    start_all(&cluster).await;

    // The date passes during an outage, which a tenant uses to add a violation.
    let date = soon(12);
    change_policy(&cluster, json!({"action": "deny", "actionOverrides": null, "denyFrom": date})).await;
    cluster.replicas().for_each(|replica| replica.kill());
    let answer = bare_pod(&late).await;
    assert!(answer.is_ok() || Timestamp::now() >= date, "{answer:?}");
    wait("the date", async || Timestamp::now() >= date).await;
    refused(bare_pod(&late).await, &[UNREACHABLE]);
    late.patch("apps/v1", "Deployment", "shop", in_template(flaw("new"))).await.unwrap();
    late.create(flawed("Deployment", "fresh", 1)).await.unwrap();
    start_all(&cluster).await;
    is_recorded(&cluster, &late, true, &["shop", "spare"]).await;
    is_refused_pods(&late, "shop", "flaw-new").await;
    is_refused_pods(&late, "fresh", "flaw-old").await;
    late.kubectl(["scale", "deployment/spare", "--replicas=1"]).await.success();
    has_pods(&late, "spare", 1, "flaw-old").await;

    // With workloads in the match too, a new violation is refused at once, and a restart still makes its ReplicaSet.
    let matched = json!([{"apiGroups": ["", "apps"], "kinds": ["Pod", "ReplicaSet", "Deployment"]}]);
    let policy = change_policy(&cluster, json!({"match": {"kinds": matched}})).await;
    assert_eq!(policy["status"]["action"], "deny");
    wait("both replicas to check Deployments", async || {
        late.dry_run().create(flawed("Deployment", "x", 1)).await.is_err()
    })
    .await;
    let restart = late.shell("kubectl rollout restart deployment/spare 2>&1").await.success();
    mentions(&restart, &["spare makes flaw-old (allowed as an existing violation)"]);
    has_pods(&late, "spare", 2, "flaw-old").await;
    refused(late.patch("apps/v1", "Deployment", "spare", in_template(flaw("new"))).await, &["spare makes flaw-new"]);

    for tenant in [&early, &late] {
        tenant
            .kubectl(["delete", "deployments,replicasets,jobs", "--all", "--cascade=foreground", "--timeout=120s"])
            .await
            .success();
    }
    is_recorded(&cluster, &late, true, &[]).await;
    let audit = cluster.audit().settled(Duration::from_secs(2)).await;
    cluster.lease_holder().await.expect("a lease holder").restart().await;
    gets_its_pod_back(&early, "db").await;
    audit.settled(Duration::from_secs(3)).await;
    assert!(audit.writes().iter().all(|write| write.resource != "violationbaselines"), "{:?}", audit.writes());
    cluster.admin().delete(API, "ClusterWasmPolicy", "flaws").await.unwrap();
    wait("the baselines to go", async || cluster.admin().list(API, "ViolationBaseline").await.is_empty()).await;
}

async fn old_workloads_go_on(tenant: &User) {
    // The ReplicaSet that `worse` still runs on no longer has its template.
    for app in ["web", "db", "agent", "plain", "worse"] {
        gets_its_pod_back(tenant, app).await;
    }
    tenant.kubectl(["scale", "deployment/web", "deployment/idle", "--replicas=2"]).await.success();
    has_pods(tenant, "idle", 2, "flaw-old").await;
    tenant.kubectl(["rollout", "restart", "deployment/web", "daemonset/agent"]).await.success();
    has_pods(tenant, "web", 2, "restartedAt").await;
    has_pods(tenant, "agent", 1, "restartedAt").await;
    tenant.kubectl(["set", "image", "deployment/web", "app=app:2"]).await.success();
    let pod = has_pods(tenant, "web", 2, "app:2").await.remove(0);
    let change = async |patch| tenant.patch("v1", "Pod", text(&pod, "/metadata/name"), patch).await;
    change(json!({"metadata": {"labels": {"seen": "yes"}}})).await.expect("the old violation may stay");
    refused(change(flaw("new")).await, &["has flaw-new"]);
}

async fn forged_owners_gain_nothing(tenant: &User) {
    let get = async |api_version, kind, name| tenant.get(api_version, kind, name).await.expect("the workload");
    let (plain, cron) = (get("apps/v1", "ReplicaSet", "plain").await, get("batch/v1", "CronJob", "cron").await);
    let forged = owned_by(with(pod("plain-abcde", "app:1"), flaw("old")), &plain);
    refused(tenant.create(forged).await, &["has flaw-old"]);

    // A paused Deployment leaves a ReplicaSet's size alone. One is a plain copy, and the other is named like a real one.
    let idle = tenant
        .patch("apps/v1", "Deployment", "idle", json!({"spec": {"paused": true}}))
        .await
        .expect("it can be paused");
    let named = |name: &str| json!({"metadata": {"name": name}});
    let hash = json!({"pod-template-hash": "other"});
    let other = json!({"metadata": {"labels": hash, "annotations": {"other": "yes"}}});
    let other = json!({"spec": {"selector": {"matchLabels": hash}, "template": other}});
    for (name, change) in [("idle-copy", json!({})), ("idle-other", other)] {
        let forged = with(with(flawed("ReplicaSet", "idle", 3), named(name)), change);
        tenant.create(owned_by(forged, &idle)).await.expect("only Pods are checked");
        is_refused_pods(tenant, name, "flaw-old").await;
    }
    tenant.create(owned_by(with(job("cron"), named("cron-forged")), &cron)).await.expect("only Pods are checked");
    is_refused_pods(tenant, "cron-forged", "flaw-old").await;

    // A new ReplicaSet adopts an old Pod, and gets no second one.
    let adopted = json!({"metadata": {"labels": {"app": "heir"}, "ownerReferences": null}});
    let orphan = has_pods(tenant, "plain", 1, "").await.remove(0);
    tenant.patch("v1", "Pod", text(&orphan, "/metadata/name"), adopted).await.expect("the old violation may stay");
    tenant.create(flawed("ReplicaSet", "heir", 2)).await.expect("only Pods are checked");
    is_refused_pods(tenant, "heir", "flaw-old").await;
}

#[tokio::test]
async fn a_tenants_policy_follows_its_date_in_verdicts_audit_and_outages_and_a_waiver_announces_its_end_once() {
    let cluster = TestCluster::start(Setup::new()).await;
    let (tenant, admin) = (cluster.tenant("dated").await, cluster.admin());
    let dated = |date: Value| {
        object(
            "WasmPolicy",
            "flaws",
            json!({"source": {"rego": NO_FLAWS}, "match": kinds("", "Pod"), "denyFrom": date}),
        )
    };
    let audited_as = async |expected: &str| {
        wait(&format!("audit to say {expected}"), async || {
            let reports = tenant.list("openreports.io/v1alpha1", "Report").await;
            reports.iter().flat_map(|report| items(&report["results"])).any(|result| result["result"] == expected)
        })
        .await;
    };
    tenant.create(with(pod("stored", "app:1"), flaw("old"))).await.unwrap();
    let policy = enforce(&cluster, &tenant, dated(json!(FAR))).await;
    assert_eq!(warnings(&tenant).await, format!("Warning: [flaws] bare has flaw-old (denied from {FAR})\n"));
    mentions(&tenant.kubectl(["get", "wasmpolicies"]).await.success(), &[&format!("warn until {FAR}")]);
    audited_as("warn").await;

    let waiver = |name: &str, seconds| {
        let policies = json!([{"name": "flaws", "namespace": tenant.namespace()}]);
        object("PolicyWaiver", name, json!({"policies": policies, "users": ["nobody"], "expires": soon(seconds)}))
    };
    let events = async || {
        let mut events = admin.within("kube-system").list("events.k8s.io/v1", "Event").await;
        events.retain(|event| event["regarding"]["kind"] == "PolicyWaiver");
        let lines = events.iter().map(|event| format!("{} {}", text(event, "/regarding/name"), text(event, "/reason")));
        let mut lines: Vec<_> = lines.collect();
        lines.sort();
        lines
    };
    enforce(&cluster, admin, waiver("long", 30 * 86_400)).await;
    let ending = enforce(&cluster, admin, waiver("ending", 600)).await;
    admin.apply(waiver("nearing", 7 * 86_400 + 3)).await.unwrap();
    admin.patch(API, "PolicyWaiver", "ending", json!({"spec": {"expires": soon(0)}})).await.unwrap();
    cluster.not_ready(&ending, "Expired").await;
    let expected = ["ending Expired", "ending Expiring", "nearing Expiring"];
    wait("the waivers' Events", async || events().await == expected).await;
    cluster.audit().settled(Duration::from_secs(1)).await;

    cluster.controller().kill();
    bare_pod(&tenant).await.unwrap();
    start_all(&cluster).await;

    // No request falls between the two entries while the rules change.
    let date = soon(5);
    enforce(&cluster, &tenant, dated(json!(date))).await;
    let line = "kubectl run bare --image=app:1 --annotations=flaw-old=yes --dry-run=server 2>&1; true";
    wait("two seconds after the date", async || {
        let (sent, said) = (Timestamp::now(), tenant.shell(line).await.success());
        assert_eq!(said.matches("bare has flaw-old").count(), 1, "{said}");
        assert!(said.contains("denied the request") || sent < date, "{said}");
        assert!(said.contains("Warning") || Timestamp::now() >= date, "{said}");
        sent > date + SignedDuration::from_secs(2)
    })
    .await;
    wait("the column", async || tenant.refresh(&policy).await.is_some_and(|one| one["status"]["action"] == "deny"))
        .await;
    audited_as("fail").await;
    assert_eq!(events().await, expected);
    cluster.controller().kill();
    refused(tenant.patch("v1", "Pod", "stored", json!({"metadata": {"labels": {"a": "b"}}})).await, &[UNREACHABLE]);
}

/// Objects to every claim and every revision, and quotes the name of a Pod's token volume.
const NO_PARTS: &str = r#"package parts
violation contains {"msg": sprintf("%s is a part", [input.review.object.metadata.name])} if {
  input.review.object.kind in {"PersistentVolumeClaim", "ControllerRevision"}
}
violation contains {"msg": sprintf("%s is a token", [volume.name])} if {
  some volume in input.review.object.spec.volumes
  volume.projected
}
"#;
const INJECT: &str = r#"package inject
patch contains {"op": "add", "path": "/metadata/annotations/flaw-injected", "value": "yes"}
"#;

#[tokio::test]
async fn a_policy_that_denies_at_once_keeps_what_no_template_shows_until_it_is_fixed() {
    let cluster = TestCluster::start(Setup::new()).await;
    cluster.start_workload_controllers().await;
    let (tenant, admin) = (cluster.tenant("at-once").await, cluster.admin());
    let spec = json!({"source": {"rego": INJECT}, "match": kinds("", "Pod"), "denyFrom": FAR});
    let injector = object("WasmPolicy", "inject", spec);
    enforce(&cluster, &tenant, injector.clone()).await;
    tenant.create(workload("Deployment", "web", 1)).await.unwrap();
    tenant.create(workload("Deployment", "idle", 0)).await.unwrap();
    has_pods(&tenant, "web", 1, "flaw-injected").await;
    let mending = cluster.tenant("mending").await;
    let partitioned = json!({"podManagementPolicy": "Parallel", "updateStrategy": {"rollingUpdate": {"partition": 1}}});
    mending.create(with(flawed("StatefulSet", "db", 2), json!({"spec": partitioned}))).await.unwrap();
    mending
        .create(with(flawed("Deployment", "web", 1), json!({"spec": {"strategy": {"type": "Recreate"}}})))
        .await
        .unwrap();
    has_pods(&mending, "db", 2, "flaw-old").await;
    let spec = json!({"source": {"rego": NO_FLAWS}, "match": kinds("", "Pod"), "existingViolations": "Allow"});
    enforce(&cluster, admin, object("ClusterWasmPolicy", "flaws", spec)).await;
    gets_its_pod_back(&tenant, "web").await;
    has_pods(&tenant, "web", 1, "flaw-injected").await;
    tenant.kubectl(["scale", "deployment/idle", "--replicas=1"]).await.success();
    has_pods(&tenant, "idle", 1, "flaw-injected").await;
    tenant.kubectl(["delete", "deployment", "idle"]).await.success();

    enforce(&cluster, &tenant, with(injector.clone(), json!({"spec": {"action": "dryrun"}}))).await;
    gets_its_pod_back(&tenant, "web").await;
    is_recorded(&cluster, &tenant, true, &[]).await;
    enforce(&cluster, &tenant, injector).await;
    tenant.kubectl(["scale", "deployment/web", "--replicas=2"]).await.success();
    is_refused_pods(&tenant, "web", "flaw-injected").await;
    rollouts_outlast_a_change_of_the_policy(&cluster, &mending).await;

    let tenant = cluster.tenant("parts").await;
    let size = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let claims = json!([{"metadata": {"name": "data"}, "spec": size}]);
    let set = json!({"spec": {"volumeClaimTemplates": claims, "podManagementPolicy": "Parallel"}});
    tenant.create(with(workload("StatefulSet", "db", 1), set)).await.unwrap();
    tenant.create(workload("Deployment", "idle", 0)).await.unwrap();
    has_pods(&tenant, "db", 1, "").await;
    let matched =
        json!({"kinds": [{"apiGroups": ["*"], "kinds": ["Pod", "PersistentVolumeClaim", "ControllerRevision"]}]});
    let spec = json!({"source": {"rego": NO_PARTS}, "match": matched, "existingViolations": "Allow"});
    enforce(&cluster, admin, for_cluster(object("WasmPolicy", "parts", spec.clone()), tenant.namespace())).await;
    enforce(&cluster, &tenant, object("WasmPolicy", "parts", spec)).await;
    tenant.kubectl(["rollout", "restart", "statefulset/db"]).await.success();
    tenant.kubectl(["scale", "statefulset/db", "deployment/idle", "--replicas=2"]).await.success();
    has_pods(&tenant, "db", 2, "").await;
    has_pods(&tenant, "idle", 2, "").await;
    assert_eq!(tenant.list("apps/v1", "ControllerRevision").await.len(), 2);
    tenant.create(workload("Deployment", "new", 1)).await.unwrap();
    wait("the new Deployment's Pod to be refused", async || {
        json!(tenant.list("apps/v1", "ReplicaSet").await).to_string().contains("is a token")
    })
    .await;
    assert_eq!(pods_of(&tenant, "new").await, [] as [Value; 0]);

    // Without the guard, a waiver with an invalid pattern is stored.
    admin.kubectl(["delete", "validatingwebhookconfiguration", "witgate-guard"]).await.success();
    let spec =
        json!({"policies": [{"name": "flaws"}], "namespaces": ["*"], "expires": FAR, "messages": ["flaw", "a**"]});
    let stored =
        wait("the guard to go", async || admin.create(object("PolicyWaiver", "odd", spec.clone())).await).await;
    cluster.not_ready(&stored, "spec.messages[1]: is not a regular expression").await;
    let pod = with(with(pod("bare", "app:1"), flaw("old")), json!({"spec": {"automountServiceAccountToken": false}}));
    refused(tenant.create(pod).await, &["bare shows flaw-old"]);
}

/// The StatefulSet `db` has a partition, and the Deployment `web` recreates its Pods.
async fn rollouts_outlast_a_change_of_the_policy(cluster: &TestCluster, tenant: &User) {
    let fix = in_template(json!({"metadata": {"annotations": {"flaw-old": null, "mended": "yes"}}}));
    tenant.patch("apps/v1", "StatefulSet", "db", fix).await.expect("only Pods are checked");
    tenant.patch("apps/v1", "Deployment", "web", in_template(flaw("new"))).await.expect("only Pods are checked");
    is_refused_pods(tenant, "web", "flaw-new").await;
    wait("the fix to be recorded", async || {
        json!(cluster.admin().list(API, "ViolationBaseline").await).to_string().contains("ofEarlier")
    })
    .await;
    let replaces_first_pod = async || {
        tenant.kubectl(["delete", "pod", "db-0"]).await.success();
        wait("another db-0", async || tenant.get("v1", "Pod", "db-0").await.is_some()).await;
    };
    replaces_first_pod().await;

    change_policy(cluster, json!({"source": {"rego": NO_FLAWS.replace("%s has %s", "%s shows %s")}})).await;
    replaces_first_pod().await;
    tenant.kubectl(["rollout", "undo", "deployment/web"]).await.success();
    has_pods(tenant, "web", 1, "flaw-old").await;

    // No Pod becomes ready here, so the controller waits for the old one to be deleted.
    let whole = json!({"spec": {"updateStrategy": {"type": "OnDelete", "rollingUpdate": null}}});
    tenant.patch("apps/v1", "StatefulSet", "db", whole).await.expect("only Pods are checked");
    wait("both Pods to be mended", async || {
        let pods = pods_of(tenant, "db").await;
        let old: Vec<_> = pods.iter().filter(|pod| pod["metadata"]["annotations"]["mended"].is_null()).collect();
        for pod in &old {
            drop(tenant.delete("v1", "Pod", text(pod, "/metadata/name")).await);
        }
        pods.len() == 2 && old.is_empty()
    })
    .await;
    is_recorded(cluster, tenant, true, &["web"]).await;
    tenant.patch("apps/v1", "StatefulSet", "db", in_template(flaw("old"))).await.expect("only Pods are checked");
    tenant.kubectl(["delete", "pod", "db-0"]).await.success();
    is_refused_pods(tenant, "db", "shows flaw-old").await;
}

#[tokio::test]
async fn the_guard_names_the_mistake_in_an_override() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("override").await;
    let policy = |spec: Value| with(rego("rings", NO_BAD_LABEL), json!({"spec": spec}));
    let selecting = |selector: Value| json!({"namespaceSelector": selector, "action": "deny"});
    for (entry, cause) in [
        (
            selecting(json!({"matchExpressions": [{"key": "a", "operator": "In"}]})),
            ".matchExpressions[0]: In needs values",
        ),
        (selecting(json!({"matchLabel": {"a": "b"}})), ".matchLabel: unknown field"),
        (json!({"action": "deny"}), ": Required value"),
    ] {
        let refusal = tenant.create(policy(json!({"actionOverrides": [ring("1", "warn"), entry]}))).await;
        refused(refusal, &[&format!("spec.actionOverrides[1].namespaceSelector{cause}")]);
    }
    let overrides = json!([ring("1", "warn"), ring("1", "dryrun")]);
    let idle = policy(json!({"action": "warn", "actionOverrides": overrides, "denyFrom": FAR}));
    let status = enforce(&cluster, &tenant, idle).await["status"].to_string();
    mentions(&status, &["spec.actionOverrides[1]: it never applies", "spec.denyFrom: it has no effect"]);
}
