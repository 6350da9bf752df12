//! What one watch has shown, the answers that follow from it, and which of them a change affects. It does no I/O.
//!
//! It keeps each object's name and labels, and the object itself if that is small and there is room. A lookup that
//! needs anything else is made once, and its answer is then kept until the watch shows a change that affects it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use serde::Deserialize;
use witgate_cluster::{ObjectKey, RawObject, Target, WatchEvent};
use witgate_evaluate::{Found, Lookup};
use witgate_semantics::{
    index::{Labels, ObjectIndex, path_of},
    selector::{self, Selector},
};

use crate::{
    fetch::{Fetched, as_in_file},
    memory::MemoryUse,
    writes::Write,
};

/// In bytes. A larger object is kept only in the answers that hold it.
const LARGEST_OBJECT: usize = 16 << 10;
const LARGEST_LABELS: usize = 16 << 10;
/// What an object or a query costs besides its text.
const OVERHEAD: usize = 200;
/// An answer that nobody has read or listens to for this long is dropped.
const IDLE_ANSWER: Duration = Duration::from_secs(60);

/// Gets the object that changed, or None when any may have.
pub(crate) type Listener = Arc<dyn Fn(Option<&ObjectKey>) + Send + Sync>;
/// A namespace and a name. Either one left out stands for any.
pub(crate) type Scope = (Option<String>, Option<String>);

pub(crate) struct Store {
    target: Target,
    objects: ObjectIndex<Stored>,
    /// The paths of the objects whose labels are too large to keep.
    unlabelled: BTreeSet<String>,
    /// Whether the names of all objects fit. If not, `objects` is empty.
    is_complete: bool,
    /// Whether the watch has listed everything, and has not broken since.
    is_current: bool,
    /// Whether the API server has shown a change that the watch has yet to deliver.
    is_behind: bool,
    lists: u32,
    /// By scope, and then by the text of the selector.
    queries: HashMap<Scope, HashMap<Option<String>, Query>>,
    /// Those to tell once the list in progress has ended.
    deferred: HashMap<u64, Listener>,
    /// Names have a pool of their own, so that objects never crowd them out.
    of_names: MemoryUse,
    of_objects: MemoryUse,
}

struct Stored {
    version: u64,
    /// The last list that showed it.
    listed: u32,
    json: Option<Arc<str>>,
}

/// A lookup whose answer is kept, or is listened to.
struct Query {
    /// None if only the API server can judge it.
    selector: Option<Selector>,
    answer: Option<Found>,
    /// When the API server last answered, and the paths in all its answers since the last change. Listeners may hold
    /// any of those answers.
    fetched: Option<(Instant, BTreeSet<String>)>,
    /// The answer's part of `of_objects`.
    bytes: usize,
    /// No change since then has affected it.
    unchanged_since: Instant,
    used: Instant,
    listeners: HashMap<u64, Listener>,
}

fn scope_of(lookup: &Lookup) -> Scope {
    (lookup.namespace.clone(), lookup.name.clone())
}

fn selector_of(lookup: &Lookup) -> Option<Selector> {
    selector::parse(lookup.label_selector.as_deref().unwrap_or_default()).ok().filter(Selector::is_valid)
}

fn labels_of(object: &RawObject) -> Option<Labels> {
    #[derive(Deserialize)]
    struct Head {
        metadata: Metadata,
    }
    #[derive(Deserialize)]
    struct Metadata {
        labels: Option<BTreeMap<String, String>>,
    }
    let head: Head = serde_json::from_str(object.json.get()).ok()?;
    Some(Labels::from(&head.metadata.labels.unwrap_or_default()))
}

/// An object's labels before or after a change.
enum Side {
    Absent,
    Labelled(Labels),
    Unknown,
}

impl Query {
    fn is_affected(&self, path: &str, before: &Side, after: &Side) -> bool {
        let Some(selector) = &self.selector else { return true };
        let may_match = |side: &Side| match side {
            Side::Absent => false,
            Side::Labelled(labels) => selector.matches(|key| labels.get(key)),
            Side::Unknown => true,
        };
        let was_found = match (&self.fetched, before) {
            (Some((_, paths)), _) if paths.contains(path) => true,
            (Some(_), Side::Unknown) => false,
            _ => may_match(before),
        };
        was_found || may_match(after)
    }

    fn forget_answer(&mut self, memory: &mut MemoryUse) {
        self.answer = None;
        memory.give_back(std::mem::take(&mut self.bytes));
    }

    fn outdate(&mut self, memory: &mut MemoryUse, to_tell: &mut HashMap<u64, Listener>) {
        self.forget_answer(memory);
        self.fetched = None;
        self.unchanged_since = Instant::now();
        to_tell.extend(self.listeners.iter().map(|(number, listener)| (*number, listener.clone())));
    }
}

impl Store {
    pub(crate) fn new(target: Target, of_names: MemoryUse, of_objects: MemoryUse) -> Self {
        let (objects, unlabelled, queries, deferred) = Default::default();
        let (is_complete, is_current, is_behind) = (true, false, false);
        Self {
            target,
            objects,
            unlabelled,
            is_complete,
            is_current,
            is_behind,
            lists: 0,
            queries,
            deferred,
            of_names,
            of_objects,
        }
    }

    /// Gives the listeners to tell, and the object that changed.
    pub(crate) fn apply(&mut self, event: &WatchEvent) -> (HashMap<u64, Listener>, Option<ObjectKey>) {
        self.is_behind = false;
        let mut changed = None;
        match event {
            WatchEvent::ListBegan => self.begin_list(),
            WatchEvent::Listed(object) => self.put(object),
            WatchEvent::ListEnded(_) => self.end_list(),
            WatchEvent::Put(object) | WatchEvent::Deleted(object) => {
                let (namespace, name) = (object.metadata.namespace.as_deref(), object.metadata.name.as_deref());
                let name = name.unwrap_or_default();
                changed = Some(ObjectKey::new(&self.target.resource, namespace, name));
                match event {
                    WatchEvent::Put(_) => self.put(object),
                    _ => self.delete(&path_of(namespace, name)),
                }
            }
            WatchEvent::Failed(error) => {
                self.is_current = false;
                // After an outage the next list tells what has changed. After a refusal there may never be one.
                if error.refusal.is_some() {
                    self.outdate_all(|_| true);
                    return (std::mem::take(&mut self.deferred), None);
                }
            }
        }
        (if self.is_current { std::mem::take(&mut self.deferred) } else { HashMap::new() }, changed)
    }

    fn begin_list(&mut self) {
        self.is_current = false;
        self.lists = self.lists.wrapping_add(1);
        // A list does not show what came and went during a break, which the API server's answers may hold.
        let was_complete = std::mem::replace(&mut self.is_complete, true);
        self.outdate_all(|query| query.fetched.is_some() || !was_complete);
    }

    fn end_list(&mut self) {
        let unlisted = self.objects.iter().filter(|(_, stored)| stored.listed != self.lists);
        for path in unlisted.map(|(path, _)| path.to_owned()).collect::<Vec<_>>() {
            self.delete(&path);
        }
        self.is_current = true;
    }

    fn outdate_all(&mut self, is_outdated: impl Fn(&Query) -> bool) {
        for query in self.queries.values_mut().flat_map(HashMap::values_mut).filter(|query| is_outdated(query)) {
            query.outdate(&mut self.of_objects, &mut self.deferred);
        }
    }

    fn put(&mut self, object: &RawObject) {
        let path = path_of(object.metadata.namespace.as_deref(), object.metadata.name.as_deref().unwrap_or_default());
        let (version, labels) = (object.revision(), labels_of(object));
        let is_new = version == 0 || self.objects.get(&path).is_none_or(|(_, stored)| stored.version != version);
        let before = self.remove(&path);
        if is_new {
            self.notice(&path, &before, &labels.clone().map_or(Side::Unknown, Side::Labelled));
        }
        if !self.is_complete {
            return;
        }
        let labels = labels.filter(|labels| labels.weight() <= LARGEST_LABELS);
        if !self.of_names.take(OVERHEAD + path.len() + labels.as_ref().map_or(0, Labels::weight)) {
            for path in self.objects.iter().map(|(path, _)| path.to_owned()).collect::<Vec<_>>() {
                self.remove(&path);
            }
            self.is_complete = false;
            self.outdate_all(|_| true);
            return;
        }
        if labels.is_none() {
            self.unlabelled.insert(path.clone());
        }
        let json = (!self.target.metadata_only).then(|| as_in_file(&object.json, &self.target.resource).ok()).flatten();
        let json = json.filter(|json| json.len() <= LARGEST_OBJECT && self.of_objects.take(json.len()));
        let stored = Stored { version, listed: self.lists, json: json.map(Arc::from) };
        self.objects.insert(&path, labels.unwrap_or_default(), stored);
    }

    fn delete(&mut self, path: &str) {
        let before = self.remove(path);
        self.notice(path, &before, &Side::Absent);
    }

    fn remove(&mut self, path: &str) -> Side {
        let Some((labels, stored)) = self.objects.remove(path) else {
            return if self.is_complete { Side::Absent } else { Side::Unknown };
        };
        self.of_names.give_back(OVERHEAD + path.len() + labels.weight());
        self.of_objects.give_back(stored.json.map_or(0, |json| json.len()));
        if self.unlabelled.remove(path) { Side::Unknown } else { Side::Labelled(labels) }
    }

    fn notice(&mut self, path: &str, before: &Side, after: &Side) {
        let (namespace, name) = path.split_once('/').unwrap_or_default();
        let namespace = Some(namespace.to_owned()).filter(|namespace| !namespace.is_empty());
        let in_namespace = namespace.is_some().then(|| (namespace.clone(), None));
        for scope in [(None, None), (namespace, Some(name.to_owned()))].into_iter().chain(in_namespace) {
            for query in self.queries.get_mut(&scope).into_iter().flat_map(HashMap::values_mut) {
                if query.is_affected(path, before, after) {
                    query.outdate(&mut self.of_objects, &mut self.deferred);
                }
            }
        }
    }

    fn query(&mut self, lookup: &Lookup) -> &mut Query {
        let of_scope = self.queries.entry(scope_of(lookup)).or_default();
        of_scope.entry(lookup.label_selector.clone()).or_insert_with(|| Query {
            selector: selector_of(lookup),
            answer: None,
            fetched: None,
            bytes: 0,
            unchanged_since: Instant::now(),
            used: Instant::now(),
            listeners: HashMap::new(),
        })
    }

    fn existing_query(&mut self, lookup: &Lookup) -> Option<&mut Query> {
        let query = self.queries.get_mut(&scope_of(lookup))?.get_mut(&lookup.label_selector)?;
        query.used = Instant::now();
        Some(query)
    }

    pub(crate) fn listen(&mut self, lookup: &Lookup, number: u64, listener: Listener) {
        self.query(lookup).listeners.insert(number, listener);
    }

    pub(crate) fn stop_listening(&mut self, lookup: &Lookup, number: u64) -> Option<Listener> {
        self.existing_query(lookup)?.listeners.remove(&number)
    }

    pub(crate) fn is_trusted(&self) -> bool {
        self.is_current && !self.is_behind
    }

    /// Whether `write` could change the answer to `lookup`, and the watch has yet to show it.
    pub(crate) fn awaits(&self, write: &Write, lookup: &Lookup) -> bool {
        let version = self.objects.get(&write.path).map(|(_, stored)| stored.version);
        let has_arrived = self.is_complete && version.map_or(write.version.is_some(), |now| Some(now) > write.version);
        let matches = |selector: Selector| write.labels.iter().any(|labels| selector.matches(|key| labels.get(key)));
        !has_arrived && selector_of(lookup).is_none_or(matches)
    }

    /// The answer without a request, if the store has it. One over `most_bytes` is left for the API server to refuse.
    pub(crate) fn answer(&mut self, lookup: &Lookup, most_bytes: usize) -> Option<Found> {
        if let Some(kept) = self.existing_query(lookup).and_then(|query| query.answer.clone()) {
            return Some(kept);
        }
        let found = self.select(lookup).filter(|found| found.bytes() <= most_bytes)?;
        // To select can take long, and an engine parses an answer that it has seen before only once.
        if lookup.name.is_none() {
            self.keep(lookup, &found, found.len() * size_of::<Arc<str>>());
        }
        Some(found)
    }

    fn select(&self, lookup: &Lookup) -> Option<Found> {
        let namespace = lookup.namespace.as_deref();
        if !self.is_complete {
            return None;
        }
        if let Some(name) = &lookup.name {
            return self
                .objects
                .get(&path_of(namespace, name))
                .into_iter()
                .map(|(_, stored)| stored.json.clone())
                .collect();
        }
        let selector = selector_of(lookup)?;
        let prefix = namespace.map(|namespace| path_of(Some(namespace), "")).unwrap_or_default();
        let has_unlabelled =
            self.unlabelled.range(prefix.clone()..).next().is_some_and(|path| path.starts_with(&prefix));
        if has_unlabelled && !selector.selects_all() {
            return None;
        }
        self.objects.select(namespace, &selector).into_iter().map(|(_, stored)| stored.json.clone()).collect()
    }

    /// Keeps an answer if there is room. `bytes` is what it holds beside the stored objects.
    fn keep(&mut self, lookup: &Lookup, found: &Found, bytes: usize) {
        let bytes = OVERHEAD + lookup.label_selector.as_ref().map_or(0, String::len) + bytes;
        if self.of_objects.take(bytes) {
            let query = self.query(lookup);
            query.answer = Some(found.clone());
            let before = std::mem::replace(&mut query.bytes, bytes);
            self.of_objects.give_back(before);
        }
    }

    /// Call it before the API server is asked. An answer that is given after this time holds until the next change.
    pub(crate) fn unchanged_since(&mut self, lookup: &Lookup) -> Instant {
        self.query(lookup).unchanged_since
    }

    /// The kept answer, if the API server gave it at `since` or later.
    pub(crate) fn fetched_since(&mut self, lookup: &Lookup, since: Instant) -> Option<Found> {
        let query = self.existing_query(lookup)?;
        query.answer.clone().filter(|_| query.fetched.as_ref().is_some_and(|(at, _)| *at >= since))
    }

    /// Takes in the API server's answer to a request that began at `began`.
    pub(crate) fn save(&mut self, lookup: &Lookup, began: Instant, Fetched { found, paths }: &Fetched) {
        let is_current = self.is_current;
        let Some(query) = self.existing_query(lookup).filter(|query| query.unchanged_since <= began) else { return };
        let is_newest = query.fetched.as_ref().is_none_or(|(earlier, _)| *earlier < began);
        let (at, all_paths) = query.fetched.get_or_insert((began, BTreeSet::new()));
        if is_newest || *at != began {
            all_paths.extend(paths.iter().cloned());
        }
        if !is_newest {
            return;
        }
        *at = began;
        let kept = query.answer.clone();
        let watched = kept.clone().or_else(|| self.select(lookup));
        self.is_behind |= is_current && watched.is_some_and(|watched| watched != *found);
        if kept.as_ref() != Some(found) {
            let before = std::mem::take(&mut self.query(lookup).bytes);
            self.of_objects.give_back(before);
            self.query(lookup).answer = None;
            // A list does not show what comes and goes during a break, so no change might ever end this answer.
            if is_current {
                self.keep(lookup, found, found.bytes() + paths.iter().map(String::len).sum::<usize>());
            }
        }
    }

    /// Forgets a query that only served a request which has ended, so that guests cannot pile them up.
    pub(crate) fn release(&mut self, lookup: &Lookup) {
        let scope = scope_of(lookup);
        let Some(of_scope) = self.queries.get_mut(&scope) else { return };
        if of_scope
            .get(&lookup.label_selector)
            .is_some_and(|query| query.answer.is_none() && query.listeners.is_empty())
        {
            of_scope.remove(&lookup.label_selector);
        }
        if of_scope.is_empty() {
            self.queries.remove(&scope);
        }
    }

    /// Drops the answers that nobody reads. Says whether anyone still listens.
    pub(crate) fn drop_idle(&mut self) -> bool {
        self.queries.retain(|_, of_scope| {
            of_scope.retain(|_, query| {
                if query.used.elapsed() >= IDLE_ANSWER {
                    query.forget_answer(&mut self.of_objects);
                }
                query.used.elapsed() < IDLE_ANSWER || !query.listeners.is_empty()
            });
            !of_scope.is_empty()
        });
        self.queries.values().flat_map(HashMap::values).any(|query| !query.listeners.is_empty())
    }
}

#[cfg(test)]
mod tests;
