//! Tokens that the real `opa` has signed, verified here and by `opa`.

use base64::{Engine as _, engine::general_purpose::URL_SAFE_NO_PAD};
use serde_json::{Value, json};
use witgate_fuzz::Random;
use witgate_rego::Dialect;

use crate::{
    differential::opa::{Opa, Outcome},
    x509::{compare, samples},
};

/// Each sample key, a certificate for it, and the algorithms that it signs with.
const SIGNERS: [(&str, &str, &str); 5] = [
    ("signer-key", "signer", "RS256 RS384 RS512 PS256 PS384 PS512"),
    ("p256-key", "leaf", "ES256"),
    ("p384-pkcs8-key", "middle", "ES384"),
    ("p521-pkcs8-key", "too-deep", "ES512"),
    ("ed25519-pkcs8-key", "client", "EdDSA"),
];

/// Signed with `signer-key`, and with a salt of 20 bytes, which OPA never chooses.
const SHORT_SALT: &str = "eyJhbGciOiJQUzI1NiJ9.e30.iXGJ7WIPbrICubqtOiHPU9lHHiT52oAyo3AJC7S6MnRBEUe1_yjj-R6JKXGv_yLOkf51Cs\
    nm95iR1v6HcvKTj2GgQk0SNMs49zLaMTJ4l4blhdw-j1iwgdsTFQPtarLf6N10Y_Jo53zVwjn0e8cRuJjEhqaDLcDc5aQE9\
    nDZA_D42zRcmpJAK6QHg1_OKPJNiVoj-snsjLAtwtvi42Zr65Yv2QBTJzBLaDVwcW9P1Yt4tWmTN8ciSNN4AVoCVT7NdUTl\
    v10iEg5l-vIL-er5PZ-Zmm-_EdxkWQMJ0Wm-3LoPhhItfc231PHhWf8XmlwnAPYBSm2An6Xc_MTZvBg7AA";

fn by_opa(opa: &Opa, call: &str, arguments: &[Value]) -> Vec<Value> {
    assert_eq!(opa.load(&format!("package p\nout := [x | a := input[_]; x := {call}]")), None);
    match opa.evaluate(&json!(arguments).to_string()) {
        Outcome::Value(Some(Value::Array(results))) if results.len() == arguments.len() => results,
        other => panic!("{call}: {other:?}"),
    }
}

fn with(mut object: Value, more: &Value) -> Value {
    object.as_object_mut().expect("an object").extend(more.as_object().expect("an object").clone());
    object
}

/// Every way to hand over a key, and some that are wrong.
fn forms(opa: &Opa, private: &Value, certificate: &str, algorithm: &str) -> Vec<String> {
    let mut public = private.clone();
    public.as_object_mut().expect("a key").retain(|name, _| ["kty", "crv", "n", "e", "x", "y"].contains(&&**name));
    let certificate = samples()[certificate];
    let info = by_opa(opa, "crypto.x509.parse_certificates(a)[0].RawSubjectPublicKeyInfo", &[json!(certificate)]);
    let pem = format!("-----BEGIN PUBLIC KEY-----\n{}\n-----END PUBLIC KEY-----\n", info[0].as_str().expect("base64"));
    let marked = |more: Value| with(public.clone(), &more);
    let secret = json!({"kty": "oct", "k": "c2VjcmV0", "kid": "a"});
    let web_keys = [
        public.clone(),
        private.clone(),
        marked(json!({"alg": algorithm, "use": "sig"})),
        marked(json!({"alg": "RS384"})),
        marked(json!({"alg": "RSA-OAEP"})),
        marked(json!({"kid": 1})),
        marked(json!({"x": "AQ", "n": "!"})),
        json!({"keys": [secret, marked(json!({"kid": "b"}))]}),
        json!({"keys": [marked(json!({"kid": "a", "alg": "ES384"}))]}),
        json!({"keys": [{"kty": "other"}, public]}),
        json!({}),
    ];
    let texts =
        [certificate.to_owned(), format!("note\n{pem}"), format!("{pem}\n"), pem.repeat(2), pem, "a".to_owned()];
    web_keys.iter().map(Value::to_string).chain(texts).collect()
}

/// Now and then with a bit of its signature changed, or with a shorter one.
fn perhaps_damaged(random: &mut Random, token: &Value) -> String {
    let (message, signature) = token.as_str().and_then(|token| token.rsplit_once('.')).expect("a token");
    let mut bytes = URL_SAFE_NO_PAD.decode(signature).expect("base64");
    let at = random.below(bytes.len());
    match random.below(8) {
        0 => bytes[at] ^= 1 << random.below(8),
        1 => bytes.truncate(at),
        _ => {}
    }
    format!("{message}.{}", URL_SAFE_NO_PAD.encode(bytes))
}

#[test]
fn a_signature_verifies_where_opa_finds_that_it_does() {
    let opa = Opa::start(Dialect::V0);
    let mut random = Random::new(witgate_fuzz::seed());
    let mut previous = Vec::new();
    for (key, certificate, algorithms) in SIGNERS {
        let private = by_opa(&opa, "crypto.x509.parse_rsa_private_key(a)", &[json!(samples()[key])]).remove(0);
        for algorithm in algorithms.split(' ') {
            let headers = [json!({}), json!({"kid": "a"}), json!({"kid": "b"}), json!({"crit": []})];
            let requests = headers.map(|more| json!([with(json!({"alg": algorithm}), &more), private]));
            let tokens = by_opa(&opa, r#"io.jwt.encode_sign(a[0], {"sub": "a"}, a[1])"#, &requests);
            let mut calls = Vec::new();
            for form in forms(&opa, &private, certificate, algorithm) {
                calls.push(json!([tokens[0], form]));
                let others = if random.one_in(4) && !previous.is_empty() { &previous } else { &tokens };
                let other = random.among(others);
                calls.push(json!([perhaps_damaged(&mut random, other), form]));
            }
            let results = compare(&opa, &format!("io.jwt.verify_{}(a[0], a[1])", algorithm.to_lowercase()), &calls);
            assert!(results.iter().filter(|result| *result == "true").count() >= 6, "{algorithm}: {results:?}");
            compare(&opa, r#"io.jwt.decode_verify(a[0], {"cert": a[1]})"#, &calls);
            previous = tokens;
        }
    }
    let both = r#"[io.jwt.verify_ps256(a[0], a[1]), io.jwt.decode_verify(a[0], {"cert": a[1]})[0]]"#;
    assert_eq!(compare(&opa, both, &[json!([SHORT_SALT, samples()["signer"]])]), ["[true,false]"]);
}

#[test]
fn claims_meet_constraints_where_opa_finds_that_they_do() {
    let opa = Opa::start(Dialect::V0);
    let mut random = Random::new(witgate_fuzz::seed());
    let mut some = |base: Value, fields: &str| {
        let fields = random.several(2, |random| random.pick(fields)).join(",");
        with(base, &format!("{{{fields}}}").parse().expect("JSON"))
    };
    let mut requests = Vec::new();
    for _ in 0..400 {
        let header = some(json!({"alg": "HS256"}), r#""alg":"HS512" "kid":"a" "kid":1 "crit":["x"] "x":1 "typ":"JWT""#);
        let claims =
            r#""iss":"a" "aud":"a" "aud":["b","a"] "aud":[] "exp":9 "exp":10 "exp":10.5 "exp":"11" "nbf":10 "nbf":11"#;
        let constraints =
            r#""iss":"a" "iss":"" "aud":"a" "aud":"c" "alg":"HS256" "secret":"other" "secret":"" "time":-1 "x":1"#;
        let base = json!({"secret": "secret", "time": 10_000_000_000_u64});
        requests.push(json!([header, some(json!({}), claims), some(base, constraints)]));
    }
    let tokens = by_opa(&opa, r#"io.jwt.encode_sign(a[0], a[1], {"kty": "oct", "k": "c2VjcmV0"})"#, &requests);
    let nest = r#"io.jwt.encode_sign_raw(`{"alg":"HS256","typ":"x","cty":"jwt"}`, a, `{"kty":"oct","k":"c2VjcmV0"}`)"#;
    let nested = by_opa(&opa, nest, &tokens[..40]);
    let calls = tokens.iter().zip(&requests).chain(nested.iter().zip(&requests));
    let calls: Vec<_> = calls.map(|(token, request)| json!([token, request[2]])).collect();
    let results = compare(&opa, "io.jwt.decode_verify(a[0], a[1])", &calls);
    for start in ["[true", "[false"] {
        assert!(results.iter().filter(|result| result.starts_with(start)).count() > 30, "{start}");
    }
}
