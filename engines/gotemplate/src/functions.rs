//! The table of functions, and how they are called.

/// A table of functions, from closures whose parameters are [`Parameter`]s. A body may use `?` on text.
macro_rules! functions {
    ($($($name:literal)+ => |$($parameter:ident: $type:ty),*| $body:expr;)*) => {
        pub(super) const FUNCTIONS: super::Table = &[$((&[$($name),+], |values| {
            #[allow(unused_mut, reason = "a function may have no parameters")]
            let mut arguments = super::Arguments(values);
            $(let $parameter: $type = arguments.next()?;)*
            arguments.end()?;
            Ok($body.into())
        })),*];
    };
}

mod builtins;
mod collections;
mod encodings;
mod numbers;
mod strings;
mod toml;
mod urls;
mod versions;
mod words;

use std::collections::BTreeMap;

use crate::{
    text::Text,
    value::{Map, Value},
};

type Function = fn(&[Value]) -> Result<Value, String>;
type Table = &'static [(&'static [&'static str], Function)];

/// The interpreter runs these itself.
const SPECIAL: [&str; 6] = ["and", "or", "include", "lookup", "lookupImage", "lookupSignatures"];

/// These arrange their arguments as text, so the outline of the result is their result for the arguments' outlines.
/// The result of any other function is wholly data, unless all that it was given is the template's own.
const KEEP_OUTLINE: &str = "cat indent join lower mustToJson mustToPrettyJson mustToRawJson nindent print printf println \
    quote replace squote toJson toPrettyJson toRawJson toString toYaml trim trimAll trimPrefix trimSuffix upper";

const NOT_DETERMINISTIC: &str = "ago bcrypt date dateInZone dateModify date_in_zone date_modify encryptAES env expandenv \
    genCA genCAWithKey genPrivateKey genSelfSignedCert genSelfSignedCertWithKey genSignedCert genSignedCertWithKey \
    getHostByName htmlDate htmlDateInZone htpasswd now randAlpha randAlphaNum randAscii randBytes randInt randNumeric \
    shuffle uuidv4";

/// The most items or bytes that a function makes from a number alone.
const LARGEST_COUNT: usize = 1 << 20;

/// Each function, and whether it keeps outlines.
pub(crate) struct Functions(BTreeMap<&'static str, (Function, bool)>);

/// The names of all functions that a template may call.
pub fn names() -> Vec<&'static str> {
    Functions::default().0.into_keys().chain(SPECIAL).collect()
}

impl Default for Functions {
    fn default() -> Self {
        let tables = [
            builtins::FUNCTIONS,
            collections::FUNCTIONS,
            encodings::FUNCTIONS,
            numbers::FUNCTIONS,
            strings::FUNCTIONS,
            toml::FUNCTIONS,
            urls::FUNCTIONS,
            versions::FUNCTIONS,
            words::FUNCTIONS,
        ];
        let named =
            tables.into_iter().flatten().flat_map(|(names, function)| names.iter().map(|name| (*name, *function)));
        Self(named.map(|(name, function)| (name, (function, is_listed(KEEP_OUTLINE, name)))).collect())
    }
}

fn is_listed(list: &str, name: &str) -> bool {
    list.split(' ').any(|listed| listed == name)
}

impl Functions {
    pub(crate) fn check(&self, name: &str) -> Result<(), String> {
        match name {
            _ if self.0.contains_key(name) || SPECIAL.contains(&name) => Ok(()),
            _ if is_listed(NOT_DETERMINISTIC, name) => {
                Err(format!("function {name:?} is not available: its result would differ from one render to the next"))
            }
            "tpl" => Err("function \"tpl\" is not available: data is never rendered".to_owned()),
            _ => Err(format!("function {name:?} is not defined")),
        }
    }

    pub(crate) fn call(&self, name: &str, values: &[Value]) -> Result<Value, String> {
        let (function, keeps_outline) = self.0.get(name).ok_or("not defined")?;
        Ok(match function(values)? {
            Value::String(text) if values.iter().all(Value::is_literal) => Value::String(Text::literal(&text)),
            Value::String(text) if *keeps_outline => {
                let outline = function(&values.iter().map(Value::outline).collect::<Vec<_>>())?;
                Value::String(text.with_outline(&outline.to_string()))
            }
            other => other,
        })
    }
}

/// The arguments that are still to be read.
pub(crate) struct Arguments<'a>(pub(crate) &'a [Value]);

impl<'a> Arguments<'a> {
    pub(crate) fn next<T: Parameter<'a>>(&mut self) -> Result<T, String> {
        T::take(self)
    }

    pub(crate) fn end(self) -> Result<(), &'static str> {
        if self.0.is_empty() { Ok(()) } else { Err("too many arguments") }
    }
}

pub(crate) trait Parameter<'a>: Sized {
    fn take(arguments: &mut Arguments<'a>) -> Result<Self, String>;
}

impl<'a> Parameter<'a> for &'a Value {
    fn take(arguments: &mut Arguments<'a>) -> Result<Self, String> {
        arguments.0.split_off_first().ok_or_else(|| "too few arguments".to_owned())
    }
}

/// Takes all the remaining arguments.
impl<'a, T: Parameter<'a>> Parameter<'a> for Vec<T> {
    fn take(arguments: &mut Arguments<'a>) -> Result<Self, String> {
        (0..arguments.0.len()).map(|_| arguments.next()).collect()
    }
}

macro_rules! parameters {
    ($($type:ty, $expected:literal: $pattern:pat => $value:expr;)*) => {$(
        impl<'a> Parameter<'a> for $type {
            fn take(arguments: &mut Arguments<'a>) -> Result<Self, String> {
                match arguments.next::<&Value>()? {
                    $pattern => Ok($value),
                    Value::Nil => Err(format!("expected {}, but the value is missing", $expected)),
                    other => Err(format!("expected {}, got {}", $expected, other.kind())),
                }
            }
        }
    )*};
}

parameters! {
    &'a str, "string": Value::String(text) => text;
    i64, "int": Value::Int(value) => *value;
    bool, "bool": Value::Bool(value) => *value;
    &'a [Value], "list": Value::List(items) => items;
    &'a Map, "map": Value::Map(map) => map;
}

/// A number of items or bytes to make.
fn count(number: impl TryInto<usize>) -> Result<usize, String> {
    let count = number.try_into().ok().filter(|count| *count <= LARGEST_COUNT);
    count.ok_or_else(|| format!("a count must be between 0 and {LARGEST_COUNT}"))
}
