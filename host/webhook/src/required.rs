//! Makes a Pod wait for the objects of its namespace's required templates, and refuses it if they do not come.
//!
//! This is part of mutation, since the API server applies LimitRanges and Pod Security before it calls a validating
//! webhook. A Pod that has waited is patched, which makes the API server run its own mutators again.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use serde_json::{Value, json};
use witgate_evaluate::{Requirement, Review, World, creation_of};

const WAITED_FOR: &str = "witgate.dev/waited-for";
/// How often the watched Namespace is looked at, which costs no request.
const POLL: Duration = Duration::from_millis(20);
/// In an older namespace a known failure is not about to pass, and waiting would tie up the controllers that make Pods.
const NEW_FOR: Duration = Duration::from_secs(30);

/// Gives the names of the templates that the Pod has waited for, or the message that refuses it.
pub(crate) async fn await_objects<'a>(
    requirements: &'a [Arc<Requirement>],
    review: &Review,
    world: &dyn World,
    deadline: Instant,
) -> Result<Vec<&'a str>, String> {
    let (Some(name), Some(mut namespace)) = (review.namespace(), review.namespace_object().cloned()) else {
        return Ok(Vec::new());
    };
    let held: Vec<_> = requirements.iter().filter(|requirement| requirement.holds(&namespace)).collect();
    // The mutators need the rest of the time.
    let give_up = Instant::now() + deadline.saturating_duration_since(Instant::now()) * 3 / 4;
    // The watch may not have shown the labels that select it yet, so these count as they were first read.
    while let Some(unmet) = held.iter().find(|requirement| requirement.would_hold(&namespace)) {
        let failure = unmet.failure(&namespace);
        if Instant::now() >= give_up || (failure.is_some() && !is_new(&namespace)) {
            let cause = failure.unwrap_or_else(|| "they are still being written; try again".to_owned());
            return Err(format!(
                "the namespace {name} takes no Pods until the objects of the required ClusterWasmTemplate {} are in \
                 place: {cause}",
                unmet.template
            ));
        }
        tokio::time::sleep(POLL).await;
        if let Ok(Ok(Some(watched))) = tokio::time::timeout_at(give_up.into(), world.namespace(name)).await
            && watched["metadata"]["uid"] == namespace["metadata"]["uid"]
        {
            namespace = watched;
        }
    }
    Ok(held.into_iter().map(|requirement| requirement.template.as_str()).collect())
}

fn is_new(namespace: &Value) -> bool {
    creation_of(namespace).is_some_and(|created| SystemTime::from(created) + NEW_FOR > SystemTime::now())
}

/// The JSON Patch for a Pod that has waited.
pub(crate) fn note_of_waiting(review: &Review, templates: &[&str]) -> Option<String> {
    let pod: Value = review.object_json().filter(|_| !templates.is_empty())?.parse().ok()?;
    let mut annotations = pod["metadata"]["annotations"].as_object().cloned().unwrap_or_default();
    annotations.insert(WAITED_FOR.to_owned(), templates.join(",").into());
    Some(json!([{"op": "add", "path": "/metadata/annotations", "value": annotations}]).to_string())
}
