//! Keeps what a cluster's templates generate in place.
//!
//! `run` watches the templates and gives each a worker. A worker follows its subjects, renders each through the
//! evaluator, hands the objects to the reconciler, and reports in the template's status. [`Differ`] says what that
//! would change.
//!
//! - Subjects, lookups and generated objects are watched, read and written as the template's ServiceAccount. Only a
//!   cluster template's Namespaces come from the controller's own watch.
//! - A failed render, a failed watch or a broken update deletes nothing.
//! - Workers share no queue, so one tenant's load does not hold up another's.
//! - After a render has read a Secret, no text of the guest's or the API server's reaches a status or an Event, nor
//!   does a name that may be made of its values.

mod changes;
mod context;
mod definition;
mod diff;
mod kinds;
mod lookups;
mod output;
mod pruning;
mod render;
mod report;
mod revision;
mod stored_state;
mod subject;
mod watches;
mod worker;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

pub use diff::{Differ, Difference};
use futures::{StreamExt, stream::SelectAll};
pub use kinds::{TemplateKind, TemplateKinds, watch_as};
use kube::api::DynamicObject;
use parking_lot::Mutex;
pub use report::{LEFT_OVER, shortened};
use serde_json::json;
use tokio::{sync::watch, task::JoinSet};
use witgate_api::model::Id;
use witgate_cluster::{
    Backoff, Change,
    tasks::{self, while_leading},
};
use witgate_modules::ModuleKey;
use witgate_reconcile::{Holder, Inventory, Reconciler};

use self::{
    changes::{ChangeQueue, Trigger},
    context::Context,
    definition::Definition,
    kinds::owner_of,
    worker::{Presence, WorkerInput, work},
};
use crate::Services;

/// Works whenever this replica holds the lease, starting afresh each time.
pub(crate) async fn run(services: Services) {
    loop {
        while_leading(&services.leader, lead(services.clone())).await;
    }
}

type ChangeQueues = Arc<Mutex<HashMap<String, Arc<ChangeQueue>>>>;

struct Dispatcher {
    context: Arc<Context>,
    queues: ChangeQueues,
    inputs: HashMap<Id, WorkerInput>,
    /// Inventories whose template has not been seen yet.
    unclaimed: HashMap<Id, Arc<Inventory>>,
    workers: JoinSet<Id>,
}

/// Keeps a worker running for each template and for each inventory. Dropping it stops every worker and watch. It ends
/// when a kind that it has served is no longer witgate's, and when a restore has brought inventories.
async fn lead(services: Services) {
    let queues = ChangeQueues::default();
    let (reconciler, inventories) = start(&services, &queues).await;
    let mut modules = services.modules.subscribe();
    let mut served = services.served_template_kinds.subscribe();
    let mut changes = SelectAll::new();
    let mut watched = HashSet::new();
    let context = Arc::new(Context::new(services, reconciler));
    let Services { template_kinds, cluster, .. } = &context.services;
    let with_id = |inventory: Arc<Inventory>| Some((template_kinds.id_of(&inventory.owner)?, inventory));
    let mut dispatcher = Dispatcher {
        context: context.clone(),
        queues,
        inputs: HashMap::new(),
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
                if let Some(input) = self.inputs.get(&id) {
                    input.presence.send_modify(|presence| *presence = Presence::Deleted(presence.present().cloned()));
                }
            }
            Change::Synced => {
                let abandoned: Vec<_> = self.unclaimed.keys().filter(|id| id.kind == name).cloned().collect();
                abandoned.into_iter().for_each(|id| self.add(id, Presence::Deleted(None)));
            }
        }
    }

    fn put(&mut self, definition: Definition) {
        match self.inputs.get(&definition.id) {
            Some(input) => input.presence.send_modify(|presence| presence.advance(definition)),
            None => self.add(definition.id.clone(), Presence::Present(definition.into())),
        }
    }

    fn add(&mut self, id: Id, presence: Presence) {
        let owner = owner_of(&id);
        let inventory = self.unclaimed.remove(&id).unwrap_or_else(|| self.context.reconciler.new_inventory(&owner));
        let changes = Arc::<ChangeQueue>::default();
        self.queues.lock().insert(owner, changes.clone());
        let presence = watch::Sender::new(presence);
        self.spawn(WorkerInput { id, presence, context: self.context.clone(), changes, inventory });
    }

    fn spawn(&mut self, input: WorkerInput) {
        self.inputs.insert(input.id.clone(), input.clone());
        self.workers.spawn(tasks::restarting("a template", input.id.to_string(), move || work(input.clone())));
    }

    /// The template may have been created again just as its worker ended.
    fn ended(&mut self, id: Id) {
        match self.inputs.remove(&id).filter(|input| input.presence.borrow().present().is_some()) {
            Some(input) => self.spawn(input),
            None => drop(self.queues.lock().remove(&owner_of(&id))),
        }
    }

    fn reload_users_of(&self, module: &ModuleKey) {
        for (id, input) in &self.inputs {
            let presence = input.presence.borrow();
            let Some(definition) = presence.present() else { continue };
            let source = definition.spec_field("source");
            if module.serves(&id.owner(), source["module"].as_str(), source["oci"].as_str()) {
                input.changes.reload();
            }
        }
    }
}
