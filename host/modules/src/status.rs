//! Keeps a module's `Ready` condition true to its current revision.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::Notify;
use witgate_api::resources::ModuleStatus;
use witgate_cluster::{explain, tasks};
use witgate_reconcile::{StatusWriter, ready};
use witgate_sandbox::GuestKind;

use crate::{ModuleKey, Modules, store::Module};

const RETRY: Duration = Duration::from_secs(2);
const SUMMARY_CHARACTERS: usize = 200;

/// One task for each module that exists.
#[derive(Default)]
pub(crate) struct StatusTasks(Mutex<HashMap<ModuleKey, (Arc<Notify>, tasks::Task)>>);

impl StatusTasks {
    /// Starts, wakes or ends a module's task, after the module or one of its chunks has changed.
    pub(crate) fn update(&self, modules: &Modules, key: ModuleKey) {
        let mut tasks = self.0.lock();
        if modules.module(&key).is_none() {
            tasks.remove(&key);
            return;
        }
        let (wake, _) = tasks.entry(key).or_insert_with_key(|key| {
            let wake = Arc::new(Notify::new());
            (wake.clone(), tasks::spawn("a module's status", report(modules.clone(), key.clone(), wake)))
        });
        wake.notify_one();
    }
}

async fn report(modules: Modules, key: ModuleKey, wake: Arc<Notify>) {
    let writer = StatusWriter::new(modules.0.cluster.client());
    modules.synced().await;
    loop {
        let write_and_wait = async {
            // Boxed, since most of these tasks only ever wait.
            let is_done = Box::pin(write_status(&modules, &key, &writer)).await;
            tokio::select! {
                () = wake.notified() => {}
                () = tokio::time::sleep(RETRY), if !is_done => {}
            }
        };
        tasks::while_leading(&modules.0.leader, write_and_wait).await;
    }
}

/// Says whether nothing is left to do until something changes.
async fn write_status(modules: &Modules, key: &ModuleKey, writer: &StatusWriter) -> bool {
    let Some(module) = modules.module(key).as_deref().cloned() else { return true };
    let Some(revision) = module.spec.revisions.first() else { return true };
    // A restart must not compile the modules that nothing uses.
    if is_ready(&module) && modules.is_complete(&key.owner, revision) {
        return true;
    }
    let generation = module.metadata.generation;
    let loaded = modules.load(&key.owner, revision).await;
    let status = match &loaded {
        Ok(component) => ModuleStatus {
            conditions: vec![ready(generation, true, "Compiled", &format!("{} compiles", revision.digest))],
            world: Some(if component.kind() == GuestKind::Policy { "policy" } else { "template" }.to_owned()),
            summary: Some(component.description().summary.chars().take(SUMMARY_CHARACTERS).collect()),
        },
        Err(error) => ModuleStatus {
            conditions: vec![ready(generation, false, error.reason(), &error.to_string())],
            ..ModuleStatus::default()
        },
    };
    let written = writer.write_dynamic(&modules.store(&key.owner).modules().resource, &module, &status).await;
    if let Err(error) = &written {
        tracing::warn!(module = ?key, cause = explain(error), "cannot write a module's status");
    }
    written.is_ok() && !loaded.is_err_and(|error| error.is_transient())
}

fn is_ready(module: &Module) -> bool {
    let conditions = module.status.iter().flat_map(|status| &status.conditions);
    let mut current = conditions.filter(|condition| condition.observed_generation == module.metadata.generation);
    current.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}
