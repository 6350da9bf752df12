//! Parses a long stream of YAML documents in pieces, on all cores, keeping positions for one piece at a time.

use std::collections::HashSet;

use rayon::prelude::*;
use serde_json::Value;

const PIECE_BYTES: usize = 64 << 10;

/// The documents of `text`. None where it has to be read as a whole: it is short, it may use aliases, whose limit is
/// for a whole file, or it has a fault to be placed.
pub(crate) fn parse(text: &str) -> Option<Vec<Value>> {
    let pieces = split(text);
    if pieces.len() < 2 || !names_after('&', text).is_disjoint(&names_after('*', text)) {
        return None;
    }
    let values = |piece| Some(witgate_yaml::parse(piece).ok()?.into_iter().map(|document| document.value).collect());
    let pieces: Vec<Vec<Value>> = pieces.into_par_iter().map(values).collect::<Option<_>>()?;
    Some(pieces.into_iter().flatten().collect())
}

/// A line that starts with `---` ends a document wherever it stands.
fn split(text: &str) -> Vec<&str> {
    let (mut pieces, mut start) = (Vec::new(), 0);
    for (before, marker) in text.match_indices("\n---") {
        if before >= start + PIECE_BYTES && text[before + marker.len()..].starts_with([' ', '\r', '\n']) {
            pieces.push(&text[start..=before]);
            start = before + 1;
        }
    }
    pieces.push(&text[start..]);
    pieces
}

/// The start of whatever could be an anchor's or an alias's name.
fn names_after(sign: char, text: &str) -> HashSet<Vec<u8>> {
    let name = |(at, _)| {
        let rest: &[u8] = &text.as_bytes()[at + 1..];
        rest.iter().copied().take(8).take_while(|byte| !b" \t\r\n\0,[]{}:".contains(byte) && byte.is_ascii()).collect()
    };
    let may_be_name = |(at, _): &(usize, _)| !text[at + 1..].starts_with([' ', '\r', '\n']);
    text.match_indices(sign).filter(may_be_name).map(name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stream(last: &str) -> String {
        let document = |index| format!("--- # {index}\nindex: {index}\nrun: |\n  ls * 2>&1\n  ---\n---x: 1\n");
        (0..4_000).map(document).collect::<String>() + last
    }

    #[test]
    fn pieces_give_the_documents_of_the_whole() {
        let text = stream("---\n---\nlast: true");
        let whole: Vec<_> = witgate_yaml::parse(&text).unwrap().into_iter().map(|document| document.value).collect();
        assert!(split(&text).len() > 2);
        assert_eq!(parse(&text), Some(whole));
    }

    #[test]
    fn aliases_and_faults_are_left_to_the_whole() {
        for last in ["a: &long-anchor-name 1\nb: *long-anchor-name", "a: &é 1\nb: [*é]", "index: again", "a: ["] {
            assert_eq!(parse(&stream(last)), None, "{last}");
        }
    }
}
