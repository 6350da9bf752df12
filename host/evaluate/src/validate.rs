use std::{collections::VecDeque, sync::Arc};

use serde_json::Value;
use witgate_api::{
    model::Point,
    resources::{Action, Operation},
};
use witgate_sandbox::Verdict;
use witgate_semantics::{
    kubernetes::{CONTROLLER_MANAGER, CONTROLLER_PREFIX, is_controller},
    patch::NOT_A_MUTATOR,
};

use crate::{
    EvalOptions, Evaluator, Expanded, Failure, Finding, Generated, LoadedPolicy, PolicySet, Review, World,
    run::{CallContext, FinishedJob, seed_of_request},
    set::Matched,
};

/// One review on its way through the policies.
#[derive(Clone, Copy)]
pub(crate) struct Evaluation<'a> {
    pub(crate) evaluator: &'a Evaluator,
    pub(crate) set: &'a PolicySet,
    pub(crate) review: &'a Review,
    pub(crate) options: &'a EvalOptions,
    pub(crate) world: &'a dyn World,
}

type FindingAndPatch = (Finding, Option<String>);

impl Evaluator {
    /// Judges `review`, and what it expands into, by every policy that matches. Compiled mutators are asked too, and their
    /// patches ignored. The cluster's findings come first, each owner's ordered by policy, and then those of expansions.
    pub async fn validate(
        &self,
        set: &PolicySet,
        review: &Review,
        options: EvalOptions,
        world: &dyn World,
    ) -> Vec<Finding> {
        let evaluation = Evaluation { evaluator: self, set, review, options: &options, world };
        let with_workloads = evaluation.review_with_workloads().await;
        let evaluation = Evaluation { review: with_workloads.as_ref().unwrap_or(review), ..evaluation };
        let mut findings = evaluation.all_findings().await;
        // The rare steps are boxed, since their state is large.
        if review.operation() == Operation::Update && findings.iter().any(Finding::has_unwaived_violations) {
            Box::pin(evaluation.drop_existing_violations(&mut findings)).await;
        }
        if review.has_parent() {
            findings.extend(evaluation.parent_findings().await);
        }
        if set.has_claims {
            Box::pin(evaluation.add_clashes(&mut findings)).await;
        }
        findings
    }
}

impl Evaluation<'_> {
    async fn all_findings(self) -> Vec<Finding> {
        let mut findings = self.direct_findings().await;
        if self.set.has_expansions() {
            findings.extend(Box::pin(self.implied_findings()).await);
        }
        findings
    }

    async fn direct_findings(self) -> Vec<Finding> {
        let mut matched = self.set.of_cluster(self.review, self.options);
        matched.extend(self.set.of_tenant(self.review, self.options));
        if self.review.has_parent() {
            // `parent_findings` asks these.
            matched.retain(|one| !one.policy.policy().conventions.follows_subresources);
        }
        self.findings_of(matched).await
    }

    async fn implied_findings(self) -> Vec<Finding> {
        let Expanded { children, mut findings } = self.expand().await;
        for Generated { review, expansion, .. } in &children {
            for finding in (Evaluation { review, ..self }).direct_findings().await {
                findings.push(Finding { implied_by: Some(expansion.clone()), ..finding });
            }
        }
        findings
    }

    /// `matched` holds the cluster's policies, then one tenant's.
    pub(crate) async fn findings_of(self, mut matched: Vec<Matched<'_>>) -> Vec<Finding> {
        matched.retain(|one| one.policy.validates());
        let of_tenant = matched.split_off(matched.partition_point(|one| one.policy.id().namespace.is_none()));
        let (of_cluster, of_tenant) = futures::join!(self.run_policies(matched), self.run_policies(of_tenant));
        let findings = of_cluster.into_iter().chain(of_tenant).map(|(finding, _)| finding);
        findings.filter(Finding::is_worth_keeping).collect()
    }

    /// `matched` holds one owner's policies.
    pub(crate) async fn run_policies(self, matched: Vec<Matched<'_>>) -> Vec<FindingAndPatch> {
        let Self { evaluator, review, options, world, .. } = self;
        let seed = seed_of_request(review.uid());
        let requester = Some(&review.request.envelope.user_info);
        let context = CallContext { now: options.now, seed, home: review.namespace(), requester, world };
        let mut inputs = Inputs::default();
        let job = |Matched { policy, .. }: &Matched| {
            let input = inputs.get(review, policy);
            let mut job =
                context.job::<Verdict>(&policy.guest, input, options.work_for(policy), options.deadline_for(policy));
            let is_shown = |action| policy.policy().enforcement.includes(options.point, action);
            job.confirms_absence =
                options.point == Point::Admission && (is_shown(Action::Deny) || is_shown(Action::Warn));
            job
        };
        let jobs = matched.iter().filter(|one| one.undecided.is_none()).map(job).collect();
        let mut finished = evaluator.run(jobs, context).await.into_iter();
        let results = matched.into_iter().filter_map(|Matched { policy, undecided }| {
            let job = undecided.map(FinishedJob::failed).or_else(|| finished.next())?;
            Some(self.finding_of(policy, inputs.get(review, policy), job))
        });
        results.collect()
    }

    /// The finding of a policy that failed outside its guest.
    pub(crate) fn failure_of(self, policy: &Arc<LoadedPolicy>, failure: Failure) -> Finding {
        Finding { error: Some(failure), ..self.silent_finding(policy) }
    }

    /// The finding of a policy whose guest had nothing to say.
    pub(crate) fn silent_finding(self, policy: &Arc<LoadedPolicy>) -> Finding {
        let input = self.review.input(policy.policy().conventions).into();
        let result = Ok(Verdict { violations: Vec::new(), patch: None });
        self.finding_of(policy, input, FinishedJob { result, log: String::new(), record: Default::default() }).0
    }

    pub(crate) fn finding_of(self, policy: &Arc<LoadedPolicy>, input: Arc<str>, job: FinishedJob<Verdict>) -> FindingAndPatch {
        let FinishedJob { result, log, record } = job;
        let (mut violations, patch, error) = match result {
            Ok(Verdict { violations, patch: Some(_) }) if !policy.mutates() => {
                (violations, None, Some(Failure::Patch(NOT_A_MUTATOR.to_owned())))
            }
            Ok(Verdict { violations, patch }) => (violations, patch, None),
            Err(failure) => (Vec::new(), None, Some(failure)),
        };
        violations.sort_by(|a, b| a.message.cmp(&b.message));
        let finding = Finding {
            policy: policy.clone(),
            violations,
            error,
            waiver: self.set.waiver(policy, self.review, self.options),
            log,
            patched: None,
            answers: record.answers,
            clashes: Vec::new(),
            input,
            earlier_changes: Default::default(),
            now: self.options.now,
            implied_by: None,
            _reservation: record.reservation.counted.is_some().then(|| Arc::new(record.reservation)),
        };
        (finding, patch)
    }

    /// Takes out of `findings` the violations that the stored object has already, where those must not block the
    /// update. A failure stays, since it may hide a new violation.
    async fn drop_existing_violations(self, findings: &mut Vec<Finding>) {
        let Self { set, review, options, .. } = self;
        let is_cleanup = review.is_cleanup();
        let is_scaling = review.stands_for_scale() || review.is_rollout_step();
        let is_tolerant = |policy: &LoadedPolicy| {
            let is_waived_workload = || {
                let mut waivers = set.waivers_of(policy.id()).iter();
                waivers.any(|waiver| waiver.covers_workloads_of(policy, review, options.now))
            };
            let may_stay = || (is_scaling || review.is_of_terminating_object()) && judges_only_the_object(policy);
            policy.policy().conventions.tolerates_existing_violations && (is_cleanup || may_stay())
                || is_waived_workload()
        };
        let mut tolerant: Vec<_> = findings
            .iter_mut()
            .filter(|finding| finding.has_unwaived_violations() && is_tolerant(&finding.policy))
            .collect();
        let Some(stored) = review.request.old_object.as_ref().filter(|_| !tolerant.is_empty()) else { return };

        let mut unchanged = review.with_objects(Some(stored.clone()), Some(stored.clone()));
        if !is_cleanup {
            // A violation is the object's own only if it does not depend on who asks.
            Arc::make_mut(&mut unchanged.request.envelope).user_info = Default::default();
        }
        // A message need not hold the count, so a workload that is too large would otherwise be free to grow.
        let smallest = if is_scaling { unchanged.with_one_replica() } else { None };
        let mut existing: Vec<_> = tolerant.iter().map(|finding| messages_of(finding)).collect();
        for baseline in [Some(&unchanged), smallest.as_ref()].into_iter().flatten() {
            let before = Evaluation { review: baseline, ..self }.all_findings().await;
            for (finding, existing) in tolerant.iter().zip(&mut existing) {
                let earlier = before.iter().find(|earlier| earlier.is_of_same_policy(finding));
                let mut earlier = earlier.map(messages_of).unwrap_or_default();
                existing.retain(|message| take(&mut earlier, message));
            }
        }
        for (finding, mut existing) in tolerant.iter_mut().zip(existing) {
            finding.violations.retain(|violation| !take(&mut existing, &violation.message));
        }
        findings.retain(Finding::is_worth_keeping);
    }
}

/// A review's JSON as it came and completed, each written once. Equal texts are shared, so an engine parses them once.
#[derive(Default)]
struct Inputs([Option<Arc<str>>; 2]);

impl Inputs {
    fn get(&mut self, review: &Review, policy: &LoadedPolicy) -> Arc<str> {
        let conventions = policy.policy().conventions;
        let [plain, completed] = &mut self.0;
        let (wanted, other) = if conventions.completes_requests { (completed, plain) } else { (plain, completed) };
        let write = || {
            let text = review.input(conventions);
            other.clone().filter(|other| **other == *text).unwrap_or_else(|| text.into())
        };
        wanted.get_or_insert_with(write).clone()
    }
}

impl Review {
    /// Whether the Deployment controller is resizing one of its ReplicaSets, which is how a Deployment is scaled.
    fn is_rollout_step(&self) -> bool {
        self.operation() == Operation::Update
            && (self.group(), self.kind()) == ("apps", "ReplicaSet")
            && is_controller(self.user(), "deployment-controller")
    }

    /// Whether it makes a ReplicaSet of a Deployment smaller.
    pub(crate) fn is_scaling_down(&self) -> bool {
        self.is_rollout_step() && matches!(self.replicas(), [old, new] if new < old)
    }

    fn is_of_terminating_object(&self) -> bool {
        self.request.old_object.as_ref().is_some_and(|stored| stored.is_terminating)
    }

    /// Whether it changes only finalizers and owners, on a terminating object or as a controller of the control plane.
    /// Deletions and Jobs cannot end without such updates.
    pub(crate) fn is_cleanup(&self) -> bool {
        let is_by_controller = self.user() == CONTROLLER_MANAGER || self.user().starts_with(CONTROLLER_PREFIX);
        if self.operation() != Operation::Update || !(is_by_controller || self.is_of_terminating_object()) {
            return false;
        }
        let content = |json: &str| {
            let mut object: Value = serde_json::from_str(json).ok()?;
            let metadata = object.get_mut("metadata")?.as_object_mut()?;
            for field in ["finalizers", "ownerReferences", "managedFields", "resourceVersion", "generation"] {
                metadata.remove(field);
            }
            Some(object)
        };
        let mut contents = self.objects().map(|object| content(&object.json));
        matches!((contents.next(), contents.next()), (Some(Some(new)), Some(Some(old))) if new == old)
    }
}

/// A policy that leaves creations alone, or that reads the user, objects to the request and not to what is stored.
fn judges_only_the_object(policy: &LoadedPolicy) -> bool {
    Operation::Create.is_among(&policy.policy().matches.operations) && !policy.source_mentions("userInfo")
}

/// The messages are in order, as the violations are.
fn messages_of(finding: &Finding) -> VecDeque<String> {
    finding.violations.iter().map(|violation| violation.message.clone()).collect()
}

/// Removes `message` from an ordered list, with all that precedes it, and says whether it was there.
fn take(messages: &mut VecDeque<String>, message: &str) -> bool {
    while messages.pop_front_if(|first| first.as_str() < message).is_some() {}
    messages.pop_front_if(|first| first == message).is_some()
}
