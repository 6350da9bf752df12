//! The list and watch requests for one target. Objects stay JSON text, and no error quotes one.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::{AsyncBufReadExt, StreamExt, TryStreamExt, future::ready, stream::BoxStream};
use kube::{
    Client, Resource,
    api::{DynamicObject, ListMeta, ListParams, ObjectMeta, WatchParams},
    core::{Request, Status},
};
use serde::{Deserialize, Deserializer, de::Error as _};
use serde_json::value::RawValue;
use tokio::time::Instant;

use super::{Target, WatchEvent};
use crate::{
    paginate, read_identity,
    request::{failure, within},
};

/// Longer than the API server works on a page.
const LIST_TIMEOUT: Duration = Duration::from_secs(70);
const OPEN_TIMEOUT: Duration = Duration::from_secs(10);
/// How long after its agreed end a watch counts as hung.
const END_TIMEOUT: Duration = Duration::from_secs(5);
/// How many seconds a watch request lasts. Only its end shows that a quiet watch is alive, and only a new request is
/// authorised again. The connection's own watches are few and enforcement rests on them, so they are renewed sooner.
const OWN_LIFETIME: u32 = 30;
const IMPERSONATED_LIFETIME: u32 = 290;

/// An object as text, so that one which cannot be parsed does not hide the others.
pub struct RawObject {
    /// Only its identity and versions.
    pub metadata: ObjectMeta,
    pub json: Box<RawValue>,
}

impl RawObject {
    /// Zero if its server's versions are not numbers.
    pub fn revision(&self) -> u64 {
        self.metadata.resource_version.as_deref().and_then(|text| text.parse().ok()).unwrap_or_default()
    }
}

impl<'de> Deserialize<'de> for RawObject {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        Ok(Self { metadata: read_identity(json.get()).map_err(D::Error::custom)?, json })
    }
}

pub(super) struct OpenWatch {
    /// Each resource version, with its event unless it is a bookmark. A lost connection is an end like any other.
    pub(super) events: BoxStream<'static, kube::Result<(Option<String>, Option<WatchEvent>)>>,
    pub(super) hung_at: Instant,
}

#[derive(Clone)]
pub(super) struct Requests {
    pub(super) client: Client,
    pub(super) target: Arc<Target>,
    pub(super) is_impersonated: bool,
}

impl Requests {
    /// Passes `notify` all objects, or just the one named `only`. Returns the list's resource version.
    pub(super) async fn list(&self, only: Option<&str>, notify: impl Fn(WatchEvent)) -> kube::Result<String> {
        let (field_selector, label_selector) = self.selectors(only);
        let params = ListParams { field_selector, label_selector, ..ListParams::default().limit(self.page_size()) };
        let mut pages = pin!(paginate(params, |params| self.page(params)));
        let mut version = None;
        notify(WatchEvent::ListBegan);
        while let Some((objects, metadata)) = pages.try_next().await? {
            version = metadata.resource_version;
            for object in objects {
                notify(WatchEvent::Listed(object));
                tokio::task::coop::consume_budget().await;
            }
        }
        version.filter(|version| !version.is_empty()).ok_or_else(|| failure("the list has no resource version"))
    }

    async fn page(&self, params: ListParams) -> kube::Result<(Vec<Arc<RawObject>>, ListMeta)> {
        #[derive(Deserialize)]
        struct Page {
            items: Option<Vec<Arc<RawObject>>>,
            metadata: ListMeta,
        }
        let url = self.url();
        let request = if self.target.metadata_only { url.list_metadata(&params) } else { url.list(&params) };
        let text = within(LIST_TIMEOUT, self.client.request_text(request.map_err(kube::Error::BuildRequest)?)).await?;
        let page: Page = serde_json::from_str(&text).map_err(|_| failure("the answer is not a list"))?;
        Ok((page.items.unwrap_or_default(), page.metadata))
    }

    pub(super) async fn open(&self, version: &str) -> kube::Result<OpenWatch> {
        let (field_selector, label_selector) = self.selectors(None);
        let lifetime =
            if self.is_impersonated && !self.target.is_for_verdicts { IMPERSONATED_LIFETIME } else { OWN_LIFETIME };
        let seconds = rand::random_range(lifetime * 2 / 3..=lifetime);
        let params = WatchParams { field_selector, label_selector, ..WatchParams::default().timeout(seconds) };
        let url = self.url();
        let request =
            if self.target.metadata_only { url.watch_metadata(&params, version) } else { url.watch(&params, version) };
        let body =
            within(OPEN_TIMEOUT, self.client.request_stream(request.map_err(kube::Error::BuildRequest)?)).await?;
        let lines = body.lines().take_while(|line| ready(line.is_ok())).filter_map(|line| ready(line.ok()));
        let events = lines.filter(|line| ready(!line.is_empty())).map(|line| read_event(&line)).boxed();
        Ok(OpenWatch { events, hung_at: Instant::now() + Duration::from_secs(seconds.into()) + END_TIMEOUT })
    }

    fn url(&self) -> Request {
        Request::new(DynamicObject::url_path(&self.target.resource, self.target.namespace.as_deref()))
    }

    fn selectors(&self, only: Option<&str>) -> (Option<String>, Option<String>) {
        let escape = |name: &str| name.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
        let fields = only.or(self.target.name.as_deref()).map(|name| format!("metadata.name={}", escape(name)));
        (fields, self.target.labels.map(str::to_owned))
    }

    /// Smaller where objects can be large: a CRD has its schemas, and a tenant decides the size of its own objects.
    fn page_size(&self) -> u32 {
        let Target { resource, namespace, metadata_only, is_for_verdicts, .. } = &*self.target;
        match resource.group.as_str() {
            "apiextensions.k8s.io" => 25,
            _ if namespace.is_some() && !metadata_only => 40,
            _ if *is_for_verdicts => 100,
            "witgate.dev" => 100,
            _ => 250,
        }
    }
}

fn read_event(line: &str) -> kube::Result<(Option<String>, Option<WatchEvent>)> {
    #[derive(Deserialize)]
    struct Line<'a> {
        r#type: &'a str,
        object: &'a RawValue,
    }
    let malformed = |_| failure("the answer is not a watch event");
    let line: Line = serde_json::from_str(line).map_err(malformed)?;
    if line.r#type == "ERROR" {
        return Err(kube::Error::Api(serde_json::from_str::<Status>(line.object.get()).map_err(malformed)?.boxed()));
    }
    let object: Arc<RawObject> = serde_json::from_str(line.object.get()).map_err(malformed)?;
    let version = object.metadata.resource_version.clone().filter(|version| !version.is_empty());
    let event = match line.r#type {
        "ADDED" | "MODIFIED" => Some(WatchEvent::Put(object)),
        "DELETED" => Some(WatchEvent::Deleted(object)),
        _ => None,
    };
    Ok((version, event))
}
