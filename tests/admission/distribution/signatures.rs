//! What the real cosign signs.

use std::fs;

use witgate_test_guests::bytes;
use witgate_tests::{Access, Setup, Stub, TestCluster, text};

use super::*;

/// cosign's default, a bundle that refers to the manifest, and its older form under a tag.
const FORMS: [(&str, &str); 2] = [("sign", ""), ("sign --new-bundle-format=false", ".sig")];

#[tokio::test]
async fn a_signature_counts_only_for_its_own_key_and_its_own_digest() {
    let registry = Registry::start(Access::Password).await;
    let (key, other_key) = (registry.key_pair("own").await, registry.key_pair("other").await);
    let test =
        async |reference: &str, key: &str| test_with(&registry, json!({"oci": reference, "publicKey": key}), "").await;
    for (index, (sign, suffix)) in FORMS.into_iter().enumerate() {
        let name = format!("form-{index}");
        let signed = registry.push(&name, &bytes("misbehave")).await;
        mentions(&test(&signed, &key).await.failure(), &["no key of spec.source.publicKey", "found: 0", "cosign sign"]);
        registry.cosign(sign, "own", &signed).await;
        was_judged(test(&signed, &key).await);
        was_judged(test(&signed, &format!("{other_key}{key}").replace('\n', "\r\n")).await);
        mentions(&test(&signed, &other_key).await.failure(), &["no key of", "found: 1"]);

        let unsigned = registry.push(&name, &with_note(&bytes("misbehave"), b"unsigned")).await;
        let tag = |reference: &str| format!("{}{suffix}", reference.split_once('@').unwrap().1.replace(':', "-"));
        registry
            .tool("oras", &format!("tag {}/{name}:{} {}", registry.host(), tag(&signed), tag(&unsigned)))
            .await
            .success();
        mentions(&test(&unsigned, &key).await.failure(), &["no key of", "found: 1"]);

        registry.cosign(sign, "other", &signed).await;
        was_judged(test(&signed, &key).await);
    }

    let attested = registry.push("attested", &bytes("misbehave")).await;
    registry.write("finding.json", "{}");
    registry.cosign("attest --predicate finding.json --type https://example.com/unfit", "own", &attested).await;
    mentions(&test(&attested, &key).await.failure(), &["no key of", "found: 1"]);
    let private = fs::read_to_string(registry.path("own.key")).unwrap();
    mentions(&test(&attested, &private).await.failure(), &["spec.source.publicKey: expected the text of cosign.pub"]);
}

/// `docker-registry` lacks that API, so a stub offers the same bytes through it.
#[tokio::test]
async fn a_signature_is_found_through_the_referrers_api() {
    let registry = Registry::start(Access::Open).await;
    let (key, signed) = (registry.key_pair("own").await, registry.push("judge", &bytes("misbehave")).await);
    registry.cosign("sign", "own", &signed).await;
    let pin = signed.split_once('@').unwrap().1.to_owned();
    let fallback =
        format!("manifest fetch --plain-http --descriptor {}/judge:{}", registry.host(), pin.replace(':', "-"));
    let index = text(&registry.tool("oras", &fallback).await.json(), "/digest").to_owned();
    let blobs = registry.path("storage/docker/registry/v2/blobs/sha256");
    let others = (0..100).map(|number| json!({"mediaType": "", "digest": format!("sha256:{number:064}"), "size": 1}));
    let others = json!({"manifests": Vec::from_iter(others)}).to_string().into_bytes();
    let stub = Stub::start(move |request| {
        let stored = |path: &str| {
            let hex = path.split_once("sha256:")?.1;
            fs::read(blobs.join(&hex[..2]).join(hex).join("data")).ok()
        };
        let signatures = || {
            let mut listing: Value = serde_json::from_slice(&stored(&index).unwrap()).unwrap();
            listing["manifests"][0]["artifactType"] = json!("application/vnd.dev.sigstore.bundle.v0.3+json");
            listing.to_string().into_bytes()
        };
        let among_junk = || {
            let junk = r#""manifests":[null,{"digest":1},{"mediaType":"","digest":"../x","size":1},"#;
            String::from_utf8(signatures()).unwrap().replace(r#""manifests":["#, junk)
        };
        let page = request.path.split_once('?').map_or("", |(_, page)| page);
        match (request.path.split_once("/referrers/").map(|(repository, _)| repository), page) {
            (Some("/v2/whole"), _) => Reply::Body(stored(&index).unwrap()),
            (Some("/v2/paged"), "") => Reply::Page(others.clone(), "?second".to_owned()),
            (Some("/v2/paged"), "second") => Reply::Page(signatures(), "?third".to_owned()),
            (Some("/v2/paged"), _) => Reply::Body(others.clone()),
            (Some("/v2/crowded"), _) => Reply::Body(others.clone()),
            (Some("/v2/junk"), _) => Reply::Body(among_junk().into()),
            (Some("/v2/busy"), _) => Reply::Status(429, "retry-after", "1".to_owned()),
            (Some("/v2/site"), _) => Reply::Body("<html>".into()),
            (Some(_), _) => Reply::Page(others.clone(), "?again".to_owned()),
            (None, _) => stored(&request.path).map_or(Reply::NotFound, Reply::Body),
        }
    })
    .await;
    let test = async |name: &str| {
        test_with(&registry, json!({"oci": format!("{}/{name}@{pin}", stub.host()), "publicKey": key}), "").await
    };
    was_judged(test("whole").await);
    was_judged(test("paged").await);
    was_judged(test("junk").await);
    mentions(&test("site").await.failure(), &["no key of", "found: 0"]);
    mentions(&test("busy").await.failure(), &["the registry answers with an error (429"]);
    mentions(&test("crowded").await.failure(), &["could be read: there are more than 64 referrers"]);
    mentions(&test("endless").await.failure(), &["could be read: the referrers fill more than 16 pages"]);
    assert_eq!(stub.requests().iter().filter(|request| request.path.starts_with("/v2/endless/referrers/")).count(), 16);
}

#[tokio::test]
async fn an_imported_key_verifies_or_is_refused_by_its_kind() {
    let registry = Registry::start(Access::Open).await;
    let import = async |name: &str, kind| {
        registry.write("private.pem", rcgen::KeyPair::generate_for(kind).unwrap().serialize_pem());
        registry
            .tool("cosign", &format!("import-key-pair --key private.pem --output-key-prefix {name}"))
            .await
            .success();
        fs::read_to_string(registry.path(&format!("{name}.pub"))).unwrap()
    };
    let (p384, ed25519) =
        (import("p384", &rcgen::PKCS_ECDSA_P384_SHA384).await, import("ed25519", &rcgen::PKCS_ED25519).await);
    for (index, (sign, _)) in FORMS.into_iter().enumerate() {
        let signed = registry.push(&format!("form-{index}"), &bytes("misbehave")).await;
        registry.cosign(sign, "p384", &signed).await;
        let test = async |key| test_with(&registry, json!({"oci": signed, "publicKey": key}), "").await;
        was_judged(test(&p384).await);
        mentions(&test(&ed25519).await.failure(), &["a key must be RSA, or ECDSA"]);
    }
}

#[tokio::test]
async fn the_administrators_key_is_needed_beside_the_policys_also_for_what_was_pulled_before() {
    let registry = Registry::start(Access::Open).await;
    let (platform, team) = (registry.key_pair("platform").await, registry.key_pair("team").await);
    let narrower = json!({"prefix": format!("{}/team", registry.host()), "plainHTTP": true});
    let cluster = TestCluster::start(Setup::new().values(json!({"registries": [narrower]}))).await;
    let (tenant, reference) = (cluster.tenant("signed").await, registry.push("team/judge", &bytes("misbehave")).await);
    let policy = tenant.apply(denying("signed", json!({"oci": reference, "publicKey": team}))).await.unwrap();
    mentions(&cluster.not_ready(&policy, "NotSigned").await.to_string(), &["spec.source.publicKey", "cosign sign"]);
    refused(probe(&tenant, json!({})).await, &["[signed] the policy is not loaded"]);
    registry.cosign("sign", "team", &reference).await;
    cluster.ready(&policy).await;
    refused(
        tenant.apply(denying("unfit", json!({"oci": reference, "publicKey": "cosign.pub"}))).await,
        &["BEGIN PUBLIC KEY"],
    );

    let required = json!({"prefix": registry.host(), "publicKey": platform});
    cluster.upgrade(json!({"registries": [required, narrower]})).await.success();
    cluster.controller().restart().await;
    cluster.serving().await;
    mentions(
        &cluster.not_ready(&policy, "NotSigned").await.to_string(),
        &["the administrator's publicKey", "stays in force"],
    );
    let keyless = tenant.apply(denying("without-key", json!({"oci": reference}))).await.unwrap();
    cluster.not_ready(&keyless, "NotSigned").await;
    registry.cosign(FORMS[1].0, "platform", &reference).await;
    cluster.ready(&policy).await;
    cluster.ready(&keyless).await;
}
