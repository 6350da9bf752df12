//! A mutation of the type ApplyConfiguration, which is merged into the object as by server-side apply.

use std::{
    collections::{BTreeMap, BTreeSet},
    ptr,
    sync::OnceLock,
};

use cel::common::{
    types::{CelList, CelMap},
    value::Val,
};
use json_patch::jsonptr::PointerBuf;
use serde_json::Value;
use witgate_engine_kit::tokens_of;
use witgate_semantics::kubernetes::{
    openapi::Type,
    types::{self, UnknownFields, resolved, type_below},
};

use super::{draft::Draft, json, schema::Schema};
use crate::value;

type Live<'a> = &'a (dyn Val + 'static);
/// The fields that identify an item of a list, each with its default or null. A set has none.
type Keys = BTreeMap<String, Value>;

/// A constant configuration as JSON, with the first built-in kind that it has been found to fit.
#[derive(Default)]
pub(crate) struct CheckedConstant(OnceLock<(&'static Type, Value)>);

/// Adds to the draft the operations that merge `result` into its object. `constant` is given if `result` never changes.
pub(super) fn merge(
    draft: &mut Draft,
    result: Live<'_>,
    schema: &Schema,
    constant: Option<&CheckedConstant>,
) -> Result<(), String> {
    let of_object = schema.of_object();
    let configuration = match constant.and_then(|constant| constant.0.get()) {
        Some((fitted, configuration)) if ptr::eq(*fitted, of_object) => configuration.clone(),
        _ => checked(result, of_object)?,
    };
    if let (Some(constant), Schema::BuiltIn(of_object)) = (constant, schema) {
        constant.0.get_or_init(|| (of_object, configuration.clone()));
    }
    let live = draft.object()?.clone();
    Merger { draft, path: PointerBuf::new() }.merge(of_object, Some(&*live), configuration)
}

fn checked(result: Live<'_>, of_object: &Type) -> Result<Value, String> {
    let mut fields = json::of_configuration(result)?;
    fields.retain(|name, _| name != "apiVersion" && name != "kind");
    let configuration = Value::Object(fields);
    types::check(of_object, &configuration, UnknownFields::Fail)?;
    check_mergeable(of_object, &configuration, true)?;
    Ok(configuration)
}

/// Fails on a null, on an item without a key of its own, and on an atomic part, of which a merge would lose the rest.
/// The API server looks for atomic parts only where `is_declared`: along declared fields and the items of lists.
fn check_mergeable(of_value: &Type, value: &Value, is_declared: bool) -> Result<(), String> {
    let of_value = resolved(of_value);
    let is_atomic = match (of_value, value) {
        (Type::Object(object), _) => object.atomic,
        (Type::List(list), _) => list.keys.is_none(),
        (Type::Any, Value::Array(_)) => true,
        _ => false,
    };
    match value {
        Value::Null => Err(": null cannot be applied; remove a field with a JSONPatch".to_owned()),
        _ if is_atomic && is_declared => Err(": is atomic, and cannot be merged; set it with a JSONPatch".to_owned()),
        Value::Object(fields) => fields.iter().try_for_each(|(name, field)| {
            let is_declared =
                is_declared && matches!(of_value, Type::Object(object) if object.fields.contains_key(name));
            let of_field = type_below(of_value, name).unwrap_or(&Type::Unknown);
            check_mergeable(of_field, field, is_declared).map_err(|rest| format!(".{name}{rest}"))
        }),
        Value::Array(items) => {
            let (of_items, mut seen) = (type_below(of_value, "").unwrap_or(&Type::Unknown), BTreeSet::new());
            items.iter().enumerate().try_for_each(|(at, item)| {
                match keys_of(of_value).map(|keys| key_of_json(keys, item)) {
                    Some(None) => Err(": has no key".to_owned()),
                    Some(Some(key)) if !seen.insert(key.clone()) => Err(": has the key of an earlier item".to_owned()),
                    _ => check_mergeable(of_items, item, is_declared),
                }
                .map_err(|rest| format!("[{at}]{rest}"))
            })
        }
        _ => Ok(()),
    }
}

fn keys_of(of_value: &Type) -> Option<&Keys> {
    if let Type::List(list) = of_value { list.keys.as_ref() } else { None }
}

/// An item's identity as text, from the fields that `field` gives. None if it has none of them.
fn key_of(keys: &Keys, field: impl Fn(&str) -> Option<Value>) -> Option<String> {
    let parts: Vec<_> = keys.iter().map(|(name, default)| field(name).unwrap_or_else(|| default.clone())).collect();
    parts.iter().any(|part| !part.is_null()).then(|| Value::from(parts).to_string())
}

fn key_of_json(keys: &Keys, item: &Value) -> Option<String> {
    if keys.is_empty() {
        return (!item.is_object() && !item.is_array()).then(|| item.to_string());
    }
    key_of(keys, |name| item.get(name).cloned())
}

fn key_of_live(keys: &Keys, item: Live<'_>) -> Option<String> {
    if keys.is_empty() {
        return key_of_json(keys, &json::of(item).ok()?);
    }
    key_of(keys, |name| json::of(value::child(item, name)?).ok())
}

/// Where an item of a merged list comes from.
enum Item {
    /// By its position in the object's list.
    Live(usize),
    New(Value),
}

struct Merger<'a> {
    draft: &'a mut Draft,
    path: PointerBuf,
}

impl Merger<'_> {
    fn merge(&mut self, of_value: &Type, live: Option<Live<'_>>, given: Value) -> Result<(), String> {
        let of_value = resolved(of_value);
        let is_atomic = matches!(of_value, Type::Object(object) if object.atomic);
        match (given, live, keys_of(of_value)) {
            (Value::Object(fields), Some(live), _) if !is_atomic && live.downcast_ref::<CelMap>().is_some() => {
                for (name, field) in fields {
                    self.path.push_back(&*name);
                    self.merge(
                        type_below(of_value, &name).unwrap_or(&Type::Unknown),
                        value::child(live, &name),
                        field,
                    )?;
                    self.path.pop_back();
                }
            }
            (Value::Array(items), _, Some(_)) if items.is_empty() => {}
            (Value::Array(items), Some(live), Some(keys)) if let Some(list) = live.downcast_ref::<CelList>() => {
                let order = self.pair(type_below(of_value, "").unwrap_or(&Type::Unknown), keys, list.inner(), items)?;
                self.arrange(order, list.inner().len())?;
            }
            (given, None, _) => self.draft.add(self.path.clone(), given),
            (given, Some(live), _) if json::of(live)? != given => self.draft.replace(self.path.clone(), given),
            _ => {}
        }
        Ok(())
    }

    /// Merges each given item into the object's item with the same key, and gives the order of the whole list.
    ///
    /// The given items keep their order. Before each come the object's other items, as far as the next that both have.
    fn pair(
        &mut self,
        of_items: &Type,
        keys: &Keys,
        live: &[value::Value],
        given: Vec<Value>,
    ) -> Result<Vec<Item>, String> {
        let live_keys: Vec<_> = live.iter().map(|item| key_of_live(keys, &**item)).collect();
        let given_keys: Vec<_> = given.iter().map(|item| key_of_json(keys, item)).collect();
        // None for a key that several items have, as variables in `env` may. The given item replaces them all.
        let mut positions = BTreeMap::new();
        for (at, key) in live_keys.iter().enumerate() {
            positions.entry(key).and_modify(|position| *position = None).or_insert(Some(at));
        }
        let named: BTreeSet<_> = given_keys.iter().collect();
        let mut shared = given_keys.iter().filter(|key| positions.contains_key(key)).peekable();
        let mut rest = live_keys.iter().enumerate().peekable();
        let unless_named = |(at, key): (usize, &Option<String>)| (!named.contains(key)).then_some(Item::Live(at));
        let mut order = Vec::new();
        for (key, item) in given_keys.iter().zip(given) {
            let next_shared = shared.peek().copied();
            order.extend(
                std::iter::from_fn(|| rest.next_if(|(_, key)| Some(*key) != next_shared)).filter_map(unless_named),
            );
            if shared.next_if_eq(&key).is_some() {
                rest.next();
            }
            order.push(match positions.get(key).copied().flatten() {
                Some(at) => {
                    self.path.push_back(at);
                    self.merge(of_items, Some(&*live[at]), item)?;
                    self.path.pop_back();
                    Item::Live(at)
                }
                None => Item::New(item),
            });
        }
        order.extend(rest.filter_map(unless_named));
        Ok(order)
    }

    /// Puts the list at the current path, which has `length` items, into this order.
    fn arrange(&mut self, order: Vec<Item>, length: usize) -> Result<(), String> {
        let positions = order.iter().filter_map(|item| if let Item::Live(at) = item { Some(*at) } else { None });
        if positions.eq(0..length) {
            for (at, item) in order.into_iter().enumerate() {
                if let Item::New(item) = item {
                    self.draft.add(self.path.with_trailing_token(at), item);
                }
            }
            return Ok(());
        }
        let object: Live<'_> = &**self.draft.object()?;
        let list = tokens_of(self.path.as_str()).iter().try_fold(object, |parent, token| value::child(parent, token));
        let merged = list.map(json::of).transpose()?.unwrap_or_default();
        let items = order.into_iter().map(|item| match item {
            Item::Live(at) => merged[at].clone(),
            Item::New(item) => item,
        });
        self.draft.replace(self.path.clone(), items.collect());
        Ok(())
    }
}
