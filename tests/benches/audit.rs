//! Audit of stored Pods, from the controller's start until every Report is written, beside OPA's server on such Pods.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use kube::api::PostParams;
use serde_json::{Value, json};
use witgate_tests::{Setup, TestCluster, items, metric_in, text, wait_up_to};

use crate::{
    kit::{Cost, Engine, Link, Policies, Report, Shape, Verdict, setting},
    webhook::install,
};

const NAMESPACES: usize = 50;
const CONNECTIONS: usize = 16;
/// Stored Pods that OPA judges too.
const SAMPLE: usize = 300;
const PATIENCE: Duration = Duration::from_secs(1800);

pub(crate) async fn run(report: &mut Report) -> Result<()> {
    let count = setting("PODS", 20_000);
    let policies = Policies::all()?.pop().context("there are no policies")?;
    let cluster = TestCluster::start(Setup::new().values(json!({"audit": {"interval": "1h"}}))).await;
    // They act in audit alone, so that they keep no Pod out.
    let actions = json!([{"action": "deny", "enforcementPoints": [{"name": "audit.gatekeeper.sh"}]}]);
    let scoped =
        policies.clone().with_specs(|_| json!({"enforcementAction": "scoped", "scopedEnforcementActions": actions}));
    install(&cluster, &scoped.documents(Engine::Rego)).await?;
    let mut namespaces = Vec::new();
    for _ in 0..NAMESPACES {
        namespaces.push(cluster.namespace("team").await);
    }
    cluster.controller().stop().await;

    let (idle, _) = audit(&cluster, &namespaces, 0).await?;
    let (mut pods, mut costs) = (policies.pods(Shape::Usual).zip(namespaces.iter().cycle()), Vec::new());
    for (stored, size) in [(0, count / 10), (count / 10, count)] {
        let created = stream::iter(pods.by_ref().take(size - stored)).map(|(pod, home)| create(&cluster, home, pod));
        let keep_some = async |mut sample: Vec<Value>, pod| {
            if sample.len() < SAMPLE {
                sample.push(pod);
            }
            Ok(sample)
        };
        let sample = created.buffer_unordered(CONNECTIONS).try_fold(Vec::new(), keep_some).await?;
        let (each, expected) = policies.ask_opa(&sample, Link::PLAIN).await?;
        let (cost, results) = audit(&cluster, &namespaces, size).await?;
        for (pod, verdict) in sample.iter().zip(expected) {
            let found = results.get(text(pod, "/metadata/name")).cloned().unwrap_or_default();
            ensure!(
                Verdict::of(found.iter().map(String::as_str)) == verdict,
                "audit says {found:#?}, and OPA {verdict:#?}"
            );
        }
        let cost = Cost { cpu: cost.cpu.saturating_sub(idle.cpu), ..cost };
        let opa_cost = Cost { cpu: each.cpu.mul_f64(size as f64), peak: each.peak, ..Cost::default() };
        let ratio = report.row(format_args!("Rego, {}, {size} Pods", policies.name), cost, "OPA's server", opa_cost);
        report.require(ratio >= 6.0, format_args!("{size} Pods: the target is 6 times less CPU than OPA"));
        costs.push(cost);
    }
    report.note(format_args!(
        "With no Pods: {:.2?} of CPU, which the rows leave out, and {} MiB.",
        idle.cpu,
        idle.peak >> 20
    ));
    report.tenfold("audit", costs[0], costs[1]);
    let peak = costs[1].peak;
    report.require(
        peak <= 2 * costs[0].peak && peak < 140 << 20,
        "the targets are twice the memory at most, and 140 MiB",
    );
    Ok(())
}

/// Gives the Pod as it is stored.
async fn create(cluster: &TestCluster, namespace: &str, mut pod: Value) -> Result<Value> {
    pod["metadata"]["namespace"] = json!(namespace);
    let pods = cluster.admin().within(namespace).api("v1", "Pod").await?;
    let mut stored = pods.create(&PostParams::default(), &serde_json::from_value(pod)?).await?;
    stored.metadata.managed_fields = None;
    Ok(json!(stored))
}

async fn metric(cluster: &TestCluster, name: &str) -> Option<usize> {
    let all = cluster.controller().get("/metrics").await.ok()?;
    metric_in(&all, name).map(|value| value as usize)
}

/// The cost of a new controller's first audit, and its results by the name of their Pod.
async fn audit(
    cluster: &TestCluster,
    namespaces: &[String],
    pods: usize,
) -> Result<(Cost, HashMap<String, Vec<String>>)> {
    cluster.admin().kubectl(["delete", "--raw", "/apis/openreports.io/v1alpha1/clusterreports"]).await.success();
    for namespace in namespaces {
        let reports = cluster.admin().within(namespace).api("openreports.io/v1alpha1", "Report").await?;
        reports.delete_collection(&Default::default(), &Default::default()).await?;
    }
    let start = Instant::now();
    cluster.controller().start().await;
    wait_up_to(PATIENCE, "the audit", async || metric(cluster, "witgate_audit_objects").await == Some(pods)).await;
    let time = start.elapsed();
    cluster.audit().settled(Duration::from_secs(5)).await;
    let (usage, mut lines) = (cluster.controller().usage(), HashMap::<_, Vec<_>>::new());
    for namespace in namespaces {
        let reports = cluster.admin().within(namespace).list("openreports.io/v1alpha1", "Report").await;
        for result in reports.iter().flat_map(|report| items(&report["results"])) {
            let line = format!("[{}] {}", text(result, "/policy"), text(result, "/message"));
            lines.entry(text(result, "/resources/0/name").to_owned()).or_default().push(line);
        }
    }
    let found = metric(cluster, r#"witgate_audit_results{result="fail"}"#).await;
    let reported = lines.values().map(Vec::len).sum();
    ensure!(found == Some(reported) && (reported > 0) == (pods > 0), "{found:?} violations, but {reported} results");
    cluster.controller().stop().await;
    Ok((Cost { cpu: usage.cpu, time, peak: usage.peak_memory, ..Cost::default() }, lines))
}
