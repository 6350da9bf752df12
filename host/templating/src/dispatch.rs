//! Watches the templates, and keeps a worker running for each one and for each inventory.

use std::{collections::HashMap, sync::Arc};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use kube::Resource;
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{sync::watch, task::JoinSet};
use witgate_api::{
    model::Id,
    resources::{ClusterWasmTemplate, WasmTemplate},
};
use witgate_cluster::{Backoff, Change, tasks};
use witgate_modules::ModuleKey;
use witgate_reconcile::{Holder, Inventory, Reconciler};

use crate::{
    Setup,
    config::Config,
    context::Context,
    definition::{Definition, id_of, owner_of},
    mailbox::{Mailbox, Why},
    worker::{Slot, work},
};

type Mailboxes = Arc<Mutex<HashMap<String, Arc<Mailbox>>>>;

enum News {
    Put(Box<Definition>),
    Delete(Id),
    /// Every template of this kind has been reported.
    Synced(String),
}

struct Entry {
    slot: watch::Sender<Slot>,
    mailbox: Arc<Mailbox>,
    inventory: Arc<Inventory>,
}

struct Dispatcher {
    context: Arc<Context>,
    mailboxes: Mailboxes,
    entries: HashMap<Id, Entry>,
    /// Inventories whose template has not been seen yet.
    unclaimed: HashMap<Id, Arc<Inventory>>,
    workers: JoinSet<Id>,
}

/// Dropping it stops every worker and watch. It ends when the configs that it has served are no longer witgate's, and
/// when a restore has brought inventories.
pub(crate) async fn lead(setup: Setup) {
    let mailboxes = Mailboxes::default();
    let (reconciler, inventories) = start(&setup, &mailboxes).await;
    let mut modules = setup.services.modules.subscribe();
    let mut news = stream::select_all([follow::<WasmTemplate>(&setup), follow::<ClusterWasmTemplate>(&setup)]);
    let (mut owns_configs, mut serves_configs) = (setup.owns_configs.clone(), false);
    let mut dispatcher = Dispatcher {
        context: Arc::new(Context::new(setup, reconciler)),
        mailboxes,
        entries: HashMap::new(),
        unclaimed: inventories
            .into_iter()
            .filter_map(|inventory| Some((id_of(inventory.owner())?, inventory)))
            .collect(),
        workers: JoinSet::new(),
    };
    let context = dispatcher.context.clone();
    let mut keeping_inventories = std::pin::pin!(context.reconciler.run());
    loop {
        match (*owns_configs.borrow_and_update(), serves_configs) {
            (true, false) => {
                let setup = &dispatcher.context.setup;
                news.extend([follow::<Config<0>>(setup), follow::<Config<1>>(setup), follow::<Config<2>>(setup)]);
                serves_configs = true;
            }
            (false, true) => return,
            _ => {}
        }
        tokio::select! {
            () = &mut keeping_inventories => return,
            Ok(()) = owns_configs.changed() => {}
            Some(news) = news.next() => dispatcher.take(news),
            Some(module) = modules.recv() => dispatcher.reload_users_of(&module),
            // A worker restarts after a panic, and is cancelled only along with the dispatcher.
            Some(Ok(id)) = dispatcher.workers.join_next() => dispatcher.ended(id),
        }
    }
}

async fn start(setup: &Setup, mailboxes: &Mailboxes) -> (Reconciler, Vec<Arc<Inventory>>) {
    let mut backoff = Backoff::default();
    loop {
        let mailboxes = mailboxes.clone();
        let wake = move |holder: &Holder| {
            let mailbox = mailboxes.lock().get(&*holder.owner).cloned();
            mailbox.into_iter().for_each(|mailbox| mailbox.wake(holder.subject.clone(), Why::default()));
        };
        match Reconciler::start(setup.services.cluster.clone(), &setup.services.namespace, wake).await {
            Ok(started) => return started,
            Err(problem) => {
                if !backoff.is_failing() {
                    tracing::warn!(%problem, "templates cannot be served yet");
                }
                tokio::time::sleep(backoff.pause()).await;
            }
        }
    }
}

fn follow<K>(setup: &Setup) -> BoxStream<'static, News>
where
    K: Resource<DynamicType = ()> + Serialize + DeserializeOwned + Send + 'static,
{
    let kind = || K::kind(&()).into_owned();
    let news = move |change| match change {
        Change::<K>::Put(template) => News::Put(Box::new(Definition::new(&template))),
        Change::Unreadable { metadata, cause } => News::Put(Box::new(Definition::unreadable::<K>(*metadata, cause))),
        Change::Delete(key) => News::Delete(Id { kind: kind(), namespace: key.namespace, name: key.name }),
        Change::Synced => News::Synced(kind()),
    };
    setup.services.cluster.watch::<K>().map(news).boxed()
}

impl Dispatcher {
    fn take(&mut self, news: News) {
        match news {
            News::Put(definition) => {
                let id = definition.id.clone();
                let slot = Slot::Present(definition.into());
                match self.entries.get(&id) {
                    Some(entry) => entry.slot.send_modify(|current| current.advance(slot)),
                    None => self.add(id, slot),
                }
            }
            News::Delete(id) => {
                self.entries.get(&id).into_iter().for_each(|entry| entry.slot.send_modify(Slot::delete))
            }
            News::Synced(kind) => {
                let abandoned: Vec<_> = self.unclaimed.keys().filter(|id| id.kind == kind).cloned().collect();
                abandoned.into_iter().for_each(|id| self.add(id, Slot::Deleted(None)));
            }
        }
    }

    fn add(&mut self, id: Id, slot: Slot) {
        let owner = owner_of(&id);
        let inventory = self.unclaimed.remove(&id).unwrap_or_else(|| self.context.reconciler.new_inventory(&owner));
        let entry = Entry { slot: watch::Sender::new(slot), mailbox: Arc::default(), inventory };
        self.mailboxes.lock().insert(owner, entry.mailbox.clone());
        self.spawn(id, entry);
    }

    fn spawn(&mut self, id: Id, entry: Entry) {
        let (mailbox, inventory) = (entry.mailbox.clone(), entry.inventory.clone());
        let (context, template, slot) = (self.context.clone(), id.clone(), entry.slot.subscribe());
        let start = move || work(context.clone(), template.clone(), slot.clone(), mailbox.clone(), inventory.clone());
        self.workers.spawn(tasks::restarting("a template", id.to_string(), start));
        self.entries.insert(id, entry);
    }

    /// The template may have been created again just as its worker ended.
    fn ended(&mut self, id: Id) {
        match self.entries.remove(&id).filter(|entry| entry.slot.borrow().present().is_some()) {
            Some(entry) => self.spawn(id, entry),
            None => drop(self.mailboxes.lock().remove(&owner_of(&id))),
        }
    }

    fn reload_users_of(&self, module: &ModuleKey) {
        for (id, entry) in &self.entries {
            let slot = entry.slot.borrow();
            let named = |field| slot.present().and_then(|definition| definition.spec().ok()?["source"][field].as_str());
            if module.serves(&id.owner(), named("module"), named("oci")) {
                entry.mailbox.reload();
            }
        }
    }
}
