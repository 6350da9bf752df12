//! The filters that authors know from Helm and Ansible.

use std::rc::Rc;

use base64::{Engine, engine::general_purpose::STANDARD};
use minijinja::{
    Environment, Error, State, Value, context,
    value::{Kwargs, Rest, ValueKind, ValueOrKwargs},
};
use serde_json::Value as Json;
use sha2::{Digest, Sha256};
use witgate_engine_kit::regex::{self, Captures, Regex};

use crate::{
    capture,
    data::{from_json, to_json, to_text},
    invalid,
    text::{Form, Piece, Printed},
};

pub(crate) fn register(environment: &mut Environment<'_>) {
    macro_rules! filters {
        ($($($name:literal)|+ => $filter:expr,)*) => { $($(environment.add_filter($name, $filter);)+)* };
    }
    filters! {
        "tojson" | "to_json" | "toJson" => json,
        "toyaml" | "to_yaml" | "toYaml" => yaml,
        "quote" => quote,
        "fromjson" | "from_json" | "fromJson" => parse_json,
        "fromyaml" | "from_yaml" | "fromYaml" => parse_yaml,
        "b64encode" | "b64enc" => b64encode,
        "b64decode" | "b64dec" => b64decode,
        "sha256" | "sha256sum" => sha256,
        "regex_replace" => regex_replace,
        "regex_search" => regex_search,
        "regex_findall" => regex_findall,
        "regex_escape" => regex::escape,
        "combine" => combine,
        "dict2items" => dict2items,
        "items2dict" => items2dict,
        "required" | "mandatory" => required,
    }
    environment.add_test("search", |text: &str, pattern: &str| Ok(regex(pattern)?.is_match(text)));
    environment.add_test("match", |text: &str, pattern: &str| {
        Ok(regex(pattern)?.find(text).is_some_and(|found| found.start() == 0))
    });
    environment.add_function("fail", |message: String| Err::<(), _>(invalid(message)));
    // It would print every variable, looked-up Secrets among them.
    environment.remove_global("debug");
}

/// Text that is the value again where it stands bare in the YAML.
fn encoded(state: &mut State, value: Json, text: &str, form: Form) -> Value {
    capture::remember(state, vec![Piece::Printed(Printed::encoded(value, text, form))])
}

fn json(state: &mut State, value: &Value, indent: Option<usize>, named: Kwargs) -> Result<Value, Error> {
    let indent = indent.or(named.get("indent")?);
    named.assert_all_used()?;
    let value = to_json(value)?;
    let text = match indent {
        None => value.to_string(),
        Some(width) => {
            let pretty = format!("{value:#}");
            let level = " ".repeat(width.min(16));
            let reindent = |line: &str| level.repeat((line.len() - line.trim_start().len()) / 2) + line.trim_start();
            pretty.split_inclusive('\n').map(reindent).collect()
        }
    };
    Ok(encoded(state, value, &text, Form::Encoded))
}

fn yaml(state: &mut State, value: &Value) -> Result<Value, Error> {
    let value = to_json(value)?;
    let text = witgate_yaml::to_string(&value);
    Ok(encoded(state, value, text.strip_suffix('\n').unwrap_or(&text), Form::Block))
}

fn quote(state: &mut State, value: &Value) -> Result<Value, Error> {
    let string = Json::from(to_text(value)?);
    let text = string.to_string();
    Ok(encoded(state, string, &text, Form::Encoded))
}

fn parse_json(text: &str) -> Result<Value, Error> {
    let json = serde_json::from_str(text).map_err(|error| invalid(format!("from_json: {error}")))?;
    Ok(from_json(&json))
}

fn parse_yaml(text: &str) -> Result<Value, Error> {
    match &witgate_yaml::parse(text).map_err(|error| invalid(format!("from_yaml: {error}")))?[..] {
        [] => Ok(().into()),
        [document] => Ok(from_json(&document.value)),
        _ => Err(invalid("from_yaml: the text holds more than one document")),
    }
}

fn b64encode(value: &Value) -> Result<String, Error> {
    Ok(STANDARD.encode(to_text(value)?))
}

fn b64decode(text: &str) -> Result<String, Error> {
    let bytes = STANDARD.decode(text).map_err(|_| invalid("b64decode: the text is not base64"))?;
    String::from_utf8(bytes).map_err(|_| invalid("b64decode: the result is not UTF-8"))
}

fn sha256(value: &Value) -> Result<String, Error> {
    Ok(format!("{:x}", Sha256::digest(to_text(value)?)))
}

fn regex(pattern: &str) -> Result<Rc<Regex>, Error> {
    regex::compile(pattern).map_err(invalid)
}

/// As in Python, the replacement names groups as `\1` or `\g<name>`.
fn regex_replace(text: &str, pattern: &str, replacement: Option<&str>) -> Result<String, Error> {
    let escaped = replacement.unwrap_or("").replace('$', "$$");
    let replacement = regex(r"\\(?:(\d+)|g<(\w+)>|\\)")?.replace_all(&escaped, |reference: &Captures| {
        reference.get(1).or(reference.get(2)).map_or("\\".to_owned(), |group| format!("${{{}}}", group.as_str()))
    });
    Ok(regex(pattern)?.replace_all(text, &*replacement).into_owned())
}

fn regex_search(text: &str, pattern: &str) -> Result<Value, Error> {
    Ok(regex(pattern)?.find(text).map(|found| found.as_str()).into())
}

/// As in Python: each match, or its one group, or the list of its groups.
fn regex_findall(text: &str, pattern: &str) -> Result<Value, Error> {
    let result = |found: Captures| {
        let mut groups = found.iter().map(|group| Value::from(group.map_or("", |group| group.as_str())));
        if found.len() <= 2 { groups.nth(found.len() - 1).into() } else { groups.skip(1).collect::<Value>() }
    };
    Ok(regex(pattern)?.captures_iter(text).map(result).collect())
}

fn combine(first: &Value, others: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let others = others.into_values();
    let (others, named): (&[Value], Kwargs) = minijinja::value::from_args(&others)?;
    let recursive = named.get::<Option<bool>>("recursive")?.unwrap_or(false);
    named.assert_all_used()?;
    let mut all = Json::Object(serde_json::Map::new());
    for map in std::iter::once(first).chain(others) {
        match to_json(map)? {
            map @ Json::Object(_) => merge(&mut all, map, if recursive { usize::MAX } else { 1 }),
            _ => return Err(invalid(format!("combine takes maps, not a {}", map.kind()))),
        }
    }
    Ok(from_json(&all))
}

fn merge(target: &mut Json, source: Json, levels: usize) {
    match (target, source) {
        (Json::Object(target), Json::Object(source)) if levels > 0 => {
            for (key, value) in source {
                merge(target.entry(key).or_insert(Json::Null), value, levels - 1);
            }
        }
        (target, source) => *target = source,
    }
}

fn dict2items(map: &Value) -> Result<Value, Error> {
    if map.kind() != ValueKind::Map {
        return Err(invalid(format!("dict2items takes a map, not a {}", map.kind())));
    }
    map.try_iter()?.map(|key| Ok(context! { value => map.get_item(&key)?, key })).collect()
}

fn items2dict(items: Vec<Value>) -> Result<Value, Error> {
    let entries = items.iter().map(|item| Ok((to_text(&item.get_attr("key")?)?, to_json(&item.get_attr("value")?)?)));
    Ok(from_json(&entries.collect::<Result<Json, Error>>()?))
}

fn required(value: &Value, message: Option<&str>) -> Result<Value, Error> {
    let is_missing = value.is_undefined() || value.is_none() || value.as_str() == Some("");
    if is_missing { Err(invalid(message.unwrap_or("a required value is missing"))) } else { Ok(value.clone()) }
}
