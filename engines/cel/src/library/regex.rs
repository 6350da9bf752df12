//! `matches`, `find` and `findAll`.

use std::rc::Rc;

use cel::{
    Env,
    common::types::{CelInt, CelString},
};
use witgate_engine_kit::regex::{Regex, compile_with};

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

pub(super) fn compile(pattern: &str) -> Result<Rc<Regex>, String> {
    compile_with(pattern, translate)
}

/// `regex-lite` has no tables of Unicode, so its classes and its letters of either case are spelt out.
fn translate(pattern: &str) -> Result<String, String> {
    let translated = witgate_go_regex::translate(pattern).map_err(|error| error.to_string())?;
    let mut flags = translated.split("(?").skip(1).filter_map(|rest| rest.split([':', ')', '<']).next());
    if !translated.contains("\\p") && !translated.contains("\\P") && !flags.any(|flags| flags.contains('i')) {
        return Ok(translated);
    }
    // The parser's own message would quote the pattern, which may come from a Secret.
    regex_syntax::parse(&translated).map(|spelt| spelt.to_string()).map_err(|error| match error {
        regex_syntax::Error::Parse(error) => error.kind().to_string(),
        regex_syntax::Error::Translate(error) => error.kind().to_string(),
        _ => "it cannot be parsed".to_owned(),
    })
}

/// For the library's own patterns, which are valid.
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
