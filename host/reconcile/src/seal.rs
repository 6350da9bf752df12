//! Encrypts the parts of an inventory that may spell out a Secret's values: templates' specs, and outdated objects.

use base64::{Engine, engine::general_purpose::STANDARD};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use sha2::{Digest, Sha256};

#[derive(Clone)]
pub(crate) struct Seal([u8; 32]);

impl Seal {
    pub(crate) fn new(secret: &[u8]) -> Self {
        Self(Sha256::new().chain_update("seal").chain_update(secret).finalize().into())
    }

    fn key(&self) -> Option<LessSafeKey> {
        UnboundKey::new(&CHACHA20_POLY1305, &self.0).ok().map(LessSafeKey::new)
    }

    pub(crate) fn close(&self, owner: &str, text: &str) -> Option<String> {
        let (nonce, mut bytes) = (rand::random::<[u8; NONCE_LEN]>(), text.as_bytes().to_vec());
        self.key()?.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(owner), &mut bytes).ok()?;
        Some(STANDARD.encode([&nonce[..], &bytes].concat()))
    }

    /// Nothing, if it was sealed with another key or for another owner.
    pub(crate) fn open(&self, owner: &str, sealed: &str) -> Option<String> {
        let mut bytes = STANDARD.decode(sealed).ok()?;
        let (nonce, rest) = bytes.split_first_chunk_mut::<NONCE_LEN>()?;
        let text = self.key()?.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(owner), rest).ok()?;
        String::from_utf8(text.to_vec()).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_head_opens_only_with_its_key_and_for_its_owner() {
        let (seal, other) = (Seal::new(b"one"), Seal::new(b"two"));
        let sealed = seal.close("a", "text").unwrap();
        assert_eq!(seal.open("a", &sealed).as_deref(), Some("text"));
        assert_eq!((seal.open("b", &sealed), other.open("a", &sealed), seal.open("a", "")), (None, None, None));
    }
}
