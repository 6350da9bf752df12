//! Watches what a render looks up.

use parking_lot::Mutex;
use witgate_api::model::{Owner, Principal};
use witgate_cluster::Target;
use witgate_evaluate::{Lookup, World};
use witgate_reconcile::{Grant, Problem, Reason};

use super::{
    changes::Trigger,
    subject::Pass,
    watches::{SharedWatch, Subscription},
};
use crate::world::{Found, LookupHook};

/// Watches each object of a lookup before it is read, so that no change can fall between the two.
pub(crate) struct LookupWatcher<'a> {
    pub(crate) pass: &'a Pass,
    pub(crate) watched: Mutex<WatchedLookups>,
}

#[derive(Default)]
pub(crate) struct WatchedLookups {
    pub(crate) subscriptions: Vec<Subscription>,
    /// Why changes to some lookups cannot be seen.
    pub(crate) problems: Vec<Problem>,
    /// Whether the render looked up anything outside the subject's namespace.
    pub(crate) has_read_elsewhere: bool,
}

impl LookupHook for LookupWatcher<'_> {
    async fn lookup(&self, world: &dyn World, as_whom: &Principal, lookup: &Lookup) -> Found {
        let subject = &self.pass.holder.subject;
        let home = if subject.is("", "Namespace") { Some(&subject.name) } else { subject.namespace.as_ref() };
        self.watched.lock().has_read_elsewhere |= home.is_none() || lookup.namespace.as_ref() != home;
        self.watch(as_whom, lookup).await;
        world.lookup(as_whom, lookup).await
    }
}

impl LookupWatcher<'_> {
    /// Where the account or the kind is missing, the lookup itself fails and says so.
    async fn watch(&self, as_whom: &Principal, lookup: &Lookup) {
        let Pass { context, changes, holder, .. } = self.pass;
        let Ok(account) = context.services.world.account_for(as_whom).await else { return };
        let Ok(resource) = context.services.cluster.resolve(&lookup.api_version, &lookup.kind).await else { return };
        let home = if let Owner::Tenant(namespace) = &as_whom.owner { Some(namespace.as_str()) } else { None };
        let namespace = lookup.namespace.as_deref();
        let target = |namespace, name| Target { name, metadata_only: true, ..Target::new(&resource.api, namespace) };
        // One watch of the kind serves every subject. An account with narrower rights gets a narrower watch.
        let mut targets = vec![target(home, None), target(namespace, None), target(namespace, lookup.name.clone())];
        targets.dedup();
        let mut reason = Reason::Forbidden;
        for target in targets {
            let shared = SharedWatch::open(&context.watches, &account, target);
            let Err(refusal) = shared.watch.synced().await.map_err(Problem::from) else {
                let (context, changes, subject) = (context.clone(), changes.clone(), holder.subject.clone());
                let subscription = shared.subscribe(namespace, lookup.name.as_deref(), move |changed| {
                    let chain = changed.map(|key| context.chain_after(key)).unwrap_or_default();
                    changes.wake(subject.clone(), Trigger { render: true, chain });
                });
                self.watched.lock().subscriptions.push(subscription);
                return;
            };
            reason = refusal.reason;
            if reason != Reason::Forbidden {
                break;
            }
        }
        // The API server's words would name the object, and that name may have come from a Secret.
        let message = format!("cannot watch the {} that it looks up, so they are polled", resource.api.plural);
        let problem = Problem::new(reason, message).needing(Grant::new(&resource.api, Grant::READ));
        self.watched.lock().problems.push(problem);
    }
}
