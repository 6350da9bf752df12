//! What tenants cost, and what they cost each other.
//!
//! Requests go straight to the controller, as the API server would send them. `TENANTS` sets the number of tenants,
//! which is 500 by default.

#[expect(dead_code, reason = "the tests use more of it")]
#[path = "../admission/support.rs"]
mod support;

use std::{
    env,
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::ensure;
use futures::{StreamExt, TryStreamExt, future, stream};
use kube::{Client, Config};
use serde_json::{Value, json};
use support::*;
use witgate_test_guests::{bytes, path};
use witgate_tests::{Setup, TestCluster, User, wait, wait_up_to};

const REQUESTS: u32 = 4000;
const ROUNDS: u32 = 4;
const NOISY_CONNECTIONS: usize = 32;
const PATIENCE: Duration = Duration::from_secs(1800);

/// Keeps its connections open, as the API server does.
struct Webhook {
    client: Client,
    path: String,
}

impl Webhook {
    async fn new(cluster: &TestCluster) -> anyhow::Result<Self> {
        let mut config = Config::new(format!("https://{}", cluster.controller().address()).parse()?);
        (config.accept_invalid_certs, config.root_cert) = (true, Some(Vec::new()));
        let entries =
            cluster.admin().get("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", "witgate").await;
        let path = entries.unwrap_or_default()["webhooks"][0]["clientConfig"]["service"]["path"].take();
        Ok(Self { client: Client::try_from(config)?, path: serde_json::from_value(path)? })
    }

    /// The denial's message, which is empty for an allow.
    async fn ask(&self, review: &str) -> anyhow::Result<String> {
        let answer: Value = self.client.request(http::Request::post(&self.path).body(review.into())?).await?;
        Ok(answer["response"]["status"]["message"].as_str().unwrap_or_default().to_owned())
    }

    async fn allow(&self, review: &str) -> anyhow::Result<Duration> {
        let start = Instant::now();
        let message = self.ask(review).await?;
        ensure!(message.is_empty(), "{message}");
        Ok(start.elapsed())
    }
}

/// A request of 5 KB.
fn pod_review(namespace: &str, image: &str, labels: Value) -> String {
    let variables: Vec<_> =
        (0..26).map(|n| json!({"name": format!("SETTING_{n}"), "value": format!("value-of-setting-{n:08}")})).collect();
    let container = |name| json!({"name": name, "image": image, "env": variables, "resources": {"limits": {"cpu": "1", "memory": "1Gi"}}});
    let fields = json!({"metadata": {"namespace": namespace, "labels": labels}, "spec": {"containers": [container("app"), container("helper"), container("proxy")]}});
    admission_review(&with(pod("web", image), fields), namespace).to_string()
}

fn pinned_images() -> Value {
    object("WasmPolicy", "pinned", json!({"source": {"module": "pinned-images"}}))
}

/// The controller's CPU for a request with one uploaded policy, and for one that no policy matches.
async fn cpu_per_request(cluster: &TestCluster, webhook: &Webhook, tenant: &User) -> anyhow::Result<[Duration; 2]> {
    let reviews = [tenant.namespace(), "default"].map(|namespace| pod_review(namespace, "app:1", json!({})));
    println!("request size: {} bytes", reviews[0].len());
    let mut totals = [Duration::ZERO; 2];
    for _ in 0..ROUNDS {
        for (review, total) in reviews.iter().zip(&mut totals) {
            let before = cluster.controller().usage().cpu;
            for _ in 0..REQUESTS {
                webhook.allow(review).await?;
            }
            *total += cluster.controller().usage().cpu - before;
        }
    }
    Ok(totals.map(|total| total / (ROUNDS * REQUESTS)))
}

/// From the start of `witgate push` until the API server refuses by the new module, which nothing has compiled before.
async fn time_to_enforce(cluster: &TestCluster) -> Duration {
    let tenant = tenant_with(cluster, "pusher", "misbehave").await;
    let policy = json!({"source": {"module": "misbehave"}, "match": kinds("", "Pod")});
    enforce(cluster, &tenant, object("WasmPolicy", "swapped", policy)).await;
    let file = cluster.file("next.wasm", with_note(&bytes("pinned-images"), &rand::random::<[u8; 8]>()));
    let start = Instant::now();
    tenant.witgate(["push", "--name=misbehave", &file.to_string_lossy()]).await.success();
    wait("the new module", async || tenant.dry_run().create(pod("web", "app")).await.is_err()).await;
    start.elapsed()
}

/// Each tenant gets source and a module of its own, so that they share nothing.
async fn add_tenants(cluster: &TestCluster, count: usize) -> anyhow::Result<()> {
    let (admin, component) = (cluster.admin(), bytes("pinned-images"));
    let add = async |number: usize| {
        let name = format!("tenant-{number}");
        admin.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})).await?;
        let tenant = admin.within(&name);
        let module = upload(&tenant, "pinned-images", &with_note(&component, name.as_bytes())).await;
        cluster.ready(&module).await;
        let source = NO_BAD_LABEL.replace("package labels", &format!("package labels{number}"));
        tenant.create(with(rego("labels", &source), json!({"spec": {"match": kinds("", "Pod")}}))).await?;
        tenant.create(pinned_images()).await?;
        anyhow::Ok(())
    };
    stream::iter(0..count).map(add).buffer_unordered(4).try_collect::<()>().await?;
    let is_ready = |policy: &Value| policy["status"]["conditions"][0]["status"] == "True";
    let last = admin.within(&format!("tenant-{}", count - 1));
    wait_up_to(PATIENCE, "the last tenant", async || last.list(API, "WasmPolicy").await.iter().all(is_ready)).await;
    Ok(())
}

/// Has every tenant's two policies refuse one request and allow another.
async fn serve_all(webhook: &Webhook, count: usize) -> anyhow::Result<()> {
    let serve = async |number: usize| {
        let namespace = format!("tenant-{number}");
        let message = webhook.ask(&pod_review(&namespace, "app", json!({"bad": "label"}))).await?;
        ensure!(message.contains("[labels] label") && message.contains("is not pinned"), "{namespace}: {message}");
        webhook.allow(&pod_review(&namespace, "app:1", json!({}))).await.map(drop)
    };
    stream::iter(0..count).map(serve).buffer_unordered(4).try_collect().await
}

/// The latencies of a tenant that sends a request every few milliseconds.
async fn quiet_latencies(webhook: &Webhook) -> anyhow::Result<Vec<Duration>> {
    let review = pod_review("tenant-0", "app:1", json!({}));
    let mut latencies = Vec::new();
    for _ in 0..REQUESTS / ROUNDS {
        latencies.push(webhook.allow(&review).await?);
        tokio::time::sleep(Duration::from_millis(3)).await;
    }
    Ok(latencies)
}

/// The quiet tenant's 99th percentile alone, and beside a tenant whose requests all run to a time limit.
async fn quiet_p99(cluster: &TestCluster, webhook: &Webhook) -> anyhow::Result<[Duration; 2]> {
    let noisy = tenant_with(cluster, "noisy", "misbehave").await;
    enforce(cluster, &noisy, misbehaving("spin", json!({"mode": "spin"}))).await;
    let review = admission_review(&config_map("any", json!({})), noisy.namespace()).to_string();
    let spin = async |()| {
        let message = webhook.ask(&review).await?;
        ensure!(message.contains("-time limit"), "the noisy tenant got: {message}");
        Ok(())
    };
    let (mut alone, mut beside) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        alone.extend(quiet_latencies(webhook).await?);
        let flood = pin!(stream::repeat(()).map(spin).buffer_unordered(NOISY_CONNECTIONS).try_collect::<()>());
        match future::select(pin!(quiet_latencies(webhook)), flood).await {
            future::Either::Left((latencies, _)) => beside.extend(latencies?),
            future::Either::Right((ended, _)) => ended?,
        }
        // Its turn comes once the abandoned calls have ended.
        webhook.ask(&review).await?;
    }
    Ok([alone, beside].map(|mut latencies| {
        latencies.sort();
        latencies[latencies.len() * 99 / 100]
    }))
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let count: usize = env::var("TENANTS").map_or(Ok(500), |text| text.parse())?;
    let cluster = TestCluster::start(Setup::new()).await;
    let (controller, tenant) = (cluster.controller(), cluster.tenant("measured").await);
    tenant.witgate(["push", &path("pinned-images").to_string_lossy()]).await.success();
    enforce(&cluster, &tenant, pinned_images()).await;
    let webhook = Webhook::new(&cluster).await?;

    let [with_policy, without] = cpu_per_request(&cluster, &webhook, &tenant).await?;
    let added = with_policy.saturating_sub(without);
    println!("CPU a request: {without:.0?} with no policy, {with_policy:.0?} with one, so it adds {added:.0?}");
    let enforced = time_to_enforce(&cluster).await;
    println!("from the start of push until in force: {enforced:.2?}");

    add_tenants(&cluster, count).await?;
    let cpu = controller.usage().cpu;
    for _ in 0..ROUNDS {
        serve_all(&webhook, count).await?;
    }
    let (usage, requests) = (controller.usage(), 2 * ROUNDS * u32::try_from(count)?);
    println!(
        "{count} tenants served in turn: {} MiB, at most {} MiB; {:.0?} of CPU a request",
        usage.memory >> 20,
        usage.peak_memory >> 20,
        (usage.cpu - cpu) / requests
    );
    let [alone, beside] = quiet_p99(&cluster, &webhook).await?;
    let ratio = beside.div_duration_f64(alone);
    println!("a quiet tenant's p99: {alone:.2?} alone, {beside:.2?} beside a noisy one, so {ratio:.1} times");

    let start = Instant::now();
    controller.restart().await;
    let ready = start.elapsed();
    serve_all(&Webhook::new(&cluster).await?, count).await?;
    let peak = usage.peak_memory.max(controller.usage().peak_memory) >> 20;
    println!("a restart, with compiled code cached: ready in {ready:.1?}; at most {peak} MiB");

    ensure!(added < Duration::from_micros(100), "the target is under 100 µs of CPU for an uploaded policy");
    ensure!(enforced < Duration::from_secs(2), "the target is in force within 2 s of push");
    ensure!(peak < 512, "the target is under 512 MiB");
    ensure!(ratio <= 3.0, "the target is a p99 within 3 times its baseline");
    Ok(())
}
