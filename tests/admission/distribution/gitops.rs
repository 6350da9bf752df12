//! Modules as manifests, and going back to an earlier revision.

use std::fs;

use witgate_test_guests::bytes;
use witgate_tests::{Stub, TestCluster, documents, run, witgate_binary};

use super::*;

#[tokio::test]
async fn a_printed_module_applies_in_any_order_and_again_without_change() {
    let cluster = TestCluster::shared().await;
    let component = with_note(&bytes("misbehave"), &noise(500 << 10, 1));
    let file = cluster.file("large.wasm", &component);
    let print = async |flags: &[&str]| {
        let mut command = cluster.admin().command(witgate_binary());
        run(command.env("KUBECONFIG", "absent").arg("push").arg(&file).args(["--name", "large"]).args(flags)).await
    };
    let printed = print(&["-o", "yaml"]).await.success();
    assert!(printed == print(&["-o", "yaml"]).await.success());
    let mut objects = documents(&printed);
    assert!(objects.len() > 3 && objects.iter().all(|object| object["metadata"]["namespace"].is_null()));
    assert!(print(&["-o", "json"]).await.json()["items"] == json!(objects));
    assert_eq!(print(&["-o", "json", "-n", "no"]).await.json()["items"][0]["metadata"]["namespace"], "no");
    let policy = denying("pulled", json!({"module": "large"}));

    let all = cluster.file("all.yaml", format!("{printed}---\n{policy}\n---\n{}\n", config_map("judged", json!({}))));
    was_judged(cluster.admin().witgate(["test", "-f", all.to_str().unwrap()]).await);

    objects.push(policy);
    for (mode, is_reversed) in [("false", false), ("false", true), ("true", false), ("true", true)] {
        let tenant = cluster.tenant("gitops").await;
        let mut texts: Vec<_> =
            printed.split("---\n").map(str::to_owned).chain([format!("{}\n", objects.last().unwrap())]).collect();
        if is_reversed {
            texts.reverse();
        }
        let (file, mode) =
            (cluster.file("module.yaml", format!("---\n{}", texts.join("---\n"))), format!("--server-side={mode}"));
        let kubectl = async |verb| tenant.kubectl([verb, mode.as_str(), "-f", file.to_str().unwrap()]).await.success();
        kubectl("apply").await;
        cluster.ready(&tenant.get(API, "WasmModule", "large").await.unwrap()).await;
        let applied = cluster.ready(&tenant.get(API, "WasmPolicy", "pulled").await.unwrap()).await;
        assert_eq!(applied["status"]["active"]["digest"], digest(&component));
        refused(probe(&tenant, json!({})).await, &["pulled is in force"]);

        let versions = async || {
            let stored = [tenant.list(API, "WasmModuleChunk").await, tenant.list(API, "WasmModule").await].concat();
            stored.into_iter().map(|mut object| object["metadata"]["resourceVersion"].take()).collect::<Vec<_>>()
        };
        let before = versions().await;
        kubectl("apply").await;
        assert_eq!(versions().await, before);
    }

    let of_cluster = cluster.file("cluster.yaml", print(&["-o", "yaml", "--cluster"]).await.success());
    cluster.admin().kubectl(["apply", "-f", of_cluster.to_str().unwrap()]).await.success();
    cluster.ready(&cluster.admin().get(API, "ClusterWasmModule", "large").await.unwrap()).await;
}

#[tokio::test]
async fn push_waits_for_its_policies_and_says_how_to_roll_back() {
    let cluster = TestCluster::shared().await;
    let (tenant, file) = (cluster.tenant("rollback").await, cluster.file("judge.wasm", ""));
    let build = |number: u8| with_note(&bytes("misbehave"), &[number]);
    let push = async |component: Vec<u8>| {
        fs::write(&file, component).unwrap();
        let output = tenant.witgate(["push", file.to_str().unwrap(), "--name=judge"]).await;
        output.clone().success();
        output.stderr
    };
    let in_force = async |policy| tenant.refresh(policy).await.unwrap()["status"]["active"]["digest"].take();
    assert_eq!(push(build(1)).await, "");
    let following = enforce(&cluster, &tenant, denying("following", json!({"module": "judge"}))).await;
    let advice = push(build(2)).await;
    assert_eq!(in_force(&following).await, digest(&build(2)));

    let listed = tenant.kubectl(["get", "wasmmodule", "judge", "-o", "jsonpath={.spec.revisions[*].digest}"]).await;
    assert_eq!(listed.success(), format!("{} {}", digest(&build(2)), digest(&build(1))));
    let source = json!({"module": advice.split_whitespace().last().unwrap()});
    let rolled_back = enforce(&cluster, &tenant, denying("rolled-back", source)).await;
    for number in 3..7 {
        upload(&tenant, "judge", &build(number)).await;
    }
    push(build(7)).await;
    assert_eq!(cluster.ready(&rolled_back).await["status"]["active"]["digest"], digest(&build(1)));

    mentions(&push(bytes("misbehave-template")).await, &["following does not run this revision", "not a policy"]);
    assert_eq!(in_force(&following).await, digest(&build(7)));
}

#[tokio::test]
async fn diff_takes_a_module_from_among_the_files() {
    let cluster = TestCluster::shared().await;
    let (tenant, file) = (cluster.tenant("diff").await, witgate_test_guests::path("misbehave-template"));
    reader(&tenant, "maker", &["namespaces"]).await;
    let rules = json!([{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "create", "patch"]}]);
    grant(
        &tenant,
        "writes",
        json!({"kind": "ServiceAccount", "name": "maker", "namespace": tenant.namespace()}),
        rules,
    )
    .await;
    let module = tenant.witgate(["push", file.to_str().unwrap(), "--name=maker", "-o=yaml"]).await.success();
    let template =
        with(generating("made", json!({"module": "maker"}), "new"), json!({"spec": {"serviceAccountName": "maker"}}));
    let diff = async |text: String| {
        tenant.witgate(["diff", "-f", cluster.file("all.yaml", text).to_str().unwrap()]).await.success()
    };
    mentions(&diff(template.to_string()).await, &["there is no WasmModule"]);
    mentions(&diff(format!("{module}---\n{template}\n")).await, &["+ create", "made"]);
}

#[tokio::test]
async fn a_push_that_cannot_learn_the_pins_stops_unless_it_may_not_know_them() {
    let machine = tempfile::tempdir().unwrap();
    fs::write(machine.path().join("judge.wasm"), bytes("misbehave")).unwrap();
    for (status, goes_on) in [(500, false), (403, true)] {
        let server = Stub::start(move |_| Reply::Status(status, "content-type", "text/plain".to_owned())).await;
        let config = json!({
            "current-context": "stub",
            "contexts": [{"name": "stub", "context": {"cluster": "stub"}}],
            "clusters": [{"name": "stub", "cluster": {"server": format!("http://{}", server.host())}}],
        });
        fs::write(machine.path().join("kubeconfig"), config.to_string()).unwrap();
        let mut push = tokio::process::Command::new(witgate_binary());
        push.args(["push", "judge.wasm", "--kubeconfig=kubeconfig", "--cache-dir=cache"]).current_dir(machine.path());
        mentions(&run(&mut push).await.failure(), &["cannot push WasmModule default/judge"]);
        assert_eq!(server.requests().iter().any(|request| request.path.contains("wasmmodules")), goes_on, "{status}");
    }
}
