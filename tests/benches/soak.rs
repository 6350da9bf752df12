//! Two replicas under steady admissions while namespaces and policies churn. Memory must end flat, with every generated
//! object in place.
//!
//! It takes ten minutes, or `SOAK_SECONDS`.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use witgate_tests::{Setup, TestCluster, User, wait};

use crate::kit::{Report, setting};

const LIVE_NAMESPACES: usize = 20;
const ROUND: Duration = Duration::from_secs(1);
const PAIRS_PER_ROUND: usize = 10;
/// From the second quarter to the last: a tenth, or this much for allocator noise.
const TOLERATED_GROWTH: u64 = 8 << 20;

const TEMPLATE: &str = r#"
apiVersion: witgate.dev/v1alpha1
kind: ClusterWasmTemplate
metadata: {name: soak}
spec:
  forEach: {labelSelector: {matchLabels: {soak: "true"}}}
  source:
    jinja: |
      {apiVersion: v1, kind: ResourceQuota, metadata: {name: kept}, spec: {hard: {cpu: 0.5}}}
      ---
      {apiVersion: v1, kind: ServiceAccount, metadata: {name: kept}}
"#;

/// Each round's source differs, so nothing that was loaded can be used again.
fn policy(kind: &str, round: usize) -> Value {
    let rego = format!(
        "package soak\nviolation contains {{\"msg\": \"bad in round {round}\"}} if input.review.object.data.bad"
    );
    json!({
        "apiVersion": "witgate.dev/v1alpha1",
        "kind": kind,
        "metadata": {"name": "soak"},
        "spec": {"source": {"rego": rego}, "match": {"kinds": [{"apiGroups": [""], "kinds": ["ConfigMap"]}]}},
    })
}

async fn submit_good_and_bad(user: &User) {
    let object =
        |key: &str| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": key}, "data": {key: ""}});
    let user = user.dry_run();
    let (good, bad) = tokio::join!(user.create(object("good")), user.create(object("bad")));
    good.expect("a good object is admitted");
    let refusal = bad.expect_err("a bad object is refused");
    assert!(refusal.message.contains("bad in round"), "{refusal}");
}

pub(crate) async fn run(report: &mut Report) -> anyhow::Result<()> {
    let seconds = setting("SOAK_SECONDS", 600);
    let cluster = TestCluster::start(Setup::new().replicas(2)).await;
    let admin = cluster.admin();
    cluster.ready(&admin.apply(policy("ClusterWasmPolicy", 0)).await.expect("a valid policy")).await;
    let template = admin.apply(TEMPLATE).await.expect("a valid template");

    let (mut live, mut memory) = (VecDeque::new(), [Vec::new(), Vec::new()]);
    let (start, mut round) = (Instant::now(), 0);
    while start.elapsed().as_secs() < seconds {
        round += 1;
        let end_of_round = tokio::time::sleep(ROUND);
        let name = cluster.namespace("soak").await;
        let label = json!({"metadata": {"labels": {"soak": "true"}}});
        admin.patch("v1", "Namespace", &name, label).await.expect("the namespace exists");
        admin.within(&name).apply(policy("WasmPolicy", round)).await.expect("a valid policy");
        admin.apply(policy("ClusterWasmPolicy", round)).await.expect("a valid policy");
        live.push_back(admin.within(&name));
        if live.len() > LIVE_NAMESPACES {
            let oldest = live.pop_front().expect("there are several");
            admin.delete("v1", "Namespace", oldest.namespace()).await.expect("the namespace exists");
        }
        for user in live.iter().cycle().skip(round).take(PAIRS_PER_ROUND) {
            submit_good_and_bad(user).await;
        }
        cluster.replicas().zip(&mut memory).for_each(|(replica, samples)| samples.push(replica.usage().memory));
        end_of_round.await;
    }

    cluster.ready(&template).await;
    for user in &live {
        for kind in ["ResourceQuota", "ServiceAccount"] {
            wait("a generated object", async || user.get("v1", kind, "kept").await).await;
        }
    }
    report.note(format_args!(
        "{round} namespaces, {} policy changes, {} admissions.",
        2 * round,
        2 * round * PAIRS_PER_ROUND
    ));
    for (replica, samples) in cluster.replicas().zip(memory) {
        let quarters = [0, 1, 2, 3].map(|quarter| median(&samples[quarter * round / 4..(quarter + 1) * round / 4]));
        let usage = replica.usage();
        report.note(format_args!(
            "{}: MiB by quarter {:?}, CPU {:.1?}.",
            replica.name(),
            quarters.map(|bytes| bytes >> 20),
            usage.cpu
        ));
        let [_, second, _, last] = quarters;
        report.require(last <= second + TOLERATED_GROWTH.max(second / 10), "memory keeps growing");
    }
    Ok(())
}

fn median(samples: &[u64]) -> u64 {
    let mut sorted = samples.to_vec();
    sorted.sort_unstable();
    sorted[sorted.len() / 2]
}
