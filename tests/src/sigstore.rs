//! A Sigstore instance of a test's own, for keyless signatures. It lives in memory, and has no server.

mod authorities;
mod log;
mod signature;

use std::sync::Arc;

use authorities::{CertificateAuthority, TimestampAuthority};
use base64::{Engine, prelude::BASE64_STANDARD};
use log::Log;
use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256, SigningKey};
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};
pub use signature::{Form, Layer, Signature};

/// When every certificate is issued, for ten minutes. So all have long expired, as real ones have.
const ISSUED: jiff::Timestamp = jiff::Timestamp::constant(1_704_067_200, 0);

/// To sign with a part that the root does not trust, take that part from another instance.
#[derive(Clone)]
pub struct Sigstore {
    pub authority: Arc<CertificateAuthority>,
    pub certificate_log: Option<Arc<Log>>,
    pub log: Option<Arc<Log>>,
    pub timestamps: Option<Arc<TimestampAuthority>>,
}

/// Someone with a certificate.
pub struct Signer {
    sigstore: Sigstore,
    key: KeyPair,
    certificate: rcgen::Certificate,
    /// How many seconds after its certificate was issued it signs.
    pub delay: i64,
}

impl Sigstore {
    /// With an authority and both logs.
    #[expect(clippy::new_without_default, reason = "each has keys of its own")]
    pub fn new() -> Self {
        let log = || Some(Arc::new(Log::new()));
        Self { authority: Arc::new(CertificateAuthority::new()), certificate_log: log(), log: log(), timestamps: None }
    }

    /// With timestamps in place of the logs, as GitHub's own instance.
    pub fn without_logs() -> Self {
        Self { certificate_log: None, log: None, timestamps: Some(Arc::new(TimestampAuthority::new())), ..Self::new() }
    }

    /// The text of its `trusted_root.json`.
    pub fn trusted_root(&self) -> String {
        let root = json!({
            "mediaType": "application/vnd.dev.sigstore.trustedroot+json;version=0.1",
            "certificateAuthorities": [self.authority.trusted()],
            "ctlogs": Vec::from_iter(self.certificate_log.as_deref().map(Log::trusted)),
            "tlogs": Vec::from_iter(self.log.as_deref().map(Log::trusted)),
            "timestampAuthorities": Vec::from_iter(self.timestamps.as_deref().map(TimestampAuthority::trusted)),
        });
        format!("{root:#}\n")
    }

    /// `subject` is an email address or a URI.
    pub fn signer(&self, issuer: &str, subject: &str) -> Signer {
        let key = new_key();
        let certificate = self.authority.certify(&key, issuer, subject, self.certificate_log.as_deref());
        Signer { sigstore: self.clone(), key, certificate, delay: 60 }
    }
}

fn new_key() -> KeyPair {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).expect("a source of randomness")
}

fn sign(key: &KeyPair, message: &[u8]) -> Vec<u8> {
    key.sign(message).expect("a source of randomness")
}

fn sha256(parts: &[&[u8]]) -> Vec<u8> {
    digest(&SHA256, &parts.concat()).as_ref().to_vec()
}

fn base64(bytes: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(bytes)
}

/// The `validFor` of everything in a trusted root.
fn validity() -> Value {
    json!({"start": "2020-01-01T00:00:00Z"})
}
