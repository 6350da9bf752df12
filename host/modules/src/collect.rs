//! Deletes the chunks that nothing uses.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use kube::api::{DeleteParams, ListParams, Preconditions};
use tokio::sync::watch;
use witgate_api::model::Owner;
use witgate_cluster::explain;

use crate::{
    Modules, Store,
    catalog::{Catalog, chunks_of},
};

/// A chunk's name, and the version of it that was seen to be unused.
type Candidate = (String, Option<String>);

pub(crate) async fn run(modules: &Modules, grace: Duration, leader: watch::Receiver<bool>) {
    modules.synced().await;
    loop {
        tokio::time::sleep(grace / 4).await;
        let unused = unused(&mut modules.catalog(), grace);
        for (owner, mut candidates) in unused {
            let pulled: HashSet<_> =
                modules.puller().revisions(&owner).into_iter().flat_map(|own| own.chunks).collect();
            candidates.retain(|(name, _)| !pulled.contains(name));
            if *leader.borrow()
                && !candidates.is_empty()
                && let Err(error) = delete(&modules.store(&owner), candidates).await
            {
                tracing::warn!(?owner, cause = explain(&error), "cannot collect unused chunks");
            }
        }
    }
}

/// The chunks that no module has listed, and nobody has written, for `grace`. Each is offered once in that time.
fn unused(catalog: &mut Catalog, grace: Duration) -> Vec<(Owner, Vec<Candidate>)> {
    let now = Instant::now();
    let mut unused = Vec::new();
    for (owner, holdings) in &mut catalog.owners {
        let listed: HashSet<_> = holdings.modules.values().flat_map(chunks_of).collect();
        let mut candidates = Vec::new();
        for (name, chunk) in &mut holdings.chunks {
            if listed.contains(name) {
                chunk.wanted = now;
            } else if now.duration_since(chunk.wanted) >= grace {
                chunk.wanted = now;
                candidates.push((name.clone(), chunk.resource_version.clone()));
            }
        }
        if !candidates.is_empty() {
            unused.push((owner.clone(), candidates));
        }
    }
    unused
}

async fn delete(store: &Store, candidates: Vec<Candidate>) -> kube::Result<()> {
    // The watch may lag, and knows nothing of last good revisions, so the API server has the last word.
    let modules = store.modules().0.list(&ListParams::default()).await?;
    let consumers = store.consumers().await?;
    let active = consumers.iter().flat_map(|consumer| &consumer.active).flat_map(|revision| &revision.chunks);
    let needed: HashSet<_> = modules.iter().flat_map(chunks_of).chain(active).collect();
    for (name, resource_version) in candidates.into_iter().filter(|(name, _)| !needed.contains(name)) {
        let untouched = DeleteParams::default().preconditions(Preconditions { resource_version, uid: None });
        match store.chunks().0.delete(&name, &untouched).await {
            Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => {}
            deleted => drop(deleted?),
        }
    }
    Ok(())
}
