//! Warnings about files. They go to standard error, each with its file and line, and never change the exit code.

use std::{collections::BTreeSet, sync::Mutex};

use witgate_api::{model::Id, resources::InvalidSpec};
use witgate_manifest::Error;

use super::Offline;
use crate::terminal;

/// Prints each warning once, though a suite loads the same file for many tests.
pub(crate) fn warn(warning: &Error) {
    static PRINTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let text = warning.brief();
    if PRINTED.lock().is_ok_and(|mut printed| printed.insert(text.clone())) {
        terminal::warn(text);
    }
}

impl Offline {
    /// A warning at a field of the manifest of a loaded policy or template.
    pub(crate) fn warn_about(&self, id: &Id, warning: InvalidSpec) {
        warn(&self.manifests[id].site.error(&warning.field, warning.problem));
    }
}
