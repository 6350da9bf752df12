//! Builtins that touch the world outside the policy: the log, the clock and randomness.
//!
//! regorus takes the clock and randomness from the system, not from the request. Its `trace` returns the text, not
//! true.

use std::hash::BuildHasher;

use super::{Arguments, Builtin, Context, impure, pure};
use crate::value::{Value, text::write_bare};

/// The host applies its own, usually lower, limit.
const MAX_LOG_BYTES: usize = 256 << 10;

pub(super) const BUILTINS: &[Builtin] = &[
    impure("internal.print", 1, print),
    pure("trace", 1, |_, [note, ..]| note.as_str().map(|_| Value::TRUE)),
    impure("time.now_ns", 0, |cx, _| Some(cx.heap.integer(cx.now))),
    impure("rand.intn", 2, |cx, [key, bound, ..]| {
        let key = key.as_str()?;
        let bound = bound.as_i64()?.unsigned_abs();
        let drawn = random(cx, (key, bound)).checked_rem(bound).unwrap_or(0);
        Some(cx.heap.integer(drawn))
    }),
    impure("uuid.rfc4122", 1, |cx, [key, ..]| {
        let key = key.as_str()?;
        let high = random(cx, (key, 0u8)) & !0xf000 | 0x4000;
        let low = random(cx, (key, 1u8)) >> 2 | 1 << 63;
        let hex = format!("{high:016x}{low:016x}");
        cx.string([&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
    }),
];

/// The same key gives the same number throughout a request.
fn random(cx: &Context, key: impl std::hash::Hash) -> u64 {
    foldhash::quality::FixedState::with_seed(cx.seed).hash_one(key)
}

/// Each argument arrives as the set of its values. A line is printed for each combination.
fn print(cx: &mut Context, [sets, ..]: &Arguments) -> Option<Value> {
    let sets = sets.as_array()?.iter().map(|set| set.as_set()).collect::<Option<Vec<_>>>()?;
    let mut chosen = vec![0; sets.len()];
    while cx.log.len() < MAX_LOG_BYTES {
        for (index, (set, &at)) in sets.iter().zip(&chosen).enumerate() {
            if index > 0 {
                cx.log.push(' ');
            }
            match set.get(at) {
                Some(&value) => write_bare(&mut cx.log, value),
                None => cx.log.push_str("<undefined>"),
            }
        }
        cx.log.push('\n');
        let Some(next) = (0..sets.len()).rfind(|&index| chosen[index] + 1 < sets[index].len()) else { break };
        chosen[next] += 1;
        chosen[next + 1..].fill(0);
    }
    cx.log.truncate(cx.log.ceil_char_boundary(MAX_LOG_BYTES));
    Some(Value::TRUE)
}
