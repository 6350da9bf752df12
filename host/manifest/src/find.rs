//! Which files the paths on a command line stand for.

use std::{
    collections::HashSet,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use walkdir::{DirEntry, WalkDir};
use witgate_limits::Limits;

use crate::{Error, File, STDIN, file::read_component};

/// How much of a directory is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    Top,
    All,
}

/// A file that is yet to be read.
#[derive(Clone, Debug)]
pub struct Found {
    pub path: PathBuf,
    /// The directory that the user named, or that holds the file that the user named.
    named: PathBuf,
}

impl Found {
    pub(crate) fn named(path: &Path) -> Self {
        Self { path: path.to_owned(), named: path.parent().unwrap_or(path).to_owned() }
    }

    /// Whether it is a `.wasm` file, and not YAML or JSON.
    pub fn is_component(&self) -> bool {
        has_extension(&self.path, &["wasm"])
    }

    /// Whether its name says that it may hold a policy's CEL, in place of objects.
    pub(crate) fn may_be_cel(&self) -> bool {
        self.path.as_os_str().as_encoded_bytes().ends_with(b".cel.yaml")
    }

    pub fn read_component(&self, limits: &Limits) -> Result<Vec<u8>, Error> {
        let read = |file| read_component(file, None, limits);
        fs::File::open(&self.path).and_then(read).map_err(|error| Error::in_file(self.path.display(), error))
    }

    pub fn read(&self, limits: &Limits) -> Result<Arc<File>, Error> {
        if self.path == Path::new(STDIN) {
            return File::read("<stdin>".into(), self.named.clone(), io::stdin().lock(), None, limits);
        }
        let file = fs::File::open(&self.path).map_err(|error| Error::in_file(self.path.display(), error))?;
        let size = file.metadata().ok().map(|metadata| metadata.len());
        File::read(self.path.clone(), self.named.clone(), file, size, limits)
    }
}

/// Each file once, in the order given and by name within a directory. A file that is named is taken whatever its
/// extension.
pub fn find(paths: &[impl AsRef<Path>], depth: Depth) -> Result<Vec<Found>, Error> {
    walk(paths, depth).map(|(found, _)| found)
}

/// As [`find`], and also gives the directories that it has seen.
pub(crate) fn walk(paths: &[impl AsRef<Path>], depth: Depth) -> Result<(Vec<Found>, Vec<PathBuf>), Error> {
    let (mut found, mut directories) = (Vec::new(), Vec::new());
    for path in paths.iter().map(AsRef::as_ref) {
        if path == Path::new(STDIN) || !path.is_dir() {
            found.push(Found::named(path));
            continue;
        }
        let walk = WalkDir::new(path).follow_links(true).sort_by_file_name();
        let walk = if depth == Depth::Top { walk.max_depth(1) } else { walk };
        for entry in walk.into_iter().filter_entry(|entry| entry.depth() == 0 || !is_skipped(entry)) {
            match entry {
                Ok(entry) if entry.file_type().is_file() && is_input(entry.path()) => {
                    found.push(Found { path: entry.into_path(), named: path.to_owned() });
                }
                Ok(entry) if entry.file_type().is_dir() => directories.push(entry.into_path()),
                Err(error) if hides_input(&error) => {
                    let cause = error.io_error().map_or_else(|| error.to_string(), ToString::to_string);
                    return Err(Error::in_file(error.path().unwrap_or(path).display(), cause));
                }
                _ => {}
            }
        }
    }
    let mut seen = HashSet::new();
    found.retain(|file| seen.insert(file.path.canonicalize().unwrap_or_else(|_| file.path.clone())));
    Ok((found, directories))
}

fn is_input(path: &Path) -> bool {
    has_extension(path, &["yaml", "yml", "json", "wasm"])
}

pub fn has_extension(path: &Path, known: &[&str]) -> bool {
    path.extension().is_some_and(|extension| known.iter().any(|known| extension.eq_ignore_ascii_case(known)))
}

/// Git's store, npm's packages, the inside of a mounted ConfigMap, the attribute files of macOS, and build caches such
/// as `target`.
fn is_skipped(entry: &DirEntry) -> bool {
    let name = entry.file_name().as_encoded_bytes();
    let is_cache = || entry.file_type().is_dir() && entry.path().join("CACHEDIR.TAG").exists();
    name == b".git" || name == b"node_modules" || name.starts_with(b"..") || name.starts_with(b"._") || is_cache()
}

/// A link back to a directory that is being read hides nothing, nor does a broken link to some other kind of file.
fn hides_input(error: &walkdir::Error) -> bool {
    let dangling = error.io_error().is_some_and(|cause| cause.kind() == io::ErrorKind::NotFound);
    error.loop_ancestor().is_none() && (!dangling || error.path().is_none_or(is_input))
}
