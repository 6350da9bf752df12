//! Which kinds the inventory holds, and what that means for a policy that reads it.

use super::Inventory;
use crate::{LoadedPolicy, guest::Checked};

/// A kind that is copied from a cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SyncedKind {
    pub api_version: String,
    pub kind: String,
    /// None once its objects are in the inventory.
    pub gap: Option<Gap>,
}

/// Why a policy does not see the objects that it reads. The worst comes last.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Gap {
    /// The policy runs, and finds none.
    #[error("it reads {0} from data.inventory, and none are synced; list the kind in a SyncSet or in the Config")]
    Unsynced(String),
    #[error("data.inventory is still being filled")]
    Listing,
    /// The policy fails, since what cannot be read must not pass for absent.
    #[error("data.inventory is incomplete: {0}")]
    Unreadable(String),
}

impl Inventory {
    /// Says what a cluster's inventory is filled from. Files need not: they hold all that there is.
    pub fn declare(&self, kinds: Vec<SyncedKind>) {
        *self.kinds.write() = Some(kinds);
    }

    pub fn gap(&self, policy: &LoadedPolicy) -> Option<Gap> {
        self.gap_of(policy.guest.checked()?)
    }

    /// Whether `policy` may find objects of this kind here.
    pub fn shows(&self, policy: &LoadedPolicy, api_version: &str, kind: &str) -> bool {
        let mut reads = policy.guest.checked().into_iter().flat_map(|checked| &checked.inventory_kinds);
        reads.any(|read| covers(&read.0, api_version) && covers(&read.1, kind))
            && !matches!(self.gap_in(api_version, kind), Some(Gap::Unsynced(_)))
    }

    pub(crate) fn gap_of(&self, Checked { inventory_kinds, .. }: &Checked) -> Option<Gap> {
        inventory_kinds.iter().filter_map(|(api_version, kind)| self.gap_in(api_version, kind)).max()
    }

    /// An empty part stands for any.
    pub fn gap_in(&self, api_version: &str, kind: &str) -> Option<Gap> {
        let declared = self.kinds.read();
        let is_read = |own: &&SyncedKind| covers(api_version, &own.api_version) && covers(kind, &own.kind);
        let worst = declared.as_ref()?.iter().filter(is_read).map(|own| &own.gap).max();
        worst.cloned().unwrap_or_else(|| {
            let parts: Vec<_> = [api_version, kind, "objects"].into_iter().filter(|part| !part.is_empty()).collect();
            Some(Gap::Unsynced(parts.join(" ")))
        })
    }
}

fn covers(read: &str, own: &str) -> bool {
    read.is_empty() || read == own
}
