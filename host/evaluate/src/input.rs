//! What a guest is given: a request's JSON, and what mutators have changed in its object since that was written.

use std::{borrow::Cow, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use witgate_semantics::patch::Change;

#[derive(Clone)]
pub(crate) struct Input {
    pub(crate) json: Arc<str>,
    /// Only for a mutator on an engine, which follows these and parses `json` once.
    pub(crate) changes: Option<ChangeLog>,
}

impl Input {
    /// With its changes.
    pub(crate) fn current(&self) -> Cow<'_, str> {
        self.changes.as_ref().map_or(Cow::Borrowed(&self.json), |changes| changes.applied_to(&self.json))
    }
}

/// The changes of some patches, in order. A clone is cheap, and a longer log shares the shorter one.
#[derive(Clone, Debug, Default)]
pub struct ChangeLog(Option<Arc<Entry>>);

#[derive(Debug)]
struct Entry {
    earlier: ChangeLog,
    changes: Arc<[Change]>,
    /// These two include the earlier changes.
    count: usize,
    bytes: usize,
}

impl ChangeLog {
    pub fn is_empty(&self) -> bool {
        self.count() == 0
    }

    pub(crate) fn count(&self) -> usize {
        self.0.as_ref().map_or(0, |latest| latest.count)
    }

    pub fn bytes(&self) -> usize {
        self.0.as_ref().map_or(0, |latest| latest.bytes)
    }

    pub(crate) fn with(&self, changes: Arc<[Change]>) -> Self {
        let (count, bytes) =
            (self.count() + changes.len(), self.bytes() + changes.iter().map(Change::bytes).sum::<usize>());
        Self(Some(Arc::new(Entry { earlier: self.clone(), changes, count, bytes })))
    }

    /// The changes that follow those of `start`. None if it is not the start of this log.
    pub(crate) fn since(&self, start: &Self) -> Option<Vec<&Change>> {
        let (mut log, mut changes) = (self, Vec::new());
        while log.0.as_ref().map(Arc::as_ptr) != start.0.as_ref().map(Arc::as_ptr) {
            let latest = log.0.as_deref()?;
            changes.extend(latest.changes.iter().rev());
            log = &latest.earlier;
        }
        changes.reverse();
        Some(changes)
    }

    fn all(&self) -> Vec<&Change> {
        self.since(&Self::default()).unwrap_or_default()
    }

    /// The JSON of a request with these changes to its object.
    pub fn applied_to<'a>(&self, request: &'a str) -> Cow<'a, str> {
        let changed = || {
            let mut request: Value = request.parse().ok()?;
            let object = request.get_mut("object")?;
            self.all().into_iter().try_for_each(|change| change.redo(object))?;
            Some(request.to_string())
        };
        (!self.is_empty()).then(changed).flatten().map_or(request.into(), Cow::Owned)
    }
}

impl PartialEq for ChangeLog {
    fn eq(&self, other: &Self) -> bool {
        self.all() == other.all()
    }
}

impl Serialize for ChangeLog {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.all().serialize(to)
    }
}

impl<'de> Deserialize<'de> for ChangeLog {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Ok(Self::default().with(Vec::deserialize(from)?.into()))
    }
}
