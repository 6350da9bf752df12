//! The objects that stay though nothing generates them, and the commands that remove them.

use std::collections::BTreeMap;

use futures::{StreamExt, stream};
use serde_json::{Value, json};
use witgate_api::{
    model::{FieldPath, Segment, Upkeep},
    resources::Ownership,
};
use witgate_cluster::Cluster;

use crate::{
    Endpoint, Holder, Inventory, MANAGED, ObjectKey, Record,
    edits::revise,
    field_claims::FieldClaims,
    plan::{by_policy, is_left_over},
    prune::served,
};

const AT_ONCE: usize = 16;
const NOT_CLEANED_UP: &str =
    "its template is gone, and witgate has not cleaned up after it yet, so it may be meant to stay";
const KEY_LOST_ADVICE: &str = "restore that Secret, then apply the template again and delete it. Or edit the object \
    yourself, and end this notice by applying the template with deletionPolicy: Orphan and deleting it";

#[derive(Clone, Debug)]
pub struct Leftover {
    pub owner: String,
    /// The object's key, without the parts that may come from a Secret.
    pub object: ObjectKey,
    /// Why it is still there, and how to keep it for good.
    pub message: String,
    /// Absent where it would show a Secret's value, or needs the live object and that cannot be read.
    pub command: Option<String>,
}

impl Leftover {
    /// `patch` withdraws the fields of an object that is someone else's. It is empty if another leftover's does that.
    pub fn new(owner: &str, record: &Record, patch: Option<&[Value]>) -> Self {
        let ObjectKey { group, kind, namespace, name } = &record.key;
        let group = if group.is_empty() { String::new() } else { format!(".{group}") };
        let namespace = namespace.as_ref().map(|namespace| format!(" -n {namespace}")).unwrap_or_default();
        let target = format!("{}{group} {}{namespace}", kind.to_lowercase(), shell_word(name));
        let cause = record.leftover.map_or(NOT_CLEANED_UP, |leftover| leftover.cause.explanation());
        let (advice, command) = match patch {
            _ if record.shown() != &record.key => (format!("find it by its label {MANAGED}"), None),
            _ if record.ownership.is_objects() => {
                (format!("to keep it, remove its label {MANAGED}"), Some(format!("kubectl delete {target}")))
            }
            _ if record.is_marked_key_lost() => (KEY_LOST_ADVICE.to_owned(), None),
            Some([]) => ("the other command for this object withdraws its fields too".to_owned(), None),
            Some(patch) if record.redacted_key.is_none() => {
                ("its fields stay until you withdraw them".to_owned(), Some(patch_commands(&target, patch)))
            }
            _ => ("to withdraw its fields, apply the template again and then delete it".to_owned(), None),
        };
        Self { owner: owner.to_owned(), object: record.shown().clone(), message: format!("{cause}; {advice}"), command }
    }
}

fn patch_commands(target: &str, patch: &[Value]) -> String {
    let is_of_status =
        |operation: &&Value| operation["path"].as_str().and_then(|path| path.split('/').nth(1)) == Some("status");
    let (status, rest): (Vec<_>, Vec<_>) = patch.iter().partition(is_of_status);
    let parts = [("", rest), (" --subresource=status", status)].into_iter().filter(|(_, patch)| !patch.is_empty());
    let command = |(flag, patch)| {
        format!("kubectl patch {target}{flag} --type=json -p {}", shell_word(&json!(patch).to_string()))
    };
    parts.map(command).collect::<Vec<_>>().join(" && ")
}

/// The JSON Patch from `live` to `wanted`. It fails if someone has since changed what it would replace.
fn guarded_patch(live: &Value, wanted: &Value, at: &FieldPath) -> Vec<Value> {
    let path = at.pointer();
    let test = json!({"op": "test", "path": path, "value": live});
    match (live, wanted) {
        _ if live == wanted => Vec::new(),
        (Value::Object(map), Value::Object(_)) => {
            let inside =
                |(key, live): (&String, _)| guarded_patch(live, &wanted[key], &at.join(Segment::Key(key.clone())));
            map.iter().flat_map(inside).collect()
        }
        (_, Value::Null) => vec![test, json!({"op": "remove", "path": path})],
        _ => vec![test, json!({"op": "replace", "path": path, "value": wanted})],
    }
}

/// A role's name may hold almost any character. `shlex` would cut JSON into several quoted pieces, which is hard to
/// read.
fn shell_word(text: &str) -> String {
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "-.:_".contains(c)) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Whether anything of witgate's is left in `live`, as far as that can be told.
pub(crate) fn has_remainder(inventory: &Inventory, record: &Record, live: &Value) -> bool {
    let holder = inventory.holder(record.key.clone());
    let edits = inventory.edits(record).filter(|_| record.ownership == Ownership::Fields);
    is_left_over(record, live, &inventory.owner)
        && edits.is_none_or(|edits| revise(live, &Value::Null, &holder, &edits, &[]).object != *live)
}

/// The leftovers in `namespace`, or in all. Each is read with the caller's rights, and is left out only if it is known
/// to be gone. `is_deleted` says which owners no longer exist, since no controller may have marked their objects yet.
pub async fn leftovers(
    cluster: &Cluster,
    inventories: &[Inventory],
    namespace: Option<&str>,
    is_deleted: impl Fn(&str) -> bool,
) -> Vec<Leftover> {
    let field_claims = FieldClaims::restore(inventories);
    let mut by_object = BTreeMap::<_, Vec<_>>::new();
    for inventory in inventories {
        let is_deleted = is_deleted(&inventory.owner);
        let is_unfinished = |record: &Record| match record.leftover {
            Some(leftover) => !leftover.stays_anyway,
            None => is_deleted && by_policy(record, &Upkeep::default()).ok().is_none_or(crate::PruneAction::removes),
        };
        for (holder, record) in inventory.listed() {
            if is_unfinished(&record) && (namespace.is_none() || record.key.namespace.as_deref() == namespace) {
                by_object.entry(record.key.clone()).or_default().push((inventory, holder, record));
            }
        }
    }
    let checks = by_object.into_values().map(|listings| check(cluster, &field_claims, listings));
    stream::iter(checks).buffered(AT_ONCE).concat().await
}

/// Checks one object for all holders that list it. With one command each, a command would restore what another removed.
async fn check(
    cluster: &Cluster,
    field_claims: &FieldClaims,
    mut listings: Vec<(&Inventory, Holder, Record)>,
) -> Vec<Leftover> {
    let mut patches = Vec::new();
    if let Some((_, _, first)) = listings.first()
        && let Ok(Some(resource)) = served(cluster, first).await
        && let Ok(live) = Endpoint::of(cluster.client(), &resource, &first.key).get().await
    {
        let Some(live) = live else { return Vec::new() };
        listings.retain(|(inventory, _, record)| has_remainder(inventory, record, &live));
        let mut withdrawn = live.clone();
        for (inventory, holder, record) in &listings {
            let edits = inventory.edits(record).filter(|edits| !edits.is_empty() && record.redacted_key.is_none());
            if let Some(edits) = &edits {
                withdrawn = field_claims.revise(&record.key, holder, &withdrawn, &Value::Null, edits).object;
            }
            patches.push(edits.map(|_| Vec::new()));
        }
        if let Some(first) = patches.iter_mut().flatten().next() {
            *first = guarded_patch(&live, &withdrawn, &FieldPath::default());
        }
        // The values are still wanted by a template that exists.
        if withdrawn == live && patches.iter().all(Option::is_some) {
            return Vec::new();
        }
    }
    patches.resize(listings.len(), None);
    let leftover = |((_, holder, record), patch): (&(_, Holder, _), Option<Vec<_>>)| {
        Leftover::new(&holder.owner, record, patch.as_deref())
    };
    listings.iter().zip(patches).map(leftover).collect()
}
