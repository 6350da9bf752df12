//! A transparency log, of certificates (RFC 6962) or of signatures (Rekor's first version).

use rcgen::{KeyPair, PublicKeyData};
use serde_json::{Value, json};

use super::{ISSUED, base64, new_key, sha256, sign, validity};

const HOST: &str = "log.invalid";

pub struct Log(KeyPair);

impl Log {
    pub(super) fn new() -> Self {
        Self(new_key())
    }

    fn id(&self) -> Vec<u8> {
        sha256(&[&self.0.subject_public_key_info()])
    }

    /// Its entry in a trusted root.
    pub(super) fn trusted(&self) -> Value {
        let key = base64(self.0.subject_public_key_info());
        json!({
            "baseUrl": format!("https://{HOST}"),
            "hashAlgorithm": "SHA2_256",
            "publicKey": {"rawBytes": key, "keyDetails": "PKIX_ECDSA_P256_SHA_256", "validFor": validity()},
            "logId": {"keyId": base64(self.id())},
        })
    }

    /// The list of proofs that a certificate embeds. `unsigned` is the certificate without that list and its signature.
    pub(super) fn log_certificate(&self, unsigned: &[u8], issuer_key: &[u8]) -> Vec<u8> {
        let counted = |bytes: &[u8], width: usize| [&(bytes.len() as u64).to_be_bytes()[8 - width..], bytes].concat();
        let (time, no_extensions) = (ISSUED.as_millisecond().to_be_bytes(), [0, 0]);
        let (version, certificate_timestamp, precertificate, ecdsa_with_sha256) = (0, 0, [0, 1], [4, 3]);
        let entry = [&precertificate[..], &sha256(&[issuer_key]), &counted(unsigned, 3)].concat();
        let signature = sign(&self.0, &[&[version, certificate_timestamp][..], &time, &entry, &no_extensions].concat());
        let proof = [&[version][..], &self.id(), &time, &no_extensions, &ecdsa_with_sha256, &counted(&signature, 2)];
        counted(&counted(&proof.concat(), 2), 2)
    }

    /// A bundle's log entry, with the log's promise and with the proof that it is the second leaf of two.
    pub(super) fn log_signature(&self, kind: &str, spec: Value, time: i64) -> Value {
        let body = json!({"apiVersion": "0.0.1", "kind": kind, "spec": spec}).to_string();
        let promised =
            json!({"body": base64(&body), "integratedTime": time, "logID": hex::encode(self.id()), "logIndex": 1});
        let (sibling, leaf) = (sha256(&[&[0], b"an earlier entry"]), sha256(&[&[0], body.as_bytes()]));
        let root = base64(sha256(&[&[1], &sibling, &leaf]));
        let note = format!("{HOST} - 1\n2\n{root}\n");
        let signature = base64([&self.id()[..4], &sign(&self.0, note.as_bytes())].concat());
        json!({
            "logIndex": "1",
            "logId": {"keyId": base64(self.id())},
            "kindVersion": {"kind": kind, "version": "0.0.1"},
            "integratedTime": time.to_string(),
            "inclusionPromise": {"signedEntryTimestamp": base64(sign(&self.0, promised.to_string().as_bytes()))},
            "inclusionProof": {
                "logIndex": "1",
                "treeSize": "2",
                "rootHash": root,
                "hashes": [base64(sibling)],
                "checkpoint": {"envelope": format!("{note}\n\u{2014} {HOST} {signature}\n")},
            },
            "canonicalizedBody": base64(body),
        })
    }
}
