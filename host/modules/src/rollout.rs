//! Waits, after a push, for the module and for the policies and templates that use it.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use tokio::time::Instant;
use witgate_api::{model::Id, resources::ModuleReference};

use crate::{Consumer, PushError, Pushed, Store, store::is_final_ready};

const POLL: Duration = Duration::from_millis(100);
/// The module has compiled by then, so loading is quick.
const FOLLOWERS_TIMEOUT: Duration = Duration::from_secs(20);

/// Waits for a module's `Ready` condition at the generation that was pushed, or a later one.
pub async fn ready_condition(store: &Store, name: &str, pushed: &Pushed) -> Result<Condition, PushError> {
    let modules = store.modules().api;
    let is_current = |ready: &Condition| is_final_ready(ready) && ready.observed_generation >= Some(pushed.generation);
    loop {
        let conditions = modules.get(name).await?.status.unwrap_or_default().conditions;
        if let Some(ready) = conditions.into_iter().find(is_current) {
            return Ok(ready);
        }
        tokio::time::sleep(POLL).await;
    }
}

/// The policies and templates that name a module without a digest, as they were before the push.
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

    /// Waits until each follower runs `digest` or has said why not, and gives those that do not run it, with the cause.
    /// A failure from before the push counts only if nothing `changed`.
    pub async fn not_running(&self, digest: &str, changed: bool) -> Vec<(Id, String)> {
        let deadline = Instant::now() + FOLLOWERS_TIMEOUT;
        let has_answered = |now: &Consumer| {
            let is_old = changed && self.before.iter().any(|old| old.id == now.id && old.failure == now.failure);
            now.failure.is_some() && !is_old
        };
        let mut behind = self.before.clone();
        let mut pause = POLL;
        while !behind.is_empty() {
            behind = Self::of(self.store, self.module).await.before;
            behind.retain(|follower| follower.active.as_ref().is_none_or(|active| active.digest != digest));
            if behind.iter().all(has_answered) || Instant::now() > deadline {
                break;
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(POLL * 10);
        }
        let silent = || "it has not reported yet; see its status".to_owned();
        behind.into_iter().map(|follower| (follower.id, follower.failure.unwrap_or_else(silent))).collect()
    }
}
