//! `witgate test`: checks the objects in files against the policies in them.

mod coverage;
mod gator;
mod results;

use std::{
    path::PathBuf,
    process::ExitCode,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::ensure;
use itertools::Itertools;
use results::Violation;
use witgate_api::{GROUP, model::Enforcement};
use witgate_evaluate::{Evaluator, Finding, Patched};
use witgate_manifest::{Error, Manifest, Manifests};
use witgate_semantics::fixtures::is_fixture;
use witgate_semantics::patch::Change;

use crate::{
    offline::{self, ApiServer, ClusterSettings, Export, Offline, Purpose, Simulation, Submitted, describe},
    options::{EngineFlags, ImageOptions, SandboxOptions, check_namespace_name},
    output::{Output, print},
    terminal::{self, Progress, printable},
};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate test -f policies/ -f pod.yaml
  helm template web charts/web -n team-a | witgate test -f exported/ -n team-a
  witgate test -f exported/ -f manifests/ -o sarif > witgate.sarif")]
pub(crate) struct Args {
    /// A file or directory with policies and objects. May be repeated. Piped input is also read
    #[arg(short, long = "filename", value_name = "PATH")]
    filenames: Vec<PathBuf>,
    /// Print the results in this format, instead of one line for each result
    #[arg(short, long, ignore_case = true, value_parser = Output::among(["json", "yaml", "github", "sarif", "junit"]))]
    pub(super) output: Option<Output>,
    /// The namespace for objects that have none [default: the export's namespace if it has only one, else default]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Check each object as a cluster would when the object is created. Always on if the files include an export
    #[arg(long)]
    as_cluster: bool,
    /// The user who creates the objects. Turns on --as-cluster [default: witgate:test]
    #[arg(long = "as", value_name = "USER")]
    user: Option<String>,
    /// A group of that user. Turns on --as-cluster. May be repeated
    #[arg(long = "as-group", value_name = "GROUP")]
    groups: Vec<String>,
    /// Do not check the Pods and other objects that workloads would create. ExpansionTemplates still apply
    #[arg(long)]
    no_expand: bool,
    /// The directory of the Helm chart whose output is piped in. Results then point to the chart's files
    #[arg(long, value_name = "DIR")]
    chart: Option<PathBuf>,
    /// Show only the results of deny policies
    #[arg(long)]
    deny_only: bool,
    /// Add the policies' input, lookups and printed lines to each result
    #[arg(short, long)]
    trace: bool,
    /// Add the time that each object took. Needs -o json or -o yaml
    #[arg(long)]
    stats: bool,
    /// Show what the policies print and patch, on standard error
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    images: ImageOptions,
    #[command(flatten)]
    engines: EngineFlags,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

struct Checker {
    args: Args,
    offline: Offline,
    evaluator: Evaluator,
    server: ApiServer,
}

/// The results for one object.
struct Report {
    manifest: Manifest,
    violations: Vec<Violation>,
    notes: Vec<String>,
    /// Describes the object, which may be the one in an AdmissionReview.
    name: String,
    took: Duration,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    if let Some(chart) = &args.chart {
        ensure!(chart.is_dir(), "--chart {}: there is no such directory", chart.display());
    }
    let limits = args.sandbox.limits()?;
    let checker = Arc::new(load(offline::read(args.filenames.clone(), &limits)?, args).await?);
    let reports = check_all(&checker).await?;
    reports.iter().flat_map(|report| &report.notes).for_each(terminal::note);
    print(|out| results::write(out, &checker.args, &reports, &limits))?;
    let denies = reports.iter().flat_map(|report| &report.violations).any(Violation::denies);
    // Freeing every object one by one takes time, and the process is about to end.
    std::mem::forget((checker, reports));
    Ok(ExitCode::from(u8::from(denies)))
}

async fn load(mut files: Manifests, args: Args) -> anyhow::Result<Checker> {
    let mut export = Export::take(&mut files)?;
    let only_namespace = export.as_ref().and_then(|export| export.index.namespaces.iter().exactly_one().ok());
    let home = args.namespace.as_ref().or(only_namespace).map_or("default", String::as_str).to_owned();
    check_namespace_name(&home)?;
    let as_cluster = args.as_cluster || export.is_some() || args.user.is_some() || !args.groups.is_empty();
    if as_cluster || home != "default" {
        offline::set_namespace(&mut files, &home);
    }
    let dropped = export.as_mut().map_or(0, |export| coverage::fit_export(export, &mut files));
    let evaluator = args.sandbox.evaluator_with(export.as_ref().map_or(&[], Export::limits))?;
    let mut settings = ClusterSettings::default();
    let mut simulation = Simulation::of_gator(Some(&home));
    if as_cluster {
        settings = ClusterSettings::new(&files.objects, export)?;
        simulation = Simulation::of_cluster(&home, args.user.as_deref().unwrap_or("witgate:test"), &args.groups);
        offline::check_as_applied(&files.objects, &settings, evaluator.limits())?;
    }
    if args.no_expand {
        simulation = simulation.without_workloads();
    }
    let offline = Offline::load(&evaluator, files, args.engines.into(), Purpose::Check, settings).await?;
    let offline = offline.with_registries(&args.images, evaluator.limits())?;
    ensure!(
        dropped > 0 || offline.policies.policies().next().is_some(),
        "found no policy; give -f a WasmPolicy, a ClusterWasmPolicy, or a ConstraintTemplate with its Constraint"
    );
    coverage::check(&offline, as_cluster)?;
    coverage::warn_of_unmatched_tenants(&offline, &home);
    coverage::warn_of_misspelt_kinds(&offline);
    let server = ApiServer::new(&evaluator, offline.policies.clone(), offline.store.clone(), simulation);
    Ok(Checker { args, offline, evaluator, server })
}

/// The reports, in the order of the objects.
async fn check_all(checker: &Arc<Checker>) -> anyhow::Result<Vec<Report>> {
    let offline = &checker.offline;
    // As in a cluster, witgate's own kinds are checked only if a policy names their group.
    let names_witgate = coverage::named_groups(offline).contains(GROUP);
    let is_checked =
        |object: &&Manifest| (names_witgate || object.group() != GROUP) && !is_fixture(object.api_version());
    let objects: Vec<_> = offline.given().iter().filter(is_checked).collect();
    let progress = Progress::new("Judging", Some(objects.len()));
    let job = |object: &Manifest| progress.clone().step(checker.clone().check(object.clone()));
    if offline.reads_inventory() && objects.iter().any(|object| checker.joins_inventory(object)) {
        // Each object sees those that were installed before it.
        let mut reports = Vec::new();
        for object in objects {
            reports.push(job(object).await?);
        }
        return Ok(reports);
    }
    Ok(offline::in_parallel(objects.into_iter().map(job)).await?.into_iter().collect::<Result<_, _>>()?)
}

impl Checker {
    /// Whether later objects find this one in `data.inventory`, and it must not find itself there.
    fn joins_inventory(&self, manifest: &Manifest) -> bool {
        self.offline.settings.export.is_some() && self.offline.settings.syncs(manifest)
    }

    async fn check(self: Arc<Self>, manifest: Manifest) -> Result<Report, Error> {
        let start = Instant::now();
        let inventory = self.joins_inventory(&manifest).then(|| self.evaluator.synced_data());
        if let Some(inventory) = inventory {
            inventory.delete(&manifest.value.unpacked_head());
        }
        let submitted = self.server.submit(&manifest).await?;
        if let Some(inventory) = inventory {
            inventory.put(&submitted.stored());
        }
        let implied = self.server.implied(&manifest, &submitted).await?;
        let took = start.elapsed();

        // Each finding has the kind of the implied object that it is about, if any.
        let mut all_findings: Vec<_> = submitted.findings.iter().map(|finding| (finding, None)).collect();
        for (kind, findings) in &implied {
            // Most policies for workloads would say the same of their Pods.
            let is_repeated = |new: &Finding, old: &Finding| {
                old.objects()
                    && old.policy.id() == new.policy.id()
                    && old.enforcement() == new.enforcement()
                    && old.waiver == new.waiver
            };
            let fresh: Vec<_> =
                findings.iter().filter(|new| !all_findings.iter().any(|(old, _)| is_repeated(new, old))).collect();
            all_findings.extend(fresh.into_iter().map(|finding| (finding, Some(kind.as_str()))));
        }
        let trace: Option<Arc<str>> =
            self.args.trace.then(|| submitted.trace(all_findings.iter().map(|(finding, _)| *finding)).into());
        let mut violations = Vec::new();
        for (finding, implied_kind) in all_findings.iter().filter(|(finding, _)| finding.waiver.is_none()) {
            let (enforcement_action, scoped_actions) = match &*finding.enforcement() {
                Enforcement::Everywhere(action) => (action.name(), Vec::new()),
                scoped => ("scoped", scoped.actions(self.server.simulation.point).collect()),
            };
            for (index, (message, details)) in finding.results().enumerate() {
                let message = message + finding.remark();
                violations.push(Violation {
                    msg: implied_kind.map_or_else(|| message.to_string(), |kind| format!("[Implied {kind}] {message}")),
                    details: (index < finding.violations.len())
                        .then(|| details.map(ToString::to_string).unwrap_or_default()),
                    constraint: self.offline.manifests[finding.policy.id()].value.clone(),
                    enforcement_action,
                    scoped_actions: scoped_actions.clone(),
                    violating_object: submitted.object.clone(),
                    trace: trace.clone(),
                });
            }
        }
        violations.retain(|violation| !self.args.deny_only || violation.denies());
        violations.shrink_to_fit();
        if self.args.output == Some(Output::Yaml) && !violations.is_empty() {
            manifest.check_size("print as YAML")?;
        }
        let name = describe(&submitted.object.unpacked_head());
        let notes = notes(&name, &submitted, &all_findings, self.args.verbose);
        Ok(Report { manifest, violations, notes, name, took })
    }
}

/// Lines for standard error.
fn notes(name: &str, submitted: &Submitted, findings: &[(&Finding, Option<&str>)], verbose: bool) -> Vec<String> {
    let mut notes = Vec::new();
    let diff = |heading: String, changes: &[Change]| {
        let lines = changes.iter().flat_map(|change| change.diff_lines(submitted.object.kind() != "Secret"));
        [heading].into_iter().chain(lines.map(|line| printable(&line))).join("\n    ")
    };
    if verbose && submitted.mutation.object.is_some() {
        notes.push(diff("patched:".to_owned(), &submitted.mutation.changes()));
    }
    for (finding, implied_kind) in findings {
        let id = finding.policy.id();
        if let Some(Patched { changes, is_applied }) = finding.patched.as_ref().filter(|_| verbose) {
            let verb = if *is_applied { "patches" } else { "would patch" };
            notes.push(match implied_kind {
                Some(kind) => diff(format!("{id} {verb} its {kind}:"), changes),
                None if *is_applied => format!("{id} {verb} it"),
                None => diff(format!("{id} {verb} it:"), changes),
            });
        }
        notes.extend(finding.log.lines().filter(|_| verbose).map(|line| format!("{id} printed: {line}")));
        if let Some(waiver) = finding.waiver.as_ref().filter(|_| finding.objects()) {
            notes.push(printable(&format!("{id} objects, and is waived by {waiver}")));
        }
    }
    notes.iter().map(|note| format!("{name}: {note}")).collect()
}
