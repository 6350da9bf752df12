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
use witgate_semantics::kubernetes::text;

use crate::{
    Digester, Endpoint, Grant, MANAGER, ObjectKey, Problem, Reason, fields, keeper::APPLIED, problem::Repairs,
};

const LABEL: &str = "app.kubernetes.io/managed-by";

/// Needs `list`, `watch`, `create`, `patch` and `delete` on the kind. Dropping it leaves the objects as they are.
pub struct CollectionKeeper {
    client: Client,
    watch: Watch<Revision>,
    is_newly_listed: Arc<AtomicBool>,
    last_put: Mutex<HashMap<ObjectKey, LastPut>>,
}

#[derive(Clone, PartialEq)]
struct Revision {
    uid: String,
    generation: Option<i64>,
    digest: String,
    /// Whether someone else has written more than its metadata.
    is_edited: bool,
}

#[derive(Clone)]
struct LastPut {
    revision: Revision,
    /// None if it was found in place.
    written: Option<Moment>,
    repairs: Repairs,
}

impl Revision {
    fn of(object: &Value) -> Self {
        let metadata = &object["metadata"];
        let is_edit = |entry: fields::ManagerEntry| {
            let mut members = entry.set().as_object().into_iter().flatten();
            entry.manager() != MANAGER && members.any(|(name, _)| name != "f:metadata")
        };
        Self {
            uid: text(&metadata["uid"]).to_owned(),
            generation: metadata["generation"].as_i64(),
            digest: text(&metadata["annotations"][APPLIED]).to_owned(),
            is_edited: fields::entries(object).any(is_edit),
        }
    }
}

impl CollectionKeeper {
    /// Selects the objects that are kept.
    pub const SELECTOR: &str = "app.kubernetes.io/managed-by=witgate";

    /// `notify` gets each object that changes, and None when the watch has listed afresh or has failed.
    pub fn spawn(
        account: &Account,
        resource: &ApiResource,
        notify: impl Fn(Option<&ObjectKey>) + Send + Sync + 'static,
    ) -> Self {
        let target = Target { labels: Some(Self::SELECTOR), metadata_only: true, ..Target::new(resource, None) };
        let is_newly_listed = Arc::new(AtomicBool::new(false));
        let flag = is_newly_listed.clone();
        let project = |json: &str| Revision::of(&json.parse().unwrap_or_default());
        let watch = Watch::spawn(account, target, project, move |notice| match notice {
            Notice::Object(key, _) => notify(Some(key)),
            Notice::State => {
                flag.store(true, SeqCst);
                notify(None);
            }
        });
        Self { client: account.client(), watch, is_newly_listed, last_put: Mutex::default() }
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
        let (last, live) = self.read_cache(key);
        last.is_some_and(|last| Some(last.revision) == live)
    }

    /// Writes only on a difference, after a restart too.
    pub async fn put(&self, mut object: Value) -> Result<(), Problem> {
        let key = ObjectKey::of(&object);
        let digest = Digester::default().digest(object.clone()).to_string();
        let (last, live) = self.read_cache(&key);
        let mut repairs = Repairs::default();
        let now = Instant::now();
        match (last.filter(|last| last.revision.digest == digest), live) {
            (Some(last), Some(live)) if last.revision == live => return Ok(()),
            (Some(last), _) if last.repairs.wait_until(now).is_some() => {
                let message = "something keeps changing it, so repairs are slowed";
                return Err(Problem::new(Reason::Contested, message).about(&key));
            }
            (Some(last), _) => {
                repairs = last.repairs;
                repairs.record(now);
            }
            (None, Some(revision)) if revision.digest == digest && !revision.is_edited => {
                self.last_put.lock().insert(key, LastPut { revision, written: None, repairs });
                return Ok(());
            }
            (None, _) => {}
        }
        object["metadata"]["labels"][LABEL] = json!(MANAGER);
        object["metadata"]["annotations"][APPLIED] = json!(digest);
        let answer = self.endpoint(&key).apply(&object, false).await.map_err(|error| self.problem(&key, &error))?;
        let written = Some(Moment::of(&answer));
        self.last_put.lock().insert(key, LastPut { revision: Revision::of(&answer), written, repairs });
        Ok(())
    }

    pub async fn remove(&self, key: &ObjectKey) -> Result<(), Problem> {
        if let (_, Some(live)) = self.read_cache(key) {
            self.endpoint(key).delete(Some(&live.uid)).await.map_err(|error| self.problem(key, &error))?;
        }
        self.last_put.lock().remove(key);
        Ok(())
    }

    /// The object as it was left, and as it is. The watch may not have shown the last write yet.
    fn read_cache(&self, key: &ObjectKey) -> (Option<LastPut>, Option<Revision>) {
        let last = self.last_put.lock().get(key).cloned();
        let live = match &last {
            Some(LastPut { revision, written: Some(moment), .. }) if !self.watch.has_seen(*moment) => {
                Some(revision.clone())
            }
            _ => self.watch.get(key.namespace.as_deref(), &key.name),
        };
        (last, live)
    }

    fn endpoint(&self, key: &ObjectKey) -> Endpoint {
        Endpoint::of(self.client.clone(), &self.watch.target().resource, key)
    }

    fn problem(&self, key: &ObjectKey, error: &kube::Error) -> Problem {
        Problem::without_values(error, Grant::new(&self.watch.target().resource, Grant::KEEP), None).about(key)
    }
}
