//! Feeds the YAML parser's events to the builder.

use std::ops::Range;

use granit_parser::{ErrorKind, Event, Marker, Parser, ScalarStyle, ScanError, StructureStyle};

use crate::{Cause, Error, Position, Style, builder::Builder, placeholders};

const STANDARD_TAGS: &str = "tag:yaml.org,2002:";

pub(crate) fn read(text: &str, builder: &mut Builder<'_, '_>) -> Result<(), Error> {
    let options = granit_parser::options! { emit_comments: false, bom_inside_document_as_content: true };
    let anchor = |id: usize| (id != 0).then_some(id);
    let replaced = placeholders::apply(text);
    let text = replaced.as_deref().unwrap_or(text);
    let mut flow_depth = 0usize;
    let mut hidden = hidden_breaks(text).peekable();
    for event in Parser::new_from_str_with_options(text, options) {
        let (event, span) = event.map_err(|error| refusal(&error, text))?;
        let mut start = position(&span.start);
        // Between quotes, a hidden line break changes no structure.
        let is_quoted = matches!(event, Event::Scalar(_, ScalarStyle::SingleQuoted | ScalarStyle::DoubleQuoted, ..));
        let Range { start: from, end: to } = span.byte_range().unwrap_or_default();
        while let Some((offset, character)) = hidden.next_if(|(offset, _)| *offset < to) {
            if !is_quoted || offset < from {
                return Err(Cause::HiddenBreak(character).at(position_of(text, offset)));
            }
        }
        flow_depth = match &event {
            Event::SequenceStart(style, ..) | Event::MappingStart(style, ..) => {
                flow_depth + usize::from(flow_depth > 0 || *style == StructureStyle::Flow)
            }
            Event::SequenceEnd | Event::MappingEnd => flow_depth.saturating_sub(1),
            _ => flow_depth,
        };
        match event {
            Event::Scalar(scalar, ScalarStyle::Plain, ..)
                if flow_depth > 0 && from < to && is_disputed(&scalar, &text[to..]) =>
            {
                let cause = "kubectl and other readers disagree on a ? or a : here; quote the text";
                return Err(Cause::Syntax(cause.to_owned()).at(start));
            }
            Event::Scalar(text, style, id, tag) => {
                let is_double_quoted = style == ScalarStyle::DoubleQuoted;
                let text =
                    if replaced.is_some() { placeholders::undo(&text, is_double_quoted) } else { (*text).into() };
                let style = match style {
                    ScalarStyle::Plain => Style::Plain,
                    ScalarStyle::Literal => Style::Literal,
                    ScalarStyle::Folded => Style::Folded,
                    _ => Style::Quoted,
                };
                if style == Style::Literal && span.indent.is_some() {
                    // The parser points past the text's leading empty lines.
                    start.0 = start.0.saturating_sub(text.len() - text.trim_start_matches('\n').len());
                }
                // kubectl reads a scalar with any tag of the author's own as a string.
                let tag = tag.as_ref().map(|tag| tag.suffix_in_namespace(STANDARD_TAGS).unwrap_or("str".into()));
                let text = if style == Style::Plain && span.is_empty() { "" } else { &text };
                builder.scalar(text, style, tag.as_deref(), start, anchor(id))?;
            }
            Event::SequenceStart(_, id, _) => builder.start_list(start, anchor(id))?,
            Event::MappingStart(_, id, _) => builder.start_map(start, anchor(id))?,
            Event::SequenceEnd | Event::MappingEnd => builder.end()?,
            Event::Alias(id) => builder.alias(id, start)?,
            _ => {}
        }
    }
    Ok(())
}

/// Whether kubectl and other readers disagree on a bare scalar between brackets or braces.
fn is_disputed(scalar: &str, after: &str) -> bool {
    scalar.starts_with('?')
        || after.trim_start().strip_prefix(':').is_some_and(|rest| rest.starts_with([',', ']', '}']))
}

/// The line breaks that only YAML 1.1 has. After one, kubectl finds a field in what looks like a comment.
fn hidden_breaks(text: &str) -> impl Iterator<Item = (usize, char)> {
    let searched = if text.is_ascii() { "" } else { text };
    searched.char_indices().filter(|(_, character)| matches!(character, '\u{85}' | '\u{2028}' | '\u{2029}'))
}

fn position_of(text: &str, offset: usize) -> Position {
    let mut lines = text[..offset].split('\n');
    (lines.clone().count(), lines.next_back().map_or(0, |line| line.chars().count()) + 1)
}

fn position(marker: &Marker) -> Position {
    (marker.line(), marker.col() + 1)
}

fn refusal(error: &ScanError, text: &str) -> Error {
    // Text copied from a web page has these, and the parser may stumble only on the next line.
    let near = text.lines().skip(error.marker().line().saturating_sub(2)).take(2);
    let hint = if near.collect::<String>().contains('\u{a0}') {
        "; a no-break space (U+00A0) near here is no space to YAML"
    } else {
        ""
    };
    let cause = match error.kind() {
        ErrorKind::RecursionLimitExceeded => Cause::TooDeep,
        _ => Cause::Syntax(error.info() + hint),
    };
    cause.at(position(error.marker()))
}
