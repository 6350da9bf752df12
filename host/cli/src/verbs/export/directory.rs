//! The directory of an export. Only what its index lists is ever replaced or removed, and no path leads out of it.

use std::{
    collections::BTreeSet,
    fs,
    io::{self, Write},
    path::Path,
};

use anyhow::{Context, ensure};
use cap_std::{
    ambient_authority,
    fs::{Dir, OpenOptions, OpenOptionsExt},
};
use itertools::Itertools;
use serde_json::Value;
use witgate_limits::Limits;
use witgate_manifest::to_yaml;

use crate::{formats::FORMATS, offline::Index};

const INDEX: &str = "export.yaml";
/// New files wait here until all are there. Readers skip a name that starts with two dots.
const STAGE: &str = "..witgate-export";
const LONGEST_NAME: usize = 200;

pub(super) struct Directory {
    root: Dir,
    earlier: BTreeSet<String>,
    staged: BTreeSet<String>,
    _lock: fs::File,
}

impl Directory {
    pub(super) fn open(path: &Path, limits: &Limits) -> anyhow::Result<Self> {
        fs::create_dir_all(path)?;
        let lock = fs::File::open(path)?;
        // Some network file systems have no locks.
        ensure!(!matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock)), "another export is writing there");
        let root = Dir::open_ambient_dir(path, ambient_authority())?;
        let mut earlier = BTreeSet::new();
        if root.symlink_metadata(INDEX).is_ok() {
            let read = witgate_manifest::read(&[path.join(INDEX)], &FORMATS, limits);
            let objects = read.with_context(|| not_from_export(INDEX))?.objects;
            let index = objects.first().filter(|object| objects.len() == 1 && Index::is_index(object));
            earlier = Index::read(index.with_context(|| not_from_export(INDEX))?)?.files;
        }
        for file in &earlier {
            ensure!(is_exportable(file), "its {INDEX} lists {file:?}, which no export writes");
        }
        ignore_not_found(root.remove_dir_all(STAGE))?;
        root.create_dir(STAGE)?;
        Ok(Self { root, earlier, staged: BTreeSet::new(), _lock: lock })
    }

    /// Objects whose `names` make one path share that file.
    pub(super) fn add_object(&mut self, names: &[&str], object: &Value) -> anyhow::Result<()> {
        let path = format!("{}.yaml", path_of(names));
        let separator = if self.staged.contains(&path) { "---\n" } else { "" };
        let mode = if object["kind"] == "Secret" { 0o600 } else { 0o666 };
        self.append(path, (separator.to_owned() + &to_yaml(object)).as_bytes(), mode)
    }

    /// Gives the file's path.
    pub(super) fn add_module(&mut self, names: &[&str], bytes: &[u8]) -> anyhow::Result<String> {
        let mut path = format!("{}.wasm", path_of(names));
        if self.staged.contains(&path) {
            path = format!("{}_{}.wasm", path_of(names), self.staged.len());
        }
        self.append(path.clone(), bytes, 0o666).map(|()| path)
    }

    pub(super) fn modules(&self) -> usize {
        self.staged.iter().filter(|path| path.starts_with("modules/")).count()
    }

    fn append(&mut self, path: String, bytes: &[u8], mode: u32) -> anyhow::Result<()> {
        let staged = Path::new(STAGE).join(&path);
        let write = || {
            staged.parent().map_or(Ok(()), |parent| self.root.create_dir_all(parent))?;
            self.root.open_with(&staged, OpenOptions::new().create(true).append(true).mode(mode))?.write_all(bytes)
        };
        write().with_context(|| format!("cannot write {path}"))?;
        self.staged.insert(path);
        Ok(())
    }

    /// Puts the new files in place of the earlier ones. Until that is done the index says so, and lists both.
    pub(super) fn commit(self, mut index: Index) -> anyhow::Result<()> {
        for path in &self.staged {
            match self.root.symlink_metadata(path) {
                Ok(found) => ensure!(self.earlier.contains(path) && !found.is_dir(), not_from_export(path)),
                Err(error) => ignore_not_found(Err(error)).with_context(|| format!("cannot write {path}"))?,
            }
        }
        index.files = &self.earlier | &self.staged;
        self.write_index(&index)?;
        for path in self.earlier.difference(&self.staged) {
            ignore_not_found(self.root.remove_file(path)).with_context(|| format!("cannot remove {path}"))?;
            // This stops at the first directory that holds something else.
            let _ = Path::new(path).ancestors().skip(1).try_for_each(|parent| self.root.remove_dir(parent));
        }
        for path in &self.staged {
            let created = Path::new(path).parent().map_or(Ok(()), |parent| self.root.create_dir_all(parent));
            let moved = created.and_then(|()| self.root.rename(Path::new(STAGE).join(path), &self.root, path));
            moved.with_context(|| format!("cannot write {path}"))?;
        }
        self.write_index(&Index { complete: true, files: self.staged.clone(), ..index })
    }

    fn write_index(&self, index: &Index) -> anyhow::Result<()> {
        let staged = Path::new(STAGE).join(INDEX);
        let heading =
            "# Written by witgate export. The next export replaces the files listed here, and keeps all others.";
        self.root.write(&staged, format!("{heading}\n{}", to_yaml(&index.to_object())))?;
        self.root.rename(staged, &self.root, INDEX).with_context(|| format!("cannot write {INDEX}"))
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        // The next export removes what stays.
        let _ = self.root.remove_dir_all(STAGE);
    }
}

fn not_from_export(path: &str) -> String {
    format!("{path} is there already, and is not from an export; move it, or choose another directory")
}

fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn path_of(names: &[&str]) -> String {
    names.iter().map(|name| file_name(name)).join("/")
}

/// A name from the cluster as one plain part of a path.
fn file_name(name: &str) -> String {
    let safe = |(at, character): (usize, char)| match character {
        'a'..='z' | '0'..='9' | '-' => character,
        '.' if at > 0 => character,
        _ => '_',
    };
    if name.is_empty() { "_".to_owned() } else { name.chars().take(LONGEST_NAME).enumerate().map(safe).collect() }
}

fn is_exportable(path: &str) -> bool {
    let mut parts = path.split('/');
    matches!(parts.next(), Some("policies" | "modules" | "data"))
        && parts.all(|part| !part.starts_with('.') && !part.is_empty())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn export(root: &Path, names: &[&str]) -> anyhow::Result<()> {
        let mut directory = Directory::open(root, &Limits::default())?;
        names.iter().try_for_each(|name| directory.add_object(&["data", name, name], &json!({"name": name})))?;
        directory.commit(Index::default())
    }

    #[test]
    fn no_name_leads_out_or_is_lost() {
        let outer = tempfile::tempdir().unwrap();
        let (root, long) = (outer.path().join("export"), "n".repeat(253));
        let names = ["..", "../../up", "/absolute", "a/b", "a:b", "", ".git", "nul\0", &long];
        export(&root, &names).unwrap();
        assert_eq!(fs::read_dir(outer.path()).unwrap().count(), 1);
        let found = witgate_manifest::find(&[root.join("data")], witgate_manifest::Depth::All).unwrap();
        let written: String = found.iter().map(|file| fs::read_to_string(&file.path).unwrap()).collect();
        assert_eq!(written.matches("name:").count(), names.len());
    }

    #[test]
    fn what_no_export_wrote_is_neither_replaced_nor_reached_through_a_link() {
        let (root, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let refusal = |names| format!("{:#}", export(root.path(), names).unwrap_err());
        export(root.path(), &["old"]).unwrap();
        fs::create_dir(root.path().join("data/mine")).unwrap();
        fs::write(root.path().join("data/mine/mine.yaml"), "mine").unwrap();
        assert!(refusal(&["mine"]).contains("data/mine/mine.yaml is there already"));
        std::os::unix::fs::symlink(outside.path(), root.path().join("data/linked")).unwrap();
        assert!(refusal(&["linked"]).contains("cannot write data/linked/linked.yaml"));
        assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 0);
        assert_eq!(fs::read_to_string(root.path().join("data/mine/mine.yaml")).unwrap(), "mine");
        assert!(root.path().join("data/old/old.yaml").exists() && !root.path().join(STAGE).exists());

        let index = fs::read_to_string(root.path().join(INDEX)).unwrap();
        fs::write(root.path().join(INDEX), index.replace("data/old/old.yaml", "data/../notes.txt")).unwrap();
        assert!(refusal(&[]).contains("which no export writes"));
        fs::write(root.path().join(INDEX), "{apiVersion: v1, kind: Mine}").unwrap();
        assert!(refusal(&[]).contains("export.yaml is there already"));
    }
}
