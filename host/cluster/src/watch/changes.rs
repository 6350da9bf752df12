//! A watch as a stream of typed changes.

use std::{collections::HashMap, sync::Arc};

use futures::{Stream, StreamExt, stream};
use kube::{
    Resource,
    api::{ApiResource, ObjectMeta},
};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use super::{Target, WatchEvent, reflector::Subscription, requests::RawObject};
use crate::{Cluster, Key};

#[derive(Clone, Debug)]
pub enum Change<K> {
    /// The object is new or has changed. It comes without `managedFields`.
    Put(K),
    /// The object is new or has changed, but does not fit `K`. The metadata holds only its identity and versions.
    Unreadable {
        metadata: Box<ObjectMeta>,
        cause: String,
    },
    Delete(Key),
    /// Everything that existed when the watch began has been reported. It comes again after each new list.
    Synced,
}

impl<K> Change<K> {
    pub fn map<T>(self, convert: impl FnOnce(K) -> T) -> Change<T> {
        match self {
            Self::Put(object) => Change::Put(convert(object)),
            Self::Unreadable { metadata, cause } => Change::Unreadable { metadata, cause },
            Self::Delete(key) => Change::Delete(key),
            Self::Synced => Change::Synced,
        }
    }
}

impl Cluster {
    /// Every change to the objects of a kind in all namespaces, for ever.
    ///
    /// Failures are logged and retried. After a new list, only what changed meanwhile is reported, deletions included.
    /// One object that cannot be read, such as a tenant's with absurdly deep parameters, never hides the others.
    pub fn watch<K>(&self) -> impl Stream<Item = Change<K>> + Send + use<K>
    where
        K: Resource<DynamicType = ()> + DeserializeOwned + Send + 'static,
    {
        let target = Target { metadata_only: K::metadata_api(), ..Target::new(&ApiResource::erase::<K>(&()), None) };
        let (sender, mut events) = mpsc::unbounded_channel();
        let handler = Arc::new(move |event: &WatchEvent| drop(sender.send(event.clone())));
        let subscription = Subscription::new(self.account(), target, None, handler);
        let mut reported = Reported::default();
        let events = stream::poll_fn(move |context| {
            let _for_as_long_as_the_stream = &subscription;
            events.poll_recv(context)
        });
        events.flat_map(move |event| stream::iter(reported.changes(event)))
    }
}

/// The resource version of each object that has been reported.
#[derive(Default)]
struct Reported {
    versions: HashMap<Key, Option<String>>,
    /// The objects that the list in progress has not shown yet.
    unlisted: HashMap<Key, Option<String>>,
}

impl Reported {
    fn changes<K: Resource + DeserializeOwned>(&mut self, event: WatchEvent) -> Vec<Change<K>> {
        match event {
            WatchEvent::ListBegan => {
                self.unlisted.extend(self.versions.drain());
                Vec::new()
            }
            WatchEvent::Listed(object) | WatchEvent::Put(object) => {
                let key = Key::of(&object.metadata);
                let version = &object.metadata.resource_version;
                let is_unchanged = self.unlisted.remove(&key).as_ref() == Some(version);
                self.versions.insert(key, version.clone());
                if is_unchanged { Vec::new() } else { vec![read(&object)] }
            }
            WatchEvent::Deleted(gone) => {
                let key = Key::of(&gone.metadata);
                self.versions.remove(&key);
                vec![Change::Delete(key)]
            }
            WatchEvent::ListEnded(_) => {
                std::mem::take(&mut self.unlisted).into_keys().map(Change::Delete).chain([Change::Synced]).collect()
            }
            WatchEvent::Failed(_) => Vec::new(),
        }
    }
}

fn read<K: Resource + DeserializeOwned>(object: &RawObject) -> Change<K> {
    match serde_json::from_str::<K>(object.json.get()) {
        Ok(mut typed) => {
            typed.meta_mut().managed_fields = None;
            Change::Put(typed)
        }
        Err(error) => Change::Unreadable { metadata: Box::new(object.metadata.clone()), cause: error.to_string() },
    }
}

#[cfg(test)]
mod tests {
    use kube::api::DynamicObject;

    use super::*;

    fn object(name: &str, version: &str, spec: &str) -> Arc<RawObject> {
        let json = format!(r#"{{"metadata":{{"name":"{name}","resourceVersion":"{version}"}},"spec":{spec}}}"#);
        serde_json::from_str(&json).unwrap()
    }

    fn list(reported: &mut Reported, objects: Vec<Arc<RawObject>>) -> Vec<String> {
        let events = [WatchEvent::ListBegan].into_iter().chain(objects.into_iter().map(WatchEvent::Listed));
        let show = |change: Change<DynamicObject>| match change {
            Change::Put(object) => format!("put {}", object.metadata.name.unwrap()),
            Change::Unreadable { metadata, .. } => format!("unreadable {}", metadata.name.unwrap()),
            Change::Delete(key) => format!("delete {}", key.name),
            Change::Synced => "synced".to_owned(),
        };
        events.chain([WatchEvent::ListEnded(0)]).flat_map(|event| reported.changes(event)).map(show).collect()
    }

    #[test]
    fn a_new_list_reports_only_what_changed_meanwhile() {
        let mut reported = Reported::default();
        let first = vec![object("same", "1", "1"), object("edited", "2", "1"), object("gone", "3", "1")];
        assert_eq!(list(&mut reported, first), ["put same", "put edited", "put gone", "synced"]);
        let second = vec![object("same", "1", "1"), object("edited", "4", "1")];
        assert_eq!(list(&mut reported, second), ["put edited", "delete gone", "synced"]);
    }

    #[test]
    fn an_object_nested_too_deeply_hides_no_other() {
        let deep = object("deep", "1", &("[".repeat(5000) + &"]".repeat(5000)));
        let changes = list(&mut Reported::default(), vec![deep, object("flat", "2", "1")]);
        assert_eq!(changes, ["unreadable deep", "put flat", "synced"]);
    }
}
