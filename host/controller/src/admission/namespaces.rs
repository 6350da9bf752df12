//! Lets go of what a replica keeps for a namespace once that has ended, since its name may pass to another owner.

use std::{collections::HashMap, pin::pin};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Namespace;
use witgate_cluster::{Change, Key};
use witgate_webhook::Admitter;

use crate::admission::{Admission, decisions::Readers};

/// Runs for ever. A watch that has missed a deletion shows only that the name has another UID.
pub(crate) async fn forget_ended(admission: &Admission, admitter: &Admitter) {
    let services = &admission.services;
    let (mut changes, mut uids) = (pin!(services.cluster.watch::<Namespace>()), HashMap::new());
    while let Some(change) = changes.next().await {
        let (name, uid) = match change {
            Change::Put(namespace) => (Key::of(&namespace.metadata).name, namespace.metadata.uid),
            Change::Unreadable { metadata, .. } => (Key::of(&metadata).name, metadata.uid),
            Change::Delete(key) => (key.name, None),
            Change::Synced => continue,
        };
        let earlier = match &uid {
            Some(uid) => uids.insert(name.clone(), uid.clone()),
            None => uids.remove(&name),
        };
        if let Some(ended) = earlier.filter(|earlier| Some(earlier) != uid.as_ref()) {
            admission.record.lock().forget(&Readers::Namespace(ended));
            admitter.forget_tenant(&name);
            services.events.forget_namespace(&name);
        }
    }
}
