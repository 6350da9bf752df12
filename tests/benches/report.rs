//! `witgate report -A` on many namespaces of violating Pods, beside `kubectl get` of the Reports that it reads.

use std::{ffi::OsStr, time::Duration};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use kube::api::{DynamicObject, PostParams};
use serde_json::{Value, json};
use witgate_tests::{Setup, TestCluster, User, items, text, wait_up_to, witgate_binary};

use crate::{
    kit::{Report, measure, setting},
    support::{enforce, kinds, object, pod, with, workload},
};

const CONNECTIONS: usize = 32;
const PATIENCE: Duration = Duration::from_secs(1800);
const TARGET: Duration = Duration::from_secs(3);
/// Short, so that several rounds pass while the cluster is watched at rest.
const INTERVAL: Duration = Duration::from_secs(3);
const UNPINNED: &str = r#"package pinned
violation[{"msg": sprintf("container %s is not pinned to a digest", [container.name])}] {
  container := input.review.object.spec.containers[_]
  not contains(container.image, "@")
}
"#;

pub(crate) async fn run(report: &mut Report) -> Result<()> {
    let namespaces = setting("NAMESPACES", 2000_usize);
    let each = setting("PODS", 20_000_usize).div_ceil(namespaces);
    let values = json!({"audit": {"interval": format!("{}s", INTERVAL.as_secs())}});
    let cluster = TestCluster::start(Setup::new().values(values)).await;
    let admin = cluster.admin();
    // No policy exists yet, so no webhook is called.
    let filled = stream::iter(0..namespaces).map(|number| fill(admin.within(&format!("team-{number}")), each));
    filled.buffer_unordered(CONNECTIONS).try_collect::<()>().await?;
    let spec = json!({"source": {"rego": UNPINNED}, "match": kinds("", "Pod"), "action": "dryrun"});
    let policy = enforce(&cluster, admin, object("ClusterWasmPolicy", "pinned", spec)).await;
    let pods = namespaces * each;
    let is_counted =
        async || admin.refresh(&policy).await.is_some_and(|now| now["status"]["audit"]["violations"] == pods);
    wait_up_to(PATIENCE, "the audit", is_counted).await;
    let is_complete = async || !admin.witgate(["report", "-A"]).await.success().contains("incomplete");
    wait_up_to(PATIENCE, "the Reports", is_complete).await;
    let log = cluster.audit().settled(INTERVAL).await;

    let command = |program: &OsStr, arguments: &[&str]| {
        let mut command = admin.command(program).into_std();
        command.args(arguments);
        measure::command(command, 0)
    };
    let (listing, _) = command("kubectl".as_ref(), &["get", "reports", "-A", "-o=json"])?;
    for format in ["table", "json", "html"] {
        let (cost, printed) = command(witgate_binary().as_os_str(), &["report", "-A", "-o", format])?;
        report.row(
            format_args!("report -A -o {format}, {pods} Pods in {namespaces} namespaces"),
            cost,
            "kubectl get reports",
            listing,
        );
        report.require(cost.time < TARGET, format_args!("-o {format}: the target is {TARGET:?}"));
        if format == "json" {
            let found: Value = printed.parse()?;
            ensure!(
                found["complete"] == true && found["total"]["violations"] == pods,
                "{} {}",
                found["gaps"],
                found["total"]
            );
            let is_whole = |row: &&Value| row["workload"]["kind"] == "Deployment" && row["objects"] == each;
            let deployments = items(&found["workloads"]).filter(is_whole).count();
            ensure!(
                deployments == namespaces && found["total"]["workloads"] == namespaces,
                "{deployments} Deployments"
            );
        }
    }
    log.settled(3 * INTERVAL).await;
    let requests = log.requests();
    report.require(requests.is_empty(), format_args!("at rest, the controller made requests: {:?}", requests.first()));
    Ok(())
}

/// A namespace with what a Deployment's controllers would make, which takes them much longer.
async fn fill(admin: User, pods: usize) -> Result<()> {
    let create = async |object: Value| {
        let api = admin.api(text(&object, "/apiVersion"), text(&object, "/kind")).await?;
        anyhow::Ok(api.create(&PostParams::default(), &serde_json::from_value::<DynamicObject>(object)?).await?)
    };
    let owned_by = |kind: &str, owner: &DynamicObject| {
        let (name, uid) = (&owner.metadata.name, &owner.metadata.uid);
        let reference = json!({"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": uid, "controller": true});
        json!({"metadata": {"ownerReferences": [reference]}})
    };
    create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": admin.namespace()}})).await?;
    // The controller manager makes only a few of these a second. If it was first, this one is refused.
    drop(create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}})).await);
    let deployment = create(workload("Deployment", "web", 0)).await?;
    let set = create(with(workload("ReplicaSet", "web-1", 0), owned_by("Deployment", &deployment))).await?;
    for number in 0..pods {
        create(with(pod(&format!("web-1-{number}"), "app:1"), owned_by("ReplicaSet", &set))).await?;
    }
    Ok(())
}
