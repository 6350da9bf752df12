//! Writes a package as chunks and a module, and waits for the module and for the policies and templates that use it.

use std::{collections::BTreeMap, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::{ByteString, apimachinery::pkg::apis::meta::v1::Condition, jiff::Timestamp};
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use serde_json::json;
use tokio::time::Instant;
use witgate_api::{
    model::Id,
    resources::{ChunkSpec, ModuleReference, ModuleRevision, ModuleSpec},
};
use witgate_cluster::{explain, is_missing_kind, names};

use crate::{
    Consumer, Package, Store,
    package::stored_size,
    store::{Chunk, Collection, Module, PARALLEL, is_final_ready},
};

const EARLIER_REVISIONS: usize = 4;
/// Earlier revisions must not crowd out the next one under the `namespace-storage` limit. The latest always stays.
const EARLIER_BYTES: usize = 8 << 20;
/// The CRD allows no more.
const MOST_REVISIONS: usize = 32;
const ATTEMPTS: usize = 5;
const FIELD_MANAGER: &str = "witgate-push";

const POLL: Duration = Duration::from_millis(100);
/// The module has compiled by then, so loading is quick.
const FOLLOWERS_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pushed {
    /// Whether the module had another current revision before, or did not exist.
    pub changed: bool,
    pub generation: i64,
    /// The digest of the revision before this one.
    pub earlier: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum PushError {
    #[error("{0:?} cannot name a module; use lower-case letters, digits, `-` and `.`")]
    Name(String),
    #[error("the cluster does not know witgate's kinds; install the witgate chart")]
    NotInstalled,
    #[error("{}", explain(.0))]
    Refused(kube::Error),
}

impl From<kube::Error> for PushError {
    fn from(error: kube::Error) -> Self {
        if is_missing_kind(&error) { Self::NotInstalled } else { Self::Refused(error) }
    }
}

/// Makes a package the current revision of the module `name`. The module is written last, so a push that fails changes
/// nothing that is in force. `progress` is told the bytes of each chunk that is in place.
pub async fn push(store: &Store, name: &str, package: &Package, progress: impl Fn(usize)) -> Result<Pushed, PushError> {
    if !names::is_subdomain(name) {
        return Err(PushError::Name(name.to_owned()));
    }
    let consumers = match store.consumers().await {
        // Someone who may not list them may still push. Any other failure would cost the pinned revisions.
        Err(kube::Error::Api(status)) if status.is_forbidden() => Vec::new(),
        listed => listed?,
    };
    let references = consumers.iter().filter_map(|consumer| consumer.module.as_deref()).map(ModuleReference::parse);
    let pinned: Vec<_> = references.filter(|used| used.name == name).filter_map(|used| used.digest).collect();
    // Whoever may not change the module learns so before uploading anything.
    write_module(store, name, package.revision(), &pinned, true).await?;
    upload_chunks(store, package, &progress).await?;
    Ok(write_module(store, name, package.revision(), &pinned, false).await?)
}

pub(crate) async fn upload_chunks(store: &Store, package: &Package, progress: &impl Fn(usize)) -> kube::Result<()> {
    let chunks: BTreeMap<_, _> = package.chunks().collect();
    let mut uploads = Vec::new();
    for (name, data) in chunks {
        uploads.push(async move { upload(store, name, data).await.map(|()| progress(data.len())) });
    }
    stream::iter(uploads).buffer_unordered(PARALLEL).try_collect().await
}

async fn upload(store: &Store, name: &str, data: &[u8]) -> kube::Result<()> {
    let Collection { api: chunks, resource } = store.chunks();
    // Touching a chunk that is there already keeps the collector from deleting it before the module is written.
    let touch = json!({"metadata": {"annotations": {"witgate.dev/pushed": Timestamp::now()}}});
    let params = PatchParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..PatchParams::default() };
    match chunks.patch(name, &params, &Patch::Merge(touch)).await {
        Ok(stored) if stored.spec.data.0 == data => return Ok(()),
        Ok(_) => drop(chunks.delete(name, &DeleteParams::default()).await?),
        Err(kube::Error::Api(status)) if status.is_not_found() => {}
        Err(error) => return Err(error),
    }
    let chunk = Chunk::new(name, &resource, ChunkSpec { data: ByteString(data.to_vec()) });
    match chunks.create(&post(false), &chunk).await {
        Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
        other => other.map(drop),
    }
}

async fn write_module(
    store: &Store,
    name: &str,
    revision: &ModuleRevision,
    pinned: &[&str],
    dry_run: bool,
) -> kube::Result<Pushed> {
    let Collection { api: modules, resource } = store.modules();
    let pushed = |changed, module: Module| Pushed {
        changed,
        generation: module.metadata.generation.unwrap_or_default(),
        earlier: module.spec.revisions.get(1).map(|revision| revision.digest.clone()),
    };
    let mut attempts = 1;
    loop {
        let written = match modules.get_opt(name).await? {
            Some(module) if module.spec.revisions.first() == Some(revision) => return Ok(pushed(false, module)),
            Some(mut module) => {
                module.spec.revisions = revisions(revision, module.spec.revisions, pinned);
                modules.replace(name, &post(dry_run), &module).await
            }
            None => {
                let module = Module::new(name, &resource, ModuleSpec { revisions: vec![revision.clone()] });
                modules.create(&post(dry_run), &module).await
            }
        };
        match written {
            Err(kube::Error::Api(status)) if status.code == 409 && attempts < ATTEMPTS => attempts += 1,
            other => return other.map(|module| pushed(true, module)),
        }
    }
}

fn post(dry_run: bool) -> PostParams {
    PostParams { dry_run, field_manager: Some(FIELD_MANAGER.to_owned()) }
}

/// The current revision, the latest few before it, and those that are `pinned`.
fn revisions(current: &ModuleRevision, earlier: Vec<ModuleRevision>, pinned: &[&str]) -> Vec<ModuleRevision> {
    let mut bytes = 0;
    let others = earlier.into_iter().filter(|revision| revision.digest != current.digest);
    let kept = others.enumerate().filter_map(|(age, revision)| {
        bytes += stored_size(&revision);
        let is_recent = age == 0 || (age < EARLIER_REVISIONS && bytes <= EARLIER_BYTES);
        (is_recent || pinned.contains(&revision.digest.as_str())).then_some(revision)
    });
    [current.clone()].into_iter().chain(kept).take(MOST_REVISIONS).collect()
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_earlier_revisions_are_kept_and_none_twice() {
        let revision = |build: u8| Package::new(&[build]).unwrap().revision().clone();
        let history = |builds: &[u8]| builds.iter().copied().map(revision).collect::<Vec<_>>();
        assert_eq!(revisions(&revision(6), history(&[5, 4, 3, 2, 1]), &[]), history(&[6, 5, 4, 3, 2]));
        assert_eq!(revisions(&revision(1), history(&[2, 1]), &[]), history(&[1, 2]));
        let pinned = revisions(&revision(7), history(&[6, 5, 4, 3, 2, 1]), &[&revision(1).digest]);
        assert_eq!(pinned, history(&[7, 6, 5, 4, 3, 1]));

        let large = ModuleRevision { chunks: vec!["sha256-0-9000000".to_owned()], ..revision(1) };
        assert_eq!(revisions(&revision(3), vec![revision(2), large.clone()], &[]), history(&[3, 2]));
        assert_eq!(revisions(&revision(3), vec![large.clone(), revision(2)], &[]), [revision(3), large]);
    }
}
