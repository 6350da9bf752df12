//! The seeds of guests' randomness.
//!
//! What a template draws ends up in stored objects, so a seed must never change. The standard library promises that
//! neither of its hasher nor of the bytes that a type feeds to one.

use siphasher::sip::SipHasher13;

/// No UTF-8 holds this byte.
const END_OF_TEXT: u8 = 0xff;

pub(crate) fn of_request(uid: &str) -> u64 {
    hash(terminated(uid))
}

pub(crate) fn of_subject(namespace: Option<&str>, name: Option<&str>) -> u64 {
    let encode = |text: Option<&'_ str>| {
        let presence = u64::from(text.is_some()).to_le_bytes();
        presence.into_iter().chain(text.into_iter().flat_map(terminated)).collect::<Vec<_>>()
    };
    hash([namespace, name].into_iter().flat_map(encode))
}

fn terminated(text: &str) -> impl Iterator<Item = u8> {
    text.bytes().chain([END_OF_TEXT])
}

fn hash(bytes: impl Iterator<Item = u8>) -> u64 {
    SipHasher13::new_with_keys(0, 0).hash(&bytes.collect::<Vec<_>>())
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
