use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::BoxFuture;
use http::StatusCode;
use serde_json::Value;
use tokio::sync::watch;
use witgate_api::model::Point;
use witgate_evaluate::{EvalOptions, Evaluator, Finding, Lane, PolicySet, Requirement, Review, World, WorldError};
use witgate_limits::{Limit, Limits};

use crate::{Answer, metrics::Metrics, required};

/// A busy API server may keep a read waiting behind the very requests that wait for it. The watch's Namespace then counts.
const REREAD_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stage {
    Mutate,
    Validate,
}

/// Follows the requests that an [`Admitter`] answers.
pub trait Observer: Send + Sync {
    /// Something to wait for before the policies are chosen, such as a namespace's still loading.
    fn before<'a>(&'a self, _lane: Option<Lane>, _namespace: Option<&'a str>) -> Option<BoxFuture<'a, ()>> {
        None
    }

    /// Called on the request's path when there are findings, so it must not wait.
    fn after(&self, stage: Stage, review: &Review, findings: &[Finding]);
}

/// Answers admission requests by the policies in force. Clones share those.
#[derive(Clone)]
pub struct Admitter {
    pub(crate) evaluator: Evaluator,
    world: Arc<dyn World>,
    observer: Option<Arc<dyn Observer>>,
    set: watch::Sender<Option<Arc<PolicySet>>>,
    pub(crate) metrics: Arc<Metrics>,
}

impl Admitter {
    pub fn new(evaluator: Evaluator, world: Arc<dyn World>, observer: Option<Arc<dyn Observer>>) -> Self {
        Self { evaluator, world, observer, set: watch::Sender::new(None), metrics: Arc::default() }
    }

    /// Puts `set` in force. Requests under way finish with the one before.
    pub fn replace(&self, set: Arc<PolicySet>) {
        self.metrics.keep_only(&set);
        self.set.send_replace(Some(set));
    }

    /// For a namespace that has ended, so that the next of its name inherits no count and no warm engine.
    pub fn forget_tenant(&self, namespace: &str) {
        self.metrics.forget(|id| id.namespace.as_deref() == Some(namespace));
        self.evaluator.forget_tenant(namespace);
    }

    /// The set in force, which is None until the first [`replace`](Self::replace).
    pub fn subscribe(&self) -> watch::Receiver<Option<Arc<PolicySet>>> {
        self.set.subscribe()
    }

    pub(crate) fn limits(&self) -> &Limits {
        self.evaluator.limits()
    }

    pub(crate) fn is_loaded(&self) -> bool {
        self.set.borrow().is_some()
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
                return Ok(Answer::deny(review.uid(), StatusCode::INTERNAL_SERVER_ERROR, message));
            }
        };
        let requirements = if stage == Stage::Mutate { set.requirements_for(&review, lane) } else { &[] };
        let review = match self.current_namespace(&set, requirements, &review, lane).await {
            Some(namespace) => review.with_namespace(Some(namespace)),
            None => review,
        };
        let waited_for = match required::await_objects(requirements, &review, &*self.world, deadline).await {
            Ok(templates) => templates,
            Err(message) => return Ok(Answer::deny(review.uid(), StatusCode::FORBIDDEN, message)),
        };
        let options = EvalOptions { lane, deadline, ..EvalOptions::new(Point::Admission, self.limits()) };
        let (findings, patch) = match stage {
            Stage::Validate => (self.evaluator.validate(&set, &review, options, &*self.world).await, None),
            Stage::Mutate => {
                let (patch, findings) = self.evaluator.patch(&set, &review, options, &*self.world).await;
                (findings, Some(patch).filter(|patch| !patch.is_empty()))
            }
        };
        self.metrics.count_findings(&findings);
        if let Some(observer) = self.observer.as_ref().filter(|_| !findings.is_empty()) {
            observer.after(stage, &review, &findings);
        }
        let answer = Answer::of_findings(review.uid(), &findings);
        Ok(match patch.map(|patch| patch.to_string()).or_else(|| required::note_of_waiting(&review, &waited_for)) {
            Some(patch) => answer.with_patch(patch.as_bytes()),
            None => answer,
        })
    }

    /// A client may have relabelled the Namespace just now, so a verdict that depends on it does not trust a watch.
    /// None if the watched Namespace stands.
    async fn current_namespace(
        &self,
        set: &PolicySet,
        requirements: &[Arc<Requirement>],
        review: &Review,
        lane: Option<Lane>,
    ) -> Option<Arc<Value>> {
        let may_be_held = |namespace: &Arc<Value>| requirements.iter().any(|required| required.would_hold(namespace));
        if let Some(reread) = review.namespace().and_then(|name| self.world.reread_namespace(name))
            && (review.namespace_object().is_some_and(may_be_held) || set.depends_on_namespace(review, lane))
        {
            return tokio::time::timeout(REREAD_TIME, reread).await.ok()?.ok()?;
        }
        None
    }

    async fn namespace_of(&self, review: &Review, deadline: Instant) -> Result<Option<Arc<Value>>, WorldError> {
        let Some(name) = review.namespace() else { return Ok(None) };
        let late = |_| WorldError::Unavailable(self.limits().breach(Limit::RequestTime).to_string());
        tokio::time::timeout_at(deadline.into(), self.world.namespace(name)).await.map_err(late)?
    }
}
