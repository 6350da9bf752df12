use std::sync::Arc;

use witgate_api::model::{Origin, Point};
use witgate_sandbox::Verdict;
use witgate_semantics::patch::NOT_A_MUTATOR;

use crate::{
    Evaluator, Expanded, Failure, Finding, Generated, Pass, PolicySet, Review, World,
    run::{Occasion, Outcome},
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
        let mut findings = self.findings(hearing).await;
        if set.has_expansions() {
            // Boxed, since most requests never come here and its state is large.
            findings.extend(Box::pin(self.implied_findings(hearing)).await);
        }
        findings
    }

    async fn findings(&self, hearing: Hearing<'_>) -> Vec<Finding> {
        let of_cluster = self.hear(hearing, hearing.set.of_cluster(hearing.review, hearing.pass));
        let (of_cluster, of_tenant) =
            futures::join!(of_cluster, self.hear(hearing, hearing.set.of_tenant(hearing.review, hearing.pass)));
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
        let mut inputs = Inputs { review, point: pass.point, known: Vec::new() };
        let decided = matched.iter().filter(|one| one.undecided.is_none());
        let calls = decided.map(|one| (one.policy.guest.clone(), inputs.get(one.policy.policy().origin))).collect();
        let occasion = Occasion {
            work: work_at(pass.point),
            deadline: pass.deadline,
            now: pass.now,
            seed: review.seed(),
            home: review.namespace(),
            world,
        };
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

pub(crate) fn work_at(point: Point) -> Work {
    if point == Point::Admission { Work::Admission } else { Work::Background }
}

/// A review's JSON, written once. Origins share it where they see the same, so that an engine parses it once too.
struct Inputs<'a> {
    review: &'a Review,
    point: Point,
    known: Vec<(Origin, Arc<str>)>,
}

impl Inputs<'_> {
    fn get(&mut self, origin: Origin) -> Arc<str> {
        if let Some((_, input)) = self.known.iter().find(|(known, _)| *known == origin) {
            return input.clone();
        }
        let text = self.review.input(origin, self.point);
        let same = self.known.iter().find(|(_, input)| **input == *text);
        let input = same.map_or_else(|| text.into(), |(_, input)| input.clone());
        self.known.push((origin, input.clone()));
        input
    }
}
