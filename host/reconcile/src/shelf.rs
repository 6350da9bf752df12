//! Keeps any number of objects of one custom kind that nobody else writes, such as reports.
//!
//! Only their metadata is watched. An annotation says what was applied, and the generation shows a later edit.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use kube::{Client, api::ApiResource};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;
use witgate_cluster::{Account, Moment, Notice, Target, Watch};

use crate::{
    Digester, Endpoint, Grant, MANAGER, ObjectKey, Problem, Reason, keeper::APPLIED, key::text, pace::Repairs,
};

const LABEL: &str = "app.kubernetes.io/managed-by";
const SELECTOR: &str = "app.kubernetes.io/managed-by=witgate";

/// Needs `list`, `watch`, `create`, `patch` and `delete` on the kind. Dropping it leaves the objects as they are.
pub struct Shelf {
    client: Client,
    watch: Watch<Seen>,
    is_newly_listed: Arc<AtomicBool>,
    placed: Mutex<HashMap<ObjectKey, Placed>>,
}

#[derive(Clone, PartialEq)]
struct Seen {
    uid: String,
    generation: Option<i64>,
    digest: String,
    /// Whether someone else has written more than its metadata.
    is_edited: bool,
}

#[derive(Clone)]
struct Placed {
    seen: Seen,
    /// None if it was found in place.
    written: Option<Moment>,
    repairs: Repairs,
}

impl Seen {
    fn of(object: &Value) -> Self {
        let metadata = &object["metadata"];
        let is_edit = |share: &Value| {
            let mut fields = share["fieldsV1"].as_object().into_iter().flatten();
            share["manager"] != MANAGER && fields.any(|(name, _)| name != "f:metadata")
        };
        Self {
            uid: text(&metadata["uid"]).to_owned(),
            generation: metadata["generation"].as_i64(),
            digest: text(&metadata["annotations"][APPLIED]).to_owned(),
            is_edited: metadata["managedFields"].as_array().into_iter().flatten().any(is_edit),
        }
    }
}

impl Shelf {
    /// `notify` gets each object that changes, and None when the watch has listed afresh or has failed.
    pub fn spawn(
        account: &Account,
        resource: &ApiResource,
        notify: impl Fn(Option<&ObjectKey>) + Send + Sync + 'static,
    ) -> Self {
        let target = Target { labels: Some(SELECTOR), metadata_only: true, ..Target::new(resource, None) };
        let is_newly_listed = Arc::new(AtomicBool::new(false));
        let (project, flag) = (|json: &str| Seen::of(&json.parse().unwrap_or_default()), is_newly_listed.clone());
        let watch = Watch::spawn(account, target, project, move |notice| match notice {
            Notice::Object(key, _) => notify(Some(key)),
            Notice::State => {
                flag.store(true, SeqCst);
                notify(None);
            }
        });
        Self { client: account.client(), watch, is_newly_listed, placed: Mutex::default() }
    }

    /// Nothing may be put or removed until this holds.
    pub fn is_synced(&self) -> bool {
        self.watch.state() == Some(Ok(()))
    }

    /// All objects, once after each list.
    pub fn newly_listed(&self) -> Option<Vec<ObjectKey>> {
        self.is_newly_listed.swap(false, SeqCst).then(|| self.watch.keys())
    }

    /// Whether the object is still as [`Self::put`] last left it.
    pub fn holds(&self, key: &ObjectKey) -> bool {
        let (placed, live) = self.look(key);
        placed.is_some_and(|placed| Some(placed.seen) == live)
    }

    /// Writes only on a difference, after a restart too.
    pub async fn put(&self, mut object: Value) -> Result<(), Problem> {
        let (key, digest) = (ObjectKey::of(&object), Digester::default().digest(object.clone()).to_string());
        let ((placed, live), mut repairs, now) = (self.look(&key), Repairs::default(), Instant::now());
        match (placed.filter(|placed| placed.seen.digest == digest), live) {
            (Some(placed), Some(live)) if placed.seen == live => return Ok(()),
            (Some(placed), _) if placed.repairs.wait_until(now).is_some() => {
                return Err(
                    Problem::new(Reason::Contested, "something keeps changing it, so repairs are slowed").about(&key)
                );
            }
            (Some(placed), _) => {
                repairs = placed.repairs;
                repairs.record(now);
            }
            (None, Some(seen)) if seen.digest == digest && !seen.is_edited => {
                self.placed.lock().insert(key, Placed { seen, written: None, repairs });
                return Ok(());
            }
            (None, _) => {}
        }
        object["metadata"]["labels"][LABEL] = json!(MANAGER);
        object["metadata"]["annotations"][APPLIED] = json!(digest);
        let answer = self.endpoint(&key).apply(&object, false).await.map_err(|error| self.problem(&key, &error))?;
        self.placed.lock().insert(key, Placed { seen: Seen::of(&answer), written: Some(Moment::of(&answer)), repairs });
        Ok(())
    }

    pub async fn remove(&self, key: &ObjectKey) -> Result<(), Problem> {
        if let (_, Some(live)) = self.look(key) {
            self.endpoint(key).delete(Some(&live.uid)).await.map_err(|error| self.problem(key, &error))?;
        }
        self.placed.lock().remove(key);
        Ok(())
    }

    /// The object as it was left, and as it is. The watch may not have shown the last write yet.
    fn look(&self, key: &ObjectKey) -> (Option<Placed>, Option<Seen>) {
        let placed = self.placed.lock().get(key).cloned();
        let live = match &placed {
            Some(Placed { seen, written: Some(moment), .. }) if !self.watch.has_seen(*moment) => Some(seen.clone()),
            _ => self.watch.get(key.namespace.as_deref(), &key.name),
        };
        (placed, live)
    }

    fn endpoint(&self, key: &ObjectKey) -> Endpoint {
        Endpoint::new(self.client.clone(), &self.watch.target().resource, key.namespace.as_deref(), &key.name)
    }

    fn problem(&self, key: &ObjectKey, error: &kube::Error) -> Problem {
        Problem::without_values(error, Grant::new(&self.watch.target().resource, Grant::KEEP), None).about(key)
    }
}
