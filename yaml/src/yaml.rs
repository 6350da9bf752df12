//! Feeds the YAML parser's events to the builder.

use granit_parser::{ErrorKind, Event, Marker, Parser, ScalarStyle, ScanError};

use crate::{Cause, Error, Position, Style, builder::Builder};

const STANDARD_TAGS: &str = "tag:yaml.org,2002:";

pub(crate) fn read(text: &str, builder: &mut Builder<'_>) -> Result<(), Error> {
    let options = granit_parser::options! { emit_comments: false, bom_inside_document_as_content: true };
    let anchor = |id: usize| (id != 0).then_some(id);
    for event in Parser::new_from_str_with_options(text, options) {
        let (event, span) = event.map_err(|error| refusal(&error))?;
        let mut start = position(&span.start);
        match event {
            Event::Scalar(text, style, id, tag) => {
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

fn position(marker: &Marker) -> Position {
    (marker.line(), marker.col() + 1)
}

fn refusal(error: &ScanError) -> Error {
    let cause = match error.kind() {
        ErrorKind::RecursionLimitExceeded => Cause::TooDeep,
        _ => Cause::Syntax(error.info()),
    };
    cause.at(position(error.marker()))
}
