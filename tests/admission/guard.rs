//! What is refused when witgate's own kinds are written.

use serde_json::{Value, json};
use witgate_api::model::Owner;
use witgate_modules::{Package, Store};
use witgate_test_guests::bytes;
use witgate_tests::{TestCluster, User};

use crate::support::*;

fn template(name: &str, spec: Value) -> Value {
    object("WasmTemplate", name, spec)
}

/// Someone who may write witgate's kinds in the tenant's namespace, and impersonate only the account `modest`.
async fn developer(cluster: &TestCluster, tenant: &User) -> User {
    let user = cluster.user(&cluster.unique("developer"), tenant.namespace()).await;
    let resources = ["wasmpolicies", "wasmtemplates", "wasmmodules", "wasmmodulechunks"];
    let rules = json!([
        {"apiGroups": ["witgate.dev"], "resources": resources, "verbs": ["get", "create", "update", "patch"]},
        {"apiGroups": [""], "resources": ["serviceaccounts"], "resourceNames": ["modest"], "verbs": ["impersonate"]},
    ]);
    grant(tenant, "developer", json!({"kind": "User", "name": user.name()}), rules).await;
    user
}

async fn replace_module(user: &User, name: &str) -> Result<(), String> {
    let store = Store::new(user.client(), Owner::Tenant(user.namespace().to_owned()));
    let package = Package::new(&with_note(&bytes("misbehave"), user.name().as_bytes())).expect("bytes compress");
    witgate_modules::push(&store, name, &package, drop).await.map(drop).map_err(|error| error.to_string())
}

#[tokio::test]
async fn source_that_does_not_compile_is_refused_with_its_line() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("typos").await;
    let policy = enforce(&cluster, &tenant, rego("labels", NO_BAD_LABEL)).await;
    let broken = "package labels\nviolation[{\"msg\": msg}] {\n  msg := := 1\n}\n";
    refused(tenant.apply(rego("labels", broken)).await, &["spec.source.rego:3:", "msg := := 1"]);
    assert_eq!(tenant.refresh(&policy).await.unwrap()["spec"], policy["spec"]);
    refused(probe(&tenant, json!({"bad": "still"})).await, &["[labels] still"]);

    let jinja = json!({"source": {"jinja": "kind: ConfigMap\n{% if %}\n"}, "serviceAccountName": "default"});
    refused(tenant.apply(template("broken", jinja)).await, &["spec.source.jinja:2"]);
}

#[tokio::test]
async fn a_spec_that_could_never_run_is_refused() {
    let cluster = TestCluster::shared().await;
    let tenant = tenant_with(&cluster, "specs", "misbehave").await;
    cluster.ready(&tenant.get(API, "WasmModule", "misbehave").await.unwrap()).await;
    let deep = (0..200).fold(json!(1), |inner, _| json!({"a": inner}));
    let selector = json!({"labelSelector": {"matchExpressions": [{"key": "a", "operator": "Near"}]}});
    for (spec, cause) in [
        (json!({"source": {"rego": NO_BAD_LABEL}}), "set exactly one of"),
        (json!({"source": {"module": null, "file": "policy.wasm"}}), "works only offline"),
        (json!({"source": {"module": null, "rego": "#".repeat(300_000)}}), "source-size limit"),
        (json!({"parameters": {"message": "x".repeat(300_000)}}), "spec.parameters: exceeded the source-size limit"),
        (json!({"parameters": {"mode": "unheard-of"}}), "spec.parameters.mode"),
        (json!({"match": {"kinds": vec![json!({"kinds": ["ConfigMap"]}); 8000]}}), "namespace-specs limit"),
        (json!({"match": selector}), "spec.match.labelSelector"),
        (json!({"serviceAccountName": "other:admin"}), "cannot name a ServiceAccount"),
    ] {
        refused(tenant.create(with(misbehaving("odd", json!({})), json!({"spec": spec}))).await, &[cause]);
    }
    let file = cluster.file("deep.json", misbehaving("deep", deep).to_string());
    mentions(&tenant.kubectl(["create", "-f", file.to_str().unwrap()]).await.failure(), &["recursion limit"]);
}

#[tokio::test]
async fn a_mistyped_module_cannot_close_the_whole_cluster() {
    let cluster = TestCluster::shared().await;
    let policy = object("ClusterWasmPolicy", "typo", json!({"source": {"module": "no-such-module"}}));
    let admin = cluster.admin().dry_run();
    refused(admin.create(&policy).await, &["there is no ClusterWasmModule", "would refuse every kind"]);
    admin.create(with(policy, json!({"spec": {"match": kinds("", "Pod")}}))).await.unwrap();
}

#[tokio::test]
async fn naming_a_service_account_takes_the_right_to_impersonate_it() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("accounts").await;
    let developer = developer(&cluster, &tenant).await;
    for manifest in [rego("lent", NO_BAD_LABEL), template("lent", json!({"source": {"jinja": "{# nothing #}"}}))] {
        let kind = manifest["kind"].as_str().unwrap();
        let running_as = |account: &str| with(manifest.clone(), json!({"spec": {"serviceAccountName": account}}));
        let reasons = ["must be allowed to impersonate", "/mighty", developer.name()];
        refused(developer.apply(running_as("mighty")).await, &reasons);
        developer.apply(running_as("modest")).await.unwrap();

        tenant.apply(running_as("mighty")).await.unwrap();
        for change in [json!({"parameters": {"a": 1}}), json!({"serviceAccountName": "modest"})] {
            refused(developer.patch(API, kind, "lent", json!({"spec": change})).await, &reasons);
        }
        developer.patch(API, kind, "lent", json!({"metadata": {"labels": {"harmless": "yes"}}})).await.unwrap();
    }
}

#[tokio::test]
async fn supplying_a_module_takes_the_right_to_impersonate_whoever_runs_it() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("supply").await;
    let developer = developer(&cluster, &tenant).await;
    let using = |module: &str, account: &str| json!({"source": {"module": module}, "serviceAccountName": account});
    upload(&tenant, "replaced", &bytes("misbehave-template")).await;
    tenant.apply(template("theirs", using("replaced", "mighty"))).await.unwrap();
    tenant
        .apply(object("WasmPolicy", "waiting", with(using("awaited", "mighty"), json!({"action": "dryrun"}))))
        .await
        .unwrap();
    tenant.apply(template("ours", using("shared", "modest"))).await.unwrap();

    mentions(
        &replace_module(&developer, "replaced").await.unwrap_err(),
        &["WasmTemplate", "/theirs runs as", "/mighty"],
    );
    mentions(&replace_module(&developer, "awaited").await.unwrap_err(), &["WasmPolicy", "/waiting runs as", "/mighty"]);
    replace_module(&developer, "shared").await.unwrap();
    replace_module(&tenant, "replaced").await.unwrap();
}

#[tokio::test]
async fn a_cluster_template_takes_the_right_to_impersonate_the_writer() {
    let cluster = TestCluster::shared().await;
    let user = cluster.user(&cluster.unique("author"), "default").await;
    let rule = ["--verb=create", "--resource=clusterwasmtemplates.witgate.dev"];
    cluster.admin().kubectl([&["create", "clusterrole", user.name()][..], &rule].concat()).await.success();
    cluster
        .admin()
        .kubectl(["create", "clusterrolebinding", user.name(), "--clusterrole", user.name(), "--user", user.name()])
        .await
        .success();
    let manifest = object("ClusterWasmTemplate", "borrowed", json!({"source": {"jinja": "{# nothing #}"}}));
    let guarded = async || {
        user.dry_run().create(&manifest).await.err().filter(|refusal| refusal.message.contains("denied the request"))
    };
    mentions(&witgate_tests::wait("the guard's answer", guarded).await.message, &["witgate-system/witgate-writer"]);
}

#[tokio::test]
async fn a_tenant_cannot_write_a_status_or_a_cluster_kind() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("forger").await;
    enforce(&cluster, &tenant, rego("own", NO_BAD_LABEL)).await;
    let forge =
        ["patch", "wasmpolicy", "own", "--subresource=status", "--type=merge", r#"-p={"status":{"active":null}}"#];
    mentions(&tenant.kubectl(forge).await.failure(), &["forbidden"]);
    refused(tenant.create(for_cluster(rego("wide", NO_BAD_LABEL), "default")).await, &["forbidden"]);
}

#[tokio::test]
async fn a_misspelt_field_is_refused_to_a_client_that_does_not_ask_for_strictness() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("lax").await;
    let sound = rego("labels", NO_BAD_LABEL);
    let slip = |patch| with(sound.clone(), patch);
    let narrowed = json!({"labelSelector": {"matchLabel": {"a": "b"}}});
    let for_each = json!({"source": {"jinja": ""}, "serviceAccountName": "default", "foreach": {}});
    for (slip, cause) in [
        (
            slip(json!({"spec": {"match": narrowed}})),
            "spec.match.labelSelector.matchLabel: unknown field; did you mean",
        ),
        (slip(json!({"spec": {"match": {"kinds": [{"kind": "Pod"}]}}})), "spec.match.kinds[0].kind: unknown field"),
        (slip(json!({"match": {"name": "a"}})), "match: unknown field"),
        (slip(json!({"spec": {"match": null, "parameters": {"match": {"name": "a"}}}})), "indented too far"),
        (template("each", for_each), "did you mean \"forEach\""),
    ] {
        refused(tenant.create(slip).await, &[cause]);
    }
    enforce(&cluster, &tenant, sound).await;
    refused(tenant.patch(API, "WasmPolicy", "labels", json!({"action": "warn"})).await, &["action: unknown field"]);
    // Keeping unknown fields must not hide the known ones.
    mentions(&tenant.kubectl(["explain", "wasmpolicy.spec.match"]).await.success(), &["excludedNamespaces"]);
}
