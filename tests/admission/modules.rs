//! Uploading modules, good and bad.

use serde_json::{Value, json};
use witgate_api::model::Owner;
use witgate_modules::Package;
use witgate_test_guests::{bytes, path};
use witgate_tests::{TestCluster, User, wait};

use crate::support::*;

async fn push(user: &User, arguments: &[&str]) -> witgate_tests::Output {
    user.witgate([&["push"], arguments].concat()).await
}

fn pinned_images(module: &str) -> Value {
    object("WasmPolicy", "pinned", json!({"source": {"module": module}}))
}

fn digest(component: &[u8]) -> String {
    Package::new(component).expect("bytes compress").revision().digest.clone()
}

#[tokio::test]
async fn a_tenant_pushes_a_module_and_its_policy_judges_that_namespace_alone() {
    let cluster = TestCluster::shared().await;
    let (tenant, neighbour) = (cluster.tenant("push").await, cluster.tenant("next-door").await);
    let (file, digest) = (path("pinned-images"), digest(&bytes("pinned-images")));
    let arguments = [file.to_str().unwrap(), "-n", tenant.namespace()];
    mentions(&push(&tenant, &arguments).await.success(), &["/pinned-images pushed", &digest]);
    let module = tenant.get(API, "WasmModule", "pinned-images").await.unwrap();
    assert_eq!(module["status"]["world"], "policy");

    let policy = enforce(&cluster, &tenant, pinned_images("pinned-images")).await;
    assert_eq!(policy["status"]["active"]["digest"], digest);
    refused(tenant.create(pod("bad", "app:latest")).await, &["[pinned] container app: image app:latest is not pinned"]);
    tenant.create(pod("good", "app:1")).await.unwrap();
    neighbour.create(pod("bad", "app:latest")).await.unwrap();

    mentions(&push(&tenant, &arguments).await.success(), &["unchanged"]);
    mentions(&push(&neighbour, &arguments).await.failure(), &["cannot push WasmModule", "forbidden"]);
    mentions(&push(&tenant, &[arguments[0], "--cluster"]).await.failure(), &["ClusterWasmModule", "forbidden"]);
}

#[tokio::test]
async fn a_cluster_module_larger_than_any_object_is_stored_in_chunks() {
    let cluster = TestCluster::shared().await;
    let (tenant, name) = (cluster.tenant("large").await, cluster.unique("large"));
    let file = cluster.file("large.wasm", with_note(&bytes("misbehave"), &noise(2 << 20, 1)));
    push(cluster.admin(), &[file.to_str().unwrap(), "--cluster", "--name", &name]).await.success();
    let module = cluster.admin().get(API, "ClusterWasmModule", &name).await.unwrap();
    assert!(module["spec"]["revisions"][0]["chunks"].as_array().unwrap().len() > 10);

    let policy = with(misbehaving("large", json!({"mode": "deny"})), json!({"spec": {"source": {"module": name}}}));
    enforce(&cluster, cluster.admin(), for_cluster(policy, tenant.namespace())).await;
    refused(probe(&tenant, json!({})).await, &["misbehaving on request"]);
}

#[tokio::test]
async fn push_checks_the_file_before_it_stores_anything() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("unfit").await;
    let whole = bytes("misbehave");
    let truncated = &whole[..whole.len() / 2];
    for (contents, cause) in [
        (&b"kind: Pod"[..], "not WebAssembly"),
        (b"", "not WebAssembly"),
        (b"\0asm\x01\0\0\0", "a core WebAssembly module"),
        (b"\0asm\x0d\0\x01\0", "not a policy or template"),
        (truncated, "not a valid component"),
    ] {
        let file = cluster.file("unfit.wasm", contents);
        mentions(&push(&tenant, &[file.to_str().unwrap()]).await.failure(), &["unfit.wasm", cause]);
    }
    let good = path("misbehave");
    let good = good.to_str().unwrap();
    mentions(&push(&tenant, &["absent.wasm"]).await.failure(), &["cannot read absent.wasm"]);
    mentions(&push(&tenant, &[good, "--limit=module-size=1Ki"]).await.failure(), &["module-size limit of 1Ki"]);
    mentions(&push(&tenant, &[good, "--name=../Other"]).await.failure(), &["cannot name a module"]);
    assert_eq!(tenant.list(API, "WasmModuleChunk").await, [] as [Value; 0]);
}

#[tokio::test]
async fn a_bad_module_says_why_and_its_policy_never_passes_as_an_allow() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("bad-module").await;
    let policy = tenant.apply(misbehaving("early", json!({}))).await.unwrap();
    mentions(&cluster.not_ready(&policy, "ModuleNotFound").await.to_string(), &["witgate push"]);
    refused(probe(&tenant, json!({})).await, &["[early] the policy is not loaded", "there is no WasmModule"]);

    cluster.not_ready(&upload(&tenant, "misbehave", b"kind: Pod").await, "not WebAssembly").await;
    cluster.not_ready(&policy, "not WebAssembly").await;
    refused(probe(&tenant, json!({})).await, &["not WebAssembly"]);

    upload(&tenant, "misbehave", &bytes("misbehave-template")).await;
    cluster.not_ready(&policy, "the module is a template, not a policy").await;

    upload(&tenant, "misbehave", &bytes("misbehave")).await;
    cluster.ready(&policy).await;
    probe(&tenant, json!({})).await.unwrap();
}

#[tokio::test]
async fn a_module_is_only_what_its_own_namespaces_chunks_hold() {
    let cluster = TestCluster::shared().await;
    let (owner, other) = (cluster.tenant("owner").await, cluster.tenant("borrower").await);
    let private = cluster.ready(&upload(&owner, "private", &with_note(&bytes("misbehave"), b"private")).await).await;
    let revision = &private["spec"]["revisions"][0];
    let claim =
        async |revision: Value| other.apply(object("WasmModule", "claimed", json!({"revisions": [revision]}))).await;
    cluster.not_ready(&claim(revision.clone()).await.unwrap(), "ModuleIncomplete").await;

    let uploaded = upload(&other, "own", &vec![0; 30 << 20]).await["spec"]["revisions"][0].take();
    let forged = with(uploaded.clone(), json!({"digest": revision["digest"]}));
    cluster.not_ready(&claim(forged).await.unwrap(), "the module is damaged: its bytes are not").await;
    let bomb = with(uploaded.clone(), json!({"size": 100_000}));
    cluster.not_ready(&claim(bomb).await.unwrap(), "do not decompress to 100000 bytes").await;
    refused(claim(with(uploaded, json!({"size": 1_u64 << 40}))).await, &["module-size limit"]);
}

#[tokio::test]
async fn a_chunk_has_one_possible_name_and_never_changes() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("chunks").await;
    let name = witgate_modules::chunk_name(b"abc");
    refused(tenant.create(object("WasmModuleChunk", &name, json!({"data": "eHl6"}))).await, &["must be named sha256-"]);
    tenant.create(object("WasmModuleChunk", &name, json!({"data": "YWJj"}))).await.unwrap();
    refused(
        tenant.patch(API, "WasmModuleChunk", &name, json!({"spec": {"data": "eHl6"}})).await,
        &["cannot be changed"],
    );
}

#[tokio::test]
async fn a_lost_chunk_shows_in_the_status_and_pushing_again_restores_it() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("lost").await;
    let module = cluster.ready(&upload(&tenant, "misbehave", &bytes("misbehave")).await).await;
    let chunk = module["spec"]["revisions"][0]["chunks"][0].as_str().unwrap();
    tenant.delete(API, "WasmModuleChunk", chunk).await.unwrap();
    cluster.not_ready(&module, chunk).await;
    push(&tenant, &[path("misbehave").to_str().unwrap()]).await.success();
    cluster.ready(&module).await;
}

#[tokio::test]
async fn a_policy_follows_its_module_unless_it_pins_a_digest() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("pin").await;
    let (first, second) = (bytes("pinned-images"), with_note(&bytes("pinned-images"), b"second"));
    upload(&tenant, "images", &first).await;
    let following =
        enforce(&cluster, &tenant, with(pinned_images("images"), json!({"metadata": {"name": "following"}}))).await;
    let pinned = enforce(&cluster, &tenant, pinned_images(&format!("images@{}", digest(&first)))).await;

    store(&tenant, Owner::Tenant(tenant.namespace().to_owned()), "images", &second).await;
    let active = async |policy| tenant.refresh(policy).await.unwrap()["status"]["active"]["digest"].take();
    wait("the new revision", async || active(&following).await == digest(&second)).await;
    assert_eq!(cluster.ready(&pinned).await["status"]["active"]["digest"], digest(&first));

    let unknown = tenant.apply(pinned_images(&format!("images@{}", digest(b"other")))).await.unwrap();
    cluster.not_ready(&unknown, "has no revision").await;
    cluster.not_ready(&unknown, &digest(&second)).await;
}
