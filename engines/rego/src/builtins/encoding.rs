//! JSON, YAML, base64, URLs, UUIDs and digests.
//!
//! regorus refuses line breaks and unused bits in base64, and does not escape `<` in JSON. Its YAML and URL queries
//! would need more crates, and it has no digests.

use std::{collections::BTreeMap, fmt::Write};

use base64::{
    Engine as _, alphabet,
    engine::{GeneralPurpose, GeneralPurposeConfig},
};
use hmac::{
    Mac, SimpleHmac,
    digest::{Digest, core_api::BlockSizeUser},
};
use witgate_engine_kit::go::url::{self, Colons, Url};

use super::{Arguments, Builtin, Context, pure, truth};
use crate::value::{
    Value,
    json::{self, JsonError, Numbers},
    text::{to_json, write_json},
};

pub(super) const BUILTINS: &[Builtin] = &[
    pure("json.marshal", 1, |cx, &[value, ..]| cx.string(to_json(value))),
    pure("json.marshal_with_options", 2, marshal_with_options),
    pure("json.unmarshal", 1, |cx, [text, ..]| read_json(cx, text.as_str()?)),
    pure("json.is_valid", 1, |cx, [text, ..]| truth(text.as_str().and_then(|text| read_json(cx, text)).is_some())),
    pure("yaml.marshal", 1, |cx, &[value, ..]| cx.string(witgate_yaml::to_string(&to_json(value).parse().ok()?))),
    pure("yaml.unmarshal", 1, |cx, &[text, ..]| read_yaml(cx, text)),
    pure("yaml.is_valid", 1, |cx, &[text, ..]| truth(read_yaml(cx, text).is_some())),
    pure("base64.decode", 1, |cx, &[text, ..]| cx.string(String::from_utf8_lossy(&base64(text.as_str()?, &STANDARD)?))),
    pure("base64.is_valid", 1, |_, &[text, ..]| {
        truth(text.as_str().and_then(|text| base64(text, &STANDARD)).is_some())
    }),
    pure("base64url.decode", 1, |cx, [text, ..]| cx.string(String::from_utf8_lossy(&base64_url(text.as_str()?)?))),
    pure("uri.parse", 1, |cx, [text, ..]| parse_uri(cx, text.as_str()?)),
    pure("uri.is_valid", 1, |_, [text, ..]| {
        truth(text.as_str().is_some_and(|text| !text.is_empty() && Url::parse(text, Colons::Any).is_ok()))
    }),
    pure("urlquery.encode", 1, |cx, [text, ..]| cx.string(escape(text.as_str()?))),
    pure("urlquery.decode", 1, |cx, [text, ..]| cx.string(url::unescape_query(text.as_str()?).ok()?)),
    pure("urlquery.encode_object", 1, encode_query),
    pure("urlquery.decode_object", 1, decode_query),
    pure("uuid.parse", 1, parse_uuid),
    pure("crypto.md5", 1, digest::<md5::Md5>),
    pure("crypto.sha1", 1, digest::<sha1::Sha1>),
    pure("crypto.sha256", 1, digest::<sha2::Sha256>),
    pure("crypto.hmac.md5", 2, mac::<md5::Md5>),
    pure("crypto.hmac.sha1", 2, mac::<sha1::Sha1>),
    pure("crypto.hmac.sha256", 2, mac::<sha2::Sha256>),
    pure("crypto.hmac.sha512", 2, mac::<sha2::Sha512>),
    pure("crypto.hmac.equal", 2, |_, [a, b, ..]| truth(a.as_str()? == b.as_str()?)),
];

pub(super) fn read_json(cx: &mut Context, text: &str) -> Option<Value> {
    match json::parse(text, Numbers::AsWritten, &mut cx.heap, &mut cx.items) {
        Err(error @ JsonError::TooDeep) => cx.fail(None, error.to_string()),
        result => result.ok(),
    }
}

/// A copy with arrays for sets, and with only strings for keys.
pub(super) fn as_json(cx: &mut Context, value: Value) -> Option<Value> {
    read_json(cx, &to_json(value))
}

/// The first document.
fn read_yaml(cx: &mut Context, text: Value) -> Option<Value> {
    use witgate_yaml::Cause;
    match witgate_yaml::parse_with(text.as_str()?, witgate_yaml::Options { last_key_wins: true, ..Default::default() })
    {
        Ok(documents) => documents.first().map_or(Some(Value::NULL), |first| read_json(cx, &first.value.to_string())),
        Err(error) if matches!(error.cause, Cause::TooDeep | Cause::TooManyAliases) => cx.fail(None, error.to_string()),
        Err(_) => None,
    }
}

fn marshal_with_options(cx: &mut Context, &[value, options, ..]: &Arguments) -> Option<Value> {
    let mut pretty = None;
    let mut prefix = None;
    let mut indent = None;
    for [key, setting] in options.as_object()? {
        match key.as_str()? {
            "pretty" => pretty = Some(setting.as_bool()?),
            "prefix" => prefix = Some(setting.as_str()?),
            "indent" => indent = Some(setting.as_str()?),
            _ => return None,
        }
    }
    let layout = pretty.unwrap_or(prefix.or(indent).is_some()).then(|| (prefix.unwrap_or(""), indent.unwrap_or("\t")));
    let mut out = String::from(layout.map_or("", |(prefix, _)| prefix));
    write_json(&mut out, value, layout);
    cx.string(out)
}

const LENIENT: GeneralPurposeConfig = GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true);
pub(super) const STANDARD: GeneralPurpose = GeneralPurpose::new(&alphabet::STANDARD, LENIENT);
const URL_SAFE: GeneralPurpose = GeneralPurpose::new(&alphabet::URL_SAFE, LENIENT);

/// Go skips line breaks and ignores unused bits.
pub(super) fn base64(text: &str, engine: &GeneralPurpose) -> Option<Vec<u8>> {
    engine.decode(text.replace(['\r', '\n'], "")).ok()
}

/// Its padding may be left out.
pub(super) fn base64_url(text: &str) -> Option<Vec<u8>> {
    let padding = if text.ends_with('=') { Some("") } else { [Some(""), None, Some("=="), Some("=")][text.len() % 4] };
    base64(&[text, padding?].concat(), &URL_SAFE)
}

fn parse_uri(cx: &mut Context, text: &str) -> Option<Value> {
    let url = Url::parse(text, Colons::Any).ok()?;
    let (hostname, port) = url.hostname_and_port();
    let raw_path = if url.path.raw.is_empty() { &url.path.decoded } else { url.path.raw.as_bytes() };
    let parts = [
        ("scheme", url.scheme.as_bytes()),
        ("hostname", hostname),
        ("port", port),
        ("path", &url.path.decoded),
        ("raw_path", raw_path),
        ("raw_query", url.query.as_bytes()),
        ("fragment", &url.fragment.decoded),
    ];
    let present = parts.into_iter().filter(|(_, part)| !part.is_empty());
    let entry = |(key, part)| [cx.heap.string(key), cx.heap.string(&String::from_utf8_lossy(part))];
    let mut entries: Vec<_> = present.map(entry).collect();
    Some(cx.heap.object(&mut entries))
}

fn escape(text: &str) -> String {
    let mut out = String::new();
    for byte in text.bytes() {
        match byte {
            b' ' => out.push('+'),
            _ if byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte) => out.push(byte.into()),
            _ => _ = write!(out, "%{byte:02X}"),
        }
    }
    out
}

fn encode_query(cx: &mut Context, [query, ..]: &Arguments) -> Option<Value> {
    let mut pairs = Vec::new();
    for [key, values] in query.as_object()? {
        for value in values.as_items().unwrap_or(std::slice::from_ref(values)) {
            pairs.push(format!("{}={}", escape(key.as_str()?), escape(value.as_str()?)));
        }
    }
    cx.string(pairs.join("&"))
}

fn decode_query(cx: &mut Context, [text, ..]: &Arguments) -> Option<Value> {
    let mut query = BTreeMap::<_, Vec<_>>::new();
    for pair in url::query_pairs(text.as_str()?) {
        let (key, value) = pair?;
        query.entry(key).or_default().push(value);
    }
    let entries: Vec<_> = query.iter().map(|(key, values)| [cx.heap.string(key), cx.heap.strings(values)]).collect();
    Some(cx.heap.sorted_object(&entries))
}

fn parse_uuid(cx: &mut Context, [text, ..]: &Arguments) -> Option<Value> {
    /// From the start of the Gregorian calendar to the Unix epoch, in units of 100 ns.
    const EPOCH: i64 = 122_192_928_000_000_000;
    let text = text.as_str()?;
    let text = match text.len() {
        38 => text.get(1..37)?,
        45 => text.get(9..).filter(|_| text[..9].eq_ignore_ascii_case("urn:uuid:"))?,
        _ => text,
    };
    let digits =
        if text.split('-').map(str::len).eq([8, 4, 4, 4, 12]) { text.replace('-', "") } else { text.to_owned() };
    let bits = u128::from_str_radix(&digits, 16).ok().filter(|_| digits.len() == 32 && !digits.starts_with('+'))?;
    let bytes = bits.to_be_bytes();
    let heap = &mut cx.heap;
    let variant = ["Reserved", "RFC4122", "Microsoft", "Future"][bytes[8].leading_ones().min(3) as usize];
    let version = bytes[6] >> 4;
    let mut fields = vec![("variant", heap.string(variant)), ("version", heap.integer(version))];
    if matches!(version, 1 | 2) {
        let ticks = (bits >> 96 | (bits >> 80 & 0xffff) << 32 | (bits >> 64 & 0xfff) << 48) as i64;
        let node = bytes[10..].iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join("-");
        let address =
            ["global:unicast", "global:multicast", "local:unicast", "local:multicast"][usize::from(bytes[10] & 3)];
        fields.extend([
            ("time", heap.integer((ticks - EPOCH).wrapping_mul(100))),
            ("nodeid", heap.string(&node)),
            ("macvariables", heap.string(address)),
            ("clocksequence", heap.integer((bits >> 48 & 0x3fff) as u16)),
        ]);
    }
    if version == 2 {
        let known = ["Person", "Group", "Org"].get(usize::from(bytes[9]));
        let domain = known.map_or_else(|| format!("Domain{}", bytes[9]), |name| (*name).to_owned());
        fields.extend([("id", heap.integer((bits >> 96) as u32)), ("domain", heap.string(&domain))]);
    }
    let mut entries: Vec<_> = fields.into_iter().map(|(name, value)| [heap.string(name), value]).collect();
    Some(heap.object(&mut entries))
}

fn hex(cx: &mut Context, bytes: &[u8]) -> Option<Value> {
    cx.written(|out| bytes.iter().try_for_each(|byte| write!(out, "{byte:02x}")).ok())
}

fn digest<D: Digest>(cx: &mut Context, [text, ..]: &Arguments) -> Option<Value> {
    hex(cx, &D::digest(text.as_str()?))
}

fn mac<D: Digest + BlockSizeUser>(cx: &mut Context, [text, key, ..]: &Arguments) -> Option<Value> {
    let mac = SimpleHmac::<D>::new_from_slice(key.as_str()?.as_bytes()).ok()?;
    hex(cx, &mac.chain_update(text.as_str()?).finalize().into_bytes())
}
