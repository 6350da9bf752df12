//! URLs as Go reads them, which normalises far less than a browser does.

use std::collections::BTreeMap;

use cel::{Env, common::types::CelString};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use super::{Declared, regex::matches_whole};
use crate::value::{self, Value};

/// What Go escapes in a path.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~')
    .remove(b'$')
    .remove(b'&')
    .remove(b'+')
    .remove(b',')
    .remove(b'/')
    .remove(b':')
    .remove(b';')
    .remove(b'=')
    .remove(b'@');

#[derive(Clone, Debug, Default, PartialEq)]
struct Url {
    scheme: String,
    user: String,
    host: String,
    path: String,
    query: String,
    fragment: String,
}

opaque!(Url, "kubernetes.URL");

pub(super) fn declare(environment: &mut Env) -> Declared {
    overloads! { environment;
        function "url" => |text: CelString| Url::with_fragment(text).ok_or("URL parse error during conversion from string")?;
        function "isURL" => |text: CelString| is_url(text);
        method "getScheme" => |url: Url| &*url.scheme;
        method "getHost" => |url: Url| &*url.host;
        method "getHostname" => |url: Url| url.host_and_port().0;
        method "getPort" => |url: Url| url.host_and_port().1;
        method "getEscapedPath" => |url: Url| url.escaped_path();
        method "getQuery" => |url: Url| url.query_map();
    }
    Ok(())
}

pub(super) fn is_url(text: &str) -> bool {
    Url::parse(text).is_some()
}

fn has_valid_escapes(text: &str) -> bool {
    text.split('%')
        .skip(1)
        .all(|rest| rest.get(..2).is_some_and(|digits| digits.bytes().all(|c| c.is_ascii_hexdigit())))
}

fn decode(text: &str) -> Option<String> {
    has_valid_escapes(text).then(|| percent_decode_str(text).decode_utf8_lossy().into_owned())
}

impl Url {
    /// An absolute URL or path, as in a request line, where `#` is an ordinary character.
    fn parse(text: &str) -> Option<Self> {
        if text.contains(|c: char| c.is_ascii_control()) {
            return None;
        }
        let split = text.split_once(':').filter(|(scheme, _)| matches_whole("[a-zA-Z][-+.a-zA-Z0-9]*", scheme));
        let (scheme, rest) = split.unwrap_or(("", text));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let url = Self { scheme: scheme.to_ascii_lowercase(), query: query.to_owned(), ..Self::default() };
        match rest.strip_prefix("//") {
            Some(rest) if !scheme.is_empty() => url.with_authority(rest),
            _ if rest.starts_with('/') || text == "*" => {
                has_valid_escapes(rest).then(|| Self { path: rest.to_owned(), ..url })
            }
            _ => (!scheme.is_empty()).then_some(url),
        }
    }

    /// Kubernetes checks a URL as above and then reads it as a link, where `//` starts a host even without a scheme.
    fn with_fragment(text: &str) -> Option<Self> {
        Self::parse(text)?;
        let (rest, fragment) = text.split_once('#').unwrap_or((text, ""));
        let mut url = Self { fragment: decode(fragment)?, ..Self::parse(rest)? };
        if url.scheme.is_empty() && url.path.starts_with("//") && !url.path.starts_with("///") {
            let path = std::mem::take(&mut url.path);
            url = url.with_authority(&path[2..])?;
        }
        Some(url)
    }

    fn with_authority(self, text: &str) -> Option<Self> {
        let (authority, path) = text.split_at(text.find('/').unwrap_or(text.len()));
        let (user, host) = authority.rsplit_once('@').unwrap_or(("", authority));
        let is_valid = matches_whole(r"[-\w.:~!$&'()*+,;=%@]*", user)
            && matches_whole(r#"(?:[-\w.:~!$&'()*+,;=\[\]<>"]|%25|%[89a-fA-F]\w|[^\x00-\x7f])*"#, host)
            && matches_whole(r"\[.*\](?::\d*)?|(?:[^\[:][^:]*)?|(?:[^\[].*)?:\d*", host)
            && has_valid_escapes(path);
        Some(Self { user: decode(user)?, host: decode(host)?, path: path.to_owned(), ..self }).filter(|_| is_valid)
    }

    fn host_and_port(&self) -> (&str, &str) {
        let split = self.host.rsplit_once(':').filter(|(_, port)| port.bytes().all(|c| c.is_ascii_digit()));
        let (host, port) = split.unwrap_or((&self.host, ""));
        (host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host), port)
    }

    /// The path as written, if that is a valid encoding.
    fn escaped_path(&self) -> String {
        if matches_whole(r"[-\w.~!$&'()*+,;=:@\[\]%/]*", &self.path) {
            return self.path.clone();
        }
        percent_encode(&percent_decode_str(&self.path).collect::<Vec<_>>(), ESCAPED).to_string()
    }

    fn query_map(&self) -> Value {
        let mut values = BTreeMap::<String, Vec<Value>>::new();
        for pair in self.query.replace('+', " ").split('&').filter(|pair| !pair.is_empty() && !pair.contains(';')) {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            if let (Some(key), Some(value)) = (decode(key), decode(value)) {
                values.entry(key).or_default().push(value::string(value));
            }
        }
        value::map(values.into_iter().map(|(key, values)| (key, value::list(values))))
    }
}
