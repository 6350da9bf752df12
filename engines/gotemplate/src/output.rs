//! What a template prints, and its reading as objects.

use std::{cell::RefCell, rc::Rc};

use serde_json::Value as Json;
use witgate_yaml::{Cause, Error, Options, Style};

use crate::{
    Failure,
    text::{self, Text},
    value::Value,
};

const CHANGES_STRUCTURE: &str =
    "a printed value would change the structure of the YAML; print it with quote to keep it text";

/// A longer outline is not kept from one render to the next.
const LONGEST_KEPT: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Output {
    text: Lines,
    /// The text with tokens in place of data.
    outline: Lines,
    /// The printed values that may change the structure.
    risky_values: Vec<RiskyValue>,
}

struct RiskyValue {
    text: Text,
    line: usize,
    /// `indent` or `nindent`, if it came straight from one.
    indented_by: Option<&'static str>,
}

impl RiskyValue {
    /// How to print it, if it is a map or list in YAML.
    fn conversion(&self) -> Option<String> {
        let (what, reader) = match witgate_yaml::parse(&self.text).ok()?.first()?.value {
            Json::Object(_) => ("map", "fromYaml"),
            Json::Array(_) => ("list", "fromYamlArray"),
            _ => return None,
        };
        let fix = match self.indented_by {
            Some(function) => format!("put `| {reader} | toYaml` before {function}"),
            None => format!("end its pipeline with `| {reader} | toJson`"),
        };
        Some(format!("; if it is meant as a YAML {what}, and whoever writes it may add any field here, {fix}"))
    }
}

#[derive(Default)]
struct Lines {
    text: String,
    /// The template's line at each line break, and at the end.
    sources: Vec<usize>,
    last_source: usize,
}

/// An outline, read as YAML.
struct ParsedOutline {
    outline: String,
    scalars: Vec<String>,
    shape: Result<Vec<Json>, Error>,
}

impl ParsedOutline {
    /// A template's subjects mostly have one outline, so the last one is kept.
    fn of(outline: &Lines) -> Rc<Self> {
        thread_local!(static LAST: RefCell<Option<Rc<ParsedOutline>>> = RefCell::default());
        if let Some(last) = LAST.with_borrow(Clone::clone).filter(|last| last.outline == outline.text) {
            return last;
        }
        let mut scalars = Vec::new();
        let shape = outline.shape(|_, scalar| {
            scalars.push(scalar.to_owned());
            true
        });
        let parsed = Rc::new(Self { outline: outline.text.clone(), scalars, shape });
        LAST.set((parsed.outline.len() <= LONGEST_KEPT).then(|| parsed.clone()));
        parsed
    }
}

impl Lines {
    /// `step` is 1 for the template's own text, whose lines are the template's.
    fn push(&mut self, text: &str, line: usize, step: usize) {
        self.text.push_str(text);
        self.last_source = line;
        for _ in text.matches('\n') {
            self.sources.push(self.last_source);
            self.last_source += step;
        }
    }

    fn source(&self, line: usize) -> usize {
        self.sources.get(line.saturating_sub(1)).copied().unwrap_or(self.last_source)
    }

    fn failure(&self, error: &Error) -> Failure {
        let preamble =
            if matches!(error.cause, Cause::Syntax(_)) { "the output is not valid YAML" } else { "in the output" };
        (self.source(error.line), format!("{preamble}: {}", error.cause))
    }

    /// The documents with each scalar replaced by its number, once `visit` has accepted it.
    fn shape(&self, mut visit: impl FnMut(usize, &str) -> bool) -> Result<Vec<Json>, Error> {
        let mut count = 0;
        let mut number = |scalar: &str, style| {
            count += 1;
            let is_merge = scalar == "<<" && style == Style::Plain;
            visit(count - 1, scalar).then(|| (!is_merge).then(|| count.into())).ok_or_else(String::new)
        };
        let documents =
            witgate_yaml::parse_with(&self.text, Options { substitute: Some(&mut number), last_key_wins: true })?;
        Ok(documents.into_iter().map(|document| document.value).collect())
    }
}

impl Output {
    pub(crate) fn write_source(&mut self, text: &str, line: usize) {
        self.text.push(text, line, 1);
        self.outline.push(text, line, 1);
    }

    pub(crate) fn print(&mut self, value: &Value, line: usize, indented_by: Option<&'static str>) {
        let text = match value {
            Value::String(text) => text.clone(),
            Value::Nil => Text::literal("<no value>"),
            Value::Bool(_) | Value::Int(_) | Value::Float(_) => Text::literal(&value.to_string()),
            _ => Text::data(&value.to_string()).with_outline(&value.outline().to_string()),
        };
        self.text.push(&text, line, 0);
        self.outline.push(text.outline(), line, 0);
        if !text.is_harmless() {
            self.risky_values.push(RiskyValue { text, line, indented_by });
        }
    }

    pub(crate) fn into_text(self) -> Text {
        Text::data(&self.text.text).with_outline(&self.outline.text)
    }

    /// The objects as JSON.
    pub(crate) fn objects(&self, last_key_wins: bool) -> Result<Vec<String>, Failure> {
        if !self.risky_values.is_empty() {
            self.check_structure()?;
        }
        let documents = witgate_yaml::parse_with(&self.text.text, Options { last_key_wins, ..Options::default() });
        let documents = documents.map_err(|error| self.text.failure(&error))?;
        witgate_engine_kit::objects(&documents).map_err(|(line, cause)| (self.text.source(line), cause))
    }

    /// The text must have the outline's maps and lists, and in its scalars all that the template wrote there.
    fn check_structure(&self) -> Result<(), Failure> {
        let ParsedOutline { scalars: outlined, shape: expected, .. } = &*ParsedOutline::of(&self.outline);
        let mut fitting = 0;
        let found = self.text.shape(|number, scalar| {
            fitting = number;
            expected.is_err() || outlined.get(number).is_some_and(|outline| text::fits(scalar, outline))
        });
        match (expected, found) {
            (Ok(expected), Ok(found)) if *expected == found => Ok(()),
            (Err(error), Err(_)) => Err(self.outline.failure(error)),
            (Err(error), Ok(_)) => Err(self.refusal(self.outline.source(error.line))),
            (Ok(_), _) => Err(self.refusal(self.line_of_data(outlined, fitting))),
        }
    }

    fn refusal(&self, line: usize) -> Failure {
        let conversion = self.risky_values.iter().filter(|value| value.line == line).find_map(RiskyValue::conversion);
        (line, format!("{CHANGES_STRUCTURE}{}", conversion.unwrap_or_default()))
    }

    /// The line of the last scalar with data up to the one numbered `near`, or else of the first after it.
    fn line_of_data(&self, outlined: &[String], near: usize) -> usize {
        let has_data = |scalar: &String| scalar.contains(text::is_token);
        let with_data =
            outlined.iter().take(near + 1).rposition(has_data).or_else(|| outlined.iter().position(has_data));
        let stopped = self.outline.shape(|number, _| Some(number) != with_data).err();
        let in_comment = || self.outline.text.lines().position(|line| line.contains(text::is_token)).map(|at| at + 1);
        self.outline.source(stopped.map(|error| error.line).or_else(in_comment).unwrap_or(1))
    }
}
