//! Follows a change back through the writes that led to it, to tell a loop from a chain that is merely long.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;
use witgate_reconcile::Holder;

/// How long a write counts as the cause of the renders that follow it.
const CAUSE_FOR: Duration = Duration::from_secs(30);
const LONGEST: usize = 512;
/// Output that has changed this often in a row, each time because of its own last write, will never stop changing.
const MOST_REPEATS: usize = 6;

/// The holders whose writes led to a change, one after the other.
#[derive(Clone, Debug, Default)]
pub(crate) struct Chain(Option<Arc<[Holder]>>);

impl Chain {
    fn holders(&self) -> &[Holder] {
        self.0.as_deref().unwrap_or_default()
    }

    pub(crate) fn longer(self, other: Self) -> Self {
        if other.holders().len() > self.holders().len() { other } else { self }
    }

    pub(crate) fn loops_through(&self, holder: &Holder) -> bool {
        self.holders().iter().filter(|writer| *writer == holder).count() > MOST_REPEATS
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
            all.get(&writer).filter(|(_, at)| at.elapsed() < CAUSE_FOR).map_or(&[][..], |(chain, _)| chain.holders());
        Chain(Some(earlier[earlier.len().saturating_sub(LONGEST)..].iter().cloned().chain([writer]).collect()))
    }

    pub(crate) fn note(&self, holder: &Holder, chain: &Chain) {
        let mut all = self.0.lock();
        if chain.holders().is_empty() {
            all.remove(holder);
        } else if all.insert(holder.clone(), (chain.clone(), Instant::now())).is_none() && all.len().is_power_of_two() {
            all.retain(|_, (_, at)| at.elapsed() < CAUSE_FOR);
        }
    }
}
