//! A document, and where each of its parts was written.

use serde_json::Value;

use crate::{Cause, Error, Item, MAX_WEIGHT, Position};

/// One YAML document or JSON value.
///
/// A path is a sequence of keys, with list indices in decimal: `["spec", "containers", "0"]`. Where a path leads to
/// something that is absent, or came through an alias, the nearest part that was written stands for it.
#[derive(Clone, Debug)]
pub struct Document {
    pub value: Value,
    /// If [`parse_each`](crate::parse_each) found it too large for a tree, `value` has only its
    /// [outline](crate::OUTLINE), and this is a JSON map of the other fields. Those have no positions.
    pub rest: Option<Box<str>>,
    /// The errors that [`Options::last_key_wins`](crate::Options::last_key_wins) let pass.
    pub duplicates: Vec<Error>,
    /// Bytes of memory that the copies for its anchors and aliases took.
    pub copied: usize,
    /// The maps that [`parse_each`](crate::parse_each) took out of its [list](Self::list), in order. Each left a null.
    pub items: Vec<Item>,
    /// Bytes of memory that it takes without those.
    pub(crate) weight: usize,
    pub(crate) place: Place,
}

#[derive(Clone, Debug)]
pub(crate) struct Place {
    pub(crate) start: Position,
    pub(crate) inside: Inside,
}

#[derive(Clone, Debug)]
pub(crate) enum Inside {
    Nothing,
    /// A `|` block, whose lines are the file's lines from `start` on.
    Lines,
    Items(Box<[Place]>),
    Entries(Box<[KeyPlace]>),
}

#[derive(Clone, Debug)]
pub(crate) struct KeyPlace {
    pub(crate) key: Box<str>,
    pub(crate) start: Position,
    pub(crate) value: Place,
}

impl Document {
    /// The value itself if that is a list, or else the list under its key `items`.
    pub fn list(&mut self) -> Option<&mut Vec<Value>> {
        match &mut self.value {
            Value::Array(items) => Some(items),
            other => other.get_mut("items")?.as_array_mut(),
        }
    }

    /// Puts its [items](Self::items) back, unless it would then be past [`MAX_WEIGHT`].
    pub fn restore_items(&mut self) -> Result<(), Error> {
        let items = std::mem::take(&mut self.items);
        self.weight = items.iter().fold(self.weight, |weight, item| weight.saturating_add(item.weight));
        if !items.is_empty() && self.weight > MAX_WEIGHT || items.iter().any(|item| item.rest.is_some()) {
            return Err(Cause::TooLarge.at(self.place.start));
        }
        for item in items {
            if let Some(slot) = self.list().and_then(|list| list.get_mut(item.index)) {
                *slot = item.document.value();
            }
        }
        Ok(())
    }

    /// The line on which its content starts.
    pub fn line(&self) -> usize {
        self.place.start.0
    }

    /// Where the key or list item at `path` starts.
    pub fn locate(&self, path: impl IntoIterator<Item = impl AsRef<str>>) -> Position {
        self.follow(path).0
    }

    /// Where the value at `path` starts. For a block scalar, that is its text and not its `|`.
    pub fn locate_value(&self, path: impl IntoIterator<Item = impl AsRef<str>>) -> Position {
        let (nearest, place) = self.follow(path);
        place.map_or(nearest, |place| place.start)
    }

    /// Where a position within the string at `path` is in the file, with 0 for an unknown line or column.
    ///
    /// Exact for a `|` block. Other styles fold and escape their lines, so the string's start stands for all of it.
    pub fn locate_in_text(&self, path: impl IntoIterator<Item = impl AsRef<str>>, within: Position) -> Position {
        match self.follow(path) {
            (_, Some(Place { start, inside: Inside::Lines })) => {
                (start.0 + within.0.saturating_sub(1), start.1 + within.1.saturating_sub(1))
            }
            (nearest, place) => place.map_or(nearest, |place| place.start),
        }
    }

    /// The start of the last step found, and the value's place if all were.
    fn follow(&self, path: impl IntoIterator<Item = impl AsRef<str>>) -> (Position, Option<&Place>) {
        let mut start = self.place.start;
        let mut place = &self.place;
        for step in path {
            match place.child(step.as_ref()) {
                Some(child) => (start, place) = child,
                None => return (start, None),
            }
        }
        (start, Some(place))
    }
}

impl Place {
    fn child(&self, step: &str) -> Option<(Position, &Self)> {
        match &self.inside {
            Inside::Nothing | Inside::Lines => None,
            Inside::Items(items) => items.get(step.parse::<usize>().ok()?).map(|item| (item.start, item)),
            Inside::Entries(entries) => {
                entries.iter().rfind(|entry| &*entry.key == step).map(|entry| (entry.start, &entry.value))
            }
        }
    }
}
