//! Exemptions, and who may grant them.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use witgate_tests::{TestCluster, wait};

use crate::support::*;

fn waiver(name: &str, policy: &Value, seconds: i64, whom: Value) -> Value {
    let expires = format!("{:.0}", Timestamp::now() + SignedDuration::from_secs(seconds));
    let spec = json!({"policies": [{"name": policy["metadata"]["name"]}], "expires": expires});
    object("PolicyWaiver", name, with(spec, whom))
}

#[tokio::test]
async fn a_waiver_exempts_what_it_names_from_what_it_names_until_it_ends() {
    let cluster = TestCluster::shared().await;
    let (tenant, admin) = (cluster.tenant("waived").await, cluster.admin());
    let namespace = tenant.namespace();
    let policy = enforce(&cluster, admin, for_cluster(rego("labels", NO_BAD_LABEL), namespace)).await;
    let create = async |name| tenant.dry_run().create(config_map(name, json!({"bad": "label"}))).await;
    let workload = json!({"workloads": [{"namespace": namespace, "name": "legacy*"}]});

    refused(tenant.create(waiver(namespace, &policy, 600, workload.clone())).await, &["forbidden"]);
    enforce(&cluster, admin, waiver(namespace, &policy, 600, workload)).await;
    create("legacy-app").await.unwrap();
    refused(create("new-app").await, &["-labels] label"]);

    // Two waivers do not add up to more than each allows.
    let user = json!({"users": [tenant.name()], "namespaces": ["elsewhere"]});
    enforce(&cluster, admin, waiver(&format!("{namespace}-user"), &policy, 600, user)).await;
    refused(create("new-app").await, &["-labels] label"]);

    let own = enforce(&cluster, &tenant, rego("own", NO_BAD_LABEL)).await;
    refused(create("legacy-app").await, &["[own] label"]);
    tenant.delete(API, "WasmPolicy", own["metadata"]["name"].as_str().unwrap()).await.unwrap();
    wait("the tenant's policy to go", async || create("legacy-app").await).await;

    let ending = admin.apply(waiver(namespace, &policy, 2, json!({"namespaces": [namespace]}))).await.unwrap();
    cluster.not_ready(&ending, "Expired").await;
    refused(create("legacy-app").await, &["-labels] label"]);
}

#[tokio::test]
async fn a_waiver_that_can_have_no_effect_says_so() {
    let cluster = TestCluster::shared().await;
    let (admin, name) = (cluster.admin(), cluster.unique("idle"));
    let absent = json!({"metadata": {"name": "no-such-policy"}});
    refused(admin.create(waiver(&name, &absent, 600, json!({}))).await, &["set at least one of"]);
    let stored = admin.create(waiver(&name, &absent, 600, json!({"users": ["someone"]}))).await.unwrap();
    cluster.not_ready(&stored, "there is no ClusterWasmPolicy no-such-policy").await;
}
