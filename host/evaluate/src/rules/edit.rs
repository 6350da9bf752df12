//! Applies a declarative mutator to an object.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Map, Value, json, value::RawValue};
use witgate_api::model::{Change, Child, Edit, ImageParts, Step};

use crate::Failure;

/// Applies `edit` once. `namespace` is the request's, which a new object need not state. After an error, `object` may
/// be half changed.
pub fn apply_edit(edit: &Edit, object: &mut Value, namespace: Option<&str>) -> Result<(), Failure> {
    let change = match &edit.change {
        Change::SetToName => &Change::Set(object["metadata"]["name"].as_str().unwrap_or_default().into()),
        Change::SetToNamespace => &Change::Set(namespace.unwrap_or_default().into()),
        Change::External(_) => return Ok(()),
        other => other,
    };
    walk(edit, change, object, &mut |_| Ok(None))
}

type Replace<'a> = &'a mut dyn FnMut(&Value) -> Result<Option<Value>, Failure>;

/// Makes `change` at the edit's location. For a [`Change::External`], `replace` is shown each value there, and what it
/// returns is written.
pub(super) fn walk(edit: &Edit, change: &Change, object: &mut Value, replace: Replace<'_>) -> Result<(), Failure> {
    // Charts often leave `annotations:` empty, which the API server would have dropped.
    if let [Step { to: Child::Field(root), .. }, Step { to: Child::Field(map), .. }, _] = edit.location.as_slice()
        && let Some(Value::Object(metadata)) = object.get_mut(root).filter(|_| root == "metadata")
        && metadata.get(map).is_some_and(Value::is_null)
    {
        metadata.remove(map);
    }
    Walk { location: &edit.location, change, replace }.visit(object, 0).map(drop)
}

struct Walk<'a> {
    location: &'a [Step],
    change: &'a Change,
    replace: Replace<'a>,
}

/// Whether anything was written. What had to be created on the way is kept only then.
type Written = Result<bool, Failure>;

impl Walk<'_> {
    fn visit(&mut self, value: &mut Value, depth: usize) -> Written {
        match (self.location.get(depth).map(|step| &step.to), value) {
            (None, value) => self.write(value),
            (Some(Child::Field(name)), Value::Object(fields)) => self.visit_field(fields, name, depth),
            (Some(Child::Item { key, value }), Value::Array(items)) => self.visit_items(items, key, value, depth),
            (Some(Child::Field(_)), other) => Err(self.mismatch(depth, "a map", other)),
            (Some(Child::Item { .. }), other) => Err(self.mismatch(depth, "a list", other)),
        }
    }

    fn visit_field(&mut self, fields: &mut Map<String, Value>, name: &str, depth: usize) -> Written {
        if let Some(child) = fields.get_mut(name) {
            return Ok(self.allows(depth, true) && self.visit(child, depth + 1)?);
        }
        let empty = match (self.location.get(depth + 1).map(|step| &step.to), self.change) {
            (Some(Child::Field(_)), _) => json!({}),
            (None, Change::Image(_)) => json!(""),
            _ => json!([]),
        };
        Ok(self.create(empty, depth)?.map(|child| fields.insert(name.to_owned(), child)).is_some())
    }

    fn visit_items(&mut self, items: &mut Vec<Value>, key: &str, wanted: &Option<Value>, depth: usize) -> Written {
        let (mut found, mut written) = (false, false);
        for item in items.iter_mut().filter(|item| wanted.is_none() || item.get(key) == wanted.as_ref()) {
            found = true;
            written |= self.allows(depth, true) && self.visit(item, depth + 1)?;
        }
        match wanted {
            Some(wanted) if !found => {
                Ok(self.create(json!({key: wanted}), depth)?.map(|item| items.push(item)).is_some())
            }
            _ => Ok(written),
        }
    }

    fn create(&mut self, mut child: Value, depth: usize) -> Result<Option<Value>, Failure> {
        Ok((self.allows(depth, false) && self.visit(&mut child, depth + 1)?).then_some(child))
    }

    fn allows(&self, depth: usize, exists: bool) -> bool {
        self.location[depth].only_if_exists.is_none_or(|wanted| wanted == exists)
    }

    fn write(&mut self, value: &mut Value) -> Written {
        match (self.change, value) {
            (Change::Set(new), value) => value.clone_from(new),
            (Change::External(_), value) => return Ok((self.replace)(value)?.map(|new| *value = new).is_some()),
            (Change::Merge(wanted), Value::Array(items)) => {
                for one in wanted {
                    if !items.contains(one) {
                        items.push(one.clone());
                    }
                }
            }
            (Change::Prune(unwanted), Value::Array(items)) => {
                items.retain(|item| !unwanted.contains(item));
                return Ok(false);
            }
            (Change::Image(new), Value::String(image)) => {
                let old = ImageParts::parse(image);
                let [domain, path, tag] = [(&new.domain, &old.domain), (&new.path, &old.path), (&new.tag, &old.tag)]
                    .map(|(new, old)| if new.is_empty() { old } else { new });
                *image = format!("{domain}{}{path}{tag}", if domain.is_empty() { "" } else { "/" });
            }
            (Change::Image(_), other) => return Err(self.mismatch(self.location.len(), "a string", other)),
            (_, other) => return Err(self.mismatch(self.location.len(), "a list", other)),
        }
        Ok(true)
    }

    /// Names the type alone, since the value may be a Secret's.
    fn mismatch(&self, depth: usize, wanted: &str, found: &Value) -> Failure {
        let path: String = self.location[..depth].iter().map(|step| step.to.to_string()).collect();
        let found = match found {
            Value::Null => "null",
            Value::Bool(_) => "a boolean",
            Value::Number(_) => "a number",
            Value::String(_) => "a string",
            Value::Array(_) => "a list",
            Value::Object(_) => "a map",
        };
        Failure::Rule(format!("needs {wanted} at {}, and found {found}", path.trim_start_matches('.')))
    }
}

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

/// The parts of an object that declarative mutators can read or write. The rest need not be parsed, copied or compared.
///
/// Lists keep all their items, so a patch between two such excerpts also fits the whole object.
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
    use super::*;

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
            let edited =
                |mut object: Value| pair.iter().try_for_each(|one| apply_edit(one, &mut object, None)).map(|()| object);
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
