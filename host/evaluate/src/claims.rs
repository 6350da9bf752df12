//! Asks a policy which keys an object holds, and the world whether another object holds them already.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Instant, SystemTime},
};

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use witgate_api::{
    model::{Id, Point},
    resources::Action,
};
use witgate_sandbox::Violation;
use witgate_semantics::claims::{self, Claim, Claimant, FileIndex};

use crate::{
    EvalOptions, Evaluator, Failure, Files, Finding, LoadedPolicy, Review, WorldError,
    run::{CallContext, FinishedJob},
    schedule::Work,
    set::Matched,
    validate::Evaluation,
};

/// How many stored objects share one turn.
pub const CLAIMS_BATCH: usize = 32;

/// The keys that an object is to hold.
pub struct ClaimRequest<'a> {
    pub evaluator: &'a Evaluator,
    pub policy: &'a Arc<LoadedPolicy>,
    pub review: &'a Review,
    pub point: Point,
    pub claimant: Claimant,
    /// Without those that the stored object holds already.
    pub claims: Vec<Claim>,
    /// Whether the object is about to be written, so that no other request may get the keys meanwhile.
    pub reserves: bool,
}

impl Review {
    fn claimant(&self) -> Claimant {
        let [namespace, name, kind, group] =
            [self.namespace().unwrap_or_default(), self.name(), self.kind(), self.group()].map(str::to_owned);
        Claimant { namespace, name, kind, group }
    }
}

impl Evaluator {
    /// The keys that each of at most [`CLAIMS_BATCH`] stored objects holds for `policy`.
    pub async fn claims_of_stored(&self, policy: &LoadedPolicy, objects: &[&str]) -> Vec<Result<Vec<Claim>, Failure>> {
        self.claims_of(policy, objects, Work::Background, Instant::now() + self.limits().request_time).await
    }

    /// The guest's clock and seed are fixed, since every replica must get the same keys at any time.
    async fn claims_of(
        &self,
        policy: &LoadedPolicy,
        objects: &[&str],
        work: Work,
        deadline: Instant,
    ) -> Vec<Result<Vec<Claim>, Failure>> {
        let context =
            CallContext { now: SystemTime::UNIX_EPOCH, seed: 0, home: None, requester: None, world: &Files::default() };
        let input = |object: &str| match policy.guest.checked {
            Some(_) => format!(r#"{{"object":{object}}}"#).into(),
            None => object.into(),
        };
        let jobs = objects.iter().map(|object| context.job(&policy.guest, input(object), work, deadline)).collect();
        let check = |job: FinishedJob<Vec<witgate_sandbox::Claim>>| {
            let claim =
                |witgate_sandbox::Claim { key, parent, shared_by, noun }| Claim { key, parent, shared_by, noun };
            Ok(claims::check(job.result?.into_iter().map(claim).collect(), self.limits())?)
        };
        self.run(jobs, context).await.into_iter().map(check).collect()
    }
}

fn claiming(matched: Vec<Matched<'_>>) -> Vec<&Arc<LoadedPolicy>> {
    matched
        .into_iter()
        .filter(|one| one.undecided.is_none() && one.policy.claims_keys())
        .map(|one| one.policy)
        .collect()
}

impl Evaluation<'_> {
    /// Adds a violation for each clash. The policies go one by one, so that of two racing requests the one that loses
    /// the first policy's keys reserves nothing of the next policy's.
    pub(crate) async fn add_clashes(self, findings: &mut Vec<Finding>) {
        let Self { set, review, options, .. } = self;
        if !claims::may_claim(review.request()) {
            return;
        }
        let mut policies = claiming(set.of_cluster(review, options));
        policies.extend(claiming(set.of_tenant(review, options)));
        if policies.is_empty() || review.is_cleanup() {
            return;
        }
        let is_refused = |findings: &[Finding]| findings.iter().any(|one| one.leads_to(Action::Deny, options.point));
        let is_stored_next = options.point == Point::Admission && review.is_request() && !review.is_dry_run();
        let reserves = |policy: &LoadedPolicy| is_stored_next && self.denies(policy);
        if options.lane.is_some_and(|lane| lane.tenant)
            && !is_refused(findings)
            && policies.iter().any(|one| reserves(one))
        {
            // The API server calls the cluster's lane at the same time, so this lane follows the same order by itself.
            let of_cluster = claiming(set.of_cluster(review, &EvalOptions { lane: None, ..*options }));
            policies.splice(..0, of_cluster.into_iter().filter(|one| reserves(one)));
        }
        for policy in policies {
            let waiver = set.waiver(policy, review, options);
            let is_its = |one: &Finding| {
                one.policy.id() == policy.id() && one.implied_by.is_none() && !one.is_existing && one.waiver == waiver
            };
            let reserves = reserves(policy) && !is_refused(findings);
            let (_, deadline) = options.schedule(!self.denies(policy));
            let clashes = tokio::time::timeout_at(deadline.into(), self.clashes(policy, reserves)).await;
            let (clashes, error) = match clashes.unwrap_or_else(|_| Err(self.evaluator.out_of_time())) {
                Ok(clashes) if clashes.is_empty() => continue,
                Ok(clashes) => (clashes, None),
                Err(failure) => (Vec::new(), Some(failure)),
            };
            let position = findings.iter().position(is_its).unwrap_or_else(|| {
                findings.push(self.silent_finding(policy));
                findings.len() - 1
            });
            let finding = &mut findings[position];
            finding.violations.extend(clashes.iter().cloned().map(|message| Violation { message, details: None }));
            finding.violations.sort_by(|a, b| a.message.cmp(&b.message));
            finding.clashes = clashes;
            finding.error = finding.error.take().or(error);
            let waived = self.waive_messages(finding);
            findings.extend(waived);
        }
        findings.retain(Finding::is_worth_keeping);
    }

    /// Among files, an object of a namespaced kind that names no namespace is in `default`.
    async fn namespace_of_object(&self) -> Option<&str> {
        let Self { review, world, .. } = *self;
        if review.namespace().is_some() || review.is_request() {
            return review.namespace();
        }
        let api_version = review.request().envelope.kind.api_version();
        (world.is_namespaced(&api_version, review.kind()).await == Ok(true)).then_some("default")
    }

    async fn clashes(self, policy: &Arc<LoadedPolicy>, reserves: bool) -> Result<Vec<String>, Failure> {
        let Self { evaluator, review, options, world, .. } = self;
        let objects = claims::objects_of(review.request(), self.namespace_of_object().await);
        let objects: Vec<_> = objects.iter().map(|object| &**object).collect();
        let (work, deadline) = options.schedule(!self.denies(policy));
        let mut results = evaluator.claims_of(policy, &objects, work, deadline).await.into_iter();
        let claims = results.next().transpose()?.unwrap_or_default();
        let kept = match results.next() {
            Some(Err(failure)) if failure.is_transient() => return Err(failure),
            stored => stored.and_then(Result::ok).unwrap_or_default(),
        };
        let claims = claims::added(claims, &kept);
        if claims.is_empty() {
            return Ok(Vec::new());
        }
        let (point, claimant) = (options.point, review.claimant());
        let request = ClaimRequest { evaluator, policy, review, point, claimant, claims, reserves };
        let mut messages = world.claim(&request).await.map_err(Failure::Claims)?;
        messages.dedup();
        Ok(messages)
    }
}

/// The keys that the objects of one set of files hold, worked out once for each policy.
#[derive(Default)]
pub struct FileClaims(Mutex<HashMap<Id, Arc<OnceCell<FileIndex>>>>);

impl FileClaims {
    /// As [`World::claim`](crate::World::claim). Files never change, so nothing is reserved.
    pub async fn clashes(&self, files: &Files, request: &ClaimRequest<'_>) -> Result<Vec<String>, WorldError> {
        let ClaimRequest { policy, review, claims, .. } = request;
        let cell = self.0.lock().entry(policy.id().clone()).or_default().clone();
        let index = cell.get_or_try_init(|| index_of(files, request)).await?;
        Ok(index.messages(files, review.request(), claims))
    }
}

async fn index_of(files: &Files, request: &ClaimRequest<'_>) -> Result<FileIndex, WorldError> {
    let ClaimRequest { evaluator, policy, .. } = request;
    let is_for = |group: &str, kind: &str| policy.claims_for(group, kind);
    let mut index = FileIndex::default();
    for found in FileIndex::objects(files, policy.id().namespace.as_deref(), is_for).map_err(WorldError::Refused)? {
        let objects: Vec<_> = found.iter().collect();
        for batch in objects.chunks(CLAIMS_BATCH) {
            for (object, claims) in batch.iter().zip(evaluator.claims_of_stored(policy, batch).await) {
                match claims {
                    Ok(claims) => index.put(files, object, claims),
                    Err(failure) if failure.is_transient() => {
                        return Err(WorldError::Unavailable(format!("on another object it {failure}")));
                    }
                    // As in a cluster, an object that the policy fails on holds no key.
                    Err(_) => {}
                }
            }
        }
    }
    Ok(index)
}
