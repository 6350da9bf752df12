//! Holds a deletion back until the owner's other templates have had the chance to ask for the object.
//!
//! An object moves between templates in two writes, or by one event that both see, and the one that drops it may well be
//! first. Only the templates of one owner inherit from each other, so no tenant delays another's deletions.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;
use witgate_api::model::{Id, Owner};

/// For the other half of a `kubectl apply` or a Helm upgrade to arrive.
const GRACE: Duration = Duration::from_secs(2);
const RECHECK: Duration = Duration::from_millis(100);
/// A template that never comes to rest must not put off the others' deletions for ever.
const LONGEST: Duration = Duration::from_secs(60);

/// The templates that are loading or rendering.
#[derive(Default)]
pub(crate) struct Activity(Mutex<HashMap<Owner, HashSet<Id>>>);

impl Activity {
    pub(crate) fn set(&self, template: &Id, is_busy: bool) {
        let owner = template.owner();
        let mut all = self.0.lock();
        if is_busy {
            all.entry(owner).or_default().insert(template.clone());
        } else if all.get_mut(&owner).is_some_and(|busy| busy.remove(template) && busy.is_empty()) {
            all.remove(&owner);
        }
    }

    /// When to ask again, unless `template` may now delete what it has dropped between `first` and `last`.
    pub(crate) fn delay(&self, template: &Id, first: Instant, last: Instant) -> Option<Instant> {
        let now = Instant::now();
        let others_work = self.0.lock().get(&template.owner()).is_some_and(|busy| busy.iter().any(|id| id != template));
        let due = (last + GRACE).max(if others_work { now + RECHECK } else { now });
        Some(due.min(first + LONGEST)).filter(|due| *due > now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deletion_waits_for_the_same_owners_templates_alone_and_not_for_ever() {
        let id = |namespace: &str, name: &str| Id {
            kind: "WasmTemplate".to_owned(),
            namespace: Some(namespace.to_owned()),
            name: name.to_owned(),
        };
        let (activity, this, now) = (Activity::default(), id("a", "this"), Instant::now());
        let waits = |ago: Duration| activity.delay(&this, now - ago, now - ago).is_some();
        activity.set(&this, true);
        activity.set(&id("b", "stranger"), true);
        assert!(!waits(GRACE));
        activity.set(&id("a", "sibling"), true);
        assert!(waits(GRACE) && !waits(LONGEST));
        activity.set(&id("a", "sibling"), false);
        assert!(!waits(GRACE));
    }
}
