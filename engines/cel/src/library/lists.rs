//! Kubernetes's list functions, and those that give or take optional values.

use std::cmp::Ordering;

use cel::{
    Env, ExecutionError,
    common::{
        types::{CelInt, CelList, CelOptional, DYN_TYPE, LIST_TYPE},
        value::{CowVal, Val},
    },
};

use super::{Declared, Outcome, method};
use crate::{fault::describe, value};

const NO_OVERLOAD: &str = "no such overload";

pub(super) fn declare(environment: &mut Env) -> Declared {
    overloads! { environment;
        method "isSorted" => |list: CelList| is_sorted(list)?;
        method "sum" => |list: CelList| sum(list)?;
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

/// The crate's own is a closure, which only its interpreter can call.
fn range(length: i64) -> Outcome<'static> {
    const LONGEST: i64 = 1_000_000;
    if length > LONGEST {
        return Err(format!("a range has at most {LONGEST} items"));
    }
    Ok(value::list((0..length).map(|at| Box::new(CelInt::from(at)) as value::Value)))
}

fn compare(left: &dyn Val, right: &dyn Val) -> Result<Ordering, String> {
    left.as_comparer().and_then(|left| left.compare(right).ok()).ok_or_else(|| NO_OVERLOAD.to_owned())
}

fn is_sorted(list: &CelList<'_>) -> Result<bool, String> {
    list.windows(2).try_fold(true, |sorted, pair| Ok(sorted && compare(&*pair[0], &*pair[1])?.is_le()))
}

fn sum<'v>(list: &CelList<'v>) -> Outcome<'v> {
    let Some((first, rest)) = list.split_first() else { return Ok(Box::new(CelInt::from(0))) };
    if !matches!(first.get_type().name(), "int" | "uint" | "double" | "google.protobuf.Duration") {
        return Err(NO_OVERLOAD.to_owned());
    }
    rest.iter().try_fold(first.clone(), |sum, item| {
        sum.as_adder().ok_or(NO_OVERLOAD)?.add(&**item).map(CowVal::into_owned).map_err(|error| describe(&error))
    })
}

/// The first item that never compares as `loses` to a later one.
fn extreme<'v>(list: &CelList<'v>, name: &str, loses: Ordering) -> Outcome<'v> {
    let (first, rest) = list.split_first().ok_or_else(|| format!("{name} called on empty list"))?;
    rest.iter().try_fold(first, |best, item| Ok(if compare(&**best, &**item)? == loses { item } else { best })).cloned()
}

fn unwrap<'v>(list: &CelList<'v>) -> Outcome<'v> {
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
