//! Who generates each object, so that two who want the same one are reported instead of fighting.
//! Subjects of one owner that want it in the same form share it: one holds it, and the others need nothing.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;

use crate::{Digest, ObjectKey, Target};

/// One owner's work for one subject.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Holder {
    pub owner: Arc<str>,
    pub subject: Arc<ObjectKey>,
}

struct Claim {
    holder: Holder,
    privileged: bool,
    /// The form that the holder wants, once that is known.
    wish: Option<Digest>,
    waiting: HashMap<Holder, Option<Digest>>,
}

impl Claim {
    fn satisfies(&self, waiter: &Holder, wish: Option<Digest>) -> bool {
        waiter.owner == self.holder.owner && wish.is_some() && wish == self.wish
    }

    /// Gives the waiters whose reports this changes. That of an unsatisfied one names the holder.
    fn assign(&mut self, holder: &Holder, wish: Option<Digest>) -> Vec<Holder> {
        if self.holder == *holder && self.wish == wish {
            return Vec::new();
        }
        self.waiting.remove(holder);
        let stays_content = self.holder.owner == holder.owner && self.wish == wish;
        (self.holder, self.wish) = (holder.clone(), wish);
        let affected = self.waiting.iter().filter(|(waiter, own)| !(stays_content && self.satisfies(waiter, **own)));
        affected.map(|(waiter, _)| waiter.clone()).collect()
    }
}

/// What comes of asking for an object.
pub(crate) enum Tenure {
    Held,
    /// Another subject of the same owner keeps it in the form that was asked for.
    Shared,
    Lost(Holder),
}

pub(crate) struct Claims {
    claims: Mutex<BTreeMap<ObjectKey, Claim>>,
    wake: Box<dyn Fn(&Holder) + Send + Sync>,
}

impl Claims {
    pub(crate) fn new(wake: impl Fn(&Holder) + Send + Sync + 'static) -> Self {
        Self { claims: Mutex::default(), wake: Box::new(wake) }
    }

    /// The first to ask holds the object, except that a `privileged` holder displaces one that is not. Any other asker
    /// is woken when its answer changes. Without a `wish`, the asker's last one stands.
    pub(crate) fn take(&self, key: &ObjectKey, holder: &Holder, privileged: bool, wish: Option<Digest>) -> Tenure {
        let mut claims = self.claims.lock();
        let Some(claim) = claims.get_mut(key) else {
            claims.insert(key.clone(), Claim { holder: holder.clone(), privileged, wish, waiting: HashMap::new() });
            return Tenure::Held;
        };
        let woken = if claim.holder == *holder {
            claim.assign(holder, wish.or(claim.wish))
        } else if claim.privileged || !privileged {
            let wish = wish.or(claim.waiting.get(holder).copied().flatten());
            claim.waiting.insert(holder.clone(), wish);
            return if claim.satisfies(holder, wish) { Tenure::Shared } else { Tenure::Lost(claim.holder.clone()) };
        } else {
            claim.privileged = true;
            [vec![claim.holder.clone()], claim.assign(holder, wish)].concat()
        };
        drop(claims);
        woken.iter().for_each(&self.wake);
        Tenure::Held
    }

    pub(crate) fn release(&self, key: &ObjectKey, holder: &Holder) {
        let mut claims = self.claims.lock();
        let Some(claim) = claims.get_mut(key) else { return };
        claim.waiting.remove(holder);
        if claim.holder == *holder {
            let waiting = std::mem::take(&mut claim.waiting);
            claims.remove(key);
            drop(claims);
            waiting.keys().for_each(&self.wake);
        }
    }

    /// Passes the claim to another subject of the same owner, if one waits for it, and to one that would not change the
    /// object if possible. Gives its holder afterwards.
    pub(crate) fn bequeath(&self, key: &ObjectKey, holder: &Holder) -> Option<Holder> {
        let mut claims = self.claims.lock();
        let claim = claims.get_mut(key)?;
        let heirs = claim.waiting.iter().filter(|(waiter, _)| claim.holder == *holder && waiter.owner == holder.owner);
        let heir = heirs.max_by_key(|(waiter, wish)| claim.satisfies(waiter, **wish));
        let Some((heir, wish)) = heir.map(|(heir, wish)| (heir.clone(), *wish)) else {
            return Some(claim.holder.clone());
        };
        let woken = claim.assign(&heir, wish);
        drop(claims);
        woken.iter().chain([&heir]).for_each(&self.wake);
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
