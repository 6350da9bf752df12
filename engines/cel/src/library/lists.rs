//! Kubernetes's list functions, and those that give or take optional values.

use std::cmp::Ordering;

use cel::{
    Env, ExecutionError,
    common::{
        types::{CelDouble, CelInt, CelList, CelOptional, CelUInt, DYN_TYPE, Kind, LIST_TYPE},
        value::{CowVal, Val},
    },
};

use super::{Declared, OverloadResult, method, time};
use crate::{
    fault::Fault,
    operators,
    tree::Arithmetic,
    value::{self, Value},
};

const NO_OVERLOAD: &str = "no such overload";

pub(super) fn declare(environment: &mut Env) -> Declared {
    overloads! { environment;
        method "isSorted" => |list: CelList| is_sorted(list)?;
        method "sum" => |list: CelList| sum(list, None)?;
        method "sum of UInt" => |list: CelList| sum(list, Some(Kind::UInt))?;
        method "sum of Double" => |list: CelList| sum(list, Some(Kind::Double))?;
        method "sum of Duration" => |list: CelList| sum(list, Some(Kind::Duration))?;
        method "min" => |list: CelList| extreme(list, "min", Ordering::Greater)?;
        method "max" => |list: CelList| extreme(list, "max", Ordering::Less)?;
        method "first" => |list: CelList| list.first().cloned();
        method "last" => |list: CelList| list.last().cloned();
        method "unwrapOpt" => |list: CelList| unwrap(list)?;
        function "@lists.range" => |length: CelInt| range(*length.inner())?;
        function "optional.unwrap" => |list: CelList| unwrap(list)?;
    }
    method(environment, "indexOf", vec![LIST_TYPE, DYN_TYPE], |arguments| index(&arguments, false))?;
    method(environment, "lastIndexOf", vec![LIST_TYPE, DYN_TYPE], |arguments| index(&arguments, true))
}

/// The `cel` crate's `lists.range` is a closure, which only its interpreter can call.
fn range(length: i64) -> OverloadResult<'static> {
    const LONGEST: i64 = 1_000_000;
    if length > LONGEST {
        return Err(format!("a range has at most {LONGEST} items"));
    }
    Ok(value::list((0..length).map(|at| Box::new(CelInt::from(at)) as Value)))
}

/// Kubernetes passes over two items that can each be ordered, but not against each other.
fn compare(left: &dyn Val, right: &dyn Val) -> Result<Option<Ordering>, String> {
    Ok(right.as_comparer().and(left.as_comparer()).ok_or(NO_OVERLOAD)?.compare(right).ok())
}

fn is_sorted(list: &CelList<'_>) -> Result<bool, String> {
    let Some(mut previous) = list.first() else { return Ok(true) };
    for item in list.iter() {
        if compare(&**previous, &**item)? == Some(Ordering::Greater) {
            return Ok(false);
        }
        previous = item;
    }
    Ok(true)
}

/// `kind` is that of the items, where it is known before evaluation. Otherwise the first item decides.
fn sum<'v>(list: &CelList<'v>, kind: Option<Kind>) -> OverloadResult<'v> {
    let zero: Value = match kind.or(list.first().map(|first| first.get_type().kind())) {
        None | Some(Kind::Int) => Box::new(CelInt::from(0)),
        Some(Kind::UInt) => Box::new(CelUInt::from(0)),
        Some(Kind::Double) => Box::new(CelDouble::from(0.0)),
        Some(Kind::Duration) => time::duration(0),
        _ => return Err(NO_OVERLOAD.to_owned()),
    };
    let sum = list
        .iter()
        .try_fold(zero as Box<dyn Val + 'v>, |sum, item| operators::compute(Arithmetic::Add, &*sum, &**item));
    sum.map_err(|Fault(cause)| cause.into_owned())
}

/// The first item that never compares as `loses` to a later one.
fn extreme<'v>(list: &CelList<'v>, name: &str, loses: Ordering) -> OverloadResult<'v> {
    let first = list.first().ok_or_else(|| format!("{name} called on empty list"))?;
    list.iter()
        .try_fold(first, |best, item| Ok(if compare(&**best, &**item)? == Some(loses) { item } else { best }))
        .cloned()
}

fn unwrap<'v>(list: &CelList<'v>) -> OverloadResult<'v> {
    let mut present = Vec::new();
    for item in list.inner() {
        present.extend(item.downcast_ref::<CelOptional>().ok_or(NO_OVERLOAD)?.inner().map(Val::clone_as_boxed));
    }
    Ok(Box::new(CelList::from(present)))
}

fn index<'b, 'v>(arguments: &[CowVal<'b, 'v>], from_end: bool) -> Result<CowVal<'b, 'v>, ExecutionError> {
    let [list, wanted] = arguments else { return Err(ExecutionError::MissingArgumentOrTarget) };
    let items = list.downcast_ref::<CelList>().ok_or(ExecutionError::MissingArgumentOrTarget)?.inner();
    let mut equal = items.iter().enumerate().filter(|(_, item)| item.equals(&**wanted));
    let found = if from_end { equal.next_back() } else { equal.next() };
    Ok(CowVal::owned(CelInt::from(found.map_or(-1, |(at, _)| at as i64))))
}
