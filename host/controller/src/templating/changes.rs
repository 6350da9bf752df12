//! Wakes a worker. Changes are merged while they wait, so a flood of events costs one pass for each subject.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;
use witgate_reconcile::{Holder, ObjectKey};

pub(crate) type ChangeQueue = crate::changes::ChangeQueue<Changes>;
pub(crate) type Subject = Arc<ObjectKey>;

#[derive(Default)]
pub(crate) struct Changes {
    pub(crate) subjects: HashMap<Subject, Trigger>,
    /// The template's module, or the state of the watch of its subjects, has changed.
    pub(crate) reload: bool,
}

impl ChangeQueue {
    pub(crate) fn wake(&self, subject: Subject, trigger: Trigger) {
        self.add(|changes| changes.subjects.entry(subject).or_default().merge(trigger));
    }

    pub(crate) fn reload(&self) {
        self.add(|changes| changes.reload = true);
    }
}

/// Why a subject needs a pass.
#[derive(Clone, Debug, Default)]
pub(crate) struct Trigger {
    /// When an answer to one of the subject's lookups last changed, if one did.
    pub(crate) lookup_changed: Option<std::time::Instant>,
    pub(crate) chain: Chain,
}

impl Trigger {
    pub(crate) fn merge(&mut self, other: Self) {
        self.lookup_changed = self.lookup_changed.max(other.lookup_changed);
        self.chain = std::mem::take(&mut self.chain).longer(other.chain);
    }
}

/// How long a write counts as the cause of the renders that follow it.
const CAUSE_FOR: Duration = Duration::from_secs(30);
const LONGEST: usize = 512;
/// Output that has changed this often in a row, each time because of its own last write, will never stop changing.
const MOST_REPEATS: usize = 6;

/// The holders whose writes led to a change, one after the other. It tells a loop from a chain that is merely long.
#[derive(Clone, Debug, Default)]
pub(crate) struct Chain(Arc<[Holder]>);

impl Chain {
    pub(crate) fn longer(self, other: Self) -> Self {
        if other.0.len() > self.0.len() { other } else { self }
    }

    pub(crate) fn loops_through(&self, holder: &Holder) -> bool {
        self.0.iter().filter(|writer| *writer == holder).count() > MOST_REPEATS
    }
}

/// For each holder whose output changed because of another write, the chain that led to that.
#[derive(Default)]
pub(crate) struct Causes(Mutex<HashMap<Holder, (Chain, Instant)>>);

impl Causes {
    /// For a change that `writer` has made, if witgate has.
    pub(crate) fn after(&self, writer: Option<Holder>) -> Chain {
        let Some(writer) = writer else { return Chain::default() };
        let all = self.0.lock();
        let earlier =
            all.get(&writer).filter(|(_, at)| at.elapsed() < CAUSE_FOR).map_or(&[][..], |(chain, _)| &chain.0);
        Chain(earlier[earlier.len().saturating_sub(LONGEST)..].iter().cloned().chain([writer]).collect())
    }

    pub(crate) fn note(&self, holder: &Holder, chain: &Chain) {
        let mut all = self.0.lock();
        if chain.0.is_empty() {
            all.remove(holder);
        } else if all.insert(holder.clone(), (chain.clone(), Instant::now())).is_none() && all.len().is_power_of_two() {
            all.retain(|_, (_, at)| at.elapsed() < CAUSE_FOR);
        }
    }
}
