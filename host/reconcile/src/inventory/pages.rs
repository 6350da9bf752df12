//! An inventory in memory, cut into pages of bounded size. So one subject's change costs the same in a cluster of any
//! size, while subjects that arrive together share a write.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use crate::{ObjectKey, Record};

pub(super) const HEAD: u32 = 0;
/// A page takes no new subject beyond this many objects.
const FULL: usize = 250;
/// A subject that would grow a page beyond this many bytes moves to a later one.
const OVERFULL: usize = 256 << 10;

#[derive(Serialize, Deserialize)]
struct Line<S, R> {
    subject: S,
    objects: R,
}

#[derive(Default)]
pub(super) struct Page {
    /// For each subject, how many objects it has, and its line.
    lines: BTreeMap<ObjectKey, (usize, String)>,
    /// Subjects that moved here. Their old lines go only once this page is stored.
    pub(super) moved: Vec<(u32, ObjectKey)>,
    pub(super) edits: u64,
    pub(super) stored: u64,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) head: String,
    pub(super) subjects: HashMap<ObjectKey, (u32, Vec<Record>)>,
    pub(super) pages: BTreeMap<u32, Page>,
    pub(super) objects: usize,
}

impl State {
    pub(super) fn put(&mut self, subject: &ObjectKey, records: Vec<Record>) {
        let (old_page, old) = self.subjects.remove(subject).map_or((None, Vec::new()), |(page, old)| (Some(page), old));
        let line = serde_json::to_string(&Line { subject, objects: &records }).unwrap_or_default();
        let (last, open) = self.pages.last_key_value().map_or((HEAD, false), |(number, page)| {
            (*number, *number != HEAD && page.lines.values().map(|(count, _)| count).sum::<usize>() < FULL)
        });
        let others =
            |number| self.pages.get(&number).into_iter().flat_map(|page| &page.lines).filter(|own| own.0 != subject);
        let bytes = |number| others(number).map(|(_, (_, line))| line.len()).sum::<usize>();
        let fits = |number: &u32| records.is_empty() || bytes(*number) == 0 || bytes(*number) + line.len() <= OVERFULL;
        let number = old_page.into_iter().chain(open.then_some(last)).find(fits).unwrap_or(last + 1);
        self.objects = self.objects + records.len() - old.len();
        let page = self.pages.entry(number).or_default();
        page.edits += 1;
        page.moved.extend(old_page.filter(|old| *old != number).map(|old| (old, subject.clone())));
        if records.is_empty() {
            page.lines.remove(subject);
        } else {
            page.lines.insert(subject.clone(), (records.len(), line));
            self.subjects.insert(subject.clone(), (number, records));
        }
    }

    /// Pages come in ascending order, and a subject only ever moves to a later one.
    pub(super) fn read(&mut self, number: u32, text: String) -> serde_json::Result<()> {
        self.pages.entry(number).or_default();
        if number == HEAD {
            self.head = text;
            return Ok(());
        }
        for line in text.lines() {
            let Line::<ObjectKey, Vec<Record>> { subject, objects } = serde_json::from_str(line)?;
            self.objects += objects.len();
            self.pages.entry(number).or_default().lines.insert(subject.clone(), (objects.len(), line.to_owned()));
            if let Some((earlier, stale)) = self.subjects.insert(subject.clone(), (number, objects)) {
                self.objects -= stale.len();
                self.drop_stale_line(earlier, &subject);
            }
        }
        Ok(())
    }

    pub(super) fn drop_stale_line(&mut self, number: u32, subject: &ObjectKey) {
        let stale = self.subjects.get(subject).is_none_or(|(current, _)| *current != number);
        if let Some(page) = self.pages.get_mut(&number).filter(|_| stale) {
            page.lines.remove(subject);
            page.edits += 1;
        }
    }

    pub(super) fn text(&self, number: u32, page: &Page) -> String {
        if number == HEAD {
            return self.head.clone();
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
        let record = |n| Record {
            key: key(format!("{n:0200}")),
            api_version: "v1".to_owned(),
            uid: None,
            applied: None,
            invalid: None,
            discreet: None,
            outdated: None,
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
        let mut state = State::default();
        state.read(1, line.to_owned()).unwrap();
        let (subject, (_, objects)) = state.subjects.iter().next().unwrap();
        assert_eq!(serde_json::to_string(&Line { subject, objects }).unwrap(), line);
    }

    #[test]
    fn pages_stay_small_as_subjects_come_and_grow_and_a_restart_finds_each_subject_once() {
        let mut state = State::default();
        (0..120).for_each(|subject| state.put(&key(subject), records(5)));
        assert_eq!(state.pages.len(), 3);
        (0..10).for_each(|subject| state.put(&key(subject), records(500)));
        let mut restarted = State::default();
        for (number, page) in &state.pages {
            assert!(state.text(*number, page).len() <= OVERFULL);
            restarted.read(*number, state.text(*number, page)).unwrap();
        }
        assert_eq!(restarted.objects, 110 * 5 + 10 * 500);
        assert_eq!(restarted.subjects, state.subjects);
        assert_eq!(restarted.pages.values().map(|page| page.lines.len()).sum::<usize>(), 120);
    }
}
