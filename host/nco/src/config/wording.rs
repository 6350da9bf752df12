//! Messages name the fields of a WasmTemplate. A config's author needs the config's.

/// Messages name a field as `spec.size`, which excludes nothing as it stands.
const EXCLUDED_PATHS: &str = "excludedPaths, with a leading dot";

const COUNTERPARTS: [(&str, &str); 7] = [
    ("spec.forEach.", "spec."),
    ("narrow spec.forEach", "narrow its selectors"),
    ("spec.forEach:", "its subjects:"),
    ("spec.ignore", EXCLUDED_PATHS),
    ("spec.recreateFor", EXCLUDED_PATHS),
    ("spec.allowDeletionOf", "the chart's nco.allowDeletionOf"),
    ("create it, or change spec.serviceAccountName", "install witgate's chart with an nco.mode other than off"),
];

/// `message` as it applies to a config.
pub fn reword(message: &str) -> String {
    COUNTERPARTS.iter().fold(message.to_owned(), |message, (ours, theirs)| message.replace(ours, theirs))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn advice_to_exclude_a_field_tells_of_the_dot_that_it_needs() {
        for field in ["spec.ignore", "spec.recreateFor"] {
            let advice = format!("list roleRef in {field}");
            assert_eq!(reword(&advice), "list roleRef in excludedPaths, with a leading dot");
        }
    }
}
