//! The stored list of what one owner has generated.
//!
//! It is cut into pages of bounded size, so that one subject's change costs the same in a cluster of any size, while
//! subjects that arrive together share a write.

use std::collections::{BTreeMap, HashMap};

use kube::{
    Api, Client,
    api::{ApiResource, ListParams},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;
use witgate_api::resources::{InventorySpec, ObjectInventory};

use crate::{Digester, Endpoint, Grant, ObjectKey, Problem, Reason, Record, seal::Seal};

const HEAD: u32 = 0;
/// A page takes no new subject beyond this many objects.
const FULL: usize = 250;
/// A subject that would grow a page beyond this many bytes moves to a page of its own.
const OVERFULL: usize = 256 << 10;

#[derive(Serialize, Deserialize)]
struct Line<S, R> {
    subject: S,
    objects: R,
}

#[derive(Default)]
struct Page {
    /// For each subject, how many objects it has, and its line.
    lines: BTreeMap<ObjectKey, (usize, String)>,
    /// Subjects that moved here. Their old lines go only once this page is stored.
    moved: Vec<(u32, ObjectKey)>,
    edits: u64,
    stored: u64,
}

#[derive(Default)]
struct State {
    head: String,
    subjects: HashMap<ObjectKey, (u32, Vec<Record>)>,
    pages: BTreeMap<u32, Page>,
    objects: usize,
}

impl State {
    fn put(&mut self, subject: &ObjectKey, records: Vec<Record>) {
        let (old_page, old) = self.subjects.remove(subject).map_or((None, Vec::new()), |(page, old)| (Some(page), old));
        let line = serde_json::to_string(&Line { subject, objects: &records }).unwrap_or_default();
        let (last, open) = self.pages.last_key_value().map_or((HEAD, false), |(number, page)| {
            (*number, *number != HEAD && page.lines.values().map(|(count, _)| count).sum::<usize>() < FULL)
        });
        let others =
            |number| self.pages.get(&number).into_iter().flat_map(|page| &page.lines).filter(|own| own.0 != subject);
        let bytes = |number| others(number).map(|(_, (_, line))| line.len()).sum::<usize>();
        let fits = |number: &u32| records.is_empty() || bytes(*number) == 0 || bytes(*number) + line.len() <= OVERFULL;
        let number = old_page.or(open.then_some(last)).filter(fits).unwrap_or(last + 1);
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
    fn read(&mut self, number: u32, text: String) -> serde_json::Result<()> {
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

    fn drop_stale_line(&mut self, number: u32, subject: &ObjectKey) {
        let stale = self.subjects.get(subject).is_none_or(|(current, _)| *current != number);
        if let Some(page) = self.pages.get_mut(&number).filter(|_| stale) {
            page.lines.remove(subject);
            page.edits += 1;
        }
    }

    fn text(&self, number: u32, page: &Page) -> String {
        if number == HEAD {
            return self.head.clone();
        }
        page.lines.values().flat_map(|(_, line)| [line, "\n"]).collect()
    }

    fn first_unstored(&self, from: u32) -> Option<u32> {
        self.pages.range(from..).find(|(_, page)| page.stored < page.edits).map(|(number, _)| *number)
    }
}

/// Changes are made in memory, and stored by [`Self::flush`] or when an object is about to be created.
pub struct Inventory {
    owner: String,
    client: Client,
    namespace: String,
    /// Without one, the head can be neither read nor written.
    seal: Option<Seal>,
    state: Mutex<State>,
    writing: tokio::sync::Mutex<()>,
}

fn failed(error: &kube::Error) -> Problem {
    let grant = Grant::new(&ApiResource::erase::<ObjectInventory>(&()), Grant::KEEP);
    // Whatever the cause, it is not the owner's to fix.
    let problem = Problem { reason: Reason::Unavailable, grant: None, ..Problem::of_request(error, grant) };
    problem.about("cannot use the inventory")
}

impl Inventory {
    pub(crate) fn new(client: Client, namespace: &str, owner: &str) -> Self {
        let (owner, namespace) = (owner.to_owned(), namespace.to_owned());
        Self { owner, client, namespace, seal: None, state: Mutex::default(), writing: tokio::sync::Mutex::default() }
    }

    pub(crate) fn unsealed(mut self, seal: &Seal) -> Self {
        let head = &mut self.state.get_mut().head;
        *head = seal.open(&self.owner, head).unwrap_or_default();
        Self { seal: Some(seal.clone()), ..self }
    }

    /// Every inventory in witgate's namespace.
    pub async fn load(client: &Client, namespace: &str) -> Result<Vec<Self>, Problem> {
        let api = Api::<ObjectInventory>::namespaced(client.clone(), namespace);
        let (mut parameters, mut pages) = (ListParams::default().limit(50), Vec::new());
        loop {
            let list = api.list(&parameters).await.map_err(|error| failed(&error))?;
            pages.extend(list.items.into_iter().map(|page| page.spec));
            parameters.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
            if parameters.continue_token.is_none() {
                break;
            }
        }
        pages.sort_by_key(|page| page.page);
        let mut all = BTreeMap::new();
        for InventorySpec { owner, page, records } in pages {
            let inventory = all.entry(owner.clone()).or_insert_with(|| Self::new(client.clone(), namespace, &owner));
            if let Err(error) = inventory.state.get_mut().read(page, records) {
                tracing::warn!(owner, page, %error, "part of an inventory cannot be read, so its objects will not be pruned");
            }
        }
        Ok(all.into_values().collect())
    }

    pub fn owner(&self) -> &str {
        &self.owner
    }

    /// What the owner keeps beside its objects, or nothing.
    pub fn head(&self) -> String {
        self.seal.as_ref().map(|_| self.state.lock().head.clone()).unwrap_or_default()
    }

    /// Stores the head at once. An empty one is deleted.
    pub async fn store_head(&self, head: String) -> Result<(), Problem> {
        {
            let mut state = self.state.lock();
            // One that was sealed with a lost key reads as empty, and must still be deleted.
            if state.head != head || head.is_empty() {
                state.head = head;
                state.pages.entry(HEAD).or_default().edits += 1;
            }
        }
        self.store(HEAD).await
    }

    pub fn subjects(&self) -> Vec<ObjectKey> {
        self.state.lock().subjects.keys().cloned().collect()
    }

    /// How many objects are listed.
    pub fn objects(&self) -> usize {
        self.state.lock().objects
    }

    pub fn records(&self, subject: &ObjectKey) -> Vec<Record> {
        self.state.lock().subjects.get(subject).map(|(_, records)| records.clone()).unwrap_or_default()
    }

    pub(crate) fn put(&self, subject: &ObjectKey, records: &[Record]) {
        let mut state = self.state.lock();
        if state.subjects.get(subject).map_or(&[][..], |(_, own)| own) != records {
            state.put(subject, records.to_vec());
        }
    }

    /// Returns once the records are stored.
    pub(crate) async fn commit(&self, subject: &ObjectKey, records: &[Record]) -> Result<(), Problem> {
        self.put(subject, records);
        let number = self.state.lock().subjects.get(subject).map(|(number, _)| *number);
        match number {
            Some(number) => self.store(number).await,
            None => Ok(()),
        }
    }

    pub fn is_stored(&self) -> bool {
        self.state.lock().first_unstored(HEAD).is_none()
    }

    /// Stores each changed page once.
    pub async fn flush(&self) -> Result<(), Problem> {
        let mut from = HEAD;
        loop {
            let Some(number) = self.state.lock().first_unstored(from) else { return Ok(()) };
            self.store(number).await?;
            from = number + 1;
        }
    }

    /// Callers that arrive during a write share the next one.
    async fn store(&self, number: u32) -> Result<(), Problem> {
        let needed =
            self.state.lock().pages.get(&number).filter(|page| page.stored < page.edits).map(|page| page.edits);
        let Some(needed) = needed else { return Ok(()) };
        let _turn = self.writing.lock().await;
        let (edits, moved, records) = {
            let state = self.state.lock();
            let Some(page) = state.pages.get(&number).filter(|page| page.stored < needed) else { return Ok(()) };
            (page.edits, page.moved.len(), state.text(number, page))
        };
        self.write(number, records).await.map_err(|error| failed(&error))?;
        let mut state = self.state.lock();
        let page = state.pages.entry(number).or_default();
        page.stored = edits;
        for (earlier, subject) in page.moved.drain(..moved).collect::<Vec<_>>() {
            state.drop_stale_line(earlier, &subject);
        }
        Ok(())
    }

    async fn write(&self, page: u32, records: String) -> kube::Result<()> {
        let readable = self.owner.chars().take(60).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' });
        let readable = readable.collect::<String>().to_ascii_lowercase();
        let name = format!("{readable}-{}-{page}", Digester::default().digest(json!(self.owner)));
        let resource = ApiResource::erase::<ObjectInventory>(&());
        let endpoint = Endpoint::new(self.client.clone(), &resource, Some(&self.namespace), &name);
        if records.is_empty() {
            return endpoint.delete(None).await;
        }
        let records = if page == HEAD {
            self.seal.as_ref().and_then(|seal| seal.close(&self.owner, &records))
        } else {
            Some(records)
        };
        let records = records.ok_or_else(|| kube::Error::Service("the head cannot be encrypted".into()))?;
        let object = ObjectInventory::new(&name, InventorySpec { owner: self.owner.clone(), page, records });
        endpoint.apply(&json!(object), false).await.map(drop)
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
        };
        (0..count).map(record).collect()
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
