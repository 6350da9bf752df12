//! Writes a status only when it differs.

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};
use kube::{Client, Resource, api::ApiResource};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use witgate_semantics::kubernetes::items;

use crate::requests::{Endpoint, is_object_not_found};

/// The longest message of a condition, in bytes. The API's own limit is 32 KiB.
const MESSAGE_BYTES: usize = 4096;

/// A condition as of `generation`. [`StatusWriter`] keeps its earlier time unless its truth changes.
pub fn condition(name: &str, generation: Option<i64>, holds: bool, reason: &str, message: &str) -> Condition {
    Condition {
        type_: name.to_owned(),
        status: if holds { "True" } else { "False" }.to_owned(),
        observed_generation: generation,
        reason: reason.to_owned(),
        message: message[..message.floor_char_boundary(MESSAGE_BYTES)].to_owned(),
        last_transition_time: Time(Timestamp::now()),
    }
}

/// The `Ready` condition.
pub fn ready(generation: Option<i64>, holds: bool, reason: &str, message: &str) -> Condition {
    condition("Ready", generation, holds, reason, message)
}

/// Needs `patch` on the kind's `status`. Clones share what they remember.
#[derive(Clone)]
pub struct StatusWriter {
    client: Client,
    /// By UID, the writes that the caller's cache may not show yet.
    unseen: Arc<Mutex<HashMap<String, Written>>>,
}

/// The `resourceVersion` that a write gave, and the status that it set.
type Written = (Option<u64>, Value);

impl StatusWriter {
    pub fn new(client: Client) -> Self {
        Self { client, unseen: Arc::default() }
    }

    /// Gives `object`, which may come from a cache that lags, this whole `status`. Says whether that took a request.
    /// An object that is gone is no error.
    pub async fn write_dynamic(
        &self,
        resource: &ApiResource,
        object: &(impl Resource + Serialize),
        status: &impl Serialize,
    ) -> kube::Result<bool> {
        let metadata = object.meta();
        let uid = metadata.uid.clone().unwrap_or_default();
        let mut status = serde_json::to_value(status).map_err(kube::Error::SerdeError)?;
        let current = match self.newer_than(&uid, metadata.resource_version.as_deref()) {
            Some(written) => written,
            None => serde_json::to_value(object).map_err(kube::Error::SerdeError)?["status"].take(),
        };
        keep_transition_times(&mut status, &current);
        if status == current {
            return Ok(false);
        }
        let name = metadata.name.as_deref().unwrap_or_default();
        let endpoint = Endpoint::new(self.client.clone(), resource, metadata.namespace.as_deref(), name).repeatable();
        let same_object = json!({"op": "test", "path": "/metadata/uid", "value": uid});
        let set_status = json!({"op": "add", "path": "/status", "value": status});
        match endpoint.patch("/status", vec![same_object, set_status], false).await {
            Ok(answer) => {
                let version = answer["metadata"]["resourceVersion"].as_str().and_then(|text| text.parse().ok());
                self.unseen.lock().insert(uid, (version, status));
            }
            Err(error) if is_object_not_found(&error) => self.forget(&uid),
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// Drops what is remembered about an object that was deleted.
    pub fn forget(&self, uid: &str) {
        self.unseen.lock().remove(uid);
    }

    fn newer_than(&self, uid: &str, version: Option<&str>) -> Option<Value> {
        let mut unseen = self.unseen.lock();
        let (written_version, status) = unseen.get(uid)?;
        if *written_version > version.and_then(|text| text.parse().ok()) {
            return Some(status.clone());
        }
        unseen.remove(uid);
        None
    }
}

/// In every list of conditions, however deep.
fn keep_transition_times(status: &mut Value, current: &Value) {
    for (field, inner) in status.as_object_mut().into_iter().flatten() {
        keep_transition_times(inner, &current[field]);
    }
    for new in status.as_array_mut().into_iter().flatten() {
        let same = |old: &&Value| old["type"] == new["type"] && old["status"] == new["status"];
        let since = items(current).find(same).and_then(|old| old.get("lastTransitionTime"));
        if let (Some(since), Some(time)) = (since, new.get_mut("lastTransitionTime")) {
            time.clone_from(since);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_keeps_its_time_until_its_truth_changes() {
        let mut current = json!({"conditions": [ready(Some(1), true, "InPlace", "")]});
        current["conditions"][0]["lastTransitionTime"] = json!("2020-01-01T00:00:00Z");
        let next = |holds| {
            let mut status = json!({"conditions": [ready(Some(1), holds, "InPlace", "")]});
            keep_transition_times(&mut status, &current);
            status
        };
        assert_eq!(next(true), current);
        assert_ne!(next(false)["conditions"][0]["lastTransitionTime"], "2020-01-01T00:00:00Z");
    }
}
