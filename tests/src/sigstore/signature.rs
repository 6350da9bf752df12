//! Signatures and attestations in cosign's forms, and how they get into a registry.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::{ISSUED, Signer, base64, sha256, sign};
use crate::{Registry, text};

const BUNDLE: &str = "application/vnd.dev.sigstore.bundle.v0.3+json";
const SIMPLE_SIGNING: &str = "application/vnd.dev.cosign.simplesigning.v1+json";
const ENVELOPE: &str = "application/vnd.dsse.envelope.v1+json";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const STATEMENT: &str = "application/vnd.in-toto+json";
const SIGNING: &str = "https://sigstore.dev/cosign/sign/v1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// That of cosign 3 and of GitHub.
    Bundle,
    /// Under the tags `.sig` and `.att`.
    Older,
}

/// A signature or an attestation. A test may change its parts before it attaches it.
#[derive(Clone)]
pub struct Signature {
    form: Form,
    certificate: rcgen::Certificate,
    pub payload: Vec<u8>,
    /// Set for a statement. It goes into annotations, which nobody signs.
    pub predicate_type: Option<String>,
    pub signature: Vec<u8>,
    /// As in a bundle.
    pub log_entry: Option<Value>,
    pub timestamp: Option<Vec<u8>>,
}

/// What a registry stores of a signature.
#[derive(Clone)]
pub struct Layer {
    pub media_type: &'static str,
    pub annotations: Value,
    pub bytes: Vec<u8>,
}

impl Signer {
    /// `reference` ends with a digest.
    pub fn sign(&self, form: Form, reference: &str) -> Signature {
        if form == Form::Bundle {
            return self.attest(form, reference, SIGNING, &json!({}));
        }
        let (repository, digest) = split(reference);
        let (identity, image) = (json!({"docker-reference": repository}), json!({"docker-manifest-digest": digest}));
        let critical = json!({"identity": identity, "image": image, "type": "cosign container image signature"});
        self.signature(form, json!({"critical": critical, "optional": null}), None)
    }

    pub fn attest(&self, form: Form, reference: &str, predicate_type: &str, predicate: &Value) -> Signature {
        let (repository, digest) = split(reference);
        let statement = json!({
            "_type": "https://in-toto.io/Statement/v1",
            "subject": [{"name": repository, "digest": {"sha256": digest.trim_start_matches("sha256:")}}],
            "predicateType": predicate_type,
            "predicate": predicate,
        });
        self.signature(form, statement, Some(predicate_type.to_owned()))
    }

    fn signature(&self, form: Form, payload: Value, predicate_type: Option<String>) -> Signature {
        let (payload, time) = (payload.to_string(), ISSUED + jiff::SignedDuration::from_secs(self.delay));
        let head =
            predicate_type.as_ref().map(|_| format!("DSSEv1 {} {STATEMENT} {} ", STATEMENT.len(), payload.len()));
        let signature = sign(&self.key, (head.unwrap_or_default() + &payload).as_bytes());
        let timestamp = self.sigstore.timestamps.as_ref().map(|authority| authority.stamp(&signature, time));
        let (certificate, payload) = (self.certificate.clone(), payload.into_bytes());
        let made = Signature { form, certificate, payload, predicate_type, signature, log_entry: None, timestamp };
        let (kind, spec) = made.to_log();
        let log_entry = self.sigstore.log.as_ref().map(|log| log.log_signature(kind, spec, time.as_second()));
        Signature { log_entry, ..made }
    }
}

impl Signature {
    /// Adds it to what the registry holds about `reference`, whichever digest it has signed.
    pub async fn attach(&self, registry: &Registry, reference: &str) {
        self.layer().attach(registry, reference).await;
    }

    pub fn layer(&self) -> Layer {
        if self.form == Form::Older {
            return self.older_layer();
        }
        let stamps = Vec::from_iter(self.timestamp.iter().map(|stamp| json!({"signedTimestamp": base64(stamp)})));
        let material = json!({
            "certificate": {"rawBytes": base64(self.certificate.der())},
            "tlogEntries": self.log_entry.as_slice(),
            "timestampVerificationData": {"rfc3161Timestamps": stamps},
        });
        let bundle = json!({"mediaType": BUNDLE, "verificationMaterial": material, "dsseEnvelope": self.envelope()});
        let annotations = json!({"dev.sigstore.bundle.predicateType": self.predicate_type});
        Layer { media_type: BUNDLE, annotations, bytes: bundle.to_string().into() }
    }

    fn older_layer(&self) -> Layer {
        let mut annotations = json!({"dev.sigstore.cosign/certificate": self.certificate.pem()});
        if let Some(entry) = &self.log_entry {
            let number = |pointer| text(entry, pointer).parse::<i64>().expect("a number");
            let payload = json!({
                "body": entry["canonicalizedBody"],
                "integratedTime": number("/integratedTime"),
                "logIndex": number("/logIndex"),
                "logID": hex::encode(BASE64_STANDARD.decode(text(entry, "/logId/keyId")).expect("base64")),
            });
            let promise = text(entry, "/inclusionPromise/signedEntryTimestamp");
            let promise = json!({"SignedEntryTimestamp": promise, "Payload": payload});
            annotations["dev.sigstore.cosign/bundle"] = promise.to_string().into();
        }
        if let Some(stamp) = &self.timestamp {
            let stamp = json!({"SignedRFC3161Timestamp": base64(stamp)});
            annotations["dev.sigstore.cosign/rfc3161timestamp"] = stamp.to_string().into();
        }
        let (media_type, signature, bytes) = match self.predicate_type {
            Some(_) => (ENVELOPE, String::new(), self.envelope().to_string().into()),
            None => (SIMPLE_SIGNING, base64(&self.signature), self.payload.clone()),
        };
        annotations["dev.cosignproject.cosign/signature"] = signature.into();
        Layer { media_type, annotations, bytes }
    }

    fn envelope(&self) -> Value {
        json!({"payload": base64(&self.payload), "payloadType": STATEMENT, "signatures": [{"sig": base64(&self.signature)}]})
    }

    /// The kind of its log entry, and the entry's spec.
    fn to_log(&self) -> (&'static str, Value) {
        let hash = |bytes: &[u8]| json!({"algorithm": "sha256", "value": hex::encode(sha256(&[bytes]))});
        let (signature, verifier) = (base64(&self.signature), base64(self.certificate.pem()));
        if self.predicate_type.is_none() {
            let signature = json!({"content": signature, "publicKey": {"content": verifier}});
            return ("hashedrekord", json!({"data": {"hash": hash(&self.payload)}, "signature": signature}));
        }
        let envelope = hash(self.envelope().to_string().as_bytes());
        let signatures = [json!({"signature": signature, "verifier": verifier})];
        ("dsse", json!({"envelopeHash": envelope, "payloadHash": hash(&self.payload), "signatures": signatures}))
    }
}

impl Layer {
    /// A bundle gets a manifest that refers to `reference`. Any other layer is added under that digest's tag.
    /// A registry takes one at a time.
    pub async fn attach(&self, registry: &Registry, reference: &str) {
        let (repository, digest) = split(reference);
        let upload = async |media_type: &str, bytes: &[u8]| {
            let name = hex::encode(sha256(&[bytes]));
            registry.write(&name, bytes);
            registry.oras(&format!("blob push {repository} {name}")).await.success();
            json!({"mediaType": media_type, "digest": format!("sha256:{name}"), "size": bytes.len()})
        };
        let mut layer = upload(self.media_type, &self.bytes).await;
        let config = upload("application/vnd.oci.empty.v1+json", b"{}").await;
        let mut manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": []});
        let mut target = repository.to_owned();
        if self.media_type == BUNDLE {
            manifest["artifactType"] = BUNDLE.into();
            manifest["annotations"] = self.annotations.clone();
            manifest["subject"] =
                registry.oras(&format!("manifest fetch --descriptor {repository}@{digest}")).await.json();
        } else {
            target +=
                &format!(":{}.{}", digest.replace(':', "-"), if self.media_type == ENVELOPE { "att" } else { "sig" });
            let earlier = registry.oras(&format!("manifest fetch {target}")).await;
            manifest = serde_json::from_str(&earlier.stdout).unwrap_or(manifest);
            layer["annotations"] = self.annotations.clone();
        }
        manifest["layers"].as_array_mut().expect("a manifest has layers").push(layer);
        let name = hex::encode(sha256(&[manifest.to_string().as_bytes()]));
        registry.write(&name, manifest.to_string());
        registry.oras(&format!("manifest push {target} {name}")).await.success();
    }
}

/// The repository, without a tag, and the digest.
fn split(reference: &str) -> (&str, &str) {
    let (name, digest) = reference.split_once('@').expect("a reference with a digest");
    (name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(name, |(repository, _)| repository), digest)
}
