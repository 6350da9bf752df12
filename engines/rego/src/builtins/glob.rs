//! OPA's glob syntax, rewritten for the `regex` crate.

use std::str::Chars;

use witgate_go_regex::write_literal;

/// `None` if the pattern is malformed.
pub(super) fn translate(pattern: &str, delimiters: &str) -> Option<String> {
    let mut any = String::from(if delimiters.is_empty() { "." } else { "[^" });
    delimiters.chars().for_each(|c| write_literal(&mut any, c));
    any.extend((!delimiters.is_empty()).then_some(']'));

    let (mut out, mut chars, mut open) = (String::from("(?s)^(?:"), pattern.chars(), 0);
    while let Some(c) = chars.next() {
        match c {
            '*' if chars.as_str().starts_with('*') => out.extend(chars.next().map(|_| ".*")),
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
            '\\' => chars.next().into_iter().for_each(|c| write_literal(&mut out, c)),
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
        (!chars.as_str().starts_with(']')).then_some(())?;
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
