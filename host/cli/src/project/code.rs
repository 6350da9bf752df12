//! Finds what to run for a path, with no build: a source, or a built file that is not behind its source.

use std::{
    fs,
    io::Read,
    path::{self, Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use anyhow::{Context, bail, ensure};
use walkdir::WalkDir;
use witgate_evaluate::Evaluator;
use witgate_limits::{Limit, Limits};
use witgate_manifest::{Error, File, Site, has_extension};
use witgate_sandbox::package::{self, PackagedSource, Unpacked};

use super::{EXTENSIONS, Input, MainFile, SourceFiles, SourceFlags, is_called};
use crate::terminal;

/// Bytes that the evaluator can load.
pub(crate) struct Runnable {
    pub(crate) bytes: Vec<u8>,
    /// The file in which a source is written.
    pub(crate) main: Option<Arc<File>>,
    /// Why these bytes, or a built file, may not be what the user thinks.
    pub(crate) warning: Option<String>,
}

/// What a path on the command line names. A built file is taken as it is.
pub(crate) async fn read(path: &Path, flags: SourceFlags, evaluator: &Evaluator) -> anyhow::Result<Vec<u8>> {
    let finder = Finder { evaluator, confined_by: None };
    if !is_project_or_source(path) {
        flags.refuse()?;
        let bytes = read_component(path, evaluator.limits())?;
        if let Some(source) = finder.changed_source(path, &bytes) {
            terminal::warn(format_args!(
                "{} is out of date; run witgate build to update it from {source}",
                path.display()
            ));
        }
        return Ok(bytes);
    }
    let found = finder.of_input(path, flags).await?;
    if let Some(warning) = found.warning {
        terminal::warn(warning);
    }
    Ok(found.bytes)
}

/// Reads no more than the limit allows, whatever the file is.
pub(crate) fn read_component(path: &Path, limits: &Limits) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let most = limits.module_size.0 as u64 + 1;
    let read = fs::File::open(path).and_then(|file| file.take(most).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() <= limits.module_size.0, "{}: {}", path.display(), limits.breach(Limit::ModuleSize));
    Ok(bytes)
}

/// The project or the source file from which `build` would make the file `component`.
pub(crate) fn input_for(component: &Path) -> Option<PathBuf> {
    let mut files = source_extensions().map(|extension| component.with_extension(extension));
    let input = project_of(component).or_else(|| files.find(|file| file.is_file()));
    input.filter(|_| has_extension(component, &["wasm"]))
}

/// Advice on a component that is missing from a project of another name.
pub(crate) fn how_to_build(component: &Path) -> Option<String> {
    let directory = directory_of(component);
    let command = format!("witgate build {} -o {}", directory.display(), component.display());
    (!component.exists() && Input::at(directory).is_ok()).then(|| format!("if it is this project's, run `{command}`"))
}

/// Reads the code that a manifest or a suite leads to.
pub(crate) struct Finder<'a> {
    pub(crate) evaluator: &'a Evaluator,
    /// The field that gives the path, which then may not lead out of the user's project.
    pub(crate) confined_by: Option<(&'a Site, &'a str)>,
}

impl Finder<'_> {
    /// `path` is a project, a source file, or a component that need not have been built. It is named at `field` of `site`.
    pub(crate) async fn find(&self, path: &Path, site: &Site, field: &str) -> Result<Runnable, Error> {
        let path: &Path = &path.components().collect::<PathBuf>();
        let input = match is_project_or_source(path) {
            true => Some(path.to_owned()),
            false => input_for(path).filter(|_| !path.exists()),
        };
        let found = match input {
            Some(input) => self.of_input(&input, SourceFlags::default()).await,
            None => self.of_component(path, directory_of(site.file().path())).await,
        };
        found.map_err(|error| error.downcast().unwrap_or_else(|error| site.error(field, format!("{error:#}"))))
    }

    async fn of_input(&self, path: &Path, flags: SourceFlags) -> anyhow::Result<Runnable> {
        let (input, output) = Input::at(path)?;
        if let Input::Source(main) = input {
            return self.of_source(self.read_source(&main, flags)?, None).await;
        }
        flags.refuse()?;
        let built = path.join(output.file_name().unwrap_or_default());
        ensure!(built.exists(), "{} is not built yet; run `witgate build {}`", built.display(), path.display());
        let bytes = self.open_component(&built)?;
        Ok(Runnable { bytes, main: None, warning: older_than_project(&built, [path]) })
    }

    async fn of_source(&self, mut files: SourceFiles, warning: Option<String>) -> anyhow::Result<Runnable> {
        files.check(self.evaluator).await?;
        let (main, warning) = (Some(files.files[0].clone()), warning.or(files.left_out));
        Ok(Runnable { bytes: witgate_embedded::package::of_source_alone(files.packaged)?, main, warning })
    }

    /// With `build -o`, a component may be outside its project. The manifest, in `beside`, is usually inside.
    async fn of_component(&self, path: &Path, beside: &Path) -> anyhow::Result<Runnable> {
        if let Some(advice) = how_to_build(path) {
            bail!("{} does not exist; {advice}", path.display());
        }
        let bytes = self.open_component(path)?;
        let built = self.packaged_source(&bytes);
        let directories = [directory_of(path), beside];
        let Some(main) = own_source(path, built.as_ref()) else {
            let warning = match &built {
                // Many projects have a `policy.rego`, so a difference alone says nothing.
                Some(built) => older_than(
                    path,
                    directories.into_iter().filter_map(|directory| self.changed_file(built, directory)),
                ),
                None => older_than_project(path, directories),
            };
            return Ok(Runnable { bytes, main: None, warning });
        };

        let mut files = self.read_source(&main, SourceFlags::default())?;
        let (shown, source) = (path.display(), files.files[0].clone());
        if let Some(built) = built.filter(|built| built.files[0].name == files.packaged.files[0].name) {
            let now = &files.packaged.files;
            if built.files == *now {
                return Ok(Runnable { bytes, main: Some(source), warning: files.left_out });
            }
            // Only the build knows which libraries it was given with `--lib`, and where they are.
            let mut others = built.files.iter().filter(|file| now.iter().all(|own| own.name != file.name)).peekable();
            if others.peek().is_some() {
                if self.changed_file(&built, directories[0]).is_some()
                    || now.iter().any(|own| !built.files.contains(own))
                {
                    bail!("{shown} differs from its source, and was built with other libraries; run witgate build");
                }
                let warning = others.find(|file| !directories[0].join(&file.name).is_file()).map(|file| {
                    format!(
                        "{shown} holds {:?}, which is not beside it; if that has changed, run witgate build",
                        file.name
                    )
                });
                return Ok(Runnable { bytes, main: Some(source), warning });
            }
            // What the build's flags said still holds.
            let reads = std::mem::take(&mut files.packaged.description.reads);
            files.packaged.description = witgate_sandbox::Description { reads, ..built.description };
        }
        let warning = format!("{shown} is out of date, so {source} runs in its place; run witgate build to update it");
        self.of_source(files, Some(warning)).await
    }

    fn packaged_source(&self, component: &[u8]) -> Option<PackagedSource> {
        match package::unpack(component, self.evaluator.limits()) {
            Ok(Unpacked::Source(source)) if !source.files.is_empty() => Some(source),
            _ => None,
        }
    }

    /// The main file of a built file's source, if that source has changed since the build.
    fn changed_source(&self, path: &Path, component: &[u8]) -> Option<Arc<File>> {
        let built = self.packaged_source(component)?;
        let now = self.read_source(&own_source(path, Some(&built))?, SourceFlags::default()).ok()?;
        now.packaged.files.iter().any(|own| !built.files.contains(own)).then(|| now.files[0].clone())
    }

    /// The first of the package's files that differs in `directory`.
    fn changed_file(&self, built: &PackagedSource, directory: &Path) -> Option<PathBuf> {
        built.files.iter().enumerate().find_map(|(index, file)| {
            let path = below(directory, &file.name)?;
            let text = match index {
                0 => self.read_source(&main_file(&path)?, SourceFlags::default()).ok().map(SourceFiles::into_main_text),
                _ => self.open(&path).ok().map(|library| library.text().to_owned()),
            };
            (text.as_ref() != Some(&file.text)).then_some(path)
        })
    }

    fn read_source(&self, main: &MainFile, flags: SourceFlags) -> anyhow::Result<SourceFiles> {
        SourceFiles::read_with(main, flags, self.evaluator.limits(), &|path| self.open(path))
    }

    fn open(&self, path: &Path) -> Result<Arc<File>, Error> {
        let limits = self.evaluator.limits();
        match self.confined_by {
            Some((site, field)) => site.open(field, as_written(path, site), limits),
            None => File::open(path, limits),
        }
    }

    fn open_component(&self, path: &Path) -> anyhow::Result<Vec<u8>> {
        let limits = self.evaluator.limits();
        match self.confined_by {
            Some((site, field)) => Ok(site.open_component(field, as_written(path, site), limits)?),
            None => read_component(path, limits),
        }
    }
}

fn as_written<'a>(path: &'a Path, site: &Site) -> &'a Path {
    path.strip_prefix(site.file().directory()).unwrap_or(path)
}

/// Outside `build`, any other YAML or JSON file is most likely a resource.
fn source_extensions() -> impl Iterator<Item = &'static str> {
    let all = EXTENSIONS.into_iter().flat_map(|(_, extensions)| extensions).copied();
    all.filter(|extension| !["yaml", "yml", "json"].contains(extension)).chain(["cel.yaml"])
}

fn is_project_or_source(path: &Path) -> bool {
    let name = path.to_string_lossy().to_ascii_lowercase();
    path.is_dir() || path.is_file() && source_extensions().any(|extension| name.ends_with(&format!(".{extension}")))
}

/// The directory of `component`, if that is a project of the same name.
fn project_of(component: &Path) -> Option<PathBuf> {
    let directory = directory_of(component);
    let has_name = is_called(directory.canonicalize().ok()?.file_name()?, component.file_stem()?.to_str()?);
    (has_name && Input::at(directory).is_ok()).then(|| directory.to_owned())
}

/// Many projects have a `policy.rego`. So a component is known to come from one only where `build` would put it.
fn own_source(component: &Path, built: Option<&PackagedSource>) -> Option<MainFile> {
    if let Some(project) = project_of(component) {
        return main_file(&project);
    }
    let file = below(directory_of(component), &built?.files[0].name)?;
    main_file(&file).filter(|_| Input::at(&file).is_ok_and(|(_, output)| output.file_name() == component.file_name()))
}

fn main_file(path: &Path) -> Option<MainFile> {
    if let (Input::Source(main), _) = Input::at(path).ok()? { Some(main) } else { None }
}

/// The file that a package names, which must not lead elsewhere.
fn below(directory: &Path, name: &str) -> Option<PathBuf> {
    let is_below = Path::new(name).components().all(|part| matches!(part, path::Component::Normal(_)));
    Some(directory.join(name)).filter(|path| is_below && path.is_file())
}

pub(super) fn directory_of(file: &Path) -> &Path {
    file.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// For a compiled guest there are only the files' times, which a checkout changes. So it gets a warning, and no error.
fn older_than_project<'a>(component: &Path, directories: impl IntoIterator<Item = &'a Path>) -> Option<String> {
    older_than(component, directories.into_iter().flat_map(project_files))
}

fn older_than(component: &Path, mut sources: impl Iterator<Item = PathBuf>) -> Option<String> {
    let built = modified(component)?;
    let newer = sources.find(|source| modified(source).is_some_and(|time| time > built))?;
    Some(format!("{} is older than its source {}; run witgate build", component.display(), newer.display()))
}

fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|metadata| metadata.modified()).ok()
}

/// The code of the Rust, Python or TypeScript project in `directory`, if there is one.
fn project_files(directory: &Path) -> impl Iterator<Item = PathBuf> {
    let projects = [("Cargo.toml", "src", "rs", usize::MAX), ("app.py", "", "py", 2), ("app.ts", "", "ts", 2)];
    let present = projects.into_iter().filter(|(marker, ..)| directory.join(marker).is_file());
    present.flat_map(|(marker, below, extension, depth)| {
        let walk = WalkDir::new(directory.join(below)).max_depth(depth).sort_by_file_name().into_iter().flatten();
        let code = walk.map(walkdir::DirEntry::into_path);
        code.filter(move |path| path.extension().is_some_and(|found| found == extension))
            .chain([directory.join(marker)])
    })
}
