//! Applies a declarative mutator to an object.

use serde_json::{Map, Value, json};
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
