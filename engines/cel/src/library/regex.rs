//! `matches`, `find` and `findAll`.

use std::rc::Rc;

use cel::{
    Env,
    common::types::{CelInt, CelString},
};
use witgate_engine_kit::regex::Regex;
pub(super) use witgate_engine_kit::regex::unicode::compile;

use super::Declared;

pub(super) fn declare(environment: &mut Env) -> Declared {
    overloads! { environment;
        function "matches" => |text: CelString, pattern: CelString| compile(pattern)?.is_match(text);
        method "matches" => |text: CelString, pattern: CelString| compile(pattern)?.is_match(text);
        method "find" => |text: CelString, pattern: CelString| compile(pattern)?.find(text).map_or("", |found| found.as_str());
        method "findAll" => |text: CelString, pattern: CelString| find_all(text, pattern, -1)?;
        method "findAll" => |text: CelString, pattern: CelString, most: CelInt| find_all(text, pattern, *most.inner())?;
    }
    Ok(())
}

/// Compiles one of the library's own patterns, to match a whole text.
pub(super) fn whole(pattern: &str) -> Option<Rc<Regex>> {
    compile(&format!("^(?:{pattern})$")).ok()
}

pub(super) fn matches_whole(pattern: &str, text: &str) -> bool {
    whole(pattern).is_some_and(|regex| regex.is_match(text))
}

/// A negative `most` means all.
fn find_all(text: &str, pattern: &str, most: i64) -> Result<Vec<String>, String> {
    let regex = compile(pattern)?;
    Ok(regex
        .find_iter(text)
        .take(most.try_into().unwrap_or(usize::MAX))
        .map(|found| found.as_str().to_owned())
        .collect())
}
