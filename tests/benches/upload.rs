//! From the start of `witgate push` until the API server refuses by the new module, which nothing has compiled before.
//!
//! The baseline stores the same bytes as Secrets, with `kubectl create`.

use std::time::{Duration, Instant};

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use witgate_tests::{Setup, TestCluster, wait};

use crate::{
    kit::{Cost, Report, seed},
    support::{enforce, kinds, noise, object, pod, tenant_with, with_note},
};

const TARGET: Duration = Duration::from_secs(2);
const SECRET_BYTES: usize = 512 << 10;

pub(crate) async fn run(report: &mut Report) -> Result<()> {
    let (cluster, mut costs) = (TestCluster::start(Setup::new()).await, Vec::new());
    for padding in [8, 2_000_000, 20_000_000] {
        let module = with_note(&witgate_test_guests::bytes("pinned-images"), &noise(padding, seed()));
        let (cost, bare) = (push(&cluster, &module).await, store_as_secrets(&cluster, &module).await);
        report.row(format_args!("A module of {:.1} MB", module.len() as f64 / 1e6), cost, "`kubectl create`", bare);
        costs.push(cost);
    }
    report.require(costs[0].time < TARGET, format_args!("the target is in force within {TARGET:?} of the push"));
    report.tenfold("the largest module", costs[1], costs[2]);
    Ok(())
}

async fn push(cluster: &TestCluster, module: &[u8]) -> Cost {
    let tenant = tenant_with(cluster, "pusher", "misbehave").await;
    let policy = json!({"source": {"module": "misbehave"}, "match": kinds("", "Pod")});
    enforce(cluster, &tenant, object("WasmPolicy", "swapped", policy)).await;
    let (file, start) = (cluster.file("next.wasm", module), Instant::now());
    tenant.witgate(["push", "--name=misbehave", &file.to_string_lossy()]).await.success();
    let refuses = async || {
        let answer = tenant.dry_run().create(pod("web", "app")).await;
        answer.is_err_and(|refusal| refusal.message.contains("is not pinned"))
    };
    wait("the new module", refuses).await;
    Cost { time: start.elapsed(), peak: cluster.controller().usage().peak_memory, ..Cost::default() }
}

async fn store_as_secrets(cluster: &TestCluster, module: &[u8]) -> Cost {
    let secret = |part| {
        let data = json!({"part": BASE64_STANDARD.encode(part)});
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"generateName": "part-"}, "data": data})
    };
    let secrets: Value = module.chunks(SECRET_BYTES).map(secret).collect();
    let file = cluster.file("parts.json", json!({"apiVersion": "v1", "kind": "List", "items": secrets}).to_string());
    let start = Instant::now();
    cluster.admin().kubectl(["create", "--validate=false", "-f", &file.to_string_lossy()]).await.success();
    Cost::of_time(start.elapsed())
}
