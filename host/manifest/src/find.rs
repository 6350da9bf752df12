//! Which files the paths on a command line stand for.

use std::{
    collections::HashSet,
    ffi::OsStr,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use walkdir::{DirEntry, WalkDir};
use witgate_limits::Limits;

use crate::{Error, File, STDIN, file::read_component};

const INPUT: [&str; 4] = ["yaml", "yml", "json", "wasm"];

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
    pub fn named(path: &Path) -> Self {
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
        for entry in entries(path, depth, &INPUT, |_| false) {
            match entry? {
                directory if directory.file_type().is_dir() => directories.push(directory.into_path()),
                file => found.push(Found { path: file.into_path(), named: path.to_owned() }),
            }
        }
    }
    let mut seen = HashSet::new();
    found.retain(|file| seen.insert(file.path.canonicalize().unwrap_or_else(|_| file.path.clone())));
    Ok((found, directories))
}

/// The files below `directory` that have one of the `extensions`, each link to a file included. It goes on after a fault.
pub fn find_below(
    directory: &Path,
    extensions: &[&str],
    is_ignored: impl Fn(&OsStr) -> bool,
) -> impl Iterator<Item = Result<Found, Error>> {
    let files = entries(directory, Depth::All, extensions, is_ignored);
    let files = files.filter(|entry| entry.as_ref().map_or(true, |entry| entry.file_type().is_file()));
    files.map(|file| Ok(Found { path: file?.into_path(), named: directory.to_owned() }))
}

/// The directories, and the files with one of the `extensions`.
fn entries(
    directory: &Path,
    depth: Depth,
    extensions: &[&str],
    is_ignored: impl Fn(&OsStr) -> bool,
) -> impl Iterator<Item = Result<DirEntry, Error>> {
    let walk = WalkDir::new(directory).follow_links(true).sort_by_file_name();
    let walk = if depth == Depth::Top { walk.max_depth(1) } else { walk };
    let is_read = move |entry: &DirEntry| entry.depth() == 0 || !is_skipped(entry) && !is_ignored(entry.file_name());
    walk.into_iter().filter_entry(is_read).filter_map(move |entry| match entry {
        Ok(entry) => {
            let is_input = entry.file_type().is_file() && has_extension(entry.path(), extensions);
            (is_input || entry.file_type().is_dir()).then_some(Ok(entry))
        }
        Err(error) => hides_input(&error, extensions).then(|| {
            let cause = error.io_error().map_or_else(|| error.to_string(), ToString::to_string);
            Err(Error::in_file(error.path().unwrap_or(directory).display(), cause))
        }),
    })
}

pub fn has_extension(path: &Path, known: &[&str]) -> bool {
    path.extension().is_some_and(|extension| known.iter().any(|known| extension.eq_ignore_ascii_case(known)))
}

/// Git's store, the inside of a mounted ConfigMap, the attribute files of macOS, and build caches such as `target`.
fn is_skipped(entry: &DirEntry) -> bool {
    let name = entry.file_name().as_encoded_bytes();
    let is_cache = || entry.file_type().is_dir() && entry.path().join("CACHEDIR.TAG").exists();
    name == b".git" || name.starts_with(b"..") || name.starts_with(b"._") || is_cache() || is_for_npm(entry)
}

/// Outside a TypeScript project, `package.json` may well be a manifest.
fn is_for_npm(entry: &DirEntry) -> bool {
    let name = entry.file_name();
    let is_setting = ["package.json", "package-lock.json", "tsconfig.json"].iter().any(|setting| name == *setting);
    name == "node_modules" || is_setting && entry.path().with_file_name("app.ts").exists()
}

/// A link back to a directory that is being read hides nothing, nor does a broken link to some other kind of file.
fn hides_input(error: &walkdir::Error, extensions: &[&str]) -> bool {
    let dangling = error.io_error().is_some_and(|cause| cause.kind() == io::ErrorKind::NotFound);
    error.loop_ancestor().is_none() && (!dangling || error.path().is_none_or(|path| has_extension(path, extensions)))
}
