//! The stored list of what one owner has generated.

mod pages;

use std::collections::BTreeMap;

use kube::{
    Api, Client,
    api::{ApiResource, ListParams},
};
use parking_lot::Mutex;
use serde_json::json;
use witgate_api::resources::{InventorySpec, ObjectInventory};

use self::pages::{HEAD, State};
use crate::{Desired, Digester, Endpoint, Grant, ObjectKey, Problem, Reason, Record, seal::Seal};

/// Of one subject's outdated forms, which must fit in a page.
const OUTDATED_BYTES: usize = 768 << 10;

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
        let open = |record: Record| self.seal.as_ref()?.open(&self.owner, &record.outdated?);
        self.records(subject).into_iter().filter_map(|record| serde_json::from_str(&open(record)?).ok()).collect()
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
