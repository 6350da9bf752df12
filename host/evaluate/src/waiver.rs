use std::time::SystemTime;

use kube::ResourceExt;
use witgate_api::{
    model::Id,
    resources::{InvalidSpec, PolicyRef, PolicyWaiver, WorkloadRef},
};

use crate::{
    LoadedPolicy, Review,
    glob::{Glob, any_matches},
    matching::globs,
    workloads::Workload,
};

/// A [`PolicyWaiver`], checked and ready to match.
#[derive(Clone, Debug, PartialEq)]
pub struct Waiver {
    pub(crate) name: String,
    pub(crate) policies: Vec<Id>,
    expires: SystemTime,
    namespaces: Vec<Glob>,
    users: Vec<Glob>,
    workloads: Vec<WorkloadRef>,
}

impl Waiver {
    pub fn new(waiver: &PolicyWaiver) -> Result<Self, InvalidSpec> {
        let spec = &waiver.spec;
        if spec.namespaces.is_empty() && spec.users.is_empty() && spec.workloads.is_empty() {
            return Err(InvalidSpec::new("spec", "set at least one of namespaces, workloads and users"));
        }
        let id = |PolicyRef { kind, namespace, name }: &PolicyRef| {
            let usual = if namespace.is_some() { "WasmPolicy" } else { "ClusterWasmPolicy" };
            Id { kind: kind.as_deref().unwrap_or(usual).to_owned(), namespace: namespace.clone(), name: name.clone() }
        };
        Ok(Self {
            name: waiver.name_any(),
            policies: spec.policies.iter().map(id).collect(),
            expires: spec.expires.0.into(),
            namespaces: globs("spec.namespaces", &spec.namespaces)?,
            users: globs("spec.users", &spec.users)?,
            workloads: spec.workloads.clone(),
        })
    }

    pub fn policies(&self) -> &[Id] {
        &self.policies
    }

    pub fn expires(&self) -> SystemTime {
        self.expires
    }

    pub(crate) fn names_workloads_in(&self, namespace: &str) -> bool {
        self.workloads.iter().any(|workload| Glob::new(&workload.namespace).matches(namespace))
    }

    pub(crate) fn covers(&self, policy: &LoadedPolicy, review: &Review, now: SystemTime) -> bool {
        let is_object = |workload: &WorkloadRef| {
            let name = Glob::new(&workload.name);
            // `generateName` counts only while there is no name, or any object could claim it.
            let is_unnamed = review.objects().all(|object| object.name.is_empty() && !object.generate_name.is_empty());
            workload.kind.as_deref().is_none_or(|kind| kind == review.kind() || Some(kind) == review.parent_kind())
                && if is_unnamed { name.matches_generated(review.name()) } else { name.matches(review.name()) }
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
                    workload.kind.as_ref().is_none_or(|named| named == kind) && Glob::new(&workload.name).matches(name)
                };
                // A controller acts under its own name. Who wrote the workload was checked if the policy judges that too.
                (self.covers_user(review) || policy.matcher.covers(group, kind))
                    && self.covers_if(review, now, is_named)
            })
    }

    fn covers_user(&self, review: &Review) -> bool {
        self.users.is_empty() || any_matches(&self.users, review.user())
    }

    fn covers_if(&self, review: &Review, now: SystemTime, is_named: impl Fn(&WorkloadRef) -> bool) -> bool {
        let namespace = review.namespace().unwrap_or_default();
        let is_workload =
            |workload: &WorkloadRef| Glob::new(&workload.namespace).matches(namespace) && is_named(workload);
        now < self.expires
            && (self.namespaces.is_empty() || !namespace.is_empty() && any_matches(&self.namespaces, namespace))
            && (self.workloads.is_empty() || self.workloads.iter().any(is_workload))
    }
}
