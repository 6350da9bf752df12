//! The one reader of users' files.
//!
//! [`read`] turns files, directories and standard input into [`Manifest`]s: Kubernetes objects that remember their
//! [`Site`]. Whoever finds a fault in one, however much later, gets the file, the line and a caret from that site.
//!
//! Scalars mean what `kubectl` takes them to mean, and [`to_yaml`] writes what it reads back unchanged. A path that is
//! named inside a file is opened through [`Site::open`], and cannot lead out of the project.

mod error;
mod file;
mod find;
mod objects;
mod pieces;
mod site;

use std::{
    path::Path,
    sync::atomic::{AtomicUsize, Ordering},
};

pub use error::Error;
pub use file::File;
pub use find::{Depth, Found, find, find_below, has_extension};
pub use objects::{Manifest, Manifests};
use rayon::prelude::*;
use serde_json::Value;
pub use site::Site;
use witgate_api::format::Formats;
use witgate_limits::Limits;
pub use witgate_yaml::to_string as to_yaml;

/// The path that stands for standard input.
pub const STDIN: &str = "-";

/// The annotation of an exported policy that is in force in spite of a mistake, for which files would refuse it.
pub const KEEPS_MISTAKES: &str = "export.witgate.dev/keeps-slips";

/// Bytes of memory that the aliases of all files together may take, beyond the allowance for each file's size.
const ALIAS_ALLOWANCE: usize = 4 * witgate_yaml::ALIAS_ALLOWANCE;

/// The objects in the given files and below the given directories, in order.
pub fn read(paths: &[impl AsRef<Path>], formats: &Formats, limits: &Limits) -> Result<Manifests, Error> {
    let excess = AtomicUsize::new(0);
    let spend = |found: &Found, bytes| match excess.fetch_add(bytes, Ordering::Relaxed) + bytes {
        0..=ALIAS_ALLOWANCE => Ok(()),
        _ => {
            let cause =
                format!("aliases expand past the limit of {} MiB for all files together", ALIAS_ALLOWANCE >> 20);
            Err(Error::in_file(found.path.display(), cause))
        }
    };
    let read = |found: &Found| {
        let file = spend(found, 0).and_then(|()| found.read(limits))?;
        // A project holds its CEL, or the capabilities file for its Rego, beside its objects.
        let is_no_object = |document: &Value| {
            (found.may_be_cel() && document.is_object() || document["builtins"].is_array())
                && document.get("apiVersion").or(document.get("kind")).is_none()
        };
        let manifests = file.manifests_where(formats, |document| !is_no_object(document))?;
        spend(found, file.excess()).map(|()| manifests)
    };
    let (found, directories) = find::walk(paths, Depth::All)?;
    let (components, texts): (Vec<_>, Vec<_>) = found.into_iter().partition(Found::is_component);
    let files: Vec<_> = match texts.as_slice() {
        [only] => vec![read(only)],
        several => {
            // Only the first fault is reported, so the files after one need not be read.
            let first_fault = AtomicUsize::new(usize::MAX);
            let until_fault = |(index, found)| {
                let note = |_: &Error| _ = first_fault.fetch_min(index, Ordering::Relaxed);
                (index < first_fault.load(Ordering::Relaxed)).then(|| read(found).inspect_err(note))
            };
            several.par_iter().enumerate().filter_map(until_fault).collect()
        }
    };
    Ok(Manifests { components, directories, ..files.into_iter().collect::<Result<_, _>>()? })
}

/// YAML documents, separated by `---`.
pub fn to_yaml_stream<'a>(values: impl IntoIterator<Item = &'a Value>) -> String {
    values.into_iter().map(to_yaml).collect::<Vec<_>>().join("---\n")
}

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;
