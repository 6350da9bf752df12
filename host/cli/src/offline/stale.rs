//! Notices a built component whose source has changed since, so that old code is never tested silently.

use std::{
    fs,
    path::{Component, Path, PathBuf},
    time::SystemTime,
};

use walkdir::WalkDir;
use witgate_limits::Limits;
use witgate_manifest::{Error, File, Site};
use witgate_sandbox::package::{self, PackagedSource, Unpacked};

use super::warn;
use crate::verbs::{default_output, packaged_text};

/// `component` is named at `field` of `site`. A package holds its source, so a later change is certain, and an error. For
/// a compiled guest there are only the files' times, which a checkout changes, and so it gets a warning.
pub(super) fn check(component: &Path, bytes: &[u8], site: &Site, field: &str, limits: &Limits) -> Result<(), Error> {
    let Some(built) = modified(component) else { return Ok(()) };
    let packaged = match package::unpack(bytes, limits) {
        Ok(Unpacked::Source(source)) => Some(source),
        _ => None,
    };
    let is_newer = |path: &Path| modified(path).is_some_and(|time| time > built);
    // With `build -o`, a component may be outside its project. The manifest is usually inside.
    for directory in [directory_of(component), directory_of(site.file().path())] {
        let changed = match &packaged {
            Some(source) => changed_text(source, directory, limits),
            None => project_files(directory).find(|path| is_newer(path)),
        };
        let Some(changed) = changed else { continue };
        let is_its_source = packaged.as_ref().is_some_and(|source| is_built_from(component, directory, source));
        let stale = |relation: &str| {
            let (component, changed) = (component.display(), changed.display());
            site.error(field, format!("{component} {relation} its source {changed}; run witgate build"))
        };
        match (is_newer(&changed), is_its_source) {
            (true, true) => return Err(stale("is older than")),
            (true, false) => warn(&stale("is older than")),
            (false, true) => warn(&stale("differs from")),
            (false, false) => continue,
        }
        break;
    }
    Ok(())
}

fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|metadata| metadata.modified()).ok()
}

fn directory_of(file: &Path) -> &Path {
    file.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The first of the package's files that differs in `directory`.
fn changed_text(source: &PackagedSource, directory: &Path, limits: &Limits) -> Option<PathBuf> {
    source.files.iter().enumerate().find_map(|(index, file)| {
        // The names come from the package, and must not lead elsewhere.
        let is_below = Path::new(&file.name).components().all(|part| matches!(part, Component::Normal(_)));
        let path = Some(directory.join(&file.name)).filter(|path| is_below && path.is_file())?;
        let text = match index {
            0 => packaged_text(&path, limits),
            _ => File::open(&path, limits).ok().map(|library| library.text().to_owned()),
        };
        (text.as_ref() != Some(&file.text)).then_some(path)
    })
}

/// Many projects have a `policy.rego`. So a component is known to come from one only where `build` would put it.
fn is_built_from(component: &Path, directory: &Path, source: &PackagedSource) -> bool {
    let inputs = [directory.to_owned()].into_iter().chain(source.files.first().map(|file| directory.join(&file.name)));
    let mut outputs = inputs.filter_map(|input| default_output(&input)?.canonicalize().ok());
    component.canonicalize().is_ok_and(|component| outputs.any(|output| output == component))
}

/// The code of the Rust or Python project in `directory`, if there is one.
fn project_files(directory: &Path) -> impl Iterator<Item = PathBuf> {
    let projects = [("Cargo.toml", "src", "rs", usize::MAX), ("app.py", "", "py", 2)];
    let present = projects.into_iter().filter(|(marker, ..)| directory.join(marker).is_file());
    present.flat_map(|(marker, below, extension, depth)| {
        let walk = WalkDir::new(directory.join(below)).max_depth(depth).sort_by_file_name().into_iter().flatten();
        let code = walk.map(walkdir::DirEntry::into_path);
        code.filter(move |path| path.extension().is_some_and(|found| found == extension))
            .chain([directory.join(marker)])
    })
}
