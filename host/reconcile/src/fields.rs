//! Reads `metadata.managedFields`: who owns which fields of an object.

use std::collections::HashMap;

use serde_json::{Map, Value};
use witgate_api::model::{FieldPath, Segment};
use witgate_semantics::kubernetes::{items, text};

use crate::{GENERATED_BY, MANAGER};

/// One entry of `managedFields`.
#[derive(Clone, Copy)]
pub(crate) struct ManagerEntry<'a>(&'a Value);

impl<'a> ManagerEntry<'a> {
    pub(crate) fn manager(self) -> &'a str {
        text(&self.0["manager"])
    }

    pub(crate) fn time(self) -> &'a str {
        text(&self.0["time"])
    }

    pub(crate) fn is_ours(self) -> bool {
        self.manager() == MANAGER && self.0["operation"] == "Apply" && self.is_main()
    }

    /// Whether it was written to the object itself, and not to a subresource such as its status.
    pub(crate) fn is_main(self) -> bool {
        text(&self.0["subresource"]).is_empty()
    }

    pub(crate) fn is_of(self, predecessor: Option<&str>) -> bool {
        predecessor == Some(self.manager()) && self.0["operation"] == "Update" && self.is_main()
    }

    pub(crate) fn set(self) -> &'a Value {
        &self.0["fieldsV1"]
    }

    /// The outermost fields of `object` that it holds whole.
    pub(crate) fn paths(self, object: &Value) -> Vec<FieldPath> {
        let mut paths = Vec::new();
        collect(self.set(), object, &FieldPath::default(), &mut paths);
        paths
    }

    /// Whether it holds the field at `path`, or one around it, even if the object does not have that field.
    pub(crate) fn names(self, path: &FieldPath) -> bool {
        let mut set = self.set();
        path.0.iter().any(|segment| {
            set = if let Segment::Key(key) = segment { &set[format!("f:{key}")] } else { &Value::Null };
            set.is_object() && is_leaf(set)
        })
    }

    /// Its field set with the values of `object` at the leaves. It changes when a value does, and also when a field
    /// passes to another manager, which is what someone else's edit does.
    pub(crate) fn with_values(self, object: &Value) -> Value {
        fill(self.set(), Some(object))
    }
}

pub(crate) fn entries(object: &Value) -> impl Iterator<Item = ManagerEntry<'_>> {
    items(&object["metadata"]["managedFields"]).filter(|entry| entry.is_object()).map(ManagerEntry)
}

pub(crate) fn ours(object: &Value) -> Option<ManagerEntry<'_>> {
    entries(object).find(|entry| entry.is_ours())
}

/// The outermost fields that witgate has applied.
pub(crate) fn our_paths(object: &Value) -> Vec<FieldPath> {
    ours(object).map(|entry| entry.paths(object)).unwrap_or_default()
}

/// The manager that wrote last.
pub(crate) fn latest<'a>(entries: impl Iterator<Item = ManagerEntry<'a>>) -> Option<&'a str> {
    entries.max_by_key(|entry| entry.time()).map(ManagerEntry::manager)
}

pub(crate) fn overlaps_any(paths: &[FieldPath], path: &FieldPath) -> bool {
    paths.iter().any(|other| other.contains(path) || path.contains(other))
}

/// The object's `managedFields` with our fields taken out of all other entries, if that changes anything. A field that
/// another manager owns too would stay when we stop applying it. The `predecessor` also loses the defaults around our
/// fields, or they would keep an item in its list.
pub(crate) fn sole_ownership(object: &Value, predecessor: Option<&str>) -> Option<Value> {
    let applied = ours(object)?.set();
    let reduce = |entry: ManagerEntry| {
        let mut reduced = entry.0.clone();
        if let Some(set) = reduced["fieldsV1"].as_object_mut().filter(|_| entry.is_of(predecessor)) {
            set.retain(|member, _| !is_inherited(member, applied));
        }
        let emptied = !entry.is_ours()
            && entry.is_main()
            && (is_leaf(&reduced["fieldsV1"]) || subtract(&mut reduced["fieldsV1"], applied));
        (!emptied).then_some(reduced)
    };
    let reduced: Value = entries(object).filter_map(reduce).collect();
    (reduced != object["metadata"]["managedFields"]).then_some(reduced)
}

/// Whether someone has applied a copy of our object over it, as a restore may, and so holds all our fields too.
pub(crate) fn is_copied_over(object: &Value) -> bool {
    let is_mark = |(member, _): (&String, &Value)| member.strip_prefix("f:") == Some(GENERATED_BY);
    let holds_mark = |entry: &ManagerEntry| members(&entry.set()["f:metadata"]["f:annotations"]).any(is_mark);
    entries(object).filter(holds_mark).count() > 1
}

/// The object's `managedFields` without our entry. A later apply then leaves those fields in place.
pub(crate) fn without_ours(object: &Value) -> Value {
    let others: Vec<_> = entries(object).filter(|entry| !entry.is_ours()).map(|entry| entry.0.clone()).collect();
    // The API server ignores an empty list, and takes this for one.
    if others.is_empty() { serde_json::json!([{}]) } else { others.into() }
}

/// Several programs may share the predecessor's name. So only the top-level fields that we apply pass to us, and never
/// `metadata`.
fn is_inherited(member: &str, applied: &Value) -> bool {
    member != "f:metadata" && applied.get(member).is_some()
}

/// The outermost fields that the `predecessor` wrote and that we do not apply, apart from those in `exempt` and those
/// that anyone else holds. Defaults are among them, and come back by themselves.
pub(crate) fn predecessor_fields(
    object: &Value,
    predecessor: Option<&str>,
    mut exempt: Vec<FieldPath>,
) -> Vec<FieldPath> {
    let (theirs, others): (Vec<_>, Vec<_>) = entries(object).partition(|entry| entry.is_of(predecessor));
    let Some(applied) = ours(object).filter(|_| !theirs.is_empty()) else { return Vec::new() };
    exempt.extend(others.iter().flat_map(|entry| entry.paths(object)));
    let mut found = Vec::new();
    for (member, set) in theirs.iter().flat_map(|entry| members(entry.set())) {
        if let Some((step, value)) = Children::of(object).named(member).filter(|_| is_inherited(member, applied.set()))
        {
            collect_unshared(set, value, FieldPath(vec![step]), &exempt, &mut found);
        }
    }
    found
}

fn collect_unshared(set: &Value, value: &Value, at: FieldPath, exempt: &[FieldPath], found: &mut Vec<FieldPath>) {
    let is_whole = is_leaf(set) || set.get(".").is_some();
    if is_whole && !overlaps_any(exempt, &at) {
        found.push(at);
        return;
    }
    let mut children = Children::of(value);
    for (member, inner) in members(set) {
        if let Some((step, value)) = children.named(member) {
            collect_unshared(inner, value, at.join(step), exempt, found);
        }
    }
}

/// Removes `applied` from `set`, and says whether `set` is then empty.
fn subtract(set: &mut Value, applied: &Value) -> bool {
    let Some(members) = set.as_object_mut() else { return false };
    if members.is_empty() {
        return is_leaf(applied);
    }
    members.retain(|member, inner| !applied.get(member).is_some_and(|applied| subtract(inner, applied)));
    members.keys().all(|member| member == ".")
}

fn members(set: &Value) -> impl Iterator<Item = (&String, &Value)> {
    set.as_object().into_iter().flatten().filter(|(member, _)| *member != ".")
}

fn is_leaf(set: &Value) -> bool {
    members(set).next().is_none()
}

/// Finds the children that the members of a field set name. A list is indexed once, however many members name its items.
struct Children<'a> {
    parent: &'a Value,
    /// For each set of key names, where the first item with those values is. No names stands for the whole item.
    indexes: HashMap<Vec<String>, HashMap<Vec<&'a Value>, usize>>,
}

impl<'a> Children<'a> {
    fn of(parent: &'a Value) -> Self {
        Self { parent, indexes: HashMap::new() }
    }

    /// `f:` names a field, `k:` an item by its keys, `v:` an item by its value, and `i:` by its position.
    fn named(&mut self, member: &str) -> Option<(Segment, &'a Value)> {
        let (kind, name) = member.split_once(':')?;
        if kind == "f" {
            return Some((Segment::Key(name.to_owned()), self.parent.get(name)?));
        }
        let items = self.parent.as_array()?;
        let wanted = name.parse::<Value>().ok()?;
        let index = match (kind, &wanted) {
            ("k", Value::Object(keys)) => self.position(items, keys.keys().cloned().collect(), &wanted),
            ("v", _) => self.position(items, Vec::new(), &wanted),
            _ => wanted.as_u64().and_then(|index| index.try_into().ok()),
        }?;
        Some((Segment::Index(index), items.get(index)?))
    }

    fn position(&mut self, items: &'a [Value], names: Vec<String>, wanted: &Value) -> Option<usize> {
        fn identity<'v>(item: &'v Value, names: &[String]) -> Vec<&'v Value> {
            if names.is_empty() { vec![item] } else { names.iter().map(|name| &item[name]).collect() }
        }
        let wanted = identity(wanted, &names);
        let index = |names: &Vec<String>| {
            items.iter().enumerate().rev().map(|(position, item)| (identity(item, names), position)).collect()
        };
        let index: &HashMap<_, _> = self.indexes.entry(names).or_insert_with_key(index);
        index.get(&wanted).copied()
    }
}

fn collect(set: &Value, value: &Value, at: &FieldPath, paths: &mut Vec<FieldPath>) {
    let mut children = Children::of(value);
    for (member, inner) in members(set) {
        match children.named(member) {
            Some((step, _)) if is_leaf(inner) => paths.push(at.join(step)),
            Some((step, value)) => collect(inner, value, &at.join(step), paths),
            None => {}
        }
    }
}

fn fill(set: &Value, value: Option<&Value>) -> Value {
    let mut children = Children::of(value.unwrap_or(&Value::Null));
    let filled = members(set).map(|(member, inner)| {
        let value = children.named(member).map(|(_, value)| value);
        (member.clone(), if is_leaf(inner) { value.cloned().unwrap_or_default() } else { fill(inner, value) })
    });
    Value::Object(filled.collect::<Map<_, _>>())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn service(others: Value) -> Value {
        let applied = json!({"f:spec": {"f:ports": {r#"k:{"port":443}"#: {".": {}, "f:name": {}}}, "f:gone": {}}});
        json!({
            "metadata": {"managedFields": [
                {"manager": "witgate", "operation": "Apply", "fieldsV1": applied},
                {"manager": "other", "operation": "Update", "fieldsV1": others},
            ]},
            "spec": {"type": "NodePort", "ports": [{"port": 80}, {"port": 443, "name": "tls", "nodePort": 1}]},
        })
    }

    #[test]
    fn a_share_reaches_into_keyed_lists() {
        let object = service(json!({}));
        let entry = ours(&object).unwrap();
        assert_eq!(entry.paths(&object), ["spec.ports[1].name".parse().unwrap()]);
        let values = json!({"f:spec": {"f:ports": {r#"k:{"port":443}"#: {"f:name": "tls"}}, "f:gone": null}});
        assert_eq!(entry.with_values(&object), values);
    }

    #[test]
    fn items_are_found_by_any_keys_or_by_value_and_the_first_of_equals_counts() {
        let list = json!([{"port": 53, "protocol": "TCP"}, {"port": 53, "protocol": "UDP"}, "a", "a"]);
        let mut children = Children::of(&list);
        let members = [r#"k:{"port":53,"protocol":"UDP"}"#, r#"k:{"port":53}"#, r#"v:"a""#, "i:3", r#"k:{"port":1}"#];
        let found = members.map(|member| children.named(member).map(|(step, _)| step));
        assert_eq!(found, [Some(1), Some(0), Some(2), Some(3), None].map(|index| index.map(Segment::Index)));
    }

    #[test]
    fn sole_ownership_leaves_others_only_what_we_do_not_apply() {
        let ports = json!({".": {}, r#"k:{"port":443}"#: {".": {}, "f:name": {}}});
        let reduced = sole_ownership(&service(json!({"f:spec": {"f:type": {}, "f:ports": ports}})), None).unwrap();
        assert_eq!(reduced[1]["fieldsV1"], json!({"f:spec": {"f:type": {}}}));
        let reduced = sole_ownership(&service(json!({"f:spec": {"f:ports": ports}})), None).unwrap();
        assert_eq!(reduced.as_array().unwrap().len(), 1);
        assert_eq!(sole_ownership(&service(json!({"f:spec": {"f:type": {}}})), None), None);
    }

    #[test]
    fn a_predecessors_leftovers_are_whole_items_and_fields_that_nobody_else_wants() {
        let item = json!({".": {}, "f:port": {}});
        let ports =
            json!({".": {}, r#"k:{"port":80}"#: item, r#"k:{"port":443}"#: {".": {}, "f:name": {}, "f:nodePort": {}}});
        let object = service(json!({"f:spec": {"f:type": {}, "f:ports": ports}}));
        let mut left = predecessor_fields(&object, Some("other"), vec![FieldPath::keys(&["spec", "type"])]);
        left.sort();
        assert_eq!(left, ["spec.ports[0]", "spec.ports[1].nodePort"].map(|path| path.parse().unwrap()));
        assert_eq!(predecessor_fields(&object, None, Vec::new()), []);
        assert_eq!(sole_ownership(&object, Some("other")).unwrap().as_array().unwrap().len(), 1);
    }
}
