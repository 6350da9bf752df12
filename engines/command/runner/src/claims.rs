//! Checks the keys of an object against those of the other objects and the fixtures.

use witgate_semantics::{
    claims::{self, Claim, FileIndex},
    request::Request,
};

use crate::{Result, bindings, invocation::Invocation};

pub(crate) fn of_files(invocation: &Invocation) -> Result<FileIndex> {
    let Invocation { description, files, .. } = invocation;
    if description.kinds.is_empty() || description.kinds.iter().any(|listed| listed.kind == "*") {
        return Err("a policy that claims keys must name its kinds; build a source with --kind".to_owned());
    }
    let mut index = FileIndex::default();
    for found in FileIndex::objects(files, None, |group, kind| invocation.is_for(group, kind))? {
        for object in found.iter() {
            // As in a cluster, an object that the policy fails on holds no key.
            index.put(files, object, of_object(invocation, object).unwrap_or_default());
        }
    }
    Ok(index)
}

/// A message for each clash. `patched` replaces the request's object. An error ends a sentence that begins with the
/// policy.
pub(crate) fn clashes(invocation: &Invocation, request: &Request, patched: Option<String>) -> Result<Vec<String>> {
    let Some(index) = invocation.claims.as_ref().filter(|_| claims::may_claim(request)) else { return Ok(Vec::new()) };
    let mut request = request.clone();
    if let Some(object) = patched {
        request.object = Request::of_object(&object).map_err(|error| format!("failed: {error}"))?.object;
    }
    let objects = claims::objects_of(&request, request.namespace());
    let mut results = objects.iter().map(|object| of_object(invocation, object));
    let claimed = results.next().transpose()?.unwrap_or_default();
    let added = claims::added(claimed, &results.next().and_then(Result::ok).unwrap_or_default());
    Ok(index.messages(&invocation.files, &request, &added))
}

fn of_object(invocation: &Invocation, object: &str) -> Result<Vec<Claim>> {
    let claimed = bindings::claims(object, &invocation.parameters).map_err(|message| format!("failed: {message}"))?;
    let claim = |bindings::Claim { key, parent, shared_by, noun }| Claim { key, parent, shared_by, noun };
    claims::check(claimed.into_iter().map(claim).collect(), &invocation.limits).map_err(|error| error.to_string())
}
