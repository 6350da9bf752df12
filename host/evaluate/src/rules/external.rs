//! Has providers fill in the values of mutators with `externalData`, once the others change nothing more.

use std::collections::BTreeSet;

use serde_json::Value;
use witgate_api::model::{Edit, External, OnFailure};

use super::edit;
use crate::{Failure, LoadedPolicy, Lookup, ProviderAnswer, validate::Evaluation};

/// One request asks about all the places that the location leads to.
pub(super) async fn apply(
    Evaluation { evaluator, review, options, world, .. }: Evaluation<'_>,
    policy: &LoadedPolicy,
    edit: &Edit,
    external: &External,
    object: &mut Value,
) -> Result<(), Failure> {
    let key_of = |value: &Value| match value.as_str() {
        _ if external.of_user => Ok(review.root().user().to_owned()),
        Some(text) => Ok(text.to_owned()),
        None => Err(Failure::Rule("needs a string at its location, to ask its provider about".to_owned())),
    };
    let mut keys = BTreeSet::new();
    edit::walk(edit, &edit.change, &mut object.clone(), &mut |value| {
        keys.insert(key_of(value)?);
        Ok(None)
    })?;
    if keys.is_empty() {
        return Ok(());
    }
    let lookup = Lookup::of_provider(&external.provider, Vec::from_iter(keys));
    let asking = world.lookup(&policy.guest.principal, &lookup);
    let answer = match tokio::time::timeout_at(options.deadline.into(), asking).await {
        Ok(Ok(objects)) => ProviderAnswer::from_objects(&objects).ok_or_else(|| "there is no answer".to_owned()),
        Ok(Err(cause)) => Err(cause.to_string()),
        Err(_) => Err(evaluator.out_of_time().to_string()),
    };
    edit::walk(edit, &edit.change, object, &mut |value| {
        let key = key_of(value)?;
        let answered = answer.as_ref().map_err(String::as_str).and_then(|answer| value_of(answer, &key));
        match (answered, &external.on_failure) {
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
    if let Some((_, error)) = answer.errors.iter().find(|(asked, _)| asked == key) {
        return Err(error);
    }
    if !answer.idempotent {
        return Err("its response is not marked idempotent");
    }
    answer.responses.iter().find(|(asked, _)| asked == key).map(|(_, value)| value).ok_or("its response lacks a key")
}
