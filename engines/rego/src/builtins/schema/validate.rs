//! The errors of a document under a schema that has been verified.

use std::{cmp::Ordering, collections::BTreeMap};

use num_bigint::BigInt;

use super::{MAX_DEPTH, Schema, comparable, entries, formats, items};
use crate::{
    builtins::{Context, patterns::matches},
    value::{
        Value, View,
        number::{self, Digits},
    },
};

const ROOT: &str = "(Root)";

pub(super) struct Error {
    pub(super) kind: &'static str,
    pub(super) field: String,
    pub(super) description: String,
}

#[derive(Default)]
struct Outcome {
    errors: Vec<Error>,
    /// How close the value came. Where no alternative fits, OPA adds the errors of the one with the highest score.
    score: i64,
}

impl Outcome {
    fn is_valid(&self) -> bool {
        self.errors.is_empty()
    }

    fn add(&mut self, other: Self) {
        self.errors.extend(other.errors);
        self.score += other.score;
    }
}

/// None if the policy has failed.
pub(super) fn errors(cx: &mut Context, whole: &Schema, document: Value) -> Option<Vec<Error>> {
    let mut validator = Validator { cx, whole, path: Vec::new(), depth: 0, outcome: Outcome::default() };
    validator.apply(whole.root, document)?;
    Some(validator.outcome.errors)
}

struct Validator<'a> {
    cx: &'a mut Context,
    whole: &'a Schema,
    /// The keys and indexes that lead to the value at hand.
    path: Vec<Value>,
    depth: usize,
    outcome: Outcome,
}

impl Validator<'_> {
    fn field(&self) -> String {
        let step = |step: &Value| step.as_str().map_or_else(|| step.to_string(), str::to_owned);
        if self.path.is_empty() { ROOT.to_owned() } else { self.path.iter().map(step).collect::<Vec<_>>().join(".") }
    }

    fn report(&mut self, kind: &'static str, description: impl Into<String>) {
        let error = Error { kind, field: self.field(), description: description.into() };
        self.outcome.add(Outcome { errors: vec![error], score: -2 });
    }

    /// Applies a schema, but keeps its outcome apart.
    fn attempt(&mut self, schema: Value, value: Value) -> Option<Outcome> {
        let outer = std::mem::take(&mut self.outcome);
        self.apply(schema, value)?;
        Some(std::mem::replace(&mut self.outcome, outer))
    }

    fn below<T>(&mut self, step: Value, visit: impl FnOnce(&mut Self) -> T) -> T {
        self.path.push(step);
        let result = visit(self);
        self.path.pop();
        result
    }

    fn apply(&mut self, schema: Value, value: Value) -> Option<()> {
        if self.depth == MAX_DEPTH {
            self.cx.fail(None, format!("a JSON Schema applies more than the limit of {MAX_DEPTH} levels deep"));
            return None;
        }
        self.depth += 1;
        if schema.is_false() {
            self.report("false", "False always fails validation");
        } else if let Some(target) = self.whole.references.target(schema) {
            self.apply(target.ok()?, value)?;
        } else if schema.as_object().is_some() && self.has_type(schema, value) {
            self.keywords(schema, value)?;
        }
        self.depth -= 1;
        Some(())
    }

    fn has_type(&mut self, schema: Value, value: Value) -> bool {
        let Some(types) = schema.field("type") else { return true };
        let names = types.as_array().unwrap_or(std::slice::from_ref(types));
        let given = if is_integer(value) { "integer" } else { value.type_name() };
        let fits = |name: &Value| name.as_str().is_some_and(|name| name == given || name == value.type_name());
        if names.is_empty() || names.iter().any(fits) {
            return true;
        }
        let expected = names.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(",");
        let expected = if names.len() > 1 { format!("[{expected}]") } else { expected };
        self.report("invalid_type", format!("Invalid type. Expected: {expected}, given: {given}"));
        false
    }

    fn keywords(&mut self, schema: Value, value: Value) -> Option<()> {
        self.combinations(schema, value)?;
        match value.view() {
            View::Array(all) => self.array(schema, all)?,
            View::Object(_) => self.object(schema, value)?,
            View::Integer(_) | View::Decimal(_) => self.number(schema, value)?,
            _ => {}
        }
        self.constants(schema, value);
        if let Some(text) = value.as_str() {
            self.string(schema, text)?;
        }
        for &[key, inner] in schema.field("properties").and_then(Value::as_object).unwrap_or_default() {
            if let Some(property) = value.as_object().and_then(|_| value.get(key)) {
                self.below(key, |validator| validator.apply(inner, property))?;
            }
        }
        // A point for the schema, and one for each group of keywords that has run.
        self.outcome.score += if matches!(value.view(), View::Null | View::Bool(_)) { 3 } else { 4 };
        Some(())
    }

    fn combinations(&mut self, schema: Value, value: Value) -> Option<()> {
        let any = items(schema.field("anyOf"));
        let (fitting, closest) = self.alternatives(any.iter(), 1, |validator, one| validator.attempt(*one, value))?;
        if fitting == 0 && !any.is_empty() {
            self.report("number_any_of", "Must validate at least one schema (anyOf)");
            self.outcome.add(closest);
        }
        let one = items(schema.field("oneOf"));
        let (fitting, closest) = self.alternatives(one.iter(), 2, |validator, one| validator.attempt(*one, value))?;
        if fitting != 1 && !one.is_empty() {
            self.report("number_one_of", "Must validate one and only one schema (oneOf)");
            self.outcome.add(closest);
        }
        let before = self.outcome.errors.len();
        items(schema.field("allOf")).iter().try_for_each(|one| self.apply(*one, value))?;
        if self.outcome.errors.len() > before {
            self.report("number_all_of", "Must validate all the schemas (allOf)");
        }
        if let Some(excluded) = schema.field("not")
            && self.attempt(*excluded, value)?.is_valid()
        {
            self.report("number_not", "Must not validate the schema (not)");
        }
        for (_, dependency) in entries(schema.field("dependencies")).filter(|(key, _)| value.field(key).is_some()) {
            let Some(names) = dependency.as_array() else {
                self.apply(dependency, value)?;
                continue;
            };
            for name in names.iter().filter_map(Value::as_str).filter(|name| value.field(name).is_none()) {
                self.report("missing_dependency", format!("Has a dependency on {name}"));
            }
        }
        let Some(condition) = self.whole.keyword(schema, "if") else { return Some(()) };
        let (branch, kind, description) = if self.attempt(condition, value)?.is_valid() {
            ("then", "condition_then", r#"Must validate "then" as "if" was valid"#)
        } else {
            ("else", "condition_else", r#"Must validate "else" as "if" was not valid"#)
        };
        schema.field(branch).map_or(Some(()), |branch| self.explained(*branch, value, kind, description))
    }

    /// Applies a schema that counts only if it fails. Its errors then follow one that says where it is from.
    fn explained(&mut self, schema: Value, value: Value, kind: &'static str, description: &str) -> Option<()> {
        let outcome = self.attempt(schema, value)?;
        if !outcome.is_valid() {
            self.report(kind, description);
            self.outcome.add(outcome);
        }
        Some(())
    }

    /// How many attempts succeed, up to `enough`. If none does, also the outcome of the closest.
    fn alternatives<T>(
        &mut self,
        all: impl Iterator<Item = T>,
        enough: usize,
        attempt: impl Fn(&mut Self, T) -> Option<Outcome>,
    ) -> Option<(usize, Outcome)> {
        let (mut fitting, mut closest) = (0, None::<Outcome>);
        for one in all {
            let outcome = attempt(self, one)?;
            fitting += usize::from(outcome.is_valid());
            if fitting == enough {
                break;
            }
            if closest.as_ref().is_none_or(|closest| outcome.score > closest.score) {
                closest = Some(outcome);
            }
        }
        Some((fitting, closest.filter(|_| fitting == 0).unwrap_or_default()))
    }

    fn constants(&mut self, schema: Value, value: Value) {
        if let Some(only) =
            self.whole.keyword(schema, "const").map(comparable).filter(|only| *only != comparable(value))
        {
            self.report("const", format!("{} does not match: {only}", self.field()));
        }
        let allowed: Vec<_> = items(schema.field("enum")).iter().copied().map(comparable).collect();
        if !allowed.is_empty() && !allowed.contains(&comparable(value)) {
            self.report("enum", format!("{} must be one of the following: {}", self.field(), allowed.join(", ")));
        }
    }

    /// The bounds that a count breaks: the least and the most.
    fn broken_bounds(schema: Value, [least, most]: [&str; 2], count: usize) -> [Option<Value>; 2] {
        let (count, bound) = (Value::index(count), |name| schema.field(name).copied());
        [bound(least).filter(|least| count < *least), bound(most).filter(|most| count > *most)]
    }

    fn array(&mut self, schema: Value, all: &[Value]) -> Option<()> {
        let of_items = schema.field("items");
        let (positional, further) =
            (items(of_items), schema.field("additionalItems").filter(|_| !items(of_items).is_empty()));
        let further =
            of_items.filter(|one| one.as_array().is_none()).or(further.filter(|one| one.as_object().is_some()));
        for (at, item) in all.iter().enumerate() {
            if let Some(inner) = positional.get(at).or(further) {
                self.below(Value::index(at), |validator| validator.apply(*inner, *item))?;
            }
        }
        if (1..all.len()).contains(&positional.len()) && schema.field("additionalItems") == Some(&Value::FALSE) {
            self.report("array_no_additional_items", "No additional items allowed on array");
        }
        let [least, most] = Self::broken_bounds(schema, ["minItems", "maxItems"], all.len());
        if let Some(least) = least {
            self.report("array_min_items", format!("Array must have at least {least} items"));
        }
        if let Some(most) = most {
            self.report("array_max_items", format!("Array must have at most {most} items"));
        }
        if schema.field("uniqueItems") == Some(&Value::TRUE) {
            let mut seen = BTreeMap::new();
            for (at, item) in all.iter().enumerate() {
                if let Some(earlier) = seen.insert(comparable(*item), at) {
                    self.report("unique", format!("array items[{earlier},{at}] must be unique"));
                }
            }
        }
        let Some(wanted) = self.whole.keyword(schema, "contains") else { return Some(()) };
        let (fitting, closest) = self.alternatives(all.iter().enumerate(), 1, |validator, (at, item)| {
            validator.below(Value::index(at), |validator| validator.attempt(wanted, *item))
        })?;
        if fitting == 0 {
            self.report("contains", "At least one of the items must match");
            self.outcome.add(closest);
        }
        Some(())
    }

    fn object(&mut self, schema: Value, value: Value) -> Option<()> {
        let all = value.as_object()?;
        let [least, most] = Self::broken_bounds(schema, ["minProperties", "maxProperties"], all.len());
        if let Some(least) = least {
            self.report("array_min_properties", format!("Must have at least {least} properties"));
        }
        if let Some(most) = most {
            self.report("array_max_properties", format!("Must have at most {most} properties"));
        }
        for name in items(schema.field("required")) {
            match value.get(*name) {
                Some(_) => self.outcome.score += 1,
                None => self.report("required", format!("{} is required", name.as_str()?)),
            }
        }
        for &[key, property] in all {
            let name = key.as_str()?;
            let mut has_pattern = false;
            for (pattern, inner) in entries(schema.field("patternProperties")) {
                if matches(self.cx, pattern, name)? {
                    has_pattern = true;
                    self.below(key, |validator| validator.apply(inner, property))?;
                }
            }
            self.outcome.score += i64::from(has_pattern);
            let is_described = has_pattern || schema.field("properties").is_some_and(|known| known.get(key).is_some());
            match schema.field("additionalProperties").filter(|_| !is_described) {
                Some(further) if further.is_false() => {
                    self.report(
                        "additional_property_not_allowed",
                        format!("Additional property {name} is not allowed"),
                    );
                }
                Some(further) => self.below(key, |validator| validator.apply(*further, property))?,
                None => {}
            }
        }
        let Some(of_names) = self.whole.keyword(schema, "propertyNames") else { return Some(()) };
        all.iter().try_for_each(|[key, _]| {
            let description = format!(r#"Property name of "{}" does not match"#, key.as_str()?);
            self.explained(of_names, *key, "invalid_property_name", &description)
        })
    }

    fn string(&mut self, schema: Value, text: &str) -> Option<()> {
        if let Some(format) = schema.field("format").and_then(Value::as_str)
            && !formats::fits(self.cx, format, text)
        {
            self.report("format", format!("Does not match format '{format}'"));
        }
        let [least, most] = Self::broken_bounds(schema, ["minLength", "maxLength"], text.chars().count());
        if let Some(least) = least {
            self.report("string_gte", format!("String length must be greater than or equal to {least}"));
        }
        if let Some(most) = most {
            self.report("string_lte", format!("String length must be less than or equal to {most}"));
        }
        if let Some(pattern) = schema.field("pattern").and_then(Value::as_str)
            && !matches(self.cx, pattern, text)?
        {
            self.report("pattern", format!("Does not match pattern '{pattern}'"));
        }
        Some(())
    }

    fn number(&mut self, schema: Value, value: Value) -> Option<()> {
        let shown = |number: &Value| Some(Digits::parse(&number::text(number)?).general(6));
        if let Some(factor) = schema.field("multipleOf") {
            let fraction = |number: &Value| number::fraction(&number::text(number)?);
            let Some(((above, below), (factor_above, factor_below))) = fraction(&value).zip(fraction(factor)) else {
                self.cx.fail(None, "a number is too long for multipleOf");
                return None;
            };
            if above * BigInt::from(factor_below) % (factor_above * BigInt::from(below)) != BigInt::ZERO {
                self.report("multiple_of", format!("Must be a multiple of {}", shown(factor)?));
            }
        }
        for (keywords, beyond, kinds, words) in [
            (["maximum", "exclusiveMaximum"], Ordering::Greater, ["number_lte", "number_lt"], "less than"),
            (["minimum", "exclusiveMinimum"], Ordering::Less, ["number_gte", "number_gt"], "greater than"),
        ] {
            let [inclusive, exclusive] = match keywords.map(|name| schema.field(name)) {
                [bound, Some(flag)] if *flag == Value::TRUE => [None, bound],
                [bound, other] => [bound, other.filter(|other| other.is_number())],
            };
            if let Some(bound) = inclusive.filter(|bound| value.cmp(bound) == beyond) {
                self.report(kinds[0], format!("Must be {words} or equal to {}", shown(bound)?));
            }
            if let Some(bound) = exclusive.filter(|bound| value.cmp(bound) != beyond.reverse()) {
                self.report(kinds[1], format!("Must be {words} {}", shown(bound)?));
            }
        }
        Some(())
    }
}

fn is_integer(value: Value) -> bool {
    number::text(&value).map(|text| number::Digits::parse(&text)).is_some_and(|n| n.point >= n.digits.len() as i64)
}
