//! `json.match_schema` and `json.verify_schema`, for drafts 4, 6 and 7 and their mixture.
//!
//! Policies pass the errors on to users, so these have OPA's fields and words. The crates for JSON Schema have others,
//! read patterns and formats differently, and would add Unicode and URL libraries to every instance of the engine.

mod formats;
mod references;
mod validate;
mod verify;

use references::References;

use super::{
    Arguments, Builtin, Context,
    encoding::{as_json, read_json},
    pure,
};
use crate::value::{Value, View, number, text::write_json_string};

pub(super) const BUILTINS: &[Builtin] = &[
    pure("json.match_schema", 2, match_schema),
    pure("json.verify_schema", 1, |cx, &[schema, ..]| {
        let cause = Schema::read(cx, schema).err().map(|cause| cx.heap.string(&format!("jsonschema: {cause}")));
        cx.array([cause.is_none().into(), cause.unwrap_or(Value::NULL)])
    }),
];

/// Levels of schemas that apply within each other. It ends a reference that leads back to itself.
const MAX_DEPTH: usize = 512;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Draft {
    Four,
    Six,
    Seven,
    /// For a schema that names none of the three.
    Mixed,
}

/// A schema that has been verified.
struct Schema {
    root: Value,
    draft: Draft,
    references: References,
}

impl Schema {
    fn read(cx: &mut Context, argument: Value) -> Result<Self, String> {
        let root = document(cx, argument)?;
        if root.as_object().is_none() && root.as_bool().is_none() {
            return Err("schema is invalid".to_owned());
        }
        let named =
            root.field("$schema").map(|url| url.as_str().ok_or("$schema must be of type string")).transpose()?;
        let draft = match named.map(|url| url.strip_suffix('#').unwrap_or(url)) {
            Some("http://json-schema.org/draft-04/schema") => Draft::Four,
            Some("http://json-schema.org/draft-06/schema") => Draft::Six,
            Some("http://json-schema.org/draft-07/schema") => Draft::Seven,
            _ => Draft::Mixed,
        };
        let schema = Self { root, draft, references: References::of(root)? };
        verify::verify(cx, &schema)?;
        Ok(schema)
    }

    /// A keyword's value, unless the schema's draft is older than the keyword.
    fn keyword(&self, schema: Value, name: &str) -> Option<Value> {
        let value = *schema.field(name)?;
        let since = match name {
            "const" | "contains" | "propertyNames" => Draft::Six,
            "if" | "then" | "else" => Draft::Seven,
            _ => Draft::Four,
        };
        (self.draft >= since).then_some(value)
    }
}

fn match_schema(cx: &mut Context, &[given, schema, ..]: &Arguments) -> Option<Value> {
    let given = document(cx, given).ok()?;
    let schema = Schema::read(cx, schema).ok()?;
    let errors = validate::errors(cx, &schema, given)?;
    let objects = errors.iter().map(|validate::Error { kind, field, description }| {
        let whole = format!("{field}: {description}");
        let fields = [("type", *kind), ("field", field), ("desc", description), ("error", &whole)];
        let mut entries = fields.map(|(name, text)| [cx.heap.string(name), cx.heap.string(text)]);
        cx.heap.object(&mut entries)
    });
    let objects: Vec<_> = objects.collect();
    let parts = [objects.is_empty().into(), cx.array(objects)?];
    cx.array(parts)
}

fn document(cx: &mut Context, argument: Value) -> Result<Value, &'static str> {
    match argument.view() {
        View::String(text) => read_json(cx, text),
        View::Object(_) | View::Array(_) => as_json(cx, argument),
        _ => return Err("wrong type, expected string or object"),
    }
    .ok_or("invalid JSON string")
}

fn items(list: Option<&Value>) -> &[Value] {
    list.and_then(Value::as_array).unwrap_or_default()
}

fn entries(object: Option<&Value>) -> impl Iterator<Item = (&str, Value)> {
    object.and_then(Value::as_object).into_iter().flatten().filter_map(|[key, value]| Some((key.as_str()?, *value)))
}

/// JSON with each number rounded to a float, which is how OPA compares and prints the values of `enum` and `const`.
fn comparable(value: Value) -> String {
    let joined = |parts: Vec<String>| parts.join(",");
    let mut text = String::new();
    match value.view() {
        View::String(string) => write_json_string(&mut text, string),
        View::Array(items) => text = format!("[{}]", joined(items.iter().copied().map(comparable).collect())),
        View::Object(entries) => {
            text = format!("{{{}}}", joined(entries.iter().map(|entry| entry.map(comparable).join(":")).collect()));
        }
        _ => {
            text = match number::to_f64(value) {
                Some(float) if float == 0.0 || (1e-6..1e21).contains(&float.abs()) => float.to_string(),
                Some(float) if float.abs() < 1.0 => format!("{float:e}"),
                Some(float) => format!("{float:e}").replace('e', "e+"),
                None => value.to_string(),
            }
        }
    }
    text
}
