//! Who generates each object, so that two who want the same one are reported instead of fighting.
//!
//! Subjects of one owner that want it in the same form share it: one holds it, and the others need nothing. An object
//! that its holder gives up passes in place to one that waits for it.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;
use witgate_cluster::Target;

use crate::{Digest, ObjectKey};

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
    waiting: HashMap<Holder, Waiter>,
    legacy: Option<Legacy>,
}

#[derive(Clone, Copy)]
struct Waiter {
    wish: Option<Digest>,
    privileged: bool,
}

/// An object that another owner has offered to the holder, and lists until the holder has written it.
struct Legacy {
    from: Holder,
    uid: String,
    is_declined: bool,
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
        let affected = self.waiting.iter().filter(|(waiter, own)| !(stays_content && self.satisfies(waiter, own.wish)));
        affected.map(|(waiter, _)| waiter.clone()).collect()
    }

    fn legacy_of(&self, holder: &Holder) -> Option<&Legacy> {
        self.legacy.as_ref().filter(|legacy| legacy.from == *holder)
    }
}

/// What comes of asking for an object.
pub(crate) enum Tenure {
    /// With the UID of the object, while another owner offers it.
    Held(Option<String>),
    /// Another subject of the same owner keeps it in the form that was asked for.
    Shared,
    Lost(Holder),
}

/// Who gets an object that its holder gives up.
pub(crate) enum Heir {
    Nobody,
    /// Another owner, which has not written it yet.
    Offered(Holder),
    Holding(Holder),
}

pub(crate) struct Claims {
    claims: Mutex<BTreeMap<ObjectKey, Claim>>,
    wake: Box<dyn Fn(&Holder) + Send + Sync>,
}

impl Claims {
    pub(crate) fn new(wake: impl Fn(&Holder) + Send + Sync + 'static) -> Self {
        Self { claims: Mutex::default(), wake: Box::new(wake) }
    }

    /// The first to ask holds the object, except that a `privileged` holder displaces one that is not, and that an
    /// offer can be taken back. Any other asker is woken when its answer changes. Without a `wish`, the asker's last one stands.
    pub(crate) fn take(&self, key: &ObjectKey, holder: &Holder, privileged: bool, wish: Option<Digest>) -> Tenure {
        let mut claims = self.claims.lock();
        let Some(claim) = claims.get_mut(key) else {
            let claim = Claim { holder: holder.clone(), privileged, wish, waiting: HashMap::new(), legacy: None };
            claims.insert(key.clone(), claim);
            return Tenure::Held(None);
        };
        let woken = if claim.holder == *holder {
            claim.assign(holder, wish.or(claim.wish))
        } else if claim.legacy_of(holder).is_none() && (claim.privileged || !privileged) {
            let wish = wish.or(claim.waiting.get(holder).and_then(|waiter| waiter.wish));
            claim.waiting.insert(holder.clone(), Waiter { wish, privileged });
            return if claim.satisfies(holder, wish) { Tenure::Shared } else { Tenure::Lost(claim.holder.clone()) };
        } else {
            (claim.privileged, claim.legacy) = (privileged, None);
            [vec![claim.holder.clone()], claim.assign(holder, wish)].concat()
        };
        let inherited = claim.legacy.as_ref().map(|legacy| legacy.uid.clone());
        drop(claims);
        woken.iter().for_each(&self.wake);
        Tenure::Held(inherited)
    }

    pub(crate) fn release(&self, key: &ObjectKey, holder: &Holder) {
        let mut claims = self.claims.lock();
        let Some(claim) = claims.get_mut(key) else { return };
        claim.waiting.remove(holder);
        claim.legacy.take_if(|legacy| legacy.from == *holder);
        if claim.holder != *holder {
            return;
        }
        let woken = match claim.legacy.take() {
            Some(Legacy { from, .. }) => [claim.assign(&from, None), vec![from]].concat(),
            None => claims.remove(key).into_iter().flat_map(|claim| claim.waiting.into_keys()).collect(),
        };
        drop(claims);
        woken.iter().for_each(&self.wake);
    }

    /// Passes the claim to one that waits for it: if possible a subject of the same owner, and one that would not change
    /// the object. Another owner gets only an object that exists, with `uid`, and only if it is as privileged. A tenant
    /// could otherwise keep a grant that the cluster has withdrawn.
    pub(crate) fn bequeath(&self, key: &ObjectKey, holder: &Holder, uid: Option<&str>) -> Heir {
        let mut claims = self.claims.lock();
        let Some(claim) = claims.get_mut(key) else { return Heir::Nobody };
        if claim.holder != *holder {
            return match claim.legacy_of(holder) {
                Some(legacy) if legacy.is_declined => Heir::Nobody,
                Some(_) => Heir::Offered(claim.holder.clone()),
                None => Heir::Holding(claim.holder.clone()),
            };
        }
        let is_kin = |waiter: &Holder| waiter.owner == holder.owner;
        let is_peer = |waiter: &Waiter| uid.is_some() && waiter.privileged == claim.privileged;
        let heirs = claim.waiting.iter().filter(|(waiter, own)| is_kin(waiter) || is_peer(own));
        let heir = heirs.max_by_key(|(waiter, own)| (is_kin(waiter), claim.satisfies(waiter, own.wish)));
        let Some((heir, wish)) = heir.map(|(heir, own)| (heir.clone(), own.wish)) else { return Heir::Nobody };
        let woken = claim.assign(&heir, wish);
        if let Some(uid) = uid.filter(|_| !is_kin(&heir)) {
            claim.legacy = Some(Legacy { from: holder.clone(), uid: uid.to_owned(), is_declined: false });
        }
        drop(claims);
        woken.iter().chain([&heir]).for_each(&self.wake);
        if is_kin(&heir) { Heir::Holding(heir) } else { Heir::Offered(heir) }
    }

    /// The heir has written the object, or never can. In that case its earlier owner prunes it after all.
    pub(crate) fn answer_offer(&self, key: &ObjectKey, is_accepted: bool) {
        let mut claims = self.claims.lock();
        let Some(legacy) = claims.get_mut(key).map(|claim| &mut claim.legacy) else { return };
        let from = legacy.as_ref().map(|legacy| legacy.from.clone());
        *legacy = legacy.take().filter(|_| !is_accepted).map(|legacy| Legacy { is_declined: true, ..legacy });
        drop(claims);
        from.iter().for_each(&self.wake);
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
