//! Five objects in each of many namespaces, against a bare apply loop on the same API server.
//!
//! `NAMESPACES` sets their number, which is 2,000 by default. With `KIND=NamespaceConfig`, that is the template's kind.

use std::{
    env,
    pin::pin,
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt, stream};
use kube::api::{WatchEvent, WatchParams};
use serde_json::{Value, json};
use witgate_tests::{Setup, TestCluster, User, documents, wait, wait_up_to};

const CONNECTIONS: usize = 16;
const REPAIRS: usize = 41;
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

async fn apply_all(admin: &User, objects: impl Iterator<Item = (String, Value)>) -> anyhow::Result<()> {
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

async fn create_namespaces(admin: &User, group: &str, count: usize) -> anyhow::Result<()> {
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

fn template(group: &str) -> anyhow::Result<Value> {
    let (selector, objects) = (json!({"matchLabels": {"group": group}}), OBJECTS.replace("NAME", "starter"));
    let kind = env::var("KIND").unwrap_or_else(|_| "ClusterWasmTemplate".to_owned());
    let (api_version, spec) = match kind.as_str() {
        "ClusterWasmTemplate" => {
            ("witgate.dev/v1alpha1", json!({"forEach": {"labelSelector": selector}, "source": {"jinja": objects}}))
        }
        "NamespaceConfig" => {
            let templates = json!([{"objectTemplate": objects.replace("subject.metadata.name", ".Name")}]);
            ("redhatcop.redhat.io/v1alpha1", json!({"labelSelector": selector, "templates": templates}))
        }
        _ => anyhow::bail!("KIND must be ClusterWasmTemplate or NamespaceConfig"),
    };
    Ok(json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": group}, "spec": spec}))
}

async fn converge(cluster: &TestCluster, group: &str, count: usize) -> anyhow::Result<Duration> {
    let (template, admin) = (template(group)?, cluster.admin());
    wait("the kind", async || admin.api(text(&template["apiVersion"]), text(&template["kind"])).await).await;
    let (audit, start) = (cluster.audit(), Instant::now());
    admin.apply(&template).await?;
    let ready =
        async || admin.refresh(&template).await.is_some_and(|own| own["status"]["conditions"][0]["status"] == "True");
    wait_up_to(Duration::from_secs(900), "the template", ready).await;
    let elapsed = start.elapsed();
    let created = audit.writes().iter().filter(|write| write.name == "starter" && write.code == 201).count();
    anyhow::ensure!(created == 5 * count, "the template was ready with {created} objects");
    Ok(elapsed)
}

/// The median time from an edit to its repair. Each repair may touch only its own namespace.
async fn repair_time(cluster: &TestCluster, group: &str, count: usize) -> anyhow::Result<Duration> {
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
    times.sort();
    Ok(times[REPAIRS / 2])
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let count: usize = env::var("NAMESPACES").map_or(Ok(2000), |text| text.parse())?;
    let (few, objects) = (count / 10, 5 * count);
    anyhow::ensure!(few >= REPAIRS, "NAMESPACES must be at least {}", 10 * REPAIRS);
    let cluster = TestCluster::start(Setup::new()).await;
    let admin = cluster.admin();

    create_namespaces(admin, "few", few).await?;
    converge(&cluster, "few", few).await?;
    let repair_among_few = repair_time(&cluster, "few", few).await?;

    // Half of the bare loop runs before the controller and half after, so that a change in the machine's load evens out.
    create_namespaces(admin, "bare", count).await?;
    create_namespaces(admin, "many", count).await?;
    let Value::Array(plain) = documents(&OBJECTS.replace("NAME", "starter")).remove(0) else {
        anyhow::bail!("no list")
    };
    let bare_half = async |numbers: std::ops::Range<usize>| {
        let start = Instant::now();
        apply_all(admin, numbers.flat_map(|n| plain.iter().map(move |own| (namespace("bare", n), own.clone()))))
            .await?;
        anyhow::Ok(start.elapsed())
    };
    let first_half = bare_half(0..count / 2).await?;
    let (audit, cpu) = (cluster.audit(), cluster.controller().usage().cpu);
    let controlled = converge(&cluster, "many", count).await?;
    let (requests, cpu) = (audit.requests().len(), cluster.controller().usage().cpu - cpu);
    let second_half = bare_half(count / 2..count).await?;
    let repair_among_many = repair_time(&cluster, "many", count).await?;

    let audit = cluster.audit();
    let metadata = json!({"name": "one-more", "labels": {"group": "many"}});
    admin.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})).await?;
    audit.settled(Duration::from_secs(3)).await;

    let (bare, peak) = (first_half + second_half, cluster.controller().usage().peak_memory >> 20);
    let (rate, share) = (|time: Duration| objects as f64 / time.as_secs_f64(), bare.div_duration_f64(controlled));
    println!(
        "bare loop, {CONNECTIONS} connections: {:.0} objects/s ({first_half:.1?} + {second_half:.1?})",
        rate(bare)
    );
    println!(
        "controller: {:.0} objects/s, {:.0}% of that; {requests} requests, {cpu:.1?} of CPU",
        rate(controlled),
        100.0 * share
    );
    println!("peak memory: {peak} MiB");
    println!("median repair: {repair_among_few:.1?} among {few} namespaces, {repair_among_many:.1?} among {count}");
    println!("one more namespace: {} requests", audit.requests().len());
    anyhow::ensure!(share >= 0.7 && peak < 150, "the targets are 70% of the bare rate, and under 150 MiB");
    Ok(())
}
