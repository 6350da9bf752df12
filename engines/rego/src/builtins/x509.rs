//! Certificates and private keys. OPA gives the JSON of Go's structs for them, so the fields have Go's names.
//!
//! The crates that parse whole certificates refuse some that Go reads. That would read as undefined and could admit the
//! object, so the structure is walked here, on a crate's reader of DER.

mod certificate;
mod chain;
pub(super) mod der;
mod extensions;
pub(super) mod keys;
mod private_keys;

use base64::Engine as _;
use certificate::Certificate;
use chain::Options;
use der::{Der, pem_blocks};
use keys::{Curve, PublicKey};
use num_bigint::BigInt;
use private_keys::PrivateKey;
use serde_json::{Value as Json, json};

use super::{
    Builtin, Context,
    encoding::{STANDARD, base64},
    impure, pure,
};
use crate::value::{Heap, Value};

/// The one key of an object that stands for an integer of any size.
const INTEGER: &str = "integer";
const PEM: &str = "-----BEGIN";

pub(super) const BUILTINS: &[Builtin] = &[
    pure("crypto.x509.parse_certificates", 1, |cx, [text, ..]| {
        let der = certificates_der(text.as_str()?)?;
        let all = Der(&der).all(Certificate::read)?;
        Some(import(&mut cx.heap, &all.iter().map(with_uri_strings).collect()))
    }),
    // They read the clock.
    impure("crypto.x509.parse_and_verify_certificates", 1, |cx, [text, ..]| verify(cx, text.as_str()?, None)),
    impure("crypto.x509.parse_and_verify_certificates_with_options", 2, |cx, &[text, options, ..]| {
        options.as_object()?;
        verify(cx, text.as_str()?, Some(options))
    }),
    pure("crypto.x509.parse_certificate_request", 1, |cx, [text, ..]| {
        let bytes = unwrapped(text.as_str()?, "-----BEGIN CERTIFICATE REQUEST-----")?;
        let der = match pem_blocks(&bytes).into_iter().next() {
            Some((kind, der)) => (kind == "CERTIFICATE REQUEST").then_some(der)?,
            None => bytes,
        };
        Some(import(&mut cx.heap, &certificate::request(Der(&der))?))
    }),
    pure("crypto.x509.parse_keypair", 2, |cx, [certificates, key, ..]| {
        Some(import(&mut cx.heap, &key_pair(certificates.as_str()?, key.as_str()?)?))
    }),
    pure("crypto.x509.parse_rsa_private_key", 1, |cx, [text, ..]| {
        let keys = private_keys(&unwrapped(text.as_str().filter(|text| !text.is_empty())?, PEM)?)?;
        Some(import(&mut cx.heap, &keys.first().map(PrivateKey::to_jwk).into()))
    }),
    pure("crypto.parse_private_keys", 1, |cx, [text, ..]| match text.as_str()? {
        "" => Some(Value::NULL),
        text => Some(import(&mut cx.heap, &private_keys(text.as_bytes())?.iter().map(PrivateKey::to_json).collect())),
    }),
];

/// The text itself if it starts so, and otherwise what it holds in base64.
fn unwrapped(text: &str, start: &str) -> Option<Vec<u8>> {
    if text.starts_with(start) { Some(text.into()) } else { base64(text, &STANDARD) }
}

fn certificates_der(text: &str) -> Option<Vec<u8>> {
    let bytes = unwrapped(text, PEM)?;
    if !bytes.starts_with(PEM.as_bytes()) {
        return Some(bytes);
    }
    let blocks = pem_blocks(&bytes).into_iter().map(|(kind, der)| (kind == "CERTIFICATE").then_some(der));
    Some(blocks.collect::<Option<Vec<_>>>()?.concat())
}

/// The key in a PEM block of this type, if that is a certificate or a public key.
pub(super) fn public_key(kind: &str, der: &[u8]) -> Option<PublicKey> {
    let mut der = Der(der);
    let key = match kind {
        "CERTIFICATE" => Certificate::read(&mut der)?.key,
        "PUBLIC KEY" => PublicKey::read(der.read(der::SEQUENCE)?).filter(|key| *key != PublicKey::Unknown)?,
        _ => return None,
    };
    der.is_empty().then_some(key)
}

fn with_uri_strings(certificate: &Certificate) -> Json {
    let mut json = certificate.json.clone();
    json["URIStrings"] = or_null(certificate.constraints.names.uris.iter().map(ToString::to_string));
    json
}

fn verify(cx: &mut Context, text: &str, given: Option<Value>) -> Option<Value> {
    let der = certificates_der(text);
    let Some(all) = der.as_ref().and_then(|der| Der(der).all(Certificate::read)) else {
        return Some(import(&mut cx.heap, &json!([false, []])));
    };
    let mut options = Options { now: cx.now, host: "", purposes: Vec::new() };
    if let Some(given) = &given {
        options = options.read(given)?;
    }
    let chain = chain::find(&all, &options).unwrap_or_default();
    let mut issuers = all.iter().rev().skip(1);
    if chain.iter().any(|certificate| certificate.constraints.limits_descendants) {
        return cx.fail(None, "a certificate chain with name or policy constraints cannot be verified");
    } else if chain.is_empty() && issuers.any(|issuer| matches!(issuer.key, PublicKey::Ecdsa(Curve::P224, _))) {
        return cx.fail(None, "a certificate chain with a key on the curve P-224 cannot be verified");
    }
    let shown = |certificate: &&Certificate| {
        if given.is_some() { certificate.json.clone() } else { with_uri_strings(certificate) }
    };
    Some(import(&mut cx.heap, &json!([!chain.is_empty(), chain.iter().map(shown).collect::<Json>()])))
}

fn private_keys(text: &[u8]) -> Option<Vec<PrivateKey>> {
    let decoded = str::from_utf8(text).ok().and_then(|text| base64(text, &STANDARD));
    let read = |(kind, der): (String, Vec<u8>)| match &*kind {
        "RSA PRIVATE KEY" => Some(PrivateKey::of_pkcs1(&der)),
        "EC PRIVATE KEY" => Some(PrivateKey::of_sec1(&der, None)),
        "PRIVATE KEY" => Some(PrivateKey::of_pkcs8(&der)),
        _ => None,
    };
    pem_blocks(decoded.as_deref().unwrap_or(text)).into_iter().filter_map(read).collect()
}

/// Undefined unless the key is that of the first certificate.
fn key_pair(certificates: &str, key: &str) -> Option<Json> {
    let blocks = |text: &str, is_wanted: fn(&str) -> bool| {
        let bytes = unwrapped(text, "-----BEGIN ")?;
        let wanted = pem_blocks(&bytes).into_iter().filter(|(kind, _)| is_wanted(kind)).map(|(_, der)| der);
        Some(if bytes.starts_with(PEM.as_bytes()) { wanted.collect() } else { vec![bytes] })
    };
    let chain = blocks(certificates, |kind| kind == "CERTIFICATE")?;
    let key = blocks(key, |kind| kind == "PRIVATE KEY" || kind.ends_with(" PRIVATE KEY"))?.into_iter().next()?;
    let key = PrivateKey::of_pkcs1(&key)
        .or_else(|| PrivateKey::of_pkcs8(&key))
        .or_else(|| PrivateKey::of_sec1(&key, None))?;
    let mut first = Der(chain.first()?);
    let leaf = Certificate::read(&mut first).filter(|leaf| first.is_empty() && leaf.key == key.public)?;
    Some(json!({
        "Certificate": chain.iter().map(|der| encoded(der)).collect::<Json>(), "Leaf": leaf.json, "PrivateKey": key.to_json(),
        "OCSPStaple": null, "SignedCertificateTimestamps": null, "SupportedSignatureAlgorithms": null,
    }))
}

fn encoded(bytes: &[u8]) -> Json {
    STANDARD.encode(bytes).into()
}

fn number(integer: &BigInt) -> Json {
    json!({INTEGER: integer.to_string()})
}

/// Go writes a slice that nothing was added to as null.
fn or_null(items: impl IntoIterator<Item = impl Into<Json>>) -> Json {
    let items: Vec<Json> = items.into_iter().map(Into::into).collect();
    if items.is_empty() { Json::Null } else { items.into() }
}

fn import(heap: &mut Heap, json: &Json) -> Value {
    match json {
        Json::Null => Value::NULL,
        Json::Bool(truth) => (*truth).into(),
        Json::Number(number) => heap.number(&number.to_string()),
        Json::String(text) => heap.string(text),
        Json::Array(items) => {
            let items: Vec<_> = items.iter().map(|item| import(heap, item)).collect();
            heap.array(&items)
        }
        Json::Object(_) if let Some(digits) = json[INTEGER].as_str() => heap.number(digits),
        Json::Object(fields) => {
            let mut entries: Vec<_> =
                fields.iter().map(|(key, field)| [heap.string(key), import(heap, field)]).collect();
            heap.object(&mut entries)
        }
    }
}
