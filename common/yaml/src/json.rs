//! Feeds a stream of JSON values to the builder, with the positions that `serde_json` does not report.

use std::borrow::Cow;

use serde::de::IgnoredAny;

use crate::{Cause, Error, Style, builder::Builder};

/// Whether the text is a stream of JSON values.
pub(crate) fn check(text: &str) -> Result<(), Error> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    values
        .try_for_each(|value| value.map(drop))
        .map_err(|error| syntax(&error).at((error.line(), error.column().max(1))))
}

fn syntax(error: &serde_json::Error) -> Cause {
    let message = error.to_string();
    Cause::Syntax(message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause).to_owned())
}

/// Reads text that has passed [`check`], so it only has to tell the tokens apart.
pub(crate) fn read(text: &str, builder: &mut Builder<'_, '_>) -> Result<(), Error> {
    let mut rest = text;
    let mut at = (1, 1);
    while let Some(first) = rest.bytes().next() {
        let mut token = rest.get(..1).unwrap_or(rest);
        match first {
            b'\n' => at = (at.0 + 1, 0),
            b' ' | b'\t' | b'\r' | b',' | b':' => {}
            b'{' => builder.start_map(at, None)?,
            b'[' => builder.start_list(at, None)?,
            b'}' | b']' => builder.end()?,
            b'"' => {
                token = string_token(rest);
                let string = if token.contains('\\') {
                    Cow::Owned(serde_json::from_str(token).map_err(|error| syntax(&error).at(at))?)
                } else {
                    Cow::Borrowed(token.trim_matches('"'))
                };
                builder.scalar(&string, Style::Quoted, None, at, None)?;
            }
            _ => {
                token = rest.split([' ', '\t', '\r', '\n', ',', ':', '"', '{', '}', '[', ']']).next().unwrap_or(rest);
                if token.parse().is_ok_and(f64::is_infinite) {
                    return Err(Cause::NotFinite.at(at));
                }
                builder.scalar(token, Style::Plain, None, at, None)?;
            }
        }
        at.1 += token.chars().count();
        rest = &rest[token.len()..];
    }
    Ok(())
}

/// The string that `text` starts with, quotes included.
fn string_token(text: &str) -> &str {
    let mut escaped = true;
    let end = text.bytes().position(|byte| {
        let ends = byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        ends
    });
    end.map_or(text, |end| &text[..=end])
}
