//! Regular expressions and globs. Each pattern is compiled once.
//!
//! `regex.match` is hot, and regorus reads patterns in Rust's syntax, not in Go's. Its globs would need another crate.

use std::{collections::HashMap, rc::Rc};

use regex::{Captures, Regex, RegexBuilder};
use witgate_engine_kit::regex::unicode;
use witgate_go_regex::{group_name, translate, write_literal};

use super::{Arguments, Builtin, Context, glob, glob_overlap, pure, truth};
use crate::value::Value;

const CACHED_PATTERNS: usize = 512;
const MAX_COMPILED_BYTES: usize = 4 << 20;
const MAX_DFA_BYTES: usize = 64 << 10;

pub(super) const BUILTINS: &[Builtin] = &[
    pure("regex.match", 2, is_match),
    pure("re_match", 2, is_match),
    pure("regex.is_valid", 1, |cx, &[pattern, ..]| {
        truth(pattern.as_str().and_then(|pattern| matches(cx, pattern, "")).is_some())
    }),
    pure("regex.split", 2, split),
    pure("regex.replace", 3, |cx, &[text, pattern, template, ..]| {
        let text = text.as_str()?;
        let template = template.as_str()?;
        let regex = regex(cx, pattern)?;
        cx.string(regex.replace_all(text, |found: &Captures| expand(template, found)))
    }),
    pure("regex.find_n", 3, |cx, &[pattern, text, count, ..]| {
        let regex = regex(cx, pattern)?;
        Some(cx.heap.strings(regex.find_iter(text.as_str()?).take(limit(count)?).map(|found| found.as_str())))
    }),
    pure("regex.find_all_string_submatch_n", 3, |cx, &[pattern, text, count, ..]| {
        let regex = regex(cx, pattern)?;
        let groups =
            |found: Captures| cx.heap.strings(found.iter().map(|group| group.map_or("", |group| group.as_str())));
        let all: Vec<_> = regex.captures_iter(text.as_str()?).take(limit(count)?).map(groups).collect();
        cx.array(all)
    }),
    pure("regex.template_match", 4, template_match),
    pure("regex.globs_match", 2, |_, [left, right, ..]| truth(glob_overlap::overlap(left.as_str()?, right.as_str()?)?)),
    pure("glob.match", 3, glob_match),
    pure("glob.quote_meta", 1, |cx, [text, ..]| {
        let escape = |c| "*?\\[]{}".contains(c).then_some('\\').into_iter().chain([c]);
        cx.string(text.as_str()?.chars().flat_map(escape).collect::<String>())
    }),
];

/// Regexes by their pattern, then globs by their delimiters and pattern.
#[derive(Default)]
pub(super) struct Cache([HashMap<Box<str>, Compiled, foldhash::fast::FixedState>; 2]);

#[derive(Clone)]
enum Compiled {
    Usable(Rc<Regex>),
    Malformed,
    TooLarge,
}

impl Compiled {
    fn usable(self, cx: &mut Context) -> Option<Rc<Regex>> {
        match self {
            Self::Usable(regex) => Some(regex),
            Self::Malformed => None,
            Self::TooLarge => {
                cx.fail(None, format!("a pattern compiles to more than the limit of {} MiB", MAX_COMPILED_BYTES >> 20));
                None
            }
        }
    }
}

fn compiled(cx: &mut Context, is_glob: bool, key: &str, translate: impl FnOnce() -> Option<String>) -> Compiled {
    let cache = &mut cx.regexes.0[usize::from(is_glob)];
    if let Some(known) = cache.get(key) {
        return known.clone();
    }
    let build =
        |text: String| RegexBuilder::new(&text).size_limit(MAX_COMPILED_BYTES).dfa_size_limit(MAX_DFA_BYTES).build();
    let regex = match translate().map(build) {
        Some(Ok(regex)) => Compiled::Usable(Rc::new(regex)),
        Some(Err(regex::Error::CompiledTooBig(_))) => Compiled::TooLarge,
        _ => Compiled::Malformed,
    };
    if cache.len() >= CACHED_PATTERNS {
        // Dropping every other one, in the table's arbitrary order, also serves a cycle of more patterns than fit.
        let mut keep = false;
        cache.retain(|_, _| {
            keep = !keep;
            keep
        });
    }
    cache.insert(key.into(), regex.clone());
    regex
}

fn regex(cx: &mut Context, pattern: Value) -> Option<Rc<Regex>> {
    let pattern = pattern.as_str()?;
    compiled(cx, false, pattern, || translate(pattern).ok()).usable(cx)
}

/// None if the pattern is malformed.
#[inline]
pub(super) fn matches(cx: &mut Context, pattern: &str, text: &str) -> Option<bool> {
    match compiled(cx, false, pattern, || translate(pattern).ok()) {
        // A repeated Unicode class, as in `\p{L}{1,253}`, is far smaller in the slower matcher, which reads characters.
        Compiled::TooLarge if let Ok(regex) = unicode::compile(pattern) => Some(regex.is_match(text)),
        other => Some(other.usable(cx)?.is_match(text)),
    }
}

fn is_match(cx: &mut Context, &[pattern, text, ..]: &Arguments) -> Option<Value> {
    let text = text.as_str()?;
    truth(matches(cx, pattern.as_str()?, text)?)
}

/// A negative count means all.
fn limit(count: Value) -> Option<usize> {
    count.as_i64().map(|count| usize::try_from(count).unwrap_or(usize::MAX))
}

/// As in Go, an empty match at either end gives no empty piece.
fn split(cx: &mut Context, &[pattern, text, ..]: &Arguments) -> Option<Value> {
    let regex = regex(cx, pattern)?;
    let text = text.as_str()?;
    if text.is_empty() && pattern.as_str() != Some("") {
        return Some(cx.heap.strings([""]));
    }
    let mut pieces = Vec::new();
    let mut start = 0;
    let mut end = 0;
    for found in regex.find_iter(text) {
        end = found.start();
        if found.end() != 0 {
            pieces.push(&text[start..end]);
        }
        start = found.end();
    }
    if end != text.len() {
        pieces.push(&text[start..]);
    }
    Some(cx.heap.strings(pieces))
}

/// Fills in `$1`, `$name` and `${name}`.
fn expand(mut template: &str, found: &Captures) -> String {
    let mut out = String::new();
    while let Some((before, after)) = template.split_once('$') {
        out.push_str(before);
        let inner = after.strip_prefix('{').unwrap_or(after);
        let (name, rest) =
            inner.split_at(inner.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(inner.len()));
        match if after.starts_with('{') { rest.strip_prefix('}') } else { Some(rest) }.filter(|_| !name.is_empty()) {
            Some(rest) => {
                let index = name.parse().ok().filter(|_| name == "0" || !name.starts_with('0'));
                let group = index.map_or_else(|| found.name(&group_name(name)), |index| found.get(index));
                out.extend(group.map(|group| group.as_str()));
                template = rest;
            }
            None => {
                out.push('$');
                template = after.strip_prefix('$').unwrap_or(after);
            }
        }
    }
    out + template
}

/// The template is literal but for the regular expressions between its delimiters.
fn template_match(cx: &mut Context, &[template, text, open, close]: &Arguments) -> Option<Value> {
    let [open, close] = [open, close].map(|value| value.as_str().filter(|text| text.len() == 1)?.chars().next());
    let open = open?;
    let close = close?;
    let mut pattern = String::from("^");
    let mut depth = 0u32;
    for c in template.as_str()?.chars() {
        let before = depth;
        depth = if c == open { depth + 1 } else { depth.checked_sub(u32::from(c == close))? };
        match (before, depth) {
            (0, 0) => write_literal(&mut pattern, c),
            (0, _) => pattern.push('('),
            (_, 0) => pattern.push(')'),
            _ => pattern.push(c),
        }
    }
    let pattern = cx.string(pattern + "$").filter(|_| depth == 0)?;
    is_match(cx, &[pattern, text, Value::NULL, Value::NULL])
}

fn single_character(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| text.chars().count() == 1)
}

fn glob_match(cx: &mut Context, &[pattern, delimiters, text, ..]: &Arguments) -> Option<Value> {
    let (pattern, text) = (pattern.as_str()?, text.as_str()?);
    let delimiters = match delimiters.as_array() {
        Some([]) => ".".to_owned(),
        Some(items) => items.iter().map(single_character).collect::<Option<_>>()?,
        None => (delimiters == Value::NULL).then(String::new)?,
    };
    let key = [delimiters.len().to_string().as_str(), ":", &delimiters, pattern].concat();
    truth(compiled(cx, true, &key, || glob::translate(pattern, &delimiters)).usable(cx)?.is_match(text))
}
