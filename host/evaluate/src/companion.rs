//! Whether a subject has the companion that its template asks for.

use kube::core::{Selector, SelectorExt};
use serde_json::Value;
use witgate_api::model::{Companion, Principal};
use witgate_semantics::string_map;

use crate::{Failure, Lookup, World};

/// Goes by lookups, so a controller renders again when a companion changes. They are added to `asked`.
pub(crate) async fn exists(
    (companion, selector): (&Companion, Option<&Selector>),
    subject: &Value,
    (world, principal): (&dyn World, &Principal),
    asked: &mut Vec<Lookup>,
) -> Result<bool, Failure> {
    let listed = subject[companion.listed_in].as_array().into_iter().flatten().filter_map(Value::as_str);
    let mut names: Vec<_> = listed.map(|name| Some(name.to_owned())).collect();
    if names.is_empty() {
        names.push(None);
    }
    // A file may give neither of them a UID.
    let identity = if subject["metadata"]["uid"].is_string() { "uid" } else { "name" };
    let fits = |candidate: Value| {
        candidate[companion.reference][identity] == subject["metadata"][identity]
            && companion.equals.iter().all(|(field, value)| candidate[*field] == **value)
            && selector.is_none_or(|selector| selector.matches(&string_map(&candidate[companion.selected_field])))
    };
    for name in names {
        let (api_version, kind) = (companion.api_version.to_owned(), companion.kind.to_owned());
        let lookup = Lookup { api_version, kind, namespace: None, name, label_selector: None };
        asked.push(lookup.clone());
        let found = world.lookup(principal, &lookup).await;
        let found = found.map_err(|cause| Failure::Lookup { lookup: Box::new(lookup), cause })?;
        if found.iter().filter_map(|json| json.parse().ok()).any(&fits) {
            return Ok(true);
        }
    }
    Ok(false)
}
