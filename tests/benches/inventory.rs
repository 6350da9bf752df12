//! What synced objects cost a policy that reads none of them, and what a change to one costs a policy that does.
//!
//! `OBJECTS` sets their number, which is 10,000 by default.

use std::{env, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use witgate_tests::{Setup, TestCluster, User, wait};

const REQUESTS: u32 = 500;
const ROUNDS: usize = 3;
const CHANGES: u32 = 50;
const BLIND: &str = r#"violation contains {"msg": "no"} if input.review.object.metadata.labels.bad"#;
const READER: &str =
    r#"violation contains {"msg": data.inventory.namespace.stock.v1.ConfigMap["0"].data.value} if true"#;

fn object(api_version: &str, kind: &str, name: &str, field: &str, value: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, field: value})
}

fn stock(number: usize, value: u32) -> Value {
    let data = json!({"value": format!("<{value}>"), "padding": "x".repeat(500)});
    object("v1", "ConfigMap", &number.to_string(), "data", data)
}

/// Puts a policy on the Services of a new namespace, and gives a user who submits them.
async fn policy(cluster: &TestCluster, name: &str, rule: &str) -> anyhow::Result<User> {
    let user = cluster.tenant_named(name).await.dry_run();
    let matches = json!({"namespaces": [name], "kinds": [{"apiGroups": [""], "kinds": ["Service"]}]});
    let spec = json!({"match": matches, "source": {"rego": format!("package bench\n{rule}")}});
    cluster
        .ready(&cluster.admin().apply(object("witgate.dev/v1alpha1", "ClusterWasmPolicy", name, "spec", spec)).await?)
        .await;
    Ok(user)
}

/// What the policy said.
async fn submit(user: &User) -> String {
    let service = object("v1", "Service", "tried", "spec", json!({"clusterIP": "None"}));
    user.create(service).await.err().map(|refusal| refusal.message).unwrap_or_default()
}

/// The controller's CPU time for `work`.
async fn cost(cluster: &TestCluster, work: impl Future<Output = ()>) -> Duration {
    let before = cluster.controller().usage().cpu;
    work.await;
    cluster.controller().usage().cpu - before
}

async fn per_request(cluster: &TestCluster, user: &User) -> Duration {
    cost(cluster, stream::iter(0..REQUESTS).for_each(async |_| drop(submit(user).await))).await / REQUESTS
}

async fn sync(cluster: &TestCluster, gvks: Value) -> anyhow::Result<()> {
    let set = object("syncset.gatekeeper.sh/v1alpha1", "SyncSet", "stock", "spec", json!({"gvks": gvks}));
    cluster.ready(&cluster.admin().apply(set).await?).await;
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let count: usize = env::var("OBJECTS").map_or(Ok(10_000), |text| text.parse())?;
    let cluster = TestCluster::start(Setup::new()).await;
    let stocker = cluster.admin().within(cluster.tenant_named("stock").await.namespace());
    let create = async |number| stocker.create(stock(number, 0)).await.map(drop);
    stream::iter(0..count).map(create).buffer_unordered(16).try_collect::<()>().await?;
    let blind = policy(&cluster, "blind", BLIND).await?;
    per_request(&cluster, &blind).await;

    let (mut without, mut with, memory) = (Vec::new(), Vec::new(), cluster.controller().usage().memory);
    for _ in 0..ROUNDS {
        sync(&cluster, json!([])).await?;
        per_request(&cluster, &blind).await;
        without.push(per_request(&cluster, &blind).await);
        sync(&cluster, json!([{"version": "v1", "kind": "ConfigMap"}])).await?;
        with.push(per_request(&cluster, &blind).await);
    }
    println!(
        "a policy that reads none, CPU per request: {without:?} with nothing synced, {with:?} with {count} objects"
    );

    let reader = policy(&cluster, "reader", READER).await?;
    let sees = async |value| wait("the change", async || submit(&reader).await.contains(&format!("<{value}>"))).await;
    let (filling, steady) = (cost(&cluster, sees(0)).await, per_request(&cluster, &reader).await);
    let change = async |value| {
        stocker.apply(stock(0, value)).await.expect("the change is admitted");
        sees(value).await;
    };
    let changed = cost(&cluster, stream::iter(1..=CHANGES).for_each(change)).await / CHANGES;
    println!("a policy that reads one, CPU: {filling:?} for the first request, then {steady:?} for each");
    println!("a change to one object and a request that sees it: {changed:?}");
    println!(
        "memory: {} MiB with nothing synced, {} MiB at the end",
        memory >> 20,
        cluster.controller().usage().memory >> 20
    );
    Ok(())
}
