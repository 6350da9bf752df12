//! Where workers post their results, and writers find what to write.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use witgate_api::model::{Id, Owner};
use witgate_evaluate::LoadedPolicy;
use witgate_reconcile::ObjectKey;

use crate::audit::{
    case::{Case, Outcome, Sheet, Sheets},
    plan::Plan,
};

/// Names a sheet.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Topic {
    pub(crate) owner: Owner,
    pub(crate) namespace: String,
}

/// All that one owner's policies say, at a moment when its worker had caught up.
pub struct AuditResults {
    pub(crate) plan: Arc<Plan>,
    pub(crate) sheets: Sheets,
    /// The UIDs that the sheets' namespaces had when their objects were judged.
    pub(crate) namespace_uids: HashMap<String, String>,
    pub(crate) objects: usize,
    /// When the last round began, and when the work that this post ends did.
    pub round: SystemTime,
    pub started: SystemTime,
    pub(crate) took: Duration,
}

impl AuditResults {
    /// `None` if the policy was not audited.
    pub fn policy(&self, id: &Id) -> Option<&LoadedPolicy> {
        self.plan.members.get(id).map(|member| &*member.loaded)
    }

    /// Every result with its namespace and its object.
    pub fn outcomes(&self) -> impl Iterator<Item = (&str, &Case, &Outcome)> {
        let cases =
            self.sheets.iter().flat_map(|(namespace, sheet)| sheet.iter().map(move |case| (&**namespace, &**case)));
        cases.flat_map(|(namespace, case)| case.outcomes.iter().map(move |outcome| (namespace, case, outcome)))
    }
}

/// A sheet whose Reports may be wrong.
pub(crate) struct Doubtful {
    pub(crate) topic: Topic,
    pub(crate) sheet: Sheet,
    pub(crate) namespace_uid: Option<String>,
    /// Those of its Reports that have been seen.
    pub(crate) seen: HashSet<ObjectKey>,
}

#[derive(Default)]
pub(crate) struct Board {
    state: Mutex<State>,
    /// Wakes the writer of Reports.
    pub(crate) wake: Notify,
    pub(crate) of_cluster: watch::Sender<Option<Arc<AuditResults>>>,
}

#[derive(Default)]
struct State {
    /// None until it is known who has policies. An owner has no post before it has caught up.
    owners: Option<HashMap<Owner, Option<Arc<AuditResults>>>>,
    /// The sheets whose Reports may be wrong, each with Reports of it that have been seen.
    doubtful: HashMap<Topic, HashSet<ObjectKey>>,
}

impl Board {
    /// Whoever is not among these has no results.
    pub(crate) fn set_owners(&self, owners: impl Iterator<Item = Owner>) {
        let mut state = self.state.lock();
        let mut before = state.owners.take().unwrap_or_default();
        state.owners = Some(owners.map(|owner| (owner.clone(), before.remove(&owner).flatten())).collect());
        for (owner, posted) in before {
            state.doubt_all(&owner, posted.iter().flat_map(|posted| posted.sheets.keys()));
        }
        self.wake.notify_one();
    }

    pub(crate) fn post(&self, owner: &Owner, posted: AuditResults, changed: &HashSet<String>) {
        let (mut state, posted) = (self.state.lock(), Arc::new(posted));
        let Some(slot) = state.owners.as_mut().and_then(|owners| owners.get_mut(owner)) else { return };
        *slot = Some(posted.clone());
        state.doubt_all(owner, changed.iter());
        if *owner == Owner::Cluster {
            self.of_cluster.send_replace(Some(posted));
        }
        self.wake.notify_one();
    }

    pub(crate) fn doubt(&self, topic: Topic, seen: Option<ObjectKey>) {
        self.state.lock().doubtful.entry(topic).or_default().extend(seen);
        self.wake.notify_one();
    }

    /// A doubtful sheet whose content is known, and that the caller is free to work on.
    pub(crate) fn take(&self, is_free: impl Fn(&Topic) -> bool) -> Option<Doubtful> {
        let mut state = self.state.lock();
        let mut free = state.doubtful.keys().filter(|topic| is_free(topic));
        let (topic, sheet) = free.find_map(|topic| state.sheet(topic).map(|sheet| (topic.clone(), sheet)))?;
        let seen = state.doubtful.remove(&topic)?;
        let namespace_uid = state.namespace_uid(&topic);
        Some(Doubtful { topic, sheet, namespace_uid, seen })
    }
}

impl State {
    fn doubt_all<'a>(&mut self, owner: &Owner, namespaces: impl Iterator<Item = &'a String>) {
        for namespace in namespaces {
            self.doubtful.entry(Topic { owner: owner.clone(), namespace: namespace.clone() }).or_default();
        }
    }

    fn namespace_uid(&self, topic: &Topic) -> Option<String> {
        self.owners.as_ref()?.get(&topic.owner)?.as_ref()?.namespace_uids.get(&topic.namespace).cloned()
    }

    fn sheet(&self, topic: &Topic) -> Option<Sheet> {
        match self.owners.as_ref()?.get(&topic.owner) {
            Some(posted) => Some(posted.as_ref()?.sheets.get(&topic.namespace).cloned().unwrap_or_default()),
            None => Some(Sheet::default()),
        }
    }
}
