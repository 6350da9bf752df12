//! Keeps the keys that policies claim unique, across replicas.
//!
//! The stored objects are the truth: every replica works out their keys from a watch, in an [`index`]. Between a
//! verdict and the write there is no object yet, so the replica first adds the request to the policy's KeyReservation,
//! in [`reservations`]. The API server takes one write to that object at a time, and so picks the winner of a race.
//!
//! - A reservation is removed once its object has been seen, and the KeyReservation then names that version. A replica
//!   that has not seen the version waits, so it always finds a key in the one place or in the other.
//! - A reservation whose object never appears lapses after the longest time that the API server gives a request.
//! - No request is denied before the API server has confirmed what the watch says about one holder.
//! - No replica is special, so a failover changes nothing. The lease holder only tidies up.

mod holders;
mod index;
mod reservations;

use std::{
    collections::HashSet,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use kube::api::ApiResource;
use parking_lot::Mutex;
use weak_table::PtrWeakKeyHashMap;
use witgate_api::{model::Point, resources::KeyReservation};
use witgate_cluster::{Target, Watch, read_identity, tasks};
use witgate_evaluate::{ClaimRequest, LoadedPolicy, WorldError};
use witgate_lookups::MemoryPool;

use self::{
    index::HolderIndex,
    reservations::{Attempt, Reservations},
};
use crate::Services;

const TIDY_INTERVAL: Duration = Duration::from_secs(1);

type StoredReservations = Watch<Option<Arc<KeyReservation>>>;

#[derive(Default)]
pub(crate) struct Claims {
    /// Each loaded revision has an index of its own, so a new one is complete before it is in force.
    policies: Mutex<PtrWeakKeyHashMap<Weak<LoadedPolicy>, Arc<PolicyClaims>>>,
    /// Started with the first policy that claims keys.
    stored: OnceLock<Arc<StoredReservations>>,
    memory: OnceLock<MemoryPool>,
}

struct PolicyClaims {
    index: Arc<HolderIndex>,
    reservations: Arc<Reservations>,
    _tasks: [tasks::Task; 2],
}

impl Claims {
    /// Works out the keys of the stored objects, and keeps them current for as long as `policy` lives. If they
    /// cannot be read, it returns too: the policy then fails on requests, and [`Self::problem`] says why.
    pub(crate) async fn follow(&self, services: &Services, policy: &Arc<LoadedPolicy>) {
        let stored = self.stored.get_or_init(|| {
            let target = Target::new(&ApiResource::erase::<KeyReservation>(&()), Some(&services.namespace));
            let parse = |json: &str| serde_json::from_str(json).ok();
            Arc::new(Watch::spawn(services.cluster.account(), target, parse, |_| {}))
        });
        let memory = self.memory.get_or_init(|| MemoryPool::new(services.evaluator.limits()));
        let index = Arc::new(HolderIndex::new(services.clone(), policy, memory));
        let reservations = Arc::new(Reservations::new(services.clone(), policy.id(), index.clone(), stored.clone()));
        let tasks = [
            tasks::spawn("a policy's claims", index.clone().run()),
            tasks::spawn("a policy's reservations", reservations.clone().run()),
        ];
        index.first_list().await;
        // A broken watch only costs a read before each write.
        drop(stored.synced().await);
        self.policies.lock().insert(policy.clone(), Arc::new(PolicyClaims { index, reservations, _tasks: tasks }));
    }

    /// Why `policy` cannot tell which keys are taken, unless that is only an outage.
    pub(crate) fn problem(&self, policy: &Arc<LoadedPolicy>) -> Option<String> {
        self.policies.lock().get(policy)?.index.problem()
    }

    /// Changes whenever two stored objects may have begun or ceased to clash.
    pub(crate) fn clash_version(&self, policy: &Arc<LoadedPolicy>) -> Option<u64> {
        Some(self.policies.lock().get(policy)?.index.lock().clash_version)
    }

    /// As [`World::claim`](witgate_evaluate::World::claim).
    pub(crate) async fn clashes(&self, request: &ClaimRequest<'_>) -> Result<Vec<String>, WorldError> {
        let ClaimRequest { policy, review, point, claimant, claims, reserves, .. } = request;
        let followed = self.policies.lock().get(policy).cloned();
        let followed =
            followed.ok_or_else(|| WorldError::Refused("only witgate's own policies claim keys".to_owned()))?;
        let messages = |clashes: Vec<witgate_semantics::claims::Clash>| {
            clashes.iter().map(|clash| clash.message(claimant, claims)).collect()
        };
        followed.index.current().await?;
        if *point != Point::Admission {
            return Ok(messages(followed.index.lock().claims.clashes(claimant, claims)));
        }
        let identity = |json: Option<&str>| json.and_then(|json| read_identity(json).ok()).unwrap_or_default();
        let (new, old) = (identity(review.object_json()), identity(review.old_object_json()));
        let attempt = Arc::new(Attempt {
            claimant: claimant.clone(),
            claims: claims.clone(),
            uid: old.uid.or(new.uid).unwrap_or_default(),
            resource_version: old.resource_version.unwrap_or_default(),
        });
        let mut confirmed = HashSet::new();
        loop {
            let clashes = followed.reservations.decide(&attempt, *reserves).await?;
            let is_confirmed = clashes.iter().any(|clash| confirmed.contains(&clash.holder));
            let Some(first) = clashes.first().filter(|_| !is_confirmed) else { return Ok(messages(clashes)) };
            followed.reservations.confirm(&first.holder).await?;
            confirmed.insert(first.holder.clone());
        }
    }

    /// Ends the work for revisions that are gone, and as the lease holder deletes what no policy uses.
    pub(crate) async fn run(self: Arc<Self>, services: Services) {
        let mut unused = reservations::Unused::default();
        loop {
            tokio::time::sleep(TIDY_INTERVAL).await;
            let used: HashSet<_> = {
                let mut policies = self.policies.lock();
                policies.remove_expired();
                policies.values().map(|followed| followed.reservations.name.clone()).collect()
            };
            if let Some(stored) = self.stored.get().filter(|_| *services.leader.borrow()) {
                unused.delete(&services, stored, &used).await;
            }
        }
    }
}
