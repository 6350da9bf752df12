//! How witgate connects to API servers, registries, Providers and collectors: through which proxy, trusting whom, and
//! what the error says when that fails. Each choice is the one that Go makes, so what works for kubectl works here.

mod dial;
mod failure;
mod proxy;
mod tls;

use std::sync::Arc;

pub use dial::{Connector, connector};
pub use failure::{Advice, causes, describe};
use http::Uri;
pub use proxy::{InvalidProxy, Proxy};
use rustls::pki_types::CertificateDer;
pub(crate) use tls::identity;
pub use tls::{Trust, authorities};

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error(transparent)]
    Proxy(#[from] InvalidProxy),
    #[error(transparent)]
    Tls(#[from] rustls::Error),
}

/// A client for `url` and for wherever that leads. It trusts the public authorities, the system's and `others`.
pub fn http_client(url: &Uri, others: &[CertificateDer<'static>]) -> Result<reqwest::ClientBuilder, SetupError> {
    // The choice for each request cannot fail, so a malformed variable is reported here.
    Proxy::from_environment(url)?;
    let choose = |url: &reqwest::Url| Some(Proxy::from_environment(&url.as_str().parse().ok()?).ok()??.url);
    let tls = Arc::new(Trust::public().and(others)?).client_config(rustls::DEFAULT_VERSIONS)?;
    Ok(reqwest::Client::builder().tls_backend_preconfigured(tls).proxy(reqwest::Proxy::custom(choose)))
}
