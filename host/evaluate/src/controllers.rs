//! Finds the workloads that an object was made of, so that a waiver on a workload covers it.
//!
//! Anyone can write an `ownerReference`. So one counts only where a built-in controller makes the request, or where the
//! object is what its owner's template gives.

use futures::FutureExt;
use serde_json::Value;
use witgate_api::{model::Point, resources::Operation};
use witgate_semantics::kubernetes::{controller_of, is_controller, is_made_of, items, text, type_of};

use crate::{Review, stored::Reference, validate::Hearing};

/// The workloads above an object, the nearest first.
#[derive(Debug)]
pub(crate) struct Workloads {
    pub(crate) owners: Vec<Workload>,
    /// Whether someone other than the controller is changing the object.
    pub(crate) is_edited: bool,
}

#[derive(Debug)]
pub(crate) struct Workload {
    pub(crate) group: String,
    pub(crate) kind: String,
    pub(crate) name: String,
}

/// The review with its workloads, where a waiver may depend on them. An owner that cannot be read waives nothing.
pub(crate) async fn with_workloads(hearing: Hearing<'_>) -> Option<Review> {
    let Hearing { set, review, pass, .. } = hearing;
    let is_claim = review.kind() == "PersistentVolumeClaim" && is_controller(review.user(), "statefulset-controller");
    if review.workloads.is_some()
        || !(is_claim || review.is_controlled())
        || !set.waives_workloads_in(review.namespace()?)
    {
        return None;
    }
    let found = if is_claim { sets_of_claim(hearing).boxed() } else { owning_workloads(hearing).boxed() };
    Some(review.with_workloads(tokio::time::timeout_at(pass.share(0.5).deadline.into(), found).await.ok()??))
}

/// A claim has no reference to its StatefulSet. Its name is the template's, the set's and a number, joined by dashes.
async fn sets_of_claim(Hearing { review, world, .. }: Hearing<'_>) -> Option<Workloads> {
    let (claim, (stem, _)) = (review.object_value().ok()?, review.name().rsplit_once('-')?);
    for name in stem.match_indices('-').map(|(dash, _)| &stem[dash + 1..]) {
        let set = Reference::new("apps/v1", "StatefulSet", review.namespace(), name).find(world).await.ok()?;
        if set.is_some_and(|set| is_made_of(&claim, &set)) {
            return Some(Workloads {
                owners: vec![Workload {
                    group: "apps".to_owned(),
                    kind: "StatefulSet".to_owned(),
                    name: name.to_owned(),
                }],
                is_edited: false,
            });
        }
    }
    None
}

async fn owning_workloads(hearing: Hearing<'_>) -> Option<Workloads> {
    let Hearing { review, pass, .. } = hearing;
    // An update may be the one that adds the reference.
    let object: Value = serde_json::from_str(&review.objects().last()?.json).ok()?;
    let (reference, controller) = owner_of(&object)?;
    let is_by_controller = is_controller(review.user(), controller);
    let is_stored = pass.point == Point::Audit || review.operation() == Operation::Update;
    if !is_by_controller && !is_stored {
        return None;
    }
    let owner = read(hearing, reference).await;
    if !is_by_controller && !owner.as_ref().is_some_and(|owner| is_made_of(&object, owner)) {
        return None;
    }
    let mut owners = vec![Workload::of(reference)];
    if let Some(owner) = &owner
        && let Some((above, _)) = owner_of(owner)
        && read(hearing, above).await.is_some_and(|workload| is_made_of(owner, &workload))
    {
        owners.push(Workload::of(above));
    }
    Some(Workloads { owners, is_edited: !is_by_controller && review.is_request() })
}

/// The reference to a built-in workload that makes objects of this kind, and the name of that workload's controller.
fn owner_of(object: &Value) -> Option<(&Value, &'static str)> {
    let reference = items(&object["metadata"]["ownerReferences"]).find(|reference| reference["controller"] == true)?;
    Some((reference, controller_of(reference, object)?))
}

async fn read(Hearing { review, world, .. }: Hearing<'_>, reference: &Value) -> Option<Value> {
    let [api_version, kind, name] = ["apiVersion", "kind", "name"].map(|field| text(&reference[field]));
    let owner = Reference::new(api_version, kind, review.namespace(), name).find(world).await.ok()??;
    // An object in a file has no UID.
    let uid = &owner["metadata"]["uid"];
    (uid.is_null() || *uid == reference["uid"]).then_some(owner)
}

impl Workload {
    fn of(reference: &Value) -> Self {
        let (group, kind) = type_of(reference);
        Self { group: group.to_owned(), kind: kind.to_owned(), name: text(&reference["name"]).to_owned() }
    }
}
