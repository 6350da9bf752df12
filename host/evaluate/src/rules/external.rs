//! Has providers fill in the values of mutators with `externalData`, once the others have settled.

use std::collections::BTreeSet;

use serde_json::Value;
use witgate_api::model::{Edit, External, OnFailure};
use witgate_limits::{Limit, Limits};

use super::edit;
use crate::{Failure, LoadedPolicy, Lookup, ProviderAnswer, validate::Hearing};

/// One request asks about all the places that the location leads to.
pub(super) async fn apply(
    Hearing { review, pass, world, .. }: Hearing<'_>,
    (policy, edit, external): (&LoadedPolicy, &Edit, &External),
    object: &mut Value,
    limits: &Limits,
) -> Result<(), Failure> {
    let key_of = |value: &Value| match value.as_str() {
        _ if external.of_user => Ok(review.root().user().to_owned()),
        Some(text) => Ok(text.to_owned()),
        None => Err(Failure::Rule("needs a string at its location, to ask its provider about".to_owned())),
    };
    let mut keys = BTreeSet::new();
    edit::exchange(edit, &mut object.clone(), |value| {
        keys.insert(key_of(value)?);
        Ok(None)
    })?;
    if keys.is_empty() {
        return Ok(());
    }
    let (lookup, principal) = (Lookup::of_provider(&external.provider, &Vec::from_iter(keys)), &policy.guest.principal);
    let answer = match tokio::time::timeout_at(pass.deadline.into(), world.lookup(principal, &lookup)).await {
        Ok(Ok(objects)) => ProviderAnswer::from_objects(&objects).ok_or_else(|| "there is no answer".to_owned()),
        Ok(Err(cause)) => Err(cause.to_string()),
        Err(_) => Err(limits.breach(Limit::RequestTime).to_string()),
    };
    edit::exchange(edit, object, |value| {
        let key = key_of(value)?;
        match (answer.as_ref().map_err(String::as_str).and_then(|answer| value_of(answer, &key)), &external.on_failure)
        {
            (Ok(new), _) => Ok(Some(new.clone())),
            (Err(_), OnFailure::Ignore) => Ok(None),
            (Err(_), OnFailure::Use(default)) => Ok(Some(default.as_str().into())),
            (Err(cause), OnFailure::Fail) => {
                Err(Failure::Rule(format!("got no value from the provider {}: {cause}", external.provider)))
            }
        }
    })
}

fn value_of<'a>(answer: &'a ProviderAnswer, key: &str) -> Result<&'a Value, &'a str> {
    if !answer.system_error.is_empty() {
        return Err(&answer.system_error);
    }
    if let Some((_, error)) = answer.errors.iter().find(|(own, _)| own == key) {
        return Err(error);
    }
    if !answer.idempotent {
        return Err("its response is not marked idempotent");
    }
    answer.responses.iter().find(|(own, _)| own == key).map(|(_, value)| value).ok_or("its response lacks a key")
}
