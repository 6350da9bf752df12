//! Pushing to the cluster, and waiting until the module is in force.

use std::{io::Write, time::Duration};

use anyhow::{Context, ensure};
use witgate_api::model::Owner;
use witgate_cluster::Cluster;
use witgate_limits::Limits;
use witgate_modules::{Followers, Package, Store};

use super::{Args, checked_namespace};
use crate::terminal::{self, Progress};

/// Beyond the compile-time limit, for fetching and for waiting in line.
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) async fn push(args: &Args, name: &str, package: &Package, limits: &Limits) -> anyhow::Result<()> {
    let cluster = Cluster::connect(&args.connect).await?;
    let (owner, module) = if args.cluster {
        (Owner::Cluster, format!("ClusterWasmModule {name}"))
    } else {
        let namespace = checked_namespace(args.namespace.as_deref().unwrap_or(cluster.default_namespace()))?;
        (Owner::Tenant(namespace.to_owned()), format!("WasmModule {namespace}/{name}"))
    };
    let (store, digest) = (Store::new(cluster.client(), owner), &package.revision().digest);
    let followers = if args.no_wait { None } else { Some(Followers::of(&store, name).await) };
    let progress = Progress::of_bytes("Uploading", package.chunks().map(|(_, data)| data.len()).sum());
    let pushed = witgate_modules::push(&store, name, package, |bytes| progress.advance(bytes)).await;
    drop(progress);
    let pushed = pushed.with_context(|| format!("cannot push {module}"))?;

    if let Some(followers) = followers {
        let _progress = Progress::new("Waiting for the controller", None);
        let verdict = witgate_modules::ready_condition(&store, name, &pushed);
        let verdict = tokio::time::timeout(limits.compile_time + PATIENCE, verdict).await;
        let verdict = verdict.with_context(|| format!("{module} is stored, but not ready; see its status"))??;
        ensure!(verdict.status == "True", "{module} is stored, but the controller refuses it: {}", verdict.message);
        for (id, cause) in followers.not_running(digest, pushed.changed).await {
            terminal::warn(format_args!("{id} does not run this revision: {cause}"));
        }
    }
    crate::offline::print(|out| {
        writeln!(out, "{module} {}: {digest}", if pushed.changed { "pushed" } else { "unchanged" })
    })?;
    if let Some(earlier) = pushed.earlier.filter(|_| pushed.changed) {
        terminal::note(format_args!("To roll back, set spec.source.module to {name}@{earlier}"));
    }
    Ok(())
}
