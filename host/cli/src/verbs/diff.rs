//! `witgate diff`: shows what templates would create, change or delete in the cluster, and why.

use std::{
    collections::HashSet,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{anyhow, ensure};
use itertools::Itertools;
use serde_json::Value;
use witgate_api::{format::Role, resources::ModuleReference};
use witgate_cluster::{Cluster, ConnectOptions, explain};
use witgate_controller::{
    installation::Installation,
    templating::{Differ, Difference},
};
use witgate_evaluate::{Evaluator, Files};
use witgate_manifest::Manifest;
use witgate_reconcile::{FieldChange, Verb};

use crate::{
    formats::{FORMATS, FormatOptions},
    offline::{self, ClusterSettings, Offline, Purpose},
    options::{ImageOptions, SandboxOptions},
    output::{Output, print, write_json},
    terminal::{self, Progress, Tone, paint, plain, printable},
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  witgate diff                    # compare every template that you may list
  witgate diff -f quota.yaml      # show what would change if you applied this file")]
pub(crate) struct Args {
    /// Compare only the cluster's templates with these names
    #[arg(conflicts_with = "filenames")]
    names: Vec<String>,
    /// Compare the templates in this file or directory, instead of the cluster's. Use - for standard input
    #[arg(short, long = "filename", value_name = "PATH")]
    filenames: Vec<PathBuf>,
    /// Compare only this namespace's WasmTemplates. With -f, the namespace for templates that have none
    #[arg(short, long)]
    namespace: Option<String>,
    /// Print one list of differences in this format, instead of text
    #[arg(short, long, ignore_case = true, value_parser = Output::among(["json", "yaml"]))]
    output: Option<Output>,
    /// Exit with 1 if anything differs
    #[arg(long)]
    exit_code: bool,
    /// The namespace in which witgate is installed
    #[arg(long, value_name = "NAME", default_value = "witgate-system")]
    witgate_namespace: String,
    #[command(flatten)]
    images: ImageOptions,
    #[command(flatten)]
    connect: ConnectOptions,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let evaluator = args.sandbox.evaluator()?;
    let cluster = Cluster::connect(&args.connect).await?;
    let home = args.namespace.as_deref().unwrap_or(cluster.default_namespace());
    // A tenant may not read witgate's Deployment, and has none of the formats' templates either.
    let installation = Installation::read(cluster.clone(), evaluator.clone(), &args.witgate_namespace).await;
    let deployment = installation.ok().and_then(|installation| installation.deployment);
    let options = FormatOptions::installed(deployment.as_ref(), &[Role::Template]).unwrap_or_default();
    let mut differ =
        Differ::new(cluster.clone(), evaluator.clone(), options.template_kinds(), &args.witgate_namespace).await;
    differ.images = args.images.images(&[], &ClusterSettings::default(), evaluator.limits())?;
    let progress = Progress::new("Comparing with the cluster", None);
    let differences = if args.filenames.is_empty() {
        of_stored(&differ, &args, home).await?
    } else {
        of_files(&differ, &evaluator, &args.filenames, home, options).await?
    };
    drop(progress);
    if let Some(problem) = differ.blind_spot() {
        terminal::warn(format_args!("deletions and withdrawn fields are not shown: {problem}"));
    }
    print(|out| match args.output {
        Some(Output::Json) => write_json(out, &differences),
        Some(_) => out.write_all(witgate_manifest::to_yaml(&serde_json::json!(differences)).as_bytes()),
        None if differences.is_empty() => writeln!(out, "Nothing would change."),
        None => {
            differences.iter().try_for_each(|difference| show(out, difference))?;
            writeln!(out, "{}", summary(&differences))
        }
    })?;
    Ok(ExitCode::from(u8::from(args.exit_code && !differences.is_empty())))
}

async fn of_stored(differ: &Differ, args: &Args, home: &str) -> anyhow::Result<Vec<Difference>> {
    let found = match differ.diff_stored(args.namespace.as_deref(), &args.names).await {
        // A tenant sees its own namespace.
        Err(kube::Error::Api(status)) if status.is_forbidden() => differ.diff_stored(Some(home), &args.names).await,
        found => found,
    };
    let (templates, differences) = found.map_err(|error| anyhow!("cannot list the templates: {}", explain(&error)))?;
    ensure!(templates > 0 || args.names.is_empty(), "there is no template named {}", args.names.join(" or "));
    Ok(differences)
}

async fn of_files(
    differ: &Differ,
    evaluator: &Evaluator,
    paths: &[PathBuf],
    home: &str,
    options: FormatOptions,
) -> anyhow::Result<Vec<Difference>> {
    let mut files = witgate_manifest::read(paths, &FORMATS, evaluator.limits())?;
    let is_template = |object: &Manifest| FORMATS.role(object.group(), object.kind()) == Some(Role::Template);
    let is_module = |object: &Manifest| object.group() == witgate_api::GROUP && object.kind().contains("WasmModule");
    files.objects.retain(|object| is_template(object) || is_module(object));
    ensure!(files.objects.iter().any(is_template), offline::no_template());
    offline::set_namespace(&mut files, home);
    // Once applied, a template runs the module that is applied with it or else the cluster's, and no file beside it.
    let scopes = Files::default();
    let module_key = |object: &Manifest, name: &str| {
        let namespace = object.namespace().filter(|_| scopes.namespaced(object.api_version(), object.kind()));
        (namespace.map(str::to_owned), name.to_owned())
    };
    let modules = files.objects.iter().filter(|object| object.kind().ends_with("WasmModule"));
    let given: HashSet<_> = modules.map(|module| module_key(module, module.name())).collect();
    let runs_stored_module = |template: &mut Manifest| {
        let named = template.value["spec"]["source"]["module"].as_str();
        named.is_some_and(|text| !given.contains(&module_key(template, ModuleReference::parse(text).name)))
    };
    let mut with_stored_module = Vec::new();
    for manifest in files.objects.extract_if(.., runs_stored_module) {
        with_stored_module.push(offline::read_template(&manifest).map_err(|faults| manifest.site.invalid(faults))?);
    }
    let mut templates =
        Offline::load(evaluator, files, options, Purpose::Render, ClusterSettings::default()).await?.templates;
    let mut differences = Vec::new();
    for template in with_stored_module {
        let id = template.id.clone();
        match differ.load(template, None).await {
            Ok(loaded) => templates.push(loaded),
            Err(problem) => differences.push(Difference::blocked(&id, problem)),
        }
    }
    differences.extend(differ.diff(&templates).await);
    Ok(differences)
}

/// The verb's sign, name and colour.
fn style(verb: Verb) -> (char, &'static str, Tone) {
    match verb {
        Verb::Create => ('+', "create", Tone::SUCCESS),
        Verb::Update => ('~', "update", Tone::WARNING),
        Verb::Adopt => ('~', "adopt", Tone::WARNING),
        Verb::Recreate => ('~', "recreate", Tone::WARNING),
        Verb::Delete => ('-', "delete", Tone::ERROR),
        Verb::Withdraw => ('-', "withdraw", Tone::ERROR),
        Verb::Release => ('=', "release", Tone::WARNING),
        Verb::Wait => ('=', "wait", Tone::WARNING),
        Verb::Blocked => ('!', "blocked", Tone::ERROR),
    }
}

fn summary(differences: &[Difference]) -> String {
    let counts = differences.iter().map(|difference| difference.preview.verb).sorted().dedup_with_count();
    let part = |(count, verb)| match verb {
        Verb::Wait => format!("{count} waiting"),
        Verb::Blocked => format!("{count} blocked"),
        _ => format!("{count} to {}", style(verb).1),
    };
    format!("In all: {}.", counts.map(part).join(", "))
}

fn show(out: &mut impl Write, difference: &Difference) -> io::Result<()> {
    let Difference { template, subject, object, preview } = difference;
    let (sign, name, tone) = style(preview.verb);
    let verb = &format!("{sign} {name}");
    let object = object.as_ref().map(|object| format!(" {object}")).unwrap_or_default();
    let subject = subject.as_ref().map(|subject| format!(" for {subject}")).unwrap_or_default();
    writeln!(out, "{}{}", paint(tone, verb), printable(&format!("{object} ({template}{subject})")))?;
    if let Some(why) = &preview.why {
        writeln!(out, "    {}", plain(why))?;
    }
    for FieldChange { path, live, wanted, manager } in &preview.changes {
        let value = |value: &Option<Value>| value.as_ref().map_or("(absent)".to_owned(), Value::to_string);
        let from = if preview.verb == Verb::Create { String::new() } else { format!("{} -> ", value(live)) };
        let author = manager.as_ref().map(|manager| format!("  (written by {manager:?})")).unwrap_or_default();
        writeln!(out, "    {}", printable(&format!("{path}: {from}{}{author}", value(wanted))))?;
    }
    Ok(())
}
