use std::{sync::Arc, time::Instant};

use witgate_api::{
    model::{Origin, Point},
    resources::Operation,
};
use witgate_sandbox::Verdict;
use witgate_semantics::patch::NOT_A_MUTATOR;

use crate::{
    Evaluator, Expanded, Failure, Finding, Generated, LoadedPolicy, Pass, PolicySet, Review, World,
    controllers::with_workloads,
    run::{Occasion, Outcome, Task},
    schedule::Work,
    set::Matched,
};

/// One review on its way through the policies.
#[derive(Clone, Copy)]
pub(crate) struct Hearing<'a> {
    pub(crate) set: &'a PolicySet,
    pub(crate) review: &'a Review,
    pub(crate) pass: &'a Pass,
    pub(crate) world: &'a dyn World,
}

impl Evaluator {
    /// Judges `review`, and what it expands into, by every policy that matches. Mutating guests are asked too, and their
    /// patches ignored. The cluster's findings come first, each owner's ordered by policy, and then those of expansions.
    pub async fn validate(&self, set: &PolicySet, review: &Review, pass: Pass, world: &dyn World) -> Vec<Finding> {
        let hearing = Hearing { set, review, pass: &pass, world };
        let with_workloads = with_workloads(hearing).await;
        let hearing = Hearing { review: with_workloads.as_ref().unwrap_or(review), ..hearing };
        let mut findings = self.all_findings(hearing).await;
        // The rare steps are boxed, since their state is large.
        if review.operation() == Operation::Update && findings.iter().any(Finding::has_unwaived_violations) {
            Box::pin(self.drop_existing_violations(hearing, &mut findings)).await;
        }
        if review.has_parent() {
            findings.extend(self.parent_findings(hearing).await);
        }
        findings
    }

    pub(crate) async fn all_findings(&self, hearing: Hearing<'_>) -> Vec<Finding> {
        let mut findings = self.findings(hearing).await;
        if hearing.set.has_expansions() {
            findings.extend(Box::pin(self.implied_findings(hearing)).await);
        }
        findings
    }

    async fn findings(&self, hearing: Hearing<'_>) -> Vec<Finding> {
        let Hearing { set, review, pass, .. } = hearing;
        let mut matched = set.of_cluster(review, pass);
        matched.extend(set.of_tenant(review, pass));
        if review.has_parent() {
            matched.retain(|one| one.policy.policy().origin != Origin::Witgate);
        }
        self.hear_all(hearing, matched).await
    }

    /// `matched` holds the cluster's policies, then one tenant's.
    pub(crate) async fn hear_all(&self, hearing: Hearing<'_>, mut matched: Vec<Matched<'_>>) -> Vec<Finding> {
        let of_tenant = matched.split_off(matched.partition_point(|one| one.policy.id().namespace.is_none()));
        let (of_cluster, of_tenant) = futures::join!(self.hear(hearing, matched), self.hear(hearing, of_tenant));
        let findings = of_cluster.into_iter().chain(of_tenant).map(|(finding, _)| finding);
        findings.filter(Finding::is_worth_keeping).collect()
    }

    async fn implied_findings(&self, hearing: Hearing<'_>) -> Vec<Finding> {
        let Hearing { set, review: parent, pass, world } = hearing;
        let Expanded { children, mut findings } = self.expand(set, parent, *pass, world).await;
        for Generated { review, expansion, .. } in &children {
            let implied = self.findings(Hearing { review, ..hearing }).await;
            findings
                .extend(implied.into_iter().map(|finding| Finding { implied_by: Some(expansion.clone()), ..finding }));
        }
        findings
    }

    /// The finding and the patch of each of one owner's policies.
    pub(crate) async fn hear(&self, hearing: Hearing<'_>, matched: Vec<Matched<'_>>) -> Vec<(Finding, Option<String>)> {
        let Hearing { set, review, pass, world } = hearing;
        let mut inputs = Inputs { review, known: Vec::new() };
        let task = |Matched { policy, .. }: &Matched| Task {
            guest: policy.guest.clone(),
            input: inputs.get(policy.policy().origin),
            work: work_of(policy, pass.point),
            deadline: deadline_of(policy, pass),
        };
        let calls = matched.iter().filter(|one| one.undecided.is_none()).map(task).collect();
        let occasion = Occasion { now: pass.now, seed: review.seed(), home: review.namespace(), world };
        let mut outcomes = self.run::<Verdict>(calls, &occasion).await.into_iter();
        let heard = matched.into_iter().filter_map(|Matched { policy, undecided }| {
            let Outcome { result, log, ledger } = undecided.map(Outcome::failed).or_else(|| outcomes.next())?;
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
                waiver: set.waiver(policy, review, pass),
                log,
                answers: ledger.answers,
                input: inputs.get(policy.policy().origin),
                now: pass.now,
                implied_by: None,
                _hold: ledger.hold.is_counted().then(|| Arc::new(ledger.hold)),
            };
            Some((finding, patch))
        });
        heard.collect()
    }
}

pub(crate) fn work_of(policy: &LoadedPolicy, point: Point) -> Work {
    match point {
        Point::Admission if policy.is_advisory(point) => Work::Advisory,
        Point::Admission => Work::Admission,
        Point::Audit | Point::Test => Work::Background,
    }
}

pub(crate) fn deadline_of(policy: &LoadedPolicy, pass: &Pass) -> Instant {
    if policy.is_advisory(pass.point) { pass.advisory_deadline() } else { pass.deadline }
}

/// A review's JSON, written once. Origins share it where they see the same, so that an engine parses it once too.
struct Inputs<'a> {
    review: &'a Review,
    known: Vec<(Origin, Arc<str>)>,
}

impl Inputs<'_> {
    fn get(&mut self, origin: Origin) -> Arc<str> {
        if let Some((_, input)) = self.known.iter().find(|(known, _)| *known == origin) {
            return input.clone();
        }
        let text = self.review.input(origin);
        let same = self.known.iter().find(|(_, input)| **input == *text);
        let input = same.map_or_else(|| text.into(), |(_, input)| input.clone());
        self.known.push((origin, input.clone()));
        input
    }
}
