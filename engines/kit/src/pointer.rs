//! JSON Pointers, as leniently as the API server reads them.

use std::borrow::Cow;

/// The keys and indexes after the first `/`, without their escapes.
pub fn tokens_of(pointer: &str) -> Vec<Cow<'_, str>> {
    let tokens = pointer.split('/').skip(1);
    tokens
        .map(
            |token| if token.contains('~') { token.replace("~1", "/").replace("~0", "~").into() } else { token.into() },
        )
        .collect()
}
