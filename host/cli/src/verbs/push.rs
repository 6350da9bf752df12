//! `witgate push`: stores a component in the cluster or in a registry, or prints it as objects.

use std::{
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use serde_json::json;
use witgate_api::model::{Owner, Reference, Repository};
use witgate_cluster::{Cluster, ConnectOptions, names};
use witgate_limits::Limits;
use witgate_modules::{Followers, Package, PushError, Scope, Store, oci::UserOptions};

use super::build::{package_component, warn_about_source};
use crate::{
    options::{SandboxOptions, check_namespace_name},
    output::{Output, print, write_json},
    project::{self, SourceFlags, module_name},
    terminal::{self, Progress},
};

/// How long `push` waits beyond the compile-time limit, while the controller fetches the module and waits for its turn.
const EXTRA_WAIT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate push pinned-images.wasm -n team-a
  witgate push policies/no-latest -n team-a
  witgate push target/policy.wasm --name pinned-images --cluster
  witgate push pinned-images.wasm -n team-a -o yaml > module.yaml
  witgate push pinned-images.wasm oci://registry.example.com/team-a/pinned-images:1.0")]
pub(crate) struct Args {
    /// A component file, a project directory or a source file. Rego, CEL and templates need no build
    #[arg(value_name = "PATH")]
    file: PathBuf,
    /// Upload to this registry instead of the cluster: oci://HOST/PATH[:TAG]. Prints the value for spec.source.oci
    #[arg(conflicts_with_all = ["name", "namespace", "cluster", "output"])]
    reference: Option<PathBuf>,
    /// The name of the module [default: the directory's name, or the file's without its extension]
    #[arg(long)]
    name: Option<String>,
    /// The namespace of the WasmModule [default: the kubeconfig context's, or none with -o]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Create a ClusterWasmModule instead of a WasmModule
    #[arg(long, conflicts_with = "namespace")]
    cluster: bool,
    /// Print the module and its chunks for `kubectl apply` or GitOps, instead of uploading them. Needs no cluster
    #[arg(short, long, ignore_case = true, value_parser = Output::among(["json", "yaml"]))]
    output: Option<Output>,
    /// Do not wait until the module is compiled and in force
    #[arg(long)]
    no_wait: bool,
    #[command(flatten)]
    connect: ConnectOptions,
    #[command(flatten)]
    registry: UserOptions,
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

pub(crate) async fn run(mut args: Args) -> anyhow::Result<()> {
    let flags = std::mem::take(&mut args.source);
    let (file, reference) = file_and_reference(&args)?;
    let evaluator = args.sandbox.evaluator()?;
    let mut component = project::read(file, flags, &evaluator).await?;
    let loaded =
        evaluator.compile(&Owner::Cluster, component.clone()).await.with_context(|| file.display().to_string())?;
    warn_about_source(&evaluator, &loaded).await;
    if let Some(reference) = reference {
        // Whoever pulls a source from a registry may run it under wasmtime.
        if loaded.source().is_some() && !loaded.is_command() {
            (component, _) = package_component(&evaluator, &component).await?;
        }
        return push_to_registry(reference, &args.registry, component).await;
    }
    let name = args.name.clone().unwrap_or_else(|| module_name(file));
    let package = Package::new(&component)?;
    match args.output {
        Some(output) => print_objects(&args, output, &name, &package),
        None => push_to_cluster(&args, &name, &package, evaluator.limits()).await,
    }
}

/// Prints the reference with its digest.
async fn push_to_registry(reference: Reference, options: &UserOptions, component: Vec<u8>) -> anyhow::Result<()> {
    let progress = Progress::new("Pushing", None);
    let pushed = async { options.client(&reference.repository).await?.push(&reference, component).await }.await;
    drop(progress);
    match pushed {
        Ok(digest) => print(|out| writeln!(out, "{}", Reference { digest: Some(digest), ..reference })),
        Err(error) => bail!("cannot push {reference}: {}", error.in_terminal(reference.repository.host())),
    }
}

/// Uploads the module, and waits until it is in force.
async fn push_to_cluster(args: &Args, name: &str, package: &Package, limits: &Limits) -> anyhow::Result<()> {
    let cluster = Cluster::connect(&args.connect).await?;
    let (owner, module) = if args.cluster {
        (Owner::Cluster, format!("ClusterWasmModule {name}"))
    } else {
        let namespace = args.namespace.as_deref().unwrap_or(cluster.default_namespace());
        check_namespace_name(namespace)?;
        (Owner::Tenant(namespace.to_owned()), format!("WasmModule {namespace}/{name}"))
    };
    let store = Store::new(cluster.client(), owner);
    let digest = &package.revision().digest;
    let followers = if args.no_wait { None } else { Some(Followers::of(&store, name).await) };
    let progress = Progress::of_bytes("Uploading", package.chunks().map(|(_, data)| data.len()).sum());
    let pushed = witgate_modules::push(&store, name, package, |bytes| progress.advance(bytes)).await;
    drop(progress);
    let pushed = pushed.with_context(|| format!("cannot push {module}"))?;

    if let Some(followers) = followers {
        let _progress = Progress::new("Waiting for the controller", None);
        let ready = witgate_modules::ready_condition(&store, name, &pushed);
        let ready = tokio::time::timeout(limits.compile_time + EXTRA_WAIT, ready).await;
        let ready = ready.with_context(|| format!("{module} is stored, but not ready; see its status"))??;
        ensure!(ready.status == "True", "{module} is stored, but the controller refuses it: {}", ready.message);
        for (id, cause) in followers.not_running(digest, pushed.changed).await {
            terminal::warn(format_args!("{id} does not run this revision: {cause}"));
        }
    }
    print(|out| writeln!(out, "{module} {}: {digest}", if pushed.changed { "pushed" } else { "unchanged" }))?;
    if let Some(earlier) = pushed.earlier.filter(|_| pushed.changed) {
        terminal::note(format_args!("To roll back, set spec.source.module to {name}@{earlier}"));
    }
    Ok(())
}

/// The two arguments may come in either order, since `oras` takes the reference first.
fn file_and_reference(args: &Args) -> anyhow::Result<(&Path, Option<Reference>)> {
    let is_reference = |argument: &Path| argument.to_str().is_some_and(|text| text.starts_with("oci://"));
    let (file, target) = match (args.file.as_path(), args.reference.as_deref()) {
        (first, None) if is_reference(first) => bail!("name the component too: witgate push FILE {}", first.display()),
        (file, None) => return Ok((file, None)),
        (first, Some(second)) if is_reference(first) => (second, first),
        // A path such as `out.d/b.wasm` would look like a reference, and send the file to the host `out.d`.
        (first, Some(second)) if first.exists() && second.exists() => {
            bail!("{} is a file too; push one component at a time, and write a registry as oci://…", second.display())
        }
        (first, Some(second)) if !first.exists() && second.exists() => (second, first),
        (file, Some(target)) => (file, target),
    };
    let typed = target.to_string_lossy();
    // As for `helm push`, a registry alone, or a path that ends in a slash, takes the name from the file.
    let place = typed.strip_prefix("oci://").map(|rest| rest.trim_end_matches('/').parse::<Repository>());
    let text = match place {
        Some(Ok(place)) if place.path().is_empty() || typed.ends_with('/') => format!("{place}/{}", module_name(file)),
        _ => typed.to_string(),
    };
    let mut reference: Reference = text.parse().with_context(|| format!("{typed:?} is not a reference"))?;
    ensure!(reference.digest.is_none(), "the digest follows from the file; write {}:TAG", reference.repository);
    reference.tag.get_or_insert_with(|| "latest".to_owned());
    Ok((file, Some(reference)))
}

fn print_objects(args: &Args, output: Output, name: &str, package: &Package) -> anyhow::Result<()> {
    ensure!(names::is_subdomain(name), PushError::Name(name.to_owned()));
    let namespace = args.namespace.as_deref();
    namespace.map(check_namespace_name).transpose()?;
    let objects = package.manifests(name, if args.cluster { Scope::Cluster } else { Scope::Namespace(namespace) });
    print(|out| match output {
        Output::Json => write_json(out, &json!({"apiVersion": "v1", "kind": "List", "items": objects})),
        _ => out.write_all(witgate_manifest::to_yaml_stream(&objects).as_bytes()),
    })
}
