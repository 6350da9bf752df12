//! What the reconciler's secret key is for: digests and encryption.

use std::fmt;

use base64::{Engine, engine::general_purpose::STANDARD};
use hmac::{Hmac, Mac};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest as _, Sha256};
use witgate_api::compression::{compress, expand};

/// A keyed digest of a JSON value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest([u8; 12]);

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl TryFrom<String> for Digest {
    type Error = hex::FromHexError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

/// Makes digests. They are keyed, so that a stored digest cannot confirm a guess at a Secret's value.
#[derive(Clone)]
pub struct Digester(Hmac<Sha256>);

impl Default for Digester {
    /// For values that are no secret.
    fn default() -> Self {
        Self::new(&[0; 64])
    }
}

impl Digester {
    pub(crate) fn new(key: &[u8; 64]) -> Self {
        Self(Hmac::new(key.into()))
    }

    /// The order of a map's keys makes no difference.
    pub fn digest(&self, mut value: Value) -> Digest {
        value.sort_all_objects();
        let json = serde_json::to_vec(&value).unwrap_or_default();
        let full = self.0.clone().chain_update(json).finalize().into_bytes();
        Digest(std::array::from_fn(|index| full[index]))
    }
}

/// Encrypts the parts of an inventory that may hold a Secret's values: templates' specs, edits and outdated objects.
#[derive(Clone)]
pub(crate) struct Cipher([u8; 32]);

impl Cipher {
    pub(crate) fn new(secret: &[u8]) -> Self {
        Self(Sha256::new().chain_update("seal").chain_update(secret).finalize().into())
    }

    fn key(&self) -> Option<LessSafeKey> {
        UnboundKey::new(&CHACHA20_POLY1305, &self.0).ok().map(LessSafeKey::new)
    }

    pub(crate) fn encrypt(&self, owner: &str, text: &str) -> Option<String> {
        let nonce = rand::random::<[u8; NONCE_LEN]>();
        let mut bytes = compress(text);
        self.key()?.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(owner), &mut bytes).ok()?;
        Some(STANDARD.encode([&nonce[..], &bytes].concat()))
    }

    /// None, if the text was encrypted with another key or for another owner.
    pub(crate) fn decrypt(&self, owner: &str, encrypted: &str) -> Option<String> {
        let mut bytes = STANDARD.decode(encrypted).ok()?;
        let (nonce, rest) = bytes.split_first_chunk_mut::<NONCE_LEN>()?;
        let text = self.key()?.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(owner), rest).ok()?;
        expand(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_head_opens_only_with_its_key_and_for_its_owner() {
        let (cipher, other) = (Cipher::new(b"one"), Cipher::new(b"two"));
        let encrypted = cipher.encrypt("a", "text").unwrap();
        assert_eq!(cipher.decrypt("a", &encrypted).as_deref(), Some("text"));
        assert_eq!(
            (cipher.decrypt("b", &encrypted), other.decrypt("a", &encrypted), cipher.decrypt("a", "")),
            (None, None, None)
        );
        let long = "text".repeat(100_000);
        assert_eq!(cipher.decrypt("a", &cipher.encrypt("a", &long).unwrap()), Some(long));
    }

    #[test]
    fn a_head_that_the_first_version_sealed_opens() {
        let encrypted = concat!(
            "qOT431OzqLtod4mChFoZZyTCcp8s8F7vTWTzNL0NfnBRncvjc1w3UlM6MzBgd7gDvw+7i3ocHVT8FFCfvo5+dLJMo64cq8XZKsOrPTI+",
            "6mFD/tOjAAIDSMOo06wvWI8XlwNU0HFEoH8g5l2k+HylRyRiwqZwpSTxUsiA0EMoUUlFIYcvbpuUJb89yysvO1Pybvl7N+zWAG79bJiZ",
            "EUadcCV/Izma3y+4/5gMmoNBJvOS4s+WDpKWZk/megFZu89rrnlxE9VuI5TBlR2bHgkoFYb6Y4afggJUfnz/OKBIqTj2ioPrUfpNQOlS",
            "TGq9+AvxjqWNq/qgE8aLi+Zq+SA0Rf2v4OB06pA0fogbTew25/VRqgFIPbDxc0gWgdKxvtvnE5S0xkyKo6e3aMbR6TmtL2T3LAYpz2ZP",
            "awVqNUEzXvIKYMRJpUDBrxAKwFF7mE4+dhyOP9HIzxUAcvmHsTzJ3wlY9WgDdyLJNYnxOWzsAGy/Eg10jScTD2bg7w4ARiOgGoemqTr6",
            "/pqTs1XkM+gra6aQVqtqczc/hVaT3wBLSM2tdHbCF8BpuoQfjUrtUfuRxRDRBuNWEXAFE1j5AXiVHSfHgvFik+71ETIzUbHY53bDGa7A",
            "KuxeuFYjmnCX+5XuV3oVSkjwxq4fbWGsv+80lg==",
        );
        let owner_state =
            Cipher::new("for-test".repeat(8).as_bytes()).decrypt("ClusterWasmTemplate/quota", encrypted).unwrap();
        assert!(
            owner_state.starts_with(r#"{"uid":"aded666b-1fb3-42e8-9630-e8b8fb1c3348","definitionUid":"#),
            "{owner_state}"
        );
    }
}
