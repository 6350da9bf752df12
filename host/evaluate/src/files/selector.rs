//! The text form of label selectors, which in a cluster the API server parses.

use kube::core::{Expression, Selector};

use crate::{WorldError, names::quoted};

pub(super) fn parse(text: &str) -> Result<Selector, WorldError> {
    if text.trim().is_empty() {
        return Ok(Selector::default());
    }
    let mut in_list = false;
    let ends_term = |c| {
        in_list = (in_list || c == '(') && c != ')';
        c == ',' && !in_list
    };
    let terms: Option<Selector> = text.split(ends_term).map(|term| expression(term.trim())).collect();
    terms.ok_or_else(|| WorldError::Refused(format!("{} is not a label selector", quoted(text))))
}

fn expression(term: &str) -> Option<Expression> {
    if let Some((head, list)) = term.split_once('(') {
        let values = list.strip_suffix(')')?.split(',').map(word).collect::<Option<_>>()?;
        return match head.trim_end().rsplit_once(' ')? {
            (name, "in") => Some(Expression::In(key(name)?, values)),
            (name, "notin") => Some(Expression::NotIn(key(name)?, values)),
            _ => None,
        };
    }
    if let Some((name, value)) = term.split_once("!=") {
        return Some(Expression::NotEqual(key(name)?, word(value)?));
    }
    if let Some((name, value)) = term.split_once("==").or_else(|| term.split_once('=')) {
        return Some(Expression::Equal(key(name)?, word(value)?));
    }
    match term.strip_prefix('!') {
        Some(name) => key(name).map(Expression::DoesNotExist),
        None => key(term).map(Expression::Exists),
    }
}

fn word(text: &str) -> Option<String> {
    let text = text.trim();
    text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c)).then(|| text.to_owned())
}

fn key(text: &str) -> Option<String> {
    word(text).filter(|key| !key.is_empty())
}
