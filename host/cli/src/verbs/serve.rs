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
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use witgate_webhook::{Admitter, Server};

use crate::{
    formats::FORMATS,
    offline::{EngineFlags, Export, Installed, Offline},
    options::{LogOptions, SandboxOptions},
};

/// Answers AdmissionReviews by the policies in files, on /validate and /mutate
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate serve -f policies/ --listen 127.0.0.1:8080 --plain-http
  witgate serve -f policies/ --listen 0.0.0.0:8443 --tls-cert tls.crt --tls-key tls.key")]
pub(crate) struct Args {
    /// Files or directories with policies, and the Namespaces and other objects that they read; may be repeated
    #[arg(short = 'f', long = "filename", value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// The address and port; with port 0, the log names the one chosen
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8443")]
    listen: SocketAddr,
    /// Serves without TLS
    #[arg(long, conflicts_with = "tls_cert")]
    plain_http: bool,
    /// The certificate chain as PEM. Without one, a self-signed certificate is made and printed
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key as PEM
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
    let installed = Installed::new(&files.objects, export)?;
    let Offline { policies, store, .. } =
        Offline::load_installed(&evaluator, files, args.engines.into(), &installed).await?;
    let count = policies.policies().count();
    ensure!(count > 0, "found no policy in the files, so every request would be allowed");
    let admitter = Admitter::new(evaluator, Arc::new(store.view()), None);
    admitter.replace(policies);

    let server = match args.tls_cert.zip(args.tls_key) {
        _ if args.plain_http => Server::new(admitter),
        Some((chain, key)) => Server::new(admitter).with_tls(resolver(read_identity(&chain, &key)?)?),
        None => Server::new(admitter).with_tls(resolver(self_signed(args.listen)?)?),
    };
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let listener = TcpListener::bind(args.listen).await.with_context(|| format!("cannot listen on {}", args.listen))?;
    tracing::info!(policies = count, address = %listener.local_addr()?, "serving");
    let stopped = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    server.serve(listener, stopped).await;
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
    crate::offline::print(|out| out.write_all(made.cert.pem().as_bytes()))?;
    Ok((vec![made.cert.into()], PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into())))
}

#[expect(deprecated, reason = "this takes ring, as the server does")]
fn resolver((chain, key): Identity) -> anyhow::Result<Arc<dyn ResolvesServerCert>> {
    let config = ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key);
    Ok(config.context("--tls-cert and --tls-key do not make a usable pair")?.cert_resolver)
}
