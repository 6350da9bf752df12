//! Why OPA would refuse a schema. Of several causes, it may name another.

use std::collections::BTreeSet;

use super::{Draft, Schema, comparable, entries, items, references::Unresolved};
use crate::{
    builtins::{Context, patterns::matches},
    value::Value,
};

const TYPES: &str = "array boolean integer number null object string";

type Verified = Result<(), String>;

pub(super) fn verify(cx: &mut Context, whole: &Schema) -> Verified {
    let mut verifier = Verifier { cx, whole, waiting: vec![whole.root] };
    let mut seen = BTreeSet::new();
    while let Some(schema) = verifier.waiting.pop() {
        if seen.insert(schema.bits()) {
            verifier.schema(schema)?;
        }
    }
    Ok(())
}

struct Verifier<'a> {
    cx: &'a mut Context,
    whole: &'a Schema,
    waiting: Vec<Value>,
}

impl Verifier<'_> {
    fn schema(&mut self, schema: Value) -> Verified {
        if schema.as_bool().is_some() && self.whole.draft > Draft::Four {
            return Ok(());
        }
        require(schema.as_object().is_some(), || "Expected: Valid Schema, given: Invalid JSON".to_owned())?;
        let target = self.whole.references.target(schema);
        for (name, _) in entries(Some(&schema)) {
            let counts = target.is_none() || ["id", "$id", "definitions", "title", "description"].contains(&name);
            if let Some(value) = self.whole.keyword(schema, name).filter(|_| counts) {
                self.keyword(schema, name, value)?;
            }
        }
        match target {
            None => Ok(()),
            Some(Ok(target)) => self.inner([target], || "Valid Schema must be of type object".to_owned()),
            Some(Err(Unresolved::Invalid(cause))) => Err(cause),
            // To call the schema invalid would leave `json.match_schema` undefined, which may admit the object.
            Some(Err(Unresolved::Remote)) => {
                const CAUSE: &str = "a JSON Schema has a $ref to another document, and witgate fetches none";
                self.cx.fail(None, CAUSE);
                Err(CAUSE.to_owned())
            }
        }
    }

    /// Takes up schemas within a schema.
    fn inner(&mut self, schemas: impl IntoIterator<Item = Value>, cause: impl Fn() -> String) -> Verified {
        schemas.into_iter().try_for_each(|schema| {
            self.waiting.push(schema);
            require(schema.as_object().is_some() || schema.as_bool().is_some(), &cause)
        })
    }

    fn keyword(&mut self, schema: Value, name: &str, value: Value) -> Verified {
        let draft = self.whole.draft;
        let expected = |wanted: &str| format!("Invalid type. Expected: {wanted}, given: {name}");
        let must_be = |wanted: &str| format!("{name} must be {wanted}");
        let (is_object, is_bool) = (value.as_object().is_some(), value.as_bool().is_some());
        let list = || value.as_array().ok_or_else(|| must_be("of an array"));
        let values = || entries(Some(&value)).map(|(_, inner)| inner);
        match name {
            "id" if draft != Draft::Four && draft != Draft::Mixed => {}
            "$id" if draft == Draft::Four || draft == Draft::Mixed && schema.field("id").is_some() => {}
            "id" | "$id" | "$ref" | "title" | "description" | "format" | "pattern" => {
                let text = value.as_str().ok_or_else(|| expected("string"))?;
                require(name != "pattern" || matches(self.cx, text, "").is_some(), || must_be("a valid regex"))?;
            }
            "type" => types(value)?,
            "definitions" => {
                require(is_object, || expected("Array Of Schemas"))?;
                self.inner(values(), || expected("Array Of Schemas"))?;
            }
            "properties" => {
                require(is_object, || "Properties must be of type object".to_owned())?;
                self.waiting.extend(values());
            }
            "patternProperties" => {
                require(is_object, || expected("Valid Schema"))?;
                for (pattern, inner) in entries(Some(&value)) {
                    require(matches(self.cx, pattern, "").is_some(), || format!("Invalid regex pattern '{pattern}'"))?;
                    self.waiting.push(inner);
                }
            }
            "dependencies" => {
                require(is_object, || must_be("of type object"))?;
                let is_names = |inner: &Value| inner.as_array().is_some_and(|all| all.iter().all(is_string));
                let cause = || "Dependency must be of type Schema Or Array Of Strings".to_owned();
                self.inner(values().filter(|inner| !is_names(inner)), cause)?;
            }
            "additionalProperties" | "additionalItems" if !is_bool => {
                self.inner([value], || expected("boolean/Valid Schema"))?;
            }
            "propertyNames" => {
                self.inner([value], || "Invalid type. Expected: Valid Schema, given: patternProperties".to_owned())?;
            }
            "items" => {
                let all = value.as_array().unwrap_or(std::slice::from_ref(&value));
                self.inner(all.iter().copied(), || expected("Valid Schema/Array Of Schemas"))?;
            }
            "contains" => self.waiting.push(value),
            "not" | "if" | "then" | "else" => self.inner([value], || must_be("of an object"))?,
            "oneOf" | "anyOf" | "allOf" => self.waiting.extend(list()?),
            "required" | "enum" => {
                require(name == "enum" || list()?.iter().all(is_string), || expected("string"))?;
                let distinct: BTreeSet<_> = list()?.iter().copied().map(comparable).collect();
                require(distinct.len() == list()?.len(), || format!("{name} items must be unique"))?;
            }
            "uniqueItems" => require(is_bool, || must_be("of a boolean"))?,
            "multipleOf" => {
                require(value.is_number(), || expected("Number"))?;
                require(value > Value::index(0), || must_be("strictly greater than 0"))?;
            }
            "minimum" | "maximum" => require(value.is_number(), || must_be("of a Number"))?,
            "exclusiveMinimum" | "exclusiveMaximum" => {
                let (fits, wanted) = match draft {
                    Draft::Four => (is_bool, "boolean"),
                    Draft::Mixed => (is_bool || value.is_number(), "boolean/number"),
                    Draft::Six | Draft::Seven => (value.is_number(), "number"),
                };
                require(fits, || expected(wanted))?;
                let bound = if name == "exclusiveMinimum" { "minimum" } else { "maximum" };
                require(!is_bool || schema.field(bound).is_some(), || {
                    format!("{name} cannot be used without {bound}")
                })?;
            }
            "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties" => {
                require(value.as_i64().is_some(), || must_be("of an integer"))?;
                require(value >= Value::index(0), || must_be("greater than or equal to 0"))?;
                let most = name.replace("min", "max");
                let is_above = schema.field(&most).is_some_and(|most| most.is_number() && value > *most);
                require(!is_above || name == "minItems", || format!("{name} cannot be greater than {most}"))?;
            }
            _ => {}
        }
        Ok(())
    }
}

fn types(value: Value) -> Verified {
    let all = if is_string(&value) { std::slice::from_ref(&value) } else { items(Some(&value)) };
    let misfit = || "Invalid type. Expected: type, given: string/Array Of Strings".to_owned();
    require(is_string(&value) || value.as_array().is_some(), misfit)?;
    for (at, item) in all.iter().enumerate() {
        let name = item.as_str().ok_or_else(misfit)?;
        require(TYPES.split(' ').any(|known| known == name), || {
            format!("has a primitive type that is NOT VALID -- given: /{name}/ Expected valid values are:[{TYPES}]")
        })?;
        require(!all[..at].contains(item), || format!("{name} type is duplicated"))?;
    }
    Ok(())
}

fn is_string(value: &Value) -> bool {
    value.as_str().is_some()
}

fn require(holds: bool, cause: impl FnOnce() -> String) -> Verified {
    if holds { Ok(()) } else { Err(cause()) }
}
