//! What a user's Docker configuration, or a pull secret, holds for a repository.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use docker_credential::{CredentialRetrievalError, DockerCredential};
use k8s_openapi::ByteString;
use serde::Deserialize;
use witgate_api::model::Repository;

use super::registry::covers;

/// Docker keeps the credentials for Docker Hub under this name.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";
/// The keys of a pull secret. The older one holds what the newer has under `auths`.
const CONFIG: &str = ".dockerconfigjson";
const OLD_CONFIG: &str = ".dockercfg";

/// It has no `Debug`, so that it cannot be logged.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Credentials {
    /// Holds the reason why there are none, for the message of a refusal.
    None(String),
    Password {
        user: String,
        password: String,
    },
    RefreshToken(String),
}

#[derive(Deserialize)]
struct DockerConfig {
    auths: BTreeMap<String, Auth>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Auth {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

impl Credentials {
    /// From Docker's `config.json` and its helpers. A fault there matters only if the registry asks for credentials.
    pub(super) async fn of_user(repository: &Repository) -> Self {
        let server = if repository.is_on_docker_hub() { DOCKER_HUB } else { repository.host() }.to_owned();
        let found = tokio::task::spawn_blocking(move || docker_credential::get_credential(&server)).await;
        let why = match found.unwrap_or(Err(CredentialRetrievalError::HelperCommunicationError)) {
            Ok(DockerCredential::UsernamePassword(user, password)) => return Self::Password { user, password },
            Ok(DockerCredential::IdentityToken(token)) => return Self::RefreshToken(token),
            Err(CredentialRetrievalError::NoCredentialConfigured) => {
                "Docker's config.json has no credentials for it".into()
            }
            Err(CredentialRetrievalError::ConfigNotFound | CredentialRetrievalError::ConfigReadError) => {
                "Docker's config.json is missing or is not valid".into()
            }
            Err(CredentialRetrievalError::HelperFailure { helper, .. }) => format!("{helper} gave no credentials"),
            Err(other) => format!("Docker's config.json gave no credentials ({other})"),
        };
        Self::None(why)
    }

    /// From a Secret's data, by the most specific key that covers the repository. Unlike `docker_credential`, this never
    /// runs a helper, and no error quotes the data.
    pub fn of_secret(data: &BTreeMap<String, ByteString>, repository: &Repository) -> Result<Self, String> {
        let found = [CONFIG, OLD_CONFIG].into_iter().find_map(|key| Some((key, &data.get(key)?.0)));
        let (key, config) = found.ok_or_else(|| format!("has no key {CONFIG} or {OLD_CONFIG}"))?;
        let config = config.strip_prefix("\u{feff}".as_bytes()).unwrap_or(config);
        let auths = match key {
            CONFIG => serde_json::from_slice(config).map(|DockerConfig { auths }| auths),
            _ => serde_json::from_slice(config),
        };
        let auths = auths.map_err(|_| "is not a Docker configuration")?;
        let ranked = auths.into_iter().filter_map(|(key, auth)| Some((rank(&key, repository)?, auth)));
        let lacking = || format!("has no credentials for {repository}");
        let (_, auth) = ranked.max_by_key(|(rank, _)| *rank).ok_or_else(lacking)?;
        if !auth.identitytoken.is_empty() {
            return Ok(Self::RefreshToken(auth.identitytoken));
        }
        if auth.auth.is_empty() {
            let given =
                (!auth.password.is_empty()).then_some(Self::Password { user: auth.username, password: auth.password });
            return given.ok_or_else(lacking);
        }
        let pair = BASE64_STANDARD_NO_PAD.decode(auth.auth.trim().trim_end_matches('=')).unwrap_or_default();
        let pair = String::from_utf8(pair).unwrap_or_default();
        let (user, password) = pair.split_once(':').ok_or("has an `auth` that is not USER:PASSWORD in base64")?;
        Ok(Self::Password { user: user.to_owned(), password: password.to_owned() })
    }
}

/// How closely a key such as `https://example.com/v1/`, `example.com/team` or `*.example.com` fits, if it does.
fn rank(key: &str, repository: &Repository) -> Option<(usize, bool)> {
    let key = key.split_once("://").map_or(key, |(_, rest)| rest).trim_end_matches('/');
    let (host, path) = key.split_once('/').unwrap_or((key, ""));
    let path = if matches!(path, "v1" | "v2") { "" } else { path };
    let is_wildcard = host.starts_with('*') && covers(host, repository.host());
    let prefix: Repository = format!("{}/{path}", if is_wildcard { repository.host() } else { host }).parse().ok()?;
    prefix.contains(repository).then_some((path.len(), !is_wildcard))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn user_for(config: &Value, repository: &str) -> Result<String, String> {
        let data = BTreeMap::from([(CONFIG.to_owned(), ByteString(config.to_string().into_bytes()))]);
        match Credentials::of_secret(&data, &repository.parse().unwrap())? {
            Credentials::Password { user, .. } => Ok(user),
            _ => panic!("no password"),
        }
    }

    #[test]
    fn a_secret_gives_only_what_it_holds_for_that_repository() {
        let entry = |user| json!({"username": user, "password": "p"});
        let config = json!({"auths": {
            "https://a.example.com/v1/": entry("host"),
            "a.example.com/team": entry("team"),
            "*.example.com": entry("domain"),
            "https://index.docker.io/v1/": {"auth": "aHViOnA6cQ=="},
        }});
        for (repository, user) in [
            ("a.example.com/team/policy", "team"),
            ("a.example.com/team-b/policy", "host"),
            ("b.example.com/policy", "domain"),
            ("docker.io/team/policy", "hub"),
        ] {
            assert_eq!(user_for(&config, repository).unwrap(), user);
        }
        for repository in ["a.example.com.example.org/team", "a.example.com:5000/team", "xexample.com/team"] {
            assert!(user_for(&config, repository).unwrap_err().contains("has no credentials"), "{repository}");
        }
    }

    #[test]
    fn a_secret_names_no_helper_and_is_never_quoted() {
        let helper = json!({"auths": {"example.com": {}}, "credsStore": "any", "credHelpers": {"example.com": "any"}});
        assert_eq!(user_for(&helper, "example.com/a").unwrap_err(), "has no credentials for example.com/a");
        assert_eq!(
            user_for(&json!({"auths": "hidden"}), "example.com/a").unwrap_err(),
            "is not a Docker configuration"
        );
    }
}
