//! What a schema lets pass and no author meant, such as a `match` that is indented into the parameters.
//!
//! Files and new writes are refused for a mistake that changes verdicts, and get a warning for any other. What is
//! already stored stays in force.

use serde_json::Value;
use witgate_semantics::{
    kubernetes::{items, text, type_of},
    names::{is_kind, is_subdomain, quoted},
};

use super::misspelling_of;
use crate::{
    GROUP,
    resources::{ForEach, InvalidSpec, Match},
    schema::{conform, schema_of},
};

const MOST_MISTAKES: usize = 10;

#[derive(Default)]
pub struct Mistakes {
    /// The object would select more than was meant, or check less.
    pub refusals: Vec<InvalidSpec>,
    pub warnings: Vec<InvalidSpec>,
}

impl Mistakes {
    /// None for an object of another group than witgate's.
    pub fn in_witgate_kind(object: &Value) -> Self {
        let mut found = Self::default();
        match type_of(object) {
            (GROUP, kind) if kind.ends_with("WasmTemplate") => {
                found.check_selection(&object["spec"], "forEach", &schema_of::<ForEach>());
            }
            (GROUP, _) => {
                found.check_selection(&object["spec"], "match", &schema_of::<Match>());
                for (index, entry) in items(&object["spec"]["actionOverrides"]).enumerate() {
                    found.check_labels(&format!("spec.actionOverrides[{index}]"), entry);
                }
            }
            _ => {}
        }
        found
    }

    pub fn add(&mut self, is_refused: bool, mistake: InvalidSpec) {
        let list = if is_refused { &mut self.refusals } else { &mut self.warnings };
        if list.len() < MOST_MISTAKES {
            list.push(mistake);
        }
    }

    /// A label without a value would be dropped from its selector.
    pub fn check_labels(&mut self, field: &str, selectors: &Value) {
        for (name, selector) in selectors.as_object().into_iter().flatten() {
            let mut labels = selector["matchLabels"].as_object().into_iter().flatten();
            if let Some((label, _)) = labels.find(|(_, value)| value.is_null()) {
                let problem = "has no value; write \"\" for an empty one, or use matchExpressions with Exists for any";
                self.refusals.push(InvalidSpec::new(format!("{field}.{name}.matchLabels.{label}"), problem));
            }
        }
    }

    /// Looks at the field of `spec` that selects objects, and that selects all when it is missing.
    pub fn check_selection(&mut self, spec: &Value, name: &str, schema: &Value) {
        if !spec[name].is_null() {
            self.check_kinds(&spec[name]["kinds"]);
            return self.check_labels(&format!("spec.{name}"), &spec[name]);
        }
        let fits = |value: &&Value| {
            value.as_object().is_some_and(|map| !map.is_empty()) && conform(schema, &mut Value::clone(value)).is_ok()
        };
        let mut maps = vec![("spec.parameters".to_owned(), &spec["parameters"])];
        while let Some((field, map)) = maps.pop() {
            if map.get(name).filter(fits).is_some() {
                let problem =
                    format!("this looks like spec.{name}, indented too far; if not, write `{name}: {{}}` in spec");
                return self.refusals.push(InvalidSpec::new(format!("{field}.{name}"), problem));
            }
            let inner = map.as_object().into_iter().flatten().filter(|(_, inner)| inner.is_object());
            maps.extend(inner.map(|(key, inner)| (format!("{field:.200}.{key}"), inner)));
        }
    }

    /// Names such as `apps/v1` for a group or `Pod, Job` for a kind, which no object has. They are refused where
    /// they leave nothing to match in any cluster. Beside other names they are among the evaluator's `Defects`.
    fn check_kinds(&mut self, selectors: &Value) {
        let is_possible = |selector: &Value| {
            ["apiGroups", "kinds"].into_iter().all(|list| {
                let mut names = items(&selector[list]).peekable();
                names.peek().is_none() || names.any(|name| impossible(list, text(name)).is_none())
            })
        };
        if items(selectors).any(is_possible) {
            return;
        }
        for (index, selector) in items(selectors).enumerate() {
            for list in ["apiGroups", "kinds"] {
                if let Some(problem) = items(&selector[list]).find_map(|name| impossible(list, text(name))) {
                    self.add(true, InvalidSpec::new(format!("spec.match.kinds[{index}].{list}"), problem));
                }
            }
        }
    }
}

/// Why no object has this name in the `list` of a selector of kinds.
fn impossible(list: &str, name: &str) -> Option<String> {
    let fix = match (list, name) {
        (_, "" | "*") => return None,
        ("apiGroups", "v1" | "core") => "write \"\" for the core group",
        ("apiGroups", _) if !is_subdomain(name) => "write one name to an item, such as apps",
        ("kinds", _) if !is_kind(name) => "write one name to an item, such as Deployment",
        _ => return None,
    };
    Some(format!("{} matches no object; {fix}", quoted(name)))
}

/// The fault of a `value` that is nearly one of the `known` words.
pub fn misspelt(field: &str, value: &Value, known: &[&str]) -> Option<InvalidSpec> {
    let meant = misspelling_of(value.as_str()?, known)?;
    Some(InvalidSpec::new(field, format!("{value} is not known; did you mean {meant:?}?")))
}
