//! What the plan would do, found by reads and dry runs alone. It has the reconciler's claims and decisions.

use std::collections::{BTreeSet, HashMap, HashSet};

use k8s_openapi::jiff::Timestamp;
use kube::Client;
use serde::Serialize;
use serde_json::{Value, json};
use witgate_api::{
    model::{FieldPath, Upkeep},
    resources::Ownership,
};
use witgate_cluster::Cluster;

use crate::{
    Claims, Desired, Endpoint, Evidence, FieldChange, GENERATED_BY, Holder, Inventory, ObjectKey, Problem, PruneAction,
    Reason, Record,
    changes::{all_changes, changes},
    claims::ClaimResult,
    desired::{ANNOTATIONS, HIDDEN, MANAGED, ORIGIN, PublicWords},
    fields, left_alone,
    plan::{PruneInput, Unwritten, origin_of_new, prune_actions},
    prune::served,
    record::Origin,
    schema::Schemas,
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
    /// A problem prevents the write.
    Blocked,
}

/// What would happen to one object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Preview {
    pub verb: Verb,
    pub changes: Vec<FieldChange>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub why: Option<String>,
    /// The reason of the problem that blocks the write.
    #[serde(skip)]
    reason: Option<Reason>,
}

impl Preview {
    fn new(verb: Verb) -> Self {
        Self { verb, changes: Vec::new(), why: None, reason: None }
    }

    fn plain(verb: Verb, why: impl Into<String>) -> Self {
        Self { why: Some(why.into()), ..Self::new(verb) }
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

/// Every proposal is first given to [`Self::ask`], then to [`Self::release_dropped`], and only then previewed.
pub struct Previewer {
    cluster: Cluster,
    schemas: Schemas,
    pub claims: Claims,
    handed_over: HashSet<(Holder, ObjectKey)>,
    released: HashSet<(Holder, ObjectKey)>,
    /// For each owner of which that is known, whether its objects may hold values from a Secret.
    has_read_secrets: HashMap<String, bool>,
}

impl Proposal<'_> {
    fn records(&self) -> Vec<Record> {
        self.inventory.map(|inventory| inventory.records(&self.holder.subject)).unwrap_or_default()
    }

    fn actions(
        &self,
        unwritten: &[Unwritten],
        has_recipient: &dyn Fn(&Record) -> bool,
        is_wanted_once: &dyn Fn(&Record) -> bool,
    ) -> Vec<(Record, PruneAction)> {
        let Self { upkeep, evidence, .. } = *self;
        let now = Timestamp::now().as_second();
        // Only the controller has the key, so only its mark says that the key is lost.
        let has_lost_edits = &Record::is_marked_key_lost;
        let input = PruneInput { unwritten, upkeep, evidence, has_recipient, is_wanted_once, has_lost_edits, now };
        prune_actions(&self.records(), &self.desired, &input)
    }

    /// Whether it lists an object that it no longer wants, which another template might.
    pub fn drops_any(&self) -> bool {
        !self.actions(&[], &|_| false, &|_| false).is_empty()
    }
}

impl Previewer {
    /// `has_read_secrets` says by owner what [`Inventory::has_read_secrets`] would, for a caller without inventories.
    pub fn new(cluster: Cluster, inventories: &[Inventory], mut has_read_secrets: HashMap<String, bool>) -> Self {
        for inventory in inventories {
            has_read_secrets.insert(inventory.owner.to_string(), inventory.has_read_secrets());
        }
        let claims = Claims::restore(inventories, |_| {});
        let (schemas, handed_over, released) = Default::default();
        Self { cluster, schemas, claims, handed_over, released, has_read_secrets }
    }

    pub fn ask(&self, proposal: &Proposal) {
        let records = proposal.records();
        for desired in &proposal.desired {
            self.claims.fields.drop_changed(desired, &proposal.holder);
            self.claims.ask(desired, &proposal.holder, record_of(desired, &records), true);
        }
    }

    pub fn release_dropped(&mut self, proposal: &Proposal) {
        let holder = &proposal.holder;
        let claims = &self.claims;
        let is_wanted_once = |record: &Record| claims.is_wanted_once(&record.key, holder);
        for (record, action) in proposal.actions(&[], &|record| claims.has_recipient(record, holder), &is_wanted_once) {
            if action == PruneAction::Release {
                self.released.insert((holder.clone(), record.key.clone()));
            }
            if let PruneAction::HandOver { keeps_fields } = action {
                self.claims.hand_over(&record, holder, keeps_fields);
                self.handed_over.insert((holder.clone(), record.key));
            } else if action.is_final() {
                self.claims.release(&record.key, holder);
            }
        }
    }

    /// Leaves out what is in place. Values that may come from a Secret are hidden. With `only_inherited`, it shows
    /// just the objects that other templates pass to it.
    pub async fn preview(&self, proposal: &Proposal<'_>, only_inherited: bool) -> Vec<(ObjectKey, Preview)> {
        let records = proposal.records();
        let mut previews = Vec::new();
        let mut unwritten = Vec::new();
        for desired in &proposal.desired {
            let listed = record_of(desired, &records);
            let record = listed.cloned().unwrap_or_else(|| Record::new(desired));
            let claim = self.claims.ask(desired, &proposal.holder, listed, true);
            if only_inherited && !matches!(claim, ClaimResult::Held(Some(_))) {
                continue;
            }
            let Some(mut preview) = self.of_desired(proposal, desired, &record, &claim).await else { continue };
            if preview.verb == Verb::Blocked && record.applied.is_none() && matches!(claim, ClaimResult::Held(_)) {
                unwritten.push((&desired.key, preview.reason));
            }
            hide_values(&mut preview, Some(desired), &record);
            previews.push((desired.shown(listed.is_some() || preview.verb != Verb::Blocked), preview));
        }
        if only_inherited {
            return previews;
        }
        let has_recipient = |record: &Record| self.handed_over.contains(&(proposal.holder.clone(), record.key.clone()));
        let is_released = |record: &Record| self.released.contains(&(proposal.holder.clone(), record.key.clone()));
        for (record, action) in proposal.actions(&unwritten, &has_recipient, &is_released) {
            let is_desired = proposal.desired.iter().any(|desired| desired.key == record.key);
            let evidence = (!is_desired).then_some(proposal.evidence);
            let Some(mut preview) = describe(&record, action, proposal.upkeep, evidence) else { continue };
            if action == PruneAction::Withdraw {
                preview.changes = self.withdrawal(proposal, &record).await.unwrap_or_default();
                hide_values(&mut preview, None, &record);
            }
            previews.push((record.shown().clone(), preview));
        }
        previews
    }

    async fn of_desired(
        &self,
        proposal: &Proposal<'_>,
        desired: &Desired,
        record: &Record,
        claim: &ClaimResult,
    ) -> Option<Preview> {
        let ClaimResult::Held(offer) = claim else { return claim.problem(&proposal.holder).map(Preview::from) };
        if desired.ownership == Ownership::Once && record.applied.is_some() {
            return None;
        }
        let resource = match self.cluster.resolve(&desired.api_version, &desired.key.kind).await {
            Ok(resource) => resource.api,
            Err(error) => return Some(desired.kind_not_found(error).into()),
        };
        let Proposal { holder, upkeep, client, .. } = proposal;
        let owner = &*holder.owner;
        let offer = offer.as_ref();
        let origin = origin_of_new(&desired.key);
        let write =
            Write { desired, owner, upkeep, resource: &resource, client, schemas: &self.schemas, offer, origin };
        // A template that only creates needs no right to read.
        if desired.ownership == Ownership::Once {
            let is_taken = write.endpoint().get().await.is_ok_and(|live| live.is_some());
            return if is_taken { None } else { Some(of_creation(&write).await) };
        }
        let (mut preview, live) = match (write.endpoint().get().await, desired.ownership) {
            (Err(error), _) => return Some(write.explain(error.into()).into()),
            (Ok(None), Ownership::Fields) => return Some(Preview::plain(Verb::Wait, "it does not exist yet")),
            (Ok(Some(live)), Ownership::Fields) => (self.of_fields(proposal, &write, record, &live).await?, live),
            (Ok(None), _) => return Some(of_creation(&write).await),
            (Ok(Some(live)), _) => (of_update(write, record, &live, self.cluster.client()).await?, live),
        };
        if record.applied.is_none() && self.may_hold_secrets(&live, owner) {
            hide_live_values(&mut preview);
        }
        Some(preview)
    }

    /// For an object that has no record. If an unknown template generated it, it may hold such values.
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
        let revised =
            self.claims.fields.revise(&record.key, &proposal.holder, live, &write.desired.rendered(), &earlier);
        let changes = match write.edit(live, revised.object.clone(), true).await {
            Ok(answer) => all_changes(live, &answer),
            Err(failure) => return Some(blocked(write.explain(failure), all_changes(live, &revised.object))),
        };
        match revised.conflict(write.desired, &proposal.holder) {
            Some(conflict) => Some(blocked(conflict, changes)),
            None => (!changes.is_empty()).then_some(Preview { changes, ..Preview::new(Verb::Update) }),
        }
    }

    async fn withdrawal(&self, proposal: &Proposal<'_>, record: &Record) -> Option<Vec<FieldChange>> {
        let resource = served(&self.cluster, record).await.ok()??;
        let live = Endpoint::of(proposal.client.clone(), &resource, &record.key).get().await.ok()??;
        let earlier = proposal.inventory?.edits_in(record, &live);
        let revised = self.claims.fields.revise(&record.key, &proposal.holder, &live, &Value::Null, &earlier);
        Some(all_changes(&live, &revised.object))
    }
}

fn record_of<'a>(desired: &Desired, records: &'a [Record]) -> Option<&'a Record> {
    records.iter().find(|record| record.key == desired.key && record.ownership == desired.ownership)
}

/// None, if the object does not change. A handover is shown for its recipient. `evidence` is None for an object that is
/// still generated.
fn describe(record: &Record, action: PruneAction, upkeep: &Upkeep, evidence: Option<Evidence>) -> Option<Preview> {
    use PruneAction::*;
    let cause = match evidence {
        None => "spec.ownership changes",
        Some(Evidence::Rendered) => "it is no longer generated",
        Some(Evidence::Deselected) => "its subject is no longer selected",
        Some(_) => "its subject is gone",
    };
    let (verb, why) = match action {
        Delete => (Verb::Delete, cause.to_owned()),
        Withdraw => (Verb::Withdraw, cause.to_owned()),
        Release if record.origin == Some(Origin::Adopted) => (Verb::Release, format!("{cause}, and it was adopted")),
        Release => (Verb::Release, format!("{cause}, and it is to be the tenant's")),
        Orphan => (Verb::Release, format!("{cause}, and spec.deletionPolicy is Orphan")),
        Protect => (Verb::Release, format!("{cause}, and {} lacks its kind", upkeep.names.allow_deletion_of)),
        AwaitReplacement => (Verb::Wait, format!("{cause}, and stays until its replacement is written")),
        Leave(leftover) | Recheck(leftover) if leftover.stays_anyway => return None,
        Leave(leftover) | Recheck(leftover) => (Verb::Wait, format!("{cause}, but {}", leftover.cause.explanation())),
        HandOver { .. } | Examine | Remember | Forget => return None,
    };
    Some(Preview::plain(verb, why))
}

fn hide_live_values(preview: &mut Preview) {
    preview.changes.retain(|change| !is_mark(change));
    for change in preview.changes.iter_mut().filter(|change| change.live.is_some()) {
        change.live = Some(json!(HIDDEN));
        // The template names the other fields itself.
        if change.wanted.is_none() {
            change.path = PublicWords::default().path(&change.path);
        }
    }
}

fn is_mark(change: &FieldChange) -> bool {
    ANNOTATIONS.iter().chain([&MANAGED]).any(|mark| change.path.contains(mark))
}

fn hide_values(preview: &mut Preview, desired: Option<&Desired>, record: &Record) {
    preview.changes.retain(|change| !is_mark(change));
    // What an earlier render took from a Secret is still in the live object.
    let was_redacted = record.redacted_key.is_some();
    if !record.is_confidential() && !desired.is_some_and(Desired::is_confidential) {
        return;
    }
    for change in &mut preview.changes {
        for value in change.live.iter_mut().chain(&mut change.wanted) {
            *value = json!(HIDDEN);
        }
        change.path = match desired {
            Some(desired) if !was_redacted || desired.public_words.is_some() || change.wanted.is_some() => {
                desired.shown_path(&change.path)
            }
            None if !was_redacted => continue,
            _ => PublicWords::default().path(&change.path),
        };
    }
}

fn blocked(problem: Problem, changes: Vec<FieldChange>) -> Preview {
    Preview { changes, ..problem.into() }
}

async fn of_creation(write: &Write<'_>) -> Preview {
    let body = write.body(None);
    let identity = json!({"apiVersion": body["apiVersion"], "kind": body["kind"], "metadata": {
        "name": body["metadata"]["name"], "namespace": body["metadata"]["namespace"],
    }});
    let changes = changes(&identity, &body, &[]).into_iter().filter(|change| change.wanted.is_some()).collect();
    match write.apply(body, true).await {
        // Its Namespace may be among the objects to create.
        Err(failure) if failure.code() != 404 => blocked(write.explain(failure), changes),
        _ => Preview { changes, ..Preview::new(Verb::Create) },
    }
}

/// None, if the object is in place. `reader` may read Namespaces.
async fn of_update(mut write: Write<'_>, record: &Record, live: &Value, reader: kube::Client) -> Option<Preview> {
    let takeover = write.take(record, live, reader).await;
    write.origin = takeover.as_ref().map_or(write.origin, |takeover| takeover.origin);
    let body = write.body(Some(live));
    let answer = write.apply(body.clone(), true).await;
    let takeover = match takeover {
        Ok(takeover) => takeover,
        Err(failure) => {
            let changes = answer.map(|answer| changes(live, &answer, &[])).unwrap_or_default();
            return Some(blocked(write.explain(failure), changes));
        }
    };
    let mut answer = match answer {
        Ok(answer) => answer,
        Err(failure) => {
            // Without the server's answer, the fields are compared as they were written.
            let changes = changes(live, &body, &[]).into_iter().filter(|change| change.wanted.is_some()).collect();
            let is_named = write.warrants_recreation(&failure).await;
            let problem = write.explain(failure);
            let is_pruned = write.offer.is_some_and(|offer| !offer.keeps_fields) && problem.reason == Reason::Immutable;
            return Some(if is_named || is_pruned {
                Preview { changes, ..Preview::plain(Verb::Recreate, "an immutable field changes") }
            } else {
                blocked(problem, changes)
            });
        }
    };
    let removed = foreign_additions(&write, &answer, record.uid.is_none());
    if let Err(error) = remove_additions(&write, &mut answer, &removed).await {
        return Some(blocked(write.explain(error.into()), Vec::new()));
    }
    let mut changes = changes(live, &answer, &removed);
    // The dry run has removed the fields that the real write disowns first.
    let stays = |change: &FieldChange| takeover.keeps_fields && change.wanted.is_none() && change.manager.is_none();
    changes.retain(|change| !change.path.contains(ORIGIN) && !stays(change));
    let was_ours = live["metadata"]["annotations"][GENERATED_BY] == write.owner || record.applied.is_some();
    let why = write.offer.map(|offer| format!("it passes on in place from {}", offer.from.owner));
    let verb = if was_ours || why.is_some() { Verb::Update } else { Verb::Adopt };
    (!changes.is_empty()).then_some(Preview { changes, why, ..Preview::new(verb) })
}

/// Takes `paths` out of `answer`, and lets the API server put back those that are defaults.
async fn remove_additions(write: &Write<'_>, answer: &mut Value, paths: &[FieldPath]) -> kube::Result<()> {
    for path in paths {
        left_alone::remove(answer, path);
    }
    let outer: BTreeSet<_> =
        paths.iter().filter_map(|path| path.0.first().cloned()).map(|first| FieldPath(vec![first]).pointer()).collect();
    let replace = |pointer: &String| json!({"op": "add", "path": pointer, "value": answer.pointer(pointer)});
    if !outer.is_empty() {
        let operations = outer.iter().map(replace).collect();
        let mut defaulted = write.endpoint().patch("", operations, true).await?;
        for pointer in &outer {
            if let (Some(other), Some(theirs)) = (answer.pointer_mut(pointer), defaulted.pointer_mut(pointer)) {
                *other = theirs.take();
            }
        }
    }
    Ok(())
}

/// An addition that nobody owns is a default, which would come back.
fn foreign_additions(write: &Write, answer: &Value, is_adopted: bool) -> Vec<FieldPath> {
    let others = fields::entries(answer).filter(|entry| entry.manager() != crate::MANAGER);
    let theirs: Vec<_> = others.flat_map(|entry| entry.paths(answer)).collect();
    let mut additions = write.additions(answer, is_adopted);
    additions.retain(|path| fields::overlaps_any(&theirs, path));
    additions
}
