//! `witgate inspect`: shows what a component does.

use std::{
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Context, bail};
use itertools::Itertools;
use serde_json::{Value, json};
use witgate_api::model::Reference;
use witgate_limits::Limits;
use witgate_modules::oci::{RequiredSignatures, UserOptions};
use witgate_sandbox::{Component, GroupKind, GuestKind, package::stored_digest};
use witgate_semantics::names::group_kind;

use super::build::{claims_keys, compile};
use crate::{
    options::SandboxOptions,
    output::{Output, print},
    project::{self, SourceFlags},
    terminal::{Progress, printable},
};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate inspect pinned-images.wasm
  witgate inspect pinned-images.wasm -o json
  witgate inspect oci://registry.example.com/team-a/pinned-images:1.0")]
pub(crate) struct Args {
    /// A component file, a project directory, a source file, or a component in a registry: oci://HOST/PATH[:TAG][@DIGEST]
    file: PathBuf,
    /// The output format
    #[arg(short, long, default_value = "text", value_parser = Output::among(["text", "json"]))]
    output: Output,
    #[command(flatten)]
    registry: UserOptions,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let evaluator = args.sandbox.evaluator()?;
    let (reference, bytes) = match args.file.to_str().filter(|text| text.starts_with("oci://")) {
        Some(text) => pull(text, &args.registry, evaluator.limits()).await?,
        None => (None, project::read(&args.file, SourceFlags::default(), &evaluator).await?),
    };
    let (size, digest) = (bytes.len(), stored_digest(&bytes));
    let name = || args.file.display().to_string();
    let component = compile(&evaluator, bytes).await.with_context(name)?;
    let schema = component.description().parameters_schema.as_deref().map(serde_json::from_str).transpose();
    let schema = schema.context("the schema that it describes is not JSON").with_context(name)?;
    let claims = claims_keys(&evaluator, &component).await.with_context(name)?;
    if args.output == Output::Text {
        return print(|out| write_text(out, &component, claims, reference, digest, size, schema));
    }
    let (description, source) = (component.description(), component.source());
    let described = json!({
        "world": component.kind(),
        "summary": description.summary,
        "kinds": description.kinds,
        "parametersSchema": schema,
        "mutates": description.mutates,
        "claimsKeys": claims,
        "reads": description.reads,
        "source": source.map(|source| json!({"language": source.language, "files": source.files})),
        "reference": reference,
        "digest": digest,
        "size": size,
        "guestSize": component.guest_size(),
        "codeSize": source.is_none().then(|| component.code_size()),
        "runsUnderWasmtime": component.is_command(),
    });
    print(|out| writeln!(out, "{described:#}"))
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

fn write_text(
    out: &mut impl Write,
    component: &Component,
    claims: bool,
    reference: Option<String>,
    digest: String,
    size: usize,
    schema: Option<Value>,
) -> io::Result<()> {
    let (description, source) = (component.description(), component.source());
    let kib = |bytes: usize| format!("{} KiB", bytes.div_ceil(1024));
    let (guest, code) = (kib(component.guest_size()), kib(component.code_size()));
    let sizes = match source {
        Some(_) => format!("{}; witgate loads {guest} of source", kib(size)),
        None => format!("{}; witgate compiles {guest} to {code} of machine code", kib(size)),
    };
    let is_policy = component.kind() == GuestKind::Policy;
    let command = match (component.is_command(), source) {
        (true, _) => "yes",
        (false, Some(_)) => "no; `witgate build` adds the engine",
        (false, None) => "only with --invoke; `witgate build` adds the command",
    };
    let rows = [
        ("World", Some(component.kind().to_string())),
        ("Summary", Some(description.summary.clone())),
        ("Kinds", Some(list(&description.kinds, "any"))),
        ("Mutates", is_policy.then(|| if description.mutates { "yes" } else { "no" }.to_owned())),
        ("Claims", claims.then(|| "keys, which no two objects may hold".to_owned())),
        ("Reads", Some(list(&description.reads, "nothing"))),
        ("Language", source.map(|source| source.language.clone())),
        ("Reference", reference),
        ("Digest", Some(digest)),
        ("Size", Some(sizes)),
        ("wasmtime", Some(command.to_owned())),
        ("Parameters", schema.is_none().then(|| "no schema".to_owned())),
    ];
    for (label, value) in rows {
        if let Some(value) = value {
            writeln!(out, "{:<12}{}", format!("{label}:"), printable(&value))?;
        }
    }
    if let Some(schema) = &schema {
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
