//! Watches the templates, and keeps a worker running for each one and for each inventory.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use futures::{
    StreamExt,
    stream::{BoxStream, SelectAll},
};
use kube::api::DynamicObject;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{sync::watch, task::JoinSet};
use witgate_api::model::Id;
use witgate_cluster::{Backoff, Change, Cluster, tasks};
use witgate_modules::ModuleKey;
use witgate_reconcile::{Holder, Inventory, Reconciler};

use super::{
    TemplateKind,
    context::Context,
    definition::{Definition, NamedModule},
    kinds::owner_of,
    mailbox::{Mailbox, Why},
    worker::{Slot, work},
};
use crate::Services;

type Mailboxes = Arc<Mutex<HashMap<String, Arc<Mailbox>>>>;

enum News {
    Put(Box<Definition>),
    Delete(Id),
    /// Every template of this kind has been reported.
    Synced(&'static str),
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

/// Dropping it stops every worker and watch. It ends when a kind that it has served is no longer witgate's, and when a
/// restore has brought inventories.
pub(crate) async fn lead(services: Services) {
    let mailboxes = Mailboxes::default();
    let (reconciler, inventories) = start(&services, &mailboxes).await;
    let mut modules = services.modules.subscribe();
    let mut served = services.served_template_kinds.subscribe();
    let (mut news, mut followed) = (SelectAll::new(), HashSet::new());
    let context = Arc::new(Context::new(services, reconciler));
    let Services { template_kinds, cluster, .. } = &context.services;
    let with_id = |inventory: Arc<Inventory>| Some((template_kinds.id_of(inventory.owner())?, inventory));
    let mut dispatcher = Dispatcher {
        context: context.clone(),
        mailboxes,
        entries: HashMap::new(),
        unclaimed: inventories.into_iter().filter_map(with_id).collect(),
        workers: JoinSet::new(),
    };
    let mut keeping_inventories = std::pin::pin!(context.reconciler.run());
    loop {
        let served_now = served.borrow_and_update().clone();
        for kind in template_kinds.iter() {
            let name = kind.kind().name;
            let is_served = kind.is_witgates() || served_now.contains(name);
            if is_served && followed.insert(name) {
                news.push(follow(kind.clone(), cluster));
            } else if !is_served && followed.contains(name) {
                return;
            }
        }
        tokio::select! {
            () = &mut keeping_inventories => return,
            Ok(()) = served.changed() => {}
            Some(news) = news.next() => dispatcher.take(news),
            Some(module) = modules.recv() => dispatcher.reload_users_of(&module),
            // A worker restarts after a panic, and is cancelled only along with the dispatcher.
            Some(Ok(id)) = dispatcher.workers.join_next() => dispatcher.ended(id),
        }
    }
}

async fn start(services: &Services, mailboxes: &Mailboxes) -> (Reconciler, Vec<Arc<Inventory>>) {
    let mut backoff = Backoff::default();
    loop {
        let mailboxes = mailboxes.clone();
        let wake = move |holder: &Holder| {
            let mailbox = mailboxes.lock().get(&*holder.owner).cloned();
            mailbox.into_iter().for_each(|mailbox| mailbox.wake(holder.subject.clone(), Why::default()));
        };
        match Reconciler::start(services.cluster.clone(), &services.namespace, wake).await {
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

fn follow(kind: Arc<dyn TemplateKind>, cluster: &Cluster) -> BoxStream<'static, News> {
    let (changes, name) = (kind.watch(cluster), kind.kind().name);
    let news = move |change| match change {
        Change::Put(template) => News::Put(Box::new(Definition::new(&kind, template, None))),
        Change::Unreadable { metadata, cause } => {
            let template = DynamicObject { types: None, metadata: *metadata, data: Value::Object(Default::default()) };
            News::Put(Box::new(Definition::new(&kind, template, Some(cause))))
        }
        Change::Delete(key) => News::Delete(Id { kind: name.to_owned(), namespace: key.namespace, name: key.name }),
        Change::Synced => News::Synced(name),
    };
    changes.map(news).boxed()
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
            let Some(definition) = slot.present() else { continue };
            let NamedModule { module: name, oci } = &definition.switches.source;
            if module.serves(&id.owner(), name.as_deref(), oci.as_deref()) {
                entry.mailbox.reload();
            }
        }
    }
}
