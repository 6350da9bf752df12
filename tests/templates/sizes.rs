//! All that is within the limits fits in the inventory.

use rand::{RngExt, SeedableRng, distr::Alphanumeric, rngs::StdRng};
use serde_json::{Map, json};

use crate::site::*;

#[tokio::test]
async fn unacknowledged_renames_of_many_objects_pile_up_without_harm() {
    let site = Site::alone("renames").await;
    let name = |round: usize, number: &str| format!("{}-{round}-{number}", "long".repeat(55));
    let mut template = json!(null);
    for round in 0..4 {
        let jinja =
            format!("{{% for n in range(500) %}}\n{}{{% endfor %}}", config_map(&name(round, "{{ n }}"), "a: b"));
        template = site.apply(&jinja, json!({})).await;
        let template_id = (WITGATE, CLUSTER_TEMPLATE, &*site.name);
        until_field(&site.admin, template_id, "/status/objects", json!(500 * (round + 1))).await;
    }
    let first = ("v1", "ConfigMap", &*name(0, "0"));
    site.admin.patch(first.0, first.1, first.2, json!({"data": {"a": "edited"}})).await.unwrap();
    until_field(&site.admin, first, "/data/a", json!("b")).await;
    site.acknowledge(&template).await;
    assert_eq!(site.admin.list("v1", "ConfigMap").await.len(), 500);
}

#[tokio::test]
async fn the_largest_source_with_the_largest_parameters_can_be_updated() {
    let site = Site::new("largest").await;
    let mut random = StdRng::seed_from_u64(1);
    let mut noise = |length: usize| {
        let mut letter = |at: usize| if at.is_multiple_of(4) { '"' } else { char::from(random.sample(Alphanumeric)) };
        (0..length).map(&mut letter).collect::<String>()
    };
    for round in ["first", "second", "third"] {
        let jinja = format!("{{# {} #}}\n{}", noise(245 << 10), config_map("small", &format!("a: {round}")));
        site.in_place(&jinja, json!({"parameters": {"noise": noise(200 << 10)}})).await;
        assert_eq!(site.config_map("small").await.unwrap()["data"]["a"], round);
    }
    site.admin.delete(WITGATE, CLUSTER_TEMPLATE, &site.name).await.unwrap();
    until_gone(&site.admin, ("v1", "ConfigMap", "small")).await;
}

#[tokio::test]
async fn a_policy_of_that_size_can_be_updated_too() {
    // A policy starts audit, whose reads other tests would count.
    let site = Site::alone("largest").await;
    let parameters: Map<_, _> = (0..12_000).map(|number| (format!("k{number:06}"), json!({"a": "b"}))).collect();
    for round in 0..3 {
        let comments = "# \"quoted\" <text>\n".repeat((245 << 10) / 18);
        let rego =
            format!("package p\n{comments}violation contains {{\"msg\": \"{round}\"}} if input.review.name == \"bad\"");
        let kinds = json!([{"apiGroups": [""], "kinds": ["ConfigMap"]}]);
        let spec = json!({"source": {"rego": rego}, "parameters": parameters, "match": {"kinds": kinds, "namespaces": [site.name]}});
        let policy =
            json!({"apiVersion": WITGATE, "kind": "ClusterWasmPolicy", "metadata": {"name": site.name}, "spec": spec});
        site.cluster.ready(&site.admin.apply(policy).await.unwrap()).await;
    }
}
