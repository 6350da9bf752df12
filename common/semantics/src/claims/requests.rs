//! Which keys a request asks for, and how they clash among files.

use std::borrow::Cow;

use super::{Claim, ClaimIndex, Claimant};
use crate::{
    Files, Found, Lookup,
    files::with_namespace,
    request::{Object, Request},
};

/// Whether a request can give its object new keys.
pub fn may_claim(request: &Request) -> bool {
    request.writes() && request.envelope.sub_resource.is_empty()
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
pub struct FileIndex(ClaimIndex);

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
        if let Ok(request) = Request::of_object(object) {
            self.0.put(&claimant_of(files, &request), claims);
        }
    }

    /// A message for each clash of the request's `claims` with those of another object.
    pub fn messages(&self, files: &Files, request: &Request, claims: &[Claim]) -> Vec<String> {
        let mut claimant = claimant_of(files, request);
        // The API server names an object that has only a `generateName` in its file.
        if let Some(object) = request.objects().next().filter(|object| !object.generate_name.is_empty())
            && self.0.held_by(&claimant).is_empty()
        {
            claimant.name.clone_from(&object.generate_name);
        }
        let mut messages: Vec<_> =
            self.0.clashes(&claimant, claims).iter().map(|clash| clash.message(&claimant, claims)).collect();
        messages.dedup();
        messages
    }
}

/// The request's object, in the namespace that the files have it in.
fn claimant_of(files: &Files, request: &Request) -> Claimant {
    let Some(Object { group, kind, name, generate_name, .. }) = request.objects().next() else {
        return Claimant::default();
    };
    let is_namespaced = files.namespaced(&format!("{group}/"), kind);
    let namespace = if is_namespaced { request.namespace().unwrap_or("default") } else { "" };
    let name = [&request.envelope.name, name].into_iter().find(|name| !name.is_empty()).unwrap_or(generate_name);
    Claimant { namespace: namespace.to_owned(), name: name.clone(), kind: kind.clone(), group: group.clone() }
}
