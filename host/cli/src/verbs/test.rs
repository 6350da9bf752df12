//! `witgate test`: judges the objects in files by the policies in them.

mod near_misses;
mod output;

use std::{
    path::PathBuf,
    process::ExitCode,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::ensure;
use output::Violation;
use serde_json::{Value, json};
use witgate_api::{
    GROUP,
    model::{Enforcement, Point},
};
use witgate_evaluate::Finding;
use witgate_manifest::{Error, Manifest};

use crate::{
    offline::{self, EngineFlags, Format, Judged, Offline, Scene, describe},
    options::SandboxOptions,
};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A file or directory of policies and objects. Repeat it for more. Piped input is read too
    #[arg(short, long = "filename", value_name = "PATH")]
    filenames: Vec<PathBuf>,
    /// Print the results as data, and not as a line each
    #[arg(short, long, ignore_case = true)]
    output: Option<Format>,
    /// The namespace of the objects that name none
    #[arg(short, long, default_value = "default")]
    namespace: String,
    /// Leave out the results that only warn or record
    #[arg(long)]
    deny_only: bool,
    /// Add to each result what the policies were given, looked up and printed
    #[arg(short, long)]
    trace: bool,
    /// With --output, add how long each object took
    #[arg(long)]
    stats: bool,
    /// Show on standard error what the policies print and patch
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    engines: EngineFlags,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

/// What is kept of judging one object.
struct Report {
    violations: Vec<Violation>,
    notes: String,
    object: Arc<Value>,
    took: Duration,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let evaluator = args.sandbox.evaluator()?;
    let files = offline::read_into(&args.namespace, args.filenames.clone(), evaluator.limits())?;
    let offline = Arc::new(Offline::load(&evaluator, files, args.engines.into()).await?);
    ensure!(
        offline.policies.policies().next().is_some(),
        "found no policy; give -f a WasmPolicy, a ClusterWasmPolicy, or a ConstraintTemplate with its Constraint"
    );
    near_misses::warn_of_idle_tenants(&offline, &args.namespace);
    near_misses::warn_of_misspelt_kinds(&offline);

    let (scene, args) = (offline.scene(&evaluator, &args.namespace), Arc::new(args));
    let jobs = subjects(&offline).map(|object| report(scene.clone(), offline.clone(), object.clone(), args.clone()));
    let reports = offline::in_parallel(jobs).await?.into_iter().collect::<Result<Vec<_>, _>>()?;
    reports.iter().for_each(|report| eprint!("{}", report.notes));
    let stats = args.stats.then(|| reports.iter().map(|one| output::stats_entry(&one.object, one.took)).collect());
    let mut violations: Vec<_> = reports.into_iter().flat_map(|report| report.violations).collect();
    violations.retain(|violation| !args.deny_only || violation.denies());
    violations.sort_by(|a, b| (a.enforcement_action, &a.msg).cmp(&(b.enforcement_action, &b.msg)));
    offline::print(|out| output::write(out, args.output, &violations, stats))?;
    // Freeing every object one by one takes time, and the process is about to end.
    std::mem::forget(offline);
    Ok(ExitCode::from(u8::from(violations.iter().any(Violation::denies))))
}

/// As in a cluster, witgate's own kinds are judged only where a policy names their group.
fn subjects(offline: &Offline) -> impl Iterator<Item = &Manifest> {
    let mut selectors = offline.policies.policies().flat_map(|policy| &policy.policy().matches.kinds);
    let own_too = selectors.any(|selector| selector.api_groups.iter().any(|group| group == GROUP));
    offline.objects.iter().filter(move |object| own_too || object.group() != GROUP)
}

async fn report(scene: Scene, offline: Arc<Offline>, manifest: Manifest, args: Arc<Args>) -> Result<Report, Error> {
    let start = Instant::now();
    let judged = scene.judge(&manifest).await?;
    let took = start.elapsed();
    let trace = args.trace.then(|| judged.trace());
    let in_effect = judged.findings.iter().filter(|finding| finding.waiver.is_none());
    let violations = in_effect.flat_map(|finding| violations(finding, &judged, &offline, &trace)).collect();
    Ok(Report { violations, notes: notes(&judged, args.verbose), object: judged.object, took })
}

fn violations(finding: &Finding, judged: &Judged, offline: &Offline, trace: &Option<String>) -> Vec<Violation> {
    let (enforcement_action, scoped_actions) = match &*finding.enforcement() {
        Enforcement::Everywhere(action) => (action.name(), Vec::new()),
        scoped => ("scoped", scoped.actions(Point::Test).collect()),
    };
    let violation = |(index, (message, details)): (usize, (_, Option<&str>))| {
        let details = details.and_then(|details| serde_json::from_str(details).ok()).unwrap_or_else(|| json!({}));
        Violation {
            target: witgate_compat::TARGET,
            msg: String::from(message),
            metadata: (index < finding.violations.len()).then(|| json!({"details": details})),
            constraint: offline.manifests[finding.policy.id()].value.clone(),
            enforcement_action,
            scoped_actions: scoped_actions.clone(),
            violating_object: judged.object.clone(),
            trace: trace.clone(),
        }
    };
    finding.results().enumerate().map(violation).collect()
}

/// Lines for standard error.
fn notes(judged: &Judged, verbose: bool) -> String {
    let mut notes = Vec::new();
    if verbose && judged.mutation.object.is_some() {
        notes.push(format!("patched: {}", judged.mutation.patch));
    }
    for finding in &judged.findings {
        let id = finding.policy.id();
        notes.extend(finding.log.lines().filter(|_| verbose).map(|line| format!("{id} printed: {line}")));
        if let Some(waiver) = finding.waiver.as_ref().filter(|_| finding.objects()) {
            notes.push(format!("{id} objects, and is waived by {waiver}"));
        }
    }
    notes.iter().map(|note| format!("{}: {note}\n", describe(&judged.object))).collect()
}
