//! The writes that this replica has just admitted. Until a watch shows one, that watch is known to be behind.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use witgate_cluster::read_identity;
use witgate_evaluate::{Lookup, Review};
use witgate_semantics::index::{Labels, path_of};

/// A write that no watch shows within this time is taken to have failed.
const EXPECTED_FOR: Duration = Duration::from_secs(1);

pub(crate) struct Write {
    pub(crate) path: String,
    /// The object's version before the write. None for a creation.
    pub(crate) version: Option<u64>,
    /// After the write, and before it.
    pub(crate) labels: Vec<Labels>,
    at: Instant,
}

/// The recent writes to one kind, by namespace.
#[derive(Default)]
pub(crate) struct RecentWrites(HashMap<Option<String>, VecDeque<Write>>);

impl RecentWrites {
    pub(crate) fn note(&mut self, review: &Review) {
        let stored = review.old_object_json().and_then(|json| read_identity(json).ok());
        let write = Write {
            path: path_of(review.namespace(), review.name()),
            version: stored.and_then(|stored| stored.resource_version?.parse().ok()),
            labels: review.labels().map(Labels::from).collect(),
            at: Instant::now(),
        };
        self.drop_old();
        self.0.entry(review.namespace().map(str::to_owned)).or_default().push_back(write);
    }

    pub(crate) fn drop_old(&mut self) {
        self.0.retain(|_, writes| {
            while writes.pop_front_if(|write| write.at.elapsed() >= EXPECTED_FOR).is_some() {}
            !writes.is_empty()
        });
    }

    /// Those within the lookup's namespace and name.
    pub(crate) fn within<'a>(&'a self, lookup: &'a Lookup) -> impl Iterator<Item = &'a Write> {
        let in_namespace =
            self.0.iter().filter(|(namespace, _)| lookup.namespace.is_none() || **namespace == lookup.namespace);
        let has_name = |write: &&Write| {
            lookup.name.as_deref().is_none_or(|name| write.path.split_once('/').is_some_and(|(_, other)| other == name))
        };
        in_namespace.flat_map(|(_, writes)| writes).filter(has_name).filter(|write| write.at.elapsed() < EXPECTED_FOR)
    }
}
