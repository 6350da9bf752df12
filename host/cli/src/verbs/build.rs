//! `witgate build`: makes one component of a project or a source, and checks that witgate can run it.

use std::{
    fs,
    io::{Read, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, ensure};
use witgate_api::model::Owner;
use witgate_evaluate::{Code, Evaluator, LoadError};
use witgate_manifest::has_extension;
use witgate_sandbox::{
    Component,
    package::{self, PackagedSource, Unpacked},
};

use crate::{
    options::SandboxOptions,
    project::{Input, SourceFiles, SourceFlags, read_component},
    terminal::{self, Progress},
};

const WASM_MAGIC: &[u8] = b"\0asm";

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate build
  witgate build policies/pinned-images -o pinned-images.wasm
  witgate build policy.rego --lib lib --kind Pod --schema parameters.yaml
  witgate build quota.jinja --kind Namespace
  wasmtime run policy.wasm < pod.yaml")]
pub(crate) struct Args {
    /// A project directory, a source file (.rego, .cel, .yaml with CEL, .jinja, .gotmpl), or a component
    #[arg(default_value = ".")]
    path: PathBuf,
    /// The file to write [default: NAME.wasm in the project, or next to the source file]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

pub(crate) async fn run(Args { path, output, source, sandbox }: Args) -> anyhow::Result<()> {
    let evaluator = sandbox.evaluator()?;
    let (input, default_output) = Input::at(&path)?;
    let output = output.unwrap_or(default_output);
    if !matches!(input, Input::Source(..)) {
        source.refuse()?;
    }
    refuse_to_overwrite_text(&output)?;

    let made = match input {
        Input::Source(main) => {
            let mut files = SourceFiles::read(&main, source, evaluator.limits())?;
            files.check(&evaluator).await?;
            files.left_out.iter().for_each(terminal::warn);
            witgate_embedded::package::of_source_alone(files.packaged)?
        }
        Input::Rust(dir) => witgate_toolchain::build_component(&dir)?,
        Input::Python(dir) => witgate_toolchain::build_python(&dir, &tempfile::tempdir()?.path().join("app.wasm"))?,
        Input::TypeScript(dir) => {
            witgate_toolchain::build_typescript(&dir, &tempfile::tempdir()?.path().join("app.wasm"))?
        }
        Input::Component(file) => read_component(&file, evaluator.limits())?,
    };
    let packaged = package_component(&evaluator, &made).await;
    let (bytes, component) = packaged.with_context(|| format!("{} is refused", path.display()))?;
    warn_about_source(&evaluator, &component).await;
    finish(&output, &bytes, &component)
}

/// A source that does not load has no warnings. Whatever loads it reports that.
pub(super) async fn warn_about_source(evaluator: &Evaluator, component: &Arc<Component>) {
    let warnings = evaluator.source_warnings(&Owner::Cluster, &Code::Component(component.clone())).await;
    warnings.iter().flatten().for_each(terminal::warn);
}

/// Loads a file as the controller would.
pub(super) async fn compile(evaluator: &Evaluator, bytes: Vec<u8>) -> Result<Arc<Component>, LoadError> {
    let _progress = Progress::new("Compiling", None);
    evaluator.compile(&Owner::Cluster, bytes).await
}

pub(super) async fn claims_keys(evaluator: &Evaluator, component: &Arc<Component>) -> Result<bool, LoadError> {
    evaluator.claims_keys(&Owner::Cluster, &Code::Component(component.clone())).await
}

/// A package is taken apart first, so that building one again changes nothing.
pub(super) async fn package_component(evaluator: &Evaluator, made: &[u8]) -> anyhow::Result<(Vec<u8>, Arc<Component>)> {
    let bare = compile(evaluator, made.to_vec()).await?;
    if let Some(schema) = &bare.description().parameters_schema {
        serde_json::from_str::<serde::de::IgnoredAny>(schema).context("the schema that it describes is not JSON")?;
    }
    let claims = claims_keys(evaluator, &bare).await?;
    let bytes = match package::unpack(made, evaluator.limits())? {
        Unpacked::Guest(guest) => witgate_embedded::package::of_guest(guest, bare.kind(), claims)?,
        Unpacked::Source(mut source) => {
            source.description.mutates = evaluator.source_mutates(&Owner::Cluster, &Code::Component(bare)).await?;
            package_source(source, claims)?
        }
    };
    let component = compile(evaluator, bytes.clone()).await?;
    Ok((bytes, component))
}

fn package_source(source: PackagedSource, claims: bool) -> anyhow::Result<Vec<u8>> {
    let engine = witgate_embedded::ENGINES.iter().find(|engine| engine.name == source.language);
    let engine = engine.with_context(|| format!("this build has no {} engine", source.language))?;
    Ok(witgate_embedded::package::of_source(source, engine.component, claims)?)
}

/// `-o policy.rego` is an easy mistake. Links are followed, as in writing.
fn refuse_to_overwrite_text(output: &Path) -> anyhow::Result<()> {
    let Some(target) = output.canonicalize().ok().filter(|path| path.is_file() && !has_extension(path, &["wasm"]))
    else {
        return Ok(());
    };
    let mut start = Vec::new();
    let read = fs::File::open(target).and_then(|file| file.take(WASM_MAGIC.len() as u64).read_to_end(&mut start));
    read.with_context(|| format!("cannot read {}", output.display()))?;
    let may_overwrite = start.is_empty() || start == WASM_MAGIC;
    ensure!(may_overwrite, "{} is not a component, and would be overwritten; name a .wasm file", output.display());
    Ok(())
}

fn finish(output: &Path, bytes: &[u8], component: &Component) -> anyhow::Result<()> {
    write(output, bytes).with_context(|| format!("cannot write {}", output.display()))?;
    let (kind, digest) = (component.kind(), package::stored_digest(bytes));
    let size = bytes.len().div_ceil(1024);
    terminal::note(format_args!("Built the {kind} {} ({size} KiB, {digest})", output.display()));
    Ok(())
}

/// A file is replaced whole or not at all, since it may be the only copy of the guest.
fn write(output: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let Some(present) = fs::metadata(output).ok().filter(fs::Metadata::is_file) else {
        return output.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(output, bytes));
    };
    let target = output.canonicalize()?;
    let mut partial = tempfile::NamedTempFile::new_in(target.parent().unwrap_or(&target))?;
    partial.write_all(bytes)?;
    partial.as_file().set_permissions(present.permissions())?;
    Ok(partial.persist(target).map(drop)?)
}
