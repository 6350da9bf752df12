//! A document as text and bytes, which take about a twentieth of the memory of its trees.

use serde_json::Value;

use crate::{
    Document, Position,
    document::{Inside, KeyPlace, Place},
};

/// A [`Document`]'s value, positions and [items](Document::items).
#[derive(Clone, Debug)]
pub struct Compact {
    json: Box<str>,
    /// Each place is its start, a tag, and then the places inside it.
    places: Box<[u8]>,
    items: Box<[Item]>,
}

/// A map that was taken out of a document's list.
#[derive(Clone, Debug)]
pub struct Item {
    pub index: usize,
    pub document: Compact,
    /// As [`Document::rest`].
    pub rest: Option<Box<str>>,
    /// Bytes of memory that it took as a tree.
    pub(crate) weight: usize,
}

const NOTHING: usize = 0;
const LINES: usize = 1;
const ITEMS: usize = 2;
const ENTRIES: usize = 3;

impl Compact {
    pub(crate) fn new(value: &Value, place: &Place, items: Vec<Item>) -> Self {
        let mut places = Vec::new();
        write_place(&mut places, place);
        // The copies have no spare room, which an allocator need not give back when asked to shrink.
        let json = crate::text::of(value);
        Self { json: json.as_str().into(), places: places.as_slice().into(), items: items.into() }
    }

    pub fn value(&self) -> Value {
        // serde_json takes a map with such a key for something else.
        let value = if self.json.contains("$serde_json::private::") {
            crate::parse(&self.json).ok().and_then(|mut documents| documents.pop()).map(|document| document.value)
        } else {
            serde_json::from_str(&self.json).ok()
        };
        value.unwrap_or_default()
    }

    /// The value and its positions, without the items that were taken out.
    pub fn unpacked(&self) -> Document {
        let place = read_place(&mut &*self.places);
        Document {
            value: self.value(),
            rest: None,
            duplicates: Vec::new(),
            copied: 0,
            items: Vec::new(),
            weight: 0,
            place,
        }
    }

    /// The item that was taken out at `index`.
    pub fn item(&self, index: usize) -> Option<&Self> {
        self.items.binary_search_by_key(&index, |item| item.index).ok().map(|found| &self.items[found].document)
    }
}

impl From<Document> for Compact {
    fn from(document: Document) -> Self {
        Self::new(&document.value, &document.place, document.items)
    }
}

fn write_place(out: &mut Vec<u8>, Place { start: (line, column), inside }: &Place) {
    write_numbers(out, &[*line, *column]);
    match inside {
        Inside::Nothing => write_numbers(out, &[NOTHING]),
        Inside::Lines => write_numbers(out, &[LINES]),
        Inside::Items(items) => {
            write_numbers(out, &[ITEMS, items.len()]);
            items.iter().for_each(|item| write_place(out, item));
        }
        Inside::Entries(entries) => {
            write_numbers(out, &[ENTRIES, entries.len()]);
            for KeyPlace { key, start: (line, column), value } in entries {
                write_numbers(out, &[*line, *column, key.len()]);
                out.extend(key.bytes());
                write_place(out, value);
            }
        }
    }
}

fn read_place(bytes: &mut &[u8]) -> Place {
    let start = read_position(bytes);
    let inside = match read_number(bytes) {
        LINES => Inside::Lines,
        ITEMS => Inside::Items((0..read_number(bytes)).map(|_| read_place(bytes)).collect()),
        ENTRIES => Inside::Entries((0..read_number(bytes)).map(|_| read_entry(bytes)).collect()),
        _ => Inside::Nothing,
    };
    Place { start, inside }
}

fn read_entry(bytes: &mut &[u8]) -> KeyPlace {
    let (start, length) = (read_position(bytes), read_number(bytes));
    let key = String::from_utf8_lossy(bytes.split_off(..length).unwrap_or_default()).into();
    KeyPlace { key, start, value: read_place(bytes) }
}

fn read_position(bytes: &mut &[u8]) -> Position {
    (read_number(bytes), read_number(bytes))
}

/// Seven bits to a byte, the lowest first. The eighth bit says that more follow.
fn write_numbers(out: &mut Vec<u8>, numbers: &[usize]) {
    for mut number in numbers.iter().copied() {
        while number >= 0x80 {
            out.push(number as u8 | 0x80);
            number >>= 7;
        }
        out.push(number as u8);
    }
}

fn read_number(bytes: &mut &[u8]) -> usize {
    let length = bytes.iter().position(|byte| *byte < 0x80).map_or(0, |last| last + 1);
    let own = bytes.split_off(..length).unwrap_or_default();
    own.iter().rev().fold(0, |number, byte| number << 7 | usize::from(byte & 0x7f))
}
