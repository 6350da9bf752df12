//! Label selectors in `kubectl --selector` syntax, for lookups that are answered from fixtures.

use std::collections::BTreeMap;

pub(crate) fn matches(selector: &str, labels: &BTreeMap<String, String>) -> bool {
    let mut in_list = false;
    let separates = |character| {
        in_list = (in_list || character == '(') && character != ')';
        character == ',' && !in_list
    };
    selector.split(separates).map(str::trim).all(|term| term.is_empty() || holds(term, labels))
}

fn holds(term: &str, labels: &BTreeMap<String, String>) -> bool {
    let label = |key: &str| labels.get(key.trim()).map(String::as_str);
    if let Some((test, values)) = term.split_once('(') {
        let (key, operator) = test.trim().split_once(' ').unwrap_or_default();
        let listed = values.trim_end_matches(')').split(',').any(|value| label(key) == Some(value.trim()));
        listed == (operator.trim() == "in")
    } else if let Some((key, value)) = term.split_once("!=") {
        label(key) != Some(value.trim())
    } else if let Some((key, value)) = term.split_once("==").or_else(|| term.split_once('=')) {
        label(key) == Some(value.trim())
    } else if let Some(key) = term.strip_prefix('!') {
        label(key).is_none()
    } else {
        label(term).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_selects_as_kubectl_does() {
        let labels = BTreeMap::from([("app".to_owned(), "web".to_owned()), ("tier".to_owned(), "1".to_owned())]);
        for selector in ["", "app", "!x", "app=web", "app == web", "x!=y", "app in (db, web),tier=1", "x notin (y)"] {
            assert!(matches(selector, &labels), "{selector}");
        }
        for selector in ["x", "!app", "app=db", "app!=web", "app in (db)", "app notin (db,web)", "app=web,tier=2"] {
            assert!(!matches(selector, &labels), "{selector}");
        }
    }
}
