//! URLs as Go reads and writes them, which is not as browsers do.

use std::net::Ipv6Addr;

use data_encoding::HEXUPPER_PERMISSIVE;

use super::Arguments;
use crate::value::{Map, MapKind, Value};

functions! {
    "urlParse" => |text: &str| to_map(&parse(text)?)?;
    "urlJoin" => |parts: &Map| join(parts)?;
}

// The punctuation that each part holds without escapes, besides `-_.~`.
const USER: &str = "$&+,;=";
const HOST: &str = "!$&'()*+,;=:[]<>\"";
const PATH: &str = "$&+,/:;=@";
const FRAGMENT: &str = "$&+,/:;=?@!()*";

type Parsed<T> = Result<T, &'static str>;

#[derive(Default)]
struct Url<'a> {
    scheme: String,
    opaque: &'a str,
    /// With its escapes.
    user: Option<String>,
    host: Vec<u8>,
    path: Vec<u8>,
    query: &'a str,
    fragment: Vec<u8>,
}

fn is_plain(byte: u8, punctuation: &str) -> bool {
    byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte) || punctuation.as_bytes().contains(&byte)
}

fn escape(text: impl AsRef<[u8]>, punctuation: &str) -> String {
    let spell =
        |byte: &u8| if is_plain(*byte, punctuation) { char::from(*byte).into() } else { format!("%{byte:02X}") };
    text.as_ref().iter().map(spell).collect()
}

fn unescape(text: &str, may_be_escaped: fn(u8) -> bool) -> Parsed<Vec<u8>> {
    let mut pieces = text.split('%').map(str::as_bytes);
    let mut out = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let decoded = piece.get(..2).and_then(|digits| HEXUPPER_PERMISSIVE.decode(digits).ok()?.pop());
        out.push(decoded.filter(|byte| may_be_escaped(*byte)).ok_or("an escape is not valid")?);
        out.extend(&piece[2..]);
    }
    Ok(out)
}

fn cut(text: &str, separator: char) -> (&str, &str) {
    text.split_once(separator).unwrap_or((text, ""))
}

fn is_number(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_digit())
}

/// Whether a path would be taken for a scheme and what follows it.
fn looks_like_scheme(path: &str) -> bool {
    cut(path, '/').0.contains(':')
}

fn parse(text: &str) -> Parsed<Url<'_>> {
    let (text, fragment) = cut(text, '#');
    if text.contains(|c: char| c.is_ascii_control()) {
        return Err("the URL holds a control character");
    }
    let (text, query) = cut(text, '?');
    let is_scheme = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
    };
    let (scheme, mut rest) = text.split_once(':').filter(|(name, _)| is_scheme(name)).unwrap_or(("", text));
    let mut url =
        Url { scheme: scheme.to_lowercase(), query, fragment: unescape(fragment, |_| true)?, ..Url::default() };
    if !scheme.is_empty() && !rest.starts_with('/') {
        return Ok(Url { opaque: rest, ..url });
    }
    if looks_like_scheme(rest) {
        return Err("the scheme is not valid");
    }
    if let Some(after) = rest.strip_prefix("//").filter(|after| !scheme.is_empty() || !after.starts_with('/')) {
        let authority = cut(after, '/').0;
        rest = &after[authority.len()..];
        let split = authority.rsplit_once('@');
        url.host = parse_host(&url.scheme, split.map_or(authority, |(_, host)| host))?;
        url.user = split.map(|(user, _)| parse_user(user)).transpose()?;
    }
    Ok(Url { path: unescape(rest, |_| true)?, ..url })
}

fn parse_user(text: &str) -> Parsed<String> {
    if !text.bytes().all(|byte| is_plain(byte, ":!$&'()*+,;=%@")) {
        return Err("the user is not valid");
    }
    let parts = text.splitn(2, ':').map(|part| Ok(escape(unescape(part, |_| true)?, USER)));
    Ok(parts.collect::<Parsed<Vec<_>>>()?.join(":"))
}

fn parse_host(scheme: &str, text: &str) -> Parsed<Vec<u8>> {
    const INVALID: &str = "the host or its port is not valid";
    let is_allowed = |byte: u8| !byte.is_ascii() || byte == b'%' || is_plain(byte, HOST);
    if !text.bytes().all(is_allowed) || text.rfind('[').is_some_and(|at| at > 0) {
        return Err(INVALID);
    }
    let Some(bracketed) = text.strip_prefix('[') else {
        // Other schemes may list several hosts, each with a port.
        let split = if matches!(scheme, "http" | "https") { text.split_once(':') } else { text.rsplit_once(':') };
        if split.is_some_and(|(_, port)| !is_number(port)) {
            return Err(INVALID);
        }
        return unescape(text, |byte| !byte.is_ascii() || byte == b'%');
    };
    let (inside, after) = bracketed.rsplit_once(']').ok_or(INVALID)?;
    let (address, zone) = inside.split_once("%25").unwrap_or((inside, "none"));
    let has_valid_port = after.is_empty() || after.strip_prefix(':').is_some_and(is_number);
    if address.parse::<Ipv6Addr>().is_err() || zone.is_empty() || !has_valid_port {
        return Err(INVALID);
    }
    unescape(text, |byte| b"% ".contains(&byte) || is_plain(byte, HOST))
}

fn to_map(url: &Url<'_>) -> Parsed<Value> {
    let text = |bytes| str::from_utf8(bytes).map_err(|_| "a decoded part is not UTF-8");
    let host = text(&url.host)?;
    let name = host.rsplit_once(':').filter(|(_, port)| is_number(port)).map_or(host, |(name, _)| name);
    let parts = [
        ("scheme", &*url.scheme),
        ("opaque", url.opaque),
        ("userinfo", url.user.as_deref().unwrap_or("")),
        ("host", host),
        ("hostname", name.strip_prefix('[').and_then(|name| name.strip_suffix(']')).unwrap_or(name)),
        ("path", text(&url.path)?),
        ("query", url.query),
        ("fragment", text(&url.fragment)?),
    ];
    Ok(Value::map(MapKind::Any, parts.map(|(key, part)| (key.to_owned(), part.into()))))
}

fn join(parts: &Map) -> Result<String, String> {
    let entries = parts.entries.borrow();
    let part = |key: &str| {
        let read = |value| Arguments(std::slice::from_ref(value)).next::<&str>();
        entries.get(key).map_or(Ok(""), read).map_err(|cause| format!("{key}: {cause}"))
    };
    let marked = |before: &str, text: &str, after: &str| match text {
        "" => String::new(),
        _ => format!("{before}{text}{after}"),
    };
    let user = match part("userinfo")? {
        "" => None,
        user => parse(&format!("scheme://{user}@host"))?.user,
    };
    let (scheme, host, path) = (part("scheme")?, part("host")?, part("path")?);
    let path = if path == "*" { path.to_owned() } else { escape(path, PATH) };
    let authority = user.map(|user| user + "@").unwrap_or_default() + &escape(host, HOST);
    let middle = match part("opaque")? {
        "" if !host.is_empty() && !path.starts_with('/') => format!("//{authority}{}", marked("/", &path, "")),
        "" if !authority.is_empty() || !scheme.is_empty() => marked("//", &(authority + &path), ""),
        "" if looks_like_scheme(&path) => format!("./{path}"),
        "" => path,
        opaque => opaque.to_owned(),
    };
    let fragment = escape(part("fragment")?, FRAGMENT);
    Ok([marked("", scheme, ":"), middle, marked("?", part("query")?, ""), marked("#", &fragment, "")].concat())
}
