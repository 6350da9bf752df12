//! The answer to a lookup.

use std::sync::{Arc, OnceLock, Weak};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The objects that a lookup found, each as JSON. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Found {
    shared: Arc<Shared>,
    /// The position of an object that this answer leaves out.
    hidden: Option<usize>,
    /// Whether a watch gave it, so that the API server may be a moment ahead.
    pub is_from_watch: bool,
}

#[derive(Debug, Default)]
struct Shared {
    objects: Box<[Arc<str>]>,
    bytes: usize,
    /// Up to two of the objects' namespaces, and of their names.
    namespaces: OnceLock<Vec<String>>,
    names: OnceLock<Vec<String>>,
}

/// Recognises the clones of a [`Found`], without keeping their objects.
#[derive(Debug)]
pub struct WeakFound(Weak<Shared>);

impl WeakFound {
    pub fn is(&self, found: &Found) -> bool {
        self.0.as_ptr() == Arc::as_ptr(&found.shared)
    }

    pub fn is_gone(&self) -> bool {
        self.0.strong_count() == 0
    }
}

impl Found {
    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.with_hidden().enumerate().filter(|(at, _)| Some(*at) != self.hidden).map(|(_, object)| object)
    }

    /// The objects that all clones share.
    pub fn with_hidden(&self) -> impl Iterator<Item = &str> {
        self.shared.objects.iter().map(|object| &**object)
    }

    pub fn hidden(&self) -> Option<usize> {
        self.hidden
    }

    /// Leaves out the object at this position among [all](Self::with_hidden), and no other.
    #[must_use]
    pub fn hiding(self, position: usize) -> Self {
        Self { hidden: Some(position).filter(|at| *at < self.shared.objects.len()), ..self }
    }

    pub fn len(&self) -> usize {
        self.shared.objects.len() - usize::from(self.hidden.is_some())
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The size of all objects together.
    pub fn bytes(&self) -> usize {
        self.shared.bytes - self.hidden.map_or(0, |at| self.shared.objects[at].len())
    }

    pub fn downgrade(&self) -> WeakFound {
        WeakFound(Arc::downgrade(&self.shared))
    }

    /// Whether an object, even a hidden one, belongs to another namespace. A Namespace belongs to itself. The objects
    /// are read once for all clones.
    pub fn reaches_beyond(&self, namespace: &str, are_namespaces: bool) -> bool {
        #[derive(Deserialize)]
        struct Object {
            metadata: Metadata,
        }
        #[derive(Deserialize)]
        struct Metadata {
            name: Option<String>,
            namespace: Option<String>,
        }
        let home = |json: &str| {
            let Metadata { name, namespace } = serde_json::from_str::<Object>(json).ok()?.metadata;
            if are_namespaces { name } else { namespace }.filter(|home| !home.is_empty())
        };
        let homes = if are_namespaces { &self.shared.names } else { &self.shared.namespaces }.get_or_init(|| {
            let mut all = self.with_hidden().filter_map(home);
            let first = all.next();
            let other = all.find(|home| Some(home) != first.as_ref());
            first.into_iter().chain(other).collect()
        });
        homes.iter().any(|home| home != namespace)
    }
}

impl<S: Into<Arc<str>>> FromIterator<S> for Found {
    fn from_iter<I: IntoIterator<Item = S>>(objects: I) -> Self {
        let objects: Box<[Arc<str>]> = objects.into_iter().map(Into::into).collect();
        let shared = Shared { bytes: objects.iter().map(|object| object.len()).sum(), objects, ..Shared::default() };
        Self { shared: Arc::new(shared), hidden: None, is_from_watch: false }
    }
}

impl PartialEq for Found {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared) && self.hidden == other.hidden || self.iter().eq(other.iter())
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
