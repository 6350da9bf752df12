//! The command line. Without `--dir` wasmtime grants no files, so every argument is the text itself.

use lexopt::{Arg, Parser, ValueExt};
use serde_json::{Value, json};
use witgate_semantics::{
    names::{is_label, quoted},
    request::Operation,
};

use crate::{Result, bindings::Description, input, stdio::plain};

const OPERATIONS: [Operation; 4] = [Operation::Create, Operation::Update, Operation::Delete, Operation::Connect];

pub(crate) struct Options {
    /// A map.
    pub(crate) parameters: Value,
    pub(crate) fixtures: Vec<Value>,
    pub(crate) namespace: String,
    pub(crate) operation: Option<Operation>,
    pub(crate) old_object: Option<Value>,
    pub(crate) expands: bool,
    pub(crate) other_namespaces: bool,
    pub(crate) as_json: bool,
}

impl Options {
    /// None for `--help`. The first argument is the program.
    pub(crate) fn parse(arguments: &[String], is_policy: bool) -> Result<Option<Self>> {
        let mut options = Self {
            parameters: Value::Null,
            fixtures: Vec::new(),
            namespace: "default".to_owned(),
            operation: None,
            old_object: None,
            expands: true,
            other_namespaces: false,
            as_json: false,
        };
        let misused = |error: lexopt::Error| format!("{error}; see --help");
        let mut parser = Parser::from_iter(arguments);
        let value = |parser: &mut Parser| parser.value().and_then(ValueExt::string).map_err(misused);
        while let Some(argument) = parser.next().map_err(misused)? {
            match argument {
                Arg::Short('h') | Arg::Long("help") => return Ok(None),
                Arg::Short('p') | Arg::Long("parameters") if options.parameters.is_null() => {
                    options.parameters = input::map("--parameters", &value(&mut parser)?)?;
                }
                Arg::Short('p') | Arg::Long("parameters") => return Err("give --parameters once".to_owned()),
                Arg::Long("fixture") => options.fixtures.extend(input::argument("--fixture", &value(&mut parser)?)?),
                Arg::Short('n') | Arg::Long("namespace") => options.namespace = value(&mut parser)?,
                Arg::Short('o') | Arg::Long("output") => {
                    let formats = [if is_policy { "text" } else { "yaml" }, "json"];
                    options.as_json = one_of("--output", &value(&mut parser)?, &formats)? == 1;
                }
                Arg::Long("operation") if is_policy => {
                    let position = one_of("--operation", &value(&mut parser)?, &OPERATIONS.map(Operation::name))?;
                    options.operation = Some(OPERATIONS[position]);
                }
                Arg::Long("old-object") if is_policy => {
                    let objects = <[Value; 1]>::try_from(input::argument("--old-object", &value(&mut parser)?)?);
                    options.old_object = Some(objects.map(|[only]| only).map_err(|_| "--old-object takes one object")?);
                }
                Arg::Long("no-expand") if is_policy => options.expands = false,
                Arg::Long("allow-other-namespaces") if !is_policy => options.other_namespaces = true,
                Arg::Value(value) => {
                    return Err(format!(
                        "unexpected argument {value:?}; objects come on standard input, as in `< FILE`"
                    ));
                }
                other => return Err(misused(other.unexpected())),
            }
        }
        options.checked().map(Some)
    }

    fn checked(mut self) -> Result<Self> {
        if !is_label(&self.namespace) {
            return Err(format!("--namespace: {} cannot name a namespace", quoted(&self.namespace)));
        }
        if self.old_object.is_some() && *self.operation.get_or_insert(Operation::Update) != Operation::Update {
            return Err("--old-object goes only with --operation UPDATE".to_owned());
        }
        if self.parameters.is_null() {
            self.parameters = json!({});
        }
        Ok(self)
    }
}

/// The position of the choice.
fn one_of(flag: &str, given: &str, choices: &[&str]) -> Result<usize> {
    let chosen = choices.iter().position(|choice| choice.eq_ignore_ascii_case(given));
    let refusal = || format!("{flag}: expected one of {}, found {}", choices.join(", "), quoted(given));
    chosen.ok_or_else(refusal)
}

const POLICY: &str = "\
Judges the objects or AdmissionReviews on standard input. Exits with 0 if all are allowed, and otherwise with 1 and
the messages. A policy that mutates prints the objects that it allows, as it leaves them.";

const TEMPLATE: &str = "Prints the objects that it generates for the subjects on standard input.";

const POLICY_OPTIONS: &str = "      --operation NAME          CREATE (the default), UPDATE, DELETE or CONNECT
      --old-object TEXT         The object before an UPDATE [default: the object itself]
      --no-expand               Does not judge the Pods and other objects that workloads lead to
  -o, --output FORMAT           text (the default) or json";

const TEMPLATE_OPTIONS: &str = "      --allow-other-namespaces  Lets objects be outside their subject's namespace
  -o, --output FORMAT           yaml (the default) or json";

pub(crate) fn help(program: &str, is_policy: bool, description: &Description) -> String {
    let (about, more_options) = if is_policy { (POLICY, POLICY_OPTIONS) } else { (TEMPLATE, TEMPLATE_OPTIONS) };
    let schema = description.parameters_schema.as_ref().and_then(|text| serde_json::from_str::<Value>(text).ok());
    let schema = schema.map(|schema| format!("\nThe parameters' schema:\n{}", witgate_yaml::to_string(&schema)));
    let schema = schema.unwrap_or_default();
    let summary = plain(&description.summary);
    let program = plain(program);
    format!(
        "{summary}

{about}

Usage: wasmtime run {program} [OPTIONS] < OBJECTS

Options:
  -p, --parameters TEXT         As spec.parameters
      --fixture TEXT            Objects for lookups to find, Namespaces included. Repeat it for more
  -n, --namespace NAME          The namespace of the objects that name none [default: default]
{more_options}
  -h, --help

TEXT is YAML or JSON, and not a path: write --fixture \"$(cat FILE)\".
{schema}"
    )
}
