use std::sync::Arc;

use witgate_api::{
    model::Point,
    resources::{Action, Operation},
};
use witgate_sandbox::Verdict;
use witgate_semantics::patch::NOT_A_MUTATOR;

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
            Box::pin(evaluation.tolerate_stored_violations(&mut findings)).await;
        } else if review.is_made_by_controller() && findings.iter().any(|finding| evaluation.may_tolerate(finding)) {
            Box::pin(evaluation.tolerate_workloads_violations(&mut findings)).await;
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

impl<'a> Evaluation<'a> {
    pub(crate) fn call_context(self) -> CallContext<'a> {
        let Self { review, options, world, .. } = self;
        let requester = Some(&review.request.envelope.user_info);
        CallContext {
            now: options.now,
            seed: seed_of_request(review.uid()),
            home: review.namespace(),
            requester,
            world,
        }
    }

    pub(crate) async fn all_findings(self) -> Vec<Finding> {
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
        let findings = of_cluster.into_iter().chain(of_tenant).flat_map(|mut finding| {
            let waived = self.waive_messages(&mut finding);
            [finding].into_iter().chain(waived)
        });
        findings.filter(Finding::is_worth_keeping).collect()
    }

    /// `matched` holds one owner's policies.
    async fn run_policies(self, matched: Vec<Matched<'_>>) -> Vec<Finding> {
        let Self { evaluator, review, options, .. } = self;
        let context = self.call_context();
        let mut inputs = Inputs::default();
        let job = |Matched { policy, .. }: &Matched| {
            let input = inputs.get(review, policy);
            let enforcement = policy.enforcement_for(review, options.now);
            let is_shown = |action| enforcement.includes(options.point, action);
            let (work, deadline) = options.schedule(!is_shown(Action::Deny));
            let mut job = context.job::<Verdict>(&policy.guest, input, work, deadline);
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

    /// Whether the policy denies for this object and at this time.
    pub(crate) fn denies(self, policy: &LoadedPolicy) -> bool {
        policy.enforcement_for(self.review, self.options.now).includes(self.options.point, Action::Deny)
    }

    /// Whether the policy's patch is applied to this object, unless it is waived.
    pub(crate) fn has_effect(self, policy: &LoadedPolicy) -> bool {
        let enforcement = policy.enforcement_for(self.review, self.options.now);
        enforcement.actions(self.options.point).any(|action| action != Action::Dryrun)
    }

    /// The finding of a policy that failed outside its guest.
    pub(crate) fn failure_of(self, policy: &Arc<LoadedPolicy>, failure: Failure) -> Finding {
        Finding { error: Some(failure), ..self.silent_finding(policy) }
    }

    /// The finding of a policy whose guest had nothing to say.
    pub(crate) fn silent_finding(self, policy: &Arc<LoadedPolicy>) -> Finding {
        let input = self.review.input(policy.policy().conventions).into();
        let result = Ok(Verdict { violations: Vec::new(), patch: None });
        self.finding_of(policy, input, FinishedJob { result, log: String::new(), record: Default::default() })
    }

    pub(crate) fn finding_of(self, policy: &Arc<LoadedPolicy>, input: Arc<str>, job: FinishedJob<Verdict>) -> Finding {
        let FinishedJob { result, log, record } = job;
        let (mut violations, error) = match result {
            Ok(Verdict { violations, patch: Some(_) }) if !policy.mutates() => {
                (violations, Some(Failure::Patch(NOT_A_MUTATOR.to_owned())))
            }
            Ok(Verdict { violations, .. }) => (violations, None),
            Err(failure) => (Vec::new(), Some(failure)),
        };
        violations.sort_by(|a, b| a.message.cmp(&b.message));
        Finding {
            policy: policy.clone(),
            violations,
            error,
            waiver: self.set.waiver(policy, self.review, self.options),
            is_existing: false,
            other_messages: Vec::new(),
            final_action: policy.final_action_for(self.review),
            log,
            patched: None,
            answers: record.answers,
            clashes: Vec::new(),
            input,
            earlier_changes: Default::default(),
            now: self.options.now,
            implied_by: None,
            _reservation: record.reservation.counted.is_some().then(|| Arc::new(record.reservation)),
        }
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
