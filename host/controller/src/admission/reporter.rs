//! Writes status in the background, so that a slow API server holds up no load.

use std::sync::Arc;

use kube::{
    Client,
    api::{ApiResource, DynamicObject, ObjectMeta},
};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, watch};
use witgate_cluster::{Backoff, explain, tasks};
use witgate_reconcile::StatusWriter;

const WRITES_AT_ONCE: usize = 8;

/// What the reporters of all objects share.
#[derive(Clone)]
pub struct Reporters {
    client: Client,
    leader: watch::Receiver<bool>,
    turns: Arc<Semaphore>,
}

/// Writes one object's status, one request at a time and always the latest.
pub struct Reporter {
    latest: watch::Sender<Option<Arc<Report>>>,
    _task: tasks::Task,
}

struct Report {
    stored: DynamicObject,
    status: Value,
}

impl Reporters {
    pub fn new(client: Client, leader: watch::Receiver<bool>) -> Self {
        Self { client, leader, turns: Arc::new(Semaphore::new(WRITES_AT_ONCE)) }
    }

    pub fn spawn(&self, resource: ApiResource) -> Reporter {
        let latest = watch::Sender::new(None);
        let task = tasks::spawn("writing a status", self.clone().write_all(resource, latest.clone()));
        Reporter { latest, _task: task }
    }

    async fn write_all(self, resource: ApiResource, latest: watch::Sender<Option<Arc<Report>>>) {
        let writer = StatusWriter::new(self.client.clone());
        let mut waiting = latest.subscribe();
        let mut backoff = Backoff::default();
        while waiting.wait_for(Option::is_some).await.is_ok() {
            let turn = self.turns.acquire().await;
            let Some(report) = latest.send_replace(None).filter(|_| *self.leader.borrow()) else { continue };
            // Boxed, since most of these tasks only ever wait.
            let written = Box::pin(writer.write_dynamic(&resource, &report.stored, &report.status)).await;
            drop(turn);
            let Err(error) = written else {
                backoff.reset();
                continue;
            };
            if !backoff.is_failing() {
                let ObjectMeta { namespace, name, .. } = &report.stored.metadata;
                tracing::warn!(kind = resource.kind, namespace, name, cause = explain(&error), "cannot write a status");
            }
            latest.send_modify(|newer| *newer = newer.take().or(Some(report)));
            tokio::time::sleep(backoff.pause()).await;
        }
    }
}

impl Reporter {
    /// Nothing is written if `status` is what is `stored`.
    pub fn report<S: Serialize>(&self, metadata: &ObjectMeta, stored: &S, status: &S) {
        let stored = DynamicObject { types: None, metadata: metadata.clone(), data: json!({"status": stored}) };
        self.latest.send_replace(Some(Arc::new(Report { stored, status: json!(status) })));
    }
}
