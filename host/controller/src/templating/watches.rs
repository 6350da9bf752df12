//! The watches of templates' subjects, shared among all who read the same objects under the same identity.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;
use serde_json::{Value, json};
use witgate_cluster::{Account, Notice, ObjectKey, Target, Watch, Watches};

/// In bytes. A larger subject is read when it is needed, so that its size costs no lasting memory.
const LARGEST_KEPT: usize = 16 << 10;

/// The name of the one object that is listened to. None stands for any.
type Scope = Option<String>;
/// Gets the object that changed, or `None` when any may have.
type Listener = Arc<dyn Fn(Option<&ObjectKey>) + Send + Sync>;
type Listeners = Mutex<HashMap<Scope, HashMap<u64, Listener>>>;

pub(crate) struct SharedWatch {
    /// Each object as JSON. A large one, and any in a watch of metadata alone, is just its version.
    pub(crate) watch: Watch<Arc<str>>,
    listeners: Arc<Listeners>,
    next: AtomicU64,
}

/// Keeps its watch running, and its listener informed, until it is dropped.
pub(crate) struct Subscription {
    shared: Arc<SharedWatch>,
    scope: Scope,
    number: u64,
}

impl SharedWatch {
    pub(crate) fn open(watches: &Watches<Self>, account: &Account, target: Target) -> Arc<Self> {
        watches.share(account, target, |target| {
            let listeners = Arc::<Listeners>::default();
            let kept = target.clone();
            let informed = listeners.clone();
            let notify = move |notice: Notice<_>| inform(&informed, notice);
            let watch = Watch::spawn(account, target, move |json| keep(&kept, json), notify);
            Self { watch, listeners, next: AtomicU64::default() }
        })
    }

    pub(crate) fn subscribe(
        self: Arc<Self>,
        name: Option<&str>,
        listener: impl Fn(Option<&ObjectKey>) + Send + Sync + 'static,
    ) -> Subscription {
        let scope = name.map(str::to_owned);
        let number = self.next.fetch_add(1, Ordering::Relaxed);
        self.listeners.lock().entry(scope.clone()).or_default().insert(number, Arc::new(listener));
        Subscription { shared: self, scope, number }
    }
}

fn keep(target: &Target, json: &str) -> Arc<str> {
    let Ok(object) = json.parse::<Value>() else { return "".into() };
    let version = object["metadata"]["resourceVersion"].as_str().unwrap_or_default().into();
    let whole = (!target.metadata_only).then(|| as_subject(object, &target.resource).to_string());
    whole.filter(|whole| whole.len() <= LARGEST_KEPT).map_or(version, Into::into)
}

/// An object as a template sees it, whether it came from a list, a watch or a read.
pub(crate) fn as_subject(mut object: Value, resource: &kube::api::ApiResource) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.insert("apiVersion".to_owned(), json!(resource.api_version));
        fields.insert("kind".to_owned(), json!(resource.kind));
        if let Some(Value::Object(metadata)) = fields.get_mut("metadata") {
            metadata.remove("managedFields");
        }
    }
    object
}

fn inform(listeners: &Listeners, notice: Notice<Arc<str>>) {
    let all = listeners.lock();
    let (key, groups): (_, Vec<_>) = match notice {
        Notice::State => (None, all.values().collect()),
        Notice::Object(key, _) => {
            (Some(key), [None, Some(key.name.clone())].iter().filter_map(|scope| all.get(scope)).collect())
        }
    };
    let concerned: Vec<_> = groups.into_iter().flat_map(HashMap::values).cloned().collect();
    drop(all);
    concerned.iter().for_each(|listener| listener(key));
}

impl Subscription {
    pub(crate) fn watch(&self) -> &Watch<Arc<str>> {
        &self.shared.watch
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut listeners = self.shared.listeners.lock();
        let group = listeners.get_mut(&self.scope);
        let listener = group.map(|group| (group.remove(&self.number), group.is_empty()));
        if let Some((_, true)) = listener {
            listeners.remove(&self.scope);
        }
    }
}
