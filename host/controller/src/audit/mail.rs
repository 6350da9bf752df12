//! Carries what watches see to the workers that it concerns. A watch never waits for a worker.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
};

use kube::api::ApiResource;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use witgate_api::model::Owner;
use witgate_cluster::Key;

#[derive(Default)]
pub(crate) struct Mail {
    /// The objects that have changed, each with its version unless it is gone.
    pub(crate) objects: HashMap<Arc<ApiResource>, HashMap<Key, Option<u64>>>,
    /// The kinds of which any object may have changed.
    pub(crate) relisted: HashSet<Arc<ApiResource>>,
    pub(crate) namespaces: HashSet<String>,
    pub(crate) all_namespaces: bool,
}

#[derive(Default)]
pub(crate) struct Mailbox {
    mail: Mutex<Mail>,
    pub(crate) wake: Notify,
}

impl Mailbox {
    pub(crate) fn take(&self) -> Mail {
        std::mem::take(&mut self.mail.lock())
    }
}

/// A mailbox gets mail for as long as its worker holds it.
#[derive(Default)]
pub(crate) struct Post(RwLock<HashMap<Owner, Weak<Mailbox>>>);

impl Post {
    pub(crate) fn open(&self, owner: &Owner) -> Arc<Mailbox> {
        let (mailbox, mut all) = (Arc::default(), self.0.write());
        if all.len() == all.capacity() {
            all.retain(|_, mailbox| mailbox.strong_count() > 0);
        }
        all.insert(owner.clone(), Arc::downgrade(&mailbox));
        mailbox
    }

    /// To the cluster's worker, and to the tenant of `namespace`.
    pub(crate) fn send(&self, namespace: Option<&str>, write: impl Fn(&mut Mail)) {
        let (all, tenant) = (self.0.read(), namespace.map(|name| Owner::Tenant(name.to_owned())));
        deliver(tenant.iter().chain([&Owner::Cluster]).filter_map(|owner| all.get(owner)), write);
    }

    pub(crate) fn send_to_all(&self, write: impl Fn(&mut Mail)) {
        deliver(self.0.read().values(), write);
    }
}

fn deliver<'a>(mailboxes: impl Iterator<Item = &'a Weak<Mailbox>>, write: impl Fn(&mut Mail)) {
    for mailbox in mailboxes.filter_map(Weak::upgrade) {
        write(&mut mailbox.mail.lock());
        mailbox.wake.notify_one();
    }
}
