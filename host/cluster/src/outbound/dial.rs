//! Opens connections for hyper, directly or through a proxy.

use std::{future::ready, io, sync::Arc};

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
use rustls::{
    ClientConfig,
    pki_types::{CertificateDer, ServerName},
};
use tokio::net::TcpStream;
use tower::{BoxError, ServiceExt, service_fn, util::BoxCloneSyncService};

use super::{Proxy, Trust};

type Stream = MaybeHttpsStream<TokioIo<TcpStream>>;

pub type Connector = HttpsConnector<BoxCloneSyncService<Uri, Stream, BoxError>>;

#[derive(Debug, thiserror::Error)]
#[error("{problem}")]
pub(super) struct ProxyFailure {
    problem: String,
    pub(super) advice: String,
    source: BoxError,
}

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
