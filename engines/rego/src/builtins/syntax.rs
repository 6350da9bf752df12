//! Go's regular expression syntax (RE2), rewritten for the `regex` crate.
//!
//! The two look alike but differ in what `\d`, `\w`, `\s` and `\b` match, in what is literal, and in what is an error.

use std::fmt::Write;

const MAX_REPEAT: u32 = 1000;

/// `None` if Go would refuse the pattern. Some that it would refuse are left for the `regex` crate to refuse.
pub(super) fn translate(pattern: &str) -> Option<String> {
    let mut translator = Translator { rest: pattern, out: String::new() };
    // Whether there is something to repeat, and whether that is itself a repetition.
    let (mut operand, mut repeated) = (false, false);
    while let Some(c) = translator.next() {
        let repetition = match c {
            '*' | '+' | '?' => Some(c.to_string()),
            '{' => translator.counts()?,
            _ => None,
        };
        if let Some(repetition) = repetition {
            (operand && !repeated).then_some(())?;
            let lazy = if translator.eat("?") { "?" } else { "" };
            translator.out.extend([&repetition, lazy]);
            repeated = true;
            continue;
        }
        (operand, repeated) = (!matches!(c, '(' | '|'), false);
        match c {
            '(' => translator.group()?,
            '[' => translator.class()?,
            '\\' => translator.escape()?,
            ')' | '|' | '.' | '^' | '$' => translator.out.push(c),
            _ => write_literal(&mut translator.out, c),
        }
    }
    Some(translator.out)
}

pub(super) fn write_literal(out: &mut String, c: char) {
    if c.is_ascii_alphanumeric() {
        out.push(c);
    } else {
        _ = write!(out, "\\x{{{:x}}}", u32::from(c));
    }
}

struct Translator<'a> {
    rest: &'a str,
    out: String,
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

    /// After `{`: a counted repetition, or nothing if the brace is literal.
    fn counts(&mut self) -> Option<Option<String>> {
        let length = self.rest.bytes().take_while(|byte| matches!(byte, b'0'..=b'9' | b',')).count();
        let (inside, rest) = self.rest.split_at(length);
        let is_count = |text: &str| !text.is_empty() && !text.contains(',') && (text == "0" || !text.starts_with('0'));
        let (least, most) = inside.split_once(',').filter(|(_, most)| !most.is_empty()).unwrap_or_else(|| {
            let least = inside.strip_suffix(',').unwrap_or(inside);
            (least, least)
        });
        if !rest.starts_with('}') || !is_count(least) || !is_count(most) {
            return Some(None);
        }
        self.rest = &rest[1..];
        let (least, most) = (least.parse::<u32>().ok()?, most.parse().ok()?);
        (least <= most && most <= MAX_REPEAT).then(|| Some(format!("{{{inside}}}")))
    }

    fn group(&mut self) -> Option<()> {
        if self.eat("?P<") || self.eat("?<") {
            let name = self.until(">")?;
            (!name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')).then_some(())?;
            // Go allows names that the crate does not: those that start with a digit, and repeats.
            let opening = format!("(?P<{}>", group_name(name));
            self.out.push_str(if self.out.contains(&opening) { "(" } else { &opening });
        } else if self.eat("?") {
            let length = self.rest.find([':', ')'])?;
            let (flags, rest) = self.rest.split_at(length + 1);
            flags[..length].chars().all(|flag| "imsU-".contains(flag)).then_some(())?;
            self.out.extend(if flags == ")" { ["", ""] } else { ["(?", flags] });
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
        } else if !self.named_class()? {
            let c = self.escaped_character()?;
            write_literal(&mut self.out, c);
        }
        Some(())
    }

    /// After a backslash: writes a class such as `\d` or `\p{Greek}`, and says whether there was one.
    fn named_class(&mut self) -> Option<bool> {
        let letter = self.rest.chars().next()?;
        if !"dswpDSWP".contains(letter) {
            return Some(false);
        }
        self.next();
        let mut negated = letter.is_ascii_uppercase();
        let members = match letter.to_ascii_lowercase() {
            'd' => "0-9".to_owned(),
            's' => r"\t\n\f\r\x20".to_owned(),
            'w' => "0-9A-Za-z_".to_owned(),
            _ => {
                let name = if self.eat("{") { self.until("}")?.to_owned() } else { self.next()?.to_string() };
                negated ^= name.starts_with('^');
                format!("\\p{{{}}}", name.strip_prefix('^').unwrap_or(&name))
            }
        };
        self.out.extend([if negated { "[^" } else { "[" }, &members, "]"]);
        Some(true)
    }

    fn escaped_character(&mut self) -> Option<char> {
        let octal = self.rest.bytes().take(3).take_while(|byte| matches!(byte, b'0'..=b'7')).count();
        let (digits, radix) = if octal > 1 || self.rest.starts_with('0') {
            (self.rest.split_at(octal).0, 8)
        } else if self.eat("x{") {
            return char::from_u32(u32::from_str_radix(self.until("}")?, 16).ok()?);
        } else if self.eat("x") {
            (self.rest.get(..2)?, 16)
        } else {
            return match self.next()? {
                c if c.is_ascii() && !c.is_ascii_alphanumeric() => Some(c),
                c => "a\x07f\x0cn\nr\rt\tv\x0b".chars().skip_while(|&name| name != c).nth(1),
            };
        };
        self.rest = &self.rest[digits.len()..];
        char::from_u32(u32::from_str_radix(digits, radix).ok()?)
    }

    fn class(&mut self) -> Option<()> {
        let opening = if self.eat("^") { "[^" } else { "[" };
        self.out.push_str(opening);
        let mut first = true;
        while std::mem::take(&mut first) || !self.eat("]") {
            if self.rest.starts_with("[:") && self.rest[2..].contains(":]") {
                let name = &self.until(":]")?[2..];
                regex_knows(name.trim_start_matches('^')).then_some(())?;
                _ = write!(self.out, "[:{name}:]");
                continue;
            }
            let before = self.rest;
            if self.eat("\\") && self.named_class()? {
                continue;
            }
            self.rest = before;
            let low = self.class_member()?;
            write_literal(&mut self.out, low);
            if !self.rest.starts_with("-]") && self.eat("-") {
                let high = self.class_member().filter(|&high| high >= low)?;
                self.out.push('-');
                write_literal(&mut self.out, high);
            }
        }
        self.out.push(']');
        Some(())
    }

    fn class_member(&mut self) -> Option<char> {
        if self.eat("\\") { self.escaped_character() } else { self.next() }
    }
}

/// What a group that the pattern calls `name` is called in the translation.
pub(super) fn group_name(name: &str) -> String {
    format!("_{name}")
}

fn regex_knows(class: &str) -> bool {
    "alnum alpha ascii blank cntrl digit graph lower print punct space upper word xdigit"
        .split(' ')
        .any(|name| name == class)
}
