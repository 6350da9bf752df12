//! The builtins under `witgate`, and `external_data`: reads that the host answers between rounds.

use std::collections::{BTreeMap, BTreeSet};

use witgate_engine_kit::ImageQuery;

use super::{Builtin, Context, impure};
use crate::{
    Query,
    value::{Value, text::to_json},
};

pub(super) const BUILTINS: &[Builtin] = &[
    impure("witgate.get", 1, |cx, &[query, ..]| {
        look_up(cx, "witgate.get", read_query(query, "name"))?.get(Value::index(0))
    }),
    impure("witgate.list", 1, |cx, &[query, ..]| look_up(cx, "witgate.list", read_query(query, "labelSelector"))),
    impure("witgate.image", 1, |cx, &[image, ..]| {
        look_up(cx, "witgate.image", Ok(ImageQuery::Image.with(to_json(image))))?.get(Value::index(0))
    }),
    impure("witgate.signatures", 1, |cx, &[image, ..]| {
        look_up(cx, "witgate.signatures", Ok(ImageQuery::Signatures.with(to_json(image))))?.get(Value::index(0))
    }),
    impure("external_data", 1, |cx, &[request, ..]| {
        look_up(cx, "external_data", provider_query(request))?.get(Value::index(0))
    }),
];

pub(crate) fn reads_cluster(builtin: &str) -> bool {
    matches!(builtin, "witgate.get" | "witgate.list")
}

/// Whether the host must answer it.
pub(crate) fn is_lookup(builtin: &str) -> bool {
    BUILTINS.iter().any(|lookup| lookup.name == builtin)
}

#[derive(Default)]
pub(crate) struct Lookups {
    /// Each answer is an array.
    pub(crate) answered: BTreeMap<Query, Value>,
    pub(crate) needed: BTreeSet<Query>,
}

fn look_up(cx: &mut Context, function: &str, query: Result<Query, String>) -> Option<Value> {
    let query = match query {
        Ok(query) => query,
        Err(cause) => return cx.fail(None, format!("{function}: {cause}")),
    };
    let answer = cx.lookups.answered.get(&query).copied();
    if answer.is_none() {
        cx.faults.count += 1;
        cx.lookups.needed.insert(query);
    }
    answer
}

fn read_query(argument: Value, extra_key: &str) -> Result<Query, String> {
    let keys = ["apiVersion", "kind", "namespace", extra_key];
    let entries = argument.as_object().ok_or_else(|| format!("takes an object, got {}", argument.type_name()))?;
    for [key, value] in entries {
        if !key.as_str().is_some_and(|key| keys.contains(&key)) {
            return Err(format!("unknown key {key}; the keys are {}", keys.join(", ")));
        }
        if value.as_str().is_none() {
            return Err(format!("{key} must be a string, got {}", value.type_name()));
        }
    }
    let optional = |key| argument.field(key).and_then(Value::as_str).map(str::to_owned);
    let required =
        |key| optional(key).filter(|text| !text.is_empty()).ok_or_else(|| format!("\"{key}\" is missing or empty"));
    Ok(Query {
        api_version: required("apiVersion")?,
        kind: required("kind")?,
        namespace: optional("namespace"),
        name: (extra_key == "name").then(|| required("name")).transpose()?,
        label_selector: optional("labelSelector"),
    })
}

/// The host knows a query of this kind as a call to a provider, with the keys in place of a selector.
fn provider_query(request: Value) -> Result<Query, String> {
    let provider = request.field("provider").and_then(Value::as_str).ok_or("\"provider\" must be a string")?;
    let are_strings = |keys: &Value| keys.as_items().is_some_and(|keys| keys.iter().all(|key| key.as_str().is_some()));
    let keys = request.field("keys").copied().filter(are_strings).ok_or("\"keys\" must be an array of strings")?;
    Ok(Query {
        api_version: "externaldata.gatekeeper.sh/v1beta1".to_owned(),
        kind: "ProviderRequest".to_owned(),
        namespace: None,
        name: Some(provider.to_owned()),
        label_selector: Some(to_json(keys)),
    })
}
