//! The difference between two versions of an object, field by field, and who is behind it.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::Value;
use witgate_api::model::{FieldPath, Segment};

use crate::fields::{self, overlap};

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

/// The changes to fields that we own in either version, or that are among `removed`. So what a webhook stamps on every
/// write is no change.
pub(crate) fn changes(live: &Value, wanted: &Value, removed: &[FieldPath]) -> Vec<FieldChange> {
    let own = |object| fields::ours(object).map(|share| share.paths(object)).unwrap_or_default();
    let (own_live, own_wanted) = (own(live), own(wanted));
    let others = fields::shares(live).filter(|share| !share.manager().starts_with(crate::MANAGER));
    let others: Vec<_> = others.map(|share| (share, share.paths(live))).collect();
    let touches = |paths: &[FieldPath], path| paths.iter().any(|own| overlap(own, path));
    let mut found = Vec::new();
    compare(Some(live), Some(wanted), Place::default(), &mut found);
    let describe = |(place, before, after): &(Place, Option<&Value>, Option<&Value>)| {
        let holds = |paths: &[FieldPath]| before.is_some() && paths.iter().any(|own| overlap(own, &place.live));
        let holders = others.iter().filter(|(_, paths)| holds(paths)).max_by_key(|(share, _)| share.time());
        let manager = holders.map(|(share, _)| share.manager().to_owned());
        FieldChange { path: place.shown.to_string(), live: before.cloned(), wanted: after.cloned(), manager }
    };
    let unmanaged = own_wanted.is_empty();
    found
        .iter()
        .filter(|(place, before, after)| {
            (before.is_some() && (touches(&own_live, &place.live) || touches(removed, &place.live)))
                || (after.is_some() && (unmanaged || touches(&own_wanted, &place.wanted)))
                // A field that we apply as empty, and that the server does not store.
                || (after.is_none() && own_empty(wanted, &place.shown))
        })
        .map(describe)
        .collect()
}

/// Every field that differs, but for those that the API server changes at each write.
pub(crate) fn all_changes(live: &Value, wanted: &Value) -> Vec<FieldChange> {
    let mut found = changes(live, wanted, &[FieldPath::default()]);
    let mut added = changes(wanted, live, &[FieldPath::default()]);
    added.retain(|change| change.wanted.is_none());
    found.retain(|change| change.live.is_some());
    found.extend(added.into_iter().map(|change| FieldChange {
        wanted: change.live,
        live: None,
        manager: None,
        ..change
    }));
    found.sort_by(|a, b| a.path.cmp(&b.path));
    found
}

fn own_empty(object: &Value, path: &FieldPath) -> bool {
    fields::ours(object).is_some_and(|share| share.names(path))
}

/// The manager that most likely made `changes`. One that only removed fields owns nothing, so the latest is named.
pub(crate) fn culprit(live: &Value, changes: &[FieldChange]) -> Option<String> {
    let others = fields::shares(live).filter(|share| share.is_main() && !share.manager().starts_with(crate::MANAGER));
    let latest = || others.max_by_key(|share| share.time()).map(|share| share.manager().to_owned());
    changes.iter().find_map(|change| change.manager.clone()).or_else(latest)
}

type Found<'a> = Vec<(Place, Option<&'a Value>, Option<&'a Value>)>;

fn compare<'a>(live: Option<&'a Value>, wanted: Option<&'a Value>, at: Place, found: &mut Found<'a>) {
    let mut descend = |shown: Segment, live: Option<(Segment, &'a Value)>, wanted: Option<(Segment, &'a Value)>| {
        let step = |side: &Option<(Segment, _)>| side.as_ref().map_or(shown.clone(), |(step, _)| step.clone());
        let (in_live, in_wanted) = (at.live.join(step(&live)), at.wanted.join(step(&wanted)));
        let place = Place { live: in_live, wanted: in_wanted, shown: at.shown.join(shown) };
        compare(live.map(|(_, value)| value), wanted.map(|(_, value)| value), place, found);
    };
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
        let child = |side: Option<&'a Value>| side.and_then(|value| step.select(value).pop());
        descend(step.clone(), child(live), child(wanted));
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
        let share = |manager, set| json!({"manager": manager, "operation": "Apply", "fieldsV1": set});
        let live = json!({
            "metadata": {
                "annotations": {"stamp": "1"},
                "managedFields": [share("witgate", web(json!({"f:name": {}}))), share("rival", web(json!({"f:image": {}})))],
            },
            "containers": [{"name": "sidecar"}, {"name": "web", "image": "theirs"}],
        });
        let wanted = json!({
            "metadata": {
                "annotations": {"stamp": "2"},
                "managedFields": [share("witgate", web(json!({"f:name": {}, "f:image": {}})))],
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
