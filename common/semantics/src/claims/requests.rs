//! Which keys a request asks for, and how they clash among files.

use std::{borrow::Cow, collections::HashMap};

use super::{Claim, ClaimIndex, Claimant};
use crate::{
    Files, Found, Lookup,
    files::with_namespace,
    request::{Object, Request},
};

/// The subresources whose requests carry the whole object.
const WHOLE: [&str; 4] = ["", "status", "ephemeralcontainers", "resize"];

/// Whether a request can give its object new keys.
pub fn may_claim(request: &Request) -> bool {
    request.writes() && WHOLE.contains(&&*request.envelope.sub_resource)
}

/// The request's new object and then its old one, as JSON. As stored objects do, they name their `namespace`.
pub fn objects_of<'a>(request: &'a Request, namespace: Option<&str>) -> Vec<Cow<'a, str>> {
    let placed = |object: &'a Object| {
        let namespace = namespace.filter(|_| object.namespace.is_empty());
        let placed =
            namespace.and_then(|name| Some(with_namespace(serde_json::from_str(&object.json).ok()?, name).to_string()));
        placed.map_or(Cow::Borrowed(&*object.json), Cow::Owned)
    };
    request.objects().map(placed).collect()
}

/// An object keeps the keys that it has, so that one of a pair that clashes can still be edited. Both lists come from
/// [`check`](super::check).
pub fn added(mut claims: Vec<Claim>, of_old_object: &[Claim]) -> Vec<Claim> {
    claims.retain(|claim| of_old_object.binary_search(claim).is_err());
    claims
}

/// The claims of one policy for the objects of a set of files.
#[derive(Debug, Default)]
pub struct FileIndex {
    claims: ClaimIndex,
    /// For the objects that have only a `generateName`: by that and a key, the name that the first holder is given here.
    unnamed: HashMap<(Claimant, String), String>,
    unnamed_count: usize,
}

impl FileIndex {
    /// The objects of each kind that `is_for` accepts, in one namespace or in all.
    pub fn objects(
        files: &Files,
        namespace: Option<&str>,
        is_for: impl Fn(&str, &str) -> bool,
    ) -> Result<Vec<Found>, String> {
        let kinds = files.kinds().filter(|(group, kind)| is_for(group, kind));
        // Files take one version of a kind for another.
        kinds.map(|(group, kind)| files.find(&Lookup::new(&format!("{group}/"), kind, namespace, None))).collect()
    }

    /// Notes the claims of one of those objects.
    pub fn put(&mut self, files: &Files, object: &str, claims: Vec<Claim>) {
        let Ok(request) = Request::of_object(object) else { return };
        let mut holder = claimant_of(files, &request);
        if holder.name.is_empty() {
            self.unnamed_count += 1;
            holder.name = generate_name_of(&request).to_owned();
            let name = format!("{}#{}", holder.name, self.unnamed_count);
            for claim in &claims {
                self.unnamed.entry((holder.clone(), claim.key.clone())).or_insert_with(|| name.clone());
            }
            holder.name = name;
        }
        self.claims.put(&holder, claims);
    }

    /// A message for each clash of the request's `claims` with those of another object.
    pub fn messages(&self, files: &Files, request: &Request, claims: &[Claim]) -> Vec<String> {
        let mut claimant = claimant_of(files, request);
        // Objects with one `generateName` cannot be told apart, so the first that holds a key is taken for this one.
        if self.claims.held_by(&claimant).is_empty() {
            let unnamed = Claimant { name: generate_name_of(request).to_owned(), ..claimant.clone() };
            if let Some(name) = claims.iter().find_map(|claim| self.unnamed.get(&(unnamed.clone(), claim.key.clone())))
                && (claimant.name.is_empty() || !unnamed.name.is_empty())
            {
                claimant.name.clone_from(name);
            }
        }
        let mut messages: Vec<_> =
            self.claims.clashes(&claimant, claims).iter().map(|clash| clash.message(&claimant, claims)).collect();
        messages.dedup();
        messages
    }
}

fn generate_name_of(request: &Request) -> &str {
    request.objects().next().map_or("", |object| &object.generate_name)
}

/// The request's object, in the namespace that the files have it in.
fn claimant_of(files: &Files, request: &Request) -> Claimant {
    let Some(Object { group, kind, name, .. }) = request.objects().next() else {
        return Claimant::default();
    };
    let is_namespaced = files.namespaced(&format!("{group}/"), kind);
    let namespace = if is_namespaced { request.namespace().unwrap_or("default") } else { "" };
    let name = if request.envelope.name.is_empty() { name } else { &request.envelope.name };
    Claimant { namespace: namespace.to_owned(), name: name.clone(), kind: kind.clone(), group: group.clone() }
}
