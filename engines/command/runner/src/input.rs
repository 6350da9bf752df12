//! From standard input and arguments to values.

use serde_json::{Value, json};
use witgate_limits::Limits;
use witgate_semantics::{objects, request};
use witgate_yaml::{Document, Error, Options};

use crate::{Result, stdio};

pub(crate) fn stdin(limits: &Limits) -> Result<Vec<Value>> {
    let bytes = stdio::read(limits)?;
    // A byte-order mark selects UTF-16.
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        let line = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default().matches('\n').count() + 1;
        return Err(format!("<stdin>:{line}: this is not valid {}; save the file as UTF-8", encoding.name()));
    }
    let objects = objects_in("<stdin>", parse("<stdin>", &text, true)?)?;
    if objects.is_empty() { Err("found no objects on standard input; see --help".to_owned()) } else { Ok(objects) }
}

/// The objects in a flag's value.
pub(crate) fn argument(flag: &str, text: &str) -> Result<Vec<Value>> {
    objects_in(flag, parse_argument(flag, text, true)?)
}

/// The map in a flag's value.
pub(crate) fn map(flag: &str, text: &str) -> Result<Value> {
    let mut documents = parse_argument(flag, text, false)?;
    let only = documents.pop().map_or_else(|| json!({}), |document| document.value);
    if only.is_object() && documents.is_empty() { Ok(only) } else { Err(format!("{flag}: expected one map")) }
}

fn parse_argument(flag: &str, text: &str, last_key_wins: bool) -> Result<Vec<Document>> {
    // The shell goes on after a `cat` that fails, and a policy that lacks its data may allow anything.
    if text.is_empty() {
        return Err(format!("{flag} is empty, as \"$(cat FILE)\" is for a missing file; give it text or leave it out"));
    }
    let documents = parse(flag, text, last_key_wins)?;
    match &documents[..] {
        [only] if only.value.is_string() => {
            Err(format!("{flag} takes YAML or JSON, and not a path: write {flag} \"$(cat FILE)\""))
        }
        _ => Ok(documents),
    }
}

fn parse(origin: &str, text: &str, last_key_wins: bool) -> Result<Vec<Document>> {
    let documents = witgate_yaml::parse_with(text, Options { last_key_wins, ..Options::default() });
    documents.map_err(|error| located(origin, &error))
}

fn located(origin: &str, Error { line, column, cause }: &Error) -> String {
    format!("{origin}:{line}:{column}: {cause}")
}

fn objects_in(origin: &str, documents: Vec<Document>) -> Result<Vec<Value>> {
    let mut all = Vec::new();
    for mut document in documents {
        if let Some(second) = Error::second_object(&document.duplicates) {
            return Err(located(origin, &second));
        }
        let value = document.value.take();
        let at = |steps: &[String], field: &str, cause: &str| {
            let (line, column) = document.locate(steps.iter().map(String::as_str).chain(field.split('.')));
            format!("{origin}:{line}:{column}: {cause}")
        };
        let found = objects::collect(value).map_err(|fault| at(&fault.steps, &fault.field, &fault.cause))?;
        for (steps, object) in found {
            if request::is_review(&object) {
                request::check_review(&object).map_err(|fault| at(&steps, &fault.field, &fault.to_string()))?;
            }
            all.push(object);
        }
        if let Some(error) = document.duplicates.first() {
            stdio::report("warning", &located(origin, error));
        }
    }
    Ok(all)
}
