//! Finds the top-level workload of each result.
//!
//! A Report names each object's controller. So only the kinds in between, such as ReplicaSets, have to be listed. Pods
//! are listed only for the Reports of release 0.1.0, which name none.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, bail, ensure};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::ListParams;
use serde::Deserialize;
use witgate_cluster::{Resource, explain};
use witgate_controller::audit::{ObjectName, ReportedResult, WORKLOAD_KINDS};
use witgate_semantics::kubernetes::is_part_of_workload;

use super::{
    Query,
    gaps::{Gaps, Reason},
    list::{List, is_forbidden},
    summary::Entry,
};
use crate::verbs::export::reader::Reader;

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

/// A workload's implied objects add nothing where the policy has results for its real ones, or for those of an expansion.
pub(super) fn drop_needless_implied(entries: &mut Vec<Entry>) {
    let key = |Entry { result, workload }: &Entry| (result.namespace.clone(), workload.clone(), result.policy.clone());
    let is_of_part =
        |Entry { result, workload }: &Entry| result.object != *workload || result.message.starts_with("[Implied by ");
    let covered: HashSet<_> = entries.iter().filter(|entry| is_of_part(entry)).map(key).collect();
    entries.retain(|entry| {
        is_of_part(entry) || !entry.result.message.starts_with("[Implied ") || !covered.contains(&key(entry))
    });
}

/// Keeps the entries of the workload `[KIND/]NAME`. One that does not exist is an error, since it would look clean.
pub(super) async fn keep_only(
    query: &Query<'_>,
    named: &str,
    entries: &mut Vec<Entry>,
    gaps: &mut Gaps,
) -> anyhow::Result<()> {
    let reader = Reader::new(query.cluster.clone()).await?;
    let (kind, name) = named.split_once('/').map_or((None, named), |(kind, name)| (Some(kind), name));
    let kind = kind.map(|kind| reader.named(kind)).transpose().with_context(|| format!("--workload {named}"))?;
    let has_kind =
        |one: &ObjectName| kind.as_ref().is_none_or(|kind| kind.api.group == one.group && kind.api.kind == one.kind);
    // A kind that was not read may hold parts of the workload.
    entries.retain(|Entry { workload, .. }| workload.name == name && has_kind(workload) || workload.name.is_empty());
    if entries.iter().any(|entry| !entry.workload.name.is_empty()) {
        return Ok(());
    }
    let usual = WORKLOAD_KINDS.into_iter().chain([("", "Pod")]).filter_map(|(group, kind)| reader.kind(group, kind));
    let mut is_unsure = false;
    for Resource { api, namespaced } in kind.map_or_else(|| usual.collect(), |kind| vec![kind]) {
        ensure!(namespaced || query.namespace.is_none(), "a {} is in no namespace; use -A", api.kind);
        let list = List { client: query.cluster.client(), kind: &api, namespace: query.namespace };
        let is_top = |found: &PartialObject| {
            !is_part_of_workload(&api.group, &api.kind)
                || ObjectName::controller_among(&found.metadata.owner_references).is_none()
        };
        match list.metadata(ListParams::default().fields(&format!("metadata.name={name}"))).await {
            Ok(found) if found.iter().any(is_top) => return Ok(()),
            Ok(_) => {}
            Err(error) if is_forbidden(&error) => is_unsure = true,
            Err(error) => bail!("cannot look for the workload {named}: {}", explain(&error)),
        }
    }
    let hint = if named == name { "; for an object of another kind, write KIND/NAME" } else { "" };
    ensure!(is_unsure, "there is no top-level workload named {named}{hint}");
    gaps.add(Reason::Unknown, format!("you may not list all workloads, so there may be none named {named}"));
    Ok(())
}

/// Adds the controllers of all objects of the kind of `like`.
async fn list(query: &Query<'_>, like: &ObjectName, controllers: &mut Controllers) -> Result<(), String> {
    let api_version = if like.group.is_empty() { "v1".to_owned() } else { format!("{}/v1", like.group) };
    let kind = &query.cluster.resolve(&api_version, &like.kind).await.map_err(|error| error.to_string())?.api;
    let list = async |namespace| {
        List { client: query.cluster.client(), kind, namespace }.metadata(ListParams::default()).await
    };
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
