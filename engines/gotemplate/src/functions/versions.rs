//! Ranges of semantic versions, read as loosely as Helm reads them.

use std::cmp::Ordering;

use witgate_engine_kit::regex::compile;

functions! {
    "semverCompare" => |range: &str, version: &str| is_in_range(range, version)?;
}

const LONGEST_VERSION: usize = 256;
const LONGEST_RANGE: usize = 512;
const MOST_ALTERNATIVES: usize = 32;

/// Each comes before those that it starts with.
const OPERATORS: [&str; 12] = ["!=", ">=", "=>", "<=", "=<", "~>", "=", ">", "<", "~", "^", ""];
const SPACES: [char; 5] = [' ', '\t', '\n', '\x0c', '\r'];

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Identifier<'a> {
    Number(u64),
    Word(&'a str),
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Stage<'a> {
    Prerelease(Vec<Identifier<'a>>),
    Release,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Version<'a> {
    numbers: [u64; 3],
    stage: Stage<'a>,
}

struct Bound<'a> {
    operator: &'a str,
    version: Version<'a>,
    /// How many numbers come before the first wildcard or the end.
    given: usize,
}

/// The version, and how many of its numbers were given.
fn parse_version(text: &str, has_wildcards: bool) -> Option<(Version<'_>, usize)> {
    let is_word = |word: &str| !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    let (rest, build) = text.split_once('+').unwrap_or((text, "none"));
    let (core, prerelease) = rest.split_once('-').map_or((rest, None), |(core, label)| (core, Some(label)));
    let parts: Vec<_> = core.strip_prefix('v').unwrap_or(core).split('.').collect();
    let is_allowed = |c: char| c.is_ascii_digit() || (has_wildcards && "xX*|".contains(c));
    let is_part = |part: &&str| !part.is_empty() && part.chars().all(is_allowed);
    if text.len() > LONGEST_VERSION || parts.len() > 3 || !parts.iter().all(is_part) || !build.split('.').all(is_word) {
        return None;
    }
    let given = parts.iter().take_while(|part| !matches!(**part, "x" | "X" | "*")).count();
    let mut numbers = [0; 3];
    for (number, part) in numbers.iter_mut().zip(&parts[..given]) {
        *number = part.parse().ok()?;
    }
    let is_padded = |word: &str| word.len() > 1 && word.starts_with('0') && word.chars().all(|c| c.is_ascii_digit());
    let stage = match prerelease {
        None => Stage::Release,
        Some(label) if label.split('.').any(|word| !is_word(word) || is_padded(word)) => return None,
        Some(label) => Stage::Prerelease(
            label.split('.').map(|word| word.parse().map_or(Identifier::Word(word), Identifier::Number)).collect(),
        ),
    };
    Some((Version { numbers, stage }, given))
}

/// Bounds that must all hold, with spaces or a comma between them.
fn parse_bounds(text: &str) -> Option<Vec<Bound<'_>>> {
    let mut bounds = Vec::new();
    for part in text.split(',') {
        let mut rest = Some(part.trim_matches(SPACES));
        while let Some(text) = rest {
            let operator = OPERATORS.into_iter().find(|operator| text.starts_with(operator))?;
            let text = text[operator.len()..].trim_start_matches(SPACES);
            let split = text.split_once(SPACES);
            let (version, given) = parse_version(split.map_or(text, |(version, _)| version), true)?;
            bounds.push(Bound { operator, version, given });
            rest = split.map(|(_, rest)| rest.trim_start_matches(SPACES));
        }
    }
    Some(bounds)
}

impl Bound<'_> {
    fn admits(&self, version: &Version<'_>) -> bool {
        let bound = &self.version;
        let given = self.given;
        let first = |count: usize| version.numbers[..count].cmp(&bound.numbers[..count]);
        let shares = |count: usize| version >= bound && first(count).is_eq();
        match (self.operator, given) {
            (">=" | "=>", _) => version >= bound,
            ("<", _) => version < bound,
            (">", 1 | 2) => first(given).is_gt(),
            (">", _) => version > bound,
            ("<=" | "=<", 3) => version <= bound,
            ("<=" | "=<", _) => first(if given == 1 { 1 } else { 2 }) != Ordering::Greater,
            ("!=", 1) => first(1).is_ne(),
            ("!=", 2) => first(2).is_ne() || version.stage != bound.stage,
            ("!=", _) => version != bound,
            ("^", 1 | 2) if bound.numbers[0] == 0 => shares(given),
            ("^", _) => shares(bound.numbers.iter().position(|number| *number > 0).map_or(3, |at| at + 1)),
            ("" | "=", 3) => version == bound,
            (_, 3) if bound.numbers == [0; 3] => version >= bound,
            _ => shares(given.min(2)),
        }
    }
}

/// `1 - 2` is short for `>= 1, <= 2`.
fn expand_hyphens(range: &str) -> Result<String, String> {
    if !range.split('-').skip(1).any(|after| after.starts_with(SPACES)) {
        return Ok(range.to_owned());
    }
    let number = "[0-9xX*|]+";
    let words = r"[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*";
    let version = format!(r"(v?{number}(?:\.{number}){{0,2}}(?:-{words})?(?:\+{words})?)");
    Ok(compile(&format!(r"\s*{version}\s+-\s+{version}\s*"))?.replace_all(range, ">= ${1}, <= ${2} ").into_owned())
}

fn is_in_range(range: &str, version: &str) -> Result<bool, String> {
    if range.len() > LONGEST_RANGE || range.split("||").count() > MOST_ALTERNATIVES {
        return Err(format!("a range has at most {LONGEST_RANGE} bytes and {MOST_ALTERNATIVES} alternatives"));
    }
    let expanded = expand_hyphens(range)?;
    let alternatives: Option<Vec<_>> = expanded.split("||").map(parse_bounds).collect();
    let alternatives = alternatives.ok_or("the range of versions is not valid")?;
    let (version, _) = parse_version(version, false).ok_or("the version is not a semantic version")?;
    Ok(alternatives.iter().any(|bounds| {
        // A prerelease counts only where a bound names one.
        let counts =
            version.stage == Stage::Release || bounds.iter().any(|bound| bound.version.stage != Stage::Release);
        counts && bounds.iter().all(|bound| bound.admits(&version))
    }))
}
