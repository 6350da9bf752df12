use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use futures::future::BoxFuture;
use http::StatusCode;
use serde_json::{Value, json};
use tokio::sync::watch;
use witgate_api::model::{Id, Point};
use witgate_evaluate::{
    EvalOptions, Evaluator, Finding, Lane, PolicySet, Requirement, Review, World, WorldError, creation_of,
};
use witgate_limits::{Limit, Limits};

use crate::{Answer, AuditAnnotations, metrics::FindingCounts};

/// A busy API server may keep a read waiting behind the very requests that wait for it. The watch's Namespace then counts.
const REREAD_TIME: Duration = Duration::from_secs(1);
const WAITED_FOR: &str = "witgate.dev/waited-for";
/// How often the watched Namespace is looked at, which costs no request.
const POLL: Duration = Duration::from_millis(20);
/// In an older namespace a known failure is not about to pass, and waiting would tie up the controllers that make Pods.
const NEW_FOR: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stage {
    Mutate,
    Validate,
}

/// Follows the requests that an [`Admitter`] answers.
pub trait Observer: Send + Sync {
    /// Something to wait for before the policies are chosen, such as a namespace's still loading.
    fn before<'a>(&'a self, lane: Option<Lane>, namespace: Option<&'a str>) -> Option<BoxFuture<'a, ()>>;

    /// Called on the request's path when there are findings, so it must not wait.
    fn after(&self, stage: Stage, review: &Review, findings: &[Finding]) -> AuditAnnotations;

    /// As [`Self::after`], for a request that is denied before any policy is asked.
    fn after_refusal(&self, review: &Review, by: Id, message: &str) -> AuditAnnotations;
}

/// Answers admission requests by the policies in force. Clones share those.
#[derive(Clone)]
pub struct Admitter {
    pub(crate) evaluator: Evaluator,
    world: Arc<dyn World>,
    observer: Option<Arc<dyn Observer>>,
    pub(crate) set: watch::Sender<Option<Arc<PolicySet>>>,
    pub(crate) counts: Arc<FindingCounts>,
}

impl Admitter {
    pub fn new(evaluator: Evaluator, world: Arc<dyn World>, observer: Option<Arc<dyn Observer>>) -> Self {
        Self { evaluator, world, observer, set: watch::Sender::new(None), counts: Arc::default() }
    }

    /// Puts `set` in force. Requests under way finish with the one before.
    pub fn replace(&self, set: Arc<PolicySet>) {
        let present: HashSet<_> = set.policies().map(|policy| policy.id()).collect();
        self.counts.forget(|id| !present.contains(id));
        self.set.send_replace(Some(set));
    }

    /// For a namespace that has ended, so that the next of its name inherits no count and no warm engine.
    pub fn forget_tenant(&self, namespace: &str) {
        self.counts.forget(|id| id.namespace.as_deref() == Some(namespace));
        self.evaluator.forget_tenant(namespace);
    }

    /// The set in force, which is None until the first [`replace`](Self::replace).
    pub fn subscribe(&self) -> watch::Receiver<Option<Arc<PolicySet>>> {
        self.set.subscribe()
    }

    pub(crate) fn limits(&self) -> &Limits {
        self.evaluator.limits()
    }

    /// After an error the API server decides, by the webhook entry's failure policy.
    pub(crate) async fn admit(
        &self,
        stage: Stage,
        lane: Option<Lane>,
        review: Review,
        deadline: Instant,
    ) -> Result<Answer, String> {
        if let Some(wait) = self.observer.as_ref().and_then(|observer| observer.before(lane, review.namespace())) {
            // Policies that are still missing by then fail under their own action.
            let _ = tokio::time::timeout_at(deadline.into(), wait).await;
        }
        let set = self.set.borrow().clone().ok_or("the policies are not loaded yet")?;
        let review = match self.namespace_of(&review, deadline).await {
            Ok(namespace) => review.with_namespace(namespace),
            Err(cause) if lane.is_some_and(|lane| !lane.fail_closed) => return Err(cause.to_string()),
            Err(cause) => {
                let message = format!("witgate could not read the Namespace: {cause}");
                return Ok(self.refuse(&review, ("Deployment", "witgate"), StatusCode::INTERNAL_SERVER_ERROR, message));
            }
        };
        let requirements = if stage == Stage::Mutate { set.requirements_for(&review, lane) } else { &[] };
        let may_be_held = |namespace: &Arc<Value>| requirements.iter().any(|required| required.would_hold(namespace));
        let mut current = None;
        // A client may have relabelled the Namespace just now, so a verdict that depends on it does not trust a watch.
        if let Some(reread) = review.namespace().and_then(|name| self.world.reread_namespace(name))
            && (review.namespace_object().is_some_and(may_be_held) || set.depends_on_namespace(&review, lane))
        {
            current = tokio::time::timeout(REREAD_TIME, reread).await.ok().and_then(Result::ok).flatten();
        }
        let review = if current.is_some() { review.with_namespace(current) } else { review };
        let waited_for = match await_objects(requirements, &review, &*self.world, deadline).await {
            Ok(templates) => templates,
            Err((template, message)) => {
                return Ok(self.refuse(&review, ("ClusterWasmTemplate", template), StatusCode::FORBIDDEN, message));
            }
        };
        let options = EvalOptions { lane, deadline, ..EvalOptions::new(Point::Admission, self.limits()) };
        let (findings, patch) = match stage {
            Stage::Validate => (self.evaluator.validate(&set, &review, options, &*self.world).await, None),
            Stage::Mutate => {
                let (patch, findings) = self.evaluator.patch(&set, &review, options, &*self.world).await;
                (findings, Some(patch).filter(|patch| !patch.is_empty()))
            }
        };
        self.counts.add(&findings);
        let mut answer = Answer::of_findings(review.uid(), &findings);
        if let Some(observer) = self.observer.as_ref().filter(|_| !findings.is_empty()) {
            answer.audit_annotations = observer.after(stage, &review, &findings);
        }
        if stage == Stage::Validate && answer.allowed && !review.is_dry_run() {
            self.world.note_admitted(&review);
        }
        Ok(match patch.map(|patch| patch.to_string()).or_else(|| note_of_waiting(&review, &waited_for)) {
            Some(patch) => answer.with_patch(patch.as_bytes()),
            None => answer,
        })
    }

    /// Denies a request in the name of something that is not a policy.
    fn refuse(&self, review: &Review, (kind, name): (&str, &str), code: StatusCode, message: String) -> Answer {
        let by = Id { kind: kind.to_owned(), namespace: None, name: name.to_owned() };
        let annotations = self.observer.as_ref().map(|observer| observer.after_refusal(review, by, &message));
        let mut answer = Answer::deny(review.uid(), code, message);
        answer.audit_annotations = annotations.unwrap_or_default();
        answer
    }

    async fn namespace_of(&self, review: &Review, deadline: Instant) -> Result<Option<Arc<Value>>, WorldError> {
        let Some(name) = review.namespace() else { return Ok(None) };
        let late = |_| WorldError::Unavailable(self.limits().breach(Limit::RequestTime).to_string());
        tokio::time::timeout_at(deadline.into(), self.world.namespace(name)).await.map_err(late)?
    }
}

/// Makes a Pod wait for the objects of its namespace's required templates. Gives the names of the templates that it has
/// waited for, or the template and the message that refuse it. This is part of mutation, since the API server applies
/// LimitRanges and Pod Security before it calls a validating webhook.
async fn await_objects<'a>(
    requirements: &'a [Arc<Requirement>],
    review: &Review,
    world: &dyn World,
    deadline: Instant,
) -> Result<Vec<&'a str>, (&'a str, String)> {
    let (Some(name), Some(mut namespace)) = (review.namespace(), review.namespace_object().cloned()) else {
        return Ok(Vec::new());
    };
    let held: Vec<_> = requirements.iter().filter(|requirement| requirement.holds(&namespace)).collect();
    // The mutators need the rest of the time.
    let give_up = Instant::now() + deadline.saturating_duration_since(Instant::now()) * 3 / 4;
    // The watch may not have shown the labels that select it yet, so these count as they were first read.
    while let Some(unmet) = held.iter().find(|requirement| requirement.would_hold(&namespace)) {
        let failure = unmet.failure(&namespace);
        if Instant::now() >= give_up || (failure.is_some() && !is_new(&namespace)) {
            let cause = failure.unwrap_or_else(|| "they are still being written; try again".to_owned());
            let message = format!(
                "the namespace {name} takes no Pods until the objects of the required ClusterWasmTemplate {} are in \
                 place: {cause}",
                unmet.template
            );
            return Err((&unmet.template, message));
        }
        tokio::time::sleep(POLL).await;
        if let Ok(Ok(Some(watched))) = tokio::time::timeout_at(give_up.into(), world.namespace(name)).await
            && watched["metadata"]["uid"] == namespace["metadata"]["uid"]
        {
            namespace = watched;
        }
    }
    Ok(held.into_iter().map(|requirement| requirement.template.as_str()).collect())
}

fn is_new(namespace: &Value) -> bool {
    creation_of(namespace).is_some_and(|created| SystemTime::from(created) + NEW_FOR > SystemTime::now())
}

/// The JSON Patch for a Pod that has waited, which makes the API server run its own mutators again.
fn note_of_waiting(review: &Review, templates: &[&str]) -> Option<String> {
    let pod: Value = review.object_json().filter(|_| !templates.is_empty())?.parse().ok()?;
    let mut annotations = pod["metadata"]["annotations"].as_object().cloned().unwrap_or_default();
    annotations.insert(WAITED_FOR.to_owned(), templates.join(",").into());
    Some(json!([{"op": "add", "path": "/metadata/annotations", "value": annotations}]).to_string())
}
