//! The keys that verify a token: a certificate or a public key in PEM, a JSON Web Key, or a set of those.

use super::{Algorithm, object, text_field};
use crate::{
    builtins::{
        Context,
        encoding::base64_url,
        x509::{
            self,
            der::pem_blocks,
            keys::{Curve, PublicKey, unsigned},
        },
    },
    value::Value,
};

pub(super) struct Key {
    /// Empty if it has none, and so is `algorithm`.
    pub(super) id: String,
    pub(super) algorithm: String,
    pub(super) material: Material,
}

pub(super) enum Material {
    Public(PublicKey),
    /// The public part of a private key, which only `io.jwt.decode_verify` takes.
    OfPrivate(PublicKey),
    Secret(Vec<u8>),
}

impl Key {
    pub(super) fn unnamed(material: Material) -> Self {
        Self { id: String::new(), algorithm: String::new(), material }
    }
}

/// None if the text, or any key in it, is malformed.
pub(super) fn read(cx: &mut Context, text: &str) -> Option<Vec<Key>> {
    let is_at_end = text.lines().next_back().is_some_and(|last| last.starts_with("-----END "));
    match &pem_blocks(text.as_bytes())[..] {
        [] => {}
        [(kind, der)] if is_at_end => {
            let key = x509::public_key(kind, der)?;
            if let PublicKey::Ecdsa(Curve::P224, _) = key {
                cx.fail(None, "a token cannot be verified with a key on the curve P-224");
            }
            return Some(vec![Key::unnamed(Material::Public(key))]);
        }
        _ => return None,
    }
    let given = object(cx, text)?;
    let all = given.field("keys").map_or(Some(std::slice::from_ref(&given)), Value::as_array)?;
    let mut keys = all.iter().map(web_key).collect::<Option<Vec<_>>>()?;
    keys.retain(|key| key.algorithm.is_empty() || Algorithm::named(&key.algorithm).is_some());
    Some(keys)
}

fn web_key(key: &Value) -> Option<Key> {
    let bytes = |name: &str| base64_url(&key.field(name)?.as_str()?.replace('+', "-").replace('/', "_"));
    let public = |public| if key.field("d").is_some() { Material::OfPrivate(public) } else { Material::Public(public) };
    let on_curve = |curve: Curve| {
        PublicKey::of_point(curve, [vec![4], curve.padded(&bytes("x")?)?, curve.padded(&bytes("y")?)?].concat())
    };
    let material = match ["kty", "crv"].map(|name| text_field(key, name)) {
        ["oct", _] => Material::Secret(bytes("k")?),
        ["RSA", _] => public(PublicKey::Rsa {
            modulus: unsigned(&bytes("n")?),
            exponent: unsigned(&bytes("e")?).try_into().ok()?,
        }),
        ["EC", "P-256"] => public(on_curve(Curve::P256)?),
        ["EC", "P-384"] => public(on_curve(Curve::P384)?),
        ["EC", "P-521"] => public(on_curve(Curve::P521)?),
        ["OKP", "Ed25519"] => public(PublicKey::Ed25519(bytes("x")?.try_into().ok()?)),
        ["OKP", "X25519"] => public(PublicKey::Unknown),
        _ => return None,
    };
    let [id, algorithm] = ["kid", "alg"].map(|name| key.field(name).map_or(Some(""), Value::as_str).map(str::to_owned));
    Some(Key { id: id?, algorithm: algorithm?, material })
}
