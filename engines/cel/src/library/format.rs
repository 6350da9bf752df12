//! `string.format` in the version that Kubernetes has, which quotes strings inside lists and groups digits.

use cel::{
    Env,
    common::{
        types::{CelDouble, CelList, CelMap, CelString, Kind},
        value::{CowVal, Val},
    },
};
use witgate_engine_kit::go_float;

use super::Declared;
use crate::fault::describe;

pub(super) fn declare(environment: &mut Env) -> Declared {
    overloads! { environment;
        method "@format" => |template: CelString, arguments: CelList| format(template, arguments)?;
    }
    Ok(())
}

/// Text to copy, and the clause that follows it.
fn clauses(mut template: &str) -> Result<Vec<(&str, Option<&str>)>, String> {
    let mut parts = Vec::new();
    while let Some(start) = template.find('%') {
        let after = &template[start + 1..];
        let precision =
            after.strip_prefix('.').map_or(0, |rest| 1 + rest.bytes().take_while(u8::is_ascii_digit).count());
        let end = start + precision + 2;
        parts.push(match after[precision..].chars().next() {
            Some('%') if precision == 0 => (&template[..=start], None),
            Some('s' | 'd' | 'f' | 'b' | 'x' | 'X' | 'o') => (&template[..start], Some(&template[start..end])),
            Some(verb) => return Err(format!("the formatting clause %{verb} is not supported")),
            None => return Err("the format ends within a clause".to_owned()),
        });
        template = &template[end..];
    }
    parts.push((template, None));
    Ok(parts)
}

pub(super) fn check(template: &str) -> Result<(), String> {
    clauses(template).map(drop)
}

fn format(template: &str, arguments: &CelList<'_>) -> Result<String, String> {
    let (mut out, mut arguments) = (String::new(), arguments.inner().iter());
    for (text, clause) in clauses(template)? {
        out.push_str(text);
        let Some(clause) = clause else { continue };
        let value = &**arguments.next().ok_or("the format has more clauses than arguments")?;
        out.push_str(&match (clause.chars().last(), value.get_type().kind()) {
            (Some('s'), Kind::List | Kind::Map) => member(value)?,
            (Some('s'), Kind::Double) => {
                value.downcast_ref::<CelDouble>().map(|value| go_float(*value.inner())).unwrap_or_default()
            }
            (Some('d'), Kind::Double) => return Err("decimal clause can only be used on integers".to_owned()),
            (Some('f'), Kind::Double) => grouped(&standard(clause, value)?),
            (Some('f'), _) => return Err("fixed-point clause can only be used on doubles".to_owned()),
            _ => standard(clause, value)?,
        });
    }
    Ok(out)
}

/// One clause, as the `cel` crate formats it.
fn standard(clause: &str, value: &dyn Val) -> Result<String, String> {
    let arguments =
        vec![CowVal::owned(CelString::from(clause)), CowVal::owned(CelList::from(vec![value.clone_as_boxed()]))];
    let function = super::environment().function("format").and_then(|format| format.find_overload(true, &arguments));
    let text = function.ok_or("no such overload")?(arguments).map_err(|error| describe(&error))?;
    Ok(text.downcast_ref::<CelString>().map(|text| text.to_string()).unwrap_or_default())
}

/// A list or map, or a value inside one.
fn member(value: &dyn Val) -> Result<String, String> {
    if let Some(list) = value.downcast_ref::<CelList>() {
        let items = list.inner().iter().map(|item| member(&**item));
        return Ok(format!("[{}]", items.collect::<Result<Vec<_>, _>>()?.join(", ")));
    }
    if let Some(map) = value.downcast_ref::<CelMap>() {
        let entries = map.inner().iter().map(|(key, value)| Ok((member(key.inner())?, member(&**value)?)));
        let mut entries = entries.collect::<Result<Vec<_>, String>>()?;
        entries.sort();
        return Ok(format!(
            "{{{}}}",
            entries.iter().map(|(key, value)| format!("{key}:{value}")).collect::<Vec<_>>().join(", ")
        ));
    }
    let quoted = || standard("%s", value).map(|text| serde_json::Value::from(text).to_string());
    Ok(match value.get_type().kind() {
        Kind::Double => standard("%f", value)?,
        Kind::String => quoted()?,
        Kind::Bytes => format!("b{}", quoted()?),
        Kind::Duration => format!("duration({})", quoted()?),
        Kind::Timestamp => format!("timestamp({})", quoted()?),
        _ => standard("%s", value)?,
    })
}

/// Puts commas between the thousands.
fn grouped(number: &str) -> String {
    let (whole, fraction) = number.split_at(number.find('.').unwrap_or(number.len()));
    let mut out = String::new();
    for (at, c) in whole.char_indices() {
        if (whole.len() - at) % 3 == 0 && out.ends_with(|c: char| c.is_ascii_digit()) {
            out.push(',');
        }
        out.push(c);
    }
    out + fraction
}
