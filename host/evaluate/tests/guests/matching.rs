use std::sync::Arc;

use serde_json::{Value, json};
use witgate_evaluate::{Review, Waiver};

use crate::court::*;

async fn matching(court: &Court, review: &Review) -> String {
    court.judge(review).await.iter().filter_map(|line| line.strip_suffix(": no")).collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn each_match_field_treats_namespaces_and_cluster_objects_as_gatekeeper_does() {
    let mut court = Court::new(&[]);
    let gold = json!({"matchLabels": {"class": "gold"}});
    court.add("cluster", denying(json!({"scope": "Cluster"}))).await;
    court.add("excluded", denying(json!({"excludedNamespaces": ["a*"]}))).await;
    court.add("gold", denying(json!({"namespaceSelector": gold}))).await;
    court.add("in-a", denying(json!({"namespaces": ["a"]}))).await;
    court.add("named", denying(json!({"name": "we*"}))).await;
    court.add("namespaced", denying(json!({"scope": "Namespaced"}))).await;
    court.add("pods", denying(json!({"kinds": [{"apiGroups": [""], "kinds": ["Pod"]}]}))).await;
    let (a, b) = (object("Namespace", "", "a", json!({"class": "gold"})), object("Namespace", "", "b", json!({})));
    let inside = |namespace: &Value, name| create(&pod(name)).with_namespace(Some(Arc::new(namespace.clone())));
    assert_eq!(matching(&court, &inside(&a, "a")).await, "gold in-a named namespaced pods");
    assert_eq!(matching(&court, &inside(&b, "b")).await, "excluded named namespaced pods");
    assert_eq!(matching(&court, &create(&a)).await, "cluster gold in-a");
    assert_eq!(matching(&court, &create(&b)).await, "cluster excluded");
    assert_eq!(matching(&court, &create(&object("Node", "", "n", json!({})))).await, "cluster excluded gold in-a");
    let unknown = court.judge(&create(&pod("c"))).await;
    assert!(unknown[1].starts_with("gold: unable to match constraints: "), "{unknown:?}");
}

#[tokio::test]
async fn removing_a_label_escapes_nothing_and_deletes_are_judged_on_request() {
    let mut court = Court::new(&[]);
    court.add("deletes", denying(json!({"operations": ["DELETE"]}))).await;
    court.add("web", denying(json!({"labelSelector": {"matchLabels": {"tier": "web"}}}))).await;
    let bare = object("Pod", "a", "web", json!({}));
    let update = request(json!({"operation": "UPDATE", "object": bare, "oldObject": pod("a")}));
    assert_eq!(matching(&court, &update).await, "web");
    assert_eq!(matching(&court, &create(&bare)).await, "");
    assert_eq!(matching(&court, &request(json!({"operation": "DELETE", "oldObject": pod("a")}))).await, "deletes");
}

#[tokio::test]
async fn a_waiver_covers_what_it_names_until_it_expires() {
    let mut court = Court::new(&[]);
    court.add("p", denying(json!({}))).await;
    court.add("q", denying(json!({}))).await;
    let waiver = |expires: &str, field, value| {
        let spec = with(json!({"policies": [{"name": "p"}], "expires": expires}), field, value);
        Waiver::new(&serde_json::from_value(json!({"metadata": {"name": "w"}, "spec": spec})).unwrap()).unwrap()
    };
    court.waivers = vec![
        waiver("2999-01-01T00:00:00Z", "workloads", json!([{"namespace": "a", "name": "agent*"}])),
        waiver("2999-01-01T00:00:00Z", "users", json!(["deployer"])),
        waiver("2001-01-01T00:00:00Z", "namespaces", json!(["b"])),
    ];
    let named = |namespace, name, generate_name| {
        let metadata = json!({"namespace": namespace, "name": name, "generateName": generate_name});
        create(&with(pod(namespace), "metadata", metadata))
    };
    assert_eq!(matching(&court, &named("a", "agent-1", "")).await, "q");
    assert_eq!(matching(&court, &named("a", "", "agent-")).await, "q");
    assert_eq!(matching(&court, &named("a", "other", "agent-")).await, "p q");
    assert_eq!(matching(&court, &named("b", "agent-1", "")).await, "p q");
    let by_user = request(json!({"operation": "CREATE", "object": pod("b"), "userInfo": {"username": "deployer"}}));
    assert_eq!(matching(&court, &by_user).await, "q");
}
