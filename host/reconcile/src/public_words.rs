//! What may be said of an object that was rendered from a Secret.
//!
//! A template can rewrite a value in any way, so looking for the value would miss it. Instead a name is shown only if
//! each of its words is known from somewhere else, such as the template's own text.

use std::collections::{BTreeSet, HashSet};

use serde::{Deserialize, Serialize};

use crate::ObjectKey;

pub(crate) const HIDDEN: &str = "(hidden)";
/// Known to all, even where a template has no text.
const COMMON: [&str; 9] = ["annotations", "data", "labels", "metadata", "name", "roleRef", "rules", "spec", "subjects"];

/// The words in an object that are known to be no secret.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PublicWords(BTreeSet<Box<str>>);

pub(crate) fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty())
}

impl PublicWords {
    pub(crate) fn new(object: &str, public: &HashSet<&str>) -> Self {
        Self(words(object).filter(|word| public.contains(word)).map(Box::from).collect())
    }

    pub(crate) fn allows(&self, text: &str) -> bool {
        words(text).all(|word| self.0.contains(word) || COMMON.contains(&word))
    }

    pub(crate) fn name(&self, name: &str) -> String {
        if self.allows(name) { name } else { HIDDEN }.to_owned()
    }

    /// For an object of a kind that the cluster serves, which is no secret.
    pub(crate) fn key(&self, key: &ObjectKey) -> ObjectKey {
        let namespace = key.namespace.as_deref().map(|namespace| self.name(namespace));
        ObjectKey { namespace, name: self.name(&key.name), ..key.clone() }
    }

    /// A field's path, up to the first key or item that may be secret.
    pub(crate) fn path(&self, path: &str) -> String {
        let is_index = |step: &str| step.trim_end_matches(['.', '[']).strip_suffix(']').is_some_and(is_number);
        let steps = path.split_inclusive(['.', '[']);
        let shown: String = steps.take_while(|step| is_index(step) || self.allows(step)).collect();
        match shown.strip_suffix(['.', '[']) {
            _ if shown == path => shown,
            Some(parent) => format!("{parent}.{HIDDEN}"),
            None => HIDDEN.to_owned(),
        }
    }
}

/// Only short numbers count, since the API server writes a map's key in brackets too.
fn is_number(text: &str) -> bool {
    text.len() <= 2 && text.bytes().all(|byte| byte.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_made_of_public_words_is_shown() {
        let public = words("name: {{ team }}-pull, containers: [{name: web, image: {{ value }}}], team a").collect();
        let public_words = PublicWords::new("team-a-pull containers web image hunter2", &public);
        assert_eq!([public_words.name("team-a-pull"), public_words.name("pull-hunter2")], ["team-a-pull", HIDDEN]);
        for (path, shown) in [
            ("spec.containers[name=web].image", "spec.containers[name=web].image"),
            ("spec.containers[0].image", "spec.containers[0].image"),
            ("spec.containers[name=hunter2].image", "spec.containers.(hidden)"),
            ("data.hunter2", "data.(hidden)"),
            ("data[4711]", "data.(hidden)"),
            ("hunter2.data", HIDDEN),
        ] {
            assert_eq!(public_words.path(path), shown);
        }
    }
}
