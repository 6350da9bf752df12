//! An inventory in memory, cut into pages of bounded size. So one subject's change costs the same in a cluster of any
//! size, while subjects that arrive together share a write.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};
use witgate_cluster::Moment;

use crate::{ObjectKey, Record};

pub(super) const STATE_PAGE: u32 = 0;
/// A page takes no new line, and a line no new object, beyond this many objects.
const FULL: usize = 250;
/// A line that would grow a page beyond this many bytes moves to a later one.
const OVERFULL: usize = 256 << 10;

/// A subject, and which of its lines. An object never changes lines, since two pages cannot be written at once.
type LineKey = (ObjectKey, u32);

#[derive(Serialize, Deserialize)]
struct Line<S, R> {
    subject: S,
    #[serde(default, skip_serializing_if = "is_first")]
    part: u32,
    objects: R,
}

fn is_first(part: &u32) -> bool {
    *part == 0
}

/// Tells one stored state of a page from the next: its UID and its generation.
pub(crate) type PageVersion = (Option<String>, Option<i64>);

#[derive(Default)]
pub(super) struct Page {
    /// How many objects each line has, and its text.
    lines: BTreeMap<LineKey, (usize, String)>,
    /// Lines that moved here. They go from their old pages only once this one is stored.
    pub(super) moved: Vec<(u32, LineKey)>,
    pub(super) edits: u64,
    pub(super) stored: u64,
    /// As it was last read or written, while it exists.
    pub(super) version: Option<(PageVersion, Moment)>,
}

/// The records of one line, and the number of its page.
#[derive(Debug, PartialEq)]
pub(super) struct Part {
    number: u32,
    pub(super) page: u32,
    records: Vec<Record>,
}

#[derive(Default)]
pub(super) struct Contents {
    pub(super) owner_state: String,
    /// Each subject's lines, in order. Most subjects have one, for which a map would take ten times the memory.
    pub(super) subjects: HashMap<ObjectKey, Vec<Part>>,
    pub(super) pages: BTreeMap<u32, Page>,
    pub(super) objects: usize,
    /// The names of pages from elsewhere that have been merged in. They are deleted once all is stored.
    pub(super) merged: Vec<String>,
}

impl Contents {
    pub(super) fn lines(&self, subject: &ObjectKey) -> impl Iterator<Item = &Part> {
        self.subjects.get(subject).into_iter().flatten()
    }

    pub(super) fn records(&self, subject: &ObjectKey) -> impl Iterator<Item = &Record> {
        self.lines(subject).flat_map(|part| &part.records)
    }

    pub(super) fn put(&mut self, subject: &ObjectKey, records: &[Record]) {
        let records = records.iter().filter(|record| record.is_worth_storing());
        if self.records(subject).eq(records.clone()) {
            return;
        }
        let mut parts: BTreeMap<_, Vec<&Record>> = self.lines(subject).map(|part| (part.number, Vec::new())).collect();
        let placed = self.lines(subject).flat_map(|part| part.records.iter().map(|old| (&old.key, part.number)));
        let placed: HashMap<_, _> = placed.collect();
        let mut new = Vec::new();
        for record in records {
            match placed.get(&record.key) {
                Some(part) => parts.entry(*part).or_default().push(record),
                None => new.push(record),
            }
        }
        let edits = |record: &&Record| record.edits.as_deref().map_or(0, str::len);
        for record in new {
            let has_room = |line: &[&Record]| line.len() < FULL && line.iter().map(edits).sum::<usize>() < OVERFULL;
            let part = parts.last_key_value().map_or(0, |(part, line)| part + u32::from(!has_room(line)));
            parts.entry(part).or_default().push(record);
        }
        for (part, records) in parts {
            self.put_line((subject.clone(), part), &records);
        }
    }

    fn put_line(&mut self, key: LineKey, records: &[&Record]) {
        let (subject, part) = (&key.0, key.1);
        let old = self.lines(subject).find(|old| old.number == part);
        if old.is_some_and(|old| old.records.iter().eq(records.iter().copied())) {
            return;
        }
        let old_page = old.map(|old| old.page);
        let line = serde_json::to_string(&Line { subject, part, objects: records }).unwrap_or_default();
        let (last, open) = self.pages.last_key_value().map_or((STATE_PAGE, false), |(number, page)| {
            (*number, *number != STATE_PAGE && page.lines.values().map(|(count, _)| count).sum::<usize>() < FULL)
        });
        let fits = |number: &u32| {
            let others = self.pages.get(number).into_iter().flat_map(|page| &page.lines).filter(|line| *line.0 != key);
            let bytes: usize = others.map(|(_, (_, line))| line.len()).sum();
            records.is_empty() || bytes == 0 || bytes + line.len() <= OVERFULL
        };
        let number = old_page.into_iter().chain(open.then_some(last)).find(fits).unwrap_or(last + 1);
        self.take_part(&key);
        let page = self.pages.entry(number).or_default();
        page.edits += 1;
        if let Some(old_page) = old_page.filter(|old| *old != number) {
            page.moved.push((old_page, key.clone()));
        }
        if records.is_empty() {
            page.lines.remove(&key);
        } else {
            self.add_line(key, number, records.iter().copied().cloned().collect(), line);
        }
    }

    /// Leaves the line's text in its page.
    fn take_part(&mut self, (subject, number): &LineKey) -> Option<Part> {
        let parts = self.subjects.get_mut(subject)?;
        let part = parts.remove(parts.iter().position(|part| part.number == *number)?);
        if parts.is_empty() {
            self.subjects.remove(subject);
        }
        self.objects -= part.records.len();
        Some(part)
    }

    fn add_line(&mut self, key: LineKey, page: u32, records: Vec<Record>, text: String) {
        let (subject, number) = (key.0.clone(), key.1);
        let count = records.len();
        let parts = self.subjects.entry(subject).or_default();
        parts.insert(parts.partition_point(|part| part.number < number), Part { number, page, records });
        self.objects += count;
        self.pages.entry(page).or_default().lines.insert(key, (count, text));
    }

    /// Pages come in ascending order, and a line only ever moves to a later one.
    pub(super) fn read(&mut self, number: u32, text: String) -> serde_json::Result<()> {
        self.pages.entry(number).or_default();
        if number == STATE_PAGE {
            self.owner_state = text;
            return Ok(());
        }
        for line in text.lines() {
            let Line::<ObjectKey, Box<[Record]>> { subject, part, objects } = serde_json::from_str(line)?;
            let key = (subject, part);
            let stale = self.take_part(&key);
            self.add_line(key.clone(), number, objects.into(), line.to_owned());
            if let Some(stale) = stale {
                self.drop_stale_line(stale.page, &key);
            }
        }
        Ok(())
    }

    /// Takes in what another cluster, or version 0.1.0, has stored for the same owner. It counts as unconfirmed.
    pub(super) fn merge(&mut self, other: Self) {
        if self.owner_state.is_empty() && !other.owner_state.is_empty() {
            self.owner_state.clone_from(&other.owner_state);
            self.pages.entry(STATE_PAGE).or_default().edits += 1;
        }
        for subject in other.subjects.keys() {
            let mut records: Vec<_> = self.records(subject).cloned().collect();
            for theirs in other.records(subject) {
                let theirs = Record { unconfirmed: true, ..theirs.clone() };
                match records.iter_mut().find(|record| record.key == theirs.key) {
                    Some(ours) => ours.merge(theirs),
                    None => records.push(theirs),
                }
            }
            self.put(subject, &records);
        }
    }

    pub(super) fn drop_stale_line(&mut self, number: u32, key: &LineKey) {
        let stale = self.lines(&key.0).all(|part| part.number != key.1 || part.page != number);
        if let Some(page) = self.pages.get_mut(&number).filter(|_| stale) {
            page.lines.remove(key);
            page.edits += 1;
        }
    }

    pub(super) fn text(&self, number: u32, page: &Page) -> String {
        if number == STATE_PAGE {
            return self.owner_state.clone();
        }
        page.lines.values().flat_map(|(_, line)| [line, "\n"]).collect()
    }

    pub(super) fn first_unstored(&self, from: u32) -> Option<u32> {
        self.pages.range(from..).find(|(_, page)| page.stored < page.edits).map(|(number, _)| *number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(name: impl ToString) -> ObjectKey {
        ObjectKey { group: String::new(), kind: "ConfigMap".to_owned(), namespace: None, name: name.to_string() }
    }

    fn records(count: usize) -> Vec<Record> {
        let record = |n| {
            let stored = serde_json::json!({"kind": "ConfigMap", "name": format!("{n:0200}"), "apiVersion": "v1"});
            serde_json::from_value(stored).unwrap()
        };
        (0..count).map(record).collect()
    }

    #[test]
    fn a_line_of_the_first_version_is_read_and_would_be_written_the_same() {
        let line = concat!(
            r#"{"subject":{"kind":"Namespace","name":"a"},"objects":[{"kind":"ConfigMap","namespace":"a","name":"b","#,
            r#""apiVersion":"v1","uid":"1","applied":{"desired":"0123456789abcdef01234567","#,
            r#""form":{"own":"76543210fedcba9876543210"}}}]}"#,
        );
        let mut state = Contents::default();
        state.read(1, line.to_owned()).unwrap();
        let (subject, lines) = state.subjects.iter().next().unwrap();
        assert_eq!(serde_json::to_string(&Line { subject, part: 0, objects: &lines[0].records }).unwrap(), line);
    }

    #[test]
    fn pages_stay_small_as_subjects_come_and_grow_and_a_restart_finds_each_subject_once() {
        let mut state = Contents::default();
        (0..120).for_each(|subject| state.put(&key(subject), &records(5)));
        assert_eq!(state.pages.len(), 3);
        (0..10).for_each(|subject| state.put(&key(subject), &records(5000)));
        let mut restarted = Contents::default();
        for (number, page) in &state.pages {
            assert!(state.text(*number, page).len() <= OVERFULL);
            restarted.read(*number, state.text(*number, page)).unwrap();
        }
        assert_eq!(restarted.objects, 110 * 5 + 10 * 5000);
        assert_eq!(restarted.subjects, state.subjects);
        assert_eq!(restarted.pages.values().map(|page| page.lines.len()).sum::<usize>(), 110 + 10 * 5000 / FULL);
    }
}
