//! Public keys that a user gives.

use rustls::pki_types::{SubjectPublicKeyInfoDer, pem::PemObject};
use sigstore_verify::{
    crypto::{KeyAlgorithm, SigningScheme, VerificationKey},
    types::{DerPublicKey, SignatureBytes},
};

use super::crypto;
use crate::oci::OciError;

/// Each key is tried on each signature, so their number is limited.
const MOST_KEYS: usize = 16;

/// Public keys of which any one will do, as `cosign generate-key-pair` and `cosign import-key-pair` write them.
#[derive(Clone, Debug)]
pub struct Keys {
    /// Each key, once for each hash that it may have signed with.
    keys: Vec<Vec<VerificationKey>>,
}

impl Keys {
    /// `field` says where they were given, for the error.
    pub fn parse(field: &str, pem: &str) -> Result<Self, OciError> {
        crypto::install();
        let refuse = |problem| OciError::Key { field: field.to_owned(), problem };
        let pem = pem.trim_start_matches('\u{feff}');
        let found: Vec<_> =
            SubjectPublicKeyInfoDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>().unwrap_or_default();
        if !(1..=MOST_KEYS).contains(&found.len()) || pem.contains("PRIVATE KEY") {
            return Err(refuse("expected the text of cosign.pub, from -----BEGIN PUBLIC KEY-----, for up to 16 keys"));
        }
        let keys: Option<Vec<_>> = found.iter().map(|der| with_each_hash(&DerPublicKey::from_bytes(der))).collect();
        Ok(Self { keys: keys.ok_or_else(|| refuse("a key must be RSA, or ECDSA on P-256 or P-384"))? })
    }

    pub(super) fn bits(&self) -> impl Iterator<Item = &[u8]> {
        self.keys.iter().filter_map(|key| key.first()).map(VerificationKey::as_bytes)
    }

    pub(super) fn have_signed(&self, message: &[u8], signature: &SignatureBytes) -> bool {
        self.keys.iter().flatten().any(|key| key.verify(message, signature).is_ok())
    }
}

fn with_each_hash(key: &DerPublicKey) -> Option<Vec<VerificationKey>> {
    let schemes: &[_] = match KeyAlgorithm::from_spki(key).ok()? {
        KeyAlgorithm::EcdsaP256 => &[SigningScheme::EcdsaP256Sha256],
        // Older versions of cosign hash with SHA-256 for every curve.
        KeyAlgorithm::EcdsaP384 => &[SigningScheme::EcdsaP384Sha384, SigningScheme::EcdsaP384Sha256],
        KeyAlgorithm::Rsa => &[SigningScheme::RsaPkcs1Sha256],
        _ => return None,
    };
    schemes.iter().map(|scheme| VerificationKey::from_spki_with_scheme(key, *scheme).ok()).collect()
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Neither cosign nor ring makes RSA keys. This is from `openssl genrsa`.
    pub(in crate::oci::signature) const KEY: &str = "\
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
        let (keys, signature) = (Keys::parse("key", KEY).unwrap(), SignatureBytes::from_base64(signature).unwrap());
        assert!(keys.have_signed(b"message", &signature));
        assert!(!keys.have_signed(b"another", &signature));
    }
}
