//! Public keys, as `cosign generate-key-pair` and `cosign import-key-pair` write them.

use ring::signature::{self, UnparsedPublicKey, VerificationAlgorithm};
use rustls::pki_types::{SubjectPublicKeyInfoDer, pem::PemObject};
use x509_parser::{oid_registry, prelude::FromDer, x509::SubjectPublicKeyInfo};

use super::OciError;

/// Each key is tried on each signature, so their number is limited.
const MOST_KEYS: usize = 16;

/// Keys of which any one will do.
#[derive(Clone, Debug)]
pub struct Keys {
    /// Where they were given, for messages.
    pub(super) field: String,
    keys: Vec<Key>,
}

#[derive(Clone, Debug)]
struct Key {
    algorithms: &'static [&'static dyn VerificationAlgorithm],
    bits: Vec<u8>,
}

impl Keys {
    pub fn parse(field: &str, pem: &str) -> Result<Self, OciError> {
        let refuse = |problem| OciError::Key { field: field.to_owned(), problem };
        let pem = pem.trim_start_matches('\u{feff}');
        let found: Vec<_> =
            SubjectPublicKeyInfoDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>().unwrap_or_default();
        if !(1..=MOST_KEYS).contains(&found.len()) || pem.contains("PRIVATE KEY") {
            return Err(refuse("expected the text of cosign.pub, from -----BEGIN PUBLIC KEY-----, for up to 16 keys"));
        }
        let keys: Option<Vec<_>> = found.iter().map(|der| Key::parse(der)).collect();
        let keys = keys.ok_or_else(|| refuse("a key must be RSA, or ECDSA on P-256 or P-384"))?;
        Ok(Self { field: field.to_owned(), keys })
    }

    pub(crate) fn bits(&self) -> Vec<&[u8]> {
        self.keys.iter().map(|key| key.bits.as_slice()).collect()
    }

    pub(super) fn have_signed(&self, message: &[u8], signature: &[u8]) -> bool {
        self.keys.iter().any(|Key { algorithms, bits }| {
            algorithms
                .iter()
                .any(|algorithm| UnparsedPublicKey::new(*algorithm, bits).verify(message, signature).is_ok())
        })
    }
}

static P256: [&dyn VerificationAlgorithm; 1] = [&signature::ECDSA_P256_SHA256_ASN1];
/// Older versions of cosign hash with SHA-256 for every curve.
static P384: [&dyn VerificationAlgorithm; 2] = [&signature::ECDSA_P384_SHA384_ASN1, &signature::ECDSA_P384_SHA256_ASN1];
static RSA: [&dyn VerificationAlgorithm; 1] = [&signature::RSA_PKCS1_2048_8192_SHA256];

impl Key {
    fn parse(der: &[u8]) -> Option<Self> {
        let (_, info) = SubjectPublicKeyInfo::from_der(der).ok()?;
        let is_on_curve = info.algorithm.algorithm == oid_registry::OID_KEY_TYPE_EC_PUBLIC_KEY;
        let curve =
            info.algorithm.parameters.as_ref().filter(|_| is_on_curve).and_then(|parameters| parameters.as_oid().ok());
        let algorithms: &[_] = match curve.as_ref().unwrap_or(&info.algorithm.algorithm) {
            kind if *kind == oid_registry::OID_EC_P256 => &P256,
            kind if *kind == oid_registry::OID_NIST_EC_P384 => &P384,
            kind if *kind == oid_registry::OID_PKCS1_RSAENCRYPTION => &RSA,
            // cosign uses Ed25519 in its pre-hashed form, which ring lacks.
            _ => return None,
        };
        Some(Self { algorithms, bits: info.subject_public_key.data.to_vec() })
    }
}

#[cfg(test)]
mod tests {
    use base64::{Engine, prelude::BASE64_STANDARD};

    use super::*;

    /// Neither cosign nor ring makes RSA keys. This is from `openssl genrsa`.
    const KEY: &str = "\
-----BEGIN PUBLIC KEY-----
MIIBIjANBgkqhkiG9w0BAQEFAAOCAQ8AMIIBCgKCAQEAuJb6BHt54lmU8kjpBI5q
t2Idbgx5+RapCOrgyswlj/QvtFqWDqNgtzy6FKqVeN2tPRS2QTLdeEUkRellPzDC
YiSLKabjfzC/OmjEzDGijm0cFij0TgIz2JtEkIntzmbzI5P/0i+50LswL2l9EGxg
on9eNwm0uedKtPeqViDzvgdf/pVwLwFkIKq24owHcezrBdLQqY6mrAyGP/1P/d41
N0ES3YbuhywvA5PQi0vaV57d2b8Lc29JwFquQmAgigHB0+FBkjaRcMKRKqjroStL
tYABRUEJjx6i3Ym4E/Q7agBTqcqZGm6UnFUwdDf+b61UvlDeIxNKVkoQHZXQO+HU
wwIDAQAB
-----END PUBLIC KEY-----
";

    #[test]
    fn an_rsa_key_verifies_only_what_it_signed() {
        let signature = "KZXYVU6iATfWC5K9wi2uAV5UDvOn8p80sgS08JJldNB4uWuYY1mYneCRe4N+SFA/MyGDr38NjMwzjkbNd1ttXYRNYhkCjFUD4OuF\
            GfipsKtiTABndReHDg8MdlpsaexGelfP89u6c/lKNUfLk3Xwd3rgiwpj6ppAa5CwGG3q4CIROs+e0qFBgP3Wvx3OJwfKgcTyZHwq\
            pMUcGXMfkGHfYngEKZjzHnt1oJuPPapbX+HxeWYpOG0kFAHrYsKqKiF7nXIvl3RWR8qkVNjD3QX1LwMQ/vdHWsyF7YCxDEL8YDkZ\
            /Ftvmag8DLXp9X5q+n2HXjq/sGGlle1lhRWJgrfxIA==";
        let (keys, signature) = (Keys::parse("key", KEY).unwrap(), BASE64_STANDARD.decode(signature).unwrap());
        assert!(keys.have_signed(b"message", &signature));
        assert!(!keys.have_signed(b"another", &signature));
    }
}
