use std::{borrow::Cow, collections::HashMap, fmt::Debug};

use futures::{Stream, StreamExt, stream};
use kube::{
    Api, Client, Resource,
    api::ObjectMeta,
    runtime::{WatchStreamExt, watcher},
};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::value::RawValue;

/// Names an object among those of its kind.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub namespace: Option<String>,
    pub name: String,
}

impl Key {
    pub fn of(metadata: &ObjectMeta) -> Self {
        Self { namespace: metadata.namespace.clone(), name: metadata.name.clone().unwrap_or_default() }
    }
}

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

/// Every change to the objects of a kind in all namespaces, for ever.
///
/// Failures are logged and retried. After a new list, only what changed meanwhile is reported, deletions included. One
/// object that cannot be read, such as a tenant's with absurdly deep parameters, never hides the others.
pub fn watch<K>(client: Client, config: watcher::Config) -> impl Stream<Item = Change<K>> + Send + use<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let mut known = Known::default();
    watcher(Api::<Tolerant<K>>::all(client), config).default_backoff().flat_map(move |event| {
        let failed = |error| match error {
            // A healthy API server says this when its history has moved on, and a new list follows.
            watcher::Error::WatchError(status) if status.code == 410 => {
                tracing::debug!(kind = %K::kind(&()), "the watch expired");
            }
            error => tracing::warn!(kind = %K::kind(&()), %error, "the watch failed, and will be retried"),
        };
        stream::iter(event.map(|event| known.changes(event)).map_err(failed).unwrap_or_default())
    })
}

/// What is worth keeping of an object's metadata. A tenant may fill the rest with a megabyte.
pub fn identity(metadata: ObjectMeta) -> ObjectMeta {
    let ObjectMeta { name, namespace, uid, generation, resource_version, .. } = metadata;
    ObjectMeta { name, namespace, uid, generation, resource_version, ..ObjectMeta::default() }
}

/// The [`identity`] of an object's JSON, however deep the rest of it is nested.
pub fn read_identity(json: &str) -> serde_json::Result<ObjectMeta> {
    #[derive(Deserialize)]
    struct Head {
        metadata: Identity,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Identity {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        generation: Option<i64>,
        resource_version: Option<String>,
    }

    let Identity { name, namespace, uid, generation, resource_version } = serde_json::from_str::<Head>(json)?.metadata;
    Ok(ObjectMeta { name, namespace, uid, generation, resource_version, ..ObjectMeta::default() })
}

/// The resource version of each object that has been reported.
#[derive(Default)]
struct Known {
    versions: HashMap<Key, Option<String>>,
    /// Those that the list under way has not shown yet.
    unlisted: HashMap<Key, Option<String>>,
}

impl Known {
    fn changes<K>(&mut self, event: watcher::Event<Tolerant<K>>) -> Vec<Change<K>> {
        match event {
            watcher::Event::Init => {
                self.unlisted.extend(self.versions.drain());
                Vec::new()
            }
            watcher::Event::Apply(Tolerant { metadata, object })
            | watcher::Event::InitApply(Tolerant { metadata, object }) => {
                let key = Key::of(&metadata);
                let unchanged = self.unlisted.remove(&key).as_ref() == Some(&metadata.resource_version);
                self.versions.insert(key, metadata.resource_version.clone());
                match object {
                    _ if unchanged => Vec::new(),
                    Ok(object) => vec![Change::Put(object)],
                    Err(cause) => vec![Change::Unreadable { metadata: Box::new(metadata), cause }],
                }
            }
            watcher::Event::Delete(gone) => {
                let key = Key::of(&gone.metadata);
                self.versions.remove(&key);
                vec![Change::Delete(key)]
            }
            watcher::Event::InitDone => {
                std::mem::take(&mut self.unlisted).into_keys().map(Change::Delete).chain([Change::Synced]).collect()
            }
        }
    }
}

/// Unlike kube's own guard, this also survives nesting beyond the JSON parser's limit.
#[derive(Clone, Debug)]
struct Tolerant<K> {
    metadata: ObjectMeta,
    object: Result<K, String>,
}

impl<'de, K: Resource + DeserializeOwned> Deserialize<'de> for Tolerant<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        let metadata = read_identity(raw.get()).map_err(serde::de::Error::custom)?;
        let mut object = serde_json::from_str::<K>(raw.get()).map_err(|error| error.to_string());
        if let Ok(object) = &mut object {
            object.meta_mut().managed_fields = None;
        }
        Ok(Self { metadata, object })
    }
}

impl<K: Resource<DynamicType = ()>> Resource for Tolerant<K> {
    type DynamicType = ();
    type Scope = K::Scope;

    fn kind((): &()) -> Cow<'_, str> {
        K::kind(&())
    }

    fn group((): &()) -> Cow<'_, str> {
        K::group(&())
    }

    fn version((): &()) -> Cow<'_, str> {
        K::version(&())
    }

    fn plural((): &()) -> Cow<'_, str> {
        K::plural(&())
    }

    fn metadata_api() -> bool {
        K::metadata_api()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;
    use kube::api::{DynamicObject, ObjectList, WatchEvent};
    use watcher::Event::{Init, InitApply, InitDone};

    use super::*;

    fn config_map(name: &str, version: &str) -> Tolerant<ConfigMap> {
        serde_json::from_str(&format!(r#"{{"metadata":{{"name":"{name}","resourceVersion":"{version}"}}}}"#)).unwrap()
    }

    #[test]
    fn a_new_list_reports_only_what_changed_meanwhile() {
        let mut known = Known::default();
        let mut list = |objects: Vec<Tolerant<ConfigMap>>| -> Vec<String> {
            let events = [Init].into_iter().chain(objects.into_iter().map(InitApply)).chain([InitDone]);
            let show = |change: Change<ConfigMap>| match change {
                Change::Put(object) => format!("put {}", object.metadata.name.unwrap()),
                Change::Delete(key) => format!("delete {}", key.name),
                other => format!("{other:?}"),
            };
            events.flat_map(|event| known.changes(event)).map(show).collect()
        };
        let first = list(vec![config_map("same", "1"), config_map("edited", "2"), config_map("gone", "3")]);
        assert_eq!(first, ["put same", "put edited", "put gone", "Synced"]);
        assert_eq!(
            list(vec![config_map("same", "1"), config_map("edited", "4")]),
            ["put edited", "delete gone", "Synced"]
        );
    }

    #[test]
    fn an_object_nested_too_deeply_spoils_neither_a_list_nor_an_event() {
        let deep = format!(r#"{{"metadata":{{"name":"deep"}},"spec":{}{}}}"#, "[".repeat(5000), "]".repeat(5000));
        let list =
            format!(r#"{{"apiVersion":"v1","items":[{deep},{{"metadata":{{}}}}],"kind":"List","metadata":{{}}}}"#);
        let list: ObjectList<Tolerant<DynamicObject>> = serde_json::from_str(&list).unwrap();
        assert!(list.items[0].object.as_ref().unwrap_err().contains("recursion limit"));
        assert!(list.items[1].object.is_ok());

        let event = serde_json::from_str(&format!(r#"{{"type":"ADDED","object":{deep}}}"#)).unwrap();
        let WatchEvent::<Tolerant<DynamicObject>>::Added(added) = event else { panic!("not an addition") };
        assert_eq!(added.metadata.name.as_deref(), Some("deep"));
    }
}
