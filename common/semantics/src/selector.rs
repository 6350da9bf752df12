//! The text form of label selectors, which in a cluster the API server parses.

use crate::names::{self, quoted};

#[derive(Clone, Debug, Default)]
pub struct Selector(Vec<Term>);

#[derive(Clone, Debug)]
struct Term {
    key: String,
    /// `None` means that the label may have any value.
    values: Option<Vec<String>>,
    /// Whether an object must have such a label, or must not.
    is_wanted: bool,
}

impl Selector {
    /// `label` gives the value of one of the object's labels.
    pub fn matches<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.0.iter().all(|Term { key, values, is_wanted }| {
            let is_listed = |value| values.as_ref().is_none_or(|values| values.iter().any(|listed| listed == value));
            label(key).is_some_and(is_listed) == *is_wanted
        })
    }

    pub fn selects_all(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the API server would take its keys and values.
    pub fn is_valid(&self) -> bool {
        let is_name = |text: &str| {
            let is_edge = |c: char| c.is_ascii_alphanumeric();
            text.len() <= 63 && text.starts_with(is_edge) && text.ends_with(is_edge) && !text.contains('/')
        };
        let is_key = |key: &str| match key.split_once('/') {
            Some((prefix, name)) => names::is_subdomain(prefix) && is_name(name),
            None => is_name(key),
        };
        let is_value = |value: &String| value.is_empty() || is_name(value);
        self.0.iter().all(|term| is_key(&term.key) && term.values.iter().flatten().all(is_value))
    }

    /// Each label that a selected object must have, with the values that it may have. None stands for any.
    pub(crate) fn required(&self) -> impl Iterator<Item = (&str, Option<&[String]>)> {
        self.0.iter().filter(|term| term.is_wanted).map(|term| (term.key.as_str(), term.values.as_deref()))
    }
}

pub fn parse(text: &str) -> Result<Selector, String> {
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
mod tests {
    use super::*;

    #[test]
    fn a_selector_that_the_api_server_refuses_is_not_valid() {
        for text in ["", "a", "a=", "x.io/a in (b,C_1),!d"] {
            assert!(parse(text).unwrap().is_valid(), "{text}");
        }
        for text in ["-a", "a=b/c", "a=b.", "X.io/a", "a/b/c", &format!("a={}", "b".repeat(64))] {
            assert!(!parse(text).unwrap().is_valid(), "{text}");
        }
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn two_selectors_with_a_comma_between_them_select_what_both_do() {
        let samples = ["a=b", "a in (b, c),!d", "x.io/e != f , a", "a notin (b),a==c"];
        let objects: [&[(&str, &str)]; 3] = [&[], &[("a", "b")], &[("a", "c"), ("d", "")]];
        let generate = |random: &mut witgate_fuzz::Random| random.edited(&samples, "a b , ( ) = ! · ·in· notin é");
        witgate_fuzz::run("label selectors", 3_000, generate, |text: &String| {
            let Some(selector) = parse(text).ok().filter(|_| !text.trim().is_empty()) else { return false };
            let (other, both) = (parse(samples[1]).unwrap(), parse(&format!("{text},{}", samples[1])).unwrap());
            for labels in objects {
                let label = |key: &str| labels.iter().find(|label| label.0 == key).map(|label| label.1);
                assert_eq!(both.matches(label), selector.matches(label) && other.matches(label));
            }
            true
        });
    }
}
