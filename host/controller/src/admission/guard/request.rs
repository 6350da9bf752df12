//! What the guard and the decision query read of an admission request, and how they answer one.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use futures::future::BoxFuture;
use http::StatusCode;
use k8s_openapi::api::authentication::v1::UserInfo;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use witgate_api::resources::InvalidSpec;
use witgate_evaluate::LoadError;
use witgate_limits::{Breach, Limit};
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
        return Err(format!(
            "it has so many fields that it would take over {} MiB of memory",
            MOST_OBJECT_MEMORY >> 20
        ));
    }
    serde_json::from_str(object.get()).map_err(|error| error.to_string())
}

pub struct Refusal {
    pub code: StatusCode,
    pub message: String,
}

impl Refusal {
    /// Not 422, whose message `kubectl` would rearrange.
    pub fn invalid(message: String) -> Self {
        Self { code: StatusCode::BAD_REQUEST, message }
    }

    pub fn forbidden(message: String) -> Self {
        Self { code: StatusCode::FORBIDDEN, message }
    }

    pub fn unavailable(cause: String) -> Self {
        Self { code: StatusCode::INTERNAL_SERVER_ERROR, message: format!("{cause}; try again") }
    }

    pub(crate) fn malformed(cause: impl std::fmt::Display) -> Self {
        Self::invalid(format!("malformed request: {cause}"))
    }

    /// Refuses if there is any fault.
    pub fn of_any(faults: Vec<InvalidSpec>) -> Result<(), Self> {
        let causes: Vec<_> = faults.iter().map(ToString::to_string).collect();
        if causes.is_empty() { Ok(()) } else { Err(Self::invalid(causes.join("; "))) }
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
    raw_route(path, services, move |body, deadline| {
        let review = request_of::<Request>(&body).map_err(Refusal::malformed);
        let review = review.map(|(request, version)| (request.uid.clone(), version, check(request)));
        async move {
            let (uid, version, answer) = review?;
            let answer = deadline.limit(answer).await;
            Ok(answer
                .unwrap_or_else(|refusal| Answer::deny(&uid, refusal.code, refusal.message))
                .into_response(version))
        }
    })
}

/// A webhook path that takes any body. A refusal becomes the HTTP status.
pub(crate) fn raw_route<F>(
    path: &'static str,
    services: &Services,
    respond: impl Fn(Bytes, Deadline) -> F + Send + Sync + 'static,
) -> Arc<dyn Route>
where
    F: Future<Output = Result<Response, Refusal>> + Send + 'static,
{
    Arc::new(RawRoute { path, breach: services.evaluator.limits().breach(Limit::RequestTime), respond })
}

pub(crate) struct Deadline(Instant, Breach);

impl Deadline {
    pub(crate) async fn limit<T>(self, work: impl Future<Output = Result<T, Refusal>>) -> Result<T, Refusal> {
        let late = |_| Refusal::unavailable(format!("checking it {}", self.1));
        tokio::time::timeout_at(self.0.into(), work).await.map_err(late)?
    }
}

struct RawRoute<R> {
    path: &'static str,
    breach: Breach,
    respond: R,
}

impl<R, F> Route for RawRoute<R>
where
    R: Fn(Bytes, Deadline) -> F + Send + Sync,
    F: Future<Output = Result<Response, Refusal>> + Send + 'static,
{
    fn path(&self) -> &'static str {
        self.path
    }

    fn handle(&self, request: http::Request<Bytes>, deadline: Instant) -> BoxFuture<'_, Response> {
        let response = (self.respond)(request.into_body(), Deadline(deadline, self.breach.clone()));
        Box::pin(async { response.await.unwrap_or_else(|refusal| text(refusal.code, refusal.message)) })
    }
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
