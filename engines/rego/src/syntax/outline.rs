//! What a module's words show of its place among other modules, at a small part of the cost of parsing it.
//!
//! It may see a reference or a test where there is none, such as a variable that hides an import, but misses none.

use std::collections::{BTreeMap, BTreeSet};

use super::tokens::{self, Gap, Kind, Token};
use crate::{compile::discovery::is_test_name, testing::Outline};

pub fn outline_of(text: &str) -> Outline {
    let tokens = tokens::split(text.trim_start_matches('\u{feff}'), 0).unwrap_or_default();
    let mut outline = Outline { package_path: Vec::new(), mentions: Vec::new(), has_tests: false };
    let mut roots = BTreeMap::from([("data".to_owned(), Vec::new())]);
    let mut mentions = BTreeSet::new();
    let (mut rest, mut depth, mut hides_data) = (&tokens[..], 0usize, false);
    while let Some((token, after)) = rest.split_first() {
        if token.kind != Kind::Word {
            rest = after;
            match &*token.text {
                "(" | "[" | "{" => depth += 1,
                ")" | "]" | "}" => depth = depth.saturating_sub(1),
                // A field of something that is not a name.
                "." => rest = rest.get(1..).unwrap_or_default(),
                _ => {}
            }
            continue;
        }
        let path = take_path(&mut rest);
        match &path[..] {
            [word] if word == "package" && depth == 0 => outline.package_path = take_path(&mut rest),
            [word] if word == "import" && depth == 0 => {
                let imported = take_path(&mut rest);
                let alias = if let [word, alias, ..] = rest { Some(alias).filter(|_| word.text == "as") } else { None };
                rest = &rest[if alias.is_some() { 2 } else { 0 }..];
                if let (Some(("data", keys)), Some(last)) = (split_root(&imported), imported.last()) {
                    roots.insert(alias.map_or(last.clone(), |alias| alias.text.to_string()), keys.to_vec());
                }
            }
            _ => {
                outline.has_tests |= depth == 0 && path.iter().any(|part| is_test_name(part));
                hides_data |= path == ["data"] && rest.first().is_some_and(|next| next.text == ":=");
                let resolved = split_root(&path).and_then(|(root, keys)| Some([roots.get(root)?, keys].concat()));
                mentions.extend(resolved);
            }
        }
    }
    // A variable named `data` is common in v0, and would stand for everything.
    outline.mentions = mentions.into_iter().filter(|path| !(hides_data && path.is_empty())).collect();
    outline
}

fn split_root(path: &[String]) -> Option<(&str, &[String])> {
    path.split_first().map(|(root, keys)| (root.as_str(), keys))
}

/// Takes a word, and the fields and constant strings that follow it.
fn take_path(tokens: &mut &[Token]) -> Vec<String> {
    let Some(first) = tokens.split_off_first().filter(|first| first.kind == Kind::Word) else { return Vec::new() };
    let mut path = vec![first.text.to_string()];
    loop {
        let (key, length) = match *tokens {
            [dot, field, ..] if dot.text == "." && field.kind == Kind::Word => (Some(field.text.to_string()), 2),
            [open, key, close, ..] if open.text == "[" && open.gap == Gap::None && close.text == "]" => {
                (serde_json::from_str(&key.text).ok(), 3)
            }
            _ => (None, 0),
        };
        let Some(key) = key else { return path };
        path.push(key);
        *tokens = &tokens[length..];
    }
}
