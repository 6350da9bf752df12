use serde_json::{Value, json};
use witgate_evaluate::Files;

use crate::fixture::*;

fn map(namespace: &str, name: &str, host: &str) -> Value {
    object("ConfigMap", namespace, name, json!({"host": host}))
}

#[tokio::test]
async fn rego_and_cel_claim_keys_and_an_update_keeps_those_that_it_has() {
    let rego = r#"package p
        claimed_keys contains {"key": input.review.object.metadata.labels.host, "noun": "host"}"#;
    let cel = json!({"claims": [{"expression": "object.metadata.labels.host", "noun": "host"}]});
    for source in [json!({"rego": rego}), json!({"cel": cel})] {
        let mut fixture = Fixture { world: Files::new([map("a", "shop", "x")]), ..Fixture::new(&[]) };
        assert!(fixture.try_add("p", json!({"source": source})).await.unwrap_err().contains("must name its kinds"));
        fixture.add("p", json!({"source": source, "match": {"kinds": [{"kinds": ["ConfigMap"]}]}})).await;
        let twin = map("a", "web", "x");
        assert_eq!(fixture.judge(&create(&twin)).await, ["p: the host x clashes with x of the ConfigMap shop"]);
        let update = request(json!({"operation": "UPDATE", "object": twin, "oldObject": twin}));
        for review in [create(&map("a", "shop", "x")), create(&map("b", "web", "y")), update] {
            assert_eq!(fixture.judge(&review).await, [""; 0]);
        }
    }
}
