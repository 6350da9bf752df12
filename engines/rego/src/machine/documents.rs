//! The values of rules and packages.

use std::collections::BTreeMap;

use super::{Machine, RuleResult, key_conflict};
use crate::{
    builtins::objects::union,
    compile::ir::Collection,
    plan::op::{Form, Routine},
    value::{Heap, Value, number},
};

impl Machine<'_> {
    #[inline(never)]
    pub(super) fn node(&mut self, node: u32) -> Option<Value> {
        let (stamp, result) = self.space.nodes[node as usize];
        if stamp == self.environment.stamp {
            return self.reuse(result);
        }
        let routine = &self.routines[node as usize];
        let faults = self.faults();
        let value = match routine.form {
            _ if self.environment.replaces(&routine.path) => self.stored(&routine.path),
            Form::Single => self.single(routine),
            Form::Set => self.collect(Collection::Set, routine.blocks(), routine.place),
            Form::Object => self.collect(Collection::Object, routine.blocks(), routine.place),
            Form::Nested => self.nested(routine),
            Form::Package => self.package(routine),
        };
        let faulted = self.faults() != faults;
        let value = value.filter(|_| !faulted);
        self.space.nodes[node as usize] = (self.environment.stamp, RuleResult { value, faulted });
        value
    }

    /// What `data` holds at a path, rules aside.
    fn stored(&self, path: &[Value]) -> Option<Value> {
        path.iter().try_fold(self.environment.data, |value, &key| value.get(key))
    }

    #[cold]
    fn package(&mut self, routine: &Routine) -> Option<Value> {
        let entries: Vec<_> =
            routine.children.iter().filter_map(|&(key, child)| Some([key, self.node(child)?])).collect();
        let computed = self.context.heap.sorted_object(&entries);
        Some(self.stored(&routine.path).map_or(computed, |stored| union(&mut self.context.heap, computed, stored)))
    }

    #[cold]
    fn nested(&mut self, routine: &Routine) -> Option<Value> {
        let mut document = Partial::Branch(BTreeMap::new());
        let mut agreed = true;
        for &(key, child) in &routine.children {
            if let Some(value) = self.node(child) {
                agreed &= document.insert(&[key], self.reopen(child, value));
            }
        }
        self.gather(routine.blocks(), |context, parts| {
            for &[keys, value, contains] in parts.as_chunks().0 {
                let leaf = if contains.is_false() { Partial::Leaf(value) } else { Partial::Members(vec![value]) };
                agreed &= document.insert(keys.as_array()?, leaf);
            }
            if agreed { Some(document.finish(&mut context.heap)) } else { key_conflict(context, routine.place) }
        })
    }

    /// A node's value, with the parts that other rules may still add to left open.
    fn reopen(&self, node: u32, value: Value) -> Partial {
        let routine = &self.routines[node as usize];
        match (routine.form, value.as_set(), value.as_object()) {
            (Form::Set, Some(members), _) => Partial::Members(members.to_vec()),
            (Form::Object | Form::Nested | Form::Package, _, Some(entries)) => {
                let part = |&[key, value]: &[Value; 2]| match routine.children.iter().find(|(name, _)| *name == key) {
                    Some(&(_, child)) => (key, self.reopen(child, value)),
                    None if routine.form == Form::Nested => (key, Partial::opened(value)),
                    None => (key, Partial::Leaf(value)),
                };
                Partial::Branch(entries.iter().map(part).collect())
            }
            _ => Partial::Leaf(value),
        }
    }
}

#[inline(never)]
pub(super) fn get_stored(from: Value, key: Value) -> Option<Value> {
    from.get(key).or_else(|| from.field(&number::text(&key)?).copied())
}

/// A document that several rules build together.
enum Partial {
    Leaf(Value),
    Members(Vec<Value>),
    Branch(BTreeMap<Value, Partial>),
}

impl Partial {
    fn opened(value: Value) -> Self {
        match (value.as_set(), value.as_object()) {
            (Some(members), _) => Self::Members(members.to_vec()),
            (_, Some(entries)) => {
                Self::Branch(entries.iter().map(|&[key, value]| (key, Self::opened(value))).collect())
            }
            _ => Self::Leaf(value),
        }
    }

    /// Says whether `new` fits with what is there.
    fn insert(&mut self, keys: &[Value], new: Self) -> bool {
        match (self, keys, new) {
            (Self::Branch(children), [key], new) if !children.contains_key(key) => children.insert(*key, new).is_none(),
            (Self::Branch(children), [key, rest @ ..], new) => {
                children.entry(*key).or_insert_with(|| Self::Branch(BTreeMap::new())).insert(rest, new)
            }
            (Self::Members(members), [], Self::Members(more)) => {
                members.extend(more);
                true
            }
            (Self::Leaf(old), [], Self::Leaf(new)) => *old == new,
            _ => false,
        }
    }

    fn finish(self, heap: &mut Heap) -> Value {
        match self {
            Self::Leaf(value) => value,
            Self::Members(mut members) => heap.set(&mut members),
            Self::Branch(children) => {
                let entries: Vec<_> = children.into_iter().map(|(key, child)| [key, child.finish(heap)]).collect();
                heap.sorted_object(&entries)
            }
        }
    }
}
