//! What a schema lets pass and no author meant, such as a `match` that is indented into the parameters.
//!
//! Files and new writes are refused for a slip that changes verdicts, and get a warning for any other. What is already
//! stored stays in force.

use serde_json::Value;
use witgate_api::{
    GROUP,
    resources::{ForEach, InvalidSpec, Match},
    schema::{conform, schema_of},
};
use witgate_semantics::{
    kubernetes::{items, text, type_of},
    names::{is_kind, is_subdomain, quoted},
};

use crate::{
    CONFIG_GROUP, CONSTRAINTS_GROUP, EXTERNAL_DATA_GROUP, Faults, MUTATIONS_GROUP, SYNC_SET_GROUP, TEMPLATES_GROUP,
    kinds::misspelling_of, nco, template::ENGINES, unknown_fields::drop_harmless,
};

/// The keywords of a schema whose loss lets more pass, then others that are spelt much like them.
const KEYWORDS: &str = "type properties items required enum default pattern format minimum maximum minLength \
    maxLength minItems maxItems additionalProperties nullable allOf anyOf oneOf minProperties maxProperties \
    x-kubernetes-preserve-unknown-fields x-kubernetes-int-or-string";
const MOST_SLIPS: usize = 10;

/// The slips for which an object of any kind is refused: it would select more than was meant, or check less.
pub fn slips(object: &Value) -> Faults {
    Slips::of(object).refusals
}

/// What is doubtful about an object of any kind, though it runs as gator would run it.
pub fn warnings(object: &Value) -> Faults {
    let mut warnings = Slips::of(object).warnings;
    if type_of(object).0.ends_with(".gatekeeper.sh") {
        warnings.extend(drop_harmless(&mut object.clone()));
    }
    warnings
}

#[derive(Default)]
struct Slips {
    refusals: Faults,
    warnings: Faults,
}

impl Slips {
    fn of(object: &Value) -> Self {
        let ((group, kind), spec, mut found) = (type_of(object), &object["spec"], Self::default());
        match group {
            GROUP if kind.ends_with("WasmTemplate") => found.selection(spec, "forEach", &schema_of::<ForEach>()),
            GROUP => found.selection(spec, "match", &schema_of::<Match>()),
            CONSTRAINTS_GROUP | MUTATIONS_GROUP => {
                // A mutator's parameters hold values of any shape, and no other field.
                let schema = if group == CONSTRAINTS_GROUP { &*schema_of::<Match>() } else { &Value::Bool(false) };
                found.selection(spec, "match", schema);
                for (name, _) in
                    spec["parameters"].as_object().into_iter().flatten().filter(|(_, value)| value.is_null())
                {
                    found.add(false, InvalidSpec::new(format!("spec.parameters.{name}"), "has no value"));
                }
                let scope = &spec["match"]["scope"];
                found.refusals.extend(misspelt("spec.match.scope", scope, &["Cluster", "Namespaced"]));
            }
            TEMPLATES_GROUP => {
                found.engines(&spec["targets"][0]);
                let (field, known) = ("spec.crd.spec.validation.openAPIV3Schema", Vec::from_iter(KEYWORDS.split(' ')));
                found.keywords(field, &spec["crd"]["spec"]["validation"]["openAPIV3Schema"], &known);
            }
            CONFIG_GROUP => found.refusals = unknown_fields(crate::config(object).err()),
            SYNC_SET_GROUP => found.refusals = unknown_fields(crate::sync_set(object).err()),
            EXTERNAL_DATA_GROUP => found.refusals = unknown_fields(crate::provider(object).err()),
            _ if nco::Kind::of(group, kind).is_some() => empty_labels("spec", spec, &mut found.refusals),
            _ => {}
        }
        found
    }

    fn add(&mut self, is_refused: bool, slip: InvalidSpec) {
        let list = if is_refused { &mut self.refusals } else { &mut self.warnings };
        if list.len() < MOST_SLIPS {
            list.push(slip);
        }
    }

    /// Looks at the field of `spec` that selects objects, and that selects all when it is missing.
    fn selection(&mut self, spec: &Value, name: &str, schema: &Value) {
        if !spec[name].is_null() {
            self.kinds(&spec[name]["kinds"]);
            return empty_labels(&format!("spec.{name}"), &spec[name], &mut self.refusals);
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

    /// Names such as `apps/v1` for a group or `Pod, Job` for a kind, which no object has. They are refused where they leave
    /// nothing to match in any cluster. Beside other names they are among the evaluator's `Defects`.
    fn kinds(&mut self, selectors: &Value) {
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

    /// Gatekeeper passes over an engine that it does not know, and runs another.
    fn engines(&mut self, target: &Value) {
        let has_other = !text(&target["rego"]).is_empty()
            || items(&target["code"]).any(|code| ENGINES.contains(&text(&code["engine"])));
        for (index, code) in items(&target["code"]).enumerate() {
            if let Some(slip) = misspelt(&format!("spec.targets[0].code[{index}].engine"), &code["engine"], &ENGINES) {
                self.add(!has_other, slip);
            }
        }
    }

    /// A lost keyword lets more parameters pass. It changes a verdict only if a default is lost with it.
    fn keywords(&mut self, field: &str, schema: &Value, known: &[&str]) {
        let Some(given) = schema.as_object() else { return };
        for (word, value) in given {
            // Where the keyword is there too, this is some other word.
            if let Some(meant) = misspelling_of(word, known).filter(|meant| !given.contains_key(*meant)) {
                let problem = format!("unknown field; did you mean {meant:?}?");
                self.add(
                    meant == "default" || holds_default(value),
                    InvalidSpec::new(format!("{field}.{word}"), problem),
                );
            }
        }
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            self.keywords(&format!("{field:.200}.properties.{name}"), property, known);
        }
        for name in ["items", "additionalProperties"] {
            self.keywords(&format!("{field:.200}.{name}"), &schema[name], known);
        }
    }
}

fn holds_default(schema: &Value) -> bool {
    schema.as_object().is_some_and(|fields| fields.contains_key("default") || fields.values().any(holds_default))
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

fn unknown_fields(faults: Option<Faults>) -> Faults {
    faults.into_iter().flatten().filter(InvalidSpec::is_unknown_field).collect()
}

fn misspelt(field: &str, value: &Value, known: &[&str]) -> Option<InvalidSpec> {
    let meant = misspelling_of(value.as_str()?, known)?;
    Some(InvalidSpec::new(field, format!("{value} is not known; did you mean {meant:?}?")))
}

/// A label without a value would be dropped from its selector.
fn empty_labels(field: &str, selectors: &Value, found: &mut Faults) {
    for (name, selector) in selectors.as_object().into_iter().flatten() {
        let empty = selector["matchLabels"].as_object().into_iter().flatten().find(|(_, value)| value.is_null());
        let problem = "has no value; write \"\" for an empty one, or use matchExpressions with Exists for any";
        found.extend(empty.map(|(label, _)| InvalidSpec::new(format!("{field}.{name}.matchLabels.{label}"), problem)));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The fields that are refused, then in brackets those with a warning.
    fn found(group: &str, kind: &str, spec: Value) -> String {
        let metadata = json!({"name": "config"});
        let object =
            json!({"apiVersion": format!("{group}/v1alpha1"), "kind": kind, "metadata": metadata, "spec": spec});
        let doubtful = warnings(&object).into_iter().map(|fault| format!("({})", fault.field));
        slips(&object).into_iter().map(|fault| fault.field).chain(doubtful).collect()
    }

    #[test]
    fn a_selection_among_the_parameters_is_a_slip_unless_the_spec_has_its_own() {
        let parameters = json!({"limits": {"match": {"namespaces": ["a"]}}});
        for (group, kind) in [(GROUP, "WasmPolicy"), (CONSTRAINTS_GROUP, "Any")] {
            assert_eq!(found(group, kind, json!({"parameters": parameters})), "spec.parameters.limits.match");
            assert_eq!(found(group, kind, json!({"parameters": parameters, "match": {}})), "");
            assert_eq!(found(group, kind, json!({"parameters": {"match": {"prefix": "a"}}})), "");
        }
        let template = json!({"parameters": {"forEach": {"kind": "Service"}}});
        assert_eq!(found(GROUP, "ClusterWasmTemplate", template), "spec.parameters.forEach");
        assert_eq!(found(MUTATIONS_GROUP, "Assign", json!({"parameters": parameters})), "");
    }

    #[test]
    fn what_would_be_passed_over_is_a_slip() {
        let scoped = |scope| found(CONSTRAINTS_GROUP, "Any", json!({"match": {"scope": scope}}));
        assert_eq!(
            ["namespaced", "Namespace", "Cluster", "*"].map(scoped),
            ["spec.match.scope", "spec.match.scope", "", ""]
        );
        let selector = json!({"labelSelector": {"matchLabels": {"a": null}}});
        assert_eq!(found(nco::GROUP, "UserConfig", selector), "spec.labelSelector.matchLabels.a");
        assert_eq!(found(CONFIG_GROUP, "Config", json!({"mtach": []})), "spec.mtach");
        assert_eq!(found(CONFIG_GROUP, "Config", json!({"matches": []})), "spec.matches");
        assert_eq!(found(CONFIG_GROUP, "Config", json!({"note": "a"})), "(spec.note)");
    }

    #[test]
    fn an_impossible_kind_is_refused_only_where_nothing_else_can_match() {
        for (kinds, expected) in [
            (json!([{"apiGroups": ["apps/v1"]}]), "spec.match.kinds[0].apiGroups"),
            (json!([{"apiGroups": ["v1"], "kinds": ["Pod"]}]), "spec.match.kinds[0].apiGroups"),
            (json!([{"kinds": ["Pod, Job"]}]), "spec.match.kinds[0].kinds"),
            (json!([{"kinds": ["Pod"]}, {"apiGroups": ["apps/v1"]}]), ""),
            (json!([{"apiGroups": ["core", ""]}]), ""),
            (json!([{"kinds": ["Pod", "pods/exec"]}]), ""),
            (json!([{"apiGroups": ["", "*"], "kinds": ["*"]}]), ""),
        ] {
            for (group, kind) in [(GROUP, "WasmPolicy"), (CONSTRAINTS_GROUP, "Any")] {
                assert_eq!(found(group, kind, json!({"match": {"kinds": kinds}})), expected, "{kinds}");
            }
        }
    }

    #[test]
    fn a_near_miss_in_a_template_is_refused_only_where_it_changes_verdicts() {
        let of_schema = |schema| {
            let spec = json!({"crd": {"spec": {"validation": {"openAPIV3Schema": schema}}}});
            found(TEMPLATES_GROUP, "", spec).replace("spec.crd.spec.validation.openAPIV3Schema.", "")
        };
        let lax = json!({"minItems": 1, "properties": {"types": {"items": {"requird": ["a"]}}}});
        assert_eq!(of_schema(lax), "(properties.types.items.requird)");
        assert_eq!(of_schema(json!({"properties": {"a": {"defualt": 1}}})), "properties.a.defualt");
        assert_eq!(of_schema(json!({"propertes": {"a": {"default": 1}}})), "propertes");
        let of_code = |code| found(TEMPLATES_GROUP, "", json!({"targets": [{"code": code}]}));
        assert_eq!(of_code(json!([{"engine": "rego"}])), "spec.targets[0].code[0].engine");
        let both = json!([{"engine": "Rego"}, {"engine": "K8sNativeValidaton"}]);
        assert_eq!(of_code(both), "(spec.targets[0].code[1].engine)");
    }
}
