//! OPA's glob syntax, rewritten for the `regex` crate.

use std::str::Chars;

use witgate_go_regex::write_literal;

/// `None` if the pattern is malformed.
pub(super) fn translate(pattern: &str, delimiters: &str) -> Option<String> {
    let mut any = String::from(if delimiters.is_empty() { "." } else { "[^" });
    delimiters.chars().for_each(|c| write_literal(&mut any, c));
    if !delimiters.is_empty() {
        any.push(']');
    }

    let mut out = String::from("(?s)^(?:");
    let mut chars = pattern.chars();
    let mut open = 0;
    while let Some(c) = chars.next() {
        match c {
            '*' if chars.as_str().starts_with('*') => {
                chars.next();
                out.push_str(".*");
            }
            '*' => out.extend([&any, "*"]),
            '?' => out.push_str(&any),
            '[' => class(&mut chars, &mut out)?,
            '{' => {
                open += 1;
                out.push_str("(?:");
            }
            ',' if open > 0 => out.push('|'),
            '}' if open > 0 => {
                open -= 1;
                out.push(')');
            }
            '\\' => {
                if let Some(escaped) = chars.next() {
                    write_literal(&mut out, escaped);
                }
            }
            _ => write_literal(&mut out, c),
        }
    }
    out.extend(std::iter::repeat_n(")", open).chain([")$"]));
    Some(out)
}

/// Either one range, as in `[!a-z]`, or a list of characters.
fn class(chars: &mut Chars, out: &mut String) -> Option<()> {
    let negated = chars.as_str().starts_with('!');
    out.push_str(if negated { chars.next().map(|_| "[^")? } else { "[" });
    let mut ahead = chars.clone();
    if let (Some(low), Some('-')) = (ahead.next().filter(|&low| low != ']'), ahead.next()) {
        let high = ahead.next().filter(|&high| high >= low && ahead.next() == Some(']'))?;
        write_literal(out, low);
        out.push('-');
        write_literal(out, high);
        *chars = ahead;
    } else {
        if chars.as_str().starts_with(']') {
            return None;
        }
        loop {
            match chars.next()? {
                ']' => break,
                '\\' => write_literal(out, chars.next()?),
                c => write_literal(out, c),
            }
        }
    }
    out.push(']');
    Some(())
}
