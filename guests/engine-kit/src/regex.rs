//! Regular expressions in Go's syntax, without Unicode classes.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc};

use regex_lite::RegexBuilder;
pub use regex_lite::{Captures, Regex, escape};

/// The cache is emptied when it holds this many bytes of patterns, since they may come from requests.
const CACHED_TEXT: usize = 8 << 10;
/// Counted for each pattern on top of its text, and more for one with counted repetitions.
const ENTRY_COST: usize = 32;
/// Bytes of one compiled pattern.
const COMPILED_SIZE: usize = 1 << 20;

pub fn compile(pattern: &str) -> Result<Rc<Regex>, String> {
    thread_local!(static CACHE: RefCell<(BTreeMap<String, Rc<Regex>>, usize)> = RefCell::default());
    CACHE.with_borrow_mut(|(cache, cost)| {
        if let Some(regex) = cache.get(pattern) {
            return Ok(regex.clone());
        }
        let regex = RegexBuilder::new(&translate(pattern)).size_limit(COMPILED_SIZE).build();
        let regex = Rc::new(regex.map_err(|error| format!("invalid regular expression: {error}"))?);
        if *cost > CACHED_TEXT {
            (*cache, *cost) = Default::default();
        }
        *cost += pattern.len() + ENTRY_COST * if pattern.contains('{') { 8 } else { 1 };
        cache.insert(pattern.to_owned(), regex.clone());
        Ok(regex)
    })
}

/// Escapes what is literal to Go but syntax, or an error, to `regex_lite`.
fn translate(mut rest: &str) -> String {
    let mut out = String::new();
    // Within brackets: whether an item has been seen, and whether the last one can start a range.
    let mut class: Option<(bool, bool)> = None;
    let mut in_range = false;
    while let Some(first) = rest.chars().next() {
        let token = &rest[..token_length(rest, first, class.is_some())];
        rest = &rest[token.len()..];
        match (token, class) {
            (r"\Q", None) => {
                let (quoted, after) = rest.split_once(r"\E").unwrap_or((rest, ""));
                out.push_str(&escape(quoted));
                rest = after;
            }
            ("[" | "[^", None) => {
                out.push_str(token);
                class = Some((false, false));
            }
            ("]", Some((true, _))) => {
                out.push(']');
                class = None;
            }
            ("-", Some((_, true))) if !rest.starts_with(']') => {
                out.push('-');
                (class, in_range) = (Some((true, false)), true);
            }
            _ => {
                match token {
                    r"\<" | r"\>" => out.push_str(&token[1..]),
                    "{" => out.push_str(r"\{"),
                    "[" | "]" | "-" | "&" | "~" if class.is_some() => out.extend(["\\", token]),
                    _ => out.push_str(token),
                }
                let is_set = token.starts_with("[:") || matches!(token, r"\d" | r"\D" | r"\s" | r"\S" | r"\w" | r"\W");
                class = class.map(|_| (true, !std::mem::take(&mut in_range) && !is_set));
            }
        }
    }
    out
}

fn token_length(text: &str, first: char, in_class: bool) -> usize {
    // Looking further than any valid token reaches would take quadratic time.
    let through = |end: u8| text.bytes().take(16).position(|c| c == end).map(|at| at + 1);
    let is_count = |length: &usize| {
        let inside = &text[1..length - 1];
        let (least, most) = inside.split_once(',').unwrap_or((inside, ""));
        !least.is_empty() && least.bytes().chain(most.bytes()).all(|c| c.is_ascii_digit())
    };
    match first {
        '\\' if text.starts_with(r"\x{") => through(b'}').unwrap_or(2),
        '\\' if text.starts_with(r"\x") && text.is_char_boundary(4) => 4,
        '\\' => 1 + text[1..].chars().next().map_or(0, char::len_utf8),
        '[' if in_class && text.starts_with("[:") => {
            through(b']').filter(|end| text[..*end].ends_with(":]")).unwrap_or(1)
        }
        '[' if !in_class && text.starts_with("[^") => 2,
        '{' if !in_class => through(b'}').filter(is_count).unwrap_or(1),
        _ => first.len_utf8(),
    }
}
