//! URLs as Go's `net/url` reads and writes them, which normalises far less than a browser does.

use std::{fmt, net::Ipv6Addr};

// The punctuation that each part holds without escapes, besides `-_.~`.
const USER: &str = "$&+,;=";
const HOST: &str = "!$&'()*+,;=:[]<>\"";
const PATH: &str = "$&+,/:;=@";
const FRAGMENT: &str = "$&+,/:;=?@!()*";

/// It does not quote the URL, which may come from a Secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the URL holds a control character")]
    Control,
    #[error("the scheme is not valid")]
    Scheme,
    #[error("the user is not valid")]
    User,
    #[error("the host or its port is not valid")]
    Host,
    #[error("an escape is not valid")]
    Escape,
    #[error("invalid URI for request")]
    Relative,
}

/// How many colons a host may have. A program written for Go 1.26, such as Helm, gives HTTP only that of the port.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Colons {
    Any,
    OneForHttp,
}

#[derive(Clone, Debug, Default)]
pub struct Url {
    pub scheme: String,
    pub opaque: String,
    /// The user's name, and the password if there is one, with their escapes.
    pub user: Option<String>,
    pub host: Vec<u8>,
    /// Whether a path follows the scheme with no `//`.
    pub omits_host: bool,
    pub path: Escaped,
    /// Whether there is a `?` with nothing after it.
    pub forces_query: bool,
    pub query: String,
    pub fragment: Escaped,
}

/// A path or a fragment.
#[derive(Clone, Debug, Default)]
pub struct Escaped {
    pub decoded: Vec<u8>,
    /// As it was written, or empty if Go would write it so anyway.
    pub raw: String,
}

impl Escaped {
    pub fn plain(text: &str) -> Self {
        Self { decoded: text.into(), raw: String::new() }
    }

    fn parse(text: &str, punctuation: &str) -> Result<Self, Error> {
        let decoded = unescape(text)?;
        let raw = if escape(&decoded, punctuation) == text { "" } else { text };
        Ok(Self { decoded, raw: raw.to_owned() })
    }

    fn written(&self, punctuation: &str) -> String {
        let is_valid = |byte| is_plain(byte, punctuation) || b"!$&'()*+,;=:@[]%".contains(&byte);
        if !self.raw.is_empty() && self.raw.bytes().all(is_valid) {
            self.raw.clone()
        } else {
            escape(&self.decoded, punctuation)
        }
    }
}

impl Url {
    /// `url.Parse`.
    pub fn parse(text: &str, colons: Colons) -> Result<Self, Error> {
        let (text, fragment) = cut(text, '#');
        Ok(Self { fragment: Escaped::parse(fragment, FRAGMENT)?, ..Self::read(text, false, colons)? })
    }

    /// `url.ParseRequestURI`: an absolute URL or path, in which `#` is an ordinary character.
    pub fn parse_request(text: &str, colons: Colons) -> Result<Self, Error> {
        Self::read(text, true, colons)
    }

    fn read(text: &str, is_request: bool, colons: Colons) -> Result<Self, Error> {
        if text.contains(|c: char| c.is_ascii_control()) {
            return Err(Error::Control);
        }
        if text == "*" {
            return Ok(Self { path: Escaped::plain(text), ..Self::default() });
        }
        let is_scheme = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_alphabetic())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
        };
        let (scheme, after_scheme) = text.split_once(':').filter(|(name, _)| is_scheme(name)).unwrap_or(("", text));
        let (mut rest, query) = cut(after_scheme, '?');
        let forces_query = query.is_empty() && after_scheme.ends_with('?');
        let mut url = Self { scheme: scheme.to_lowercase(), query: query.to_owned(), forces_query, ..Self::default() };
        if !rest.starts_with('/') {
            if !scheme.is_empty() {
                return Ok(Self { opaque: rest.to_owned(), ..url });
            } else if is_request {
                return Err(Error::Relative);
            } else if looks_like_scheme(rest) {
                return Err(Error::Scheme);
            }
        }
        match rest.strip_prefix("//").filter(|after| !scheme.is_empty() || !is_request && !after.starts_with('/')) {
            Some(after) => {
                let authority = cut(after, '/').0;
                rest = &after[authority.len()..];
                let split = authority.rsplit_once('@');
                let has_one_colon = colons == Colons::OneForHttp && matches!(&*url.scheme, "http" | "https");
                url.host = parse_host(split.map_or(authority, |(_, host)| host), has_one_colon)?;
                url.user = split.map(|(user, _)| parse_user(user)).transpose()?;
            }
            None => url.omits_host = !scheme.is_empty(),
        }
        Ok(Self { path: Escaped::parse(rest, PATH)?, ..url })
    }

    /// The host without its brackets, and the port.
    pub fn hostname_and_port(&self) -> (&[u8], &[u8]) {
        let colon = self.host.iter().rposition(|byte| *byte == b':');
        let split = colon.map(|at| (&self.host[..at], &self.host[at + 1..]));
        let (name, port) = split.filter(|(_, port)| port.iter().all(u8::is_ascii_digit)).unwrap_or((&self.host, &[]));
        (name.strip_prefix(b"[").and_then(|name| name.strip_suffix(b"]")).unwrap_or(name), port)
    }

    pub fn escaped_path(&self) -> String {
        if self.path.raw.is_empty() && self.path.decoded == b"*" { "*".to_owned() } else { self.path.written(PATH) }
    }
}

impl fmt::Display for Url {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.scheme.is_empty() {
            write!(out, "{}:", self.scheme)?;
        }
        let path = self.escaped_path();
        if !self.opaque.is_empty() {
            out.write_str(&self.opaque)?;
        } else if !self.host.is_empty() || self.user.is_some() {
            let user = self.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
            let slash = if self.host.is_empty() || path.is_empty() || path.starts_with('/') { "" } else { "/" };
            write!(out, "//{user}{}{slash}{path}", escape(&self.host, HOST))?;
        } else if !self.scheme.is_empty() && !self.omits_host && !path.is_empty() {
            write!(out, "//{path}")?;
        } else if self.scheme.is_empty() && looks_like_scheme(&path) {
            write!(out, "./{path}")?;
        } else {
            out.write_str(&path)?;
        }
        if self.forces_query || !self.query.is_empty() {
            write!(out, "?{}", self.query)?;
        }
        if !self.fragment.decoded.is_empty() {
            write!(out, "#{}", self.fragment.written(FRAGMENT))?;
        }
        Ok(())
    }
}

fn is_plain(byte: u8, punctuation: &str) -> bool {
    byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte) || punctuation.as_bytes().contains(&byte)
}

fn escape(text: &[u8], punctuation: &str) -> String {
    let spell =
        |byte: &u8| if is_plain(*byte, punctuation) { char::from(*byte).into() } else { format!("%{byte:02X}") };
    text.iter().map(spell).collect()
}

/// `url.PathUnescape`. Unlike the usual crates, it refuses a stray `%`.
fn unescape(text: &str) -> Result<Vec<u8>, Error> {
    unescape_only(text, |_| true)
}

/// `url.QueryUnescape`. Bytes that are not UTF-8 become the replacement character.
pub fn unescape_query(text: &str) -> Result<String, Error> {
    Ok(String::from_utf8_lossy(&unescape(&text.replace('+', " "))?).into_owned())
}

/// `url.ParseQuery`: each key with its value, or `None` for a pair that Go refuses.
pub fn query_pairs(query: &str) -> impl Iterator<Item = Option<(String, String)>> {
    query.split('&').filter(|pair| !pair.is_empty()).map(|pair| {
        if pair.contains(';') {
            return None;
        }
        let (key, value) = cut(pair, '=');
        Some((unescape_query(key).ok()?, unescape_query(value).ok()?))
    })
}

fn unescape_only(text: &str, may_be_escaped: fn(u8) -> bool) -> Result<Vec<u8>, Error> {
    let mut pieces = text.split('%');
    let mut out = pieces.next().unwrap_or_default().as_bytes().to_vec();
    for piece in pieces {
        let digits = piece.get(..2).filter(|digits| !digits.starts_with('+'));
        let decoded = digits.and_then(|digits| u8::from_str_radix(digits, 16).ok());
        out.push(decoded.filter(|byte| may_be_escaped(*byte)).ok_or(Error::Escape)?);
        out.extend(&piece.as_bytes()[2..]);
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

fn parse_user(text: &str) -> Result<String, Error> {
    if !text.bytes().all(|byte| is_plain(byte, ":!$&'()*+,;=%@")) {
        return Err(Error::User);
    }
    let parts = text.splitn(2, ':').map(|part| Ok(escape(&unescape(part)?, USER)));
    Ok(parts.collect::<Result<Vec<_>, _>>()?.join(":"))
}

fn parse_host(text: &str, has_one_colon: bool) -> Result<Vec<u8>, Error> {
    let is_allowed = |byte: u8| !byte.is_ascii() || byte == b'%' || is_plain(byte, HOST);
    if !text.bytes().all(is_allowed) || text.rfind('[').is_some_and(|at| at > 0) {
        return Err(Error::Host);
    }
    let Some(bracketed) = text.strip_prefix('[') else {
        let split = if has_one_colon { text.split_once(':') } else { text.rsplit_once(':') };
        if split.is_some_and(|(_, port)| !is_number(port)) {
            return Err(Error::Host);
        }
        return unescape_only(text, |byte| !byte.is_ascii() || byte == b'%');
    };
    let (inside, after) = bracketed.rsplit_once(']').ok_or(Error::Host)?;
    let (address, zone) = inside.split_once("%25").unwrap_or((inside, "none"));
    let has_valid_port = after.is_empty() || after.strip_prefix(':').is_some_and(is_number);
    if address.parse::<Ipv6Addr>().is_err() || zone.is_empty() || !has_valid_port {
        return Err(Error::Host);
    }
    unescape_only(text, |byte| b"% ".contains(&byte) || is_plain(byte, HOST))
}
