//! JSON Web Tokens: reading and verifying them. A policy signs none.

mod keys;

use hmac::{
    Mac, SimpleHmac,
    digest::{Digest, core_api::BlockSizeUser},
};
use keys::{Key, Material};

use super::{
    Arguments, Builtin, Context,
    encoding::{base64_url, read_json},
    impure, pure, truth,
    x509::keys::{Hash, Scheme},
};
use crate::value::{Value, number};

macro_rules! verifiers {
    ($($name:literal $algorithm:literal,)*) => {
        &[
            pure("io.jwt.decode", 1, |cx, [token, ..]| decode(cx, token.as_str()?.to_owned())),
            // It reads the clock.
            impure("io.jwt.decode_verify", 2, decode_verify),
            $(pure($name, 2, |cx, arguments| verify(cx, $algorithm, arguments)),)*
        ]
    };
}

pub(super) const BUILTINS: &[Builtin] = verifiers![
    "io.jwt.verify_eddsa" "EdDSA",
    "io.jwt.verify_es256" "ES256",
    "io.jwt.verify_es384" "ES384",
    "io.jwt.verify_es512" "ES512",
    "io.jwt.verify_hs256" "HS256",
    "io.jwt.verify_hs384" "HS384",
    "io.jwt.verify_hs512" "HS512",
    "io.jwt.verify_ps256" "PS256",
    "io.jwt.verify_ps384" "PS384",
    "io.jwt.verify_ps512" "PS512",
    "io.jwt.verify_rs256" "RS256",
    "io.jwt.verify_rs384" "RS384",
    "io.jwt.verify_rs512" "RS512",
];

/// The fields of a header that must be strings.
const TEXT_FIELDS: [&str; 4] = ["alg", "kid", "typ", "cty"];

#[derive(Clone, Copy)]
enum Algorithm {
    Hmac(Hash),
    Signature(Scheme),
}

impl Algorithm {
    fn named(name: &str) -> Option<Self> {
        let (family, size) = name.split_at_checked(2)?;
        let hash = match size {
            "256" => Hash::Sha256,
            "384" => Hash::Sha384,
            "512" => Hash::Sha512,
            _ => return (name == "EdDSA").then_some(Self::Signature(Scheme::Ed25519)),
        };
        Some(Self::Signature(match family {
            "HS" => return Some(Self::Hmac(hash)),
            "RS" => Scheme::Pkcs1(hash),
            "PS" => Scheme::Pss { hash, takes_any_salt: false },
            "ES" => Scheme::Ecdsa(hash),
            _ => return None,
        }))
    }

    fn accepts(self, key: &Material, message: &[u8], signature: &[u8]) -> bool {
        match (self, key) {
            (Self::Hmac(Hash::Sha256), Material::Secret(secret)) => has_mac::<sha2::Sha256>(secret, message, signature),
            (Self::Hmac(Hash::Sha384), Material::Secret(secret)) => has_mac::<sha2::Sha384>(secret, message, signature),
            (Self::Hmac(Hash::Sha512), Material::Secret(secret)) => has_mac::<sha2::Sha512>(secret, message, signature),
            (Self::Signature(scheme), Material::Public(key) | Material::OfPrivate(key)) => {
                key.verifies_as(scheme, message, signature)
            }
            _ => false,
        }
    }
}

fn has_mac<D: Digest + BlockSizeUser>(secret: &[u8], message: &[u8], signature: &[u8]) -> bool {
    <SimpleHmac<D> as Mac>::new_from_slice(secret)
        .is_ok_and(|mac| mac.chain_update(message).verify_slice(signature).is_ok())
}

fn sections(token: &str) -> Option<[&str; 3]> {
    token.split('.').collect::<Vec<_>>().try_into().ok()
}

fn text(section: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&base64_url(section)?).into_owned())
}

fn object(cx: &mut Context, text: &str) -> Option<Value> {
    read_json(cx, text).filter(|value| value.as_object().is_some())
}

/// None for a token that is encrypted.
fn read_header(cx: &mut Context, section: &str) -> Option<Value> {
    object(cx, &text(section)?).filter(|header| header.field("enc").is_none())
}

/// As [`read_header`], and none if a field that OPA knows has the wrong type.
fn checked_header(cx: &mut Context, section: &str) -> Option<Value> {
    let header = read_header(cx, section)?;
    let are_texts = TEXT_FIELDS.iter().filter_map(|name| header.field(name)).all(|value| value.as_str().is_some());
    (are_texts && (header.field("crit").is_none() || critical(&header).next().is_some())).then_some(header)
}

fn critical(header: &Value) -> impl Iterator<Item = &str> {
    header.field("crit").and_then(Value::as_array).into_iter().flatten().map_while(Value::as_str)
}

fn text_field<'a>(object: &'a Value, name: &str) -> &'a str {
    object.field(name).and_then(Value::as_str).unwrap_or_default()
}

/// The header, the claims and the signature of the innermost token.
fn decode(cx: &mut Context, mut token: String) -> Option<Value> {
    loop {
        let [header, payload, signature] = sections(&token)?;
        let header = read_header(cx, header)?;
        let payload = text(payload)?;
        if text_field(&header, "cty") != "JWT" {
            let signature: String = base64_url(signature)?.iter().map(|byte| format!("{byte:02x}")).collect();
            let parts = [header, object(cx, &payload)?, cx.string(signature)?];
            return cx.array(parts);
        }
        token = payload.trim_matches(['"', '\'']).to_owned();
    }
}

/// The key that the header names, or else all that are not for another algorithm.
fn candidates<'a>(keys: &'a [Key], header: &Value) -> Vec<&'a Material> {
    let [id, algorithm] = ["kid", "alg"].map(|name| text_field(header, name));
    match keys.iter().find(|key| !id.is_empty() && key.id == id) {
        Some(named) => vec![&named.material],
        None => keys.iter().filter(|key| ["", algorithm].contains(&&*key.algorithm)).map(|key| &key.material).collect(),
    }
}

fn verify(cx: &mut Context, algorithm: &str, [token, key, ..]: &Arguments) -> Option<Value> {
    let [header, payload, signature] = sections(token.as_str()?)?;
    let (algorithm, message, signature) =
        (Algorithm::named(algorithm)?, [header, payload].join("."), base64_url(signature)?);
    // OPA is strict about the salt only in `io.jwt.decode_verify`.
    let algorithm = match algorithm {
        Algorithm::Signature(Scheme::Pss { hash, .. }) => {
            Algorithm::Signature(Scheme::Pss { hash, takes_any_salt: true })
        }
        other => other,
    };
    let accepts = |key: &Material| algorithm.accepts(key, message.as_bytes(), &signature);
    if let Algorithm::Hmac(_) = algorithm {
        return truth(accepts(&Material::Secret(key.as_str()?.into())));
    }
    let keys = keys::read(cx, key.as_str()?)?;
    let candidates = candidates(&keys, &checked_header(cx, header)?);
    truth(candidates.into_iter().any(|key| matches!(key, Material::Public(_)) && accepts(key)))
}

fn decode_verify(cx: &mut Context, &[token, constraints, ..]: &Arguments) -> Option<Value> {
    let is_known = |[name, value]: &[Value; 2]| match name.as_str() {
        Some("cert" | "secret" | "alg" | "iss" | "aud") => value.as_str().is_some(),
        Some("time") => number::to_f64(*value).is_some_and(|time| time >= 0.0),
        _ => false,
    };
    constraints.as_object()?.iter().all(is_known).then_some(())?;
    let keys = match (constraints.field("cert"), text_field(&constraints, "secret")) {
        (Some(text), "") => keys::read(cx, text.as_str()?)?,
        (None, "") | (Some(_), _) => return None,
        (None, secret) => vec![Key::unnamed(Material::Secret(secret.into()))],
    };
    let verified = verified_parts(cx, token.as_str()?.to_owned(), &keys, text_field(&constraints, "alg"))?;
    let now = constraints.field("time").map_or(Some(cx.now as f64), |time| number::to_f64(*time))? / 1e9;
    let parts = match verified {
        Some([header, claims]) if meets(claims, constraints, now)? => [Value::TRUE, header, claims],
        _ => [Value::FALSE, cx.heap.object(&mut []), cx.heap.object(&mut [])],
    };
    cx.array(parts)
}

/// The header and the claims of the innermost token, if every token around it verifies too. None if one is malformed.
fn verified_parts(cx: &mut Context, mut token: String, keys: &[Key], wanted: &str) -> Option<Option<[Value; 2]>> {
    loop {
        let [encoded_header, payload, signature] = sections(&token)?;
        let header = checked_header(cx, encoded_header)?;
        let name = text_field(&header, "alg");
        let is_unknown =
            |field: &str| field != "crit" && !TEXT_FIELDS.contains(&field) && header.field(field).is_some();
        if name.is_empty() || critical(&header).any(is_unknown) || !["", name].contains(&wanted) {
            return Some(None);
        }
        let (message, signature) = ([encoded_header, payload].join("."), base64_url(signature)?);
        let accepts = |key| Algorithm::named(name).is_some_and(|one| one.accepts(key, message.as_bytes(), &signature));
        if !candidates(keys, &header).into_iter().any(accepts) {
            return Some(None);
        }
        let payload = text(payload)?;
        if !text_field(&header, "cty").eq_ignore_ascii_case("JWT") {
            return Some(Some([header, object(cx, &payload)?]));
        }
        token = payload;
    }
}

/// `now` is in seconds. None if a time among the claims is no number.
fn meets(claims: Value, constraints: Value, now: f64) -> Option<bool> {
    let [issuer, audience] = ["iss", "aud"].map(|name| text_field(&constraints, name));
    let is_for_audience = claims.field("aud").map_or(audience.is_empty(), |given| {
        given.as_array().unwrap_or(std::slice::from_ref(given)).iter().any(|one| one.as_str() == Some(audience))
    });
    let time = |name, default| claims.field(name).map_or(Some(default), |time| number::to_f64(*time));
    Some(
        ["", text_field(&claims, "iss")].contains(&issuer)
            && is_for_audience
            && now < time("exp", f64::INFINITY)?
            && now >= time("nbf", 0.0)?,
    )
}
