//! Follows PolicyWaivers and says which are in force, and which are about to end.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{
    Resource,
    api::{ApiResource, ObjectMeta},
};
use witgate_api::{
    model::Id,
    resources::{InvalidSpec, PolicyWaiver, WaiverSpec, WaiverStatus},
};
use witgate_cluster::{Change, Event, Events, Key, Severity};
use witgate_evaluate::{ClusterFacts, Defects, Waiver};
use witgate_reconcile::ready;

use super::reporter::{Reporter, Reporters};

const WEEK: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Default)]
pub(crate) struct Waivers(BTreeMap<Key, WaiverState>);

struct WaiverState {
    metadata: ObjectMeta,
    status: WaiverStatus,
    parsed: Result<(Waiver, WaiverSpec), InvalidSpec>,
    reporter: Reporter,
    /// The `lastEvent` of an Event that this replica has recorded, until the status shows it.
    unconfirmed_event: Option<String>,
}

impl Waivers {
    pub(crate) fn apply(&mut self, change: Change<PolicyWaiver>, reporters: &Reporters) {
        let (metadata, status, parsed) = match change {
            Change::Put(object) => {
                let parsed = Waiver::new(&object).map(|waiver| (waiver, object.spec));
                (object.metadata, object.status.unwrap_or_default(), parsed)
            }
            Change::Unreadable { metadata, cause } => {
                (*metadata, WaiverStatus::default(), Err(InvalidSpec::new("spec", cause)))
            }
            Change::Delete(key) => {
                self.0.remove(&key);
                return;
            }
            Change::Synced => return,
        };
        let key = Key::of(&metadata);
        let earlier = self.0.remove(&key).filter(|state| state.metadata.uid == metadata.uid);
        let (reporter, event) = earlier.map(|state| (state.reporter, state.unconfirmed_event)).unzip();
        let reporter = reporter.unwrap_or_else(|| reporters.spawn(ApiResource::erase::<PolicyWaiver>(&())));
        let unconfirmed_event = event.flatten().filter(|event| status.last_event.as_ref() != Some(event));
        self.0.insert(key, WaiverState { metadata, status, parsed, reporter, unconfirmed_event });
    }

    /// The evaluator checks the date itself, on every request.
    pub(crate) fn valid(&self) -> Vec<Waiver> {
        self.0.values().flat_map(|state| &state.parsed).map(|(waiver, _)| waiver.clone()).collect()
    }

    /// How long until the next waiver ends, or begins its last week.
    pub(crate) fn next_change(&self) -> Option<Duration> {
        let ends = self.0.values().flat_map(|state| &state.parsed).map(|(waiver, _)| waiver.expires());
        let left = ends.filter_map(|end| end.duration_since(SystemTime::now()).ok());
        left.map(|left| left.checked_sub(WEEK).unwrap_or(left)).min()
    }

    pub(crate) fn report(&mut self, facts: &ClusterFacts, events: &Events, exists: impl Fn(&Id) -> bool) {
        for state in self.0.values_mut() {
            let last_event = state.record_event(events);
            let status = WaiverStatus { conditions: vec![state.condition(facts, &exists)], last_event };
            state.reporter.report(&state.metadata, &state.status, &status);
        }
    }
}

impl WaiverState {
    /// Records the Event that is due, unless the status or this replica knows that it has been. Gives `lastEvent`.
    fn record_event(&mut self, events: &Events) -> Option<String> {
        let known = self.unconfirmed_event.clone().or_else(|| self.status.last_event.clone());
        let Ok((waiver, spec)) = &self.parsed else { return known };
        let end = spec.expires.0;
        let (reason, verb) = match waiver.expires().duration_since(SystemTime::now()) {
            Ok(left) if left > WEEK => return known,
            Ok(_) => ("Expiring", "ends"),
            Err(_) => ("Expired", "ended"),
        };
        let due = Some(format!("{reason} {end}"));
        if due != known && due != self.status.last_event {
            let policies = waiver.policies().iter().map(Id::to_string).collect::<Vec<_>>().join(", ");
            let note =
                format!("the exemption from {policies} {verb} at {end}; fix what it covers, or move spec.expires");
            let object = PolicyWaiver { metadata: self.metadata.clone(), spec: spec.clone(), status: None };
            events.record(Event { regarding: object.object_ref(&()), severity: Severity::Warning, reason, note });
            self.unconfirmed_event.clone_from(&due);
        }
        due
    }

    fn condition(&self, facts: &ClusterFacts, exists: impl Fn(&Id) -> bool) -> Condition {
        let generation = self.metadata.generation;
        let (waiver, spec) = match &self.parsed {
            Ok(parsed) => parsed,
            Err(invalid) => return ready(generation, false, "InvalidSpec", &invalid.to_string()),
        };
        let end = Timestamp::try_from(waiver.expires()).unwrap_or(Timestamp::MAX);
        if end <= Timestamp::now() {
            return ready(generation, false, "Expired", &format!("it ended at {end}; delete it, or move spec.expires"));
        }
        let defects = Defects::of_waiver(spec, facts);
        if let Some(reason) = defects.not_ready {
            return ready(generation, false, reason, &defects.to_string());
        }
        let missing: Vec<_> = waiver.policies().iter().filter(|id| !exists(id)).map(|id| id.to_string()).collect();
        let advice = format!("there is no {}; check spec.policies", missing.join(" and no "));
        let caveat = match missing.len() {
            0 if defects.warnings.is_empty() => String::new(),
            0 => format!(", but {defects}"),
            some if some < waiver.policies().len() => format!(", but {advice}"),
            _ => return ready(generation, false, "PolicyNotFound", &advice),
        };
        ready(generation, true, "InForce", &format!("it is in force until {end}{caveat}"))
    }
}
