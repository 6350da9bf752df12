//! Hidden functions that [`compile`](crate::compile) puts around operands, where the interpreter alone would differ
//! from Kubernetes. No expression can spell their names.

use cel::{
    Env, ExecutionError,
    common::{
        types::{CelBool, CelDouble, CelMap, CelOptional, CelString, CelTimestamp, DYN_TYPE},
        value::CowVal,
    },
};
use witgate_engine_kit::go_float;

use super::{Declared, function};
use crate::value::Shared;

/// Makes a map [`Shared`].
pub(crate) const SHARE: &str = "@share";
/// True of any value: `has(variables.x)` fails if the variable does.
pub(crate) const PRESENT: &str = "@present";
/// For `has` and `.?`, a null or a scalar has no fields, where reading one would be an error.
pub(crate) const WITH_FIELDS: &str = "@withFields";
/// For `string`, a double is spelt as Go spells it.
pub(crate) const PRINTABLE: &str = "@printable";
/// For `getHours` and the like, a timestamp is in UTC and not in the zone that it was written in.
pub(crate) const IN_UTC: &str = "@inUtc";

pub(super) fn declare(environment: &mut Env) -> Declared {
    macro_rules! adapters {
        ($($name:ident => |$value:ident| $body:expr;)*) => {$(
            function(environment, $name, vec![DYN_TYPE], |mut arguments| {
                let $value = arguments.pop().ok_or(ExecutionError::MissingArgumentOrTarget)?;
                Ok($body)
            })?;
        )*};
    }
    adapters! {
        SHARE => |map| CowVal::owned(Shared(map.into_owned().into()));
        PRESENT => |_value| CowVal::owned(CelBool::from(true));
        WITH_FIELDS => |value| with_fields(value);
        PRINTABLE => |value| match value.downcast_ref::<CelDouble>() {
            Some(double) => CowVal::owned(CelString::from(go_float(*double.inner()))),
            None => value,
        };
        IN_UTC => |value| match value.downcast_ref::<CelTimestamp>() {
            Some(time) => CowVal::owned(CelTimestamp::from(time.inner().to_utc().fixed_offset())),
            None => value,
        };
    }
    Ok(())
}

fn with_fields<'b, 'v>(value: CowVal<'b, 'v>) -> CowVal<'b, 'v> {
    match value.downcast_ref::<CelOptional>().map(CelOptional::inner) {
        Some(Some(inner)) if inner.as_indexer().is_none() => CowVal::owned(CelOptional::none()),
        None if value.as_indexer().is_none() => CowVal::owned(CelMap::default()),
        _ => value,
    }
}
