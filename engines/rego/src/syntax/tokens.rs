//! Splits source text just far enough for the pre-pass, and expands template strings into calls.

use std::borrow::Cow;

use super::{MAX_NESTING, PART, TEMPLATE};
use crate::{
    error::{Place, Refusal},
    value::text::write_json_string,
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Word,
    /// A number or a string.
    Scalar,
    Symbol,
}

/// What separates a token from the one before.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Gap {
    None,
    Space,
    Line,
}

#[derive(Clone)]
pub(super) struct Token<'a> {
    pub(super) kind: Kind,
    pub(super) text: Cow<'a, str>,
    pub(super) gap: Gap,
    pub(super) offset: u32,
}

pub(super) fn split(text: &str, file: u32) -> Result<Vec<Token<'_>>, Refusal> {
    let mut scanner = Scanner { text, at: 0, file, tokens: Vec::new() };
    scanner.code(0)?;
    Ok(scanner.tokens)
}

struct Scanner<'a> {
    text: &'a str,
    at: usize,
    file: u32,
    tokens: Vec<Token<'a>>,
}

impl<'a> Scanner<'a> {
    fn refuse<T>(&self, offset: usize, message: impl Into<String>) -> Result<T, Refusal> {
        Place { file: self.file, offset: offset as u32 }.refuse(message)
    }

    fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    fn push(&mut self, kind: Kind, text: impl Into<Cow<'a, str>>, gap: Gap, offset: usize) {
        self.tokens.push(Token { kind, text: text.into(), gap, offset: offset as u32 });
    }

    fn skip_blanks(&mut self) -> Gap {
        let start = self.at;
        loop {
            self.at = self.text.len() - self.rest().trim_start_matches([' ', '\t', '\r', '\n']).len();
            if !self.rest().starts_with('#') {
                break;
            }
            self.at += self.rest().find('\n').unwrap_or(self.rest().len());
        }
        match &self.text[start..self.at] {
            "" => Gap::None,
            blanks if blanks.contains('\n') => Gap::Line,
            _ => Gap::Space,
        }
    }

    /// Reads to the end of the text or, inside `templates` template strings, to the brace that ends an expression.
    fn code(&mut self, templates: usize) -> Result<(), Refusal> {
        let mut braces = 0usize;
        loop {
            let gap = self.skip_blanks();
            let start = self.at;
            let rest = self.rest();
            let span = |keep: fn(char) -> bool| rest.find(|c| !keep(c)).unwrap_or(rest.len());
            let (kind, length) = match rest.as_bytes() {
                [] => return Ok(()),
                [b'}', ..] if braces == 0 && templates > 0 => return Ok(()),
                [b'$', b'"' | b'`', ..] => {
                    self.template(gap, templates + 1)?;
                    continue;
                }
                [b'`', ..] => {
                    let Some((raw, _)) = rest[1..].split_once('`') else {
                        return self.refuse(start, "this string has no closing backtick");
                    };
                    self.at += raw.len() + 2;
                    self.push(Kind::Scalar, quoted(raw), gap, start);
                    continue;
                }
                [b'"', ..] => match string_length(rest) {
                    Some(length) => (Kind::Scalar, length),
                    None => return self.refuse(start, "this string has no closing quote"),
                },
                [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => (Kind::Scalar, number_length(rest)),
                [b'a'..=b'z' | b'A'..=b'Z' | b'_', ..] => (Kind::Word, span(|c| c.is_ascii_alphanumeric() || c == '_')),
                [b':' | b'=' | b'!' | b'<' | b'>', b'=', ..] => (Kind::Symbol, 2),
                [byte, ..] if b"{}[]()+-*/%,;.&|:<>=".contains(byte) => (Kind::Symbol, 1),
                _ => {
                    return self
                        .refuse(start, format!("unexpected character {:?}", rest.chars().next().unwrap_or(' ')));
                }
            };
            match &rest[..length] {
                "{" => braces += 1,
                "}" => braces = braces.saturating_sub(1),
                _ => {}
            }
            self.at += length;
            // The lexer proper holds numbers and strings to JSON's grammar, which is stricter than Rego's.
            let text = match &rest[..length] {
                text if kind == Kind::Scalar && text.starts_with('.') => format!("0{text}").into(),
                text if text.contains('\t') => text.replace('\t', "\\t").into(),
                text => Cow::from(text),
            };
            self.push(kind, text, gap, start);
        }
    }

    /// `$"a{x}"` becomes `TEMPLATE("a", {PART | PART := x}, "")`: a set holds whatever values the expression has.
    fn template(&mut self, gap: Gap, templates: usize) -> Result<(), Refusal> {
        let start = self.at;
        if templates > MAX_NESTING {
            return self.refuse(start, super::too_deep());
        }
        let raw = self.rest().starts_with("$`");
        self.at += 2;
        self.push(Kind::Word, TEMPLATE, gap, start);
        self.push(Kind::Symbol, "(", Gap::None, start);
        loop {
            let offset = self.at;
            let mut piece = String::new();
            let mut chars = self.rest().chars();
            let end = loop {
                match chars.next() {
                    Some('\\') if chars.as_str().starts_with('{') => piece.extend(chars.next()),
                    Some('\\') if !raw => piece.extend(['\\'].into_iter().chain(chars.next())),
                    Some(c) if c == '{' || c == if raw { '`' } else { '"' } => break c,
                    Some(c) if raw || c != '\n' => piece.push(c),
                    _ => return self.refuse(start, "this template string is not closed"),
                }
            };
            self.at = self.text.len() - chars.as_str().len();
            self.push(Kind::Scalar, if raw { quoted(&piece) } else { format!("\"{piece}\"") }, Gap::None, offset);
            if end != '{' {
                self.push(Kind::Symbol, ")", Gap::None, self.at - 1);
                return Ok(());
            }
            for text in [",", "{", PART, "|", PART, ":="] {
                self.push(if text == PART { Kind::Word } else { Kind::Symbol }, text, Gap::Space, self.at - 1);
            }
            self.code(templates)?;
            if self.rest().is_empty() {
                return self.refuse(start, "this template string is not closed");
            }
            self.push(Kind::Symbol, "}", Gap::None, self.at);
            self.push(Kind::Symbol, ",", Gap::None, self.at);
            self.at += 1;
        }
    }
}

fn quoted(text: &str) -> String {
    let mut out = String::new();
    write_json_string(&mut out, text);
    out
}

fn string_length(text: &str) -> Option<usize> {
    let mut at = 1;
    loop {
        match text.as_bytes().get(at)? {
            b'"' => return Some(at + 1),
            b'\n' => return None,
            b'\\' => at += 2,
            _ => at += 1,
        }
    }
}

/// Takes in any letters that follow, for the lexer proper to refuse.
fn number_length(text: &str) -> usize {
    let bytes = text.as_bytes();
    let belongs = |at: usize| match bytes[at] {
        b'+' | b'-' => matches!(bytes[at - 1], b'e' | b'E'),
        byte => byte.is_ascii_alphanumeric() || byte == b'.',
    };
    (1..bytes.len()).find(|&at| !belongs(at)).unwrap_or(bytes.len())
}
