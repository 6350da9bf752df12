//! The text form of label selectors, which in a cluster the API server parses.

use std::collections::BTreeMap;

use crate::names::quoted;

#[derive(Default)]
pub(super) struct Selector(Vec<Term>);

struct Term {
    key: String,
    /// `None` means that the label may have any value.
    values: Option<Vec<String>>,
    /// Whether an object must have such a label, or must not.
    is_wanted: bool,
}

impl Selector {
    pub(super) fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.0.iter().all(|Term { key, values, is_wanted }| {
            let is_listed = |value| values.as_ref().is_none_or(|values| values.contains(value));
            labels.get(key).is_some_and(is_listed) == *is_wanted
        })
    }
}

pub(super) fn parse(text: &str) -> Result<Selector, String> {
    if text.trim().is_empty() {
        return Ok(Selector::default());
    }
    let mut in_list = false;
    let ends_term = |c| {
        in_list = (in_list || c == '(') && c != ')';
        c == ',' && !in_list
    };
    let terms: Option<_> = text.split(ends_term).map(|text| term(text.trim())).collect();
    terms.map(Selector).ok_or_else(|| format!("{} is not a label selector", quoted(text)))
}

fn term(text: &str) -> Option<Term> {
    let (name, values, is_wanted) = if let Some((head, list)) = text.split_once('(') {
        let values = list.strip_suffix(')')?.split(',').map(word).collect::<Option<_>>()?;
        match head.trim_end().rsplit_once(' ')? {
            (name, operator @ ("in" | "notin")) => (name, Some(values), operator == "in"),
            _ => return None,
        }
    } else if let Some((name, value)) = text.split_once("!=") {
        (name, Some(vec![word(value)?]), false)
    } else if let Some((name, value)) = text.split_once("==").or_else(|| text.split_once('=')) {
        (name, Some(vec![word(value)?]), true)
    } else {
        text.strip_prefix('!').map_or((text, None, true), |name| (name, None, false))
    };
    Some(Term { key: key(name)?, values, is_wanted })
}

fn word(text: &str) -> Option<String> {
    let text = text.trim();
    text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c)).then(|| text.to_owned())
}

fn key(text: &str) -> Option<String> {
    word(text).filter(|key| !key.is_empty())
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn two_selectors_with_a_comma_between_them_select_what_both_do() {
        let samples = ["a=b", "a in (b, c),!d", "x.io/e != f , a", "a notin (b),a==c"];
        let labelled =
            |pairs: &[(&str, &str)]| pairs.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect();
        let objects: [BTreeMap<_, _>; 3] = [labelled(&[]), labelled(&[("a", "b")]), labelled(&[("a", "c"), ("d", "")])];
        let generate = |random: &mut witgate_fuzz::Random| random.edited(&samples, "a b , ( ) = ! · ·in· notin é");
        witgate_fuzz::run("label selectors", 3_000, generate, |text: &String| {
            let Some(selector) = parse(text).ok().filter(|_| !text.trim().is_empty()) else { return false };
            let (other, both) = (parse(samples[1]).unwrap(), parse(&format!("{text},{}", samples[1])).unwrap());
            assert!(
                objects
                    .iter()
                    .all(|labels| both.matches(labels) == (selector.matches(labels) && other.matches(labels)))
            );
            true
        });
    }
}
