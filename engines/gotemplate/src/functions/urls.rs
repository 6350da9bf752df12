//! Sprig's functions on URLs.

use witgate_engine_kit::go::url::{Colons, Escaped, Url};

use super::Arguments;
use crate::value::{Map, MapKind, Value};

functions! {
    "urlParse" => |text: &str| to_map(&parse(text)?)?;
    "urlJoin" => |parts: &Map| join(parts)?;
}

fn parse(text: &str) -> Result<Url, String> {
    Url::parse(text, Colons::OneForHttp).map_err(|error| error.to_string())
}

fn to_map(url: &Url) -> Result<Value, &'static str> {
    let text = |bytes| str::from_utf8(bytes).map_err(|_| "a decoded part is not UTF-8");
    let parts = [
        ("scheme", &*url.scheme),
        ("opaque", &url.opaque),
        ("userinfo", url.user.as_deref().unwrap_or("")),
        ("host", text(&url.host)?),
        ("hostname", text(url.hostname_and_port().0)?),
        ("path", text(&url.path.decoded)?),
        ("query", &url.query),
        ("fragment", text(&url.fragment.decoded)?),
    ];
    Ok(Value::map(MapKind::Any, parts.map(|(key, part)| (key.to_owned(), part.into()))))
}

fn join(parts: &Map) -> Result<String, String> {
    let entries = parts.entries.borrow();
    let part = |key: &str| {
        let read = |value| Arguments(std::slice::from_ref(value)).next::<&str>();
        entries.get(key).map_or(Ok(""), read).map_err(|cause| format!("{key}: {cause}"))
    };
    let user = match part("userinfo")? {
        "" => None,
        user => parse(&format!("scheme://{user}@host"))?.user,
    };
    let url = Url {
        scheme: part("scheme")?.to_owned(),
        opaque: part("opaque")?.to_owned(),
        user,
        host: part("host")?.into(),
        path: Escaped::plain(part("path")?),
        query: part("query")?.to_owned(),
        fragment: Escaped::plain(part("fragment")?),
        ..Url::default()
    };
    Ok(url.to_string())
}
