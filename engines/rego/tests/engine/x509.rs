//! The builtins on certificates and keys, beside the real `opa`.

use std::collections::BTreeMap;

use base64::{Engine as _, engine::general_purpose::STANDARD};
use serde_json::{Value, json};
use witgate_fuzz::Random;
use witgate_rego::Dialect;

use crate::{
    differential::{opa::Opa, opa::Outcome, ours},
    engine_with,
};

pub(crate) fn samples() -> BTreeMap<&'static str, &'static str> {
    include_str!("x509.pem").split("\n\n").filter_map(|block| block.split_once('\n')).collect()
}

fn der(pem: &str) -> Vec<u8> {
    STANDARD.decode(pem.lines().filter(|line| !line.starts_with('-')).collect::<String>()).expect("base64")
}

fn joined(names: &str) -> String {
    names.split(' ').map(|name| format!("{}\n", samples()[name])).collect()
}

/// Gives each call's result as JSON, or nothing where it is undefined. Large numbers keep their digits that way.
pub(crate) fn compare(opa: &Opa, call: &str, arguments: &[Value]) -> Vec<String> {
    let module = format!("package p\nout := [concat(\"\", [json.marshal(x) | x := {call}]) | a := input[_]]");
    assert_eq!(opa.load(&module), None);
    let input = json!(arguments).to_string();
    let [ours, theirs] = [ours(&module, Dialect::V0, &input), opa.evaluate(&input)].map(|outcome| match outcome {
        Outcome::Value(Some(results)) => serde_json::from_value::<Vec<String>>(results).expect("strings"),
        other => panic!("{call}: {other:?}"),
    });
    for ((ours, theirs), argument) in ours.iter().zip(&theirs).zip(arguments) {
        let same = ours.bytes().zip(theirs.bytes()).take_while(|(left, right)| left == right).count();
        let [ours_from, theirs_from] =
            [ours, theirs].map(|text| &text[text.floor_char_boundary(same.saturating_sub(60))..]);
        assert!(ours == theirs, "{call} on {argument}\n ours {ours_from:.200}\n opa  {theirs_from:.200}");
    }
    ours
}

#[test]
fn certificates_requests_and_keys_have_opas_json_in_every_encoding() {
    let opa = Opa::start(Dialect::V0);
    let mut texts = vec![json!(""), json!("a"), json!("-----BEGIN"), json!(1)];
    let several = ["root middle leaf", "leaf p256-key", "rsa-key ed25519-pkcs8-key"].map(joined);
    for pem in samples().into_values().chain(several.iter().map(String::as_str)) {
        let with_header = pem.replacen("-\n", "-\nNote: a\n\n", 1);
        texts.extend(
            [pem, &STANDARD.encode(pem), &pem.replace('\n', " \r\n"), &format!("\n{pem}"), &with_header]
                .map(Value::from),
        );
    }
    texts.extend(samples().into_values().map(|pem| json!(STANDARD.encode(der(pem)))));
    for function in [
        "x509.parse_certificates",
        "x509.parse_certificate_request",
        "x509.parse_rsa_private_key",
        "parse_private_keys",
    ] {
        let results = compare(&opa, &format!("crypto.{function}(a)"), &texts);
        assert!(results.iter().filter(|result| result.len() > 100).count() >= 8, "{function}");
    }

    let pairs =
        ["root", "leaf middle", "middle", "client", "too-deep", "rsa-key"].into_iter().flat_map(|certificates| {
            samples()
                .into_keys()
                .filter(|name| name.ends_with("-key"))
                .map(move |key| json!([joined(certificates), joined(key)]))
        });
    let in_der = json!(["leaf", "p256-key"].map(|name| STANDARD.encode(der(samples()[name]))));
    let results = compare(&opa, "crypto.x509.parse_keypair(a[0], a[1])", &pairs.chain([in_der]).collect::<Vec<_>>());
    assert_eq!(results.iter().filter(|result| !result.is_empty()).count(), 7);
}

#[test]
fn a_chain_is_valid_where_opa_finds_it_valid() {
    let opa = Opa::start(Dialect::V0);
    let chains = "root,root root,root middle,root middle leaf,root leaf,middle leaf,leaf middle root,root client,\
        root expired,root critical,root leaf middle leaf,root middle too-deep,root middle too-deep below-too-deep,\
        too-deep below-too-deep below-ed25519,root middle leaf below-leaf,root request";
    let mut chains: Vec<_> = chains.split(',').map(joined).collect();
    // The last byte is the signature's.
    for [issuer, subject] in
        [["root", "middle"], ["root", "root"], ["middle", "leaf"], ["below-too-deep", "below-ed25519"]]
    {
        let mut bytes = [issuer, subject].map(|name| der(samples()[name])).concat();
        *bytes.last_mut().expect("a certificate") ^= 1;
        chains.push(STANDARD.encode(bytes));
    }
    let texts: Vec<_> = chains.iter().map(|chain| json!(chain)).collect();
    let results = compare(&opa, "crypto.x509.parse_and_verify_certificates(a)", &texts);
    assert_eq!(results.iter().filter(|result| result.starts_with("[true")).count(), 7);

    let hosts =
        "a.example.com A.Example.com. x.b.example.com x.y.b.example.com b.example.com 10.0.0.1 [2001:db8::1] leaf";
    let mut options: Vec<_> = hosts.split(' ').map(|host| json!({"DNSName": host})).collect();
    options.extend(
        ["Any", "ClientAuth", "CodeSigning", "Nope"].map(|name| json!({"KeyUsages": [format!("KeyUsage{name}")]})),
    );
    options.extend(
        [-100_000_000_000_000_000_i64, -400_000_000_000_000_000, i64::MAX].map(|now| json!({"CurrentTime": now})),
    );
    options.extend([json!({}), json!({"DNSName": 1}), json!({"Other": 1}), json!({"MaxConstraintComparisons": 5})]);
    let chains = ["root middle leaf", "root client", "root expired"].map(joined);
    let calls: Vec<_> =
        chains.iter().flat_map(|chain| options.iter().map(move |options| json!([chain, options]))).collect();
    compare(&opa, "crypto.x509.parse_and_verify_certificates_with_options(a[0], a[1])", &calls);
}

#[test]
fn a_chain_whose_constraints_go_unchecked_is_an_error() {
    let rules = r#"violation[{"msg": "m"}] { not crypto.x509.parse_and_verify_certificates(input.review)[0] }"#;
    let (mut engine, id) = engine_with(rules, "{}", &json!(joined("rich below-rich")).to_string());
    assert!(engine.review(id, Vec::new()).0.unwrap_err().to_string().contains("name or policy constraints"));
}

/// A certificate that is undefined only here could get past a policy.
#[test]
fn damaged_certificates_are_read_as_opa_reads_them() {
    let opa = Opa::start(Dialect::V0);
    let mut random = Random::new(witgate_fuzz::seed());
    let mut damaged = || {
        let mut bytes = der(samples()[random.pick("rich rich rich leaf leaf middle client root")]);
        let at = random.below(bytes.len());
        bytes[at] = if random.one_in(2) { bytes[at] ^ 1 << random.below(8) } else { random.0.u8(..) };
        json!(STANDARD.encode(bytes))
    };
    let results =
        compare(&opa, "crypto.x509.parse_certificates(a)", &(0..2_000).map(|_| damaged()).collect::<Vec<_>>());
    assert!(results.iter().filter(|result| !result.is_empty()).count() > 100);
}
