//! The keys that a policy claims, from its expressions' values.

use cel::common::{
    types::{CelList, CelMap, CelMapKey, CelNull, CelString},
    value::Val,
};
use witgate_engine_kit::{Claim, ClaimField};

use crate::{
    fault::Fault,
    interpret::Interpreter,
    policy::{ClaimRule, Policy},
    request::Request,
};

pub(crate) const EXPECTED: &str = "must evaluate to a string, a map or a list of those";

/// `failurePolicy` excuses no error here, since an object that claimed nothing would keep a key that others can take.
pub(crate) fn claims(policy: &Policy, input: &Request) -> Result<Vec<Claim>, String> {
    let interpreter = Interpreter::new(policy, input);
    let mut all = Vec::new();
    for ClaimRule { expression, noun } in &policy.claims {
        let failed = |cause: &str| format!("expression '{}' resulted in error: {cause}", expression.text);
        let value = interpreter.value(&expression.tree, None).map_err(|Fault(cause)| failed(&cause))?;
        let items = match value.downcast_ref::<CelList>() {
            Some(list) => list.inner().iter().map(|item| &**item).collect(),
            None => vec![&*value],
        };
        for item in items {
            let claim = claim(item).map_err(|cause| failed(&cause))?;
            all.push(Claim { noun: claim.noun.or_else(|| noun.clone()), ..claim });
        }
    }
    Ok(all)
}

fn claim(item: &(dyn Val + 'static)) -> Result<Claim, String> {
    if let Some(key) = item.downcast_ref::<CelString>() {
        return Ok(Claim::of_key(key));
    }
    let map =
        item.downcast_ref::<CelMap>().ok_or_else(|| format!("it {EXPECTED} but got {}", item.get_type().name()))?;
    let fields = map.inner().iter().map(|(name, value)| {
        let name = if let CelMapKey::String(name) = name { name.inner() } else { "that is not a string" };
        match value.downcast_ref::<CelString>() {
            Some(text) => (name, ClaimField::Text(text)),
            None if value.downcast_ref::<CelNull>().is_some() => (name, ClaimField::Null),
            None => (name, ClaimField::Other(value.get_type().name())),
        }
    });
    // A map has no order, and the same object must give the same error.
    let mut fields: Vec<_> = fields.collect();
    fields.sort_by_key(|(name, _)| *name);
    Claim::from_fields(fields)
}
