use std::sync::Arc;

use serde_json::{Value, json};
use witgate_evaluate::{Review, Waiver};

use crate::fixture::*;

async fn matching(fixture: &Fixture, review: &Review) -> String {
    fixture.judge(review).await.iter().filter_map(|line| line.strip_suffix(": no")).collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn each_match_field_treats_namespaces_and_cluster_objects_as_gatekeeper_does() {
    let mut fixture = Fixture::new(&[]);
    let gold = json!({"matchLabels": {"class": "gold"}});
    fixture.add("cluster", denying(json!({"scope": "Cluster"}))).await;
    fixture.add("excluded", denying(json!({"excludedNamespaces": ["a*"]}))).await;
    fixture.add("gold", denying(json!({"namespaceSelector": gold}))).await;
    fixture.add("in-a", denying(json!({"namespaces": ["a"]}))).await;
    fixture.add("named", denying(json!({"name": "we*"}))).await;
    fixture.add("namespaced", denying(json!({"scope": "Namespaced"}))).await;
    fixture.add("pods", denying(json!({"kinds": [{"apiGroups": [""], "kinds": ["Pod"]}]}))).await;
    let (a, b) = (object("Namespace", "", "a", json!({"class": "gold"})), object("Namespace", "", "b", json!({})));
    let inside = |namespace: &Value, name| create(&pod(name)).with_namespace(Some(Arc::new(namespace.clone())));
    assert_eq!(matching(&fixture, &inside(&a, "a")).await, "gold in-a named namespaced pods");
    assert_eq!(matching(&fixture, &inside(&b, "b")).await, "excluded named namespaced pods");
    assert_eq!(matching(&fixture, &create(&a)).await, "cluster gold in-a");
    assert_eq!(matching(&fixture, &create(&b)).await, "cluster excluded");
    assert_eq!(matching(&fixture, &create(&object("Node", "", "n", json!({})))).await, "cluster excluded gold in-a");
    let unknown = fixture.judge(&create(&pod("c"))).await;
    assert!(unknown[1].starts_with("gold: unable to match constraints: "), "{unknown:?}");
}

#[tokio::test]
async fn removing_a_label_escapes_nothing_and_deletes_are_judged_on_request() {
    let mut fixture = Fixture::new(&[]);
    fixture.add("deletes", denying(json!({"operations": ["DELETE"]}))).await;
    fixture.add("web", denying(json!({"labelSelector": {"matchLabels": {"tier": "web"}}}))).await;
    let bare = object("Pod", "a", "web", json!({}));
    let update = request(json!({"operation": "UPDATE", "object": bare, "oldObject": pod("a")}));
    assert_eq!(matching(&fixture, &update).await, "web");
    assert_eq!(matching(&fixture, &create(&bare)).await, "");
    assert_eq!(matching(&fixture, &request(json!({"operation": "DELETE", "oldObject": pod("a")}))).await, "deletes");
}

#[tokio::test]
async fn a_waiver_covers_what_it_names_until_it_expires() {
    let mut fixture = Fixture::new(&[]);
    fixture.add("p", denying(json!({}))).await;
    fixture.add("q", denying(json!({}))).await;
    let waiver = |expires: &str, field, value| {
        let spec = with(json!({"policies": [{"name": "p"}], "expires": expires}), field, value);
        Waiver::new(&serde_json::from_value(json!({"metadata": {"name": "w"}, "spec": spec})).unwrap()).unwrap()
    };
    fixture.waivers = vec![
        waiver("2999-01-01T00:00:00Z", "workloads", json!([{"namespace": "a", "name": "agent*"}])),
        waiver("2999-01-01T00:00:00Z", "users", json!(["deployer"])),
        waiver("2001-01-01T00:00:00Z", "namespaces", json!(["b"])),
    ];
    let named = |namespace, name, generate_name| {
        let metadata = json!({"namespace": namespace, "name": name, "generateName": generate_name});
        create(&with(pod(namespace), "metadata", metadata))
    };
    assert_eq!(matching(&fixture, &named("a", "agent-1", "")).await, "q");
    assert_eq!(matching(&fixture, &named("a", "", "agent-")).await, "q");
    assert_eq!(matching(&fixture, &named("a", "other", "agent-")).await, "p q");
    assert_eq!(matching(&fixture, &named("b", "agent-1", "")).await, "p q");
    let by_user = request(json!({"operation": "CREATE", "object": pod("b"), "userInfo": {"username": "deployer"}}));
    assert_eq!(matching(&fixture, &by_user).await, "q");
}
