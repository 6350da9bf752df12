//! One lookup's requests. Objects stay JSON text, so reading one costs no more memory than its size.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use futures::TryStreamExt;
use http::{Request, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use kube::{
    Client, Resource as _,
    api::{ApiResource, DynamicObject, ListMeta, ListParams},
    client::Body,
    core::Status,
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use witgate_cluster::{Resource, paginate, read_identity};
use witgate_evaluate::{Found, Lookup, WorldError};
use witgate_limits::{Limit, Limits};

use witgate_semantics::index::path_of;

use crate::{forbidden, unavailable};

const PAGE_SIZE: &str = "500";
const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');

#[derive(Deserialize)]
struct Page<'a> {
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
    #[serde(default)]
    metadata: ListMeta,
}

/// What the API server has answered.
#[derive(Clone)]
pub(crate) struct Fetched {
    pub(crate) found: Found,
    /// The path of each object, in order.
    pub(crate) paths: Arc<[String]>,
}

/// The objects are ordered by path, as an answer from a watch is, so that a guest cannot tell the two apart.
pub(crate) async fn objects(
    client: &Client,
    resource: &Resource,
    lookup: &Lookup,
    limits: &Limits,
) -> Result<Fetched, WorldError> {
    let with_path = |json: String| {
        let metadata = read_identity(&json).map_err(malformed)?;
        Ok((path_of(metadata.namespace.as_deref(), &metadata.name.unwrap_or_default()), json))
    };
    let objects = request(client, resource, lookup, limits).await?.into_iter().map(with_path);
    let mut objects = objects.collect::<Result<Vec<_>, WorldError>>()?;
    objects.sort_unstable();
    let (paths, objects): (Vec<_>, Vec<_>) = objects.into_iter().unzip();
    Ok(Fetched { found: Found::from_iter(objects), paths: paths.into() })
}

async fn request(
    client: &Client,
    resource: &Resource,
    lookup: &Lookup,
    limits: &Limits,
) -> Result<Vec<String>, WorldError> {
    let namespace = lookup.namespace.as_deref().filter(|_| resource.namespaced).map(segment).transpose()?;
    let collection = DynamicObject::url_path(&resource.api, namespace.as_deref());
    let reader = Reader { client, kind: &resource.api, lookup, limits, bytes_left: limits.lookup_size.0.into() };
    if let Some(name) = &lookup.name {
        let Some(body) = reader.get(format!("{collection}/{}", segment(name)?)).await? else { return Ok(Vec::new()) };
        return Ok(vec![
            serde_json::from_slice(&body).and_then(|raw| as_in_file(raw, &resource.api)).map_err(malformed)?,
        ]);
    }
    let pages = paginate(ListParams::default(), |params| reader.page(&collection, params.continue_token));
    pages.map_ok(|(objects, _)| objects).try_concat().await
}

fn segment(name: &str) -> Result<String, WorldError> {
    if matches!(name, "" | "." | "..") || name.contains(['/', '%']) {
        return Err(WorldError::Refused(format!("{name:?} cannot be a name")));
    }
    Ok(utf8_percent_encode(name, SEGMENT).to_string())
}

struct Reader<'a> {
    client: &'a Client,
    kind: &'a ApiResource,
    lookup: &'a Lookup,
    limits: &'a Limits,
    bytes_left: AtomicUsize,
}

impl Reader<'_> {
    async fn page(&self, collection: &str, token: Option<String>) -> Result<(Vec<String>, ListMeta), WorldError> {
        let selector = self.lookup.label_selector.as_deref().unwrap_or_default();
        let pairs =
            [("limit", PAGE_SIZE), ("labelSelector", selector), ("continue", token.as_deref().unwrap_or_default())];
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
        let body = self.get(format!("{collection}?{query}")).await?.unwrap_or_default();
        let Page { items, metadata } = serde_json::from_slice(&body).map_err(malformed)?;
        let objects = items.into_iter().flatten().map(|item| as_in_file(item, self.kind).map_err(malformed));
        Ok((objects.collect::<Result<_, _>>()?, metadata))
    }

    /// `None` only if the named object does not exist.
    async fn get(&self, path: String) -> Result<Option<Vec<u8>>, WorldError> {
        let request = Request::get(path).body(Body::empty()).map_err(|error| WorldError::Refused(error.to_string()))?;
        let (head, body) = self.client.send(request).await.map_err(unavailable)?.into_parts();
        let body: Vec<u8> = match Limited::new(body, self.bytes_left.load(Relaxed)).collect().await {
            Ok(body) => body.to_bytes().into(),
            Err(error) if error.is::<LengthLimitError>() => {
                let breach = self.limits.breach(Limit::LookupSize);
                return Err(WorldError::Refused(format!("the answer {breach}; ask by name or with a label selector")));
            }
            Err(error) => return Err(WorldError::Unavailable(format!("the answer broke off: {error}"))),
        };
        self.bytes_left.fetch_sub(body.len(), Relaxed);
        if head.status.is_success() {
            Ok(Some(body))
        } else {
            check_not_found(head.status, &body, self.lookup).map(|()| None)
        }
    }
}

/// Succeeds only if the answer says that the named object does not exist.
fn check_not_found(code: StatusCode, body: &[u8], lookup: &Lookup) -> Result<(), WorldError> {
    let status = serde_json::from_slice::<Status>(body).unwrap_or_else(|_| Status::failure(&code.to_string(), ""));
    let is_about_object = status.details.as_ref().is_some_and(|details| lookup.name.as_ref() == Some(&details.name));
    match code {
        StatusCode::NOT_FOUND if is_about_object => Ok(()),
        StatusCode::NOT_FOUND => {
            Err(WorldError::MissingKind { api_version: lookup.api_version.clone(), kind: lookup.kind.clone() })
        }
        StatusCode::FORBIDDEN => Err(forbidden(&status.message)),
        StatusCode::BAD_REQUEST | StatusCode::METHOD_NOT_ALLOWED | StatusCode::UNPROCESSABLE_ENTITY => {
            Err(WorldError::Refused(status.message))
        }
        _ if status.message == code.to_string() => Err(WorldError::Unavailable(format!("the answer is {code}"))),
        _ => Err(WorldError::Unavailable(format!("the answer is {code}: {}", status.message))),
    }
}

/// An object as a file would hold it: with its kind, which a list's items lack, and without `managedFields`.
pub(crate) fn as_in_file(object: &RawValue, kind: &ApiResource) -> serde_json::Result<String> {
    type Fields<'a> = BTreeMap<String, &'a RawValue>;
    let mut fields: Fields = serde_json::from_str(object.get())?;
    let mut metadata: Fields = serde_json::from_str(fields.get("metadata").map_or("{}", |raw| raw.get()))?;
    metadata.remove("managedFields");
    let replaced = [
        ("apiVersion", to_raw_value(&kind.api_version)?),
        ("kind", to_raw_value(&kind.kind)?),
        ("metadata", to_raw_value(&metadata)?),
    ];
    fields.extend(replaced.iter().map(|(name, value)| ((*name).to_owned(), &**value)));
    serde_json::to_string(&fields)
}

/// The parser's own message could quote the object.
fn malformed(_: serde_json::Error) -> WorldError {
    WorldError::Unavailable("the API server's answer is not the JSON of a Kubernetes object".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lookup(name: Option<&str>) -> Lookup {
        Lookup::new("v1", "ConfigMap", None, name)
    }

    #[test]
    fn only_a_missing_object_reads_as_not_found() {
        let (named, about) = (lookup(Some("a")), br#"{"message":"why","details":{"name":"a"}}"#);
        assert_eq!(check_not_found(StatusCode::NOT_FOUND, about, &named), Ok(()));
        for (body, lookup) in
            [(&b"404 page not found"[..], &named), (br#"{"details":{}}"#, &named), (about, &lookup(None))]
        {
            assert!(matches!(
                check_not_found(StatusCode::NOT_FOUND, body, lookup),
                Err(WorldError::MissingKind { .. })
            ));
        }
        assert!(matches!(check_not_found(StatusCode::FORBIDDEN, about, &named), Err(WorldError::Forbidden(_))));
        for code in [301, 401, 410, 429, 500, 503, 504] {
            let code = StatusCode::from_u16(code).unwrap();
            assert_eq!(
                check_not_found(code, about, &named),
                Err(WorldError::Unavailable(format!("the answer is {code}: why")))
            );
        }
    }

    #[test]
    fn a_name_stays_one_segment() {
        assert_eq!(segment("system:a.b-c?x#y é").unwrap(), "system%3Aa.b-c%3Fx%23y%20%C3%A9");
        for name in ["", ".", "..", "a/b", "%2e"] {
            assert!(segment(name).is_err(), "{name}");
        }
    }

    #[test]
    fn a_listed_object_gets_its_kind_and_loses_its_managed_fields() {
        let item = serde_json::from_str(r#"{"metadata":{"name":"a","managedFields":[{}]},"data":{"n":1.50}}"#).unwrap();
        let expected = r#"{"apiVersion":"v1","data":{"n":1.50},"kind":"ConfigMap","metadata":{"name":"a"}}"#;
        assert_eq!(
            as_in_file(item, &ApiResource::erase::<k8s_openapi::api::core::v1::ConfigMap>(&())).unwrap(),
            expected
        );
    }
}
