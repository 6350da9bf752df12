//! What mutators and ExpansionTemplates share, and ExpansionTemplates as policies.

use std::sync::Arc;

use itertools::iproduct;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use witgate_api::{
    model::{Expansion, Id, ObjectType, Policy, Rule, Source},
    resources::{KindSelector, Match, Operation},
};

use super::{EXPANSION_GROUP, Faults, constraint, read_spec, refuse, settings::Gvk};

/// Types of objects that one `applyTo` may stand for.
const MAX_TYPES: usize = 10_000;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct ApplyTo {
    #[schemars(length(min = 1))]
    groups: Vec<String>,
    #[schemars(length(min = 1))]
    versions: Vec<String>,
    #[schemars(length(min = 1))]
    kinds: Vec<String>,
    #[serde(default)]
    operations: Vec<Operation>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Spec {
    apply_to: Vec<ApplyTo>,
    #[schemars(length(min = 1))]
    template_source: String,
    #[serde(rename = "generatedGVK")]
    generated: Gvk,
    #[serde(default)]
    enforcement_action: String,
}

/// The policy that an ExpansionTemplate stands for.
pub fn expansion(object: &Value) -> Result<Policy, Faults> {
    super::version(object, EXPANSION_GROUP)?;
    let spec: Spec = read_spec(object)?;
    if let Some(index) = spec.apply_to.iter().position(|entry| !entry.operations.is_empty()) {
        return refuse(format!("spec.applyTo[{index}].operations"), "only mutators have it");
    }
    let mut matches = Match::default();
    let mut parents: Vec<_> = targets(&spec.apply_to, &mut matches)?.into_iter().map(|(parent, _)| parent).collect();
    parents.dedup();
    let child = ObjectType::from(spec.generated);
    if parents.contains(&child) {
        return refuse("spec.generatedGVK", "a template cannot apply to what it generates");
    }
    let action = match spec.enforcement_action.as_str() {
        "" => None,
        name => Some(constraint::action("spec.enforcementAction", name)?),
    };
    let source = spec.template_source.split('.').map(str::to_owned).collect();
    policy(object, matches, Rule::Expansion(Expansion { parents, source, child, action }))
}

/// The types and operations that both `apply_to` and `matches` allow. The kinds of `matches` are narrowed to these,
/// so that the API server is not made to send others.
pub(crate) fn targets(apply_to: &[ApplyTo], matches: &mut Match) -> Result<Vec<(ObjectType, Operation)>, Faults> {
    let size = |entry: &ApplyTo| entry.groups.len().saturating_mul(entry.versions.len() * entry.kinds.len());
    if !(1..=MAX_TYPES).contains(&apply_to.iter().map(size).fold(0, usize::saturating_add)) {
        return refuse("spec.applyTo", format!("must name between 1 and {MAX_TYPES} versions of kinds"));
    }
    let mut targets = Vec::new();
    let mut kinds = Vec::new();
    for (index, entry) in apply_to.iter().enumerate() {
        if entry.operations.iter().any(|operation| matches!(operation, Operation::Delete | Operation::Connect)) {
            return refuse(format!("spec.applyTo[{index}].operations"), "only CREATE and UPDATE can be mutated");
        }
        let mut operations = vec![Operation::Create, Operation::Update];
        operations.retain(|operation| operation.is_among(&entry.operations));
        for (group, kind) in iproduct!(&entry.groups, &entry.kinds) {
            if !matches.kinds.is_empty() && !matches.kinds.iter().any(|selector| selector.covers(group, kind)) {
                continue;
            }
            kinds.push(KindSelector { api_groups: vec![group.clone()], kinds: vec![kind.clone()] });
            for version in &entry.versions {
                let target = ObjectType { group: group.clone(), version: version.clone(), kind: kind.clone() };
                targets.extend(operations.iter().map(|operation| (target.clone(), *operation)));
            }
        }
    }
    if !kinds.is_empty() {
        matches.kinds = kinds;
    }
    Ok(targets)
}

/// A rule that fails refuses the request, as in Gatekeeper.
pub(crate) fn policy(object: &Value, matches: Match, rule: Rule) -> Result<Policy, Faults> {
    let kind = object["kind"].as_str().unwrap_or_default().to_owned();
    let id = Id { kind, namespace: None, name: super::name(object)? };
    Ok(Policy { matches, ..constraint::plain_policy(id, Source::Rule(Arc::new(rule))) })
}
