//! The answer to a lookup.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The objects that a lookup found, each as JSON. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Found {
    objects: Arc<[Arc<str>]>,
    bytes: usize,
    /// Whether a watch gave it, so that the API server may be a moment ahead.
    pub is_from_watch: bool,
}

impl Found {
    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.objects.iter().map(|object| &**object)
    }

    pub fn len(&self) -> usize {
        self.objects.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The size of all objects together.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl<S: Into<Arc<str>>> FromIterator<S> for Found {
    fn from_iter<I: IntoIterator<Item = S>>(objects: I) -> Self {
        let objects: Arc<[Arc<str>]> = objects.into_iter().map(Into::into).collect();
        Self { bytes: objects.iter().map(|object| object.len()).sum(), objects, is_from_watch: false }
    }
}

impl PartialEq for Found {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl Serialize for Found {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(self.iter())
    }
}

impl<'de> Deserialize<'de> for Found {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Vec::<String>::deserialize(from).map(Self::from_iter)
    }
}
