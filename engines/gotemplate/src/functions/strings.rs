//! Strings, paths and regular expressions.

use witgate_engine_kit::regex::compile;

use super::count;
use crate::value::{MapKind, Value};

functions! {
    "toString" => |value: &Value| value.to_string();
    "toStrings" => |list: &Value| Value::from_iter(to_strings(list));
    "upper" => |text: &str| recase(text, |c| c.to_uppercase());
    "lower" => |text: &str| recase(text, |c| c.to_lowercase());
    "title" => |text: &str| at_word_starts(text, is_separator, |c| c.to_uppercase());
    "untitle" => |text: &str| at_word_starts(text, char::is_whitespace, |c| c.to_lowercase());
    "snakecase" => |text: &str| join_words(text, '_');
    "kebabcase" => |text: &str| join_words(text, '-');
    "initials" => |text: &str| String::from_iter(text.split_whitespace().filter_map(|word| word.chars().next()));
    "nospace" => |text: &str| text.replace(char::is_whitespace, "");
    "trim" => |text: &str| text.trim();
    "trimAll" "trimall" => |set: &str, text: &str| text.trim_matches(|c| set.contains(c));
    "trimPrefix" => |prefix: &str, text: &str| text.strip_prefix(prefix).unwrap_or(text);
    "trimSuffix" => |suffix: &str, text: &str| text.strip_suffix(suffix).unwrap_or(text);
    "contains" => |part: &str, text: &str| text.contains(part);
    "hasPrefix" => |prefix: &str, text: &str| text.starts_with(prefix);
    "hasSuffix" => |suffix: &str, text: &str| text.ends_with(suffix);
    "replace" => |old: &str, new: &str, text: &str| text.replace(old, new);
    "repeat" => |times: i64, text: &str| count(times.saturating_mul(text.len() as i64)).and(count(times)).map(|times| text.repeat(times))?;
    "substr" => |start: i64, end: i64, text: &str| bytes(text, start.max(0), if end < 0 { i64::MAX } else { end })?;
    "trunc" => |length: i64, text: &str| if length < 0 { bytes(text, (text.len() as i64 + length).max(0), i64::MAX)? } else { bytes(text, 0, length)? };
    "abbrev" => |width: i64, text: &str| if width < 4 || text.len() as i64 <= width { text.to_owned() } else { bytes(text, 0, width - 3)? + "..." };
    "plural" => |one: &str, many: &str, number: i64| if number == 1 { one } else { many };
    "cat" => |values: Vec<&Value>| present(values).collect::<Vec<_>>().join(" ");
    "quote" => |values: Vec<&Value>| present(values).map(|text| quote(&text)).collect::<Vec<_>>().join(" ");
    "squote" => |values: Vec<&Value>| present(values).map(|text| format!("'{text}'")).collect::<Vec<_>>().join(" ");
    "indent" => |width: i64, text: &str| indent(width, text)?;
    "nindent" => |width: i64, text: &str| format!("\n{}", indent(width, text)?);
    "join" => |separator: &str, list: &Value| to_strings(list).join(separator);
    "splitList" => |separator: &str, text: &str| Value::from_iter(split(separator, -1, text));
    "split" => |separator: &str, text: &str| numbered(split(separator, -1, text));
    "splitn" => |separator: &str, most: i64, text: &str| numbered(split(separator, most, text));

    "base" => |path: &str| base(path);
    "dir" => |path: &str| clean(&path[..path.rfind('/').map_or(0, |at| at + 1)]);
    "clean" => |path: &str| clean(path);
    "ext" => |path: &str| path.rfind(['.', '/']).map(|at| &path[at..]).filter(|rest| rest.starts_with('.')).unwrap_or("");
    "isAbs" => |path: &str| path.starts_with('/');

    "regexMatch" "mustRegexMatch" => |pattern: &str, text: &str| compile(pattern)?.is_match(text);
    "regexFind" "mustRegexFind" => |pattern: &str, text: &str| compile(pattern)?.find(text).map_or("", |found| found.as_str());
    "regexFindAll" "mustRegexFindAll" => |pattern: &str, text: &str, most: i64|
        Value::from_iter(compile(pattern)?.find_iter(text).take(at_most(most)).map(|found| found.as_str()));
    "regexReplaceAll" "mustRegexReplaceAll" => |pattern: &str, text: &str, new: &str| &*compile(pattern)?.replace_all(text, new);
    "regexReplaceAllLiteral" "mustRegexReplaceAllLiteral" => |pattern: &str, text: &str, new: &str|
        &*compile(pattern)?.replace_all(text, new.replace('$', "$$"));
    "regexSplit" "mustRegexSplit" => |pattern: &str, text: &str, most: i64| regex_split(pattern, text, most)?;
    "regexQuoteMeta" => |text: &str| &*compile(r"[\\.+*?()|\[\]{}^$]")?.replace_all(text, r"\$0");
}

/// A list's items that are not nil, or any other value alone, as strings.
pub(super) fn to_strings(list: &Value) -> Vec<String> {
    match list {
        Value::List(items) => present(&**items).collect(),
        other => present([other]).collect(),
    }
}

fn present<'a>(values: impl IntoIterator<Item = &'a Value>) -> impl Iterator<Item = String> {
    values.into_iter().filter(|value| !matches!(value, Value::Nil)).map(Value::to_string)
}

/// Go's `%q`, whose escapes YAML shares.
fn quote(text: &str) -> String {
    // After a first character, Rust escapes the same characters as Go.
    let is_printable = |c: char| format!(" {c}").escape_debug().nth(1) == Some(c);
    let mut out = String::from('"');
    for c in text.chars() {
        match (c, u32::from(c)) {
            ('"' | '\\', _) => out.extend(['\\', c]),
            (_, code @ 7..=13) => out.extend(['\\', char::from(b"abtnvfr"[code as usize - 7])]),
            (' '..='~', _) => out.push(c),
            (_, code @ ..0x80) => out.push_str(&format!("\\x{code:02x}")),
            _ if is_printable(c) => out.push(c),
            (_, code @ ..0x10000) => out.push_str(&format!("\\u{code:04x}")),
            (_, code) => out.push_str(&format!("\\U{code:08x}")),
        }
    }
    out + "\""
}

/// Go maps one letter to one letter, so `ß` stays.
fn change_case<Letters: ExactSizeIterator<Item = char>>(c: char, case: fn(char) -> Letters) -> char {
    Some(case(c)).filter(|letters| letters.len() == 1).and_then(|mut letters| letters.next()).unwrap_or(c)
}

fn recase<Letters: ExactSizeIterator<Item = char>>(text: &str, case: fn(char) -> Letters) -> String {
    text.chars().map(|c| change_case(c, case)).collect()
}

fn at_word_starts<Letters: ExactSizeIterator<Item = char>>(
    text: &str,
    separates: fn(char) -> bool,
    case: fn(char) -> Letters,
) -> String {
    let previous = std::iter::once(' ').chain(text.chars());
    text.chars().zip(previous).map(|(c, previous)| if separates(previous) { change_case(c, case) } else { c }).collect()
}

fn is_separator(c: char) -> bool {
    if c.is_ascii() { !c.is_ascii_alphanumeric() && c != '_' } else { c.is_whitespace() }
}

/// A word starts at a capital, and at digits that lead into small letters, as in `http_2xx`.
fn join_words(text: &str, connector: char) -> String {
    let letters: Vec<char> = text.chars().collect();
    let (mut out, mut word_has_digits) = (String::new(), false);
    for (at, c) in letters.iter().enumerate() {
        let previous = at.checked_sub(1).map_or(' ', |before| letters[before]);
        let small_follows = |skipped: fn(&&char) -> bool| {
            letters[at + 1..].iter().find(|c| !skipped(c)).is_some_and(|c| c.is_lowercase())
        };
        let starts_word = previous.is_alphanumeric()
            && match c {
                _ if c.is_uppercase() => !previous.is_uppercase() || small_follows(|_| false),
                _ => c.is_numeric() && !word_has_digits && small_follows(|c| c.is_numeric()),
            };
        word_has_digits = c.is_numeric() || (word_has_digits && c.is_lowercase());
        out.extend(starts_word.then_some(connector));
        out.push(if c.is_whitespace() || "-_".contains(*c) { connector } else { change_case(*c, char::to_lowercase) });
    }
    out
}

/// Go counts bytes. Half a character becomes the replacement character, as it would in JSON.
fn bytes(text: &str, start: i64, end: i64) -> Result<String, &'static str> {
    let [start, end] = [start, end.min(text.len() as i64)].map(|at| usize::try_from(at).unwrap_or(usize::MAX));
    Ok(String::from_utf8_lossy(text.as_bytes().get(start..end).ok_or("index out of range")?).into_owned())
}

fn indent(width: i64, text: &str) -> Result<String, String> {
    let spaces = " ".repeat(count(width)?);
    Ok(format!("{spaces}{}", text.replace('\n', &format!("\n{spaces}"))))
}

/// A negative limit means none.
fn at_most(most: i64) -> usize {
    most.try_into().unwrap_or(usize::MAX)
}

fn split<'a>(separator: &str, most: i64, text: &'a str) -> Vec<&'a str> {
    if !separator.is_empty() {
        return text.splitn(at_most(most), separator).collect();
    }
    let starts: Vec<usize> = text.char_indices().map(|(at, _)| at).take(at_most(most)).collect();
    starts.iter().zip(starts.iter().skip(1).chain([&text.len()])).map(|(start, end)| &text[*start..*end]).collect()
}

fn numbered(parts: Vec<&str>) -> Value {
    Value::map(MapKind::Strings, parts.into_iter().enumerate().map(|(at, part)| (format!("_{at}"), part.into())))
}

/// An empty match at either end splits nothing off.
fn regex_split(pattern: &str, text: &str, most: i64) -> Result<Value, String> {
    let (mut parts, mut start) = (Vec::new(), 0);
    let regex = compile(pattern)?;
    let separators = regex.find_iter(text).filter(|found| found.end() > 0 && found.start() < text.len());
    for separator in separators.take(at_most(most).saturating_sub(1)) {
        parts.push(&text[start..separator.start()]);
        start = separator.end();
    }
    Ok(parts.into_iter().chain((most != 0).then(|| &text[start..])).collect())
}

fn base(path: &str) -> &str {
    path.rsplit('/').find(|part| !part.is_empty()).unwrap_or(if path.is_empty() { "." } else { "/" })
}

fn clean(path: &str) -> String {
    let (is_absolute, mut parts) = (path.starts_with('/'), Vec::new());
    for part in path.split('/').filter(|part| !matches!(*part, "" | ".")) {
        match (part, parts.last()) {
            ("..", None) if is_absolute => {}
            ("..", Some(last)) if *last != ".." => _ = parts.pop(),
            _ => parts.push(part),
        }
    }
    match (is_absolute, parts.join("/")) {
        (true, path) => format!("/{path}"),
        (false, path) if path.is_empty() => ".".to_owned(),
        (false, path) => path,
    }
}
