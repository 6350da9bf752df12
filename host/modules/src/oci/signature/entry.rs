//! Reads each form of signature and attestation into one, and checks that it is about the right digest.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;
use sigstore_verify::types::{DsseEnvelope, MediaType, SignatureBytes, pae};

use super::keyless::{Annotations, Evidence};
use crate::oci::{OciError, error::quoted, layout::Descriptor};

/// The layer of cosign 3 and of GitHub, in a manifest that refers to the signed one.
pub(super) const BUNDLE: &str = "application/vnd.dev.sigstore.bundle";
/// The layers of earlier versions of cosign, under tags that are derived from the signed digest.
const SIMPLE_SIGNING: &str = "application/vnd.dev.cosign.simplesigning.v1+json";
const ENVELOPE: &str = "application/vnd.dsse.envelope.v1+json";
const SIMPLE_SIGNATURE: &str = "dev.cosignproject.cosign/signature";

pub(super) const STATEMENT: &str = "application/vnd.in-toto+json";
/// The predicate of a signature. An attestation has another predicate, and may say that the artifact is unfit.
pub(super) const SIGNING: &str = "https://sigstore.dev/cosign/sign/v1";

/// `sigstore-verify` builds a tree of a statement before it checks anything. This keeps that tree near 64 MiB.
const MOST_VALUES: usize = 600_000;
/// As how many values an object counts.
const OBJECT_WEIGHT: usize = 6;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Bundle,
    Simple,
    Envelope,
}

impl Form {
    pub(super) fn of(layer: &Descriptor) -> Option<Self> {
        match layer.media_type.as_str() {
            SIMPLE_SIGNING => Some(Self::Simple),
            ENVELOPE => Some(Self::Envelope),
            other => other.starts_with(BUNDLE).then_some(Self::Bundle),
        }
    }
}

/// A message about the digest, and what claims to be its signature.
#[derive(Debug)]
pub(super) struct Entry {
    pub(super) payload: Vec<u8>,
    /// Set if the payload is a statement, which is signed inside an envelope.
    pub(super) predicate_type: Option<String>,
    pub(super) signature: SignatureBytes,
    /// Set if it has a certificate. A key may have made it all the same, so a fault here is kept for later.
    pub(super) evidence: Option<Result<Evidence, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Bundle<'a> {
    media_type: Option<String>,
    #[serde(borrow)]
    verification_material: Option<&'a RawValue>,
    dsse_envelope: DsseEnvelope,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Statement<'a> {
    subject: Vec<Subject>,
    predicate_type: String,
    #[serde(borrow)]
    predicate: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Subject {
    digest: Hashes,
}

#[derive(Deserialize)]
struct Hashes {
    sha256: Option<String>,
}

#[derive(Deserialize)]
struct SimplePayload {
    critical: Critical,
}

#[derive(Deserialize)]
struct Critical {
    image: SignedImage,
}

#[derive(Deserialize)]
struct SignedImage {
    #[serde(rename = "docker-manifest-digest")]
    digest: String,
}

impl Entry {
    /// The error is `Invalid` for what can never count, and `Unread` for what is past a bound.
    pub(super) fn read(form: Form, annotations: &Annotations, bytes: &[u8], digest: &str) -> Result<Self, OciError> {
        match form {
            Form::Bundle => {
                let Bundle { media_type, verification_material, dsse_envelope } = parse(bytes)?;
                let version = media_type.and_then(|name| name.parse().ok()).unwrap_or(MediaType::Bundle0_3);
                let evidence = verification_material.and_then(|text| Evidence::of_bundle(version, text.get()));
                Self::enveloped(dsse_envelope, evidence, digest)
            }
            Form::Envelope => Self::enveloped(parse(bytes)?, Evidence::of_annotations(annotations), digest),
            Form::Simple => {
                if parse::<SimplePayload>(bytes)?.critical.image.digest != digest {
                    return Err(about_another());
                }
                let signature =
                    annotations.get(SIMPLE_SIGNATURE).and_then(|text| SignatureBytes::from_base64(text).ok());
                Ok(Self {
                    payload: bytes.to_vec(),
                    predicate_type: None,
                    signature: signature.ok_or_else(|| malformed("it has no signature"))?,
                    evidence: Evidence::of_annotations(annotations),
                })
            }
        }
    }

    fn enveloped(
        envelope: DsseEnvelope,
        evidence: Option<Result<Evidence, String>>,
        digest: &str,
    ) -> Result<Self, OciError> {
        if envelope.payload_type != STATEMENT {
            return Err(malformed("it holds no in-toto statement"));
        }
        let payload = envelope.payload.into_bytes();
        let Statement { subject, predicate_type, .. } = parse(&payload)?;
        let mut hashes = subject.iter().filter_map(|subject| subject.digest.sha256.as_deref());
        if !hashes.any(|hex| digest.strip_prefix("sha256:") == Some(hex)) {
            return Err(about_another());
        }
        if evidence.is_some() && weight(&payload) > MOST_VALUES {
            return Err(OciError::Unread(format!("a statement has more than {MOST_VALUES} values")));
        }
        Ok(Self { payload, predicate_type: Some(predicate_type), signature: envelope.signature.sig, evidence })
    }

    /// What the signature covers.
    pub(super) fn message(&self) -> Cow<'_, [u8]> {
        if self.predicate_type.is_some() { pae(STATEMENT, &self.payload).into() } else { (&self.payload).into() }
    }

    /// The predicate's type and the predicate, unless it is a signature.
    pub(super) fn attested(&self) -> Option<(&str, Option<&RawValue>)> {
        let predicate_type = self.predicate_type.as_deref().filter(|name| *name != SIGNING)?;
        Some((predicate_type, parse::<Statement>(&self.payload).ok().and_then(|statement| statement.predicate)))
    }

    pub(super) fn size(&self) -> usize {
        let evidence = self.evidence.iter().flatten().map(|evidence| evidence.size).sum::<usize>();
        let predicate_type = self.predicate_type.as_ref().map_or(0, String::len);
        self.payload.len() + predicate_type + self.signature.len() + evidence
    }
}

/// At least the number of values in a JSON text, with objects counted by their cost.
fn weight(json: &[u8]) -> usize {
    let (mut weight, mut is_quoted, mut bytes) = (0, false, json.iter());
    while let Some(byte) = bytes.next() {
        match (byte, is_quoted) {
            (b'"', _) => is_quoted = !is_quoted,
            (b'\\', true) => _ = bytes.next(),
            (b'{', false) => weight += OBJECT_WEIGHT,
            (b'[' | b',', false) => weight += 1,
            _ => {}
        }
    }
    weight
}

fn parse<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, OciError> {
    serde_json::from_slice(json).map_err(|error| malformed(&error.to_string()))
}

fn malformed(cause: &str) -> OciError {
    OciError::Invalid(format!("one is malformed: {}", quoted(cause)))
}

fn about_another() -> OciError {
    OciError::Invalid("one is about another digest".to_owned())
}
