//! Certificates, and requests for them.

use jiff::{Timestamp, civil::DateTime, tz::Offset};
use num_bigint::Sign;
use serde_json::{Value as Json, json};

use super::{
    der::{BOOLEAN, CONSTRUCTED, Der, INTEGER, OCTET_STRING, PRIMITIVE, SEQUENCE, SET, ascii},
    encoded,
    extensions::{AlternativeNames, Constraints, Extension},
    keys::{PublicKey, SignatureAlgorithm},
    number, or_null,
};

pub(super) struct Certificate<'a> {
    pub(super) raw: &'a [u8],
    pub(super) signed: &'a [u8],
    pub(super) version: i64,
    pub(super) issuer: &'a [u8],
    pub(super) subject: &'a [u8],
    /// In seconds since the Unix epoch.
    pub(super) validity: [i64; 2],
    pub(super) key: PublicKey,
    pub(super) algorithm: SignatureAlgorithm,
    pub(super) signature: Vec<u8>,
    pub(super) constraints: Constraints,
    pub(super) json: Json,
}

impl<'a> Certificate<'a> {
    pub(super) fn read(der: &mut Der<'a>) -> Option<Self> {
        let (mut outer, raw) = der.raw_sequence()?;
        let (mut fields, signed) = outer.raw_sequence()?;
        let version = fields.optional(CONSTRUCTED, |field| field.read(CONSTRUCTED)?.small(INTEGER))?.unwrap_or(0);
        let version = (0..3).contains(&version).then(|| version + 1)?;
        let serial = fields.integer(INTEGER).filter(|serial| serial.sign() != Sign::Minus)?;
        let identifier = fields.read(SEQUENCE)?;
        let algorithm = SignatureAlgorithm::read(outer.read(SEQUENCE).filter(|outer| outer.0 == identifier.0)?)?;
        let issuer = fields.raw_sequence()?;
        let mut validity = fields.read(SEQUENCE)?;
        let subject = fields.raw_sequence()?;
        let start = time(&mut validity)?;
        let end = time(&mut validity)?;
        let key_info = fields.raw_sequence()?;
        let signature = outer.aligned_bits()?;
        for unique_id in [PRIMITIVE + 1, PRIMITIVE + 2].into_iter().filter(|_| version > 1) {
            fields.optional(unique_id, Der::any)?;
        }
        let has_extensions = version == 3 && fields.is_at(CONSTRUCTED + 3);
        let extensions =
            if has_extensions { Extension::read_all(fields.any()?.1.read(SEQUENCE)?)? } else { Vec::new() };
        let key = PublicKey::read(key_info.0)?;
        let constraints = Constraints::read(&extensions)?;

        let mut json = constraints.to_json();
        write_common(&mut json, raw, subject, (&key, key_info.1), (algorithm, &signature), &extensions)?;
        json["RawTBSCertificate"] = encoded(signed);
        json["Version"] = version.into();
        json["SerialNumber"] = number(&serial);
        json["Issuer"] = name(issuer.0)?;
        json["RawIssuer"] = encoded(issuer.1);
        json["NotBefore"] = start.1.into();
        json["NotAfter"] = end.1.into();
        let issuer = issuer.1;
        let subject = subject.1;
        let validity = [start.0, end.0];
        Some(Self { raw, signed, version, issuer, subject, validity, key, algorithm, signature, constraints, json })
    }
}

/// Its signature is not checked.
pub(super) fn request(mut der: Der) -> Option<Json> {
    let (mut outer, raw) = der.raw_sequence().filter(|_| der.is_empty())?;
    let (mut fields, signed) = outer.raw_sequence()?;
    let version = fields.small(INTEGER)?;
    let subject = fields.raw_sequence()?;
    let key_info = fields.raw_sequence()?;
    let algorithm = SignatureAlgorithm::read(outer.read(SEQUENCE)?)?;
    let signature = outer.aligned_bits()?;
    let mut attributes = Vec::new();
    let mut requested = Vec::new();
    for (tag, mut attribute) in fields.read(CONSTRUCTED)?.all(Der::any)? {
        let Some((id, mut values)) = attribute.oid().zip(attribute.read(SET)).filter(|_| tag == SEQUENCE) else {
            continue;
        };
        let pairs = values.all(|values| values.read(SEQUENCE)?.all(|pairs| pair(pairs.read(SEQUENCE)?)));
        attributes.extend(pairs.map(|pairs| json!({"Type": id, "Value": pairs})));
        if id == [1, 2, 840, 113_549, 1, 9, 14] && !values.is_empty() {
            requested.extend(values.read(SEQUENCE)?.0);
        }
    }
    let extensions = Extension::read_all(Der(&requested))?;
    let names = extensions.iter().find(|extension| extension.id == [2, 5, 29, 17]);
    let names = names.map_or_else(|| Some(Default::default()), |names| AlternativeNames::read(names.value))?;

    let mut json =
        json!({"Version": version, "RawTBSCertificateRequest": encoded(signed), "Attributes": or_null(attributes)});
    names.write(&mut json);
    write_common(
        &mut json,
        raw,
        subject,
        (&PublicKey::read(key_info.0)?, key_info.1),
        (algorithm, &signature),
        &extensions,
    )?;
    Some(json)
}

/// An identifier and the first value after it.
fn pair(mut fields: Der) -> Option<Json> {
    let id = fields.oid()?;
    let value = match *fields.0.first()? {
        BOOLEAN => fields.boolean()?.into(),
        OCTET_STRING => encoded(fields.read(OCTET_STRING)?.0),
        _ => fields.text().into(),
    };
    Some(json!({"Type": id, "Value": value}))
}

fn write_common(
    out: &mut Json,
    raw: &[u8],
    (subject, raw_subject): (Der, &[u8]),
    (key, raw_key): (&PublicKey, &[u8]),
    (algorithm, signature): (SignatureAlgorithm, &[u8]),
    extensions: &[Extension],
) -> Option<()> {
    let (key_algorithm, key) = key.to_json();
    out["Raw"] = encoded(raw);
    out["Subject"] = name(subject)?;
    out["RawSubject"] = encoded(raw_subject);
    out["PublicKey"] = key;
    out["PublicKeyAlgorithm"] = key_algorithm.into();
    out["RawSubjectPublicKeyInfo"] = encoded(raw_key);
    out["SignatureAlgorithm"] = algorithm.0.into();
    out["Signature"] = encoded(signature);
    out["Extensions"] = or_null(extensions.iter().map(Extension::to_json));
    out["ExtraExtensions"] = Json::Null;
    Some(())
}

fn name(sets: Der) -> Option<Json> {
    let attribute = |set: &mut Der| {
        let mut fields = set.read(SEQUENCE)?;
        Some((fields.oid()?, fields.text()?))
    };
    let attributes = sets.all(|sets| sets.read(SET)?.all(attribute))?.concat();
    let values = |arc: u64| attributes.iter().filter(move |(id, _)| *id == [2, 5, 4, arc]).map(|(_, value)| &**value);
    Some(json!({
        "CommonName": values(3).next_back().unwrap_or(""), "SerialNumber": values(5).next_back().unwrap_or(""),
        "Country": or_null(values(6)), "Locality": or_null(values(7)), "Province": or_null(values(8)),
        "StreetAddress": or_null(values(9)), "Organization": or_null(values(10)),
        "OrganizationalUnit": or_null(values(11)), "PostalCode": or_null(values(17)),
        "Names": or_null(attributes.iter().map(|(id, value)| json!({"Type": id, "Value": value}))), "ExtraNames": null,
    }))
}

/// In seconds since the Unix epoch, and as Go writes it.
fn time(der: &mut Der) -> Option<(i64, String)> {
    const UTC_TIME: u8 = 23;
    const GENERALIZED_TIME: u8 = 24;
    let (tag, Der(bytes)) = der.any()?;
    let text = ascii(bytes)?;
    let (digits, zone) = text.split_at(text.find(|c: char| !c.is_ascii_digit())?);
    let digits = match (tag, digits.len()) {
        (UTC_TIME, 10 | 12) => format!("{}{digits:0<12}", if digits < "50" { 20 } else { 19 }),
        (GENERALIZED_TIME, 14) => digits.to_owned(),
        _ => return None,
    };
    let part = |at: usize| digits[at..at + 2].parse().ok();
    let local = DateTime::new(digits[..4].parse().ok()?, part(4)?, part(6)?, part(8)?, part(10)?, part(12)?, 0).ok()?;
    let (offset, zone) = match zone.as_bytes() {
        b"Z" => (0, "Z".to_owned()),
        [b'+' | b'-', b'0'..=b'2', b'0'..=b'9', b'0'..=b'5', b'0'..=b'9'] => {
            let written = zone.parse::<i64>().ok().filter(|written| (1..2400).contains(&written.abs()))?;
            (written / 100 * 3600 + written % 100 * 60, format!("{}:{}", &zone[..3], &zone[3..]))
        }
        _ => return None,
    };
    let epoch = Offset::UTC.to_datetime(Timestamp::UNIX_EPOCH);
    Some((local.duration_since(epoch).as_secs() - offset, format!("{local}{zone}")))
}
