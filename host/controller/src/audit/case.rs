//! What audit has found.

use std::{collections::HashMap, sync::Arc};

use kube::api::ApiResource;
use sha2::{Digest, Sha256};
use witgate_api::{model::Id, resources::Action};

/// One result must fit into a Report, however it is escaped.
const LONGEST_MESSAGE: usize = 16 << 10;
/// About what a result takes in a Report besides its texts.
const OVERHEAD: usize = 300;

/// One message of one policy about one object.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Outcome {
    pub policy: Arc<Id>,
    /// None if it may quote a Secret.
    pub message: Option<Box<str>>,
    /// Whether the message may quote another namespace than the object's.
    pub(crate) is_foreign: bool,
    pub(crate) is_error: bool,
    /// The strictest.
    pub action: &'static str,
    pub waiver: Option<Box<str>>,
}

impl Outcome {
    pub(crate) fn new(policy: &Arc<Id>, action: Option<Action>, message: &str) -> Self {
        Self {
            policy: policy.clone(),
            message: Some(cut(message, LONGEST_MESSAGE).into()),
            is_foreign: false,
            is_error: false,
            action: action.unwrap_or_default().name(),
            waiver: None,
        }
    }

    pub fn text(&self) -> &str {
        self.message.as_deref().unwrap_or("the message is withheld, since it may quote a Secret")
    }

    /// As Reports call it.
    pub(crate) fn result(&self) -> &'static str {
        match self {
            Self { waiver: Some(_), .. } => "skip",
            Self { is_error: true, .. } => "error",
            _ if self.action == Action::Warn.name() => "warn",
            _ => "fail",
        }
    }
}

/// An object that has results. Without a name, it stands for a kind that cannot be read.
#[derive(Debug, PartialEq, Eq)]
pub struct Case {
    pub kind: Arc<ApiResource>,
    pub name: Box<str>,
    pub(crate) uid: Box<str>,
    /// Sorted, and never empty.
    pub(crate) outcomes: Box<[Outcome]>,
    /// Decides which Report it is in, and so must not change between releases.
    pub(crate) place: u32,
}

impl Case {
    pub(crate) fn new(kind: &Arc<ApiResource>, name: &str, uid: &str, mut outcomes: Vec<Outcome>) -> Option<Arc<Self>> {
        (!outcomes.is_empty()).then(|| {
            outcomes.sort();
            let digest = Sha256::digest(format!("{}/{}/{name}", kind.group, kind.kind));
            let place = u32::from_be_bytes(std::array::from_fn(|index| digest[index]));
            Arc::new(Self { kind: kind.clone(), name: name.into(), uid: uid.into(), outcomes: outcomes.into(), place })
        })
    }

    /// The bytes of one of its results as the API server stores it, which takes six for some characters.
    pub(crate) fn weight_of(&self, outcome: &Outcome) -> usize {
        let escaped =
            |byte: u8| if matches!(byte, ..b' ' | b'"' | b'\\' | b'<' | b'>' | b'&' | 0x7f..) { 6 } else { 1 };
        let waiver = outcome.waiver.as_deref().unwrap_or_default();
        let names = self.name.len() + self.kind.api_version.len() + outcome.policy.name.len() + waiver.len();
        OVERHEAD + names + outcome.text().bytes().map(escaped).sum::<usize>()
    }

    pub(crate) fn weight(&self) -> usize {
        self.outcomes.iter().map(|outcome| self.weight_of(outcome)).sum()
    }
}

/// One owner's cases in one namespace, in a fixed order.
pub(crate) type Sheet = Arc<[Arc<Case>]>;

/// By namespace, which is empty for cluster-scoped objects. No sheet is empty.
pub(crate) type Sheets = HashMap<String, Sheet>;

/// At most `most` bytes, of which the last three say that something is missing.
pub fn cut(text: &str, most: usize) -> String {
    if text.len() <= most { text.to_owned() } else { format!("{}...", &text[..text.floor_char_boundary(most - 3)]) }
}

#[cfg(test)]
pub(crate) mod tests {
    use k8s_openapi::api::core::v1::Pod;

    use super::*;

    pub(crate) fn id(name: &str) -> Arc<Id> {
        Arc::new(Id { kind: "Checked".to_owned(), namespace: None, name: name.to_owned() })
    }

    /// A Pod that the policy `p` objects to.
    pub(crate) fn case(name: &str, messages: &[&str]) -> Arc<Case> {
        let outcomes = messages.iter().map(|message| Outcome::new(&id("p"), None, message)).collect();
        Case::new(&Arc::new(ApiResource::erase::<Pod>(&())), name, "uid", outcomes).unwrap()
    }

    #[test]
    fn a_text_is_cut_between_characters() {
        assert_eq!([cut("abcdef", 6), cut("abcdefg", 6), cut("abéefg", 6)], ["abcdef", "abc...", "ab..."]);
    }
}
