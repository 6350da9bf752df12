//! `witgate render`: prints the objects that the templates in files generate for the subjects in them.

use std::{collections::HashMap, io::Write, path::PathBuf, process::ExitCode};

use anyhow::ensure;
use witgate_api::{model::Id, resources::Ownership};
use witgate_evaluate::Lookup;
use witgate_semantics::output::{has_status, status_warning};

use crate::{
    formats::FormatOptions,
    offline::{self, Offline, Purpose, describe},
    options::SandboxOptions,
    output::{Output, print, write_json},
    terminal::{self, Progress},
};

/// How many failed renders are shown.
const FAILURES: usize = 20;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate render -f template.yaml -f namespace.yaml
  witgate render -f templates/ -f subjects/ -o json")]
pub(crate) struct Args {
    /// A file or directory with templates, subjects and objects to look up. May be repeated. Piped input is also read
    #[arg(short, long = "filename", value_name = "PATH")]
    filenames: Vec<PathBuf>,
    /// The output format: YAML documents, or one JSON array
    #[arg(short, long, ignore_case = true, default_value = "yaml", value_parser = Output::among(["json", "yaml"]))]
    output: Output,
    /// The namespace for objects that have none
    #[arg(short, long, default_value = "default")]
    namespace: String,
    /// Allow a NamespaceConfig to select the namespaces default, kube-* and openshift-*
    #[arg(long)]
    allow_system_namespaces: bool,
    /// Show what the templates print, on standard error
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let evaluator = args.sandbox.evaluator()?;
    let files = offline::read_into(&args.namespace, args.filenames, evaluator.limits())?;
    let mut options = FormatOptions::default();
    options.nco.system_namespaces = args.allow_system_namespaces;
    let offline = Offline::load(&evaluator, files, options, Purpose::Render).await?;
    ensure!(!offline.templates.is_empty(), offline::no_template());

    let subjects = offline.subjects(&args.namespace)?;
    let mut jobs = Vec::new();
    for template in &offline.templates {
        let before = jobs.len();
        jobs.extend(subjects.iter().filter(|subject| template.selects(subject)).map(|subject| (template, subject)));
        if jobs.len() == before {
            let cause = format!("{} selects no {} among the files", template.id(), template.template().for_each.kind());
            offline.warn_about(template.id(), "spec.forEach", cause);
        }
    }
    let progress = Progress::new("Rendering", Some(jobs.len()));
    let renders = jobs.iter().map(|(template, subject)| {
        let (evaluator, files) = (evaluator.clone(), offline.store.files.clone());
        let (template, subject) = ((*template).clone(), (*subject).clone());
        progress.clone().step(async move { evaluator.render(&template, &subject, &*files).await })
    });
    let renders = offline::in_parallel(renders).await?;
    drop(progress);

    let mut objects = Vec::new();
    let mut failures = Vec::new();
    let mut authors = HashMap::new();
    for ((template, subject), rendered) in jobs.into_iter().zip(renders) {
        let author = format!("{} for {}", template.id(), describe(subject));
        for line in rendered.log.lines().filter(|_| args.verbose) {
            terminal::note(format_args!("{author} printed: {line}"));
        }
        for lookup in &rendered.queries {
            warn_of_unknown_scope(&offline, template.id(), lookup, &args.namespace);
        }
        match rendered.objects {
            Ok(generated) => {
                let ownership = template.template().upkeep.ownership;
                for object in generated {
                    if has_status(&object) && ownership != Ownership::Fields {
                        let warning = status_warning(object["kind"].as_str().unwrap_or_default());
                        offline.warn_about(template.id(), "spec", warning);
                    }
                    if ownership.is_objects()
                        && let Some(first) = authors.insert(describe(&object), author.clone())
                    {
                        terminal::warn(format_args!("both {first} and {author} generate {}", describe(&object)));
                    }
                    objects.push(object);
                }
            }
            Err(error) if failures.len() < FAILURES => failures.push(offline.locate_failure(template, subject, &error)),
            Err(_) => {}
        }
    }
    // Partial output, piped into a pruning apply, would delete the rest.
    if !failures.is_empty() {
        return Err(failures.into_iter().collect::<witgate_manifest::Error>().into());
    }
    print(|out| match args.output {
        Output::Json => write_json(out, &objects),
        _ => out.write_all(witgate_manifest::to_yaml_stream(&objects).as_bytes()),
    })?;
    Ok(ExitCode::SUCCESS)
}

/// `home` is the namespace that the objects without one may have been put into.
fn warn_of_unknown_scope(offline: &Offline, template: &Id, lookup: &Lookup, home: &str) {
    let Some(namesake) = offline.store.files.namesake_of_unknown_scope(lookup) else { return };
    let guess = match namesake.head()["metadata"]["namespace"].as_str() {
        None | Some("") => "is taken to be cluster-scoped, since it names no namespace".to_owned(),
        Some(namespace) if namespace == home => format!("is not found, since it is taken to be in namespace {home}"),
        Some(_) => return,
    };
    let (kind, name) = (&lookup.kind, lookup.name.as_deref().unwrap_or_default());
    let warning = format!("the {kind} {name} that it looks up {guess}; add the CRD of {kind} to the files");
    offline.warn_about(template, "spec", warning);
}
