//! Builds documents from a parser's events, without recursion.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};

use crate::{
    ALIAS_ALLOWANCE, ALIAS_FACTOR, Cause, Compact, Document, Error, Item, MAX_DEPTH, MAX_WEIGHT, Options, Position,
    Style,
    document::{Inside, KeyPlace, Place},
    scalar,
};

/// The parser's number for an anchor.
pub(crate) type Anchor = Option<usize>;

/// A B-tree's smallest node.
const MAP_BYTES: usize = 640;
/// A vector's smallest allocation.
const LIST_BYTES: usize = 128;
/// A value or a key, with its place.
const NODE_BYTES: usize = 72;
/// What an item leaves behind when it is taken out, apart from its text.
const ITEM_BYTES: usize = 128;
/// A document keeps the items of its list until it weighs this much.
const KEPT_WEIGHT: usize = 4 << 20;

pub(crate) struct Builder<'a, 'e> {
    options: Options<'a>,
    each: &'e mut dyn FnMut(Document),
    /// Whether [`MAX_WEIGHT`] applies, and items are taken out.
    is_bounded: bool,
    /// Bytes of memory that the open document takes, apart from `anchors`.
    weight: usize,
    /// Bytes of memory that `anchors` take.
    anchored: usize,
    /// The weight after the last item of the document's list.
    weight_before_item: usize,
    items: Vec<Item>,
    duplicates: Vec<Error>,
    open: Vec<Open>,
    anchors: BTreeMap<usize, (Value, Extent)>,
    /// Bytes left for copies.
    allowance: usize,
    /// The allowance that was left when the document began.
    earlier_allowance: usize,
}

/// A map or list whose end is still to come.
struct Open {
    start: Position,
    anchor: Anchor,
    content: Content,
}

enum Content {
    List(Vec<Value>, Vec<Place>),
    Map(OpenMap),
}

#[derive(Default)]
struct OpenMap {
    values: Map<String, Value>,
    entries: Vec<KeyPlace>,
    /// Keys that only a merge has set, which are free to be set again.
    merged: BTreeSet<String>,
    pending: Option<(Key, Position)>,
}

enum Key {
    Name(String),
    Merge,
}

/// What a copy of a value costs.
#[derive(Clone, Copy)]
struct Extent {
    bytes: usize,
    depth: usize,
}

impl Extent {
    fn of(value: &Value) -> Self {
        let leaf = |bytes| Self { bytes: size_of::<Value>() + bytes, depth: 0 };
        let holding = |all: Self, (key, child): (usize, Self)| Self {
            bytes: all.bytes + key + child.bytes,
            depth: all.depth.max(child.depth + 1),
        };
        match value {
            Value::String(text) => leaf(text.len()),
            Value::Array(items) => {
                items.iter().map(|item| (0, Self::of(item))).fold(Self { depth: 1, ..leaf(0) }, holding)
            }
            Value::Object(map) => {
                let entries = map.iter().map(|(key, value)| (key.len(), Self::of(value)));
                entries.fold(Self { depth: 1, ..leaf(MAP_BYTES) }, holding)
            }
            _ => leaf(0),
        }
    }
}

impl<'a, 'e> Builder<'a, 'e> {
    pub(crate) fn new(options: Options<'a>, text_size: usize, each: &'e mut dyn FnMut(Document)) -> Self {
        let allowance = text_size.saturating_mul(ALIAS_FACTOR).saturating_add(ALIAS_ALLOWANCE);
        Self {
            options,
            each,
            is_bounded: false,
            weight: 0,
            anchored: 0,
            weight_before_item: 0,
            items: Vec::new(),
            duplicates: Vec::new(),
            open: Vec::new(),
            anchors: BTreeMap::new(),
            allowance,
            earlier_allowance: allowance,
        }
    }

    pub(crate) fn bounded(self) -> Self {
        Self { is_bounded: true, ..self }
    }

    pub(crate) fn start_list(&mut self, start: Position, anchor: Anchor) -> Result<(), Error> {
        self.start(Open { start, anchor, content: Content::List(Vec::new(), Vec::new()) })
    }

    pub(crate) fn start_map(&mut self, start: Position, anchor: Anchor) -> Result<(), Error> {
        self.start(Open { start, anchor, content: Content::Map(OpenMap::default()) })
    }

    fn start(&mut self, open: Open) -> Result<(), Error> {
        self.check_depth(1, open.start)?;
        self.open.push(open);
        if self.list_depth() == Some(self.open.len()) {
            // The key may be repeated.
            self.items.clear();
            self.weight_before_item = self.weight;
        }
        Ok(())
    }

    /// How deep the document's [list](Document::list) is, if it is open and its items may be taken out.
    fn list_depth(&self) -> Option<usize> {
        let is_list = |open: &Open| matches!(open.content, Content::List(..)) && open.anchor.is_none();
        let awaits_items = |open: &Open| match &open.content {
            Content::Map(OpenMap { pending: Some((Key::Name(name), _)), .. }) => name == "items",
            _ => false,
        };
        match self.open.as_slice() {
            _ if !self.is_bounded => None,
            [root, ..] if is_list(root) => Some(1),
            [root, list, ..] if awaits_items(root) && is_list(list) => Some(2),
            _ => None,
        }
    }

    /// Counts a value whose children have been counted.
    fn weigh(&mut self, value: &Value, start: Position) -> Result<(), Error> {
        let own = match value {
            Value::String(text) => text.len(),
            Value::Array(items) if !items.is_empty() => LIST_BYTES,
            Value::Object(map) if !map.is_empty() => MAP_BYTES,
            _ => 0,
        };
        self.weight = self.weight.saturating_add(NODE_BYTES + own);
        if self.is_bounded && self.weight.saturating_add(self.anchored) > MAX_WEIGHT {
            let object = self.open.get(self.list_depth().unwrap_or(0));
            return Err(Cause::TooLarge.at(object.map_or(start, |open| open.start)));
        }
        Ok(())
    }

    /// What stays in the open list for `value`.
    fn take_out(&mut self, value: Value, place: Place) -> (Value, Place) {
        let is_item = self.list_depth() == Some(self.open.len());
        let Some(Open { content: Content::List(values, _), .. }) = self.open.last().filter(|_| is_item) else {
            return (value, place);
        };
        let mut left = (value, place);
        if left.0.is_object() && self.weight > KEPT_WEIGHT {
            let document = Compact::new(&left.0, &left.1, Vec::new());
            self.items.push(Item { index: values.len(), document, weight: self.weight - self.weight_before_item });
            self.weight = self.weight_before_item + ITEM_BYTES;
            left = (Value::Null, Place { start: left.1.start, inside: Inside::Nothing });
        }
        self.weight_before_item = self.weight;
        left
    }

    /// Ends the innermost map or list.
    pub(crate) fn end(&mut self) -> Result<(), Error> {
        let Some(Open { start, anchor, content }) = self.open.pop() else { return Ok(()) };
        let (value, inside) = match content {
            Content::List(values, places) => (Value::Array(values), Inside::Items(places.into())),
            Content::Map(map) => (Value::Object(map.values), Inside::Entries(map.entries.into())),
        };
        self.add(value, Place { start, inside }, anchor)
    }

    /// `tag` is the name of a standard tag, such as `str`.
    pub(crate) fn scalar(
        &mut self,
        text: &str,
        style: Style,
        tag: Option<&str>,
        start: Position,
        anchor: Anchor,
    ) -> Result<(), Error> {
        let substituted = match &mut self.options.substitute {
            Some(substitute) => {
                let style = if tag.is_some() && style == Style::Plain { Style::Quoted } else { style };
                substitute(text, style).map_err(|message| Cause::Substitute(message).at(start))?
            }
            None => None,
        };
        let value = match (substituted, tag) {
            (Some(Value::String(text)), Some(tag)) => scalar::resolve_tagged(&text, tag),
            (Some(value), _) => self.check_depth(Extent::of(&value).depth, start).map(|()| Ok(value))?,
            (None, Some(tag)) => scalar::resolve_tagged(text, tag),
            (None, None) if style != Style::Plain => Ok(text.into()),
            (None, None) => match self.awaiting_key() {
                Some(map) if text == "<<" => {
                    map.pending = Some((Key::Merge, start));
                    return Ok(());
                }
                Some(_) if anchor.is_none() => scalar::resolve_key(text),
                _ => scalar::resolve_plain(text),
            },
        };
        let inside = if style == Style::Literal { Inside::Lines } else { Inside::Nothing };
        self.add(value.map_err(|cause| cause.at(start))?, Place { start, inside }, anchor)
    }

    pub(crate) fn alias(&mut self, anchor: usize, start: Position) -> Result<(), Error> {
        // The parser has seen the anchor, so only a value that is still open can be missing.
        let (value, extent) = self.anchors.get(&anchor).ok_or(Cause::Cycle.at(start))?;
        self.check_depth(extent.depth, start)?;
        spend(&mut self.allowance, *extent, start)?;
        self.weight = self.weight.saturating_add(extent.bytes);
        self.add(value.clone(), Place { start, inside: Inside::Nothing }, None)
    }

    fn check_depth(&self, more: usize, start: Position) -> Result<(), Error> {
        if self.open.len() + more > MAX_DEPTH { Err(Cause::TooDeep.at(start)) } else { Ok(()) }
    }

    fn awaiting_key(&mut self) -> Option<&mut OpenMap> {
        match &mut self.open.last_mut()?.content {
            Content::Map(map) if map.pending.is_none() => Some(map),
            _ => None,
        }
    }

    fn add(&mut self, value: Value, place: Place, anchor: Anchor) -> Result<(), Error> {
        if let Some(anchor) = anchor {
            let extent = Extent::of(&value);
            spend(&mut self.allowance, extent, place.start)?;
            self.anchored += extent.bytes;
            self.anchors.insert(anchor, (value.clone(), extent));
        }
        self.weigh(&value, place.start)?;
        let (value, place) = self.take_out(value, place);
        match self.open.last_mut().map(|open| &mut open.content) {
            Some(Content::Map(map)) => {
                map.add(value, place, &mut self.duplicates)?;
                if !self.options.last_key_wins
                    && let Some(duplicate) = self.duplicates.pop()
                {
                    return Err(duplicate);
                }
            }
            Some(Content::List(values, places)) => {
                values.push(value);
                places.push(place);
            }
            None => {
                self.anchors.clear();
                let duplicates = std::mem::take(&mut self.duplicates);
                let copied = std::mem::replace(&mut self.earlier_allowance, self.allowance) - self.allowance;
                let (items, weight) = (std::mem::take(&mut self.items), std::mem::take(&mut self.weight));
                self.anchored = 0;
                let mut document = Document { value, duplicates, copied, items: Vec::new(), weight, place };
                // A merge or a repeated key may have replaced the list.
                let has_gaps =
                    |list: &mut Vec<Value>| items.iter().all(|item| list.get(item.index) == Some(&Value::Null));
                if document.list().is_some_and(has_gaps) {
                    document.items = items;
                }
                if !document.value.is_null() {
                    (self.each)(document);
                }
            }
        }
        Ok(())
    }
}

fn spend(allowance: &mut usize, extent: Extent, start: Position) -> Result<(), Error> {
    *allowance = allowance.checked_sub(extent.bytes).ok_or(Cause::TooManyAliases.at(start))?;
    Ok(())
}

impl OpenMap {
    fn add(&mut self, value: Value, place: Place, duplicates: &mut Vec<Error>) -> Result<(), Error> {
        match self.pending.take() {
            None => {
                let name = scalar::key_text(value).map_err(|cause| cause.at(place.start))?;
                self.pending = Some((Key::Name(name), place.start));
            }
            Some((Key::Merge, start)) => self.merge(value).map_err(|cause| cause.at(start))?,
            Some((Key::Name(name), start)) => {
                let key: Box<str> = name.as_str().into();
                if self.values.insert(name, value).is_some() && !self.merged.remove(&*key) {
                    duplicates.push(Cause::DuplicateKey(key.to_string()).at(start));
                }
                self.entries.push(KeyPlace { key, start, value: place });
            }
        }
        Ok(())
    }

    /// Earlier maps of a list win. As in kubectl, and against the specification, all win over keys above the `<<`.
    fn merge(&mut self, value: Value) -> Result<(), Cause> {
        let sources = match value {
            Value::Array(sources) => sources,
            source => vec![source],
        };
        for source in sources.into_iter().rev() {
            let Value::Object(source) = source else { return Err(Cause::Merge) };
            for (key, value) in source {
                if self.values.insert(key.clone(), value).is_none() {
                    self.merged.insert(key);
                }
            }
        }
        Ok(())
    }
}
