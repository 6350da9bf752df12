//! The objects of one kind, found by namespace, name and label without a look at the others.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound::{Included, Unbounded},
    sync::Arc,
};

use crate::selector::Selector;

/// An object's labels, ordered by key.
#[derive(Clone, Debug, Default)]
pub struct Labels(Box<[(Arc<str>, Arc<str>)]>);

impl Labels {
    pub fn get(&self, key: &str) -> Option<&str> {
        let position = self.0.binary_search_by(|(other, _)| (**other).cmp(key)).ok()?;
        Some(&self.0[position].1)
    }

    /// The memory that they take in an [`ObjectIndex`], in bytes.
    pub fn weight(&self) -> usize {
        self.0.iter().map(|(key, value)| key.len() + value.len() + LABEL_OVERHEAD).sum()
    }
}

const LABEL_OVERHEAD: usize = 160;

impl From<&BTreeMap<String, String>> for Labels {
    fn from(labels: &BTreeMap<String, String>) -> Self {
        Self(labels.iter().map(|(key, value)| (key.as_str().into(), value.as_str().into())).collect())
    }
}

/// `namespace/name`, by which the API server orders a list. The namespace of a cluster-scoped object is empty.
pub fn path_of(namespace: Option<&str>, name: &str) -> String {
    [namespace.unwrap_or_default(), "/", name].concat()
}

/// Holds a `T` for each object, under the object's [path](path_of).
#[derive(Debug)]
pub struct ObjectIndex<T> {
    objects: BTreeMap<Arc<str>, (Labels, T)>,
    /// A label's key, its value, and the path of an object that has it.
    labels: BTreeSet<[Arc<str>; 3]>,
}

impl<T> Default for ObjectIndex<T> {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), labels: BTreeSet::new() }
    }
}

impl<T> ObjectIndex<T> {
    pub fn insert(&mut self, path: &str, labels: Labels, object: T) {
        self.remove(path);
        let path = Arc::<str>::from(path);
        self.labels.extend(labels.0.iter().map(|(key, value)| [key.clone(), value.clone(), path.clone()]));
        self.objects.insert(path, (labels, object));
    }

    pub fn remove(&mut self, path: &str) -> Option<(Labels, T)> {
        let (path, (labels, object)) = self.objects.remove_entry(path)?;
        for (key, value) in &labels.0 {
            self.labels.remove(&[key.clone(), value.clone(), path.clone()]);
        }
        Some((labels, object))
    }

    pub fn get(&self, path: &str) -> Option<(&Labels, &T)> {
        self.objects.get(path).map(|(labels, object)| (labels, object))
    }

    /// All objects with their paths, in order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&str, &T)> {
        self.objects.iter().map(|(path, (_, object))| (&**path, object))
    }

    /// The selected objects of one namespace or of all, with their paths, in order.
    pub fn select(&self, namespace: Option<&str>, selector: &Selector) -> Vec<(&str, &T)> {
        let prefix = namespace.map(|namespace| path_of(Some(namespace), "")).unwrap_or_default();
        let from_prefix = self.objects.range::<str, _>((Included(prefix.as_str()), Unbounded));
        let in_namespace = from_prefix.map(|(path, _)| &**path).take_while(|path| path.starts_with(&prefix));
        let mut searches: Vec<Search> = vec![Box::new(in_namespace)];
        for (key, values) in selector.required() {
            searches.push(match values {
                Some(values) => Box::new(values.iter().flat_map(|value| self.with_value(key, value, &prefix))),
                None => Box::new(self.with_label(key)),
            });
        }
        let mut paths = shortest(searches);
        paths.sort_unstable();
        paths.dedup();
        let candidates = paths.into_iter().filter(|path| path.starts_with(&prefix));
        let candidates = candidates.filter_map(|path| self.objects.get_key_value(path));
        let selected = candidates.filter(|(_, (labels, _))| selector.matches(|key| labels.get(key)));
        selected.map(|(path, (_, object))| (&**path, object)).collect()
    }

    fn with_value<'a>(&'a self, key: &'a str, value: &'a str, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        let fits =
            move |label: &&[Arc<str>; 3]| *label[0] == *key && *label[1] == *value && label[2].starts_with(prefix);
        self.labels.range([key.into(), value.into(), prefix.into()]..).take_while(fits).map(|[_, _, path]| &**path)
    }

    fn with_label<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a str> {
        let from_key = self.labels.range([key.into(), Arc::default(), Arc::default()]..);
        from_key.take_while(move |label| *label[0] == *key).map(|[_, _, path]| &**path)
    }
}

/// Gives the paths of all selected objects, and of others.
type Search<'a> = Box<dyn Iterator<Item = &'a str> + 'a>;

/// What the shortest search gives. All advance together, so no search runs longer than that one.
fn shortest(searches: Vec<Search<'_>>) -> Vec<&str> {
    let mut searches: Vec<_> = searches.into_iter().map(|search| (search, Vec::new())).collect();
    loop {
        for (search, found) in &mut searches {
            let Some(path) = search.next() else { return std::mem::take(found) };
            found.push(path);
        }
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;
    use crate::selector;

    #[test]
    fn the_index_selects_what_a_look_at_every_object_selects() {
        let terms = ["a", "!a", "a=0", "a!=1", "b in (0,2,0)", "b notin (1)", "b=", "c"];
        let generate =
            |random: &mut witgate_fuzz::Random| (0..120).map(|_| char::from(random.below(128) as u8)).collect();
        witgate_fuzz::run("the index of objects", 500, generate, |steps: &String| {
            let (mut index, mut all) = (ObjectIndex::default(), BTreeMap::new());
            for step in steps.as_bytes().chunks_exact(4) {
                let [place, a, b, query] = [0, 1, 2, 3].map(|at| usize::from(step[at]));
                let namespace = ["n", "n-1", "o"][place % 3];
                let path = path_of(Some(namespace), &(place % 7).to_string());
                let labels = [("a", a % 4), ("b", b % 4)].into_iter().filter(|(_, value)| *value < 3);
                let labels: BTreeMap<_, _> = labels.map(|(key, value)| (key.to_owned(), value.to_string())).collect();
                if a % 5 == 0 {
                    assert_eq!(index.remove(&path).is_some(), all.remove(&path).is_some());
                } else {
                    index.insert(&path, Labels::from(&labels), ());
                    all.insert(path, (namespace, labels));
                }
                let selector = selector::parse(&format!("{},{}", terms[query % 8], terms[query / 8 % 8])).unwrap();
                let asked = (query < 64).then_some(namespace);
                let expected = all.iter().filter(|(_, (namespace, labels))| {
                    asked.is_none_or(|asked| asked == *namespace)
                        && selector.matches(|key| labels.get(key).map(String::as_str))
                });
                let found = index.select(asked, &selector).into_iter().map(|(path, _)| path);
                assert!(found.eq(expected.map(|(path, _)| path)));
            }
            true
        });
    }
}
