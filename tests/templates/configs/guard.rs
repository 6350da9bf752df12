//! What is refused when a config is written, and what is not acted on if it was stored all the same.

use witgate_tests::{NAMESPACE, Setup, User};

use super::*;

/// Someone who may write configs, and do nothing else.
pub(super) async fn author(site: &Site) -> User {
    let user = site.cluster.user(&format!("{}-author", site.name), "default").await;
    let rules = json!([{"apiGroups": ["redhatcop.redhat.io"], "resources": ["*"], "verbs": ["*"]}]);
    grant(site, &user, None, rules).await;
    wait("the author's rights", async || user.get_text(&format!("/apis/{NCO}/namespaceconfigs")).await).await;
    user
}

/// Applies a file as a client does that asks for no validation.
async fn apply_unchecked(site: &Site, verb: &str, config: &Value) -> witgate_tests::Output {
    served(&site.cluster, NCO, text(&config["kind"])).await;
    let file = site.cluster.file("config.json", config.to_string());
    site.admin.kubectl([verb, "--validate=false", "-f", file.to_str().expect("a plain path")]).await
}

fn misspelt(site: &Site) -> Value {
    let mut config = for_site(site, json!([part(config_map("everywhere", "a: b"))]));
    let selector = config["spec"].as_object_mut().and_then(|spec| spec.remove("labelSelector"));
    config["spec"]["labelSelecter"] = selector.expect("it has one");
    config
}

#[tokio::test]
async fn a_misspelt_field_or_a_broken_template_is_refused_whatever_the_client_checks() {
    let site = Site::new("spelling").await;
    let (name, nobody) = (&site.name, json!({"matchLabels": {"nobody": "true"}}));
    let of = |kind, spec| config(kind, name, spec);
    for (config, cause) in [
        (misspelt(&site), "spec.labelSelecter: unknown field"),
        (of("GroupConfig", json!({"labelSelector": {"matchLabel": {"a": "b"}}})), "spec.labelSelector.matchLabel"),
        (of("UserConfig", json!({"provider": "ldap"})), "spec.provider: unknown field"),
        (merged(of(CONFIG, json!({})), json!({"labelSelector": nobody})), "labelSelector: unknown field"),
        (for_site(&site, json!([{"objectTemplate": "", "excludedPath": []}])), "spec.templates[0].excludedPath"),
        (for_site(&site, json!([part("{{ now }}")])), "is not available"),
    ] {
        assert_says(&apply_unchecked(&site, "create", &config).await.failure(), &[cause]);
    }
    assert_says(
        &apply_unchecked(&site, "create", &of("GroupConfig", json!({}))).await.stderr,
        &["selects every Group"],
    );
    site.admin.delete(NCO, "GroupConfig", name).await.unwrap();
}

#[tokio::test]
async fn whoever_changes_a_configs_spec_must_be_allowed_to_act_as_its_account() {
    let site = Site::new("borrowed").await;
    let with = |data| for_site(&site, json!([part(config_map("made", data))]));
    in_place(&site.cluster, &with("a: b")).await;
    let author = author(&site).await;
    let refusal = author.apply(with("a: c")).await.unwrap_err();
    assert_says(&refusal.message, &["impersonate", "witgate-system/witgate-nco", author.name()]);
    let refusal = author.create(config("UserConfig", &site.name, json!({}))).await.unwrap_err();
    assert_says(&refusal.message, &["impersonate"]);
    author.patch(NCO, CONFIG, &site.name, json!({"metadata": {"labels": {"a": "b"}}})).await.unwrap();

    let rule = json!({"apiGroups": [""], "resources": ["serviceaccounts"], "resourceNames": ["witgate-nco"], "verbs": ["impersonate"]});
    grant(&site, &author, Some(NAMESPACE), json!([rule])).await;
    wait("the right to count", async || author.apply(with("a: c")).await).await;
}

#[tokio::test]
async fn a_selector_that_the_operators_crd_has_dropped_selects_nothing() {
    let cluster = TestCluster::start(Setup::new().stopped().values(json!({"nco": {"mode": "own"}}))).await;
    let name = cluster.namespace("dropped").await;
    let site = Site { admin: cluster.admin().within(&name), cluster, name };
    let mut crd = moving::operators_definition();
    let open = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"] =
        json!({"type": "object", "properties": {"labelSelector": open, "templates": {"type": "array", "items": open}}});
    site.admin.create(crd).await.unwrap();
    apply_unchecked(&site, "apply", &misspelt(&site)).await.success();

    site.cluster.controller().start().await;
    site.cluster.serving().await;
    let condition = site.cluster.not_ready(&misspelt(&site), "InvalidSpec").await;
    assert_says(text(&condition["message"]), &["spec.labelSelecter"]);
    assert_eq!(site.config_map("everywhere").await, None);
    assert_says(&site.admin.witgate(["migrate", "check"]).await.stdout, &["Unsupported", "spec.labelSelecter"]);

    let corrected = for_site(&site, misspelt(&site)["spec"]["templates"].take());
    apply_unchecked(&site, "apply", &corrected).await.success();
    assert_eq!(holding(&site.cluster.ready(&corrected).await), SUCCESS);
    assert!(site.config_map("everywhere").await.is_some());
    assert_says(&apply_unchecked(&site, "apply", &misspelt(&site)).await.failure(), &["spec.labelSelecter"]);
}
