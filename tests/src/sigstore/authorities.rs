//! The authority that certifies signers, as Fulcio does, and the one that signs the time (RFC 3161).

use std::time::Duration;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, CustomExtension, DistinguishedName, ExtendedKeyUsagePurpose,
    IsCa, KeyPair, KeyUsagePurpose, PublicKeyData, SanType, date_time_ymd,
};
use serde_json::{Value, json};

use super::{ISSUED, Log, base64, new_key, sha256, sign, validity};
use crate::authority::{self, der, named};

const INTEGER: u8 = 0x02;
const OCTETS: u8 = 0x04;
const IDENTIFIER: u8 = 0x06;
const UTF8: u8 = 0x0c;
const TIME: u8 = 0x18;
const SEQUENCE: u8 = 0x30;
const SET: u8 = 0x31;
const FIRST_TAGGED: u8 = 0xa0;

const EMBEDDED_PROOFS: [u64; 10] = [1, 3, 6, 1, 4, 1, 11129, 2, 4, 2];
const TIMESTAMP_ROOT: &str = "timestamps' root";

/// A root, and the intermediate that signs.
pub struct CertificateAuthority([CertifiedIssuer<'static, KeyPair>; 2]);

impl CertificateAuthority {
    pub(super) fn new() -> Self {
        let root = self_signed("signers' root");
        let intermediate = CertifiedIssuer::signed_by(of_authority("signers"), authority::new_key(), &root);
        Self([intermediate.expect("a valid certificate"), root])
    }

    pub(super) fn trusted(&self) -> Value {
        trusted(self.0.each_ref().map(|issuer| &issuer.der()[..]))
    }

    pub(super) fn certify(&self, key: &KeyPair, issuer: &str, subject: &str, log: Option<&Log>) -> rcgen::Certificate {
        let raw = |number, bytes| CustomExtension::from_oid_content(&[1, 3, 6, 1, 4, 1, 57264, 1, number], bytes);
        let claim = |number, text: &str| raw(number, der(UTF8, &[text.as_bytes()]));
        let (mut params, name) = (CertificateParams::default(), subject.try_into().expect("an ASCII subject"));
        params.distinguished_name = DistinguishedName::new();
        params.not_before = date_time_ymd(1970, 1, 1) + ISSUED.as_duration().unsigned_abs();
        params.not_after = params.not_before + Duration::from_secs(600);
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::CodeSigning];
        params.subject_alt_names =
            vec![if subject.contains("://") { SanType::URI(name) } else { SanType::Rfc822Name(name) }];
        // For the older form, cosign reads only the first of these.
        params.custom_extensions = vec![raw(1, issuer.into()), claim(8, issuer)];
        params.custom_extensions.extend(subject.split_once("/.github/").map(|(repository, _)| claim(12, repository)));
        let [intermediate, _] = &self.0;
        let issue = |params: &CertificateParams| params.signed_by(key, intermediate).expect("a valid certificate");
        if let Some(log) = log {
            let proofs =
                log.log_certificate(unsigned(issue(&params).der()), &intermediate.key().subject_public_key_info());
            params.custom_extensions.push(CustomExtension::from_oid_content(&EMBEDDED_PROOFS, der(OCTETS, &[&proofs])));
        }
        issue(&params)
    }
}

pub struct TimestampAuthority {
    key: KeyPair,
    /// Its own certificate has the serial number 1.
    chain: [Vec<u8>; 2],
}

impl TimestampAuthority {
    pub(super) fn new() -> Self {
        let (root, key, mut params) = (self_signed(TIMESTAMP_ROOT), new_key(), named("timestamps"));
        // RFC 3161 wants this usage to be critical, which rcgen's own field is not.
        let timestamping = der(SEQUENCE, &[&der(IDENTIFIER, &[&[0x2b, 6, 1, 5, 5, 7, 3, 8]])]);
        let mut usage = CustomExtension::from_oid_content(&[2, 5, 29, 37], timestamping);
        usage.set_criticality(true);
        params.custom_extensions = vec![usage];
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.serial_number = Some(1.into());
        let own = params.signed_by(&key, &root).expect("a valid certificate");
        Self { key, chain: [own.der().to_vec(), root.der().to_vec()] }
    }

    pub(super) fn trusted(&self) -> Value {
        trusted(self.chain.each_ref().map(Vec::as_slice))
    }

    /// A response which says that `signature` existed at `time`.
    pub(super) fn stamp(&self, signature: &[u8], time: jiff::Timestamp) -> Vec<u8> {
        let number = |value| der(INTEGER, &[&[value]]);
        let pkcs = |arcs: &[u8]| der(IDENTIFIER, &[&[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1], arcs]);
        let (signed_data, information) = (pkcs(&[7, 2]), pkcs(&[9, 16, 1, 4]));
        let (content_type, message_digest) = (pkcs(&[9, 3]), pkcs(&[9, 4]));
        let algorithm = |identifier: &[u8]| der(SEQUENCE, &[&der(IDENTIFIER, &[identifier])]);
        let hash = algorithm(&[0x60, 0x86, 0x48, 1, 0x65, 3, 4, 2, 1]);
        let ecdsa = algorithm(&[0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 3, 2]);
        let hashed = |bytes: &[u8]| der(OCTETS, &[&sha256(&[bytes])]);

        let (policy, imprint) = (der(IDENTIFIER, &[&[0x2a, 3, 4, 5]]), der(SEQUENCE, &[&hash, &hashed(signature)]));
        let time = der(TIME, &[time.strftime("%Y%m%d%H%M%SZ").to_string().as_bytes()]);
        let stated = der(SEQUENCE, &[&number(1), &policy, &imprint, &number(1), &time]);

        let attribute = |name: &[u8], value: &[u8]| der(SEQUENCE, &[name, &der(SET, &[value])]);
        let attributes =
            [attribute(&content_type, &information), attribute(&message_digest, &hashed(&stated))].concat();
        let signed = der(OCTETS, &[&sign(&self.key, &der(SET, &[&attributes]))]);
        let name = der(SEQUENCE, &[&der(IDENTIFIER, &[&[0x55, 4, 3]]), &der(UTF8, &[TIMESTAMP_ROOT.as_bytes()])]);
        let who = der(SEQUENCE, &[&der(SEQUENCE, &[&der(SET, &[&name])]), &number(1)]);
        let signer = der(SEQUENCE, &[&number(1), &who, &hash, &der(FIRST_TAGGED, &[&attributes]), &ecdsa, &signed]);

        let content = der(SEQUENCE, &[&information, &der(FIRST_TAGGED, &[&der(OCTETS, &[&stated])])]);
        let certificates = der(FIRST_TAGGED, &[&self.chain[0]]);
        let token = der(SEQUENCE, &[&number(3), &der(SET, &[&hash]), &content, &certificates, &der(SET, &[&signer])]);
        let granted = der(SEQUENCE, &[&number(0)]);
        der(SEQUENCE, &[&granted, &der(SEQUENCE, &[&signed_data, &der(FIRST_TAGGED, &[&token])])])
    }
}

fn of_authority(name: &str) -> CertificateParams {
    let mut params = named(name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

fn self_signed(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    CertifiedIssuer::self_signed(of_authority(name), authority::new_key()).expect("a valid certificate")
}

/// An authority's entry in a trusted root.
fn trusted(chain: [&[u8]; 2]) -> Value {
    let certificates = chain.map(|certificate| json!({"rawBytes": base64(certificate)}));
    json!({"uri": "https://authority.invalid", "certChain": {"certificates": certificates}, "validFor": validity()})
}

/// The part of a certificate that its issuer signs.
fn unsigned(certificate: &[u8]) -> &[u8] {
    let length = match certificate[4..] {
        [SEQUENCE, 0x81, length, ..] => 3 + usize::from(length),
        [SEQUENCE, 0x82, high, low, ..] => 4 + usize::from(u16::from_be_bytes([high, low])),
        _ => panic!("not a certificate"),
    };
    &certificate[4..][..length]
}
