//! Tasks that should run for as long as the process does.

use std::collections::HashMap;

use tokio::task::{self, JoinSet};

#[derive(Default)]
pub(crate) struct Tasks {
    pub(crate) running: JoinSet<()>,
    names: HashMap<task::Id, &'static str>,
}

impl Tasks {
    pub(crate) fn spawn(&mut self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        self.names.insert(self.running.spawn(task).id(), name);
    }

    pub(crate) async fn first_to_end(&mut self) -> &'static str {
        let ended = self.running.join_next_with_id().await;
        let id = ended.map(|ended| ended.map_or_else(|failure| failure.id(), |(id, ())| id));
        id.and_then(|id| self.names.get(&id).copied()).unwrap_or("everything")
    }
}
