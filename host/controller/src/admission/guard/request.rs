//! What the guard and the decision query read of an admission request, and how they answer one.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use http::StatusCode;
use itertools::Itertools;
use k8s_openapi::api::authentication::v1::UserInfo;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use witgate_api::resources::InvalidSpec;
use witgate_cluster::explain;
use witgate_evaluate::LoadError;
use witgate_limits::Limit;
use witgate_webhook::{Answer, Response, Route, request_of, text};

use crate::Services;

/// Room for a namespace's whole share of specs in one object, with its `managedFields`.
const MOST_OBJECT_MEMORY: usize = 16 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    pub uid: String,
    pub kind: Kind,
    #[serde(default)]
    pub operation: String,
    pub namespace: Option<String>,
    #[serde(default)]
    pub user_info: UserInfo,
    #[serde(default)]
    pub dry_run: bool,
    object: Box<RawValue>,
    old_object: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
pub struct Kind {
    pub kind: String,
}

impl Request {
    pub fn object(&self) -> Result<Value, Refusal> {
        parse(&self.object).map_err(|error| Refusal::invalid(format!("cannot read the object: {error}")))
    }

    pub fn old_object(&self) -> Result<Option<Value>, Refusal> {
        let old = self.old_object.as_ref().map(|raw| parse(raw)).transpose();
        old.map_err(|error| Refusal::invalid(format!("cannot read the stored object: {error}; delete it")))
    }
}

fn parse(object: &RawValue) -> Result<Value, String> {
    if witgate_evaluate::weight_of(object.get()) > MOST_OBJECT_MEMORY {
        let mebibytes = MOST_OBJECT_MEMORY >> 20;
        return Err(format!("it has so many fields that it would take over {mebibytes} MiB of memory"));
    }
    serde_json::from_str(object.get()).map_err(|error| error.to_string())
}

pub struct Refusal {
    pub code: StatusCode,
    pub message: String,
    /// The limit that the write would exceed.
    limit: Option<Limit>,
}

impl Refusal {
    pub fn new(code: StatusCode, message: String) -> Self {
        Self { code, message, limit: None }
    }

    /// Not 422, whose message `kubectl` would rearrange.
    pub fn invalid(message: String) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn forbidden(message: String) -> Self {
        Self::new(StatusCode::FORBIDDEN, message)
    }

    pub(crate) fn past_limit(limit: Limit, message: String) -> Self {
        Self { limit: Some(limit), ..Self::forbidden(message) }
    }

    pub fn unavailable(cause: String) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, format!("{cause}; try again"))
    }

    pub(crate) fn malformed(cause: impl std::fmt::Display) -> Self {
        Self::invalid(format!("malformed request: {cause}"))
    }

    /// For a failed request to the API server. `what` completes "cannot …".
    pub(crate) fn cannot(what: &str) -> impl Fn(kube::Error) -> Self + Copy {
        move |error| Self::unavailable(format!("cannot {what}: {}", explain(&error)))
    }

    pub(crate) fn into_response(self) -> Response {
        text(self.code, self.message)
    }

    /// Refuses if there is any fault.
    pub fn of_any(faults: Vec<InvalidSpec>) -> Result<(), Self> {
        if faults.is_empty() { Ok(()) } else { Err(Self::invalid(faults.iter().join("; "))) }
    }
}

impl From<InvalidSpec> for Refusal {
    fn from(invalid: InvalidSpec) -> Self {
        Self::invalid(invalid.to_string())
    }
}

impl From<LoadError> for Refusal {
    fn from(error: LoadError) -> Self {
        if error.is_transient() { Self::unavailable(error.to_string()) } else { Self::invalid(error.to_string()) }
    }
}

/// A webhook path whose AdmissionReviews `check` answers.
pub fn route<F>(
    path: &'static str,
    services: &Services,
    check: impl Fn(Request) -> F + Send + Sync + 'static,
) -> Arc<dyn Route>
where
    F: Future<Output = Result<Answer, Refusal>> + Send + 'static,
{
    Arc::new(ReviewRoute { path, services: services.clone(), check: Box::new(move |request| check(request).boxed()) })
}

struct ReviewRoute {
    path: &'static str,
    services: Services,
    check: Box<dyn Fn(Request) -> BoxFuture<'static, Result<Answer, Refusal>> + Send + Sync>,
}

impl Route for ReviewRoute {
    fn path(&self) -> &'static str {
        self.path
    }

    fn handle(&self, request: http::Request<Bytes>, deadline: Instant) -> BoxFuture<'_, Response> {
        let review = request_of::<Request>(request.body());
        Box::pin(async move {
            let (request, version) = match review {
                Ok(review) => review,
                Err(error) => return Refusal::malformed(error).into_response(),
            };
            let uid = request.uid.clone();
            let answer = finish_by(deadline, &self.services, (self.check)(request)).await;
            let deny = |refusal: Refusal| Answer::deny(&uid, refusal.code, refusal.message).because_of(refusal.limit);
            answer.unwrap_or_else(deny).into_response(version)
        })
    }
}

pub(crate) async fn finish_by<T>(
    deadline: Instant,
    services: &Services,
    check: impl Future<Output = Result<T, Refusal>>,
) -> Result<T, Refusal> {
    let breach = services.evaluator.limits().breach(Limit::RequestTime);
    let late = |_| Refusal::unavailable(format!("checking it {breach}"));
    tokio::time::timeout_at(deadline.into(), check).await.map_err(late)?
}

#[cfg(test)]
mod tests {
    use serde_json::{json, value::to_raw_value};

    use super::*;

    #[test]
    fn an_object_of_very_many_small_maps_is_refused_unread() {
        let maps = |count| parse(&to_raw_value(&vec![json!({"a": 1}); count]).unwrap());
        assert!(maps(10_000).is_ok());
        assert!(maps(50_000).unwrap_err().contains("over 16 MiB"));
    }
}
