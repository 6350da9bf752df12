//! What comes before the search for an overload: the commonest calls, and those where the `cel` crate differs from
//! Kubernetes.

use cel::common::{
    types::{CelDouble, CelString, CelTimestamp},
    value::CowVal,
};
use witgate_engine_kit::go_float;

use crate::value::{self, Operand};

/// Gives a call's result, or leaves the call to its overloads, perhaps with other arguments.
pub(crate) type Shortcut = for<'a> fn(&mut Vec<Operand<'a>>) -> Option<Operand<'a>>;

pub(crate) fn shortcut(name: &str) -> Option<Shortcut> {
    Some(match name {
        "size" => |arguments| Some(CowVal::owned(arguments.first()?.as_sizer()?.size())),
        "startsWith" => |arguments| strings(arguments).map(|(text, start)| value::boolean(text.starts_with(start))),
        "endsWith" => |arguments| strings(arguments).map(|(text, end)| value::boolean(text.ends_with(end))),
        "string" => string,
        _ if name.starts_with("get") => in_utc,
        _ => return None,
    })
}

fn strings<'a>(arguments: &'a [Operand<'_>]) -> Option<(&'a str, &'a str)> {
    let text = |at: usize| arguments.get(at)?.downcast_ref::<CelString>().map(CelString::inner);
    text(0).zip(text(1))
}

/// A double is spelt as Go spells it.
fn string<'a>(arguments: &mut Vec<Operand<'a>>) -> Option<Operand<'a>> {
    match arguments.first()?.downcast_ref::<CelDouble>() {
        Some(double) => Some(value::string(go_float(*double.inner())).into()),
        None => arguments.pop_if(|only| only.downcast_ref::<CelString>().is_some()),
    }
}

/// For `getHours` and the like, a timestamp is in UTC and not in the zone that it was written in.
#[allow(clippy::ptr_arg, reason = "it is a Shortcut")]
fn in_utc<'a>(arguments: &mut Vec<Operand<'a>>) -> Option<Operand<'a>> {
    let time = arguments.first()?.downcast_ref::<CelTimestamp>()?.inner().to_utc();
    arguments[0] = CowVal::owned(CelTimestamp::from(time.fixed_offset()));
    None
}
