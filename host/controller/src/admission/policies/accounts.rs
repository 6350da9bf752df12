//! Which ServiceAccounts exist, for the status of the policies that name one.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::PartialObjectMeta;
use witgate_cluster::{Change, Key};

pub(super) type AccountChange = Change<PartialObjectMeta<ServiceAccount>>;

#[derive(Default)]
pub(super) struct Accounts {
    existing: HashSet<Key>,
    is_listed: bool,
}

/// Whose status a change may bear on.
pub(super) enum Concerned {
    Nobody,
    UsersOf(Key),
    All,
}

impl Accounts {
    pub(super) fn apply(&mut self, change: AccountChange) -> Concerned {
        let (key, exists) = match change {
            Change::Put(account) => (Key::of(&account.metadata), true),
            Change::Unreadable { metadata, .. } => (Key::of(&metadata), true),
            Change::Delete(key) => (key, false),
            Change::Synced if self.is_listed => return Concerned::Nobody,
            Change::Synced => {
                self.is_listed = true;
                return Concerned::All;
            }
        };
        let is_news = if exists { self.existing.insert(key.clone()) } else { self.existing.remove(&key) };
        if is_news && self.is_listed { Concerned::UsersOf(key) } else { Concerned::Nobody }
    }

    /// None until they have been listed.
    pub(super) fn has(&self, account: &Key) -> Option<bool> {
        self.is_listed.then(|| self.existing.contains(account))
    }
}
