//! `witgate push`: stores a component in the cluster or in a registry, or prints it as objects.

mod cluster;

use std::{
    fs::File,
    io::{Read, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, bail, ensure};
use serde_json::json;
use witgate_api::model::{Owner, Reference, Repository};
use witgate_cluster::{ConnectOptions, names};
use witgate_limits::{Limit, Limits};
use witgate_modules::{Package, PushError, Scope, oci::UserOptions};

use crate::{
    offline::{self, Format},
    options::SandboxOptions,
    registry,
};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate push pinned-images.wasm -n team-a
  witgate push target/policy.wasm --name pinned-images --cluster
  witgate push pinned-images.wasm -n team-a -o yaml > module.yaml
  witgate push pinned-images.wasm oci://registry.example.com/team-a/pinned-images:1.0")]
pub(crate) struct Args {
    /// A component, as from `witgate build`
    file: PathBuf,
    /// A registry in place of the cluster, as oci://HOST/PATH[:TAG]. Prints the reference for spec.source.oci
    #[arg(conflicts_with_all = ["name", "namespace", "cluster", "output"])]
    reference: Option<PathBuf>,
    /// The module's name [default: the file's, without its extension]
    #[arg(long)]
    name: Option<String>,
    /// The namespace of the WasmModule [default: the context's, and with -o none]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Stores a ClusterWasmModule instead
    #[arg(long, conflicts_with = "namespace")]
    cluster: bool,
    /// Prints the module and its chunks for `kubectl apply` or GitOps, and needs no cluster
    #[arg(short, long, ignore_case = true)]
    output: Option<Format>,
    /// Returns without waiting until the module is compiled and in force
    #[arg(long)]
    no_wait: bool,
    #[command(flatten)]
    connect: ConnectOptions,
    #[command(flatten)]
    registry: UserOptions,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (file, reference) = file_and_reference(&args)?;
    let evaluator = args.sandbox.evaluator()?;
    let component = read_component(file, evaluator.limits())?;
    evaluator.compile(&Owner::Cluster, component.clone()).await.with_context(|| file.display().to_string())?;
    if let Some(reference) = reference {
        let pinned = registry::push(reference, &args.registry, component).await?;
        offline::print(|out| writeln!(out, "{pinned}"))?;
        return Ok(ExitCode::SUCCESS);
    }
    let (name, package) = (args.name.clone().unwrap_or_else(|| name_of(file)), Package::new(&component)?);
    match args.output {
        Some(format) => print(&args, format, &name, &package)?,
        None => cluster::push(&args, &name, &package, evaluator.limits()).await?,
    }
    Ok(ExitCode::SUCCESS)
}

/// In either order, since `oras` takes the reference first.
fn file_and_reference(args: &Args) -> anyhow::Result<(&Path, Option<Reference>)> {
    let (file, target) = match (args.file.as_path(), args.reference.as_deref()) {
        (first, None) if registry::reference_in(first).is_some() => {
            bail!("name the component too: witgate push FILE {}", first.display())
        }
        (file, None) => return Ok((file, None)),
        (first, Some(second)) if registry::reference_in(first).is_some() => (second, first),
        // A path such as `out.d/b.wasm` would pass for a reference, and send the file to the host `out.d`.
        (first, Some(second)) if first.is_file() && second.is_file() => {
            bail!("{} is a file too; push one component at a time, and write a registry as oci://…", second.display())
        }
        (first, Some(second)) if !first.exists() && second.is_file() => (second, first),
        (file, Some(target)) => (file, target),
    };
    let typed = target.to_string_lossy();
    // As for `helm push`, a registry alone, or a path that ends in a slash, takes the name from the file.
    let place = typed.strip_prefix("oci://").map(|rest| rest.trim_end_matches('/').parse::<Repository>());
    let text = match place {
        Some(Ok(place)) if place.path().is_empty() || typed.ends_with('/') => format!("{place}/{}", name_of(file)),
        _ => typed.to_string(),
    };
    let mut reference: Reference = text.parse().with_context(|| format!("{typed:?} is not a reference"))?;
    ensure!(reference.digest.is_none(), "the digest follows from the file; write {}:TAG", reference.repository);
    reference.tag.get_or_insert_with(|| "latest".to_owned());
    Ok((file, Some(reference)))
}

fn print(args: &Args, format: Format, name: &str, package: &Package) -> anyhow::Result<()> {
    ensure!(names::is_subdomain(name), PushError::Name(name.to_owned()));
    let namespace = args.namespace.as_deref().map(checked_namespace).transpose()?;
    let objects = package.manifests(name, if args.cluster { Scope::Cluster } else { Scope::Namespace(namespace) });
    Ok(offline::print(|out| match format {
        Format::Yaml => out.write_all(witgate_manifest::to_yaml_stream(&objects).as_bytes()),
        Format::Json => offline::write_json(out, &json!({"apiVersion": "v1", "kind": "List", "items": objects})),
    })?)
}

fn checked_namespace(namespace: &str) -> anyhow::Result<&str> {
    ensure!(names::is_label(namespace), "{namespace:?} cannot name a namespace");
    Ok(namespace)
}

/// Cargo writes `_` for `-`, which no object's name may hold.
fn name_of(file: &Path) -> String {
    file.file_stem().unwrap_or_default().to_string_lossy().replace('_', "-")
}

/// Reads no more than the limit allows, whatever the file is.
pub(super) fn read_component(path: &Path, limits: &Limits) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(limits.module_size.0 as u64 + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() <= limits.module_size.0, "{}: {}", path.display(), limits.breach(Limit::ModuleSize));
    Ok(bytes)
}
