//! AdmissionReviews in and out.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http::{HeaderValue, StatusCode, header::CONTENT_TYPE};
use http_body_util::Full;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use witgate_api::{model::Point, resources::Action};
use witgate_evaluate::Finding;

const V1: &str = "admission.k8s.io/v1";
const V1BETA1: &str = "admission.k8s.io/v1beta1";

/// The API server refuses a larger answer outright, which under `warn` would lose it and under `deny` hide the cause.
const LONGEST_TEXT: usize = 1 << 20;

/// The API server adds these to the request's audit event, with the webhook entry's name before each key.
pub type AuditAnnotations = BTreeMap<&'static str, String>;

pub type Response = http::Response<Full<Bytes>>;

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

#[derive(Debug, thiserror::Error)]
pub enum MalformedReview {
    #[error("the body is not an AdmissionReview: {0}")]
    Json(#[from] serde_json::Error),
    #[error("the AdmissionReview has no request")]
    NoRequest,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Incoming<T> {
    api_version: Option<String>,
    request: Option<T>,
}

/// An AdmissionReview's request, and the apiVersion to answer in.
pub fn request_of<T: DeserializeOwned>(body: &[u8]) -> Result<(T, &'static str), MalformedReview> {
    let Incoming { api_version, request } = serde_json::from_slice(body)?;
    let version = if api_version.as_deref() == Some(V1BETA1) { V1BETA1 } else { V1 };
    Ok((request.ok_or(MalformedReview::NoRequest)?, version))
}

/// An AdmissionResponse.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Answer {
    uid: String,
    pub(crate) allowed: bool,
    status: Status,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) patch: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch_type: Option<&'static str>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) audit_annotations: AuditAnnotations,
}

#[derive(Debug, Default, Serialize)]
struct Status {
    code: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'static str>,
    #[serde(skip_serializing_if = "String::is_empty")]
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<serde_json::Value>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Outgoing<'a> {
    api_version: &'a str,
    kind: &'a str,
    response: &'a Answer,
}

impl Answer {
    pub fn allow(uid: &str) -> Self {
        let status = Status { code: 200, ..Status::default() };
        Self { uid: uid.to_owned(), allowed: true, status, ..Self::default() }
    }

    pub fn deny(uid: &str, code: StatusCode, message: String) -> Self {
        let reason = (code == StatusCode::FORBIDDEN).then_some("Forbidden");
        Self {
            uid: uid.to_owned(),
            status: Status { code: code.as_u16(), reason, message, details: None },
            ..Self::default()
        }
    }

    /// Names the exceeded limit, if there is one, where a program can read it.
    #[must_use]
    pub fn because_of(mut self, limit: Option<witgate_limits::Limit>) -> Self {
        let cause = |name| serde_json::json!({"causes": [{"reason": witgate_limits::EXCEEDED, "field": name}]});
        self.status.details = limit.map(|limit| cause(limit.name()));
        self
    }

    #[must_use]
    pub fn with_warnings(mut self, warnings: Vec<String>) -> Self {
        if self.allowed && !warnings.is_empty() {
            self.status.code = 299;
        }
        Self { warnings, ..self }
    }

    /// Adds a JSON Patch, unless the request is denied.
    #[must_use]
    pub fn with_patch(self, patch: &[u8]) -> Self {
        if !self.allowed {
            return self;
        }
        Self { patch: Some(BASE64_STANDARD.encode(patch)), patch_type: Some("JSONPatch"), ..self }
    }

    pub(crate) fn of_findings(uid: &str, findings: &[Finding]) -> Self {
        let denials = lines(findings, Action::Deny);
        let answer = if denials.is_empty() {
            Self::allow(uid)
        } else {
            // A declarative mutator or an expansion that fails is an error of the server, and not a verdict.
            let mut denying = findings.iter().filter(|finding| finding.leads_to(Action::Deny, Point::Admission));
            let is_verdict = denying.any(|finding| finding.policy.policy().rule().is_none());
            let code = if is_verdict { StatusCode::FORBIDDEN } else { StatusCode::INTERNAL_SERVER_ERROR };
            Self::deny(uid, code, denials.join("\n"))
        };
        // A warning travels in an HTTP header, and the API server drops one that holds a control character.
        let one_line = |line: String| line.replace(char::is_control, " ");
        answer.with_warnings(lines(findings, Action::Warn).into_iter().map(one_line).collect())
    }

    pub(crate) fn outcome(&self) -> &'static str {
        match self.status.code {
            _ if self.allowed => "allow",
            403 => "deny",
            _ => "error",
        }
    }

    pub fn into_response(self, api_version: &str) -> Response {
        let review = Outgoing { api_version, kind: "AdmissionReview", response: &self };
        respond(StatusCode::OK, "application/json", serde_json::to_vec(&review).expect("strings and numbers serialise"))
    }
}

/// `[policy] message` for all that leads to `action`, ordered by message.
fn lines(findings: &[Finding], action: Action) -> Vec<String> {
    let relevant = findings.iter().filter(|finding| finding.leads_to(action, Point::Admission));
    let all = relevant.flat_map(|one| one.messages().map(move |text| (text, &one.policy.id().name, one)));
    let mut all: Vec<_> = all.map(|(text, name, one)| (text, name, one.remark())).collect();
    all.sort_unstable();
    let (mut lines, mut room) = (Vec::new(), LONGEST_TEXT);
    for (message, name, remark) in &all {
        if room == 0 {
            lines.push(format!("and {} more", all.len() - lines.len()));
            break;
        }
        let line = format!("[{name}] {}{remark}", &message[..message.floor_char_boundary(room)]);
        room = room.saturating_sub(line.len() + 1);
        lines.push(line);
    }
    lines
}
