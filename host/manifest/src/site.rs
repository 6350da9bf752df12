//! Where an object was written.

use std::{
    fmt::{self, Display},
    path::Path,
    sync::Arc,
};

use serde_json::Value;
use witgate_api::resources::InvalidSpec;
use witgate_limits::Limits;
use witgate_yaml::{Document, Position};

use crate::{Error, File, file::read_component};

/// The place of an object in a file. A `field` is a dotted path from the object's root, as in `spec.rules[0].host`.
#[derive(Clone)]
pub struct Site {
    pub(crate) file: Arc<File>,
    pub(crate) document: usize,
    /// The way to the object, where it is an item of a list.
    pub(crate) steps: Arc<[String]>,
}

impl Site {
    pub(crate) fn of_document(file: &Arc<File>, document: usize) -> Self {
        Self { file: file.clone(), document, steps: Arc::default() }
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// The line of `field`, or of the nearest part of it that exists.
    pub fn line(&self, field: &str) -> usize {
        self.position(field, |document, steps| document.locate(steps)).0
    }

    /// The site of what is written at `field`, whose keys must hold no dots.
    pub fn at(&self, field: &str) -> Self {
        self.inner(field.split(['.', '[', ']']).filter(|step| !step.is_empty()).map(str::to_owned))
    }

    /// A fault at `field`, or at the nearest part of it that exists.
    pub fn error(&self, field: &str, cause: impl Display) -> Error {
        self.file.error(self.position(field, |document, steps| document.locate(steps)), cause)
    }

    /// A fault at a line and column of the source text that `field` holds. Either is 0 when unknown.
    pub fn error_in_text(&self, field: &str, within: Position, cause: impl Display) -> Error {
        self.file.error(self.position(field, |document, steps| document.locate_in_text(steps, within)), cause)
    }

    /// The faults of a spec, each at its field.
    pub fn invalid(&self, faults: impl IntoIterator<Item = InvalidSpec>) -> Error {
        let locate = |fault: InvalidSpec| match fault.field.as_str() {
            "" => self.error("", &fault.problem),
            field => self.error(field, &fault),
        };
        faults.into_iter().map(locate).collect()
    }

    /// Reads the YAML or JSON file that `field` names by a path relative to this file.
    pub fn open(&self, field: &str, path: &Path, limits: &Limits) -> Result<Arc<File>, Error> {
        let (file, size) = self.file.open_beside(path).map_err(|error| self.unreadable(field, path, error))?;
        let path = self.file.directory().join(path).components().collect();
        File::read(path, self.file.named.clone(), file, Some(size), limits)
    }

    /// As [`Self::open`], for a component.
    pub fn open_component(&self, field: &str, path: &Path, limits: &Limits) -> Result<Vec<u8>, Error> {
        let read = |(file, size)| read_component(file, Some(size), limits);
        self.file.open_beside(path).and_then(read).map_err(|error| self.unreadable(field, path, error))
    }

    fn unreadable(&self, field: &str, path: &Path, error: impl Display) -> Error {
        self.error(field, format_args!("cannot read {path:?}: {error}"))
    }

    pub(crate) fn inner(&self, steps: impl IntoIterator<Item = String>) -> Self {
        Self { steps: self.steps.iter().cloned().chain(steps).collect(), ..self.clone() }
    }

    fn position(&self, field: &str, locate: impl Fn(&Document, &[String]) -> Position) -> Position {
        let Some((document, steps)) = self.file.document(self.document, &self.steps) else { return (1, 1) };
        let mut steps = steps.to_vec();
        let mut value = steps.iter().fold(&document.value, |value, step| child(value, step));
        let mut rest = field;
        while let Some((step, after)) = first_step(value, rest) {
            value = child(value, step);
            rest = after;
            steps.push(step.to_owned());
        }
        locate(&document, &steps)
    }
}

/// `file:line`.
impl Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line(""))
    }
}

impl fmt::Debug for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

fn child<'a>(value: &'a Value, step: &str) -> &'a Value {
    match (value, step.parse::<usize>()) {
        (Value::Array(_), Ok(index)) => &value[index],
        _ => &value[step],
    }
}

/// Keys may hold dots themselves, so the step is the longest key that `field` starts with.
fn first_step<'a>(value: &Value, field: &'a str) -> Option<(&'a str, &'a str)> {
    let field = field.strip_prefix('.').unwrap_or(field);
    if value.is_array() {
        return field.strip_prefix('[')?.split_once(']');
    }
    let ends = field.match_indices(['.', '[']).map(|(end, _)| end).chain([field.len()]);
    ends.rev().map(|end| field.split_at(end)).find(|(key, _)| value.get(key).is_some())
}
