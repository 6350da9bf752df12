//! What a schema lets pass and no author meant, such as a `match` that is indented into the parameters.
//!
//! Files and new writes are refused for these. What is already stored stays in force.

use serde_json::Value;
use witgate_api::{
    GROUP,
    resources::{ForEach, InvalidSpec, Match},
    schema::{conform, schema_of},
};
use witgate_semantics::names::{is_kind, is_subdomain, quoted};

use crate::{
    CONFIG_GROUP, CONSTRAINTS_GROUP, EXTERNAL_DATA_GROUP, Faults, MUTATIONS_GROUP, SYNC_SET_GROUP, TEMPLATES_GROUP,
    kinds::misspelling_of, nco, template::ENGINES,
};

/// The keywords of a schema whose loss lets more pass, then others that are spelt much like them.
const KEYWORDS: &str = "type properties items required enum default pattern format minimum maximum minLength \
    maxLength minItems maxItems additionalProperties nullable allOf anyOf oneOf minProperties maxProperties \
    x-kubernetes-preserve-unknown-fields x-kubernetes-int-or-string";

/// The slips in an object of any kind.
pub fn slips(object: &Value) -> Faults {
    let group = object["apiVersion"].as_str().and_then(|own| own.split_once('/')).map_or("", |(group, _)| group);
    let (kind, spec, mut found) = (object["kind"].as_str().unwrap_or_default(), &object["spec"], Vec::new());
    match group {
        GROUP if kind.ends_with("WasmTemplate") => selection(spec, "forEach", &schema_of::<ForEach>(), &mut found),
        GROUP => selection(spec, "match", &schema_of::<Match>(), &mut found),
        CONSTRAINTS_GROUP | MUTATIONS_GROUP => {
            // A mutator's parameters hold values of any shape, and no other field.
            let schema = if group == CONSTRAINTS_GROUP { &*schema_of::<Match>() } else { &Value::Bool(false) };
            selection(spec, "match", schema, &mut found);
            found.extend(misspelt("spec.match.scope", &spec["match"]["scope"], &["Cluster", "Namespaced"]));
        }
        TEMPLATES_GROUP => {
            for (index, code) in spec["targets"][0]["code"].as_array().into_iter().flatten().enumerate() {
                found.extend(misspelt(&format!("spec.targets[0].code[{index}].engine"), &code["engine"], &ENGINES));
            }
            let (field, known) = ("spec.crd.spec.validation.openAPIV3Schema", Vec::from_iter(KEYWORDS.split(' ')));
            keywords(field, &spec["crd"]["spec"]["validation"]["openAPIV3Schema"], &known, &mut found);
        }
        CONFIG_GROUP => found = unknown_fields(crate::config(object).err()),
        SYNC_SET_GROUP => found = unknown_fields(crate::sync_set(object).err()),
        EXTERNAL_DATA_GROUP => found = unknown_fields(crate::provider(object).err()),
        _ if nco::Kind::of(group, kind).is_some() => empty_labels("spec", spec, &mut found),
        _ => {}
    }
    found
}

fn unknown_fields(faults: Option<Faults>) -> Faults {
    faults.into_iter().flatten().filter(InvalidSpec::is_unknown_field).collect()
}

fn misspelt(field: &str, value: &Value, known: &[&str]) -> Option<InvalidSpec> {
    let meant = misspelling_of(value.as_str()?, known)?;
    Some(InvalidSpec::new(field, format!("{value} is not known; did you mean {meant:?}?")))
}

/// Looks at the field of `spec` that selects objects, and that selects all when it is missing.
fn selection(spec: &Value, name: &str, schema: &Value, found: &mut Faults) {
    if !spec[name].is_null() {
        found.extend(impossible_kinds(&spec[name]["kinds"]).take(1));
        return empty_labels(&format!("spec.{name}"), &spec[name], found);
    }
    let fits = |value: &&Value| {
        value.as_object().is_some_and(|own| !own.is_empty()) && conform(schema, &mut Value::clone(value)).is_ok()
    };
    let mut maps = vec![("spec.parameters".to_owned(), &spec["parameters"])];
    while let Some((field, map)) = maps.pop() {
        if map.get(name).filter(fits).is_some() {
            let problem =
                format!("this looks like spec.{name}, indented too far; if not, write `{name}: {{}}` in spec");
            return found.push(InvalidSpec::new(format!("{field}.{name}"), problem));
        }
        let inner = map.as_object().into_iter().flatten().filter(|(_, inner)| inner.is_object());
        maps.extend(inner.map(|(key, inner)| (format!("{field:.200}.{key}"), inner)));
    }
}

/// Names such as `apps/v1` for a group or `Pod, Job` for a kind, which no object has.
fn impossible_kinds(selectors: &Value) -> impl Iterator<Item = InvalidSpec> {
    let check = |(index, selector): (usize, &Value), list: &str, is_valid: fn(&str) -> bool, example: &str| {
        let mut names = selector[list].as_array()?.iter().filter_map(Value::as_str);
        let name = names.find(|name| !["", "*"].contains(name) && !is_valid(name))?;
        let problem = format!("{} matches no object; write one name to an item, such as {example}", quoted(name));
        Some(InvalidSpec::new(format!("spec.match.kinds[{index}].{list}"), problem))
    };
    selectors.as_array().into_iter().flatten().enumerate().filter_map(move |own| {
        check(own, "apiGroups", is_subdomain, "apps")
            .or_else(|| check(own, "kinds", is_kind, "Deployment"))
            .or_else(|| misnamed_core(own))
    })
}

/// `v1` or `core` in place of the group of Pods, whose name is empty.
fn misnamed_core((index, selector): (usize, &Value)) -> Option<InvalidSpec> {
    let groups = selector["apiGroups"].as_array().filter(|all| !all.iter().any(|own| own == "" || own == "*"))?;
    let name = groups.iter().find(|own| *own == "v1" || *own == "core")?;
    let problem = format!("{name} matches no object; write \"\" for the core group");
    Some(InvalidSpec::new(format!("spec.match.kinds[{index}].apiGroups"), problem))
}

/// A label without a value would be dropped from its selector.
fn empty_labels(field: &str, selectors: &Value, found: &mut Faults) {
    for (name, selector) in selectors.as_object().into_iter().flatten() {
        let empty = selector["matchLabels"].as_object().into_iter().flatten().find(|(_, value)| value.is_null());
        let problem = "has no value; write \"\" for an empty one, or use matchExpressions with Exists for any";
        found.extend(empty.map(|(label, _)| InvalidSpec::new(format!("{field}.{name}.matchLabels.{label}"), problem)));
    }
}

fn keywords(field: &str, schema: &Value, known: &[&str], found: &mut Faults) {
    let Some(given) = schema.as_object().filter(|_| found.is_empty()) else { return };
    // Where the keyword is there too, this is some other word.
    let meant = |word: &str| misspelling_of(word, known).filter(|meant| !given.contains_key(*meant));
    if let Some((word, meant)) = given.keys().find_map(|word| Some((word, meant(word)?))) {
        found.push(InvalidSpec::new(format!("{field}.{word}"), format!("unknown field; did you mean {meant:?}?")));
    }
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        keywords(&format!("{field:.200}.properties.{name}"), property, known, found);
    }
    for name in ["items", "additionalProperties"] {
        keywords(&format!("{field:.200}.{name}"), &schema[name], known, found);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn found(group: &str, kind: &str, spec: Value) -> String {
        let metadata = json!({"name": "config"});
        let object =
            json!({"apiVersion": format!("{group}/v1alpha1"), "kind": kind, "metadata": metadata, "spec": spec});
        slips(&object).iter().map(|fault| fault.field.as_str()).collect()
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
        let of_kinds =
            |kinds| found(GROUP, "WasmPolicy", json!({"match": {"kinds": [{"apiGroups": ["", "*"]}, kinds]}}));
        assert_eq!(of_kinds(json!({"apiGroups": ["apps/v1"]})), "spec.match.kinds[1].apiGroups");
        assert_eq!(of_kinds(json!({"apiGroups": ["apps", "v1"]})), "spec.match.kinds[1].apiGroups");
        assert_eq!(of_kinds(json!({"apiGroups": ["core", ""]})), "");
        assert_eq!(of_kinds(json!({"kinds": ["Job", "Pod "]})), "spec.match.kinds[1].kinds");
        let selector = json!({"labelSelector": {"matchLabels": {"a": null}}});
        assert_eq!(found(nco::GROUP, "UserConfig", selector), "spec.labelSelector.matchLabels.a");
        let schema = json!({"minItems": 1, "properties": {"types": {"items": {"requird": ["a"]}}}});
        let field = found(TEMPLATES_GROUP, "", json!({"crd": {"spec": {"validation": {"openAPIV3Schema": schema}}}}));
        assert!(field.ends_with("openAPIV3Schema.properties.types.items.requird"), "{field}");
        let code = json!({"targets": [{"code": [{"engine": "Rego"}, {"engine": "K8sNativeValidaton"}]}]});
        assert_eq!(found(TEMPLATES_GROUP, "", code), "spec.targets[0].code[1].engine");
        assert_eq!(found(CONFIG_GROUP, "Config", json!({"matches": []})), "spec.matches");
    }
}
