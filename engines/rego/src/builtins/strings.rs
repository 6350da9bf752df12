//! Strings. Positions and lengths count characters.
//!
//! Most of these builtins are hot. Also, regorus finds an empty string with `indexof`, makes `ß` two
//! letters with `upper`, and replaces text twice with `strings.replace_n`.

use super::{Arguments, Builtin, Context, format, pure, truth};
use crate::value::{Value, text::write_bare};

pub(super) const BUILTINS: &[Builtin] = &[
    pure("sprintf", 2, |cx, [layout, values, ..]| {
        cx.written(|out| format::sprintf(out, layout.as_str()?, values.as_array()?))
    }),
    pure("internal.template_string", 1, template),
    pure("startswith", 2, |_, [a, b, ..]| truth(a.as_str()?.starts_with(b.as_str()?))),
    pure("endswith", 2, |_, [a, b, ..]| truth(a.as_str()?.ends_with(b.as_str()?))),
    pure("contains", 2, |_, [a, b, ..]| truth(find(a.as_str()?, b.as_str()?).is_some())),
    pure("concat", 2, |cx, [gap, items, ..]| {
        let gap = gap.as_str()?;
        let items = items.as_items()?;
        cx.written(|out| {
            items.iter().enumerate().try_for_each(|(index, item)| {
                item.as_str().map(|item| out.extend([if index > 0 { gap } else { "" }, item]))
            })
        })
    }),
    pure("split", 2, split),
    pure("replace", 3, replace),
    pure("lower", 1, |cx, &[a, ..]| change_case(cx, a, |c| if c == 'İ' { Some('i') } else { only(c.to_lowercase()) })),
    pure("upper", 1, |cx, &[a, ..]| change_case(cx, a, |c| only(c.to_uppercase()))),
    pure("trim", 2, |cx, args| part(cx, args, |text, set| text.trim_matches(|c| set.contains(c)))),
    pure("trim_prefix", 2, |cx, args| part(cx, args, |text, prefix| text.strip_prefix(prefix).unwrap_or(text))),
    pure("trim_suffix", 2, |cx, args| part(cx, args, |text, suffix| text.strip_suffix(suffix).unwrap_or(text))),
    pure("substring", 3, |cx, [text, start, length, ..]| {
        let start = u64::try_from(start.as_i64()?).ok()?;
        let length = length.as_i64()?;
        let rest = split_after(text.as_str()?, start).1;
        cx.string(u64::try_from(length).map_or(rest, |length| split_after(rest, length).0))
    }),
    pure("indexof", 2, |_, [text, needle, ..]| {
        let text = text.as_str()?;
        let needle = needle.as_str().filter(|needle| !needle.is_empty())?;
        Value::small(find(text, needle).map_or(-1, |at| text[..at].chars().count() as i64))
    }),
    pure("indexof_n", 2, |cx, [text, needle, ..]| {
        let text = text.as_str()?;
        let needle = needle.as_str().filter(|needle| !needle.is_empty())?;
        let found = text.char_indices().enumerate().filter(|&(_, (at, _))| text[at..].starts_with(needle));
        cx.array(found.map(|(index, _)| Value::index(index)))
    }),
    pure("strings.any_prefix_match", 2, |_, args| any_match(args, |text, prefix| text.starts_with(prefix))),
    pure("strings.any_suffix_match", 2, |_, args| any_match(args, |text, suffix| text.ends_with(suffix))),
    pure("strings.replace_n", 2, replace_n),
];

/// Like `str::find`, without its cost of setting up a searcher when the text is short.
#[inline]
fn find(text: &str, needle: &str) -> Option<usize> {
    match needle.as_bytes() {
        [first, rest @ ..] if text.len() <= 256 => {
            let bytes = text.as_bytes();
            (0..bytes.len()).find(|&at| bytes[at] == *first && bytes[at + 1..].starts_with(rest))
        }
        _ => text.find(needle),
    }
}

/// The pieces between occurrences of a separator that is not empty.
fn pieces<'a>(text: &'a str, separator: &'a str) -> impl Iterator<Item = &'a str> {
    let mut rest = Some(text);
    std::iter::from_fn(move || {
        let text = rest?;
        let at = find(text, separator);
        rest = at.map(|at| &text[at + separator.len()..]);
        Some(&text[..at.unwrap_or(text.len())])
    })
}

fn split(cx: &mut Context, [text, separator, ..]: &Arguments) -> Option<Value> {
    let (text, separator) = (text.as_str()?, separator.as_str()?);
    if separator.is_empty() {
        return Some(cx.heap.strings(text.split_inclusive(|_| true)));
    }
    cx.items.clear();
    cx.items.extend(pieces(text, separator).map(|piece| cx.heap.string(piece)));
    Some(cx.heap.array(&cx.items))
}

fn replace(cx: &mut Context, [text, old, new, ..]: &Arguments) -> Option<Value> {
    let (text, old, new) = (text.as_str()?, old.as_str()?, new.as_str()?);
    if old.is_empty() {
        return cx.string(text.replace(old, new));
    }
    cx.written(|out| {
        pieces(text, old).enumerate().for_each(|(index, piece)| out.extend([if index > 0 { new } else { "" }, piece]));
        Some(())
    })
}

/// At each position the first of the sorted patterns that matches wins, as in Go's `strings.Replacer`.
fn replace_n(cx: &mut Context, [patterns, text, ..]: &Arguments) -> Option<Value> {
    let pairs = patterns.as_object()?.iter().map(|[old, new]| old.as_str().zip(new.as_str()));
    let patterns = pairs.collect::<Option<Vec<_>>>()?;
    let mut rest = text.as_str()?;
    let mut out = String::new();
    let mut after_empty = false;
    loop {
        let found = patterns.iter().find(|(old, _)| rest.starts_with(old) && !(after_empty && old.is_empty()));
        after_empty = found.is_some_and(|(old, _)| old.is_empty());
        let (consumed, produced) = match (found, split_after(rest, 1).0) {
            (Some(&(old, new)), _) => (old, new),
            (None, "") => return cx.string(out),
            (None, first) => (first, first),
        };
        out.push_str(produced);
        rest = &rest[consumed.len()..];
    }
}

fn split_after(text: &str, characters: u64) -> (&str, &str) {
    if let Some(head) =
        usize::try_from(characters).ok().and_then(|count| text.get(..count)).filter(|head| head.is_ascii())
    {
        return text.split_at(head.len());
    }
    let at = usize::try_from(characters).ok().and_then(|count| text.char_indices().nth(count));
    text.split_at(at.map_or(text.len(), |(at, _)| at))
}

#[inline(always)]
fn part(
    cx: &mut Context,
    &[whole, other, ..]: &Arguments,
    cut: impl for<'a> Fn(&'a str, &str) -> &'a str,
) -> Option<Value> {
    let text = whole.as_str()?;
    let part = cut(text, other.as_str()?);
    if part.len() == text.len() { Some(whole) } else { cx.string(part) }
}

fn only(mut mapped: impl ExactSizeIterator<Item = char>) -> Option<char> {
    if mapped.len() == 1 { mapped.next() } else { None }
}

/// Go maps each character to one character, so `ß` stays.
#[inline(always)]
fn change_case(cx: &mut Context, text: Value, change: impl Fn(char) -> Option<char>) -> Option<Value> {
    cx.written(|out| text.as_str().map(|text| out.extend(text.chars().map(|c| change(c).unwrap_or(c)))))
}

#[inline(always)]
fn any_match([texts, affixes, ..]: &Arguments, matches: impl Fn(&str, &str) -> bool) -> Option<Value> {
    let [texts, affixes] = [texts, affixes].map(|value| value.as_items().unwrap_or(std::slice::from_ref(value)));
    let mut found = false;
    affixes.iter().try_for_each(|affix| affix.as_str().map(drop))?;
    for text in texts {
        let text = text.as_str()?;
        found = found || affixes.iter().filter_map(|affix| affix.as_str()).any(|affix| matches(text, affix));
    }
    truth(found)
}

/// Text alternates with sets, each of which holds the values of one expression.
fn template(cx: &mut Context, [parts, ..]: &Arguments) -> Option<Value> {
    let mut out = String::new();
    for &part in parts.as_array()? {
        match part.as_set() {
            None => write_bare(&mut out, part),
            Some([]) => out.push_str("<undefined>"),
            Some(&[value]) => write_bare(&mut out, value),
            Some(_) => return cx.fail(None, "eval_conflict_error: template-strings must not produce multiple outputs"),
        }
    }
    cx.string(out)
}
