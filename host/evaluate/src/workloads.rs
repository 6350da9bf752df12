//! The workloads that an object was made of, so that a workload's waiver or baseline covers the object.
//!
//! Anyone can write an `ownerReference`. So one counts only where a built-in controller makes the request, or where the
//! object is what its owner's template gives.

use std::{sync::Arc, time::Instant};

use futures::FutureExt;
use serde_json::Value;
use witgate_api::{model::Point, resources::Operation};
use witgate_semantics::kubernetes::{has_controllers_name, is_controller, is_made_of, owner_of, text, type_of};

use crate::{Lookup, Review, baseline::template_digest, validate::Evaluation, world::find_stored};

/// The workloads above an object, the nearest first.
#[derive(Debug)]
pub(crate) struct Workloads {
    pub(crate) owners: Vec<Workload>,
    pub(crate) parent: Option<Parent>,
    /// Whether someone other than the controller is changing the object.
    pub(crate) is_edited: bool,
}

#[derive(Debug)]
pub(crate) struct Workload {
    pub(crate) group: String,
    pub(crate) kind: String,
    pub(crate) name: String,
    pub(crate) uid: String,
}

/// The Deployment or CronJob that the object's owner claims to be of, and is named after.
#[derive(Debug)]
pub(crate) struct Parent {
    pub(crate) uid: String,
    /// The digest of the owner's template, unless that is the parent's present one.
    pub(crate) other_template: Option<String>,
}

impl Evaluation<'_> {
    /// The review with its workloads, where a waiver may depend on them. An owner that cannot be read waives nothing.
    pub(crate) async fn review_with_workloads(self) -> Option<Review> {
        let Self { set, review, options, .. } = self;
        if review.workloads.is_some() || !review.may_have_workloads() || !set.waives_workloads_in(review.namespace()?) {
            return None;
        }
        let workloads = self.workloads(options.share(0.5).deadline).await?;
        Some(Review { workloads: Some(workloads), ..review.clone() })
    }

    pub(crate) async fn workloads(self, deadline: Instant) -> Option<Arc<Workloads>> {
        if self.review.workloads.is_some() {
            return self.review.workloads.clone();
        }
        let is_claim = self.review.is_claim_of_set();
        let finding = if is_claim { self.stateful_set_of_claim().boxed() } else { self.owning_workloads().boxed() };
        tokio::time::timeout_at(deadline.into(), finding).await.ok()?.map(Arc::new)
    }

    /// A claim has no reference to its StatefulSet. Its name is the template's, the set's and a number, joined by dashes.
    async fn stateful_set_of_claim(self) -> Option<Workloads> {
        let claim = self.review.object_value().ok()?;
        let (stem, _) = self.review.name().rsplit_once('-')?;
        for name in stem.match_indices('-').map(|(dash, _)| &stem[dash + 1..]) {
            let lookup = Lookup::new("apps/v1", "StatefulSet", self.review.namespace(), Some(name));
            if let Some(set) = find_stored(self.world, &lookup).await.ok()?.filter(|set| is_made_of(&claim, set)) {
                let uid = text(&set["metadata"]["uid"]).to_owned();
                let owner = Workload { group: "apps".to_owned(), kind: lookup.kind, name: name.to_owned(), uid };
                return Some(Workloads { owners: vec![owner], parent: None, is_edited: false });
            }
        }
        None
    }

    async fn owning_workloads(self) -> Option<Workloads> {
        let Self { review, options, .. } = self;
        // An update may be the one that adds the reference.
        let object: Value = serde_json::from_str(&review.objects().last()?.json).ok()?;
        let (reference, controller) = owner_of(&object)?;
        let is_by_controller = is_controller(review.user(), controller);
        let is_stored = options.point == Point::Audit || review.operation() == Operation::Update;
        if !is_by_controller && !is_stored {
            return None;
        }
        let owner = self.read_owner(reference).await;
        if !is_by_controller && !owner.as_ref().is_some_and(|owner| is_made_of(&object, owner)) {
            return None;
        }
        let (mut owners, mut parent) = (vec![Workload::of(reference)], None);
        if let Some(owner) = &owner
            && let Some((above, _)) = owner_of(owner)
            && let Some(workload) = self.read_owner(above).await
        {
            let is_current = is_made_of(owner, &workload);
            owners.extend(is_current.then(|| Workload::of(above)));
            parent = has_controllers_name(owner, &workload).then(|| Parent {
                uid: text(&above["uid"]).to_owned(),
                other_template: (!is_current).then(|| template_digest(owner)),
            });
        }
        Some(Workloads { owners, parent, is_edited: !is_by_controller && review.is_request() })
    }

    async fn read_owner(self, reference: &Value) -> Option<Value> {
        let [api_version, kind, name] = ["apiVersion", "kind", "name"].map(|field| text(&reference[field]));
        let lookup = Lookup::new(api_version, kind, self.review.namespace(), Some(name));
        let owner = find_stored(self.world, &lookup).await.ok()??;
        // An object in a file has no UID.
        let uid = &owner["metadata"]["uid"];
        (uid.is_null() || *uid == reference["uid"]).then_some(owner)
    }
}

impl Review {
    /// For an object that `workload` has not made yet, so that the workload's waivers cover it.
    #[must_use]
    pub fn with_workload(self, workload: &Value) -> Self {
        let [name, uid] = ["name", "uid"].map(|field| text(&workload["metadata"][field]).to_owned());
        let owners = vec![Workload { name, uid, ..Workload::of(workload) }];
        Self { workloads: Some(Arc::new(Workloads { owners, parent: None, is_edited: false })), ..self }
    }

    pub(crate) fn may_have_workloads(&self) -> bool {
        self.is_claim_of_set() || self.objects().any(|object| object.has_owners)
    }

    fn is_claim_of_set(&self) -> bool {
        self.kind() == "PersistentVolumeClaim" && is_controller(self.user(), "statefulset-controller")
    }
}

impl Workload {
    fn of(reference: &Value) -> Self {
        let (group, kind) = type_of(reference);
        let [group, kind, name, uid] =
            [group, kind, text(&reference["name"]), text(&reference["uid"])].map(str::to_owned);
        Self { group, kind, name, uid }
    }
}
