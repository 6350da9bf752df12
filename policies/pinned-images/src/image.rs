//! Image references, as a container runtime resolves them.

const DEFAULT_HOST: &str = "docker.io";

pub(crate) struct Image<'a> {
    pub(crate) repository: Repository,
    pub(crate) tag: Option<&'a str>,
    pub(crate) has_digest: bool,
}

impl<'a> Image<'a> {
    pub(crate) fn parse(reference: &'a str) -> Option<Self> {
        let (named, digest) = split(reference, b'@');
        let looks_like_host =
            |part: &str| part == "localhost" || part.bytes().any(|byte| matches!(byte, b'.' | b':' | b'A'..=b'Z'));
        let (host, tagged) = match split(named, b'/') {
            (first, Some(rest)) if looks_like_host(first) => (first, rest),
            _ => (DEFAULT_HOST, named),
        };
        let (path, tag) = split(tagged, b':');
        let is_valid = is_host(host) && is_path(path) && tag.is_none_or(is_tag) && digest.is_none_or(is_digest);
        let host = canonical(host);
        let library = if host == DEFAULT_HOST && !path.contains('/') { "library/" } else { "" };
        let repository = Repository(format!("{host}/{library}{path}"));
        is_valid.then_some(Self { repository, tag, has_digest: digest.is_some() })
    }
}

/// A host and a path.
pub(crate) struct Repository(String);

impl Repository {
    /// A host, or a path below one.
    pub(crate) fn prefix(text: &str) -> Self {
        let (host, path) = split(text.trim_end_matches('/'), b'/');
        Self(path.into_iter().fold(canonical(host), |host, path| host + "/" + path))
    }

    /// Whole segments must match, so `example.com` does not cover `example.com.other.test`.
    pub(crate) fn is_within(&self, prefix: &Self) -> bool {
        self.0.strip_prefix(&prefix.0).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }
}

fn canonical(host: &str) -> String {
    if host == "index.docker.io" { DEFAULT_HOST.into() } else { host.to_ascii_lowercase() }
}

/// At the first `separator`, if there is one.
fn split(text: &str, separator: u8) -> (&str, Option<&str>) {
    text.bytes().position(|byte| byte == separator).map_or((text, None), |at| (&text[..at], Some(&text[at + 1..])))
}

fn consists_of(text: &str, is_allowed: fn(u8) -> bool) -> bool {
    !text.is_empty() && text.bytes().all(is_allowed)
}

fn is_host(host: &str) -> bool {
    let (is_named, port) = match host.strip_prefix('[').map(|rest| split(rest, b']')) {
        Some((address, Some(rest))) => {
            let (between, port) = split(rest, b':');
            (between.is_empty() && consists_of(address, |byte| byte == b':' || byte.is_ascii_hexdigit()), port)
        }
        _ => {
            let (name, port) = split(host, b':');
            (consists_of(name, |byte| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'-')), port)
        }
    };
    is_named && port.is_none_or(|port| consists_of(port, |byte| byte.is_ascii_digit()))
}

/// No segment is empty, `.` or `..`, which a registry might resolve to another path.
fn is_path(path: &str) -> bool {
    let is_end = |byte: Option<&u8>| byte.is_some_and(u8::is_ascii_alphanumeric);
    consists_of(path, |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'_' | b'-' | b'/'))
        && path.as_bytes().split(|byte| *byte == b'/').all(|segment| is_end(segment.first()) && is_end(segment.last()))
}

fn is_tag(tag: &str) -> bool {
    consists_of(tag, |byte| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_' | b'-'))
}

fn is_digest(digest: &str) -> bool {
    let (algorithm, Some(hash)) = split(digest, b':') else { return false };
    matches!((algorithm, hash.len()), ("sha256", 64) | ("sha384", 96) | ("sha512", 128))
        && consists_of(hash, |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
