//! The stored list of what one owner has generated.

mod pages;
mod store;

use std::sync::Arc;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;

use self::pages::{Contents, STATE_PAGE};
pub(crate) use self::store::{PageWatch, Store};
use crate::{Desired, Holder, ObjectKey, Problem, Reason, Record, digest::Cipher, edits::Edit};

/// The limit for one subject's outdated forms, which must fit in a page.
const OUTDATED_BYTES: usize = 768 << 10;
/// The limit for the recorded edits of one object.
const EDITS_BYTES: usize = 256 << 10;

/// Changes are made in memory, and stored by [`Self::flush`] or when an object is about to be created.
pub struct Inventory {
    pub owner: Arc<str>,
    store: Store,
    /// Without a cipher, the owner's state can be neither read nor written.
    cipher: Option<Cipher>,
    contents: Mutex<Contents>,
    writing: tokio::sync::Mutex<()>,
}

impl Inventory {
    pub(crate) fn new(store: Store, owner: &str) -> Self {
        Self { owner: owner.into(), store, cipher: None, contents: Mutex::default(), writing: Default::default() }
    }

    pub(crate) fn with_cipher(mut self, cipher: &Cipher) -> Self {
        let state = &mut self.contents.get_mut().owner_state;
        *state = cipher.decrypt(&self.owner, state).unwrap_or_default();
        Self { cipher: Some(cipher.clone()), ..self }
    }

    /// Every inventory in witgate's namespace.
    pub async fn load(client: &kube::Client, namespace: &str) -> Result<Vec<Self>, Problem> {
        Store::open(client.clone(), namespace).await?.load().await
    }

    /// What the owner stores in page 0, such as its last good revisions. It is empty if there is none.
    pub fn owner_state(&self) -> String {
        self.cipher.as_ref().map(|_| self.contents.lock().owner_state.clone()).unwrap_or_default()
    }

    /// Stores the state at once. An empty state deletes page 0.
    pub async fn store_owner_state(&self, owner_state: String) -> Result<(), Problem> {
        {
            let mut contents = self.contents.lock();
            // A state that was encrypted with a lost key reads as empty, and must still be deleted.
            if contents.owner_state != owner_state || owner_state.is_empty() {
                contents.owner_state = owner_state;
                contents.pages.entry(STATE_PAGE).or_default().edits += 1;
            }
        }
        self.store(STATE_PAGE).await
    }

    pub fn subjects(&self) -> Vec<ObjectKey> {
        self.contents.lock().subjects.keys().cloned().collect()
    }

    /// How many objects are listed.
    pub fn objects(&self) -> usize {
        self.contents.lock().objects
    }

    pub fn records(&self, subject: &ObjectKey) -> Vec<Record> {
        self.contents.lock().records(subject).cloned().collect()
    }

    pub(crate) fn lists(&self, subject: &ObjectKey, key: &ObjectKey) -> bool {
        self.contents.lock().records(subject).any(|record| record.key == *key)
    }

    /// Whether any of its objects may hold what a render took from a Secret. It looks at every record.
    pub fn has_read_secrets(&self) -> bool {
        self.has_any(|record| record.redacted_key.is_some())
    }

    /// Whether it lists fields that are set in others' objects. It looks at every record.
    pub fn has_fields(&self) -> bool {
        self.has_any(|record| record.edits.is_some())
    }

    fn has_any(&self, holds: fn(&Record) -> bool) -> bool {
        let contents = self.contents.lock();
        contents.subjects.keys().any(|subject| contents.records(subject).any(holds))
    }

    pub fn holder(&self, subject: impl Into<Arc<ObjectKey>>) -> Holder {
        Holder { owner: self.owner.clone(), subject: subject.into() }
    }

    pub(crate) fn listed(&self) -> Vec<(Holder, Record)> {
        let of_holder =
            |holder: Holder| self.records(&holder.subject).into_iter().map(move |record| (holder.clone(), record));
        self.subjects().into_iter().map(|subject| self.holder(subject)).flat_map(of_holder).collect()
    }

    /// Keeps these subjects' objects from being pruned until a render has given them again.
    pub fn unconfirm(&self, is_affected: impl Fn(&ObjectKey) -> bool) {
        for subject in self.subjects().into_iter().filter(is_affected) {
            let mut records = self.records(&subject);
            for record in &mut records {
                record.unconfirmed = true;
            }
            self.put(&subject, &records);
        }
    }

    fn encrypt(&self, text: &str) -> Option<String> {
        self.cipher.as_ref()?.encrypt(&self.owner, text)
    }

    fn decrypt_json<T: DeserializeOwned>(&self, encrypted: &str) -> Option<T> {
        serde_json::from_str(&self.cipher.as_ref()?.decrypt(&self.owner, encrypted)?).ok()
    }

    fn read_edits(&self, line: &str) -> Option<Vec<Edit>> {
        serde_json::from_str(line).ok().or_else(|| self.decrypt_json(line))
    }

    /// None, if any of the record's edits are encrypted with a key that is missing.
    pub(crate) fn edits(&self, record: &Record) -> Option<Vec<Edit>> {
        let lines = record.edit_lines().map(|line| self.read_edits(line));
        Some(lines.collect::<Option<Vec<_>>>()?.concat())
    }

    /// Whether some of the record's edits were encrypted with an earlier key.
    pub(crate) fn has_lost_edits(&self, record: &Record) -> bool {
        self.cipher.is_some() && self.edits(record).is_none()
    }

    /// The recorded edits that can be read, if they were made in `live`.
    pub(crate) fn edits_in(&self, record: &Record, live: &Value) -> Vec<Edit> {
        let lines = record.edit_lines().filter(|_| record.may_be_of(live));
        lines.filter_map(|line| self.read_edits(line)).flatten().collect()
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
        let is_lost = |line: &&str| record.may_be_of(live) && self.read_edits(line).is_none();
        let mut lines: Vec<_> = record.edit_lines().filter(is_lost).map(str::to_owned).collect();
        if lines.is_empty() || edits.iter().any(Edit::has_changed_object) {
            let mut text = serde_json::to_string(edits).ok().filter(|text| text.len() <= EDITS_BYTES);
            if is_confidential {
                text = text.and_then(|text| self.encrypt(&text));
            }
            let message = "it sets more fields, or overwrites larger values, than can be recorded";
            lines.push(text.ok_or_else(|| Problem::new(Reason::Invalid, message))?);
        }
        record.edits = Some(lines.join("\n").into());
        record.uid = live["metadata"]["uid"].as_str().map(str::to_owned);
        Ok(())
    }

    /// Stores each of `forms` that is applied with its record, since no render would give it after a restart.
    pub fn keep_outdated(&self, subject: &ObjectKey, forms: &[Desired]) {
        let mut records = self.records(subject);
        let kept: usize = records.iter().filter_map(|record| record.outdated.as_deref()).map(str::len).sum();
        let mut room = OUTDATED_BYTES.saturating_sub(kept);
        for record in records.iter_mut().filter(|record| record.outdated.is_none()) {
            let form =
                forms.iter().find(|form| form.key == record.key && record.has_applied(form) && form.size() < room);
            let encrypted = form.and_then(|form| self.encrypt(&serde_json::to_string(form).ok()?));
            if let Some(encrypted) = encrypted.filter(|encrypted| encrypted.len() <= room) {
                room -= encrypted.len();
                record.outdated = Some(encrypted.into());
            }
        }
        self.put(subject, &records);
    }

    pub fn outdated(&self, subject: &ObjectKey) -> Vec<Desired> {
        let encrypted: Vec<_> =
            self.contents.lock().records(subject).filter_map(|record| record.outdated.clone()).collect();
        encrypted.iter().filter_map(|form| self.decrypt_json(form)).collect()
    }

    pub(crate) fn put(&self, subject: &ObjectKey, records: &[Record]) {
        self.contents.lock().put(subject, records);
    }

    /// Returns once the records are stored.
    pub(crate) async fn commit(&self, subject: &ObjectKey, records: &[Record]) -> Result<(), Problem> {
        self.put(subject, records);
        let numbers: Vec<_> = self.contents.lock().lines(subject).map(|part| part.page).collect();
        for number in numbers {
            self.store(number).await?;
        }
        Ok(())
    }

    /// Stores each changed page once.
    pub async fn flush(&self) -> Result<(), Problem> {
        let mut from = STATE_PAGE;
        while let Some(number) = { self.contents.lock().first_unstored(from) } {
            self.store(number).await?;
            from = number + 1;
        }
        while let Some(name) = { self.contents.lock().merged.last().cloned() } {
            self.store.delete(&name).await?;
            self.contents.lock().merged.retain(|other| *other != name);
        }
        Ok(())
    }

    /// Callers that arrive during a write share the next one.
    async fn store(&self, number: u32) -> Result<(), Problem> {
        let needed =
            self.contents.lock().pages.get(&number).filter(|page| page.stored < page.edits).map(|page| page.edits);
        let Some(needed) = needed else { return Ok(()) };
        let _turn = self.writing.lock().await;
        let (edits, moved, mut records) = {
            let contents = self.contents.lock();
            let Some(page) = contents.pages.get(&number).filter(|page| page.stored < needed) else { return Ok(()) };
            (page.edits, page.moved.len(), contents.text(number, page))
        };
        if number == STATE_PAGE && !records.is_empty() {
            let no_key = || Problem::new(Reason::Unavailable, "the template's last good revisions cannot be encrypted");
            records = self.encrypt(&records).ok_or_else(no_key)?;
        }
        let version = self.store.write(&self.owner, number, records).await?;
        let mut contents = self.contents.lock();
        let page = contents.pages.entry(number).or_default();
        page.stored = edits;
        page.version = version;
        for (earlier, line) in page.moved.drain(..moved).collect::<Vec<_>>() {
            contents.drop_stale_line(earlier, &line);
        }
        Ok(())
    }
}
