//! Set-once and ignored fields.
//!
//! Leaving such a field out of an apply is not enough: the server deletes a field that its only owner drops, and an
//! atomic list is replaced whole. There, the live value is sent back.

use serde_json::Value;
use witgate_api::model::{FieldPath, Segment};

use crate::fields;

pub(crate) fn remove(object: &mut Value, path: &FieldPath) {
    let found: Vec<_> = path.find(object).into_iter().map(|(path, _)| path).collect();
    // Backwards, so that the indices of the others stay true.
    for FieldPath(mut parent) in found.into_iter().rev() {
        match (parent.pop(), object.pointer_mut(&FieldPath(parent).pointer())) {
            (Some(Segment::Key(key)), Some(Value::Object(map))) => drop(map.remove(&key)),
            (Some(Segment::Index(index)), Some(Value::Array(items))) => drop(items.remove(index)),
            _ => {}
        }
    }
}

/// Changes `body` so that applying it leaves `paths` as they are in `live`.
pub(crate) fn carry_over<'a>(body: &mut Value, live: &Value, paths: impl Iterator<Item = &'a FieldPath>) {
    let mut paths = paths.peekable();
    if paths.peek().is_some() {
        let all = fields::entries(live).flat_map(|entry| entry.paths(live)).collect();
        let owners = Owners { ours: fields::our_paths(live), all };
        for path in paths {
            owners.carry(body, live, &FieldPath::default(), &path.0);
        }
    }
}

struct Owners {
    ours: Vec<FieldPath>,
    all: Vec<FieldPath>,
}

impl Owners {
    /// `body` and `live` are counterparts, and `at` is the place of the latter.
    fn carry(&self, body: &mut Value, live: &Value, at: &FieldPath, rest: &[Segment]) {
        let Some((segment, rest)) = rest.split_first() else { return };
        let selected = segment.select(live);
        let steps: Vec<_> = segment.select(body).into_iter().map(|(step, _)| step).collect();
        if rest.is_empty() {
            remove(body, &FieldPath(vec![segment.clone()]));
            for (step, value) in selected {
                let Some(value) = self.needed(&at.join(step.clone()), value) else { continue };
                match (step, &mut *body) {
                    (Segment::Key(key), Value::Object(map)) => drop(map.insert(key, value)),
                    (Segment::Index(index), Value::Array(items)) => items.insert(index.min(items.len()), value),
                    _ => {}
                }
            }
            return;
        }
        for (position, step) in steps.into_iter().enumerate() {
            let Some(child) = body.pointer_mut(&FieldPath(vec![step]).pointer()) else { continue };
            let counterpart = match child.get("name").filter(|_| *segment == Segment::Every) {
                Some(name) => selected.iter().find(|(_, live)| live["name"] == *name),
                None => selected.get(position),
            };
            match (counterpart, segment) {
                (Some((step, live)), _) => self.carry(child, live, &at.join(step.clone()), rest),
                (None, Segment::Key(_)) => remove(child, &FieldPath(rest.to_vec())),
                // A new item of a list gets its first value.
                (None, _) => {}
            }
        }
    }

    /// The part of a live value that would be lost unless it is sent.
    fn needed(&self, at: &FieldPath, value: &Value) -> Option<Value> {
        if self.ours.contains(at) || self.all.iter().any(|whole| whole != at && whole.contains(at)) {
            return Some(value.clone());
        }
        if !self.ours.iter().any(|path| at.contains(path)) {
            return None;
        }
        let Value::Object(map) = value else { return Some(value.clone()) };
        let part =
            |(key, value): (&String, _)| Some((key.clone(), self.needed(&at.join(Segment::Key(key.clone())), value)?));
        Some(Value::Object(map.iter().filter_map(part).collect()))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn carried(path: &str, body: Value, spec: Value, ours: Value, theirs: Value) -> Value {
        let entry = |manager, set| json!({"manager": manager, "operation": "Apply", "fieldsV1": {"f:spec": set}});
        let live =
            json!({"metadata": {"managedFields": [entry("witgate", ours), entry("other", theirs)]}, "spec": spec});
        let mut body = json!({"spec": body});
        carry_over(&mut body, &live, [path.parse().unwrap()].iter());
        body["spec"].take()
    }

    #[test]
    fn the_live_value_is_sent_until_another_manager_owns_it() {
        let (replicas, other) = (json!({"f:replicas": {}}), json!({"f:paused": {}}));
        let (body, live) = (json!({"replicas": 1}), json!({"replicas": 5}));
        assert_eq!(carried("spec.replicas", body.clone(), live.clone(), replicas.clone(), other.clone()), live);
        assert_eq!(carried("spec.replicas", body, live, other, replicas), json!({}));
    }

    #[test]
    fn inside_an_atomic_list_the_live_value_is_always_sent() {
        let body = json!({"steps": [{"name": "new", "image": "0"}, {"name": "a", "image": "1", "size": 1}]});
        let live = json!({"steps": [{"name": "a", "image": "2", "size": 2}]});
        let sent = carried("spec.steps[*].image", body, live, json!({"f:x": {}}), json!({"f:steps": {}}));
        assert_eq!(sent, json!({"steps": [{"name": "new", "image": "0"}, {"name": "a", "image": "2", "size": 1}]}));
    }

    #[test]
    fn of_a_whole_map_only_our_own_keys_are_sent() {
        let (body, live) = (json!({"tags": {"a": "new", "c": "new"}}), json!({"tags": {"a": "old", "b": "theirs"}}));
        let sent = carried("spec.tags", body, live, json!({"f:tags": {"f:a": {}}}), json!({"f:tags": {"f:b": {}}}));
        assert_eq!(sent, json!({"tags": {"a": "old"}}));
    }
}
