//! Applies a guest's JSON Patch, which is input like any other: a few `copy` operations could fill the host's memory.

use std::time::Instant;

use json_patch::{CopyOperation, MoveOperation, PatchOperation};
use serde_json::Value;
use witgate_api::model::Owner;
use witgate_limits::{Limit, Limits};

use crate::{
    Failure,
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

/// The patched object, or None if the patch changes nothing.
pub(crate) fn apply(
    object: &str,
    patch: &str,
    owner: &Owner,
    limits: &Limits,
    deadline: Instant,
) -> Result<Option<Value>, Failure> {
    check_weight(weight_of(patch), limits)?;
    let refused = |problem: &str, cause: &dyn std::fmt::Display| Failure::Patch(format!("{problem}: {cause}"));
    let operations: Vec<PatchOperation> =
        serde_json::from_str(patch).map_err(|error| refused("is not a JSON Patch", &error))?;
    if operations.len() > limits.patch_operations {
        return Err(limits.breach(Limit::PatchOperations).into());
    }
    let before: Value = serde_json::from_str(object).map_err(|error| refused("cannot be applied", &error))?;
    let (mut after, mut moved) = (before.clone(), 0);
    for operation in &operations {
        // One operation at the head of a long list moves all of it.
        if Instant::now() >= deadline {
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
            return Err(Failure::Patch(format!("nests deeper than {DEEPEST} levels")));
        }
        let unfit =
            |error: json_patch::PatchError| refused("does not fit", &format!("{} at {}", error.kind, error.path));
        json_patch::patch_unsafe(&mut after, std::slice::from_ref(operation)).map_err(unfit)?;
    }
    let closed = if *owner == Owner::Cluster { &[] } else { CLOSED_TO_TENANTS };
    match IDENTITY.iter().chain(closed).find(|field| before.pointer(field) != after.pointer(field)) {
        Some(field) => Err(Failure::Patch(format!("changes {}, which it may not", field[1..].replace('/', ".")))),
        None => Ok((after != before).then_some(after)),
    }
}

/// Bounds what all the patches of one request add up to.
pub(crate) fn check_growth(original: &str, patched: &str, limits: &Limits) -> Result<(), Failure> {
    if patched.len() > original.len() + limits.output.0 {
        return Err(limits.breach(Limit::Output).into());
    }
    check_weight(weight_of(patched).saturating_sub(weight_of(original)), limits)
}

fn check_weight(weight: usize, limits: &Limits) -> Result<(), Failure> {
    if weight > PARSED * limits.output.0 { Err(limits.breach(Limit::Output).into()) } else { Ok(()) }
}

/// About its size in memory, and its depth.
fn measure(value: &Value) -> (usize, usize) {
    let add = |(size, depth): (usize, usize), (own_size, own_depth): (usize, usize)| {
        (size + own_size, depth.max(own_depth + 1))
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

    fn patched(owner: Owner, patch: Value) -> Result<Option<Value>, String> {
        let object = json!({"kind": "Pod", "metadata": {"name": "web"}, "spec": {"a": {}}});
        let (limits, deadline) = (Limits::default(), Instant::now() + std::time::Duration::from_secs(600));
        apply(&object.to_string(), &patch.to_string(), &owner, &limits, deadline).map_err(|error| error.to_string())
    }

    #[test]
    fn a_short_patch_that_would_fill_the_hosts_memory_is_refused() {
        let adding = |count| json!([{"op": "add", "path": "/spec/a", "value": vec![json!({"a": 0}); count]}]);
        assert!(patched(Owner::Cluster, adding(10_000)).unwrap().is_some());
        assert_eq!(patched(Owner::Cluster, adding(40_000)).unwrap_err(), "exceeded the output limit of 4Mi");
    }

    #[test]
    fn a_patch_stops_at_the_requests_deadline() {
        let patch = r#"[{"op": "remove", "path": "/0"}]"#;
        let late = apply("[1]", patch, &Owner::Cluster, &Limits::default(), Instant::now()).unwrap_err();
        assert_eq!(late.to_string(), "exceeded the request-time limit of 8s");
    }

    #[test]
    fn a_tenant_cannot_reach_finalizers_by_any_path() {
        for patch in [
            json!([{"op": "add", "path": "/metadata/finalizers", "value": ["x/y"]}]),
            json!([{"op": "replace", "path": "/metadata", "value": {"name": "web", "finalizers": ["x/y"]}}]),
            json!([{"op": "copy", "from": "/spec/a", "path": "/metadata/finalizers"}]),
        ] {
            let refusal = patched(Owner::Tenant("a".into()), patch.clone()).unwrap_err();
            assert_eq!(refusal, "returned a patch that changes metadata.finalizers, which it may not");
            assert!(patched(Owner::Cluster, patch).unwrap().is_some());
        }
    }

    #[test]
    fn copies_cannot_multiply_the_object() {
        let doubling = (0..64).map(|n| json!({"op": "copy", "from": "/spec", "path": format!("/spec/{n}")}));
        assert_eq!(patched(Owner::Cluster, doubling.collect()).unwrap_err(), "exceeded the output limit of 4Mi");
        let deepening = (0..200).map(|_| json!({"op": "copy", "from": "/spec", "path": "/spec/a"}));
        assert!(patched(Owner::Cluster, deepening.collect()).unwrap_err().contains("nests deeper"));
        let many = (0..10_001).map(|_| json!({"op": "test", "path": "/kind", "value": "Pod"}));
        assert!(patched(Owner::Cluster, many.collect()).unwrap_err().contains("patch-operations"));
    }

    #[test]
    fn a_patch_that_does_not_fit_says_where() {
        let refusal = patched(Owner::Cluster, json!([{"op": "remove", "path": "/spec/b"}])).unwrap_err();
        assert!(refusal.contains("does not fit") && refusal.contains("/spec/b"), "{refusal}");
        assert!(patched(Owner::Cluster, json!({})).unwrap_err().contains("is not a JSON Patch"));
        assert_eq!(patched(Owner::Cluster, json!([])), Ok(None));
    }
}
