//! The command line and registries, with no cluster.

use std::{fs, os::unix::fs::PermissionsExt};

use witgate_test_guests::bytes;
use witgate_tests::{Access, Stub, items, run, text, witgate_binary};

use super::*;

#[tokio::test]
async fn oras_finds_the_standard_layout_and_the_same_file() {
    let (registry, component) = (Registry::start(Access::Password).await, bytes("misbehave"));
    let reference = registry.push("team/judge:1.0", &component).await;
    let tagged = format!("{}/team/judge:1.0", registry.host());
    let resolved = registry.tool("oras", &format!("resolve {tagged}")).await.success();
    assert_eq!(reference, format!("{tagged}@{}", resolved.trim()));

    let manifest = registry.tool("oras", &format!("manifest fetch {tagged}")).await.json();
    assert_eq!(manifest["mediaType"], "application/vnd.oci.image.manifest.v1+json");
    assert_eq!(manifest["config"]["mediaType"], "application/vnd.wasm.config.v0+json");
    assert_eq!(
        items(&manifest["layers"]).map(|layer| text(layer, "/mediaType")).collect::<Vec<_>>(),
        ["application/wasm"]
    );
    let config = registry.tool("oras", &format!("manifest fetch-config {tagged}")).await.json();
    assert_eq!([&config["architecture"], &config["os"]], ["wasm", "wasip2"]);
    assert_eq!(config["layerDigests"], json!([digest(&component)]));
    text(&config, "/created").parse::<jiff::Timestamp>().unwrap();
    assert_eq!(config["component"]["exports"].as_array().unwrap().iter().filter(|name| *name == "review").count(), 1);
    assert!(items(&config["component"]["imports"]).all(|name| text(name, "").contains(':')), "{config}");
    registry.tool("oras", &format!("pull {tagged}")).await.success();
    assert!(fs::read(registry.path("judge.wasm")).unwrap() == component);

    let inspected = registry.witgate(&format!("inspect oci://{tagged} -o json")).await.json();
    assert_eq!([&inspected["reference"], &inspected["digest"]], [&reference, &digest(&component)]);
    mentions(&registry.witgate(&format!("inspect oci://{tagged}")).await.success(), &[&reference]);

    let (host, pin) = (registry.host(), resolved.trim());
    for (typed, printed) in [
        (format!("judge.wasm {host}/team/judge:2"), "team/judge:2"),
        (format!("oci://{host}/team/judge judge.wasm"), "team/judge:latest"),
        (format!("judge.wasm oci://{host}/other/"), "other/judge:latest"),
    ] {
        assert_eq!(registry.witgate(&format!("push {typed}")).await.success(), format!("{host}/{printed}@{pin}\n"));
    }
    for (typed, cause) in [
        (format!("oci://{tagged}"), "name the component too"),
        (format!("judge.wasm oci://{reference}"), "the digest follows from the file"),
        (format!("judge.wasm https://{tagged}"), "with no https://"),
        ("judge.wasm pushed.wasm".to_owned(), "one component at a time"),
        (format!("config.json oci://{tagged}"), "not WebAssembly"),
    ] {
        mentions(&registry.witgate(&format!("push {typed}")).await.failure(), &[cause]);
    }
}

#[tokio::test]
async fn what_oras_pushes_runs_if_its_layer_is_wasm() {
    let registry = Registry::start(Access::Open).await;
    registry.write("judge.wasm", bytes("misbehave"));
    let pushed = async |files: &str| {
        let arguments = format!("push --plain-http --format json {}/judge:1 {files}", registry.host());
        json!({"oci": registry.tool("oras", &arguments).await.json()["reference"]})
    };
    was_judged(test_with(&registry, pushed("judge.wasm:application/wasm").await, "").await);
    for (files, cause) in [("judge.wasm", "layer.v1.tar"), ("judge.wasm:application/wasm ca.pem", "it has 2 layers")] {
        let refusal = test_with(&registry, pushed(files).await, "").await.failure();
        mentions(&refusal, &["all.yaml:1:", cause, "witgate push"]);
    }
    let tag_alone = test_with(&registry, json!({"oci": format!("{}/judge:1", registry.host())}), "").await.failure();
    mentions(&tag_alone, &["a tag can be moved", "/judge:1@sha256:"]);
}

#[tokio::test]
async fn suites_and_templates_name_artifacts_too() {
    let registry = Registry::start(Access::Password).await;
    let policy = denying("pulled", json!({"oci": registry.push("judge", &bytes("misbehave")).await}));
    registry.write("policy.yaml", policy.to_string());
    registry.write(
        "object.yaml",
        with(config_map("judged", json!({})), json!({"metadata": {"namespace": "default"}})).to_string(),
    );
    let case =
        json!({"name": "denied", "object": "object.yaml", "assertions": [{"violations": 1, "message": "in force"}]});
    let tests = json!([{"name": "pulled", "policy": "policy.yaml", "cases": [case]}]);
    registry.write(
        "suite.yaml",
        json!({"apiVersion": "test.gatekeeper.sh/v1alpha1", "kind": "Suite", "tests": tests}).to_string(),
    );
    registry.witgate("verify suite.yaml").await.success();

    let source = json!({"oci": registry.push("maker", &bytes("misbehave-template")).await});
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "default"}});
    registry.write("all.yaml", format!("{}\n---\n{namespace}\n", generating("made", source, "pulled")));
    assert_eq!(registry.witgate("render -f all.yaml -o json").await.json()[0]["data"]["text"], "pulled");
}

#[tokio::test]
async fn credentials_come_from_dockers_config_and_its_helpers() {
    let registry = Registry::start(Access::Password).await;
    let (host, source) = (registry.host(), json!({"oci": registry.push("judge", &bytes("misbehave")).await}));
    let helper = r#"#!/bin/sh
        [ "$1 $(cat)" = "get $HOST" ] && echo "{\"Username\": \"pusher\", \"Secret\": \"$SECRET\"}""#;
    fs::set_permissions(registry.write("docker-credential-test", helper), fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!("{}:{}", registry.path("").display(), std::env::var("PATH").unwrap());
    let push = async |config: Value| {
        registry.write("config.json", config.to_string());
        let mut command = registry.command(witgate_binary());
        command.args(["push", "pushed.wasm", &format!("oci://{host}/again")]);
        run(command.envs([("PATH", path.as_str()), ("HOST", host), ("SECRET", Registry::PASSWORD)])).await
    };
    push(json!({"credHelpers": {host: "test"}})).await.success();
    push(json!({"auths": {host: {}}, "credsStore": "test"})).await.success();
    mentions(&push(json!({"credsStore": "absent"})).await.failure(), &["credential helper", "docker login"]);
    mentions(&push(json!({})).await.failure(), &["has no credentials", &format!("docker login {host}")]);
    mentions(&push(registry.docker_config("wrong")).await.failure(), &["refuses access with these credentials"]);
    mentions(&test_with(&registry, source, "").await.failure(), &["cannot pull", "refuses access"]);

    registry.write("config.json", registry.docker_config(Registry::PASSWORD).to_string());
    fs::rename(registry.path("ca.pem"), registry.path("private.pem")).unwrap();
    let arguments = format!("push pushed.wasm oci://{host}/again");
    mentions(&registry.witgate(&arguments).await.failure(), &["UnknownIssuer", "SSL_CERT_FILE"]);
    registry.witgate(&format!("{arguments} --ca-file private.pem")).await.success();
}

#[tokio::test]
async fn a_token_service_takes_a_password_or_a_refresh_token() {
    let registry = Registry::start(Access::Token).await;
    let source = json!({"oci": registry.push("team/judge", &bytes("misbehave")).await});
    was_judged(test_with(&registry, source.clone(), "").await);
    let asked = registry.token_service().requests().pop().unwrap().path;
    assert!(asked.contains("team%2Fjudge%3Apull&"), "a pull asks for no more than that: {asked}");
    registry.write(
        "config.json",
        json!({"auths": {registry.host(): {"identitytoken": Registry::REFRESH_TOKEN}}}).to_string(),
    );
    was_judged(test_with(&registry, source.clone(), "").await);
    registry.write("config.json", "{}");
    mentions(&test_with(&registry, source, "").await.failure(), &["refuses access", "docker login"]);
}

#[tokio::test]
async fn an_answer_that_is_too_large_too_slow_or_not_what_was_pinned_is_refused() {
    let (machine, served) = (Registry::start(Access::Open).await, Served::new(bytes("misbehave"), json!({})));
    let artifact = served.clone();
    let stub = Stub::start(move |request| match request.path.split('/').collect::<Vec<_>>()[2..4] {
        ["silent", _] => Reply::Never,
        ["circular", _] => Reply::Status(307, "location", request.path.clone()),
        ["huge", "manifests"] => Reply::Body(vec![b' '; 2 << 20]),
        ["moved", "manifests"] => Reply::Body([&artifact.manifest[..], b" "].concat()),
        ["longer", "blobs"] => Reply::Body([&artifact.component[..], b"\0"].concat()),
        ["swapped", "blobs"] => Reply::Body(vec![0; artifact.component.len()]),
        _ => artifact.reply(request),
    })
    .await;
    let test = async |name: &str, flags| {
        test_with(&machine, json!({"oci": served.at(&format!("{}/{name}", stub.host()))}), flags).await
    };
    was_judged(test("honest", "").await);
    for (name, flags, cause) in [
        ("silent", "--limit=pull-time=200ms", "pull-time limit of 200ms"),
        ("circular", "", "redirects without end"),
        ("huge", "", "the manifest is larger than 1048576 bytes"),
        ("moved", "", "other bytes than those of"),
        ("longer", "", "the layer is larger than"),
        ("swapped", "", "other bytes than those of"),
        ("large", "--limit=module-size=1Ki", "module-size limit of 1Ki"),
    ] {
        mentions(&test(name, flags).await.failure(), &[cause]);
    }
    assert!(!stub.requests().iter().any(|request| request.path.contains("large/blobs")));
}
