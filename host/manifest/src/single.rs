//! A file that holds one thing, which is no Kubernetes object.

use std::{fmt::Display, sync::Arc};

use serde_json::Value;
use witgate_yaml::Position;

use crate::{Error, File, Site};

impl File {
    /// Its one YAML or JSON document, in which a duplicate key is an error.
    pub fn only_document(self: &Arc<Self>) -> Result<(Value, Site), Error> {
        let mut documents = self.parse()?.into_iter();
        let only = documents.next().ok_or_else(|| Error::in_file(self, "it is empty"))?;
        if let Some(duplicate) = only.duplicates.first() {
            return Err(self.error((duplicate.line, duplicate.column), &duplicate.cause));
        }
        match documents.next() {
            Some(second) => Err(self.error((second.line(), 1), "expected one document, and this is a second")),
            None => Ok((only.value, Site { file: self.clone(), document: 0, steps: Vec::new() })),
        }
    }

    /// A fault at a line and column of its text. Either is 0 when unknown.
    pub fn error_in_text(&self, (line, column): Position, cause: impl Display) -> Error {
        if line == 0 { Error::in_file(self, cause) } else { self.error((line, column.max(1)), cause) }
    }
}
