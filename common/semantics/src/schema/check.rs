//! JSON Schema's keywords for lists, objects and combinations, under a budget.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use super::{
    Place,
    pattern::{self, Regex},
    scalar, unknown_field, verdict,
};
use crate::InvalidSpec;

/// One step is about as much work as visiting a value.
const STEPS: usize = 1_000_000;
const DEPTH: usize = 200;
const FAULTS: usize = 20;
/// The compiled size of a pattern, tried in turn, since the work to compile and to match grows with it.
const PATTERN_SIZES: [usize; 3] = [8 << 10, 128 << 10, 2 << 20];

/// Checks `value` against a JSON Schema (2020-12, or OpenAPI 3.0 as in a CRD). The faults' fields are relative to
/// `value`. Only references within the schema are followed.
pub fn check(schema: &Value, value: &Value) -> Result<(), Vec<InvalidSpec>> {
    let mut checker = Checker { root: schema, steps: STEPS, depth: 0, patterns: HashMap::new(), faults: Vec::new() };
    match checker.value(schema, value, &Place::Root) {
        Ok(()) => verdict(checker.faults),
        Err(Unusable(problem)) => Err(vec![InvalidSpec::new("", problem)]),
    }
}

/// The schema itself is at fault. This ends the check, so that `not` or `anyOf` cannot turn it into a pass.
struct Unusable(String);

type Checked<T = ()> = Result<T, Unusable>;

struct Checker<'s> {
    root: &'s Value,
    steps: usize,
    depth: usize,
    patterns: HashMap<&'s str, (Regex, usize)>,
    faults: Vec<InvalidSpec>,
}

impl<'s> Checker<'s> {
    fn spend(&mut self, steps: usize) -> Checked {
        let exhausted = || Unusable(format!("checking it against its schema takes more than {STEPS} steps"));
        self.steps = self.steps.checked_sub(steps).ok_or_else(exhausted)?;
        Ok(())
    }

    fn report(&mut self, fault: impl FnOnce() -> InvalidSpec) -> Checked {
        if self.faults.len() < FAULTS {
            let fault = fault();
            self.spend(8 + (fault.field.len() + fault.problem.len()) / 16)?;
            self.faults.push(fault);
        }
        Ok(())
    }

    fn value(&mut self, schema: &'s Value, value: &Value, place: &Place) -> Checked {
        self.spend(1 + value.as_str().map_or(0, |text| text.len() / 64))?;
        if self.depth == DEPTH {
            return Err(Unusable(format!("its schema nests or refers more than {DEPTH} levels deep")));
        }
        if schema == false {
            return self.report(|| place.fault("is not allowed"));
        }
        if value.is_null() && schema["nullable"] == true {
            return Ok(());
        }
        self.spend(weight(&schema["type"]))?;
        if let Some(problem) = scalar::wrong_type(schema, value) {
            return self.report(|| place.fault(problem));
        }
        self.depth += 1;
        self.choices(schema, value, place)?;
        self.combinations(schema, value, place)?;
        if let Some(problem) = scalar::out_of_bounds(schema, value) {
            self.report(|| place.fault(problem))?;
        }
        match value {
            Value::String(text) => self.text(schema, text, place)?,
            Value::Array(items) => self.list(schema, items, place)?,
            Value::Object(fields) => self.object(schema, fields, place)?,
            _ => {}
        }
        self.depth -= 1;
        Ok(())
    }

    /// The faults that `value` would have, which are not reported.
    fn attempt(&mut self, schema: &'s Value, value: &Value, place: &Place) -> Checked<Vec<InvalidSpec>> {
        let reported = std::mem::take(&mut self.faults);
        self.value(schema, value, place)?;
        Ok(std::mem::replace(&mut self.faults, reported))
    }

    fn choices(&mut self, schema: &Value, value: &Value, place: &Place) -> Checked {
        for choices in [schema.get("const").map(std::slice::from_ref), list(schema, "enum")].into_iter().flatten() {
            self.spend(choices.iter().map(weight).sum())?;
            if !choices.iter().any(|choice| scalar::same(choice, value)) {
                self.report(|| place.fault(scalar::not_among(choices.iter(), value)))?;
            }
        }
        Ok(())
    }

    fn combinations(&mut self, schema: &'s Value, value: &Value, place: &Place) -> Checked {
        if let Some(reference) = schema["$ref"].as_str() {
            self.spend(reference.len() / 8)?;
            let target = reference.strip_prefix('#').and_then(|pointer| self.root.pointer(pointer));
            let missing = || Unusable(format!("its schema refers to {reference:?}, which is not a part of it"));
            self.value(target.ok_or_else(missing)?, value, place)?;
        }
        for part in list(schema, "allOf").unwrap_or_default() {
            self.value(part, value, place)?;
        }
        for (keyword, exclusive) in [("anyOf", false), ("oneOf", true)] {
            if let Some(forms) = list(schema, keyword) {
                self.alternatives(forms, exclusive, value, place)?;
            }
        }
        if let Some(excluded) = schema.get("not")
            && self.attempt(excluded, value, place)?.is_empty()
        {
            self.report(|| place.fault("has a form that the schema excludes"))?;
        }
        if let Some(condition) = schema.get("if") {
            let branch = if self.attempt(condition, value, place)?.is_empty() { "then" } else { "else" };
            self.value(&schema[branch], value, place)?;
        }
        Ok(())
    }

    fn alternatives(&mut self, forms: &'s [Value], exclusive: bool, value: &Value, place: &Place) -> Checked {
        let (mut fitting, mut near_misses) = (0, Vec::new());
        for form in forms {
            match self.attempt(form, value, place)?.into_iter().next() {
                None if !exclusive => return Ok(()),
                None => fitting += 1,
                Some(fault) if scalar::wrong_type(form, value).is_none() => near_misses.push(fault),
                Some(_) => {}
            }
        }
        let constants = |form: &'s Value| form.get("const").map(std::slice::from_ref).or_else(|| list(form, "enum"));
        match (fitting, near_misses.len()) {
            (1, _) => Ok(()),
            (2.., _) => self.report(|| place.fault("fits more than one of the forms that the schema allows")),
            _ if forms.iter().all(|form| constants(form).is_some()) => {
                self.report(|| place.fault(scalar::not_among(forms.iter().filter_map(constants).flatten(), value)))
            }
            (_, 1) => self.report(|| near_misses.swap_remove(0)),
            _ => self.report(|| place.fault("fits none of the forms that the schema allows")),
        }
    }

    fn matches(&mut self, pattern: &'s str, text: &str) -> Checked<bool> {
        self.spend(pattern.len() / 16)?;
        if !self.patterns.contains_key(pattern) {
            let compiled = self.compile(pattern)?;
            self.patterns.insert(pattern, compiled);
        }
        self.spend(1 + text.len() * (self.patterns[pattern].1 >> 13) / 4)?;
        Ok(self.patterns[pattern].0.is_match(text))
    }

    fn compile(&mut self, pattern: &str) -> Checked<(Regex, usize)> {
        for size in PATTERN_SIZES {
            // Each class such as `\pL` is expanded before the size limit applies.
            self.spend(size / 32 + pattern.len() * 64)?;
            let invalid = |error| Unusable(format!("its schema has an invalid pattern: {error}"));
            if let Some(regex) = pattern::build(pattern, size).map_err(invalid)? {
                return Ok((regex, size));
            }
        }
        Err(Unusable(format!("its schema's pattern {pattern} is too large")))
    }

    fn text(&mut self, schema: &'s Value, text: &str, place: &Place) -> Checked {
        match schema["pattern"].as_str() {
            Some(pattern) if !self.matches(pattern, text)? => {
                self.report(|| place.fault(format!("{} does not match {pattern}", scalar::quote(text))))
            }
            _ => Ok(()),
        }
    }

    fn list(&mut self, schema: &'s Value, items: &[Value], place: &Place) -> Checked {
        let leading = list(schema, "prefixItems").or_else(|| list(schema, "items")).unwrap_or_default();
        let rest = &schema[if schema["items"].is_array() { "additionalItems" } else { "items" }];
        let mut seen = HashSet::new();
        for (index, item) in items.iter().enumerate() {
            let place = Place::Item(place, index);
            self.value(leading.get(index).unwrap_or(rest), item, &place)?;
            if schema["uniqueItems"] == true {
                self.spend(weight(item))?;
                if !seen.insert(item) {
                    self.report(|| place.fault("repeats an earlier item"))?;
                }
            }
        }
        let Some(wanted) = schema.get("contains") else { return Ok(()) };
        let mut found = 0;
        for item in items {
            found += u64::from(self.attempt(wanted, item, place)?.is_empty());
        }
        let allowed = schema["minContains"].as_u64().unwrap_or(1)..=schema["maxContains"].as_u64().unwrap_or(u64::MAX);
        if !allowed.contains(&found) {
            self.report(|| place.fault(format!("has {found} items of the form that the schema asks for")))?;
        }
        Ok(())
    }

    fn object(&mut self, schema: &'s Value, fields: &Map<String, Value>, place: &Place) -> Checked {
        self.require(&schema["required"], fields, place)?;
        for (name, value) in fields {
            self.spend(1 + name.len() / 64)?;
            let inner = Place::Field(place, name);
            self.require(&schema["dependentRequired"][name], fields, place)?;
            if let Some(names) = schema.get("propertyNames") {
                self.value(names, &name.as_str().into(), &inner)?;
            }
            let mut forms = Vec::from_iter(schema["properties"].get(name));
            for (pattern, form) in schema["patternProperties"].as_object().into_iter().flatten() {
                if self.matches(pattern, name)? {
                    forms.push(form);
                }
            }
            if forms.is_empty() && schema["additionalProperties"] == false {
                self.spend(if self.faults.len() < FAULTS { 2_000 } else { 0 })?;
                self.report(|| unknown_field(place, name, schema))?;
            } else if forms.is_empty() {
                forms.extend(schema.get("additionalProperties"));
            }
            for form in forms {
                self.value(form, value, &inner)?;
            }
        }
        Ok(())
    }

    fn require(&mut self, names: &Value, fields: &Map<String, Value>, place: &Place) -> Checked {
        self.spend(weight(names))?;
        for name in names.as_array().into_iter().flatten().filter_map(Value::as_str) {
            if !fields.contains_key(name) {
                self.report(|| Place::Field(place, name).fault("is required"))?;
            }
        }
        Ok(())
    }
}

fn list<'s>(schema: &'s Value, keyword: &str) -> Option<&'s [Value]> {
    schema[keyword].as_array().map(Vec::as_slice)
}

/// The steps that it takes to compare or hash `value`.
fn weight(value: &Value) -> usize {
    match value {
        Value::Null => 0,
        Value::String(text) => 1 + text.len() / 64,
        Value::Array(items) => 1 + items.iter().map(|item| 1 + weight(item)).sum::<usize>(),
        Value::Object(fields) => {
            1 + fields.iter().map(|(name, field)| 1 + name.len() / 64 + weight(field)).sum::<usize>()
        }
        _ => 1,
    }
}
