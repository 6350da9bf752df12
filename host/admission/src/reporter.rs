//! Writes status in the background, so that a slow API server holds up no load.

use std::{sync::Arc, time::Duration};

use kube::{
    Client,
    api::{ApiResource, DynamicObject, ObjectMeta},
};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, watch};
use tokio_util::task::AbortOnDropHandle;
use witgate_cluster::explain;
use witgate_reconcile::StatusWriter;

const WRITES_AT_ONCE: usize = 8;
const RETRY: Duration = Duration::from_secs(2);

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
    _task: AbortOnDropHandle<()>,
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
        let task = tokio::spawn(self.clone().write_all(resource, latest.clone()));
        Reporter { latest, _task: AbortOnDropHandle::new(task) }
    }

    async fn write_all(self, resource: ApiResource, latest: watch::Sender<Option<Arc<Report>>>) {
        let (writer, mut waiting) = (StatusWriter::new(self.client.clone()), latest.subscribe());
        while waiting.wait_for(Option::is_some).await.is_ok() {
            let turn = self.turns.acquire().await;
            let Some(report) = latest.send_replace(None).filter(|_| *self.leader.borrow()) else { continue };
            // Boxed, since most of these tasks only ever wait.
            let written = Box::pin(writer.write_dynamic(&resource, &report.stored, &report.status)).await;
            drop(turn);
            if let Err(error) = written {
                let ObjectMeta { namespace, name, .. } = &report.stored.metadata;
                tracing::warn!(kind = resource.kind, namespace, name, cause = explain(&error), "cannot write a status");
                latest.send_modify(|newer| *newer = newer.take().or(Some(report)));
                tokio::time::sleep(RETRY).await;
            }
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
