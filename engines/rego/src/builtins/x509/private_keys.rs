//! Private keys.

use base64::{Engine as _, engine::general_purpose::URL_SAFE_NO_PAD};
use num_bigint::BigInt;
use serde_json::{Value as Json, json};

use super::{
    der::{CONSTRUCTED, Der, INTEGER, OCTET_STRING, SEQUENCE},
    encoded,
    keys::{Curve, ECDSA, ED25519, PublicKey, RSA, algorithm, unsigned},
    number,
};

pub(super) struct PrivateKey {
    pub(super) public: PublicKey,
    /// For RSA `d`, `p`, `q`, `dp`, `dq` and `qi`. Otherwise the one secret.
    secrets: Vec<Vec<u8>>,
}

impl PrivateKey {
    pub(super) fn of_pkcs1(der: &[u8]) -> Option<Self> {
        let mut fields = Der(der).read(SEQUENCE)?;
        if fields.small(INTEGER)? != 0 {
            return None;
        }
        let [modulus, e, d, p, q, dp, dq, qi] = fields.all(Der::positive)?.try_into().ok()?;
        let one = BigInt::from(1);
        let is_inverse = |a: &BigInt, b: &BigInt, modulus: &BigInt| *modulus > one && a * b % modulus == one;
        let fits = |prime: &BigInt, part| is_inverse(&d, &e, &(prime - 1)) && is_inverse(part, &e, &(prime - 1));
        if &p * &q != modulus || !fits(&p, &dp) || !fits(&q, &dq) || !is_inverse(&qi, &q, &p) {
            return None;
        }
        let secrets = [d, p, q, dp, dq, qi].map(|number| number.to_bytes_be().1).into();
        Some(Self { public: PublicKey::Rsa { modulus, exponent: e.try_into().ok()? }, secrets })
    }

    /// `curve` is from outside, where the key itself need not name it.
    pub(super) fn of_sec1(der: &[u8], curve: Option<Curve>) -> Option<Self> {
        let mut fields = Der(der).read(SEQUENCE)?;
        if fields.small(INTEGER)? != 1 {
            return None;
        }
        let secret = fields.read(OCTET_STRING)?;
        let curve = curve.or_else(|| Curve::read(&mut fields.read(CONSTRUCTED)?))?;
        let secret = curve.padded(secret.0)?;
        let point = curve.point_of(&secret)?;
        Some(Self { public: PublicKey::Ecdsa(curve, point), secrets: vec![secret] })
    }

    pub(super) fn of_pkcs8(der: &[u8]) -> Option<Self> {
        let mut fields = Der(der).read(SEQUENCE)?;
        fields.small(INTEGER)?;
        let (oid, mut parameters) = algorithm(fields.read(SEQUENCE)?)?;
        let mut key = fields.read(OCTET_STRING)?;
        match &oid[..] {
            RSA => Self::of_pkcs1(key.0),
            ECDSA => Self::of_sec1(key.0, Curve::read(&mut parameters)),
            ED25519 if parameters.is_empty() => {
                let seed = key.read(OCTET_STRING)?.0;
                let public = ed25519_dalek::SigningKey::from_bytes(seed.try_into().ok()?).verifying_key().to_bytes();
                Some(Self { public: PublicKey::Ed25519(public), secrets: vec![seed.to_vec()] })
            }
            _ => None,
        }
    }

    pub(super) fn to_json(&self) -> Json {
        let mut fields = self.public.to_json().1;
        let secret = |at: usize| number(&unsigned(&self.secrets[at]));
        match &self.public {
            PublicKey::Ed25519(public) => return encoded(&[&self.secrets[0][..], public].concat()),
            PublicKey::Rsa { .. } => {
                fields["Primes"] = json!([secret(1), secret(2)]);
                fields["Precomputed"] = json!({"Dp": secret(3), "Dq": secret(4), "Qinv": secret(5), "CRTValues": []});
            }
            _ => {}
        }
        fields["D"] = secret(0);
        fields
    }

    pub(super) fn to_jwk(&self) -> Json {
        let text = |bytes: &[u8]| URL_SAFE_NO_PAD.encode(bytes);
        let mut jwk = match &self.public {
            PublicKey::Rsa { modulus, exponent } => {
                json!({"kty": "RSA", "n": text(&modulus.to_bytes_be().1), "e": text(&BigInt::from(*exponent).to_bytes_be().1)})
            }
            PublicKey::Ecdsa(curve, point) => {
                let (x, y) = point[1..].split_at(point.len() / 2);
                json!({"kty": "EC", "crv": format!("P-{}", curve.bits()), "x": text(x), "y": text(y)})
            }
            PublicKey::Ed25519(public) => json!({"kty": "OKP", "crv": "Ed25519", "x": text(public)}),
            PublicKey::Unknown | PublicKey::Dsa(_) => json!({}),
        };
        for (name, secret) in ["d", "p", "q", "dp", "dq", "qi"].into_iter().zip(&self.secrets) {
            jwk[name] = text(secret).into();
        }
        jwk
    }
}
