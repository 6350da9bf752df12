//! Regular expressions in Go's syntax with some of Python's, and without Unicode classes.

pub mod unicode;

use std::{cell::RefCell, collections::BTreeMap, fmt::Display, rc::Rc};

use regex_lite::RegexBuilder;
pub use regex_lite::{Captures, Regex, escape};

/// The cache is emptied when it holds this many bytes of patterns, since they may come from requests.
const CACHED_TEXT: usize = 8 << 10;
/// Counted for each pattern on top of its text, and more for one with counted repetitions.
const ENTRY_COST: usize = 32;
/// Bytes of one compiled pattern, unless its translation is long.
const COMPILED_SIZE: usize = 1 << 20;
/// Each repeat of a class is a copy of its ranges, and Go allows 1,000 repeats of a class as long as `\p{L}`.
const COMPILED_SIZE_PER_BYTE: usize = 2 << 10;
const LARGEST_COMPILED_SIZE: usize = 8 << 20;

pub fn compile(pattern: &str) -> Result<Rc<Regex>, String> {
    compile_with(pattern, |pattern| witgate_go_regex::translate_leniently(pattern).map_err(|error| error.to_string()))
}

/// `translate` rewrites the pattern for `regex-lite`. An engine must use only one syntax, because the cache is shared.
fn compile_with(pattern: &str, translate: fn(&str) -> Result<String, String>) -> Result<Rc<Regex>, String> {
    thread_local!(static CACHE: RefCell<(BTreeMap<String, Rc<Regex>>, usize)> = RefCell::default());
    CACHE.with_borrow_mut(|(cache, cost)| {
        if let Some(regex) = cache.get(pattern) {
            return Ok(regex.clone());
        }
        let invalid = |cause: &dyn Display| format!("invalid regular expression: {cause}");
        let translated = translate(pattern).map_err(|error| invalid(&error))?;
        let size_limit =
            translated.len().saturating_mul(COMPILED_SIZE_PER_BYTE).clamp(COMPILED_SIZE, LARGEST_COMPILED_SIZE);
        let regex = RegexBuilder::new(&translated).size_limit(size_limit).build();
        let regex = Rc::new(regex.map_err(|error| invalid(&error))?);
        if *cost > CACHED_TEXT {
            (*cache, *cost) = Default::default();
        }
        *cost += pattern.len().max(translated.len() / 8) + ENTRY_COST * if pattern.contains('{') { 8 } else { 1 };
        cache.insert(pattern.to_owned(), regex.clone());
        Ok(regex)
    })
}
