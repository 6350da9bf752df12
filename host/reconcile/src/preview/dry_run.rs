//! What a write of one object would change.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use witgate_api::model::FieldPath;

use super::{Preview, Verb};
use crate::{
    FieldChange, GENERATED_BY, Problem, Reason, Record, changes::changes, desired::ORIGIN, fields, left_alone,
    write::Write,
};

pub(super) fn blocked(problem: Problem, changes: Vec<FieldChange>) -> Preview {
    Preview { changes, ..problem.into() }
}

pub(super) async fn creation(write: &Write<'_>) -> Preview {
    let body = write.body(None);
    let identity = json!({"apiVersion": body["apiVersion"], "kind": body["kind"], "metadata": {
        "name": body["metadata"]["name"], "namespace": body["metadata"]["namespace"],
    }});
    let changes = changes(&identity, &body, &[]).into_iter().filter(|change| change.wanted.is_some()).collect();
    match write.apply(body, true).await {
        // Its Namespace may be among the objects to create.
        Err(failure) if failure.code() != 404 => blocked(write.explain(failure), changes),
        _ => Preview { changes, ..Preview::new(Verb::Create) },
    }
}

/// None, if the object is in place. `reader` may read Namespaces.
pub(super) async fn update(
    mut write: Write<'_>,
    record: &Record,
    live: &Value,
    reader: kube::Client,
) -> Option<Preview> {
    let takeover = write.take(record, live, reader).await;
    write.origin = takeover.as_ref().map_or(write.origin, |takeover| takeover.origin);
    let body = write.body(Some(live));
    let answer = write.apply(body.clone(), true).await;
    let takeover = match takeover {
        Ok(takeover) => takeover,
        Err(failure) => {
            let changes = answer.map(|answer| changes(live, &answer, &[])).unwrap_or_default();
            return Some(blocked(write.explain(failure), changes));
        }
    };
    let mut answer = match answer {
        Ok(answer) => answer,
        Err(failure) => {
            // Without the server's answer, the fields are compared as they were written.
            let changes = changes(live, &body, &[]).into_iter().filter(|change| change.wanted.is_some()).collect();
            let is_named = write.warrants_recreation(&failure).await;
            let problem = write.explain(failure);
            let is_pruned = write.offer.is_some_and(|offer| !offer.keeps_fields) && problem.reason == Reason::Immutable;
            return Some(if is_named || is_pruned {
                Preview { changes, ..Preview::plain(Verb::Recreate, "an immutable field changes") }
            } else {
                blocked(problem, changes)
            });
        }
    };
    let removed = foreign_additions(&write, &answer, record.uid.is_none());
    if let Err(error) = remove(&write, &mut answer, &removed).await {
        return Some(blocked(write.explain(error.into()), Vec::new()));
    }
    let mut changes = changes(live, &answer, &removed);
    // The dry run has removed the fields that the real write disowns first.
    let stays = |change: &FieldChange| takeover.keeps_fields && change.wanted.is_none() && change.manager.is_none();
    changes.retain(|change| !change.path.contains(ORIGIN) && !stays(change));
    let was_ours = live["metadata"]["annotations"][GENERATED_BY] == write.owner || record.applied.is_some();
    let why = write.offer.map(|offer| format!("it passes on in place from {}", offer.from.owner));
    let verb = if was_ours || why.is_some() { Verb::Update } else { Verb::Adopt };
    (!changes.is_empty()).then_some(Preview { changes, why, ..Preview::new(verb) })
}

/// Takes `paths` out of `answer`, and lets the API server put back those that are defaults.
async fn remove(write: &Write<'_>, answer: &mut Value, paths: &[FieldPath]) -> kube::Result<()> {
    for path in paths {
        left_alone::remove(answer, path);
    }
    let outer: BTreeSet<_> =
        paths.iter().filter_map(|path| path.0.first().cloned()).map(|first| FieldPath(vec![first]).pointer()).collect();
    let replace = |pointer: &String| json!({"op": "add", "path": pointer, "value": answer.pointer(pointer)});
    if !outer.is_empty() {
        let operations = outer.iter().map(replace).collect();
        let mut defaulted = write.endpoint().patch("", operations, true).await?;
        for pointer in &outer {
            if let (Some(other), Some(theirs)) = (answer.pointer_mut(pointer), defaulted.pointer_mut(pointer)) {
                *other = theirs.take();
            }
        }
    }
    Ok(())
}

/// An addition that nobody owns is a default, which would come back.
fn foreign_additions(write: &Write, answer: &Value, is_adopted: bool) -> Vec<FieldPath> {
    let others = fields::entries(answer).filter(|entry| entry.manager() != crate::MANAGER);
    let theirs: Vec<_> = others.flat_map(|entry| entry.paths(answer)).collect();
    let mut additions = write.additions(answer, is_adopted);
    additions.retain(|path| fields::overlaps_any(&theirs, path));
    additions
}
