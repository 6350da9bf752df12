//! A mutation of the type JSONPatch.
//!
//! The API server's library departs from RFC 6902: a negative index counts from the end, `replace` also sets a missing
//! key, and `copy` takes a missing key for null. The operations that come out follow the standard.

use cel::common::{
    types::{CelList, CelMap, CelString},
    value::Val,
};
use json_patch::jsonptr::PointerBuf;
use serde_json::Value;
use witgate_engine_kit::tokens_of;
use witgate_semantics::kubernetes::{
    openapi::Type,
    types::{self, UnknownFields},
};

use super::{
    draft::{self, Draft},
    json,
};
use crate::value;

struct Operation<'a> {
    op: &'a str,
    path: &'a str,
    from: &'a str,
    value: Option<Value>,
}

/// Adds the operations in `result` to the draft. False if a `test` fails, which drops them all.
pub(super) fn apply(draft: &mut Draft, result: &(dyn Val + 'static)) -> Result<bool, String> {
    let items = result.downcast_ref::<CelList>().ok_or_else(|| wrong_type(result))?;
    let operations = items.inner().iter().map(|item| read(&**item)).collect::<Result<Vec<_>, _>>()?;
    for Operation { op, path, from, value } in operations {
        let missing = |path: &str| format!("the operation {op} does not apply: the object has no {path}");
        if op == "test" {
            let place = Place::find(&**draft.object()?, path, false).ok_or_else(|| missing(path))?;
            // A null in the object counts as absent, and differs from a null in the operation.
            if place.value.map(json::of).transpose()?.filter(|found| !found.is_null()) != value {
                return Ok(false);
            }
            continue;
        }
        let value = match op {
            "add" | "replace" => Some(value.unwrap_or_default()),
            "remove" => None,
            "copy" | "move" => {
                let source = Place::find(&**draft.object()?, from, false).filter(|_| !from.is_empty());
                let Place { pointer, value } = source.ok_or_else(|| missing(from))?;
                let value = value.map(json::of).transpose()?;
                if op == "move" {
                    value.as_ref().ok_or_else(|| missing(from))?;
                    draft.remove(pointer);
                }
                Some(value.unwrap_or_default())
            }
            _ => return Err(format!("there is no operation {op:.32?}")),
        };
        let is_insertion = value.is_some() && op != "replace";
        let place = Place::find(&**draft.object()?, path, is_insertion).filter(|_| op == "replace" || !path.is_empty());
        let Place { pointer, value: old } = place.ok_or_else(|| missing(path))?;
        match (old.is_some(), value) {
            (true, Some(value)) => draft.replace(pointer, value),
            (false, Some(value)) => draft.add(pointer, value),
            (true, None) => draft.remove(pointer),
            (false, None) => return Err(missing(path)),
        }
    }
    Ok(true)
}

fn wrong_type(found: &(dyn Val + 'static)) -> String {
    format!(
        "it must evaluate to a list of JSONPatch but got {}",
        value::literal_name(found).unwrap_or(found.get_type().name())
    )
}

fn read<'a>(item: &'a (dyn Val + 'static)) -> Result<Operation<'a>, String> {
    if value::literal_name(item) != Some("JSONPatch") {
        return Err(wrong_type(item));
    }
    let text = |name| match value::child(item, name).map(|field| field.downcast_ref::<CelString>()) {
        Some(text) => text.map(CelString::inner).ok_or_else(|| format!("the {name} of a JSONPatch must be a string")),
        None => Ok(""),
    };
    let value = value::child(item, "value").map(json::of).transpose()?;
    Ok(Operation { op: text("op")?, path: text("path")?, from: text("from")?, value })
}

/// A key of a map, which may be missing, or a position in a list.
struct Place<'a> {
    /// With each index counted from the start.
    pointer: PointerBuf,
    /// None for a position at which an item is inserted.
    value: Option<&'a (dyn Val + 'static)>,
}

impl<'a> Place<'a> {
    fn find(object: &'a (dyn Val + 'static), path: &str, is_insertion: bool) -> Option<Self> {
        let tokens = Some(tokens_of(path)).filter(|tokens| path.is_empty() || !tokens.is_empty())?;
        let mut place = Self { pointer: PointerBuf::new(), value: Some(object) };
        for (depth, token) in (1..).zip(&tokens) {
            let parent = place.value?;
            let Some(items) = parent.downcast_ref::<CelList>().map(CelList::inner) else {
                parent.downcast_ref::<CelMap>()?;
                place.pointer.push_back(&**token);
                place.value = value::child(parent, token);
                continue;
            };
            let inserts = is_insertion && depth == tokens.len();
            let positions = items.len() + usize::from(inserts);
            let index = if inserts && token == "-" { -1 } else { token.parse::<isize>().ok()? };
            let at = if index < 0 { positions.checked_add_signed(index)? } else { index.unsigned_abs() };
            place.pointer.push_back(Some(at).filter(|at| *at < positions)?);
            place.value = items.get(at).filter(|_| !inserts).map(|item| &**item);
        }
        Some(place)
    }
}

/// Fails if the API server could not read the draft's object as its built-in kind.
pub(super) fn check_result(draft: &mut Draft, of_object: &Type) -> Result<(), String> {
    let check = |wanted: &Type, value: &Value| types::check(wanted, value, UnknownFields::Fail);
    let fits = |operation: &json_patch::PatchOperation| {
        let of_place = || types::type_at(of_object, tokens_of(operation.path().as_str()));
        draft::value_of(operation).is_none_or(|value| of_place().is_some_and(|wanted| check(wanted, value).is_ok()))
    };
    // A later operation may have mended what an earlier one wrote.
    if draft.operations.iter().all(fits) { Ok(()) } else { check(of_object, &json::of(&**draft.object()?)?) }
}
