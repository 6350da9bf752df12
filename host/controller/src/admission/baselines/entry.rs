//! What one policy's baseline gains and loses in a pass.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::SystemTime,
};

use k8s_openapi::api::core::v1::ObjectReference;
use kube::Resource;
use witgate_api::resources::{PolicyBaseline, ViolationBaselineSpec, WasmPolicy, WorkloadBaseline};
use witgate_evaluate::{
    Failure, WorldError,
    baseline::{Multiset, Violations},
};

use super::{
    Subject,
    stamps::Stamped,
    workloads::{Shape, Workload},
};
use crate::admission::observer::reference;

const MOST_TEMPLATES: usize = 32;

/// A policy that matches the namespace.
pub(super) struct Planned {
    pub(super) uid: String,
    pub(super) subject: Subject,
    pub(super) revision: String,
    pub(super) denies: bool,
    /// A spec that is sure to be older than this was there before the policy denied.
    pub(super) began: SystemTime,
    /// For a new generation, when it was loaded. It begins to deny with `Ready`, so a spec counts unless it is seen to be
    /// newer.
    pub(super) loaded: Option<SystemTime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// The policy does not deny here.
    Open,
    /// It has begun to deny since the baseline was written.
    Closing,
    /// It denies, and its code or its parameters have changed, and with them perhaps its messages.
    Revised,
    Closed,
}

/// One policy's baseline while it is being updated.
pub(super) struct Entry<'a> {
    pub(super) planned: &'a Planned,
    stage: Stage,
    pub(super) stored: Option<PolicyBaseline>,
    pub(super) workloads: BTreeMap<String, WorkloadBaseline>,
    pub(super) problem: Option<String>,
}

/// What one policy says of one workload now.
#[derive(Default)]
pub(super) struct Evidence {
    /// The digest of the spec that was read, and its violations. None if it was not read, or the policy fails on it.
    pub(super) spec: Option<(String, Multiset)>,
    /// Whether that spec was there before the policy denied.
    pub(super) is_old: bool,
    /// None if it has no Pods, or they were not read.
    pub(super) pods: Option<Multiset>,
}

fn has_of_pods(workload: &WorkloadBaseline) -> bool {
    !workload.of_pods.is_empty()
}

impl Planned {
    pub(super) fn is_old(&self, workload: &Stamped<Shape>) -> bool {
        workload.latest <= self.began || self.loaded.is_some_and(|loaded| workload.earliest <= loaded)
    }

    pub(super) fn reference(&self) -> ObjectReference {
        let id = self.subject.loaded.id();
        reference(&WasmPolicy::api_version(&()), id, &Some(self.uid.clone()))
    }
}

impl<'a> Entry<'a> {
    pub(super) fn new(planned: &'a Planned, known: Option<&ViolationBaselineSpec>) -> Self {
        let stored = known.and_then(|spec| spec.policies.get(&planned.subject.loaded.id().to_string()));
        let stored = stored.filter(|stored| stored.uid == planned.uid).cloned();
        let stage = match stored.as_ref().filter(|stored| stored.denies) {
            _ if !planned.denies => Stage::Open,
            None => Stage::Closing,
            Some(stored) if stored.revision != planned.revision => Stage::Revised,
            Some(_) => Stage::Closed,
        };
        Self { planned, stage, stored, workloads: BTreeMap::new(), problem: None }
    }

    fn before(&self, workload: &Stamped<Shape>) -> Option<&WorkloadBaseline> {
        self.stored.as_ref()?.workloads.get(&workload.uid)
    }

    pub(super) fn follows_pods(&self) -> bool {
        self.stage != Stage::Open && self.workloads.values().any(has_of_pods)
    }

    pub(super) fn is_about(&self, workload: &Stamped<Shape>) -> bool {
        let may_be_added = matches!(self.stage, Stage::Open | Stage::Closing) && workload.value.parent.is_none();
        self.planned.subject.generation.is_some() && (may_be_added || self.before(workload).is_some())
    }

    pub(super) fn needs_spec(&self, workload: &Stamped<Shape>, is_settled: bool) -> bool {
        self.is_about(workload)
            && match self.stage {
                Stage::Open => !is_settled,
                Stage::Closing | Stage::Revised => true,
                Stage::Closed => {
                    !is_settled && self.before(workload).is_some_and(|one| one.spec != workload.value.spec)
                }
            }
    }

    pub(super) fn needs_pods(&self, workload: &Stamped<Shape>) -> bool {
        self.is_about(workload)
            && match self.stage {
                Stage::Open => false,
                Stage::Closing | Stage::Revised => true,
                Stage::Closed => self.before(workload).is_some_and(has_of_pods),
            }
    }

    /// None where the policy fails. A failure that may pass leaves its whole baseline for the next attempt.
    pub(super) fn own_part(&mut self, found: &Violations) -> Option<Multiset> {
        let own = found.get(self.planned.subject.loaded.id()).cloned().unwrap_or_else(|| Ok(Multiset::default()));
        let may_pass = |failure: &&Failure| {
            failure.is_transient() || matches!(failure, Failure::Lookup { cause: WorldError::Forbidden(_), .. })
        };
        if let Some(failure) = own.as_ref().err().filter(may_pass) {
            self.problem = Some(format!("the policy {failure}"));
        }
        own.ok()
    }

    pub(super) fn add(&mut self, workload: &Workload, children: &[&Stamped<Shape>], evidence: Evidence) {
        let Workload { resource, name, stamped } = workload;
        let mut baseline = updated(self.before(stamped).cloned().unwrap_or_default(), self.stage, evidence);
        if baseline.of_spec.is_empty() && baseline.of_pods.is_empty() {
            return;
        }
        baseline.name = format!("{} {name}", resource.kind);
        if matches!(&*resource.kind, "Deployment" | "CronJob") {
            // A child with a template that its parent never had is a forgery.
            let may_grow = matches!(self.stage, Stage::Open | Stage::Closing);
            let own = children.iter().filter(|child| {
                baseline.templates.contains(&child.value.template) || may_grow && self.planned.is_old(child)
            });
            let mut templates: BTreeSet<_> = own.map(|child| child.value.template.clone()).collect();
            templates.remove(&stamped.value.template);
            baseline.templates =
                [stamped.value.template.clone()].into_iter().chain(templates).take(MOST_TEMPLATES).collect();
        }
        self.workloads.insert(stamped.uid.clone(), baseline);
    }

    /// With the policy's name. A baseline that is open and empty says nothing.
    pub(super) fn finish(self) -> Option<(String, PolicyBaseline)> {
        let Planned { uid, subject, revision, denies, .. } = self.planned;
        let baseline = if self.problem.is_some() || subject.generation.is_none() {
            self.stored?
        } else {
            PolicyBaseline { uid: uid.clone(), revision: revision.clone(), denies: *denies, workloads: self.workloads }
        };
        (baseline.denies || !baseline.workloads.is_empty()).then(|| (subject.loaded.id().to_string(), baseline))
    }
}

/// A workload's violations after one pass.
fn updated(
    mut baseline: WorkloadBaseline,
    stage: Stage,
    Evidence { spec, is_old, pods }: Evidence,
) -> WorkloadBaseline {
    let [mut of_spec, mut of_pods] = [&baseline.of_spec, &baseline.of_pods].map(|all| Multiset::from_iter(all.clone()));
    let trusts_spec = match stage {
        Stage::Open | Stage::Closing => is_old,
        Stage::Revised => spec.as_ref().is_some_and(|(spec, _)| *spec == baseline.spec),
        Stage::Closed => false,
    };
    let trusts_pods = stage == Stage::Closing || stage == Stage::Revised && trusts_spec;
    if let Some((spec, found)) = spec {
        if let Some(pods) = pods.as_ref().filter(|_| trusts_pods) {
            of_spec = of_spec.union(pods);
        }
        of_spec = if trusts_spec { found.clone() } else { found.intersection(&of_spec) };
        if of_spec == found {
            baseline.spec = spec;
        }
    }
    if let Some(further) = pods.filter(|_| stage != Stage::Open).map(|pods| pods.difference(&of_spec)) {
        of_pods = if trusts_pods { further } else { further.intersection(&of_pods) };
    }
    WorkloadBaseline {
        of_spec: of_spec.iter().cloned().collect(),
        of_pods: of_pods.iter().cloned().collect(),
        ..baseline
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn letters(text: &str) -> Multiset {
        text.chars().map(String::from).collect()
    }

    #[test]
    fn a_baseline_grows_only_by_what_was_there_before_the_policy_denied() {
        use Stage::*;
        // The stage, the spec's name and violations, whether it is old, and the Pods' violations.
        let history = [
            (Open, ("1", "ab"), true, None, "ab+"),
            (Open, ("2", "abc"), false, None, "ab+"),
            (Closing, ("3", "abcd"), false, Some("abcs"), "abc+s"),
            (Closed, ("4", "aabc"), true, Some("abcsx"), "abc+s"),
            (Revised, ("4", "aabcx"), true, Some("abcsx"), "abc+s"),
            (Closed, ("5", "ab"), true, None, "ab+s"),
            (Closed, ("3", "abc"), true, Some("abc"), "ab+"),
            (Revised, ("5", "AB"), false, Some("ABS"), "AB+S"),
        ];
        let mut baseline = WorkloadBaseline::default();
        for (stage, (name, spec), is_old, pods, expected) in history {
            let evidence = Evidence { spec: Some((name.to_owned(), letters(spec))), is_old, pods: pods.map(letters) };
            baseline = updated(baseline, stage, evidence);
            assert_eq!(
                format!("{}+{}", baseline.of_spec.concat(), baseline.of_pods.concat()),
                expected,
                "{stage:?} {spec}"
            );
        }
    }
}
