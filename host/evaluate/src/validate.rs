use std::sync::Arc;

use witgate_api::resources::Operation;
use witgate_sandbox::Verdict;
use witgate_semantics::patch::NOT_A_MUTATOR;

use crate::{
    EvalOptions, Evaluator, Expanded, Failure, Finding, Generated, LoadedPolicy, PolicySet, Review, World,
    run::{CallContext, FinishedJob},
    seed,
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
    /// Judges `review`, and what it expands into, by every policy that matches. Mutating guests are asked too, and their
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
        findings
    }
}

impl Evaluation<'_> {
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
        let of_tenant = matched.split_off(matched.partition_point(|one| one.policy.id().namespace.is_none()));
        let (of_cluster, of_tenant) = futures::join!(self.run_policies(matched), self.run_policies(of_tenant));
        let findings = of_cluster.into_iter().chain(of_tenant).map(|(finding, _)| finding);
        findings.filter(Finding::is_worth_keeping).collect()
    }

    /// The finding and the patch of each of one owner's policies.
    pub(crate) async fn run_policies(self, matched: Vec<Matched<'_>>) -> Vec<(Finding, Option<String>)> {
        let Self { evaluator, set, review, options, world } = self;
        let context =
            CallContext { now: options.now, seed: seed::of_request(review.uid()), home: review.namespace(), world };
        let mut inputs = Inputs::default();
        let job = |Matched { policy, .. }: &Matched| {
            let input = inputs.get(review, policy);
            context.job::<Verdict>(&policy.guest, input, options.work_for(policy), options.deadline_for(policy))
        };
        let jobs = matched.iter().filter(|one| one.undecided.is_none()).map(job).collect();
        let mut finished = evaluator.run(jobs, context).await.into_iter();
        let results = matched.into_iter().filter_map(|Matched { policy, undecided }| {
            let FinishedJob { result, log, record } = undecided.map(FinishedJob::failed).or_else(|| finished.next())?;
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
                waiver: set.waiver(policy, review, options),
                log,
                answers: record.answers,
                input: inputs.get(review, policy),
                now: options.now,
                implied_by: None,
                _reservation: record.reservation.is_counted().then(|| Arc::new(record.reservation)),
            };
            Some((finding, patch))
        });
        results.collect()
    }

    /// The finding of a policy that failed outside its guest.
    pub(crate) fn failure_of(self, policy: &Arc<LoadedPolicy>, failure: Failure) -> Finding {
        Finding {
            policy: policy.clone(),
            violations: Vec::new(),
            error: Some(failure),
            waiver: self.set.waiver(policy, self.review, self.options),
            log: String::new(),
            answers: Vec::new(),
            input: self.review.input(policy.policy().conventions).into(),
            now: self.options.now,
            implied_by: None,
            _reservation: None,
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
