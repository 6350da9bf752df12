//! `unique-ingress-hosts` behind the real API server, with two replicas.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use serde_json::json;
use witgate_tests::{Setup, TestCluster, User, wait};

use crate::{
    kit::{Cost, Report, setting},
    support::*,
    templates::apply_all,
};

const NEW_HOSTS: usize = 300;

pub(crate) async fn run(report: &mut Report) -> Result<()> {
    let (count, pairs) = (setting("INGRESSES", 5000), setting("PAIRS", 500));
    let cluster = TestCluster::start(Setup::new().replicas(2).values(json!({"audit": {"interval": "0s"}}))).await;
    let (first, second) = (cluster.tenant("first").await, cluster.tenant("second").await);
    let without = new_hosts(&cluster, &first, "without").await?;
    let stock = |number| {
        (second.namespace().to_owned(), ingress(&format!("stock-{number}"), &format!("stock-{number}.apps.test")))
    };
    apply_all(cluster.admin(), (0..count / 10).map(stock)).await?;
    unique_hosts(&cluster).await;
    let among_few = new_hosts(&cluster, &first, "few").await?;
    report.row(format_args!("A new host among {} Ingresses", count / 10), among_few, "no policy", without);

    let start = Instant::now();
    apply_all(cluster.admin(), (count / 10..count).map(stock)).await?;
    report.note(format_args!(
        "16 clients create {:.0} Ingresses a second.",
        (count - count / 10) as f64 / start.elapsed().as_secs_f64()
    ));
    let among_many = new_hosts(&cluster, &first, "many").await?;
    report.row(format_args!("A new host among {count}"), among_many, format_args!("among {}", count / 10), among_few);
    report.flat("A new host", among_few, among_many);

    let padding = json!({"metadata": {"annotations": {"padding": "x".repeat(250_000)}}});
    for number in 0..68 {
        second
            .create(with(ingress(&format!("huge-{number}"), &format!("huge-{number}.test")), padding.clone()))
            .await?;
    }
    let beside_huge = new_hosts(&cluster, &first, "beside").await?;
    report.row("The same beside 68 Ingresses of 250 KB", beside_huge, "without those", among_many);
    report.flat("A new host beside large Ingresses", among_many, beside_huge);

    let holder = cluster.lease_holder().await.context("no lease holder")?;
    let finished = Cell::new(0);
    let races = stream::iter(0..pairs).map(|number| race([&first, &second], number)).buffered(4);
    let winners = races.inspect(|_| finished.set(finished.get() + 1)).collect::<Vec<_>>();
    let fail_over = async {
        wait("a third of the races", async || finished.get() >= pairs / 3).await;
        holder.kill();
        let start = Instant::now();
        holder.start().await;
        start.elapsed()
    };
    let (winners, restart) = tokio::join!(winners, fail_over);
    let exact = winners.iter().filter(|count| **count == 1).count();
    report.note(format_args!("Exactly one request passes in {exact} of {pairs} races, while the lease holder is killed. It is ready again after {restart:.1?}."));
    report.require(exact == pairs, "the target is exactly one winner of each race");
    drop(cluster);
    audit(report, count).await
}

/// From the policy's creation until the Report shows the one pair that clashes.
async fn audit(report: &mut Report, count: usize) -> Result<()> {
    let cluster = TestCluster::start(Setup::new()).await;
    let (admin, mut costs) = (cluster.admin(), Vec::new());
    let is_reported =
        async || json!(admin.list("openreports.io/v1alpha1", "Report").await).to_string().contains("clashes");
    admin.create(ingress("twin", "stock-0.apps.test")).await?;
    // The first round only compiles the module.
    for numbers in [0..1, 1..count / 10, count / 10..count] {
        let stock =
            |number| ("default".to_owned(), ingress(&format!("stock-{number}"), &format!("stock-{number}.apps.test")));
        apply_all(admin, numbers.map(stock)).await?;
        let (before, start) = (cluster.controller().usage().cpu, Instant::now());
        unique_hosts(&cluster).await;
        wait("the clash to be reported", is_reported).await;
        let usage = cluster.controller().usage();
        costs.push(Cost { cpu: usage.cpu - before, time: start.elapsed(), peak: usage.peak_memory, ..Cost::default() });
        admin.delete(API, "ClusterWasmPolicy", "unique-ingress-hosts").await?;
        wait("the Report to go", async || !is_reported().await).await;
    }
    report.row(format_args!("Loading the policy and auditing {count} Ingresses"), costs[2], count / 10, costs[1]);
    report.tenfold("audit", costs[1], costs[2]);
    Ok(())
}

/// The CPU is that of the replicas and the API server together. The Ingresses are deleted again.
async fn new_hosts(cluster: &TestCluster, tenant: &User, prefix: &str) -> Result<Cost> {
    let cpu =
        || cluster.replicas().map(|replica| replica.usage().cpu).sum::<Duration>() + cluster.api_server_usage().cpu;
    let (before, mut times) = (cpu(), Vec::new());
    for number in 0..NEW_HOSTS {
        let start = Instant::now();
        tenant.create(ingress(&format!("{prefix}-{number}"), &format!("{prefix}-{number}.apps.test"))).await?;
        times.push(start.elapsed());
    }
    let cost = Cost::of_samples(times, cpu() - before, cluster.controller().usage().peak_memory);
    tenant
        .api("networking.k8s.io/v1", "Ingress")
        .await?
        .delete_collection(&Default::default(), &Default::default())
        .await?;
    Ok(cost)
}
