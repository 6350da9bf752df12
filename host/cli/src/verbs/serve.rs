//! `witgate serve`: the webhook from files, with no cluster.

use std::{io::Write, net::SocketAddr, path::PathBuf, sync::Arc};

use anyhow::{Context, ensure};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::ResolvesServerCert,
};
use tokio::net::TcpListener;
use witgate_controller::admission::decisions::DecisionLog;
use witgate_webhook::{Admitter, Server};

use crate::{
    formats::FORMATS,
    logging::LogOptions,
    offline::{ClusterSettings, Export, Offline, Purpose},
    options::{EngineFlags, ImageOptions, SandboxOptions, shutdown_signal},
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
    images: ImageOptions,
    #[command(flatten)]
    engines: EngineFlags,
    #[command(flatten)]
    sandbox: SandboxOptions,
    #[command(flatten)]
    log: LogOptions,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let log = args.log.start()?;
    let mut files = witgate_manifest::read(&args.paths, &FORMATS, &args.sandbox.limits()?)?;
    let export = Export::take(&mut files)?;
    let evaluator = args.sandbox.evaluator_with(export.as_ref().map_or(&[], Export::limits))?;
    let settings = ClusterSettings::new(&files.objects, export)?;
    let offline = Offline::load(&evaluator, files, args.engines.into(), Purpose::Check, settings).await?;
    let Offline { policies, store, .. } = offline.with_registries(&args.images, evaluator.limits())?;
    let count = policies.policies().count();
    ensure!(count > 0, "found no policy in the files, so every request would be allowed");
    let decisions = DecisionLog::new("", evaluator.clone(), log.for_decisions());
    let admitter = Admitter::new(evaluator, Arc::new(store), Some(Arc::new(decisions)));
    admitter.replace(policies);

    let mut server = Server::new(admitter);
    if !args.plain_http {
        server = server.with_tls(certificate(&args)?);
    }
    let shutdown = shutdown_signal()?;
    let listener = TcpListener::bind(args.listen).await.with_context(|| format!("cannot listen on {}", args.listen))?;
    tracing::info!(policies = count, address = %listener.local_addr()?, "serving");
    server.serve(listener, shutdown).await;
    Ok(())
}

#[expect(deprecated, reason = "this takes ring, as the server does")]
fn certificate(args: &Args) -> anyhow::Result<Arc<dyn ResolvesServerCert>> {
    let (chain, key) = if let (Some(path), Some(key)) = (&args.tls_cert, &args.tls_key) {
        let chain: Result<Vec<_>, _> = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
        let chain = chain.with_context(|| format!("cannot read certificates from {}", path.display()))?;
        ensure!(!chain.is_empty(), "{} holds no PEM certificate", path.display());
        (chain, PrivateKeyDer::from_pem_file(key).with_context(|| format!("cannot read a key from {}", key.display()))?)
    } else {
        let made = rcgen::generate_simple_self_signed(["localhost".to_owned(), args.listen.ip().to_string()])?;
        print(|out| out.write_all(made.cert.pem().as_bytes()))?;
        (vec![made.cert.into()], PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into()))
    };
    let config = ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key);
    Ok(config.context("--tls-cert and --tls-key do not make a usable pair")?.cert_resolver)
}
