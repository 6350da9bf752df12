//! Dates and durations. regorus's builtins need a system clock and time zone, which a guest does not have.

use jiff::{
    Span, Timestamp, Zoned,
    civil::Date,
    tz::{TimeZone, TimeZoneDatabase},
};
use witgate_engine_kit::go;

use super::{Arguments, Builtin, Context, layout, pure};
use crate::value::{Value, number::Float};

pub(super) const BUILTINS: &[Builtin] = &[
    pure("time.parse_ns", 2, |cx, [format, text, ..]| {
        nanoseconds(cx, layout::parse(format.as_str()?, text.as_str()?)?)
    }),
    pure("time.parse_rfc3339_ns", 1, |cx, [text, ..]| nanoseconds(cx, layout::parse("RFC3339", text.as_str()?)?)),
    pure("time.parse_duration_ns", 1, |cx, [text, ..]| Some(cx.heap.integer(duration(text.as_str()?)?))),
    pure("time.format", 1, |cx, &[time, ..]| {
        let format = time.get(Value::index(2));
        let format = format.as_ref().and_then(Value::as_str).filter(|format| !format.is_empty());
        cx.string(layout::format(format.unwrap_or("RFC3339Nano"), &zoned(time)?))
    }),
    pure("time.date", 1, |cx, &[time, ..]| integers(cx, &fields(&zoned(time)?)[..3])),
    pure("time.clock", 1, |cx, &[time, ..]| integers(cx, &fields(&zoned(time)?)[3..])),
    pure("time.weekday", 1, |cx, &[time, ..]| cx.string(layout::format("Monday", &zoned(time)?))),
    pure("time.add_date", 4, add_date),
    pure("time.diff", 2, diff),
];

/// Nanoseconds, or an array of those, a time zone and a layout.
fn zoned(time: Value) -> Option<Zoned> {
    let (instant, rest) = time.as_array().map_or(Some((&time, &[][..])), <[_]>::split_first)?;
    rest.iter().take(2).try_for_each(|part| part.as_str().map(drop))?;
    let instant = i64::try_from(Float::of(*instant).filter(Float::is_integer)?.truncated()).ok()?;
    let zone = match rest.first().and_then(|zone| zone.as_str()) {
        None | Some("" | "UTC" | "Local") => TimeZone::UTC,
        Some(name) => TimeZoneDatabase::bundled().get(name).ok().filter(|zone| zone.iana_name() == Some(name))?,
    };
    Some(Timestamp::from_nanosecond(instant.into()).ok()?.to_zoned(zone))
}

fn nanoseconds(cx: &mut Context, instant: Timestamp) -> Option<Value> {
    Some(cx.heap.integer(i64::try_from(instant.as_nanosecond()).ok()?))
}

fn fields(time: &Zoned) -> [i64; 6] {
    let [month, day, hour, minute, second] =
        [time.month(), time.day(), time.hour(), time.minute(), time.second()].map(i64::from);
    [time.year().into(), month, day, hour, minute, second]
}

fn integers(cx: &mut Context, integers: &[i64]) -> Option<Value> {
    cx.array(integers.iter().filter_map(|&integer| Value::small(integer)))
}

/// As in Go, days past the end of a month run into the next.
fn add_date(cx: &mut Context, &[time, years, months, days]: &Arguments) -> Option<Value> {
    let time = zoned(time)?;
    let [year, month, day, ..] = fields(&time);
    let month = (year + years.as_small()?).checked_mul(12)?.checked_add(month - 1 + months.as_small()?)?;
    let first = Date::new(month.div_euclid(12).try_into().ok()?, month.rem_euclid(12) as i8 + 1, 1).ok()?;
    let date = first.checked_add(Span::new().try_days(day - 1 + days.as_small()?).ok()?).ok()?;
    nanoseconds(cx, date.to_datetime(time.time()).to_zoned(time.time_zone().clone()).ok()?.timestamp())
}

/// Years, months, days, hours, minutes and seconds between two times, in the first one's zone.
fn diff(cx: &mut Context, &[a, b, ..]: &Arguments) -> Option<Value> {
    let a = zoned(a)?;
    let b = zoned(b)?.with_time_zone(a.time_zone().clone());
    let (early, late) = if a > b { (b, a) } else { (a, b) };
    let mut parts: [i64; 6] = std::array::from_fn(|at| fields(&late)[at] - fields(&early)[at]);
    for (at, unit) in [(5, 60), (4, 60), (3, 24), (2, early.days_in_month().into()), (1, 12)] {
        if parts[at] < 0 {
            parts[at] += unit;
            parts[at - 1] -= 1;
        }
    }
    integers(cx, &parts)
}

/// Go's durations, such as `1h30m`, with OPA's days, weeks and years.
fn duration(text: &str) -> Option<i64> {
    const DAY: i128 = 86_400 * go::SECOND;
    go::parse_duration(text, &[("d", DAY), ("w", 7 * DAY), ("y", 365 * DAY)])
}
