//! What synced objects cost a policy that reads none of them, and one that reads one. The figures are the controller's.

use std::time::Instant;

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use witgate_tests::{Setup, TestCluster, wait};

use crate::{
    kit::{Cost, Endpoint, Report, measure, setting},
    support::{admission_review, enforce, kinds, object, with},
};

const CHANGES: u32 = 400;
const BLIND: &str = r#"violation contains {"msg": "blind"} if input.review.object.metadata.name"#;
const READER: &str =
    r#"violation contains {"msg": data.inventory.namespace.stock.v1.ConfigMap["0"].data.value} if true"#;

pub(crate) async fn run(report: &mut Report) -> Result<()> {
    let count = setting("OBJECTS", 10_000);
    let cluster = TestCluster::start(Setup::new()).await;
    let writer = cluster.admin().within(cluster.tenant_named("stock").await.namespace());
    let blind = policy(&cluster, "blind", BLIND).await;
    let endpoint = Endpoint::of_controller(&cluster, "cluster-deny").await?;
    let says = async |review: &Bytes, message: &str| {
        let verdict = endpoint.verdict(review).await?;
        ensure!(verdict.0.iter().any(|line| line.ends_with(message)), "{verdict:?} lacks {message}");
        Ok(())
    };
    let each = async |review: &Bytes, message: &str| {
        let ask = async |review: &Bytes| says(review, message).await;
        anyhow::Ok(measure::requests(|| cluster.controller().usage(), 1, &vec![review.clone(); 500], ask).await?.0)
    };
    let unsynced = each(&blind, "blind").await?;

    let set = object("SyncSet", "stock", json!({"gvks": [{"version": "v1", "kind": "ConfigMap"}]}));
    enforce(&cluster, cluster.admin(), with(set, json!({"apiVersion": "syncset.gatekeeper.sh/v1alpha1"}))).await;
    let (reader, mut costs) = (policy(&cluster, "reader", READER).await, Vec::new());
    for numbers in [0..count / 10, count / 10..count] {
        let create = async |number| writer.create(config_map(number, 0)).await.map(drop);
        stream::iter(numbers).map(create).buffer_unordered(16).try_collect::<()>().await?;
        let change = async |value| {
            writer.apply(config_map(0, value)).await.expect("the change is admitted");
            wait("the change", async || says(&reader, &format!("<{value}>")).await).await;
        };
        change(0).await;
        let (before, mut times) = (cluster.controller().usage().cpu, Vec::new());
        for value in 1..=CHANGES {
            let start = Instant::now();
            change(value).await;
            times.push(start.elapsed());
        }
        let after = cluster.controller().usage();
        let changed = Cost::of_samples(times, after.cpu - before, after.peak_memory);
        costs.push([each(&reader, &format!("<{CHANGES}>")).await?, changed]);
    }

    let (job, synced) = (format!("A policy that reads none of {count} objects"), each(&blind, "blind").await?);
    report.row(&job, synced, "nothing synced", unsynced);
    report.flat(job, unsynced, synced);
    for (at, job) in ["A policy that reads one of them", "A change to one, until a request sees it"].iter().enumerate()
    {
        report.row(job, costs[1][at], format_args!("{} objects", count / 10), costs[0][at]);
        report.flat(job, costs[0][at], costs[1][at]);
        report.tenfold(job, costs[0][at], costs[1][at]);
    }
    Ok(())
}

fn config_map(number: usize, value: u32) -> Value {
    let data = json!({"value": format!("<{value}>"), "padding": "x".repeat(500)});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": number.to_string()}, "data": data})
}

/// Puts a policy on the Services of a new namespace, and gives a request that it matches.
async fn policy(cluster: &TestCluster, name: &str, rule: &str) -> Bytes {
    cluster.tenant_named(name).await;
    let matches = with(kinds("", "Service"), json!({"namespaces": [name]}));
    let spec = json!({"match": matches, "source": {"rego": format!("package bench\n{rule}")}});
    enforce(cluster, cluster.admin(), object("ClusterWasmPolicy", name, spec)).await;
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "tried"}});
    admission_review(&service, name).to_string().into()
}
