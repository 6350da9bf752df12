//! Messages name the fields of a WasmTemplate. A config's author needs the config's.

use super::Kind;

const COUNTERPARTS: [(&str, &str); 7] = [
    ("spec.forEach.", "spec."),
    ("narrow spec.forEach", "narrow its selectors"),
    ("spec.forEach:", "its subjects:"),
    ("spec.ignore", "excludedPaths"),
    ("spec.recreateFor", "excludedPaths"),
    ("spec.allowDeletionOf", "the chart's nco.allowDeletionOf"),
    ("create it, or change spec.serviceAccountName", "install witgate's chart with an nco.mode other than off"),
];

/// `message` as it applies to a template of `kind`.
pub fn reword(kind: &str, message: &str) -> String {
    let counterparts = COUNTERPARTS.iter().filter(|_| Kind::named(kind).is_some());
    counterparts.fold(message.to_owned(), |message, (ours, theirs)| message.replace(ours, theirs))
}
