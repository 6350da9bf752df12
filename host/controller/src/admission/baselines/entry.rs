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
    /// The digest of its spec.
    pub(super) digest: String,
    /// The violations of that spec. None if it was not read, or the policy fails on it.
    pub(super) spec: Option<Multiset>,
    /// Whether that spec was there before the policy denied.
    pub(super) is_old: bool,
    pub(super) is_rolling_out: bool,
    /// The violations of that spec after the tenant's mutators, where a cluster policy may count them.
    pub(super) mutated: Option<Multiset>,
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

    pub(super) fn part_of(&self, found: &Violations) -> Result<Multiset, Failure> {
        found.get(self.subject.loaded.id()).cloned().unwrap_or_else(|| Ok(Multiset::default()))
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
                    let is_recorded = |one: &WorkloadBaseline| {
                        one.spec == workload.value.spec && one.of_earlier.is_empty() && !one.is_outdated
                    };
                    !is_settled && !self.before(workload).is_some_and(is_recorded)
                }
            }
    }

    /// A tenant can change what its mutators do at any time, so they count only until the policy denies.
    pub(super) fn counts_mutators(&self, unchanged_since: SystemTime) -> bool {
        self.stage == Stage::Open
            || self.stage == Stage::Closing && self.planned.loaded.is_some_and(|loaded| unchanged_since <= loaded)
    }

    /// The Pods of a finished Job may be all that shows what is injected. Later they would bring back what is fixed.
    pub(super) fn counts_retired_pods(&self) -> bool {
        self.stage == Stage::Closing
    }

    pub(super) fn needs_pods(&self, workload: &Stamped<Shape>) -> bool {
        self.is_about(workload)
            && match self.stage {
                Stage::Open => false,
                Stage::Closing | Stage::Revised => true,
                Stage::Closed => self.before(workload).is_some_and(|one| has_of_pods(one) || one.is_outdated),
            }
    }

    /// None where the policy fails. A failure that may pass leaves its whole baseline for the next attempt.
    pub(super) fn own_part(&mut self, found: &Violations) -> Option<Multiset> {
        let own = self.planned.part_of(found);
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
        if baseline.violations().next().is_none() && !baseline.is_outdated {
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

/// A workload's violations after one pass. None is lost before the rollout has ended.
fn updated(mut baseline: WorkloadBaseline, stage: Stage, evidence: Evidence) -> WorkloadBaseline {
    let Evidence { digest, spec, is_old, is_rolling_out, mutated, pods } = evidence;
    let all: Multiset = baseline.violations().cloned().collect();
    let [mut of_spec, mut of_pods, mut of_earlier] =
        [&baseline.of_spec, &baseline.of_pods, &baseline.of_earlier].map(|all| Multiset::from_iter(all.clone()));
    let may_grow = matches!(stage, Stage::Open | Stage::Closing);
    baseline.is_outdated = !may_grow && !baseline.spec.is_empty() && (baseline.is_outdated || stage == Stage::Revised);
    let trusts_spec = spec.is_some() && if may_grow { is_old } else { baseline.is_outdated && digest == baseline.spec };
    // Pods have passed admission. If they have more violations than are recorded, that may have been by a waiver.
    let is_proof = |pods: &&Multiset| match stage {
        Stage::Closing => true,
        Stage::Revised => trusts_spec || pods.iter().count() <= all.iter().count(),
        Stage::Open | Stage::Closed => false,
    };
    let proven = pods.as_ref().filter(is_proof);

    if let Some(found) = spec {
        let had = proven.map_or_else(|| all.clone(), |pods| all.union(pods));
        let kept = if trusts_spec { found.clone() } else { found.intersection(&had) };
        let of_specs: Multiset = of_spec.iter().chain(of_earlier.iter()).cloned().collect();
        of_pods = of_pods.difference(&kept.difference(&of_specs));
        // A message that the policy has reworded is no fix.
        of_earlier = if stage == Stage::Revised { &of_earlier } else { &of_specs }.difference(&kept);
        if kept == found {
            (baseline.spec, baseline.is_outdated) = (digest.clone(), false);
        }
        if may_grow && trusts_spec && (stage == Stage::Open || mutated.is_some()) {
            of_pods = mutated.unwrap_or_default().difference(&kept);
        }
        of_spec = kept;
    }
    if !is_rolling_out {
        // A return to the recorded spec might undo a fix.
        if baseline.spec != digest && (pods.is_some() || !of_earlier.is_empty()) {
            (baseline.spec, baseline.is_outdated) = (String::new(), false);
        }
        of_earlier = Multiset::default();
    }
    if let Some(further) = proven.map(|pods| pods.difference(&of_spec)) {
        let are_earlier = stage == Stage::Revised && of_pods.is_empty() && !of_earlier.is_empty();
        if are_earlier && !further.is_empty() {
            of_earlier = further;
        } else {
            of_pods = further.difference(&of_earlier);
        }
    } else if let Some(pods) = pods.filter(|_| stage != Stage::Open && !is_rolling_out) {
        of_pods = pods.difference(&of_spec).intersection(&of_pods);
    }
    let [of_spec, of_pods, of_earlier] = [of_spec, of_pods, of_earlier].map(|all| all.iter().cloned().collect());
    WorkloadBaseline { of_spec, of_pods, of_earlier, ..baseline }
}

#[cfg(test)]
mod tests {
    use super::{Stage::*, *};

    /// Each pass has its stage, its evidence, and the violations that it leaves as `spec+pods+earlier`.
    ///
    /// A letter is a violation, and its capital the same one reworded. The evidence is `DIGEST=VIOLATIONS`, and then any
    /// of `old`, `rolling`, `pods=VIOLATIONS` and `mutated=VIOLATIONS`.
    #[track_caller]
    fn check(history: &[(Stage, &str, &str)]) {
        let letters = |text: &str| text.chars().map(String::from).collect::<Multiset>();
        let mut baseline = WorkloadBaseline::default();
        for (stage, words, expected) in history {
            let word = |start: &str| words.split(' ').find_map(|word| word.strip_prefix(start));
            let evidence = Evidence {
                digest: words[..1].to_owned(),
                spec: word(&words[..2]).map(letters),
                is_old: word("old").is_some(),
                is_rolling_out: word("rolling").is_some(),
                mutated: word("mutated=").map(letters),
                pods: word("pods=").map(letters),
            };
            baseline = updated(baseline, *stage, evidence);
            let parts = [&baseline.of_spec, &baseline.of_pods, &baseline.of_earlier].map(|all| all.concat());
            assert_eq!(parts.join("+"), *expected, "{stage:?} {words}");
        }
    }

    #[test]
    fn a_baseline_grows_only_by_what_was_there_before_the_policy_denied() {
        check(&[
            (Open, "1=ab old", "ab++"),
            (Open, "2=abc", "ab++"),
            (Closing, "3=abcd pods=abcs", "abc+s+"),
            (Closed, "4=aabc old pods=abcsx", "abc+s+"),
            (Revised, "4=aabcx old pods=abcsx", "abc+s+"),
            (Closed, "5=ab old", "ab+s+"),
            (Closed, "3=abc old pods=abc", "ab++"),
            (Closed, "5=ab", "ab++"),
            (Revised, "5=AB pods=ABS", "AB+S+"),
        ]);
    }

    #[test]
    fn a_fixed_violation_stays_until_the_rollout_has_ended_and_no_longer() {
        check(&[
            (Closing, "1=ab old pods=abs", "ab+s+"),
            (Closed, "2=b rolling pods=b", "b+s+a"),
            (Closed, "1=ab rolling", "ab+s+"),
            (Closed, "3=bx rolling", "b+s+a"),
            (Closed, "2=b pods=b", "b++"),
            (Closed, "1=ab rolling", "b++"),
            (Revised, "1=AB rolling pods=B", "B++"),
        ]);
        check(&[
            (Closing, "1=ab old", "ab++"),
            (Closed, "2=b rolling", "b++a"),
            (Revised, "2=B rolling pods=AB", "B++A"),
            (Closed, "2=B", "B++"),
            (Closed, "1=AB rolling", "B++"),
        ]);
    }

    #[test]
    fn a_workload_with_a_refused_template_keeps_its_violations_when_the_policy_changes() {
        let refused = [(Closing, "1=a old", "a++"), (Closed, "2=ax rolling", "a++")];
        for rest in [
            [(Revised, "2=AX rolling pods=A", "A++"), (Closed, "3=A rolling", "A++"), (Closed, "2=AX", "A++")],
            // Without Pods, only the very spec that was recorded proves anything.
            [(Revised, "2=AX", "++"), (Closed, "3=A", "++"), (Closed, "1=A", "A++")],
            [(Revised, "2=AX", "++"), (Closed, "3=", "++"), (Closed, "1=A", "++")],
        ] {
            check(&[&refused[..], &rest].concat());
        }
    }

    #[test]
    fn a_change_of_the_policy_does_not_make_a_waived_violation_old_or_bring_a_fixed_one_back() {
        let old = (Closing, "1=ab old", "ab++");
        check(&[old, (Closed, "2=abx", "ab++"), (Revised, "2=abx pods=abx", "ab++")]);
        check(&[old, (Closed, "2=bx", "b++"), (Revised, "1=AB rolling pods=BX", "++")]);
        check(&[old, (Revised, "2=AXY rolling", "++"), (Closed, "2=AXY pods=AXY", "++"), (Closed, "1=AB", "++")]);
    }

    #[test]
    fn an_idle_workload_keeps_what_the_tenants_mutators_injected_before_the_policy_denied() {
        check(&[
            (Open, "1= old mutated=x", "+x+"),
            (Open, "1= old", "++"),
            (Open, "1=a old mutated=as", "a+s+"),
            (Closing, "1=a old", "a+s+"),
            (Closed, "2=a mutated=asx", "a+s+"),
            (Closed, "2=a pods=a", "a++"),
        ]);
        check(&[(Closing, "1= old mutated=s", "+s+")]);
        check(&[(Closing, "1= mutated=s", "++")]);
    }
}
