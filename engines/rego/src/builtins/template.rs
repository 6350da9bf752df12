//! `strings.render_template`.
//!
//! It has Go's own functions and plain data, so `gotmpl` runs all of it. The Go template engine builds on the same crate,
//! but adds sprig, structs and YAML, which would only make this engine larger.

use std::sync::Arc;

use gotmpl::{Template, TemplateError, parse::Parser};
use witgate_engine_kit::go::template::{check_names, end_trimming_at_comments, stray_end};

use super::{Arguments, Builtin, Context, encoding::as_json, expansive};
use crate::value::{Value, View, number};

pub(super) const BUILTINS: &[Builtin] = &[expansive("strings.render_template", 2, render)];

const FUNCTIONS: &str = "and call eq ge gt html index js le len lt ne not or print printf println slice urlquery";

fn render(cx: &mut Context, &[source, variables, ..]: &Arguments) -> Option<Value> {
    variables.as_object()?;
    let source = end_trimming_at_comments(source.as_str()?.to_owned()).ok().filter(|source| is_well_formed(source))?;
    // The limits on time and memory bound its loops.
    let template = Template::new("template").max_range_iters(0).parse(&source).ok()?;
    match template.execute_to_string(&export(as_json(cx, variables)?)?) {
        Ok(text) => cx.string(text.replace("<no value>", "<undefined>")),
        Err(TemplateError::RecursionLimit) => cx.fail(None, "strings.render_template: templates are nested too deeply"),
        Err(_) => None,
    }
}

fn is_well_formed(source: &str) -> bool {
    let Ok((body, definitions)) = Parser::new(source, "{{", "}}").and_then(Parser::parse) else { return false };
    let check = |name: &str| FUNCTIONS.split(' ').any(|known| known == name).then_some(()).ok_or_else(String::new);
    stray_end(source).is_none()
        && definitions.iter().map(|one| &one.body).chain([&body]).all(|body| check_names(body, &check).is_ok())
}

fn export(value: Value) -> Option<gotmpl::Value> {
    Some(match value.view() {
        View::Null => gotmpl::Value::Nil,
        View::Bool(truth) => gotmpl::Value::Bool(truth),
        // OPA hands a number over as its text, so 0 is true and equals "0".
        View::Integer(_) | View::Decimal(_) => gotmpl::Value::String(number::text(&value)?.into()),
        View::String(text) => gotmpl::Value::String(text.into()),
        View::Array(items) | View::Set(items) => {
            gotmpl::Value::List(items.iter().copied().map(export).collect::<Option<_>>()?)
        }
        View::Object(entries) => {
            let entries = entries.iter().map(|[key, value]| Some((key.as_str()?.into(), export(*value)?)));
            gotmpl::Value::Map(Arc::new(entries.collect::<Option<_>>()?))
        }
    })
}
