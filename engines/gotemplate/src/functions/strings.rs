//! Strings, paths and regular expressions.

use witgate_engine_kit::{go, regex::compile};

use super::count;
use crate::value::{MapKind, Value};

functions! {
    "toString" => |value: &Value| value.to_string();
    "toStrings" => |list: &Value| Value::from_iter(to_strings(list));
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
    "hello" => | | "Hello!";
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

    "base" "osBase" => |path: &str| base(path);
    "dir" "osDir" => |path: &str| clean(&path[..path.rfind('/').map_or(0, |at| at + 1)]);
    "clean" "osClean" => |path: &str| clean(path);
    "ext" "osExt" => |path: &str| path.rfind(['.', '/']).map(|at| &path[at..]).filter(|rest| rest.starts_with('.')).unwrap_or("");
    "isAbs" "osIsAbs" => |path: &str| path.starts_with('/');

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
    let mut out = String::new();
    go::write_quoted(&mut out, text, false);
    out
}

/// Each byte of a broken character becomes the replacement character, as it would in Go's JSON.
pub(super) fn from_bytes(bytes: &[u8]) -> String {
    let chunks = bytes.utf8_chunks();
    chunks.flat_map(|chunk| chunk.valid().chars().chain(chunk.invalid().iter().map(|_| '\u{fffd}'))).collect()
}

/// Go counts bytes.
pub(super) fn bytes(text: &str, start: i64, end: i64) -> Result<String, &'static str> {
    let [start, end] = [start, end.min(text.len() as i64)].map(|at| usize::try_from(at).unwrap_or(usize::MAX));
    Ok(from_bytes(text.as_bytes().get(start..end).ok_or("index out of range")?))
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
    let mut parts = Vec::new();
    let mut start = 0;
    let regex = compile(pattern)?;
    let separators = regex.find_iter(text).filter(|found| found.end() > 0 && found.start() < text.len());
    for separator in separators.take(at_most(most).saturating_sub(1)) {
        parts.push(&text[start..separator.start()]);
        start = separator.end();
    }
    if most != 0 {
        parts.push(&text[start..]);
    }
    Ok(Value::from_iter(parts))
}

fn base(path: &str) -> &str {
    path.rsplit('/').find(|part| !part.is_empty()).unwrap_or(if path.is_empty() { "." } else { "/" })
}

fn clean(path: &str) -> String {
    let is_absolute = path.starts_with('/');
    let mut parts = Vec::new();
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
