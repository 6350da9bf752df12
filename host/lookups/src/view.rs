//! One watch that answers lookups, with the proof that its account may still make them.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use kube::{Api, api::PostParams};
use parking_lot::Mutex;
use witgate_cluster::{Account, Subscription, Target, WatchEvent, WatchState};
use witgate_evaluate::Lookup;

use crate::{memory::MemoryUse, store::Store};

/// How long the API server's word on a right is believed.
const RIGHT_HOLDS_FOR: Duration = Duration::from_secs(45);

pub(crate) struct View {
    pub(crate) store: Arc<Mutex<Store>>,
    pub(crate) state: Arc<WatchState>,
    pub(crate) used: Mutex<Instant>,
    target: Target,
    /// For `get` and for `list`: when the API server was asked, and whether it allows the verb on the whole target.
    rights: [tokio::sync::Mutex<Option<(Instant, bool)>>; 2],
    _subscription: Subscription,
}

impl View {
    pub(crate) fn open(account: &Account, target: Target, of_names: MemoryUse, of_objects: MemoryUse) -> Self {
        let store = Arc::new(Mutex::new(Store::new(target.clone(), of_names, of_objects)));
        let state = Arc::new(WatchState::new(target.clone()));
        let (written, followed) = (store.clone(), state.clone());
        let handler = move |event: &WatchEvent| {
            let (listeners, changed) = written.lock().apply(event);
            followed.follow(event);
            for listener in listeners.values() {
                listener(changed.as_ref());
            }
        };
        let subscription = Subscription::of_all(account, target.clone(), handler);
        Self {
            store,
            state,
            used: Mutex::new(Instant::now()),
            target,
            rights: Default::default(),
            _subscription: subscription,
        }
    }

    /// Whether the account may make `lookup` itself. The right to watch does not show that, and may outlast it.
    pub(crate) async fn allows(&self, account: &Account, lookup: &Lookup) -> bool {
        let (right, verb) = if lookup.name.is_some() { (&self.rights[0], "get") } else { (&self.rights[1], "list") };
        let mut right = right.lock().await;
        if right.is_none_or(|(asked, _)| asked.elapsed() >= RIGHT_HOLDS_FOR) {
            let asked = Instant::now();
            *right = Box::pin(self.review_access(account, verb)).await.ok().map(|is_allowed| (asked, is_allowed));
        }
        right.is_some_and(|(_, is_allowed)| is_allowed)
    }

    async fn review_access(&self, account: &Account, verb: &str) -> kube::Result<bool> {
        let Target { resource, namespace, name, .. } = self.target.clone();
        let attributes = ResourceAttributes {
            verb: Some(verb.to_owned()),
            group: Some(resource.group),
            version: Some(resource.version),
            resource: Some(resource.plural),
            namespace,
            name,
            ..ResourceAttributes::default()
        };
        let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), non_resource_attributes: None };
        let review = SelfSubjectAccessReview { spec, ..SelfSubjectAccessReview::default() };
        let answer = Api::all(account.client()).create(&PostParams::default(), &review).await?;
        Ok(answer.status.is_some_and(|status| status.allowed))
    }
}
