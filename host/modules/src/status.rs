//! Keeps a module's `Ready` condition true to its current revision.

use std::{sync::Arc, time::Duration};

use tokio::sync::{Notify, watch};
use witgate_api::resources::ModuleStatus;
use witgate_cluster::explain;
use witgate_reconcile::{StatusWriter, ready};
use witgate_sandbox::World;

use crate::{ModuleKey, Modules, store::Module};

const RETRY: Duration = Duration::from_secs(2);
const SUMMARY_CHARACTERS: usize = 200;

/// Runs for as long as the module exists. `wake` says that it or one of its chunks has changed.
pub(crate) async fn report(modules: Modules, key: ModuleKey, wake: Arc<Notify>, mut leader: watch::Receiver<bool>) {
    let writer = StatusWriter::new(modules.client());
    modules.synced().await;
    while leader.wait_for(|leader| *leader).await.is_ok() {
        // Boxed, since most of these tasks only ever wait.
        let settled = Box::pin(settle(&modules, &key, &writer, &leader)).await;
        tokio::select! {
            () = wake.notified() => {}
            _ = leader.changed() => {}
            () = tokio::time::sleep(RETRY), if !settled => {}
        }
    }
}

/// Says whether nothing is left to do until something changes.
async fn settle(modules: &Modules, key: &ModuleKey, writer: &StatusWriter, leader: &watch::Receiver<bool>) -> bool {
    let Some(module) = modules.catalog().module(key).cloned() else { return true };
    let Some(revision) = module.spec.revisions.first() else { return true };
    // A restart must not compile the modules that nothing uses.
    if is_ready(&module) && modules.catalog().is_complete(&key.owner, revision) {
        return true;
    }
    let generation = module.metadata.generation;
    let outcome = modules.load(&key.owner, revision).await;
    let status = match &outcome {
        Ok(component) => ModuleStatus {
            conditions: vec![ready(generation, true, "Compiled", &format!("{} compiles", revision.digest))],
            world: Some(if component.world() == World::Policy { "policy" } else { "template" }.to_owned()),
            summary: Some(component.description().summary.chars().take(SUMMARY_CHARACTERS).collect()),
        },
        Err(error) => ModuleStatus {
            conditions: vec![ready(generation, false, error.reason(), &error.to_string())],
            ..ModuleStatus::default()
        },
    };
    if !*leader.borrow() {
        return true;
    }
    let written = writer.write_dynamic(&modules.store(&key.owner).modules().1, &module, &status).await;
    if let Err(error) = &written {
        tracing::warn!(module = ?key, cause = explain(error), "cannot write a module's status");
    }
    written.is_ok() && !outcome.is_err_and(|error| error.is_transient())
}

fn is_ready(module: &Module) -> bool {
    let mut conditions = module.status.iter().flat_map(|status| &status.conditions);
    conditions.any(|own| {
        own.type_ == "Ready" && own.status == "True" && own.observed_generation == module.metadata.generation
    })
}
