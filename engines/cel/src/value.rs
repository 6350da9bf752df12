//! Maps and lists that are cheap to copy, and their reading from JSON.

use std::{collections::HashMap, fmt, sync::Arc};

use cel::common::{
    traits::{Adder, Container, Indexer, Iterable, Sizer, Zeroer},
    types::{CelBool, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString, DYN_TYPE, Type},
    value::{Builtin, BuiltinRef, CowVal, Val},
};
use serde::{Deserialize, Deserializer, de};

pub(crate) type Value = Box<dyn Val>;

pub(crate) type Operand<'a> = CowVal<'a, 'static>;

/// A map or list behind a reference count, so that collecting it into another copies nothing.
#[derive(Clone, Debug)]
struct Shared(Arc<dyn Val>);

impl Val for Shared {
    fn get_type(&self) -> &Type {
        self.0.get_type()
    }

    fn cel_type() -> &'static Type {
        &DYN_TYPE
    }

    fn as_adder<'b, 'w>(&'b self) -> Option<&'b (dyn Adder + 'w)> {
        self.0.as_adder()
    }

    fn as_container(&self) -> Option<&dyn Container> {
        self.0.as_container()
    }

    fn as_indexer<'b, 'w>(&'b self) -> Option<&'b (dyn Indexer + 'w)> {
        self.0.as_indexer()
    }

    fn as_iterable<'b, 'w>(&'b self) -> Option<&'b (dyn Iterable + 'w)> {
        self.0.as_iterable()
    }

    fn as_sizer(&self) -> Option<&dyn Sizer> {
        self.0.as_sizer()
    }

    fn as_zeroer(&self) -> Option<&dyn Zeroer> {
        self.0.as_zeroer()
    }

    fn equals(&self, other: &dyn Val) -> bool {
        self.0.equals(other)
    }

    fn clone_as_boxed<'w>(&self) -> Box<dyn Val + 'w> {
        Box::new(self.clone())
    }

    fn as_builtin<'b, 'w>(&'b self) -> BuiltinRef<'b, 'w> {
        self.0.as_builtin()
    }

    fn into_builtin<'w>(self: Box<Self>) -> Option<Builtin<'w>> {
        self.0.clone_as_boxed().into_builtin()
    }
}

pub(crate) fn share(collection: impl Val + 'static) -> Value {
    Box::new(Shared(Arc::new(collection)))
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
