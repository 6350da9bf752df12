//! The Jinja engine: renders a template to Kubernetes objects.
//!
//! Only the template's own text is ever read as YAML. A render yields [pieces](text::Piece), each either such text or a
//! printed value. The values stand in the YAML as opaque tokens, and replace them once the structure is settled.

mod capture;
mod compile;
mod data;
mod filters;
mod gather;
mod lookup;
mod output;
mod text;

use minijinja::{Environment, Error, UndefinedBehavior, Value, context};
use witgate_engine_kit::{Diagnostic, ImageQuery, Language, Lookups, PENDING, Source};

witgate_engine_kit::export_engine!(Jinja);

/// Bounds nested macro calls and loops to what the stack holds.
const RECURSION_LIMIT: usize = 250;

pub struct Jinja {
    environment: Environment<'static>,
}

pub struct Template {
    compiled: compile::Compiled,
    parameters: Value,
}

impl Default for Jinja {
    fn default() -> Self {
        let mut environment = Environment::new();
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        environment.set_recursion_limit(RECURSION_LIMIT);
        // This makes an error name the expression that is undefined.
        environment.set_debug(true);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        capture::register(&mut environment);
        filters::register(&mut environment);
        gather::register(&mut environment);
        Self { environment }
    }
}

impl Language for Jinja {
    type Program = Template;
    type Input = Value;
    type Objects = Value;

    fn load(&self, source: Source, parameters: &str) -> Result<Template, Diagnostic> {
        let compiled = compile::load(&self.environment, source.into_only_file()?)?;
        let parameters = match serde_json::from_str(parameters) {
            Ok(serde_json::Value::Null) => context! {},
            Ok(parameters) => data::from_json(&parameters),
            Err(error) => return Err(Diagnostic::new("parameters", error)),
        };
        Ok(Template { compiled, parameters })
    }

    fn input(&self, json: &str) -> Result<Value, String> {
        data::object(json).map_err(|error| error.to_string())
    }

    fn objects(&self, json: &[String]) -> Result<Value, String> {
        lookup::list(json)
    }

    fn render(&self, template: &Template, subject: &Value, lookups: &Lookups<Value>) -> Result<Vec<String>, String> {
        let variables = context! {
            subject => subject.clone(),
            parameters => template.parameters.clone(),
            lookup => lookup::function(lookups.clone(), None),
            lookup_image => lookup::of_image(ImageQuery::Image, lookups.clone(), None),
            lookup_signatures => lookup::of_image(ImageQuery::Signatures, lookups.clone(), None),
        };
        let pieces = compile::run(&self.environment, &template.compiled, variables);
        if lookups.is_gathering() {
            let variables = context! {
                subject => subject.clone(),
                parameters => template.parameters.clone(),
                lookup => lookup::function(lookups.clone(), Some(PENDING)),
                lookup_image => lookup::of_image(ImageQuery::Image, lookups.clone(), Some(PENDING)),
                lookup_signatures => lookup::of_image(ImageQuery::Signatures, lookups.clone(), Some(PENDING)),
                fail => Value::from_function(|_: Value| PENDING),
            };
            // An error only ends the search. If it is real, a later round meets it again.
            let _ = compile::gather(&self.environment, &template.compiled, variables);
        }
        let objects = pieces.map_err(|error| (error.line().unwrap_or(1), cause(&error))).and_then(output::objects);
        objects.map_err(|(line, cause)| format!("line {line}: {cause}"))
    }
}

/// An error's message without its place.
fn cause(error: &Error) -> String {
    match (error.kind(), error.detail()) {
        (minijinja::ErrorKind::SyntaxError, Some(detail)) => format!("syntax error: {detail}"),
        (minijinja::ErrorKind::InvalidOperation | minijinja::ErrorKind::UndefinedError, Some(detail)) => {
            detail.to_owned()
        }
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    }
}

/// An error of a filter or function.
fn invalid(cause: impl ToString) -> Error {
    Error::new(minijinja::ErrorKind::InvalidOperation, cause.to_string())
}
