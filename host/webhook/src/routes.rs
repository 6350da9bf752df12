//! From a request's path to what answers it.

use std::{
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::future::BoxFuture;
use http::{
    HeaderMap, HeaderValue, Method, Request, StatusCode, Uri,
    header::{AUTHORIZATION, CONTENT_TYPE},
};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use prometheus_client::registry::Registry;
use tracing::{Instrument, debug_span, field::Empty};
use witgate_evaluate::{Lane, Review};
use witgate_limits::Limit;

use crate::{Admitter, Gate, Stage, gate::Unread, metrics::names_tenant, request_of};

pub type Response = http::Response<Full<Bytes>>;

/// Answers POST requests on one more path.
pub trait Route: Send + Sync {
    fn path(&self) -> &'static str;

    /// The body has been read within the request-size limit. The caller gives up soon after `deadline`.
    fn handle(&self, request: Request<Bytes>, deadline: Instant) -> BoxFuture<'_, Response>;
}

pub(crate) struct Routes {
    pub(crate) admitter: Admitter,
    pub(crate) extra: Vec<Arc<dyn Route>>,
    pub(crate) readiness: Box<dyn Fn() -> Result<(), String> + Send + Sync>,
    pub(crate) gate: Option<Box<dyn Gate>>,
    pub(crate) tally: Box<dyn Fn(&Answered) + Send + Sync>,
    pub(crate) registry: Registry,
}

/// How an admission request ended.
#[derive(Clone, Copy, Debug)]
pub struct Answered {
    pub stage: Stage,
    pub lane: Option<Lane>,
    /// `allow`, `deny` or `error`.
    pub outcome: &'static str,
    pub is_dry_run: bool,
    pub is_patched: bool,
    pub took: Duration,
}

#[derive(Clone, Copy)]
pub(crate) enum Caller {
    At(IpAddr),
    /// It came to the listener for probes and metrics.
    Unknown,
}

enum Target<'a> {
    Admission(Stage, Option<Lane>),
    Extra(&'a dyn Route),
}

pub(crate) fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// A response of one line of text.
pub fn text(status: StatusCode, line: impl std::fmt::Display) -> Response {
    respond(status, "text/plain; charset=utf-8", format!("{line}\n"))
}

impl Routes {
    pub(crate) async fn handle(&self, caller: Caller, request: Request<Incoming>) -> Response {
        let start = Instant::now();
        let target = match request.uri().path() {
            "/healthz" => return text(StatusCode::OK, "ok"),
            "/readyz" => return self.readiness(),
            "/metrics" => return self.metrics(request.headers()).await,
            path => match (caller, &self.gate) {
                (Caller::Unknown, _) => {
                    return text(StatusCode::FORBIDDEN, "this address serves only /readyz, /healthz and /metrics");
                }
                (_, None) => self.target(path),
                (Caller::At(address), Some(gate)) => match gate.route(address, path).await {
                    Ok(route) => self.target(route),
                    Err(refusal) => return *refusal,
                },
            },
        };
        let Some(target) = target else {
            return text(StatusCode::NOT_FOUND, "the paths are /validate, /mutate, /readyz, /healthz and /metrics");
        };
        if request.method() != Method::POST {
            return text(StatusCode::METHOD_NOT_ALLOWED, "POST an AdmissionReview as JSON");
        }
        let deadline = start + time_allowed(request.uri(), self.admitter.limits().request_time);
        let (head, body) = request.into_parts();
        let body = match self.read(body, deadline).await {
            Ok(body) => body,
            Err((status, cause)) => {
                let mut refusal = text(status, format_args!("the request {cause}"));
                if status != StatusCode::PAYLOAD_TOO_LARGE {
                    refusal.extensions_mut().insert(Unread);
                }
                return refusal;
            }
        };
        match target {
            Target::Extra(route) => route.handle(Request::from_parts(head, body), deadline).await,
            Target::Admission(stage, lane) => {
                let traceparent = head.headers.get("traceparent").and_then(|header| header.to_str().ok());
                let span = debug_span!("admission", ?stage, lane = lane.map(Lane::path), outcome = Empty, traceparent);
                let mut answered = Answered {
                    stage,
                    lane,
                    outcome: "error",
                    is_dry_run: false,
                    is_patched: false,
                    took: Duration::ZERO,
                };
                let response = self.admit(&mut answered, &body, deadline).instrument(span.clone()).await;
                span.record("outcome", answered.outcome);
                answered.took = start.elapsed();
                self.admitter.metrics.count_request(stage, answered.outcome, answered.took);
                (self.tally)(&answered);
                response
            }
        }
    }

    fn target(&self, path: &str) -> Option<Target<'_>> {
        let (stage, rest) = match (path.strip_prefix("/validate"), path.strip_prefix("/mutate")) {
            (Some(rest), _) => (Stage::Validate, rest),
            (_, Some(rest)) => (Stage::Mutate, rest),
            _ => return self.extra.iter().find(|route| route.path() == path).map(|route| Target::Extra(&**route)),
        };
        let lane = Lane::ALL.into_iter().find(|lane| rest.strip_prefix('/') == Some(lane.path()));
        (rest.is_empty() || lane.is_some()).then_some(Target::Admission(stage, lane))
    }

    async fn read(&self, mut body: Incoming, deadline: Instant) -> Result<Bytes, (StatusCode, String)> {
        let limits = self.admitter.limits();
        let too_large = |body| {
            tokio::spawn(tokio::time::timeout_at(deadline.into(), discard(body)));
            (StatusCode::PAYLOAD_TOO_LARGE, limits.breach(Limit::RequestSize).to_string())
        };
        if body.size_hint().lower() > limits.request_size.0 as u64 {
            return Err(too_large(body));
        }
        let read =
            tokio::time::timeout_at(deadline.into(), Limited::new(&mut body, limits.request_size.0).collect()).await;
        match read {
            Ok(Ok(body)) => Ok(body.to_bytes()),
            Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large(body)),
            Ok(Err(error)) => Err((StatusCode::BAD_REQUEST, format!("could not be read: {error}"))),
            Err(_) => Err((StatusCode::REQUEST_TIMEOUT, limits.breach(Limit::RequestTime).to_string())),
        }
    }

    async fn admit(&self, answered: &mut Answered, body: &[u8], deadline: Instant) -> Response {
        let (review, version) = match request_of::<Review>(body) {
            Ok(parsed) => parsed,
            Err(error) => return text(StatusCode::BAD_REQUEST, error),
        };
        answered.is_dry_run = review.is_dry_run();
        match self.admitter.admit(answered.stage, answered.lane, review, deadline).await {
            Ok(answer) => {
                answered.outcome = answer.outcome();
                answered.is_patched = answer.is_patched();
                answer.into_response(version)
            }
            Err(cause) => text(StatusCode::SERVICE_UNAVAILABLE, cause),
        }
    }

    fn readiness(&self) -> Response {
        match (self.readiness)() {
            Err(waiting) => text(StatusCode::SERVICE_UNAVAILABLE, waiting),
            Ok(()) if !self.admitter.is_loaded() => text(StatusCode::SERVICE_UNAVAILABLE, "waiting for the policies"),
            Ok(()) => text(StatusCode::OK, "ok"),
        }
    }

    async fn metrics(&self, headers: &HeaderMap) -> Response {
        let token = headers.get(AUTHORIZATION).and_then(|header| header.to_str().ok()?.strip_prefix("Bearer "));
        if let Some((gate, token)) = self.gate.as_ref().zip(token)
            && let Err(refusal) = gate.admit_scraper(token).await
        {
            return *refusal;
        }
        let mut body = String::new();
        if let Err(error) = prometheus_client::encoding::text::encode(&mut body, &self.registry) {
            return text(StatusCode::INTERNAL_SERVER_ERROR, error);
        }
        if self.gate.is_some() && token.is_none() {
            body = body.split_inclusive('\n').filter(|line| !names_tenant(line)).collect();
        }
        respond(StatusCode::OK, "application/openmetrics-text; version=1.0.0; charset=utf-8", body)
    }
}

/// A client that is cut off while it writes never reads why. The API server would then show the user the whole URL.
async fn discard(mut body: Incoming) {
    while let Some(Ok(_)) = body.frame().await {}
}

/// The API server sends its timeout rounded up to a second. Answering before it ends lets the user see which policy
/// was slow.
fn time_allowed(uri: &Uri, request_time: Duration) -> Duration {
    let mut query = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    let seconds =
        query.find(|(key, _)| key == "timeout").and_then(|(_, value)| value.strip_suffix('s')?.parse::<u32>().ok());
    seconds.map_or(request_time, |seconds| request_time.min(Duration::from_secs(seconds.into()) * 4 / 5))
}
