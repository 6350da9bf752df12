//! Mutators and expansions. They are data and not code, so the host applies them itself.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::resources::{Action, Operation};

/// What a policy without a guest does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Rule {
    Edit(Edit),
    Expansion(Expansion),
}

/// One version of a kind.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ObjectType {
    pub group: String,
    pub version: String,
    pub kind: String,
}

impl ObjectType {
    pub fn api_version(&self) -> String {
        if self.group.is_empty() { self.version.clone() } else { format!("{}/{}", self.group, self.version) }
    }
}

/// A change at every place that a location leads to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edit {
    /// Narrows the policy's match, to CREATE or UPDATE of each type. None leaves it as it is.
    pub targets: Option<Vec<(ObjectType, Operation)>>,
    /// Starts with a field. An item is never followed by another.
    pub location: Vec<Step>,
    pub change: Change,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    pub to: Child,
    /// Goes on only where the child exists, or only where it does not. Otherwise a missing child is created.
    pub only_if_exists: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Child {
    Field(String),
    /// The items of a list whose `key` has this value, or with none all the items.
    Item {
        key: String,
        value: Option<Value>,
    },
}

impl fmt::Display for Child {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Field(name) => write!(f, ".{name}"),
            Self::Item { key, value: Some(value) } => write!(f, "[{key}: {value}]"),
            Self::Item { key, value: None } => write!(f, "[{key}: *]"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Change {
    Set(Value),
    /// Sets the object's own name.
    SetToName,
    SetToNamespace,
    /// Appends the values that a list lacks.
    Merge(Vec<Value>),
    /// Removes every copy of the values from a list.
    Prune(Vec<Value>),
    Image(ImageParts),
    /// Sets what a provider says, once all other changes have settled.
    External(External),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct External {
    pub provider: String,
    /// Asks about the requester's name, and not about the value at the location.
    pub of_user: bool,
    pub on_failure: OnFailure,
}

/// What happens where a provider gives no value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum OnFailure {
    Fail,
    Ignore,
    Use(String),
}

/// An image reference. In a [`Change`], an empty part is left as it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageParts {
    pub domain: String,
    pub path: String,
    /// With its `:` or `@`.
    pub tag: String,
}

impl ImageParts {
    /// Nothing is defaulted: `nginx` has no domain and no tag.
    pub fn parse(reference: &str) -> Self {
        let is_domain = |(first, _): &(&str, &str)| first.contains(['.', ':']) || *first == "localhost";
        let (domain, rest) = reference.split_once('/').filter(is_domain).unwrap_or(("", reference));
        let (path, tag) = rest.split_at(rest.find([':', '@']).unwrap_or(rest.len()));
        Self { domain: domain.to_owned(), path: path.to_owned(), tag: tag.to_owned() }
    }
}

/// Makes policies also check the object that a workload would create.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Expansion {
    pub parents: Vec<ObjectType>,
    /// The fields that lead to the child within its parent.
    pub source: Vec<String>,
    pub child: ObjectType,
    /// Replaces the action of whatever policy objects to the child.
    pub action: Option<Action>,
}
