//! Kubernetes Events, with rate limits.
//!
//! kube-runtime's `Recorder` has no rate limit, and makes a request for every repeat. It also puts the Events about
//! cluster-scoped objects into `default`, which a tenant may own.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use k8s_openapi::{
    api::{apps::v1::Deployment, core::v1::ObjectReference, events::v1 as api},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::{
    Rate, Throttle, explain,
    tasks::{self, Task},
};

const REPEAT: Rate = Rate { burst: 1, every: Duration::from_secs(600) };
const PER_OBJECT: Rate = Rate { burst: 10, every: Duration::from_secs(60) };
const PER_NAMESPACE: Rate = Rate { burst: 50, every: Duration::from_secs(10) };
/// All cluster policies and templates share this, and tenants' requests cause many of their Events.
const CLUSTER_SCOPED: Rate = Rate { burst: 500, every: Duration::from_secs(1) };
const QUEUE: usize = 256;
/// The API server refuses a longer note.
const NOTE_BYTES: usize = 1024;
/// The API server takes Events about cluster-scoped objects only here or in `default`, which a tenant may own.
const CLUSTER_NAMESPACE: &str = "kube-system";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Normal,
    Warning,
}

#[derive(Clone, Debug)]
pub struct Event {
    /// As from `object.object_ref(&())`.
    pub regarding: ObjectReference,
    pub severity: Severity,
    /// One word, such as Denied.
    pub reason: &'static str,
    /// Cut to what the API server accepts.
    pub note: String,
}

/// Records Events in the background, and drops those that repeat or come too fast for their object or namespace.
#[derive(Clone)]
pub struct Events {
    writer: Arc<Writer>,
    queue: mpsc::Sender<Event>,
    _task: Arc<Task>,
}

struct Writer {
    client: Client,
    instance: String,
    /// witgate's namespace, which takes the Events about cluster-scoped objects where `kube-system` is closed to them.
    namespace: String,
    is_system_closed: AtomicBool,
    throttle: Mutex<Throttle>,
    /// A separate allowance, so that the Events about many objects do not silence the Events about their cause.
    throttle_of_many: Mutex<Throttle>,
}

impl Events {
    /// `instance` names this replica, which runs in `namespace`. The writer ends with the last clone.
    pub fn new(client: Client, namespace: &str, instance: String) -> Self {
        let (queue, mut queued) = mpsc::channel::<Event>(QUEUE);
        let writer = Arc::new(Writer {
            client,
            instance,
            namespace: namespace.to_owned(),
            is_system_closed: false.into(),
            throttle: Mutex::default(),
            throttle_of_many: Mutex::default(),
        });
        let queue_writer = writer.clone();
        let task = tasks::spawn("writing Events", async move {
            while let Some(event) = queued.recv().await {
                queue_writer.write(event).await;
            }
            // The last clone is being dropped, which ends this task.
            std::future::pending().await
        });
        Self { writer, queue, _task: Arc::new(task) }
    }

    /// Logs `note`, and records it on witgate's own Deployment in `namespace`.
    pub fn warn_of_installation(&self, namespace: &str, reason: &'static str, note: String) {
        tracing::warn!("{note}");
        let regarding = ObjectReference {
            api_version: Some("apps/v1".to_owned()),
            kind: Some("Deployment".to_owned()),
            namespace: Some(namespace.to_owned()),
            name: Some("witgate".to_owned()),
            ..ObjectReference::default()
        };
        self.record(Event { regarding, severity: Severity::Warning, reason, note });
    }

    /// Gives the next namespace of this name a whole allowance.
    pub fn forget_namespace(&self, name: &str) {
        self.writer.throttle.lock().forget_namespace(name);
        self.writer.throttle_of_many.lock().forget_namespace(name);
    }

    /// For an Event that thousands of objects may get. It waits for the write, since no queue would hold them all.
    pub async fn record_one_of_many(&self, event: Event) {
        if self.writer.throttle_of_many.lock().allows_event(&event, Instant::now()) {
            self.writer.write(event).await;
        }
    }

    /// Never waits.
    pub fn record(&self, event: Event) {
        if self.writer.throttle.lock().allows_event(&event, Instant::now()) && self.queue.try_send(event).is_err() {
            tracing::debug!("dropped an Event, since too many are waiting");
        }
    }
}

impl Writer {
    async fn write(&self, mut event: Event) {
        event.note.truncate(event.note.floor_char_boundary(NOTE_BYTES));
        // `kubectl describe` finds an object's Events by its UID, and witgate is not told the UID of its Deployment.
        if let ObjectReference { kind: Some(kind), name: Some(name), uid: None, .. } = &event.regarding
            && kind == "Deployment"
            && event.regarding.namespace.as_ref() == Some(&self.namespace)
        {
            let found = Api::<Deployment>::namespaced(self.client.clone(), &self.namespace).get_metadata(name).await;
            event.regarding.uid = found.ok().and_then(|deployment| deployment.metadata.uid);
        }
        if let Err(error) = self.create_with_fallback(event).await {
            tracing::debug!(cause = explain(&error), "cannot record an Event");
        }
    }

    async fn create_with_fallback(&self, mut event: Event) -> kube::Result<()> {
        if event.regarding.namespace.is_some() {
            return self.create(event).await;
        }
        if !self.is_system_closed.load(Relaxed) {
            match self.create(event.clone()).await {
                Err(kube::Error::Api(status)) if status.code == 403 => {}
                outcome => return outcome,
            }
        }
        // GKE Autopilot closes kube-system. Another namespace takes the Event only if the reference names it too.
        event.regarding.namespace = Some(self.namespace.clone());
        self.create(event).await?;
        if !self.is_system_closed.swap(true, Relaxed) {
            tracing::info!(
                "{CLUSTER_NAMESPACE} takes no Events, so those about cluster-scoped objects go to {}",
                self.namespace
            );
        }
        Ok(())
    }

    async fn create(&self, Event { regarding, severity, reason, note }: Event) -> kube::Result<()> {
        let events = Api::namespaced(self.client.clone(), regarding.namespace.as_deref().unwrap_or(CLUSTER_NAMESPACE));
        let event = api::Event {
            metadata: ObjectMeta { generate_name: Some("witgate-".to_owned()), ..ObjectMeta::default() },
            event_time: Some(MicroTime(Timestamp::now())),
            action: Some(reason.to_owned()),
            reason: Some(reason.to_owned()),
            note: Some(note),
            regarding: Some(regarding),
            reporting_controller: Some("witgate.dev/controller".to_owned()),
            reporting_instance: Some(self.instance.clone()),
            type_: Some(format!("{severity:?}")),
            ..api::Event::default()
        };
        events.create(&PostParams::default(), &event).await.map(drop)
    }
}

impl Throttle {
    fn allows_event(&mut self, event: &Event, now: Instant) -> bool {
        let ObjectReference { kind, namespace, name, uid, .. } = &event.regarding;
        let object = (kind, namespace, name, uid);
        let spent = [
            self.spend((object, event.reason, &event.note), &REPEAT, now),
            self.spend(object, &PER_OBJECT, now),
            self.spend(namespace, if namespace.is_some() { &PER_NAMESPACE } else { &CLUSTER_SCOPED }, now),
        ];
        self.keep_if_all(&spent, now)
    }

    fn forget_namespace(&mut self, name: &str) {
        self.refill(Some(name));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn event(namespace: &str, name: usize, note: usize) -> Event {
        let (namespace, name) = (Some(namespace.to_owned()), Some(name.to_string()));
        let regarding = ObjectReference { namespace, name, ..ObjectReference::default() };
        Event { regarding, severity: Severity::Warning, reason: "Denied", note: note.to_string() }
    }

    #[test]
    fn repeats_and_floods_are_dropped_without_silencing_a_neighbour() {
        let (mut throttle, now) = (Throttle::default(), Instant::now());
        assert_eq!((0..100).filter(|_| throttle.allows_event(&event("a", 0, 0), now)).count(), 1);
        assert_eq!((0..100).filter(|note| throttle.allows_event(&event("b", 0, *note), now)).count(), 10);
        assert_eq!((0..100).filter(|name| throttle.allows_event(&event("c", *name, 0), now)).count(), 50);
        assert!(throttle.allows_event(&event("d", 0, 0), now));
        let of_cluster = |name| {
            let mut event = event("", name, 0);
            event.regarding.namespace = None;
            event
        };
        assert_eq!((0..1000).filter(|name| throttle.allows_event(&of_cluster(*name), now)).count(), 500);
        throttle.forget_namespace("c");
        assert!(throttle.allows_event(&event("c", 100, 0), now));
        assert!(throttle.allows_event(&event("b", 0, 100), now + PER_OBJECT.every));
        assert!(throttle.allows_event(&event("a", 0, 0), now + REPEAT.every));
    }
}
