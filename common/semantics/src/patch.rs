//! Applies a guest's JSON Patch, which is input like any other: a few `copy` operations could fill the host's memory.

use json_patch::{CopyOperation, MoveOperation, PatchOperation};
use serde_json::Value;
use witgate_limits::{Breach, Limit, Limits};

use crate::weight::{MAP, VALUE, weight_of};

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

/// Why the patch of a guest that does not declare `mutates` is refused.
pub const NOT_A_MUTATOR: &str = "is not applied, since the module does not describe itself as mutating";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Breach(#[from] Breach),
    #[error("returned a patch that {0}")]
    Refused(String),
}

/// The patched object, or None if the patch changes nothing. `is_late` tells whether the request's time is up.
pub fn apply(
    object: &str,
    patch: &str,
    is_tenants: bool,
    limits: &Limits,
    is_late: impl Fn() -> bool,
) -> Result<Option<Value>, Error> {
    check_weight(weight_of(patch), limits)?;
    let refused = |problem: &str, cause: &dyn std::fmt::Display| Error::Refused(format!("{problem}: {cause}"));
    let operations: Vec<PatchOperation> =
        serde_json::from_str(patch).map_err(|error| refused("is not a JSON Patch", &error))?;
    if operations.len() > limits.patch_operations {
        return Err(limits.breach(Limit::PatchOperations).into());
    }
    let before: Value = serde_json::from_str(object).map_err(|error| refused("cannot be applied", &error))?;
    let (mut after, mut moved) = (before.clone(), 0);
    for operation in &operations {
        // One operation at the head of a long list moves all of it.
        if is_late() {
            return Err(limits.breach(Limit::RequestTime).into());
        }
        let placed = match operation {
            PatchOperation::Add(add) => Some(&add.value),
            PatchOperation::Replace(replace) => Some(&replace.value),
            PatchOperation::Copy(CopyOperation { from, .. }) | PatchOperation::Move(MoveOperation { from, .. }) => {
                after.pointer(from.as_str())
            }
            PatchOperation::Remove(_) | PatchOperation::Test(_) => None,
        };
        let (size, depth) = placed.map_or((0, 0), measure);
        moved += size;
        check_weight(moved, limits)?;
        if operation.path().count() + depth > DEEPEST {
            return Err(Error::Refused(format!("nests deeper than {DEEPEST} levels")));
        }
        let unfit =
            |error: json_patch::PatchError| refused("does not fit", &format!("{} at {}", error.kind, error.path));
        json_patch::patch_unsafe(&mut after, std::slice::from_ref(operation)).map_err(unfit)?;
    }
    let closed = if is_tenants { CLOSED_TO_TENANTS } else { &[] };
    match IDENTITY.iter().chain(closed).find(|field| before.pointer(field) != after.pointer(field)) {
        Some(field) => Err(Error::Refused(format!("changes {}, which it may not", field[1..].replace('/', ".")))),
        None => Ok((after != before).then_some(after)),
    }
}

/// Bounds what all the patches of one request add up to.
pub fn check_growth(original: &str, patched: &str, limits: &Limits) -> Result<(), Error> {
    if patched.len() > original.len() + limits.output.0 {
        return Err(limits.breach(Limit::Output).into());
    }
    check_weight(weight_of(patched).saturating_sub(weight_of(original)), limits)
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
        apply(&object.to_string(), &patch.to_string(), owner, &Limits::default(), || false)
            .map_err(|error| error.to_string())
    }

    #[test]
    fn a_short_patch_that_would_fill_the_hosts_memory_is_refused() {
        let adding = |count| json!([{"op": "add", "path": "/spec/a", "value": vec![json!({"a": 0}); count]}]);
        assert!(patched(CLUSTER, adding(10_000)).unwrap().is_some());
        assert_eq!(patched(CLUSTER, adding(40_000)).unwrap_err(), "exceeded the output limit of 4Mi");
    }

    #[test]
    fn a_patch_stops_at_the_requests_deadline() {
        let patch = r#"[{"op": "remove", "path": "/0"}]"#;
        let late = apply("[1]", patch, CLUSTER, &Limits::default(), || true).unwrap_err();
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
    fn a_patch_that_does_not_fit_says_where() {
        let refusal = patched(CLUSTER, json!([{"op": "remove", "path": "/spec/b"}])).unwrap_err();
        assert!(refusal.contains("does not fit") && refusal.contains("/spec/b"), "{refusal}");
        assert!(patched(CLUSTER, json!({})).unwrap_err().contains("is not a JSON Patch"));
        assert_eq!(patched(CLUSTER, json!([])), Ok(None));
    }
}
