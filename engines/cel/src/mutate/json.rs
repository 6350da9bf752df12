//! The JSON form of CEL's values.

use base64::{Engine, prelude::BASE64_STANDARD};
use cel::common::{
    types::{CelBool, CelDouble, CelDuration, CelInt, CelMapKey, CelNull, CelTimestamp, CelUInt},
    value::{BuiltinRef, Val},
};
use serde_json::{Map, Number, Value};

use crate::{library::time, value};

/// For a JSON Patch or a lookup. If the value is a typed literal, the literals in it must be named after it.
pub(crate) fn of(value: &dyn Val) -> Result<Value, String> {
    Writer { name: value::literal_name(value).map(str::to_owned), is_configuration: false }.write(value)
}

/// For an ApplyConfiguration, which takes fewer types.
pub(super) fn of_configuration(value: &dyn Val) -> Result<Map<String, Value>, String> {
    let mut writer = Writer { name: Some("Object".to_owned()), is_configuration: true };
    match value::literal_name(value).map(|_| writer.write(value)).transpose()? {
        Some(Value::Object(fields)) => Ok(fields),
        _ => Err(format!("it must evaluate to Object but got {}", value.get_type().name())),
    }
}

struct Writer {
    /// The name that a typed literal must have here.
    name: Option<String>,
    is_configuration: bool,
}

impl Writer {
    fn write(&mut self, value: &dyn Val) -> Result<Value, String> {
        let literal = value::literal_name(value);
        if let Some((found, expected)) = literal.zip(self.name.as_deref()).filter(|(found, expected)| found != expected)
        {
            return Err(format!("the literal {found} must be named {expected}, after its field"));
        }
        let written = match value.as_builtin() {
            BuiltinRef::String(text) => Some(text.inner().into()),
            BuiltinRef::List(items) => return items.inner().iter().map(|item| self.write(&**item)).collect(),
            BuiltinRef::Map(entries) => {
                // A map has no order, and the same object must give the same error.
                let mut entries: Vec<_> = entries.inner().iter().collect();
                entries.sort_by_key(|(key, _)| *key);
                return entries.into_iter().map(|(key, field)| self.entry(key, &**field, literal.is_some())).collect();
            }
            BuiltinRef::Optional(optional) => return self.write(optional.inner().ok_or("an optional has no value")?),
            BuiltinRef::Bytes(bytes) if !self.is_configuration => Some(BASE64_STANDARD.encode(bytes.inner()).into()),
            _ => self.scalar(value),
        };
        written.ok_or_else(|| format!("an object cannot hold this {}", value.get_type().name()))
    }

    fn entry(&mut self, key: &CelMapKey<'_>, field: &dyn Val, is_of_literal: bool) -> Result<(String, Value), String> {
        let CelMapKey::String(key) = key else { return Err("the keys of an object must be strings".to_owned()) };
        let outer = self.name.as_ref().map_or(0, String::len);
        if let Some(name) = self.name.as_mut().filter(|_| is_of_literal) {
            name.extend([".", key.inner()]);
        }
        let field = self.write(field)?;
        if let Some(name) = &mut self.name {
            name.truncate(outer);
        }
        Ok((key.inner().to_owned(), field))
    }

    fn scalar(&self, value: &dyn Val) -> Option<Value> {
        if let Some(number) = value.downcast_ref::<CelInt>() {
            Some((*number.inner()).into())
        } else if let Some(truth) = value.downcast_ref::<CelBool>() {
            Some((*truth.inner()).into())
        } else if let Some(&number) = value.downcast_ref::<CelDouble>().map(CelDouble::inner) {
            let is_whole = number.fract() == 0.0 && number.abs() < i64::MAX as f64;
            if is_whole { Some((number as i64).into()) } else { Number::from_f64(number).map(Value::Number) }
        } else if value.downcast_ref::<CelNull>().is_some() {
            Some(Value::Null)
        } else if self.is_configuration {
            None
        } else if let Some(number) = value.downcast_ref::<CelUInt>() {
            Some((*number.inner()).into())
        } else if let Some(span) = value.downcast_ref::<CelDuration>() {
            Some(time::duration_text(span).into())
        } else {
            value.downcast_ref::<CelTimestamp>().map(|moment| time::timestamp_text(moment).into())
        }
    }
}
