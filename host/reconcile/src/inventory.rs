//! The stored list of what one owner has generated.

mod pages;
mod store;
mod watching;

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;

use self::pages::{HEAD, State};
pub(crate) use self::{store::Store, watching::PageWatch};
use crate::{Desired, Holder, ObjectKey, Problem, Reason, Record, edits::Edit, seal::Seal};

/// Of one subject's outdated forms, which must fit in a page.
const OUTDATED_BYTES: usize = 768 << 10;
/// Of what is recorded about the fields that are set in one object.
const EDITS_BYTES: usize = 256 << 10;

/// Changes are made in memory, and stored by [`Self::flush`] or when an object is about to be created.
pub struct Inventory {
    owner: String,
    store: Store,
    /// Without one, the head can be neither read nor written.
    seal: Option<Seal>,
    state: Mutex<State>,
    writing: tokio::sync::Mutex<()>,
}

impl Inventory {
    pub(crate) fn new(store: Store, owner: &str) -> Self {
        let (owner, writing) = (owner.to_owned(), tokio::sync::Mutex::default());
        Self { owner, store, seal: None, state: Mutex::default(), writing }
    }

    pub(crate) fn unsealed(mut self, seal: &Seal) -> Self {
        let head = &mut self.state.get_mut().head;
        *head = seal.open(&self.owner, head).unwrap_or_default();
        Self { seal: Some(seal.clone()), ..self }
    }

    /// Every inventory in witgate's namespace.
    pub async fn load(client: &kube::Client, namespace: &str) -> Result<Vec<Self>, Problem> {
        Store::open(client.clone(), namespace).await?.load().await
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
        self.state.lock().records(subject).cloned().collect()
    }

    pub(crate) fn lists(&self, subject: &ObjectKey, key: &ObjectKey) -> bool {
        self.state.lock().records(subject).any(|record| record.key == *key)
    }

    /// Whether any of its objects may hold what a render took from a Secret. It looks at every record.
    pub fn has_read_secrets(&self) -> bool {
        self.has_any(|record| record.discreet.is_some())
    }

    /// Whether it lists fields that are set in others' objects. It looks at every record.
    pub fn has_fields(&self) -> bool {
        self.has_any(|record| record.edits.is_some())
    }

    fn has_any(&self, holds: fn(&Record) -> bool) -> bool {
        let state = self.state.lock();
        state.subjects.keys().any(|subject| state.records(subject).any(holds))
    }

    pub fn holders(&self) -> Vec<Holder> {
        let owner: Arc<str> = self.owner().into();
        self.subjects().into_iter().map(|subject| Holder { owner: owner.clone(), subject: subject.into() }).collect()
    }

    pub(crate) fn listed(&self) -> Vec<(Holder, Record)> {
        let of_holder =
            |holder: Holder| self.records(&holder.subject).into_iter().map(move |record| (holder.clone(), record));
        self.holders().into_iter().flat_map(of_holder).collect()
    }

    /// Keeps these subjects' objects from being pruned until a render has given them again.
    pub fn unconfirm(&self, is_affected: impl Fn(&ObjectKey) -> bool) {
        for subject in self.subjects().into_iter().filter(is_affected) {
            let mut records = self.records(&subject);
            records.iter_mut().for_each(|record| record.unconfirmed = true);
            self.put(&subject, &records);
        }
    }

    fn open_edits(&self, line: &str) -> Option<Vec<Edit>> {
        let decrypted = || serde_json::from_str(&self.seal.as_ref()?.open(&self.owner, line)?).ok();
        serde_json::from_str(line).ok().or_else(decrypted)
    }

    /// Nothing, if any of the record's edits are encrypted with a key that is not at hand.
    pub(crate) fn edits(&self, record: &Record) -> Option<Vec<Edit>> {
        let lines = record.edit_lines().map(|line| self.open_edits(line));
        Some(lines.collect::<Option<Vec<_>>>()?.concat())
    }

    /// Whether some of the record's edits were encrypted with an earlier key.
    pub(crate) fn has_lost_edits(&self, record: &Record) -> bool {
        self.seal.is_some() && self.edits(record).is_none()
    }

    /// The recorded edits that can be read, if they were made in `live`.
    pub(crate) fn edits_in(&self, record: &Record, live: &Value) -> Vec<Edit> {
        let lines = record.edit_lines().filter(|_| record.may_be_of(live));
        lines.filter_map(|line| self.open_edits(line)).flatten().collect()
    }

    /// Records `edits` as those that were made in `live`. Edits that another key encrypted stay beside them, because
    /// a restore may bring that key back.
    pub(crate) fn record_edits(
        &self,
        record: &mut Record,
        live: &Value,
        edits: &[Edit],
        is_confidential: bool,
    ) -> Result<(), Problem> {
        let is_lost = |line: &&str| record.may_be_of(live) && self.open_edits(line).is_none();
        let mut lines: Vec<_> = record.edit_lines().filter(is_lost).map(str::to_owned).collect();
        if lines.is_empty() || edits.iter().any(Edit::has_changed_object) {
            let mut text = serde_json::to_string(edits).ok().filter(|text| text.len() <= EDITS_BYTES);
            if is_confidential {
                text = text.and_then(|text| self.seal.as_ref()?.close(&self.owner, &text));
            }
            let message = "it sets more fields, or overwrites larger values, than can be recorded";
            lines.push(text.ok_or_else(|| Problem::new(Reason::Invalid, message))?);
        }
        record.edits = Some(lines.join("\n").into());
        record.uid = live["metadata"]["uid"].as_str().map(str::to_owned);
        Ok(())
    }

    /// Keeps the applied ones among `forms` with their records, since after a restart no render would give them.
    pub fn keep_outdated(&self, subject: &ObjectKey, forms: &[Desired]) {
        let (Some(seal), mut records) = (&self.seal, self.records(subject)) else { return };
        let kept: usize = records.iter().filter_map(|record| record.outdated.as_deref()).map(str::len).sum();
        let mut room = OUTDATED_BYTES.saturating_sub(kept);
        for record in records.iter_mut().filter(|record| record.outdated.is_none()) {
            let form =
                forms.iter().find(|form| form.key == record.key && record.has_applied(form) && form.size() < room);
            let sealed = form.and_then(|form| seal.close(&self.owner, &serde_json::to_string(form).ok()?));
            if let Some(sealed) = sealed.filter(|sealed| sealed.len() <= room) {
                room -= sealed.len();
                record.outdated = Some(sealed.into());
            }
        }
        self.put(subject, &records);
    }

    pub fn outdated(&self, subject: &ObjectKey) -> Vec<Desired> {
        let sealed: Vec<_> = self.state.lock().records(subject).filter_map(|record| record.outdated.clone()).collect();
        let open = |sealed: &Arc<str>| serde_json::from_str(&self.seal.as_ref()?.open(&self.owner, sealed)?).ok();
        sealed.iter().filter_map(open).collect()
    }

    pub(crate) fn put(&self, subject: &ObjectKey, records: &[Record]) {
        self.state.lock().put(subject, records);
    }

    /// Returns once the records are stored.
    pub(crate) async fn commit(&self, subject: &ObjectKey, records: &[Record]) -> Result<(), Problem> {
        self.put(subject, records);
        let numbers = self.state.lock().pages_of(subject);
        for number in numbers {
            self.store(number).await?;
        }
        Ok(())
    }

    /// Stores each changed page once.
    pub async fn flush(&self) -> Result<(), Problem> {
        let mut from = HEAD;
        while let Some(number) = { self.state.lock().first_unstored(from) } {
            self.store(number).await?;
            from = number + 1;
        }
        while let Some(name) = { self.state.lock().merged.last().cloned() } {
            self.store.delete(&name).await?;
            self.state.lock().merged.retain(|other| *other != name);
        }
        Ok(())
    }

    /// Callers that arrive during a write share the next one.
    async fn store(&self, number: u32) -> Result<(), Problem> {
        let needed =
            self.state.lock().pages.get(&number).filter(|page| page.stored < page.edits).map(|page| page.edits);
        let Some(needed) = needed else { return Ok(()) };
        let _turn = self.writing.lock().await;
        let (edits, moved, mut records) = {
            let state = self.state.lock();
            let Some(page) = state.pages.get(&number).filter(|page| page.stored < needed) else { return Ok(()) };
            (page.edits, page.moved.len(), state.text(number, page))
        };
        if number == HEAD && !records.is_empty() {
            let sealed = self.seal.as_ref().and_then(|seal| seal.close(&self.owner, &records));
            records = sealed.ok_or_else(|| Problem::new(Reason::Unavailable, "the head cannot be encrypted"))?;
        }
        let stamp = self.store.write(&self.owner, number, records).await?;
        let mut state = self.state.lock();
        let page = state.pages.entry(number).or_default();
        (page.stored, page.stamp) = (edits, stamp);
        for (earlier, line) in page.moved.drain(..moved).collect::<Vec<_>>() {
            state.drop_stale_line(earlier, &line);
        }
        Ok(())
    }
}
