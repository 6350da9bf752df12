//! The document `data`, from JSON and YAML files. As in OPA, a file's folders give its place, and its name does not.
//!
//! Only the parts that the Rego mentions are put together. So the manifests and chart templates that lie beside the
//! tests cost nothing, and cannot clash.

use std::{collections::BTreeMap, sync::OnceLock};

use anyhow::bail;
use serde_json::{Map, Value, json};
use witgate_limits::Limits;
use witgate_manifest::{Error, Found};

use super::files::Folder;
use crate::terminal;

#[derive(Default)]
pub(super) struct Data {
    /// The directories that the user named.
    roots: Vec<Folder>,
    in_folders: BTreeMap<Folder, Vec<DataFile>>,
    /// The files that the user named. Their place is `data` itself.
    named: Vec<DataFile>,
}

struct DataFile {
    found: Found,
    /// Whether it is surely meant as data, so that a fault in it is an error.
    is_meant: bool,
    value: OnceLock<Result<Option<Value>, Error>>,
}

/// A file, and its place below `data`.
type Placed<'a> = (&'a DataFile, &'a [String]);

impl Data {
    /// Says whether it is new.
    pub(super) fn add_root(&mut self, root: &Folder) -> bool {
        let is_new = !self.roots.contains(root);
        self.roots.extend(is_new.then(|| root.clone()));
        is_new
    }

    pub(super) fn add(&mut self, folder: Folder, found: Found) {
        let is_meant = found.path.file_stem().is_some_and(|stem| stem == "data");
        self.in_folders.entry(folder).or_default().push(DataFile { found, is_meant, value: OnceLock::new() });
    }

    pub(super) fn add_named(&mut self, found: Found) {
        self.named.push(DataFile { found, is_meant: true, value: OnceLock::new() });
    }

    pub(super) fn count(&self) -> usize {
        self.named.len() + self.in_folders.values().map(Vec::len).sum::<usize>()
    }

    /// The parts at `mentions`. For the tests of one folder, `data` may start at that folder or at any above it, and the
    /// nearest start that has a value wins.
    pub(super) fn document(
        &self,
        mut mentions: Vec<&[String]>,
        folder: Option<&Folder>,
        limits: &Limits,
    ) -> anyhow::Result<Value> {
        mentions.sort_unstable();
        mentions.dedup_by(|longer, shorter| longer.starts_with(shorter));
        let above = folder.into_iter().flat_map(|folder| (0..=folder.len()).rev().map(|length| &folder[..length]));
        let is_below_root = |start: &&[String]| self.roots.iter().any(|root| start.starts_with(root) && start != root);
        let nearer: Vec<_> = above.filter(is_below_root).collect();
        let mut document = json!({});
        for mention in mentions {
            let of_roots = || {
                let found = self.roots.iter().flat_map(|root| self.reaching(root, mention));
                found.chain(self.named.iter().map(|file| (file, &[][..]))).collect()
            };
            let choices =
                nearer.iter().map(|start| self.reaching(start, mention)).chain(std::iter::once_with(of_roots));
            if let Some(part) = choices.filter_map(|files| merged(&files, mention, limits).transpose()).next() {
                *mention.iter().fold(&mut document, |value, key| &mut value[key]) = part?;
            }
        }
        Ok(document)
    }

    /// The files that may hold something at `mention`, if `data` starts at the folder `start`.
    fn reaching(&self, start: &[String], mention: &[String]) -> Vec<Placed<'_>> {
        let end = [start, mention].concat();
        let above = (start.len()..end.len()).filter_map(|length| self.in_folders.get_key_value(&end[..length]));
        let below = self.in_folders.range(end.clone()..).take_while(|(folder, _)| folder.starts_with(&end));
        let skipped = start.len();
        above
            .chain(below)
            .flat_map(|(folder, files)| files.iter().map(move |file| (file, &folder[skipped..])))
            .collect()
    }
}

impl DataFile {
    fn value(&self, limits: &Limits) -> Result<Option<&Value>, Error> {
        let read = || match self.found.read(limits).and_then(|file| file.first_document()) {
            Err(error) if !self.is_meant => {
                terminal::warn(format_args!("{}; the Rego tests get no data from this file", error.brief()));
                Ok(None)
            }
            result => result,
        };
        self.value.get_or_init(read).as_ref().map(Option::as_ref).map_err(Clone::clone)
    }
}

/// What `files` together hold at `mention`.
fn merged(files: &[Placed], mention: &[String], limits: &Limits) -> anyhow::Result<Option<Value>> {
    let mut whole = None;
    let mut sources: Vec<(&DataFile, Value)> = Vec::new();
    for &(file, place) in files {
        // `data` itself is an object.
        let Some(value) = file.value(limits)?.filter(|value| value.is_object() || !place.is_empty()) else { continue };
        let inside = mention.iter().skip(place.len()).try_fold(value, |value, key| value.get(key));
        let wrap = |part, key: &String| Value::Object(Map::from_iter([(key.clone(), part)]));
        let Some(part) = inside.map(|part| place.iter().skip(mention.len()).rev().fold(part.clone(), wrap)) else {
            continue;
        };
        let clash = merge(whole.get_or_insert_with(|| part.clone()), &part);
        // Manifests in one folder differ in `kind` and `metadata`. That matters only to Rego that names the very key.
        let is_manifest = value.get("apiVersion").and(value.get("kind")).is_some() && !file.is_meant;
        if let Some(keys) = clash.filter(|keys| keys.is_empty() || !is_manifest) {
            let has_it = |(_, part): &&(_, Value)| keys.iter().try_fold(part, |value, key| value.get(key)).is_some();
            let other = sources.iter().find(has_it).map_or(file, |(other, _)| other);
            let path = [&["data".to_owned()], mention, &keys].concat().join(".");
            bail!("{} and {} give {path} different values", other.found.path.display(), file.found.path.display());
        }
        sources.push((file, part));
    }
    Ok(whole)
}

/// Adds what `whole` lacks. Returns the first path at which the two have different values.
fn merge(whole: &mut Value, part: &Value) -> Option<Vec<String>> {
    let (Value::Object(entries), Value::Object(more)) = (&mut *whole, part) else {
        return (whole != part).then(Vec::new);
    };
    let mut clash = None;
    for (key, value) in more {
        let inner = merge(entries.entry(key).or_insert_with(|| value.clone()), value);
        clash = clash.or(inner.map(|keys| [vec![key.clone()], keys].concat()));
    }
    clash
}
