//! Carries out the fates that the plan gives. It decides nothing.

use std::fmt::Display;

use k8s_openapi::jiff::Timestamp;
use kube::api::ApiResource;
use serde_json::Value;
use witgate_api::model::Upkeep;
use witgate_cluster::{Cluster, DiscoveryError};

use crate::{
    Desired, Doubt, Endpoint, Evidence, Fate, Grant, Holder, Inventory, MANAGED, ObjectKey, Problem, Reason,
    Reconciler, Record, Writer,
    claims::Heir,
    desired::ANNOTATIONS,
    discretion::Discretion,
    holding::let_go,
    key::text,
    plan::{Facts, Found, Unwritten, fates, is_left_over, taking},
    record::Left,
    write::patch_to,
};

/// The objects of one subject.
#[derive(Clone, Copy)]
pub struct Pruner<'a> {
    pub reconciler: &'a Reconciler,
    pub inventory: &'a Inventory,
    pub holder: &'a Holder,
    pub upkeep: &'a Upkeep,
    /// Or why there is none, as after a template was deleted together with its ServiceAccount.
    pub writer: Result<&'a Writer, &'a Problem>,
    pub evidence: Evidence,
}

#[derive(Debug, Default)]
pub struct Pruned {
    /// Objects that stay because their kind is protected, and that are no longer listed, as they may be shown.
    pub protected: Vec<ObjectKey>,
    /// Objects that have just become leftovers.
    pub left: Vec<Record>,
    pub problems: Vec<Problem>,
    /// Whether a read has told more about an object, so that there is more to plan at once.
    pub is_unfinished: bool,
    /// Whether an object waits for its kind to be served again.
    pub awaits_kind: bool,
}

impl Pruned {
    pub fn extend(&mut self, other: Self) {
        self.protected.extend(other.protected);
        self.left.extend(other.left);
        self.problems.extend(other.problems);
        self.is_unfinished |= other.is_unfinished;
        self.awaits_kind |= other.awaits_kind;
    }
}

/// What becomes of a record.
enum Listing {
    Dropped,
    Kept,
    Left(Left),
    Replaced(Box<Record>),
}

impl Pruner<'_> {
    pub fn plan(&self, records: &[Record], desired: &[Desired], unwritten: &[Unwritten]) -> Vec<(Record, Fate)> {
        let has_heir = &|record: &Record| self.reconciler.claims.has_heir(record, self.holder);
        let is_wanted_once = &|record: &Record| self.reconciler.claims.is_wanted_once(&record.key, self.holder);
        let has_lost_edits = &|record: &Record| self.inventory.has_lost_edits(record);
        let (Self { upkeep, evidence, .. }, now) = (*self, Timestamp::now().as_second());
        fates(&Facts { records, desired, unwritten, upkeep, evidence, has_heir, is_wanted_once, has_lost_edits, now })
    }

    pub async fn carry_out(&self, fates: &[(Record, Fate)]) -> Pruned {
        let (mut records, mut pruned) = (self.inventory.records(&self.holder.subject), Pruned::default());
        for (record, fate) in fates {
            let listing = self.one(record, *fate).await.unwrap_or_else(|problem| {
                let is_lasting = self.evidence == Evidence::TemplateDeleted && problem.reason != Reason::Unavailable;
                pruned.problems.push(problem);
                if is_lasting { Listing::Left(left(record, Doubt::CannotWrite, *fate)) } else { Listing::Kept }
            });
            let Some(index) = records.iter().position(|listed| listed.key == record.key) else { continue };
            match listing {
                Listing::Kept => {}
                Listing::Dropped => {
                    records.remove(index);
                    let_go(self.reconciler, &record.key, self.holder);
                    pruned.protected.extend((*fate == Fate::Protect).then(|| record.shown().clone()));
                }
                Listing::Left(left) => {
                    records[index].left = Some(left);
                    pruned.awaits_kind |= left.doubt == Doubt::KindNotServed;
                    self.reconciler.sharers.leave(&record.key, self.holder);
                    let is_news = record.left.is_none() && record.uid.is_some() && !left.stays_anyway;
                    pruned.left.extend(is_news.then(|| records[index].clone()));
                }
                Listing::Replaced(found) => (records[index], pruned.is_unfinished) = (*found, true),
            }
        }
        self.inventory.put(&self.holder.subject, &records);
        pruned
    }

    async fn one(&self, record: &Record, fate: Fate) -> Result<Listing, Problem> {
        match fate {
            Fate::Orphan | Fate::Protect | Fate::Forget => return Ok(Listing::Dropped),
            Fate::AwaitReplacement | Fate::Remember => return Ok(Listing::Kept),
            Fate::Leave(left) => return Ok(Listing::Left(left)),
            Fate::HandOver { keeps_fields } => return self.hand_over(record, keeps_fields),
            Fate::Recheck(_) if record.key.namespace.is_some() && self.reconciler.scope_of(&record.key).is_none() => {
                return Ok(Listing::Dropped);
            }
            Fate::Recheck(_) if self.writer.is_err() => return Ok(Listing::Kept),
            Fate::Delete | Fate::Withdraw | Fate::Release | Fate::Examine | Fate::Recheck(_) => {}
        }
        let about = |problem: Problem| problem.about(format!("cannot let go of {}", record.shown()));
        let (cluster, writer) = (&self.reconciler.cluster, self.writer.map_err(|problem| about(problem.clone()))?);
        let Some(resource) = served(cluster, record).await.map_err(about)? else {
            let is_over = record.applied.is_none() && record.edits.is_none() || matches!(fate, Fate::Recheck(_));
            return Ok(if is_over {
                Listing::Dropped
            } else {
                Listing::Left(left(record, Doubt::KindNotServed, fate))
            });
        };
        let endpoint =
            Endpoint::new(writer.account.client(), &resource, record.key.namespace.as_deref(), &record.key.name);
        let _permit = writer.permits.acquire().await;
        self.request(&endpoint, record, fate).await.map_err(|error| {
            let grant = Grant::new(&resource, Grant::verbs_for(record.ownership));
            let mut problem = if record.discreet.is_some() || record.key.is("", "Secret") {
                Problem::without_values(&error, grant, record.discreet.as_ref().map(|_| Discretion::default()).as_ref())
            } else {
                Problem::of_request(&error, grant)
            };
            // The next attempt finds out which version is served now.
            if problem.reason == Reason::MissingKind {
                cluster.forget(&resource.api_version);
                problem.reason = Reason::Unavailable;
            }
            about(problem)
        })
    }

    async fn request(&self, endpoint: &Endpoint, record: &Record, fate: Fate) -> kube::Result<Listing> {
        // Whoever has read of a leftover may have chosen to keep it.
        if let (Fate::Delete, Some(uid), None) = (fate, &record.uid, record.left) {
            return endpoint.delete(Some(uid)).await.map(|()| Listing::Dropped);
        }
        let Some(live) = endpoint.get().await? else { return Ok(Listing::Dropped) };
        let (uid, owner) = (text(&live["metadata"]["uid"]), &*self.holder.owner);
        let mut wanted = live.clone();
        match fate {
            Fate::Examine => {
                let upkeep = &Upkeep { adopt: false, ..self.upkeep.clone() };
                let found = taking(&Found { live: &live, record, owner, upkeep, offer: None, is_in_scope: false });
                let Some(found) = found else { return Ok(Listing::Dropped) };
                let found = Record { uid: Some(uid.to_owned()), origin: Some(found.origin), ..record.clone() };
                return Ok(Listing::Replaced(found.into()));
            }
            Fate::Recheck(left) if crate::leftovers::has_remainder(self.inventory, record, &live) => {
                return Ok(Listing::Left(Left { since: Timestamp::now().as_second(), ..left }));
            }
            Fate::Delete if is_left_over(record, &live, owner) => endpoint.delete(record.uid.as_deref()).await?,
            Fate::Release if is_left_over(record, &live, owner) => remove_marks(&mut wanted),
            Fate::Withdraw => {
                let earlier = self.inventory.edits_in(record, &live);
                wanted = self.reconciler.sharers.revise(&record.key, self.holder, &live, &Value::Null, &earlier).object;
            }
            _ => {}
        }
        if wanted != live {
            self.reconciler.sharers.note_write(&record.key, self.holder, None);
            let answer = patch_to(endpoint, &live, &wanted, false).await?;
            self.reconciler.sharers.note_write(&record.key, self.holder, Some(&answer));
        }
        Ok(Listing::Dropped)
    }

    /// It stays listed here until its heir has it, so it is no orphan if the heir goes too.
    fn hand_over(&self, record: &Record, keeps_fields: bool) -> Result<Listing, Problem> {
        let is_listed_by =
            |heir: &Holder| self.inventory.records(&heir.subject).iter().any(|theirs| theirs.key == record.key);
        let passing = |heir: &dyn Display| {
            Err(Problem::new(Reason::Unavailable, format!("it is passing to {heir}")).about(record.shown()))
        };
        match self.reconciler.claims.hand_over(record, self.holder, keeps_fields) {
            Heir::Offered(heir) => passing(&heir.owner),
            Heir::Holding(heir) if heir.owner == self.holder.owner && !is_listed_by(&heir) => passing(&heir.subject),
            Heir::Holding(_) => Ok(Listing::Dropped),
            Heir::Nobody => Ok(Listing::Replaced(record.clone().into())),
        }
    }
}

fn left(record: &Record, doubt: Doubt, fate: Fate) -> Left {
    let since = record.left.map_or_else(|| Timestamp::now().as_second(), |left| left.since);
    Left { doubt, stays_anyway: fate == Fate::Release, since }
}

fn remove_marks(object: &mut Value) {
    for (map, keys) in [("labels", &[MANAGED][..]), ("annotations", &ANNOTATIONS)] {
        if let Some(map) = object["metadata"].get_mut(map).and_then(Value::as_object_mut) {
            map.retain(|key, _| !keys.contains(&key.as_str()));
        }
    }
}

/// The kind in the recorded version, or else in any.
pub(crate) async fn served(cluster: &Cluster, record: &Record) -> Result<Option<ApiResource>, Problem> {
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
