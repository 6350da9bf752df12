//! The regular expressions of a schema.

#[cfg(not(target_arch = "wasm32"))]
pub(super) use exact::{Regex, build};
#[cfg(target_arch = "wasm32")]
pub(super) use small::{Regex, build};

#[cfg(not(target_arch = "wasm32"))]
mod exact {
    pub(crate) use regex::Regex;

    /// None if it compiles to more than `size`.
    pub(crate) fn build(pattern: &str, size: usize) -> Result<Option<Regex>, String> {
        let build = |pattern: &str| regex::RegexBuilder::new(pattern).size_limit(size).build();
        // The API server reads a CRD's patterns as Go does, which takes more for literal text.
        let as_go = |error| match (&error, witgate_go_regex::translate(pattern)) {
            (regex::Error::Syntax(_), Ok(translated)) => build(&translated),
            _ => Err(error),
        };
        match build(pattern).or_else(as_go) {
            Ok(regex) => Ok(Some(regex)),
            Err(regex::Error::CompiledTooBig(_)) => Ok(None),
            Err(error) => Err(error.to_string()),
        }
    }
}

/// Unicode's tables would add a megabyte to every built component, so what needs them counts as a match.
#[cfg(target_arch = "wasm32")]
mod small {
    pub(crate) struct Regex(Option<regex_lite::Regex>);

    impl Regex {
        pub(crate) fn is_match(&self, text: &str) -> bool {
            let needs_tables = |regex: &regex_lite::Regex| {
                let classes = [r"\w", r"\d", r"\s", r"\b", "(?i"];
                !text.is_ascii() && classes.iter().any(|class| regex.as_str().to_ascii_lowercase().contains(class))
            };
            self.0.as_ref().is_none_or(|regex| needs_tables(regex) || regex.is_match(text))
        }
    }

    pub(crate) fn build(pattern: &str, _size: usize) -> Result<Option<Regex>, String> {
        Ok(Some(Regex(regex_lite::Regex::new(pattern).ok())))
    }
}
