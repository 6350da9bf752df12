//! Reads a request for mutators. Most set a few fields and read little, so the large parts stay text until they are read.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, OnceLock},
};

use cel::common::value::Val;
use serde::{Deserializer, de};
use serde_json::value::RawValue;

use super::{Contents, Json, Shared, Value, map, null};

/// Shorter JSON is parsed at once.
const SHORTEST_UNREAD: usize = 256;

/// Why a part of a request could not be parsed when it was read. That part reads as null, so no result counts.
pub(crate) type ReadError = Arc<OnceLock<String>>;

#[derive(Debug)]
struct Unread {
    json: Box<str>,
    parsed: OnceLock<Value>,
    error: ReadError,
}

impl Unread {
    fn parse(&self) -> Value {
        let parsed = serde_json::from_str(&self.json).map(|Json(value)| value);
        parsed.unwrap_or_else(|cause| {
            self.error.get_or_init(|| cause.to_string());
            null()
        })
    }
}

impl Contents for Unread {
    type Collection = dyn Val;

    fn collection(&self) -> &(dyn Val + 'static) {
        &**self.parsed.get_or_init(|| self.parse())
    }

    fn into_collection(self: Arc<Self>) -> Value {
        self.parsed.get().cloned().unwrap_or_else(|| self.parse())
    }
}

pub(crate) fn is_unread(value: &Value) -> bool {
    value.downcast_ref::<Shared<Unread>>().is_some()
}

/// The fields of a request.
pub(crate) fn read_draft(json: &str, error: &ReadError) -> serde_json::Result<BTreeMap<String, Value>> {
    let fields = Fields { opened: &["object", "metadata"], error };
    Ok(serde_json::Deserializer::from_str(json).deserialize_any(fields)?.into_iter().flatten().collect())
}

/// Reads the fields of a map, or a null.
struct Fields<'a> {
    /// The path of the maps below it whose fields are read in the same pass.
    opened: &'static [&'static str],
    error: &'a ReadError,
}

impl<'de> de::DeserializeSeed<'de> for Fields<'_> {
    type Value = Option<Vec<(String, Value)>>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> de::Visitor<'de> for Fields<'_> {
    type Value = Option<Vec<(String, Value)>>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut access: A) -> Result<Self::Value, A::Error> {
        let mut fields = Vec::new();
        while let Some(name) = access.next_key::<String>()? {
            let value = match self.opened.split_first().filter(|(first, _)| **first == name) {
                Some((_, opened)) => access.next_value_seed(Self { opened, ..self })?.map_or_else(null, map),
                None => match access.next_value::<&RawValue>()?.get() {
                    json if json.len() >= SHORTEST_UNREAD && json.starts_with(['{', '[']) => {
                        let unread = Unread { json: json.into(), parsed: OnceLock::new(), error: self.error.clone() };
                        Box::new(Shared(Arc::new(unread)))
                    }
                    json => serde_json::from_str::<Json>(json).map_err(de::Error::custom)?.0,
                },
            };
            fields.push((name, value));
        }
        Ok(Some(fields))
    }
}
