//! Writes an object in which two items of a list have one key, such as two variables of one name in `env`.
//!
//! Server-side apply refuses that, and any other write takes it. Such an object has no applied fields, so its normal
//! form is all of its content, and a field that the template drops stays.

use serde_json::Value;

use crate::{
    fields,
    requests::is_own_absence,
    write::{Failure, ONLY_IF_ABSENT, Write},
};

/// The API server gives no structured cause for it.
pub(crate) fn is_cause_of(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else { return false };
    status.code == 500 && status.message.contains("duplicate entries for key")
}

/// Does what applying `body` would.
pub(crate) async fn write(write: &Write<'_>, mut body: Value, dry_run: bool) -> Result<Value, Failure> {
    let endpoint = write.endpoint();
    if body["metadata"]["resourceVersion"] == ONLY_IF_ABSENT {
        body["metadata"]["resourceVersion"] = Value::Null;
        return Ok(endpoint.create(&body, dry_run).await?);
    }
    let mut answer = match endpoint.merge_whole(&body, dry_run).await {
        Err(error) if is_own_absence(&error) && body["metadata"]["uid"].is_null() => {
            endpoint.create(&body, dry_run).await?
        }
        answer => answer?,
    };
    // What an earlier form applied would hide a change to the list.
    if !dry_run {
        return write.disown_fields(answer).await;
    }
    answer["metadata"]["managedFields"] = fields::without_ours(&answer);
    Ok(answer)
}
