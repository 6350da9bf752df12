//! Whose credentials an image is looked up with.

use witgate_tests::NAMESPACE;

use super::*;

fn pull_secret(registry: &Registry, name: &str, password: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "type": "kubernetes.io/dockerconfigjson",
        "stringData": {".dockerconfigjson": registry.docker_config(password).to_string()},
    })
}

fn pulling(image: &str, secrets: &[&str]) -> Value {
    let secrets = Value::from_iter(secrets.iter().map(|name| json!({"name": name})));
    with(pod("web", image), json!({"spec": {"imagePullSecrets": secrets}}))
}

#[tokio::test]
async fn a_pull_secret_serves_only_its_own_namespace_and_only_a_policy_that_may_read_it() {
    let registry = Registry::start(Access::Password).await;
    // An entry for modules allows lookups of images too.
    let values = json!({"registries": [{"prefix": registry.host(), "ca": registry.ca()}]});
    let cluster = TestCluster::start(Setup::new().values(values)).await;
    let (key, signed) = (registry.key_pair("own").await, registry.push_image("private/app:1").await);
    registry.cosign("sign", "own", &signed).await;
    let (owner, other) = (cluster.tenant("owner").await, cluster.tenant("other").await);
    let of_cluster = |parameters| {
        let policy = signed_images("ClusterWasmPolicy", "signed", parameters);
        with(policy, json!({"spec": {"match": {"namespaces": [owner.namespace(), other.namespace()]}}}))
    };
    enforce(&cluster, cluster.admin(), of_cluster(json!({"publicKeys": [key]}))).await;
    let create =
        async |user: &User, image: &str, secrets: &[&str]| user.dry_run().create(pulling(image, secrets)).await;

    let absent = format!("the Secret {}/pull does not exist", owner.namespace());
    for _ in 0..3 {
        refused(create(&owner, &signed, &["pull"]).await, &["the registry refuses access", &absent]);
    }
    owner.apply(pull_secret(&registry, "stale", "expired")).await.unwrap();
    owner.apply(pull_secret(&registry, "pull", Registry::PASSWORD)).await.unwrap();
    let stored = create(&owner, tag_of(&signed), &["absent", "stale", "pull"]).await.unwrap();
    assert_eq!(text(&stored, "/spec/containers/0/image"), signed);

    // The answers are in the cache by now, for the same policy.
    other.apply(pull_secret(&registry, "wrong", "guessed")).await.unwrap();
    for (user, secrets) in [(&owner, &[][..]), (&other, &[]), (&other, &["pull"]), (&other, &["wrong"])] {
        for image in [&signed, tag_of(&signed)] {
            let message = refused(create(user, image, secrets).await, &["the registry refuses access"]);
            assert!(!message.contains(&format!("{}/", owner.namespace())) && !message.contains("guessed"), "{message}");
        }
    }

    let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "web"}});
    owner.apply(with(account, json!({"imagePullSecrets": [{"name": "pull"}]}))).await.unwrap();
    let web = deployment(pod("web", &signed)["spec"].clone());
    refused(owner.dry_run().create(&web).await, &["no pull secret has credentials"]);
    owner.dry_run().create(deployment(pulling(&signed, &["pull"])["spec"].clone())).await.unwrap();
    owner
        .dry_run()
        .create(with(web, json!({"spec": {"template": {"spec": {"serviceAccountName": "web"}}}})))
        .await
        .unwrap();

    // The cluster's own credentials are its policy's choice, and a tenant's policy cannot name them.
    cluster.admin().within(NAMESPACE).apply(pull_secret(&registry, "of-nodes", Registry::PASSWORD)).await.unwrap();
    let parameters = json!({"publicKeys": [key], "pullSecrets": ["of-nodes"]});
    enforce(&cluster, cluster.admin(), of_cluster(parameters.clone())).await;
    create(&other, &signed, &[]).await.unwrap();

    let of_tenant = |account: Option<&str>| {
        with(signed_images("WasmPolicy", "own", parameters.clone()), json!({"spec": {"serviceAccountName": account}}))
    };
    enforce(&cluster, &owner, of_tenant(None)).await;
    refused(create(&owner, &signed, &["pull"]).await, &["[own]", "it sets no spec.serviceAccountName"]);
    reader(&owner, "maps", &["configmaps"]).await;
    enforce(&cluster, &owner, of_tenant(Some("maps"))).await;
    refused(create(&owner, &signed, &["pull"]).await, &["[own]", "/pull cannot be read", "forbidden"]);
    reader(&owner, "secrets", &["secrets"]).await;
    enforce(&cluster, &owner, of_tenant(Some("secrets"))).await;
    refused(
        create(&owner, &signed, &[]).await,
        &[&format!("the Secret {}/of-nodes does not exist", owner.namespace())],
    );
    create(&owner, &signed, &["pull"]).await.unwrap();

    // A mutator may give a Pod its pull secret, just before the policy runs.
    let adds =
        r#"package a patch contains {"op": "add", "path": "/spec/imagePullSecrets", "value": [{"name": "pull"}]}"#;
    enforce(
        &cluster,
        &owner,
        object("WasmPolicy", "adds", json!({"source": {"rego": adds}, "match": kinds("", "Pod")})),
    )
    .await;
    assert_eq!(admit(&owner, tag_of(&signed)).await.unwrap(), json!(signed));
    assert!(!cluster.controller().log().contains(Registry::PASSWORD));
}
