//! Finds and checks what `cosign sign --key` leaves in a repository. No transparency log is consulted.
//!
//! `sigstore` 0.14 fetches signatures only through an `oci-client` that it builds itself. That client lacks the limits
//! on addresses and sizes that [`super`] lists.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;
use witgate_api::model::is_digest;

use super::{
    Keys, OciError,
    layout::{self, DOCUMENT_SIZE, Descriptor, Manifest},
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

/// Succeeds once a key from each of `signers` is found to have signed `digest`.
pub(super) async fn verify(session: &mut Session<'_>, digest: &str, signers: &[Keys]) -> Result<(), OciError> {
    let mut search = Search { digest, missing: signers.iter().collect(), found: 0 };
    let mut referrers = Vec::new();
    let listed = layout::referrers(session, digest, &mut referrers).await;
    // Registries that lack the referrers API refuse it in many ways. An outage shows at the next request.
    let cut_short = listed.err().filter(|_| !referrers.is_empty());
    search.referrers(session, referrers).await?;
    for suffix in ["", ".sig"] {
        if search.missing.is_empty() {
            break;
        }
        let listing = match layout::manifest(session, &(digest.replace(':', "-") + suffix)).await {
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
            if let Some((_, manifest)) = readable(layout::manifest(session, &referrer.digest).await)? {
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
            let Some(()) = readable(layout::blob(session, layer, &mut bytes).await)? else { continue };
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
