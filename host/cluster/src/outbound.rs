//! How witgate connects to API servers, registries, Providers and collectors: through which proxy, trusting whom, and
//! what the error says when that fails. Each choice is the one that Go makes, so what works for kubectl works here.

mod proxy;
mod tls;

use std::{error::Error, future::ready, io, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderValue, Uri};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::{
    client::legacy::connect::{
        HttpConnector,
        proxy::{SocksV5, Tunnel},
    },
    rt::TokioIo,
};
pub use proxy::{InvalidProxy, Proxy};
use rustls::{
    AlertDescription as Alert, CertificateError as Certificate, ClientConfig,
    pki_types::{CertificateDer, ServerName},
};
pub(crate) use tls::identity;
pub use tls::{Trust, authorities};
use tokio::net::TcpStream;
use tower::{BoxError, ServiceExt, service_fn, util::BoxCloneSyncService};

type Stream = MaybeHttpsStream<TokioIo<TcpStream>>;

/// What libraries wrap a cause in. It tells a user nothing.
const WRAPPERS: [&str; 7] = [
    "ServiceError",
    "HyperError",
    "client error (Connect)",
    "client error (SendRequest)",
    "error sending request",
    "tcp connect error",
    "connection error",
];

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

pub type Connector = HttpsConnector<BoxCloneSyncService<Uri, Stream, BoxError>>;

#[derive(Debug, thiserror::Error)]
#[error("{problem}")]
struct ProxyFailure {
    problem: String,
    advice: String,
    source: BoxError,
}

/// Opens connections for hyper, directly or through a proxy.
///
/// `authorities` are those that `tls` trusts. They may vouch for an HTTPS proxy too, as the public ones may.
pub fn connector(
    tls: ClientConfig,
    server_name: Option<ServerName<'static>>,
    proxy: Option<Proxy>,
    authorities: &[CertificateDer<'static>],
) -> Result<Connector, rustls::Error> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    let dial = match proxy {
        None => BoxCloneSyncService::new(tcp.map_response(MaybeHttpsStream::Http).map_err(BoxError::from)),
        Some(proxy) => {
            let tls = Arc::new(Trust::public().and(authorities)?).client_config(rustls::DEFAULT_VERSIONS)?;
            let to_proxy = HttpsConnector::from((tcp, tls));
            BoxCloneSyncService::new(service_fn(move |target| through(proxy.clone(), to_proxy.clone(), target)))
        }
    };
    let mut builder = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = server_name {
        builder = builder.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    Ok(builder.enable_http1().wrap_connector(dial))
}

async fn through(proxy: Proxy, to_proxy: HttpsConnector<HttpConnector>, target: Uri) -> Result<Stream, BoxError> {
    let failed = |problem, source| BoxError::from(ProxyFailure { problem, advice: proxy.advice(&target), source });
    let proxy_url: Uri = proxy.connect_url().parse()?;
    // The connection is made first, since the SOCKS client would drop the cause of a failure.
    let stream = to_proxy.oneshot(proxy_url.clone()).await;
    let stream = stream.map_err(|cause| failed(format!("cannot connect to {proxy}"), cause))?;
    let tunnel = open_tunnel(&proxy, proxy_url, stream, target.clone()).await;
    tunnel.map_err(|cause| failed(format!("{proxy} does not pass the connection on"), cause))
}

async fn open_tunnel(proxy: &Proxy, proxy_url: Uri, stream: Stream, target: Uri) -> Result<Stream, BoxError> {
    let mut stream = Some(stream);
    let connected = service_fn(move |_: Uri| ready(stream.take().ok_or(io::Error::from(io::ErrorKind::NotConnected))));
    if proxy.is_socks() {
        let mut socks = SocksV5::new(proxy_url, connected);
        if let Some((user, password)) = proxy.credentials() {
            socks = socks.with_auth(user, password);
        }
        return Ok(socks.oneshot(target).await?);
    }
    let mut tunnel = Tunnel::new(proxy_url, connected);
    if let Some((user, password)) = proxy.credentials() {
        let pair = BASE64_STANDARD.encode(format!("{user}:{password}"));
        tunnel = tunnel.with_auth(HeaderValue::try_from(format!("Basic {pair}"))?);
    }
    Ok(tunnel.oneshot(target).await?)
}

/// The fixes that depend on where a server's settings are.
#[derive(Clone, Copy)]
pub struct Advice {
    pub address: &'static str,
    pub authority: &'static str,
    pub name: &'static str,
    pub client_certificate: &'static str,
}

impl Advice {
    /// The causes of `error`, and then the fix.
    pub fn explain(&self, error: &(dyn Error + 'static)) -> String {
        let of_proxy = causes(error).find_map(|cause| cause.downcast_ref::<ProxyFailure>());
        let fix = match (of_proxy, causes(error).find_map(|cause| cause.downcast_ref::<rustls::Error>())) {
            (Some(failure), Some(rustls::Error::InvalidCertificate(Certificate::UnknownIssuer))) => {
                &format!("name the proxy's authority in SSL_CERT_FILE, {}", failure.advice)
            }
            (Some(failure), _) => &failure.advice,
            (_, Some(error)) => self.for_tls(error),
            _ => self.address,
        };
        format!("{}; {fix}", describe(error))
    }

    fn for_tls(&self, error: &rustls::Error) -> &'static str {
        use rustls::Error::{AlertReceived, InvalidCertificate};
        match error {
            InvalidCertificate(Certificate::NotValidForName | Certificate::NotValidForNameContext { .. }) => self.name,
            InvalidCertificate(
                Certificate::Expired
                | Certificate::ExpiredContext { .. }
                | Certificate::NotValidYet
                | Certificate::NotValidYetContext { .. },
            ) => "renew the server's certificate, or correct this machine's clock",
            InvalidCertificate(_) => self.authority,
            AlertReceived(
                Alert::CertificateRequired
                | Alert::BadCertificate
                | Alert::UnknownCA
                | Alert::CertificateExpired
                | Alert::CertificateUnknown
                | Alert::UnsupportedCertificate
                | Alert::DecryptError,
            ) => self.client_certificate,
            _ => self.address,
        }
    }
}

/// `error` and all below it. The `source` of an `io::Error` would pass over the error that it wraps.
pub fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref().and_then(io::Error::get_ref) {
        Some(wrapped) => Some(wrapped as &dyn Error),
        None => error.source(),
    })
}

/// Each of the [`causes`] once, though some errors repeat their source in their own message.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    let messages: Vec<_> = causes(error).map(ToString::to_string).collect();
    let parts = messages.iter().enumerate().filter_map(|(index, message)| {
        let Some(next) = messages.get(index + 1) else { return Some(message.as_str()) };
        let part = message.strip_suffix(next).unwrap_or(message).trim_end_matches([':', ' ']);
        (!part.is_empty() && !WRAPPERS.contains(&part)).then_some(part)
    });
    parts.collect::<Vec<_>>().join(": ")
}
