//! Output as a sequence of the template's own text and of printed values.

use std::sync::Arc;

use serde_json::Value;

#[derive(Clone, Debug)]
pub(crate) enum Piece {
    /// Text that is read as YAML. It starts on this line of the template, or 0 for added white space.
    Source {
        text: Arc<str>,
        line: usize,
    },
    Printed(Printed),
}

/// Data, which is never read as YAML.
#[derive(Clone, Debug)]
pub(crate) struct Printed {
    /// What it is when it stands bare.
    pub(crate) value: Arc<Value>,
    /// What it is within a string.
    text: Arc<str>,
    /// Spaces before each line of `text` but the first.
    indent: usize,
    /// Whether its final line break is followed by the indentation too.
    hangs: bool,
    pub(crate) form: Form,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Itself,
    /// The text is the value in JSON or quotes.
    Encoded,
    /// The text is the value in YAML's block style, so its entries may join those around it.
    Block,
}

impl Printed {
    pub(crate) fn new(value: Value) -> Self {
        let text = value.as_str().map_or_else(|| value.to_string().into(), Arc::from);
        Self { value: value.into(), text, indent: 0, hangs: false, form: Form::Itself }
    }

    pub(crate) fn encoded(value: Value, text: &str, form: Form) -> Self {
        Self { value: value.into(), text: text.into(), indent: 0, hangs: false, form }
    }

    /// Appends the text, less the indentation that an enclosing block scalar takes off each line.
    pub(crate) fn write(&self, out: &mut String, margin: usize) {
        for (number, line) in self.text.split_inclusive('\n').chain(self.hangs.then_some("")).enumerate() {
            if number > 0 && !is_blank(line) {
                out.extend(std::iter::repeat_n(' ', self.indent.saturating_sub(margin)));
            }
            out.push_str(line);
        }
    }
}

fn is_blank(line: &str) -> bool {
    matches!(line, "\n" | "\r\n")
}

impl Piece {
    pub(crate) fn layout(white_space: &str) -> Self {
        Self::Source { text: white_space.into(), line: 0 }
    }

    fn text(&self) -> &str {
        match self {
            Self::Source { text, .. } | Self::Printed(Printed { text, .. }) => text,
        }
    }

    /// The piece with its text changed. A printed value that changes becomes a string.
    pub(crate) fn edit(&self, change: impl Fn(&str) -> String) -> Self {
        match (self, change(self.text())) {
            (_, text) if text == self.text() => self.clone(),
            (Self::Source { line, .. }, text) => Self::Source { text: text.into(), line: *line },
            (Self::Printed(old), text) => Self::Printed(Printed { indent: old.indent, ..Printed::new(text.into()) }),
        }
    }
}

pub(crate) fn join(pieces: &[Piece]) -> String {
    let mut out = String::new();
    for piece in pieces {
        match piece {
            Piece::Source { text, .. } => out.push_str(text),
            Piece::Printed(printed) => printed.write(&mut out, 0),
        }
    }
    out
}

/// Jinja's `indent`: blank lines stay blank, and a final line break goes.
pub(crate) fn indent(pieces: &[Piece], width: usize, first: bool) -> Vec<Piece> {
    let spaces = " ".repeat(width);
    let mut out = Vec::new();
    // Data does not decide the layout: its line breaks are not counted here, and an empty value is indented too.
    let mut at_line_start = first;
    let mut after_data_line = false;
    for piece in pieces {
        match piece {
            Piece::Source { text, line } => {
                if std::mem::take(&mut after_data_line) && !text.starts_with(['\n', '\r']) {
                    hang(&mut out);
                }
                let mut indented = String::new();
                for part in text.split_inclusive('\n') {
                    indented.extend([if at_line_start && !is_blank(part) { &spaces } else { "" }, part]);
                    at_line_start = part.ends_with('\n');
                }
                out.push(Piece::Source { text: indented.into(), line: *line });
            }
            Piece::Printed(printed) => {
                if std::mem::take(&mut at_line_start) {
                    out.push(Piece::layout(&spaces));
                }
                if std::mem::replace(&mut after_data_line, printed.text.ends_with('\n')) {
                    hang(&mut out);
                }
                out.push(Piece::Printed(Printed { indent: printed.indent + width, ..printed.clone() }));
            }
        }
    }
    if let Some(Piece::Source { text, .. } | Piece::Printed(Printed { text, .. })) = out.last_mut()
        && let Some(shorter) = text.strip_suffix("\r\n").or(text.strip_suffix('\n'))
    {
        *text = shorter.into();
    }
    out
}

/// Makes a printed value that ends in a line break indent what follows it, as one of its own lines.
fn hang(pieces: &mut [Piece]) {
    if let Some(Piece::Printed(printed)) = pieces.last_mut() {
        printed.hangs = true;
    }
}

pub(crate) fn trim(pieces: &[Piece]) -> Vec<Piece> {
    let has_content = |piece: &Piece| !piece.text().trim().is_empty();
    let first = pieces.iter().position(has_content).unwrap_or(pieces.len());
    let last = pieces.iter().rposition(has_content).unwrap_or(0);
    // A blank value at an end stays, empty, so that the text beside it cannot come to mean something else.
    let trimmed = pieces.iter().enumerate().filter_map(|(at, piece)| {
        let mut piece = piece.clone();
        if at <= first {
            let skipped = piece.text().strip_suffix(piece.text().trim_start()).unwrap_or("").matches('\n').count();
            piece = piece.edit(|text| text.trim_start().to_owned());
            if let Piece::Source { line: line @ 1.., .. } = &mut piece {
                *line += skipped;
            }
        }
        if at >= last {
            piece = piece.edit(|text| text.trim_end().to_owned());
        }
        (matches!(piece, Piece::Printed(_)) || !piece.text().is_empty()).then_some(piece)
    });
    trimmed.collect()
}

/// Replaces within each piece. What goes into the template's text stays whatever it was, data or text.
pub(crate) fn replace(pieces: &[Piece], old: &str, new: &[Piece]) -> Vec<Piece> {
    let new_text = join(new);
    let mut out = Vec::new();
    for piece in pieces {
        let Piece::Source { text, line } = piece else {
            out.push(piece.edit(|text| text.replace(old, &new_text)));
            continue;
        };
        let mut line = *line;
        for (number, part) in text.split(old).enumerate() {
            if number > 0 {
                out.extend_from_slice(new);
            }
            out.push(Piece::Source { text: part.into(), line });
            if line > 0 {
                line += part.matches('\n').count() + old.matches('\n').count();
            }
        }
    }
    out
}
