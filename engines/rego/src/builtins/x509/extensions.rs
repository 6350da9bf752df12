//! The extensions of a certificate or a request.

use std::net::{IpAddr, Ipv6Addr};

use num_bigint::BigInt;
use serde_json::{Value as Json, json};
use witgate_engine_kit::go::url::{Colons, Url};

use super::{
    der::{BOOLEAN, CONSTRUCTED, Der, INTEGER, OCTET_STRING, OID, Oid, PRIMITIVE, SEQUENCE, arcs, ascii, short_oid},
    encoded, or_null,
};

const EMAIL: u8 = PRIMITIVE + 1;
const DNS: u8 = PRIMITIVE + 2;
const URI: u8 = PRIMITIVE + 6;
const IP: u8 = PRIMITIVE + 7;

pub(super) struct Extension<'a> {
    pub(super) id: Oid,
    is_critical: bool,
    pub(super) value: Der<'a>,
}

impl<'a> Extension<'a> {
    /// From the contents of their sequence. None may come twice.
    pub(super) fn read_all(list: Der<'a>) -> Option<Vec<Self>> {
        let all = list.all(|list| {
            let mut fields = list.read(SEQUENCE)?;
            let id = fields.oid()?;
            let is_critical = fields.optional(BOOLEAN, Der::boolean)?.unwrap_or(false);
            Some(Self { id, is_critical, value: fields.read(OCTET_STRING)? })
        })?;
        let ids: std::collections::BTreeSet<_> = all.iter().map(|extension| &extension.id).collect();
        (ids.len() == all.len()).then_some(all)
    }

    pub(super) fn to_json(&self) -> Json {
        json!({"Id": self.id, "Critical": self.is_critical, "Value": encoded(self.value.0)})
    }
}

#[derive(Default)]
pub(super) struct AlternativeNames {
    pub(super) dns: Vec<String>,
    emails: Vec<String>,
    pub(super) addresses: Vec<IpAddr>,
    pub(super) uris: Vec<Url>,
}

impl AlternativeNames {
    pub(super) fn read(mut value: Der) -> Option<Self> {
        let mut names = Self::default();
        for (tag, Der(bytes)) in value.read(SEQUENCE)?.all(Der::any)? {
            match tag {
                EMAIL => names.emails.push(ascii(bytes)?),
                DNS => names.dns.push(ascii(bytes)?),
                IP => names.addresses.push(address(bytes)?),
                URI => {
                    let url = Url::parse(&ascii(bytes)?, Colons::Any).ok();
                    names.uris.push(url.filter(|url| is_domain(&url.host))?);
                }
                _ => {}
            }
        }
        Some(names)
    }

    pub(super) fn write(&self, out: &mut Json) {
        let uri = |url: &Url| {
            let text = String::from_utf8_lossy;
            json!({
                "Scheme": url.scheme, "Opaque": url.opaque, "User": url.user.as_ref().map(|_| json!({})),
                "Host": text(&url.host), "OmitHost": url.omits_host, "Path": text(&url.path.decoded), "RawPath": url.path.raw,
                "ForceQuery": url.forces_query, "RawQuery": url.query,
                "Fragment": text(&url.fragment.decoded), "RawFragment": url.fragment.raw,
            })
        };
        out["DNSNames"] = or_null(self.dns.clone());
        out["EmailAddresses"] = or_null(self.emails.clone());
        out["IPAddresses"] = or_null(self.addresses.iter().map(IpAddr::to_string));
        out["URIs"] = or_null(self.uris.iter().map(uri));
    }
}

fn address(bytes: &[u8]) -> Option<IpAddr> {
    let long = || <[u8; 16]>::try_from(bytes).map(|bytes| Ipv6Addr::from(bytes).to_canonical());
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or_else(|_| long()).ok()
}

fn is_domain(name: &[u8]) -> bool {
    name.is_empty()
        || name.split(|byte| *byte == b'.').all(|label| !label.is_empty() && label.iter().all(u8::is_ascii_graphic))
}

/// What a certificate's extensions say.
#[derive(Default)]
pub(super) struct Constraints {
    pub(super) names: AlternativeNames,
    pub(super) key_usage: u16,
    /// Whether it is an authority, and the most intermediates below it or else -1.
    pub(super) basic: Option<(bool, i64)>,
    /// The purposes of the key, with Go's number for each purpose that Go knows.
    pub(super) purposes: Vec<Result<u8, Oid>>,
    pub(super) unhandled: Vec<Oid>,
    /// Whether it limits the names or the policies of the certificates below it.
    pub(super) limits_descendants: bool,
    /// What no verification reads.
    others: Json,
}

impl Constraints {
    pub(super) fn read(extensions: &[Extension]) -> Option<Self> {
        let mut found = Self { others: json!({"PermittedDNSDomainsCritical": false}), ..Self::default() };
        let lists = "SubjectKeyId AuthorityKeyId OCSPServer IssuingCertificateURL CRLDistributionPoints Policies \
            PolicyIdentifiers PolicyMappings";
        lists.split(' ').for_each(|field| found.others[field] = Json::Null);
        for field in ["InhibitAnyPolicy", "InhibitPolicyMapping", "RequireExplicitPolicy"] {
            found.set_count(field, None);
        }
        found.name_constraints("Permitted", Der(&[]))?;
        found.name_constraints("Excluded", Der(&[]))?;
        for extension in extensions {
            if !found.take(extension)? && extension.is_critical {
                found.unhandled.push(extension.id.clone());
            }
        }
        Some(found)
    }

    /// Gives whether Go understands all of it.
    fn take(&mut self, &Extension { ref id, is_critical, mut value }: &Extension) -> Option<bool> {
        let lossy = |Der(bytes)| String::from_utf8_lossy(bytes).into_owned();
        self.limits_descendants |= matches!(id[..], [2, 5, 29, 30 | 33 | 36]);
        match id[..] {
            [2, 5, 29, 14 | 35] | [1, 3, 6, 1, 5, 5, 7, 1, 1] if is_critical => return None,
            [2, 5, 29, 14] => self.others["SubjectKeyId"] = encoded(value.read(OCTET_STRING)?.0),
            [2, 5, 29, 15] => {
                let bytes = value.bits()?.0;
                let [first, second] = [0, 1].map(|at| bytes.get(at).map_or(0, |byte| byte.reverse_bits()));
                self.key_usage = u16::from_le_bytes([first, second & 1]);
            }
            [2, 5, 29, 17] => {
                self.names = AlternativeNames::read(value)?;
                let AlternativeNames { dns, emails, addresses, uris } = &self.names;
                return Some(dns.len() + emails.len() + addresses.len() + uris.len() > 0);
            }
            [2, 5, 29, 19] => {
                let mut fields = value.read(SEQUENCE)?;
                let is_authority = fields.optional(BOOLEAN, Der::boolean)?.unwrap_or(false);
                let length = fields.optional(INTEGER, |field| field.small(INTEGER).filter(|length| *length >= 0))?;
                self.basic = Some((is_authority, length.unwrap_or(-1)));
            }
            [2, 5, 29, 30] => {
                let mut fields = value.read(SEQUENCE).filter(|_| value.is_empty())?;
                let mut subtrees = |tag| Some(fields.optional(tag, |field| field.read(tag))?.unwrap_or(Der(&[])));
                let permitted = subtrees(CONSTRUCTED)?;
                let excluded = subtrees(CONSTRUCTED + 1)?;
                if !fields.is_empty() || (permitted.is_empty() && excluded.is_empty()) {
                    return None;
                }
                self.others["PermittedDNSDomainsCritical"] = is_critical.into();
                return Some(
                    self.name_constraints("Permitted", permitted)? & self.name_constraints("Excluded", excluded)?,
                );
            }
            [2, 5, 29, 31] => {
                let mut uris = Vec::new();
                for mut point in value.read(SEQUENCE)?.all(|points| points.read(SEQUENCE))? {
                    let names = point.optional(CONSTRUCTED, |point| point.read(CONSTRUCTED)?.read(CONSTRUCTED))?;
                    let mut names = names.unwrap_or(Der(&[]));
                    while names.is_at(URI) {
                        uris.push(lossy(names.read(URI)?));
                    }
                }
                self.others["CRLDistributionPoints"] = or_null(uris);
            }
            [2, 5, 29, 32] => {
                let policies = value.read(SEQUENCE)?.all(|policies| policies.read(SEQUENCE)?.long_oid())?;
                if policies.iter().collect::<std::collections::BTreeSet<_>>().len() != policies.len() {
                    return None;
                }
                self.others["Policies"] = or_null(policies.iter().map(|policy| dotted(policy)));
                self.others["PolicyIdentifiers"] = policies.iter().filter_map(|policy| short_oid(policy)).collect();
            }
            [2, 5, 29, 33] => {
                let mappings = value.read(SEQUENCE)?.all(|mappings| {
                    let mut pair = mappings.read(SEQUENCE)?;
                    let issuer = dotted(&arcs(pair.read(OID)?.0));
                    let subject = dotted(&arcs(pair.read(OID)?.0));
                    Some(json!({"IssuerDomainPolicy": issuer, "SubjectDomainPolicy": subject}))
                });
                self.others["PolicyMappings"] = or_null(mappings?);
            }
            [2, 5, 29, 35] => {
                let key = value.read(SEQUENCE)?.optional(PRIMITIVE, |field| field.read(PRIMITIVE))?;
                self.others["AuthorityKeyId"] = key.map(|key| encoded(key.0)).into();
            }
            [2, 5, 29, 36] => {
                let mut fields = value.read(SEQUENCE)?;
                for (field, tag) in [("RequireExplicitPolicy", PRIMITIVE), ("InhibitPolicyMapping", PRIMITIVE + 1)] {
                    self.set_count(field, fields.optional(tag, |field| field.small(tag))?);
                }
            }
            [2, 5, 29, 37] => self.purposes = value.read(SEQUENCE)?.all(|purposes| purposes.oid().map(purpose))?,
            [2, 5, 29, 54] => self.set_count("InhibitAnyPolicy", Some(value.small(INTEGER)?)),
            [1, 3, 6, 1, 5, 5, 7, 1, 1] => {
                let places = value.read(SEQUENCE)?.all(|places| {
                    let mut place = places.read(SEQUENCE)?;
                    Some((place.oid()?, place.optional(URI, |place| place.read(URI))?))
                })?;
                for (field, arc) in [("OCSPServer", 1), ("IssuingCertificateURL", 2)] {
                    let uris = places.iter().filter(|(method, _)| *method == [1, 3, 6, 1, 5, 5, 7, 48, arc]);
                    self.others[field] = or_null(uris.filter_map(|(_, uri)| uri.map(lossy)));
                }
            }
            _ => return Some(false),
        }
        Some(true)
    }

    fn set_count(&mut self, field: &str, count: Option<i64>) {
        self.others[field] = count.unwrap_or(0).into();
        self.others[format!("{field}Zero")] = (count == Some(0)).into();
    }

    /// Gives whether Go knows the type of every name.
    fn name_constraints(&mut self, side: &str, subtrees: Der) -> Option<bool> {
        let names = subtrees.all(|subtrees| subtrees.read(SEQUENCE)?.any())?;
        let of_type = |wanted: u8| names.iter().filter(move |(tag, _)| *tag == wanted).map(|(_, name)| name.0);
        for (field, tag) in [("DNSDomains", DNS), ("EmailAddresses", EMAIL), ("URIDomains", URI)] {
            let is_valid = |name: &[u8]| {
                tag == EMAIL && name.contains(&b'@') || is_domain(name.strip_prefix(b".").unwrap_or(name))
            };
            let texts = of_type(tag).map(|name| ascii(name).filter(|_| is_valid(name)));
            self.others[format!("{side}{field}")] = or_null(texts.collect::<Option<Vec<_>>>()?);
        }
        let range = |bytes: &[u8]| {
            let (start, mask) = bytes.split_at(bytes.len() / 2);
            let bits = mask.iter().flat_map(|byte| (0..8).rev().map(move |bit| byte >> bit & 1));
            if start.len() != mask.len() || !bits.is_sorted_by(|left, right| left >= right) {
                return None;
            }
            Some(json!({"IP": address(start)?.to_string(), "Mask": encoded(mask)}))
        };
        self.others[format!("{side}IPRanges")] = or_null(of_type(IP).map(range).collect::<Option<Vec<_>>>()?);
        Some(names.iter().all(|(tag, _)| [DNS, EMAIL, URI, IP].contains(tag)))
    }

    pub(super) fn to_json(&self) -> Json {
        let mut out = self.others.clone();
        let (is_authority, length) = self.basic.unwrap_or_default();
        self.names.write(&mut out);
        out["KeyUsage"] = self.key_usage.into();
        out["BasicConstraintsValid"] = self.basic.is_some().into();
        out["IsCA"] = is_authority.into();
        out["MaxPathLen"] = length.into();
        out["MaxPathLenZero"] = (self.basic.is_some() && length == 0).into();
        out["ExtKeyUsage"] = or_null(self.purposes.iter().flatten().copied());
        out["UnknownExtKeyUsage"] = or_null(self.purposes.iter().filter_map(|purpose| purpose.clone().err()));
        out["UnhandledCriticalExtensions"] = or_null(self.unhandled.clone());
        out
    }
}

fn dotted(arcs: &[BigInt]) -> String {
    arcs.iter().map(BigInt::to_string).collect::<Vec<_>>().join(".")
}

fn purpose(oid: Oid) -> Result<u8, Oid> {
    match oid[..] {
        [2, 5, 29, 37, 0] => Ok(0),
        [1, 3, 6, 1, 5, 5, 7, 3, arc @ 1..=9] => Ok(arc as u8),
        [1, 3, 6, 1, 4, 1, 311, 10, 3, 3] => Ok(10),
        [2, 16, 840, 1, 113_730, 4, 1] => Ok(11),
        [1, 3, 6, 1, 4, 1, 311, 2, 1, 22] => Ok(12),
        [1, 3, 6, 1, 4, 1, 311, 61, 1, 1] => Ok(13),
        _ => Err(oid),
    }
}
