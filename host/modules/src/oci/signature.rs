//! Finds and checks what `cosign sign --key` leaves in a repository. No transparency log is consulted.
//!
//! `sigstore` 0.14 fetches signatures only through an `oci-client` that it builds itself. That client lacks the limits
//! on addresses and sizes that [`super`] lists.

use base64::{Engine, prelude::BASE64_STANDARD};
use ring::signature::{self, UnparsedPublicKey, VerificationAlgorithm};
use rustls::pki_types::{SubjectPublicKeyInfoDer, pem::PemObject};
use serde_json::Value;
use witgate_api::model::is_digest;
use x509_parser::{oid_registry, prelude::FromDer, x509::SubjectPublicKeyInfo};

use super::{
    OciError,
    layout::{DOCUMENT_SIZE, Descriptor, Manifest},
    session::Session,
};

/// The layer of cosign 3, in a manifest that refers to the signed one.
const BUNDLE: &str = "application/vnd.dev.sigstore.bundle";
const STATEMENT: &str = "application/vnd.in-toto+json";
/// The predicate of a signature. An attestation has another predicate, and may say that the component is unfit.
const SIGNING: &str = "https://sigstore.dev/cosign/sign/v1";
/// The layer of earlier versions, under a tag that is derived from the signed digest.
const SIMPLE_SIGNING: &str = "application/vnd.dev.cosign.simplesigning.v1+json";
const SIMPLE_SIGNATURE: &str = "dev.cosignproject.cosign/signature";
/// The most referrers that are read, and the most signatures.
const MOST_READ: usize = 64;

/// Each key is tried on each signature, so their number is limited.
const MOST_KEYS: usize = 16;

/// Succeeds once a key from each of `signers` is found to have signed `digest`.
pub(super) async fn verify(session: &mut Session<'_>, digest: &str, signers: &[Keys]) -> Result<(), OciError> {
    let mut search = Search { digest, missing: signers.iter().collect(), found: 0 };
    let mut referrers = Vec::new();
    let listed = session.referrers(digest, &mut referrers).await;
    // Registries that lack the referrers API refuse it in many ways. An outage shows at the next request.
    let cut_short = listed.err().filter(|_| !referrers.is_empty());
    search.referrers(session, referrers).await?;
    for suffix in ["", ".sig"] {
        if search.missing.is_empty() {
            break;
        }
        let listing = match session.manifest(&(digest.replace(':', "-") + suffix)).await {
            Ok((_, listing)) => listing,
            Err(OciError::NotFound(_)) => continue,
            Err(error) => return Err(error),
        };
        search.layers(session, &listing).await?;
        search.referrers(session, listing.manifests.unwrap_or_default()).await?;
    }
    let unsigned =
        |keys: &&Keys| OciError::Unsigned { field: keys.field.clone(), digest: digest.to_owned(), found: search.found };
    search.missing.first().map_or(Ok(()), |keys| Err(cut_short.unwrap_or_else(|| unsigned(keys))))
}

/// One signature that is gone or damaged must not hide the others.
fn readable<T>(fetched: Result<T, OciError>) -> Result<Option<T>, OciError> {
    match fetched {
        Err(OciError::NotFound(_) | OciError::Invalid(_)) => Ok(None),
        other => other.map(Some),
    }
}

struct Search<'a> {
    digest: &'a str,
    missing: Vec<&'a Keys>,
    found: usize,
}

impl Search<'_> {
    /// Reads first the referrers whose type is a signature, from the last listed. Not every registry lists the type.
    async fn referrers(&mut self, session: &mut Session<'_>, mut referrers: Vec<Descriptor>) -> Result<(), OciError> {
        referrers.sort_by_key(|referrer| referrer.artifact_type.as_ref().is_some_and(|name| name.starts_with(BUNDLE)));
        for referrer in referrers.iter().rev().take(MOST_READ) {
            if self.missing.is_empty() || !is_digest(&referrer.digest) {
                continue;
            }
            if let Some((_, manifest)) = readable(session.manifest(&referrer.digest).await)? {
                self.layers(session, &manifest).await?;
            }
        }
        Ok(())
    }

    async fn layers(&mut self, session: &mut Session<'_>, manifest: &Manifest) -> Result<(), OciError> {
        for layer in manifest.layers.iter().rev() {
            let is_signature = layer.media_type == SIMPLE_SIGNING || layer.media_type.starts_with(BUNDLE);
            if !is_signature || layer.size > DOCUMENT_SIZE || self.missing.is_empty() || self.found == MOST_READ {
                continue;
            }
            self.found += 1;
            let mut bytes = Vec::new();
            let Some(()) = readable(session.blob(layer, &mut bytes).await)? else { continue };
            let signed = match layer.media_type.as_str() {
                SIMPLE_SIGNING => simple(layer, bytes, self.digest),
                _ => bundled(&bytes, self.digest),
            };
            if let Some(Signed { message, signature }) = signed {
                self.missing.retain(|keys| !keys.have_signed(&message, &signature));
            }
        }
        Ok(())
    }
}

/// A message that approves of the digest, and what claims to be its signature.
struct Signed {
    message: Vec<u8>,
    signature: Vec<u8>,
}

fn simple(layer: &Descriptor, message: Vec<u8>, digest: &str) -> Option<Signed> {
    let signature = BASE64_STANDARD.decode(layer.annotations.as_ref()?.get(SIMPLE_SIGNATURE)?).ok()?;
    let payload: Value = serde_json::from_slice(&message).ok()?;
    (payload["critical"]["image"]["docker-manifest-digest"] == digest).then_some(Signed { message, signature })
}

fn bundled(bundle: &[u8], digest: &str) -> Option<Signed> {
    let bundle: Value = serde_json::from_slice(bundle).ok()?;
    let decoded = |pointer| BASE64_STANDARD.decode(bundle["dsseEnvelope"].pointer(pointer)?.as_str()?).ok();
    let (payload, signature) = (decoded("/payload")?, decoded("/signatures/0/sig")?);
    let statement: Value = serde_json::from_slice(&payload).ok()?;
    let hex = digest.strip_prefix("sha256:")?;
    let is_about = statement["subject"].as_array()?.iter().any(|subject| subject["digest"]["sha256"] == hex);
    // DSSE's pre-authentication encoding.
    let head = format!("DSSEv1 {} {STATEMENT} {} ", STATEMENT.len(), payload.len());
    let message = [head.into_bytes(), payload].concat();
    (is_about && statement["predicateType"] == SIGNING).then_some(Signed { message, signature })
}

/// Public keys of which any one will do, as `cosign generate-key-pair` and `cosign import-key-pair` write them.
#[derive(Clone, Debug)]
pub struct Keys {
    /// Where they were given, for messages.
    field: String,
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

    fn have_signed(&self, message: &[u8], signature: &[u8]) -> bool {
        self.keys.iter().any(|Key { algorithms, bits }| {
            let mut verifiers = algorithms.iter().map(|algorithm| UnparsedPublicKey::new(*algorithm, bits));
            verifiers.any(|verifier| verifier.verify(message, signature).is_ok())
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
