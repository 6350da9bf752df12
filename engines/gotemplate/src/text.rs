//! Strings that know which of their parts are data.

use std::{ops::Deref, rc::Rc};

/// Tokens are spelt in the first ten letters of Linear B, which no function escapes or changes in case.
const TOKEN_LETTERS: std::ops::RangeInclusive<char> = '\u{10000}'..='\u{10009}';
const TOKEN: &str = "\u{10000}";

#[derive(Clone, Debug)]
pub(crate) struct Text {
    text: Rc<str>,
    origin: Origin,
}

#[derive(Clone, Debug)]
enum Origin {
    /// Written in the template, or computed from nothing else.
    Template,
    Data,
    /// Partly from the template and partly data, with this outline.
    Mixed(Rc<str>),
}

impl Text {
    pub(crate) fn data(text: &str) -> Self {
        Self { text: text.into(), origin: Origin::Data }
    }

    pub(crate) fn literal(text: &str) -> Self {
        Self { text: text.into(), origin: Origin::Template }
    }

    pub(crate) fn with_outline(self, outline: &str) -> Self {
        Self { origin: Origin::Mixed(outline.into()), ..self }
    }

    pub(crate) fn is_literal(&self) -> bool {
        matches!(self.origin, Origin::Template)
    }

    /// The text with a token for each piece of data that is not empty.
    pub(crate) fn outline(&self) -> &str {
        match &self.origin {
            Origin::Data if !self.is_empty() => TOKEN,
            Origin::Mixed(outline) => outline,
            _ => self,
        }
    }

    /// Whether the text cannot change the YAML's structure, wherever it is printed. Most names cannot.
    pub(crate) fn is_harmless(&self) -> bool {
        let is_word = self.starts_with(|c: char| c.is_ascii_alphanumeric())
            && self.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
        is_word || self.outline() == &**self
    }
}

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

/// A token for a map's key, such that the keys keep their order.
pub(crate) fn key_token(number: usize) -> String {
    format!("{number:07}").bytes().filter_map(|digit| TOKEN_LETTERS.clone().nth(usize::from(digit - b'0'))).collect()
}

pub(crate) fn is_token(c: char) -> bool {
    TOKEN_LETTERS.contains(&c)
}

/// Whether `text` is `outline` with something in place of each token. White space is left out, since YAML folds it.
pub(crate) fn fits(text: &str, outline: &str) -> bool {
    if text == outline || outline == TOKEN {
        return true;
    }
    let [text, outline] = [text, outline].map(|text| text.replace(char::is_whitespace, ""));
    let mut parts = outline.split(is_token);
    let (first, Some(last)) = (parts.next().unwrap_or(""), parts.next_back()) else { return text == outline };
    let middle = text.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    middle.and_then(|middle| parts.try_fold(middle, |rest, part| Some(rest.split_once(part)?.1))).is_some()
}
