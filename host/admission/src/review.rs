//! What the guard and the decision query read of an admission request, and how they refuse one.

use http::StatusCode;
use k8s_openapi::api::authentication::v1::UserInfo;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

/// Room for a namespace's whole share of specs in one object, with its `managedFields`.
const HEAVIEST: usize = 16 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Request {
    pub(crate) uid: String,
    pub(crate) kind: Kind,
    #[serde(default)]
    pub(crate) operation: String,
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
        parse(&self.object).map_err(|error| Refusal::invalid(format!("cannot read the object: {error}")))
    }

    pub(crate) fn old_object(&self) -> Result<Option<Value>, Refusal> {
        let old = self.old_object.as_ref().map(|raw| parse(raw)).transpose();
        old.map_err(|error| Refusal::invalid(format!("cannot read the stored object: {error}; delete it")))
    }
}

fn parse(object: &RawValue) -> Result<Value, String> {
    if witgate_evaluate::weight_of(object.get()) > HEAVIEST {
        return Err(format!("it has so many fields that it would take over {} MiB of memory", HEAVIEST >> 20));
    }
    serde_json::from_str(object.get()).map_err(|error| error.to_string())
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
