//! Seeded histories against a model of the API server that normalises what it stores.

use std::collections::BTreeMap;

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::{Value, json};
use witgate_api::{model::Upkeep, resources::DeletionPolicy};

use super::*;
use crate::{Digester, ObjectKey, prepare, record::Origin};

fn written(desired: &Desired, stored: &Value, origin: Origin) -> Record {
    let mut record = Record { origin: Some(origin), ..Record::new(desired) };
    record.note_written(desired, Observed::of(&desired.key, stored, &Digester::default()));
    record
}

fn actions_of(
    records: &[Record],
    desired: &[Desired],
    upkeep: &Upkeep,
    evidence: Evidence,
) -> Vec<(Record, PruneAction)> {
    prune_actions(
        records,
        desired,
        &PruneInput {
            unwritten: &[],
            upkeep,
            evidence,
            has_recipient: &|_| false,
            is_wanted_once: &|_| false,
            has_lost_edits: &|_| false,
            now: 0,
        },
    )
}

const KINDS: [(&str, &str); 5] = [
    ("v1", "ConfigMap"),
    ("v1", "ResourceQuota"),
    ("v1", "Namespace"),
    ("v1", "PersistentVolumeClaim"),
    ("apps/v1", "Deployment"),
];

fn object((kind, name, value): (usize, u8, u8)) -> Value {
    let (api_version, kind) = KINDS[kind];
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": format!("n{name}")}, "spec": {"value": value}})
}

fn outputs() -> impl Strategy<Value = Vec<Desired>> {
    prop::collection::btree_map((0..KINDS.len(), 0..3u8), 0..3u8, 0..8).prop_map(|objects| {
        let objects: Vec<_> = objects.into_iter().map(|((kind, name), value)| object((kind, name, value))).collect();
        prepare(objects.into_iter().map(|object| (object, 0)), &Upkeep::default(), &Digester::default(), None).unwrap()
    })
}

#[derive(Clone, Debug)]
enum Happening {
    Render(Vec<Desired>),
    Edit(prop::sample::Index),
    Delete(prop::sample::Index),
    Stamp(prop::sample::Index),
}

fn happenings() -> impl Strategy<Value = Vec<Happening>> {
    let index = any::<prop::sample::Index>;
    let one = prop_oneof![
        outputs().prop_map(Happening::Render),
        index().prop_map(Happening::Edit),
        index().prop_map(Happening::Delete),
        index().prop_map(Happening::Stamp),
    ];
    prop::collection::vec(one, 1..20)
}

#[derive(Default)]
struct Model {
    live: BTreeMap<ObjectKey, Value>,
    records: BTreeMap<ObjectKey, Record>,
    desired: Vec<Desired>,
    writes: usize,
}

impl Model {
    fn cached(&self, key: &ObjectKey) -> Cached {
        self.live.get(key).map_or(Cached::Absent, |live| Cached::Present(Observed::of(key, live, &Digester::default())))
    }

    /// Stores the value in another spelling, with a default beside it and a fresh stamp.
    fn apply(&mut self, desired: &Desired) {
        self.writes += 1;
        let uid =
            self.live.get(&desired.key).map_or(json!(self.writes.to_string()), |live| live["metadata"]["uid"].clone());
        let entry = json!({"manager": "witgate", "operation": "Apply", "fieldsV1": {"f:spec": {"f:value": {}}}});
        let stored = json!({
            "metadata": {"uid": uid, "managedFields": [entry], "annotations": {"stamp": self.writes}},
            "spec": {"value": stored_value(desired), "default": true},
        });
        self.records.insert(desired.key.clone(), written(desired, &stored, Origin::Created));
        self.live.insert(desired.key.clone(), stored);
    }

    /// One pass, through the stored text of the records, as after a restart. Gives the number of writes.
    fn reconcile(&mut self) -> usize {
        let before = self.writes;
        let stored = serde_json::to_string(&self.records.values().collect::<Vec<_>>()).unwrap();
        let records: Vec<Record> = serde_json::from_str(&stored).unwrap();
        for desired in self.desired.clone() {
            let record = records.iter().find(|record| record.key == desired.key).cloned();
            if step(&desired, &record.unwrap_or(Record::new(&desired)), &self.cached(&desired.key)) != Step::InPlace {
                self.apply(&desired);
            }
        }
        for (record, action) in actions_of(&records, &self.desired, &Upkeep::default(), Evidence::Rendered) {
            self.records.remove(&record.key);
            if action == PruneAction::Delete {
                self.writes += 1;
                self.live.remove(&record.key);
            }
        }
        self.writes - before
    }
}

fn stored_value(desired: &Desired) -> String {
    format!("{}000m", desired.rendered()["spec"]["value"])
}

#[test]
fn a_deletion_counts_only_if_its_history_rules_out_every_way_of_keeping() {
    let state = |metadata: Value| json!({"metadata": metadata});
    let (plain, marked) = (state(json!({})), state(json!({"deletionTimestamp": "then", "finalizers": ["a/b"]})));
    let orphaning = state(json!({"deletionTimestamp": "then", "finalizers": ["a/b", "orphan"]}));
    let paused = state(json!({"annotations": {"witgate.dev/paused": "true"}}));
    for (last, first, finalizers, expected) in [
        (&plain, None, &[][..], Evidence::TemplateDeleted),
        (&paused, None, &[], Evidence::TemplateOrphaned),
        (&json!({"spec": {"deletionPolicy": "Orphan"}}), None, &[], Evidence::TemplateOrphaned),
        (&marked, Some(&marked), &[], Evidence::TemplateDeleted),
        (&marked, Some(&orphaning), &["a/b"], Evidence::TemplateOrphaned),
        (&marked, None, &[], Evidence::None),
        (&marked, None, &["a/b"], Evidence::TemplateDeleted),
    ] {
        let states = LastStates { last: last.clone(), marked: first.cloned() };
        assert_eq!(of_deletion(Some(&states), finalizers), expected, "{states:?}");
    }
    assert_eq!(of_deletion(None, &[]), Evidence::None);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::with_cases(128) })]

    #[test]
    fn any_history_converges_in_one_pass_and_then_rests(history in happenings()) {
        let mut model = Model::default();
        for happening in history {
            let keys: Vec<_> = model.desired.iter().map(|desired| desired.key.clone()).collect();
            let most_writes = match happening {
                Happening::Render(desired) => {
                    let changed = desired.iter().filter(|new| !model.desired.contains(new)).count();
                    let dropped = keys.iter().filter(|key| desired.iter().all(|new| new.key != **key)).count();
                    model.desired = desired;
                    changed + dropped
                }
                _ if keys.is_empty() => 0,
                Happening::Edit(index) => {
                    model.live.get_mut(index.get(&keys)).unwrap()["spec"]["value"] = json!("edited");
                    1
                }
                Happening::Delete(index) => model.live.remove(index.get(&keys)).into_iter().count(),
                Happening::Stamp(index) => {
                    model.live.get_mut(index.get(&keys)).unwrap()["metadata"]["annotations"] = json!({"by": "others"});
                    0
                }
            };
            prop_assert!(model.reconcile() <= most_writes);
            prop_assert_eq!(model.reconcile(), 0);
            for desired in &model.desired {
                prop_assert_eq!(&model.live[&desired.key]["spec"]["value"], &json!(stored_value(desired)));
            }
            let unlisted = model.live.keys().filter(|key| !model.records.contains_key(key));
            prop_assert!(unlisted.into_iter().all(|key| !Upkeep::default().may_delete(&key.group, &key.kind)));
        }
    }

    #[test]
    fn only_what_was_created_and_is_known_to_be_unwanted_and_unprotected_is_deleted(
        before in outputs(), after in outputs(), orphan: bool, claims: bool, unconfirmed: bool, delete_adopted: bool,
        origin in prop::sample::select(&[Origin::Created, Origin::Adopted, Origin::Unknown][..]),
        evidence in prop::sample::select(&[Evidence::Rendered, Evidence::TemplateDeleted, Evidence::TemplateOrphaned, Evidence::None][..]),
    ) {
        let records: Vec<_> = before.iter().map(|desired| Record { unconfirmed, ..written(desired, &json!({}), origin) }).collect();
        let upkeep = Upkeep {
            deletion: if orphan { DeletionPolicy::Orphan } else { DeletionPolicy::Delete },
            deletable: claims.then(|| "PersistentVolumeClaim".to_owned()).into_iter().collect(),
            delete_adopted,
            ..Upkeep::default()
        };
        let planned = actions_of(&records, &after, &upkeep, evidence);
        let is_wanted = !unconfirmed && matches!(evidence, Evidence::Rendered | Evidence::TemplateDeleted);
        let is_ours = origin == Origin::Created || delete_adopted;
        for record in &records {
            let action = planned.iter().find(|(planned, _)| planned.key == record.key).map(|(_, action)| *action);
            let protected = record.key.kind == "Namespace" || (record.key.kind == "PersistentVolumeClaim" && !claims);
            let dropped = after.iter().all(|desired| desired.key != record.key);
            prop_assert_eq!(action.is_some(), dropped);
            prop_assert_eq!(action == Some(PruneAction::Delete), dropped && is_wanted && is_ours && !orphan && !protected);
        }
        prop_assert!(planned.is_sorted_by_key(|(record, _)| record.key.kind == "Namespace"));
    }

    #[test]
    fn an_object_that_was_never_ours_is_not_written_unread(desired in outputs(), exists: bool) {
        for desired in desired {
            let observed = Observed::of(&desired.key, &json!({"metadata": {"uid": "theirs"}}), &Digester::default());
            let (cached, expected) = if exists { (Cached::Present(observed), Step::Examine) } else { (Cached::Absent, Step::Create) };
            prop_assert_eq!(step(&desired, &Record::new(&desired), &cached), expected);
        }
    }

    #[test]
    fn a_watch_that_lags_behind_our_write_causes_no_request(desired in outputs()) {
        let mut model = Model { desired, ..Model::default() };
        model.reconcile();
        for desired in &model.desired {
            prop_assert_eq!(step(desired, &model.records[&desired.key], &Cached::Behind), Step::InPlace);
        }
    }
}
