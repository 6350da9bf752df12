//! The list and watch requests for one target. Objects stay JSON text, and no error quotes one.

use std::{sync::Arc, time::Duration};

use futures::{AsyncBufReadExt, StreamExt, future::ready, stream::BoxStream};
use kube::{
    Client, Resource,
    api::{DynamicObject, ListMeta, ListParams, ObjectMeta, WatchParams},
    core::{Request, Status},
};
use serde::{Deserialize, Deserializer, de::Error as _};
use serde_json::value::RawValue;
use tokio::time::{Instant, timeout};

use super::{Event, Target};
use crate::read_identity;

/// Longer than the API server works on a page.
const LIST_PATIENCE: Duration = Duration::from_secs(70);
const OPEN_PATIENCE: Duration = Duration::from_secs(10);
/// How long after its agreed end a watch counts as hung.
const END_PATIENCE: Duration = Duration::from_secs(5);

/// An object as text, so that one which cannot be parsed does not hide the others.
pub(super) struct Object {
    /// Only its identity and versions.
    pub(super) metadata: ObjectMeta,
    pub(super) json: Box<RawValue>,
}

impl Object {
    /// Zero if its server's versions are not numbers.
    pub(super) fn revision(&self) -> u64 {
        self.metadata.resource_version.as_deref().and_then(|text| text.parse().ok()).unwrap_or_default()
    }
}

impl<'de> Deserialize<'de> for Object {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        Ok(Self { metadata: read_identity(json.get()).map_err(D::Error::custom)?, json })
    }
}

/// An open watch.
pub(super) struct Stream {
    /// Each resource version, with its event unless it is a bookmark. A lost connection is an end like any other.
    pub(super) events: BoxStream<'static, kube::Result<(Option<String>, Option<Event>)>>,
    pub(super) hung_at: Instant,
}

#[derive(Clone)]
pub(super) struct Requests {
    pub(super) client: Client,
    pub(super) target: Arc<Target>,
    /// In seconds. Only its end shows that a quiet watch is alive, and only a new one is authorised again.
    pub(super) lifetime: u32,
}

impl Requests {
    /// Gives `take` the objects a page at a time, or just the one named `only`. Returns the list's resource version.
    pub(super) async fn list(&self, only: Option<&str>, take: impl Fn(Event)) -> kube::Result<String> {
        #[derive(Deserialize)]
        struct Page {
            items: Option<Vec<Arc<Object>>>,
            metadata: ListMeta,
        }
        let (field_selector, label_selector) = self.selectors(only);
        let mut params = ListParams { field_selector, label_selector, ..ListParams::default().limit(self.page_size()) };
        take(Event::ListBegan);
        loop {
            let url = self.url();
            let request = if self.target.metadata_only { url.list_metadata(&params) } else { url.list(&params) };
            let answer = self.client.request_text(request.map_err(kube::Error::BuildRequest)?);
            let text = timeout(LIST_PATIENCE, answer).await.map_err(|_| no_answer(LIST_PATIENCE))??;
            let Page { items, metadata } =
                serde_json::from_str(&text).map_err(|_| failure("the answer is not a list"))?;
            drop(text);
            for object in items.into_iter().flatten() {
                take(Event::Listed(object));
                tokio::task::coop::consume_budget().await;
            }
            params.continue_token = metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                let version = metadata.resource_version.filter(|version| !version.is_empty());
                return version.ok_or_else(|| failure("the list has no resource version"));
            }
        }
    }

    pub(super) async fn open(&self, version: &str) -> kube::Result<Stream> {
        let (field_selector, label_selector) = self.selectors(None);
        let seconds = rand::random_range(self.lifetime * 2 / 3..=self.lifetime);
        let params = WatchParams { field_selector, label_selector, ..WatchParams::default().timeout(seconds) };
        let url = self.url();
        let request =
            if self.target.metadata_only { url.watch_metadata(&params, version) } else { url.watch(&params, version) };
        let answer = self.client.request_stream(request.map_err(kube::Error::BuildRequest)?);
        let body = timeout(OPEN_PATIENCE, answer).await.map_err(|_| no_answer(OPEN_PATIENCE))??;
        let lines = body.lines().take_while(|line| ready(line.is_ok())).filter_map(|line| ready(line.ok()));
        let events = lines.filter(|line| ready(!line.is_empty())).map(|line| read_event(&line)).boxed();
        Ok(Stream { events, hung_at: Instant::now() + Duration::from_secs(seconds.into()) + END_PATIENCE })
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
        let Target { resource, namespace, metadata_only, .. } = &*self.target;
        match resource.group.as_str() {
            "apiextensions.k8s.io" => 25,
            _ if namespace.is_some() && !metadata_only => 40,
            "witgate.dev" => 100,
            _ => 250,
        }
    }
}

fn read_event(line: &str) -> kube::Result<(Option<String>, Option<Event>)> {
    #[derive(Deserialize)]
    struct Line<'a> {
        r#type: &'a str,
        object: &'a RawValue,
    }
    let garbled = |_| failure("the answer is not a watch event");
    let line: Line = serde_json::from_str(line).map_err(garbled)?;
    if line.r#type == "ERROR" {
        return Err(kube::Error::Api(serde_json::from_str::<Status>(line.object.get()).map_err(garbled)?.boxed()));
    }
    let object: Arc<Object> = serde_json::from_str(line.object.get()).map_err(garbled)?;
    let version = object.metadata.resource_version.clone().filter(|version| !version.is_empty());
    let event = match line.r#type {
        "ADDED" | "MODIFIED" => Some(Event::Put(object)),
        "DELETED" => Some(Event::Deleted(object)),
        _ => None,
    };
    Ok((version, event))
}

fn no_answer(patience: Duration) -> kube::Error {
    failure(&format!("no answer within {patience:?}"))
}

pub(super) fn failure(cause: &str) -> kube::Error {
    kube::Error::Service(cause.into())
}
