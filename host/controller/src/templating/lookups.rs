//! Follows what a render looks up.

use std::time::Instant;

use parking_lot::Mutex;
use witgate_api::model::Principal;
use witgate_cluster::WatchError;
use witgate_evaluate::{Freshness, Lookup, World};
use witgate_lookups::FollowedLookup;
use witgate_reconcile::{Grant, ObjectKey, Problem};

use super::{changes::Trigger, subject::Pass};
use crate::world::{LookupHook, LookupResult};

/// Follows each lookup before it is answered, so that no change can fall between the two.
pub(crate) struct LookupWatcher<'a> {
    pub(crate) pass: &'a Pass,
    pub(crate) watched: Mutex<WatchedLookups>,
}

#[derive(Default)]
pub(crate) struct WatchedLookups {
    pub(crate) followed: Vec<FollowedLookup>,
    /// Why changes to some lookups cannot be seen.
    pub(crate) problems: Vec<Problem>,
    /// Whether the render looked up anything outside the subject's namespace.
    pub(crate) has_read_elsewhere: bool,
    /// Whether it looked up an image. No registry tells of a change.
    pub(crate) has_asked_registry: bool,
    /// Whether a watch has given any answer.
    pub(crate) has_trusted_watch: bool,
    /// Once this is set, every answer is one that the API server has given since then.
    pub(crate) read_since: Option<Instant>,
}

impl LookupHook for LookupWatcher<'_> {
    async fn lookup(
        &self,
        world: &dyn World,
        as_whom: &Principal,
        lookup: &Lookup,
        freshness: Freshness,
    ) -> LookupResult {
        let Pass { context, changes, holder, .. } = self.pass;
        let subject = &holder.subject;
        let home = if subject.is("", "Namespace") { Some(&subject.name) } else { subject.namespace.as_ref() };
        self.watched.lock().has_read_elsewhere |= home.is_none() || lookup.namespace.as_ref() != home;
        if lookup.image.is_some() {
            self.watched.lock().has_asked_registry = true;
            return context.services.images.look_up(as_whom, lookup, freshness).await;
        }

        let (informed, changes, subject) = (context.clone(), changes.clone(), subject.clone());
        let listener = move |changed: Option<&ObjectKey>| {
            let chain = changed.map(|key| informed.chain_after(key)).unwrap_or_default();
            changes.wake(subject.clone(), Trigger { lookup_changed: Some(Instant::now()), chain });
        };
        let cluster = &context.services.world;
        let followed = match cluster.follow(as_whom, lookup, listener).await {
            Some(Ok(followed)) => followed,
            unwatched => {
                self.watched.lock().problems.extend(unwatched.and_then(Result::err).map(polling));
                return world.lookup(as_whom, lookup, Freshness::now()).await;
            }
        };
        let freshness = self.watched.lock().read_since.map_or(freshness, Freshness::Since);
        let found = cluster.read(&followed, freshness).await;
        let mut watched = self.watched.lock();
        watched.followed.push(followed);
        watched.has_trusted_watch |= found.as_ref().is_ok_and(|found| found.is_from_watch);
        found
    }
}

fn polling(error: WatchError) -> Problem {
    let kind = error.target.resource.clone();
    // The API server's words would name the object, and that name may have come from a Secret.
    let message = format!("cannot watch the {} that it looks up, so they are polled", kind.plural);
    Problem::new(Problem::from(error).reason, message).needing(Grant::new(&kind, Grant::READ))
}
