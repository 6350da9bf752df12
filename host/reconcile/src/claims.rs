//! Who generates each object. If two templates want the same object, that is reported, and only one writes it.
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

use crate::{Desired, Digest, Inventory, ObjectKey, Problem, Reason, Record, field_claims::FieldClaims};

const LONGEST_ANCESTRY: usize = 64;

/// One template for one of its subjects. This is who claims an object.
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

    /// The cluster's templates come before a tenant's.
    pub(crate) fn outranks(&self, other: &Self) -> bool {
        self.is_privileged() && !other.is_privileged()
    }

    /// Names the subject in a message for `reader`, unless that could show a tenant the name of another tenant.
    pub(crate) fn for_whom(&self, reader: &Self) -> String {
        if self.outranks(reader) { String::new() } else { format!(", for {}", self.subject) }
    }
}

struct Claim {
    holder: Holder,
    /// The form that the holder wants, once that is known.
    wanted: Option<Digest>,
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
    fn satisfies(&self, waiter: &Holder, wanted: Option<Digest>) -> bool {
        waiter.owner == self.holder.owner && wanted.is_some() && wanted == self.wanted
    }

    /// Gives the waiters whose status must change. The status of an unsatisfied waiter names the holder.
    fn assign(&mut self, holder: &Holder, wanted: Option<Digest>) -> Vec<Holder> {
        if self.holder == *holder && self.wanted == wanted {
            return Vec::new();
        }
        self.waiting.remove(holder);
        let is_same_form = self.holder.owner == holder.owner && self.wanted == wanted;
        self.holder = holder.clone();
        self.wanted = wanted;
        let affected = self.waiting.iter().filter(|(waiter, form)| !(is_same_form && self.satisfies(waiter, **form)));
        affected.map(|(waiter, _)| waiter.clone()).collect()
    }

    fn offer_of(&self, holder: &Holder) -> Option<&Offer> {
        self.offer.as_deref().filter(|offer| offer.from == *holder)
    }

    /// Who would get the holder's object: if possible a subject of the same owner, and one that would not change it.
    ///
    /// Another owner gets only an object that exists, and only if it is as privileged. A tenant could otherwise keep a
    /// grant that the cluster has withdrawn. A waiter whose subject is this object never gets it, since that would keep
    /// the subject alive.
    fn best_waiter(&self, record: &Record) -> Option<&Holder> {
        let same_owner = |waiter: &Holder| waiter.owner == self.holder.owner;
        let is_peer = |waiter: &Holder| record.uid.is_some() && waiter.is_privileged() == self.holder.is_privileged();
        let may_receive = |waiter: &Holder| *waiter.subject != record.key && (same_owner(waiter) || is_peer(waiter));
        let candidates = self.waiting.iter().filter(|(waiter, _)| may_receive(waiter));
        let best = candidates.max_by_key(|(waiter, wanted)| (same_owner(waiter), self.satisfies(waiter, **wanted)));
        best.map(|(waiter, _)| waiter)
    }
}

/// What comes of asking for an object.
pub(crate) enum ClaimResult {
    Held(Option<Offer>),
    /// Another subject of the same owner keeps it in the form that was asked for.
    Shared,
    Lost(Holder),
    /// This holder, a cluster template, writes what the asker would undo. The asker keeps its record, and writes
    /// nothing.
    Overruled(Holder),
}

impl ClaimResult {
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
pub(crate) enum Recipient {
    Nobody,
    /// Another owner, which has not written it yet.
    Offered(Holder),
    Accepted(Holder),
}

pub struct Claims {
    claims: Mutex<BTreeMap<ObjectKey, Claim>>,
    pub fields: FieldClaims,
    wake: Box<dyn Fn(&Holder) + Send + Sync>,
}

impl Claims {
    /// Gives each listed object to its holder. Those that have written an object come before those that only meant to.
    pub(crate) fn restore(inventories: &[Inventory], wake: impl Fn(&Holder) + Send + Sync + 'static) -> Self {
        let claims = Self { claims: Mutex::default(), fields: FieldClaims::restore(inventories), wake: Box::new(wake) };
        let mut listed: Vec<_> = inventories.iter().flat_map(Inventory::listed).collect();
        listed.retain(|(_, record)| record.ownership.is_objects());
        listed.sort_by_key(|(_, record)| (record.applied.is_none(), record.unconfirmed));
        for (holder, record) in listed {
            // A holder that does not get the claim learns that at its next reconcile.
            claims.take(&record.key, &holder, record.applied.map(|applied| applied.desired));
        }
        claims
    }

    /// Only a whole object has a single holder. Without `is_wanted`, the form is outdated and is not compared with
    /// others'.
    pub(crate) fn ask(
        &self,
        desired: &Desired,
        holder: &Holder,
        record: Option<&Record>,
        is_wanted: bool,
    ) -> ClaimResult {
        match desired.ownership {
            Ownership::Objects => match self.take(&desired.key, holder, is_wanted.then_some(desired.digest)) {
                held @ ClaimResult::Held(_) => {
                    self.fields.overruled_by(desired, holder).map_or(held, ClaimResult::Overruled)
                }
                other => other,
            },
            Ownership::Fields => match self.holder(&desired.key) {
                Some(other) if other.outranks(holder) => ClaimResult::Overruled(other),
                _ => ClaimResult::Held(None),
            },
            Ownership::Once if record.is_some_and(|record| record.applied.is_some()) => ClaimResult::Held(None),
            Ownership::Once => self.wait_once(&desired.key, holder),
        }
    }

    /// An object that another template holds is not the tenant's yet, and may be about to go.
    fn wait_once(&self, key: &ObjectKey, holder: &Holder) -> ClaimResult {
        let mut claims = self.claims.lock();
        let Some(claim) = claims.get_mut(key).filter(|claim| !holder.outranks(&claim.holder)) else {
            return ClaimResult::Held(None);
        };
        claim.waiting.remove(holder);
        let is_new = claim.waiting_once.insert(holder.clone());
        let other = claim.holder.clone();
        drop(claims);
        if is_new {
            (self.wake)(&other);
        }
        ClaimResult::Lost(other)
    }

    /// Whether a template that is as privileged as the holder would create the object once.
    pub(crate) fn is_wanted_once(&self, key: &ObjectKey, holder: &Holder) -> bool {
        let is_peer = |waiter: &Holder| waiter.is_privileged() == holder.is_privileged() && *waiter.subject != *key;
        self.claims.lock().get(key).is_some_and(|claim| claim.waiting_once.iter().any(is_peer))
    }

    /// The first to ask holds the object, except that the cluster displaces a tenant, and that an offer can be taken
    /// back. Any other asker is woken when its answer changes. Without `wanted`, the form that it last asked for
    /// counts.
    fn take(&self, key: &ObjectKey, holder: &Holder, wanted: Option<Digest>) -> ClaimResult {
        let mut claims = self.claims.lock();
        let Some(claim) = claims.get_mut(key) else {
            let (waiting, waiting_once) = Default::default();
            claims.insert(key.clone(), Claim { holder: holder.clone(), wanted, waiting, waiting_once, offer: None });
            return ClaimResult::Held(None);
        };
        claim.waiting_once.remove(holder);
        let (woken, result) = if claim.holder == *holder {
            (claim.assign(holder, wanted.or(claim.wanted)), ClaimResult::Held(claim.offer.as_deref().cloned()))
        } else if claim.offer_of(holder).is_none() && !holder.outranks(&claim.holder) {
            let wanted = wanted.or(claim.waiting.get(holder).copied().flatten());
            // The holder may only be waiting for someone to hand the object to.
            let is_new = claim.waiting.insert(holder.clone(), wanted).is_none();
            let woken = if is_new { vec![claim.holder.clone()] } else { Vec::new() };
            let is_shared = claim.satisfies(holder, wanted);
            (woken, if is_shared { ClaimResult::Shared } else { ClaimResult::Lost(claim.holder.clone()) })
        } else {
            claim.offer = None;
            ([vec![claim.holder.clone()], claim.assign(holder, wanted)].concat(), ClaimResult::Held(None))
        };
        drop(claims);
        self.wake_each(woken);
        result
    }

    /// Gives up the holder's claims on the object and on its fields.
    pub(crate) fn release(&self, key: &ObjectKey, holder: &Holder) {
        self.fields.leave(key, holder);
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
        self.wake_each(woken);
    }

    /// Whether [`Self::hand_over`] would find someone.
    pub(crate) fn has_recipient(&self, record: &Record, holder: &Holder) -> bool {
        self.claims.lock().get(&record.key).is_some_and(|claim| {
            if claim.holder == *holder {
                claim.best_waiter(record).is_some()
            } else {
                claim.offer_of(holder).is_none_or(|offer| !offer.is_declined)
            }
        })
    }

    /// Passes the claim to one that waits for it.
    pub(crate) fn hand_over(&self, record: &Record, holder: &Holder, keeps_fields: bool) -> Recipient {
        let mut claims = self.claims.lock();
        let Some(claim) = claims.get_mut(&record.key) else { return Recipient::Nobody };
        if claim.holder != *holder {
            return match claim.offer_of(holder) {
                Some(offer) if offer.is_declined => Recipient::Nobody,
                Some(_) => Recipient::Offered(claim.holder.clone()),
                None => Recipient::Accepted(claim.holder.clone()),
            };
        }
        let Some(recipient) = claim.best_waiter(record).cloned() else { return Recipient::Nobody };
        let woken = claim.assign(&recipient, claim.waiting[&recipient]);
        let has_same_owner = recipient.owner == holder.owner;
        if let Some(uid) = record.uid.clone().filter(|_| !has_same_owner) {
            claim.offer = Some(Box::new(Offer { from: holder.clone(), uid, keeps_fields, is_declined: false }));
        }
        drop(claims);
        self.wake_each(woken);
        (self.wake)(&recipient);
        if has_same_owner { Recipient::Accepted(recipient) } else { Recipient::Offered(recipient) }
    }

    /// The recipient has written the object, or never can. In the second case the earlier owner prunes the object.
    pub(crate) fn answer_offer(&self, key: &ObjectKey, is_accepted: bool) {
        let mut claims = self.claims.lock();
        let Some(claim) = claims.get_mut(key) else { return };
        let Some(offer) = &mut claim.offer else { return };
        let from = offer.from.clone();
        if is_accepted {
            claim.offer = None;
        } else {
            offer.is_declined = true;
        }
        drop(claims);
        (self.wake)(&from);
    }

    /// Who generates an object, if anyone does.
    pub fn holder(&self, key: &ObjectKey) -> Option<Holder> {
        self.claims.lock().get(key).map(|claim| claim.holder.clone())
    }

    /// Whether the holder's subject was generated by its own template, directly or through other templates. Rendering
    /// for it would make new subjects without end.
    pub fn descends_from_itself(&self, holder: &Holder) -> bool {
        let parent = |child: &Holder| self.holder(&child.subject).filter(|parent| parent.subject != child.subject);
        let ancestors = std::iter::successors(parent(holder), parent);
        ancestors.take(LONGEST_ANCESTRY).any(|ancestor| ancestor.owner == holder.owner)
    }

    pub(crate) fn wake_each(&self, holders: impl IntoIterator<Item = Holder>) {
        for holder in holders {
            (self.wake)(&holder);
        }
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
        self.wake_each(holders);
    }
}
