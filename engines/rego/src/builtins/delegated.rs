//! The builtins that regorus runs, on copies of their arguments.

use regorus::unstable::{BUILTINS as LIBRARY, Expr, Ref, Source, Span};

use super::{Builtin, Context, pure};
use crate::value::{Heap, Value, View, number};

macro_rules! delegated {
    ($($name:literal / $arity:literal),* $(,)?) => {
        &[
            $(pure($name, $arity, |cx, arguments| call(cx, $name, &arguments[..$arity])),)*
        ]
    };
}

pub(super) const BUILTINS: &[Builtin] = delegated![
    "base64.encode" / 1,
    "base64url.encode" / 1,
    "base64url.encode_no_pad" / 1,
    "graph.reachable" / 2,
    "hex.decode" / 1,
    "hex.encode" / 1,
    "json.patch" / 2,
    "strings.count" / 2,
    "strings.reverse" / 1,
    "trim_left" / 2,
    "trim_right" / 2,
    "trim_space" / 1,
];

fn call(cx: &mut Context, name: &str, arguments: &[Value]) -> Option<Value> {
    // regorus wants each argument's syntax too, though only for error messages, which go unread.
    let span =
        Span { source: Source::from_contents(String::new(), String::new()).ok()?, line: 1, col: 1, start: 0, end: 0 };
    let syntax =
        vec![Ref::new(Expr::Null { span: span.clone(), value: regorus::Value::Null, eidx: 0 }); arguments.len()];
    let arguments = arguments.iter().map(|&argument| export(argument)).collect::<Option<Vec<_>>>()?;
    import(&mut cx.heap, &LIBRARY.get(name)?.0(&span, &syntax, &arguments, true).ok()?)
}

fn export(value: Value) -> Option<regorus::Value> {
    use regorus::value::{Object, Set};
    Some(match value.view() {
        View::Null => regorus::Value::Null,
        View::Bool(truth) => truth.into(),
        View::Integer(integer) => integer.into(),
        View::Decimal(text) => regorus::Value::from_numeric_string(text).ok()?,
        View::String(text) => text.into(),
        View::Array(items) => items.iter().map(|&item| export(item)).collect::<Option<Vec<_>>>()?.into(),
        View::Set(items) => items.iter().map(|&item| export(item)).collect::<Option<Set>>()?.into(),
        View::Object(entries) => {
            entries.iter().map(|&[key, value]| export(key).zip(export(value))).collect::<Option<Object>>()?.into()
        }
    })
}

fn import(heap: &mut Heap, value: &regorus::Value) -> Option<Value> {
    let mut all = |values: &mut dyn Iterator<Item = &regorus::Value>| {
        values.map(|value| import(heap, value)).collect::<Option<Vec<_>>>()
    };
    Some(match value {
        regorus::Value::Undefined => return None,
        regorus::Value::Null => Value::NULL,
        regorus::Value::Bool(truth) => (*truth).into(),
        regorus::Value::String(text) => heap.string(text),
        regorus::Value::Number(number) => heap.number(&match number.as_big() {
            Some(integer) => integer.to_string(),
            None => number::format_shortest(number.as_f64().filter(|float| float.is_finite())?, 21),
        }),
        regorus::Value::Array(items) => all(&mut items.iter()).map(|items| heap.array(&items))?,
        regorus::Value::Set(items) => all(&mut items.iter()).map(|mut items| heap.set(&mut items))?,
        regorus::Value::Object(entries) => {
            let mut parts = all(&mut entries.iter().flat_map(|(key, value)| [key, value]))?;
            heap.object(parts.as_chunks_mut().0)
        }
    })
}
