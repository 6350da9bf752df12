//! Image references, as a container runtime resolves them, and the fields of a Pod that hold one.

use std::fmt;

use serde::Deserialize;
use serde_json::{Value, json};

const DEFAULT_HOST: &str = "docker.io";

/// An image reference. It prints in full, with its host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image<'a> {
    pub repository: Repository,
    pub tag: Option<&'a str>,
    pub digest: Option<&'a str>,
}

impl<'a> Image<'a> {
    /// `None` for what no runtime would pull. `nginx` is `docker.io/library/nginx`.
    pub fn parse(reference: &'a str) -> Option<Self> {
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
        is_valid.then_some(Self { repository, tag, digest })
    }
}

impl fmt::Display for Image<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.repository)?;
        self.tag.map_or(Ok(()), |tag| write!(f, ":{tag}"))?;
        self.digest.map_or(Ok(()), |digest| write!(f, "@{digest}"))
    }
}

/// A host and a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Repository(String);

impl Repository {
    /// For the schema of a parameter that [`Self::prefix`] reads: a host, with a port if the images name one, and then
    /// any number of path segments.
    pub const PREFIX_PATTERN: &str =
        r"^(localhost|[A-Za-z0-9-]*[.:][A-Za-z0-9.:-]+|\[[0-9A-Fa-f:]+\](:[0-9]+)?)(/[a-z0-9._-]+)*/?$";

    /// A host, or a path below one.
    pub fn prefix(text: &str) -> Self {
        let (host, path) = split(text.trim_end_matches('/'), b'/');
        Self(path.into_iter().fold(canonical(host), |host, path| host + "/" + path))
    }

    /// Whole segments must match, so `example.com` does not cover `example.com.other.test`.
    pub fn is_within(&self, prefix: &Self) -> bool {
        self.below(prefix).is_some()
    }

    /// What follows `prefix`, if it [is within](Self::is_within) it: nothing, or a path that starts with `/`.
    pub fn below(&self, prefix: &Self) -> Option<&str> {
        self.0.strip_prefix(&prefix.0).filter(|rest| rest.is_empty() || rest.starts_with('/'))
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A container's `image`, or a volume's `image.reference`. It prints as `container app` or `volume model`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ImageField {
    /// The list of the Pod spec: `containers`, `initContainers`, `ephemeralContainers` or `volumes`.
    pub list: &'static str,
    /// The name of the container or the volume.
    pub name: String,
    /// As written.
    pub reference: String,
    pointer: String,
}

impl ImageField {
    /// The operation of a JSON Patch that writes another reference there.
    pub fn replacement(&self, reference: &str) -> Value {
        json!({"op": "replace", "path": self.pointer, "value": reference})
    }
}

impl fmt::Display for ImageField {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", if self.list == "volumes" { "volume" } else { "container" }, self.name)
    }
}

/// The images of a Pod spec.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SpecImages {
    containers: Option<Vec<Named<String>>>,
    init_containers: Option<Vec<Named<String>>>,
    ephemeral_containers: Option<Vec<Named<String>>>,
    volumes: Option<Vec<Named<ImageSource>>>,
}

#[derive(Deserialize)]
struct Named<T> {
    name: Option<String>,
    image: Option<T>,
}

#[derive(Deserialize)]
struct ImageSource {
    reference: Option<String>,
}

impl SpecImages {
    /// `path` leads to the spec.
    pub(crate) fn into_fields(self, path: &[&str]) -> Vec<ImageField> {
        let spec = path.join("/");
        let field = |list, index: usize, key: &str, name: Option<String>, reference: Option<String>| ImageField {
            list,
            name: name.unwrap_or_default(),
            reference: reference.unwrap_or_default(),
            pointer: format!("/{spec}/{list}/{index}/{key}"),
        };
        let mut fields = Vec::new();
        for (list, containers) in [
            ("containers", self.containers),
            ("initContainers", self.init_containers),
            ("ephemeralContainers", self.ephemeral_containers),
        ] {
            for (index, Named { name, image }) in containers.into_iter().flatten().enumerate() {
                fields.push(field(list, index, "image", name, image));
            }
        }
        for (index, Named { name, image }) in self.volumes.into_iter().flatten().enumerate() {
            fields.extend(image.map(|image| field("volumes", index, "image/reference", name, image.reference)));
        }
        fields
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
