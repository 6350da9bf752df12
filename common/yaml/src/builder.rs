//! Builds documents from a parser's events, without recursion.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};

use crate::{
    ALIAS_ALLOWANCE, ALIAS_FACTOR, Cause, Compact, Document, Error, Item, MAX_DEPTH, MAX_WEIGHT, Options, Position,
    Style,
    document::{Inside, KeyPlace, Place},
    scalar,
    text::{self, Fields},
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
    /// The part of the builder's weight that its content takes.
    weight: usize,
}

/// A value that has ended.
struct Node {
    value: Value,
    /// The JSON of what `value` leaves out: a whole list, or fields of a map.
    rest: Option<String>,
    place: Place,
    /// The part of the builder's weight that it takes.
    weight: usize,
}

enum Content {
    List(Vec<Value>, Vec<Place>),
    /// A list in a large object, as JSON without the closing bracket.
    ListText(String),
    Map(OpenMap),
}

#[derive(Default)]
struct OpenMap {
    values: Map<String, Value>,
    entries: Vec<KeyPlace>,
    /// In a large object, the fields that are not among `values`.
    rest: Option<Fields>,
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
        self.start(Open { start, anchor, content: Content::List(Vec::new(), Vec::new()), weight: 0 })
    }

    pub(crate) fn start_map(&mut self, start: Position, anchor: Anchor) -> Result<(), Error> {
        self.start(Open { start, anchor, content: Content::Map(OpenMap::default()), weight: 0 })
    }

    fn start(&mut self, open: Open) -> Result<(), Error> {
        self.check_depth(1, open.start)?;
        self.open.push(open);
        if self.list_depth() == Some(self.open.len()) {
            // The key may be repeated.
            self.items.clear();
        }
        Ok(())
    }

    /// How deep the document's [list](Document::list) is, if it is open and its items may be taken out.
    fn list_depth(&self) -> Option<usize> {
        let is_list = |open: &Open| matches!(open.content, Content::List(..)) && open.anchor.is_none();
        let awaits_items = |open: &Open| match &open.content {
            Content::Map(OpenMap { pending: Some((Key::Name(name), _)), rest: None, .. }) => name == "items",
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
    fn weigh(&mut self, node: &mut Node) {
        let own = match &node.value {
            Value::String(text) => text.len(),
            Value::Array(items) if !items.is_empty() => LIST_BYTES,
            Value::Object(map) if !map.is_empty() => MAP_BYTES,
            _ => 0,
        };
        node.weight += NODE_BYTES + own;
        self.weight += NODE_BYTES + own;
    }

    fn is_too_heavy(&self) -> bool {
        self.is_bounded && self.weight + self.anchored > MAX_WEIGHT
    }

    /// Turns the open maps and lists of the current object into text, down to the first that is needed as a tree.
    fn make_room(&mut self, start: Position) -> Result<(), Error> {
        let depth = self.list_depth().unwrap_or(0);
        let object = self.open.get_mut(depth..).unwrap_or_default();
        let start = object.first().map_or(start, |open| open.start);
        // The text would hold the nulls that items left.
        let has_gaps = depth == 0 && !self.items.is_empty();
        if !has_gaps && matches!(object.first(), Some(Open { content: Content::Map(_), .. })) {
            for (level, open) in object.iter_mut().take_while(|open| open.anchor.is_none()).enumerate() {
                if let Some(left) = open.content.turn_into_text(level == 0) {
                    self.weight = self.weight - open.weight + left;
                    open.weight = left;
                }
                if !open.content.awaits_text() {
                    break;
                }
            }
        }
        if self.is_too_heavy() { Err(Cause::TooLarge.at(start)) } else { Ok(()) }
    }

    /// Leaves a null in place of a map in the document's list.
    fn take_out(&mut self, node: &mut Node) {
        if (self.weight > KEPT_WEIGHT || node.rest.is_some())
            && node.value.is_object()
            && self.list_depth() == Some(self.open.len())
            && let Some(Open { content: Content::List(values, _), .. }) = self.open.last()
        {
            let document = Compact::new(&node.value.take(), &node.place, Vec::new());
            let rest = node.rest.take().map(Into::into);
            self.items.push(Item { index: values.len(), document, rest, weight: node.weight });
            self.weight = self.weight - node.weight + ITEM_BYTES;
            (node.weight, node.place.inside) = (ITEM_BYTES, Inside::Nothing);
        }
    }

    /// Ends the innermost map or list.
    pub(crate) fn end(&mut self) -> Result<(), Error> {
        let Some(Open { start, anchor, content, weight }) = self.open.pop() else { return Ok(()) };
        let (value, rest, inside) = match content {
            Content::List(values, places) => (Value::Array(values), None, Inside::Items(places.into())),
            Content::ListText(json) => (Value::Null, Some(json + "]"), Inside::Nothing),
            Content::Map(OpenMap { values, entries, rest, .. }) => {
                (Value::Object(values), rest.map(Fields::into_json), Inside::Entries(entries.into()))
            }
        };
        self.add(Node { value, rest, place: Place { start, inside }, weight }, anchor)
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
        let value = value.map_err(|cause| cause.at(start))?;
        self.add(Node { value, rest: None, place: Place { start, inside }, weight: 0 }, anchor)
    }

    pub(crate) fn alias(&mut self, anchor: usize, start: Position) -> Result<(), Error> {
        // The parser has seen the anchor, so only a value that is still open can be missing.
        let (value, extent) = self.anchors.get(&anchor).ok_or(Cause::Cycle.at(start))?;
        self.check_depth(extent.depth, start)?;
        spend(&mut self.allowance, *extent, start)?;
        self.weight += extent.bytes;
        let place = Place { start, inside: Inside::Nothing };
        self.add(Node { value: value.clone(), rest: None, place, weight: extent.bytes }, None)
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

    fn add(&mut self, mut node: Node, anchor: Anchor) -> Result<(), Error> {
        let start = node.place.start;
        if let Some(anchor) = anchor {
            let extent = Extent::of(&node.value);
            spend(&mut self.allowance, extent, start)?;
            self.anchored += extent.bytes;
            self.anchors.insert(anchor, (node.value.clone(), extent));
        }
        self.weigh(&mut node);
        self.take_out(&mut node);
        let Some(open) = self.open.last_mut() else {
            self.end_document(node);
            return Ok(());
        };
        if open.content.awaits_text() {
            self.weight -= node.weight;
        } else {
            open.weight += node.weight;
        }
        match &mut open.content {
            Content::Map(map) => {
                map.add(node, &mut self.duplicates)?;
                if !self.options.last_key_wins
                    && let Some(duplicate) = self.duplicates.pop()
                {
                    return Err(duplicate);
                }
            }
            Content::List(values, places) => {
                values.push(node.value);
                places.push(node.place);
            }
            Content::ListText(json) => text::push_item(json, &node.rest.unwrap_or_else(|| text::of(&node.value))),
        }
        if self.is_too_heavy() { self.make_room(start) } else { Ok(()) }
    }

    fn end_document(&mut self, Node { value, rest, place, weight }: Node) {
        self.anchors.clear();
        (self.weight, self.anchored) = (0, 0);
        let duplicates = std::mem::take(&mut self.duplicates);
        let copied = std::mem::replace(&mut self.earlier_allowance, self.allowance) - self.allowance;
        let items = std::mem::take(&mut self.items);
        let rest = rest.map(Into::into);
        let mut document = Document { value, rest, duplicates, copied, items: Vec::new(), weight, place };
        // A merge or a repeated key may have replaced the list.
        let has_gaps = |list: &mut Vec<Value>| items.iter().all(|item| list.get(item.index) == Some(&Value::Null));
        if document.list().is_some_and(has_gaps) {
            document.items = items;
        }
        if !document.value.is_null() {
            (self.each)(document);
        }
    }
}

impl Content {
    /// Whether the next value is kept as text. A key, what is merged, and an object's outline are not.
    fn awaits_text(&self) -> bool {
        match self {
            Self::ListText(_) => true,
            Self::Map(OpenMap { rest: Some(rest), pending: Some((Key::Name(name), _)), .. }) => rest.takes(name),
            _ => false,
        }
    }

    /// Gives the weight that is left, or None if it is text already.
    fn turn_into_text(&mut self, is_object: bool) -> Option<usize> {
        match self {
            Self::List(values, _) => {
                let mut json = "[".to_owned();
                values.iter().for_each(|value| text::push_item(&mut json, &text::of(value)));
                *self = Self::ListText(json);
                Some(0)
            }
            Self::Map(map) if map.rest.is_none() => {
                let rest = map.rest.insert(Fields::new(is_object));
                map.entries.retain(|entry| !rest.takes(&entry.key));
                map.entries.shrink_to_fit();
                let values = std::mem::take(&mut map.values);
                let of_keys: usize = values.keys().map(|name| NODE_BYTES + name.len()).sum();
                for (name, value) in values {
                    map.insert(name, value, None);
                }
                Some(of_keys + map.values.values().map(|value| Extent::of(value).bytes).sum::<usize>())
            }
            _ => None,
        }
    }
}

fn spend(allowance: &mut usize, extent: Extent, start: Position) -> Result<(), Error> {
    *allowance = allowance.checked_sub(extent.bytes).ok_or(Cause::TooManyAliases.at(start))?;
    Ok(())
}

impl OpenMap {
    /// Whether the key was set before. `json` stands for `value`.
    fn insert(&mut self, name: String, value: Value, json: Option<String>) -> bool {
        match &mut self.rest {
            Some(rest) if rest.takes(&name) => rest.insert(name, json.unwrap_or_else(|| text::of(&value))),
            _ => self.values.insert(name, value).is_some(),
        }
    }

    fn add(&mut self, Node { value, rest, place, .. }: Node, duplicates: &mut Vec<Error>) -> Result<(), Error> {
        match self.pending.take() {
            None => {
                let name = scalar::key_text(value).map_err(|cause| cause.at(place.start))?;
                self.pending = Some((Key::Name(name), place.start));
            }
            Some((Key::Merge, start)) => self.merge(value).map_err(|cause| cause.at(start))?,
            Some((Key::Name(name), start)) => {
                let key: Box<str> = name.as_str().into();
                if self.insert(name, value, rest) && !self.merged.remove(&*key) {
                    duplicates.push(Cause::DuplicateKey(key.to_string()).at(start));
                }
                if self.rest.as_ref().is_none_or(|rest| !rest.takes(&key)) {
                    self.entries.push(KeyPlace { key, start, value: place });
                }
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
                if !self.insert(key.clone(), value, None) {
                    self.merged.insert(key);
                }
            }
        }
        Ok(())
    }
}
