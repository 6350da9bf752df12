//! Makes the objects that a workload would create, so that policies can judge them ahead of time.

use std::sync::Arc;

use serde_json::{Value, json};
use witgate_api::{model::Expansion, resources::Operation};
use witgate_limits::Limit;

use crate::{EvalOptions, Evaluator, Failure, Finding, LoadedPolicy, PolicySet, Review, World, validate::Evaluation};

/// What a review was expanded into.
#[derive(Debug, Default)]
pub struct Expanded {
    /// Its children, then theirs.
    pub children: Vec<Generated>,
    /// The failures of expansions, and of mutators on the children.
    pub findings: Vec<Finding>,
}

#[derive(Debug)]
pub struct Generated {
    /// As the mutators leave it.
    pub object: Value,
    pub(crate) review: Review,
    pub(crate) expansion: Arc<LoadedPolicy>,
}

impl Evaluator {
    /// Children are expanded and mutated by the policies of all lanes. Failures are those of the lane in `options`.
    pub async fn expand(&self, set: &PolicySet, review: &Review, options: EvalOptions, world: &dyn World) -> Expanded {
        Evaluation { evaluator: self, set, review, options: &options, world }.expand().await
    }
}

impl Evaluation<'_> {
    pub(crate) async fn expand(self) -> Expanded {
        let EvalOptions { lane, point, .. } = *self.options;
        let all_lanes = EvalOptions { lane: None, ..*self.options };
        let mut expanded = Expanded::default();
        let mut parent = Some(self.review.clone());
        let mut next = 0;
        while let Some(review) = parent {
            let of_parent = Evaluation { review: &review, options: &all_lanes, ..self };
            for policy in self.set.expansions(&review, &all_lanes).into_iter().map(|matched| matched.policy) {
                if let Some(expansion) = policy.policy().expansion()
                    && expansion.parents.iter().any(|parent| review.is_of(parent))
                    && let Err(failure) = of_parent.generate(policy, expansion, &mut expanded).await
                {
                    expanded.findings.push(of_parent.failure_of(policy, failure));
                }
            }
            parent = expanded.children.get(next).map(|child| child.review.clone());
            next += 1;
        }
        expanded.findings.retain(|finding| lane.is_none() || finding.policy.lane(point) == lane);
        expanded
    }

    async fn generate(
        self,
        policy: &Arc<LoadedPolicy>,
        expansion: &Expansion,
        expanded: &mut Expanded,
    ) -> Result<(), Failure> {
        let Self { evaluator, set, review: parent, options, world } = self;
        if expanded.children.len() >= evaluator.limits().rendered_objects {
            return Err(evaluator.limits().breach(Limit::RenderedObjects).into());
        }
        let invalid = |error| Failure::Rule(format!("makes no valid object: {error}"));
        let object = child_of(parent, parent.object_value().map_err(invalid)?, expansion)?;
        // Whatever happens to the workload, its children are created.
        let created = parent.generated(&object).map_err(invalid)?;
        let mutation = evaluator.mutate(set, &created, *options, world).await;
        let failures = mutation.findings.into_iter().filter(Finding::objects);
        expanded.findings.extend(failures.map(|finding| Finding { implied_by: Some(policy.clone()), ..finding }));
        let mut review = match &mutation.object {
            Some(mutated) => created.with_object(mutated).map_err(invalid)?,
            None => created,
        };
        review.request.operation = parent.request.operation;
        review.request.old_object = review.request.object.clone().filter(|_| parent.operation() == Operation::Delete);
        let object = mutation.object.unwrap_or(object);
        expanded.children.push(Generated { object, review, expansion: policy.clone() });
        Ok(())
    }
}

fn child_of(review: &Review, mut parent: Value, expansion: &Expansion) -> Result<Value, Failure> {
    let name = parent["metadata"]["name"].as_str().unwrap_or_default().to_owned();
    let owner = json!({"apiVersion": parent["apiVersion"], "kind": parent["kind"], "name": name, "uid": ""});
    let source = expansion.source.iter().try_fold(&mut parent, |value, field| value.get_mut(field)).map(Value::take);
    let is_object = |child: &Value| child.is_object() && (child["metadata"].is_object() || child["metadata"].is_null());
    let missing = || Failure::Rule(format!("finds no object to expand at {}", expansion.source.join(".")));
    let mut child = source.filter(is_object).ok_or_else(missing)?;
    child["apiVersion"] = expansion.child.api_version().into();
    child["kind"] = expansion.child.kind.as_str().into();
    let metadata = &mut child["metadata"];
    metadata["name"] = format!("{name}-{}", expansion.child.kind).to_lowercase().into();
    match review.request.stated_namespace() {
        Some(namespace) => metadata["namespace"] = namespace.into(),
        None => drop(metadata.as_object_mut().and_then(|fields| fields.remove("namespace"))),
    }
    let mut owners = metadata["ownerReferences"].as_array().cloned().unwrap_or_default();
    let is_parent = |known: &Value| ["apiVersion", "kind", "name"].iter().all(|field| known[field] == owner[field]);
    if !name.is_empty() && !owners.iter().any(is_parent) {
        owners.push(owner);
        metadata["ownerReferences"] = owners.into();
    }
    Ok(child)
}
