//! `witgate serve`: the webhook from files, with no cluster.

use std::{
    io::Write,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

use anyhow::{Context, ensure};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::ResolvesServerCert,
};
use tokio::net::TcpListener;
use witgate_webhook::{Admitter, Server};

use crate::{
    formats::FORMATS,
    offline::{ClusterSettings, Export, Offline, Purpose},
    options::{EngineFlags, LogOptions, SandboxOptions, shutdown_signal},
    output::print,
};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate serve -f policies/ --listen 127.0.0.1:8080 --plain-http
  witgate serve -f policies/ --listen 0.0.0.0:8443 --tls-cert tls.crt --tls-key tls.key")]
pub(crate) struct Args {
    /// A file or directory with policies, and with the Namespaces and other objects that they read. May be repeated
    #[arg(short = 'f', long = "filename", value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// The address and port to listen on. With port 0, a free port is chosen and logged
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8443")]
    listen: SocketAddr,
    /// Serve without TLS
    #[arg(long, conflicts_with = "tls_cert")]
    plain_http: bool,
    /// A PEM file with the certificate chain. Without it, witgate creates a self-signed certificate and prints it
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// A PEM file with the certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    #[command(flatten)]
    engines: EngineFlags,
    #[command(flatten)]
    sandbox: SandboxOptions,
    #[command(flatten)]
    log: LogOptions,
}

type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.log.start()?;
    let mut files = witgate_manifest::read(&args.paths, &FORMATS, &args.sandbox.limits()?)?;
    let export = Export::take(&mut files)?;
    let evaluator = args.sandbox.with_defaults(export.iter().flat_map(Export::limits)).evaluator()?;
    let settings = ClusterSettings::new(&files.objects, export)?;
    let Offline { policies, store, .. } =
        Offline::load_with(&evaluator, files, args.engines.into(), Purpose::Check, settings).await?;
    let count = policies.policies().count();
    ensure!(count > 0, "found no policy in the files, so every request would be allowed");
    let admitter = Admitter::new(evaluator, Arc::new(store.view()), None);
    admitter.replace(policies);

    let server = match args.tls_cert.zip(args.tls_key) {
        _ if args.plain_http => Server::new(admitter),
        Some((chain, key)) => Server::new(admitter).with_tls(resolver(read_identity(&chain, &key)?)?),
        None => Server::new(admitter).with_tls(resolver(self_signed(args.listen)?)?),
    };
    let shutdown = shutdown_signal()?;
    let listener = TcpListener::bind(args.listen).await.with_context(|| format!("cannot listen on {}", args.listen))?;
    tracing::info!(policies = count, address = %listener.local_addr()?, "serving");
    server.serve(listener, shutdown).await;
    Ok(ExitCode::SUCCESS)
}

fn read_identity(chain: &Path, key: &Path) -> anyhow::Result<Identity> {
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_file_iter(chain).and_then(Iterator::collect);
    let certificates = certificates.with_context(|| format!("cannot read certificates from {}", chain.display()))?;
    ensure!(!certificates.is_empty(), "{} holds no PEM certificate", chain.display());
    let key = PrivateKeyDer::from_pem_file(key).with_context(|| format!("cannot read a key from {}", key.display()))?;
    Ok((certificates, key))
}

fn self_signed(address: SocketAddr) -> anyhow::Result<Identity> {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned(), address.ip().to_string()])?;
    print(|out| out.write_all(made.cert.pem().as_bytes()))?;
    Ok((vec![made.cert.into()], PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into())))
}

#[expect(deprecated, reason = "this takes ring, as the server does")]
fn resolver((chain, key): Identity) -> anyhow::Result<Arc<dyn ResolvesServerCert>> {
    let config = ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key);
    Ok(config.context("--tls-cert and --tls-key do not make a usable pair")?.cert_resolver)
}
