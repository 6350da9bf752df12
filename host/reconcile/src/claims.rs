//! Who generates each object, so that two who want the same one are reported instead of fighting.
//!
//! Subjects of one owner that want it in the same form share it: one holds it, and the others need nothing. An object
//! that its holder gives up passes in place to one that waits for it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;
use witgate_api::resources::Ownership;
use witgate_cluster::Target;

use crate::{Desired, Digest, Inventory, ObjectKey, Problem, Reason, Record, sharers::Sharers};

const LONGEST_ANCESTRY: usize = 64;

/// One owner's work for one subject.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Holder {
    pub owner: Arc<str>,
    pub subject: Arc<ObjectKey>,
}

impl Holder {
    /// Whether its owner is the cluster's, named `Kind/name`. A tenant's is named `Kind/namespace/name`.
    pub(crate) fn is_privileged(&self) -> bool {
        self.owner.matches('/').count() < 2
    }

    /// Names it in a message for `reader`. The subject of a cluster template may be another tenant's.
    pub(crate) fn for_whom(&self, reader: &Self) -> String {
        if self.is_privileged() && !reader.is_privileged() { String::new() } else { format!(", for {}", self.subject) }
    }
}

struct Claim {
    holder: Holder,
    /// The form that the holder wants, once that is known.
    wish: Option<Digest>,
    waiting: HashMap<Holder, Option<Digest>>,
    /// Those that would create it once, and then leave it to the tenant.
    waiting_once: BTreeSet<Holder>,
    offer: Option<Box<Offer>>,
}

/// An object that another owner has offered to the holder, and lists until the holder has written it.
#[derive(Clone)]
pub(crate) struct Offer {
    pub(crate) from: Holder,
    pub(crate) uid: String,
    pub(crate) keeps_fields: bool,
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
        let affected = self.waiting.iter().filter(|(waiter, wish)| !(stays_content && self.satisfies(waiter, **wish)));
        affected.map(|(waiter, _)| waiter.clone()).collect()
    }

    fn offer_of(&self, holder: &Holder) -> Option<&Offer> {
        self.offer.as_deref().filter(|offer| offer.from == *holder)
    }

    /// Who would get the holder's object: if possible a subject of the same owner, and one that would not change it.
    ///
    /// Another owner gets only an object that exists, and only if it is as privileged. A tenant could otherwise keep a
    /// grant that the cluster has withdrawn. One that asks for its own subject wants it only because it is there.
    fn best_waiter(&self, record: &Record) -> Option<&Holder> {
        let is_kin = |waiter: &Holder| waiter.owner == self.holder.owner;
        let is_peer = |waiter: &Holder| record.uid.is_some() && waiter.is_privileged() == self.holder.is_privileged();
        let may_inherit = |waiter: &Holder| *waiter.subject != record.key && (is_kin(waiter) || is_peer(waiter));
        let heirs = self.waiting.iter().filter(|(waiter, _)| may_inherit(waiter));
        heirs.max_by_key(|(waiter, wish)| (is_kin(waiter), self.satisfies(waiter, **wish))).map(|(waiter, _)| waiter)
    }
}

/// What comes of asking for an object.
pub(crate) enum Tenure {
    Held(Option<Offer>),
    /// Another subject of the same owner keeps it in the form that was asked for.
    Shared,
    Lost(Holder),
    /// A tenant's template would undo what this one of the cluster's writes. It keeps its record, and writes nothing.
    Overruled(Holder),
}

impl Tenure {
    pub(crate) fn problem(&self, asker: &Holder) -> Option<Problem> {
        let message = match self {
            Self::Held(_) | Self::Shared => return None,
            Self::Lost(other) => {
                format!("{} already generates it{}; rename it in one of them", other.owner, other.for_whom(asker))
            }
            Self::Overruled(other) => {
                format!("{} writes it too, and comes first; drop it from this template", other.owner)
            }
        };
        Some(Problem::new(Reason::Claimed, message))
    }
}

/// Who gets an object that its holder gives up.
pub(crate) enum Heir {
    Nobody,
    /// Another owner, which has not written it yet.
    Offered(Holder),
    Holding(Holder),
}

pub struct Claims {
    claims: Mutex<BTreeMap<ObjectKey, Claim>>,
    wake: Box<dyn Fn(&Holder) + Send + Sync>,
}

impl Claims {
    pub(crate) fn new(wake: impl Fn(&Holder) + Send + Sync + 'static) -> Self {
        Self { claims: Mutex::default(), wake: Box::new(wake) }
    }

    /// Gives each listed object to its holder. Those that have written an object come before those that only meant to.
    pub(crate) fn restore<'a>(&self, inventories: impl Iterator<Item = &'a Inventory>) {
        let mut listed: Vec<_> = inventories.flat_map(Inventory::listed).collect();
        listed.retain(|(_, record)| record.ownership.is_objects());
        listed.sort_by_key(|(_, record)| (record.applied.is_none(), record.unconfirmed));
        for (holder, record) in listed {
            // A loser finds out when it settles.
            self.take(&record.key, &holder, record.applied.map(|applied| applied.desired));
        }
    }

    /// Only a whole object has one holder. A form that is not wanted any more is not compared with others'.
    pub(crate) fn ask(
        &self,
        sharers: &Sharers,
        desired: &Desired,
        holder: &Holder,
        record: Option<&Record>,
        is_wanted: bool,
    ) -> Tenure {
        let (tenure, rival) = match desired.ownership {
            Ownership::Objects => (
                self.take(&desired.key, holder, is_wanted.then_some(desired.digest)),
                sharers.rival_of(desired, holder),
            ),
            Ownership::Fields => {
                let is_above = |other: &Holder| other.is_privileged() && !holder.is_privileged();
                (Tenure::Held(None), self.holder(&desired.key).filter(is_above))
            }
            Ownership::Once if record.is_some_and(|record| record.applied.is_some()) => return Tenure::Held(None),
            Ownership::Once => return self.wait_once(&desired.key, holder),
        };
        match (tenure, rival) {
            (Tenure::Held(_), Some(rival)) => Tenure::Overruled(rival),
            (tenure, _) => tenure,
        }
    }

    /// An object that another template holds is not the tenant's yet, and may be about to go.
    fn wait_once(&self, key: &ObjectKey, holder: &Holder) -> Tenure {
        let mut claims = self.claims.lock();
        let Some(claim) = claims.get_mut(key).filter(|claim| claim.holder.is_privileged() || !holder.is_privileged())
        else {
            return Tenure::Held(None);
        };
        claim.waiting.remove(holder);
        let (is_new, other) = (claim.waiting_once.insert(holder.clone()), claim.holder.clone());
        drop(claims);
        if is_new {
            self.wake(&other);
        }
        Tenure::Lost(other)
    }

    /// Whether a template that is as privileged as the holder would create the object once.
    pub(crate) fn is_wanted_once(&self, key: &ObjectKey, holder: &Holder) -> bool {
        let is_peer = |waiter: &Holder| waiter.is_privileged() == holder.is_privileged() && *waiter.subject != *key;
        self.claims.lock().get(key).is_some_and(|claim| claim.waiting_once.iter().any(is_peer))
    }

    /// The first to ask holds the object, except that the cluster displaces a tenant, and that an offer can be taken
    /// back. Any other asker is woken when its answer changes. Without a `wish`, the asker's last one stands.
    fn take(&self, key: &ObjectKey, holder: &Holder, wish: Option<Digest>) -> Tenure {
        let mut claims = self.claims.lock();
        let Some(claim) = claims.get_mut(key) else {
            let (waiting, waiting_once) = Default::default();
            claims.insert(key.clone(), Claim { holder: holder.clone(), wish, waiting, waiting_once, offer: None });
            return Tenure::Held(None);
        };
        claim.waiting_once.remove(holder);
        let (woken, tenure) = if claim.holder == *holder {
            (claim.assign(holder, wish.or(claim.wish)), Tenure::Held(claim.offer.as_deref().cloned()))
        } else if claim.offer_of(holder).is_none() && (claim.holder.is_privileged() || !holder.is_privileged()) {
            let wish = wish.or(claim.waiting.get(holder).copied().flatten());
            // The holder may only be waiting for someone to hand the object to.
            let is_new = claim.waiting.insert(holder.clone(), wish).is_none();
            let tenure =
                if claim.satisfies(holder, wish) { Tenure::Shared } else { Tenure::Lost(claim.holder.clone()) };
            (Vec::from_iter(is_new.then(|| claim.holder.clone())), tenure)
        } else {
            claim.offer = None;
            ([vec![claim.holder.clone()], claim.assign(holder, wish)].concat(), Tenure::Held(None))
        };
        drop(claims);
        woken.iter().for_each(&self.wake);
        tenure
    }

    pub(crate) fn release(&self, key: &ObjectKey, holder: &Holder) {
        let mut claims = self.claims.lock();
        let Some(claim) = claims.get_mut(key) else { return };
        claim.waiting.remove(holder);
        claim.waiting_once.remove(holder);
        claim.offer.take_if(|offer| offer.from == *holder);
        if claim.holder != *holder {
            return;
        }
        let woken = match claim.offer.take() {
            Some(offer) => [claim.assign(&offer.from, None), vec![offer.from]].concat(),
            None => {
                let waiters = |claim: Claim| claim.waiting.into_keys().chain(claim.waiting_once);
                claims.remove(key).into_iter().flat_map(waiters).collect()
            }
        };
        drop(claims);
        woken.iter().for_each(&self.wake);
    }

    /// Whether [`Self::hand_over`] would find someone.
    pub(crate) fn has_heir(&self, record: &Record, holder: &Holder) -> bool {
        self.claims.lock().get(&record.key).is_some_and(|claim| {
            if claim.holder == *holder {
                claim.best_waiter(record).is_some()
            } else {
                claim.offer_of(holder).is_none_or(|offer| !offer.is_declined)
            }
        })
    }

    /// Passes the claim to one that waits for it.
    pub(crate) fn hand_over(&self, record: &Record, holder: &Holder, keeps_fields: bool) -> Heir {
        let mut claims = self.claims.lock();
        let Some(claim) = claims.get_mut(&record.key) else { return Heir::Nobody };
        if claim.holder != *holder {
            return match claim.offer_of(holder) {
                Some(offer) if offer.is_declined => Heir::Nobody,
                Some(_) => Heir::Offered(claim.holder.clone()),
                None => Heir::Holding(claim.holder.clone()),
            };
        }
        let Some(heir) = claim.best_waiter(record).cloned() else { return Heir::Nobody };
        let (woken, is_kin) = (claim.assign(&heir, claim.waiting[&heir]), heir.owner == holder.owner);
        if let Some(uid) = record.uid.clone().filter(|_| !is_kin) {
            claim.offer = Some(Box::new(Offer { from: holder.clone(), uid, keeps_fields, is_declined: false }));
        }
        drop(claims);
        woken.iter().chain([&heir]).for_each(&self.wake);
        if is_kin { Heir::Holding(heir) } else { Heir::Offered(heir) }
    }

    /// The heir has written the object, or never can. In that case its earlier owner prunes it after all.
    pub(crate) fn answer_offer(&self, key: &ObjectKey, is_accepted: bool) {
        let mut claims = self.claims.lock();
        let Some(offer) = claims.get_mut(key).map(|claim| &mut claim.offer) else { return };
        let from = offer.as_ref().map(|offer| offer.from.clone());
        *offer = offer.take().filter(|_| !is_accepted).map(|offer| Box::new(Offer { is_declined: true, ..*offer }));
        drop(claims);
        from.iter().for_each(&self.wake);
    }

    /// Who generates an object, if anyone does.
    pub fn holder(&self, key: &ObjectKey) -> Option<Holder> {
        self.claims.lock().get(key).map(|claim| claim.holder.clone())
    }

    /// Whether the holder's subject was generated by its own template, at first hand or through others. Rendering for
    /// it would make a new subject, without end.
    pub fn descends_from_itself(&self, holder: &Holder) -> bool {
        let parent = |child: &Holder| self.holder(&child.subject).filter(|parent| parent.subject != child.subject);
        let ancestors = std::iter::successors(parent(holder), parent);
        ancestors.take(LONGEST_ANCESTRY).any(|ancestor| ancestor.owner == holder.owner)
    }

    pub(crate) fn wake(&self, holder: &Holder) {
        (self.wake)(holder);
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
