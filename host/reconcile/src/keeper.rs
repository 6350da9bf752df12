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
    Grant, MANAGER, ObjectKey, Problem, Reason,
    digest::{Digest, Digester},
    fields,
    pace::{Repairs, retry_delay},
    requests::Endpoint,
};

/// Holds a digest of what was last applied, so that a restart needs no write.
pub(crate) const APPLIED: &str = "witgate.dev/applied";

/// The object to keep. Needs `list` and `watch` on its kind, whose watch it shares, and `patch` on it.
#[derive(Clone, Debug)]
pub struct Kept {
    pub resource: ApiResource,
    pub namespace: Option<String>,
    pub name: String,
    /// Whether to create the object when it is absent, which needs `create`. Otherwise it is waited for.
    pub create: bool,
    /// With a field set as in `managedFields`, it gives up owning all its other fields after each write.
    pub ceded: Option<Value>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeptState {
    /// Nothing is wanted yet, or the object has not been seen yet.
    Idle,
    Absent,
    InPlace,
    Failed(Problem),
}

/// Works in the background until it is dropped, which leaves the object as it is. Never deletes.
pub struct Keeper {
    state: watch::Receiver<KeptState>,
    _task: tasks::Task,
}

impl Keeper {
    /// `wanted` gets the input and the live object, and gives the fields to apply, without `apiVersion`, `kind` or the
    /// name. With `None`, nothing is written. It runs again whenever the input or the object changes.
    pub fn spawn<I: Send + Sync + 'static>(
        account: &Account,
        kept: Kept,
        input: watch::Receiver<I>,
        wanted: impl Fn(&I, Option<&Value>) -> Option<Value> + Send + Sync + 'static,
    ) -> Self {
        let (sender, state) = watch::channel(KeptState::Idle);
        Self {
            state,
            _task: tasks::spawn("keeping an object in place", keep(account.clone(), kept, input, wanted, sender)),
        }
    }

    pub fn state(&self) -> watch::Receiver<KeptState> {
        self.state.clone()
    }
}

async fn keep<I>(
    account: Account,
    kept: Kept,
    mut input: watch::Receiver<I>,
    wanted: impl Fn(&I, Option<&Value>) -> Option<Value>,
    state: watch::Sender<KeptState>,
) {
    let changed = Arc::new(Notify::new());
    let target = Target::new(&kept.resource, kept.namespace.as_deref());
    let (parse, notify) = (|json: &str| Arc::new(json.parse::<Value>().unwrap_or_default()), changed.clone());
    let watch = Watch::spawn_for_one(&account, target, &kept.name, parse, move |_| notify.notify_one());
    let endpoint = Endpoint::new(account.client(), &kept.resource, kept.namespace.as_deref(), &kept.name).repeatable();
    let mut task =
        Task { kept, endpoint, applied: None, repairs: Repairs::default(), failures: 0, backoff: Backoff::default() };
    loop {
        let synced = watch.synced().await;
        let live = match &task.applied {
            Some(applied) if !watch.has_seen(applied.moment) => Some(applied.answer.clone()),
            _ => watch.get(task.kept.namespace.as_deref(), &task.kept.name),
        };
        let fields = wanted(&input.borrow_and_update(), live.as_deref());
        // The watch logs its own failures.
        let is_watched = synced.is_ok();
        let (now, again) = match (synced, fields) {
            (Err(error), _) => (KeptState::Failed(error.into()), None),
            _ if live.is_none() && !task.kept.create => (KeptState::Absent, None),
            (_, None) => (KeptState::Idle, None),
            (_, Some(fields)) => task.settle(fields, live.as_deref()).await,
        };
        if let (KeptState::Failed(problem), true) = (&now, is_watched && *state.borrow() != now) {
            tracing::warn!(object = %task.key(), %problem, "cannot keep an object in place");
        }
        state.send_if_modified(|state| std::mem::replace(state, now.clone()) != now);
        tokio::select! {
            () = changed.notified() => {}
            Ok(()) = input.changed() => {}
            () = sleep_until(again.unwrap_or_else(Instant::now)), if again.is_some() => {}
        }
    }
}

struct Task {
    kept: Kept,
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

impl Task {
    fn key(&self) -> ObjectKey {
        ObjectKey::new(&self.kept.resource, self.kept.namespace.as_deref(), &self.kept.name)
    }

    /// The JSON Patch that gives up what is to be ceded, unless that is done.
    fn ceding(&self, object: &Value) -> Option<Vec<Value>> {
        let retained = self.kept.ceded.as_ref()?;
        let index = fields::shares(object).position(fields::Share::is_ours)?;
        let share = format!("/metadata/managedFields/{index}");
        (object.pointer(&share)?["fieldsV1"] != *retained).then(|| {
            vec![
                json!({"op": "test", "path": format!("{share}/manager"), "value": MANAGER}),
                json!({"op": "replace", "path": format!("{share}/fieldsV1"), "value": retained}),
            ]
        })
    }

    async fn write(&self, fields: &Value) -> kube::Result<Value> {
        let answer = self.endpoint.apply(fields, false).await?;
        match self.ceding(&answer) {
            Some(patch) => self.endpoint.patch("", patch, false).await,
            None => Ok(answer),
        }
    }

    /// Gives the state, and when to come back though nothing has changed.
    async fn settle(&mut self, mut fields: Value, live: Option<&Value>) -> (KeptState, Option<Instant>) {
        let (wanted, now) = (Digester::default().digest(fields.clone()), Instant::now());
        let form = |object: &Value| fields::ours(object).map(|share| share.with_values(object));
        fields["metadata"]["annotations"][APPLIED] = json!(wanted);
        match self.applied.as_ref().filter(|applied| applied.wanted == wanted) {
            Some(applied) if live.is_some_and(|live| form(live) == form(&applied.answer)) => {
                return (KeptState::InPlace, None);
            }
            Some(_) => {
                if let Some(due) = self.repairs.wait_until(now) {
                    let latest = live.into_iter().flat_map(fields::shares).filter(|share| !share.is_ours());
                    let manager = latest.max_by_key(|share| share.time()).map_or("", |share| share.manager());
                    let message = format!("field manager {manager:?} keeps changing it, so repairs are slowed");
                    return (KeptState::Failed(Problem::new(Reason::Contested, message)), Some(due));
                }
                self.repairs.record(now);
            }
            None => {
                if let Some(live) = live.filter(|live| holds(live, &fields) && self.ceding(live).is_none()) {
                    self.applied = Some(Applied { wanted, answer: Arc::new(live.clone()), moment: Moment::of(live) });
                    return (KeptState::InPlace, None);
                }
            }
        }
        fields["apiVersion"] = json!(self.kept.resource.api_version);
        fields["kind"] = json!(self.kept.resource.kind);
        fields["metadata"]["name"] = json!(self.kept.name);
        if let Some(live) = live {
            // With a UID, an apply cannot create the object if it has just been deleted.
            fields["metadata"]["uid"] = live["metadata"]["uid"].clone();
        }
        match self.write(&fields).await {
            Ok(answer) => {
                self.failures = 0;
                self.backoff.reset();
                self.applied = Some(Applied { wanted, moment: Moment::of(&answer), answer: Arc::new(answer) });
                (KeptState::InPlace, None)
            }
            Err(error) => {
                let problem = Problem::of_request(&error, Grant::new(&self.kept.resource, Grant::KEEP));
                // Enforcement waits for some of these writes, so they follow closely on an API server's return.
                let pause = if problem.reason == Reason::Unavailable {
                    self.backoff.pause()
                } else {
                    self.failures = self.failures.saturating_add(1);
                    retry_delay(problem.reason, self.failures - 1)
                };
                (KeptState::Failed(problem), Some(Instant::now() + pause))
            }
        }
    }
}

/// Whether `live` has all of `wanted`, and nobody has taken a field of it from us by adding to it.
fn holds(live: &Value, wanted: &Value) -> bool {
    let own = fields::ours(live).map(|share| share.paths(live)).unwrap_or_default();
    let mut theirs = fields::shares(live).filter(|share| !share.is_ours()).flat_map(|share| share.paths(live));
    let taken = |path: witgate_api::model::FieldPath| {
        let whole = wanted.pointer(&path.pointer()).is_some_and(|value| value.is_array() || value.is_object());
        whole && !own.iter().any(|own| fields::overlap(own, &path))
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
            let named = |wanted: &Value| wanted.get("name").is_some() && live.iter().any(|own| includes(own, wanted));
            in_order || (!wanted.is_empty() && wanted.iter().all(named))
        }
        Value::Number(wanted) => live.as_f64() == wanted.as_f64(),
        _ => live == wanted || (live.is_null() && (*wanted == false || *wanted == "")),
    }
}
