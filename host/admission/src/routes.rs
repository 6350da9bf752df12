//! The paths that admission adds to the webhook server.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use futures::future::BoxFuture;
use http::StatusCode;
use serde::Deserialize;
use serde_json::json;
use witgate_api::resources::DecisionQuerySpec;
use witgate_limits::Limit;
use witgate_webhook::{Answer, Response, Route, request_of, text};

use crate::{
    Shared,
    decisions::{self, Question},
    guard,
    review::{Refusal, Request},
};

/// The guard, for namespace-configuration-operator's kinds while they are witgate's.
pub const CONFIG_GUARD_PATH: &str = "/guard/nco";
/// What is left of it while they are the operator's.
pub const OBSERVED_CONFIG_GUARD_PATH: &str = "/guard/nco-observed";

#[derive(Clone, Copy)]
enum Purpose {
    Guard(&'static str),
    ObservedConfigs,
    Namespaces,
    Decisions,
    Replica,
}

struct Endpoint {
    shared: Arc<Shared>,
    purpose: Purpose,
}

pub(crate) fn all(shared: &Arc<Shared>) -> Vec<Arc<dyn Route>> {
    let route = |purpose| Arc::new(Endpoint { shared: shared.clone(), purpose }) as Arc<dyn Route>;
    let guards = [Purpose::Guard("/guard"), Purpose::Guard(CONFIG_GUARD_PATH), Purpose::ObservedConfigs];
    guards.into_iter().chain([Purpose::Namespaces, Purpose::Decisions, Purpose::Replica]).map(route).collect()
}

impl Route for Endpoint {
    fn path(&self) -> &'static str {
        match self.purpose {
            Purpose::Guard(path) => path,
            Purpose::ObservedConfigs => OBSERVED_CONFIG_GUARD_PATH,
            Purpose::Namespaces => "/guard/required",
            Purpose::Decisions => "/decisions",
            Purpose::Replica => decisions::REPLICA_PATH,
        }
    }

    fn handle(&self, request: http::Request<Bytes>, deadline: Instant) -> BoxFuture<'_, Response> {
        Box::pin(async move {
            let answered = match self.purpose {
                Purpose::Guard(_) => self.review(request.body(), deadline, Self::guard).await,
                Purpose::ObservedConfigs => self.review(request.body(), deadline, Self::observed_config).await,
                Purpose::Namespaces => self.review(request.body(), deadline, Self::namespace).await,
                Purpose::Decisions => self.review(request.body(), deadline, Self::decisions).await,
                Purpose::Replica => self.replica(request.body(), deadline).await,
            };
            answered.unwrap_or_else(|refusal| text(refusal.code, refusal.message))
        })
    }
}

impl Endpoint {
    async fn review(
        &self,
        body: &[u8],
        deadline: Instant,
        judge: impl AsyncFn(&Self, &Request) -> Result<Answer, Refusal>,
    ) -> Result<Response, Refusal> {
        let (request, version) = request_of::<Request>(body).map_err(malformed)?;
        let answer = self.before(deadline, judge(self, &request)).await;
        Ok(answer
            .unwrap_or_else(|refusal| Answer::deny(&request.uid, refusal.code, refusal.message))
            .into_response(version))
    }

    async fn guard(&self, request: &Request) -> Result<Answer, Refusal> {
        Ok(Answer::allow(&request.uid).with_warnings(guard::judge(&self.shared, request).await?))
    }

    async fn observed_config(&self, request: &Request) -> Result<Answer, Refusal> {
        Ok(Answer::allow(&request.uid).with_warnings(guard::configs::judge_observed(request)?))
    }

    async fn namespace(&self, request: &Request) -> Result<Answer, Refusal> {
        self.shared.requirements.guard(request).map(|()| Answer::allow(&request.uid))
    }

    /// Only a dry run gets an answer, so none is ever stored.
    async fn decisions(&self, request: &Request) -> Result<Answer, Refusal> {
        let DecisionQuerySpec { secret, id, .. } =
            Deserialize::deserialize(&request.object()?["spec"]).map_err(malformed)?;
        let Some(secret) = secret.filter(|_| request.dry_run) else { return Ok(Answer::allow(&request.uid)) };
        let question = Question { namespace: request.namespace.clone().unwrap_or_default(), secret, id };
        let answer = json!(decisions::answer_for_all(&self.shared, &question).await?).to_string();
        let patch = json!([{"op": "add", "path": "/spec/answer", "value": answer}]);
        Ok(Answer::allow(&request.uid).with_patch(patch.to_string().as_bytes()))
    }

    async fn replica(&self, body: &[u8], deadline: Instant) -> Result<Response, Refusal> {
        let question = serde_json::from_slice(body).map_err(malformed)?;
        let answer = self.before(deadline, decisions::answer_alone(&self.shared, &question)).await?;
        Ok(text(StatusCode::OK, json!(answer)))
    }

    async fn before<T>(&self, deadline: Instant, work: impl Future<Output = Result<T, Refusal>>) -> Result<T, Refusal> {
        let breach = self.shared.setup.services.evaluator.limits().breach(Limit::RequestTime);
        let late = |_| Refusal::unavailable(format!("checking it {breach}"));
        tokio::time::timeout_at(deadline.into(), work).await.map_err(late)?
    }
}

fn malformed(cause: impl std::fmt::Display) -> Refusal {
    Refusal::invalid(format!("malformed request: {cause}"))
}
