//! Killing the controller or the API server at any moment loses no object and leaves no orphan.

use std::{collections::BTreeMap, time::Duration};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};
use witgate_tests::wait;

use crate::site::*;

const NAMESPACES: usize = 20;
const SEED: u64 = 4;

/// The UID and the data of every generated object, by namespace and name.
async fn generated(site: &Site) -> BTreeMap<String, (String, Value)> {
    let path = "/api/v1/configmaps?labelSelector=witgate.dev/managed";
    let list: Value = wait("a list", async || site.admin.get_text(path).await).await.parse().expect("JSON");
    let entry = |object: &Value| {
        let place = format!("{}/{}", text(&object["metadata"]["namespace"]), text(&object["metadata"]["name"]));
        (place, (uid(object).to_owned(), object["data"]["round"].clone()))
    };
    list["items"].as_array().expect("a list").iter().map(entry).collect()
}

async fn desire(site: &Site, names: &[String], round: usize) -> Value {
    let jinja: String = names.iter().map(|name| config_map(name, &format!("round: '{round}'"))).collect();
    let more = json!({"forEach": {"labelSelector": {"matchLabels": {"crash": "test"}}}, "pruneLimit": 10_000});
    let manifest = site.manifest(&site.name, &jinja, more);
    wait("the template to be admitted", async || site.admin.apply(&manifest).await).await
}

#[tokio::test]
async fn crashes_during_creation_change_and_pruning_lose_no_object_and_leave_no_orphan() {
    let site = Site::alone("crash").await;
    for number in 0..NAMESPACES {
        let metadata = json!({"name": format!("crashed-{number}"), "labels": {"crash": "test"}});
        site.admin.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})).await.unwrap();
    }
    let mut random = StdRng::seed_from_u64(SEED);
    let names = |round: usize| ["lasting".to_owned(), format!("a{round}"), format!("b{round}")];
    site.cluster.ready(&desire(&site, &names(0), 0).await).await;
    let lasting: BTreeMap<_, _> =
        generated(&site).await.into_iter().filter(|(place, _)| place.ends_with("lasting")).collect();

    // Each round creates, changes and prunes. The next comes before it has finished, so what was half made must go.
    for round in 1..=8 {
        let audit = site.cluster.audit();
        desire(&site, &names(round), round).await;
        let (verb, moment) = (if round % 2 == 0 { "delete" } else { "patch" }, random.random_range(1..NAMESPACES));
        let has_come = async || {
            audit.writes().iter().filter(|write| write.resource == "configmaps" && write.verb == verb).count() >= moment
        };
        wait("the moment to crash", has_come).await;
        tokio::time::sleep(Duration::from_millis(random.random_range(0..30))).await;
        if round == 5 {
            site.cluster.restart_api_server().await;
        } else {
            site.cluster.controller().restart().await;
        }
    }
    site.cluster.ready(&desire(&site, &names(9), 9).await).await;

    let found = generated(&site).await;
    let mut expected: Vec<_> =
        (0..NAMESPACES).flat_map(|number| names(9).map(|name| format!("crashed-{number}/{name}"))).collect();
    expected.sort();
    assert_eq!(found.keys().cloned().collect::<Vec<_>>(), expected);
    assert!(found.values().all(|(_, round)| round == "9"));
    assert!(lasting.iter().all(|(place, (uid, _))| found[place].0 == *uid), "an object was deleted and made again");

    site.admin.delete(WITGATE, CLUSTER_TEMPLATE, &site.name).await.unwrap();
    wait("pruning to begin", async || generated(&site).await.len() < expected.len()).await;
    site.cluster.controller().restart().await;
    wait("every object to go", async || generated(&site).await.is_empty()).await;
}
