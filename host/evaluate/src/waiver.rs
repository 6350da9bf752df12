//! PolicyWaivers, and the workloads that an object was made of, so that a waiver on a workload covers the object.
//!
//! Anyone can write an `ownerReference`. So one counts only where a built-in controller makes the request, or where the
//! object is what its owner's template gives.

use std::{sync::Arc, time::SystemTime};

use futures::FutureExt;
use kube::ResourceExt;
use serde_json::Value;
use witgate_api::{
    model::{Id, Point},
    resources::{InvalidSpec, Operation, PolicyRef, PolicyWaiver, WorkloadRef},
};
use witgate_semantics::kubernetes::{controller_of, is_controller, is_made_of, items, text, type_of};

use crate::{
    Glob, LoadedPolicy, Lookup, Review, glob, matching::check_globs, validate::Evaluation, world::find_stored,
};

/// A [`PolicyWaiver`], checked and ready to match.
#[derive(Clone, Debug, PartialEq)]
pub struct Waiver {
    pub(crate) name: String,
    pub(crate) policies: Vec<Id>,
    expires: SystemTime,
    pub(crate) namespaces: Vec<String>,
    pub(crate) users: Vec<String>,
    pub(crate) workloads: Vec<WorkloadRef>,
}

impl Waiver {
    pub fn new(waiver: &PolicyWaiver) -> Result<Self, InvalidSpec> {
        let spec = &waiver.spec;
        if spec.namespaces.is_empty() && spec.users.is_empty() && spec.workloads.is_empty() {
            return Err(InvalidSpec::new("spec", "set at least one of namespaces, workloads and users"));
        }
        check_globs("spec.namespaces", &spec.namespaces)?;
        check_globs("spec.users", &spec.users)?;
        let id = |PolicyRef { kind, namespace, name }: &PolicyRef| {
            let usual = if namespace.is_some() { "WasmPolicy" } else { "ClusterWasmPolicy" };
            Id { kind: kind.as_deref().unwrap_or(usual).to_owned(), namespace: namespace.clone(), name: name.clone() }
        };
        Ok(Self {
            name: waiver.name_any(),
            policies: spec.policies.iter().map(id).collect(),
            expires: spec.expires.0.into(),
            namespaces: spec.namespaces.clone(),
            users: spec.users.clone(),
            workloads: spec.workloads.clone(),
        })
    }

    pub fn policies(&self) -> &[Id] {
        &self.policies
    }

    pub fn expires(&self) -> SystemTime {
        self.expires
    }

    pub(crate) fn covers(&self, policy: &LoadedPolicy, review: &Review, now: SystemTime) -> bool {
        let is_object = |workload: &WorkloadRef| {
            // `generateName` counts only while there is no name, or any object could claim it.
            let is_unnamed = review.objects().all(|object| object.name.is_empty() && !object.generate_name.is_empty());
            let matches = if is_unnamed { glob::matches_generated } else { glob::matches };
            workload.kind.as_deref().is_none_or(|kind| kind == review.kind() || Some(kind) == review.parent_kind())
                && matches(&workload.name, review.name())
        };
        self.covers_user(review) && self.covers_if(review, now, is_object)
            || review.workloads.as_ref().is_some_and(|workloads| !workloads.is_edited)
                && self.covers_workloads_of(policy, review, now)
    }

    /// Whether it names a workload that the review's object was made of.
    pub(crate) fn covers_workloads_of(&self, policy: &LoadedPolicy, review: &Review, now: SystemTime) -> bool {
        let mut owners = review.workloads.iter().flat_map(|workloads| &workloads.owners);
        !self.workloads.is_empty()
            && owners.any(|Workload { group, kind, name }| {
                let is_named = |workload: &WorkloadRef| {
                    workload.kind.as_ref().is_none_or(|named| named == kind) && glob::matches(&workload.name, name)
                };
                // A controller acts under its own name. Who wrote the workload was checked if the policy judges that too.
                (self.covers_user(review) || policy.matcher.covers(group, kind))
                    && self.covers_if(review, now, is_named)
            })
    }

    fn covers_user(&self, review: &Review) -> bool {
        self.users.is_empty() || Glob::any_matches(&self.users, review.user())
    }

    fn covers_if(&self, review: &Review, now: SystemTime, is_named: impl Fn(&WorkloadRef) -> bool) -> bool {
        let namespace = review.namespace().unwrap_or_default();
        let is_workload = |workload: &WorkloadRef| glob::matches(&workload.namespace, namespace) && is_named(workload);
        now < self.expires
            && (self.namespaces.is_empty() || !namespace.is_empty() && Glob::any_matches(&self.namespaces, namespace))
            && (self.workloads.is_empty() || self.workloads.iter().any(is_workload))
    }
}

/// The workloads above an object, the nearest first.
#[derive(Debug)]
pub(crate) struct Workloads {
    owners: Vec<Workload>,
    /// Whether someone other than the controller is changing the object.
    is_edited: bool,
}

#[derive(Debug)]
struct Workload {
    group: String,
    kind: String,
    name: String,
}

impl Evaluation<'_> {
    /// The review with its workloads, where a waiver may depend on them. An owner that cannot be read waives nothing.
    pub(crate) async fn review_with_workloads(self) -> Option<Review> {
        let Self { set, review, options, .. } = self;
        let is_claim =
            review.kind() == "PersistentVolumeClaim" && is_controller(review.user(), "statefulset-controller");
        let may_have_workloads = is_claim || review.objects().any(|object| object.has_owners);
        if review.workloads.is_some() || !may_have_workloads || !set.waives_workloads_in(review.namespace()?) {
            return None;
        }
        let finding = if is_claim { self.stateful_set_of_claim().boxed() } else { self.owning_workloads().boxed() };
        let workloads = tokio::time::timeout_at(options.share(0.5).deadline.into(), finding).await.ok()??;
        Some(Review { workloads: Some(Arc::new(workloads)), ..review.clone() })
    }

    /// A claim has no reference to its StatefulSet. Its name is the template's, the set's and a number, joined by dashes.
    async fn stateful_set_of_claim(self) -> Option<Workloads> {
        let claim = self.review.object_value().ok()?;
        let (stem, _) = self.review.name().rsplit_once('-')?;
        for name in stem.match_indices('-').map(|(dash, _)| &stem[dash + 1..]) {
            let lookup = Lookup::new("apps/v1", "StatefulSet", self.review.namespace(), Some(name));
            if find_stored(self.world, &lookup).await.ok()?.is_some_and(|set| is_made_of(&claim, &set)) {
                let owner = Workload { group: "apps".to_owned(), kind: lookup.kind, name: name.to_owned() };
                return Some(Workloads { owners: vec![owner], is_edited: false });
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
        let mut owners = vec![Workload::of(reference)];
        if let Some(owner) = &owner
            && let Some((above, _)) = owner_of(owner)
            && self.read_owner(above).await.is_some_and(|workload| is_made_of(owner, &workload))
        {
            owners.push(Workload::of(above));
        }
        Some(Workloads { owners, is_edited: !is_by_controller && review.is_request() })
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

/// The reference to a built-in workload that makes objects of this kind, and the name of that workload's controller.
fn owner_of(object: &Value) -> Option<(&Value, &'static str)> {
    let reference = items(&object["metadata"]["ownerReferences"]).find(|reference| reference["controller"] == true)?;
    Some((reference, controller_of(reference, object)?))
}

impl Workload {
    fn of(reference: &Value) -> Self {
        let (group, kind) = type_of(reference);
        Self { group: group.to_owned(), kind: kind.to_owned(), name: text(&reference["name"]).to_owned() }
    }
}
