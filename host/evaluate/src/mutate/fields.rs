//! An object's top-level fields as text, so that a patch costs a parse of only those that it names.

use std::collections::{BTreeMap, BTreeSet};

use json_patch::{Patch, jsonptr::PointerBuf};
use serde::Deserialize;
use serde_json::{
    Result, Value,
    value::{RawValue, to_raw_value},
};

/// Every patch is checked for changes to these.
const IDENTITY: [&str; 3] = ["apiVersion", "kind", "metadata"];

pub(super) struct TopLevelFields<'a>(BTreeMap<String, &'a RawValue>);

#[derive(Deserialize)]
struct Operation {
    path: PointerBuf,
    from: Option<PointerBuf>,
}

impl<'a> TopLevelFields<'a> {
    pub(super) fn of(object: &'a str) -> Result<Self> {
        serde_json::from_str(object).map(Self)
    }

    /// Moves out all that the JSON of `patch` may read or write, which is everything if that is in doubt.
    pub(super) fn take_for(&mut self, patch: &str) -> Result<String> {
        let named = named_by(patch);
        let is_named =
            |name: &String| IDENTITY.contains(&&**name) || named.as_ref().is_none_or(|all| all.contains(name));
        serde_json::to_string(&BTreeMap::from_iter(self.0.extract_if(.., |name, _| is_named(name))))
    }

    /// The object's JSON, once what was taken has become `part`.
    pub(super) fn join(self, part: &Value) -> Result<String> {
        let part = to_raw_value(part)?;
        let mut fields = TopLevelFields::of(part.get())?.0;
        fields.extend(self.0);
        serde_json::to_string(&fields)
    }

    /// The patch from this object to `changed` with `further` applied. It parses only the fields in which the two differ.
    pub(super) fn diff(mut self, mut changed: Self, further: Patch) -> Result<Patch> {
        self.0.retain(|name, text| {
            let is_same = changed.0.get(name).is_some_and(|new| new.get() == text.get());
            !(is_same && changed.0.remove(name).is_some())
        });
        let differs = |name: &str| self.0.contains_key(name) || changed.0.contains_key(name);
        let (within, beside): (Vec<_>, Vec<_>) =
            further.0.into_iter().partition(|one| one.path().first().is_some_and(|name| differs(&name.decoded())));
        let mut after = changed.parse()?;
        json_patch::patch_unsafe(&mut after, &within).map_err(serde::de::Error::custom)?;
        Ok(Patch([json_patch::diff(&self.parse()?, &after).0, beside].concat()))
    }

    fn parse(self) -> Result<Value> {
        self.0.into_iter().map(|(name, text)| Ok((name, serde_json::from_str::<Value>(text.get())?))).collect()
    }
}

/// None if the patch is malformed, or names the whole object.
fn named_by(patch: &str) -> Option<BTreeSet<String>> {
    let operations: Vec<Operation> = serde_json::from_str(patch).ok()?;
    let pointers = operations.iter().flat_map(|Operation { path, from }| [path].into_iter().chain(from));
    pointers.map(|pointer| Some(pointer.first()?.decoded().into_owned())).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn patched(mut object: Value, patch: &Patch) -> Value {
        json_patch::patch(&mut object, patch).unwrap();
        object
    }

    #[test]
    fn patching_the_named_fields_gives_the_object_and_the_patch_of_patching_the_whole() {
        let whole = json!({"kind": "Odd", "metadata": {"name": "a"}, "spec": {"b": [1]}, "a/b~": 2, "status": {}});
        let further: Patch = serde_json::from_value(json!([{"op": "add", "path": "/status/c", "value": 3}])).unwrap();
        for (operation, left) in [
            (json!({"op": "add", "path": "/metadata/labels", "value": {}}), 3),
            (json!({"op": "add", "path": "/status/d", "value": 4}), 2),
            (json!({"op": "add", "path": "/new", "value": 1}), 3),
            (json!({"op": "remove", "path": "/a~1b~0"}), 2),
            (json!({"op": "move", "from": "/spec/b", "path": "/a~1b~0"}), 1),
            (json!({"op": "copy", "from": "", "path": "/spec/all"}), 0),
            (json!({"op": "replace", "path": "", "value": {"status": {}}}), 0),
        ] {
            let (text, patch) = (whole.to_string(), json!([operation]).to_string());
            let (mut fields, parsed) = (TopLevelFields::of(&text).unwrap(), serde_json::from_str(&patch).unwrap());
            let part = fields.take_for(&patch).unwrap().parse().unwrap();
            assert_eq!(fields.0.len(), left, "{patch}");
            let (joined, expected) = (fields.join(&patched(part, &parsed)).unwrap(), patched(whole.clone(), &parsed));
            assert_eq!(joined.parse::<Value>().unwrap(), expected);
            let diff =
                TopLevelFields::of(&text).unwrap().diff(TopLevelFields::of(&joined).unwrap(), further.clone()).unwrap();
            assert_eq!(patched(whole.clone(), &diff), patched(expected, &further));
        }
    }
}
