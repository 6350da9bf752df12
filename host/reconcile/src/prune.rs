//! Deletes what the inventory lists and nothing desires.

use std::fmt::Display;

use kube::api::ApiResource;
use witgate_cluster::{Cluster, DiscoveryError};

use crate::{
    Desired, Endpoint, Fate, Grant, Holder, Inventory, ObjectKey, Pass, Problem, Reason, Reconciler, Record,
    claims::Heir, desired::bears_mark, discretion::Discretion, key::text, obsolete,
};

#[derive(Debug, Default)]
pub struct Pruned {
    /// Objects that stay because their kind is protected, and that are no longer listed, as they may be shown.
    pub protected: Vec<ObjectKey>,
    pub problems: Vec<Problem>,
}

/// The caller vouches that `desired` comes from a successful render of current inputs.
pub async fn prune(pass: Pass<'_>, desired: &[Desired]) -> Pruned {
    let Pass { reconciler, inventory, holder, upkeep, .. } = pass;
    let (listed, mut pruned) = (inventory.records(&holder.subject), Pruned::default());
    let mut remaining = listed.clone();
    for (record, fate) in obsolete(&listed, desired, upkeep) {
        let is_listed_by = |heir: &Holder| inventory.records(&heir.subject).iter().any(|own| own.key == record.key);
        // It stays listed here until its heir has it, so it is no orphan if the heir goes too.
        let passing = |heir: &dyn Display| {
            Problem::new(Reason::Unavailable, format!("it is passing to {heir}")).about(record.shown())
        };
        let done = match reconciler.claims.bequeath(&record.key, holder, record.uid.as_deref()) {
            Heir::Offered(heir) => Err(passing(&heir.owner)),
            Heir::Holding(heir) if heir.owner == holder.owner && !is_listed_by(&heir) => Err(passing(&heir.subject)),
            Heir::Holding(_) => Ok(()),
            Heir::Nobody if fate == Fate::Delete => {
                delete(pass, record).await.map_err(|problem| problem.about(format!("cannot delete {}", record.shown())))
            }
            Heir::Nobody => {
                pruned
                    .protected
                    .extend((fate == Fate::Protect && record.applied.is_some()).then(|| record.shown().clone()));
                Ok(())
            }
        };
        if let Err(problem) = done {
            pruned.problems.push(problem);
            continue;
        }
        remaining.retain(|own| own.key != record.key);
        reconciler.claims.release(&record.key, holder);
    }
    inventory.put(&holder.subject, &remaining);
    pruned
}

/// Forgets all of an owner's objects without touching them.
pub fn abandon(reconciler: &Reconciler, inventory: &Inventory) {
    for subject in inventory.subjects() {
        let holder = Holder { owner: inventory.owner().into(), subject: subject.into() };
        inventory.records(&holder.subject).iter().for_each(|record| reconciler.claims.release(&record.key, &holder));
        inventory.put(&holder.subject, &[]);
    }
}

async fn delete(pass: Pass<'_>, record: &Record) -> Result<(), Problem> {
    let Some(resource) = served(&pass.reconciler.cluster, record).await? else { return Ok(()) };
    let failed = |error| match (Grant::new(&resource, Grant::KEEP), &record.discreet) {
        (grant, Some(_)) => Problem::without_values(&error, grant, Some(&Discretion::default())),
        (grant, None) => Problem::of_request(&error, grant),
    };
    let endpoint =
        Endpoint::new(pass.writer.account.client(), &resource, record.key.namespace.as_deref(), &record.key.name);
    let _permit = pass.writer.permits.acquire().await;
    if let Some(uid) = &record.uid {
        return endpoint.delete(Some(uid)).await.map_err(failed);
    }
    // A creation was interrupted or refused, so the object may be ours, someone else's, or absent.
    match endpoint.get().await.map_err(failed)?.filter(|live| bears_mark(live, &pass.holder.owner)) {
        Some(live) => endpoint.delete(Some(text(&live["metadata"]["uid"]))).await.map_err(failed),
        None => Ok(()),
    }
}

/// The kind in the recorded version, or else in any. A kind that is not served at all has no objects.
async fn served(cluster: &Cluster, record: &Record) -> Result<Option<ApiResource>, Problem> {
    match cluster.resolve(&record.api_version, &record.key.kind).await {
        Ok(resource) => Ok(Some(resource.api)),
        Err(DiscoveryError::MissingKind { .. }) => {
            let unavailable = |cause| Problem::new(Reason::Unavailable, cause);
            let catalog = cluster.discover().await.map_err(|error| unavailable(witgate_cluster::explain(&error)))?;
            match (catalog.kind(&record.key.group, &record.key.kind), catalog.unavailable().get(&record.key.group)) {
                (Some(served), _) => Ok(Some(served.resource.api.clone())),
                (None, Some(cause)) => Err(unavailable(cause.clone())),
                (None, None) => Ok(None),
            }
        }
        Err(error) => Err(error.into()),
    }
}
