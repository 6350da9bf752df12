//! The values of `format` that OPA checks.

use std::net::IpAddr;

use witgate_engine_kit::go::url::{Colons, Url};

use crate::builtins::{Context, layout, patterns::matches};

const DATE: &str = "2006-01-02";
const TIME: &str = "15:04:05";
const ZONED_TIME: &str = "15:04:05Z07:00";
const POINTER: &str = "(?:/(?:[^~]|~[01])*)?";

/// Every text fits a format that is unknown.
pub(super) fn fits(cx: &mut Context, format: &str, text: &str) -> bool {
    let mut is = |pattern: &str, text: &str| matches(cx, &format!("^(?:{pattern})$"), text) == Some(true);
    // The last day of 9999 is past the last timestamp. The year 1999 has the same days.
    let time = || text.strip_prefix("9999-").map_or_else(|| text.to_owned(), |rest| format!("1999-{rest}"));
    let is_time = |layouts: &[&str]| layouts.iter().any(|one| layout::parse(one, &time()).is_some());
    let url = || Url::parse(text, Colons::Any).ok().filter(|_| !text.contains('\\'));
    match format {
        "date" => is_time(&[DATE]),
        "time" => is_time(&[TIME, ZONED_TIME]),
        "date-time" => is_time(&[DATE, TIME, ZONED_TIME, "2006-01-02T15:04:05Z07:00"]),
        "hostname" => text.len() < 256 && text.split('.').all(is_label),
        "email" | "idn-email" => is(&address(), text),
        "ipv4" => text.parse::<IpAddr>().is_ok() && text.contains('.'),
        "ipv6" => text.parse::<IpAddr>().is_ok() && text.contains(':'),
        "uri" | "iri" => url().is_some_and(|url| !url.scheme.is_empty()),
        "uri-reference" | "iri-reference" => url().is_some(),
        "uri-template" => url().is_some_and(|url| {
            let last = |brace| url.path.decoded.iter().rposition(|byte| *byte == brace);
            last(b'{') <= last(b'}')
        }),
        "uuid" => is("[[:xdigit:]]{8}(?:-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}", text),
        "json-pointer" => is(POINTER, text),
        "relative-json-pointer" => is(&format!("(?:0|[1-9][0-9]*)(?:#|{POINTER})"), text),
        "regex" => matches(cx, text, "").is_some(),
        _ => true,
    }
}

fn is_label(label: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
    (1..64).contains(&label.len()) && label.bytes().all(is_allowed) && label.trim_matches('-') == label
}

/// A mailbox of RFC 5322, with or without a display name, and with a comment at most at its end.
fn address() -> String {
    const IN_ATOM: &str = r#"[^\x00-\x20\x7f()<>\[\]:;@\\,."]"#;
    const IN_QUOTES: &str = r#"(?:[^\x00-\x08\x0a-\x1f\x7f"\\]|\\[^\x00-\x08\x0a-\x1f\x7f])"#;
    const SPACE: &str = r"[ \t]*";
    let dotted = format!(r"{IN_ATOM}+(?:\.{IN_ATOM}+)*");
    let plain = format!(r#"{SPACE}(?:{dotted}|"{IN_QUOTES}+")@{SPACE}(?:{dotted}|\[[[:xdigit:].:]+\])"#);
    format!(r#"(?:{plain}|(?:[ \t.]|{IN_ATOM}|"{IN_QUOTES}*")*<{plain}>){SPACE}(?:\([^()]*\){SPACE})*"#)
}
