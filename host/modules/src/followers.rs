//! The policies and templates that switch over when a module is pushed.

use std::time::Duration;

use tokio::time::Instant;
use witgate_api::{model::Id, resources::ModuleReference};

use crate::{Consumer, Store, push::POLL};

/// The module has compiled by then, so loading is quick.
const PATIENCE: Duration = Duration::from_secs(20);

/// Those that name a module without a digest, as they were before the push.
pub struct Followers<'a> {
    store: &'a Store,
    module: &'a str,
    before: Vec<Consumer>,
}

impl<'a> Followers<'a> {
    /// There are none for someone who may push but not list them.
    pub async fn of(store: &'a Store, module: &'a str) -> Self {
        let follows = |text: &str| ModuleReference::parse(text) == ModuleReference { name: module, digest: None };
        let mut before = store.consumers().await.unwrap_or_default();
        before.retain(|consumer| consumer.module.as_deref().is_some_and(follows));
        Self { store, module, before }
    }

    /// Waits until each runs `digest` or has said why not, and gives those that do not run it, with the cause. A
    /// complaint from before the push counts only if nothing `changed`.
    pub async fn left_behind(&self, digest: &str, changed: bool) -> Vec<(Id, String)> {
        let (deadline, mut pause) = (Instant::now() + PATIENCE, POLL);
        let is_behind = |own: &Consumer| own.active.as_ref().is_none_or(|active| active.digest != digest);
        let has_answered = |own: &Consumer| {
            let is_old = changed && self.before.iter().any(|old| old.id == own.id && old.complaint == own.complaint);
            own.complaint.is_some() && !is_old
        };
        let mut behind = self.before.clone();
        while !behind.is_empty() {
            behind = Self::of(self.store, self.module).await.before;
            behind.retain(is_behind);
            if behind.iter().all(has_answered) || Instant::now() > deadline {
                break;
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(POLL * 10);
        }
        let silent = || "it has not reported yet; see its status".to_owned();
        behind.into_iter().map(|own| (own.id, own.complaint.unwrap_or_else(silent))).collect()
    }
}
