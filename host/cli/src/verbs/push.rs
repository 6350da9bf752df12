//! `witgate push`: stores a component in the cluster.

use std::{
    cell::Cell,
    fs::File,
    io::{IsTerminal, Read},
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use witgate_api::model::Owner;
use witgate_cluster::{Cluster, ConnectOptions, names};
use witgate_limits::{Limit, Limits};
use witgate_modules::{Package, Store};

use crate::options::SandboxOptions;

/// Beyond the compile-time limit, for fetching and for waiting in line.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate push pinned-images.wasm -n team-a
  witgate push target/policy.wasm --name pinned-images --cluster")]
pub(crate) struct Args {
    /// A component, as from `witgate build`
    file: PathBuf,
    /// The module's name [default: the file's, without its extension]
    #[arg(long)]
    name: Option<String>,
    /// The namespace of the WasmModule [default: the context's]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Stores a ClusterWasmModule instead
    #[arg(long, conflicts_with = "namespace")]
    cluster: bool,
    /// Returns without waiting for the controller to compile it
    #[arg(long)]
    no_wait: bool,
    #[command(flatten)]
    connect: ConnectOptions,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let evaluator = args.sandbox.evaluator()?;
    let component = read_component(&args.file, evaluator.limits())?;
    let package = Package::new(&component)?;
    evaluator.compile(&Owner::Cluster, component).await.with_context(|| args.file.display().to_string())?;

    let cluster = Cluster::connect(&args.connect).await?;
    let name = name(&args);
    let (owner, module) = if args.cluster {
        (Owner::Cluster, format!("ClusterWasmModule {name}"))
    } else {
        let namespace = args.namespace.as_deref().unwrap_or(cluster.default_namespace());
        ensure!(names::is_label(namespace), "{namespace:?} cannot name a namespace");
        (Owner::Tenant(namespace.to_owned()), format!("WasmModule {namespace}/{name}"))
    };
    let store = Store::new(cluster.client(), owner);
    let progress = Progress::new(&package);
    let pushed = witgate_modules::push(&store, &name, &package, |bytes| progress.add(bytes)).await;
    drop(progress);
    let pushed = pushed.with_context(|| format!("cannot push {module}"))?;

    if !args.no_wait {
        let verdict = witgate_modules::verdict(&store, &name, pushed);
        let verdict = tokio::time::timeout(evaluator.limits().compile_time + PATIENCE, verdict).await;
        let verdict = verdict.with_context(|| format!("{module} is stored, but not ready; see its status"))??;
        if verdict.status != "True" {
            bail!("{module} is stored, but the controller refuses it: {}", verdict.message);
        }
    }
    println!("{module} {}: {}", if pushed.changed { "pushed" } else { "unchanged" }, package.revision().digest);
    Ok(ExitCode::SUCCESS)
}

/// Cargo writes `_` for `-`, which no object's name may hold.
fn name(args: &Args) -> String {
    let stem = || args.file.file_stem().unwrap_or_default().to_string_lossy().replace('_', "-");
    args.name.clone().unwrap_or_else(stem)
}

/// Reads no more than the limit allows, whatever the file is.
pub(super) fn read_component(path: &Path, limits: &Limits) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(limits.module_size.0 as u64 + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() <= limits.module_size.0, "{}: {}", path.display(), limits.breach(Limit::ModuleSize));
    Ok(bytes)
}

/// A line on a terminal, for uploads of more than one chunk.
struct Progress {
    done: Cell<usize>,
    total: Option<usize>,
}

impl Progress {
    fn new(package: &Package) -> Self {
        let is_shown = std::io::stderr().is_terminal() && package.chunks().count() > 1;
        Self { done: Cell::new(0), total: is_shown.then(|| package.chunks().map(|(_, data)| data.len()).sum()) }
    }

    fn add(&self, bytes: usize) {
        self.done.set(self.done.get() + bytes);
        if let Some(total) = self.total {
            eprint!("\ruploaded {} of {} KiB", self.done.get() >> 10, total >> 10);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.total.is_some() && self.done.get() > 0 {
            eprintln!();
        }
    }
}
