//! What people see: messages, colour and progress.
//!
//! Colour needs a terminal and no `NO_COLOR`. Text from a guest, a file or a cluster goes through [`plain`] or
//! [`printable`], so that the only escape sequences are witgate's own.

mod progress;

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    sync::LazyLock,
};

use anstream::{AutoStream, ColorChoice};
use anstyle::{AnsiColor, Style};
pub(crate) use progress::Progress;

static OUT_HAS_COLOUR: LazyLock<bool> = LazyLock::new(|| AutoStream::choice(&io::stdout()) != ColorChoice::Never);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tone {
    Bad,
    Doubtful,
    Good,
    Aside,
}

impl Tone {
    fn paint(self, text: impl Display) -> String {
        let colour = match self {
            Self::Bad => AnsiColor::Red,
            Self::Doubtful => AnsiColor::Yellow,
            Self::Good => AnsiColor::Green,
            Self::Aside => AnsiColor::Blue,
        };
        let style = Style::new().bold().fg_color(Some(colour.into()));
        format!("{style}{text}{style:#}")
    }
}

/// Whether standard output is for a person who wants colour.
pub(crate) fn has_colour() -> bool {
    *OUT_HAS_COLOUR
}

/// For standard output.
pub(crate) fn paint(tone: Tone, text: impl Display) -> String {
    if has_colour() { tone.paint(text) } else { text.to_string() }
}

pub(crate) fn error(message: impl Display) {
    say(Tone::Bad, "error:", &message);
}

pub(crate) fn warn(message: impl Display) {
    say(Tone::Doubtful, "warning:", &message);
}

/// Lines for standard error, with no label.
pub(crate) fn note(message: impl Display) {
    write_to_stderr(&plain(&message.to_string()));
}

fn say(tone: Tone, label: &str, message: &dyn Display) {
    write_to_stderr(&format!("{} {}", tone.paint(label), with_carets(tone, &message.to_string())));
}

fn write_to_stderr(text: &str) {
    // There is nowhere to report that standard error is closed.
    progress::set_aside(|| drop(writeln!(anstream::stderr(), "{text}")));
}

/// For a terminal with colour: the place of a fault that has no cause of its own, above its line.
pub(crate) fn point_at(tone: Tone, fault: &witgate_manifest::Error) -> String {
    format!(" {} {}", Tone::Aside.paint("-->"), with_carets(tone, &fault.to_string().replacen(": \n", "\n", 1)))
}

/// Colours the margins and the carets of the source lines in `text`.
fn with_carets(tone: Tone, text: &str) -> String {
    let paint_line = |line: &str| {
        let Some((number, source)) = line.split_once(" |") else { return line.to_owned() };
        if !number.trim().bytes().all(|byte| byte.is_ascii_digit()) {
            return line.to_owned();
        }
        let source = if number.trim().is_empty() && !source.is_empty() { tone.paint(source) } else { source.into() };
        Tone::Aside.paint(format_args!("{number} |")) + &source
    };
    plain(text).split('\n').map(paint_line).collect::<Vec<_>>().join("\n")
}

/// `text` with its lines and tabs, and every other control character spelt out.
pub(crate) fn plain(text: &str) -> String {
    spell_out(text, &['\n', '\t'])
}

/// As [`plain`], for text that must not pose as another line either.
pub(crate) fn printable(text: &str) -> String {
    spell_out(text, &[])
}

fn spell_out(text: &str, kept: &[char]) -> String {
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

/// Standard output. JSON lets the controls U+0080 to U+009F stand bare, so on a terminal they get JSON's escapes.
pub(crate) struct Stdout {
    lock: io::StdoutLock<'static>,
    is_terminal: bool,
}

impl Stdout {
    pub(crate) fn lock() -> Self {
        Self { lock: io::stdout().lock(), is_terminal: io::stdout().is_terminal() }
    }
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut rest = bytes;
        while self.is_terminal
            && let Some(at) = rest.windows(2).position(|pair| matches!(pair, [0xc2, 0x80..=0x9f]))
        {
            self.lock.write_all(&rest[..at])?;
            write!(self.lock, "\\u{:04x}", rest[at + 1])?;
            rest = &rest[at + 2..];
        }
        self.lock.write_all(rest).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.lock.flush()
    }
}
