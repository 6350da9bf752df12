//! Keyless signatures, from an authority and logs that the tests make. The real cosign judges each of them too.

use witgate_modules::oci::{Client, Credentials, Keys, TrustedRoots, Wanted};
use witgate_test_guests::bytes;
use witgate_tests::{Access, Form, Layer, Setup, Sigstore, TestCluster};

use super::*;

const ISSUER: &str = "https://issuer.invalid";
const SUBJECT: &str = "release@example.com";
const SCAN: &str = "https://example.com/scan";
const FORMS: [Form; 2] = [Form::Bundle, Form::Older];

fn signed_by(reference: &str, subject: &str) -> Value {
    json!({"oci": reference, "identities": [{"issuer": ISSUER, "subject": subject}]})
}

/// Whether `cosign VERB` accepts it, with the root that the registry's user trusts.
async fn cosign_accepts(registry: &Registry, verb: &str, form: Form, reference: &str) -> Result<(), String> {
    let signer = format!("--certificate-oidc-issuer {ISSUER} --certificate-identity {SUBJECT}");
    let flags = format!("--trusted-root trusted_root.json --new-bundle-format={}", form == Form::Bundle);
    let output = registry.without_network(&format!("cosign {verb} {flags} {signer} {reference}")).await;
    if output.code == Some(0) { Ok(()) } else { Err(output.stderr) }
}

/// The same manifest in a repository of its own, where nobody has signed it.
async fn copy(registry: &Registry, reference: &str, name: &str) -> String {
    let copy = format!("{}/{}", registry.host(), name.to_lowercase());
    let digest = reference.split_once('@').unwrap().1;
    registry.tool("oras", &format!("copy --from-plain-http --to-plain-http {reference} {copy}:1")).await.success();
    format!("{copy}@{digest}")
}

#[tokio::test]
async fn a_keyless_signature_counts_only_if_all_of_it_holds() {
    let (registry, sigstore) = (Registry::start(Access::Open).await, Sigstore::new());
    let original = registry.push("original", &bytes("misbehave")).await;
    let no_root = test_with(&registry, signed_by(&original, SUBJECT), "").await.failure();
    mentions(&no_root, &["there is no trusted root", "WITGATE_TRUSTED_ROOT"]);
    registry.trust(&sigstore);

    let (signer, other) = (sigstore.signer(ISSUER, SUBJECT), Sigstore::new());
    let mut late = sigstore.signer(ISSUER, SUBJECT);
    late.delay = 601;
    for form in FORMS {
        let sign = |sigstore: Sigstore, issuer, subject| sigstore.signer(issuer, subject).sign(form, &original);
        let with_part = |sigstore| sign(sigstore, ISSUER, SUBJECT);
        let mut borrowed = signer.sign(form, &original);
        borrowed.log_entry = signer.sign(form, &original).log_entry;
        let mut unlogged = signer.sign(form, &original);
        unlogged.log_entry = None;
        let mut backdated = late.sign(form, &original);
        backdated.log_entry.as_mut().unwrap()["integratedTime"] =
            borrowed.log_entry.as_ref().unwrap()["integratedTime"].clone();
        let cases = [
            ("identity", sign(sigstore.clone(), ISSUER, "other@example.com"), "one is by other@example.com"),
            ("issuer", sign(sigstore.clone(), "https://other.invalid", SUBJECT), "the issuer https://other.invalid"),
            ("authority", with_part(Sigstore { authority: other.authority.clone(), ..sigstore.clone() }), "chain"),
            ("log", with_part(Sigstore { log: other.log.clone(), ..sigstore.clone() }), "unknown transparency log"),
            (
                "certificate-log",
                with_part(Sigstore { certificate_log: other.certificate_log.clone(), ..sigstore.clone() }),
                "invalid signed certificate timestamp",
            ),
            ("late", late.sign(form, &original), "had expired"),
            ("backdated", backdated, "invalid inclusion promise"),
            ("borrowed", borrowed, "log entry does not match"),
            ("unlogged", unlogged, if form == Form::Bundle { "inclusion proof" } else { "no log entry" }),
            ("digest", signer.sign(form, &format!("example.com/other@{}", digest(b"other"))), "about another digest"),
        ];
        for (name, signature, cause) in &cases {
            let reference = &copy(&registry, &original, &format!("{form:?}-{name}")).await;
            signature.attach(&registry, reference).await;
            let refusal = test_with(&registry, signed_by(reference, SUBJECT), "").await.failure();
            mentions(&refusal, &["no identity of spec.source.identities has signed", "found: 1", cause]);
            assert!(cosign_accepts(&registry, "verify", form, reference).await.is_err(), "{form:?} {name}");
        }

        // Neither those nor junk hide a good one that came before them.
        let reference = copy(&registry, &original, &format!("{form:?}")).await;
        let good = signer.sign(form, &reference);
        good.attach(&registry, &reference).await;
        assert_eq!(cosign_accepts(&registry, "verify", form, &reference).await, Ok(()));
        Layer { bytes: b"[".repeat(1000), ..good.layer() }.attach(&registry, &reference).await;
        Layer { bytes: vec![b' '; 2 << 20], ..good.layer() }.attach(&registry, &reference).await;
        cases[0].1.attach(&registry, &reference).await;
        cases[2].1.attach(&registry, &reference).await;
        was_judged(test_with(&registry, signed_by(&reference, "*@example.com"), "").await);
        let unread = test_with(&registry, signed_by(&reference, "*@example.org"), "").await.failure();
        mentions(&unread, &["not every signature and attestation could be read: one is larger than 1 MiB"]);
    }

    let mut disguised = signer.attest(Form::Bundle, &original, SCAN, &json!({}));
    disguised.predicate_type = signer.sign(Form::Bundle, &original).predicate_type;
    disguised.attach(&registry, &original).await;
    let refusal = test_with(&registry, signed_by(&original, SUBJECT), "").await.failure();
    mentions(&refusal, &["no identity of", "found: 1", "an attestation, which is not a signature"]);
}

#[tokio::test]
async fn attestations_are_found_in_both_forms_with_keys_logs_or_timestamps() {
    let registry = Registry::start(Access::Open).await;
    let (image, key) = (registry.push("app", &bytes("misbehave")).await, registry.key_pair("own").await);
    let (logged, stamped) = (Sigstore::new(), Sigstore::without_logs());
    let verb = format!("verify-attestation --type {SCAN}");
    registry.trust(&stamped);
    stamped
        .signer(ISSUER, SUBJECT)
        .attest(Form::Bundle, &image, SCAN, &json!({"by": "stamped"}))
        .attach(&registry, &image)
        .await;
    let by_timestamp = format!("{verb} --use-signed-timestamps --insecure-ignore-tlog --insecure-ignore-sct");
    assert_eq!(cosign_accepts(&registry, &by_timestamp, Form::Bundle, &image).await, Ok(()));
    registry.trust(&logged);
    for form in FORMS {
        let predicate = json!({"by": format!("logged {form:?}")});
        logged.signer(ISSUER, SUBJECT).attest(form, &image, SCAN, &predicate).attach(&registry, &image).await;
        assert_eq!(cosign_accepts(&registry, &verb, form, &image).await, Ok(()));
    }
    for form in FORMS {
        registry.write("scan.json", json!({"by": format!("key {form:?}")}).to_string());
        let attest = format!("attest --predicate scan.json --type {SCAN} --new-bundle-format={}", form == Form::Bundle);
        registry.cosign(&attest, "own", &image).await;
    }

    let entry = json!({"prefix": registry.host(), "plainHTTP": true}).to_string();
    let client = Client { registry: entry.parse().unwrap(), credentials: Credentials::None(String::new()) };
    let reference: witgate_api::model::Reference = image.parse().unwrap();
    let fetch =
        async |wanted| client.signatures(&reference.repository, reference.digest.as_ref().unwrap(), wanted).await;
    let keys = [registry.key_pair("other").await, key].map(|pem| Keys::parse("key", &pem).unwrap());
    let roots = TrustedRoots::of_flags(&[logged.trusted_root(), stamped.trusted_root()]).unwrap();
    let material = fetch(Wanted::SignaturesAndAttestations).await.unwrap();
    let found = material.verify(&keys, &roots);
    assert!(found.incomplete.is_none() && (5_000..50_000).contains(&material.size()), "{found:?} {}", material.size());
    let mut said = Vec::from_iter(found.verified.iter().map(|verified| {
        let verified = json!(verified);
        assert_eq!(verified["predicateType"], SCAN);
        format!("{} {} {}", verified["predicate"]["by"], verified["key"], verified["identity"]["subject"])
            .replace('"', "")
    }));
    said.sort();
    let keyless = ["logged Bundle", "logged Older", "stamped"].map(|by| format!("{by} null {SUBJECT}"));
    assert_eq!(said, [&["key Bundle 1 null", "key Older 1 null"].map(String::from)[..], &keyless].concat());
    assert!(fetch(Wanted::Signatures).await.unwrap().verify(&keys, &roots).verified.is_empty());
    registry.stop();
    assert_eq!(fetch(Wanted::Signatures).await.unwrap_err().reason(), "RegistryUnavailable");
}

#[tokio::test]
async fn identities_are_required_in_a_cluster_as_keys_are_and_an_export_holds_the_roots() {
    let (registry, sigstore) = (Registry::start(Access::Open).await, Sigstore::new());
    let platform = json!([{"issuer": ISSUER, "subject": "https://code.invalid/platform/*"}]);
    let registries = json!([{"prefix": registry.host(), "plainHTTP": true, "identities": platform}]);
    let roots = json!({"other": Sigstore::without_logs().trusted_root(), "test": sigstore.trusted_root()});
    let cluster =
        TestCluster::start(Setup::new().values(json!({"registries": registries, "trustedRoots": roots}))).await;
    let (tenant, reference) = (cluster.tenant("keyless").await, registry.push("judge", &bytes("misbehave")).await);
    refused(tenant.apply(denying("anyone", signed_by(&reference, "*"))).await, &["identities[0]", "name the signer"]);

    sigstore.signer(ISSUER, SUBJECT).sign(Form::Bundle, &reference).attach(&registry, &reference).await;
    let policy = tenant.apply(denying("pulled", signed_by(&reference, SUBJECT))).await.unwrap();
    mentions(&cluster.not_ready(&policy, "NotSigned").await.to_string(), &["the administrator's identities"]);
    let signer = sigstore.signer(ISSUER, "https://code.invalid/platform/release");
    signer.sign(Form::Older, &reference).attach(&registry, &reference).await;
    cluster.ready(&policy).await;

    let export = registry.path("export");
    cluster.admin().witgate(["export", export.to_str().unwrap()]).await.success();
    let changed = tenant.apply(denying("pulled", signed_by(&reference, "other@example.com"))).await.unwrap();
    mentions(
        &cluster.not_ready(&changed, "NotSigned").await.to_string(),
        &["spec.source.identities", "stays in force"],
    );

    was_judged(test_with(&registry, signed_by(&reference, SUBJECT), "-f export").await);
    registry.write("trusted_root.json", "{}");
    let broken = registry.witgate("test -f all.yaml").await.failure();
    mentions(&broken, &["WITGATE_TRUSTED_ROOT", "trusted_root.json", "missing field `mediaType`"]);
}
