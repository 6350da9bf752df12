//! The parts of an object that declarative mutators can read or write. The rest need not be parsed, copied or compared.
//!
//! Lists keep all their items, so a patch between two such excerpts also fits the whole object.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, value::RawValue};
use witgate_api::model::{Child, Edit};

/// What matching reads, and what a mutator can take its value from.
const IDENTITY: [&[&str]; 7] = [
    &["apiVersion"],
    &["kind"],
    &["metadata", "name"],
    &["metadata", "generateName"],
    &["metadata", "namespace"],
    &["metadata", "labels"],
    &["metadata", "deletionTimestamp"],
];

/// Deeper parts are taken whole, since each level is another scan of the text.
const DEEPEST: usize = 6;

#[derive(Debug, Default)]
pub(crate) struct Footprint {
    is_whole: bool,
    fields: HashMap<String, Self>,
    items: Option<Box<Self>>,
}

impl Footprint {
    pub(crate) fn of<'a>(edits: impl IntoIterator<Item = &'a Edit>) -> Self {
        let mut root = Self::default();
        for path in IDENTITY {
            path.iter().fold(&mut root, |part, name| part.field(name)).is_whole = true;
        }
        for edit in edits {
            let end = edit.location.iter().take(DEEPEST).fold(&mut root, |part, step| match &step.to {
                Child::Field(name) => part.field(name),
                Child::Item { key, .. } => {
                    let item = part.items.get_or_insert_default();
                    item.field(key).is_whole = true;
                    item
                }
            });
            end.is_whole = true;
        }
        root
    }

    fn field(&mut self, name: &str) -> &mut Self {
        self.fields.entry(name.to_owned()).or_default()
    }

    /// Its parts of the value in `json`, which starts with no space.
    pub(super) fn excerpt(&self, json: &str) -> serde_json::Result<Value> {
        match (json.as_bytes().first().filter(|_| !self.is_whole), &self.items) {
            (Some(b'{'), _) => {
                let fields: BTreeMap<String, &RawValue> = serde_json::from_str(json)?;
                let wanted = fields.into_iter().filter_map(|(name, raw)| Some((self.fields.get(&name)?, name, raw)));
                wanted.map(|(part, name, raw)| Ok((name, part.excerpt(raw.get())?))).collect()
            }
            (Some(b'['), Some(item)) => {
                serde_json::from_str::<Vec<&RawValue>>(json)?.into_iter().map(|raw| item.excerpt(raw.get())).collect()
            }
            _ => serde_json::from_str(json),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use witgate_api::model::{Change, Step};

    use super::*;
    use crate::rules::edit;

    fn edits() -> Vec<Edit> {
        let field = |name: &str| Child::Field(name.to_owned());
        let item = |value: Option<&str>| Child::Item { key: "name".to_owned(), value: value.map(Value::from) };
        let locations = [
            vec![field("metadata"), field("annotations"), field("a/b")],
            vec![field("spec"), field("parts"), item(None), field("image")],
            vec![field("spec"), field("parts"), item(Some("b")), field("env"), item(Some("new")), field("value")],
            vec![field("spec"), field("parts"), item(Some("b"))],
            vec![field("spec"), field("parts"), item(Some("c")), field("args")],
            vec![field("spec"), field("parts"), item(None), field("args")],
            vec![field("spec"), field("parts"), field("wrong")],
            vec![field("spec"), field("other"), item(None), field("wrong")],
            ["spec", "other", "a", "b", "c", "d", "e", "f"].map(field).into(),
            vec![field("spec"), field("other")],
        ];
        let changes =
            [Change::Set(json!({"name": "b"})), Change::Merge(vec![json!("-v")]), Change::Prune(vec![json!("-q")])];
        let edit = |location: &Vec<Child>, change: &Change| Edit {
            targets: None,
            location: location.iter().map(|to| Step { to: to.clone(), only_if_exists: None }).collect(),
            change: change.clone(),
        };
        locations.iter().flat_map(|location| changes.iter().map(move |change| edit(location, change))).collect()
    }

    #[test]
    fn editing_an_excerpt_gives_the_patch_or_the_error_of_editing_the_whole() {
        let whole = json!({
            "metadata": {"name": "web", "annotations": null, "uid": "1"},
            "spec": {
                "parts": [{"name": "a", "args": ["-q", "-x"], "port": 1}, {"name": "b", "env": [{"name": "old", "value": ""}]}],
                "other": {"a": {"b": {"c": {"d": {"e": {"f": ["-q"], "g": 1}}}}}, "z": 1},
            },
            "status": {"phase": "Running"},
        });
        let (edits, mut changed) = (edits(), 0);
        for pair in edits.iter().flat_map(|first| edits.iter().map(move |second| [first, second])) {
            let edited = |mut object: Value| {
                pair.iter().try_for_each(|one| edit::apply_edit(one, &mut object, None)).map(|()| object)
            };
            let excerpt = Footprint::of(pair).excerpt(&whole.to_string()).unwrap();
            assert_eq!(excerpt.get("status"), None);
            let patched = edited(excerpt.clone()).map(|after| {
                let mut object = whole.clone();
                json_patch::patch(&mut object, &json_patch::diff(&excerpt, &after)).unwrap();
                object
            });
            assert_eq!(patched, edited(whole.clone()), "{pair:?}");
            changed += usize::from(patched.is_ok_and(|object| object != whole));
        }
        assert!(changed > 200, "only {changed} pairs changed anything");
    }
}
