//! What audit has found.

use std::{collections::HashMap, sync::Arc};

use kube::api::ApiResource;
use sha2::{Digest, Sha256};
use witgate_api::{model::Id, resources::Action};

use super::{ObjectName, Status, fetch::Object};

/// One result must fit into a Report, however it is escaped.
const LONGEST_MESSAGE: usize = 16 << 10;
/// About what a result takes in a Report besides its texts.
const OVERHEAD: usize = 300;

/// One message of one policy about one object.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct AuditResult {
    pub policy: Arc<Id>,
    /// None if it may quote a Secret.
    pub message: Option<Box<str>>,
    /// Whether the message may quote another namespace than the object's.
    pub(crate) is_foreign: bool,
    pub(crate) is_error: bool,
    /// The strictest of the policy's actions.
    pub action: &'static str,
    pub waiver: Option<Box<str>>,
}

impl AuditResult {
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

    pub(crate) fn status(&self) -> Status {
        match self {
            Self { waiver: Some(_), .. } => Status::Skip,
            Self { is_error: true, .. } => Status::Error,
            _ if self.action == Action::Warn.name() => Status::Warn,
            _ => Status::Fail,
        }
    }
}

/// An object that has results. Without a name, it stands for a kind that cannot be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AuditedObject {
    pub kind: Arc<ApiResource>,
    pub name: Box<str>,
    pub(crate) uid: Box<str>,
    /// For a part of a workload, the owner that controls it.
    pub(crate) controller: Option<Box<ObjectName>>,
    /// Sorted, and never empty.
    pub(crate) results: Box<[AuditResult]>,
    /// Decides which Report it is in, and so must not change between releases.
    pub(crate) place: u32,
}

impl AuditedObject {
    pub(crate) fn new(kind: &Arc<ApiResource>, object: &Object, mut results: Vec<AuditResult>) -> Option<Arc<Self>> {
        (!results.is_empty()).then(|| {
            results.sort();
            let digest = Sha256::digest(format!("{}/{}/{}", kind.group, kind.kind, object.name));
            Arc::new(Self {
                kind: kind.clone(),
                name: object.name.as_str().into(),
                uid: object.uid.as_str().into(),
                controller: object.controller.clone().map(Box::new),
                results: results.into(),
                place: u32::from_be_bytes(std::array::from_fn(|index| digest[index])),
            })
        })
    }

    /// `results` are sorted.
    pub(crate) fn with_results(&self, results: Vec<AuditResult>) -> Option<Arc<Self>> {
        (!results.is_empty()).then(|| Arc::new(Self { results: results.into(), ..self.clone() }))
    }

    /// The bytes of one of its results as the API server stores it, which takes six for some characters.
    pub(crate) fn weight_of(&self, result: &AuditResult) -> usize {
        let escaped =
            |byte: u8| if matches!(byte, ..b' ' | b'"' | b'\\' | b'<' | b'>' | b'&' | 0x7f..) { 6 } else { 1 };
        let waiver = result.waiver.as_deref().unwrap_or_default();
        let names = self.name.len() + self.kind.api_version.len() + result.policy.name.len() + waiver.len();
        let controller = self.controller.iter().flat_map(|owner| [&*owner.group, &owner.kind, &owner.name]);
        OVERHEAD + names + controller.chain([result.text()]).flat_map(str::bytes).map(escaped).sum::<usize>()
    }

    pub(crate) fn weight(&self) -> usize {
        self.results.iter().map(|result| self.weight_of(result)).sum()
    }
}

/// One owner's objects with results in one namespace, in a fixed order.
pub(crate) type NamespaceResults = Arc<[Arc<AuditedObject>]>;

/// By namespace, which is empty for cluster-scoped objects. No value is empty.
pub(crate) type ResultsByNamespace = HashMap<String, NamespaceResults>;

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
    pub(crate) fn audited(name: &str, messages: &[&str]) -> Arc<AuditedObject> {
        let results = messages.iter().map(|message| AuditResult::new(&id("p"), None, message)).collect();
        let object = Object { name: name.to_owned(), ..Object::default() };
        AuditedObject::new(&Arc::new(ApiResource::erase::<Pod>(&())), &object, results).unwrap()
    }

    #[test]
    fn a_text_is_cut_between_characters() {
        assert_eq!([cut("abcdef", 6), cut("abcdefg", 6), cut("abéefg", 6)], ["abcdef", "abc...", "ab..."]);
    }
}
