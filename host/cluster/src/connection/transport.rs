//! A pool of connections to the API server. kube's own pool cannot use [`Trust`] to check certificates, or [`Proxy`].

use std::{error::Error, path::PathBuf, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use hyper_timeout::TimeoutConnector;
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt},
    config::AuthInfo,
};
use parking_lot::Mutex;
use rustls::{
    ClientConfig,
    pki_types::{CertificateDer, ServerName},
    sign::{CertifiedKey, SingleCertAndKey},
};
use secrecy::ExposeSecret;
use tokio::time::Instant;
use tower::{BoxError, ServiceBuilder};

use crate::{
    ConnectError,
    outbound::{self, Advice, Proxy, Trust},
};

/// The lines about an unreachable API server have a target of their own, so that a log filter can pick them.
const LOG_TARGET: &str = "witgate_cluster::connection::reachability";
/// The least time between two warnings, however many requests fail.
const WARNING_INTERVAL: Duration = Duration::from_secs(30);

const FOR_KUBECONFIG: Advice = Advice {
    address: "check that it is running, and the kubeconfig's server",
    authority: "put its authority into the kubeconfig's certificate-authority",
    name: "use one of the certificate's names as the kubeconfig's server or tls-server-name",
    client_certificate: "renew the kubeconfig's client-certificate",
};

const FOR_POD: Advice = Advice {
    address: "check that it is running, and that no NetworkPolicy or firewall keeps this Pod from it",
    authority: "check the ConfigMap kube-root-ca.crt of this Pod's namespace, and that nothing intercepts TLS",
    name: "set KUBERNETES_SERVICE_HOST to one of the certificate's names",
    client_certificate: "it must accept a ServiceAccount's token without a client certificate",
};

/// A request that got no answer. It has been logged, unless another such request was logged a moment ago.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Unanswered(String);

impl Unanswered {
    pub(crate) fn of(error: &kube::Error) -> Option<&Self> {
        if let kube::Error::Service(cause) = error { cause.downcast_ref() } else { None }
    }
}

/// Where the API server is, and how it is reached.
pub(super) struct Transport {
    config: Config,
    proxy: Option<Proxy>,
    log: Mutex<Log>,
}

#[derive(Default)]
struct Log {
    warned_at: Option<Instant>,
    ends_with_warning: bool,
}

impl Transport {
    pub(super) fn new(config: Config, proxy: Option<Proxy>) -> Arc<Self> {
        Arc::new(Self { config, proxy, log: Mutex::default() })
    }

    pub(super) fn new_pool(self: Arc<Self>) -> Result<Client, ConnectError> {
        let config = &self.config;
        let authorities: Vec<_> = config.root_cert.iter().flatten().cloned().map(CertificateDer::from).collect();
        let server_name = config.tls_server_name.clone().map(ServerName::try_from).transpose();
        let server_name = server_name.map_err(|cause| unusable("tls-server-name", cause))?;
        let connector = outbound::connector(tls(config, &authorities)?, server_name, self.proxy.clone(), &authorities);
        let mut connector = TimeoutConnector::new(connector.map_err(|cause| unusable("certificate-authority", cause))?);
        connector.set_connect_timeout(config.connect_timeout);
        connector.set_write_timeout(config.write_timeout);
        let pool =
            legacy::Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build::<_, Body>(connector);
        let transport = self.clone();
        let service = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .option_layer(config.auth_layer()?)
            .layer(config.extra_headers_layer()?)
            .map_result(move |outcome: Result<_, legacy::Error>| {
                if outcome.is_ok() && std::mem::take(&mut transport.log.lock().ends_with_warning) {
                    tracing::info!(target: LOG_TARGET, "the API server answers again");
                }
                outcome.map_err(|error| BoxError::from(transport.note_failure(&error)))
            })
            .service(pool);
        Ok(Client::new(service, config.default_namespace.clone()))
    }

    /// Explains why the API server does not answer, and logs that once for all requests.
    pub(super) fn note_failure(&self, error: &(dyn Error + 'static)) -> Unanswered {
        let authority = self.config.cluster_url.authority().map(|authority| authority.as_str()).unwrap_or_default();
        let host = authority.rsplit('@').next().unwrap_or_default();
        let through = self.proxy.as_ref().map(|proxy| format!(" through {proxy}")).unwrap_or_default();
        let advice = if super::is_from_pod(&self.config) { FOR_POD } else { FOR_KUBECONFIG };
        let message = format!("no answer from the API server at {host}{through}: {}", advice.explain(error));
        let mut log = self.log.lock();
        if log.warned_at.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            *log = Log { warned_at: Some(Instant::now()), ends_with_warning: true };
            tracing::warn!(target: LOG_TARGET, "{message}");
        }
        Unanswered(message)
    }
}

fn tls(config: &Config, authorities: &[CertificateDer<'static>]) -> Result<ClientConfig, ConnectError> {
    // kube is left to run a plugin that gives a client certificate, and to honour insecure-skip-tls-verify.
    let mut rest = config.clone();
    let identity = take_identity(&mut rest.auth_info)?;
    (rest.root_cert, rest.root_cert_file) = (Some(Vec::new()), None);
    let mut tls = rest.rustls_client_config()?;
    if let Some(identity) = identity.filter(|_| !tls.client_auth_cert_resolver.has_certs()) {
        tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
    }
    if !config.accept_invalid_certs {
        let trust = if config.root_cert.is_some() { Trust::only(authorities) } else { Ok(Trust::system()) };
        let trust = trust.map_err(|cause| unusable("certificate-authority", cause))?;
        tls.dangerous().set_certificate_verifier(Arc::new(trust.following(config.root_cert_file.clone())));
    }
    Ok(tls)
}

fn take_identity(user: &mut AuthInfo) -> Result<Option<CertifiedKey>, ConnectError> {
    let chain = user.client_certificate_data.take();
    let chain = read("client-certificate", chain.as_deref(), user.client_certificate.take().map(PathBuf::from))?;
    let key = user.client_key_data.take();
    let key = key.as_ref().map(ExposeSecret::expose_secret);
    let key = read("client-key", key, user.client_key.take().map(PathBuf::from))?;
    let identity = match (chain, key) {
        (None, None) => return Ok(None),
        (Some(chain), Some(key)) => outbound::identity(&chain, &key),
        _ => Err("one is given without the other"),
    };
    identity.map(Some).map_err(|cause| unusable("client-certificate and client-key", cause))
}

fn read(field: &'static str, data: Option<&str>, file: Option<PathBuf>) -> Result<Option<Vec<u8>>, ConnectError> {
    let decode = |data: &str| BASE64_STANDARD.decode(data.replace(['\r', '\n'], ""));
    let from_data = data.map(|data| decode(data).map_err(|_| unusable(field, "the data is not base64")));
    let from_file = |file: PathBuf| {
        std::fs::read(&file).map_err(|cause| unusable(field, format!("cannot read {}: {cause}", file.display())))
    };
    from_data.or_else(|| file.map(from_file)).transpose()
}

fn unusable(field: &'static str, cause: impl ToString) -> ConnectError {
    ConnectError::Field { field, cause: cause.to_string() }
}
