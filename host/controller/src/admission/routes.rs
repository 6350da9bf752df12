//! The paths that admission adds to the webhook server.

use std::sync::Arc;

use http::StatusCode;
use serde::Deserialize;
use serde_json::json;
use witgate_api::resources::DecisionQuerySpec;
use witgate_webhook::{Answer, Route, text};

use super::{
    Admission,
    decisions::{self, Question},
    guard::{self, Refusal, Request, raw_route, route},
};

impl Admission {
    pub(crate) fn routes(self: &Arc<Self>) -> Vec<Arc<dyn Route>> {
        let [for_kinds, for_namespaces, for_queries, for_replicas] = std::array::from_fn(|_| self.clone());
        vec![
            route("/guard", &self.services, move |request| for_kinds.clone().guard_kind(request)),
            route("/guard/required", &self.services, move |request| {
                std::future::ready(for_namespaces.requirements.guard(&request).map(|()| Answer::allow(&request.uid)))
            }),
            route("/decisions", &self.services, move |request| for_queries.clone().answer_query(request)),
            raw_route(decisions::REPLICA_PATH, &self.services, move |body, deadline| {
                let admission = for_replicas.clone();
                async move {
                    let question = serde_json::from_slice(&body).map_err(Refusal::malformed)?;
                    let answer = deadline.limit(decisions::answer_alone(&admission, &question)).await?;
                    Ok(text(StatusCode::OK, json!(answer)))
                }
            }),
        ]
    }

    async fn guard_kind(self: Arc<Self>, request: Request) -> Result<Answer, Refusal> {
        Ok(Answer::allow(&request.uid).with_warnings(guard::check_write(&self, &request).await?))
    }

    /// Only a dry run gets an answer, so none is ever stored.
    async fn answer_query(self: Arc<Self>, request: Request) -> Result<Answer, Refusal> {
        let DecisionQuerySpec { secret, id, .. } =
            Deserialize::deserialize(&request.object()?["spec"]).map_err(Refusal::malformed)?;
        let Some(secret) = secret.filter(|_| request.dry_run) else { return Ok(Answer::allow(&request.uid)) };
        let question = Question { namespace: request.namespace.clone().unwrap_or_default(), secret, id };
        let answer = json!(decisions::answer_for_all(&self, &question).await?).to_string();
        let patch = json!([{"op": "add", "path": "/spec/answer", "value": answer}]);
        Ok(Answer::allow(&request.uid).with_patch(patch.to_string().as_bytes()))
    }
}
