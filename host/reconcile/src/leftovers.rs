//! The objects that stay though nothing generates them, and the commands that finish the job.

use futures::{StreamExt, stream};
use serde_json::Value;
use witgate_api::{model::Upkeep, resources::Ownership};
use witgate_cluster::Cluster;

use crate::{
    Endpoint, Holder, Inventory, MANAGED, ObjectKey, Record,
    edits::{merge_patch, revise},
    plan::{by_policy, is_left_over},
    prune::served,
};

const AT_ONCE: usize = 16;
const NOT_CLEANED_UP: &str =
    "its template is gone, and witgate has not cleaned up after it yet, so it may be meant to stay";

#[derive(Clone, Debug)]
pub struct Leftover {
    pub owner: String,
    /// As it may be shown.
    pub object: ObjectKey,
    /// Why it is still there, and how to keep it for good.
    pub message: String,
    /// Absent where it would show a Secret's value, or needs the live object and that cannot be read.
    pub command: Option<String>,
}

impl Leftover {
    /// `patch` withdraws the fields of an object that is someone else's.
    pub fn new(owner: &str, record: &Record, patch: Option<&Value>) -> Self {
        let ObjectKey { group, kind, namespace, name } = &record.key;
        let group = if group.is_empty() { String::new() } else { format!(".{group}") };
        let namespace = namespace.as_ref().map(|namespace| format!(" -n {namespace}")).unwrap_or_default();
        let target = format!("{}{group} {}{namespace}", kind.to_lowercase(), shell_word(name));
        let cause = record.left.map_or(NOT_CLEANED_UP, |left| left.doubt.cause());
        let (advice, command) = match patch {
            _ if record.shown() != &record.key => (format!("find it by its label {MANAGED}"), None),
            _ if record.ownership.is_objects() => {
                (format!("to keep it, remove its label {MANAGED}"), Some(format!("kubectl delete {target}")))
            }
            Some(patch) if record.discreet.is_none() => {
                ("its fields stay until you withdraw them".to_owned(), Some(patch_commands(&target, patch.clone())))
            }
            _ => ("to withdraw its fields, apply the template again and then delete it".to_owned(), None),
        };
        Self { owner: owner.to_owned(), object: record.shown().clone(), message: format!("{cause}; {advice}"), command }
    }
}

fn patch_commands(target: &str, mut patch: Value) -> String {
    let status = patch.as_object_mut().and_then(|patch| patch.remove("status"));
    let status = status.map(|status| (" --subresource=status", serde_json::json!({"status": status})));
    let parts = [("", patch)].into_iter().chain(status).filter(|(_, patch)| *patch != serde_json::json!({}));
    let command = |(flag, patch): (&str, Value)| {
        format!("kubectl patch {target}{flag} --type=merge -p {}", shell_word(&patch.to_string()))
    };
    parts.map(command).collect::<Vec<_>>().join(" && ")
}

/// A role's name may hold almost any character.
fn shell_word(text: &str) -> String {
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "-.:_".contains(c)) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Nothing, if nothing of witgate's is left in `live`. Otherwise, for fields that can be read, the patch that withdraws
/// them.
pub(crate) fn remainder(inventory: &Inventory, record: &Record, live: &Value) -> Option<Option<Value>> {
    if !is_left_over(record, live, inventory.owner()) {
        return None;
    }
    let Some(edits) = inventory.edits(record).filter(|_| record.ownership == Ownership::Fields) else {
        return Some(None);
    };
    let holder = Holder { owner: inventory.owner().into(), subject: record.key.clone().into() };
    let withdrawn = revise(live, &Value::Null, &holder, &edits, &[]).object;
    (withdrawn != *live).then(|| Some(merge_patch(live, &withdrawn)))
}

/// Those in `namespace`, or anywhere. Each is read with the caller's rights, and is left out only if it is known to be
/// gone. `is_deleted` tells the owners that no longer exist, whose objects no controller may have judged yet.
pub async fn leftovers(
    cluster: &Cluster,
    inventories: &[Inventory],
    namespace: Option<&str>,
    is_deleted: impl Fn(&str) -> bool,
) -> Vec<Leftover> {
    let mut candidates = Vec::new();
    for inventory in inventories {
        let is_deleted = is_deleted(inventory.owner());
        let is_unfinished = |record: &Record| match record.left {
            Some(left) => !left.stays_anyway,
            None => is_deleted && by_policy(record, &Upkeep::default()).ok().is_none_or(crate::Fate::removes),
        };
        let records = inventory.listed().into_iter().map(|(_, record)| record).filter(is_unfinished);
        let records = records.filter(|record| namespace.is_none() || record.key.namespace.as_deref() == namespace);
        candidates.extend(records.map(|record| (inventory, record)));
    }
    let checks = candidates.into_iter().map(|(inventory, record)| check(cluster, inventory, record));
    stream::iter(checks).buffered(AT_ONCE).filter_map(std::future::ready).collect().await
}

async fn check(cluster: &Cluster, inventory: &Inventory, record: Record) -> Option<Leftover> {
    let mut patch = None;
    if let Ok(Some(resource)) = served(cluster, &record).await {
        let endpoint = Endpoint::new(cluster.client(), &resource, record.key.namespace.as_deref(), &record.key.name);
        if let Ok(live) = endpoint.get().await {
            patch = remainder(inventory, &record, &live?)?;
        }
    }
    Some(Leftover::new(inventory.owner(), &record, patch.as_ref()))
}
