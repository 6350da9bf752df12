//! Reads objects for checking. They stay JSON text, and no error quotes one.

use std::time::Duration;

use futures::{Stream, stream};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{
    Client, Resource,
    api::{ApiResource, DynamicObject, ListMeta},
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{json, value::RawValue};
use witgate_reconcile::{Endpoint, Grant, Problem, Reason};
use witgate_semantics::kubernetes::is_part_of_workload;

use super::{ObjectName, fingerprint};

const TIMEOUT: Duration = Duration::from_secs(70);
/// Pages grow from the first size to the last while their objects are small.
const PAGE_OBJECTS: (usize, usize) = (20, 100);
const PAGE_BYTES: usize = 2 << 20;

#[derive(Default)]
pub(crate) struct Object {
    /// Empty for a cluster-scoped one.
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) uid: String,
    pub(crate) version: u64,
    /// For a part of a workload, the owner that controls it.
    pub(crate) controller: Option<ObjectName>,
    pub(crate) json: String,
}

#[derive(Default, Deserialize)]
pub(crate) struct PartialObject {
    kind: Option<IgnoredAny>,
    #[serde(default)]
    pub(crate) metadata: Identity,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Identity {
    pub(crate) namespace: String,
    pub(crate) name: String,
    uid: String,
    resource_version: String,
    owner_references: Option<Vec<OwnerReference>>,
}

impl PartialObject {
    pub(crate) fn of(json: &str) -> Self {
        serde_json::from_str(json).unwrap_or_default()
    }

    pub(crate) fn version(&self) -> u64 {
        fingerprint((&self.metadata.uid, &self.metadata.resource_version))
    }
}

impl Object {
    pub(crate) fn new(json: &str, kind: &ApiResource) -> Self {
        let partial = PartialObject::of(json);
        let json = match json.strip_prefix('{').filter(|_| partial.kind.is_none()) {
            // The items of a built-in kind's list do not say what they are.
            Some(rest) => format!(r#"{{"apiVersion":{},"kind":{},{rest}"#, json!(kind.api_version), json!(kind.kind)),
            None => json.to_owned(),
        };
        let (version, Identity { namespace, name, uid, owner_references, .. }) = (partial.version(), partial.metadata);
        let owners = owner_references.filter(|_| is_part_of_workload(&kind.group, &kind.kind));
        let controller = owners.as_deref().and_then(ObjectName::controller_among);
        Self { namespace, name, uid, version, controller, json }
    }
}

/// Where a list goes on.
pub(crate) struct PageStart {
    token: String,
    limit: usize,
}

impl Default for PageStart {
    fn default() -> Self {
        Self { token: String::new(), limit: PAGE_OBJECTS.0 }
    }
}

/// Some objects of a list, and where it goes on unless it has ended.
type Page = (Vec<Object>, Option<PageStart>);

#[derive(Deserialize)]
struct List<'a> {
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
    #[serde(default)]
    metadata: ListMeta,
}

pub(crate) struct Reader<'a> {
    pub(crate) client: &'a Client,
    pub(crate) kind: &'a ApiResource,
}

impl Reader<'_> {
    /// A list that has taken so long that the API server has forgotten it starts again.
    pub(crate) async fn page(&self, namespace: Option<&str>, at: PageStart) -> Result<Page, Problem> {
        let pairs = [("limit", at.limit.to_string()), ("continue", at.token)];
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
        let text = match self.read(format!("{}?{query}", DynamicObject::url_path(self.kind, namespace))).await {
            Err(kube::Error::Api(status)) if status.code == 410 => return Ok((Vec::new(), Some(PageStart::default()))),
            answer => answer.map_err(|error| self.problem(&error))?,
        };
        let garbled = |_| Problem::new(Reason::Unavailable, "the API server's answer is not a list");
        let list: List = serde_json::from_str(&text).map_err(garbled)?;
        let objects: Vec<_> = list.items.iter().flatten().map(|item| Object::new(item.get(), self.kind)).collect();
        let limit = (PAGE_BYTES * objects.len() / text.len()).clamp(1, PAGE_OBJECTS.1);
        let next = list.metadata.continue_.filter(|token| !token.is_empty()).map(|token| PageStart { token, limit });
        Ok((objects, next))
    }

    /// Every page. An object comes twice if the list has to start again.
    pub(crate) fn pages<'a>(&'a self, namespace: Option<&'a str>) -> impl Stream<Item = Result<Vec<Object>, Problem>> {
        stream::try_unfold(Some(PageStart::default()), move |at| async move {
            let Some(at) = at else { return Ok(None) };
            self.page(namespace, at).await.map(Some)
        })
    }

    /// None if it is gone.
    pub(crate) async fn get(&self, namespace: Option<&str>, name: &str) -> Result<Option<Object>, Problem> {
        let endpoint = Endpoint::new(self.client.clone(), self.kind, namespace, name);
        match self.read(endpoint.path().to_owned()).await {
            Ok(json) => Ok(Some(Object::new(json.trim(), self.kind))),
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            Err(error) => Err(self.problem(&error)),
        }
    }

    async fn read(&self, uri: String) -> kube::Result<String> {
        let request = http::Request::get(uri).body(Vec::new()).map_err(kube::Error::HttpError)?;
        let answer = tokio::time::timeout(TIMEOUT, self.client.request_text(request)).await;
        answer.map_err(|late| kube::Error::Service(late.into()))?
    }

    fn problem(&self, error: &kube::Error) -> Problem {
        Problem::of_request(error, Grant::new(self.kind, Grant::READ))
    }
}
