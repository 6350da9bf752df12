//! `witgate inspect`: shows what a component does, or lists the library.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, bail};
use futures::future::try_join_all;
use itertools::Itertools;
use serde_json::{Value, json};
use witgate_api::model::{Owner, Reference};
use witgate_evaluate::{Evaluator, described_operations};
use witgate_limits::Limits;
use witgate_modules::oci::{RequiredSignatures, UserOptions};
use witgate_sandbox::{Component, GroupKind, GuestKind, package::stored_digest};
use witgate_semantics::names::group_kind;

use super::build::{claims_keys, compile};
use crate::{
    options::SandboxOptions,
    output::{Output, print, write_json},
    project::{self, SourceFlags},
    terminal::{self, Progress, printable},
};

const LIBRARY: &str = "library://";

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate inspect
  witgate inspect library://pod-security
  witgate inspect pinned-images.wasm
  witgate inspect pinned-images.wasm -o json
  witgate inspect oci://registry.example.com/team-a/pinned-images:1.0")]
pub(crate) struct Args {
    /// A component file, a project directory, a source file, library://NAME, or a component in a registry:
    /// oci://HOST/PATH[:TAG][@DIGEST]. Without it, the built-in library is listed
    file: Option<PathBuf>,
    /// The output format
    #[arg(short, long, default_value = "text", value_parser = Output::among(["text", "json"]))]
    output: Output,
    #[command(flatten)]
    registry: UserOptions,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

/// A component, with what it does not say of itself.
struct Inspected {
    component: Arc<Component>,
    /// Its name in the library.
    library: Option<String>,
    reference: Option<String>,
    digest: String,
    size: usize,
    claims: bool,
    schema: Option<Value>,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let evaluator = args.sandbox.evaluator()?;
    let Some(file) = &args.file else { return list_library(&evaluator, args.output).await };
    let inspected = match file.to_str().and_then(|text| text.strip_prefix(LIBRARY)) {
        Some(name) => Inspected::of_library(&evaluator, name).await?,
        None => Inspected::of_file(&evaluator, file, &args.registry).await?,
    };
    print(
        |out| {
            if args.output == Output::Text { write_text(out, &inspected) } else { write_json(out, &inspected.json()) }
        },
    )
}

async fn list_library(evaluator: &Evaluator, output: Output) -> anyhow::Result<()> {
    let modules = try_join_all(evaluator.library_names().map(|name| Inspected::of_library(evaluator, name))).await?;
    if output == Output::Json {
        return print(|out| write_json(out, &modules.iter().map(Inspected::json).collect::<Value>()));
    }
    let width = evaluator.library_names().map(str::len).max().unwrap_or_default();
    print(|out| {
        for (name, Inspected { component, schema, .. }) in evaluator.library_names().zip(&modules) {
            writeln!(out, "{name:width$}  {:8}  {}", component.kind().to_string(), component.description().summary)?;
            if let Some(parameters) = schema.as_ref().and_then(|schema| schema["properties"].as_object()) {
                writeln!(out, "{:width$}  {:8}  Parameters: {}", "", "", parameters.keys().join(", "))?;
            }
        }
        writeln!(
            out,
            "\nUse one as `source: {{library: NAME}}`. `witgate inspect {LIBRARY}NAME` explains its parameters."
        )
    })
}

/// Warns if the cluster ran another version of a module than this binary has.
pub(super) fn warn_of_other_library(name: &str, digest: &str) {
    if witgate_embedded::LIBRARY.iter().any(|image| image.name == name && image.digest != digest) {
        let advice = "for the same verdicts, use the witgate of the cluster's version";
        terminal::warn(format_args!("this binary's {name} is not the cluster's, {}; {advice}", printable(digest)));
    }
}

impl Inspected {
    async fn of_library(evaluator: &Evaluator, name: &str) -> anyhow::Result<Self> {
        let component = evaluator.library_module(&Owner::Cluster, name).await?;
        let (size, digest) = (component.guest_size(), component.digest().to_owned());
        Ok(Self { library: Some(name.to_owned()), ..Self::new(evaluator, component, size, digest).await? })
    }

    async fn of_file(evaluator: &Evaluator, file: &Path, registry: &UserOptions) -> anyhow::Result<Self> {
        let (reference, bytes) = match file.to_str().filter(|text| text.starts_with("oci://")) {
            Some(text) => pull(text, registry, evaluator.limits()).await?,
            None => (None, project::read(file, SourceFlags::default(), evaluator).await?),
        };
        let (size, digest) = (bytes.len(), stored_digest(&bytes));
        let inspect = async { Self::new(evaluator, compile(evaluator, bytes).await?, size, digest).await };
        Ok(Self { reference, ..inspect.await.with_context(|| file.display().to_string())? })
    }

    async fn new(
        evaluator: &Evaluator,
        component: Arc<Component>,
        size: usize,
        digest: String,
    ) -> anyhow::Result<Self> {
        let schema = component.description().parameters_schema.as_deref().map(serde_json::from_str).transpose();
        let schema = schema.context("the schema that it describes is not JSON")?;
        let claims = claims_keys(evaluator, &component).await?;
        Ok(Self { component, library: None, reference: None, digest, size, claims, schema })
    }

    fn json(&self) -> Value {
        let Self { component, library, reference, digest, size, claims, schema } = self;
        let (description, source) = (component.description(), component.source());
        json!({
            "world": component.kind(),
            "summary": description.summary,
            "kinds": description.kinds,
            "operations": described_operations(description),
            "parametersSchema": schema,
            "mutates": description.mutates,
            "claimsKeys": claims,
            "reads": description.reads,
            "source": source.map(|source| json!({"language": source.language, "files": source.files})),
            "library": library,
            "reference": reference,
            "digest": digest,
            "size": size,
            "guestSize": component.guest_size(),
            "codeSize": source.is_none().then(|| component.code_size()),
            "runsUnderWasmtime": component.is_command(),
        })
    }
}

/// Gives the reference with its digest, and the component.
async fn pull(text: &str, options: &UserOptions, limits: &Limits) -> anyhow::Result<(Option<String>, Vec<u8>)> {
    let reference: Reference = text.parse().with_context(|| format!("{text:?} is not a reference"))?;
    let _progress = Progress::new("Pulling", None);
    let mut component = Vec::new();
    let unsigned = RequiredSignatures::default();
    let pull = async {
        options.client(&reference.repository).await?.pull(&reference, &unsigned, limits, &mut component).await
    };
    match pull.await {
        Ok(digest) => Ok((Some(Reference { digest: Some(digest), ..reference }.to_string()), component)),
        Err(error) => bail!("cannot pull {reference}: {}", error.in_terminal(reference.repository.host())),
    }
}

fn write_text(out: &mut impl Write, inspected: &Inspected) -> io::Result<()> {
    let Inspected { component, library, reference, digest, size, claims, schema } = inspected;
    let (description, source) = (component.description(), component.source());
    let kib = |bytes: usize| format!("{} KiB", bytes.div_ceil(1024));
    let (guest, code) = (kib(component.guest_size()), kib(component.code_size()));
    let sizes = match source {
        Some(_) => format!("{}; witgate loads {guest} of source", kib(*size)),
        None => format!("{}; witgate compiles {guest} to {code} of machine code", kib(*size)),
    };
    let is_policy = component.kind() == GuestKind::Policy;
    let command = match (component.is_command(), source) {
        (true, _) => "yes",
        (false, Some(_)) => "no; `witgate build` adds the engine",
        (false, None) => "only with --invoke; `witgate build` adds the command",
    };
    let operations = described_operations(description);
    let rows = [
        ("World", Some(component.kind().to_string())),
        ("Summary", Some(description.summary.clone())),
        ("Kinds", Some(list(&description.kinds, "any"))),
        ("Operations", (!operations.is_empty()).then(|| operations.iter().map(|one| one.name()).join(", "))),
        ("Mutates", is_policy.then(|| if description.mutates { "yes" } else { "no" }.to_owned())),
        ("Claims", claims.then(|| "keys, which no two objects may hold".to_owned())),
        ("Reads", Some(list(&description.reads, "nothing"))),
        ("Language", source.map(|source| source.language.clone())),
        ("Library", library.clone()),
        ("Reference", reference.clone()),
        ("Digest", Some(digest.clone())),
        ("Size", library.is_none().then_some(sizes)),
        ("wasmtime", library.is_none().then(|| command.to_owned())),
        ("Parameters", schema.is_none().then(|| "no schema".to_owned())),
    ];
    for (label, value) in rows {
        if let Some(value) = value {
            writeln!(out, "{:<12}{}", format!("{label}:"), printable(&value))?;
        }
    }
    if let Some(schema) = schema {
        write_block(out, "Parameters", &witgate_manifest::to_yaml(schema))?;
    }
    let mut files = source.into_iter().flat_map(|source| &source.files);
    files.try_for_each(|file| write_block(out, &format!("Source {}", file.name), &file.text))
}

fn write_block(out: &mut impl Write, heading: &str, text: &str) -> io::Result<()> {
    writeln!(out, "{}:", printable(heading))?;
    text.lines().try_for_each(|line| writeln!(out, "  {}", printable(&line.replace('\t', "    "))))
}

fn list(kinds: &[GroupKind], none: &str) -> String {
    let show = |GroupKind { group, kind }: &GroupKind| match (group.as_str(), kind.as_str()) {
        ("*", "*") => "any".to_owned(),
        (group, kind) => group_kind(group, kind),
    };
    if kinds.is_empty() { none.to_owned() } else { kinds.iter().map(show).join(", ") }
}
