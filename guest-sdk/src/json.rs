//! Reading only the parts of a JSON text that a guest asks for.

use std::{borrow::Cow, collections::BTreeMap, fmt, marker::PhantomData};

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Value, value::RawValue};

use crate::{Error, Result};

/// `what` names the text in an error.
pub(crate) fn parse<'a, T: Deserialize<'a>>(what: &str, text: &'a str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| unreadable(what, &error))
}

/// The value at a path of keys, in one pass over the text. `None` if the path ends early or at null.
pub(crate) fn parse_at<'a, T: Deserialize<'a>>(what: &str, text: &'a str, path: &[&str]) -> Result<Option<T>> {
    let found = At(path, PhantomData).deserialize(&mut serde_json::Deserializer::from_str(text));
    found.map_err(|error| unreadable(what, &error))
}

/// The text of the value at a path of keys.
pub(crate) fn text_at<'a>(object: &'a str, path: &[&str]) -> Result<Option<&'a str>> {
    Ok(parse_at("the object", object, path)?.map(RawValue::get))
}

/// `Value::to_string` would bring the code for indented output into every guest.
pub(crate) fn print(value: &Value) -> String {
    serde_json::to_string(value).unwrap_or_default()
}

fn unreadable(what: &str, error: &serde_json::Error) -> Error {
    format!("cannot read {what}: {error}").into()
}

/// The rest of a path.
struct At<'a, T>(&'a [&'a str], PhantomData<T>);

/// Borrowed from the text unless it has escapes.
#[derive(Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de, T: Deserialize<'de>> DeserializeSeed<'de> for At<'_, T> {
    type Value = Option<T>;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Option<T>, D::Error> {
        if self.0.is_empty() { Option::deserialize(from) } else { from.deserialize_any(self) }
    }
}

macro_rules! dead_ends {
    ($($visit:ident($($scalar:ty)?)),*) => {
        $(fn $visit<E>(self $(, _: $scalar)?) -> Result<Option<T>, E> { Ok(None) })*
    };
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for At<'_, T> {
    type Value = Option<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Option<T>, M::Error> {
        let mut found = None;
        while let Some(Key(key)) = map.next_key()? {
            match self.0 {
                [next, rest @ ..] if key == *next => found = map.next_value_seed(At(rest, PhantomData))?,
                _ => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(found)
    }

    fn visit_seq<S: SeqAccess<'de>>(self, items: S) -> Result<Option<T>, S::Error> {
        IgnoredAny.visit_seq(items).map(|_| None)
    }

    dead_ends!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));
}

/// Kubernetes treats a null field as an absent one.
pub(crate) fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(from: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

/// The parts of an object's `metadata` that guests use most. What is absent is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Metadata {
    #[serde(deserialize_with = "nullable")]
    pub name: String,
    #[serde(deserialize_with = "nullable")]
    pub namespace: String,
    #[serde(deserialize_with = "nullable")]
    pub labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "nullable")]
    pub annotations: BTreeMap<String, String>,
}

impl Metadata {
    pub(crate) fn of(object: &str) -> Result<Self> {
        Ok(parse_at("the object's metadata", object, &["metadata"])?.unwrap_or_default())
    }
}

pub(crate) fn kind_of(object: &str) -> Result<String> {
    text_at(object, &["kind"])?.map_or(Ok(String::new()), |kind| parse("the object's kind", kind))
}
