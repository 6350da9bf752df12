//! Go's own functions, and sprig's for defaults and failure.

use std::cmp::Ordering;

use crate::value::{MapKind, Value};

functions! {
    "not" "empty" => |value: &Value| !value.is_true();
    "eq" => |left: &Value, first: &Value, others: Vec<&Value>| equals_any(left, std::iter::once(first).chain(others))?;
    "ne" => |left: &Value, right: &Value| !equals_any(left, [right])?;
    "lt" => |left: &Value, right: &Value| compare(left, right)?.is_lt();
    "le" => |left: &Value, right: &Value| compare(left, right)?.is_le();
    "gt" => |left: &Value, right: &Value| compare(left, right)?.is_gt();
    "ge" => |left: &Value, right: &Value| compare(left, right)?.is_ge();
    "len" => |value: &Value| length(value)? as i64;
    "index" => |value: &Value, keys: Vec<&Value>| keys.into_iter().try_fold(value.clone(), index)?;
    "print" => |values: Vec<&Value>| print(&values);
    "println" => |values: Vec<&Value>| values.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ") + "\n";
    "printf" => |format: &str, values: Vec<&Value>| printf(format, &values)?;
    "html" => |values: Vec<&Value>| gotmpl::html_escape(&print(&values));
    "js" => |values: Vec<&Value>| gotmpl::js_escape(&print(&values));
    "urlquery" => |values: Vec<&Value>| gotmpl::url_encode(&print(&values));

    "default" => |default: &Value, given: Vec<&Value>| given.first().copied().filter(|given| given.is_true()).unwrap_or(default);
    "coalesce" => |values: Vec<&Value>| values.into_iter().find(|value| value.is_true()).unwrap_or(&Value::Nil);
    "all" => |values: Vec<&Value>| values.into_iter().all(Value::is_true);
    "any" => |values: Vec<&Value>| values.into_iter().any(Value::is_true);
    "ternary" => |yes: &Value, no: &Value, condition: bool| if condition { yes } else { no };
    "required" => |message: &str, value: &Value| Some(value).filter(|value| ![Value::Nil, "".into()].contains(value)).ok_or(message)?;
    "fail" => |message: &str| None::<Value>.ok_or(message)?;
    "kindOf" => |value: &Value| value.kind();
    "kindIs" => |kind: &str, value: &Value| value.kind() == kind;
    "deepEqual" => |left: &Value, right: &Value| left == right;
}

fn equals_any<'a>(left: &Value, others: impl IntoIterator<Item = &'a Value>) -> Result<bool, String> {
    for right in others {
        let is_equal = match (left, right) {
            (Value::Nil, _) | (_, Value::Nil) | (Value::Bool(_), Value::Bool(_)) => left == right,
            _ => compare(left, right)?.is_eq(),
        };
        if is_equal {
            return Ok(true);
        }
    }
    Ok(false)
}

fn compare(left: &Value, right: &Value) -> Result<Ordering, String> {
    let order = match (left, right) {
        (Value::Int(left), Value::Int(right)) => left.partial_cmp(right),
        (Value::Float(left), Value::Float(right)) => left.partial_cmp(right),
        (Value::String(left), Value::String(right)) => (**left).partial_cmp(right),
        _ => None,
    };
    order.ok_or_else(|| format!("incompatible types for comparison: {} and {}", left.kind(), right.kind()))
}

fn length(value: &Value) -> Result<usize, String> {
    match value {
        Value::String(text) => Ok(text.len()),
        Value::List(items) => Ok(items.len()),
        Value::Map(map) => Ok(map.entries.borrow().len()),
        other => Err(format!("a value of kind {} has no length", other.kind())),
    }
}

fn index(value: Value, key: &Value) -> Result<Value, String> {
    let position = |at: i64| usize::try_from(at).unwrap_or(usize::MAX);
    let found = match (&value, key) {
        (Value::Map(map), Value::String(key)) => {
            let zero = || if map.kind == MapKind::Strings { "".into() } else { Value::Nil };
            Some(map.entries.borrow().get(&**key).cloned().unwrap_or_else(zero))
        }
        (Value::List(items), Value::Int(at)) => items.get(position(*at)).cloned(),
        (Value::String(text), Value::Int(at)) => text.as_bytes().get(position(*at)).map(|byte| i64::from(*byte).into()),
        (Value::Nil, _) => return Err("the value to index is missing".to_owned()),
        _ => return Err(format!("can't index a {} with a {}", value.kind(), key.kind())),
    };
    found.ok_or_else(|| "index out of range".to_owned())
}

/// Puts a space between two values of which neither is a string.
fn print(values: &[&Value]) -> String {
    let is_string = |at: usize| matches!(values[at], Value::String(_));
    let separator = |at| if at == 0 || is_string(at - 1) || is_string(at) { "" } else { " " };
    values.iter().enumerate().map(|(at, value)| format!("{}{value}", separator(at))).collect()
}

/// `gotmpl` offers its `printf` only to templates.
fn printf(format: &str, values: &[&Value]) -> Result<String, String> {
    let operands: String = (0..=values.len()).map(|at| format!(" (index . {at})")).collect();
    // Its `%v` spells large floats differently from Go's.
    let mut verbs = verbs(format);
    let operand = |value: &&Value| match (verbs.next(), value) {
        (Some('v'), Value::Float(_) | Value::List(_) | Value::Map(_)) => convert(&value.to_string().into()),
        _ => convert(value),
    };
    let data = std::iter::once(convert(&format.into())).chain(values.iter().map(operand)).collect();
    gotmpl::execute(&format!("{{{{printf{operands}}}}}"), &gotmpl::Value::List(data)).map_err(|error| error.to_string())
}

/// The verb for each operand in turn, up to the first that picks its operands. One with a precision is `.`.
fn verbs(format: &str) -> impl Iterator<Item = char> {
    let mut rest = format.chars();
    let next = move || {
        rest.find(|c| *c == '%')?;
        rest.find(|c| !c.is_ascii_digit() && !"+-# ".contains(*c)).filter(|verb| !"[*".contains(*verb))
    };
    std::iter::from_fn(next).filter(|verb| *verb != '%')
}

fn convert(value: &Value) -> gotmpl::Value {
    match value {
        Value::Nil => gotmpl::Value::Nil,
        Value::Bool(value) => gotmpl::Value::Bool(*value),
        Value::Int(value) => gotmpl::Value::Int(*value),
        Value::Float(value) => gotmpl::Value::Float(*value),
        Value::String(text) => gotmpl::Value::String((**text).into()),
        Value::List(items) => gotmpl::Value::List(items.iter().map(convert).collect()),
        Value::Map(map) => {
            let entries = map.entries.borrow().iter().map(|(key, value)| ((**key).into(), convert(value))).collect();
            gotmpl::Value::Map(std::sync::Arc::new(entries))
        }
        Value::Struct(value) => convert(&value.json),
    }
}
