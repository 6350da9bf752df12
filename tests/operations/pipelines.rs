//! `witgate export`, and `helm template | witgate test` against what the API server itself does.

mod objects;
mod progress;
mod stages;
mod verdicts;

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use witgate_tests::{Output, TestCluster, User, documents, repository, run, text, wait, witgate_binary};

/// How many objects an export lists at a time.
const PAGE: usize = 500;

fn fixture(name: &str) -> PathBuf {
    repository().join("tests/operations/pipelines").join(name)
}

/// The chart `web` as YAML.
async fn helm_template(user: &User, namespace: &str, values: &str) -> String {
    let mut helm = user.command("helm");
    run(helm.args(["template", "web"]).arg(fixture("web")).args(["-n", namespace, "--set", values])).await.success()
}

/// Pipes `manifests` into `witgate test`, which is given no way to reach the cluster.
async fn test(user: &User, export: &Path, manifests: &str, flags: &[&str]) -> Output {
    let piped = tempfile::NamedTempFile::new().unwrap();
    fs::write(&piped, manifests).unwrap();
    let mut command = user.command(witgate_binary());
    command.env("KUBECONFIG", "/nonexistent").args(["test", "-o", "json", "-f"]).arg(export).args(flags);
    witgate_tests::run_with(&mut command, File::open(&piped).unwrap().into()).await
}

fn results(output: &Output) -> Vec<Value> {
    let results: Option<Vec<Value>> = serde_json::from_str(&output.stdout).expect(&output.stderr);
    results.unwrap_or_default()
}

async fn export(user: &User, directory: &Path, flags: &[&str]) -> String {
    let output = run(user.command(witgate_binary()).arg("export").arg(directory).args(flags)).await;
    assert_eq!(output.clone().success(), "");
    output.stderr
}

async fn push(user: &User, cluster: &TestCluster, guest: &str, flags: &[&str]) {
    let file = cluster.file("module.wasm", witgate_test_guests::bytes(guest));
    run(user.command(witgate_binary()).arg("push").arg(file).args(flags)).await.success();
}

async fn enforce(cluster: &TestCluster, manifests: &str) {
    for object in documents(manifests) {
        let admin = cluster.admin();
        wait("its kind", async || admin.api(text(&object, "/apiVersion"), text(&object, "/kind")).await).await;
        cluster.ready(&admin.apply(&object).await.unwrap()).await;
    }
}

/// The text of all its YAML files.
fn contents(directory: &Path) -> String {
    let files = witgate_manifest::find(&[directory.to_owned()], witgate_manifest::Depth::All).unwrap();
    files.iter().filter(|file| !file.is_component()).map(|file| fs::read_to_string(&file.path).unwrap()).collect()
}

#[tokio::test]
async fn a_second_export_drops_what_is_gone_and_keeps_what_is_not_its_own() {
    let (cluster, directory) = (TestCluster::shared().await, tempfile::tempdir().unwrap());
    let (tenant, exported) = (cluster.tenant("export").await, directory.path().join("with space"));
    let policy = |name: &str, source: Value| {
        let spec = json!({"source": source, "match": {"kinds": [{"apiGroups": [""], "kinds": ["ConfigMap"]}]}});
        json!({"apiVersion": "witgate.dev/v1alpha1", "kind": "WasmPolicy", "metadata": {"name": name}, "spec": spec})
    };
    let (long, never) = ("n".repeat(253), json!({"cel": {"validations": [{"expression": "false", "message": "no"}]}}));
    cluster.ready(&tenant.apply(policy(&long, never)).await.unwrap()).await;
    let unloaded = tenant.apply(policy("unloaded", json!({"module": "absent"}))).await.unwrap();
    cluster.not_ready(&unloaded, "ModuleNotFound").await;
    let said = export(&tenant, &exported, &[]).await;
    assert!(said.contains("unloaded is exported to fail on all that it matches"), "{said}");

    let mine = exported.join("policies/mine.yaml");
    fs::write(&mine, "{apiVersion: v1, kind: ConfigMap, metadata: {name: mine}}").unwrap();
    let messages = async || {
        let results = results(&test(&tenant, &exported, "", &[]).await);
        results.iter().map(|result| text(result, "/msg").chars().take(24).collect()).collect::<Vec<String>>()
    };
    assert_eq!(messages().await, ["no", "the policy is not loaded"]);

    tenant.delete("witgate.dev/v1alpha1", "WasmPolicy", "unloaded").await.unwrap();
    export(&tenant, &exported, &[]).await;
    assert_eq!(messages().await, ["no"]);
    assert!(mine.exists() && !contents(&exported).contains("unloaded"));

    let secret =
        |index| tenant.create(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": format!("s{index}")}}));
    stream::iter(0..=PAGE).map(secret).buffer_unordered(16).try_collect::<Vec<_>>().await.unwrap();
    export(&tenant, &exported, &["--include", "secrets"]).await;
    assert_eq!(contents(&exported.join("data")).matches("kind: Secret").count(), PAGE + 1);

    let rego =
        r#"package p violation[{"msg": "no"}] { witgate.list({"apiVersion": "v1", "kind": "PersistentVolume"}) }"#;
    let mut prying = policy("prying", json!({"rego": rego}));
    prying["spec"]["serviceAccountName"] = "default".into();
    cluster.ready(&tenant.apply(prying).await.unwrap()).await;
    let said = export(cluster.admin(), &exported, &["-n", tenant.namespace()]).await;
    assert!(said.contains("left out: persistentvolumes, which only a tenant's policy looks up"), "{said}");

    let (before, stranger) = (contents(&exported), cluster.user("stranger", tenant.namespace()).await);
    let refusal = run(stranger.command(witgate_binary()).arg("export").arg(&exported)).await.failure();
    assert!(refusal.contains("you may not list the wasmpolicies of the namespace export"), "{refusal}");
    assert_eq!(contents(&exported), before);
}
