//! Follows PolicyWaivers and says which are in force.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::api::{ApiResource, ObjectMeta};
use witgate_api::{
    model::Id,
    resources::{InvalidSpec, PolicyWaiver, WaiverSpec, WaiverStatus},
};
use witgate_cluster::{Change, Key};
use witgate_evaluate::{ClusterFacts, Defects, Waiver};
use witgate_reconcile::ready;

use super::reporter::{Reporter, Reporters};

#[derive(Default)]
pub(crate) struct Waivers(BTreeMap<Key, WaiverState>);

struct WaiverState {
    metadata: ObjectMeta,
    status: WaiverStatus,
    parsed: Result<(Waiver, WaiverSpec), InvalidSpec>,
    reporter: Reporter,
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
        let reporter = self.0.remove(&key).map(|state| state.reporter);
        let reporter = reporter.unwrap_or_else(|| reporters.spawn(ApiResource::erase::<PolicyWaiver>(&())));
        self.0.insert(key, WaiverState { metadata, status, parsed, reporter });
    }

    /// The evaluator checks the date itself, on every request.
    pub(crate) fn valid(&self) -> Vec<Waiver> {
        self.0.values().flat_map(|state| &state.parsed).map(|(waiver, _)| waiver.clone()).collect()
    }

    /// How long until the next waiver ends.
    pub(crate) fn next_expiry(&self) -> Option<Duration> {
        let ends = self.0.values().flat_map(|state| &state.parsed).map(|(waiver, _)| waiver.expires());
        ends.filter_map(|end| end.duration_since(SystemTime::now()).ok()).min()
    }

    pub(crate) fn report(&self, facts: &ClusterFacts, exists: impl Fn(&Id) -> bool) {
        for state in self.0.values() {
            let status = WaiverStatus { conditions: vec![state.condition(facts, &exists)] };
            state.reporter.report(&state.metadata, &state.status, &status);
        }
    }
}

impl WaiverState {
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
