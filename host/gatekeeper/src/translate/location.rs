//! A mutator's location, such as `spec.containers[name: *].env[name: "A.B"].value`.

use serde_json::Value;
use witgate_api::model::Child;

/// Far more than any object nests.
const MAX_STEPS: usize = 100;

pub(crate) fn parse(text: &str) -> Result<Vec<Child>, String> {
    let mut scanner = Scanner { rest: text };
    scanner.location().map_err(|expected| match scanner.rest.trim_start() {
        "" => format!("expected {expected} at the end"),
        rest => format!("expected {expected} at {rest:?}"),
    })
}

struct Scanner<'a> {
    rest: &'a str,
}

/// An error is what was expected.
type Scanned<T> = Result<T, &'static str>;

impl Scanner<'_> {
    fn location(&mut self) -> Scanned<Vec<Child>> {
        let mut steps = Vec::new();
        while steps.len() < MAX_STEPS {
            steps.push(Child::Field(self.name()?));
            if self.take('[') {
                steps.push(self.item()?);
            }
            if !self.take('.') {
                return if self.rest.is_empty() { Ok(steps) } else { Err("a dot, or quotes around the whole name,") };
            }
        }
        Err("a shorter location")
    }

    fn item(&mut self) -> Scanned<Child> {
        let key = self.name().map_err(|_| "the field that identifies an item, as in [name: web],")?;
        if !self.take(':') {
            return Err("a colon");
        }
        let value = if self.take('*') {
            None
        } else if self.rest.starts_with(|first: char| first.is_ascii_digit()) {
            Some(Value::from(self.word().parse::<i64>().map_err(|_| "an integer, or quotes around the value,")?))
        } else {
            Some(self.name()?.into())
        };
        self.take(']').then_some(Child::Item { key, value }).ok_or("a closing bracket")
    }

    /// Skips spaces in any case.
    fn take(&mut self, wanted: char) -> bool {
        self.rest = self.rest.trim_start();
        let Some(rest) = self.rest.strip_prefix(wanted) else { return false };
        self.rest = rest;
        true
    }

    fn name(&mut self) -> Scanned<String> {
        if let Some(quote) = ['"', '\''].into_iter().find(|quote| self.take(*quote)) {
            return self.quoted(quote);
        }
        if self.rest.starts_with(|first: char| first.is_ascii_digit()) {
            return Err("quotes around a name that starts with a digit");
        }
        Some(self.word().to_owned()).filter(|word| !word.is_empty()).ok_or("a name")
    }

    fn word(&mut self) -> &str {
        let is_other = |character: char| !character.is_ascii_alphanumeric() && !matches!(character, '_' | '-');
        let (word, rest) = self.rest.split_at(self.rest.find(is_other).unwrap_or(self.rest.len()));
        self.rest = rest;
        word
    }

    fn quoted(&mut self, quote: char) -> Scanned<String> {
        let mut characters = self.rest.chars();
        let mut text = String::new();
        while let Some(character) = characters.next() {
            if character == quote {
                self.rest = characters.as_str();
                return Ok(text);
            }
            text.extend(if character == '\\' { characters.next() } else { Some(character) });
        }
        self.rest = "";
        Err("a closing quote")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_keys_and_quotes_are_read() {
        let shown = |text| parse(text).unwrap().iter().map(ToString::to_string).collect::<Vec<_>>().join(" ");
        assert_eq!(shown(" a . b_-2 [ name : * ].c[port:80]"), ".a .b_-2 [name: *] .c [port: 80]");
        assert_eq!(shown(r#"'a.\'b'[k: "*"]."1\\"[k: '80']"#), r#".a.'b [k: "*"] .1\ [k: "80"]"#);
    }

    #[test]
    fn a_malformed_location_says_what_was_expected() {
        let cases = [
            ("", "a name at the end"),
            ("a.", "a name at the end"),
            ("a[0]", "as in [name: web], at \"0]\""),
            ("a[k v]", "a colon"),
            ("a[k: v", "a closing bracket"),
            ("a[k: 1x]", "an integer"),
            ("a[k: v][k: v]", "a dot"),
            ("labels.example.com/a", "quotes around the whole name, at \"/a\""),
            ("a.'b", "a closing quote"),
        ];
        for (text, reason) in cases {
            assert!(parse(text).unwrap_err().contains(reason), "{text}: {:?}", parse(text));
        }
    }
}
