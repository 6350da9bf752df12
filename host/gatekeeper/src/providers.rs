//! Asks providers of external data. A provider's failure is part of the answer that the policy or mutator gets.

use std::{
    collections::HashMap,
    error::Error,
    sync::Arc,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http::{Request, Uri, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper_util::{
    client::legacy::{self, Client},
    rt::{TokioExecutor, TokioTimer},
};
use itertools::Itertools;
use parking_lot::Mutex;
use rustls::client::ResolvesClientCert;
use serde_json::{Value, json};
use witgate_api::resources::InvalidSpec;
use witgate_cluster::outbound::{self, Advice, Connector, Proxy, Trust};
use witgate_limits::{Limit, Limits};
use witgate_semantics::provider::{ProviderAnswer, ProviderResponse, Response};

use crate::{
    Controller,
    translate::{EXTERNAL_DATA_GROUP, ProviderSpec},
};

/// For a Provider that sets none.
const TIMEOUT: Duration = Duration::from_secs(3);
/// How long a value stays in the cache. Errors are not cached.
const FRESH_FOR: Duration = Duration::from_secs(180);
/// The limit for one provider's keys and values.
const CACHE_BYTES: usize = 8 << 20;

const ADVICE: Advice = Advice {
    address: "check that it is running and speaks TLS 1.3, and spec.url",
    authority: "put its authority into spec.caBundle",
    name: "use one of the certificate's names in spec.url",
    client_certificate: "have it trust the ca.crt of witgate's Secret witgate-tls",
};

/// What witgate shows to a provider that asks for a client certificate.
pub(crate) type ClientCertificate = Arc<dyn ResolvesClientCert>;
type BoxError = Box<dyn Error + Send + Sync>;

pub(crate) struct Provider {
    url: Uri,
    timeout: Duration,
    client: Client<Connector, Full<Bytes>>,
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Cache {
    values: HashMap<String, Cached>,
    bytes: usize,
}

struct Cached {
    value: Value,
    idempotent: bool,
    received: Instant,
}

impl Provider {
    pub(crate) fn new(spec: &ProviderSpec, certificate: Option<&ClientCertificate>) -> Result<Self, Vec<InvalidSpec>> {
        let invalid = |field, cause: BoxError| vec![InvalidSpec::new(field, cause.to_string())];
        let url = spec.url.parse::<Uri>().map_err(|error| invalid("spec.url", error.into()))?;
        let proxy = Proxy::from_environment(&url).map_err(|error| invalid("spec.url", error.into()))?;
        let connector =
            connector(&spec.ca_bundle, certificate, proxy).map_err(|cause| invalid("spec.caBundle", cause))?;
        let client = Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector);
        let timeout = match spec.timeout {
            None | Some(0) => TIMEOUT,
            Some(seconds) => Duration::from_secs(seconds.into()),
        };
        Ok(Self { url, timeout, client, cache: Mutex::default() })
    }

    async fn ask(&self, keys: Vec<String>, limits: &Limits) -> Result<ProviderAnswer, BoxError> {
        let mut answer = ProviderAnswer { status_code: 200, idempotent: true, ..ProviderAnswer::default() };
        let unknown = self.cache.lock().answer(keys, &mut answer);
        if unknown.is_empty() {
            return Ok(answer);
        }
        let late = |_| format!("no answer within {:?}", self.timeout);
        let (code, response) =
            tokio::time::timeout(self.timeout, self.post(&unknown, limits)).await.map_err(late)??;
        answer.status_code = code;
        let (known, idempotent) = (answer.responses.len(), response.idempotent);
        answer.add(response);
        if code == 200 && answer.system_error.is_empty() {
            let mut cache = self.cache.lock();
            answer.responses[known..].iter().for_each(|(key, value)| cache.remember(key, value, idempotent));
        }
        Ok(answer)
    }

    async fn post(&self, keys: &[String], limits: &Limits) -> Result<(u16, Response), BoxError> {
        let api_version = format!("{EXTERNAL_DATA_GROUP}/v1beta1");
        let body = json!({"apiVersion": api_version, "kind": "ProviderRequest", "request": {"keys": keys}});
        let request =
            Request::post(&self.url).header(CONTENT_TYPE, "application/json").body(body.to_string().into())?;
        let (head, body) = self.client.request(request).await?.into_parts();
        let body = Limited::new(body, limits.lookup_size.0).collect().await.map_err(|error| {
            if error.is::<LengthLimitError>() { limits.breach(Limit::LookupSize).to_string().into() } else { error }
        })?;
        let malformed = |error| format!("it answered {} with no ProviderResponse: {error}", head.status);
        let ProviderResponse { response } = serde_json::from_slice(&body.to_bytes()).map_err(malformed)?;
        Ok((head.status.as_u16(), response))
    }
}

/// Trusts only the CAs in the bundle.
fn connector(
    ca_bundle: &str,
    certificate: Option<&ClientCertificate>,
    proxy: Option<Proxy>,
) -> Result<Connector, BoxError> {
    let pem = BASE64_STANDARD.decode(ca_bundle.replace(['\r', '\n'], ""))?;
    let authorities = outbound::authorities(&pem).map_err(|_| "holds no certificate; expected PEM in base64")?;
    let mut tls = Arc::new(Trust::only(&authorities)?).client_config(&[&rustls::version::TLS13])?;
    if let Some(certificate) = certificate {
        tls.client_auth_cert_resolver = certificate.clone();
    }
    Ok(outbound::connector(tls, None, proxy, &authorities)?)
}

impl Cache {
    /// Adds what is known to `answer`, and returns the other keys, each once.
    fn answer(&self, keys: Vec<String>, answer: &mut ProviderAnswer) -> Vec<String> {
        let mut unknown = Vec::new();
        for key in keys.into_iter().unique() {
            match self.values.get(&key).filter(|cached| cached.received.elapsed() < FRESH_FOR) {
                Some(cached) => {
                    answer.idempotent &= cached.idempotent;
                    answer.responses.push((key, cached.value.clone()));
                }
                None => unknown.push(key),
            }
        }
        unknown
    }

    fn remember(&mut self, key: &str, value: &Value, idempotent: bool) {
        let bytes = size_of::<(String, Cached)>() + key.len() + value.to_string().len();
        if self.bytes + bytes > CACHE_BYTES {
            *self = Self::default();
        }
        self.bytes += bytes;
        self.values.insert(key.to_owned(), Cached { value: value.clone(), idempotent, received: Instant::now() });
    }
}

impl Controller {
    pub(crate) async fn ask_provider(&self, name: &str, keys: Vec<String>) -> ProviderAnswer {
        let failed =
            |status_code, system_error| ProviderAnswer { status_code, system_error, ..ProviderAnswer::default() };
        let Some(provider) = self.providers.read().get(name).cloned() else {
            return failed(400, format!("there is no Provider {name}"));
        };
        provider.ask(keys, self.services.evaluator.limits()).await.unwrap_or_else(|error| {
            self.metrics.provider_errors.inc();
            let cause = if error.is::<legacy::Error>() { ADVICE.explain(&*error) } else { outbound::describe(&*error) };
            failed(500, format!("the request to the Provider {name} failed: {cause}"))
        })
    }
}
