//! Why a text was refused, and where.

use crate::{ALIAS_ALLOWANCE, ALIAS_FACTOR, MAX_DEPTH, MAX_WEIGHT, Position};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}, column {column}: {cause}")]
pub struct Error {
    /// Counts from 1.
    pub line: usize,
    /// Counts characters from 1.
    pub column: usize,
    pub cause: Cause,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    #[error("{0}")]
    Syntax(String),
    #[error("duplicate key {0:?}")]
    DuplicateKey(String),
    #[error("a key must be a string, a number or a boolean")]
    Key,
    #[error("a merge key (<<) takes a map or a list of maps")]
    Merge,
    #[error("an alias refers to the value that holds it")]
    Cycle,
    #[error("the value is not a valid !!{0}")]
    Tag(String),
    #[error("kubectl takes the character {0:?} for the end of a line, and editors do not; remove it, or escape it")]
    HiddenBreak(char),
    #[error("JSON has no such number; quote it if it is text")]
    NotFinite,
    #[error("maps and lists are nested deeper than the limit of {MAX_DEPTH} levels")]
    TooDeep,
    #[error("this object takes more memory than the limit of {} MiB for one object; split it", MAX_WEIGHT >> 20)]
    TooLarge,
    #[error("aliases expand past the limit of {} MiB plus {ALIAS_FACTOR} times the text", ALIAS_ALLOWANCE >> 20)]
    TooManyAliases,
    /// The error of [`Options::substitute`](crate::Options::substitute).
    #[error("{0}")]
    Substitute(String),
}

impl Cause {
    pub(crate) fn at(self, (line, column): Position) -> Error {
        Error { line, column, cause: self }
    }
}

impl Error {
    /// An error if a document's [duplicates](crate::Document::duplicates) show two Kubernetes objects with no `---`
    /// between them, so that the first object is lost.
    pub fn second_object(duplicates: &[Self]) -> Option<Self> {
        let first = |name: &str| {
            duplicates.iter().find(|error| matches!(&error.cause, Cause::DuplicateKey(key) if key == name))
        };
        let kind = first("kind")?;
        let metadata = first("metadata")?;
        let start =
            first("apiVersion").filter(|error| error.column == kind.column && error.line < kind.line).unwrap_or(kind);
        let cause = Cause::Syntax(format!("{}: a second object starts here; put `---` between the two", start.cause));
        (kind.column == metadata.column).then(|| cause.at((start.line, start.column)))
    }

    /// Of two readings that both failed, the one that got further is what the author meant.
    pub(crate) fn or_further(self, other: Self) -> Self {
        let further = (other.line, other.column) > (self.line, self.column);
        if further && matches!(self.cause, Cause::Syntax(_)) { other } else { self }
    }
}
