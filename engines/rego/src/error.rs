//! Why a source is refused, and where.

/// A place in the user's own text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Place {
    /// Index among the source's files.
    pub(crate) file: u32,
    /// In bytes.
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
        let Some(file) = files.get(self.file as usize) else { return Diagnostic::unplaced(message) };
        let before = &file.text[..file.text.floor_char_boundary(self.offset as usize)];
        let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
        let line = before.matches('\n').count() + 1;
        Diagnostic { message, file: file.name.clone(), line: line as u32, column: column as u32 }
    }
}

/// One Rego module.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct File {
    pub name: String,
    pub text: String,
}

/// Why a source was refused. Lines and columns count characters from 1; 0 means unknown.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{file}:{line}:{column}: {message}")]
pub struct Diagnostic {
    pub message: String,
    pub file: String,
    pub line: u32,
    pub column: u32,
}

impl Diagnostic {
    pub(crate) fn unplaced(message: String) -> Self {
        Self { message, file: String::new(), line: 0, column: 0 }
    }
}
