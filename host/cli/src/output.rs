//! Results on standard output, and the forms that `-o` chooses among.

use std::io::{self, IsTerminal, Write};

use clap::{
    ValueEnum,
    builder::{PossibleValuesParser, TypedValueParser},
};
use serde::Serialize;
use serde_json::{Serializer, ser::PrettyFormatter};
use witgate_semantics::Packed;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Output {
    Text,
    Json,
    Yaml,
    Github,
    Sarif,
    Junit,
    Table,
    Csv,
    Html,
}

impl Output {
    /// The parser of a flag that accepts only `names`.
    pub(crate) fn among<const N: usize>(names: [&'static str; N]) -> impl TypedValueParser<Value = Self> {
        PossibleValuesParser::new(names).try_map(|name| Self::from_str(&name, true))
    }
}

/// Writes to standard output. A reader that leaves early, such as `head`, is no failure.
pub(crate) fn print(write: impl FnOnce(&mut io::BufWriter<Stdout>) -> io::Result<()>) -> anyhow::Result<()> {
    let mut out = io::BufWriter::with_capacity(64 << 10, Stdout::lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => Ok(result?),
    }
}

/// Indents the JSON as gator does.
pub(crate) fn write_json(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    value.serialize(&mut Serializer::with_formatter(&mut *out, PrettyFormatter::with_indent(b"    ")))?;
    writeln!(out)
}

/// A list whose items are made one by one while it is written.
pub(crate) struct Streamed<F>(pub(crate) F);

impl<F: Fn() -> I, I: Iterator<Item: Serialize>> Serialize for Streamed<F> {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(self.0())
    }
}

/// YAML documents, separated by `---`.
pub(crate) fn write_yaml_stream(out: &mut impl Write, objects: &[Packed]) -> io::Result<()> {
    objects.iter().enumerate().try_for_each(|(index, object)| {
        let separator = if index == 0 { "" } else { "---\n" };
        write!(out, "{separator}{}", witgate_manifest::to_yaml(&object.unpacked()))
    })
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
