//! What the guard and the decision query read of an admission request, and how they refuse one.

use http::StatusCode;
use k8s_openapi::api::authentication::v1::UserInfo;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Request {
    pub(crate) uid: String,
    pub(crate) kind: Kind,
    pub(crate) namespace: Option<String>,
    #[serde(default)]
    pub(crate) user_info: UserInfo,
    #[serde(default)]
    pub(crate) dry_run: bool,
    object: Box<RawValue>,
    old_object: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
pub(crate) struct Kind {
    pub(crate) kind: String,
}

impl Request {
    pub(crate) fn object(&self) -> Result<Value, Refusal> {
        serde_json::from_str(self.object.get())
            .map_err(|error| Refusal::invalid(format!("cannot read the object: {error}")))
    }

    pub(crate) fn old_object(&self) -> Result<Option<Value>, Refusal> {
        let old = self.old_object.as_ref().map(|raw| serde_json::from_str(raw.get())).transpose();
        old.map_err(|error| Refusal::invalid(format!("cannot read the stored object: {error}; delete it")))
    }
}

pub(crate) struct Refusal {
    pub(crate) code: StatusCode,
    pub(crate) message: String,
}

impl Refusal {
    /// Not 422, whose message `kubectl` would rearrange.
    pub(crate) fn invalid(message: String) -> Self {
        Self { code: StatusCode::BAD_REQUEST, message }
    }

    pub(crate) fn forbidden(message: String) -> Self {
        Self { code: StatusCode::FORBIDDEN, message }
    }

    pub(crate) fn unavailable(cause: String) -> Self {
        Self { code: StatusCode::INTERNAL_SERVER_ERROR, message: format!("{cause}; try again") }
    }
}
