//! One policy's KeyReservation: the keys of the requests whose objects are not stored yet.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, PostParams, Preconditions},
};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::{sync::oneshot, time::timeout};
use witgate_api::{
    model::Id,
    resources::{KeyReservation, KeyReservationSpec, ReservingRequest},
};
use witgate_cluster::explain;
use witgate_evaluate::WorldError;
use witgate_limits::Limit;
use witgate_semantics::claims::{Claim, ClaimIndex, Claimant, Clash};

use super::{StoredReservations, TIDY_INTERVAL, index::HolderIndex};
use crate::{Services, changes::ChangeQueue};

/// The API server gives up a write after 34 seconds. Each replica counts from when it first sees a reservation, so
/// their clocks need not agree.
const LAPSE_AFTER: Duration = Duration::from_secs(40);
/// How many keys a KeyReservation holds at most, which keeps it under etcd's limit. A request counts as ten more.
const CAPACITY: usize = 20_000;
const REQUEST_WEIGHT: usize = 10;
/// A namespace may take this part of what the others leave.
const NAMESPACE_PART: usize = 8;
/// Whatever the others take, a namespace may take this much, from a part that is kept for that.
const LEAST_SHARE: usize = REQUEST_WEIGHT + 20;
const KEPT_FOR_LEAST_SHARES: usize = 300 * LEAST_SHARE;
/// How many reservations one round of tidying looks up.
const LAPSES_AT_ONCE: usize = 32;
const DELETE_UNUSED_AFTER: Duration = Duration::from_secs(120);

/// A request that wants keys.
pub(super) struct Attempt {
    pub(super) claimant: Claimant,
    pub(super) claims: Vec<Claim>,
    pub(super) uid: String,
    pub(super) resource_version: String,
}

/// No clash means that the keys are granted.
type Decision = Result<Vec<Clash>, WorldError>;

pub(super) struct Reservations {
    pub(super) name: String,
    policy: String,
    services: Services,
    index: Arc<HolderIndex>,
    stored: Arc<StoredReservations>,
    /// The API server's last answer, which may be ahead of the watch.
    answered: Mutex<Option<Arc<KeyReservation>>>,
    /// By the request's id: when it was first seen, and whether it has lapsed.
    seen: Mutex<HashMap<String, (Instant, bool)>>,
    waiting: ChangeQueue<Vec<(Arc<Attempt>, oneshot::Sender<Decision>)>>,
}

impl Reservations {
    pub(super) fn new(services: Services, id: &Id, index: Arc<HolderIndex>, stored: Arc<StoredReservations>) -> Self {
        let policy = id.to_string();
        let name = hex::encode(&Sha256::digest(&policy)[..16]);
        let (answered, seen, waiting) = Default::default();
        Self { name, policy, services, index, stored, answered, seen, waiting }
    }

    pub(super) async fn decide(&self, attempt: &Arc<Attempt>, reserves: bool) -> Decision {
        if !reserves {
            let (_, mut decisions) = self.plan(&self.latest(), std::slice::from_ref(attempt)).await?;
            return decisions.pop().unwrap_or(Ok(Vec::new()));
        }
        let (sender, decision) = oneshot::channel();
        self.waiting.add(|waiting| waiting.push((attempt.clone(), sender)));
        decision.await.map_err(|_| WorldError::Unavailable("the policy is being replaced".to_owned()))?
    }

    /// Brings what is known of `holder` up to date, and lets its overdue reservations lapse.
    pub(super) async fn confirm(&self, holder: &Claimant) -> Result<(), WorldError> {
        let overdue = self.overdue(|request| claimant_of(request) == *holder);
        self.index.confirm(holder).await?;
        let mut seen = self.seen.lock();
        for request in overdue {
            seen.entry(request.id).and_modify(|(_, has_lapsed)| *has_lapsed = true);
        }
        Ok(())
    }

    fn overdue(&self, is_wanted: impl Fn(&ReservingRequest) -> bool) -> Vec<ReservingRequest> {
        let (latest, seen) = (self.latest(), self.seen.lock());
        let is_overdue = |request: &&ReservingRequest| {
            seen.get(&request.id).is_some_and(|(since, has_lapsed)| !has_lapsed && since.elapsed() >= LAPSE_AFTER)
        };
        latest.spec.requests.iter().filter(is_overdue).filter(|request| is_wanted(request)).cloned().collect()
    }

    /// Writes for all waiting requests at once, so a burst costs few writes. Runs until it is dropped.
    pub(super) async fn run(self: Arc<Self>) {
        let write = async {
            loop {
                let is_idle = timeout(TIDY_INTERVAL, self.waiting.changed()).await.is_err();
                let waiting = self.waiting.take().into_iter().filter(|(_, sender)| !sender.is_closed());
                let (attempts, senders): (Vec<_>, Vec<_>) = waiting.unzip();
                if attempts.is_empty() && !(is_idle && *self.services.leader.borrow()) {
                    continue;
                }
                let limits = self.services.evaluator.limits();
                let late = |_| Err(WorldError::Unavailable(limits.breach(Limit::RequestTime).to_string()));
                let decisions = timeout(limits.request_time, self.commit(&attempts)).await.unwrap_or_else(late);
                let decisions = decisions.unwrap_or_else(|error| vec![Err(error); senders.len()]);
                for (sender, decision) in senders.into_iter().zip(decisions) {
                    // The request may have run out of time. Its reservation then lapses.
                    drop(sender.send(decision));
                }
            }
        };
        let lapse = async {
            loop {
                tokio::time::sleep(TIDY_INTERVAL).await;
                let leads = *self.services.leader.borrow();
                for request in self.overdue(|_| leads).iter().take(LAPSES_AT_ONCE) {
                    // After a failure, the next round tries again.
                    drop(self.confirm(&claimant_of(request)).await);
                }
            }
        };
        tokio::join!(write, lapse);
    }

    /// The newest KeyReservation that this replica knows. Without a resource version, there is none yet.
    fn latest(&self) -> Arc<KeyReservation> {
        let watched = self.stored.get(Some(&self.services.namespace), &self.name).flatten();
        let version = |known: &Arc<KeyReservation>| known.resource_version().and_then(|text| text.parse::<u64>().ok());
        let latest = watched.into_iter().chain(self.answered.lock().clone()).max_by_key(version).unwrap_or_default();
        let mut seen = self.seen.lock();
        let entry = |request: &ReservingRequest| {
            (request.id.clone(), seen.get(&request.id).copied().unwrap_or((Instant::now(), false)))
        };
        *seen = latest.spec.requests.iter().map(entry).collect();
        latest
    }

    async fn commit(&self, attempts: &[Arc<Attempt>]) -> Result<Vec<Decision>, WorldError> {
        let api = Api::<KeyReservation>::namespaced(self.services.cluster.client(), &self.services.namespace);
        let failed = |error| WorldError::Unavailable(format!("cannot reserve them: {}", explain(&error)));
        let mut known = self.latest();
        loop {
            if attempts.is_empty() && known.spec.requests.is_empty() {
                return Ok(Vec::new());
            }
            let (spec, decisions) = self.plan(&known, attempts).await?;
            let is_granting = decisions.iter().any(|decision| decision.as_ref().is_ok_and(Vec::is_empty));
            if !is_granting && (!attempts.is_empty() || spec.requests == known.spec.requests) {
                return Ok(decisions);
            }
            let mut new = KeyReservation::new(&self.name, spec);
            new.metadata.resource_version = known.resource_version();
            // An empty list stops the API server from tracking fields, which would double the object's cost.
            new.metadata.managed_fields = Some(vec![Default::default()]);
            let written = match known.resource_version() {
                Some(_) => api.replace(&self.name, &PostParams::default(), &new).await,
                None => api.create(&PostParams::default(), &new).await,
            };
            match written {
                Ok(written) => {
                    *self.answered.lock() = Some(Arc::new(written));
                    return Ok(decisions);
                }
                // Another replica was first, or the object has been deleted.
                Err(kube::Error::Api(status))
                    if status.code == 409 || status.code == 404 && new.metadata.resource_version.is_some() =>
                {
                    let current = api.get_opt(&self.name).await.map_err(failed)?.map(Arc::new);
                    self.answered.lock().clone_from(&current);
                    known = current.unwrap_or_default();
                }
                Err(error) => return Err(failed(error)),
            }
        }
    }

    /// What follows `known` once the attempts are decided, in order.
    async fn plan(
        &self,
        known: &KeyReservation,
        attempts: &[Arc<Attempt>],
    ) -> Result<(KeyReservationSpec, Vec<Decision>), WorldError> {
        let mut spec = KeyReservationSpec { policy: self.policy.clone(), ..known.spec.clone() };
        self.index
            .catch_up(|index| known.spec.versions.iter().all(|(kind, version)| index.has_reached(kind, version)))
            .await?;
        let (index, seen) = (self.index.lock(), self.seen.lock());
        spec.requests.retain(|request| {
            let has_lapsed = seen.get(&request.id).is_some_and(|(_, has_lapsed)| *has_lapsed);
            !has_lapsed && !index.has_settled(&claimant_of(request), &request.uid, &request.resource_version)
        });
        spec.versions.extend(index.versions());

        let mut reserved = Reserved::default();
        for request in &spec.requests {
            reserved.add(request);
        }
        let limits = self.services.evaluator.limits();
        let decide = |attempt: &Arc<Attempt>| {
            let Attempt { claimant, claims, .. } = &**attempt;
            let request = attempt.to_request();
            let mut clashes = index.claims.clashes(claimant, claims);
            if clashes.is_empty() {
                clashes = reserved.clashes(&request);
            }
            if !clashes.is_empty() {
                return Ok(clashes);
            }
            let namespace = &claimant.namespace;
            let held = index.claims.count_in(namespace) + reserved.keys.count_in(namespace);
            if !namespace.is_empty() && held + claims.len() > limits.namespace_claims {
                return Err(WorldError::Refused(format!("the namespace {}", limits.breach(Limit::NamespaceClaims))));
            }
            if !reserved.has_room_for(&request) {
                let cause = "too many keys are reserved for requests that have stored nothing; try again in a minute";
                return Err(WorldError::Unavailable(cause.to_owned()));
            }
            reserved.add(&request);
            spec.requests.push(request);
            Ok(Vec::new())
        };
        let decisions = attempts.iter().map(decide).collect();
        Ok((spec, decisions))
    }
}

impl Attempt {
    /// Keys are stored as hashes, which are short, and show nothing of an object such as a Secret.
    fn to_request(&self) -> ReservingRequest {
        let hash =
            |text: Option<&String>| text.map(|text| STANDARD.encode(&Sha256::digest(text)[..9])).unwrap_or_default();
        let key =
            |claim: &Claim| [Some(&claim.key), claim.parent.as_ref(), claim.shared_by.as_ref()].map(hash).join(".");
        let Claimant { namespace, name, kind, group } = self.claimant.clone();
        ReservingRequest {
            id: format!("{:x}", rand::random::<u64>()),
            group,
            kind,
            namespace,
            name,
            uid: self.uid.clone(),
            resource_version: self.resource_version.clone(),
            keys: self.claims.iter().map(key).collect(),
        }
    }
}

fn claimant_of(request: &ReservingRequest) -> Claimant {
    let [namespace, name, kind, group] =
        [&request.namespace, &request.name, &request.kind, &request.group].map(String::clone);
    Claimant { namespace, name, kind, group }
}

fn hashed_claims(request: &ReservingRequest) -> impl Iterator<Item = Claim> {
    request.keys.iter().map(|text| {
        let mut parts = text.split('.').map(|part| Some(part.to_owned()).filter(|part| !part.is_empty()));
        let mut next = || parts.next().flatten();
        Claim { key: next().unwrap_or_default(), parent: next(), shared_by: next(), noun: None }
    })
}

/// The reserved keys, and how much of the KeyReservation each namespace takes.
#[derive(Default)]
struct Reserved {
    keys: ClaimIndex,
    weights: HashMap<String, usize>,
}

impl Reserved {
    fn add(&mut self, request: &ReservingRequest) {
        let holder = claimant_of(request);
        // An object may have several requests under way, and any one of them may be stored.
        let claims: HashSet<_> = self.keys.held_by(&holder).iter().cloned().chain(hashed_claims(request)).collect();
        self.keys.put(&holder, claims.into_iter().collect());
        *self.weights.entry(holder.namespace).or_default() += REQUEST_WEIGHT + request.keys.len();
    }

    fn clashes(&self, request: &ReservingRequest) -> Vec<Clash> {
        let clashes = self.keys.clashes(&claimant_of(request), &Vec::from_iter(hashed_claims(request)));
        clashes.into_iter().map(|clash| Clash { key: None, ..clash }).collect()
    }

    fn has_room_for(&self, request: &ReservingRequest) -> bool {
        let held = self.weights.get(&request.namespace).copied().unwrap_or_default();
        let of_others = self.weights.values().sum::<usize>() - held;
        let share = (CAPACITY - KEPT_FOR_LEAST_SHARES).saturating_sub(of_others) / NAMESPACE_PART;
        let wanted = held + REQUEST_WEIGHT + request.keys.len();
        wanted <= share.max(LEAST_SHARE) && of_others + wanted <= CAPACITY
    }
}

/// Since when each KeyReservation has had no policy here and has not changed, by its name and version.
#[derive(Default)]
pub(super) struct Unused(HashMap<(String, Option<String>), Instant>);

impl Unused {
    pub(super) async fn delete(&mut self, services: &Services, stored: &StoredReservations, used: &HashSet<String>) {
        let all = stored.values().into_iter().flatten().map(|known| (known.name_any(), known.resource_version()));
        let since =
            |key: (String, Option<String>)| (key.clone(), self.0.get(&key).copied().unwrap_or_else(Instant::now));
        self.0 = all.filter(|(name, _)| !used.contains(name)).map(since).collect();
        let api = Api::<KeyReservation>::namespaced(services.cluster.client(), &services.namespace);
        for ((name, version), since) in self.0.iter_mut().filter(|(_, since)| since.elapsed() >= DELETE_UNUSED_AFTER) {
            *since = Instant::now();
            let unchanged = Preconditions { resource_version: version.clone(), uid: None };
            if let Err(error) = api.delete(name, &DeleteParams::default().preconditions(unchanged)).await {
                tracing::warn!(name, cause = explain(&error), "cannot delete a KeyReservation that no policy uses");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use witgate_limits::Limits;

    use super::*;

    fn request(namespace: &str, name: &str, keys: usize) -> ReservingRequest {
        let claimant = Claimant { namespace: namespace.into(), name: name.into(), ..Claimant::default() };
        let claims = (0..keys).map(|number| Claim { key: format!("{name}-{number}"), ..Claim::default() }).collect();
        Attempt { claimant, claims, uid: String::new(), resource_version: String::new() }.to_request()
    }

    #[test]
    fn namespaces_that_fill_their_part_leave_room_for_another() {
        let mut reserved = Reserved::default();
        assert!(reserved.has_room_for(&request("large", "web", Limits::default().claims)));
        for tenant in 0..300 {
            for (number, keys) in [1000, 200, 100, 50, 20, 20, 5, 1, 1].into_iter().enumerate() {
                let request = request(&tenant.to_string(), &format!("{tenant}-{number}"), keys);
                if reserved.has_room_for(&request) {
                    reserved.add(&request);
                }
            }
        }
        assert!(reserved.weights.values().sum::<usize>() <= CAPACITY);
        assert!(reserved.has_room_for(&request("modest", "web", 20)));
    }

    #[test]
    fn a_second_request_for_an_object_keeps_the_keys_of_the_first() {
        let mut reserved = Reserved::default();
        reserved.add(&request("a", "web", 2));
        reserved.add(&ReservingRequest { keys: request("a", "other", 1).keys, ..request("a", "web", 0) });
        assert_eq!(reserved.clashes(&request("b", "web", 3)).len(), 2);
        assert!(reserved.clashes(&request("a", "web", 3)).is_empty());
    }
}
