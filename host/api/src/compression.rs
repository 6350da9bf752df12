//! A spec at the limits of source and parameters fits in one object beside another only if it is compressed.

/// In bytes.
const LARGEST_PLAIN: usize = 128 << 10;
const LARGEST_EXPANDED: usize = 16 << 20;
/// Starts a compressed text, and no UTF-8.
const COMPRESSED: u8 = 0xff;

/// A short text stays as it is.
pub fn compress(text: &str) -> Vec<u8> {
    if text.len() <= LARGEST_PLAIN {
        return text.as_bytes().to_vec();
    }
    [&[COMPRESSED][..], &miniz_oxide::deflate::compress_to_vec(text.as_bytes(), 3)].concat()
}

pub fn expand(bytes: &[u8]) -> Option<String> {
    let bytes = match bytes.split_first() {
        Some((&COMPRESSED, rest)) => miniz_oxide::inflate::decompress_to_vec_with_limit(rest, LARGEST_EXPANDED).ok()?,
        _ => bytes.to_vec(),
    };
    String::from_utf8(bytes).ok()
}
