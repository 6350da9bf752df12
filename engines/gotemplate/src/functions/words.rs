//! The case of letters, and lines of words.

use super::strings::{bytes, from_bytes};

functions! {
    "upper" => |text: &str| String::from_iter(text.chars().map(upper));
    "lower" => |text: &str| String::from_iter(text.chars().map(lower));
    "title" => |text: &str| at_word_starts(text, is_separator, title);
    "untitle" => |text: &str| at_word_starts(text, char::is_whitespace, lower);
    "swapcase" => |text: &str| swap_case(text);
    "camelcase" => |text: &str| camel_case(text);
    "snakecase" => |text: &str| join_words(text, '_');
    "kebabcase" => |text: &str| join_words(text, '-');
    "wrap" => |width: i64, text: &str| wrap(width, "\n", false, text);
    "wrapWith" => |width: i64, end: &str, text: &str| wrap(width, if end.is_empty() { "\n" } else { end }, true, text);
    "abbrev" => |width: i64, text: &str| abbreviate(0, width, text)?;
    "abbrevboth" => |offset: i64, width: i64, text: &str| abbreviate(offset, width, text)?;
}

fn shifted(c: char, by: i32) -> char {
    char::from_u32(u32::from(c).wrapping_add_signed(by)).unwrap_or(c)
}

/// Go maps one letter to one letter, so `ß` stays.
fn upper(c: char) -> char {
    let mut letters = c.to_uppercase();
    match c {
        'ᾀ'..='ᾇ' | 'ᾐ'..='ᾗ' | 'ᾠ'..='ᾧ' => shifted(c, 8),
        'ᾳ' | 'ῃ' | 'ῳ' => shifted(c, 9),
        _ if letters.len() == 1 => letters.next().unwrap_or(c),
        _ => c,
    }
}

fn lower(c: char) -> char {
    c.to_lowercase().next().unwrap_or(c)
}

/// Digraphs have a form for the start of a word, and Georgian has no capital there.
fn title(c: char) -> char {
    match upper(c) {
        digraph @ ('Ǆ' | 'Ǉ' | 'Ǌ' | 'Ǳ') => shifted(digraph, 1),
        '\u{1c90}'..='\u{1cbf}' => c,
        capital => capital,
    }
}

/// Roman numerals, enclosed letters and one accent have a case, but Go does not count them as letters.
fn is_symbol(c: char) -> bool {
    matches!(c, '\u{345}' | 'Ⅰ'..='ⅿ' | 'Ⓐ'..='ⓩ' | '\u{1f130}'..='\u{1f189}')
}

fn is_connector(c: char) -> bool {
    c.is_whitespace() || "-_".contains(c)
}

fn is_separator(c: char) -> bool {
    if c.is_ascii() { !c.is_ascii_alphanumeric() && c != '_' } else { c.is_whitespace() }
}

/// Each character, after the one before it.
fn pairs(text: &str) -> impl Iterator<Item = (char, char)> {
    std::iter::once(' ').chain(text.chars()).zip(text.chars())
}

fn at_word_starts(text: &str, separates: fn(char) -> bool, case: fn(char) -> char) -> String {
    pairs(text).map(|(previous, c)| if separates(previous) { case(c) } else { c }).collect()
}

fn swap_case(text: &str) -> String {
    let swap = |(previous, c): (char, char)| match c {
        _ if is_symbol(c) => c,
        _ if !c.is_lowercase() => lower(c),
        _ if previous.is_whitespace() => title(c),
        _ => upper(c),
    };
    pairs(text).map(swap).collect()
}

/// One connector goes from between two words, and a word's opening run of capitals keeps only its first.
fn camel_case(text: &str) -> String {
    let words = text.trim_start_matches(is_connector);
    let mut out = text[..text.len() - words.len()].to_owned();
    if words.is_empty() {
        // sprig repeats the last character of a text that has no word.
        out.extend(text.chars().last());
    }
    let mut in_capitals = false;
    for (at, (previous, c)) in pairs(words).enumerate() {
        let starts_word = is_connector(previous) && !is_connector(c);
        in_capitals = (in_capitals || starts_word) && c.is_uppercase() && !is_symbol(c);
        if starts_word && at > 0 {
            out.pop();
        }
        out.push(match c {
            _ if starts_word => upper(c),
            _ if in_capitals => lower(c),
            _ => c,
        });
    }
    out
}

/// A word starts at a capital, and at digits that lead into small letters, as in `http_2xx`.
fn join_words(text: &str, connector: char) -> String {
    let letters: Vec<char> = text.chars().collect();
    let mut out = String::new();
    let mut word_has_digits = false;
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
        if starts_word {
            out.push(connector);
        }
        out.push(if is_connector(*c) { connector } else { lower(*c) });
    }
    out
}

/// Breaks at spaces only, and counts bytes.
fn wrap(width: i64, line_end: &str, breaks_words: bool, text: &str) -> String {
    let width = usize::try_from(width.max(1)).unwrap_or(usize::MAX);
    let is_space = |byte: &u8| *byte == b' ';
    let mut out = Vec::new();
    let mut rest = text.as_bytes();
    while rest.len() > width {
        let (length, skipped) = match rest[..=width].iter().rposition(is_space) {
            _ if rest[0] == b' ' => (0, 1),
            Some(space) => (space, 1),
            None if breaks_words => (width, 0),
            None => match rest.iter().position(is_space) {
                Some(space) => (space, 1),
                None => break,
            },
        };
        if length > 0 {
            out.extend(rest[..length].iter().chain(line_end.as_bytes()));
        }
        rest = &rest[length + skipped..];
    }
    out.extend(rest);
    from_bytes(&out)
}

/// At most `width` bytes, dots included, that show the byte at `offset`.
fn abbreviate(offset: i64, width: i64, text: &str) -> Result<String, &'static str> {
    let length = text.len() as i64;
    if length <= width || width < if offset > 0 { 7 } else { 4 } {
        return Ok(text.to_owned());
    }
    let last_start = length - (width - 3);
    Ok(match offset.min(last_start) {
        ..=4 => format!("{}...", bytes(text, 0, width - 3)?),
        start if start < last_start => format!("...{}...", bytes(text, start, start + width - 6)?),
        start => format!("...{}", bytes(text, start, length)?),
    })
}
