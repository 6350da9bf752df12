//! The seeds of guests' randomness.
//!
//! What a template draws ends up in stored objects, so a seed must never change. The standard library promises that
//! neither of its hasher nor of the bytes that a type feeds to one.

use siphasher::sip::SipHasher13;

/// No UTF-8 holds this byte.
const END_OF_TEXT: u8 = 0xff;

pub(crate) fn of_request(uid: &str) -> u64 {
    SipHasher13::new_with_keys(0, 0).hash(&[uid.as_bytes(), &[END_OF_TEXT]].concat())
}

pub(crate) fn of_subject(namespace: Option<&str>, name: Option<&str>) -> u64 {
    let mut bytes = Vec::new();
    for text in [namespace, name] {
        bytes.extend(u64::from(text.is_some()).to_le_bytes());
        bytes.extend(text.iter().flat_map(|text| text.bytes().chain([END_OF_TEXT])));
    }
    SipHasher13::new_with_keys(0, 0).hash(&bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seeds_are_those_of_the_first_version() {
        assert_eq!(of_subject(Some("team-a"), Some("web")), 0xf47e_6403_3cd7_82c4);
        assert_eq!(of_subject(None, Some("platform")), 0xf2a3_4a84_11fe_3287);
        assert_eq!(of_request("705ab4f5-6393-11e8-b7cc-42010a800002"), 0x6e98_c370_f684_4aad);
    }
}
