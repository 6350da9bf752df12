use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ApiResource;
use serde_json::{Value, json};
use witgate_api::model::Owner;
use witgate_limits::{Bytes, Limits};

use super::*;
use crate::MemoryPool;

fn object(name: &str, version: u64, labels: Value, data: &str) -> Arc<RawObject> {
    let metadata = json!({"namespace": "a", "name": name, "resourceVersion": version.to_string(), "labels": labels});
    serde_json::from_str(&json!({"metadata": metadata, "data": {"text": data}}).to_string()).unwrap()
}

fn list(store: &mut Store, objects: &[Arc<RawObject>]) -> Vec<u64> {
    store.apply(&WatchEvent::ListBegan);
    for object in objects {
        assert!(store.apply(&WatchEvent::Listed(object.clone())).0.is_empty());
    }
    told(store, WatchEvent::ListEnded(0))
}

fn told(store: &mut Store, event: WatchEvent) -> Vec<u64> {
    BTreeSet::from_iter(store.apply(&event).0.into_keys()).into_iter().collect()
}

fn store(share: usize, objects: &[Arc<RawObject>]) -> Store {
    let limits = Limits { lookup_cache: Bytes(share), ..Limits::default() };
    let memory = || MemoryPool::new(&limits).open(&Owner::Tenant("a".to_owned()));
    let mut store = Store::new(Target::new(&ApiResource::erase::<ConfigMap>(&()), None), memory(), memory());
    list(&mut store, objects);
    store
}

fn named(name: &str) -> Lookup {
    Lookup::new("v1", "ConfigMap", Some("a"), Some(name))
}

fn selecting(selector: &str) -> Lookup {
    Lookup { label_selector: Some(selector.to_owned()), ..Lookup::new("v1", "ConfigMap", None, None) }
}

fn count(store: &mut Store, lookup: &Lookup) -> Option<usize> {
    store.answer(lookup, usize::MAX).map(|found| found.len())
}

fn fetch(store: &mut Store, lookup: &Lookup, names: &[&str]) {
    store.unchanged_since(lookup);
    let paths = names.iter().map(|name| path_of(Some("a"), name)).collect();
    store.save(lookup, Instant::now(), &Fetched { found: names.iter().copied().collect(), paths });
}

#[test]
fn a_change_reaches_only_the_lookups_that_it_enters_leaves_or_is_in() {
    let mut store = store(1 << 20, &[object("x", 1, json!({"tier": "web"}), "")]);
    for (number, lookup) in [named("x"), named("y"), selecting("tier=web"), selecting("tier=db")].iter().enumerate() {
        store.listen(lookup, number as u64, Arc::new(|_| {}));
    }
    assert!(told(&mut store, WatchEvent::Put(object("z", 2, json!({}), ""))).is_empty());
    assert_eq!(told(&mut store, WatchEvent::Put(object("x", 3, json!({"tier": "db"}), ""))), [0, 2, 3]);
    assert_eq!(
        (count(&mut store, &selecting("tier=web")), count(&mut store, &selecting("tier=db"))),
        (Some(0), Some(1))
    );
    assert_eq!(told(&mut store, WatchEvent::Deleted(object("x", 4, json!({"tier": "db"}), ""))), [0, 3]);
    assert_eq!(count(&mut store, &selecting("tier=db")), Some(0));
}

#[test]
fn a_new_list_reaches_only_the_lookups_whose_objects_changed_meanwhile() {
    let [same, edited, gone] = ["same", "edited", "gone"].map(|name| object(name, 1, json!({}), ""));
    let mut store = store(1 << 20, &[same.clone(), edited, gone]);
    for (number, name) in ["same", "edited", "gone"].into_iter().enumerate() {
        store.listen(&named(name), number as u64, Arc::new(|_| {}));
    }
    assert_eq!(list(&mut store, &[same, object("edited", 2, json!({}), "")]), [1, 2]);
    assert_eq!(count(&mut store, &named("gone")), Some(0));
}

#[test]
fn a_large_object_is_fetched_once_and_kept_until_it_changes() {
    let large = |version| object("x", version, json!({}), &"x".repeat(LARGEST_OBJECT));
    let mut store = store(1 << 20, &[large(1)]);
    assert_eq!(count(&mut store, &named("x")), None);
    fetch(&mut store, &named("x"), &["x"]);
    assert_eq!(count(&mut store, &named("x")), Some(1));
    store.apply(&WatchEvent::Put(large(2)));
    assert_eq!(count(&mut store, &named("x")), None);
}

#[test]
fn an_answer_that_a_change_has_overtaken_is_not_kept() {
    let large = |version| object("x", version, json!({}), &"x".repeat(LARGEST_OBJECT));
    let mut store = store(1 << 20, &[large(1)]);
    let began = store.unchanged_since(&named("x"));
    store.apply(&WatchEvent::Put(large(2)));
    store.save(&named("x"), began, &Fetched { found: Found::from_iter(["old"]), paths: Arc::default() });
    assert_eq!(count(&mut store, &named("x")), None);
}

#[test]
fn objects_past_the_memory_limit_or_with_huge_labels_still_reach_only_the_lookups_that_they_affect() {
    let huge: Value = (0..1000).map(|number| (format!("label-{number}"), "x")).collect();
    let many: Vec<_> = (0..1000).map(|number| object(&number.to_string(), 1, json!({}), "")).collect();
    for (objects, labels) in [(vec![object("0", 1, huge.clone(), "")], huge), (many, json!({}))] {
        let (mut store, lookup) = (store(64 << 10, &objects), selecting("tier=web"));
        store.listen(&lookup, 0, Arc::new(|_| {}));
        assert_eq!(count(&mut store, &lookup), None);
        fetch(&mut store, &lookup, &["found"]);
        assert!(told(&mut store, WatchEvent::Put(object("0", 2, labels, ""))).is_empty());
        assert_eq!(count(&mut store, &lookup), Some(1));
        assert_eq!(told(&mut store, WatchEvent::Deleted(object("found", 3, json!({"tier": "web"}), ""))), [0]);
    }
}

#[test]
fn a_watch_that_the_api_server_contradicts_is_not_trusted_until_it_delivers_again() {
    let mut store = store(1 << 20, &[]);
    fetch(&mut store, &named("y"), &[]);
    assert!(store.is_trusted());
    fetch(&mut store, &named("x"), &["x"]);
    assert!(!store.is_trusted());
    store.apply(&WatchEvent::Put(object("x", 1, json!({}), "")));
    assert!(store.is_trusted());
}

#[test]
fn a_listener_hears_of_a_deletion_that_the_api_server_has_shown_to_another_first() {
    let mut store = store(1 << 20, &[object("x", 1, json!({}), "")]);
    store.listen(&named("x"), 0, Arc::new(|_| {}));
    assert_eq!(count(&mut store, &named("x")), Some(1));
    fetch(&mut store, &named("x"), &[]);
    assert_eq!(told(&mut store, WatchEvent::Deleted(object("x", 2, json!({}), ""))), [0]);
}

#[test]
fn a_selector_that_the_api_server_would_refuse_is_left_to_it() {
    assert_eq!(count(&mut store(1 << 20, &[]), &selecting("tier=a/b")), None);
}
