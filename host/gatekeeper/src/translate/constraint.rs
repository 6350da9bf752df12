//! Constraints, as policies.

use serde::Deserialize;
use serde_json::{Value, json};
use witgate_api::{
    format::Invalid,
    model::{Conventions, Enforcement, Id, Language, Point, Policy, Source},
    resources::{Action, InvalidSpec, Match},
    schema::{check, conform_resource, prune, suggest},
};
use witgate_semantics::kubernetes::text;

use super::{CONSTRAINTS_GROUP, ConstraintTemplate, Faults, mistakes::without_harmless, refuse};

/// How Constraints, mutators and ExpansionTemplates behave, which is as they do in Gatekeeper and gator.
const CONVENTIONS: Conventions = Conventions {
    judges_writes_by_default: false,
    completes_requests: false,
    follows_subresources: false,
    allows_scaling_down: false,
    tolerates_existing_violations: false,
    reports_errors_as_failures: false,
    obeys_exclusions: true,
    judges_workload_children: false,
    requires_namespace_file: false,
    uses_installed_operations: true,
    operations_advice: "see the template's operations, and the chart's gatekeeper.enableConnectOperations",
    configuration_group_suffix: Some(".gatekeeper.sh"),
};

const ADMISSION_POINT: &str = "validation.gatekeeper.sh";
/// The enforcement points, by Gatekeeper's names.
const POINTS: [(&str, Point); 3] =
    [(ADMISSION_POINT, Point::Admission), ("audit.gatekeeper.sh", Point::Audit), ("gator.gatekeeper.sh", Point::Test)];
const ACTIONS: [Action; 3] = [Action::Deny, Action::Warn, Action::Dryrun];
/// Gatekeeper leaves this point to a ValidatingAdmissionPolicy that it generates from CEL. Here the webhook does that work.
const GENERATED_POLICY_POINT: &str = "vap.k8s.io";

impl ConstraintTemplate {
    /// The policy that a Constraint of this template's kind stands for, with the schema's defaults filled in.
    pub fn policy(&self, constraint: &Value) -> Result<Policy, Invalid> {
        super::version(constraint, CONSTRAINTS_GROUP)?;
        if constraint["kind"] != self.kind {
            return Err(vec![InvalidSpec::new("kind", format!("expected {}, the template's kind", self.kind))].into());
        }
        let name = super::name(constraint)?;
        let takes_parameters = self.schema.pointer("/properties/spec/properties/parameters").is_some();
        if !takes_parameters && !constraint["spec"]["parameters"].is_null() {
            let problem = format!("the template {} has no openAPIV3Schema, so it takes no parameters", self.name);
            return Err(vec![InvalidSpec::new("spec.parameters", problem)].into());
        }
        let mut constraint = without_harmless(constraint);
        if let Err(faults) = conform_resource(&self.schema, &mut constraint) {
            return Err(Invalid { faults, breaks_schema: check(&self.schema, &constraint).is_err() });
        }
        // A write to the status alone must not change the policy.
        if let Some(metadata) = constraint["metadata"].as_object_mut() {
            metadata.remove("resourceVersion");
        }
        let spec = &constraint["spec"];
        let is_cel = self.program.language == Language::Cel;
        Ok(Policy {
            id: Id { kind: self.kind.clone(), namespace: None, name },
            parameters: match &spec["parameters"] {
                // CEL's `params` is the whole Constraint.
                _ if is_cel => constraint.clone(),
                Value::Null => json!({}),
                given => given.clone(),
            },
            matches: read_match(spec["match"].clone())?,
            enforcement: enforcement(spec, is_cel)?,
            ..self.code_only()
        })
    }

    /// Drops what this revision's schema lacks from a stored Constraint, as the API server does at its next read.
    pub(crate) fn prune(&self, constraint: &mut Value) {
        if let Some(spec) = constraint.get_mut("spec") {
            prune(&self.schema["properties"]["spec"], spec);
        }
    }

    /// The template's code as a policy that is enforced nowhere. Loading it shows whether the code compiles.
    pub(crate) fn code_only(&self) -> Policy {
        let id = Id { kind: "ConstraintTemplate".to_owned(), namespace: None, name: self.name.clone() };
        let plain = plain_policy(id, Source::Inline(self.program.clone()));
        Policy { admission_operations: self.operations.clone(), enforcement: Enforcement::Scoped(Vec::new()), ..plain }
    }
}

/// A policy with no parameters, which denies and matches everything.
pub(super) fn plain_policy(id: Id, source: Source) -> Policy {
    Policy {
        id,
        conventions: CONVENTIONS,
        source,
        parameters: json!({}),
        matches: Match::default(),
        admission_operations: Vec::new(),
        enforcement: Enforcement::Everywhere(Action::Deny),
        rollout: Default::default(),
        service_account: None,
    }
}

/// What a Constraint matches and leads to, without its code. Whatever cannot be read is taken at its widest and
/// strictest, so that no fault turns it into an allow.
pub fn outline(constraint: &Value, template: Option<&ConstraintTemplate>) -> Policy {
    let spec = &constraint["spec"];
    let may_be_cel = template.is_none_or(|template| template.program.language == Language::Cel);
    Policy {
        matches: readable_match(&spec["match"]),
        admission_operations: template.map(|template| template.operations.clone()).unwrap_or_default(),
        enforcement: enforcement(spec, may_be_cel).unwrap_or_else(|_| Enforcement::Everywhere(strictest(spec))),
        ..plain_policy(Id { namespace: None, ..crate::id_of(constraint) }, Source::Module(String::new()))
    }
}

/// The match without the fields that cannot be read, so it matches more.
fn readable_match(given: &Value) -> Match {
    let mut fields = given.as_object().cloned().unwrap_or_default();
    fields.retain(|name, value| read_match(json!({name: value})).is_ok());
    read_match(fields.into()).unwrap_or_default()
}

pub(super) fn read_match(mut given: Value) -> Result<Match, Faults> {
    let Some(fields) = given.as_object_mut() else { return Ok(Match::default()) };
    // To Gatekeeper, an empty name and any other scope match everything.
    fields.retain(|name, value| match name.as_str() {
        "scope" => value == "Cluster" || value == "Namespaced",
        _ => value != "",
    });
    Match::deserialize(given).or_else(|error| refuse("spec.match", error.to_string()))
}

/// The strictest of the scoped actions. An unknown action counts as `deny`.
fn strictest(spec: &Value) -> Action {
    let entries = spec["scopedEnforcementActions"].as_array().filter(|_| spec["enforcementAction"] == "scoped");
    let position = |entry: &Value| ACTIONS.iter().position(|action| entry["action"] == action.name()).unwrap_or(0);
    ACTIONS[entries.into_iter().flatten().map(position).min().unwrap_or(0)]
}

fn enforcement(spec: &Value, is_cel: bool) -> Result<Enforcement, Faults> {
    match spec["enforcementAction"].as_str().unwrap_or("deny") {
        "scoped" => scoped(&spec["scopedEnforcementActions"], is_cel),
        name => action("spec.enforcementAction", name).map(Enforcement::Everywhere),
    }
}

pub(crate) fn action(field: &str, name: &str) -> Result<Action, Faults> {
    let unknown = || refuse(field, format!("unknown action {name:?}{}", suggest(name, ACTIONS.map(Action::name))));
    ACTIONS.into_iter().find(|action| action.name() == name).map_or_else(unknown, Ok)
}

fn scoped(entries: &Value, is_cel: bool) -> Result<Enforcement, Faults> {
    let mut scoped = Vec::new();
    for (field, entry) in required_items("spec.scopedEnforcementActions", entries)? {
        let action = action(&format!("{field}.action"), text(&entry["action"]))?;
        for (field, point) in required_items(&format!("{field}.enforcementPoints"), &entry["enforcementPoints"])? {
            let name = match text(&point["name"]) {
                GENERATED_POLICY_POINT if is_cel => ADMISSION_POINT,
                name => name,
            };
            let named: Vec<_> = POINTS.into_iter().filter(|(known, _)| name == "*" || name == *known).collect();
            if named.is_empty() && name != GENERATED_POLICY_POINT {
                let known = POINTS.into_iter().map(|(known, _)| known).chain([GENERATED_POLICY_POINT, "*"]);
                return refuse(format!("{field}.name"), format!("unknown enforcement point{}", suggest(name, known)));
            }
            scoped.extend(named.into_iter().map(|(_, point)| (point, action)));
        }
    }
    Ok(Enforcement::Scoped(scoped))
}

/// The items of a list that must have some, each with its field.
fn required_items<'a>(field: &str, list: &'a Value) -> Result<Vec<(String, &'a Value)>, Faults> {
    match list.as_array().filter(|items| !items.is_empty()) {
        Some(items) => Ok(items.iter().enumerate().map(|(index, item)| (format!("{field}[{index}]"), item)).collect()),
        None => refuse(field, "needs at least one item, since enforcementAction is scoped"),
    }
}
