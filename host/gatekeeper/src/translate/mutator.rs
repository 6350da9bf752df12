//! Assign, AssignMetadata, ModifySet and AssignImage, as policies.

use std::sync::LazyLock;

use regex::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use witgate_api::{
    model::{Change, Child, Edit, External, ImageParts, OnFailure, Policy, Rule, Step},
    resources::{Match, Operation},
    schema::{below, conform, decode, suggest},
};

use super::{Faults, MUTATIONS_GROUP, constraint::read_match, crd, location, read_spec, refuse, rule};
use crate::kinds::KINDS;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Spec {
    #[serde(default)]
    apply_to: Vec<rule::ApplyTo>,
    #[serde(rename = "match")]
    matches: Option<Value>,
    location: String,
    parameters: Value,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct PathTest {
    sub_path: String,
    condition: Condition,
}

#[derive(Deserialize, JsonSchema, PartialEq)]
enum Condition {
    MustExist,
    MustNotExist,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct AssignParameters {
    assign: Assignment,
    #[serde(default)]
    path_tests: Vec<PathTest>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Assignment {
    value: Option<Value>,
    from_metadata: Option<FromMetadata>,
    external_data: Option<ExternalData>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct ExternalData {
    #[schemars(length(min = 1))]
    provider: String,
    data_source: Option<DataSource>,
    failure_policy: Option<FailurePolicy>,
    #[serde(default)]
    default: String,
}

#[derive(Deserialize, JsonSchema, PartialEq)]
enum DataSource {
    ValueAtLocation,
    Username,
}

#[derive(Deserialize, JsonSchema)]
enum FailurePolicy {
    Fail,
    Ignore,
    UseDefault,
}

#[derive(Deserialize, JsonSchema)]
struct FromMetadata {
    field: MetadataField,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum MetadataField {
    Name,
    Namespace,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct SetParameters {
    operation: Option<SetOperation>,
    values: Values,
    #[serde(default)]
    path_tests: Vec<PathTest>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum SetOperation {
    Merge,
    Prune,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Values {
    from_list: Vec<Value>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct ImageParameters {
    assign_domain: String,
    assign_path: String,
    assign_tag: String,
    path_tests: Vec<PathTest>,
}

/// The policy that a mutator of any of the four kinds stands for.
pub fn mutator(object: &Value) -> Result<Policy, Faults> {
    static MATCH_SCHEMA: LazyLock<Value> = LazyLock::new(crd::match_schema);
    let kind = object["kind"].as_str().unwrap_or_default();
    let known = KINDS.iter().filter(|known| known.row.group == MUTATIONS_GROUP).map(|known| known.row.name);
    if !known.clone().any(|name| name == kind) {
        return refuse("kind", format!("unknown kind of mutator{}", suggest(kind, known)));
    }
    super::version(object, MUTATIONS_GROUP)?;
    let spec: Spec = read_spec(object)?;
    let children = location::parse(&spec.location).or_else(|problem| refuse("spec.location", problem))?;
    let (change, tests) = change(kind, spec.parameters)?;
    let mut location = steps(children, &tests)?;
    let mut given = spec.matches.unwrap_or_else(|| json!({}));
    conform(&MATCH_SCHEMA, &mut given).map_err(|faults| below("spec.match", faults))?;
    let mut matches = read_match(given)?;
    let targets = if kind == "AssignMetadata" {
        restrict_to_new_metadata(&mut location, &change, spec.apply_to.is_empty() && tests.is_empty())?;
        None
    } else {
        check_location(&location, &change).or_else(|problem| refuse("spec.location", problem))?;
        Some(rule::targets(&spec.apply_to, &mut matches)?)
    };
    let matches = Match { operations: vec![Operation::Create, Operation::Update], ..matches };
    rule::policy(object, matches, Rule::Edit(Edit { targets, location, change }))
}

fn change(kind: &str, given: Value) -> Result<(Change, Vec<PathTest>), Faults> {
    match kind {
        "ModifySet" => {
            let SetParameters { operation, values, path_tests } = parameters(given)?;
            match operation {
                Some(SetOperation::Prune) => Ok((Change::Prune(values.from_list), path_tests)),
                Some(SetOperation::Merge) | None => Ok((Change::Merge(values.from_list), path_tests)),
            }
        }
        "AssignImage" => {
            let ImageParameters { assign_domain, assign_path, assign_tag, path_tests } = parameters(given)?;
            Ok((image(ImageParts { domain: assign_domain, path: assign_path, tag: assign_tag })?, path_tests))
        }
        _ => {
            let AssignParameters { assign, path_tests } = parameters(given)?;
            Ok((assignment(assign)?, path_tests))
        }
    }
}

fn parameters<T: JsonSchema + DeserializeOwned + 'static>(given: Value) -> Result<T, Faults> {
    decode(given).map_err(|faults| below("spec.parameters", faults))
}

fn assignment(assign: Assignment) -> Result<Change, Faults> {
    match (assign.value, assign.from_metadata.map(|from| from.field), assign.external_data) {
        (None, None, Some(data)) => external(data).map(Change::External),
        (Some(value), None, None) => Ok(Change::Set(value)),
        (None, Some(MetadataField::Name), None) => Ok(Change::SetToName),
        (None, Some(MetadataField::Namespace), None) => Ok(Change::SetToNamespace),
        _ => refuse("spec.parameters.assign", "set exactly one of value, fromMetadata and externalData"),
    }
}

fn external(ExternalData { provider, data_source, failure_policy, default }: ExternalData) -> Result<External, Faults> {
    let on_failure = match failure_policy {
        None | Some(FailurePolicy::Fail) => OnFailure::Fail,
        Some(FailurePolicy::Ignore) => OnFailure::Ignore,
        Some(FailurePolicy::UseDefault) if default.is_empty() => {
            return refuse("spec.parameters.assign.externalData.default", "is required with UseDefault");
        }
        Some(FailurePolicy::UseDefault) => OnFailure::Use(default),
    };
    Ok(External { provider, of_user: data_source == Some(DataSource::Username), on_failure })
}

/// Each part must be read back as that part, or the mutator would change its own result for ever.
fn image(parts: ImageParts) -> Result<Change, Faults> {
    static FORMS: LazyLock<[Option<Regex>; 3]> = LazyLock::new(|| {
        let domain = r"(localhost|\w[\w-]*\.[\w.-]*\w)(:\d+)?";
        let path = r"[a-z\d]+(([./_]|__|-+)[a-z\d]+)*";
        let tag = r":\w[\w.-]{0,127}|@[A-Za-z][A-Za-z\d]*([-_+.][A-Za-z][A-Za-z\d]*)*:[[:xdigit:]]{32,}";
        [domain, path, tag].map(|form| Regex::new(&format!("^(?-u:{form})$")).ok())
    });
    let given = [
        ("assignDomain", &parts.domain, "a host such as registry.example.com or localhost:5000"),
        ("assignPath", &parts.path, "a repository such as library/nginx"),
        ("assignTag", &parts.tag, "a tag such as :1.2, or a digest such as @sha256:…"),
    ];
    if given.iter().all(|(_, part, _)| part.is_empty()) {
        return refuse("spec.parameters", "set at least one of assignDomain, assignPath and assignTag");
    }
    for ((field, part, example), form) in given.into_iter().zip(&*FORMS) {
        if !part.is_empty() && !form.as_ref().is_some_and(|form| form.is_match(part)) {
            return refuse(format!("spec.parameters.{field}"), format!("expected {example}"));
        }
    }
    if parts.domain.is_empty() && !ImageParts::parse(&parts.path).domain.is_empty() {
        return refuse("spec.parameters.assignPath", "its start would be read as a domain; set assignDomain too");
    }
    Ok(Change::Image(parts))
}

fn steps(children: Vec<Child>, tests: &[PathTest]) -> Result<Vec<Step>, Faults> {
    let mut conditions = vec![None; children.len()];
    for (index, test) in tests.iter().enumerate() {
        let field = format!("spec.parameters.pathTests[{index}].subPath");
        let start = location::parse(&test.sub_path).or_else(|problem| refuse(&field, problem))?;
        if !children.starts_with(&start) {
            return refuse(field, "must be the start of spec.location");
        }
        let must_exist = test.condition == Condition::MustExist;
        let contradicts = conditions[start.len() - 1].replace(must_exist) == Some(!must_exist);
        if contradicts || conditions.iter().flatten().skip_while(|exists| **exists).any(|exists| *exists) {
            return refuse(field, "MustExist cannot hold at or below a path that MustNotExist");
        }
    }
    Ok(children.into_iter().zip(conditions).map(|(to, only_if_exists)| Step { to, only_if_exists }).collect())
}

fn check_location(location: &[Step], change: &Change) -> Result<(), &'static str> {
    let children: Vec<&Child> = location.iter().map(|step| &step.to).collect();
    match (children.as_slice(), change) {
        ([Child::Field(first), ..], _) if first == "metadata" => Err("only AssignMetadata may change metadata"),
        ([.., Child::Item { key, .. }, Child::Field(last)], _) if key == last => {
            Err("the field that identifies an item cannot be changed")
        }
        ([.., Child::Item { value: None, .. }], _) => Err("it cannot end in *"),
        ([.., Child::Item { key, value }], Change::Set(item)) if item.get(key) == value.as_ref() => Ok(()),
        ([.., Child::Item { .. }], _) => Err("it may end in an item only to assign a map that has the same key"),
        _ => Ok(()),
    }
}

fn restrict_to_new_metadata(location: &mut [Step], change: &Change, is_plain: bool) -> Result<(), Faults> {
    if !is_plain {
        return refuse("spec", "AssignMetadata takes no applyTo and no pathTests; select objects with match");
    }
    if matches!(change, Change::Set(value) if !value.is_string()) {
        return refuse("spec.parameters.assign.value", "expected a string; quote it");
    }
    if matches!(change, Change::External(External { of_user: false, .. })) {
        return refuse("spec.parameters.assign.externalData.dataSource", "AssignMetadata takes only Username");
    }
    let is = |step: &Step, name: &str| matches!(&step.to, Child::Field(field) if field == name);
    match location {
        [root, map, Step { to: Child::Field(_), only_if_exists }]
            if is(root, "metadata") && (is(map, "labels") || is(map, "annotations")) =>
        {
            *only_if_exists = Some(false);
            Ok(())
        }
        _ => refuse("spec.location", "expected metadata.labels.KEY or metadata.annotations.KEY; quote a KEY with dots"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::translate::tests::assert_refused;

    fn read(kind: &str, location: &str, parameters: Value) -> Result<Policy, Faults> {
        let mut spec = json!({"location": location, "parameters": parameters});
        if kind != "AssignMetadata" {
            spec["applyTo"] = json!([{"groups": [""], "versions": ["v1"], "kinds": ["Pod"]}]);
        }
        mutator(
            &json!({"apiVersion": "mutations.gatekeeper.sh/v1alpha1", "kind": kind, "metadata": {"name": "a"}, "spec": spec}),
        )
    }

    #[test]
    fn what_gatekeeper_refuses_is_refused_at_its_field() {
        let set = |value: Value| json!({"assign": {"value": value}});
        let tested = |tests: &[(&str, &str)]| {
            let tests: Vec<_> = tests.iter().map(|(path, must)| json!({"subPath": path, "condition": must})).collect();
            json!({"assign": {"value": 1}, "pathTests": tests})
        };
        let external = |policy| json!({"assign": {"externalData": {"provider": "p", "failurePolicy": policy}}});
        let cases = [
            ("Asign", "a", set(json!(1)), "did you mean \"Assign\""),
            ("Assign", "a.", set(json!(1)), "spec.location: expected a name"),
            ("Assign", "metadata.name", set(json!(1)), "only AssignMetadata"),
            ("Assign", "a[name: x].name", set(json!(1)), "identifies an item"),
            ("Assign", "a[name: *]", set(json!({})), "cannot end in *"),
            ("Assign", "a[name: x]", set(json!({"name": "y"})), "has the same key"),
            ("Assign", "a", json!({"assign": {}}), "exactly one of"),
            ("Assign", "a", json!({"assign": {"externalData": {}}}), "externalData.provider"),
            ("Assign", "a", external("UseDefault"), "is required with UseDefault"),
            ("AssignMetadata", "metadata.labels.a", external("Fail"), "takes only Username"),
            ("Assign", "a", json!({"assign": {"value": 1}, "pathTest": []}), "did you mean \"pathTests\""),
            ("Assign", "a.b", tested(&[("b", "MustExist")]), "pathTests[0].subPath: must be the start"),
            ("Assign", "a.b", tested(&[("a.b", "MustExist"), ("a", "MustNotExist")]), "cannot hold"),
            ("Assign", "a.b", tested(&[("a", "MustNotExist"), ("a", "MustExist")]), "cannot hold"),
            ("AssignMetadata", "metadata.name", set(json!("a")), "expected metadata.labels.KEY"),
            ("AssignMetadata", "metadata.labels.a", set(json!(true)), "expected a string"),
            ("ModifySet", "a[name: x]", json!({"values": {"fromList": []}}), "may end in an item only"),
            ("AssignImage", "a", json!({}), "at least one of"),
            ("AssignImage", "a", json!({"assignDomain": "registry"}), "assignDomain: expected"),
            ("AssignImage", "a", json!({"assignTag": "latest"}), "assignTag: expected"),
            ("AssignImage", "a", json!({"assignPath": "a.io/b"}), "read as a domain"),
        ];
        for (kind, location, parameters, reason) in cases {
            assert_refused(read(kind, location, parameters), reason);
        }
    }

    #[test]
    fn a_mutator_is_asked_only_about_the_kinds_it_applies_to() {
        let image = json!({"assignDomain": "localhost:5000", "assignPath": "a.b/c__d", "assignTag": ":v1.2"});
        let matches = json!(read("AssignImage", "a", image).unwrap().matches);
        assert_eq!(
            matches,
            json!({"kinds": [{"apiGroups": [""], "kinds": ["Pod"]}], "operations": ["CREATE", "UPDATE"]})
        );
    }
}
