//! Rego with libraries in a cluster: uploaded, pulled, inline, and as the first release stored it.

use std::fs;

use witgate_api::model::Owner;
use witgate_modules::{Package, Store};
use witgate_tests::{Access, Setup, TestCluster, text};

use super::*;
use crate::decisions::decisions;

const POLICY: &str =
    "package p\nviolation contains {\"msg\": data.lib.words.message} if input.review.object.metadata.labels.bad\n";
const LIBRARY: &str = "package lib.words\nmessage := \"from the library\"\n";
/// Its message is on a Service, which an export holds only if it has seen this lookup.
const LOOKING: &str = r#"package lib.words
message := witgate.get({"apiVersion": "v1", "kind": "Service", "name": "words"}).metadata.annotations.message
"#;

#[tokio::test]
async fn a_source_is_stored_small_and_its_libraries_last_through_a_restart_an_export_and_a_replay() {
    let registry = Registry::start(Access::Open).await;
    let values = json!({"registries": [{"prefix": registry.host(), "plainHTTP": true}], "shutdownDelaySeconds": 0});
    let cluster = TestCluster::start(Setup::new().values(values)).await;
    let tenant = cluster.tenant("sources").await;
    let policy = |name, source| object("WasmPolicy", name, json!({"source": source, "match": kinds("", "ConfigMap")}));
    fs::create_dir_all(registry.path("words/lib")).unwrap();
    registry.write("words/policy.rego", POLICY);
    registry.write("words/lib/words.rego", LIBRARY);

    // A registry gets the file that wasmtime runs, and the cluster gets one small chunk either way.
    tenant.witgate(["push", registry.path("words").to_str().unwrap()]).await.success();
    let reference = registry.witgate(&format!("push words oci://{}/", registry.host())).await.success();
    registry.tool("oras", &format!("pull --plain-http {}", reference.trim())).await.success();
    registry.witgate("build words").await.success();
    let built = fs::read(registry.path("words/words.wasm")).unwrap();
    assert!(fs::read(registry.path("words.wasm")).unwrap() == built);
    let uploaded = enforce(&cluster, &tenant, policy("uploaded", json!({"module": "words"}))).await;
    let pulled = enforce(&cluster, &tenant, policy("pulled", json!({"oci": reference.trim()}))).await;
    assert_eq!(uploaded["status"]["active"]["module"], pulled["status"]["active"]["module"]);
    let chunks = tenant.list(API, "WasmModuleChunk").await;
    assert!(matches!(&chunks[..], [only] if text(only, "/spec/data").len() < 600), "{chunks:?}");

    let store = Store::new(tenant.client(), Owner::Tenant(tenant.namespace().to_owned()));
    witgate_modules::push(&store, "released", &Package::whole(&built).unwrap(), drop).await.unwrap();
    let pinned = policy("released", json!({"module": format!("released@{}", digest(&built))}));
    assert_eq!(enforce(&cluster, &tenant, pinned).await["status"]["active"]["digest"], digest(&built));

    reader(&tenant, "reader", &["services"]).await;
    let metadata = json!({"name": "words", "annotations": {"message": "looked up"}});
    let service =
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": 80}]}});
    tenant.create(service).await.unwrap();
    let inline = |library: &str| {
        let written = policy("inline", json!({"rego": POLICY, "libs": ["package lib.unused", library]}));
        with(written, json!({"spec": {"serviceAccountName": "reader"}}))
    };
    enforce(&cluster, &tenant, inline(LOOKING)).await;
    let broken = inline("package lib.words\nmessage := nothing(1)");
    refused(tenant.apply(&broken).await, &["spec.source.libs[1]:2:12: "]);
    refused(tenant.apply(inline(&"#".repeat(256 << 10))).await, &["source-size limit"]);

    let (admin, guard) = (cluster.admin(), "witgate-guard");
    admin.delete("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", guard).await.unwrap();
    let stored = witgate_tests::wait("the guard to go", async || tenant.apply(&broken).await).await;
    cluster.not_ready(&stored, "spec.source.libs[1]:2").await;
    cluster.upgrade(json!({})).await.success();
    cluster.controller().restart().await;
    cluster.serving().await;
    let all = [
        "[uploaded] from the library",
        "[pulled] from the library",
        "[released] from the library",
        "[inline] looked up",
    ];
    refused(tenant.create(config_map("web", json!({"bad": "yes"}))).await, &all);

    let recorded = decisions(&tenant).await;
    assert_eq!(recorded.len(), all.len());
    for decision in &recorded {
        mentions(&tenant.witgate(["replay", text(decision, "/id")]).await.success(), &["is the same"]);
    }
    let (exported, judged) =
        (registry.path("exported"), registry.write("map.json", config_map("a", json!({"bad": "yes"})).to_string()));
    let [exported, judged] = [&exported, &judged].map(|path| path.to_str().unwrap());
    tenant.witgate(["export", exported, "-n", tenant.namespace()]).await.success();
    let verdict = tenant.witgate(["test", "-f", exported, "-f", judged, "-n", tenant.namespace()]).await;
    assert_eq!(verdict.stdout.matches("from the library").count(), 3, "{verdict:?}");
    mentions(&verdict.stdout, &["looked up"]);
}
