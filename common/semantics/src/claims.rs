//! The keys that a policy claims for an object, and the rule that says when two claims clash.

mod requests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub use requests::{FileIndex, added, may_claim, objects_of};
use witgate_limits::{Breach, Limit, Limits};

use crate::names::quoted;

const LONGEST_KEY: usize = 512;
const LONGEST_NOUN: usize = 64;

/// As in the guest contract.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Claim {
    pub key: String,
    /// A wider key that covers this one, as a wildcard covers a host.
    pub parent: Option<String>,
    /// Claims with the same value here never clash with each other.
    pub shared_by: Option<String>,
    /// What messages call the key.
    pub noun: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Breach(#[from] Breach),
    #[error("made an invalid claim: {0}")]
    Invalid(String),
}

/// What a guest claimed for one object, in order and without repeats.
pub fn check(mut claims: Vec<Claim>, limits: &Limits) -> Result<Vec<Claim>, Error> {
    claims.sort_unstable();
    claims.dedup();
    if claims.len() > limits.claims {
        return Err(limits.breach(Limit::Claims).into());
    }
    for Claim { key, parent, shared_by, noun } in &claims {
        let fields = [
            ("key", Some(key), LONGEST_KEY),
            ("parent", parent.as_ref(), LONGEST_KEY),
            ("sharedBy", shared_by.as_ref(), LONGEST_KEY),
            ("noun", noun.as_ref(), LONGEST_NOUN),
        ];
        for (field, text, longest) in fields {
            if let Some(text) = text.filter(|text| !(1..=longest).contains(&text.len())) {
                return Err(Error::Invalid(format!("its {field} {} must have 1 to {longest} bytes", quoted(text))));
            }
        }
    }
    Ok(claims)
}

/// The object that claims are for. The namespace of a cluster-scoped one is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Claimant {
    pub namespace: String,
    pub name: String,
    pub kind: String,
    pub group: String,
}

/// Another object's claim that stands in the way of one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Clash {
    /// The position of the claim that was asked for.
    pub claim: usize,
    pub holder: Arc<Claimant>,
    /// The key that the holder has. None while it has only reserved it.
    pub key: Option<Arc<str>>,
}

impl Clash {
    /// Of a holder in another namespace it tells only the kind, since the reader may have no right to know more.
    pub fn message(&self, claimant: &Claimant, claims: &[Claim]) -> String {
        let (asked, Claimant { namespace, name, kind, .. }) = (&claims[self.claim], &*self.holder);
        let start = format!("the {} {} clashes with", asked.noun.as_deref().unwrap_or("key"), asked.key);
        let article = if kind.starts_with(['A', 'E', 'I', 'O']) { "an" } else { "a" };
        let unstored = ", which is not stored yet; if its request fails, try again in a minute";
        match (&self.key, *namespace == claimant.namespace) {
            (Some(key), true) => format!("{start} {key} of the {kind} {name}"),
            (Some(_), false) => format!("{start} {article} {kind} in another namespace"),
            (None, true) => format!("{start} a request for the {kind} {name}{unstored}"),
            (None, false) => format!("{start} {article} {kind} in another namespace{unstored}"),
        }
    }
}

/// One claim, filed under its key or under its parent.
#[derive(Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Filed {
    under: Arc<str>,
    is_parent: bool,
    holder: Arc<Claimant>,
    shared_by: Option<Arc<str>>,
    key: Arc<str>,
}

/// The claims of one policy, by key.
#[derive(Debug, Default)]
pub struct ClaimIndex {
    filed: BTreeSet<Filed>,
    held: BTreeMap<Arc<Claimant>, Vec<Claim>>,
    by_namespace: BTreeMap<String, usize>,
}

impl ClaimIndex {
    /// Replaces what `holder` claims.
    pub fn put(&mut self, holder: &Claimant, claims: Vec<Claim>) {
        let count = self.by_namespace.entry(holder.namespace.clone()).or_default();
        if let Some((holder, old)) = self.held.remove_entry(holder) {
            *count -= old.len();
            for filed in filed(&holder, &old) {
                self.filed.remove(&filed);
            }
        }
        *count += claims.len();
        if *count == 0 {
            self.by_namespace.remove(&holder.namespace);
        }
        if !claims.is_empty() {
            let holder = Arc::new(holder.clone());
            self.filed.extend(filed(&holder, &claims));
            self.held.insert(holder, claims);
        }
    }

    pub fn held_by(&self, holder: &Claimant) -> &[Claim] {
        self.held.get(holder).map_or(&[], Vec::as_slice)
    }

    /// How many keys the objects of a namespace hold.
    pub fn count_in(&self, namespace: &str) -> usize {
        self.by_namespace.get(namespace).copied().unwrap_or_default()
    }

    /// For each claim, the first clash in the claimant's namespace and the first outside it.
    pub fn clashes(&self, claimant: &Claimant, claims: &[Claim]) -> Vec<Clash> {
        let mut clashes = Vec::new();
        for (position, claim) in claims.iter().enumerate() {
            let is_rival = |other: &&Filed| {
                *other.holder != *claimant
                    && (claim.shared_by.is_none() || other.shared_by.as_deref() != claim.shared_by.as_deref())
            };
            let home = claimant.namespace.as_str();
            let places = || {
                let of_parent = claim.parent.as_deref().map(|parent| (parent, false));
                [(claim.key.as_str(), false), (claim.key.as_str(), true)].into_iter().chain(of_parent)
            };
            let is_at_home = |other: &&Filed| other.holder.namespace == home;
            let at_home = places().flat_map(|place| self.filed_from(place, home).take_while(is_at_home)).find(is_rival);
            let mut elsewhere =
                places().flat_map(|place| self.filed_from(place, "")).filter(|other| !is_at_home(other));
            for other in at_home.into_iter().chain(elsewhere.find(is_rival)) {
                clashes.push(Clash { claim: position, holder: other.holder.clone(), key: Some(other.key.clone()) });
            }
        }
        clashes
    }

    /// What is filed in one place, from the holders in `namespace` on.
    fn filed_from<'a>(&'a self, place: (&'a str, bool), namespace: &str) -> impl Iterator<Item = &'a Filed> + use<'a> {
        let holder = Arc::new(Claimant { namespace: namespace.to_owned(), ..Claimant::default() });
        let first = Filed { under: place.0.into(), is_parent: place.1, holder, ..Filed::default() };
        self.filed.range(first..).take_while(move |filed| (&*filed.under, filed.is_parent) == place)
    }
}

fn filed(holder: &Arc<Claimant>, claims: &[Claim]) -> Vec<Filed> {
    let mut all = Vec::new();
    for claim in claims {
        let key = Arc::<str>::from(claim.key.as_str());
        let shared_by = claim.shared_by.as_deref().map(Arc::from);
        if let Some(parent) = &claim.parent {
            let (holder, shared_by, key) = (holder.clone(), shared_by.clone(), key.clone());
            all.push(Filed { under: parent.as_str().into(), is_parent: true, holder, shared_by, key });
        }
        all.push(Filed { under: key.clone(), is_parent: false, holder: holder.clone(), shared_by, key });
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ingress(namespace: &str, name: &str) -> Claimant {
        Claimant { namespace: namespace.into(), name: name.into(), kind: "Ingress".into(), group: String::new() }
    }

    fn claim(key: &str, parent: Option<&str>, shared_by: Option<&str>) -> Claim {
        Claim { key: key.into(), parent: parent.map(Into::into), shared_by: shared_by.map(Into::into), noun: None }
    }

    fn messages(index: &ClaimIndex, claimant: &Claimant, claim: Claim) -> Vec<String> {
        let claims = [claim];
        index.clashes(claimant, &claims).iter().map(|clash| clash.message(claimant, &claims)).collect()
    }

    #[test]
    fn a_key_clashes_with_itself_its_parent_and_its_children_but_not_with_its_siblings() {
        let mut index = ClaimIndex::default();
        index.put(&ingress("a", "shop"), vec![claim("shop.x", Some("*.x"), None)]);
        index.put(&ingress("b", "blog"), vec![claim("blog.x", Some("*.x"), None), claim("*.y", None, None)]);
        let web = ingress("a", "web");
        assert!(messages(&index, &web, claim("web.x", Some("*.x"), None)).is_empty());
        assert!(messages(&index, &ingress("a", "shop"), claim("shop.x", Some("*.x"), None)).is_empty());
        assert_eq!(
            messages(&index, &web, claim("web.y", Some("*.y"), None)),
            ["the key web.y clashes with an Ingress in another namespace"]
        );
        assert_eq!(
            messages(&index, &web, claim("*.x", None, None)),
            [
                "the key *.x clashes with shop.x of the Ingress shop",
                "the key *.x clashes with an Ingress in another namespace"
            ]
        );
    }

    #[test]
    fn only_claims_that_both_name_the_same_sharer_share_a_key_and_a_claim_ends_when_it_is_replaced() {
        let (mut index, shop, web) = (ClaimIndex::default(), ingress("a", "shop"), ingress("a", "web"));
        index.put(&shop, vec![claim("x", None, Some("a")), claim("y", None, None)]);
        let count = |index: &ClaimIndex, key, shared_by| messages(index, &web, claim(key, None, shared_by)).len();
        let asked = [("x", Some("a")), ("x", Some("b")), ("x", None), ("y", Some("a"))];
        assert_eq!(asked.map(|(key, shared_by)| count(&index, key, shared_by)), [0, 1, 1, 1]);
        index.put(&shop, vec![claim("z", None, None)]);
        assert_eq!((count(&index, "y", None), index.count_in("a")), (0, 1));
        index.put(&shop, Vec::new());
        assert!(index.filed.is_empty() && index.held.is_empty() && index.by_namespace.is_empty());
    }

    #[test]
    fn an_empty_key_a_long_one_and_too_many_are_refused() {
        let limits = Limits::default();
        assert_eq!(check(vec![claim("a", None, None); 2000], &limits).unwrap().len(), 1);
        for key in [String::new(), "a".repeat(513)] {
            assert!(check(vec![claim(&key, None, None)], &limits).unwrap_err().to_string().contains("1 to 512 bytes"));
        }
        let many = (0..=limits.claims).map(|number| claim(&number.to_string(), None, None)).collect();
        assert_eq!(check(many, &limits), Err(limits.breach(Limit::Claims).into()));
    }
}
