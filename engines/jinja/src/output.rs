//! Reads a render's pieces as YAML, with a token in the place of each printed value.

use serde_json::Value;
use witgate_yaml::{Cause, Options, Style};

use crate::text::{Form, Piece, Printed};

/// A token is a slot's number between these two noncharacters. Data is never searched for tokens.
const OPEN: char = '\u{fdd0}';
const CLOSE: char = '\u{fdd1}';

#[derive(Default)]
struct Draft {
    yaml: String,
    slots: Vec<Slot>,
    /// The template's line for each finished line of `yaml`.
    lines: Vec<usize>,
    line: Line,
}

/// The line of YAML being written.
#[derive(Default)]
struct Line {
    start: usize,
    /// The template's line on which its last text stood.
    source: usize,
    leading_spaces: Option<usize>,
}

struct Slot {
    printed: Printed,
    /// The indentation of the token's line.
    leading_spaces: usize,
    /// For the first token of a spread value: the whole, and the bytes of YAML before the token and the last slot that
    /// belong to it. Inside a string, the whole stands for all of that.
    spread: Option<(Printed, usize, usize)>,
}

/// The objects as JSON, or an error with the template's line.
pub(crate) fn objects(pieces: Vec<Piece>) -> Result<Vec<String>, (usize, String)> {
    let mut draft = Draft::default();
    for (at, piece) in pieces.iter().enumerate() {
        match piece {
            Piece::Source { text, line } => draft.push_source(text, *line),
            Piece::Printed(printed) if printed.form == Form::Block && ends_line(&pieces[at + 1..]) => {
                draft.spread(printed)
            }
            Piece::Printed(printed) => draft.push_token(printed.clone()),
        }
    }
    let source_line =
        |line: usize| draft.lines.get(line.saturating_sub(1)).copied().unwrap_or(draft.line.source).max(1);
    let mut substitute = |text: &str, style| Ok(draft.substitute(text, style));
    let options = Options { substitute: Some(&mut substitute), ..Options::default() };
    let documents = witgate_yaml::parse_with(&draft.yaml, options).map_err(|error| {
        let cause = error.cause.to_string().replace([OPEN, CLOSE], "");
        let preamble =
            if matches!(error.cause, Cause::Syntax(_)) { "the output is not valid YAML" } else { "in the output" };
        (source_line(error.line), format!("{preamble}: {cause}"))
    })?;
    witgate_engine_kit::objects(&documents).map_err(|(line, cause)| (source_line(line), cause))
}

fn ends_line(rest: &[Piece]) -> bool {
    let next = rest.iter().find_map(|piece| match piece {
        Piece::Source { text, .. } => text.trim_start_matches(' ').chars().next(),
        Piece::Printed(_) => Some(OPEN),
    });
    matches!(next, None | Some('\n' | '\r'))
}

impl Draft {
    fn push_source(&mut self, text: &str, first_line: usize) {
        for (number, part) in text.split_inclusive('\n').enumerate() {
            if first_line > 0 {
                self.line.source = first_line + number;
            }
            self.yaml.push_str(part);
            if part.ends_with('\n') {
                self.lines.push(self.line.source);
                let source = self.line.source + usize::from(first_line > 0);
                self.line = Line { start: self.yaml.len(), source, leading_spaces: None };
            }
        }
    }

    fn push_token(&mut self, printed: Printed) {
        let line = &self.yaml[self.line.start..];
        let leading_spaces = *self.line.leading_spaces.get_or_insert_with(|| leading_spaces(line));
        self.yaml.push_str(&format!("{OPEN}{}{CLOSE}", self.slots.len()));
        self.slots.push(Slot { printed, leading_spaces, spread: None });
    }

    /// Writes a map or list that has a line to itself as one line for each entry, so that it can have neighbours.
    fn spread(&mut self, whole: &Printed) {
        let before = &self.yaml[self.line.start..];
        let has_line_to_itself = before.trim_start_matches(' ').split_terminator("- ").all(|gap| gap.trim().is_empty());
        let entries: Vec<(Option<&str>, &Value)> = match &*whole.value {
            Value::Object(map) => map.iter().map(|(key, value)| (Some(&**key), value)).collect(),
            Value::Array(items) => items.iter().map(|item| (None, item)).collect(),
            _ => Vec::new(),
        };
        if entries.is_empty() || !has_line_to_itself {
            return self.push_token(whole.clone());
        }
        let next_line = format!("\n{}", " ".repeat(before.len()));
        let first = self.slots.len();
        for (number, (key, value)) in entries.into_iter().enumerate() {
            if number > 0 {
                self.push_source(&next_line, 0);
            }
            if let Some(key) = key {
                self.push_token(Printed::new(key.into()));
            }
            self.push_source(if key.is_some() { ": " } else { "- " }, 0);
            self.push_token(Printed::new(value.clone()));
        }
        let dash = if whole.value.is_array() { "- ".len() } else { 0 };
        self.slots[first].spread = Some((whole.clone(), dash, self.slots.len() - 1));
    }

    /// Splits text into what precedes its first token, that token's slot, and what follows.
    fn next_token<'a>(&self, text: &'a str) -> Option<(&'a str, usize, &'a str)> {
        text.match_indices(OPEN).find_map(|(at, _)| {
            let inside = &text[at + OPEN.len_utf8()..];
            let (number, after) = inside.split_at(inside.find(|c: char| !c.is_ascii_digit())?);
            Some((
                &text[..at],
                number.parse().ok().filter(|slot| *slot < self.slots.len())?,
                after.strip_prefix(CLOSE)?,
            ))
        })
    }

    fn substitute(&self, scalar: &str, style: Style) -> Option<Value> {
        if let (("", slot, ""), Style::Plain) = (self.next_token(scalar)?, style) {
            return Some(Value::clone(&self.slots[slot].printed.value));
        }
        let mut out = String::new();
        let mut rest = scalar;
        let mut spaces = None;
        let mut skip_to = 0;
        while let Some((before, number, after)) = self.next_token(rest) {
            rest = after;
            if number < skip_to {
                continue;
            }
            // A block scalar took off as many spaces as the token's line has lost. Other styles take off all.
            let line_start = before.rsplit_once('\n').map(|(_, line)| line).or(spaces.is_none().then_some(before));
            spaces = line_start.map(leading_spaces).or(spaces);
            let slot = &self.slots[number];
            let is_block = matches!(style, Style::Literal | Style::Folded);
            let margin = if is_block { slot.leading_spaces.saturating_sub(spaces.unwrap_or(0)) } else { usize::MAX };
            let (printed, before) = match &slot.spread {
                Some((whole, dash, last)) => {
                    skip_to = last + 1;
                    (whole, before.get(..before.len().saturating_sub(*dash)).unwrap_or(before))
                }
                None => (&slot.printed, before),
            };
            out.push_str(before);
            printed.write(&mut out, margin);
        }
        Some((out + rest).into())
    }
}

fn leading_spaces(line: &str) -> usize {
    line.len() - line.trim_start_matches(' ').len()
}
