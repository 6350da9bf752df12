//! Why a source is refused, and where.

use witgate_engine_kit::{Diagnostic, File};

/// A place in the user's own text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    /// Index among the source's files.
    pub(crate) file: u32,
    /// Bytes from the start of the file.
    pub(crate) offset: u32,
}

#[derive(Debug)]
pub(crate) struct Refusal {
    pub(crate) place: Place,
    pub(crate) message: String,
}

impl Place {
    pub(crate) fn refuse<T>(self, message: impl Into<String>) -> Result<T, Refusal> {
        Err(Refusal { place: self, message: message.into() })
    }

    pub(crate) fn diagnose(self, files: &[File], message: String) -> Diagnostic {
        let Some(file) = files.get(self.file as usize) else { return Diagnostic::new("", message) };
        Diagnostic::new(&file.name, message).at_offset(&file.text, file.text.floor_char_boundary(self.offset as usize))
    }
}
