//! What JSON takes once it is parsed, which for many small maps is seventy times its text.

pub(crate) const VALUE: usize = 32;
pub(crate) const MAP: usize = 512;

/// About the bytes that `json` would take as a `serde_json::Value`. Ask before parsing a tenant's text.
pub fn weight_of(json: &str) -> usize {
    let (mut weight, mut bytes) = (json.len(), json.bytes());
    let mut previous = b' ';
    while let Some(byte) = bytes.next() {
        match byte {
            b',' | b'[' => weight += VALUE,
            b'"' => {
                // An empty map allocates nothing.
                weight += if previous == b'{' { MAP } else { 0 };
                while let Some(inner) = bytes.next().filter(|inner| *inner != b'"') {
                    if inner == b'\\' {
                        bytes.next();
                    }
                }
            }
            _ if byte.is_ascii_whitespace() => continue,
            _ => {}
        }
        previous = byte;
    }
    weight
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn structure_weighs_and_what_strings_hold_does_not() {
        let extra = |json: &str| weight_of(json) - json.len();
        assert_eq!(extra(r#"[{ "a": 1}, {}]"#), MAP + 2 * VALUE);
        assert_eq!(extra(r#""{\"a\": [1, 2]}""#), 0);
        assert_eq!(extra(r#"["\\", {"a": 1}]"#), MAP + 2 * VALUE);
    }
}
