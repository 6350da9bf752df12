//! How a registry is reached, and where it may lead.

use std::{net::IpAddr, path::PathBuf, str::FromStr};

use reqwest::Url;
use rustls::pki_types::CertificateDer;
use serde::Deserialize;
use witgate_api::model::{Identity, Repository};
use witgate_cluster::outbound::authorities;

use super::{Client, Credentials, OciError, Signers};

/// An entry of the administrator's allow list, or the same settings on a user's machine.
#[derive(Clone, Debug)]
pub struct Registry {
    pub(crate) prefix: Repository,
    pub(super) transport: Transport,
    pub(super) authorities: Vec<CertificateDer<'static>>,
    /// Token services. They are given the credentials.
    pub(super) auth_hosts: Hosts,
    /// Where redirects may lead.
    pub(super) storage_hosts: Hosts,
    pub(crate) signers: Option<Signers>,
}

impl Registry {
    /// The entry that says how to reach `repository`: the one with the longest prefix, and of those the last.
    pub(crate) fn closest<'a>(allowed: &'a [Self], repository: &Repository) -> Result<&'a Self, OciError> {
        let entries = allowed.iter().filter(|entry| entry.prefix.contains(repository));
        entries.max_by_key(|entry| entry.prefix.path().len()).ok_or(OciError::NotAllowed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Transport {
    Tls,
    Plain,
    /// For a registry on the user's own machine.
    TlsIfOffered,
}

#[derive(Clone, Debug)]
pub(super) enum Hosts {
    Any,
    Listed(Vec<String>),
}

impl Hosts {
    fn listed(patterns: Vec<String>) -> Result<Self, String> {
        let is_host = |text: &str| text.parse::<Repository>().is_ok() && !text.contains('/');
        match patterns.iter().find(|pattern| !is_host(pattern.strip_prefix("*.").unwrap_or(pattern))) {
            Some(pattern) => Err(format!("{pattern:?} is not a host such as auth.example.com or *.example.com:8443")),
            None => Ok(Self::Listed(patterns)),
        }
    }

    pub(super) fn include(&self, url: &Url) -> bool {
        let Self::Listed(patterns) = self else { return true };
        let name = url.host_str().unwrap_or_default();
        let with_port = format!("{name}:{}", url.port_or_known_default().unwrap_or_default());
        patterns.iter().any(|pattern| covers(pattern, &with_port) || (url.port().is_none() && covers(pattern, name)))
    }
}

/// Whether `pattern` is `host`, or is `*.DOMAIN` with `host` in that domain.
pub(super) fn covers(pattern: &str, host: &str) -> bool {
    let pattern = pattern.to_ascii_lowercase();
    match pattern.strip_prefix('*') {
        Some(domain) => domain.starts_with('.') && host.ends_with(domain),
        None => pattern == host,
    }
}

fn is_loopback(host: &str) -> bool {
    let url = Url::parse(&format!("https://{host}"));
    let name = url.as_ref().ok().and_then(Url::host_str).unwrap_or_default();
    name == "localhost" || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// An item of the chart's `registries`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct RegistryValues {
    prefix: String,
    #[serde(rename = "plainHTTP")]
    plain_http: bool,
    ca: Option<String>,
    auth_hosts: Vec<String>,
    storage_hosts: Vec<String>,
    public_key: Option<String>,
    identities: Option<Vec<Identity>>,
}

/// From an entry as JSON, or from its prefix alone.
impl FromStr for Registry {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let entry = if text.starts_with('{') {
            serde_json::from_str(text).map_err(|error| error.to_string())?
        } else {
            RegistryValues { prefix: text.to_owned(), ..RegistryValues::default() }
        };
        let prefix: Repository =
            entry.prefix.trim_end_matches('/').parse().map_err(|error| format!("prefix: {error}"))?;
        let place = |field: &str| format!("the administrator's {field} for {prefix}");
        if entry.identities.as_ref().is_some_and(Vec::is_empty) {
            return Err("identities: it names nobody; list a signer, or remove it".to_owned());
        }
        let authorities = entry.ca.map(|pem| authorities(pem.as_bytes())).transpose();
        let signers = Signers::new(entry.public_key.as_deref(), &entry.identities.unwrap_or_default(), place);
        Ok(Self {
            prefix,
            transport: if entry.plain_http { Transport::Plain } else { Transport::Tls },
            authorities: authorities.map_err(|problem| format!("ca: {problem}"))?.unwrap_or_default(),
            auth_hosts: Hosts::listed(entry.auth_hosts)?,
            storage_hosts: Hosts::listed(entry.storage_hosts)?,
            signers: signers.map_err(|error| error.to_string())?,
        })
    }
}

/// How the command line reaches a registry that it is given.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Registry")]
pub struct UserOptions {
    /// Reaches the registry without TLS, as for the hosts in WITGATE_PLAIN_HTTP
    #[arg(long)]
    pub plain_http: bool,
    /// Also trusts the authorities in this PEM file, as those in SSL_CERT_FILE
    #[arg(long, value_name = "FILE")]
    pub ca_file: Option<PathBuf>,
}

impl UserOptions {
    /// A client with the user's Docker credentials, which goes wherever the registry leads.
    pub async fn client(&self, repository: &Repository) -> Result<Client, OciError> {
        let host = repository.host();
        let plain_hosts = std::env::var("WITGATE_PLAIN_HTTP").unwrap_or_default();
        let transport = if self.plain_http || plain_hosts.split(',').any(|pattern| covers(pattern.trim(), host)) {
            Transport::Plain
        } else if is_loopback(host) {
            Transport::TlsIfOffered
        } else {
            Transport::Tls
        };
        let read = |path: &PathBuf| {
            let unfit = |problem: &str| OciError::Invalid(format!("--ca-file {}: {problem}", path.display()));
            authorities(&std::fs::read(path).map_err(|error| unfit(&error.to_string()))?).map_err(unfit)
        };
        let registry = Registry {
            prefix: repository.clone(),
            transport,
            authorities: self.ca_file.as_ref().map(read).transpose()?.unwrap_or_default(),
            auth_hosts: Hosts::Any,
            storage_hosts: Hosts::Any,
            signers: None,
        };
        Ok(Client { registry, credentials: Credentials::of_user(repository).await })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listed_host_includes_no_look_alike() {
        let hosts =
            Hosts::listed(["auth.example.com", "*.cdn.example.com", "example.org:8443"].map(String::from).into());
        let includes = |url: &str| hosts.as_ref().unwrap().include(&url.parse().unwrap());
        for url in ["https://AUTH.example.com:443/a", "https://a.b.cdn.example.com", "https://example.org:8443"] {
            assert!(includes(url), "{url}");
        }
        for url in [
            "https://auth.example.com.example.org",
            "https://auth.example.com@example.net",
            "https://auth.example.com:8443",
            "https://xauth.example.com",
            "https://xcdn.example.com",
            "https://a.cdn.example.com:8443",
            "https://example.net/a.cdn.example.com",
            "https://example.org",
        ] {
            assert!(!includes(url), "{url}");
        }
    }

    #[test]
    fn a_faulty_entry_names_its_field() {
        for (entry, cause) in [
            ("https://example.com", "prefix: it must start with a registry's host"),
            (r#"{"prefix": "example.com", "plainHttp": true}"#, "unknown field `plainHttp`"),
            (r#"{"prefix": "example.com", "ca": "text"}"#, "ca: expected certificates"),
            (r#"{"prefix": "example.com", "publicKey": ""}"#, "publicKey for example.com: expected"),
            (r#"{"prefix": "example.com", "identities": []}"#, "identities: it names nobody"),
            (r#"{"prefix": "example.com", "identities": [{"issuer": "a"}]}"#, "missing field `subject`"),
            (r#"{"prefix": "a.b", "identities": [{"issuer": "a", "subject": "*"}]}"#, "identities for a.b: a subject"),
            (r#"{"prefix": "example.com", "storageHosts": ["*"]}"#, "is not a host"),
            (r#"{"prefix": "example.com", "authHosts": ["*.com"]}"#, "is not a host"),
        ] {
            let error = entry.parse::<Registry>().unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
