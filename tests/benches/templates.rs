//! Five objects in each of many namespaces, against a bare apply loop on the same API server.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt, stream};
use kube::api::{WatchEvent, WatchParams};
use serde_json::{Value, json};
use witgate_tests::{Setup, TestCluster, User, documents, wait, wait_up_to};

use crate::kit::{Cost, Report, setting};

const CONNECTIONS: usize = 16;
const REPAIRS: usize = 21;
const OBJECTS: &str = "
- {apiVersion: v1, kind: ResourceQuota, metadata: {name: NAME}, spec: {hard: {requests.cpu: 0.5, pods: 10}}}
- {apiVersion: v1, kind: LimitRange, metadata: {name: NAME}, spec: {limits: [{type: Container, max: {cpu: 2}}]}}
- {apiVersion: v1, kind: ConfigMap, metadata: {name: NAME}, data: {home: '{{ subject.metadata.name }}'}}
- {apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: NAME}, spec: {podSelector: {}}}
- apiVersion: rbac.authorization.k8s.io/v1
  kind: RoleBinding
  metadata: {name: NAME}
  roleRef: {kind: ClusterRole, name: view}
  subjects: [{kind: Group, name: team}]
";

fn namespace(group: &str, number: usize) -> String {
    format!("{group}-{number}")
}

pub(crate) async fn apply_all(admin: &User, objects: impl Iterator<Item = (String, Value)>) -> anyhow::Result<()> {
    let apply = async |(namespace, object): (String, Value)| {
        let api = admin.within(&namespace).api(text(&object["apiVersion"]), text(&object["kind"])).await?;
        let parameters = kube::api::PatchParams::apply("bare").force();
        api.patch(text(&object["metadata"]["name"]), &parameters, &kube::api::Patch::Apply(&object)).await?;
        anyhow::Ok(())
    };
    stream::iter(objects).map(apply).buffer_unordered(CONNECTIONS).try_collect().await
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) async fn create_namespaces(admin: &User, group: &str, count: usize) -> anyhow::Result<()> {
    let object = |number| {
        let metadata = json!({"name": namespace(group, number), "labels": {"group": group}});
        (String::new(), json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}))
    };
    apply_all(admin, (0..count).map(object)).await?;
    let last = admin.within(&namespace(group, count - 1));
    wait_up_to(Duration::from_secs(900), "ServiceAccounts", async || last.get("v1", "ServiceAccount", "default").await)
        .await;
    Ok(())
}

/// Jinja in a ClusterWasmTemplate, or Go's templates in a NamespaceConfig.
fn template(kind: &str, group: &str) -> Value {
    let (selector, objects) = (json!({"matchLabels": {"group": group}}), OBJECTS.replace("NAME", "starter"));
    let (api_version, spec) = if kind == "NamespaceConfig" {
        let templates = json!([{"objectTemplate": objects.replace("subject.metadata.name", ".Name")}]);
        ("redhatcop.redhat.io/v1alpha1", json!({"labelSelector": selector, "templates": templates}))
    } else {
        ("witgate.dev/v1alpha1", json!({"forEach": {"labelSelector": selector}, "source": {"jinja": objects}}))
    };
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": group}, "spec": spec})
}

/// The cost of filling the group's namespaces, and the number of requests.
async fn converge(cluster: &TestCluster, kind: &str, group: &str, count: usize) -> anyhow::Result<(Cost, usize)> {
    let (template, admin) = (template(kind, group), cluster.admin());
    wait("the kind", async || admin.api(text(&template["apiVersion"]), kind).await).await;
    let (audit, before, start) = (cluster.audit(), cluster.controller().usage().cpu, Instant::now());
    admin.apply(&template).await?;
    let ready = async || {
        admin.refresh(&template).await.is_some_and(|stored| stored["status"]["conditions"][0]["status"] == "True")
    };
    wait_up_to(Duration::from_secs(900), "the template", ready).await;
    let (time, after) = (start.elapsed(), cluster.controller().usage());
    let created = audit.writes().iter().filter(|write| write.name == "starter" && write.code == 201).count();
    anyhow::ensure!(created == 5 * count, "the template was ready with {created} objects");
    Ok((Cost { cpu: after.cpu - before, time, peak: after.peak_memory, ..Cost::default() }, audit.requests().len()))
}

/// The median time from an edit to its repair. Each repair may touch only its own namespace.
async fn repair_time(cluster: &TestCluster, group: &str, count: usize) -> anyhow::Result<Cost> {
    let mut times = Vec::new();
    let audit = cluster.audit().settled(Duration::from_secs(2)).await;
    for round in 0..REPAIRS {
        let home = namespace(group, round * count / REPAIRS);
        let admin = cluster.admin().within(&home);
        let maps = admin.api("v1", "ConfigMap").await?;
        let before = maps.get("starter").await?.metadata.resource_version.unwrap_or_default();
        let mut events = pin!(maps.watch(&WatchParams::default().fields("metadata.name=starter"), &before).await?);
        let start = Instant::now();
        admin.patch("v1", "ConfigMap", "starter", json!({"data": {"home": "edited"}})).await?;
        while !matches!(events.try_next().await?, Some(WatchEvent::Modified(map)) if map.data["data"]["home"] == *home)
        {
            anyhow::ensure!(start.elapsed() < Duration::from_secs(60), "{home} was not repaired");
        }
        times.push(start.elapsed());
    }
    audit.settled(Duration::from_secs(1)).await;
    let requests = audit.requests();
    let is_own = requests.iter().all(|request| request.resource == "configmaps");
    anyhow::ensure!(is_own && requests.len() == 2 * REPAIRS, "a repair takes one read and one write: {requests:#?}");
    Ok(Cost::of_samples(times, Duration::ZERO, 0))
}

pub(crate) async fn run(report: &mut Report) -> anyhow::Result<()> {
    let count = setting("NAMESPACES", 2000);
    anyhow::ensure!(count >= 40 * REPAIRS, "NAMESPACES must be at least {}", 40 * REPAIRS);
    benchmark(report, "ClusterWasmTemplate", count).await?;
    // It differs only in its engine, so a smaller cluster will do.
    benchmark(report, "NamespaceConfig", count / 4).await
}

async fn benchmark(report: &mut Report, kind: &str, count: usize) -> anyhow::Result<()> {
    let (cluster, few) = (TestCluster::start(Setup::new()).await, count / 10);
    let admin = cluster.admin();
    create_namespaces(admin, "few", few).await?;
    let (tenth, _) = converge(&cluster, kind, "few", few).await?;
    let repair_among_few = repair_time(&cluster, "few", few).await?;

    // Half of the bare loop runs before the controller and half after, so that a change in the machine's load evens out.
    create_namespaces(admin, "bare", count).await?;
    create_namespaces(admin, "many", count).await?;
    let Value::Array(plain) = documents(&OBJECTS.replace("NAME", "starter")).remove(0) else {
        anyhow::bail!("no list")
    };
    let bare_half = async |numbers: std::ops::Range<usize>| {
        let start = Instant::now();
        apply_all(admin, numbers.flat_map(|n| plain.iter().map(move |object| (namespace("bare", n), object.clone()))))
            .await?;
        anyhow::Ok(start.elapsed())
    };
    let first_half = bare_half(0..count / 2).await?;
    let (cost, requests) = converge(&cluster, kind, "many", count).await?;
    let bare = Cost::of_time(first_half + bare_half(count / 2..count).await?);
    let job = format!("{kind}, {count} namespaces");
    let share = report.row(&job, cost, "a bare apply loop", bare);
    report.require(share >= 0.7, format_args!("{job}: the target is 70% of the bare rate"));
    report.tenfold(&job, tenth, cost);

    let repair = repair_time(&cluster, "many", count).await?;
    report.row("Repair of an edit among those", repair, format_args!("{few} namespaces"), repair_among_few);
    report.flat(format_args!("{job}: a repair"), repair_among_few, repair);

    let audit = cluster.audit();
    let metadata = json!({"name": "one-more", "labels": {"group": "many"}});
    admin.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})).await?;
    audit.settled(Duration::from_secs(3)).await;
    report.note(format_args!("{job}: {requests} requests, and {} for one more namespace.", audit.requests().len()));
    report.require(cluster.controller().usage().peak_memory < 150 << 20, format_args!("{job}: the target is 150 MiB"));
    Ok(())
}
