//! Hides from the parser, which follows YAML 1.2, three characters that kubectl takes for text.
//!
//! They are the colon of `[system:]`, the dash of `[-f, -]` and the backslash of `"it\'s"`. Each is swapped for a
//! noncharacter, which keeps every position, and is put back in the scalar that holds it.

use std::borrow::Cow;

const COLON: char = '\u{fdec}';
const DASH: char = '\u{fded}';
const BACKSLASH: char = '\u{fdee}';
const ALL: [char; 3] = [COLON, DASH, BACKSLASH];

/// The text with placeholders, or `None` if it needs none.
pub(crate) fn apply(text: &str) -> Option<String> {
    let mut replaced = String::new();
    let mut done = 0;
    for (at, pair) in text.as_bytes().windows(2).enumerate() {
        let last_before = || text[..at].trim_end_matches([' ', '\t', '\r', '\n']).chars().next_back();
        let placeholder = match pair {
            [b':', b',' | b']' | b'}'] if last_before().is_some_and(|last| !"\"'[]{},".contains(last)) => COLON,
            [b'-', b',' | b']' | b'}'] if text[..at].ends_with([' ', '\t', '\n', '[', '{', ',']) => DASH,
            [b'\\', b'\''] if (at - text[..at].trim_end_matches('\\').len()).is_multiple_of(2) => BACKSLASH,
            _ => continue,
        };
        replaced.push_str(&text[done..at]);
        replaced.push(placeholder);
        done = at + 1;
    }
    (done > 0 && !has_placeholder(text)).then(|| replaced + &text[done..])
}

/// Whether the text already has a placeholder, as a character or as an escape.
fn has_placeholder(text: &str) -> bool {
    let code = |escape: &str| {
        let digits = escape.strip_prefix('u').or_else(|| escape.strip_prefix("U0000"))?.get(..4)?;
        char::from_u32(u32::from_str_radix(digits, 16).ok()?)
    };
    text.contains(ALL) || text.split('\\').skip(1).filter_map(code).any(|character| ALL.contains(&character))
}

/// A scalar of a text with placeholders, as it was written.
pub(crate) fn undo(scalar: &str, is_double_quoted: bool) -> Cow<'_, str> {
    if !scalar.contains(ALL) {
        return scalar.into();
    }
    scalar.replace(COLON, ":").replace(DASH, "-").replace(BACKSLASH, if is_double_quoted { "" } else { "\\" }).into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_escaped_placeholder_is_not_undone() {
        for escape in [r"\ufdee", r"\U0000FDEE"] {
            let documents = crate::parse(&format!("a: \"b{escape}\" # c:,")).unwrap();
            assert_eq!(documents[0].value["a"], "b\u{fdee}");
        }
    }
}
