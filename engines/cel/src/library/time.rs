//! Durations and timestamps as Go has them. The `cel` crate's have other ranges and spellings.

use cel::{
    Env,
    common::{
        types::{CelDuration, CelOptional, CelString, CelTimestamp},
        value::{CowVal, Val},
    },
};
use chrono::{DateTime, FixedOffset, NaiveDate, TimeDelta};
use witgate_engine_kit::go;

use super::{Declared, regex::whole};
use crate::value::{Operand, Value};

/// The first second of the year 1 and the last of 9999.
const SECONDS: std::ops::RangeInclusive<i64> = -62_135_596_800..=253_402_300_799;
const INVALID_DURATION: &str = "type conversion error from 'string' to 'google.protobuf.Duration'";
const INVALID_TIMESTAMP: &str = "type conversion error from 'string' to 'google.protobuf.Timestamp'";

pub(super) fn declare(environment: &mut Env) -> Declared {
    overloads! { environment;
        function "@duration" => |text: CelString| duration(go::parse_duration(text, &[]).ok_or(INVALID_DURATION)?);
        function "@timestamp" => |text: CelString| timestamp(parse_timestamp(text).ok_or(INVALID_TIMESTAMP)?);
        function "@int" => |span: CelDuration| nanoseconds(span);
        function "@string" => |span: CelDuration| duration_text(span);
        function "@string" => |time: CelTimestamp| timestamp_text(time);
        method "@getHours" => |span: CelDuration| in_units(span, 3_600) as i64;
        method "@getMinutes" => |span: CelDuration| in_units(span, 60) as i64;
        method "@getSeconds" => |span: CelDuration| in_units(span, 1) as i64;
        function "@optional.ofNonZeroValue" => |time: CelTimestamp| unless_zero(time);
    }
    Ok(())
}

pub(crate) fn duration(nanoseconds: i64) -> Value {
    Box::new(CelDuration::from(TimeDelta::nanoseconds(nanoseconds)))
}

fn timestamp(time: DateTime<FixedOffset>) -> Value {
    Box::new(CelTimestamp::from(time))
}

/// Arithmetic refuses a duration that does not fit.
pub(crate) fn nanoseconds(span: &CelDuration) -> i64 {
    span.num_nanoseconds().unwrap_or(i64::MAX)
}

/// The duration in units of `seconds`, with the rounding of Go's `Hours`, `Minutes` and `Seconds`.
fn in_units(span: &CelDuration, seconds: i64) -> f64 {
    let all = nanoseconds(span);
    let unit = seconds * go::SECOND as i64;
    (all / unit) as f64 + (all % unit) as f64 / unit as f64
}

pub(crate) fn duration_text(span: &CelDuration) -> String {
    format!("{}s", in_units(span, 1))
}

/// The timestamp as text, in the zone that it was written in.
pub(crate) fn timestamp_text(time: &CelTimestamp) -> String {
    let time = time.inner();
    let fraction = format!(".{:09}", time.timestamp_subsec_nanos());
    let zone = if time.offset().local_minus_utc() == 0 { "Z".to_owned() } else { time.offset().to_string() };
    let seconds = time.format("%Y-%m-%dT%H:%M:%S").to_string();
    format!("{}{}{zone}", seconds.trim_start_matches('+'), fraction.trim_end_matches('0').trim_end_matches('.'))
}

/// Go takes an hour of one digit and a comma before the fraction, and no leap second.
fn parse_timestamp(text: &str) -> Option<DateTime<FixedOffset>> {
    let pattern = whole(r"(\d{4}-\d\d-\d\d)T(\d\d?):(\d\d):(\d\d)(?:[.,](\d+))?(?:Z|([-+])(\d\d):(\d\d))")?;
    let parts = pattern.captures(text)?;
    let part = |at: usize| parts.get(at).map_or("0", |part| part.as_str());
    let number = |at: usize| part(at).parse::<u32>().ok();
    let fraction = format!("{:0<9.9}", part(5)).parse().ok()?;
    let local = part(1).parse::<NaiveDate>().ok()?.and_hms_nano_opt(number(2)?, number(3)?, number(4)?, fraction)?;
    let offset = number(7).filter(|hours| *hours <= 24)? * 3_600 + number(8).filter(|minutes| *minutes <= 60)? * 60;
    let offset = if part(6) == "-" { -(offset as i32) } else { offset as i32 };
    let time = (local - TimeDelta::seconds(offset.into())).and_utc();
    let zoned = FixedOffset::east_opt(offset).map_or(time.fixed_offset(), |zone| time.with_timezone(&zone));
    SECONDS.contains(&time.timestamp()).then_some(zoned)
}

/// Go's zero time is the start of the year 1.
fn unless_zero(time: &CelTimestamp) -> Value {
    let is_zero = time.inner().timestamp() == *SECONDS.start() && time.inner().timestamp_subsec_nanos() == 0;
    Box::new(CelOptional::from((!is_zero).then(|| time.clone_as_boxed())))
}

/// Prepares the arguments of `getHours` and the like. A timestamp is read in UTC unless a zone is given, and an offset
/// may have any number of hours and minutes.
pub(super) fn place_in_zone(arguments: &mut Vec<Operand<'_>>) -> Option<()> {
    let mut time = arguments.first()?.downcast_ref::<CelTimestamp>()?.inner().to_utc();
    if let Some(zone) = arguments.get(1) {
        let zone = zone.downcast_ref::<CelString>()?.inner();
        if zone != "Local" {
            let (hours, minutes) = zone.split_once(':')?;
            let [hours, minutes] = [hours, minutes].map(|count| count.parse::<i32>().ok().map(i64::from));
            let minutes = hours? * 60 + if zone.starts_with('-') { -minutes? } else { minutes? };
            time = time.checked_add_signed(TimeDelta::try_minutes(minutes)?)?;
        }
    }
    *arguments = vec![CowVal::Owned(timestamp(time.fixed_offset()))];
    Some(())
}
