//! The Go template engine: renders `text/template` sources, with sprig's deterministic functions, to objects.
//!
//! As in Helm, the printed text is read as YAML, so a printed `5` is a number. Each render therefore also writes an
//! outline, in which a token stands for every piece of data, and is refused unless both have the same structure.
//!
//! The parser and `printf` are `gotmpl`'s. Its interpreter has no structs, no dictionaries that can change and no line
//! numbers, so that part is here.

mod execute;
mod functions;
mod output;
mod parse;
mod subject;
mod text;
mod value;

use functions::Functions;
pub use functions::names as function_names;
use parse::Template;
use serde_json::Value as Json;
use value::Value;
use witgate_engine_kit::{Diagnostic, Language, Lookups, Source};

witgate_engine_kit::export_engine!(GoTemplate);

#[derive(Default)]
pub struct GoTemplate {
    functions: Functions,
}

pub struct Program {
    templates: Vec<Template>,
    /// None in namespace-configuration-operator's dialect, which also lets the last of two equal keys win.
    parameters: Option<Json>,
}

/// The objects of a kept answer, as a list.
#[derive(Clone)]
pub struct Objects(Value);

/// A cause, and its line of the template.
type Failure = (usize, String);

impl Language for GoTemplate {
    type Program = Program;
    type Input = Json;
    type Objects = Objects;

    fn load(&self, source: Source, parameters: &str) -> Result<Program, Diagnostic> {
        let parameters = match &*source.dialect {
            "nco" => None,
            "" => Some(serde_json::from_str(parameters).map_err(|error| Diagnostic::new("parameters", error))?),
            other => return Err(Diagnostic::new("", format!("there is no dialect {other:?} of Go templates"))),
        };
        let templates = source.files.into_iter().map(|file| Template::parse(file, &self.functions));
        Ok(Program { templates: templates.collect::<Result<_, _>>()?, parameters })
    }

    fn input(&self, json: &str) -> Result<Json, String> {
        serde_json::from_str(json).map_err(|error| error.to_string())
    }

    fn objects(&self, json: &[String]) -> Result<Objects, String> {
        Value::from_objects(json, true).map(Objects)
    }

    fn render(&self, program: &Program, subject: &Json, lookups: &Lookups<Objects>) -> Result<Vec<String>, String> {
        let mut objects = Vec::new();
        for template in &program.templates {
            let run = |copies_kept| {
                // Made afresh, since `set` and `merge` change their argument.
                let dot = subject::dot(subject, program.parameters.as_ref());
                execute::run(template, &self.functions, lookups, copies_kept, &dot)
            };
            let output =
                run(false).or_else(|failure| if execute::changes_kept(&failure) { run(true) } else { Err(failure) });
            let rendered = output.and_then(|output| output.objects(program.parameters.is_none()));
            objects.extend(rendered.map_err(|(line, cause)| match program.parameters {
                None => format!("{}: line {line}: {cause}", template.name),
                Some(_) => format!("line {line}: {cause}"),
            })?);
        }
        Ok(objects)
    }
}
