//! What comes before the search for an overload: the commonest calls, and the zone of a timestamp.

use cel::common::{types::CelString, value::CowVal};

use super::time;
use crate::value::{self, Operand};

/// Gives a call's result, or leaves the call to its overloads, perhaps with other arguments.
pub(crate) type Shortcut = for<'a> fn(&mut Vec<Operand<'a>>) -> Option<Operand<'a>>;

pub(crate) fn shortcut(name: &str) -> Option<Shortcut> {
    Some(match name {
        "size" => |arguments| Some(CowVal::owned(arguments.first()?.as_sizer()?.size())),
        "startsWith" => |arguments| strings(arguments).map(|(text, start)| value::boolean(text.starts_with(start))),
        "endsWith" => |arguments| strings(arguments).map(|(text, end)| value::boolean(text.ends_with(end))),
        "string" => |arguments| arguments.pop_if(|only| only.downcast_ref::<CelString>().is_some()),
        _ if name.starts_with("get") => |arguments| time::place_in_zone(arguments).and(None),
        _ => return None,
    })
}

fn strings<'a>(arguments: &'a [Operand<'_>]) -> Option<(&'a str, &'a str)> {
    let text = |at: usize| arguments.get(at)?.downcast_ref::<CelString>().map(CelString::inner);
    text(0).zip(text(1))
}
