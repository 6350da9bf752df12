//! What a Pod that can reach the port gets.

use std::net::IpAddr;

use serde_json::json;
use witgate_tests::{Setup, TestCluster, User, wait};

use crate::support::*;

/// Stores a Pod, and gives it an address as a kubelet would.
async fn run_pod(admin: &User, name: &str, address: IpAddr, phase: &str, host_network: bool) {
    let spec = json!({"hostNetwork": host_network, "containers": [{"name": "app", "image": "app"}]});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
    wait("the namespace's ServiceAccount", async || admin.apply(&pod).await).await;
    let status = json!({"status": {"phase": phase, "podIP": address, "podIPs": [{"ip": address}]}}).to_string();
    admin
        .kubectl(["patch", "pod", name, "-n", admin.namespace(), "--subresource=status", "--type=merge", "-p", &status])
        .await
        .success();
}

#[tokio::test]
async fn the_password_gets_a_workload_no_verdict_and_the_control_planes_addresses_still_do() {
    let cluster = TestCluster::start(Setup::new().values(json!({"webhook": {"exemptNamespaces": ["tunnel*"]}}))).await;
    let (tenant, controller) = (cluster.tenant("callers").await, cluster.controller());
    cluster.ready(&tenant.apply(policy("WasmPolicy", "own", "", &["ConfigMap"])).await.unwrap()).await;
    let review = review_of_bad_config_map(tenant.namespace());
    let ask = async |from| controller.post_from(from, "/validate/tenant-deny", review.to_string()).await;
    let [workload, agent, node, reused, new, exempt, aggregated] =
        [1, 2, 3, 4, 5, 6, 7].map(|host| IpAddr::from([127, 98, 0, host]));
    let (home, system) = (cluster.admin().within(tenant.namespace()), cluster.admin().within("kube-system"));
    run_pod(&system, "tunnel", agent, "Running", false).await;
    let (tunnels, extension) = (cluster.tenant_named("tunnels").await, cluster.namespace("extension").await);
    run_pod(&cluster.admin().within(tunnels.namespace()), "tunnel", exempt, "Running", false).await;
    let (resource, account) =
        ("--resource=validatingwebhookconfigurations", format!("--serviceaccount={extension}:default"));
    system.kubectl(["create", "clusterrole", "admits", "--verb=list,watch", resource]).await.success();
    system.kubectl(["create", "clusterrolebinding", "admits", "--clusterrole=admits", &account]).await.success();
    // A tenant can bind within its namespace, which must not count.
    let (role, tenant_account) = ("--clusterrole=admits", format!("--serviceaccount={}:default", tenant.namespace()));
    home.kubectl(["create", "rolebinding", "admits", "-n", tenant.namespace(), role, &tenant_account]).await.success();
    run_pod(&cluster.admin().within(&extension), "api-server", aggregated, "Running", false).await;
    run_pod(&home, "on-the-node", node, "Running", true).await;
    run_pod(&home, "ended", reused, "Succeeded", false).await;
    run_pod(&home, "workload", workload, "Running", false).await;

    let refusal = wait("the refusal", async || ask(workload).await.err()).await;
    let cause = format!("{workload} is a Pod in the namespace {}", tenant.namespace());
    assert!(refusal.code == 403 && refusal.message.contains(&cause), "{refusal}");
    wait("the log's line", async || controller.log().contains("refused a Pod that knows the webhooks' password")).await;
    for address in [agent, node, reused, new, exempt, aggregated] {
        assert!(ask(address).await.unwrap().contains(DENIAL), "{address}");
    }

    // An address is judged by whoever has it now.
    run_pod(&home, "late", new, "Running", false).await;
    assert_eq!(wait("the new Pod to be refused", async || ask(new).await.err()).await.code, 403);
    run_pod(&home, "workload", workload, "Failed", false).await;
    wait("the address to be free", async || ask(workload).await).await;
}

#[tokio::test]
async fn metrics_name_tenants_only_to_a_token_that_may_read_them() {
    let cluster = TestCluster::shared().await;
    let (tenant, controller) = (cluster.tenant("scraped").await, cluster.controller());
    cluster.ready(&tenant.apply(policy("WasmPolicy", "own", "", &["ConfigMap"])).await.unwrap()).await;
    assert_enforced(&tenant).await;

    let all = controller.scrape(&cluster.scraper_token().await).await.unwrap();
    assert!(all.contains(&format!(r#"owner="{}",name="own""#, tenant.namespace())), "{all}");
    let open = controller.get("/metrics").await.unwrap();
    assert!(open.contains("\nwitgate_leader 1") && open.ends_with("# EOF\n"), "{open}");
    assert!(!open.contains(tenant.namespace()), "{open}");

    let tenant_token = tenant.kubectl(["create", "token", "default"]).await.success();
    let refusal = controller.scrape(tenant_token.trim()).await.unwrap_err();
    assert!(refusal.code == 403 && refusal.message.contains("nonResourceURLs: [/metrics]"), "{refusal}");
    assert_eq!(controller.scrape("unknown").await.unwrap_err().code, 401);
}
