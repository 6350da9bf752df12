//! The objects that policies are shown offline are those that the API server and its controllers make.

use std::{collections::BTreeMap, fs};

use regex::Regex;
use serde_json::{Value, json};
use witgate_tests::{Setup, TestCluster, documents, text, wait};

use super::{export, fixture, helm_template, results, test};

const KINDS: [(&str, &str); 12] = [
    ("v1", "Pod"),
    ("v1", "Service"),
    ("v1", "Secret"),
    ("v1", "PersistentVolumeClaim"),
    ("apps/v1", "Deployment"),
    ("apps/v1", "ReplicaSet"),
    ("apps/v1", "StatefulSet"),
    ("apps/v1", "DaemonSet"),
    ("batch/v1", "Job"),
    ("batch/v1", "CronJob"),
    ("networking.k8s.io/v1", "Ingress"),
    ("networking.k8s.io/v1", "NetworkPolicy"),
];

/// What the manual lists as not filled in, by kind.
const NOT_FILLED: [(&str, &str); 7] = [
    ("Service", "/spec/clusterIP"),
    ("Service", "/spec/clusterIPs"),
    ("Service", "/spec/ipFamilies"),
    ("Service", "/spec/ipFamilyPolicy"),
    ("Service", "/spec/ports/0/nodePort"),
    ("Job", "/labels"),
    ("Pod", "/spec/affinity"),
];

/// Says each object of a kind back.
fn echo((_, kind): &(&str, &str)) -> String {
    let rego = "package echo\nviolation contains {\"msg\": json.marshal(input.review.object)} if true";
    let spec = json!({"source": {"rego": rego}, "match": {"kinds": [{"kinds": [kind]}]}});
    let metadata = json!({"name": kind.to_lowercase()});
    format!(
        "{}\n",
        json!({"apiVersion": "witgate.dev/v1alpha1", "kind": "ClusterWasmPolicy", "metadata": metadata, "spec": spec})
    )
}

/// By kind and the first word of the name, without what is drawn at random.
fn comparable(objects: impl Iterator<Item = Value>) -> BTreeMap<String, Value> {
    let random = Regex::new(r#"(kube-api-access-|(-hash|-uid|job-name)":")[^"]*"#).unwrap();
    let entry = |object: Value| {
        let (kind, name) = (text(&object, "/kind"), text(&object, "/metadata/name").split('-').next().unwrap());
        let parts = json!({"labels": object["metadata"]["labels"], "spec": object["spec"], "type": object["type"], "data": object["data"]});
        let mut parts: Value = serde_json::from_str(&random.replace_all(&parts.to_string(), "$1")).unwrap();
        for (_, path) in NOT_FILLED.iter().filter(|(listed_kind, _)| *listed_kind == kind) {
            let (parent, field) = path.rsplit_once('/').unwrap();
            parts.pointer_mut(parent).and_then(Value::as_object_mut).and_then(|fields| fields.remove(field));
        }
        (format!("{kind} {name}"), parts)
    };
    objects.map(entry).collect()
}

#[tokio::test]
async fn defaults_and_implied_objects_are_those_of_kubernetes() {
    let (cluster, directory) = (TestCluster::start(Setup::new()).await, tempfile::tempdir().unwrap());
    let admin = cluster.admin().within(cluster.tenant_named("team").await.namespace());
    admin.apply(fs::read_to_string(fixture("surroundings.yaml")).unwrap()).await.unwrap();
    cluster.start_workload_controllers().await;
    let said = export(&admin, directory.path(), &["-n", "team"]).await;
    assert!(said.contains("found no policy"), "{said}");
    let chart = helm_template(&admin, "team", "image=nginx").await;
    let nothing = test(&admin, directory.path(), &chart, &[]).await.failure();
    assert!(nothing.contains("error: found no policy"), "{nothing}");

    fs::write(directory.path().join("echo.json"), KINDS.iter().map(echo).collect::<String>()).unwrap();
    let echoed = results(&test(&admin, directory.path(), &chart, &[]).await);
    let parse = |result: &Value| {
        let message = text(result, "/msg");
        serde_json::from_str(&message[message.find('{').expect(message)..]).unwrap()
    };
    let offline = comparable(echoed.iter().map(parse));
    assert_eq!(offline.len(), 18, "{:?}", offline.keys());

    for object in documents(&chart).iter().filter(|object| !object.is_null()) {
        admin.create(object).await.unwrap();
    }
    admin.kubectl("-n team create job nightly-now --from=cronjob/nightly".split(' ')).await.success();
    let stored = async || {
        let mut all = Vec::new();
        for (api_version, kind) in KINDS {
            let typed = |mut object: Value| {
                object["kind"] = kind.into();
                object
            };
            all.extend(admin.list(api_version, kind).await.into_iter().map(typed));
        }
        let all = comparable(all.into_iter());
        if all.keys().eq(offline.keys()) { Ok(all) } else { Err(format!("{:?}", all.keys())) }
    };
    let differences: Vec<_> = (wait("the controllers' objects", stored).await.iter())
        .map(|(name, stored)| (name, json_patch::diff(&offline[name], stored)))
        .filter(|(_, patch)| !patch.is_empty())
        .map(|(name, patch)| format!("{name}: {patch}"))
        .collect();
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
