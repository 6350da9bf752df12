//! `witgate test` with a registry in place of fixtures.

use witgate_sandbox::digest;

use super::*;

/// What `witgate test` says of a Pod with `image`, under a policy whose message is the JSON of `expression`.
async fn evaluate(registry: &Registry, image: &str, expression: &str, flags: &str) -> String {
    let rego = format!("package p\nviolation contains {{\"msg\": json.marshal({expression})}}");
    let policy = object("WasmPolicy", "asks", json!({"source": {"rego": rego}, "match": kinds("", "Pod")}));
    registry.write("all.yaml", format!("{policy}\n---\n{}\n", pod("web", image)));
    let output = registry.witgate(format!("test -f all.yaml -o json {flags}").trim_end()).await;
    text(&output.stdout.parse().expect(&output.stderr), "/0/msg").to_owned()
}

#[tokio::test]
async fn the_images_that_the_files_name_are_looked_up_with_the_users_credentials_and_no_others() {
    let registry = Registry::start(Access::Token).await;
    let (key, signed) = (registry.key_pair("own").await, registry.push_image("app:1").await);
    registry.cosign("sign", "own", &signed).await;
    registry.write("scan.json", r#"{"critical": 2}"#);
    registry.cosign(&format!("attest --predicate scan.json --type {SCAN}"), "own", &signed).await;
    let policy = signed_images("WasmPolicy", "signed", json!({"publicKeys": [key], "attestations": [SCAN]}));
    registry.write("all.yaml", format!("{policy}\n---\n{}\n", deployment(pod("web", tag_of(&signed))["spec"].clone())));
    let output = registry.witgate("test -f all.yaml -v").await;
    mentions(&output.stderr, &[&signed]);
    output.success();

    let by_key = json!({"publicKey": key, "predicateType": SCAN});
    for (fields, attestations) in [
        (json!({}), json!([])),
        (json!({"attestations": [SCAN, "other"]}), json!([by_key])),
        (
            json!({"attestations": [SCAN], "predicates": true}),
            json!([with(by_key.clone(), json!({"predicate": {"critical": 2}}))]),
        ),
    ] {
        let argument = with(json!({"image": signed, "publicKeys": [key]}), fields);
        let found: Value =
            evaluate(&registry, &signed, &format!("witgate.signatures({argument})"), "").await.parse().unwrap();
        assert_eq!((&found["signatures"], &found["attestations"]), (&json!([{"publicKey": key}]), &attestations));
    }

    let made_up = format!(r#"witgate.image("{}").digest"#, tag_of(&registry.push_image("app:2").await));
    let asked = registry.token_service().requests().len();
    mentions(
        &evaluate(&registry, &signed, &made_up, "").await,
        &["no Pod or workload among the files names this image"],
    );
    assert_eq!(registry.token_service().requests().len(), asked);
    mentions(
        &evaluate(&registry, &signed, &made_up, &format!("--registry={}/app", registry.host())).await,
        &["\"sha256:"],
    );
}

#[tokio::test]
async fn an_index_gives_one_platforms_config_and_no_document_counts_without_its_digest() {
    let descriptor = |document: &Value| json!({"mediaType": "", "digest": digest(document.to_string().as_bytes()), "size": document.to_string().len()});
    let platforms = ["unknown", "arm64", "amd64", "forged", "huge"];
    let configs = platforms.map(|architecture| json!({"architecture": architecture}));
    let mut manifests = configs.each_ref().map(|config| json!({"config": descriptor(config)}));
    manifests[4]["config"]["size"] = json!(2 << 20);
    let entries = platforms.iter().zip(&manifests).map(|(architecture, manifest)| {
        let os = if *architecture == "unknown" { "unknown" } else { "linux" };
        with(descriptor(manifest), json!({"platform": {"os": os, "architecture": architecture}}))
    });
    let entries = Vec::from_iter(entries);
    let indexes = [json!({"manifests": entries}), json!({"manifests": entries[..2]})];
    // It states no digest for a tag, as some registries do not.
    let stub = Stub::start(move |request| {
        let has_digest = |document: &&Value| request.path.ends_with(text(&descriptor(document), "/digest"));
        match indexes.iter().chain(&manifests).chain(&configs).find(has_digest) {
            Some(config) if config["architecture"] == "forged" => Reply::Json(json!({"architecture": "faked!"})),
            Some(document) => Reply::Json(document.clone()),
            None => Reply::Json(indexes[usize::from(request.path.ends_with("/arm"))].clone()),
        }
    })
    .await;
    let machine = Registry::start(Access::Open).await;
    let other_digest = format!("all@sha256:{:064}", 0);
    for (version, platform, expected) in [
        ("all", None, r#""amd64""#),
        ("all", Some("linux/arm64"), r#""arm64""#),
        ("arm", None, r#""arm64""#),
        ("arm", Some("linux/amd64"), "the index has no manifest for linux/amd64"),
        ("all", Some("linux/forged"), "the registry sent other bytes"),
        ("all", Some("linux/huge"), "the config is larger than"),
        (&other_digest, None, "the registry sent other bytes"),
    ] {
        let image = format!("{}/app:{version}", stub.host());
        let argument = with(json!({"image": image}), json!({"platform": platform}));
        mentions(
            &evaluate(&machine, &image, &format!("witgate.image({argument}).config.architecture"), "").await,
            &[expected],
        );
    }
}
