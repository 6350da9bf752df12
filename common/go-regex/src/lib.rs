//! Go's regular expression syntax (RE2), rewritten for the crates `regex` and `regex-lite`.
//!
//! They look alike, but differ in what `\d`, `\w`, `\s` and `\b` match, in what is literal, and in what is an error.
//! The time taken is linear in the pattern.

use std::{collections::BTreeSet, fmt::Write};

const MAX_REPEAT: u32 = 1000;
const POSIX_CLASSES: &str = "alnum alpha ascii blank cntrl digit graph lower print punct space upper word xdigit";

/// Why Go would refuse a pattern. It does not quote the pattern, which may come from a Secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("a repetition has nothing to repeat")]
    Operand,
    #[error("a repetition's counts must be in order, and at most {MAX_REPEAT}")]
    Count,
    #[error("a group starts with a name or flags that Go's syntax does not have")]
    Group,
    #[error("an escape sequence is unknown or incomplete")]
    Escape,
    #[error("a character class is not closed, or holds an invalid range or name")]
    Class,
}

/// Some patterns that Go would refuse, such as those with unbalanced parentheses, are left for the crate to refuse.
pub fn translate(pattern: &str) -> Result<String, Error> {
    rewrite(pattern, false)
}

/// As [`translate`], and also takes what Python and the crates add, such as `\u00e9`, `(?x)` and counts past Go's limit.
/// `\s` takes in the vertical tab, as it does there.
pub fn translate_leniently(pattern: &str) -> Result<String, Error> {
    rewrite(pattern, true)
}

fn rewrite(pattern: &str, is_lenient: bool) -> Result<String, Error> {
    let after_last_name = pattern.rfind(":]").map_or(usize::MAX, |at| pattern.len() - at);
    let mut translator = Translator { rest: pattern, after_last_name, is_lenient, ..Translator::default() };
    // Whether there is something to repeat, and whether that is itself a repetition.
    let mut operand = false;
    let mut repeated = false;
    // Where the last operand ends. Go lets flags such as `(?i)` stand between it and its repetition.
    let mut operand_end = 0;
    while let Some(c) = translator.next() {
        let repetition = match c {
            // After flags it may come to stand behind another repetition, which it must not make lazy.
            '?' if operand_end < translator.out.len() => Some("{0,1}".to_owned()),
            '*' | '+' | '?' => Some(c.to_string()),
            '{' => translator.counts()?,
            _ => None,
        };
        if let Some(repetition) = repetition {
            if !is_lenient && (!operand || repeated) {
                return Err(Error::Operand);
            }
            let lazy = if translator.eat("?") { "?" } else { "" };
            translator.out.insert_str(operand_end, &[&repetition, lazy].concat());
            operand_end += repetition.len() + lazy.len();
            repeated = true;
            continue;
        }
        let written = translator.out.len();
        match c {
            '(' => translator.group().ok_or(Error::Group)?,
            '[' => translator.class().ok_or(Error::Class)?,
            '\\' => translator.escape().ok_or(Error::Escape)?,
            ')' | '|' | '.' | '^' | '$' => translator.out.push(c),
            _ => translator.bare(c),
        }
        // `\Q\E` and `(?)` stand for nothing.
        if c == '(' && translator.out.ends_with(')') {
            repeated &= translator.out.len() == written;
        } else if translator.out.len() > written {
            operand = !matches!(c, '(' | '|');
            repeated = false;
            operand_end = translator.out.len();
        }
    }
    Ok(translator.out)
}

/// Writes what matches `c` alone, in a class or outside one, in Go's syntax and the crates' alike.
pub fn write_literal(out: &mut String, c: char) {
    if c.is_ascii_alphanumeric() {
        out.push(c);
    } else {
        _ = write!(out, "\\x{{{:x}}}", u32::from(c));
    }
}

/// What a group that the pattern calls `name` is called in the translation. Only Go lets a name start with a digit.
pub fn group_name(name: &str) -> String {
    [if name.starts_with(|first: char| first.is_ascii_digit()) { "_." } else { "" }, name].concat()
}

#[derive(Default)]
struct Translator<'a> {
    rest: &'a str,
    out: String,
    names: BTreeSet<&'a str>,
    /// Bytes from the last `:]` to the end of the pattern.
    after_last_name: usize,
    is_lenient: bool,
    /// Whether the flag `x` has been seen.
    has_layout: bool,
}

impl<'a> Translator<'a> {
    fn next(&mut self) -> Option<char> {
        let mut chars = self.rest.chars();
        let c = chars.next();
        self.rest = chars.as_str();
        c
    }

    fn eat(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn until(&mut self, end: &str) -> Option<&'a str> {
        let (inside, rest) = self.rest.split_once(end)?;
        self.rest = rest;
        Some(inside)
    }

    /// Writes a character that had no backslash. The crate knows whether `(?x)` makes spaces and comments layout here.
    fn bare(&mut self, c: char) {
        if self.has_layout && c == '#' {
            let (comment, rest) = self.rest.split_at(self.rest.find('\n').unwrap_or(self.rest.len()));
            self.out.extend(["#", comment]);
            self.rest = rest;
        } else if self.has_layout && c.is_whitespace() {
            self.out.push(c);
        } else {
            write_literal(&mut self.out, c);
        }
    }

    /// After `{`: a counted repetition, or nothing if the brace is literal.
    fn counts(&mut self) -> Result<Option<String>, Error> {
        let length = self.rest.bytes().take_while(|byte| matches!(byte, b'0'..=b'9' | b',')).count();
        let (inside, rest) = self.rest.split_at(length);
        let is_count = |text: &str| {
            !text.is_empty() && !text.contains(',') && (self.is_lenient || text == "0" || !text.starts_with('0'))
        };
        let (least, most) = inside.split_once(',').filter(|(_, most)| !most.is_empty()).unwrap_or_else(|| {
            let least = inside.strip_suffix(',').unwrap_or(inside);
            (least, least)
        });
        if !rest.starts_with('}') || !is_count(least) || !is_count(most) {
            return Ok(None);
        }
        self.rest = &rest[1..];
        let [least, most] = [least, most].map(|count| count.parse().unwrap_or(u32::MAX));
        if least > most || (most > MAX_REPEAT && !self.is_lenient) {
            return Err(Error::Count);
        }
        Ok(Some(format!("{{{inside}}}")))
    }

    fn group(&mut self) -> Option<()> {
        if self.eat("?P<") || self.eat("?<") {
            let name = self.until(">")?;
            if name.is_empty() || !name.chars().all(|c| self.is_lenient || c.is_ascii_alphanumeric() || c == '_') {
                return None;
            }
            self.out.push('(');
            // Only Go lets a name repeat.
            if self.names.insert(name) {
                self.out.extend(["?P<", &group_name(name), ">"]);
            }
        } else if self.eat("?") {
            let length = self.rest.find([':', ')'])?;
            let (flags, rest) = self.rest.split_at(length + 1);
            if !self.is_lenient && !flags[..length].chars().all(|flag| "imsU-".contains(flag)) {
                return None;
            }
            self.has_layout |= flags.contains('x');
            if flags != ")" {
                self.out.extend(["(?", flags]);
            }
            self.rest = rest;
        } else {
            self.out.push('(');
        }
        Some(())
    }

    fn escape(&mut self) -> Option<()> {
        for (name, assertion) in [("A", "\\A"), ("z", "\\z"), ("b", "(?-u:\\b)"), ("B", "(?-u:\\B)")] {
            if self.eat(name) {
                self.out.push_str(assertion);
                return Some(());
            }
        }
        if self.eat("Q") {
            let quoted = self.until("\\E").unwrap_or_else(|| std::mem::take(&mut self.rest));
            quoted.chars().for_each(|c| write_literal(&mut self.out, c));
        } else if let Some(members) = self.named_class()? {
            self.out.extend(["[", &members, "]"]);
        } else {
            let c = self.escaped_character()?;
            write_literal(&mut self.out, c);
        }
        Some(())
    }

    /// After a backslash: the members of a class such as `\d` or `\p{Greek}`, if there is one. They hold no class in
    /// brackets, which `regex-lite` cannot nest.
    fn named_class(&mut self) -> Option<Option<String>> {
        let letter = self.rest.chars().next()?;
        if !"dswpDSWP".contains(letter) {
            return Some(None);
        }
        self.next();
        Some(Some(match letter {
            'd' => "[:digit:]".to_owned(),
            'D' => "[:^digit:]".to_owned(),
            'w' => "[:word:]".to_owned(),
            'W' => "[:^word:]".to_owned(),
            's' if self.is_lenient => "[:space:]".to_owned(),
            'S' if self.is_lenient => "[:^space:]".to_owned(),
            's' => r"\t\n\f\r\x20".to_owned(),
            'S' => r"[:^space:]\v".to_owned(),
            _ => {
                let name = if self.eat("{") { self.until("}")?.to_owned() } else { self.next()?.to_string() };
                let letter = if (letter == 'P') != name.starts_with('^') { 'P' } else { 'p' };
                let name = name.strip_prefix('^').unwrap_or(&name);
                // The crates pass over other characters, and take `KEY=VALUE`.
                if !self.is_lenient && !name.chars().all(|c| c.is_ascii_alphabetic() || " _-".contains(c)) {
                    return None;
                }
                // No text holds a surrogate, so the crates have no such class.
                if ["Cs", "Surrogate"].iter().any(|surrogates| name.eq_ignore_ascii_case(surrogates)) {
                    return Some(Some(if letter == 'p' { r"\P{Any}" } else { r"\p{Any}" }.to_owned()));
                }
                format!("\\{letter}{{{name}}}")
            }
        }))
    }

    fn escaped_character(&mut self) -> Option<char> {
        let number = |digits: &str, radix| {
            char::from_u32(u32::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?)
        };
        let octal = self.rest.bytes().take(3).take_while(|byte| matches!(byte, b'0'..=b'7')).count();
        let (digits, radix) = if octal > 1 || self.rest.starts_with('0') {
            (self.rest.split_at(octal).0, 8)
        } else if self.eat("x{") {
            return number(self.until("}")?, 16);
        } else if self.eat("x") {
            (self.rest.get(..2)?, 16)
        } else if self.is_lenient && (self.eat("u{") || self.eat("U{")) {
            return number(self.until("}")?, 16);
        } else if self.is_lenient && self.rest.starts_with(['u', 'U']) {
            let length = if self.next()? == 'u' { 4 } else { 8 };
            (self.rest.get(..length)?, 16)
        } else {
            return match self.next()? {
                c if c.is_ascii() && !c.is_ascii_alphanumeric() => Some(c),
                c => "a\x07f\x0cn\nr\rt\tv\x0b".chars().skip_while(|&name| name != c).nth(1),
            };
        };
        self.rest = &self.rest[digits.len()..];
        number(digits, radix)
    }

    fn class(&mut self) -> Option<()> {
        let opening = if self.eat("^") { "[^" } else { "[" };
        self.out.push_str(opening);
        let mut first = true;
        while std::mem::take(&mut first) || !self.eat("]") {
            if let Some(name) = self.posix_class()? {
                self.out.extend(["[:", name, ":]"]);
                continue;
            }
            let before = self.rest;
            if self.eat("\\")
                && let Some(members) = self.named_class()?
            {
                self.out.push_str(&members);
                continue;
            }
            self.rest = before;
            let low = self.class_member()?;
            if self.has_layout && low.is_whitespace() && !before.starts_with('\\') {
                self.out.push(low);
            } else {
                write_literal(&mut self.out, low);
            }
            if !self.rest.starts_with("-]") && self.eat("-") {
                let high = self.class_member().filter(|&high| high >= low)?;
                self.out.push('-');
                write_literal(&mut self.out, high);
            }
        }
        self.out.push(']');
        Some(())
    }

    /// The name in `[:name:]`, if that comes next.
    fn posix_class(&mut self) -> Option<Option<&'a str>> {
        let Some(after) = self.rest.strip_prefix("[:") else { return Some(None) };
        let plain = after.strip_prefix('^').unwrap_or(after);
        match POSIX_CLASSES.split(' ').find_map(|known| plain.strip_prefix(known)?.strip_prefix(":]")) {
            Some(rest) => {
                self.rest = rest;
                Some(after.get(..after.len() - rest.len() - 2))
            }
            // Go takes all up to any later `:]` for a name.
            None => (self.is_lenient || after.len() < self.after_last_name).then_some(None),
        }
    }

    fn class_member(&mut self) -> Option<char> {
        if self.eat("\\") { self.escaped_character() } else { self.next() }
    }
}
