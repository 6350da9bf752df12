//! Carries out the actions that the plan gives for dropped objects. It decides nothing.

use std::fmt::Display;

use k8s_openapi::jiff::Timestamp;
use kube::api::ApiResource;
use serde_json::Value;
use witgate_api::model::Upkeep;
use witgate_cluster::{Cluster, DiscoveryError};
use witgate_semantics::kubernetes::text;

use crate::{
    Desired, Endpoint, Evidence, Grant, Holder, Inventory, LeftoverCause, MANAGED, ObjectKey, Problem, PruneAction,
    Reason, Reconciler, Record, Writer,
    claims::Recipient,
    desired::{ANNOTATIONS, PublicWords},
    plan::{ExistingObject, PruneInput, Unwritten, is_left_over, prune_actions, takeover},
    record::LeftoverMark,
    write::patch_to,
};

/// Prunes the objects of one subject.
#[derive(Clone, Copy)]
pub struct Pruner<'a> {
    pub reconciler: &'a Reconciler,
    pub inventory: &'a Inventory,
    pub holder: &'a Holder,
    pub upkeep: &'a Upkeep,
    /// The writer, or why there is none, as after a template was deleted together with its ServiceAccount.
    pub writer: Result<&'a Writer, &'a Problem>,
    pub evidence: Evidence,
}

#[derive(Debug, Default)]
pub struct Pruned {
    /// Objects that stay because their kind is protected, and that are no longer listed, as they may be shown.
    /// Each comes with the setting that would allow its deletion.
    pub protected: Vec<(ObjectKey, &'static str)>,
    /// Objects that have just become leftovers.
    pub leftovers: Vec<Record>,
    pub problems: Vec<Problem>,
    /// Whether a read has told more about an object, so that there is more to plan at once.
    pub is_unfinished: bool,
    /// Whether an object waits for its kind to be served again.
    pub awaits_kind: bool,
}

impl Pruned {
    pub fn extend(&mut self, other: Self) {
        self.protected.extend(other.protected);
        self.leftovers.extend(other.leftovers);
        self.problems.extend(other.problems);
        self.is_unfinished |= other.is_unfinished;
        self.awaits_kind |= other.awaits_kind;
    }
}

/// What becomes of a record.
enum Listing {
    Dropped,
    Kept,
    Leftover(LeftoverMark),
    Replaced(Box<Record>),
}

impl Pruner<'_> {
    pub fn plan(&self, records: &[Record], desired: &[Desired], unwritten: &[Unwritten]) -> Vec<(Record, PruneAction)> {
        let has_recipient = &|record: &Record| self.reconciler.claims.has_recipient(record, self.holder);
        let is_wanted_once = &|record: &Record| self.reconciler.claims.is_wanted_once(&record.key, self.holder);
        let has_lost_edits = &|record: &Record| self.inventory.has_lost_edits(record);
        let Self { upkeep, evidence, .. } = *self;
        let now = Timestamp::now().as_second();
        let input = PruneInput { unwritten, upkeep, evidence, has_recipient, is_wanted_once, has_lost_edits, now };
        prune_actions(records, desired, &input)
    }

    pub async fn carry_out(&self, actions: &[(Record, PruneAction)]) -> Pruned {
        let mut records = self.inventory.records(&self.holder.subject);
        let mut pruned = Pruned::default();
        for (record, action) in actions {
            let listing = self.prune_one(record, *action).await.unwrap_or_else(|problem| {
                let is_lasting = self.evidence == Evidence::TemplateDeleted && problem.reason != Reason::Unavailable;
                pruned.problems.push(problem);
                if is_lasting { as_leftover(record, LeftoverCause::CannotWrite, *action) } else { Listing::Kept }
            });
            let Some(index) = records.iter().position(|listed| listed.key == record.key) else { continue };
            match listing {
                Listing::Kept => {}
                Listing::Dropped => {
                    records.remove(index);
                    self.reconciler.claims.release(&record.key, self.holder);
                    if *action == PruneAction::Protect {
                        pruned.protected.push((record.shown().clone(), self.upkeep.names.allow_deletion_of));
                    }
                }
                Listing::Leftover(leftover) => {
                    records[index].leftover = Some(leftover);
                    pruned.awaits_kind |= leftover.cause == LeftoverCause::KindNotServed;
                    self.reconciler.claims.fields.leave(&record.key, self.holder);
                    if record.leftover.is_none() && record.uid.is_some() && !leftover.stays_anyway {
                        pruned.leftovers.push(records[index].clone());
                    }
                }
                Listing::Replaced(found) => {
                    records[index] = *found;
                    pruned.is_unfinished = true;
                }
            }
        }
        self.inventory.put(&self.holder.subject, &records);
        pruned
    }

    async fn prune_one(&self, record: &Record, action: PruneAction) -> Result<Listing, Problem> {
        use PruneAction::*;
        match action {
            Orphan | Protect | Forget => return Ok(Listing::Dropped),
            AwaitReplacement | Remember => return Ok(Listing::Kept),
            Leave(leftover) => return Ok(Listing::Leftover(leftover)),
            HandOver { keeps_fields } => return self.hand_over(record, keeps_fields),
            Recheck(_) if record.key.namespace.is_some() && self.reconciler.scope_of(&record.key).is_none() => {
                return Ok(Listing::Dropped);
            }
            Recheck(_) if self.writer.is_err() => return Ok(Listing::Kept),
            Delete | Withdraw | Release | Examine | Recheck(_) => {}
        }
        let about = |problem: Problem| problem.about(format!("cannot let go of {}", record.shown()));
        let cluster = &self.reconciler.cluster;
        let writer = self.writer.map_err(|problem| about(problem.clone()))?;
        let Some(resource) = served(cluster, record).await.map_err(about)? else {
            if (record.applied.is_none() && record.edits.is_none()) || matches!(action, Recheck(_)) {
                return Ok(Listing::Dropped);
            }
            return Ok(as_leftover(record, LeftoverCause::KindNotServed, action));
        };
        let endpoint = Endpoint::of(writer.account.client(), &resource, &record.key);
        let _permit = writer.permits.acquire().await;
        self.request(&endpoint, record, action).await.map_err(|error| {
            let grant = Grant::new(&resource, Grant::verbs_for(record.ownership));
            let mut problem = if record.is_confidential() {
                let public_words = record.redacted_key.as_ref().map(|_| PublicWords::default());
                Problem::without_values(&error, grant, public_words.as_ref())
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

    async fn request(&self, endpoint: &Endpoint, record: &Record, action: PruneAction) -> kube::Result<Listing> {
        // A leftover is read first, since someone may have removed its label to keep it.
        if let (PruneAction::Delete, Some(uid), None) = (action, &record.uid, record.leftover) {
            return endpoint.delete(Some(uid)).await.map(|()| Listing::Dropped);
        }
        let Some(live) = endpoint.get().await? else { return Ok(Listing::Dropped) };
        let owner = &*self.holder.owner;
        let field_claims = &self.reconciler.claims.fields;
        let mut wanted = live.clone();
        match action {
            PruneAction::Examine => {
                let upkeep = &Upkeep { adopt: false, ..self.upkeep.clone() };
                let existing = ExistingObject { live: &live, record, owner, upkeep, offer: None, is_in_scope: false };
                let Some(found) = takeover(&existing) else { return Ok(Listing::Dropped) };
                let uid = Some(text(&live["metadata"]["uid"]).to_owned());
                let found = Record { uid, origin: Some(found.origin), ..record.clone() };
                return Ok(Listing::Replaced(found.into()));
            }
            PruneAction::Recheck(leftover) if crate::leftovers::has_remainder(self.inventory, record, &live) => {
                return Ok(Listing::Leftover(LeftoverMark { since: Timestamp::now().as_second(), ..leftover }));
            }
            PruneAction::Delete if is_left_over(record, &live, owner) => endpoint.delete(record.uid.as_deref()).await?,
            PruneAction::Release if is_left_over(record, &live, owner) => remove_marks(&mut wanted),
            PruneAction::Withdraw => {
                let earlier = self.inventory.edits_in(record, &live);
                wanted = field_claims.revise(&record.key, self.holder, &live, &Value::Null, &earlier).object;
            }
            _ => {}
        }
        if wanted != live {
            field_claims.note_write(&record.key, self.holder, None);
            let answer = patch_to(endpoint, &live, &wanted, false).await?;
            field_claims.note_write(&record.key, self.holder, Some(&answer));
        }
        Ok(Listing::Dropped)
    }

    /// The object stays listed here until its recipient lists it, so it is not lost if the recipient goes too.
    fn hand_over(&self, record: &Record, keeps_fields: bool) -> Result<Listing, Problem> {
        let is_listed_by = |recipient: &Holder| self.inventory.lists(&recipient.subject, &record.key);
        let passing = |recipient: &dyn Display| {
            Err(Problem::new(Reason::Unavailable, format!("it is passing to {recipient}")).about(record.shown()))
        };
        match self.reconciler.claims.hand_over(record, self.holder, keeps_fields) {
            Recipient::Offered(recipient) => passing(&recipient.owner),
            Recipient::Accepted(recipient) if recipient.owner == self.holder.owner && !is_listed_by(&recipient) => {
                passing(&recipient.subject)
            }
            Recipient::Accepted(_) => Ok(Listing::Dropped),
            Recipient::Nobody => Ok(Listing::Replaced(record.clone().into())),
        }
    }
}

fn as_leftover(record: &Record, cause: LeftoverCause, action: PruneAction) -> Listing {
    let since = record.leftover.map_or_else(|| Timestamp::now().as_second(), |leftover| leftover.since);
    Listing::Leftover(LeftoverMark { cause, stays_anyway: action == PruneAction::Release, since })
}

fn remove_marks(object: &mut Value) {
    for (map, keys) in [("labels", &[MANAGED][..]), ("annotations", &ANNOTATIONS)] {
        if let Some(map) = object["metadata"].get_mut(map).and_then(Value::as_object_mut) {
            map.retain(|key, _| !keys.contains(&key.as_str()));
        }
    }
}

/// The record's kind in the recorded version, or else in any version that is served.
pub(crate) async fn served(cluster: &Cluster, record: &Record) -> Result<Option<ApiResource>, Problem> {
    match cluster.resolve(&record.api_version, &record.key.kind).await {
        Ok(resource) => Ok(Some(resource.api)),
        Err(DiscoveryError::MissingKind { .. }) => {
            let catalog = cluster.discover().await.map_err(Problem::unavailable)?;
            match (catalog.kind(&record.key.group, &record.key.kind), catalog.unavailable().get(&record.key.group)) {
                (Some(served), _) => Ok(Some(served.resource.api.clone())),
                (None, Some(cause)) => Err(Problem::new(Reason::Unavailable, cause)),
                (None, None) => Ok(None),
            }
        }
        Err(error) => Err(error.into()),
    }
}
