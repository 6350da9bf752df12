//! The requests about one object. Objects stay plain JSON, since a typed round trip adds and drops fields.

use std::time::Duration;

use http::{Method, Request, header::CONTENT_TYPE};
use kube::{
    Client, Resource,
    api::{ApiResource, DynamicObject},
    core::Status,
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use witgate_cluster::Repeatable;

use crate::{MANAGER, ObjectKey};

const PATH_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b':');
/// Longer than the API server works on a request, so that a write cannot land after it was given up.
const TIMEOUT: Duration = Duration::from_secs(70);
const JSON: &str = "application/json";
const MERGE: &str = "application/merge-patch+json";
const APPLY: &str = "application/apply-patch+yaml";

/// Where one object is served, and as whom it is asked for.
#[derive(Clone)]
pub struct Endpoint {
    client: Client,
    collection: String,
    path: String,
    is_repeatable: bool,
}

impl Endpoint {
    pub fn new(client: Client, resource: &ApiResource, namespace: Option<&str>, name: &str) -> Self {
        let escape = |segment| utf8_percent_encode(segment, PATH_SEGMENT).to_string();
        let collection = DynamicObject::url_path(resource, namespace.map(escape).as_deref());
        Self { client, path: format!("{collection}/{}", escape(name)), collection, is_repeatable: false }
    }

    pub(crate) fn of(client: Client, resource: &ApiResource, key: &ObjectKey) -> Self {
        Self::new(client, resource, key.namespace.as_deref(), &key.name)
    }

    /// For a writer that notices and repairs a write that arrives late, and so need not wait for a connection that
    /// hangs.
    pub(crate) fn repeatable(self) -> Self {
        Self { is_repeatable: true, ..self }
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    async fn send<T: DeserializeOwned>(
        &self,
        method: Method,
        uri: String,
        content_type: &str,
        body: String,
    ) -> kube::Result<T> {
        let mut request = Request::builder().method(method).uri(uri).header(CONTENT_TYPE, content_type);
        if self.is_repeatable {
            request = request.extension(Repeatable);
        }
        // `Client::request` would log an answer that it cannot parse, and that may be a Secret.
        let answer = self.client.request_text(request.body(body.into_bytes()).map_err(kube::Error::HttpError)?);
        let answer =
            tokio::time::timeout(TIMEOUT, answer).await.map_err(|late| kube::Error::Service(late.into()))??;
        serde_json::from_str(&answer).map_err(kube::Error::SerdeError)
    }

    async fn write(&self, method: Method, uri: String, content_type: &str, body: &Value) -> kube::Result<Value> {
        self.send(method, uri, content_type, body.to_string()).await
    }

    /// None only if the API server says that this object does not exist. A 404 for its kind or version is an error.
    pub async fn get(&self) -> kube::Result<Option<Value>> {
        match self.send(Method::GET, self.path.clone(), JSON, String::new()).await {
            Err(error) if is_object_not_found(&error) => Ok(None),
            answer => answer.map(Some),
        }
    }

    pub(crate) async fn apply<T: DeserializeOwned>(&self, object: &Value, dry_run: bool) -> kube::Result<T> {
        let uri = write_uri(&self.path, dry_run) + "&force=true";
        self.send(Method::PATCH, uri, APPLY, yaml_safe(object)).await
    }

    /// A JSON Patch of the object, or with `/status` as the `subresource` of its status.
    pub async fn patch(&self, subresource: &str, operations: Vec<Value>, dry_run: bool) -> kube::Result<Value> {
        let uri = write_uri(&format!("{}{subresource}", self.path), dry_run);
        self.write(Method::PATCH, uri, "application/json-patch+json", &operations.into()).await
    }

    /// A JSON merge patch, which never creates. Its field manager is not the one that applies whole objects.
    pub(crate) async fn merge(&self, subresource: &str, patch: &Value, dry_run: bool) -> kube::Result<Value> {
        let dry_run = if dry_run { "&dryRun=All" } else { "" };
        let uri = format!("{}{subresource}?fieldManager={MANAGER}-fields&fieldValidation=Strict{dry_run}", self.path);
        self.write(Method::PATCH, uri, MERGE, patch).await
    }

    /// A JSON merge patch with all that would otherwise be applied.
    pub(crate) async fn merge_whole(&self, object: &Value, dry_run: bool) -> kube::Result<Value> {
        self.write(Method::PATCH, write_uri(&self.path, dry_run), MERGE, object).await
    }

    pub(crate) async fn create(&self, object: &Value, dry_run: bool) -> kube::Result<Value> {
        self.write(Method::POST, write_uri(&self.collection, dry_run), JSON, object).await
    }

    /// Succeeds when the object with `uid` is gone or going, or has been replaced by another.
    pub(crate) async fn delete(&self, uid: Option<&str>) -> kube::Result<()> {
        let options = json!({"preconditions": {"uid": uid}, "propagationPolicy": "Background"});
        match self.write(Method::DELETE, self.path.clone(), JSON, &options).await {
            Err(error) if !is_object_not_found(&error) && code(&error) != 409 => Err(error),
            _ => Ok(()),
        }
    }
}

fn write_uri(path: &str, dry_run: bool) -> String {
    format!("{path}?fieldManager={MANAGER}{}", if dry_run { "&dryRun=All" } else { "" })
}

/// The API server reads an apply as YAML, which refuses or folds some characters that JSON leaves unescaped.
fn yaml_safe(object: &Value) -> String {
    // This is faster than `Display`, above all for an inventory's page, which is full of escapes.
    let json = serde_json::to_string(object).unwrap_or_default();
    let special =
        |c: char| matches!(c, '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}');
    if (json.is_ascii() && !json.contains('\u{7f}')) || !json.contains(special) {
        return json;
    }
    json.chars().map(|c| if special(c) { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() }).collect()
}

/// The HTTP status of a refusal, or 0 when there was no answer.
pub(crate) fn code(error: &kube::Error) -> u16 {
    match error {
        kube::Error::Api(status) => status.code,
        _ => 0,
    }
}

/// A version or a kind that is not served gives a 404 too, but that answer names no object.
pub(crate) fn names_object(status: &Status) -> bool {
    status.details.as_ref().is_some_and(|details| !details.name.is_empty())
}

pub(crate) fn is_object_not_found(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == 404 && names_object(status))
}

/// The JSON Patch operation that makes the API server answer 409 if the object has changed since it was `live`.
pub(crate) fn unchanged_since(live: &Value) -> Value {
    json!({"op": "replace", "path": "/metadata/resourceVersion", "value": live["metadata"]["resourceVersion"]})
}
