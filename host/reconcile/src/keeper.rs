//! Keeps some fields of one fixed object in place, such as the rules of a webhook configuration that a chart owns.

use std::sync::Arc;

use kube::api::ApiResource;
use serde_json::{Value, json};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep_until},
};
use witgate_cluster::{Account, Backoff, Moment, Target, Watch, tasks};

use crate::{
    Digest, Digester, Endpoint, Grant, MANAGER, ObjectKey, Problem, Reason, fields, problem::Repairs, retry_delay,
    write::ONLY_IF_ABSENT,
};

/// Holds a digest of what was last applied, so that a restart needs no write.
pub(crate) const APPLIED: &str = "witgate.dev/applied";

/// The object to keep. Needs `list` and `watch` on its kind, whose watch it shares, and `patch` on it.
#[derive(Clone, Debug)]
pub struct FixedObject {
    pub resource: ApiResource,
    pub namespace: Option<String>,
    pub name: String,
    /// Whether to create the object when it is absent, which needs `create`. Otherwise it is waited for.
    pub create: bool,
    /// A field set as in `managedFields`. After each write, witgate gives up the ownership of all other fields.
    pub retained_fields: Option<Value>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeeperState {
    /// Nothing is wanted yet, or the object has not been seen yet.
    Idle,
    Absent,
    InPlace,
    Failed(Problem),
}

/// Works in the background until it is dropped, which leaves the object as it is. Never deletes.
pub struct Keeper {
    state: watch::Receiver<KeeperState>,
    _task: tasks::Task,
}

impl Keeper {
    /// `wanted` gets the input and the live object, and gives the fields to apply, without `apiVersion`, `kind` or the
    /// name. With `None`, nothing is written. It runs again whenever the input or the object changes.
    pub fn spawn<I: Send + Sync + 'static>(
        account: &Account,
        object: FixedObject,
        input: watch::Receiver<I>,
        wanted: impl Fn(&I, Option<&Value>) -> Option<Value> + Send + Sync + 'static,
    ) -> Self {
        let (sender, state) = watch::channel(KeeperState::Idle);
        let _task = tasks::spawn("keeping an object in place", keep(account.clone(), object, input, wanted, sender));
        Self { state, _task }
    }

    pub fn state(&self) -> watch::Receiver<KeeperState> {
        self.state.clone()
    }
}

async fn keep<I>(
    account: Account,
    object: FixedObject,
    mut input: watch::Receiver<I>,
    wanted: impl Fn(&I, Option<&Value>) -> Option<Value>,
    state: watch::Sender<KeeperState>,
) {
    let changed = Arc::new(Notify::new());
    let target = Target::new(&object.resource, object.namespace.as_deref());
    let parse = |json: &str| Arc::new(json.parse::<Value>().unwrap_or_default());
    let notify = changed.clone();
    let watch = Watch::spawn_for_one(&account, target, &object.name, parse, move |_| notify.notify_one());
    let key = ObjectKey::new(&object.resource, object.namespace.as_deref(), &object.name);
    let endpoint = Endpoint::of(account.client(), &object.resource, &key).repeatable();
    let mut worker = Worker {
        object,
        endpoint,
        applied: None,
        repairs: Repairs::default(),
        failures: 0,
        backoff: Backoff::default(),
    };
    loop {
        let synced = watch.synced().await;
        let live = match &worker.applied {
            Some(applied) if !watch.has_seen(applied.moment) => Some(applied.answer.clone()),
            _ => watch.get(key.namespace.as_deref(), &key.name),
        };
        let fields = wanted(&input.borrow_and_update(), live.as_deref());
        // The watch logs its own failures.
        let is_watched = synced.is_ok();
        let (new_state, retry_at) = match (synced, fields) {
            (Err(error), _) => (KeeperState::Failed(error.into()), None),
            _ if live.is_none() && !worker.object.create => (KeeperState::Absent, None),
            (_, None) => (KeeperState::Idle, None),
            (_, Some(fields)) => worker.reconcile(fields, live.as_deref()).await,
        };
        if is_watched
            && *state.borrow() != new_state
            && let KeeperState::Failed(problem) = &new_state
        {
            tracing::warn!(object = %key, %problem, "cannot keep an object in place");
        }
        state.send_if_modified(|state| std::mem::replace(state, new_state.clone()) != new_state);
        tokio::select! {
            () = changed.notified() => {}
            Ok(()) = input.changed() => {}
            () = sleep_until(retry_at.unwrap_or_else(Instant::now)), if retry_at.is_some() => {}
        }
    }
}

struct Worker {
    object: FixedObject,
    endpoint: Endpoint,
    applied: Option<Applied>,
    repairs: Repairs,
    failures: u32,
    backoff: Backoff,
}

struct Applied {
    wanted: Digest,
    answer: Arc<Value>,
    moment: Moment,
}

impl Worker {
    /// The JSON Patch that leaves witgate owning only the retained fields, if one is needed.
    fn ownership_patch(&self, object: &Value) -> Option<Vec<Value>> {
        let retained = self.object.retained_fields.as_ref()?;
        let index = fields::entries(object).position(fields::ManagerEntry::is_ours)?;
        let pointer = format!("/metadata/managedFields/{index}");
        (object.pointer(&pointer)?["fieldsV1"] != *retained).then(|| {
            vec![
                json!({"op": "test", "path": format!("{pointer}/manager"), "value": MANAGER}),
                json!({"op": "replace", "path": format!("{pointer}/fieldsV1"), "value": retained}),
            ]
        })
    }

    async fn write(&self, fields: &Value) -> kube::Result<Value> {
        let answer = self.endpoint.apply(fields, false).await?;
        match self.ownership_patch(&answer) {
            Some(patch) => self.endpoint.patch("", patch, false).await,
            None => Ok(answer),
        }
    }

    /// Gives the state, and when to come back though nothing has changed.
    async fn reconcile(&mut self, mut fields: Value, live: Option<&Value>) -> (KeeperState, Option<Instant>) {
        let wanted = Digester::default().digest(fields.clone());
        let now = Instant::now();
        let form = |object: &Value| fields::ours(object).map(|entry| entry.with_values(object));
        fields["metadata"]["annotations"][APPLIED] = json!(wanted);
        match self.applied.as_ref().filter(|applied| applied.wanted == wanted) {
            Some(applied) if live.is_some_and(|live| form(live) == form(&applied.answer)) => {
                return (KeeperState::InPlace, None);
            }
            Some(_) => {
                if let Some(due) = self.repairs.wait_until(now) {
                    let others = live.into_iter().flat_map(fields::entries).filter(|entry| !entry.is_ours());
                    let manager = fields::latest(others).unwrap_or_default();
                    let message = format!("field manager {manager:?} keeps changing it, so repairs are slowed");
                    return (KeeperState::Failed(Problem::new(Reason::Contested, message)), Some(due));
                }
                self.repairs.record(now);
            }
            None => {
                if let Some(live) = live.filter(|live| holds(live, &fields) && self.ownership_patch(live).is_none()) {
                    self.applied = Some(Applied { wanted, answer: Arc::new(live.clone()), moment: Moment::of(live) });
                    return (KeeperState::InPlace, None);
                }
            }
        }
        fields["apiVersion"] = json!(self.object.resource.api_version);
        fields["kind"] = json!(self.object.resource.kind);
        fields["metadata"]["name"] = json!(self.object.name);
        match live {
            // With a UID, an apply cannot create the object if it has just been deleted.
            Some(live) => fields["metadata"]["uid"] = live["metadata"]["uid"].clone(),
            // Nor may it overwrite one that someone else has just created.
            None => fields["metadata"]["resourceVersion"] = json!(ONLY_IF_ABSENT),
        }
        match self.write(&fields).await {
            Ok(answer) => {
                self.failures = 0;
                self.backoff.reset();
                self.applied = Some(Applied { wanted, moment: Moment::of(&answer), answer: Arc::new(answer) });
                (KeeperState::InPlace, None)
            }
            Err(error) => {
                let problem = Problem::of_request(&error, Grant::new(&self.object.resource, Grant::KEEP));
                // Enforcement waits for some of these writes, so they are retried soon after the API server returns.
                let pause = if problem.reason == Reason::Unavailable {
                    self.backoff.pause()
                } else {
                    self.failures = self.failures.saturating_add(1);
                    retry_delay(problem.reason, self.failures - 1)
                };
                (KeeperState::Failed(problem), Some(Instant::now() + pause))
            }
        }
    }
}

/// Whether `live` has all of `wanted`, and nobody has taken a field of it from us by adding to it.
fn holds(live: &Value, wanted: &Value) -> bool {
    let ours = fields::our_paths(live);
    let mut theirs = fields::entries(live).filter(|entry| !entry.is_ours()).flat_map(|entry| entry.paths(live));
    let taken = |path: witgate_api::model::FieldPath| {
        let whole = wanted.pointer(&path.pointer()).is_some_and(|value| value.is_array() || value.is_object());
        whole && !fields::overlaps_any(&ours, &path)
    };
    includes(live, wanted) && !theirs.any(taken)
}

/// The server may have added defaults and dropped empty values.
fn includes(live: &Value, wanted: &Value) -> bool {
    match wanted {
        Value::Object(wanted) => wanted.iter().all(|(key, wanted)| includes(&live[key], wanted)),
        Value::Array(wanted) => {
            let live = live.as_array().map_or(&[][..], Vec::as_slice);
            let in_order = live.len() == wanted.len() && live.iter().zip(wanted).all(|(a, b)| includes(a, b));
            let named = |wanted: &Value| wanted.get("name").is_some() && live.iter().any(|item| includes(item, wanted));
            in_order || (!wanted.is_empty() && wanted.iter().all(named))
        }
        Value::Number(wanted) => live.as_f64() == wanted.as_f64(),
        _ => live == wanted || (live.is_null() && (*wanted == false || *wanted == "")),
    }
}
