//! A watch that keeps a little of each object, and when that last changed.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use serde_json::Value;
use witgate_cluster::{Account, Key, RawObject, Subscription, Target, WatchError, WatchEvent};
use witgate_semantics::kubernetes::{items, text};

#[derive(Clone, Debug)]
pub(super) struct Stamped<T> {
    pub(super) uid: String,
    pub(super) value: T,
    pub(super) created: SystemTime,
    /// See [`is_active`]. It is no part of the value, since scaling leaves a workload as old as it was.
    pub(super) is_active: bool,
    /// The object got this value between the two times. They are equal if the watch saw it happen.
    pub(super) earliest: SystemTime,
    pub(super) latest: SystemTime,
}

pub(super) struct Stamps<T> {
    state: Arc<Mutex<State<T>>>,
    _subscription: Subscription,
}

struct State<T> {
    objects: BTreeMap<Key, Stamped<T>>,
    /// The objects that the list in progress has not shown yet.
    unlisted: BTreeMap<Key, Stamped<T>>,
    /// None during a list.
    synced: Option<Result<(), WatchError>>,
}

/// What a watch has shown.
pub(super) enum Notice<'a> {
    /// The object is new or gone, has another value, or has ceased to be active.
    Changed(&'a Key),
    /// Something else of the object has changed.
    Touched(&'a Key),
    State,
}

pub(super) fn creation_of(object: &Value) -> Option<SystemTime> {
    text(&object["metadata"]["creationTimestamp"]).parse::<jiff::Timestamp>().ok().map(Into::into)
}

/// Whether a ReplicaSet or a Job would replace a lost Pod, or another workload lacks Pods of its present template.
fn is_active(object: &Value) -> bool {
    let (spec, status) = (&object["spec"], &object["status"]);
    let number = |value: &Value| value.as_i64().unwrap_or(0);
    let is_behind = |updated: &str, wanted: i64| {
        number(&status["observedGeneration"]) < number(&object["metadata"]["generation"])
            || number(&status[updated]) < wanted
    };
    match text(&object["kind"]) {
        "ReplicaSet" => number(&spec["replicas"]) > 0,
        "Job" => !items(&status["conditions"]).any(|condition| {
            matches!(text(&condition["type"]), "Complete" | "Failed") && condition["status"] == "True"
        }),
        "Deployment" | "StatefulSet" => {
            is_behind("updatedReplicas", number(&spec["replicas"]).max(number(&status["replicas"])))
        }
        "DaemonSet" => is_behind("updatedNumberScheduled", number(&status["desiredNumberScheduled"])),
        _ => false,
    }
}

impl<T: Clone + PartialEq + Send + 'static> Stamps<T> {
    /// `project` is given an object with its `apiVersion` and `kind`. Neither it nor `notify` may block.
    pub(super) fn spawn(
        account: &Account,
        target: Target,
        project: fn(&Value) -> T,
        notify: impl Fn(Notice) + Send + Sync + 'static,
    ) -> Self {
        let state = Arc::new(Mutex::new(State { objects: BTreeMap::new(), unlisted: BTreeMap::new(), synced: None }));
        let (shared, resource) = (state.clone(), target.resource.clone());
        let handler = move |event: &WatchEvent| match event {
            WatchEvent::Listed(raw) | WatchEvent::Put(raw) => {
                let now = SystemTime::now();
                let Ok(mut object @ Value::Object(_)) = serde_json::from_str(raw.json.get()) else { return };
                object["apiVersion"] = resource.api_version.as_str().into();
                object["kind"] = resource.kind.as_str().into();
                let (value, created) = (project(&object), creation_of(&object).unwrap_or(now));
                let key = Key::of(&raw.metadata);
                let (is_active, is_listed) = (is_active(&object), matches!(event, WatchEvent::Listed(_)));
                let is_changed = shared.lock().put(raw, (value, is_active), [created, now], is_listed);
                notify(if is_changed { Notice::Changed(&key) } else { Notice::Touched(&key) });
            }
            WatchEvent::Deleted(raw) => {
                let key = Key::of(&raw.metadata);
                shared.lock().objects.remove(&key);
                notify(Notice::Changed(&key));
            }
            WatchEvent::ListBegan => {
                let State { objects, unlisted, synced } = &mut *shared.lock();
                unlisted.append(objects);
                synced.take_if(|synced| synced.is_ok());
            }
            WatchEvent::ListEnded(_) => {
                let gone = std::mem::take(&mut shared.lock().unlisted);
                shared.lock().synced = Some(Ok(()));
                gone.keys().for_each(|key| notify(Notice::Changed(key)));
                notify(Notice::State);
            }
            WatchEvent::Failed(error) => {
                shared.lock().synced = Some(Err(error.clone()));
                notify(Notice::State);
            }
        };
        Self { state, _subscription: Subscription::of_all(account, target, handler) }
    }

    /// None while it is listing.
    pub(super) fn state(&self) -> Option<Result<(), WatchError>> {
        self.state.lock().synced.clone()
    }

    pub(super) fn names(&self) -> Vec<String> {
        self.state.lock().objects.keys().map(|key| key.name.clone()).collect()
    }

    /// Of a cluster-scoped kind.
    pub(super) fn get(&self, name: &str) -> Option<Stamped<T>> {
        let (state, key) = (self.state.lock(), Key { namespace: None, name: name.to_owned() });
        state.objects.get(&key).or_else(|| state.unlisted.get(&key)).cloned()
    }

    /// With their names. A list that has just begun hides none of them.
    pub(super) fn in_namespace(&self, namespace: &str) -> Vec<(String, Stamped<T>)> {
        let (state, first) = (self.state.lock(), Key { namespace: Some(namespace.to_owned()), name: String::new() });
        let found = [&state.objects, &state.unlisted]
            .into_iter()
            .flat_map(|objects| objects.range(&first..).take_while(|(key, _)| key.namespace == first.namespace));
        found.map(|(key, stamped)| (key.name.clone(), stamped.clone())).collect()
    }
}

impl<T: PartialEq> State<T> {
    /// Says whether that is a [`Notice::Changed`].
    fn put(
        &mut self,
        raw: &RawObject,
        (value, is_active): (T, bool),
        [created, now]: [SystemTime; 2],
        is_listed: bool,
    ) -> bool {
        let (key, uid) = (Key::of(&raw.metadata), raw.metadata.uid.clone().unwrap_or_default());
        let known = self.objects.remove(&key).or_else(|| self.unlisted.remove(&key)).filter(|known| known.uid == uid);
        let is_changed = known.as_ref().is_none_or(|known| known.value != value);
        let has_ended = !is_active && known.as_ref().is_some_and(|known| known.is_active);
        let (earliest, latest) = match known {
            Some(known) if !is_changed => (known.earliest, known.latest),
            Some(known) if is_listed => (known.earliest, now),
            Some(_) => (now, now),
            // The time of creation is rounded down to a second.
            None if is_listed && raw.metadata.generation == Some(1) => {
                (created, now.min(created + Duration::from_secs(1)))
            }
            None => (created, now),
        };
        self.objects.insert(key, Stamped { uid, value, created, is_active, earliest, latest });
        is_changed || has_ended
    }
}
