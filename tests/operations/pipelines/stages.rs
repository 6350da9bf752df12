//! `test --as-cluster` shows mutators and validators what the API server shows its webhooks.

use std::{
    collections::BTreeMap,
    fs,
    sync::{Arc, Mutex},
};

use regex::Regex;
use serde_json::{Value, json};
use witgate_tests::{JsonServer, Setup, TestCluster, User, documents, text, wait};

use super::{fixture, results, test};

/// Only objects with this label are sent to the test's webhooks.
const MARK: &str = "test.witgate.dev/stages";

/// What the manual lists as not filled in.
const NOT_FILLED: [&str; 7] = [
    "/metadata/creationTimestamp",
    "/metadata/managedFields",
    "/status/conditions/0/lastTransitionTime",
    "/status/lastPhaseTransitionTime",
    "/status/podIPs",
    "/spec/ipFamilies",
    "/spec/ipFamilyPolicy",
];

/// By stage, kind and name.
type Shown = BTreeMap<String, Value>;

fn record(shown: &mut Shown, stage: &str, object: &Value) {
    let uid = Regex::new(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}").unwrap();
    let random = Regex::new(r#"(kube-api-access-|generated-)[a-z0-9]{5}""#).unwrap();
    let written = object.to_string();
    let mut object: Value = random.replace_all(&uid.replace_all(&written, "UID"), "${1}xxxxx\"").parse().unwrap();
    for path in NOT_FILLED {
        let (parent, field) = path.rsplit_once('/').unwrap();
        object.pointer_mut(parent).and_then(Value::as_object_mut).and_then(|fields| fields.remove(field));
    }
    shown.insert(format!("{stage} {} {}", object["kind"], object["metadata"]["name"]), object);
}

/// A mutator whose patch fails objects in both stages, so the trace holds what it was shown in each.
async fn shown_offline(admin: &User, objects: &[Value], surroundings: &str) -> Shown {
    let directory = tempfile::tempdir().unwrap();
    let parameters = json!({"mode": "deny", "patch": [{"op": "remove", "path": "/absent"}]});
    let spec = json!({"source": {"module": "witness"}, "parameters": parameters, "match": {"kinds": [{}]}});
    let policy = json!({
        "apiVersion": "witgate.dev/v1alpha1", "kind": "ClusterWasmPolicy", "metadata": {"name": "a"}, "spec": spec,
    });
    fs::write(directory.path().join("witness.wasm"), witgate_test_guests::bytes("misbehave-mutator")).unwrap();
    fs::write(directory.path().join("policy.json"), policy.to_string()).unwrap();
    fs::write(directory.path().join("surroundings.yaml"), surroundings).unwrap();
    let flags = ["--as-cluster", "--no-expand", "--trace", "-n", admin.namespace()];
    let output = test(admin, directory.path(), &json!(objects).to_string(), &flags).await;
    let mut shown = Shown::new();
    for result in results(&output).iter().filter(|result| result["violatingObject"]["metadata"]["labels"][MARK] == "") {
        let inputs = text(result, "/trace").lines().filter_map(|line| line.strip_prefix("  input: "));
        for (stage, input) in ["validating", "mutating"].into_iter().zip(inputs) {
            record(&mut shown, stage, &input.parse::<Value>().unwrap()["object"]);
        }
    }
    assert_eq!(shown.len(), 2 * objects.len(), "{:?} {}", shown.keys(), output.stderr);
    shown
}

/// Has a mutating and a validating webhook record the marked objects.
async fn listen(admin: &User, shown: Arc<Mutex<Shown>>) -> JsonServer {
    let server = JsonServer::start(move |path, review| {
        record(&mut shown.lock().unwrap(), &path[1..], &review["request"]["object"]);
        let response = json!({"uid": review["request"]["uid"], "allowed": true});
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
    })
    .await;
    for stage in ["Mutating", "Validating"] {
        let webhook = json!({
            "name": "stages.test.witgate.dev",
            "clientConfig": {"url": server.url(&stage.to_lowercase()), "caBundle": server.ca_bundle()},
            "rules": [{"apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*"], "operations": ["CREATE"]}],
            "objectSelector": {"matchLabels": {MARK: ""}},
            "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 30,
        });
        let configuration = json!({
            "apiVersion": "admissionregistration.k8s.io/v1", "kind": format!("{stage}WebhookConfiguration"),
            "metadata": {"name": "stages"}, "webhooks": [webhook],
        });
        admin.create(configuration).await.unwrap();
    }
    server
}

#[tokio::test]
async fn both_stages_are_shown_what_the_api_server_shows_them() {
    let cluster = TestCluster::start(Setup::bare()).await;
    let admin = cluster.admin().within("default");
    let read = |name| fs::read_to_string(fixture(name)).unwrap();
    let surroundings = ["surroundings.yaml", "stages-surroundings.yaml"].map(read).join("---\n");
    admin.apply(&surroundings).await.unwrap();
    let mut objects = documents(&read("stages.yaml"));
    for object in &mut objects {
        object["metadata"]["labels"][MARK] = "".into();
    }
    let offline = shown_offline(&admin, &objects, &surroundings).await;

    let heard = Arc::<Mutex<Shown>>::default();
    let _webhooks = listen(&admin, heard.clone()).await;
    // The API server learns of the webhooks and the surroundings by watches.
    let agree = async || {
        for object in &objects {
            admin.dry_run().create(object).await.map_err(|refusal| refusal.message)?;
        }
        let heard = heard.lock().unwrap();
        let patches = offline
            .iter()
            .map(|(name, object)| (name, json_patch::diff(object, heard.get(name).unwrap_or(&Value::Null))));
        let differences: Vec<_> =
            patches.filter(|(_, patch)| !patch.is_empty()).map(|(name, patch)| format!("{name}: {patch}")).collect();
        if differences.is_empty() { Ok(()) } else { Err(differences.join("\n")) }
    };
    wait("the API server to show its webhooks the same", agree).await;
}
