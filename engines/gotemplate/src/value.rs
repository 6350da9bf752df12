//! Go's values, as far as templates can tell them apart.

use std::{
    cell::{RefCell, RefMut},
    collections::BTreeMap,
    fmt,
    rc::Rc,
};

use serde_json::Value as Json;
use witgate_engine_kit::go_float;

use crate::text::{self, Text};

#[derive(Clone, Debug, Default)]
pub(crate) enum Value {
    /// Also what a missing key gives.
    #[default]
    Nil,
    Bool(bool),
    Int(i64),
    Float(f64),
    String(Text),
    List(Rc<[Value]>),
    Map(Map),
    Struct(Rc<Struct>),
}

pub(crate) type Entries = BTreeMap<String, Value>;

/// Clones share their entries, as in Go.
#[derive(Clone, Debug, Default)]
pub(crate) struct Map {
    pub(crate) entries: Rc<RefCell<Entries>>,
    pub(crate) kind: MapKind,
    /// Whether it is part of an answer that other renders read too.
    pub(crate) is_kept: bool,
}

/// The error of a change to a kept map. The template then runs again, with copies.
pub(crate) const KEPT: &str = "a looked-up object cannot be changed in place";

impl Map {
    pub(crate) fn entries_mut(&self) -> Result<RefMut<'_, Entries>, &'static str> {
        if self.is_kept { Err(KEPT) } else { Ok(self.entries.borrow_mut()) }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum MapKind {
    #[default]
    Any,
    /// `map[string]string`: `index` gives an empty string for a missing key, and an empty one is null in JSON.
    Strings,
    /// Part of a subject whose Go type is unknown, so `.Replicas` also finds `replicas`.
    Fields,
}

#[derive(Debug)]
pub(crate) struct Struct {
    pub(crate) name: String,
    pub(crate) fields: Entries,
    /// The fields under their JSON names.
    pub(crate) json: Value,
}

impl Value {
    pub(crate) fn map(kind: MapKind, entries: impl IntoIterator<Item = (String, Self)>) -> Self {
        Self::Map(Map { entries: Rc::new(RefCell::new(entries.into_iter().collect())), kind, is_kept: false })
    }

    /// `number` says what JSON's numbers become, and `kind` what its objects do.
    pub(crate) fn from_json_as(json: &Json, number: fn(&serde_json::Number) -> Self, kind: MapKind) -> Self {
        let convert = |json| Self::from_json_as(json, number, kind);
        match json {
            Json::Null => Self::Nil,
            Json::Bool(value) => Self::Bool(*value),
            Json::Number(value) => number(value),
            Json::String(text) => text.as_str().into(),
            Json::Array(items) => items.iter().map(convert).collect(),
            Json::Object(map) => Self::map(kind, map.iter().map(|(key, value)| (key.clone(), convert(value)))),
        }
    }

    /// As Kubernetes decodes an object.
    pub(crate) fn from_json(json: &Json) -> Self {
        Self::from_json_as(json, Self::int_or_float, MapKind::Any)
    }

    /// A list of the objects in an answer.
    pub(crate) fn from_objects(json: &[String], is_kept: bool) -> Result<Self, String> {
        let read = |json: &String| json.parse().map(|json| Self::from_json(&json)).map_err(|error| format!("{error}"));
        let mut objects = json.iter().map(read).collect::<Result<Self, _>>()?;
        if is_kept {
            objects.mark_kept();
        }
        Ok(objects)
    }

    /// For a value that has no clone yet.
    fn mark_kept(&mut self) {
        match self {
            Self::List(items) => Rc::make_mut(items).iter_mut().for_each(Self::mark_kept),
            Self::Map(map) => {
                map.is_kept = true;
                map.entries.borrow_mut().values_mut().for_each(Self::mark_kept);
            }
            _ => {}
        }
    }

    pub(crate) fn int_or_float(number: &serde_json::Number) -> Self {
        number.as_i64().map_or_else(|| Self::float(number), Self::Int)
    }

    pub(crate) fn float(number: &serde_json::Number) -> Self {
        number.as_f64().map_or(Self::Nil, Self::Float)
    }

    pub(crate) fn to_json(&self) -> Result<Json, String> {
        Ok(match self {
            Self::Nil => Json::Null,
            Self::Bool(value) => (*value).into(),
            Self::Int(value) => (*value).into(),
            Self::Float(value) if !value.is_finite() => return Err("a number is not finite".to_owned()),
            Self::Float(value) => witgate_yaml::resolve_plain(&value.to_string()).map_err(|cause| cause.to_string())?,
            Self::String(text) => (**text).into(),
            Self::List(items) => items.iter().map(Self::to_json).collect::<Result<_, _>>()?,
            Self::Map(map) if map.kind == MapKind::Strings && !self.is_true() => Json::Null,
            Self::Map(map) => {
                let entry = |(key, value): (&String, &Self)| Ok((key.clone(), value.to_json()?));
                map.entries.borrow().iter().map(entry).collect::<Result<_, String>>()?
            }
            Self::Struct(value) => value.json.to_json()?,
        })
    }

    pub(crate) fn deep_copy(&self) -> Self {
        match self {
            Self::List(items) => items.iter().map(Self::deep_copy).collect(),
            Self::Map(map) => {
                Self::map(map.kind, map.entries.borrow().iter().map(|(key, value)| (key.clone(), value.deep_copy())))
            }
            _ => self.clone(),
        }
    }

    /// As `kindOf` gives it.
    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Nil => "invalid",
            Self::Bool(_) => "bool",
            Self::Int(_) => "int",
            Self::Float(_) => "float64",
            Self::String(_) => "string",
            Self::List(_) => "slice",
            Self::Map(_) => "map",
            Self::Struct(_) => "struct",
        }
    }

    pub(crate) fn is_true(&self) -> bool {
        match self {
            Self::Nil => false,
            Self::Bool(value) => *value,
            Self::Int(value) => *value != 0,
            Self::Float(value) => *value != 0.0,
            Self::String(text) => !text.is_empty(),
            Self::List(items) => !items.is_empty(),
            Self::Map(map) => !map.entries.borrow().is_empty(),
            Self::Struct(_) => true,
        }
    }

    pub(crate) fn field(&self, name: &str) -> Result<Self, String> {
        let missing = |kind: &str| format!("can't evaluate field {name} in type {kind}");
        match self {
            Self::Nil => Ok(Self::Nil),
            Self::Struct(value) => value.fields.get(name).cloned().ok_or_else(|| missing(&value.name)),
            Self::Map(map) => {
                let entries = map.entries.borrow();
                let is_go_name = map.kind == MapKind::Fields && name.starts_with(char::is_uppercase);
                let by_go_name = || entries.iter().find(|(key, _)| is_go_name && key.eq_ignore_ascii_case(name));
                Ok(entries.get(name).or_else(|| Some(by_go_name()?.1)).cloned().unwrap_or_default())
            }
            _ => Err(missing(self.kind())),
        }
    }

    /// Whether it holds no text but the template's own.
    pub(crate) fn is_literal(&self) -> bool {
        match self {
            Self::String(text) => text.is_literal(),
            Self::List(items) => items.iter().all(Self::is_literal),
            Self::Map(_) | Self::Struct(_) => false,
            _ => true,
        }
    }

    /// A copy with tokens in place of all data, keys included.
    pub(crate) fn outline(&self) -> Self {
        match self {
            Self::String(text) => text.outline().into(),
            Self::List(items) => items.iter().map(Self::outline).collect(),
            Self::Map(map) => {
                Self::map(map.kind, (0..).map(text::key_token).zip(map.entries.borrow().values().map(Self::outline)))
            }
            Self::Struct(value) => value.json.outline(),
            _ => self.clone(),
        }
    }
}

/// Go's `reflect.DeepEqual`.
impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Nil, Self::Nil) => true,
            (Self::Bool(left), Self::Bool(right)) => left == right,
            (Self::Int(left), Self::Int(right)) => left == right,
            (Self::Float(left), Self::Float(right)) => left == right,
            (Self::String(left), Self::String(right)) => **left == **right,
            (Self::List(left), Self::List(right)) => left == right,
            (Self::Map(left), Self::Map(right)) => left.entries == right.entries,
            (Self::Struct(left), Self::Struct(right)) => left.json == right.json,
            _ => false,
        }
    }
}

/// Go's `%v`. A struct appears as its JSON form does.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nil => f.write_str("<nil>"),
            Self::Bool(value) => value.fmt(f),
            Self::Int(value) => value.fmt(f),
            Self::Float(value) => f.write_str(&go_float(*value)),
            Self::String(text) => f.write_str(text),
            Self::List(items) => write!(f, "[{}]", items.iter().map(Self::to_string).collect::<Vec<_>>().join(" ")),
            Self::Map(map) => {
                let entries: Vec<_> =
                    map.entries.borrow().iter().map(|(key, value)| format!("{key}:{value}")).collect();
                write!(f, "map[{}]", entries.join(" "))
            }
            Self::Struct(value) => value.json.fmt(f),
        }
    }
}

macro_rules! conversions {
    ($($type:ty => $convert:expr,)*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                $convert(value)
            }
        }
    )*};
}

conversions! {
    bool => Self::Bool,
    i64 => Self::Int,
    f64 => Self::Float,
    &str => |text| Self::String(Text::data(text)),
    String => |text: String| text.as_str().into(),
    &Value => Self::clone,
    Entries => |entries| Self::map(MapKind::Any, entries),
}

impl<T: Into<Self>> FromIterator<T> for Value {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}
