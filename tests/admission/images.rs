//! Lookups of images and `signed-images`, with the real registry and the real cosign.

#![allow(clippy::unwrap_used, reason = "a test that cannot set itself up fails")]

mod commands;
mod private;

use serde_json::{Value, json};
use witgate_tests::{Access, Form, Refusal, Registry, Reply, Setup, Sigstore, Stub, TestCluster, User, text, wait};

use crate::{decisions::decisions, support::*};

const ISSUER: &str = "https://issuer.example.com";
const SCAN: &str = "https://example.com/scan";
const UNSIGNED: &str = "is not signed by an accepted key or identity";

fn signed_images(kind: &str, name: &str, parameters: Value) -> Value {
    object(kind, name, json!({"source": {"library": "signed-images"}, "parameters": parameters}))
}

/// The reference without its digest.
fn tag_of(reference: &str) -> &str {
    reference.split_once('@').unwrap().0
}

fn deployment(spec: Value) -> Value {
    with(workload("Deployment", "web", 1), json!({"spec": {"template": {"spec": spec}}}))
}

/// The image that a Pod would be stored with.
async fn admit(user: &User, image: &str) -> Result<Value, Refusal> {
    user.dry_run().create(pod("probe", image)).await.map(|pod| pod["spec"]["containers"][0]["image"].clone())
}

/// A new tenant, whose namespace has a cluster policy with these parameters.
async fn checked_tenant(cluster: &TestCluster, prefix: &str, parameters: Value) -> User {
    let tenant = cluster.tenant(prefix).await;
    let policy = for_cluster(signed_images("WasmPolicy", "signed", parameters), tenant.namespace());
    enforce(cluster, cluster.admin(), policy).await;
    tenant
}

/// One cluster serves all the steps, since its chart must list the registries.
#[tokio::test]
async fn a_cluster_runs_only_the_digests_that_are_signed() {
    let (registry, sigstore) = (Registry::start(Access::Open).await, Sigstore::new());
    let (silent, unlisted) = (Stub::start(|_| Reply::Never).await, Stub::start(|_| Reply::NotFound).await);
    let location = format!("http://{}/v2/", unlisted.host());
    let redirecting = Stub::start(move |_| Reply::Status(307, "location", location.clone())).await;
    let hosts = [registry.host().to_owned(), silent.host(), redirecting.host()];
    let allowed = hosts.map(|host| json!({"prefix": host, "plainHTTP": true}));
    let values = json!({"imageRegistries": allowed, "trustedRoots": {"test": sigstore.trusted_root()}});
    let cluster = TestCluster::start(Setup::new().values(values)).await;
    let key = registry.key_pair("own").await;
    let signed = registry.push_image("app:1").await;
    registry.cosign("sign", "own", &signed).await;

    let tenant = checked_tenant(&cluster, "keyed", json!({"publicKeys": [key]})).await;
    pods_are_pinned_and_workloads_are_not(&cluster, &tenant, &registry, &signed).await;
    no_later_mutator_gets_another_image_run(&cluster, &key, &signed, &registry.push_image("app:swapped").await).await;
    a_moving_tag_is_pinned_to_what_was_verified(&tenant, &registry).await;
    keyless_signers_are_compared(&cluster, &registry, &sigstore).await;
    tenants_guests_and_audit_look_up_images(&cluster, &registry, &key, &signed).await;

    refused(
        admit(&tenant, &format!("{}/app:1", unlisted.host())).await,
        &["may not ask this registry", "imageRegistries"],
    );
    refused(admit(&tenant, &format!("{}/app:1", redirecting.host())).await, &["leads on to", "storageHosts"]);
    assert_eq!(unlisted.requests(), []);
    let module = object("WasmPolicy", "pulled", json!({"source": {"oci": signed}}));
    refused(tenant.apply(module).await, &["not among the registries that witgate may pull from"]);

    let neighbour = checked_tenant(&cluster, "neighbour", json!({"publicKeys": [key]})).await;
    let stuck = format!("{}/app:1", silent.host());
    let meanwhile = async {
        wait("the registry to be asked", async || !silent.requests().is_empty()).await;
        admit(&neighbour, tag_of(&signed)).await.unwrap()
    };
    let (first, second, pinned) = tokio::join!(admit(&tenant, &stuck), admit(&tenant, &stuck), meanwhile);
    assert_eq!((pinned, silent.requests().len()), (json!(signed), 1));
    for answer in [first, second] {
        assert!(!refused(answer, &["could not look up the signatures", "does not answer"]).contains(UNSIGNED));
    }

    let unasked = registry.push_image("app:unasked").await;
    registry.cosign("sign", "own", &unasked).await;
    registry.stop();
    assert!(!refused(admit(&tenant, &unasked).await, &["the registry cannot be reached"]).contains(UNSIGNED));
    tenant.patch("v1", "Pod", "web", json!({"metadata": {"labels": {"a": "b"}}})).await.unwrap();
    tenant.delete("v1", "Pod", "web").await.unwrap();
    registry.resume().await;
    wait("the registry's answer", async || admit(&tenant, &unasked).await).await;
}

async fn pods_are_pinned_and_workloads_are_not(
    cluster: &TestCluster,
    tenant: &User,
    registry: &Registry,
    signed: &str,
) {
    let (tag, setup) = (tag_of(signed), json!([{"name": "setup", "image": tag_of(signed)}]));
    let stored = tenant.create(with(pod("web", tag), json!({"spec": {"initContainers": setup}}))).await.unwrap();
    assert_eq!(["containers", "initContainers"].map(|list| text(&stored["spec"][list], "/0/image")), [signed; 2]);
    let stored = tenant.dry_run().create(deployment(pod("web", tag)["spec"].clone())).await.unwrap();
    assert_eq!(text(&stored, "/spec/template/spec/containers/0/image"), tag);

    let other = registry.push_image("app:2").await;
    refused(admit(tenant, tag_of(&other)).await, &["container app: image", UNSIGNED]);
    refused(tenant.create(deployment(pod("web", tag_of(&other))["spec"].clone())).await, &[UNSIGNED]);
    refused(admit(tenant, &other.replace(tag_of(&other), tag)).await, &[UNSIGNED]);
    refused(admit(tenant, &format!("{tag}0")).await, &["could not look up", "the registry does not have it"]);
    let debug = async |image| {
        cluster
            .admin()
            .kubectl(["debug", "web", "-n", tenant.namespace(), "--profile=baseline", "--image", image])
            .await
    };
    mentions(&debug(tag_of(&other)).await.failure(), &[UNSIGNED]);
    debug(tag).await.success();
    assert_eq!(text(&tenant.get("v1", "Pod", "web").await.unwrap(), "/spec/ephemeralContainers/0/image"), signed);

    let foreign = registry.push_image("app:3").await;
    registry.key_pair("other").await;
    registry.cosign("sign", "other", &foreign).await;
    refused(admit(tenant, tag_of(&foreign)).await, &[UNSIGNED]);
    // Signatures are cached for longer than `wait` waits, so this passes only if a denial asks again.
    registry.cosign("sign --new-bundle-format=false", "own", &foreign).await;
    assert_eq!(wait("the new signature", async || admit(tenant, tag_of(&foreign)).await).await, json!(foreign));
}

async fn no_later_mutator_gets_another_image_run(cluster: &TestCluster, key: &str, signed: &str, unsigned: &str) {
    let tenant = checked_tenant(cluster, "mutated", json!({"publicKeys": [key]})).await;
    let rego = r#"package swap
        patch contains {"op": "replace", "path": "/spec/containers/0/image", "value": input.review.object.metadata.annotations.to}"#;
    let swap = object("WasmPolicy", "swap", json!({"source": {"rego": rego}, "match": kinds("", "Pod")}));
    enforce(cluster, cluster.admin(), for_cluster(swap, tenant.namespace())).await;
    for (image, reason) in [(tag_of(signed), "is signed, but is not pinned"), (unsigned, UNSIGNED)] {
        let swapped = with(pod("web", tag_of(signed)), json!({"metadata": {"annotations": {"to": image}}}));
        refused(tenant.create(swapped).await, &[reason]);
    }
}

async fn a_moving_tag_is_pinned_to_what_was_verified(tenant: &User, registry: &Registry) {
    let (signed, unsigned) = (registry.push_image("app:moving").await, registry.push_image("app:next").await);
    registry.cosign("sign", "own", &signed).await;
    assert_eq!(admit(tenant, tag_of(&signed)).await.unwrap(), json!(signed));
    registry.oras(&format!("tag {} moving", tag_of(&unsigned))).await.success();
    let refusal = wait("the tag's new image", async || {
        admit(tenant, tag_of(&signed)).await.inspect(|pinned| assert_eq!(*pinned, json!(signed))).err()
    });
    mentions(&refusal.await.message, &[UNSIGNED]);
}

async fn keyless_signers_are_compared(cluster: &TestCluster, registry: &Registry, sigstore: &Sigstore) {
    let parameters = json!({"identities": [{"issuer": ISSUER, "subject": "*@example.com"}], "attestations": [SCAN]});
    let (tenant, image) =
        (checked_tenant(cluster, "keyless", parameters).await, registry.push_image("app:keyless").await);
    Sigstore::new().signer(ISSUER, "ci@example.com").sign(Form::Older, &image).attach(registry, &image).await;
    sigstore.signer(ISSUER, "ci@example.org").sign(Form::Bundle, &image).attach(registry, &image).await;
    refused(admit(&tenant, tag_of(&image)).await, &[UNSIGNED, "it is signed by ci@example.org of"]);
    let signer = sigstore.signer(ISSUER, "ci@example.com");
    signer.sign(Form::Bundle, &image).attach(registry, &image).await;
    let lacks_scan = |refusal: Refusal| refusal.message.contains(&format!("has no attestation of the type {SCAN}"));
    wait("the signature", async || lacks_scan(admit(&tenant, tag_of(&image)).await.unwrap_err())).await;
    signer.attest(Form::Bundle, &image, SCAN, &json!({"critical": 0})).attach(registry, &image).await;
    assert_eq!(wait("the attestation", async || admit(&tenant, tag_of(&image)).await).await, json!(image));
}

async fn tenants_guests_and_audit_look_up_images(cluster: &TestCluster, registry: &Registry, key: &str, signed: &str) {
    let (tenant, unsigned) = (cluster.tenant("own").await, registry.push_image("app:older").await);
    tenant.create(pod("older", &unsigned)).await.unwrap();
    refused(tenant.apply(signed_images("WasmPolicy", "signed", json!({}))).await, &["publicKeys: is required"]);
    enforce(cluster, &tenant, signed_images("WasmPolicy", "signed", json!({"publicKeys": [key]}))).await;
    assert_eq!(admit(&tenant, tag_of(signed)).await.unwrap(), json!(signed));
    wait("audit", async || tenant.witgate(["report", "-o=json"]).await.stdout.contains(UNSIGNED)).await;

    refused(tenant.create(pod("newer", &unsigned)).await, &[UNSIGNED]);
    let decision = decisions(&tenant).await.into_iter().find(|decision| decision["name"] == "newer").unwrap();
    mentions(&tenant.witgate(["replay", text(&decision, "/id")]).await.success(), &[UNSIGNED, "is the same"]);

    let data = format!(
        "{{% set found = lookup_image('{}') %}}{{{{ found.config.config.Labels.name }}}} {{{{ found.digest }}}}",
        tag_of(signed)
    );
    let jinja = format!("apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: seen}}\ndata:\n  image: \"{data}\"\n");
    let for_each = json!({"labelSelector": {"matchLabels": {"kubernetes.io/metadata.name": tenant.namespace()}}});
    let template = object("ClusterWasmTemplate", "seen", json!({"forEach": for_each, "source": {"jinja": jinja}}));
    enforce(cluster, cluster.admin(), template).await;
    let seen = tenant.get("v1", "ConfigMap", "seen").await.unwrap();
    assert_eq!(text(&seen, "/data/image"), format!("app:1 {}", signed.split_once('@').unwrap().1));
    let flag = format!("--registry={}", registry.host());
    cluster.admin().witgate(["diff", "--exit-code", &flag]).await.success();
}
