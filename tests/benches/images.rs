//! What `signed-images` adds to a Pod's admission once its image's signature is in the cache.

use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use serde_json::{Value, json};
use witgate_tests::{Access, Registry, Setup, TestCluster};

use crate::{
    kit::{Cost, Endpoint, Policies, Report, Shape, measure},
    support::*,
};

const TARGET: Duration = Duration::from_millis(1);
const REQUESTS: usize = 2000;

pub(crate) async fn run(report: &mut Report) -> Result<()> {
    let registry = Registry::start(Access::Password).await;
    let (key, signed) = (registry.key_pair("own").await, registry.push_image("app:1").await);
    registry.cosign("sign", "own", &signed).await;
    let allowed = json!([{"prefix": registry.host(), "ca": registry.ca()}]);
    let values = json!({"audit": {"interval": "0s"}, "imageRegistries": allowed});
    let cluster = TestCluster::start(Setup::new().values(values)).await;
    let secret = json!({
        "apiVersion": "v1", "kind": "Secret", "metadata": {"name": "pull"}, "type": "kubernetes.io/dockerconfigjson",
        "stringData": {".dockerconfigjson": registry.docker_config(Registry::PASSWORD).to_string()},
    });
    cluster.admin().apply(secret).await?;

    let mut costs = Vec::new();
    // First the same policy with no image to check, so that both calls are made on both sides.
    for excluded in [json!(["*"]), json!([])] {
        let parameters = json!({"publicKeys": [key], "excludedImages": excluded});
        let spec = json!({"source": {"library": "signed-images"}, "parameters": parameters});
        enforce(&cluster, cluster.admin(), object("ClusterWasmPolicy", "signed", spec)).await;
        costs.push(admission(&cluster, &signed, excluded == json!([])).await?);
    }
    let (baseline, cost) = (costs[0], costs[1]);
    report.row("A private image that is verified and pinned, both webhooks", cost, "no image to check", baseline);
    let added = cost.time.saturating_sub(baseline.time);
    report.note(format_args!("A cached verification adds {added:.0?} to a Pod's admission."));
    report.require(added < TARGET, "the target is that a cached verification adds under 1 ms");
    Ok(())
}

/// The mutating call with the image's tag, and then the validating call with its digest.
async fn admission(cluster: &TestCluster, signed: &str, is_checked: bool) -> Result<Cost> {
    let review = |image: &str| -> Bytes {
        let mut pod = Policies::own().pods(Shape::Usual).next().unwrap_or_default();
        for list in ["containers", "initContainers"] {
            let containers = pod["spec"].get_mut(list).and_then(Value::as_array_mut).into_iter().flatten();
            containers.for_each(|container| container["image"] = json!(image));
        }
        let placed = json!({"metadata": {"namespace": "default"}, "spec": {"imagePullSecrets": [{"name": "pull"}]}});
        admission_review(&with(pod, placed), "default").to_string().into()
    };
    let reviews = (review(signed.split('@').next().unwrap_or_default()), review(signed));
    let mutating = Endpoint::of_route(cluster, "mutate/cluster-deny").await?;
    let validating = Endpoint::of_controller(cluster, "cluster-deny").await?;
    let ask = async |(tagged, pinned): &(Bytes, Bytes)| {
        let mutated: Value = serde_json::from_slice(&mutating.post(tagged).await?)?;
        ensure!(mutated["response"]["patch"].is_string() == is_checked, "{mutated}");
        let verdict = validating.verdict(pinned).await?;
        ensure!(!verdict.denies(), "{verdict:?}");
        Ok(())
    };
    Ok(measure::requests(|| cluster.controller().usage(), 1, &vec![reviews; REQUESTS], ask).await?.0)
}
