//! Audit, and the CEL forms of gatekeeper-library's Pod policies, beside `opa run --server` on the same Pods.
//!
//! `WITGATE_TOOLS` is the folder of `workload.py` and `admission-race`. `PODS` lists the rising numbers of Pods to audit,
//! and is `5000,50000` by default. `REQUESTS` is how many each server answers, and is 2,000 by default.

use std::{
    env,
    net::TcpListener,
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use kube::{Client, Config, api::PostParams};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
};
use witgate_tests::{Setup, TestCluster, Usage, items, run, text, wait, wait_up_to, witgate_binary};

const NAMESPACES: usize = 50;
const CONNECTIONS: usize = 16;
const PATIENCE: Duration = Duration::from_secs(1800);

/// Prints each item of an expression over the module `workload` as a line of JSON.
fn workload(tools: &Path, items: &str) -> Command {
    let script =
        format!("import json, random, workload\nrng = random.Random(1)\nfor one in {items}: print(json.dumps(one))");
    let mut python = Command::new("python3");
    python.args(["-B", "-c", &script]).env("PYTHONPATH", tools).kill_on_drop(true);
    python
}

async fn generate(tools: &Path, items: &str) -> Vec<String> {
    run(&mut workload(tools, items)).await.success().lines().map(str::to_owned).collect()
}

async fn opa_cpu(tools: &Path, requests: u32) -> Result<Duration> {
    let mut race = Command::new("python3");
    race.arg("-B").arg(tools.join("admission-race")).arg(witgate_binary()).arg(format!("--requests={requests}"));
    let printed = run(&mut race).await.success();
    print!("{printed}");
    let figure = printed.lines().find_map(|line| line.strip_prefix("opa")?.split_whitespace().next());
    Ok(Duration::from_micros(figure.context("the race names no time for OPA")?.parse()?))
}

async fn cel_cpu(tools: &Path, requests: u32) -> Result<Duration> {
    let policies = generate(tools, "(doc for pair in workload.pod_policies(keep_cel=True) for doc in pair)").await;
    let reviews =
        generate(tools, &format!("(workload.review(rng, workload.pod(rng)) for _ in range({requests}))")).await;
    let file = tempfile::Builder::new().suffix(".yaml").tempfile()?;
    std::fs::write(&file, policies.join("\n---\n"))?;
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let mut serve = Command::new(witgate_binary());
    serve.args(["serve", "--plain-http", &format!("--listen={address}"), "-f"]).arg(file.path());
    let server = serve.kill_on_drop(true).spawn()?;
    let process = server.id().context("the server has ended")?;
    let client = Client::try_from(Config::new(format!("http://{address}").parse()?))?;
    wait("the server", async || {
        anyhow::Ok(client.request_text(http::Request::get("/readyz").body(Vec::new())?).await?)
    })
    .await;

    let (warm_up, mut before, mut denied) = (requests / 10, Duration::ZERO, 0);
    for (number, review) in (0..).zip(reviews) {
        if number == warm_up {
            before = Usage::of(process).cpu;
        }
        let request = http::Request::post("/validate").header("content-type", "application/json");
        let answer: Value = client.request(request.body(review.into_bytes())?).await?;
        denied += u32::from(answer["response"]["allowed"] == false);
    }
    ensure!(0 < denied && denied < requests, "some Pods should be denied and some not, but {denied} were");
    let in_cel = policies.iter().filter(|policy| policy.contains("K8sNativeValidation")).count();
    println!("{in_cel} of {} policies have CEL; {denied} of {requests} requests denied", policies.len() / 2);
    Ok((Usage::of(process).cpu - before) / (requests - warm_up))
}

/// They act in audit alone, so that they keep no Pod out.
async fn apply_policies(cluster: &TestCluster, tools: &Path) -> Result<()> {
    let mut stored = Vec::new();
    for part in 0..2 {
        for line in generate(tools, &format!("(pair[{part}] for pair in workload.pod_policies())")).await {
            let mut object: Value = line.parse()?;
            if part == 1 {
                object["spec"]["enforcementAction"] = json!("scoped");
                object["spec"]["scopedEnforcementActions"] =
                    json!([{"action": "deny", "enforcementPoints": [{"name": "audit.gatekeeper.sh"}]}]);
            }
            wait("its kind", async || cluster.admin().api(text(&object, "/apiVersion"), text(&object, "/kind")).await)
                .await;
            stored.push(cluster.admin().apply(object).await?);
        }
        for object in stored.drain(..) {
            cluster.ready(&object).await;
        }
    }
    Ok(())
}

/// Says whether it was stored. Some of the workload's faults make a Pod invalid.
async fn create_pod(cluster: &TestCluster, namespace: &str, line: String) -> Result<bool> {
    let mut pod: Value = line.parse()?;
    (pod["metadata"]["namespace"], pod["spec"]["serviceAccountName"]) = (json!(namespace), json!("default"));
    let pods = cluster.admin().within(namespace).api("v1", "Pod").await?;
    match pods.create(&PostParams::default(), &serde_json::from_value(pod)?).await {
        Err(kube::Error::Api(status)) if status.code == 422 => Ok(false),
        answer => Ok(answer.map(|_| true)?),
    }
}

async fn metric(cluster: &TestCluster, name: &str) -> Option<usize> {
    let all = cluster.controller().get("/metrics").await.ok()?;
    all.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
}

/// What a controller uses from its start until it has audited all Pods and written every Report.
async fn audit(cluster: &TestCluster, namespaces: &[String], pods: usize) -> Result<Usage> {
    cluster.admin().kubectl(["delete", "--raw", "/apis/openreports.io/v1alpha1/clusterreports"]).await.success();
    for namespace in namespaces {
        let reports = cluster.admin().within(namespace).api("openreports.io/v1alpha1", "Report").await?;
        reports.delete_collection(&Default::default(), &Default::default()).await?;
    }
    let start = Instant::now();
    cluster.controller().start().await;
    wait_up_to(PATIENCE, "the audit", async || metric(cluster, "witgate_audit_objects").await == Some(pods)).await;
    let took = start.elapsed();
    cluster.audit().settled(Duration::from_secs(5)).await;
    let (usage, mut reported) = (cluster.controller().usage(), 0);
    for namespace in namespaces {
        let reports = cluster.admin().within(namespace).list("openreports.io/v1alpha1", "Report").await;
        reported += reports.iter().flat_map(|report| items(&report["results"])).count();
    }
    let (cpu, peak) = (usage.cpu, usage.peak_memory >> 20);
    println!("{pods} Pods: {reported} violations, {took:.1?} from the start, {cpu:.2?} of CPU, peak {peak} MiB");
    let found = metric(cluster, r#"witgate_audit_results{result="fail"}"#).await;
    ensure!(found == Some(reported) && (reported > 0) == (pods > 0), "{found:?} violations, but {reported} results");
    cluster.controller().stop().await;
    Ok(usage)
}

/// The usage with no Pods, and then with each of `sizes`.
async fn audits(tools: &Path, sizes: &[usize]) -> Result<Vec<Usage>> {
    let cluster = TestCluster::start(Setup::new().values(json!({"audit": {"interval": "1h"}}))).await;
    apply_policies(&cluster, tools).await?;
    let mut namespaces = Vec::new();
    for _ in 0..NAMESPACES {
        namespaces.push(cluster.namespace("team").await);
    }
    cluster.controller().stop().await;
    let mut generator = workload(tools, "iter(lambda: workload.pod(rng), None)").stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(generator.stdout.take().context("no output")?).lines();
    let (mut usages, mut stored) = (vec![audit(&cluster, &namespaces, 0).await?], 0);
    for &size in sizes {
        while stored < size {
            let mut batch = Vec::new();
            for namespace in namespaces.iter().cycle().take((size - stored).min(10 * NAMESPACES)) {
                batch.push(create_pod(&cluster, namespace, lines.next_line().await?.context("no more Pods")?));
            }
            let created: Vec<bool> = stream::iter(batch).buffer_unordered(CONNECTIONS).try_collect().await?;
            ensure!(created.len() < NAMESPACES || created.contains(&true), "the API server refuses every Pod");
            stored += created.into_iter().filter(|is_stored| *is_stored).count();
        }
        usages.push(audit(&cluster, &namespaces, size).await?);
    }
    Ok(usages)
}

#[tokio::main]
async fn main() -> Result<()> {
    let tools = PathBuf::from(env::var_os("WITGATE_TOOLS").context("set WITGATE_TOOLS to the folder of workload.py")?);
    let sizes = env::var("PODS").unwrap_or_else(|_| "5000,50000".to_owned());
    let sizes = sizes.split(',').map(str::parse).collect::<Result<Vec<usize>, _>>()?;
    let requests: u32 = env::var("REQUESTS").map_or(Ok(2000), |text| text.parse())?;
    ensure!(
        sizes.is_sorted() && sizes[0] > 0 && requests >= 100,
        "PODS must rise from above 0, and REQUESTS be 100 or more"
    );

    let (opa, cel) = (opa_cpu(&tools, requests).await?, cel_cpu(&tools, requests).await?);
    println!("CEL forms: {cel:.2?} a request, {:.1}x less than OPA's {opa:.2?}", opa.div_duration_f64(cel));
    let usages = audits(&tools, &sizes).await?;
    let per_pod = usages[1].cpu.saturating_sub(usages[0].cpu) / u32::try_from(sizes[0])?;
    println!("audit: {per_pod:.2?} a Pod beyond starting, {:.1}x less than OPA", opa.div_duration_f64(per_pod));
    let (first, last) = (usages[1].peak_memory, usages[sizes.len()].peak_memory);
    ensure!(
        4 * cel <= opa && 6 * per_pod <= opa,
        "the targets are a quarter of OPA's CPU for CEL, and a sixth for audit"
    );
    ensure!(last <= 2 * first && last < 140 << 20, "the targets are twice the first size's memory, and 140 MiB");
    Ok(())
}
