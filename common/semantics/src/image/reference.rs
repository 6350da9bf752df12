//! The names of what a registry holds.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

const DOCKER_HUB: &str = "docker.io";
const LONGEST_NAME: usize = 255;

/// A registry's host, and a path in it. Neither holds anything that has a meaning of its own in a URL.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Repository {
    host: String,
    path: String,
}

/// A repository with a tag, a digest, both or neither.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Reference {
    pub repository: Repository,
    pub tag: Option<String>,
    pub digest: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidReference {
    #[error("it must start with a registry's host, as in registry.example.com/team/policy, and with no https://")]
    Host,
    #[error("it needs a repository after the host, of lower-case letters and digits with `.`, `_`, `-` or `/` between")]
    Path,
    #[error("a tag has up to 128 letters, digits, `_`, `.` and `-`, and starts with neither of the last two")]
    Tag,
    #[error("a digest is sha256: and 64 lower-case hexadecimal digits")]
    Digest,
}

impl Repository {
    /// In lower case, with its port if it names one.
    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    pub fn is_on_docker_hub(&self) -> bool {
        self.host == DOCKER_HUB
    }

    /// Whether `other` is this one or lies below it. Hosts and the parts of a path count only as a whole.
    pub fn contains(&self, other: &Self) -> bool {
        let rest = other.path.strip_prefix(&self.path);
        self.host == other.host
            && rest.is_some_and(|rest| self.path.is_empty() || rest.is_empty() || rest.starts_with('/'))
    }
}

/// The path may be empty, which stands for a whole registry.
impl FromStr for Repository {
    type Err = InvalidReference;

    fn from_str(text: &str) -> Result<Self, InvalidReference> {
        let (host, path) = text.split_once('/').unwrap_or((text, ""));
        let host = match host.to_ascii_lowercase() {
            host if !is_host(&host) => return Err(InvalidReference::Host),
            host if matches!(host.as_str(), "index.docker.io" | "registry-1.docker.io") => DOCKER_HUB.to_owned(),
            host => host,
        };
        if text.len() > LONGEST_NAME || !(path.is_empty() || path.split('/').all(|part| is_word(part, "._-"))) {
            return Err(InvalidReference::Path);
        }
        Ok(Self { host, path: path.to_owned() })
    }
}

impl TryFrom<String> for Repository {
    type Error = InvalidReference;

    fn try_from(text: String) -> Result<Self, InvalidReference> {
        text.parse()
    }
}

impl From<Repository> for String {
    fn from(repository: Repository) -> Self {
        repository.to_string()
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.path.is_empty() { f.write_str(&self.host) } else { write!(f, "{}/{}", self.host, self.path) }
    }
}

impl Reference {
    /// As a container runtime reads it: `nginx` is `docker.io/library/nginx`.
    pub fn of_image(text: &str) -> Result<Self, InvalidReference> {
        match text.split_once('/') {
            Some((_, rest)) if rest.starts_with('/') => Err(InvalidReference::Host),
            Some((first, _)) if first.contains(['.', ':']) || first == "localhost" => text.parse(),
            _ => format!("{DOCKER_HUB}/{text}").parse(),
        }
    }

    /// What a registry is asked for. A digest wins over a tag.
    pub fn version(&self) -> &str {
        self.digest.as_deref().or(self.tag.as_deref()).unwrap_or("latest")
    }
}

/// `[oci://]HOST/PATH[:TAG][@DIGEST]`. No registry is implied.
impl FromStr for Reference {
    type Err = InvalidReference;

    fn from_str(text: &str) -> Result<Self, InvalidReference> {
        let text = text.strip_prefix("oci://").unwrap_or(text);
        let (host, rest) = text.split_once('/').ok_or(InvalidReference::Host)?;
        let (name, digest) = rest.split_once('@').map_or((rest, None), |(name, digest)| (name, Some(digest)));
        let (path, tag) = name.split_once(':').map_or((name, None), |(path, tag)| (path, Some(tag)));
        let mut repository: Repository = format!("{host}/{path}").parse()?;
        if path.is_empty() {
            return Err(InvalidReference::Path);
        }
        if repository.is_on_docker_hub() && !path.contains('/') {
            repository.path.insert_str(0, "library/");
        }
        if !tag.is_none_or(is_tag) {
            return Err(InvalidReference::Tag);
        }
        if !digest.is_none_or(is_digest) {
            return Err(InvalidReference::Digest);
        }
        Ok(Self { repository, tag: tag.map(str::to_owned), digest: digest.map(str::to_owned) })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.repository)?;
        if let Some(tag) = &self.tag {
            write!(f, ":{tag}")?;
        }
        self.digest.as_ref().map_or(Ok(()), |digest| write!(f, "@{digest}"))
    }
}

/// Whether `text` is `sha256:` and 64 hexadecimal digits.
pub fn is_digest(text: &str) -> bool {
    let is_digit = |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    text.strip_prefix("sha256:").is_some_and(|hex| hex.len() == 64 && hex.bytes().all(is_digit))
}

/// As for Docker, a single word other than `localhost` is the start of a path.
fn is_host(host: &str) -> bool {
    let is_port = |port: &str| port.parse::<u16>().is_ok_and(|number| number > 0 && number.to_string() == port);
    let is_name = |name: &str| match name.strip_prefix('[').and_then(|name| name.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => name.split('.').all(|label| is_word(label, "-")),
    };
    match host.rsplit_once(':').filter(|_| !host.ends_with(']')) {
        Some((name, port)) => is_name(name) && is_port(port),
        None => is_name(host) && (host.contains(['.', ':']) || host == "localhost"),
    }
}

/// Lower-case letters and digits, with `joiners` only between them.
fn is_word(word: &str, joiners: &str) -> bool {
    let is_plain = |character: char| character.is_ascii_lowercase() || character.is_ascii_digit();
    word.starts_with(is_plain)
        && word.ends_with(is_plain)
        && word.chars().all(|character| is_plain(character) || joiners.contains(character))
}

fn is_tag(tag: &str) -> bool {
    let is_plain = |character: char| character.is_ascii_alphanumeric() || character == '_';
    tag.len() <= 128
        && tag.starts_with(is_plain)
        && tag.chars().all(|next| is_plain(next) || next == '.' || next == '-')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_are_read_as_other_tools_print_them() {
        let digest = format!("sha256:{}", "0a".repeat(32));
        for (typed, meant) in [
            ("oci://Registry.example.com/team/policy:V1.2", "registry.example.com/team/policy:V1.2"),
            ("localhost:5000/a__b/c-d.e", "localhost:5000/a__b/c-d.e"),
            ("[::1]:5000/policy", "[::1]:5000/policy"),
            ("index.docker.io/policy:1", "docker.io/library/policy:1"),
            (&format!("localhost/policy:1@{digest}"), &format!("localhost/policy:1@{digest}")),
        ] {
            assert_eq!(typed.parse::<Reference>().unwrap().to_string(), meant);
        }
    }

    #[test]
    fn an_image_without_a_host_is_on_docker_hub() {
        for (typed, meant) in [
            ("nginx", "docker.io/library/nginx"),
            ("example.com:1", "docker.io/library/example.com:1"),
            ("team/app:1", "docker.io/team/app:1"),
            ("localhost/app", "localhost/app"),
            ("registry:5000/app", "registry:5000/app"),
        ] {
            assert_eq!(Reference::of_image(typed).unwrap().to_string(), meant);
        }
        for text in ["", "oci://example.com/app", "Team/app", "app:1 "] {
            assert!(Reference::of_image(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_reference_cannot_steer_a_url() {
        use InvalidReference::*;
        for (text, fault) in [
            ("policy:1", Host),
            ("team/policy", Host),
            ("https://example.com/policy", Host),
            ("example.com@example.org/policy", Host),
            ("example.com:443@example.org/policy", Host),
            ("example.com\\.example.org/policy", Host),
            ("example.com./policy", Host),
            ("example.com:0443/policy", Host),
            ("example.com/", Path),
            ("example.com/team/../other", Path),
            ("example.com/team//policy", Path),
            ("example.com/team/%2e%2e/other", Path),
            ("example.com/policy?a=b", Path),
            ("example.com/Policy", Path),
            ("example.com/policy:..", Tag),
            ("example.com/policy:1/../2", Tag),
            ("example.com/policy@sha256:abc", Digest),
        ] {
            assert_eq!(text.parse::<Reference>(), Err(fault), "{text}");
        }
    }

    #[test]
    fn a_prefix_contains_no_look_alike() {
        let contains =
            |prefix: &str, name: &str| prefix.parse::<Repository>().unwrap().contains(&name.parse().unwrap());
        assert!(contains("example.com", "EXAMPLE.com/team/policy") && contains("example.com/", "example.com/a"));
        assert!(contains("example.com/team", "example.com/team") && contains("example.com/team", "example.com/team/a"));
        for name in [
            "example.com.example.org/team/a",
            "example.com:8443/team/a",
            "a.example.com/team/a",
            "example.com/team-b/a",
        ] {
            assert!(!contains("example.com/team", name), "{name}");
        }
    }
}
