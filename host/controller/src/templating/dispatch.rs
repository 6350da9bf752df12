//! Watches the templates, and keeps a worker running for each one and for each inventory.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use futures::{StreamExt, stream::SelectAll};
use kube::api::DynamicObject;
use parking_lot::Mutex;
use serde_json::json;
use tokio::{sync::watch, task::JoinSet};
use witgate_api::model::Id;
use witgate_cluster::{Backoff, Change, tasks};
use witgate_modules::ModuleKey;
use witgate_reconcile::{Holder, Inventory, Reconciler};

use super::{
    TemplateKind,
    changes::{ChangeQueue, Trigger},
    context::Context,
    definition::{Definition, NamedModule},
    kinds::owner_of,
    worker::{Presence, WorkerInput, work},
};
use crate::Services;

type ChangeQueues = Arc<Mutex<HashMap<String, Arc<ChangeQueue>>>>;

struct WorkerHandle {
    presence: watch::Sender<Presence>,
    input: WorkerInput,
}

struct Dispatcher {
    context: Arc<Context>,
    queues: ChangeQueues,
    handles: HashMap<Id, WorkerHandle>,
    /// Inventories whose template has not been seen yet.
    unclaimed: HashMap<Id, Arc<Inventory>>,
    workers: JoinSet<Id>,
}

/// Dropping it stops every worker and watch. It ends when a kind that it has served is no longer witgate's, and when a
/// restore has brought inventories.
pub(crate) async fn lead(services: Services) {
    let queues = ChangeQueues::default();
    let (reconciler, inventories) = start(&services, &queues).await;
    let mut modules = services.modules.subscribe();
    let mut served = services.served_template_kinds.subscribe();
    let mut changes = SelectAll::new();
    let mut watched = HashSet::new();
    let context = Arc::new(Context::new(services, reconciler));
    let Services { template_kinds, cluster, .. } = &context.services;
    let with_id = |inventory: Arc<Inventory>| Some((template_kinds.id_of(inventory.owner())?, inventory));
    let mut dispatcher = Dispatcher {
        context: context.clone(),
        queues,
        handles: HashMap::new(),
        unclaimed: inventories.into_iter().filter_map(with_id).collect(),
        workers: JoinSet::new(),
    };
    let mut keeping_inventories = std::pin::pin!(context.reconciler.run());
    loop {
        let served_now = served.borrow_and_update().clone();
        for kind in template_kinds.iter() {
            let name = kind.kind().name;
            let is_served = kind.is_witgates() || served_now.contains(name);
            if is_served && watched.insert(name) {
                let kind = kind.clone();
                changes.push(kind.watch(cluster).map(move |change| (kind.clone(), change)).boxed());
            } else if !is_served && watched.contains(name) {
                return;
            }
        }
        tokio::select! {
            () = &mut keeping_inventories => return,
            Ok(()) = served.changed() => {}
            Some((kind, change)) = changes.next() => dispatcher.apply(&kind, change),
            Some(module) = modules.recv() => dispatcher.reload_users_of(&module),
            // A worker restarts after a panic, and is cancelled only along with the dispatcher.
            Some(Ok(id)) = dispatcher.workers.join_next() => dispatcher.ended(id),
        }
    }
}

async fn start(services: &Services, queues: &ChangeQueues) -> (Reconciler, Vec<Arc<Inventory>>) {
    let mut backoff = Backoff::default();
    loop {
        let queues = queues.clone();
        let wake = move |holder: &Holder| {
            let changes = queues.lock().get(&*holder.owner).cloned();
            if let Some(changes) = changes {
                changes.wake(holder.subject.clone(), Trigger::default());
            }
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

impl Dispatcher {
    fn apply(&mut self, kind: &Arc<dyn TemplateKind>, change: Change<DynamicObject>) {
        let name = kind.kind().name;
        match change {
            Change::Put(template) => self.put(Definition::new(kind, template, None)),
            Change::Unreadable { metadata, cause } => {
                let template = DynamicObject { types: None, metadata: *metadata, data: json!({}) };
                self.put(Definition::new(kind, template, Some(cause)));
            }
            Change::Delete(key) => {
                let id = Id { kind: name.to_owned(), namespace: key.namespace, name: key.name };
                if let Some(handle) = self.handles.get(&id) {
                    handle.presence.send_modify(Presence::delete);
                }
            }
            Change::Synced => {
                let abandoned: Vec<_> = self.unclaimed.keys().filter(|id| id.kind == name).cloned().collect();
                abandoned.into_iter().for_each(|id| self.add(id, Presence::Deleted(None)));
            }
        }
    }

    fn put(&mut self, definition: Definition) {
        match self.handles.get(&definition.id) {
            Some(handle) => handle.presence.send_modify(|presence| presence.advance(definition)),
            None => self.add(definition.id.clone(), Presence::Present(definition.into())),
        }
    }

    fn add(&mut self, id: Id, presence: Presence) {
        let owner = owner_of(&id);
        let inventory = self.unclaimed.remove(&id).unwrap_or_else(|| self.context.reconciler.new_inventory(&owner));
        let input = WorkerInput { context: self.context.clone(), changes: Arc::default(), inventory };
        self.queues.lock().insert(owner, input.changes.clone());
        self.spawn(id, WorkerHandle { presence: watch::Sender::new(presence), input });
    }

    fn spawn(&mut self, id: Id, handle: WorkerHandle) {
        let (input, template, presence) = (handle.input.clone(), id.clone(), handle.presence.subscribe());
        let start = move || work(input.clone(), template.clone(), presence.clone());
        self.workers.spawn(tasks::restarting("a template", id.to_string(), start));
        self.handles.insert(id, handle);
    }

    /// The template may have been created again just as its worker ended.
    fn ended(&mut self, id: Id) {
        match self.handles.remove(&id).filter(|handle| handle.presence.borrow().present().is_some()) {
            Some(handle) => self.spawn(id, handle),
            None => drop(self.queues.lock().remove(&owner_of(&id))),
        }
    }

    fn reload_users_of(&self, module: &ModuleKey) {
        for (id, handle) in &self.handles {
            let presence = handle.presence.borrow();
            let Some(definition) = presence.present() else { continue };
            let NamedModule { module: name, oci } = &definition.source;
            if module.serves(&id.owner(), name.as_deref(), oci.as_deref()) {
                handle.input.changes.reload();
            }
        }
    }
}
