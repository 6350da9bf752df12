//! The first install, and the ones after it.

use std::fs;

use serde_json::{Value, json};
use witgate_tests::{NAMESPACE, Node, Refusal, User, text, wait};

use crate::{install_with_policy, on_node, support::*};

pub(crate) const PINNED_IMAGES: &str = include_str!("../demo/manifests/pinned-images.yaml");

pub(crate) async fn submit_pod(user: &User, image: &str) -> Result<Value, Refusal> {
    let spec = json!({"containers": [{"name": "main", "image": image, "imagePullPolicy": "Never"}]});
    user.dry_run().create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "tried"}, "spec": spec})).await
}

/// Checks what the kernel says of a replica, which is what the `restricted` profile is for.
async fn assert_confined(node: &Node, pod: &Value) {
    let status = fs::read_to_string(format!("/proc/{}/status", node.process_of(pod).await)).unwrap();
    for line in ["Seccomp:\t2", "NoNewPrivs:\t1", "CapBnd:\t0000000000000000", "Uid:\t65532\t"] {
        assert!(status.contains(line), "{line} is not in {status}");
    }
}

#[test]
fn the_chart_installs_under_the_restricted_profile_and_compiles_an_uploaded_module() {
    on_node(async |node| {
        let (cluster, admin) = (node.cluster(), node.cluster().admin());
        let metadata = json!({"name": NAMESPACE, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}});
        admin.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})).await.unwrap();
        node.install(&[]).await.success();
        cluster.helm(&["test", "witgate", "--logs"]).await.success();

        let tenant = cluster.tenant("modules").await;
        tenant.witgate(["push".into(), node.input("pinned-images.wasm")]).await.success();
        cluster.ready(&tenant.apply(PINNED_IMAGES).await.unwrap()).await;
        let refusal = submit_pod(&tenant, "web:latest").await.unwrap_err();
        assert!(refusal.message.contains("is not from an allowed registry"), "{refusal}");
        submit_pod(&tenant, "registry.example.com/web:1.4").await.unwrap();
        assert_repaired(cluster, &generate_quota(cluster).await).await;
        admin.witgate(["status", "-A"]).await.success();

        for pod in node.settled(2).await {
            assert_confined(&node, &pod).await;
            assert_eq!(pod["status"]["containerStatuses"][0]["restartCount"], 0);
            let name = text(&pod, "/metadata/name");
            admin
                .get_text(&format!("/api/v1/namespaces/{NAMESPACE}/pods/https:{name}:8443/proxy/readyz"))
                .await
                .unwrap();
            let log = admin.kubectl(["logs", name, "--namespace", NAMESPACE]).await.success();
            assert!(!log.contains("ERROR"), "{log}");
        }
    });
}

#[test]
fn uninstalling_and_installing_again_works_ten_times_and_keeps_what_was_stored() {
    on_node(async |node| {
        let cluster = node.cluster();
        install_with_policy(&node, &[]).await;
        let quota = generate_quota(cluster).await;
        for _ in 0..10 {
            cluster.helm(&["uninstall", "witgate"]).await.success();
            wait("enforcement to end", async || submit(cluster.admin(), "bad").await).await;
            node.install(&[]).await.success();
            let is_denied = |answer: Result<_, Refusal>| answer.is_err_and(|refusal| refusal.message.contains(DENIAL));
            wait("enforcement to return", async || is_denied(submit(cluster.admin(), "bad").await)).await;
        }
        node.settled(2).await;
        assert_eq!(cluster.admin().refresh(&quota).await.unwrap()["metadata"]["uid"], quota["metadata"]["uid"]);
        assert_repaired(cluster, &quota).await;
    });
}
