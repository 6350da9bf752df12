//! Signatures by a short-lived certificate. `sigstore-verify` checks them, and reads only bundles, so the older form is
//! repacked as one.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use sigstore_verify::{
    VerificationResult,
    crypto::FulcioCiClaims,
    types::{
        Bundle, CanonicalizedBody, CertificateContent, DerCertificate, DsseEnvelope, DsseSignature, KeyId, KindVersion,
        LogKeyId, MediaType, MessageSignature, PayloadBytes, Sha256Hash, SignatureContent, TransparencyLogEntry,
        VerificationMaterial, VerificationMaterialContent,
    },
};
use witgate_api::model::Identity;

use super::{
    Verified, crypto,
    entry::{Entry, STATEMENT},
    roots::Root,
};

pub(super) type Annotations = BTreeMap<String, String>;

const CERTIFICATE: &str = "dev.sigstore.cosign/certificate";
const PROMISE: &str = "dev.sigstore.cosign/bundle";
const TIMESTAMP: &str = "dev.sigstore.cosign/rfc3161timestamp";

/// Real evidence has about 10 KiB, with one log entry and one timestamp.
const LARGEST: usize = 64 << 10;
/// The most log entries, timestamps and signatures of checkpoints together. Each costs a verification.
const MOST_PROOFS: usize = 32;

/// A certificate, and the proofs of when it was used.
#[derive(Debug)]
pub(super) struct Evidence {
    version: MediaType,
    material: VerificationMaterial,
    pub(super) size: usize,
}

/// What the older form keeps of a log entry.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Promise {
    signed_entry_timestamp: String,
    payload: Promised,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Promised {
    body: CanonicalizedBody,
    integrated_time: i64,
    log_index: u64,
    #[serde(rename = "logID")]
    log_id: String,
}

impl Evidence {
    /// From a bundle's `verificationMaterial`, if that has a certificate.
    pub(super) fn of_bundle(version: MediaType, text: &str) -> Option<Result<Self, String>> {
        let material = bounded(text.len()).and_then(|()| serde_json::from_str(text).map_err(unreadable));
        material.and_then(|material| Self::new(version, material, text.len())).transpose()
    }

    /// From the annotations of an older layer, if they have a certificate.
    pub(super) fn of_annotations(annotations: &Annotations) -> Option<Result<Self, String>> {
        let certificate = annotations.get(CERTIFICATE).filter(|pem| !pem.is_empty())?;
        Self::repacked(certificate, annotations.get(PROMISE), annotations.get(TIMESTAMP)).transpose()
    }

    fn repacked(pem: &str, promise: Option<&String>, timestamp: Option<&String>) -> Result<Option<Self>, String> {
        let size = pem.len() + promise.or(timestamp).map_or(0, String::len);
        bounded(size)?;
        let mut material = json!({"certificate": {"rawBytes": DerCertificate::from_pem(pem).map_err(unreadable)?}});
        let version = match (promise, timestamp) {
            // Only the first version of a bundle may have a log's promise without its proof.
            (Some(promise), _) => {
                material["tlogEntries"] = json!([log_entry(promise)?]);
                MediaType::Bundle0_1
            }
            (None, Some(timestamp)) => {
                let stamp: Value = serde_json::from_str(timestamp).map_err(unreadable)?;
                let stamps = json!([{"signedTimestamp": stamp["SignedRFC3161Timestamp"]}]);
                material["timestampVerificationData"] = json!({"rfc3161Timestamps": stamps});
                MediaType::Bundle0_3
            }
            (None, None) => return Err("one has a certificate, but no log entry or timestamp".to_owned()),
        };
        Self::new(version, serde_json::from_value(material).map_err(unreadable)?, size)
    }

    fn new(version: MediaType, mut material: VerificationMaterial, size: usize) -> Result<Option<Self>, String> {
        // A trusted root holds its authority's whole chain, so the search for a path needs none from the signature.
        let leaf = match &material.content {
            VerificationMaterialContent::Certificate(certificate) => Some(&certificate.raw_bytes),
            VerificationMaterialContent::X509CertificateChain { certificates } => {
                certificates.first().map(|certificate| &certificate.raw_bytes)
            }
            _ => None,
        };
        let Some(leaf) = leaf.cloned() else { return Ok(None) };
        material.content = VerificationMaterialContent::Certificate(CertificateContent::new(leaf));
        let cost = |entry: &TransparencyLogEntry| {
            let checkpoint = entry.inclusion_proof.as_ref().and_then(|proof| proof.checkpoint.checkpoint());
            1 + checkpoint.map_or(0, |checkpoint| checkpoint.signatures().len())
        };
        let timestamps = material.timestamp_verification_data.rfc3161_timestamps.len();
        if timestamps + material.tlog_entries.iter().map(cost).sum::<usize>() > MOST_PROOFS {
            return Err(format!("one has more than {MOST_PROOFS} proofs of its time"));
        }
        Ok(Some(Self { version, material, size }))
    }

    /// Who made `entry`, if `root` vouches for it.
    pub(super) fn verify(&self, entry: &Entry, digest: &str, root: &Root) -> Result<Verified, String> {
        let bundle = |content| Bundle::new(self.version, self.material.clone(), content);
        let (Root { verifier, policy, .. }, signature) = (root, entry.signature.clone());
        let result = if entry.predicate_type.is_some() {
            let (payload, signature) =
                (PayloadBytes::from_bytes(&entry.payload), DsseSignature::new(signature, KeyId::new("")));
            let bundle = bundle(SignatureContent::DsseEnvelope(DsseEnvelope::new(STATEMENT, payload, signature)));
            let subject = Sha256Hash::from_hex(digest.trim_start_matches("sha256:")).map_err(unreadable)?;
            verifier.verify(subject, &bundle, policy)
        } else {
            let bundle = bundle(SignatureContent::MessageSignature(MessageSignature::new(signature)));
            crypto::with_message(&entry.payload, || verifier.verify(&entry.payload, &bundle, policy))
        };
        signer(&result.map_err(|error| error.to_string())?).ok_or_else(|| "a certificate names no signer".to_owned())
    }
}

/// The older form's promise, as a bundle's entry.
fn log_entry(promise: &str) -> Result<Value, String> {
    let Promise { signed_entry_timestamp, payload } = serde_json::from_str(promise).map_err(unreadable)?;
    let body: Value = serde_json::from_slice(payload.body.as_bytes()).map_err(unreadable)?;
    let kind = json!({"kind": body["kind"], "version": body["apiVersion"]});
    Ok(json!({
        "logIndex": payload.log_index.to_string(),
        "logId": {"keyId": LogKeyId::new(hex::decode(payload.log_id).map_err(unreadable)?)},
        "kindVersion": serde_json::from_value::<KindVersion>(kind).map_err(unreadable)?,
        "integratedTime": payload.integrated_time.to_string(),
        "inclusionPromise": {"signedEntryTimestamp": signed_entry_timestamp},
        "canonicalizedBody": payload.body,
    }))
}

fn signer(result: &VerificationResult) -> Option<Verified> {
    let (issuer, subject) = (result.issuer()?.to_owned(), result.identity()?.to_string());
    Some(Verified {
        identity: Some(Identity { issuer, subject }),
        claims: claims(&result.certificate()?.ci_claims),
        time: result.verified_timestamps().iter().min().map(ToString::to_string),
        ..Verified::default()
    })
}

/// Under the names that `gh attestation verify` prints.
fn claims(claims: &FulcioCiClaims) -> BTreeMap<&'static str, String> {
    let named = [
        ("buildConfigDigest", &claims.build_config_digest),
        ("buildConfigURI", &claims.build_config_uri),
        ("buildSignerDigest", &claims.build_signer_digest),
        ("buildSignerURI", &claims.build_signer_uri),
        ("buildTrigger", &claims.build_trigger),
        ("runInvocationURI", &claims.run_invocation_uri),
        ("runnerEnvironment", &claims.runner_environment),
        ("sourceRepositoryDigest", &claims.source_repository_digest),
        ("sourceRepositoryIdentifier", &claims.source_repository_identifier),
        ("sourceRepositoryOwnerIdentifier", &claims.source_repository_owner_identifier),
        ("sourceRepositoryOwnerURI", &claims.source_repository_owner_uri),
        ("sourceRepositoryRef", &claims.source_repository_ref),
        ("sourceRepositoryURI", &claims.source_repository_uri),
        ("sourceRepositoryVisibilityAtSigning", &claims.source_repository_visibility_at_signing),
    ];
    named.into_iter().filter_map(|(name, value)| Some((name, value.clone()?))).collect()
}

fn bounded(size: usize) -> Result<(), String> {
    if size > LARGEST { Err("one has more than 64 KiB of certificates and proofs".to_owned()) } else { Ok(()) }
}

fn unreadable(error: impl std::fmt::Display) -> String {
    format!("one's certificate or proof cannot be read: {error}")
}
