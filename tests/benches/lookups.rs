//! What lookups cost in a cluster: for a policy on each request, and for templates after each change.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use serde_json::{Value, json};
use witgate_tests::{Audit, Setup, TestCluster, documents, metric_in, repository, wait, wait_up_to};

use crate::{
    kit::{Cost, Endpoint, Policies, Report, Shape, measure, setting},
    support::*,
    templates::{apply_all, create_namespaces},
};

const PATIENCE: Duration = Duration::from_secs(900);
/// Each policy checks a Pod against the same value, which it has from its source or from a lookup.
const VALUES: [(&str, &str); 3] = [
    ("no lookup", r#"{"data": {"team": "forbidden"}}"#),
    ("a lookup by name", r#"witgate.get({"apiVersion": "v1", "kind": "ConfigMap", "name": "stock-7"})"#),
    ("a lookup by label", r#"witgate.list({"apiVersion": "v1", "kind": "ConfigMap", "labelSelector": "number=7"})[0]"#),
];
const SHARED: &str = r#"
apiVersion: v1
kind: ServiceAccount
metadata:
  name: output
  annotations: {seen: "{{ lookup("v1", "ConfigMap", selector={"shared": "yes"})[0].data.text }}"}
"#;

pub(crate) async fn run(report: &mut Report) -> Result<()> {
    let cluster = TestCluster::start(Setup::new().values(json!({"audit": {"interval": "0s"}}))).await;
    let counters = Counters { token: cluster.scraper_token().await, cluster: &cluster };
    policies(report, &cluster).await?;
    shared_object(report, &counters).await?;
    budgets(report, &counters).await
}

async fn policies(report: &mut Report, cluster: &TestCluster) -> Result<()> {
    let (admin, count) = (cluster.admin(), setting("OBJECTS", 10_000));
    let endpoint = Endpoint::of_controller(cluster, "cluster-deny").await?;
    let pod = Policies::own().pods(Shape::Usual).next().unwrap_or_default();
    let review: Bytes =
        admission_review(&with(pod, json!({"metadata": {"namespace": "default"}})), "default").to_string().into();
    let stock = |number: usize| {
        let object = config_map(&format!("stock-{number}"), json!({"number": number.to_string()}));
        ("default".to_owned(), with(object, json!({"data": {"team": "forbidden"}})))
    };
    let mut among_few = Vec::new();
    for numbers in [0..count / 10, count / 10..count] {
        let (stored, mut costs) = (numbers.end, Vec::new());
        apply_all(admin, numbers.map(stock)).await?;
        for (job, value) in VALUES {
            let source = format!(
                "package team\nviolation contains {{\"msg\": \"no\"}} if {{\n  settings := {value}\n  input.review.object.metadata.labels.team == settings.data.team\n}}"
            );
            let spec = json!({"source": {"rego": source}, "match": kinds("", "Pod")});
            enforce(cluster, admin, object("ClusterWasmPolicy", "team", spec)).await;
            let ask = async |review: &Bytes| {
                let verdict = endpoint.verdict(review).await?;
                ensure!(!verdict.denies(), "{verdict:?}");
                Ok(())
            };
            wait("the watch to answer", async || {
                let audit = cluster.audit();
                for _ in 0..20 {
                    ask(&review).await.expect("an answer");
                }
                reads(&audit, "configmaps") == 0
            })
            .await;
            let audit = cluster.audit();
            let (cost, _) =
                measure::requests(|| cluster.controller().usage(), 1, &vec![review.clone(); 2000], ask).await?;
            report.require(reads(&audit, "configmaps") == 0, format_args!("{job}: the target is no request"));
            costs.push(cost);
            if costs.len() > 1 {
                let ratio = report.row(format_args!("Rego with {job}, {stored} objects"), cost, VALUES[0].0, costs[0]);
                report.require(ratio > 0.5, format_args!("{job}: the target is under twice the cost without it"));
            }
        }
        for ((few, many), (job, _)) in among_few.iter().zip(&costs).zip(VALUES) {
            report.flat(job, *few, *many);
        }
        among_few = costs;
    }
    Ok(admin.delete(API, "ClusterWasmPolicy", "team").await?)
}

fn reads(audit: &Audit, resource: &str) -> usize {
    audit.requests().iter().filter(|request| request.resource == resource && !request.is_write()).count()
}

struct Counters<'a> {
    cluster: &'a TestCluster,
    token: String,
}

impl Counters<'_> {
    async fn renders(&self) -> Result<usize> {
        let metrics = self.cluster.controller().scrape(&self.token).await?;
        Ok(metric_in(&metrics, "witgate_guest_calls_total").context("no call is counted")? as usize)
    }

    /// What `change` leads to: the controller's cost, its renders, and its reads of `resource`.
    async fn after(&self, resource: &str, change: impl Future<Output = Result<()>>) -> Result<(Cost, usize, usize)> {
        let audit = self.cluster.audit().settled(Duration::from_secs(2)).await;
        let (renders, cpu) = (self.renders().await?, self.cluster.controller().usage().cpu);
        change.await?;
        audit.settled(Duration::from_secs(2)).await;
        let cost = Cost { cpu: self.cluster.controller().usage().cpu - cpu, ..Cost::default() };
        Ok((cost, self.renders().await? - renders, reads(&audit, resource)))
    }

    async fn in_place(&self, template: &Value) -> Result<Duration> {
        let (admin, start) = (self.cluster.admin(), Instant::now());
        admin.apply(template).await?;
        let is_ready = |stored: Value| stored["status"]["conditions"][0]["status"] == "True";
        wait_up_to(PATIENCE, "the template", async || admin.refresh(template).await.is_some_and(is_ready)).await;
        Ok(start.elapsed())
    }
}

async fn shared_object(report: &mut Report, counters: &Counters<'_>) -> Result<()> {
    let (admin, count) = (counters.cluster.admin(), setting("NAMESPACES", 2000));
    let settings = |name, labels, text: &str| with(config_map(name, labels), json!({"data": {"text": text}}));
    admin.apply(settings("shared", json!({"shared": "yes"}), "first")).await?;
    create_namespaces(admin, "readers", count).await?;
    let spec =
        json!({"forEach": {"labelSelector": {"matchLabels": {"group": "readers"}}}, "source": {"jinja": SHARED}});
    counters.in_place(&object("ClusterWasmTemplate", "readers", spec)).await?;

    let edit_unrelated = async {
        for round in 0..100 {
            admin.apply(settings("unrelated", json!({}), &round.to_string())).await?;
        }
        Ok(())
    };
    let (_, renders, lists) = counters.after("configmaps", edit_unrelated).await?;
    report.note(format_args!("100 unrelated edits beside {count} subjects: {renders} renders and {lists} reads."));
    report.require(renders + lists == 0, "the target is no render and no read for an unrelated edit");

    let edit = async { Ok(admin.apply(settings("shared", json!({"shared": "yes"}), "second")).await.map(drop)?) };
    let (cost, renders, lists) = counters.after("configmaps", edit).await?;
    report.note(format_args!("An edit that all read: {renders} renders, {lists} reads, {:.1?} of CPU.", cost.cpu));
    report.require(renders == count && lists <= 1, "the target is one render for each subject, and at most one read");
    Ok(())
}

async fn budgets(report: &mut Report, counters: &Counters<'_>) -> Result<()> {
    let (admin, count) = (counters.cluster.admin(), setting("NAMESPACES", 2000));
    let deployment = |number| ("default".to_owned(), workload("Deployment", &format!("app-{number}"), 2));
    apply_all(admin, (0..count).map(deployment)).await?;
    let shipped = documents(&std::fs::read_to_string(repository().join("policies/disruption-budget/template.yaml"))?);
    admin.apply(&shipped[0]).await?;
    let took = counters.in_place(&shipped[1]).await?;

    let change = async {
        let patch = r#"--patch={"status": {"disruptionsAllowed": 1}}"#;
        admin
            .kubectl(["patch", "pdb", "app-7-deployment", "--subresource=status", "--type=merge", patch])
            .await
            .success();
        Ok(())
    };
    let (_, renders, lists) = counters.after("poddisruptionbudgets", change).await?;
    report.note(format_args!(
        "Budgets for {count} Deployments of one namespace are in place after {took:.0?}. One budget's new status: {renders} renders and {lists} reads."
    ));
    report
        .require(renders <= 1 && lists <= 1, "the target is that a budget's status concerns its own Deployment alone");
    Ok(())
}
