//! Deletes the chunks that nothing uses.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use kube::api::{DeleteParams, ListParams, Preconditions};
use witgate_api::model::Owner;
use witgate_cluster::explain;

use crate::{Modules, Store, store::chunks_of};

/// A chunk's name, and the version of it that was seen to be unused.
type Candidate = (String, Option<String>);

/// Every replica notes which chunks are in use, in case it gets the lease. Only the lease holder deletes.
pub(crate) async fn run(modules: &Modules, grace: Duration) {
    modules.synced().await;
    loop {
        tokio::time::sleep(grace / 4).await;
        for (owner, mut candidates) in unused(modules, grace) {
            let pulled = modules.pulled_chunks(&owner);
            candidates.retain(|(name, _)| !pulled.contains(name));
            if modules.is_leader()
                && !candidates.is_empty()
                && let Err(error) = delete(&modules.store(&owner), candidates).await
            {
                tracing::warn!(?owner, cause = explain(&error), "cannot collect unused chunks");
            }
        }
    }
}

/// The chunks that no module has listed, and nobody has written, for `grace`. Each is offered once in that time.
fn unused(modules: &Modules, grace: Duration) -> Vec<(Owner, Vec<Candidate>)> {
    let mut cache = modules.0.cache.lock();
    let now = Instant::now();
    let mut unused = Vec::new();
    for (owner, cached) in cache.iter_mut() {
        let listed: HashSet<_> = cached.modules.values().flat_map(chunks_of).collect();
        let mut candidates = Vec::new();
        for (name, chunk) in &mut cached.chunks {
            if listed.contains(name) {
                chunk.last_used = now;
            } else if now.duration_since(chunk.last_used) >= grace {
                chunk.last_used = now;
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
    // The watch may lag, and knows nothing of last good revisions, so the API server is asked.
    let modules = store.modules().api.list(&ListParams::default()).await?;
    let consumers = store.consumers().await?;
    let active = consumers.iter().flat_map(|consumer| &consumer.active).flat_map(|revision| &revision.chunks);
    let needed: HashSet<_> = modules.iter().flat_map(chunks_of).chain(active).collect();
    for (name, resource_version) in candidates.into_iter().filter(|(name, _)| !needed.contains(name)) {
        let untouched = DeleteParams::default().preconditions(Preconditions { resource_version, uid: None });
        match store.chunks().api.delete(&name, &untouched).await {
            Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => {}
            deleted => drop(deleted?),
        }
    }
    Ok(())
}
