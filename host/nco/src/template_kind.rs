//! The operator's kinds as the template controller sees them: their types, conditions and finalizers.

use std::sync::Arc;

use futures::stream::BoxStream;
use k8s_openapi::{ClusterResourceScope, apimachinery::pkg::apis::meta::v1::Condition};
use kube::api::{DynamicObject, ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use witgate_api::{
    format,
    model::{Id, Template},
    resources::{InvalidSpec, TemplateStatus},
};
use witgate_cluster::{Change, Cluster};
use witgate_controller::{
    format::Mode,
    templating::{TemplateKind, shortened, watch_as},
};
use witgate_reconcile::{Problem, condition};

use crate::{
    Nco,
    config::{API_VERSION, FINALIZERS, GROUP, KINDS, Kind, VERSION},
};

const MOST_LOCKED_RESOURCES: usize = 100;

/// An object of `KINDS[KIND]`.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Config<const KIND: usize> {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Value,
}

impl<const KIND: usize> k8s_openapi::Resource for Config<KIND> {
    const API_VERSION: &'static str = API_VERSION;
    const GROUP: &'static str = GROUP;
    const KIND: &'static str = KINDS[KIND].row.name;
    const VERSION: &'static str = VERSION;
    const URL_PATH_SEGMENT: &'static str = KINDS[KIND].row.plural;
    type Scope = ClusterResourceScope;
}

impl<const KIND: usize> k8s_openapi::Metadata for Config<KIND> {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

pub(crate) fn all(options: &Nco) -> Vec<Arc<dyn TemplateKind>> {
    vec![
        Arc::new(Configs::<0>(options.clone())),
        Arc::new(Configs::<1>(options.clone())),
        Arc::new(Configs::<2>(options.clone())),
    ]
}

struct Configs<const KIND: usize>(Nco);

impl<const KIND: usize> TemplateKind for Configs<KIND> {
    fn kind(&self) -> &'static format::Kind {
        &KINDS[KIND].row
    }

    fn watch(&self, cluster: &Cluster) -> BoxStream<'static, Change<DynamicObject>> {
        watch_as::<Config<KIND>>(cluster)
    }

    fn translate(&self, id: &Id, spec: &Value) -> Result<Template, String> {
        KINDS[KIND].template(&id.name, spec, &self.0.config_settings()).map_err(|fault| fault.to_string())
    }

    fn is_enabled(&self) -> bool {
        self.0.mode != Some(Mode::Off)
    }

    fn lost_selector(&self, stored: &DynamicObject) -> Option<InvalidSpec> {
        KINDS[KIND].check_selection(&json!(stored)).err()
    }

    fn finalizers(&self) -> &'static [&'static str] {
        &FINALIZERS
    }

    fn status(&self, stored: &DynamicObject, status: TemplateStatus, problems: &[&Problem]) -> Value {
        operators_status(&KINDS[KIND], stored, status, problems)
    }

    fn warning_reason(&self) -> Option<&'static str> {
        Some("ProcessingError")
    }
}

/// Only the operator's own fields, since its CRD would prune anything else, and the status would then be written for ever.
///
/// Its users look for a condition that is true, or for the later of the two, so only the one that holds is there.
/// A success carries the spec's warnings: the operator's CRD drops a misspelt selector, and nothing else may show that.
fn operators_status(
    kind: &Kind,
    stored: &DynamicObject,
    TemplateStatus { mut conditions, problems, .. }: TemplateStatus,
    all_problems: &[&Problem],
) -> Value {
    let warnings = kind.warnings(&stored.data["spec"]).iter().map(ToString::to_string).collect::<Vec<_>>().join("\n");
    if let Some(ready) = conditions.first() {
        let generation = ready.observed_generation;
        if !problems.is_empty() {
            let mut messages = vec![ready.message.as_str()];
            let listed = problems.iter().map(|problem| &*problem.message);
            messages.extend(listed.filter(|text| !ready.message.contains(text)));
            conditions.push(reconcile_error(generation, &messages.join("\n")));
        } else if ready.status == "True" {
            // The operator's own spelling.
            conditions.push(condition("ReconcileSuccess", generation, true, "LastReconcileCycleSucceded", &warnings));
        }
    }
    let mut status = json!({"conditions": conditions});
    // The most fundamental problem of each object.
    let mut worst: Vec<_> =
        all_problems.iter().filter_map(|problem| Some((problem.object.as_deref()?, problem))).collect();
    worst.sort();
    worst.dedup_by_key(|(object, _)| *object);
    for (object, problem) in worst.into_iter().take(MOST_LOCKED_RESOURCES) {
        status["lockedResourceStatuses"][object] =
            json!([reconcile_error(stored.metadata.generation, &shortened(problem))]);
    }
    status
}

fn reconcile_error(generation: Option<i64>, message: &str) -> Condition {
    condition("ReconcileError", generation, true, "LastReconcileCycleFailed", message)
}

#[cfg(test)]
mod tests {
    use witgate_reconcile::ready;

    use super::*;

    #[test]
    fn a_success_warns_of_an_empty_selector_and_of_a_path_that_excludes_nothing() {
        let success = |spec: Value| {
            let config = DynamicObject { types: None, metadata: ObjectMeta::default(), data: json!({"spec": spec}) };
            let conditions = vec![ready(Some(1), true, "InPlace", "")];
            let mut status =
                operators_status(&KINDS[0], &config, TemplateStatus { conditions, ..Default::default() }, &[]);
            assert_eq!(status["conditions"][1]["type"], "ReconcileSuccess");
            status["conditions"][1]["message"].take()
        };
        let warned = success(json!({"templates": [{"objectTemplate": "", "excludedPaths": ["data"]}]})).to_string();
        assert!(warned.contains("selects every Namespace") && warned.contains("excludes nothing"), "{warned}");
        assert_eq!(success(json!({"labelSelector": {"matchLabels": {"team": "a"}}})), "");
    }
}
