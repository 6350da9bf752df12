//! A pool of connections to the API server. kube's own pool cannot use [`Trust`] to check certificates, or [`Proxy`].

use std::{path::PathBuf, sync::Arc};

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
use rustls::{
    ClientConfig,
    pki_types::{CertificateDer, ServerName},
    sign::{CertifiedKey, SingleCertAndKey},
};
use secrecy::ExposeSecret;
use tower::{BoxError, ServiceBuilder};

use super::reachability::Reachability;
use crate::{
    ConnectError,
    outbound::{self, Proxy, Trust},
};

pub(super) fn client(
    config: &Config,
    proxy: Option<Proxy>,
    reachability: Arc<Reachability>,
) -> Result<Client, ConnectError> {
    let authorities: Vec<_> = config.root_cert.iter().flatten().cloned().map(CertificateDer::from).collect();
    let server_name = config.tls_server_name.clone().map(ServerName::try_from).transpose();
    let server_name = server_name.map_err(|cause| unusable("tls-server-name", cause))?;
    let connector = outbound::connector(tls(config, &authorities)?, server_name, proxy, &authorities);
    let mut connector = TimeoutConnector::new(connector.map_err(|cause| unusable("certificate-authority", cause))?);
    connector.set_connect_timeout(config.connect_timeout);
    connector.set_write_timeout(config.write_timeout);
    let pool = legacy::Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build::<_, Body>(connector);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_result(move |outcome: Result<_, legacy::Error>| match outcome {
            Ok(response) => {
                reachability.note_answer();
                Ok(response)
            }
            Err(error) => Err(BoxError::from(reachability.note_failure(&error))),
        })
        .service(pool);
    Ok(Client::new(service, config.default_namespace.clone()))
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
