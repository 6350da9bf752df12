//! What a message may give away. A policy can rewrite what it reads in any way, so this goes by what it has read.

use serde_json::{Value, json};
use witgate_api::model::Owner;
use witgate_evaluate::{Finding, Review, SyncedData};

use super::fetch::PartialObject;

/// Whether the policy has read a Secret besides the object that it checked.
pub(crate) fn has_read_secrets(finding: &Finding, synced_data: &SyncedData) -> bool {
    let mut found = finding.answers.iter().filter(|answer| !answer.objects.is_empty());
    found.any(|answer| answer.query.api_version == "v1" && answer.query.kind == "Secret")
        || synced_data.shows(&finding.policy, "v1", "Secret")
}

/// Whether the policy may have read something of another namespace. A tenant's policy has only the tenant's rights.
pub(crate) fn has_read_beyond(finding: &Finding, namespace: &str) -> bool {
    let is_foreign = |kind: &str, object: &str| {
        let metadata = PartialObject::of(object).metadata;
        let home = if kind == "Namespace" { metadata.name } else { metadata.namespace };
        !home.is_empty() && home != namespace
    };
    let mut answers = finding.answers.iter();
    !namespace.is_empty()
        && finding.policy.id().owner() == Owner::Cluster
        && (finding.policy.reads_inventory()
            || answers.any(|answer| answer.objects.iter().any(|object| is_foreign(&answer.query.kind, object))))
}

pub(crate) fn is_secret(review: &Review) -> bool {
    review.group().is_empty() && review.kind() == "Secret"
}

/// The same Secret with empty values and annotations. What a policy says of that too owes nothing to the real ones.
pub(crate) fn emptied(secret: &Review) -> Option<Review> {
    let mut object: Value = serde_json::from_str(secret.object_json()?).ok()?;
    // kubectl and other tools keep a copy of the values in an annotation, each under a key and in a form of its own.
    for map in ["/data", "/metadata/annotations"] {
        let values =
            object.pointer_mut(map).and_then(Value::as_object_mut).into_iter().flat_map(|map| map.values_mut());
        values.for_each(|value| *value = json!(""));
    }
    secret.with_object(&object).ok()
}
