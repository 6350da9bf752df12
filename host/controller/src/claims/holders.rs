//! Which stored object holds which key, and how far the watches behind that have come. It does no I/O.

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use kube::api::ApiResource;
use witgate_cluster::{RawObject, WatchError, WatchEvent};
use witgate_limits::{Limit, Limits};
use witgate_lookups::MemoryUse;
use witgate_semantics::{
    claims::{Claim, ClaimIndex, Claimant},
    names::group_kind,
};

/// What an object or a claim costs in the index, besides its text.
const OVERHEAD: usize = 400;
/// Longer than any reservation lasts.
const REMEMBER_DELETED: Duration = Duration::from_secs(120);

pub(super) struct Holders {
    pub(super) claims: ClaimIndex,
    pub(super) clash_version: u64,
    /// By `group/Kind`. None until the cluster's kinds are known.
    kinds: Option<BTreeMap<String, KindState>>,
    objects: HashMap<Claimant, Stored>,
    deleted: HashSet<String>,
    deleted_in_order: VecDeque<(Instant, String)>,
    /// Whether events are being taken in.
    pub(super) is_working: bool,
    /// None for the cluster's policy, whose objects all count whatever their number.
    memory: Option<MemoryUse>,
    /// How many objects did not fit.
    overflowed: usize,
}

struct KindState {
    resource: Arc<ApiResource>,
    /// When the last complete list was asked for, or why the watch is broken. None while a list is awaited.
    listed: Option<Result<Instant, WatchError>>,
    list_began: Instant,
    lists: u32,
    /// Every change up to this version is in the index.
    reached: u64,
    /// The newest version of an object, which every other replica's watch will show too.
    newest: u64,
}

struct Stored {
    uid: String,
    version: u64,
    listed: u32,
    /// Its part of the memory. None if it did not fit.
    bytes: Option<usize>,
}

pub(super) enum Event {
    /// `json` is None for an object that did not fit the queue, and for a deleted one.
    Object {
        holder: Claimant,
        uid: String,
        version: u64,
        json: Option<Arc<RawObject>>,
        is_deleted: bool,
    },
    Other(WatchEvent),
}

impl Holders {
    pub(super) fn new(memory: Option<MemoryUse>) -> Self {
        Self {
            claims: ClaimIndex::default(),
            clash_version: 0,
            kinds: None,
            objects: HashMap::new(),
            deleted: HashSet::new(),
            deleted_in_order: VecDeque::new(),
            is_working: false,
            memory,
            overflowed: 0,
        }
    }

    pub(super) fn resource(&self, kind: &str) -> Option<Arc<ApiResource>> {
        Some(self.kind(kind)?.resource.clone())
    }

    pub(super) fn uid_of(&self, holder: &Claimant) -> Option<&str> {
        Some(&self.objects.get(holder)?.uid)
    }

    /// Whether the keys of this version of the object are in the index.
    pub(super) fn has(&self, holder: &Claimant, version: u64) -> bool {
        version > 0
            && self.objects.get(holder).is_some_and(|stored| stored.version == version && stored.bytes.is_some())
    }

    fn kinds(&self) -> impl Iterator<Item = (&String, &KindState)> {
        self.kinds.iter().flatten()
    }

    fn kind(&self, kind: &str) -> Option<&KindState> {
        self.kinds.as_ref()?.get(kind)
    }

    pub(super) fn is_listed(&self) -> bool {
        self.kinds.is_some() && self.kinds().all(|(_, kind)| matches!(kind.listed, Some(Ok(_))))
    }

    pub(super) fn is_listed_since(&self, time: Instant) -> bool {
        self.kinds.is_some() && self.kinds().all(|(_, kind)| matches!(kind.listed, Some(Ok(began)) if began >= time))
    }

    pub(super) fn errors(&self) -> impl Iterator<Item = &WatchError> {
        self.kinds().filter_map(|(_, kind)| kind.listed.as_ref()?.as_ref().err())
    }

    pub(super) fn problem(&self, limits: &Limits) -> Option<String> {
        if self.overflowed > 0 {
            return Some(format!("the index of the stored objects' keys {}", limits.breach(Limit::LookupCache)));
        }
        let error = self.errors().find(|error| error.refusal.is_some())?;
        Some(format!("the stored objects' keys are not known: {error}; add the kind to the chart's readRules"))
    }

    /// A kind that this revision does not follow has nothing to wait for.
    pub(super) fn has_reached(&self, kind: &str, version: &str) -> bool {
        self.kind(kind).is_none_or(|kind| kind.reached >= version.parse().unwrap_or_default())
    }

    /// What another replica must have reached to know all that this index knows.
    pub(super) fn versions(&self) -> impl Iterator<Item = (String, String)> {
        self.kinds().map(|(name, kind)| (name.clone(), kind.newest.to_string()))
    }

    /// Whether the index shows the end of a request that replaces `version` of an object. The API server stores a
    /// request only on top of that version, so any later one has settled it.
    pub(super) fn has_settled(&self, holder: &Claimant, uid: &str, version: &str) -> bool {
        let is_later = |stored: &Stored| stored.uid == uid && stored.version > version.parse().unwrap_or_default();
        self.deleted.contains(uid) || self.objects.get(holder).is_some_and(is_later)
    }

    pub(super) fn begin(&mut self, kinds: Option<&[Arc<ApiResource>]>) {
        let mut before = self.kinds.take().unwrap_or_default();
        let state = |resource: &Arc<ApiResource>| {
            let name = group_kind(&resource.group, &resource.kind);
            let (lists, newest) = before.remove(&name).map_or((0, 0), |kind| (kind.lists, kind.newest));
            let (resource, list_began) = (resource.clone(), Instant::now());
            (name, KindState { resource, listed: None, list_began, lists, reached: 0, newest })
        };
        self.kinds = kinds.map(|kinds| kinds.iter().map(state).collect());
        for kind in before.keys() {
            self.remove_unlisted(kind, None);
        }
    }

    pub(super) fn apply(&mut self, name: &str, event: &Event, claims: Option<Vec<Claim>>) {
        let Some(kind) = self.kinds.as_mut().and_then(|kinds| kinds.get_mut(name)) else { return };
        let lists = kind.lists;
        match event {
            Event::Object { holder, uid, version, is_deleted, .. } => {
                kind.newest = kind.newest.max(*version);
                if kind.listed.is_some() {
                    kind.reached = kind.reached.max(*version);
                }
                if *is_deleted {
                    self.remove(holder);
                    self.note_deleted(uid.clone());
                } else {
                    self.put(
                        holder,
                        Stored { uid: uid.clone(), version: *version, listed: lists, bytes: None },
                        claims,
                    );
                }
            }
            Event::Other(WatchEvent::ListEnded(revision)) => {
                kind.listed = Some(Ok(kind.list_began));
                // Versions start again after etcd has been restored.
                kind.newest = kind.newest.min(*revision);
                kind.reached = *revision;
                self.remove_unlisted(name, Some(lists));
            }
            Event::Other(WatchEvent::Failed(error)) => kind.listed = Some(Err(error.clone())),
            Event::Other(_) => {
                kind.listed = None;
                kind.lists = lists.wrapping_add(1);
            }
        }
    }

    fn remove_unlisted(&mut self, kind: &str, list: Option<u32>) {
        let is_unlisted = |(holder, stored): &(&Claimant, &Stored)| {
            Some(stored.listed) != list && group_kind(&holder.group, &holder.kind) == kind
        };
        let unlisted =
            self.objects.iter().filter(is_unlisted).map(|(holder, stored)| (holder.clone(), stored.uid.clone()));
        for (holder, uid) in unlisted.collect::<Vec<_>>() {
            self.remove(&holder);
            self.note_deleted(uid);
        }
    }

    /// Without `claims`, the object keeps those that it has.
    fn put(&mut self, holder: &Claimant, mut stored: Stored, claims: Option<Vec<Claim>>) {
        let old = self.forget(holder);
        let replaced = old.map(|old| old.uid).filter(|uid| *uid != stored.uid);
        let kept = || if replaced.is_some() { Vec::new() } else { self.claims.held_by(holder).to_vec() };
        let mut claims = claims.unwrap_or_else(kept);
        let text_of = |claim: &Claim| {
            [&claim.key].into_iter().chain(&claim.parent).chain(&claim.shared_by).map(String::len).sum::<usize>()
        };
        let bytes = OVERHEAD + claims.iter().map(|claim| OVERHEAD + 2 * text_of(claim)).sum::<usize>();
        if self.memory.as_mut().is_none_or(|memory| memory.take(bytes)) {
            stored.bytes = Some(bytes);
        } else {
            self.overflowed += 1;
            claims = Vec::new();
        }
        self.objects.insert(holder.clone(), stored);
        self.set_claims(holder, claims);
        if let Some(uid) = replaced {
            self.note_deleted(uid);
        }
    }

    fn remove(&mut self, holder: &Claimant) {
        self.forget(holder);
        self.set_claims(holder, Vec::new());
    }

    fn forget(&mut self, holder: &Claimant) -> Option<Stored> {
        let stored = self.objects.remove(holder)?;
        match (stored.bytes, &mut self.memory) {
            (None, _) => self.overflowed -= 1,
            (Some(bytes), Some(memory)) => memory.give_back(bytes),
            (Some(_), None) => {}
        }
        Some(stored)
    }

    fn set_claims(&mut self, holder: &Claimant, claims: Vec<Claim>) {
        let old = self.claims.held_by(holder);
        if old != claims {
            let has_clashes = [old, &claims].iter().any(|claims| !self.claims.clashes(holder, claims).is_empty());
            self.clash_version += u64::from(has_clashes);
            self.claims.put(holder, claims);
        }
    }

    fn note_deleted(&mut self, uid: String) {
        while let Some((_, old)) = self.deleted_in_order.pop_front_if(|(at, _)| at.elapsed() >= REMEMBER_DELETED) {
            self.deleted.remove(&old);
        }
        if !uid.is_empty() && self.deleted.insert(uid.clone()) {
            self.deleted_in_order.push_back((Instant::now(), uid));
        }
    }
}
