//! What people see: messages, colour and progress.
//!
//! Colour needs a terminal and no `NO_COLOR`. Text from a guest, a file or a cluster goes through [`plain`] or
//! [`printable`], so that the only escape sequences are witgate's own.

mod progress;

use std::{
    fmt::Display,
    io::{self, Write},
    sync::LazyLock,
};

use anstream::{AutoStream, ColorChoice};
use anstyle::{AnsiColor, Style};
pub(crate) use progress::Progress;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tone {
    Error,
    Warning,
    Success,
    Margin,
}

impl Tone {
    fn paint(self, text: impl Display) -> String {
        let colour = match self {
            Self::Error => AnsiColor::Red,
            Self::Warning => AnsiColor::Yellow,
            Self::Success => AnsiColor::Green,
            Self::Margin => AnsiColor::Blue,
        };
        let style = Style::new().bold().fg_color(Some(colour.into()));
        format!("{style}{text}{style:#}")
    }
}

/// Whether standard output is for a person who wants colour.
pub(crate) fn has_colour() -> bool {
    static HAS_COLOUR: LazyLock<bool> = LazyLock::new(|| AutoStream::choice(&io::stdout()) != ColorChoice::Never);
    *HAS_COLOUR
}

/// Colours `text` if standard output has colour.
pub(crate) fn paint(tone: Tone, text: impl Display) -> String {
    if has_colour() { tone.paint(text) } else { text.to_string() }
}

pub(crate) fn error(message: impl Display) {
    write_labelled(Tone::Error, "error:", &message);
}

pub(crate) fn warn(message: impl Display) {
    write_labelled(Tone::Warning, "warning:", &message);
}

/// Lines for standard error, with no label.
pub(crate) fn note(message: impl Display) {
    write_to_stderr(&plain(&message.to_string()));
}

fn write_labelled(tone: Tone, label: &str, message: &dyn Display) {
    write_to_stderr(&format!("{} {}", tone.paint(label), with_carets(tone, &message.to_string())));
}

fn write_to_stderr(text: &str) {
    // There is nowhere to report that standard error is closed.
    progress::BARS.suspend(|| drop(writeln!(anstream::stderr(), "{text}")));
}

/// Shows the file position of `fault` and its source line, in colour. The fault's cause must be empty.
pub(crate) fn point_at(tone: Tone, fault: &witgate_manifest::Error) -> String {
    format!(" {} {}", Tone::Margin.paint("-->"), with_carets(tone, &fault.to_string().replacen(": \n", "\n", 1)))
}

/// Colours the margins and the carets of the source lines in `text`.
fn with_carets(tone: Tone, text: &str) -> String {
    let paint_line = |line: &str| {
        let Some((number, source)) = line.split_once(" |") else { return line.to_owned() };
        if !number.trim().bytes().all(|byte| byte.is_ascii_digit()) {
            return line.to_owned();
        }
        let source = if number.trim().is_empty() && !source.is_empty() { tone.paint(source) } else { source.into() };
        Tone::Margin.paint(format_args!("{number} |")) + &source
    };
    plain(text).split('\n').map(paint_line).collect::<Vec<_>>().join("\n")
}

/// `text` with its lines and tabs, and every other control character escaped.
pub(crate) fn plain(text: &str) -> String {
    escape_controls(text, &['\n', '\t'])
}

/// As [`plain`], but escapes line breaks and tabs too, so that the text cannot imitate another line.
pub(crate) fn printable(text: &str) -> String {
    escape_controls(text, &[])
}

fn escape_controls(text: &str, kept: &[char]) -> String {
    let reorders = |character| matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if (character.is_control() || reorders(character)) && !kept.contains(&character) {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}
