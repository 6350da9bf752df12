//! `witgate export`: writes what a cluster's verdicts follow from as files, for `test` and `serve`.

mod data;
mod directory;
mod policies;
pub(super) mod reader;

use std::path::{Path, PathBuf};

use anyhow::Context;
use data::Needs;
use directory::Directory;
use policies::Modules;
use reader::{Found, Reader};
use witgate_api::{format::Role, resources::KindSelector};
use witgate_cluster::{Cluster, ConnectOptions};
use witgate_controller::installation::arguments;
use witgate_evaluate::Evaluator;
use witgate_modules::oci::TrustedRoots;
use witgate_semantics::kubernetes::text;

use crate::{
    formats::FormatOptions,
    offline::Index,
    options::{SandboxOptions, check_namespace_name},
    terminal::{self, Progress},
};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate export exported/                  # everything that you may read
  witgate export exported/ -n team-a        # only what applies to one namespace
  helm template web charts/web -n team-a | witgate test -f exported/ -n team-a")]
pub(crate) struct Args {
    /// The directory to write to. An earlier export in it is replaced. All other files are kept
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// Export tenants' policies and objects only from this namespace. May be repeated [default: all namespaces, or the
    /// kubeconfig context's if you may not list all]
    #[arg(short, long = "namespace", value_name = "NAME")]
    namespaces: Vec<String>,
    /// Also export the objects of this kind, written as Kind or Kind.group. Use it if a policy computes the kind that
    /// it looks up. May be repeated
    #[arg(long, value_name = "KIND")]
    include: Vec<String>,
    /// Like --include, but from all namespaces, even with -n. Use it if a policy compares objects across namespaces.
    /// May be repeated
    #[arg(long, value_name = "KIND")]
    everywhere: Vec<String>,
    /// Export the values of the Secrets that policies read. Without this flag, the values are empty
    #[arg(long)]
    secret_values: bool,
    #[command(flatten)]
    connect: ConnectOptions,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

/// One export under way.
struct Exporter {
    reader: Reader,
    evaluator: Evaluator,
    directory: Directory,
    index: Index,
    needs: Needs,
    modules: Modules,
    secret_values: bool,
    /// What the user may not read, in the words of the warning.
    forbidden: Vec<String>,
    may_read_flags: bool,
    /// Whether it is an error that a namespace's policies are forbidden.
    needs_namespaces: bool,
    policies: usize,
    objects: usize,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    args.namespaces.iter().try_for_each(|name| check_namespace_name(name))?;
    let evaluator = args.sandbox.evaluator()?;
    let cluster = Cluster::connect(&args.connect).await?;
    let connecting = Progress::new("Discovering the cluster's kinds", None);
    let reader = Reader::new(cluster).await?;
    drop(connecting);
    let mut needs = Needs::default();
    for (flag, kinds, everywhere) in [("include", &args.include, false), ("everywhere", &args.everywhere, true)] {
        for kind in kinds {
            needs.request(reader.named(kind).with_context(|| format!("--{flag} {kind}"))?, everywhere);
        }
    }
    let place = args.directory.display();
    let mut exporter = Exporter::new(reader, evaluator, &args.directory, args.namespaces)?;
    (exporter.needs, exporter.secret_values) = (needs, args.secret_values);
    exporter.export_configuration().await?;
    exporter.export_data().await?;

    let Exporter { directory, mut index, forbidden, policies, objects, .. } = exporter;
    if !forbidden.is_empty() {
        index.left_out.insert(0, format!("what the exporting user may not read: {}", forbidden.join(", ")));
    }
    for gap in &index.left_out {
        terminal::warn(format_args!("left out: {gap}"));
    }
    let modules = directory.modules();
    directory.commit(index).with_context(|| format!("cannot export to {place}"))?;
    if policies == 0 {
        terminal::warn("found no policy to export");
    }
    terminal::note(format_args!(
        "Exported to {place}: policies {policies}, modules {modules}, other objects {objects}."
    ));
    Ok(())
}

/// Exports the policies of the cluster and of `namespaces`, with no objects for them to read. Gives what the user may
/// not read.
pub(super) async fn export_configuration(
    cluster: Cluster,
    evaluator: Evaluator,
    path: &Path,
    namespaces: Vec<String>,
) -> anyhow::Result<Vec<String>> {
    let mut exporter = Exporter::new(Reader::new(cluster).await?, evaluator, path, namespaces)?;
    exporter.needs_namespaces = false;
    exporter.export_configuration().await?;
    exporter.write_definitions().await?;
    let Exporter { directory, index, forbidden, .. } = exporter;
    directory.commit(Index { left_out: Vec::new(), ..index })?;
    Ok(forbidden)
}

impl Exporter {
    fn new(reader: Reader, evaluator: Evaluator, path: &Path, mut namespaces: Vec<String>) -> anyhow::Result<Self> {
        let directory = Directory::open(path, evaluator.limits())
            .with_context(|| format!("cannot export to {}", path.display()))?;
        namespaces.sort();
        namespaces.dedup();
        let left_out =
            reader.unavailable.iter().map(|(group, cause)| format!("the kinds of {group}: {cause}")).collect();
        Ok(Self {
            reader,
            evaluator,
            directory,
            index: Index { namespaces, left_out, ..Index::default() },
            needs: Needs::default(),
            modules: Modules::default(),
            secret_values: false,
            forbidden: Vec::new(),
            may_read_flags: true,
            needs_namespaces: true,
            policies: 0,
            objects: 0,
        })
    }

    async fn export_configuration(&mut self) -> anyhow::Result<()> {
        let options = self.read_flags().await?;
        self.export_witgate_kinds().await?;
        for format in options.all() {
            self.export_format(&*format).await?;
        }
        Ok(())
    }

    /// Puts the controller's flags into the index, and returns those of the formats.
    async fn read_flags(&mut self) -> anyhow::Result<FormatOptions> {
        const UNREAD: &str = "witgate's settings (the chart's defaults are assumed)";
        match self.read_chart_object("admissionregistration.k8s.io", "ValidatingWebhookConfiguration", None).await? {
            Found::Object(configuration) => {
                let service = &configuration["webhooks"][0]["clientConfig"]["service"];
                self.index.installation.namespace = text(&service["namespace"]).to_owned();
            }
            Found::Absent => {
                let gap = "that enforcement is switched off: the cluster has no webhook configuration witgate";
                self.index.left_out.push(gap.to_owned());
            }
            Found::Forbidden => {}
        }
        let namespace = Some(self.index.installation.namespace.as_str());
        let deployment = match self.read_chart_object("apps", "Deployment", namespace).await? {
            Found::Object(deployment) => deployment,
            Found::Absent => {
                self.index.left_out.push(UNREAD.to_owned());
                return Ok(FormatOptions::default());
            }
            Found::Forbidden => {
                self.forbidden.push(UNREAD.to_owned());
                self.may_read_flags = false;
                return Ok(FormatOptions::default());
            }
        };
        let options = FormatOptions::installed(Some(&deployment), &[Role::Policy]);
        let options = options.context("cannot read the controller's flags; export with its version of witgate")?;
        let values = |prefix: &'static str| arguments(&deployment).filter_map(move |flag| flag.strip_prefix(prefix));
        let selector = |name: &str| {
            let (kind, group) = name.split_once('.').unwrap_or((name, ""));
            KindSelector { api_groups: vec![group.to_owned()], kinds: vec![kind.to_owned()] }
        };
        let (roots, files): (Vec<_>, _) =
            values("--trusted-root=").map(str::to_owned).partition(|value| TrustedRoots::is_json(value));
        self.index.left_out.extend(files.iter().map(|path| format!("the controller's trusted root {path}")));
        let flags = &mut self.index.installation;
        flags.trusted_roots = roots;
        flags.exempt_namespaces = values("--exempt-namespace=").map(str::to_owned).collect();
        flags.tenant_kinds = values("--tenant-kind=").map(selector).collect();
        flags.limits = values("--limit=").map(str::to_owned).collect();
        flags.constraint_operations = options.gatekeeper.operations();
        flags.gatekeeper_cel = !options.gatekeeper.no_cel;
        Ok(options)
    }

    /// Reads the object of this kind that the chart names `witgate`.
    async fn read_chart_object(&self, group: &str, kind: &str, namespace: Option<&str>) -> anyhow::Result<Found> {
        let resource = self.reader.kind(group, kind).with_context(|| format!("the cluster serves no {kind}"))?;
        self.reader.get(&resource, namespace, "witgate").await
    }
}
