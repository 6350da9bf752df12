//! `witgate.get` and `witgate.list`: reads of the cluster, which the host answers between rounds.

use std::collections::{BTreeMap, BTreeSet};

use super::{Builtin, Context, impure};
use crate::value::Value;

pub(super) const BUILTINS: &[Builtin] = &[
    impure("witgate.get", 1, |cx, &[query, ..]| look_up(cx, "witgate.get", query, "name")?.get(Value::index(0))),
    impure("witgate.list", 1, |cx, &[query, ..]| look_up(cx, "witgate.list", query, "labelSelector")),
];

/// A read of the cluster: one object with `name`, otherwise a list.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Query {
    pub api_version: String,
    pub kind: String,
    pub namespace: Option<String>,
    pub name: Option<String>,
    pub label_selector: Option<String>,
}

#[derive(Default)]
pub(crate) struct Lookups {
    /// Each answer is an array.
    pub(crate) answered: BTreeMap<Query, Value>,
    pub(crate) needed: BTreeSet<Query>,
}

fn look_up(cx: &mut Context, function: &str, argument: Value, own_key: &str) -> Option<Value> {
    let query = match read_query(argument, own_key) {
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

fn read_query(argument: Value, own_key: &str) -> Result<Query, String> {
    let keys = ["apiVersion", "kind", "namespace", own_key];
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
        name: (own_key == "name").then(|| required("name")).transpose()?,
        label_selector: optional("labelSelector"),
    })
}
