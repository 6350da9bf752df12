//! The fields that differ between two versions of an object, and who changed them.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::Value;
use witgate_api::model::{FieldPath, Segment};

use crate::fields::{self, ManagerEntry, overlaps_any};

/// One field that differs between the live object and what it should be.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct FieldChange {
    pub path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub live: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wanted: Option<Value>,
    /// The other field manager that wrote the live value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub manager: Option<String>,
}

/// A field, and where it is in each version, since the items of a list may have moved.
#[derive(Default)]
struct Place {
    shown: FieldPath,
    live: FieldPath,
    wanted: FieldPath,
}

/// The changes to fields that we own in either version, or that are among `removed`. So a field that a webhook sets at
/// every write is no change.
pub(crate) fn changes(live: &Value, wanted: &Value, removed: &[FieldPath]) -> Vec<FieldChange> {
    let ours_in_live = fields::our_paths(live);
    let ours_in_wanted = fields::our_paths(wanted);
    let others: Vec<_> = other_managers(live).map(|entry| (entry, entry.paths(live))).collect();
    let mut found = Vec::new();
    compare(Some(live), Some(wanted), Place::default(), &mut found);
    found.retain(|(place, before, after)| {
        let was_ours = overlaps_any(&ours_in_live, &place.live) || overlaps_any(removed, &place.live);
        let is_ours = match after {
            Some(_) => ours_in_wanted.is_empty() || overlaps_any(&ours_in_wanted, &place.wanted),
            // A field that we apply as empty, and that the server does not store.
            None => fields::ours(wanted).is_some_and(|entry| entry.names(&place.shown)),
        };
        is_ours || (before.is_some() && was_ours)
    });
    let describe = |(place, before, after): Difference| {
        let owners = others.iter().filter(|(_, paths)| before.is_some() && overlaps_any(paths, &place.live));
        let manager = fields::latest(owners.map(|(entry, _)| *entry)).map(str::to_owned);
        FieldChange { path: place.shown.to_string(), live: before.cloned(), wanted: after.cloned(), manager }
    };
    found.into_iter().map(describe).collect()
}

/// Every field that differs, but for those that the API server changes at each write.
pub(crate) fn all_changes(live: &Value, wanted: &Value) -> Vec<FieldChange> {
    let mut found = changes(live, wanted, &[FieldPath::default()]);
    found.retain(|change| change.live.is_some());
    let added = changes(wanted, live, &[FieldPath::default()]).into_iter().filter(|change| change.wanted.is_none());
    found.extend(added.map(|change| FieldChange { wanted: change.live, live: None, manager: None, ..change }));
    found.sort_by(|a, b| a.path.cmp(&b.path));
    found
}

fn other_managers(object: &Value) -> impl Iterator<Item = ManagerEntry<'_>> {
    fields::entries(object).filter(|entry| !entry.manager().starts_with(crate::MANAGER))
}

/// The manager that most likely made `changes`. One that only removed fields owns nothing, so the latest is named.
pub(crate) fn likely_manager<'a>(live: &'a Value, changes: &'a [FieldChange]) -> Option<&'a str> {
    let latest = || fields::latest(other_managers(live).filter(|entry| entry.is_main()));
    changes.iter().find_map(|change| change.manager.as_deref()).or_else(latest)
}

/// A field, its live value and its wanted value.
type Difference<'a> = (Place, Option<&'a Value>, Option<&'a Value>);

fn compare<'a>(live: Option<&'a Value>, wanted: Option<&'a Value>, at: Place, found: &mut Vec<Difference<'a>>) {
    let steps: Vec<Segment> = match (live, wanted) {
        _ if live == wanted || is_bookkeeping(&at.shown) => return,
        (Some(Value::Object(a)), Some(Value::Object(b))) => {
            a.keys().chain(b.keys()).collect::<BTreeSet<_>>().into_iter().cloned().map(Segment::Key).collect()
        }
        (Some(Value::Object(map)), None) | (None, Some(Value::Object(map))) if !map.is_empty() => {
            map.keys().cloned().map(Segment::Key).collect()
        }
        (Some(Value::Array(a)), Some(Value::Array(b))) => match (names(a), names(b)) {
            (Some(in_a), Some(in_b)) if !is_reordered(a, b) => {
                let item = |name: &&str| Segment::Item { field: "name".to_owned(), value: (*name).to_owned() };
                in_a.union(&in_b).map(item).collect()
            }
            _ => (0..a.len().max(b.len())).map(Segment::Index).collect(),
        },
        _ => return found.push((at, live, wanted)),
    };
    for step in steps {
        let child = |parent: Option<&'a Value>| match parent.and_then(|parent| step.select(parent).pop()) {
            Some((position, value)) => (position, Some(value)),
            None => (step.clone(), None),
        };
        let (in_live, live) = child(live);
        let (in_wanted, wanted) = child(wanted);
        let place =
            Place { shown: at.shown.join(step), live: at.live.join(in_live), wanted: at.wanted.join(in_wanted) };
        compare(live, wanted, place, found);
    }
}

/// What the API server changes at a write.
fn is_bookkeeping(path: &FieldPath) -> bool {
    let [Segment::Key(parent), Segment::Key(field)] = &path.0[..] else { return false };
    parent == "metadata" && ["generation", "managedFields", "resourceVersion"].contains(&field.as_str())
}

/// The names of the items, if each has its own.
fn names(items: &[Value]) -> Option<BTreeSet<&str>> {
    let names: BTreeSet<_> = items.iter().filter_map(|item| item["name"].as_str()).collect();
    (names.len() == items.len()).then_some(names)
}

fn is_reordered(a: &[Value], b: &[Value]) -> bool {
    a.len() == b.len() && a.iter().all(|item| b.contains(item))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_change_names_its_field_and_its_author_and_a_stamp_is_no_change() {
        let web = |fields: Value| json!({"f:containers": {r#"k:{"name":"web"}"#: fields}});
        let entry = |manager, set| json!({"manager": manager, "operation": "Apply", "fieldsV1": set});
        let live = json!({
            "metadata": {
                "annotations": {"stamp": "1"},
                "managedFields": [entry("witgate", web(json!({"f:name": {}}))), entry("rival", web(json!({"f:image": {}})))],
            },
            "containers": [{"name": "sidecar"}, {"name": "web", "image": "theirs"}],
        });
        let wanted = json!({
            "metadata": {
                "annotations": {"stamp": "2"},
                "managedFields": [entry("witgate", web(json!({"f:name": {}, "f:image": {}})))],
            },
            "containers": [{"name": "web", "image": "ours"}, {"name": "sidecar"}],
        });
        let expected = FieldChange {
            path: "containers[name=web].image".to_owned(),
            live: Some(json!("theirs")),
            wanted: Some(json!("ours")),
            manager: Some("rival".to_owned()),
        };
        assert_eq!(changes(&live, &wanted, &[]), [expected]);
    }
}
