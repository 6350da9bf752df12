//! Maps and lists that are cheap to copy, and their reading from JSON.

mod draft;

use std::{any::Any, borrow::Cow, collections::HashMap, fmt, mem, sync::Arc};

use cel::common::{
    traits::{Adder, Container, Indexer, Iterable, Sizer, Zeroer},
    types::{CelBool, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString, DYN_TYPE, Type},
    value::{Builtin, BuiltinRef, CowVal, StaticVal, Val},
};
pub(crate) use draft::{ReadError, is_unread, read_draft};
use serde::{Deserialize, Deserializer, de};

pub(crate) type Value = Box<dyn Val>;

pub(crate) type Operand<'a> = CowVal<'a, 'static>;

/// A map or list behind a reference count, so that collecting it into another copies nothing.
#[derive(Debug)]
struct Shared<T>(Arc<T>);

/// What a [`Shared`] holds.
trait Contents: fmt::Debug + Send + Sync + 'static {
    type Collection: Val + ?Sized + 'static;

    fn collection(&self) -> &Self::Collection;

    /// Copies the collection's top level, unless nothing else holds it.
    fn into_collection(self: Arc<Self>) -> Value;
}

impl<T: Contents> StaticVal for Shared<T> {}

impl<T: Contents> Val for Shared<T> {
    fn get_type(&self) -> &Type {
        self.0.collection().get_type()
    }

    fn cel_type() -> &'static Type {
        &DYN_TYPE
    }

    fn as_adder<'b, 'w>(&'b self) -> Option<&'b (dyn Adder + 'w)> {
        self.0.collection().as_adder()
    }

    fn as_container(&self) -> Option<&dyn Container> {
        self.0.collection().as_container()
    }

    fn as_indexer<'b, 'w>(&'b self) -> Option<&'b (dyn Indexer + 'w)> {
        self.0.collection().as_indexer()
    }

    fn as_iterable<'b, 'w>(&'b self) -> Option<&'b (dyn Iterable + 'w)> {
        self.0.collection().as_iterable()
    }

    fn as_sizer(&self) -> Option<&dyn Sizer> {
        self.0.collection().as_sizer()
    }

    fn as_zeroer(&self) -> Option<&dyn Zeroer> {
        self.0.collection().as_zeroer()
    }

    fn equals(&self, other: &dyn Val) -> bool {
        self.0.collection().equals(other)
    }

    fn clone_as_boxed<'w>(&self) -> Box<dyn Val + 'w> {
        Box::new(Self(self.0.clone()))
    }

    fn as_any(&self) -> Option<&dyn Any> {
        Some(self)
    }

    fn as_builtin<'b, 'w>(&'b self) -> BuiltinRef<'b, 'w> {
        self.0.collection().as_builtin()
    }

    fn into_builtin<'w>(self: Box<Self>) -> Option<Builtin<'w>> {
        self.0.into_collection().into_builtin()
    }
}

#[derive(Clone, Debug)]
struct Plain<T>(T);

impl<T: Val + Clone + 'static> Contents for Plain<T> {
    type Collection = T;

    fn collection(&self) -> &T {
        &self.0
    }

    fn into_collection(self: Arc<Self>) -> Value {
        Box::new(Arc::unwrap_or_clone(self).0)
    }
}

/// The value of a literal such as `Object.spec{…}`, which reads as a map.
#[derive(Debug)]
struct Literal {
    name: Arc<str>,
    fields: CelMap<'static>,
}

impl Contents for Literal {
    type Collection = CelMap<'static>;

    fn collection(&self) -> &CelMap<'static> {
        &self.fields
    }

    fn into_collection(self: Arc<Self>) -> Value {
        Box::new(self.fields.clone())
    }
}

pub(crate) fn share(collection: impl Val + Clone + 'static) -> Value {
    Box::new(Shared(Arc::new(Plain(collection))))
}

pub(crate) fn literal(name: Arc<str>, fields: CelMap<'static>) -> Value {
    Box::new(Shared(Arc::new(Literal { name, fields })))
}

pub(crate) fn literal_name(value: &dyn Val) -> Option<&str> {
    value.downcast_ref::<Shared<Literal>>().map(|literal| &*literal.0.name)
}

pub(crate) fn boolean(value: bool) -> Operand<'static> {
    CowVal::Borrowed(if value { &CelBool::TRUE } else { &CelBool::FALSE })
}

pub(crate) fn null() -> Value {
    Box::new(CelNull)
}

pub(crate) fn string(text: impl Into<String>) -> Value {
    Box::new(CelString::from(text.into()))
}

pub(crate) fn list(items: impl IntoIterator<Item = Value>) -> Value {
    share(CelList::from(Vec::from_iter(items)))
}

pub(crate) fn map(entries: impl IntoIterator<Item = (String, Value)>) -> Value {
    let entries: HashMap<_, _> =
        entries.into_iter().map(|(key, value)| (CelMapKey::String(key.into()), value)).collect();
    share(CelMap::from(entries))
}

pub(crate) fn field<'b, 'v>(map: &'b (dyn Val + 'v), name: &str) -> Option<CowVal<'b, 'v>> {
    map.as_indexer()?.get(&CelString::from(name)).ok()
}

/// What one token of a JSON Pointer leads to.
pub(crate) fn child<'a>(parent: &'a (dyn Val + 'static), token: &str) -> Option<&'a (dyn Val + 'static)> {
    if let Some(items) = parent.downcast_ref::<CelList>() {
        return items.inner().get(token.parse::<usize>().ok()?).map(|item| &**item);
    }
    match field(parent, token)? {
        CowVal::Borrowed(found) => Some(found),
        // Maps lend their values.
        CowVal::Owned(_) => None,
    }
}

/// Sets the place at `path`, or without a value removes it. Of the maps and lists on the way, it copies only those that
/// something else holds too. If there is no such place, `parent` is spoilt.
pub(crate) fn put(parent: &mut Value, path: &[Cow<'_, str>], is_insertion: bool, value: Option<Value>) -> Option<()> {
    let Some((token, rest)) = path.split_first() else {
        *parent = value?;
        return Some(());
    };
    *parent = match mem::replace(parent, null()).into_builtin()? {
        Builtin::Map(map) => {
            let (mut entries, key) = (map.into_inner(), CelMapKey::String(token.to_string().into()));
            match (rest, value) {
                ([], None) => _ = entries.remove(&key)?,
                ([], Some(value)) => _ = entries.insert(key, value),
                (_, value) => put(entries.get_mut(&key)?, rest, is_insertion, value)?,
            }
            share(CelMap::from(entries))
        }
        Builtin::List(items) => {
            let (mut items, at) = (items.into_inner(), token.parse::<usize>().ok()?);
            match (rest, value) {
                ([], None) if at < items.len() => _ = items.remove(at),
                ([], Some(value)) if is_insertion && at <= items.len() => items.insert(at, value),
                (_, value) => put(items.get_mut(at)?, rest, is_insertion, value)?,
            }
            list(items)
        }
        _ => return None,
    };
    Some(())
}

/// Any JSON value. As in Kubernetes, a number is an `int` if it fits one, and otherwise a `double`.
pub(crate) struct Json(pub(crate) Value);

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Visitor).map(Self)
    }
}

struct Visitor;

impl<'de> de::Visitor<'de> for Visitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(null())
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(Box::new(CelBool::from(value)))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(Box::new(CelInt::from(value)))
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<Value, E> {
        i64::try_from(value).map_or_else(|_| Self.visit_f64(value as f64), |value| Self.visit_i64(value))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(Box::new(CelDouble::from(value)))
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(string(value))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let items = std::iter::from_fn(|| access.next_element().transpose());
        items.map(|item| item.map(|Json(value)| value)).collect::<Result<Vec<_>, _>>().map(list)
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let entries = std::iter::from_fn(|| access.next_entry().transpose());
        entries.map(|entry| entry.map(|(key, Json(value))| (key, value))).collect::<Result<Vec<_>, _>>().map(map)
    }
}
