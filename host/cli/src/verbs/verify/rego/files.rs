//! The Rego modules and the data files that the paths of a command line stand for.

use std::{
    collections::HashSet,
    ffi::OsStr,
    path::{Path, PathBuf},
};

use anyhow::Context;
use regex::Regex;
use witgate_manifest::{Depth, Found, has_extension};

use super::{super::suite::split_depth, data::Data};
use crate::offline;

const DATA: [&str; 3] = ["json", "yaml", "yml"];

/// The names on the way from the file system's root to a directory.
pub(super) type Folder = Vec<String>;

#[derive(Default)]
pub(in crate::verbs::verify) struct Files {
    pub(super) modules: Vec<ModuleFile>,
    pub(super) data: Data,
    /// Whether each folder's tests run apart from the others.
    pub(super) is_by_folder: bool,
    /// The paths that gave a file.
    pub(in crate::verbs::verify) used: Vec<PathBuf>,
}

pub(super) struct ModuleFile {
    pub(super) found: Found,
    pub(super) folder: Folder,
    /// False if it is only there for the tests of another file.
    pub(super) is_selected: bool,
}

impl Files {
    pub(super) fn find(paths: &[PathBuf], has_suites: bool, ignored: &[Regex]) -> anyhow::Result<Self> {
        // A suite's directory need not be one program that OPA could load, so what lies below it is taken as with `/...`.
        let mut files = Self { is_by_folder: has_suites, ..Self::default() };
        let mut has_directory = false;
        for given in paths.iter().filter(|path| *path != witgate_manifest::STDIN) {
            let (path, depth) = split_depth(given.clone());
            let before = files.count();
            if path.is_dir() {
                files.is_by_folder |= depth == Depth::All;
                has_directory = true;
                files.add_directory(&path, true, ignored)?;
            } else if has_extension(&path, &["rego"]) {
                let folder = folder_at(directory_of(&path))?;
                files.modules.push(ModuleFile { found: Found::named(&path), folder, is_selected: true });
            } else if has_extension(&path, &DATA) {
                files.data.add_named(Found::named(&path));
            }
            files.used.extend((files.count() > before).then(|| given.clone()));
        }
        // Alone, a test file has nothing to test.
        if !has_directory && files.modules.iter().all(ModuleFile::is_test_file) {
            files.is_by_folder = true;
            let around: Vec<_> = files.modules.iter().map(|test| directory_of(&test.found.path).to_owned()).collect();
            around.iter().try_for_each(|directory| files.add_directory(directory, false, ignored))?;
        }
        let mut seen = HashSet::new();
        files
            .modules
            .retain(|file| seen.insert((file.folder.clone(), file.found.path.file_name().map(OsStr::to_owned))));
        Ok(files)
    }

    fn count(&self) -> usize {
        self.modules.len() + self.data.count()
    }

    fn add_directory(&mut self, directory: &Path, is_selected: bool, ignored: &[Regex]) -> anyhow::Result<()> {
        let root = folder_at(directory)?;
        if !self.data.add_root(&root) {
            return Ok(());
        }
        let is_ignored = |name: &OsStr| ignored.iter().any(|pattern| pattern.is_match(&name.to_string_lossy()));
        for found in witgate_manifest::find_below(directory, &[&DATA[..], &["rego"]].concat(), is_ignored) {
            // A run of suites never had to read this far.
            let Ok(found) = found.inspect_err(offline::warn) else { continue };
            let within = found.path.strip_prefix(directory).ok().and_then(Path::parent).unwrap_or(Path::new(""));
            let folder = root.iter().cloned().chain(names(within)).collect();
            if has_extension(&found.path, &["rego"]) {
                self.modules.push(ModuleFile { found, folder, is_selected });
            } else {
                self.data.add(folder, found);
            }
        }
        Ok(())
    }
}

impl ModuleFile {
    pub(super) fn is_test_file(&self) -> bool {
        self.found.path.as_os_str().as_encoded_bytes().ends_with(b"_test.rego")
    }
}

pub(super) fn directory_of(file: &Path) -> &Path {
    file.parent().filter(|parent| *parent != "").unwrap_or(Path::new("."))
}

fn folder_at(directory: &Path) -> anyhow::Result<Folder> {
    let absolute = directory.canonicalize().with_context(|| format!("cannot read {}", directory.display()))?;
    Ok(names(&absolute).collect())
}

fn names(path: &Path) -> impl Iterator<Item = String> {
    path.iter().map(|name| name.to_string_lossy().into_owned())
}
