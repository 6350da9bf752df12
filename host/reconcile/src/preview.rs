//! What settling would do, found by reads and dry runs alone.

use std::collections::BTreeSet;

use kube::Client;
use serde::Serialize;
use serde_json::{Value, json};
use witgate_api::model::{FieldPath, Upkeep};
use witgate_cluster::Cluster;

use crate::{
    Desired, FieldChange, Problem, Record,
    changes::changes,
    desired::{GENERATED_BY, MANAGED},
    discretion::{Discretion, HIDDEN},
    left_alone,
    schema::Schemas,
    write::{Failure, Write},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verb {
    Create,
    Update,
    Adopt,
    Recreate,
    Delete,
    /// It is no longer generated, and stays in the cluster.
    Release,
    /// Something stands in the way.
    Blocked,
}

/// What would happen to one object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Preview {
    pub verb: Verb,
    pub changes: Vec<FieldChange>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub why: Option<String>,
}

impl Preview {
    pub fn plain(verb: Verb, why: String) -> Self {
        Self { verb, changes: Vec::new(), why: Some(why) }
    }
}

impl From<Problem> for Preview {
    fn from(problem: Problem) -> Self {
        let grant = problem.grant.map(|grant| format!("; it needs {grant}")).unwrap_or_default();
        Self::plain(Verb::Blocked, problem.message + &grant)
    }
}

pub struct Previewer {
    cluster: Cluster,
    schemas: Schemas,
}

impl Previewer {
    pub fn new(cluster: Cluster) -> Self {
        Self { cluster, schemas: Schemas::default() }
    }

    /// `None` means that the object is in place. Values that may come from a Secret are hidden.
    pub async fn preview(
        &self,
        client: &Client,
        owner: &str,
        upkeep: &Upkeep,
        desired: &Desired,
        record: Option<&Record>,
    ) -> Option<Preview> {
        let mut preview = match self.cluster.resolve(&desired.api_version, &desired.key.kind).await {
            Ok(resource) => {
                let (resource, schemas) = (&resource.api, &self.schemas);
                let write = Write { desired, owner, upkeep, resource, client, schemas, inherited: None };
                dry_run(&write, record).await?
            }
            Err(error) => desired.blame_kind(error.into()).into(),
        };
        preview.changes.retain(|change| ![MANAGED, GENERATED_BY].iter().any(|mark| change.path.contains(mark)));
        // What an earlier render took from a Secret is still in the live object.
        let was_discreet = record.is_some_and(|record| record.discreet.is_some());
        for change in preview.changes.iter_mut().filter(|_| desired.is_confidential() || was_discreet) {
            change.live.iter_mut().chain(&mut change.wanted).for_each(|value| *value = json!(HIDDEN));
            change.path = match was_discreet && desired.discretion.is_none() && change.wanted.is_none() {
                true => Discretion::default().path(&change.path),
                false => desired.shown_path(&change.path),
            };
        }
        Some(preview)
    }
}

fn blocked(problem: Problem, changes: Vec<FieldChange>) -> Preview {
    Preview { changes, ..problem.into() }
}

async fn dry_run(write: &Write<'_>, record: Option<&Record>) -> Option<Preview> {
    let live = match write.endpoint().get().await {
        Ok(live) => live,
        Err(error) => return Some(blocked(write.explain(error.into()), Vec::new())),
    };
    let body = write.desired.body(write.owner, live.as_ref());
    let answer = write.apply(body.clone(), true).await;
    let Some(live) = live else {
        let identity = json!({"apiVersion": body["apiVersion"], "kind": body["kind"], "metadata": {
            "name": body["metadata"]["name"], "namespace": body["metadata"]["namespace"],
        }});
        let changes = changes(&identity, &body, &[]).into_iter().filter(|change| change.wanted.is_some()).collect();
        return Some(match answer {
            // Its Namespace may be among the objects to create.
            Err(failure) if !is_not_found(&failure) => blocked(write.explain(failure), changes),
            _ => Preview { verb: Verb::Create, changes, why: None },
        });
    };
    if let Err(problem) = write.may_take(record, &live) {
        return Some(blocked(problem, answer.map(|answer| changes(&live, &answer, &[])).unwrap_or_default()));
    }
    let mut answer = match answer {
        Ok(answer) => answer,
        Err(failure) => {
            // Without the server's answer, the fields are compared as they were written.
            let changes = changes(&live, &body, &[]).into_iter().filter(|change| change.wanted.is_some()).collect();
            if write.warrants_recreation(&failure).await {
                return Some(Preview {
                    verb: Verb::Recreate,
                    changes,
                    why: Some("an immutable field changes".to_owned()),
                });
            }
            return Some(blocked(write.explain(failure), changes));
        }
    };
    let removed = foreign_additions(write, &answer, record.is_none_or(|own| own.uid.is_none()));
    if let Err(error) = remove(write, &mut answer, &removed).await {
        return Some(blocked(write.explain(error.into()), Vec::new()));
    }
    let changes = changes(&live, &answer, &removed);
    let is_ours =
        live["metadata"]["annotations"][GENERATED_BY] == write.owner || record.is_some_and(|own| own.applied.is_some());
    (!changes.is_empty()).then_some(Preview {
        verb: if is_ours { Verb::Update } else { Verb::Adopt },
        changes,
        why: None,
    })
}

/// Takes `paths` out of `answer`, and lets the API server put back those that are defaults.
async fn remove(write: &Write<'_>, answer: &mut Value, paths: &[FieldPath]) -> kube::Result<()> {
    paths.iter().for_each(|path| left_alone::remove(answer, path));
    let outer: BTreeSet<_> =
        paths.iter().filter_map(|path| path.0.first().cloned()).map(|first| FieldPath(vec![first]).pointer()).collect();
    let replace = |pointer: &String| json!({"op": "add", "path": pointer, "value": answer.pointer(pointer)});
    if !outer.is_empty() {
        let operations = outer.iter().map(replace).collect();
        let mut defaulted = write.endpoint().patch("", operations, true).await?;
        for pointer in &outer {
            if let (Some(own), Some(theirs)) = (answer.pointer_mut(pointer), defaulted.pointer_mut(pointer)) {
                *own = theirs.take();
            }
        }
    }
    Ok(())
}

/// An addition that nobody owns is a default, which would come back.
fn foreign_additions(write: &Write, answer: &Value, is_adopted: bool) -> Vec<FieldPath> {
    let others = crate::fields::shares(answer).filter(|share| share.manager() != crate::MANAGER);
    let theirs: Vec<_> = others.flat_map(|share| share.paths(answer)).collect();
    let mut additions = write.additions(answer, is_adopted);
    additions.retain(|path| theirs.iter().any(|own| crate::fields::overlap(own, path)));
    additions
}

fn is_not_found(failure: &Failure) -> bool {
    matches!(failure, Failure::Request(error) if crate::requests::code(error) == 404)
}
