//! Runs a recorded decision again, with no cluster.

use std::{sync::Arc, time::SystemTime};

use futures::{FutureExt, future::BoxFuture};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use witgate_api::{
    model::{Point, Policy, Principal},
    resources::{ExistingViolations, KindSelector, ModuleRevision},
};
use witgate_evaluate::{
    Answer, ChangeLog, ClaimRequest, Code, Dodged, EvalOptions, Evaluator, Failure, Finding, Found, Freshness,
    InvalidReview, LoadError, Lookup, PolicySet, Review, TenantRules, World, WorldError, baseline::Multiset,
};
use witgate_sandbox::Query;
use witgate_webhook::Stage;

use super::{Audience, Decision, involves_secret};

const MOST_BYTES: usize = 512 << 10;

/// How to load a policy again. Its decisions share one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RecordedPolicy {
    policy: Arc<Policy>,
    module: Option<Arc<ModuleRevision>>,
    #[serde(skip)]
    bytes: usize,
}

impl RecordedPolicy {
    pub(crate) fn new(policy: Policy, module: Option<ModuleRevision>) -> Self {
        let bytes = json!([policy, module]).to_string().len();
        Self { policy: Arc::new(policy), module: module.map(Arc::new), bytes }
    }
}

/// All that a guest saw.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Replay {
    #[serde(rename = "recipe")]
    recorded: RecordedPolicy,
    mutating: bool,
    request: Arc<str>,
    /// What the mutators before it had changed in the request's object.
    #[serde(default, skip_serializing_if = "ChangeLog::is_empty")]
    earlier_changes: ChangeLog,
    now: SystemTime,
    answers: Vec<Answer>,
    /// What other objects' claims stood in its way.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    clashes: Vec<String>,
    /// The violations of the same call that a waiver or `existingViolations` has put into other decisions.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    other_messages: Vec<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_existing: bool,
    /// Why the lookup that has no answer failed, or the check of its keys.
    failed_lookup: Option<String>,
    /// The cluster policy that its patch was refused for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    dodged: Option<Box<Dodged>>,
}

#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error("the recorded request is malformed: {0}")]
    Request(#[from] InvalidReview),
}

impl Replay {
    /// None for what must not or cannot be kept.
    pub(crate) fn new(recorded: &RecordedPolicy, stage: Stage, review: &Review, finding: &Finding) -> Option<Self> {
        let messages = [&finding.clashes, &finding.other_messages];
        let fits = weight(recorded, &finding.input, &finding.answers, messages) <= MOST_BYTES;
        (fits && !involves_secret(review, finding) && !finding.policy.reads_inventory()).then(|| Self {
            recorded: recorded.clone(),
            mutating: stage == Stage::Mutate,
            request: finding.input.clone(),
            earlier_changes: finding.earlier_changes.clone(),
            now: finding.now,
            answers: finding.answers.clone(),
            clashes: finding.clashes.clone(),
            other_messages: finding.other_messages.clone(),
            is_existing: finding.is_existing,
            failed_lookup: match &finding.error {
                Some(Failure::Lookup { cause, .. } | Failure::Claims(cause)) => Some(cause.to_string()),
                _ => None,
            },
            dodged: match &finding.error {
                Some(Failure::Dodge(dodged)) => Some(dodged.clone()),
                _ => None,
            },
        })
    }

    pub(super) fn weight(&self) -> usize {
        weight(&self.recorded, &self.request, &self.answers, [&self.clashes, &self.other_messages])
            + self.earlier_changes.bytes()
    }

    pub fn policy(&self) -> &Policy {
        &self.recorded.policy
    }

    /// The revision that ran, unless the source is inline.
    pub fn module(&self) -> Option<&ModuleRevision> {
        self.recorded.module.as_deref()
    }

    /// What `code` makes of the same request, lookups, clock and randomness, as the decision `id`. None is a silent
    /// allow.
    pub async fn run(&self, id: &str, evaluator: &Evaluator, code: Code) -> Result<Option<Decision>, ReplayError> {
        // The policy matched. For an `exec`, its selector tested a Pod that is not recorded.
        let mut policy = self.policy().clone();
        policy.matches.label_selector = None;
        // The record says which violations were old, since what showed that is not recorded.
        policy.rollout.existing_violations = ExistingViolations::Deny;
        policy.conventions.tolerates_existing_violations &= !self.is_existing;
        let policy = evaluator.load_policy(policy, code).await?;
        let namespace =
            serde_json::from_str::<Value>(&self.request).ok().map(|mut request| request["namespaceObject"].take());
        let review = Review::from_request(&self.earlier_changes.applied_to(&self.request))?
            .with_namespace(namespace.filter(Value::is_object).map(Arc::new));
        // That the policy ran shows that the cluster's rules let it.
        let rules = TenantRules { kinds: vec![KindSelector::default()], exempt_users: Vec::new() };
        let set = PolicySet::new([policy], Vec::new(), Arc::new(rules));
        let options = EvalOptions { now: self.now, ..EvalOptions::new(Point::Admission, evaluator.limits()) };
        let world = ReplayWorld { replay: self, namespace: review.namespace() };
        let mut findings = if self.mutating {
            evaluator.mutate(&set, &review, options, &world).await.findings
        } else {
            evaluator.validate(&set, &review, options, &world).await
        };
        if let Some(finding) = findings.first_mut() {
            let mut others: Multiset = self.other_messages.iter().cloned().collect();
            finding.split_off(|message| others.take(message));
            finding.is_existing = self.is_existing && finding.error.is_none();
        }
        let decision = |finding| Decision::new(id, "", &review, finding, evaluator.synced_data(), Audience::Owner);
        Ok(findings.first().map(decision))
    }
}

fn weight(recorded: &RecordedPolicy, request: &str, answers: &[Answer], messages: [&Vec<String>; 2]) -> usize {
    let answer = |Answer { query, objects }: &Answer| {
        let texts = query.name.iter().chain(&query.label_selector);
        size_of::<Answer>() + objects.bytes() + texts.map(String::len).sum::<usize>()
    };
    let of_messages: usize = messages.into_iter().flatten().map(String::len).sum();
    recorded.bytes + request.len() + of_messages + answers.iter().map(answer).sum::<usize>()
}

/// A world of nothing but the recorded answers.
struct ReplayWorld<'a> {
    replay: &'a Replay,
    namespace: Option<&'a str>,
}

impl ReplayWorld<'_> {
    fn answers_about(&self, api_version: &str, kind: &str) -> impl Iterator<Item = &Answer> {
        let answers = self.replay.answers.iter();
        answers.filter(move |answer| answer.query.api_version == api_version && answer.query.kind == kind)
    }

    /// Whether `query` stands for the namespace that `lookup` was resolved to.
    fn agrees(&self, query: &Query, lookup: &Lookup) -> bool {
        let given = query.namespace.as_deref().filter(|namespace| !namespace.is_empty());
        let stays_in_namespace = query.name.is_some() || self.replay.policy().id.namespace.is_some();
        let is_cluster_scoped = lookup.namespace.is_none() && !self.namespaced(&lookup.api_version, &lookup.kind);
        is_cluster_scoped || given.or(self.namespace.filter(|_| stays_in_namespace)) == lookup.namespace.as_deref()
    }

    /// A kind's scope matters only where the record shows it.
    fn namespaced(&self, api_version: &str, kind: &str) -> bool {
        let lacks_namespace = |object: &str| {
            serde_json::from_str(object).is_ok_and(|object: Value| object["metadata"]["namespace"].is_null())
        };
        !self.answers_about(api_version, kind).any(|Answer { query, objects }| {
            objects.iter().next().is_some_and(lacks_namespace)
                || (query.name.is_some() && query.namespace.is_none() && self.namespace.is_none())
        })
    }
}

impl World for ReplayWorld<'_> {
    fn dodged(&self) -> Option<&Dodged> {
        self.replay.dodged.as_deref()
    }

    fn namespace<'a>(&'a self, _: &'a str) -> BoxFuture<'a, Result<Option<Arc<Value>>, WorldError>> {
        futures::future::ok(None).boxed()
    }

    fn is_namespaced<'a>(&'a self, api_version: &'a str, kind: &'a str) -> BoxFuture<'a, Result<bool, WorldError>> {
        futures::future::ok(self.namespaced(api_version, kind)).boxed()
    }

    fn lookup<'a>(
        &'a self,
        _: &'a Principal,
        lookup: &'a Lookup,
        _: Freshness,
    ) -> BoxFuture<'a, Result<Found, WorldError>> {
        let is_same = |query: &Query| {
            query.name == lookup.name
                && lookup.has_selector(query.label_selector.as_deref())
                && (lookup.schema().is_some() || lookup.image.is_some() || self.agrees(query, lookup))
        };
        let found = self.answers_about(&lookup.api_version, &lookup.kind).find(|answer| is_same(&answer.query));
        let cause = self.replay.failed_lookup.as_deref().unwrap_or("the recorded decision made no such lookup");
        let objects = found.map(|answer| answer.objects.clone()).ok_or_else(|| WorldError::Refused(cause.to_owned()));
        futures::future::ready(objects).boxed()
    }

    fn claim<'a>(&'a self, _: &'a ClaimRequest) -> BoxFuture<'a, Result<Vec<String>, WorldError>> {
        let Replay { clashes, failed_lookup, .. } = self.replay;
        let failure = failed_lookup.clone().filter(|_| clashes.is_empty()).map(WorldError::Refused);
        futures::future::ready(failure.map_or_else(|| Ok(clashes.clone()), Err)).boxed()
    }
}
