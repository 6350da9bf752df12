use serde_json::{Value, json};
use witgate_tests::{Form, Layer, Signature, Sigstore};

use super::*;

const ISSUER: &str = "https://issuer.invalid";
const WORKFLOW: &str = "https://code.invalid/team/app/.github/workflows/release.yaml@refs/tags/v1";
const SCAN: &str = "https://example.com/scan";

fn digest() -> String {
    witgate_sandbox::digest(b"a manifest")
}

fn reference() -> String {
    format!("registry.invalid/app@{}", digest())
}

fn read(layer: &Layer) -> Result<Entry, OciError> {
    let descriptor = json!({"mediaType": layer.media_type, "digest": "", "size": 0});
    let form = entry::Form::of(&serde_json::from_value(descriptor).unwrap()).unwrap();
    Entry::read(form, &serde_json::from_value(layer.annotations.clone()).unwrap_or_default(), &layer.bytes, &digest())
}

fn verify(layer: &Layer, roots: &TrustedRoots) -> Verification {
    let entries = vec![read(layer).map_err(|error| error.to_string())];
    Material { digest: digest(), entries, incomplete: None }.verify(&[], roots)
}

fn roots(instances: &[&Sigstore]) -> TrustedRoots {
    TrustedRoots::of_flags(&Vec::from_iter(instances.iter().map(|instance| instance.trusted_root()))).unwrap()
}

#[track_caller]
fn is_rejected(signature: &Signature, roots: &TrustedRoots, cause: &str) {
    let found = verify(&signature.layer(), roots);
    assert!(found.verified.is_empty() && found.rejected.concat().contains(cause), "{found:?}");
}

#[test]
fn a_keyless_entry_says_who_signed_what_and_when() {
    let (logged, stamped) = (Sigstore::new(), Sigstore::without_logs());
    let roots = roots(&[&logged, &stamped]);
    for (sigstore, form) in [&logged, &stamped].into_iter().flat_map(|it| [(it, Form::Bundle), (it, Form::Older)]) {
        let signer = sigstore.signer(ISSUER, WORKFLOW);
        let mut expected = json!({
            "identity": {"issuer": ISSUER, "subject": WORKFLOW},
            "claims": {"sourceRepositoryURI": "https://code.invalid/team/app"},
            "time": "2024-01-01T00:01:00Z",
        });
        let found = verify(&signer.sign(form, &reference()).layer(), &roots);
        assert_eq!(json!(found.verified), json!([expected]), "{found:?}");
        (expected["predicateType"], expected["predicate"]) = (json!(SCAN), json!({"flaws": 0}));
        let found = verify(&signer.attest(form, &reference(), SCAN, &expected["predicate"]).layer(), &roots);
        assert_eq!(json!(found.verified), json!([expected]), "{found:?}");
    }
}

#[test]
fn a_signature_cannot_choose_the_checks_or_mix_two_roots() {
    let (logged, stamped) = (Sigstore::new(), Sigstore::without_logs());
    let both = Sigstore { timestamps: stamped.timestamps.clone(), ..logged.clone() };
    let sign = |sigstore: Sigstore, form| sigstore.signer(ISSUER, WORKFLOW).sign(form, &reference());
    for form in [Form::Bundle, Form::Older] {
        assert_eq!(verify(&sign(both.clone(), form).layer(), &roots(&[&both])).verified.len(), 1);
        is_rejected(&sign(Sigstore { log: None, ..both.clone() }, form), &roots(&[&both]), "inclusion proof");
        let unlogged = Sigstore { certificate_log: None, ..both.clone() };
        is_rejected(&sign(unlogged, form), &roots(&[&both]), "no signed certificate timestamp");
        let mixed = Sigstore { authority: logged.authority.clone(), ..stamped.clone() };
        is_rejected(&sign(mixed, form), &roots(&[&logged, &stamped]), "chain is invalid");
        let elsewhere = Sigstore { timestamps: Sigstore::without_logs().timestamps, ..stamped.clone() };
        is_rejected(&sign(elsewhere, form), &roots(&[&stamped]), "invalid RFC 3161 timestamp");

        // With no log entry to contradict it, only the signature itself shows this.
        let mut changed = sign(stamped.clone(), form);
        changed.payload.push(b' ');
        is_rejected(&changed, &roots(&[&stamped]), "signature invalid");
    }
    let mut unproven = sign(logged.clone(), Form::Bundle);
    unproven.log_entry.as_mut().unwrap()["inclusionProof"]["hashes"] = json!([]);
    is_rejected(&unproven, &roots(&[&logged]), "invalid inclusion proof");
}

#[test]
fn what_would_be_costly_to_verify_is_refused_first() {
    let sigstore = Sigstore::new();
    let signer = sigstore.signer(ISSUER, WORKFLOW);
    let attested = |predicate: Value| read(&signer.attest(Form::Bundle, &reference(), SCAN, &predicate).layer());
    assert!(matches!(attested(vec![json!({}); 100_000].into()), Err(OciError::Unread(_))));
    assert!(attested(json!("\"{},".repeat(100_000))).is_ok());

    for (count, cause) in [(40, "more than 32 proofs"), (1000, "more than 64 KiB")] {
        let mut signature = signer.sign(Form::Bundle, &reference());
        let checkpoint = &mut signature.log_entry.as_mut().unwrap()["inclusionProof"]["checkpoint"]["envelope"];
        let (note, line) = checkpoint.as_str().unwrap().split_once("\n\n").unwrap();
        *checkpoint = json!(format!("{note}\n\n{}", line.repeat(count)));
        is_rejected(&signature, &roots(&[&sigstore]), cause);
    }
}

#[test]
fn a_component_is_checked_again_only_when_its_signers_or_their_roots_change() {
    let key = keys::tests::KEY;
    let terms = |pem, subjects: &[&str], roots: &TrustedRoots| {
        let named = subjects.iter().map(|subject| Identity { issuer: ISSUER.into(), subject: (*subject).into() });
        let signers = Signers::new(pem, &Vec::from_iter(named), str::to_owned).unwrap();
        RequiredSignatures { signers: Vec::from_iter(signers), roots: roots.clone() }.terms()
    };
    let (one, other) = (roots(&[&Sigstore::new()]), roots(&[&Sigstore::new()]));
    // What version 0.1.0 hashed: for each place, the bits of each key. For RSA they are a DER sequence.
    assert_eq!(terms(None, &[], &one), json!([]));
    let keyed = terms(Some(key), &[], &one);
    assert_eq!(keyed, json!([[keyed[0][0]]]));
    assert_eq!((keyed[0][0].as_array().unwrap().len(), &keyed[0][0][0]), (270, &json!(0x30)));
    assert_eq!(keyed, terms(Some(key), &[], &other));
    assert_ne!(keyed, terms(Some(key), &["a"], &one));
    assert_ne!(terms(None, &["a"], &one), terms(None, &["b"], &one));
    assert_ne!(terms(None, &["a"], &one), terms(None, &["a"], &other));
}

mod fuzz {
    use super::*;

    const PIECES: &str = "AAAA = 0 1 -1 99999999999999999999 dsse hashedrekord 0.0.2 publicKey sha256 \n\n \u{2014}·";

    /// A layer as one value, with the JSON inside its annotations unpacked.
    fn unpacked(layer: &Layer) -> Value {
        let texts = layer.annotations.as_object().unwrap().iter();
        let unpack = |text: &Value| serde_json::from_str(text.as_str().unwrap()).unwrap_or(text.clone());
        let annotations = Value::from_iter(texts.map(|(name, text)| (name.clone(), unpack(text))));
        json!({"annotations": annotations, "blob": serde_json::from_slice::<Value>(&layer.bytes).unwrap()})
    }

    #[test]
    fn a_damaged_signature_verifies_as_it_was_made_or_not_at_all() {
        let (logged, stamped) = (Sigstore::new(), Sigstore::without_logs());
        let roots = roots(&[&logged, &stamped]);
        for (sigstore, form) in [(&logged, Form::Bundle), (&logged, Form::Older), (&stamped, Form::Bundle)] {
            let layer = sigstore.signer(ISSUER, WORKFLOW).sign(form, &reference()).layer();
            let (samples, made) = ([unpacked(&layer)], json!(verify(&layer, &roots).verified));
            let check = |case: &Value| {
                let pack = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                let annotations = case["annotations"].as_object().into_iter().flatten();
                let annotations = annotations.map(|(name, value)| (name.clone(), pack(value))).collect();
                let damaged = Layer { annotations, bytes: case["blob"].to_string().into(), ..layer.clone() };
                let found = verify(&damaged, &roots).verified;
                assert!(found.is_empty() || json!(found) == made, "{found:?}");
                read(&damaged).is_ok()
            };
            witgate_fuzz::run("signatures", 200, |random| random.damaged(&samples, PIECES), check);
        }
    }

    #[test]
    fn a_damaged_root_is_used_or_refused() {
        let both = Sigstore { timestamps: Sigstore::without_logs().timestamps, ..Sigstore::new() };
        let layer = both.signer(ISSUER, WORKFLOW).sign(Form::Bundle, &reference()).layer();
        let samples = [serde_json::from_str(&both.trusted_root()).unwrap()];
        let check =
            |root: &Value| TrustedRoots::of_user(&[root.to_string()]).map(|roots| verify(&layer, &roots)).is_ok();
        witgate_fuzz::run("trusted roots", 200, |random| random.damaged(&samples, PIECES), check);
    }

    #[test]
    fn a_listing_keeps_only_items_with_a_digest() {
        let item = json!({"mediaType": "a", "digest": digest(), "size": 1, "annotations": {"a": "b"}});
        let samples = [json!({"layers": [item, item], "manifests": [item], "annotations": {"a": "b"}})];
        let check = |listing: &Value| {
            let Some(listing) = search::Listing::parse(listing.to_string().as_bytes()) else { return false };
            assert!(listing.layers.iter().all(|layer| witgate_api::model::is_digest(&layer.digest)));
            true
        };
        witgate_fuzz::run("lists of signatures", 1000, |random| random.damaged(&samples, PIECES), check);
    }
}
