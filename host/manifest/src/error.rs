//! Faults in users' files, each with its place.

use std::fmt::{self, Display};

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use witgate_yaml::Position;

/// Characters of a line that are kept on each side of a fault. Minified JSON is one line.
const CONTEXT: usize = 200;

/// One or more faults. Each is shown as `file:line:column: cause`, above its line with a caret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Error(Vec<Fault>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Fault {
    file: String,
    cause: String,
    excerpt: Option<Excerpt>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Excerpt {
    position: Position,
    text: String,
    /// In bytes of `text`.
    caret: usize,
}

impl Error {
    /// A fault of a file as a whole.
    pub(crate) fn in_file(file: impl Display, cause: impl Display) -> Self {
        Self(vec![Fault { file: file.to_string(), cause: cause.to_string(), excerpt: None }])
    }

    pub(crate) fn at(file: &str, line: &str, position: Position, cause: impl Display) -> Self {
        let before = position.1.saturating_sub(1);
        let skipped = before.saturating_sub(CONTEXT);
        let text: String = line.chars().skip(skipped).take(2 * CONTEXT).collect();
        let caret = text.char_indices().nth(before - skipped).map_or(text.len(), |(offset, _)| offset);
        let excerpt = Some(Excerpt { position, text, caret });
        Self(vec![Fault { file: file.to_owned(), cause: cause.to_string(), excerpt }])
    }

    /// Each fault's file, line and cause. The fault of a whole file is on line 1.
    pub fn places(&self) -> impl Iterator<Item = (&str, usize, &str)> {
        let line = |fault: &Fault| fault.excerpt.as_ref().map_or(1, |excerpt| excerpt.position.0);
        self.0.iter().map(move |fault| (&*fault.file, line(fault), &*fault.cause))
    }

    /// The faults without the lines of the file.
    pub fn brief(&self) -> String {
        self.0.iter().map(Fault::heading).collect::<Vec<_>>().join("\n")
    }
}

impl FromIterator<Self> for Error {
    fn from_iter<I: IntoIterator<Item = Self>>(errors: I) -> Self {
        Self(errors.into_iter().flat_map(|error| error.0).collect())
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines =
            self.0.iter().flat_map(|fault| [Some(fault.heading()), fault.excerpt.as_ref().map(Excerpt::render)]);
        f.write_str(&lines.flatten().collect::<Vec<_>>().join("\n"))
    }
}

impl Fault {
    fn heading(&self) -> String {
        match &self.excerpt {
            Some(Excerpt { position: (line, column), .. }) => format!("{}:{line}:{column}: {}", self.file, self.cause),
            None => format!("{}: {}", self.file, self.cause),
        }
    }
}

impl Excerpt {
    fn render(&self) -> String {
        let caret = AnnotationKind::Primary.span(self.caret..self.caret);
        let snippet = Snippet::source(&self.text).line_start(self.position.0).annotation(caret);
        Renderer::plain().render(&[Group::with_level(Level::ERROR).element(snippet)])
    }
}
