//! What namespace-configuration-operator's kinds need beside their translation: types, conditions and finalizers.

use std::{borrow::Cow, collections::BTreeMap};

use k8s_openapi::ClusterResourceScope;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ApiResource, DynamicObject, ObjectMeta, Patch, PatchParams},
    core::GroupVersionKind,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use witgate_api::resources::TemplateStatus;
use witgate_compat::nco::{FINALIZERS, GROUP, KINDS, Kind, VERSION, reword};
use witgate_reconcile::{MANAGER, Problem, condition};

use crate::{
    definition::{Definition, resource_of},
    report::shortened,
};

/// The reason of the operator's Warning Events.
pub(crate) const EVENT_REASON: &str = "ProcessingError";

const MOST_LOCKED_RESOURCES: usize = 100;

/// An object of `KINDS[KIND]`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Config<const KIND: usize> {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Value,
}

impl<const KIND: usize> Resource for Config<KIND> {
    type DynamicType = ();
    type Scope = ClusterResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        KINDS[KIND].name.into()
    }

    fn group((): &()) -> Cow<'_, str> {
        GROUP.into()
    }

    fn version((): &()) -> Cow<'_, str> {
        VERSION.into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        KINDS[KIND].plural.into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

pub fn config_resource(kind: &Kind) -> ApiResource {
    ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(GROUP, VERSION, kind.name), kind.plural)
}

/// Only the operator's own fields, since its CRD would prune anything else, and the status would then never settle.
///
/// Its users look for a condition that is true, or for the later of the two, so only the one that holds is there.
/// A success carries the spec's warnings: the operator's CRD drops a misspelt selector, and nothing else may show that.
pub(crate) fn status(
    definition: &Definition,
    TemplateStatus { mut conditions, problems, .. }: TemplateStatus,
    all_problems: &[&Problem],
) -> Value {
    let warnings = Kind::named(&definition.id.kind).zip(definition.spec().ok()).map(|(kind, spec)| kind.warnings(spec));
    let warnings = warnings.iter().flatten().map(ToString::to_string).collect::<Vec<_>>().join("\n");
    let verdict = conditions.first().and_then(|ready| {
        let holding = |name, reason, message: &str| condition(name, ready.observed_generation, true, reason, message);
        let others = problems.iter().map(|problem| problem.message.as_str()).filter(|own| !ready.message.contains(own));
        let all = [ready.message.as_str()].into_iter().chain(others).collect::<Vec<_>>().join("\n");
        match problems.is_empty() {
            // The operator's own spelling.
            true => {
                (ready.status == "True").then(|| holding("ReconcileSuccess", "LastReconcileCycleSucceded", &warnings))
            }
            false => Some(holding("ReconcileError", "LastReconcileCycleFailed", &all)),
        }
    });
    conditions.extend(verdict);
    let mut status = json!({"conditions": conditions});
    if let Some(failing) = failing_objects(definition, all_problems) {
        status["lockedResourceStatuses"] = failing;
    }
    status
}

/// Each with its most fundamental problem.
fn failing_objects(definition: &Definition, problems: &[&Problem]) -> Option<Value> {
    let mut worst = BTreeMap::new();
    for (object, problem) in problems.iter().filter_map(|problem| Some((problem.object.as_deref()?, *problem))) {
        worst.entry(object).and_modify(|own: &mut &Problem| *own = problem.min(*own)).or_insert(problem);
    }
    let entry = |(object, problem): (&str, &Problem)| {
        let (generation, message) = (Some(definition.generation()), reword(&definition.id.kind, &shortened(problem)));
        (
            object.to_owned(),
            json!([condition("ReconcileError", generation, true, "LastReconcileCycleFailed", &message)]),
        )
    };
    (!worst.is_empty()).then(|| Value::Object(worst.into_iter().take(MOST_LOCKED_RESOURCES).map(entry).collect()))
}

/// Whether it was deleted, and waits for the operator to let it go.
pub(crate) fn is_held(definition: &Definition) -> bool {
    definition.is_config()
        && definition.object.metadata.deletion_timestamp.is_some()
        && definition.object.finalizers().iter().any(|own| FINALIZERS.contains(&own.as_str()))
}

/// Removes the operator's finalizers. The inventory outlives the config, so its objects are deleted afterwards.
pub(crate) async fn release(client: Client, definition: &Definition) -> kube::Result<()> {
    let object = &definition.object;
    let others: Vec<_> = object.finalizers().iter().filter(|own| !FINALIZERS.contains(&own.as_str())).collect();
    let patch = Patch::Merge(json!({"metadata": {"resourceVersion": object.resource_version(), "finalizers": others}}));
    let params = PatchParams { field_manager: Some(MANAGER.to_owned()), ..PatchParams::default() };
    let configs = Api::<DynamicObject>::all_with(client, &resource_of(&definition.id));
    match configs.patch(&definition.id.name, &params, &patch).await {
        // The watch is about to tell of that.
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
        answer => answer.map(drop),
    }
}

#[cfg(test)]
mod tests {
    use witgate_reconcile::ready;

    use super::*;

    #[test]
    fn a_success_warns_of_an_empty_selector_and_of_a_path_that_excludes_nothing() {
        let success = |spec| {
            let config = Config::<0> { metadata: ObjectMeta::default(), spec, status: Value::Null };
            let conditions = vec![ready(Some(1), true, "InPlace", "")];
            let mut status =
                status(&Definition::new(&config), TemplateStatus { conditions, ..Default::default() }, &[]);
            assert_eq!(status["conditions"][1]["type"], "ReconcileSuccess");
            status["conditions"][1]["message"].take()
        };
        let warned = success(json!({"templates": [{"objectTemplate": "", "excludedPaths": ["data"]}]})).to_string();
        assert!(warned.contains("selects every Namespace") && warned.contains("excludes nothing"), "{warned}");
        assert_eq!(success(json!({"labelSelector": {"matchLabels": {"team": "a"}}})), "");
    }
}
