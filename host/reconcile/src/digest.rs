use std::fmt;

use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::Sha256;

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
