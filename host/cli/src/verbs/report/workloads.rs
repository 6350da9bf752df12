//! Finds the top-level workload of each result.
//!
//! A Report names each object's controller. So only the kinds in between, such as ReplicaSets, have to be listed. Pods
//! are listed only for the Reports of release 0.1.0, which name none.

use std::collections::{HashMap, HashSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::Deserialize;
use witgate_cluster::explain;
use witgate_controller::audit::{ObjectName, ReportedResult};
use witgate_semantics::kubernetes::is_part_of_workload;

use super::{
    Query,
    gaps::{Gaps, Reason},
    list::{List, is_forbidden},
    summary::Entry,
};

/// Owners can form a cycle, and no real chain is this long.
const DEEPEST: usize = 4;

#[derive(Deserialize)]
struct PartialObject {
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    namespace: String,
    name: String,
    owner_references: Vec<OwnerReference>,
}

/// The controller of each object that is known, by its namespace and name.
type Controllers = HashMap<String, HashMap<ObjectName, Option<ObjectName>>>;

/// The entries are in order.
pub(super) async fn assign(query: &Query<'_>, results: Vec<ReportedResult>, gaps: &mut Gaps) -> Vec<Entry> {
    let mut controllers = Controllers::new();
    for result in &results {
        if let Some(controller) = &result.controller {
            controllers.entry(result.namespace.clone()).or_default().insert(result.object.clone(), controller.clone());
        }
    }
    let mut entries: Vec<_> =
        results.into_iter().map(|result| Entry { workload: result.object.clone(), result }).collect();
    let mut listed = HashSet::new();
    for _ in 0..DEEPEST {
        for Entry { workload, result } in &mut entries {
            if workload.name.is_empty() || !is_part_of_workload(&workload.group, &workload.kind) {
                continue;
            }
            let is_known = controllers.get(&result.namespace).is_some_and(|known| known.contains_key(workload));
            if !is_known
                && listed.insert(workload.kind.clone())
                && let Err(cause) = list(query, workload, &mut controllers).await
            {
                let message = format!("a workload may count more than once, since {}s cannot be listed", workload.kind);
                gaps.add(Reason::UnreadKind, format!("{message}: {cause}"));
            }
            if let Some(Some(above)) = controllers.get(&result.namespace).and_then(|known| known.get(workload)) {
                workload.clone_from(above);
            }
        }
    }
    entries.sort_unstable_by(|a, b| a.key().cmp(&b.key()));
    entries
}

/// Adds the controllers of all objects of the kind of `like`.
async fn list(query: &Query<'_>, like: &ObjectName, controllers: &mut Controllers) -> Result<(), String> {
    let api_version = if like.group.is_empty() { "v1".to_owned() } else { format!("{}/v1", like.group) };
    let kind = &query.cluster.resolve(&api_version, &like.kind).await.map_err(|error| error.to_string())?.api;
    let list = async |namespace| List { client: query.cluster.client(), kind, namespace }.metadata().await;
    let listed = match list(query.namespace).await {
        Err(error) if query.namespace.is_none() && is_forbidden(&error) && controllers.keys().eq([query.home()]) => {
            list(Some(query.home())).await
        }
        listed => listed,
    };
    for PartialObject { metadata } in listed.map_err(|error| explain(&error))? {
        let object = ObjectName { name: metadata.name, ..like.clone() };
        let known = controllers.entry(metadata.namespace).or_default();
        known.entry(object).or_insert_with(|| ObjectName::controller_among(&metadata.owner_references));
    }
    Ok(())
}
