//! Public keys, and the signatures that they check.

use num_bigint::{BigInt, Sign};
use p256::ecdsa::signature::{Verifier, hazmat::PrehashVerifier};
use serde_json::{Value as Json, json};
use sha2::{Sha256, Sha384, Sha512, digest::DynDigest};

use super::{
    der::{CONSTRUCTED, Der, INTEGER, OCTET_STRING, OID, Oid, SEQUENCE},
    encoded, number,
};

pub(super) const RSA: &[u64] = &[1, 2, 840, 113_549, 1, 1, 1];
const DSA: &[u64] = &[1, 2, 840, 10_040, 4, 1];
pub(super) const ECDSA: &[u64] = &[1, 2, 840, 10_045, 2, 1];
pub(super) const ED25519: &[u64] = &[1, 3, 101, 112];
const NULL: &[u8] = &[5, 0];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Curve {
    P224,
    P256,
    P384,
    P521,
}

/// Evaluates `$work` with `$module` standing for the curve's crate. P-224 has no released one.
macro_rules! on_curve {
    ($curve:expr, $module:ident => $work:expr) => {
        match $curve {
            Curve::P224 => None,
            Curve::P256 => {
                use p256 as $module;
                $work
            }
            Curve::P384 => {
                use p384 as $module;
                $work
            }
            Curve::P521 => {
                use p521 as $module;
                $work
            }
        }
    };
}

impl Curve {
    pub(super) fn read(der: &mut Der) -> Option<Self> {
        match der.oid()?[..] {
            [1, 3, 132, 0, 33] => Some(Self::P224),
            [1, 2, 840, 10_045, 3, 1, 7] => Some(Self::P256),
            [1, 3, 132, 0, 34] => Some(Self::P384),
            [1, 3, 132, 0, 35] => Some(Self::P521),
            _ => None,
        }
    }

    pub(super) fn bits(self) -> usize {
        [224, 256, 384, 521][self as usize]
    }

    /// Both coordinates, after a 4, of the public key that belongs to a padded secret.
    pub(super) fn point_of(self, secret: &[u8]) -> Option<Vec<u8>> {
        on_curve!(self, module => {
            let key = module::ecdsa::SigningKey::from_slice(secret).ok()?;
            Some(key.verifying_key().to_sec1_point(false).as_bytes().to_vec())
        })
    }

    /// A number in as many bytes as a coordinate has.
    pub(crate) fn padded(self, bytes: &[u8]) -> Option<Vec<u8>> {
        let bytes = &bytes[bytes.iter().take_while(|byte| **byte == 0).count()..];
        Some([&vec![0; self.bits().div_ceil(8).checked_sub(bytes.len())?], bytes].concat())
    }
}

#[derive(Clone, PartialEq)]
pub(crate) enum PublicKey {
    Unknown,
    Rsa {
        modulus: BigInt,
        exponent: i64,
    },
    /// `P`, `Q`, `G` and `Y`.
    Dsa([BigInt; 4]),
    /// The point is the byte 4 and then both coordinates.
    Ecdsa(Curve, Vec<u8>),
    Ed25519([u8; 32]),
}

/// An algorithm's identifier, and all the bytes of its parameters.
pub(super) fn algorithm(mut der: Der<'_>) -> Option<(Oid, Der<'_>)> {
    let oid = der.oid()?;
    let parameters = der;
    if !der.is_empty() {
        der.any()?;
    }
    Some((oid, Der(&parameters.0[..parameters.0.len() - der.0.len()])))
}

pub(crate) fn unsigned(bytes: &[u8]) -> BigInt {
    BigInt::from_bytes_be(Sign::Plus, bytes)
}

impl PublicKey {
    /// From the contents of a SubjectPublicKeyInfo.
    pub(super) fn read(mut info: Der) -> Option<Self> {
        let (oid, mut parameters) = algorithm(info.read(SEQUENCE)?)?;
        let key = info.aligned_bits()?;
        Some(match &oid[..] {
            RSA => {
                let mut key = Der(&key).read(SEQUENCE).filter(|_| parameters.0 == NULL)?;
                Self::Rsa { modulus: key.positive()?, exponent: key.positive()?.try_into().ok()? }
            }
            DSA => {
                let mut numbers = parameters.read(SEQUENCE)?;
                Self::Dsa([numbers.positive()?, numbers.positive()?, numbers.positive()?, Der(&key).positive()?])
            }
            ECDSA => Self::of_point(Curve::read(&mut parameters)?, key)?,
            ED25519 if parameters.is_empty() => Self::Ed25519(key.try_into().ok()?),
            ED25519 => return None,
            _ => Self::Unknown,
        })
    }

    /// Go's number for its algorithm, and its fields.
    pub(super) fn to_json(&self) -> (u8, Json) {
        match self {
            Self::Unknown => (0, Json::Null),
            Self::Rsa { modulus, exponent } => (1, json!({"N": number(modulus), "E": exponent})),
            Self::Dsa(numbers) => (2, ["P", "Q", "G", "Y"].into_iter().zip(numbers.iter().map(number)).collect()),
            Self::Ecdsa(_, point) => {
                let (x, y) = point[1..].split_at(point.len() / 2);
                (3, json!({"Curve": {}, "X": number(&unsigned(x)), "Y": number(&unsigned(y))}))
            }
            Self::Ed25519(key) => (4, encoded(key)),
        }
    }

    /// None unless the point, which is the byte 4 and then both coordinates, is on the curve.
    pub(crate) fn of_point(curve: Curve, point: Vec<u8>) -> Option<Self> {
        let is_point = on_curve!(curve, module => module::PublicKey::from_sec1_bytes(&point).ok().map(drop));
        let is_whole = point.len() == 1 + 2 * curve.bits().div_ceil(8) && point[0] == 4;
        (is_whole && (is_point.is_some() || curve == Curve::P224)).then_some(Self::Ecdsa(curve, point))
    }

    /// Whether a certificate's `signature` is of `message`. Go trusts no MD5, SHA-1 or DSA.
    pub(super) fn verifies(&self, algorithm: SignatureAlgorithm, message: &[u8], signature: &[u8]) -> bool {
        let hash = |first: u8| [Hash::Sha256, Hash::Sha384, Hash::Sha512][usize::from(algorithm.0 - first)];
        match algorithm.0 {
            4..=6 => self.verifies_as(Scheme::Pkcs1(hash(4)), message, signature),
            10..=12 => {
                halves(signature).is_some_and(|halves| self.verifies_as(Scheme::Ecdsa(hash(10)), message, &halves))
            }
            13..=15 => self.verifies_as(Scheme::Pss { hash: hash(13), takes_any_salt: false }, message, signature),
            16 => self.verifies_as(Scheme::Ed25519, message, signature),
            _ => false,
        }
    }

    pub(crate) fn verifies_as(&self, scheme: Scheme, message: &[u8], signature: &[u8]) -> bool {
        let verified = || match (self, scheme) {
            (Self::Rsa { modulus, exponent }, Scheme::Pkcs1(hash) | Scheme::Pss { hash, .. }) => {
                let size = modulus.bits().div_ceil(8) as usize;
                let signed = unsigned(signature);
                let is_usable =
                    modulus.bits() >= 1024 && modulus.bit(0) && exponent % 2 == 1 && (3..1 << 31).contains(exponent);
                if !is_usable || signature.len() != size || signed >= *modulus {
                    return None;
                }
                let opened = signed.modpow(&(*exponent).into(), modulus).to_bytes_be().1;
                match scheme {
                    Scheme::Pss { takes_any_salt, .. } => {
                        check_pss(hash, takes_any_salt, message, &opened, modulus.bits() as usize - 1)
                    }
                    _ => (opened == pkcs1_padded(hash, message, size)?).then_some(()),
                }
            }
            (Self::Ecdsa(curve, point), Scheme::Ecdsa(hash)) => {
                let (r, s) = signature.split_at(signature.len() / 2);
                let halves = [curve.padded(r)?, curve.padded(s)?].concat();
                let digest = hash.of(&[message]);
                // The crates take no digest that is less than half as long as a coordinate.
                let digest = curve
                    .padded(&digest)
                    .filter(|_| *curve == Curve::P521)
                    .map_or(digest, |padded| padded[2..].to_vec());
                on_curve!(curve, module => {
                    let signature = module::ecdsa::Signature::from_slice(&halves).ok()?;
                    module::ecdsa::VerifyingKey::from_sec1_bytes(point).ok()?.verify_prehash(&digest, &signature).ok()
                })
            }
            (Self::Ed25519(key), Scheme::Ed25519) => {
                let signature = ed25519_dalek::Signature::from_slice(signature).ok()?;
                ed25519_dalek::VerifyingKey::from_bytes(key).ok()?.verify(message, &signature).ok()
            }
            _ => None,
        };
        verified().is_some()
    }
}

/// The two numbers of an ECDSA signature in DER, each in as many bytes as the largest curve needs.
fn halves(signature: &[u8]) -> Option<Vec<u8>> {
    let mut numbers = Der(signature).read(SEQUENCE)?;
    let mut half = || Curve::P521.padded(&numbers.positive()?.to_bytes_be().1);
    Some([half()?, half()?].concat())
}

#[derive(Clone, Copy)]
pub(crate) enum Scheme {
    Pkcs1(Hash),
    /// Otherwise the salt is as long as the digest.
    Pss {
        hash: Hash,
        takes_any_salt: bool,
    },
    /// A signature is its two numbers, in as many bytes each.
    Ecdsa(Hash),
    Ed25519,
}

#[derive(Clone, Copy)]
pub(crate) enum Hash {
    Sha256,
    Sha384,
    Sha512,
}

impl Hash {
    fn of(self, parts: &[&[u8]]) -> Vec<u8> {
        let mut hasher: Box<dyn DynDigest> = match self {
            Self::Sha256 => Box::new(Sha256::default()),
            Self::Sha384 => Box::new(Sha384::default()),
            Self::Sha512 => Box::new(Sha512::default()),
        };
        parts.iter().for_each(|part| hasher.update(part));
        hasher.finalize().into()
    }
}

/// Go's number for it, which is 0 for one that Go does not know.
#[derive(Clone, Copy)]
pub(super) struct SignatureAlgorithm(pub(super) u8);

impl SignatureAlgorithm {
    pub(super) fn read(identifier: Der) -> Option<Self> {
        let (oid, parameters) = algorithm(identifier)?;
        Some(Self(match oid[..] {
            [1, 2, 840, 113_549, 1, 1, 4] => 2,
            [1, 2, 840, 113_549, 1, 1, 5] | [1, 3, 14, 3, 2, 29] => 3,
            [1, 2, 840, 113_549, 1, 1, arc @ 11..=13] => arc as u8 - 7,
            [1, 2, 840, 113_549, 1, 1, 10] => Self::of_pss(parameters).unwrap_or(0),
            [1, 2, 840, 10_040, 4, 3] => 7,
            [2, 16, 840, 1, 101, 3, 4, 3, 2] => 8,
            [1, 2, 840, 10_045, 4, 1] => 9,
            [1, 2, 840, 10_045, 4, 3, arc @ 2..=4] => arc as u8 + 8,
            [1, 3, 101, 112] if parameters.is_empty() => 16,
            _ => 0,
        }))
    }

    /// Go knows PSS only with one SHA-2 hash throughout, and a salt of its length.
    fn of_pss(mut parameters: Der) -> Option<u8> {
        let hash = |mut der: Der| {
            let (oid, parameters) = algorithm(der.read(SEQUENCE)?)?;
            let [2, 16, 840, 1, 101, 3, 4, 2, size @ 1..=3] = oid[..] else { return None };
            (parameters.is_empty() || parameters.0 == NULL).then_some(size as u8)
        };
        let mut fields = parameters.read(SEQUENCE)?;
        let size = hash(fields.read(CONSTRUCTED)?)?;
        let (mask, mask_hash) = algorithm(fields.read(CONSTRUCTED + 1)?.read(SEQUENCE)?)?;
        let salt = fields.read(CONSTRUCTED + 2)?.small(INTEGER)?;
        let trailer = fields.optional(CONSTRUCTED + 3, |field| field.any()?.1.small(INTEGER))?.unwrap_or(1);
        let is_known = mask == [1, 2, 840, 113_549, 1, 1, 8] && hash(mask_hash)? == size && trailer == 1;
        (is_known && salt == 16 + 16 * i64::from(size)).then_some(12 + size)
    }
}

/// What a signature of PKCS #1 v1.5 opens to, without its leading zero.
fn pkcs1_padded(hash: Hash, message: &[u8], size: usize) -> Option<Vec<u8>> {
    let digest = hash.of(&[message]);
    let length = digest.len() as u8;
    let info = [
        SEQUENCE,
        length + 17,
        SEQUENCE,
        13,
        OID,
        9,
        96,
        134,
        72,
        1,
        101,
        3,
        4,
        2,
        length / 16 - 1,
        5,
        0,
        OCTET_STRING,
        length,
    ];
    let filling = vec![0xff; size.checked_sub(3 + info.len() + digest.len())?];
    Some([&[1], &filling[..], &[0], &info, &digest].concat())
}

/// The verification of EMSA-PSS in RFC 8017.
fn check_pss(function: Hash, takes_any_salt: bool, message: &[u8], opened: &[u8], bits: usize) -> Option<()> {
    let digest = function.of(&[message]);
    let whole = [&vec![0; bits.div_ceil(8).checked_sub(opened.len())?], opened].concat();
    let (masked, hash) = whole.strip_suffix(&[0xbc])?.split_at_checked(whole.len().checked_sub(digest.len() + 1)?)?;
    let mask = (0u32..).flat_map(|counter| function.of(&[hash, &counter.to_be_bytes()]));
    let mut block: Vec<u8> = masked.iter().zip(mask).map(|(byte, mask)| byte ^ mask).collect();
    let used = 0xff >> (8 * whole.len() - bits);
    *block.first_mut().filter(|_| masked[0] & !used == 0)? &= used;
    let salt = block[block.iter().position(|byte| *byte != 0)?..].strip_prefix(&[1])?;
    ((takes_any_salt || salt.len() == digest.len()) && function.of(&[&[0; 8], &digest, salt]) == hash).then_some(())
}
