//! `lookup(apiVersion, kind, name=…, namespace=…, selector=…)`, `lookup_image` and `lookup_signatures`.

use minijinja::{
    Error, Value,
    value::{Kwargs, ValueKind},
};
use witgate_engine_kit::{Found, ImageQuery, Lookups, Query};

use crate::{data, invalid};

/// An unanswered lookup gives `placeholder`. Without one, it ends the render.
pub(crate) fn function(lookups: Lookups<Value>, placeholder: Option<&'static str>) -> Value {
    Value::from_function(move |api_version: String, kind: String, named: Kwargs| -> Result<Value, Error> {
        let text = |argument| given(&named, argument)?.map(|value| nonempty(argument, &value)).transpose();
        let name = text("name")?;
        let namespace = text("namespace")?;
        let label_selector = given(&named, "selector")?.map(|value| selector(&value)).transpose()?;
        named.assert_all_used()?;
        if name.is_some() && label_selector.is_some() {
            return Err(invalid("lookup takes a name or a selector, not both"));
        }
        let wants_one = name.is_some();
        find(&lookups, Query { api_version, kind, namespace, name, label_selector }, wants_one, placeholder)
    })
}

/// As [`function`].
pub(crate) fn of_image(query: ImageQuery, lookups: Lookups<Value>, placeholder: Option<&'static str>) -> Value {
    Value::from_function(move |argument: Value| -> Result<Value, Error> {
        find(&lookups, query.with(data::to_json(&argument)?.to_string()), true, placeholder)
    })
}

fn find(lookups: &Lookups<Value>, query: Query, wants_one: bool, placeholder: Option<&str>) -> Result<Value, Error> {
    let found = match lookups.find(query) {
        Ok(found) => found,
        Err(unanswered) => return placeholder.map(Value::from).ok_or_else(|| invalid(unanswered)),
    };
    let objects = match found {
        Found::Json(json) => list(json),
        Found::Kept(objects) => objects.clone(),
    };
    let objects = objects.map_err(invalid)?;
    Ok(if wants_one { objects.try_iter()?.next().unwrap_or(().into()) } else { objects })
}

pub(crate) fn list(json: &[String]) -> Result<Value, String> {
    json.iter().map(|object| data::object(object).map_err(|error| error.to_string())).collect()
}

/// An argument that is written but undefined or none is an error: leaving it out would widen the lookup.
fn given(named: &Kwargs, argument: &str) -> Result<Option<Value>, Error> {
    if !named.has(argument) {
        return Ok(None);
    }
    named
        .get::<Option<Value>>(argument)?
        .map(Some)
        .ok_or_else(|| invalid(format!("lookup's {argument} is undefined or none")))
}

fn nonempty(argument: &str, value: &Value) -> Result<String, Error> {
    let text = value.as_str().filter(|text| !text.is_empty());
    text.map(str::to_owned).ok_or_else(|| invalid(format!("lookup's {argument} must be a string that is not empty")))
}

/// A map's keys and values are data, so they must not hold the selector's own syntax.
fn selector(value: &Value) -> Result<String, Error> {
    if value.kind() != ValueKind::Map {
        return nonempty("selector", value);
    }
    let label = |part: &Value| {
        let text = data::to_text(part)?;
        let is_label = text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
        if is_label { Ok(text) } else { Err(invalid("lookup's selector holds a key or value that no label can have")) }
    };
    let terms = value.try_iter()?.map(|key| Ok(format!("{}={}", label(&key)?, label(&value.get_item(&key)?)?)));
    Ok(terms.collect::<Result<Vec<_>, Error>>()?.join(","))
}
