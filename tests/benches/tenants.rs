//! What tenants cost, and what they cost each other. Requests go straight to the controller, as the API server's would.

use std::{
    ops::Range,
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, future, stream};
use serde_json::{Value, json};
use witgate_tests::{Setup, TestCluster, wait_up_to};

use crate::{
    kit::{Cost, Endpoint, Policies, Report, Shape, measure, setting},
    support::*,
};

const LANE: &str = "tenant-deny";
const ROUNDS: usize = 3;
const QUIET_REQUESTS: usize = 500;
const NOISY_CONNECTIONS: usize = 32;
const PATIENCE: Duration = Duration::from_secs(1800);

pub(crate) async fn run(report: &mut Report) -> Result<()> {
    let count = setting("TENANTS", 500);
    let cluster = TestCluster::start(Setup::new()).await;
    let (controller, tenant) = (cluster.controller(), cluster.tenant("measured").await);
    upload(&tenant, "pinned-images", &witgate_test_guests::bytes("pinned-images")).await;
    enforce(&cluster, &tenant, pinned_images()).await;
    let endpoint = Endpoint::of_controller(&cluster, LANE).await?;

    let allowed = async |namespace| {
        let ask = async |review: &Bytes| allow(&endpoint, review).await;
        anyhow::Ok(measure::requests(|| controller.usage(), 1, &vec![review(namespace, false); 1000], ask).await?.0)
    };
    let (with_policy, without) = (allowed(tenant.namespace()).await?, allowed("default").await?);
    report.row("One uploaded Rust policy", with_policy, "no policy", without);
    let added = with_policy.cpu.saturating_sub(without.cpu);
    report.require(added < Duration::from_micros(100), "the target is under 100 µs of CPU for an uploaded policy");

    add_tenants(&cluster, 0..count / 10).await?;
    let few = serve_all(&cluster, count / 10).await?;
    add_tenants(&cluster, count / 10..count).await?;
    let many = serve_all(&cluster, count).await?;
    report.row(format_args!("{count} tenants in turn"), many, format_args!("{} tenants", count / 10), few);
    report.tenfold("tenants", few, many);

    let [alone, beside] = quiet_tenant(&cluster, &endpoint).await?;
    report.row("A quiet tenant beside a noisy one", beside, "it alone", alone);
    report.require(beside.tail <= 3 * alone.tail, "the target is a quiet tenant's p99 within 3 times its baseline");

    let (peak, start) = (controller.usage().peak_memory, Instant::now());
    controller.restart().await;
    let ready = start.elapsed();
    let peak = peak.max(serve_all(&cluster, count).await?.peak) >> 20;
    report.note(format_args!("A restart with compiled code cached is ready in {ready:.1?}. The peak was {peak} MiB."));
    report.require(peak < 512, "the target is under 512 MiB");
    Ok(())
}

/// For a usual Pod, which passes both of a tenant's policies or neither.
fn review(namespace: &str, is_bad: bool) -> Bytes {
    let pod = Policies::own().pods(Shape::Containers(3)).nth(usize::from(!is_bad)).unwrap_or_default();
    let metadata = json!({"namespace": namespace, "labels": {"bad": is_bad.then_some("label")}});
    admission_review(&with(pod, json!({"metadata": metadata})), namespace).to_string().into()
}

async fn allow(endpoint: &Endpoint, review: &Bytes) -> Result<()> {
    let verdict = endpoint.verdict(review).await?;
    ensure!(!verdict.denies(), "{verdict:?}");
    Ok(())
}

fn pinned_images() -> Value {
    object("WasmPolicy", "pinned", json!({"source": {"module": "pinned-images"}}))
}

/// Each tenant gets source and a module of its own, so that they share nothing.
async fn add_tenants(cluster: &TestCluster, numbers: Range<usize>) -> Result<()> {
    let (admin, component) = (cluster.admin(), witgate_test_guests::bytes("pinned-images"));
    let add = async |number: usize| {
        let name = format!("tenant-{number}");
        admin.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})).await?;
        let tenant = admin.within(&name);
        let module = upload(&tenant, "pinned-images", &with_note(&component, name.as_bytes())).await;
        cluster.ready(&module).await;
        let source = NO_BAD_LABEL.replace("package labels", &format!("package labels{number}"));
        tenant.create(with(rego("labels", &source), json!({"spec": {"match": kinds("", "Pod")}}))).await?;
        tenant.create(pinned_images()).await?;
        let is_ready = |policy: &Value| policy["status"]["conditions"][0]["status"] == "True";
        wait_up_to(PATIENCE, "its policies", async || tenant.list(API, "WasmPolicy").await.iter().all(is_ready)).await;
        anyhow::Ok(())
    };
    stream::iter(numbers).map(add).buffer_unordered(8).try_collect().await
}

/// Has every tenant's two policies refuse one request and allow another.
async fn serve_all(cluster: &TestCluster, count: usize) -> Result<Cost> {
    let (endpoint, templates) =
        (Endpoint::of_controller(cluster, LANE).await?, [true, false].map(|bad| review("HOME", bad)));
    let of_tenant =
        |number, template: &Bytes| String::from_utf8_lossy(template).replace("HOME", &format!("tenant-{number}"));
    let reviews: Vec<Bytes> =
        templates.iter().flat_map(|template| (0..count).map(|number| of_tenant(number, template).into())).collect();
    let ask = async |review: &Bytes| endpoint.verdict(review).await;
    let (cost, verdicts) = measure::requests(|| cluster.controller().usage(), 4, &reviews, ask).await?;
    for (bad, good) in verdicts.iter().zip(&verdicts[count..]) {
        let by_both = bad.0.contains("[labels] label") && bad.0.iter().any(|line| line.contains("is not pinned"));
        ensure!(by_both && !good.denies(), "a tenant's policies say {bad:?} and {good:?}");
    }
    Ok(cost)
}

/// The latencies of a tenant that sends a request every few milliseconds.
async fn quiet_latencies(endpoint: &Endpoint) -> Result<Vec<Duration>> {
    let (review, mut latencies) = (review("tenant-0", false), Vec::new());
    for _ in 0..QUIET_REQUESTS {
        let start = Instant::now();
        allow(endpoint, &review).await?;
        latencies.push(start.elapsed());
        tokio::time::sleep(Duration::from_millis(3)).await;
    }
    Ok(latencies)
}

/// Its latency alone, and beside a tenant whose requests all run to a time limit.
async fn quiet_tenant(cluster: &TestCluster, endpoint: &Endpoint) -> Result<[Cost; 2]> {
    let noisy = tenant_with(cluster, "noisy", "misbehave").await;
    enforce(cluster, &noisy, misbehaving("spin", json!({"mode": "spin"}))).await;
    let review = admission_review(&config_map("any", json!({})), noisy.namespace()).to_string().into();
    let spin = async |()| {
        let verdict = endpoint.verdict(&review).await?;
        ensure!(verdict.0.iter().any(|line| line.contains("-time limit")), "the noisy tenant got {verdict:?}");
        Ok(())
    };
    let (mut alone, mut beside) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        alone.extend(quiet_latencies(endpoint).await?);
        let flood = pin!(stream::repeat(()).map(spin).buffer_unordered(NOISY_CONNECTIONS).try_collect::<()>());
        match future::select(pin!(quiet_latencies(endpoint)), flood).await {
            future::Either::Left((latencies, _)) => beside.extend(latencies?),
            future::Either::Right((ended, _)) => ended?,
        }
        // Its turn comes once the abandoned calls have ended.
        endpoint.verdict(&review).await?;
    }
    Ok([alone, beside].map(|latencies| Cost::of_samples(latencies, Duration::ZERO, 0)))
}
