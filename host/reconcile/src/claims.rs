//! Who generates each object, so that two who want the same one are reported instead of fighting.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;

use crate::{ObjectKey, Target};

/// One owner's work for one subject.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Holder {
    pub owner: Arc<str>,
    pub subject: Arc<ObjectKey>,
}

struct Claim {
    holder: Holder,
    privileged: bool,
    waiting: HashSet<Holder>,
}

pub(crate) struct Claims {
    claims: Mutex<BTreeMap<ObjectKey, Claim>>,
    wake: Box<dyn Fn(&Holder) + Send + Sync>,
}

impl Claims {
    pub(crate) fn new(wake: impl Fn(&Holder) + Send + Sync + 'static) -> Self {
        Self { claims: Mutex::default(), wake: Box::new(wake) }
    }

    /// The first to ask holds the object, except that a `privileged` holder displaces one that is not. The error names
    /// the holder, and the asker is woken when that lets go.
    pub(crate) fn take(&self, key: &ObjectKey, holder: &Holder, privileged: bool) -> Result<(), Holder> {
        let mut claims = self.claims.lock();
        let Some(claim) = claims.get_mut(key) else {
            claims.insert(key.clone(), Claim { holder: holder.clone(), privileged, waiting: HashSet::new() });
            return Ok(());
        };
        if claim.holder == *holder {
            return Ok(());
        }
        if claim.privileged || !privileged {
            claim.waiting.insert(holder.clone());
            return Err(claim.holder.clone());
        }
        let displaced = std::mem::replace(&mut claim.holder, holder.clone());
        claim.privileged = true;
        drop(claims);
        (self.wake)(&displaced);
        Ok(())
    }

    pub(crate) fn release(&self, key: &ObjectKey, holder: &Holder) {
        let mut claims = self.claims.lock();
        let Some(claim) = claims.get_mut(key) else { return };
        claim.waiting.remove(holder);
        if claim.holder == *holder {
            let waiting = std::mem::take(&mut claim.waiting);
            claims.remove(key);
            drop(claims);
            waiting.iter().for_each(&self.wake);
        }
    }

    /// Passes the claim to another subject of the same owner, if one waits for it. Gives its holder afterwards.
    pub(crate) fn bequeath(&self, key: &ObjectKey, holder: &Holder) -> Option<Holder> {
        let mut claims = self.claims.lock();
        let claim = claims.get_mut(key)?;
        let heir = claim.waiting.iter().find(|waiter| claim.holder == *holder && waiter.owner == holder.owner);
        let Some(heir) = heir.cloned() else { return Some(claim.holder.clone()) };
        claim.waiting.remove(&heir);
        claim.holder = heir.clone();
        // The others' reports name the holder.
        let woken: Vec<_> = claim.waiting.iter().chain([&heir]).cloned().collect();
        drop(claims);
        woken.iter().for_each(&self.wake);
        Some(heir)
    }

    pub(crate) fn holder(&self, key: &ObjectKey) -> Option<Holder> {
        self.claims.lock().get(key).map(|claim| claim.holder.clone())
    }

    pub(crate) fn wake_holder(&self, key: &ObjectKey) {
        self.holder(key).iter().for_each(&self.wake);
    }

    pub(crate) fn wake_all_in(&self, target: &Target) {
        let first = ObjectKey::new(&target.resource, target.namespace.as_deref(), "");
        let covered = |key: &ObjectKey| {
            key.is(&first.group, &first.kind) && (first.namespace.is_none() || key.namespace == first.namespace)
        };
        let claims = self.claims.lock();
        let holders: HashSet<_> =
            claims.range(&first..).take_while(|(key, _)| covered(key)).map(|(_, claim)| claim.holder.clone()).collect();
        drop(claims);
        holders.iter().for_each(&self.wake);
    }
}
