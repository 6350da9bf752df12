//! An object that is kept as JSON text, which takes a twentieth of the memory of its tree.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    ops::Deref,
    sync::{Arc, OnceLock},
};

use serde::{Serialize, Serializer};
use serde_json::{
    Map, Value,
    value::{RawValue, to_raw_value},
};

/// serde_json takes a map with such a key for something else, so that it would not come back from text.
const RESERVED_KEYS: &str = "$serde_json::private::";

/// It derefs to the whole object, and keeps that tree from then on. So code that visits every object of a large input
/// takes its names, [`json`](Self::json), [`unpacked_head`](Self::unpacked_head) or [`unpacked`](Self::unpacked).
/// Clones share everything. One that [is large](Self::is_large) must not be unpacked.
#[derive(Clone, Debug)]
pub struct Packed(Arc<Parts>);

#[derive(Debug)]
struct Parts {
    /// The `apiVersion`, the kind, the namespace and the name.
    names: [Box<str>; 4],
    head_json: Box<str>,
    head: OnceLock<Value>,
    json: Box<str>,
    tree: OnceLock<Value>,
    /// Only for an object that is too large for a tree.
    outline: Option<Box<Value>>,
}

impl Packed {
    /// An object that is too large for a tree. The fields of `outline` are laid over those of the JSON map `rest`.
    pub fn large(outline: Value, rest: &str) -> Self {
        let raw = |value| to_raw_value(value).expect("a value has only strings for keys");
        let own: Vec<_> = outline.as_object().into_iter().flatten().map(|(name, value)| (name, raw(value))).collect();
        let mut fields: BTreeMap<String, &RawValue> = serde_json::from_str(rest).expect("the reader writes JSON");
        fields.extend(own.iter().map(|(name, json)| ((*name).clone(), &**json)));
        let json = serde_json::to_string(&fields).expect("the keys are strings").into();
        let parts = Parts::new(&outline, (json, OnceLock::new()));
        Self(Arc::new(Parts { outline: Some(Box::new(outline)), ..parts }))
    }

    /// Whether its tree would take more memory than one object may.
    pub fn is_large(&self) -> bool {
        self.0.outline.is_some()
    }

    /// The whole object, or if it is large, a part with its `apiVersion`, `kind` and `metadata`.
    pub fn outline(&self) -> Cow<'_, Value> {
        self.0.outline.as_deref().map_or_else(|| self.unpacked(), Cow::Borrowed)
    }

    /// Empty where there is none, as are the other names.
    pub fn api_version(&self) -> &str {
        &self.0.names[0]
    }

    pub fn kind(&self) -> &str {
        &self.0.names[1]
    }

    pub fn namespace(&self) -> &str {
        &self.0.names[2]
    }

    pub fn name(&self) -> &str {
        &self.0.names[3]
    }

    /// The object's `apiVersion` and `kind`, and its name, namespace and labels in `metadata`. They are kept from then
    /// on, which takes 2 KiB.
    pub fn head(&self) -> &Value {
        self.0.head.get_or_init(|| parse(&self.0.head_json))
    }

    /// The [head](Self::head), without keeping it.
    pub fn unpacked_head(&self) -> Cow<'_, Value> {
        self.0.head.get().map_or_else(|| Cow::Owned(parse(&self.0.head_json)), Cow::Borrowed)
    }

    /// The same for its clones, and for no other object that exists at the same time.
    pub fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub fn json(&self) -> &str {
        &self.0.json
    }

    /// The whole object, without keeping it.
    pub fn unpacked(&self) -> Cow<'_, Value> {
        self.0.tree.get().map_or_else(|| Cow::Owned(parse(self.json())), Cow::Borrowed)
    }

    /// `edit` gets the [outline](Self::outline), to change its `metadata`. Clones keep the object as it was.
    pub fn edit(&mut self, edit: impl FnOnce(&mut Value)) {
        let mut object = self.outline().into_owned();
        edit(&mut object);
        *self = if self.is_large() { Self::large(object, self.json()) } else { object.into() };
    }
}

fn parse(json: &str) -> Value {
    serde_json::from_str(json).expect("objects come from the YAML reader, which takes less depth than JSON's")
}

/// The text, and the tree if the text cannot give it back.
fn pack(value: &Value) -> (Box<str>, OnceLock<Value>) {
    let json = serde_json::to_string(value).expect("a value has only strings for keys");
    let tree = if json.contains(RESERVED_KEYS) { value.clone().into() } else { OnceLock::new() };
    // The copy has no spare room, which an allocator need not give back when asked to shrink.
    (json.as_str().into(), tree)
}

impl Parts {
    fn new(object: &Value, (json, tree): (Box<str>, OnceLock<Value>)) -> Self {
        let only = |of: &Value, names: &[&str]| -> Map<_, _> {
            names.iter().filter_map(|name| Some(((*name).to_owned(), of.get(name)?.clone()))).collect()
        };
        let mut head = only(object, &["apiVersion", "kind"]);
        head.insert("metadata".to_owned(), only(&object["metadata"], &["name", "namespace", "labels"]).into());
        let metadata = &object["metadata"];
        let names = [&object["apiVersion"], &object["kind"], &metadata["namespace"], &metadata["name"]]
            .map(|name| name.as_str().unwrap_or_default().into());
        let (head_json, head) = pack(&head.into());
        Self { names, head_json, head, json, tree, outline: None }
    }
}

impl From<&Value> for Packed {
    fn from(object: &Value) -> Self {
        Self(Arc::new(Parts::new(object, pack(object))))
    }
}

impl From<Value> for Packed {
    fn from(object: Value) -> Self {
        Self::from(&object)
    }
}

impl Deref for Packed {
    type Target = Value;

    fn deref(&self) -> &Value {
        self.0.tree.get_or_init(|| parse(self.json()))
    }
}

impl PartialEq for Packed {
    fn eq(&self, other: &Self) -> bool {
        self.json() == other.json()
    }
}

impl Serialize for Packed {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.unpacked().serialize(to)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_object_comes_back_whole_and_is_kept_only_once_it_is_borrowed() {
        let metadata = json!({"name": "a", "labels": {"b": "\u{0}\"é"}});
        let head = json!({"apiVersion": "v1", "kind": "Odd", "metadata": metadata});
        let mut object = head.clone();
        object["spec"] = json!([1.0, 0.1, 1e300, u64::MAX, i64::MIN, null, {}]);
        object["metadata"]["uid"] = json!("1");
        let packed = Packed::from(&object);
        assert_eq!([packed.api_version(), packed.kind(), packed.namespace(), packed.name()], ["v1", "Odd", "", "a"]);
        assert!(*packed.unpacked_head() == head && packed.0.head.get().is_none());
        assert_eq!((packed.head(), &*packed.unpacked(), &json!(packed)), (&head, &object, &object));
        assert!(packed.0.tree.get().is_none());
        assert_eq!(packed["spec"], object["spec"]);
        assert!(matches!(packed.clone().unpacked(), Cow::Borrowed(_)));
    }

    #[test]
    fn a_large_object_is_joined_and_edited_as_text() {
        let mut packed = Packed::large(json!({"kind": "Odd", "metadata": {"name": "a"}}), r#"{"data":[1.0],"z":{}}"#);
        packed.edit(|object| object["metadata"]["namespace"] = json!("b"));
        assert_eq!(packed.json(), r#"{"data":[1.0],"kind":"Odd","metadata":{"name":"a","namespace":"b"},"z":{}}"#);
        assert!(packed.is_large() && packed.namespace() == "b" && packed.0.tree.get().is_none());
    }

    #[test]
    fn a_key_that_serde_json_reserves_stays_a_key() {
        for text in ["{", "1"] {
            let object = json!({"spec": {"$serde_json::private::RawValue": text}});
            assert_eq!(*Packed::from(&object), object);
        }
    }
}
