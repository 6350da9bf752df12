use serde_json::{Value, json};
use witgate_evaluate::Files;

use crate::fixture::*;

/// What a policy at `path` is told when it asks `query` about a Pod in namespace `a`.
async fn ask(fixture: &mut Fixture, path: &str, query: Value) -> String {
    fixture.policies.clear();
    let query = with(with(query, "apiVersion", json!("v1")), "kind", json!("ConfigMap"));
    fixture.add(path, guest("misbehave", json!({"mode": "lookup", "queries": [query]}))).await;
    let line = fixture.judge(&create(&pod("a"))).await.remove(0);
    match serde_json::from_str::<Vec<Value>>(&line["p: ".len()..]) {
        Ok(found) => found.iter().filter_map(|object| object["metadata"]["namespace"].as_str()).collect(),
        Err(_) => line,
    }
}

fn fixture(limits: &[&str]) -> Fixture {
    let world = Files::new(["a", "b"].map(|namespace| object("ConfigMap", namespace, "settings", json!({"k": "v"}))));
    Fixture { world, ..Fixture::new(limits) }
}

#[tokio::test]
async fn a_tenant_reads_its_own_namespace_and_the_cluster_any() {
    let mut fixture = fixture(&[]);
    assert_eq!(ask(&mut fixture, "a/p", json!({})).await, "a");
    assert_eq!(ask(&mut fixture, "a/p", json!({"namespace": ""})).await, "a");
    assert_eq!(ask(&mut fixture, "a/p", json!({"name": "absent"})).await, "");
    let refusal = "p: the policy made an invalid lookup: it may read only its own namespace a, not b";
    assert_eq!(ask(&mut fixture, "a/p", json!({"namespace": "b"})).await, refusal);
    assert_eq!(ask(&mut fixture, "p", json!({})).await, "ab");
    assert_eq!(ask(&mut fixture, "p", json!({"name": "settings"})).await, "a");
    assert_eq!(ask(&mut fixture, "p", json!({"name": "settings", "namespace": "b"})).await, "b");
    let path = ask(&mut fixture, "a/p", json!({"name": "../secrets/key"})).await;
    assert!(path.ends_with(r#""../secrets/key" is not an object's name"#), "{path}");
}

#[tokio::test]
async fn lookups_are_bounded_in_rounds_count_and_size() {
    let mut fixture = fixture(&["lookup-rounds=3", "lookups=10", "lookup-size=150"]);
    for (mode, amount) in [("endless-lookups", 3), ("endless-lookups", 4), ("many-lookups", 10), ("many-lookups", 11)] {
        fixture.add(&format!("{mode}-{amount}"), guest("misbehave", json!({"mode": mode, "amount": amount}))).await;
    }
    let expected = [
        "endless-lookups-4: the policy exceeded the lookup-rounds limit of 3",
        "many-lookups-11: the policy exceeded the lookups limit of 10",
    ];
    assert_eq!(fixture.judge(&create(&pod("a"))).await, expected);
    assert_eq!(ask(&mut fixture, "a/p", json!({})).await, "a");
    assert_eq!(ask(&mut fixture, "p", json!({})).await, "p: the policy exceeded the lookup-size limit of 150");
}

#[tokio::test]
async fn rego_looks_objects_up() {
    let mut fixture = fixture(&[]);
    let get = r#"msg := witgate.get({"apiVersion": "v1", "kind": "ConfigMap", "name": "settings"}).metadata.labels.k"#;
    fixture.add("a/get", rego(get)).await;
    fixture
        .add("list", rego(r#"msg := sprintf("%d", [count(witgate.list({"apiVersion": "v1", "kind": "ConfigMap"}))])"#))
        .await;
    assert_eq!(fixture.judge(&create(&pod("a"))).await, ["list: 2", "get: v"]);
}

#[tokio::test]
async fn the_inventory_follows_its_changes_and_is_the_clusters_alone() {
    let mut fixture = Fixture::new(&[]);
    let spec = rego("data.inventory.namespace[msg].v1.Pod.web");
    fixture.add("p", spec.clone()).await;
    let (inventory, review) = (fixture.evaluator.synced_data(), create(&pod("a")));
    assert_eq!(fixture.judge(&review).await, [""; 0]);
    inventory.put(&pod("a"));
    inventory.put(&pod("b"));
    assert_eq!(fixture.judge(&review).await, ["p: a", "p: b"]);
    inventory.delete(&pod("a"));
    assert_eq!(fixture.judge(&review).await, ["p: b"]);
    assert!(
        fixture.try_add("a/p", spec).await.unwrap_err().starts_with("only a cluster policy may read data.inventory")
    );
}

#[tokio::test]
async fn a_kept_answer_serves_many_requests_and_ends_with_its_world() {
    let mut fixture = Fixture::new(&[]);
    let twin = r#"other := witgate.list({"apiVersion": "v1", "kind": "ConfigMap"})[_]
        other.metadata.labels.host == input.review.object.metadata.name
        msg := other.metadata.name"#;
    fixture.add("p", rego(twin)).await;
    for prefix in ["old", "new"] {
        let map = |n| object("ConfigMap", "a", &format!("{prefix}-{n}"), json!({"host": format!("h{n}")}));
        fixture.world = Files::new((0..200).map(map));
        for n in 0..6 {
            let review = create(&object("Pod", "a", &format!("h{n}"), json!({})));
            assert_eq!(fixture.judge(&review).await, [format!("p: {prefix}-{n}")]);
        }
    }
}
