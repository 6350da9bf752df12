//! Requests about one repository: authentication, redirects and size limits.

use std::{io::Write, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http_auth::ChallengeRef;
use reqwest::{
    Method, Response, StatusCode, Url,
    header::{ACCEPT, AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue, LINK, LOCATION, WWW_AUTHENTICATE},
};
use serde_json::Value;
use sha2::{Digest, Sha256};
use witgate_api::model::Repository;
use witgate_cluster::outbound;

use super::{
    Client, Credentials, OciError,
    error::quoted,
    registry::{Hosts, Transport},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// The most redirects and challenges for one request.
const HOPS: usize = 8;
/// The largest size of a token or of an error body.
const SMALL_ANSWER: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Pull,
    Push,
}

pub(super) struct Session<'a> {
    client: &'a Client,
    pub(super) repository: &'a Repository,
    purpose: Purpose,
    http: reqwest::Client,
    /// `/v2/REPOSITORY/` at the registry.
    base: Url,
    /// Sent to the registry's own origin alone.
    authorization: Option<HeaderValue>,
}

impl<'a> Session<'a> {
    pub(super) fn new(client: &'a Client, repository: &'a Repository, purpose: Purpose) -> Result<Self, OciError> {
        if !client.registry.prefix.contains(repository) {
            return Err(OciError::NotAllowed);
        }
        let scheme = if client.registry.transport == Transport::Plain { "http" } else { "https" };
        let host = if repository.is_on_docker_hub() { "registry-1.docker.io" } else { repository.host() };
        let base = Url::parse(&format!("{scheme}://{host}/v2/{}/", repository.path())).map_err(bad_address)?;
        let unusable = |error: &dyn std::error::Error| OciError::Unavailable(error.to_string());
        let origin = base.as_str().parse::<http::Uri>().map_err(|error| unusable(&error))?;
        let mut http = outbound::http_client(&origin, &client.registry.authorities)
            .map_err(|error| unusable(&error))?
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .user_agent(concat!("witgate/", env!("CARGO_PKG_VERSION")));
        // A registry is silent for as long as an upload takes.
        if purpose == Purpose::Pull {
            http = http.read_timeout(READ_TIMEOUT);
        }
        Ok(Self { client, repository, purpose, http: http.build()?, base, authorization: None })
    }

    /// `path` is relative to the repository, and `media_type` is that of `body`, or else what is accepted.
    pub(super) async fn ask(
        &mut self,
        method: Method,
        path: &str,
        media_type: &str,
        body: Bytes,
    ) -> Result<Response, OciError> {
        let url = self.base.join(path).map_err(bad_address)?;
        match self.send(method.clone(), url, media_type, body.clone()).await {
            Err(OciError::NoTls)
                if self.client.registry.transport == Transport::TlsIfOffered && self.base.scheme() == "https" =>
            {
                self.base = Url::parse(&self.base.as_str().replacen("https", "http", 1)).map_err(bad_address)?;
                self.send(method, self.base.join(path).map_err(bad_address)?, media_type, body).await
            }
            answered => answered,
        }
    }

    /// Follows redirects and answers one challenge.
    pub(super) async fn send(
        &mut self,
        method: Method,
        mut url: Url,
        media_type: &str,
        body: Bytes,
    ) -> Result<Response, OciError> {
        let mut was_challenged = false;
        for _ in 0..HOPS {
            let is_registry = url.origin() == self.base.origin();
            let mut request = self.http.request(method.clone(), url.clone());
            request = match method {
                Method::GET | Method::HEAD => request.header(ACCEPT, media_type),
                _ => request.header(CONTENT_TYPE, media_type).header(CONTENT_LENGTH, body.len()).body(body.clone()),
            };
            if let Some(authorization) = self.authorization.as_ref().filter(|_| is_registry) {
                request = request.header(AUTHORIZATION, authorization);
            }
            let response = request.send().await?;
            match response.status().as_u16() {
                301..=303 | 307 | 308 => url = self.location(&response)?,
                401 if is_registry && !was_challenged => {
                    was_challenged = true;
                    self.authorization = self.authorize(&response).await?;
                }
                _ => return Ok(response),
            }
        }
        Err(OciError::Unavailable("the registry redirects without end".to_owned()))
    }

    /// Where an answer says to go on, if that is allowed.
    pub(super) fn location(&self, response: &Response) -> Result<Url, OciError> {
        let location = response.headers().get(LOCATION).and_then(|value| value.to_str().ok());
        let location =
            location.ok_or_else(|| OciError::Unavailable("the registry's answer lacks a Location".to_owned()))?;
        self.follow_link(response, location)
    }

    /// Where the list in an answer goes on, under the rules of a redirect.
    pub(super) fn next_page(&self, response: &Response) -> Option<Result<Url, OciError>> {
        let mut headers = response.headers().get_all(LINK).into_iter().filter_map(|value| value.to_str().ok());
        headers.find_map(next_link).map(|link| self.follow_link(response, link))
    }

    fn follow_link(&self, response: &Response, address: &str) -> Result<Url, OciError> {
        let url = response.url().join(address).map_err(bad_address)?;
        self.allowed(url, &self.client.registry.storage_hosts, "storageHosts")
    }

    fn allowed(&self, url: Url, others: &Hosts, list: &'static str) -> Result<Url, OciError> {
        let is_as_safe = url.scheme() == "https" || url.scheme() == self.base.scheme();
        let origin = quoted(&url.origin().ascii_serialization());
        if url.origin() != self.base.origin() && !others.include(&url) {
            return Err(OciError::HostNotAllowed { origin, list });
        }
        if !is_as_safe {
            return Err(OciError::Invalid(format!(
                "the registry leads on to {origin}, without TLS; have it use https"
            )));
        }
        Ok(url)
    }

    async fn authorize(&self, refusal: &Response) -> Result<Option<HeaderValue>, OciError> {
        let headers = refusal.headers().get_all(WWW_AUTHENTICATE).into_iter().filter_map(|value| value.to_str().ok());
        let challenges: Vec<_> =
            headers.flat_map(|text| http_auth::parse_challenges(text).unwrap_or_default()).collect();
        let offered = |scheme: &str| challenges.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case(scheme));
        let text = match (offered("bearer"), offered("basic"), &self.client.credentials) {
            (Some(challenge), ..) => format!("Bearer {}", self.token(challenge).await?),
            (None, Some(_), Credentials::Password { user, password }) => {
                format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
            }
            _ => return Ok(None),
        };
        let mut value = HeaderValue::try_from(text).map_err(|_| no_token())?;
        value.set_sensitive(true);
        Ok(Some(value))
    }

    /// The scope is our own, whatever the challenge asks for. A token service's redirect is not followed.
    async fn token(&self, challenge: &ChallengeRef<'_>) -> Result<String, OciError> {
        let parameter = |name: &str| {
            let (_, value) = challenge.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?;
            Some(value.to_unescaped())
        };
        let realm = Url::parse(&parameter("realm").unwrap_or_default()).map_err(bad_address)?;
        let realm = self.allowed(realm, &self.client.registry.auth_hosts, "authHosts")?;
        let actions = if self.purpose == Purpose::Pull { "pull" } else { "pull,push" };
        let mut fields = vec![("scope", format!("repository:{}:{actions}", self.repository.path()))];
        if let Some(service) = parameter("service") {
            fields.push(("service", service));
        }
        let request = match &self.client.credentials {
            Credentials::None(_) => self.http.get(realm).query(&fields),
            Credentials::Password { user, password } => {
                self.http.get(realm).query(&fields).basic_auth(user, Some(password))
            }
            Credentials::RefreshToken(token) => {
                let grant = [("grant_type", "refresh_token"), ("refresh_token", token), ("client_id", "witgate")];
                let form =
                    form_urlencoded::Serializer::new(String::new()).extend_pairs(grant).extend_pairs(fields).finish();
                self.http.post(realm).header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(form)
            }
        };
        let response = request.send().await?;
        // The body of an error is not quoted, because it may repeat the credentials.
        match response.status() {
            status if status.is_success() => {}
            status if status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS => {
                return Err(self.denied(&format!("its token service answers {status}")));
            }
            status => return Err(OciError::Unavailable(format!("the registry's token service answers {status}"))),
        }
        let answer: Value =
            serde_json::from_slice(&read(response, SMALL_ANSWER, "the token").await?).unwrap_or_default();
        let tokens = ["token", "access_token"].into_iter().filter_map(|field| answer[field].as_str());
        tokens.map(str::to_owned).find(|token| !token.is_empty()).ok_or_else(no_token)
    }

    /// The answer if it is a success, and otherwise what it means.
    pub(super) async fn accepted(&self, response: Response) -> Result<Response, OciError> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body = read(response, SMALL_ANSWER, "the refusal").await.unwrap_or_default();
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let words = body["errors"][0]["message"]
            .as_str()
            .map_or_else(|| status.to_string(), |text| quoted(&self.redacted(text)));
        Err(match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => self.denied(&words),
            StatusCode::NOT_FOUND => OciError::NotFound(words),
            _ => OciError::Unavailable(format!("the registry answers with an error ({words})")),
        })
    }

    /// Removes the credentials, in case a registry repeats them.
    fn redacted(&self, words: &str) -> String {
        let sent = self.authorization.as_ref().and_then(|value| value.to_str().ok()?.split(' ').nth(1));
        let held = match &self.client.credentials {
            Credentials::Password { password: secret, .. } | Credentials::RefreshToken(secret) => Some(secret.as_str()),
            Credentials::None(_) => None,
        };
        let secrets = sent.into_iter().chain(held).filter(|secret| !secret.is_empty());
        secrets.fold(words.to_owned(), |words, secret| words.replace(secret, "…"))
    }

    fn denied(&self, words: &str) -> OciError {
        OciError::Denied(match &self.client.credentials {
            Credentials::None(why) => format!("the registry refuses access ({words}), and {why}"),
            _ => format!("the registry refuses access with these credentials ({words})"),
        })
    }
}

/// The body, unless it has more than `most` bytes.
pub(super) async fn read(response: Response, most: usize, what: &str) -> Result<Vec<u8>, OciError> {
    let mut body = Vec::new();
    copy(response, most, what, &mut body).await.map(|_| body)
}

/// As [`read`], and gives the body's digest.
pub(super) async fn copy(
    mut response: Response,
    most: usize,
    what: &str,
    to: &mut impl Write,
) -> Result<String, OciError> {
    let mut room = most;
    let mut hash = Sha256::new();
    while let Some(piece) = response.chunk().await? {
        let too_large = || OciError::Invalid(format!("{what} is larger than {most} bytes"));
        room = room.checked_sub(piece.len()).ok_or_else(too_large)?;
        hash.update(&piece);
        to.write_all(&piece).map_err(|error| OciError::Unavailable(format!("{what} cannot be saved: {error}")))?;
    }
    Ok(format!("sha256:{}", hex::encode(hash.finalize())))
}

/// The address in a `Link` header such as `</v2/a/referrers/…?last=b>; rel="next"`.
fn next_link(header: &str) -> Option<&str> {
    let is_next = |parameter: &str| parameter.replace([' ', '"'], "").eq_ignore_ascii_case("rel=next");
    let mut links = header.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, parameters)| parameters.split([';', ',']).any(is_next)).map(|(address, _)| address)
}

fn bad_address(error: impl std::fmt::Display) -> OciError {
    OciError::Invalid(format!("an address of the registry is not a URL: {error}"))
}

fn no_token() -> OciError {
    OciError::Unavailable("the registry's token service gave no usable token".to_owned())
}
