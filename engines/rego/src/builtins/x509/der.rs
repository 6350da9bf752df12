//! DER and PEM, as strictly as Go reads them.

use num_bigint::{BigInt, Sign};

use crate::builtins::encoding::{STANDARD, base64};

pub(super) const BOOLEAN: u8 = 1;
pub(super) const INTEGER: u8 = 2;
pub(super) const BIT_STRING: u8 = 3;
pub(super) const OCTET_STRING: u8 = 4;
pub(super) const OID: u8 = 6;
pub(super) const SEQUENCE: u8 = 0x30;
pub(super) const SET: u8 = 0x31;
/// Added to the number of a context-specific tag.
pub(super) const PRIMITIVE: u8 = 0x80;
pub(super) const CONSTRUCTED: u8 = 0xa0;

pub(super) type Oid = Vec<u64>;

/// What is left of a run of elements.
#[derive(Clone, Copy)]
pub(super) struct Der<'a>(pub(super) &'a [u8]);

impl<'a> Der<'a> {
    pub(super) fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn is_at(self, tag: u8) -> bool {
        self.0.first() == Some(&tag)
    }

    /// The next element's tag and contents.
    pub(super) fn any(&mut self) -> Option<(u8, Der<'a>)> {
        let (element, rest) = asn1::strip_tlv(self.0).ok()?;
        self.0 = rest;
        Some((element.tag().as_u8()?, Der(element.data())))
    }

    pub(super) fn read(&mut self, tag: u8) -> Option<Der<'a>> {
        self.any().filter(|(found, _)| *found == tag).map(|(_, contents)| contents)
    }

    /// A sequence's contents, and all its bytes.
    pub(super) fn raw_sequence(&mut self) -> Option<(Der<'a>, &'a [u8])> {
        let before = self.0;
        Some((self.read(SEQUENCE)?, &before[..before.len() - self.0.len()]))
    }

    /// Reads what `read` reads if the next element has this tag.
    pub(super) fn optional<T>(&mut self, tag: u8, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<Option<T>> {
        if self.is_at(tag) { read(self).map(Some) } else { Some(None) }
    }

    /// Reads until nothing is left.
    pub(super) fn all<T>(mut self, mut read: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        std::iter::from_fn(|| (!self.is_empty()).then(|| read(&mut self))).collect()
    }

    pub(super) fn boolean(&mut self) -> Option<bool> {
        match self.read(BOOLEAN)?.0 {
            [0] => Some(false),
            [0xff] => Some(true),
            _ => None,
        }
    }

    pub(super) fn integer(&mut self, tag: u8) -> Option<BigInt> {
        match self.read(tag)?.0 {
            [] | [0, 0..=0x7f, ..] | [0xff, 0x80..=0xff, ..] => None,
            bytes => Some(BigInt::from_signed_bytes_be(bytes)),
        }
    }

    pub(super) fn small(&mut self, tag: u8) -> Option<i64> {
        self.integer(tag)?.try_into().ok()
    }

    pub(super) fn positive(&mut self) -> Option<BigInt> {
        self.integer(INTEGER).filter(|integer| integer.sign() == Sign::Plus)
    }

    /// The bytes, and how many bits at their end are unused.
    pub(super) fn bits(&mut self) -> Option<(&'a [u8], u8)> {
        let (&unused, bytes) = self.read(BIT_STRING)?.0.split_first()?;
        asn1::BitString::new(bytes, unused).map(|_| (bytes, unused))
    }

    /// A bit string as a number's bytes.
    pub(super) fn aligned_bits(&mut self) -> Option<Vec<u8>> {
        let (bytes, unused) = self.bits()?;
        let before = [&0].into_iter().chain(bytes);
        Some(before.zip(bytes).map(|(high, low)| (u16::from_be_bytes([*high, *low]) >> unused) as u8).collect())
    }

    /// An object identifier with arcs of any size.
    pub(super) fn long_oid(&mut self) -> Option<Vec<BigInt>> {
        let bytes = self.read(OID)?.0;
        let is_padded = bytes.split_inclusive(|byte| *byte < 0x80).any(|arc| arc[0] == 0x80);
        (*bytes.last()? < 0x80 && !is_padded).then(|| arcs(bytes))
    }

    pub(super) fn oid(&mut self) -> Option<Oid> {
        short_oid(&self.long_oid()?)
    }

    /// A string of any of the types that a name may hold.
    pub(super) fn text(&mut self) -> Option<String> {
        let (tag, Der(bytes)) = self.any()?;
        let only = |is_allowed: fn(&u8) -> bool| ascii(bytes).filter(|_| bytes.iter().all(is_allowed));
        match tag {
            12 => String::from_utf8(bytes.to_vec()).ok(),
            18 => only(|byte| byte.is_ascii_digit() || *byte == b' '),
            19 => only(|byte| byte.is_ascii_alphanumeric() || b"'()+,-./ :=?*&".contains(byte)),
            20 => Some(bytes.iter().copied().map(char::from).collect()),
            22 => ascii(bytes),
            30 if bytes.len() % 2 == 0 => {
                let units = bytes.strip_suffix(&[0, 0]).unwrap_or(bytes).as_chunks().0.iter();
                let is_character = |c: &char| !matches!(c, '\u{fdd0}'..='\u{fdef}' | '\u{fffe}'..);
                units.map(|unit| char::from_u32(u16::from_be_bytes(*unit).into()).filter(is_character)).collect()
            }
            _ => None,
        }
    }
}

/// The complete arcs of an identifier, which may be malformed.
pub(super) fn arcs(bytes: &[u8]) -> Vec<BigInt> {
    let arc = |bytes: &[u8]| {
        let digits: Vec<_> = bytes.iter().map(|byte| byte & 0x7f).collect();
        BigInt::from_radix_be(Sign::Plus, &digits, 0x80).filter(|_| bytes.last() < Some(&0x80))
    };
    let mut arcs: Vec<_> = bytes.split_inclusive(|byte| *byte < 0x80).filter_map(arc).collect();
    if let Some(both) = arcs.first_mut() {
        let first = (&*both / 40u8).min(2.into());
        *both -= &first * 40;
        arcs.insert(0, first);
    }
    arcs
}

/// Go keeps most identifiers in arcs of 31 bits.
pub(super) fn short_oid(arcs: &[BigInt]) -> Option<Oid> {
    arcs.iter().map(|arc| i32::try_from(arc).ok().map(|arc| arc as u64)).collect()
}

pub(super) fn ascii(bytes: &[u8]) -> Option<String> {
    String::from_utf8(bytes.to_vec()).ok().filter(|text| text.is_ascii())
}

/// The type and the bytes of each block that is well formed.
pub(crate) fn pem_blocks(text: &[u8]) -> Vec<(String, Vec<u8>)> {
    let text = String::from_utf8_lossy(text);
    let mut blocks = Vec::new();
    let mut open = None::<(&str, String)>;
    for line in text.lines().map(|line| line.trim_end_matches([' ', '\t'])) {
        if let Some(rest) = line.strip_prefix("-----BEGIN ") {
            open = rest.strip_suffix("-----").map(|kind| (kind, String::new()));
        } else if let Some(rest) = line.strip_prefix("-----END ") {
            if let Some((kind, body)) = open.take().filter(|(kind, _)| rest.strip_suffix("-----") == Some(kind)) {
                blocks.extend(base64(&body, &STANDARD).map(|bytes| (kind.to_owned(), bytes)));
            }
        } else if let Some((_, body)) = open.as_mut().filter(|(_, body)| !body.is_empty() || !line.contains(':')) {
            body.extend(line.chars().filter(|c| !" \t".contains(*c)));
        }
    }
    blocks
}
