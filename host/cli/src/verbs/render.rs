//! `witgate render`: prints the objects that the templates in files generate for the subjects in them.

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
};

use anyhow::ensure;
use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde_json::Value;
use witgate_api::{model::Id, resources::Ownership};
use witgate_evaluate::{LoadedTemplate, Lookup};
use witgate_manifest::Error;
use witgate_semantics::{
    NAMESPACE_NAME_LABEL, Packed, bare_namespace,
    kubernetes::text,
    output::{has_status, status_warning},
};

use crate::{
    formats::FormatOptions,
    offline::{self, ClusterSettings, NamespaceNeeded, Offline, Purpose, describe},
    options::{ImageOptions, SandboxOptions},
    output::{Output, print, write_json, write_yaml_stream},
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
    images: ImageOptions,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let evaluator = args.sandbox.evaluator()?;
    let files = offline::read_into(&args.namespace, args.filenames, evaluator.limits())?;
    let mut options = FormatOptions::default();
    options.nco.system_namespaces = args.allow_system_namespaces;
    let offline = Offline::load(&evaluator, files, options, Purpose::Render, ClusterSettings::default()).await?;
    let offline = offline.with_registries(&args.images, evaluator.limits())?;
    ensure!(!offline.templates.is_empty(), offline::no_template());

    let subjects = subjects(&offline, &args.namespace)?;
    let mut selected = vec![Vec::new(); offline.templates.len()];
    for subject in &subjects {
        let tree = subject.unpacked();
        let selecting = offline.templates.iter().positions(|template| template.selects(&tree));
        selecting.for_each(|index| selected[index].push(subject));
    }
    let mut jobs = Vec::new();
    for (template, subjects) in offline.templates.iter().zip(selected) {
        jobs.extend(subjects.iter().map(|subject| (template, *subject)));
        if subjects.is_empty() {
            let cause = format!("{} selects no {} among the files", template.id(), template.template().for_each.kind());
            offline.warn_about(template.id(), "spec.forEach", cause);
        }
    }
    let progress = Progress::new("Rendering", Some(jobs.len()));
    let renders = jobs.iter().map(|(template, subject)| {
        let (evaluator, store) = (evaluator.clone(), offline.store.clone());
        let (template, subject) = ((*template).clone(), (*subject).clone());
        progress.clone().step(async move {
            let mut rendered = evaluator.render(&template, &subject.unpacked(), &store).await;
            let objects = rendered.objects.as_mut().map(std::mem::take).unwrap_or_default();
            (rendered, objects.iter().map(Packed::from).collect_vec())
        })
    });
    let renders = offline::in_parallel(renders).await?;
    drop(progress);

    let mut objects = Vec::new();
    let mut failures = Vec::new();
    let mut authors = HashMap::new();
    for ((template, subject), (rendered, generated)) in jobs.into_iter().zip(renders) {
        let subject = &*subject.unpacked_head();
        let author = format!("{} for {}", template.id(), describe(subject));
        for line in rendered.log.lines().filter(|_| args.verbose) {
            terminal::note(format_args!("{author} printed: {line}"));
        }
        for lookup in &rendered.queries {
            warn_of_unknown_scope(&offline, template.id(), lookup, &args.namespace);
        }
        if let Err(error) = &rendered.objects
            && failures.len() < FAILURES
        {
            failures.push(offline.locate_failure(template, subject, error));
        }
        let ownership = template.template().upkeep.ownership;
        for packed in generated {
            let object = packed.unpacked().into_owned();
            if has_status(&object) && ownership != Ownership::Fields {
                offline.warn_about(template.id(), "spec", status_warning(text(&object["kind"])));
            }
            if ownership.is_objects()
                && let Some(first) = authors.insert(describe(&object), author.clone())
            {
                terminal::warn(format_args!("both {first} and {author} generate {}", describe(&object)));
            }
            objects.push(packed);
        }
    }
    // Partial output, piped into a pruning apply, would delete the rest.
    if !failures.is_empty() {
        return Err(failures.into_iter().collect::<Error>().into());
    }
    print(|out| match args.output {
        Output::Json => write_json(out, &objects),
        _ => write_yaml_stream(out, &objects),
    })
}

/// The objects as a cluster would hold them: each once, in its namespace, and with the Namespaces that tenants'
/// templates are in. `home` is the namespace of the objects that name none.
fn subjects(offline: &Offline, home: &str) -> Result<Vec<Packed>, Error> {
    let mut subjects = Vec::new();
    for template in &offline.templates {
        subjects.extend(assumed_namespace(offline, template)?.map(Packed::from));
    }
    let kinds: HashSet<_> = offline.templates.iter().map(|template| template.template().for_each.kind()).collect();
    for object in offline.objects.iter().filter(|object| kinds.contains(object.kind())) {
        let subject = offline.store.files.as_stored(&object.value.outline(), home);
        if object.value.is_large() && offline.templates.iter().any(|template| template.selects(&subject)) {
            object.check_size("render a template for")?;
        }
        subjects.push(subject.into());
    }
    // Of two objects with one name the later counts.
    let latest: Vec<_> = subjects.into_iter().rev().unique_by(|subject| describe(&subject.unpacked_head())).collect();
    Ok(latest.into_iter().rev().collect())
}

/// A tenant's Namespace, unless the template selects it by what only the real one can tell.
fn assumed_namespace(offline: &Offline, template: &LoadedTemplate) -> Result<Option<Value>, Error> {
    let id = template.id();
    let for_each = &template.template().for_each;
    let Some(name) = &id.namespace else { return Ok(None) };
    let keys = |selector: &Option<LabelSelector>| -> Vec<String> {
        let Some(LabelSelector { match_labels, match_expressions }) = selector.clone() else { return Vec::new() };
        let of_expressions = match_expressions.into_iter().flatten().map(|expression| expression.key);
        match_labels.unwrap_or_default().into_keys().chain(of_expressions).collect()
    };
    let depends = keys(&for_each.label_selector).iter().any(|key| key != NAMESPACE_NAME_LABEL)
        || !keys(&for_each.annotation_selector).is_empty();
    if depends && for_each.kind() == "Namespace" && offline.store.files.held_namespace(name).is_none() {
        let needed = NamespaceNeeded { dependent: id.clone(), name: name.clone() };
        return Err(offline.manifests[id].site.error("spec.forEach", needed));
    }
    Ok(Some(bare_namespace(name)))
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
