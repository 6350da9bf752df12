//! Applies a guest's JSON Patch, which is input like any other: a few `copy` operations could fill the host's memory.

use std::{collections::BTreeMap, fmt::Display, mem};

use json_patch::{
    CopyOperation, MoveOperation, Patch, PatchOperation,
    jsonptr::{Pointer, PointerBuf},
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, value::RawValue};
use witgate_limits::{Breach, Limit, Limits};

use crate::{
    kubernetes::{
        openapi::Type,
        types::{self, UnknownFields},
    },
    weight::{MAP, VALUE, weight_of},
};

/// As deep as the JSON reader goes.
const DEEPEST: usize = 127;

/// In the host's memory, a patch and what it adds may take this many times the `output` limit.
const PARSED: usize = 4;

const IDENTITY: &[&str] = &["/apiVersion", "/kind", "/metadata/namespace", "/metadata/uid"];

/// By these an object is recognised, waived, collected and finalised.
const CLOSED_TO_TENANTS: &[&str] = &[
    "/metadata/name",
    "/metadata/generateName",
    "/metadata/finalizers",
    "/metadata/ownerReferences",
    "/metadata/deletionTimestamp",
    "/metadata/managedFields",
];

/// serde_json reads no object that starts with this key.
const RESERVED_KEY: &str = "$serde_json::private::RawValue";

/// Why the patch of a guest that does not declare `mutates` is refused.
pub const NOT_A_MUTATOR: &str = "is not applied, since the module does not describe itself as mutating";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Breach(#[from] Breach),
    #[error("returned a patch that {0}")]
    Refused(String),
}

impl Error {
    pub fn invalid_object(cause: impl Display) -> Self {
        refused("leaves no valid object", cause)
    }
}

fn refused(problem: &str, cause: impl Display) -> Error {
    Error::Refused(format!("{problem}: {cause}"))
}

/// What one operation did. Without `old`, a change in a list inserts an item.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    /// A JSON Pointer, with a number for each index.
    pub path: String,
    /// As JSON.
    pub old: Option<String>,
    /// As JSON. None for a removal.
    pub new: Option<String>,
}

impl Change {
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.path.len() + self.old.iter().chain(&self.new).map(String::len).sum::<usize>()
    }

    /// Whether it may change the field at this JSON Pointer.
    pub fn overlaps(&self, field: &str) -> bool {
        overlap(&self.path, field)
    }

    /// Its lines in a diff. Without `shows_values`, they only name the field.
    pub fn diff_lines(&self, shows_values: bool) -> impl Iterator<Item = String> {
        [('-', &self.old), ('+', &self.new)].into_iter().filter_map(move |(sign, json)| {
            let value = json.as_deref().map(|json| if shows_values { json } else { "(hidden)" })?;
            Some(format!("{sign} {}: {value}", self.path))
        })
    }

    /// Makes the same change to an equal object.
    pub fn redo(&self, object: &mut Value) -> Option<()> {
        let new = self.new.as_deref().map(serde_json::from_str).transpose().ok()?;
        put(object, Pointer::parse(&self.path).ok()?, self.old.is_none(), new).map(drop)
    }
}

/// An object that patches change one after another. It parses only the top-level fields that they name, each once.
pub struct Draft {
    /// The fields as they came in.
    given: BTreeMap<String, Box<RawValue>>,
    /// The fields that patches have named, each with its JSON if that has been printed since.
    named: BTreeMap<String, Option<String>>,
    /// Those of the named fields that exist.
    parsed: Value,
    /// What the latest patch did, in order.
    steps: Vec<Step>,
    /// What all patches have added, as text and once parsed.
    growth: [isize; 2],
    /// None if the kind is not built in.
    of_kind: Option<&'static Type>,
    /// Whether the latest patch has written a value of the wrong type. A later operation may have mended it.
    has_mistyped: bool,
}

/// Enough to take a change back.
struct Step {
    path: PointerBuf,
    old: Option<Value>,
    is_removal: bool,
    growth: [isize; 2],
}

impl Draft {
    pub fn new(object: &str) -> Result<Self, Error> {
        let given: BTreeMap<String, Box<RawValue>> =
            serde_json::from_str(object).map_err(|error| refused("cannot be applied", error))?;
        let text = |name: &str| given.get(name).map_or("", |json| json.get().trim_matches('"'));
        let of_kind = types::of_kind(text("apiVersion"), text("kind"));
        let (named, steps, growth, has_mistyped) = Default::default();
        Ok(Self { given, named, parsed: Map::new().into(), steps, growth, of_kind, has_mistyped })
    }

    /// Applies all of a patch or nothing. `is_late` tells whether the request's time is up.
    pub fn apply(
        &mut self,
        patch: &str,
        is_tenants: bool,
        limits: &Limits,
        is_late: impl Fn() -> bool,
    ) -> Result<Vec<Change>, Error> {
        self.steps.clear();
        self.has_mistyped = false;
        self.apply_within_limits(patch, is_tenants, limits, &is_late).inspect_err(|_| self.undo())
    }

    /// Takes back the latest patch.
    pub fn undo(&mut self) {
        while let Some(Step { path, old, is_removal, growth }) = self.steps.pop() {
            put(&mut self.parsed, &path, is_removal, old);
            self.growth = [0, 1].map(|part| self.growth[part] - growth[part]);
        }
        self.named.values_mut().for_each(|printed| *printed = None);
    }

    pub fn to_json(&mut self) -> String {
        for (name, printed) in self.named.iter_mut().filter(|(_, printed)| printed.is_none()) {
            *printed = self.parsed.get(name).map(print);
        }
        let unnamed = self.given.iter().filter(|(name, _)| !self.named.contains_key(*name));
        let named = self.named.iter().filter_map(|(name, printed)| Some((name, printed.as_deref()?)));
        let fields = unnamed.map(|(name, json)| (name, json.get())).chain(named);
        let mut object = String::with_capacity(fields.clone().map(|(name, json)| name.len() + json.len() + 5).sum());
        object.push('{');
        for (at, (name, json)) in fields.enumerate() {
            object.extend([if at > 0 { "," } else { "" }, &print(name), ":", json]);
        }
        object + "}"
    }

    /// The patch from the object as it came in to the object as it is, with the host's own `further` patch applied.
    ///
    /// Guests' own operations never reach the API server, which might take them otherwise.
    pub fn into_patch(mut self, further: &Patch) -> Result<Patch, Error> {
        self.parse(further)?;
        json_patch::patch_unsafe(&mut self.parsed, further).map_err(Error::invalid_object)?;
        let before = self.given.into_iter().filter(|(name, _)| self.named.contains_key(name));
        let before = before.map(|(name, json)| Ok((name, serde_json::from_str::<Value>(json.get())?)));
        let before = before.collect::<serde_json::Result<Value>>().map_err(Error::invalid_object)?;
        Ok(json_patch::diff(&before, &self.parsed))
    }

    fn apply_within_limits(
        &mut self,
        patch: &str,
        is_tenants: bool,
        limits: &Limits,
        is_late: &dyn Fn() -> bool,
    ) -> Result<Vec<Change>, Error> {
        check_weight(weight_of(patch), limits)?;
        let operations: Vec<PatchOperation> =
            serde_json::from_str(patch).map_err(|error| refused("is not a JSON Patch", error))?;
        if operations.len() > limits.patch_operations {
            return Err(limits.breach(Limit::PatchOperations).into());
        }
        let pointers = || operations.iter().flat_map(pointers_of).map(Pointer::as_str);
        self.parse(&operations)?;
        let closed = IDENTITY.iter().chain(if is_tenants { CLOSED_TO_TENANTS } else { &[] });
        let at_risk = closed.filter(|field| pointers().any(|pointer| overlap(pointer, field)));
        let at_risk: Vec<_> = at_risk.map(|field| (field, self.parsed.pointer(field).cloned())).collect();

        let (mut changes, mut moved) = (Vec::new(), 0);
        for operation in operations {
            // One operation at the head of a long list moves all of it.
            if is_late() {
                return Err(limits.breach(Limit::RequestTime).into());
            }
            let placed = match &operation {
                PatchOperation::Add(add) => Some(&add.value),
                PatchOperation::Replace(replace) => Some(&replace.value),
                PatchOperation::Copy(CopyOperation { from, .. }) | PatchOperation::Move(MoveOperation { from, .. }) => {
                    from.resolve(&self.parsed).ok()
                }
                PatchOperation::Remove(_) | PatchOperation::Test(_) => None,
            };
            let (size, depth) = placed.map_or((0, 0), measure);
            moved += size;
            check_weight(moved, limits)?;
            if operation.path().count() + depth > DEEPEST {
                return Err(Error::Refused(format!("nests deeper than {DEEPEST} levels")));
            }
            self.perform(operation, &mut changes)?;
        }
        if let Some((field, _)) = at_risk.iter().find(|(field, before)| self.parsed.pointer(field) != before.as_ref()) {
            return Err(Error::Refused(format!("changes {}, which it may not", field[1..].replace('/', "."))));
        }
        // The API server would reject the request, whatever the policy's action, and name no policy.
        if let Some(of_kind) = self.of_kind.filter(|_| self.has_mistyped) {
            types::check(of_kind, &self.parsed, UnknownFields::Pass)
                .map_err(|cause| Error::invalid_object(cause.trim_start_matches('.')))?;
        }
        let [as_text, once_parsed] = self.growth.map(|growth| usize::try_from(growth).unwrap_or(0));
        if as_text > limits.output.0 {
            return Err(limits.breach(Limit::Output).into());
        }
        check_weight(once_parsed, limits).map(|()| changes)
    }

    /// Parses the top-level fields that these operations name. The empty pointer names all fields.
    fn parse(&mut self, operations: &[PatchOperation]) -> Result<(), Error> {
        let mut pointers = operations.iter().flat_map(pointers_of);
        if pointers.clone().any(Pointer::is_root) {
            let names = Vec::from_iter(self.given.keys().chain(self.named.keys()).cloned());
            names.iter().try_for_each(|name| self.parse_field(name))?;
        }
        pointers.try_for_each(|pointer| pointer.first().map_or(Ok(()), |name| self.parse_field(&name.decoded())))
    }

    fn parse_field(&mut self, name: &str) -> Result<(), Error> {
        if let Some(printed) = self.named.get_mut(name) {
            *printed = None;
            return Ok(());
        }
        if let Some(json) = self.given.get(name) {
            self.parsed[name] =
                serde_json::from_str(json.get()).map_err(|error| refused("cannot be applied", error))?;
        }
        self.named.insert(name.to_owned(), None);
        Ok(())
    }

    fn perform(&mut self, operation: PatchOperation, changes: &mut Vec<Change>) -> Result<(), Error> {
        let source = |from: &Pointer, path: &Pointer| {
            from.resolve(&self.parsed).cloned().map_err(|_| unfit("\"from\" path is invalid", path))
        };
        match operation {
            PatchOperation::Add(add) => self.change(&add.path, true, Some(add.value), changes),
            PatchOperation::Replace(replace) => self.change(&replace.path, false, Some(replace.value), changes),
            PatchOperation::Remove(remove) => self.change(&remove.path, false, None, changes),
            PatchOperation::Copy(CopyOperation { from, path }) => {
                let value = source(&from, &path)?;
                self.change(&path, true, Some(value), changes)
            }
            PatchOperation::Move(MoveOperation { from, path }) => {
                if path.len() > from.len() && overlap(from.as_str(), path.as_str()) {
                    return Err(unfit("cannot move the value inside itself", &path));
                }
                let value = source(&from, &path)?;
                self.change(&from, false, None, changes)?;
                self.change(&path, true, Some(value), changes)
            }
            PatchOperation::Test(test) => match test.path.resolve(&self.parsed) {
                Ok(found) if *found == test.value => Ok(()),
                Ok(_) => Err(unfit("value did not match", &test.path)),
                Err(_) => Err(unfit("path is invalid", &test.path)),
            },
        }
    }

    fn change(
        &mut self,
        path: &Pointer,
        may_be_new: bool,
        value: Option<Value>,
        changes: &mut Vec<Change>,
    ) -> Result<(), Error> {
        let new = value.as_ref().map(print);
        if path.as_str().contains(RESERVED_KEY) || new.as_deref().is_some_and(has_reserved_key) {
            return Err(Error::invalid_object(format_args!("the key {RESERVED_KEY} is reserved")));
        }
        if path.is_root() {
            let names = value.iter().filter_map(Value::as_object).flat_map(Map::keys);
            self.named.extend(names.map(|name| (name.clone(), None)));
        }
        if let Some((of_kind, value)) = self.of_kind.zip(value.as_ref()) {
            let wanted = path.tokens().try_fold(of_kind, |parent, name| types::type_below(parent, &name.decoded()));
            self.has_mistyped |= wanted.is_some_and(|wanted| types::check(wanted, value, UnknownFields::Pass).is_err());
        }
        let done = put(&mut self.parsed, path, may_be_new, value);
        let (path, old) = done.ok_or_else(|| unfit("path is invalid", path))?;
        let change = Change { path: path.as_str().to_owned(), old: old.as_ref().map(print), new };
        // The name, its quotes, a colon and a comma.
        let of_name = path.back().map_or(0, |name| name.encoded().len() + 4);
        let size = |json: &Option<String>| {
            json.as_ref().map_or([0; 2], |json| [json.len(), weight_of(json) + VALUE].map(|size| size + of_name))
        };
        let (added, removed) = (size(&change.new), size(&change.old));
        let growth = [0, 1].map(|part| added[part].cast_signed() - removed[part].cast_signed());
        self.growth = [0, 1].map(|part| self.growth[part] + growth[part]);
        self.steps.push(Step { path, old, is_removal: change.new.is_none(), growth });
        changes.extend(Some(change).filter(|change| change.old != change.new));
        Ok(())
    }
}

/// The object with one patch applied, or None if that changes nothing.
pub fn apply(object: &str, patch: &str, is_tenants: bool, limits: &Limits) -> Result<Option<Value>, Error> {
    let mut draft = Draft::new(object)?;
    let changes = draft.apply(patch, is_tenants, limits, || false)?;
    (!changes.is_empty()).then(|| draft.to_json().parse().map_err(Error::invalid_object)).transpose()
}

/// What a patch that the host has made does to an object.
pub fn changes_of(patch: &Patch, object: &str) -> Result<Vec<Change>, Error> {
    let (mut draft, mut changes) = (Draft::new(object)?, Vec::new());
    draft.parse(patch)?;
    for operation in patch.iter() {
        draft.perform(operation.clone(), &mut changes)?;
    }
    Ok(changes)
}

/// Sets the place at `path`, or without a value removes it. Gives its path with a number for `-`, and its old value.
/// With `may_be_new`, a map may lack the key, and a list makes room.
fn put(
    object: &mut Value,
    path: &Pointer,
    may_be_new: bool,
    value: Option<Value>,
) -> Option<(PointerBuf, Option<Value>)> {
    let Some((parent, last)) = path.split_back() else {
        return Some((PointerBuf::new(), Some(mem::replace(object, value.filter(Value::is_object)?))));
    };
    match (parent.resolve_mut(object).ok()?, value) {
        (Value::Object(fields), None) => Some((path.to_buf(), Some(fields.remove(&*last.decoded())?))),
        (Value::Object(fields), Some(value)) if may_be_new || fields.contains_key(&*last.decoded()) => {
            Some((path.to_buf(), fields.insert(last.decoded().into_owned(), value)))
        }
        (Value::Array(items), Some(value)) if may_be_new => {
            let at = last.to_index().ok()?.for_len_incl(items.len()).ok()?;
            items.insert(at, value);
            Some((parent.with_trailing_token(at), None))
        }
        (Value::Array(items), value) => {
            let at = last.to_index().ok()?.for_len(items.len()).ok()?;
            let old = match value {
                Some(value) => mem::replace(&mut items[at], value),
                None => items.remove(at),
            };
            Some((path.to_buf(), Some(old)))
        }
        _ => None,
    }
}

fn pointers_of(operation: &PatchOperation) -> impl Iterator<Item = &Pointer> + Clone {
    let from = match operation {
        PatchOperation::Copy(CopyOperation { from, .. }) | PatchOperation::Move(MoveOperation { from, .. }) => {
            Some(from.as_ptr())
        }
        _ => None,
    };
    [operation.path()].into_iter().chain(from)
}

/// Whether one of two JSON Pointers leads into the other, or both are equal.
pub fn overlap(one: &str, other: &str) -> bool {
    let rest = one.strip_prefix(other).or_else(|| other.strip_prefix(one));
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

fn has_reserved_key(json: &str) -> bool {
    json.contains('$') && json.contains(&format!("\"{RESERVED_KEY}\":"))
}

fn unfit(problem: &str, path: &Pointer) -> Error {
    refused("does not fit", format_args!("{problem} at {path}"))
}

fn print(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("JSON has only strings for keys")
}

fn check_weight(weight: usize, limits: &Limits) -> Result<(), Error> {
    if weight > PARSED * limits.output.0 { Err(limits.breach(Limit::Output).into()) } else { Ok(()) }
}

/// About its size in memory, and its depth.
fn measure(value: &Value) -> (usize, usize) {
    let add = |(size, depth): (usize, usize), (part_size, part_depth): (usize, usize)| {
        (size + part_size, depth.max(part_depth + 1))
    };
    match value {
        Value::String(text) => (VALUE + text.len(), 0),
        Value::Array(items) => items.iter().map(measure).fold((VALUE, 1), add),
        Value::Object(fields) => {
            let keys: usize = fields.keys().map(|key| key.len()).sum();
            fields.values().map(measure).fold((keys + if fields.is_empty() { VALUE } else { MAP }, 1), add)
        }
        _ => (VALUE, 0),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const TENANT: bool = true;
    const CLUSTER: bool = false;

    fn patched(owner: bool, patch: Value) -> Result<Option<Value>, String> {
        let object = json!({"kind": "Pod", "metadata": {"name": "web"}, "spec": {"a": {}}});
        apply(&object.to_string(), &patch.to_string(), owner, &Limits::default()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_short_patch_that_would_fill_the_hosts_memory_is_refused() {
        let adding = |count| json!([{"op": "add", "path": "/spec/a", "value": vec![json!({"a": 0}); count]}]);
        assert!(patched(CLUSTER, adding(10_000)).unwrap().is_some());
        assert_eq!(patched(CLUSTER, adding(40_000)).unwrap_err(), "exceeded the output limit of 4Mi");
    }

    #[test]
    fn a_patch_stops_at_the_requests_deadline() {
        let patch = r#"[{"op": "remove", "path": "/a"}]"#;
        let late = Draft::new(r#"{"a": 1}"#).unwrap().apply(patch, CLUSTER, &Limits::default(), || true).unwrap_err();
        assert_eq!(late.to_string(), "exceeded the request-time limit of 8s");
    }

    #[test]
    fn a_tenant_cannot_reach_finalizers_by_any_path() {
        for patch in [
            json!([{"op": "add", "path": "/metadata/finalizers", "value": ["x/y"]}]),
            json!([{"op": "replace", "path": "/metadata", "value": {"name": "web", "finalizers": ["x/y"]}}]),
            json!([{"op": "copy", "from": "/spec/a", "path": "/metadata/finalizers"}]),
        ] {
            let refusal = patched(TENANT, patch.clone()).unwrap_err();
            assert_eq!(refusal, "returned a patch that changes metadata.finalizers, which it may not");
            assert!(patched(CLUSTER, patch).unwrap().is_some());
        }
    }

    #[test]
    fn copies_cannot_multiply_the_object() {
        let doubling = (0..64).map(|n| json!({"op": "copy", "from": "/spec", "path": format!("/spec/{n}")}));
        assert_eq!(patched(CLUSTER, doubling.collect()).unwrap_err(), "exceeded the output limit of 4Mi");
        let deepening = (0..200).map(|_| json!({"op": "copy", "from": "/spec", "path": "/spec/a"}));
        assert!(patched(CLUSTER, deepening.collect()).unwrap_err().contains("nests deeper"));
        let many = (0..10_001).map(|_| json!({"op": "test", "path": "/kind", "value": "Pod"}));
        assert!(patched(CLUSTER, many.collect()).unwrap_err().contains("patch-operations"));
    }

    #[test]
    fn a_value_of_the_wrong_type_is_refused_and_an_unknown_field_is_not() {
        let patched = |api_version: &str, patch: Value| {
            let (metadata, spec) = (json!({"labels": {}}), json!({"priority": 1, "containers": []}));
            let object = json!({"apiVersion": api_version, "kind": "Pod", "metadata": metadata, "spec": spec});
            apply(&object.to_string(), &patch.to_string(), CLUSTER, &Limits::default())
                .map_err(|error| error.to_string())
        };
        let add = |path: &str, value: Value| json!({"op": "add", "path": path, "value": value});
        let label = add("/metadata/labels/n", json!(1));
        let container = add("/spec/containers/-", json!({"new": 1, "ports": [{"containerPort": "80"}]}));
        let copy = json!({"op": "copy", "from": "/spec/priority", "path": "/spec/hostNetwork"});
        for (operation, cause) in [
            (&label, "metadata.labels.n: expected a string"),
            (&container, "spec.containers[0].ports[0].containerPort: expected an integer"),
            (&copy, "spec.hostNetwork: expected a boolean"),
        ] {
            let expected = format!("returned a patch that leaves no valid object: {cause}");
            assert_eq!(patched("v1", json!([operation])), Err(expected));
            assert!(patched("example.com/v1", json!([operation])).is_ok());
        }
        let mended = json!([label, add("/metadata/labels/n", json!("1"))]);
        let newer =
            json!([add("/spec/new", json!({})), add("/spec/new/a", json!(1)), add("/spec/os", json!({"new": 1}))]);
        for patch in [mended, newer] {
            assert!(patched("v1", patch).unwrap().is_some());
        }
    }

    #[test]
    fn a_patch_that_does_not_fit_says_where() {
        let refusal = patched(CLUSTER, json!([{"op": "remove", "path": "/spec/b"}])).unwrap_err();
        assert!(refusal.contains("does not fit") && refusal.contains("/spec/b"), "{refusal}");
        assert!(patched(CLUSTER, json!({})).unwrap_err().contains("is not a JSON Patch"));
        assert_eq!(patched(CLUSTER, json!([])), Ok(None));
    }
}
