//! YAML and JSON as kubectl reads them, for the host and the engines alike.
//!
//! Scalars follow YAML 1.1 as `sigs.k8s.io/yaml` implements it: `no` is false, `010` is 8 and `1.0` is 1. Time and
//! memory are linear in the text, since nesting ([`MAX_DEPTH`]) and aliases ([`ALIAS_ALLOWANCE`]) are bounded.

mod builder;
mod compact;
mod document;
mod error;
mod json;
mod placeholders;
mod scalar;
mod text;
mod write;
mod yaml;

use std::borrow::Cow;

use builder::Builder;
pub use compact::{Compact, Item};
pub use document::Document;
pub use error::{Cause, Error};
pub use scalar::{go_float, resolve_plain};
use serde_json::Value;
pub use write::to_string;

/// Levels of maps and lists in one document, aliases included.
pub const MAX_DEPTH: usize = 100;

/// Bytes of memory that [`parse_each`] lets one document take as a tree, and likewise each item that it takes out.
pub const MAX_WEIGHT: usize = 256 << 20;

/// The fields that stay a tree in an object past [`MAX_WEIGHT`]. The others become its [rest](Document::rest).
pub const OUTLINE: [&str; 4] = ["apiVersion", "kind", "metadata", "items"];

/// Bytes of memory that the copies made for anchors and aliases may take, plus [`ALIAS_FACTOR`] times the text's size.
pub const ALIAS_ALLOWANCE: usize = 32 << 20;
/// See [`ALIAS_ALLOWANCE`].
pub const ALIAS_FACTOR: usize = 16;

/// Reads a stream of YAML documents or of JSON values. Empty and null documents are left out.
pub fn parse(text: &str) -> Result<Vec<Document>, Error> {
    parse_with(text, Options::default())
}

/// As [`parse`], with options.
pub fn parse_with(text: &str, options: Options<'_>) -> Result<Vec<Document>, Error> {
    let mut documents = Vec::new();
    read(text, Builder::new(options, text.len(), &mut |document| documents.push(document)))?;
    Ok(documents)
}

/// Reads a text of any size, and holds one tree of at most [`MAX_WEIGHT`] at a time. The last of two equal keys wins.
///
/// `each` gets the documents in order, also those before an error. A long list has its [items](Document::items) taken out,
/// and a larger object is mostly [text](Document::rest).
pub fn parse_each(text: &str, mut each: impl FnMut(Document)) -> Result<(), Error> {
    let options = Options { last_key_wins: true, ..Options::default() };
    read(text, Builder::new(options, text.len(), &mut each).bounded())
}

fn read(text: &str, mut builder: Builder<'_, '_>) -> Result<(), Error> {
    let text = &*without_marks(text);
    // JSON is nearly YAML, but for streams, surrogate pairs and long keys. As in kubectl, it gets the first try.
    match text.trim_start().starts_with(['{', '[']).then(|| json::check(text)) {
        Some(Ok(())) => json::read(text, &mut builder)?,
        Some(Err(as_json)) => yaml::read(text, &mut builder).map_err(|as_yaml| as_yaml.or_further(as_json))?,
        None => yaml::read(text, &mut builder)?,
    }
    Ok(())
}

/// Files that were joined have a byte-order mark each.
fn without_marks(text: &str) -> Cow<'_, str> {
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    if text.contains("\n\u{feff}") { text.replace("\n\u{feff}", "\n").into() } else { text.into() }
}

/// How to read. The default refuses duplicate keys and substitutes nothing.
#[derive(Default)]
pub struct Options<'a> {
    /// Lets the last of two equal keys win, as kubectl does without validation.
    pub last_key_wins: bool,
    pub substitute: Option<Substitute<'a>>,
}

/// Sees each scalar, keys included, once the structure around it is settled, and may give its value.
///
/// What it returns is data: it is not read as YAML, and is never a merge key.
pub type Substitute<'a> = &'a mut dyn FnMut(&str, Style) -> Result<Option<Value>, String>;

/// How a scalar is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// Bare, so that its text decides its type.
    Plain,
    Quoted,
    /// A block that starts with `|`.
    Literal,
    /// A block that starts with `>`.
    Folded,
}

/// A line and a column, both counted from 1.
pub type Position = (usize, usize);
