//! Sets some fields of someone else's object, and takes exactly those out again. Nothing here makes a request.
//!
//! Server-side apply cannot do this. It replaces a list such as `tolerations` whole, forgets the value that it
//! overwrites, and rests on `managedFields`, which a restore drops.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use witgate_api::model::{FieldPath, Segment};

use crate::{Desired, Digest, Digester, Holder, Problem, Reason, left_alone};

/// One thing that a template has put in an object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Edit {
    path: FieldPath,
    part: Part,
    wanted: Digest,
    /// The digests of the value that the API server stored at the last write, and of the value that was sent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    stored: Option<(Digest, Digest)>,
    before: Before,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Part {
    /// A map, a list or a named item, which only has to exist.
    Container,
    Scalar,
    /// An item without a name, in the list at the path.
    Item,
    /// This many words of a command line, which stay together and in order.
    Words(usize),
}

impl Part {
    fn is_in_list(self) -> bool {
        matches!(self, Self::Item | Self::Words(_))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Before {
    Absent,
    /// It was as wanted already.
    Same,
    Was(Value),
}

/// What others have put in the same object.
pub(crate) type Others<'a> = [(&'a Holder, &'a Edit)];

pub(crate) struct Revised {
    /// The object as it should be.
    pub(crate) object: Value,
    pub(crate) edits: Vec<Edit>,
    /// Earlier edits that it undoes. They stay recorded until it is written.
    pub(crate) undone: Vec<Edit>,
    /// Fields that others hold with another value.
    pub(crate) conflicts: Vec<(FieldPath, Holder)>,
}

fn digest(value: &Value) -> Digest {
    Digester::default().digest(value.clone())
}

impl Edit {
    pub(crate) fn has_changed_object(&self) -> bool {
        self.before != Before::Same
    }

    fn is_at(&self, other: &Self) -> bool {
        let is_item = self.part.is_in_list();
        self.path == other.path && is_item == other.part.is_in_list() && (!is_item || self.wanted == other.wanted)
    }

    /// Where the object has what this edit has written.
    fn find(&self, object: &Value) -> Option<FieldPath> {
        let is_ours = |value: &Value| {
            let found = digest(value);
            found == self.wanted || self.stored.is_some_and(|(stored, _)| stored == found)
        };
        let (at, value) = self.path.find(object).into_iter().next()?;
        match self.part {
            Part::Container => (value.is_object() || value.is_array()).then_some(at),
            Part::Scalar => is_ours(value).then_some(at),
            Part::Item => Some(at.join(Segment::Index(value.as_array()?.iter().rposition(is_ours)?))),
            Part::Words(count) => {
                let start = value.as_array()?.windows(count.max(1)).rposition(|words| is_ours(&words.into()))?;
                Some(at.join(Segment::Index(start)))
            }
        }
    }

    /// Whether applying `whole` sets this field to something else, or replaces its list with one that lacks it.
    pub(crate) fn is_undone_by(&self, whole: &Value) -> bool {
        self.part != Part::Container && !self.path.find(whole).is_empty() && self.find(whole).is_none()
    }

    fn is_in_place(&self, object: &Value) -> bool {
        if self.part != Part::Scalar {
            return self.find(object).is_some();
        }
        // The API server stores no empty text and no `false` in most fields.
        let found = digest(self.path.find(object).first().map_or(&Value::Null, |(_, value)| value));
        found == self.wanted || self.stored == Some((found, self.wanted))
    }

    /// Gives the value that was there before.
    fn write(&self, object: &mut Value, value: Value) -> Before {
        let mut parent = self.path.clone();
        let last = if self.part.is_in_list() { None } else { parent.0.pop() };
        let parent = parent.find(object).first().map(|(at, _)| at.pointer());
        match (parent.and_then(|pointer| object.pointer_mut(&pointer)), last) {
            (Some(Value::Object(map)), Some(Segment::Key(key))) => {
                return map.insert(key, value).filter(|old| !old.is_null()).map_or(Before::Absent, Before::Was);
            }
            (Some(Value::Array(items)), None) if self.part != Part::Item => {
                items.extend(value.as_array().cloned().unwrap_or_default());
            }
            (Some(Value::Array(items)), None | Some(Segment::Item { .. })) => items.push(value),
            _ => {}
        }
        Before::Absent
    }

    /// A value that someone else has changed since is theirs, and so is a map or list that holds anything of theirs.
    fn undo(&self, object: &mut Value) {
        let Some(at) = self.find(object) else { return };
        let Some(value) = object.pointer_mut(&at.pointer()) else { return };
        let is_named_item = matches!(self.path.0.last(), Some(Segment::Item { .. }));
        let is_in_use = self.part == Part::Container && !is_named_item && *value != json!({}) && *value != json!([]);
        match &self.before {
            Before::Was(earlier) if !is_in_use => value.clone_from(earlier),
            Before::Absent if !is_in_use => {
                let count = if let Part::Words(count) = self.part { count } else { 1 };
                for _ in 0..count {
                    left_alone::remove(object, &at);
                }
            }
            _ => {}
        }
    }
}

/// Changes `live` from the holder's `earlier` edits to the fields of `wanted`. A null `wanted` withdraws all edits.
///
/// The first to set a field keeps it, except that a tenant yields to the cluster. Holders that want the same value
/// share it, and the last to withdraw restores the original value. A tenant cannot keep what the cluster withdraws.
pub(crate) fn revise(live: &Value, wanted: &Value, holder: &Holder, earlier: &[Edit], others: &Others) -> Revised {
    let mut requested = edits_for(wanted);
    let mut conflicts = Vec::new();
    let rivals: Vec<_> = others.iter().filter(|(other, _)| !holder.outranks(other)).collect();
    requested.retain(|(edit, _)| {
        let rival = rivals.iter().find(|(_, theirs)| theirs.is_at(edit) && theirs.wanted != edit.wanted);
        let Some((other, _)) = rival else { return true };
        conflicts.push((edit.path.clone(), (*other).clone()));
        false
    });
    let mut object = live.clone();
    let is_dropped = |old: &&Edit| requested.iter().all(|(edit, _)| !edit.is_at(old));
    let undone: Vec<_> = earlier.iter().filter(is_dropped).cloned().collect();
    for old in undone.iter().rev().filter(|old| !rivals.iter().any(|(_, theirs)| theirs.is_at(old))) {
        old.undo(&mut object);
    }
    let mut edits = Vec::new();
    for (mut edit, value) in requested {
        let known = earlier.iter().chain(others.iter().map(|(_, theirs)| *theirs)).find(|known| known.is_at(&edit));
        if let Some(known) = known {
            edit.stored = known.stored;
            edit.before = known.before.clone();
        }
        // A repair does not change what was there before the template.
        let is_repair = known.is_some_and(|known| known.wanted == edit.wanted);
        if !edit.is_in_place(&object) {
            let found = edit.write(&mut object, value);
            if edit.before == Before::Same && !is_repair {
                edit.before = found;
            }
        }
        edits.push(edit);
    }
    Revised { object, edits, undone, conflicts }
}

/// The edits that `wanted` still asks for, with the same value.
pub(crate) fn still_wanted(mut edits: Vec<Edit>, wanted: &Value) -> Vec<Edit> {
    let requested = edits_for(wanted);
    edits.retain(|edit| requested.iter().any(|(new, _)| new.is_at(edit) && new.wanted == edit.wanted));
    edits
}

impl Revised {
    pub(crate) fn conflict(&self, desired: &Desired, holder: &Holder) -> Option<Problem> {
        let (path, other) = self.conflicts.first()?;
        let path = desired.shown_path(&path.to_string());
        let owner = &other.owner;
        let for_whom = other.for_whom(holder);
        let message = format!("{owner} already sets {path} to another value{for_whom}; drop it from one of them");
        Some(Problem::new(Reason::Claimed, message))
    }

    /// Notes what the API server made of each value, so that a default or a canonical quantity is no change.
    pub(crate) fn note_answer(&mut self, answer: &Value) {
        for edit in self.edits.iter_mut().filter(|edit| matches!(edit.part, Part::Scalar | Part::Item)) {
            let at = if edit.part == Part::Item { edit.find(&self.object) } else { Some(edit.path.clone()) };
            // A webhook may have moved the items.
            if edit.part == Part::Item && edit.find(answer).is_some() {
                continue;
            }
            let stored = at.and_then(|at| at.find(answer).first().map(|(_, value)| digest(value)));
            let stored = stored.unwrap_or_else(|| digest(&Value::Null));
            edit.stored = (stored != edit.wanted).then_some((stored, edit.wanted));
        }
    }

    /// The edits to record before the write. They cover the object whether or not the write succeeds.
    pub(crate) fn pending(&self, earlier: &[Edit]) -> Vec<Edit> {
        let with_earlier_value = |edit: &Edit| {
            let old = earlier.iter().find(|old| old.is_at(edit)).filter(|old| old.wanted != edit.wanted);
            Edit { stored: edit.stored.or(old.map(|old| (old.wanted, old.wanted))), ..edit.clone() }
        };
        self.edits.iter().map(with_earlier_value).chain(self.undone.iter().cloned()).collect()
    }
}

/// The edits that set the fields of `wanted`, each with its value.
fn edits_for(wanted: &Value) -> Vec<(Edit, Value)> {
    let mut found = Vec::new();
    collect_fields(wanted, &FieldPath::default(), &mut found);
    found
}

fn collect_fields(map: &Value, at: &FieldPath, found: &mut Vec<(Edit, Value)>) {
    for (key, value) in map.as_object().into_iter().flatten() {
        let path = at.join(Segment::Key(key.clone()));
        match (at.0.as_slice(), key.as_str()) {
            ([], "apiVersion" | "kind") => {}
            ([], "metadata") => collect_fields(value, &path, found),
            ([Segment::Key(parent)], "name" | "namespace") if parent == "metadata" => {}
            ([Segment::Key(parent)], _) if parent == "metadata" && *value == json!({}) => {}
            ([.., Segment::Item { field, .. }], _) if field == key => {}
            _ => collect(value, &path, found),
        }
    }
}

fn collect(value: &Value, at: &FieldPath, found: &mut Vec<(Edit, Value)>) {
    let edit = |path: &FieldPath, part, value: Value| {
        (Edit { path: path.clone(), part, wanted: digest(&value), stored: None, before: Before::Same }, value)
    };
    match value {
        Value::Null => {}
        Value::Object(_) => {
            found.push(edit(at, Part::Container, json!({})));
            collect_fields(value, at, found);
        }
        Value::Array(words) if is_named(at, &["args", "command"]) && words.iter().all(is_word) => {
            found.push(edit(at, Part::Container, json!([])));
            if !words.is_empty() {
                found.push(edit(at, Part::Words(words.len()), words.iter().map(as_text).collect()));
            }
        }
        Value::Array(items) => {
            found.push(edit(at, Part::Container, json!([])));
            for item in items {
                let Some(field) = naming_field(at, item) else {
                    found.push(edit(at, Part::Item, item.clone()));
                    continue;
                };
                let path = at.join(Segment::Item { field: field.to_owned(), value: as_text(&item[field]) });
                found.push(edit(&path, Part::Container, json!({field: item[field]})));
                collect_fields(item, &path, found);
            }
        }
        _ => found.push(edit(at, Part::Scalar, value.clone())),
    }
}

fn as_text(scalar: &Value) -> String {
    scalar.as_str().map_or_else(|| scalar.to_string(), str::to_owned)
}

fn is_named(list: &FieldPath, names: &[&str]) -> bool {
    matches!(list.0.last(), Some(Segment::Key(key)) if names.contains(&key.as_str()))
}

fn is_word(item: &Value) -> bool {
    item.is_string() || item.is_number() || item.is_boolean()
}

/// The field by which Kubernetes tells the items of a list apart. A reference, which has a `kind`, is taken whole.
fn naming_field(list: &FieldPath, item: &Value) -> Option<&'static str> {
    let by_type = is_named(list, &["conditions", "limits"]).then_some("type");
    // One number may be open for two protocols.
    let by_port = item.get("protocol").is_none().then_some("containerPort");
    let mut fields = [by_type, Some("mountPath"), by_port, Some("name")].into_iter().flatten();
    fields.find(|field| item[field].is_string() || item[field].is_number()).filter(|_| item.get("kind").is_none())
}

/// The JSON merge patch that takes `from` to `to`.
pub(crate) fn merge_patch(from: &Value, to: &Value) -> Value {
    let (Some(from), Some(to)) = (from.as_object(), to.as_object()) else { return to.clone() };
    let removed = from.keys().filter(|key| !to.contains_key(*key)).map(|key| (key.clone(), Value::Null));
    let changed = to.iter().filter(|(key, value)| from.get(*key) != Some(value));
    let changed = changed.map(|(key, value)| (key.clone(), merge_patch(from.get(key).unwrap_or(&Value::Null), value)));
    removed.chain(changed).collect::<Map<_, _>>().into()
}

#[cfg(test)]
mod tests;
