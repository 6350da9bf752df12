//! What the plan would do, found by reads and dry runs alone. It has the reconciler's claims and decisions.

mod dry_run;

use std::collections::{HashMap, HashSet};

use k8s_openapi::jiff::Timestamp;
use kube::Client;
use serde::Serialize;
use serde_json::{Value, json};
use witgate_api::{model::Upkeep, resources::Ownership};
use witgate_cluster::Cluster;

use self::dry_run::blocked;
use crate::{
    Claims, Desired, Endpoint, Evidence, Fate, FieldChange, Holder, Inventory, ObjectKey, Problem, Reason, Record,
    changes::all_changes,
    claims::Tenure,
    desired::{ANNOTATIONS, GENERATED_BY, MANAGED},
    discretion::{Discretion, HIDDEN},
    plan::{Facts, Unwritten, fates, origin_of_new},
    prune::served,
    record::Origin,
    schema::Schemas,
    sharers::Sharers,
    write::Write,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verb {
    Create,
    Update,
    Adopt,
    Recreate,
    Delete,
    /// The template's fields are taken out of it.
    Withdraw,
    /// It is no longer generated, and stays in the cluster.
    Release,
    /// It stays listed, or is waited for.
    Wait,
    /// Something stands in the way.
    Blocked,
}

/// What would happen to one object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Preview {
    pub verb: Verb,
    pub changes: Vec<FieldChange>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub why: Option<String>,
    /// Of what blocks it.
    #[serde(skip)]
    reason: Option<Reason>,
}

impl Preview {
    fn new(verb: Verb) -> Self {
        Self { verb, changes: Vec::new(), why: None, reason: None }
    }

    fn plain(verb: Verb, why: String) -> Self {
        Self { why: Some(why), ..Self::new(verb) }
    }
}

impl From<Problem> for Preview {
    fn from(problem: Problem) -> Self {
        let grant = problem.grant.map(|grant| format!("; it needs {grant}")).unwrap_or_default();
        Self { reason: Some(problem.reason), ..Self::plain(Verb::Blocked, problem.message + &grant) }
    }
}

/// One subject of one template, as it would be.
pub struct Proposal<'a> {
    pub holder: Holder,
    pub inventory: Option<&'a Inventory>,
    pub upkeep: &'a Upkeep,
    /// With the rights of the template's ServiceAccount.
    pub client: &'a Client,
    pub desired: Vec<Desired>,
    pub evidence: Evidence,
}

/// An object as it may be shown, and what would happen to it.
pub type Finding = (ObjectKey, Preview);

/// Every proposal is first given to [`Self::ask`], then to [`Self::let_go`], and only then previewed.
pub struct Previewer {
    cluster: Cluster,
    schemas: Schemas,
    claims: Claims,
    sharers: Sharers,
    handed_over: HashSet<(Holder, ObjectKey)>,
    released: HashSet<(Holder, ObjectKey)>,
    /// For each owner of which that is known, whether its objects may hold values from a Secret.
    has_read_secrets: HashMap<String, bool>,
}

impl Proposal<'_> {
    fn records(&self) -> Vec<Record> {
        self.inventory.map(|inventory| inventory.records(&self.holder.subject)).unwrap_or_default()
    }

    fn fates(
        &self,
        unwritten: &[Unwritten],
        has_heir: &dyn Fn(&Record) -> bool,
        is_wanted_once: &dyn Fn(&Record) -> bool,
    ) -> Vec<(Record, Fate)> {
        let (Self { desired, upkeep, evidence, .. }, now) = (self, Timestamp::now().as_second());
        let (records, evidence) = (&self.records(), *evidence);
        // Only the controller has the key, so only its verdict tells.
        let has_lost_edits = &|record: &Record| record.left.is_some_and(|left| left.doubt == crate::Doubt::KeyLost);
        fates(&Facts { records, desired, unwritten, upkeep, evidence, has_heir, is_wanted_once, has_lost_edits, now })
    }

    /// Whether it lists an object that it no longer wants, which another template might.
    pub fn drops_any(&self) -> bool {
        !self.fates(&[], &|_| false, &|_| false).is_empty()
    }
}

impl Previewer {
    /// `has_read_secrets` says by owner what [`Inventory::has_read_secrets`] would, for a caller without inventories.
    pub fn new(cluster: Cluster, inventories: &[Inventory], mut has_read_secrets: HashMap<String, bool>) -> Self {
        has_read_secrets.extend(inventories.iter().map(|it| (it.owner().to_owned(), it.has_read_secrets())));
        let (claims, sharers) = (Claims::new(|_| {}), Sharers::default());
        claims.restore(inventories.iter());
        sharers.restore(inventories.iter());
        let (schemas, handed_over, released) = Default::default();
        Self { cluster, schemas, claims, sharers, handed_over, released, has_read_secrets }
    }

    pub fn claims(&self) -> &Claims {
        &self.claims
    }

    pub fn ask(&self, proposal: &Proposal) {
        let records = proposal.records();
        for desired in &proposal.desired {
            self.sharers.drop_changed(desired, &proposal.holder);
            self.claims.ask(&self.sharers, desired, &proposal.holder, record_of(desired, &records), true);
        }
    }

    pub fn let_go(&mut self, proposal: &Proposal) {
        let (holder, claims) = (&proposal.holder, &self.claims);
        let is_wanted_once = |record: &Record| claims.is_wanted_once(&record.key, holder);
        for (record, fate) in proposal.fates(&[], &|record| claims.has_heir(record, holder), &is_wanted_once) {
            if fate == Fate::Release {
                self.released.insert((holder.clone(), record.key.clone()));
            }
            if let Fate::HandOver { keeps_fields } = fate {
                self.claims.hand_over(&record, holder, keeps_fields);
                self.handed_over.insert((holder.clone(), record.key));
            } else if fate.is_final() {
                self.claims.release(&record.key, holder);
                self.sharers.leave(&record.key, holder);
            }
        }
    }

    /// Leaves out what is in place. Values that may come from a Secret are hidden. With `only_inherited`, it shows
    /// just the objects that other templates pass to it.
    pub async fn preview(&self, proposal: &Proposal<'_>, only_inherited: bool) -> Vec<Finding> {
        let (records, mut findings, mut unwritten) = (proposal.records(), Vec::new(), Vec::new());
        for desired in &proposal.desired {
            let listed = record_of(desired, &records);
            let record = listed.cloned().unwrap_or_else(|| Record::intent(desired));
            let tenure = self.claims.ask(&self.sharers, desired, &proposal.holder, listed, true);
            if only_inherited && !matches!(tenure, Tenure::Held(Some(_))) {
                continue;
            }
            let Some(mut preview) = self.of_desired(proposal, desired, &record, &tenure).await else { continue };
            if preview.verb == Verb::Blocked && record.applied.is_none() && matches!(tenure, Tenure::Held(_)) {
                unwritten.push((&desired.key, preview.reason));
            }
            hide_values(&mut preview, Some(desired), &record);
            findings.push((desired.shown(listed.is_some() || preview.verb != Verb::Blocked), preview));
        }
        let has_heir = |record: &Record| self.handed_over.contains(&(proposal.holder.clone(), record.key.clone()));
        let is_released = |record: &Record| self.released.contains(&(proposal.holder.clone(), record.key.clone()));
        let fates = if only_inherited { Vec::new() } else { proposal.fates(&unwritten, &has_heir, &is_released) };
        for (record, fate) in fates {
            let is_desired = proposal.desired.iter().any(|desired| desired.key == record.key);
            let Some(mut preview) = describe(&record, fate, (!is_desired).then_some(proposal.evidence)) else {
                continue;
            };
            if fate == Fate::Withdraw {
                preview.changes = self.withdrawal(proposal, &record).await.unwrap_or_default();
                hide_values(&mut preview, None, &record);
            }
            findings.push((record.shown().clone(), preview));
        }
        findings
    }

    async fn of_desired(
        &self,
        proposal: &Proposal<'_>,
        desired: &Desired,
        record: &Record,
        tenure: &Tenure,
    ) -> Option<Preview> {
        let Tenure::Held(offer) = tenure else { return tenure.problem(&proposal.holder).map(Preview::from) };
        if desired.ownership == Ownership::Once && record.applied.is_some() {
            return None;
        }
        let resource = match self.cluster.resolve(&desired.api_version, &desired.key.kind).await {
            Ok(resource) => resource.api,
            Err(error) => return Some(desired.blame_kind(error.into()).into()),
        };
        let Proposal { holder, upkeep, client, .. } = proposal;
        let (owner, schemas, offer, origin) =
            (&*holder.owner, &self.schemas, offer.as_ref(), origin_of_new(&desired.key));
        let write = Write { desired, owner, upkeep, resource: &resource, client, schemas, offer, origin };
        // A template that only creates needs no right to read.
        if desired.ownership == Ownership::Once {
            let is_taken = write.endpoint().get().await.is_ok_and(|live| live.is_some());
            return if is_taken { None } else { Some(dry_run::creation(&write).await) };
        }
        let (mut preview, live) = match (write.endpoint().get().await, desired.ownership) {
            (Err(error), _) => return Some(write.explain(error.into()).into()),
            (Ok(None), Ownership::Fields) => {
                return Some(Preview::plain(Verb::Wait, "it does not exist yet".to_owned()));
            }
            (Ok(Some(live)), Ownership::Fields) => (self.of_fields(proposal, &write, record, &live).await?, live),
            (Ok(None), _) => return Some(dry_run::creation(&write).await),
            (Ok(Some(live)), _) => (dry_run::update(write, record, &live, self.cluster.client()).await?, live),
        };
        if record.applied.is_none() && self.may_hold_secrets(&live, owner) {
            hide_live_values(&mut preview);
        }
        Some(preview)
    }

    /// For an object of which no record says so. One that an unknown template generated may.
    fn may_hold_secrets(&self, live: &Value, owner: &str) -> bool {
        let generator = live["metadata"]["annotations"][GENERATED_BY].as_str();
        generator.is_some_and(|generator| self.has_read_secrets.get(generator) != Some(&false))
            || self.has_read_secrets.get(owner) == Some(&true)
    }

    async fn of_fields(
        &self,
        proposal: &Proposal<'_>,
        write: &Write<'_>,
        record: &Record,
        live: &Value,
    ) -> Option<Preview> {
        let earlier = proposal.inventory.map(|inventory| inventory.edits_in(record, live)).unwrap_or_default();
        let revised = self.sharers.revise(&record.key, &proposal.holder, live, &write.desired.rendered(), &earlier);
        let changes = match write.edit(live, revised.object.clone(), true).await {
            Ok(answer) => all_changes(live, &answer),
            Err(failure) => return Some(blocked(write.explain(failure), all_changes(live, &revised.object))),
        };
        match revised.clash(write.desired, &proposal.holder) {
            Some(clash) => Some(blocked(clash, changes)),
            None => (!changes.is_empty()).then_some(Preview { changes, ..Preview::new(Verb::Update) }),
        }
    }

    async fn withdrawal(&self, proposal: &Proposal<'_>, record: &Record) -> Option<Vec<FieldChange>> {
        let (resource, key) = (served(&self.cluster, record).await.ok()??, &record.key);
        let live = Endpoint::new(proposal.client.clone(), &resource, key.namespace.as_deref(), &key.name)
            .get()
            .await
            .ok()??;
        let earlier = proposal.inventory?.edits_in(record, &live);
        Some(all_changes(&live, &self.sharers.revise(key, &proposal.holder, &live, &Value::Null, &earlier).object))
    }
}

fn record_of<'a>(desired: &Desired, records: &'a [Record]) -> Option<&'a Record> {
    records.iter().find(|record| record.key == desired.key && record.ownership == desired.ownership)
}

/// Nothing, where no object changes hands or form. The heir of an object speaks for it. An object that is still
/// generated needs no evidence.
fn describe(record: &Record, fate: Fate, evidence: Option<Evidence>) -> Option<Preview> {
    let cause = match evidence {
        None => "spec.ownership changes",
        Some(Evidence::Rendered) => "it is no longer generated",
        Some(Evidence::Deselected) => "its subject is no longer selected",
        Some(_) => "its subject is gone",
    };
    let (verb, why) = match fate {
        Fate::Delete => (Verb::Delete, cause.to_owned()),
        Fate::Withdraw => (Verb::Withdraw, cause.to_owned()),
        Fate::Release if record.origin == Some(Origin::Adopted) => {
            (Verb::Release, format!("{cause}, and it was adopted"))
        }
        Fate::Release => (Verb::Release, format!("{cause}, and it is to be the tenant's")),
        Fate::Orphan => (Verb::Release, format!("{cause}, and spec.deletionPolicy is Orphan")),
        Fate::Protect => (Verb::Release, format!("{cause}, and spec.allowDeletionOf lacks its kind")),
        Fate::AwaitReplacement => (Verb::Wait, format!("{cause}, and stays until its replacement is written")),
        Fate::Leave(left) | Fate::Recheck(left) if left.stays_anyway => return None,
        Fate::Leave(left) | Fate::Recheck(left) => (Verb::Wait, format!("{cause}, but {}", left.doubt.cause())),
        Fate::HandOver { .. } | Fate::Examine | Fate::Remember | Fate::Forget => return None,
    };
    Some(Preview::plain(verb, why))
}

fn hide_live_values(preview: &mut Preview) {
    preview.changes.retain(|change| !is_mark(change));
    for change in preview.changes.iter_mut().filter(|change| change.live.is_some()) {
        change.live = Some(json!(HIDDEN));
        // The template names the other fields itself.
        if change.wanted.is_none() {
            change.path = Discretion::default().path(&change.path);
        }
    }
}

fn is_mark(change: &FieldChange) -> bool {
    ANNOTATIONS.iter().chain([&MANAGED]).any(|mark| change.path.contains(mark))
}

fn hide_values(preview: &mut Preview, desired: Option<&Desired>, record: &Record) {
    preview.changes.retain(|change| !is_mark(change));
    // What an earlier render took from a Secret is still in the live object.
    let was_discreet = record.discreet.is_some();
    if !was_discreet && !record.key.is("", "Secret") && !desired.is_some_and(Desired::is_confidential) {
        return;
    }
    for change in &mut preview.changes {
        change.live.iter_mut().chain(&mut change.wanted).for_each(|value| *value = json!(HIDDEN));
        change.path = match desired {
            Some(desired) if !was_discreet || desired.discretion.is_some() || change.wanted.is_some() => {
                desired.shown_path(&change.path)
            }
            None if !was_discreet => continue,
            _ => Discretion::default().path(&change.path),
        };
    }
}
