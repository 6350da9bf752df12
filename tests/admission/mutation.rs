//! Mutators in Rego and CEL: the manual's recipes as a tenant applies them, and what it can learn of a patch.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod differential;
mod generator;
mod types;

use std::fs;

use serde_json::{Value, json};
use witgate_tests::{NAMESPACE, TestCluster, User, documents, items, repository, text, wait};

use crate::{decisions::decisions, support::*};

/// The manual's recipes whose source is in this language.
fn recipes(language: &str) -> Vec<Value> {
    let page = fs::read_to_string(repository().join("docs/authors/mutation.md")).unwrap();
    let (_, section) = page.split_once("\n## Recipes\n").unwrap();
    let blocks = section.split("```yaml\n").skip(1).map(|block| block.split_once("```").unwrap().0);
    let short = blocks.inspect(|block| assert!(block.lines().count() < 20, "{block}"));
    short.flat_map(documents).filter(|policy| !policy["spec"]["source"][language].is_null()).collect()
}

fn web_pod(name: &str) -> Value {
    let containers = json!([
        {"name": "app", "image": "docker.io/library/nginx:1", "resources": {"requests": {"cpu": "2"}}},
        {"name": "helper", "image": "registry.example.com/helper:1"},
    ]);
    with(pod(name, ""), json!({"spec": {"containers": containers, "automountServiceAccountToken": false}}))
}

async fn follow_recipes(cluster: &TestCluster, language: &str) -> User {
    let tenant = cluster.tenant(language).await;
    let pools = json!({"metadata": {"annotations": {"example.com/pools": "gpu,spot"}}});
    cluster.admin().patch("v1", "Namespace", tenant.namespace(), pools).await.unwrap();
    let older = wait("the default ServiceAccount", async || tenant.create(web_pod("older")).await).await;
    let recipes = recipes(language);
    assert_eq!(recipes.len(), 4);
    for recipe in recipes {
        enforce(cluster, &tenant, recipe).await;
    }

    let newer = tenant.create(web_pod("newer")).await.unwrap();
    let spec = &newer["spec"];
    let field =
        |list: &str, pointer: &str| Value::from_iter(items(&spec[list]).map(|item| item.pointer(pointer).cloned()));
    assert_eq!(
        field("containers", "/resources/requests"),
        json!([{"cpu": "2", "memory": "128Mi"}, {"cpu": "100m", "memory": "128Mi"}])
    );
    assert_eq!(
        field("containers", "/image"),
        json!(["mirror.example.com/library/nginx:1", "registry.example.com/helper:1"])
    );
    assert_eq!(
        [field("initContainers", "/name"), field("initContainers", "/restartPolicy")],
        [json!(["proxy"]), json!(["Always"])]
    );
    // The API server adds the first two.
    assert_eq!(field("tolerations", "/value"), json!([null, null, "gpu", "spot"]));

    let again = with(pod("again", ""), json!({"spec": spec}));
    assert_eq!(tenant.dry_run().create(again).await.unwrap()["spec"], *spec, "a second run changes nothing");
    for running in [&older, &newer] {
        let label = json!({"metadata": {"labels": {"a": "b"}}});
        let updated = tenant.patch("v1", "Pod", text(running, "/metadata/name"), label).await.unwrap();
        assert_eq!(updated["spec"], running["spec"]);
    }
    tenant
}

#[tokio::test]
async fn the_recipes_work_in_both_languages_and_each_patch_can_be_read_and_replayed() {
    let cluster = TestCluster::shared().await;
    let tenants = tokio::join!(follow_recipes(&cluster, "rego"), follow_recipes(&cluster, "cel"));
    for tenant in <[User; 2]>::from(tenants) {
        let all = decisions(&tenant).await;
        let patched: Vec<_> = all.iter().filter(|one| one["outcome"] == "patched").collect();
        assert!(patched.len() == 4 && patched.iter().all(|one| one["name"] == "newer"), "{all:#?}");
        let diff = "    - /spec/containers/0/image: \"docker.io/library/nginx:1\"\n    \
            + /spec/containers/0/image: \"mirror.example.com/library/nginx:1\"\n";
        mentions(&tenant.witgate(["decisions", "--outcome=patched"]).await.success(), &["patched", diff]);
        for decision in patched {
            let replayed = tenant.witgate(["replay", text(decision, "/id")]).await.success();
            mentions(&replayed, &["replayed: patched\n    ", "The verdict is the same."]);
        }
    }
}

#[tokio::test]
async fn only_a_policys_owner_sees_the_values_of_its_patch_and_nobody_those_in_a_secret() {
    let cluster = TestCluster::shared().await;
    let (admin, tenant) = (cluster.admin(), cluster.tenant("diffs").await);
    let source = r#"package p
        patch contains {"op": "add", "path": "/metadata/labels/copy", "value": input.review.object.data.key}"#;
    let both = json!({"spec": {"match": {"kinds": [{"apiGroups": [""], "kinds": ["ConfigMap", "Secret"]}]}}});
    let policy = enforce(&cluster, admin, for_cluster(with(rego("copy", source), both), tenant.namespace())).await;
    for kind in ["ConfigMap", "Secret"] {
        let object = json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "a"}, "data": {"key": "dmFsdWVz"}});
        assert_eq!(tenant.create(object).await.unwrap()["metadata"]["labels"]["copy"], "dmFsdWVz");
    }
    for (user, value) in [(&admin.within(NAMESPACE), r#"{"copy":"dmFsdWVz"}"#), (&tenant, "(hidden)")] {
        let mut all = decisions(user).await;
        all.retain(|one| one["policy"]["name"] == policy["metadata"]["name"] && one["outcome"] == "patched");
        let seen = Value::from_iter(all.iter().map(|one| json!([one["kind"], one["patch"], one["withheld"]])));
        let of_secret = json!(["Secret", null, "the policy was shown a Secret"]);
        assert_eq!(seen, json!([["ConfigMap", [format!("+ /metadata/labels: {value}")], null], of_secret]));
    }
    admin.delete(API, "ClusterWasmPolicy", text(&policy, "/metadata/name")).await.unwrap();
}
