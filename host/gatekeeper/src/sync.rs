//! Fills `data.inventory`: a watch for each kind, and one change in the inventory for each event.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    sync::{mpsc, watch},
    time::{sleep, timeout},
};
use witgate_api::model::{ObjectType, READER, Settings};
use witgate_cluster::{Key, Notice, Resource, Target, Watch, tasks};
use witgate_evaluate::{Gap, Glob, SyncedKind};
use witgate_reconcile::{Problem, Reason};

use crate::{
    Controller,
    watches::{parse, with_fix},
};

/// Discovery lags a little behind a new CRD, and it caches a missing kind for a moment.
const DISCOVERY_LAG: Duration = Duration::from_secs(1);
/// No CRD announces the kinds of an extension server.
const MISSING_RETRY: Duration = Duration::from_secs(300);
const RETRY: Duration = Duration::from_secs(1);

/// None until the first list has come or failed.
type State = Option<Result<(), Problem>>;

#[derive(Default)]
pub(crate) struct Syncer {
    excluded: watch::Sender<Vec<Glob>>,
    kinds: BTreeMap<ObjectType, (watch::Receiver<State>, tasks::Task)>,
    /// As they were last declared.
    pub(crate) states: BTreeMap<ObjectType, State>,
}

impl Syncer {
    /// Syncs what `settings` ask for from now on. Declares the kinds to the evaluator, and returns that declaration.
    pub(crate) fn sync(&mut self, settings: &Settings, controller: &Arc<Controller>) -> Vec<SyncedKind> {
        self.excluded.send_if_modified(|old| std::mem::replace(old, Glob::list(&settings.unsynced_namespaces)) != *old);
        let wanted: BTreeSet<_> = settings.synced.iter().collect();
        self.kinds.retain(|kind, _| wanted.contains(kind));
        for kind in wanted {
            self.kinds.entry(kind.clone()).or_insert_with(|| {
                let (state, seen) = watch::channel(None);
                let sync = KindSync {
                    controller: controller.clone(),
                    api_version: kind.api_version(),
                    kind: kind.kind.clone(),
                    excluded: self.excluded.subscribe(),
                    state,
                    copied: HashSet::new(),
                };
                (seen, tasks::spawn("a kind in data.inventory", sync.run()))
            });
        }
        self.states = self.kinds.iter().map(|(kind, (state, _))| (kind.clone(), state.borrow().clone())).collect();
        let mut declared = Vec::new();
        for (kind, state) in &self.states {
            let gap = match state {
                None => Some(Gap::Listing),
                Some(Ok(())) => None,
                // A kind that the cluster does not serve has no objects, and counts as not synced.
                Some(Err(problem)) if problem.reason == Reason::MissingKind => continue,
                Some(Err(problem)) => Some(Gap::Unreadable(explain(problem))),
            };
            declared.push(SyncedKind { api_version: kind.api_version(), kind: kind.kind.clone(), gap });
        }
        controller.services.evaluator.synced_data().declare(declared.clone());
        declared
    }
}

pub(crate) fn explain(problem: &Problem) -> String {
    with_fix(problem, "the chart's readRules")
}

/// Copies the objects of one kind into the inventory, and removes them when it is dropped.
struct KindSync {
    controller: Arc<Controller>,
    api_version: String,
    kind: String,
    excluded: watch::Receiver<Vec<Glob>>,
    state: watch::Sender<State>,
    copied: HashSet<Key>,
}

impl KindSync {
    async fn run(mut self) {
        loop {
            let mut kinds_changed = self.controller.kinds_changed.subscribe();
            let problem = match self.controller.services.cluster.resolve(&self.api_version, &self.kind).await {
                Ok(resource) => self.follow(resource).await,
                Err(error) => Problem::from(error),
            };
            let retry_after = if problem.reason == Reason::MissingKind { MISSING_RETRY } else { RETRY };
            self.set_state(Err(problem));
            drop(timeout(retry_after, kinds_changed.changed()).await);
            sleep(DISCOVERY_LAG).await;
        }
    }

    /// Ends when the kind is no longer served.
    async fn follow(&mut self, Resource { api, .. }: Resource) -> Problem {
        let (sender, mut notices) = mpsc::unbounded_channel();
        let target = Target::new(&api, None);
        let project = move |json: &str| Arc::<str>::from(parse(json, &api).to_string());
        let account = self.controller.services.cluster.as_service_account(&self.controller.services.namespace, READER);
        let watch = Watch::spawn(&account, target, project, move |notice| {
            let Notice::Object(key, _) = notice else { return drop(sender.send(None)) };
            drop(sender.send(Some(Key { namespace: key.namespace.clone(), name: key.name.clone() })));
        });
        loop {
            let changed = tokio::select! {
                Some(changed) = notices.recv() => changed,
                Ok(()) = self.excluded.changed() => None,
                else => std::future::pending().await,
            };
            let began = Instant::now();
            match (changed, watch.state().map(|state| state.map_err(Problem::from))) {
                (Some(key), _) => self.copy(&watch, key),
                (None, Some(Ok(()))) => {
                    let listed = watch.keys().into_iter().map(|key| Key { namespace: key.namespace, name: key.name });
                    for key in listed.chain(self.copied.clone()).collect::<HashSet<_>>() {
                        self.copy(&watch, key);
                        tokio::task::coop::consume_budget().await;
                    }
                    self.set_state(Ok(()));
                }
                (None, Some(Err(problem))) if problem.reason == Reason::MissingKind => {
                    self.controller.services.cluster.forget(&self.api_version);
                    self.clear();
                    return problem;
                }
                // While the API server is unreachable, the last list stays in use.
                (None, Some(Err(problem))) if problem.reason == Reason::Unavailable && self.is_listed() => {}
                (None, Some(Err(problem))) => self.set_state(Err(problem)),
                (None, None) => {}
            }
            self.controller.metrics.count_sync(&self.api_version, &self.kind, self.copied.len(), Some(began.elapsed()));
        }
    }

    fn copy(&mut self, watch: &Watch<Arc<str>>, key: Key) {
        let is_namespace = self.api_version == "v1" && self.kind == "Namespace";
        let namespace = if is_namespace { &key.name } else { key.namespace.as_deref().unwrap_or_default() };
        let is_excluded = self.excluded.borrow().iter().any(|glob| glob.matches(namespace));
        let object = watch.get(key.namespace.as_deref(), &key.name).filter(|_| !is_excluded);
        self.set(&key, object.clone());
        if object.is_some() {
            self.copied.insert(key);
        } else {
            self.copied.remove(&key);
        }
    }

    fn set(&self, Key { namespace, name }: &Key, object: Option<Arc<str>>) {
        let inventory = self.controller.services.evaluator.synced_data();
        inventory.set(&self.api_version, &self.kind, namespace.as_deref(), name, object);
    }

    fn clear(&mut self) {
        for key in std::mem::take(&mut self.copied) {
            self.set(&key, None);
        }
        self.controller.metrics.count_sync(&self.api_version, &self.kind, 0, None);
    }

    fn is_listed(&self) -> bool {
        *self.state.borrow() == Some(Ok(()))
    }

    fn set_state(&self, state: Result<(), Problem>) {
        if self.state.send_replace(Some(state.clone())) != Some(state) {
            self.controller.wake.notify_one();
        }
    }
}

impl Drop for KindSync {
    fn drop(&mut self) {
        self.clear();
    }
}
