//! Patterns among the exempt namespaces.

use serde_json::json;
use witgate_tests::{Setup, TestCluster, wait};

use crate::support::*;

#[tokio::test]
async fn a_pattern_exempts_as_a_name_does_also_while_no_replica_answers() {
    let values = json!({"webhook": {"exemptNamespaces": ["kube-system", "openshift-*", "*-infra", "*mesh*"]}});
    let cluster = TestCluster::start(Setup::new().values(values)).await;
    let admin = cluster.admin();
    let template = json!({
        "apiVersion": "witgate.dev/v1alpha1",
        "kind": "ClusterWasmTemplate",
        "metadata": {"name": "never"},
        "spec": {
            "required": true,
            "forEach": {"labelSelector": {"matchLabels": {"held": "yes"}}},
            "source": {"jinja": "{{ subject.absent.field }}"},
        },
    });
    let template = cluster.ready(&admin.apply(template).await.unwrap()).await;
    let all = cluster.ready(&admin.apply(policy("ClusterWasmPolicy", "all", "*", &["*"])).await.unwrap()).await;
    assert!(!all["status"].to_string().contains("though"), "{all}");
    let (exempt, judged) = (["openshift-dns", "net-infra", "a-mesh-b"], ["openshift", "my-openshift-a", "net-infra-a"]);
    let namespace = |name: &str, label: &str| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": {label: "yes"}}});
    let mut pod = object("v1", "Pod", "good");
    pod["spec"] = json!({"containers": [{"name": "app", "image": "app"}]});
    for name in exempt {
        admin.dry_run().create(namespace(name, "bad")).await.unwrap();
        admin.create(namespace(name, "held")).await.unwrap();
        submit(&admin.within(name), "bad").await.unwrap();
    }
    for name in judged {
        assert!(admin.create(namespace(name, "bad")).await.unwrap_err().message.contains(DENIAL), "{name}");
        admin.create(namespace(name, "held")).await.unwrap();
        assert_enforced(&admin.within(name)).await;
    }
    let role = object("rbac.authorization.k8s.io/v1", "ClusterRole", "bad");
    assert!(admin.create(role).await.unwrap_err().message.contains(DENIAL));

    cluster.not_ready(&template, "6").await;
    let is_marked =
        async |name| admin.get("v1", "Namespace", name).await.unwrap().to_string().contains("required.witgate.dev");
    for name in judged {
        wait("the namespace to be held", async || is_marked(name).await).await;
    }
    for name in exempt {
        wait("a Pod to be admitted", async || admin.within(name).dry_run().create(&pod).await).await;
        assert!(!is_marked(name).await, "{name}");
    }

    let within = admin.within("openshift-dns");
    let mut confined = policy("ClusterWasmPolicy", "confined", "", &["ConfigMap"]);
    confined["spec"]["match"]["namespaces"] = json!(["openshift-dns", "openshift-ingress*"]);
    for dead in [policy("WasmPolicy", "local", "", &["ConfigMap"]), confined] {
        cluster.not_ready(&within.apply(dead).await.unwrap(), "NamespaceExempt").await;
    }
    assert!(entry(&cluster, "tenant-deny").await["rules"].is_null());

    cluster.controller().kill();
    submit(&within, "bad").await.unwrap();
    assert!(submit(&admin.within("openshift"), "good").await.unwrap_err().message.contains("failed calling webhook"));
}
