use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Id, Principal, Rule, Source};
use crate::resources::{Action, Match, Operation};

/// A guest bound to parameters and to the requests that it judges.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Policy {
    pub id: Id,
    pub origin: Origin,
    pub source: Source,
    /// Always an object.
    pub parameters: Value,
    pub matches: Match,
    /// Narrows the operations at [`Point::Admission`] alone. Empty means all.
    pub admission_operations: Vec<Operation>,
    pub enforcement: Enforcement,
    pub service_account: Option<String>,
}

impl Policy {
    pub fn rule(&self) -> Option<&Rule> {
        match &self.source {
            Source::Rule(rule) => Some(rule),
            _ => None,
        }
    }

    pub fn principal(&self) -> Principal {
        Principal { owner: self.id.owner(), service_account: self.service_account.clone() }
    }
}

/// Whose conventions a policy was written for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    /// An object outside a request is judged as its CREATE.
    Witgate,
    /// An object outside a request has an empty operation.
    Gatekeeper,
}

/// Where a policy is evaluated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Point {
    Admission,
    Audit,
    /// From files, by `witgate test` and `verify`.
    Test,
}

/// What a violation leads to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Enforcement {
    Everywhere(Action),
    /// The policy is skipped at a point that has no action.
    Scoped(Vec<(Point, Action)>),
}

impl Enforcement {
    pub fn includes(&self, point: Point, action: Action) -> bool {
        match self {
            Self::Everywhere(own) => *own == action,
            Self::Scoped(scoped) => scoped.contains(&(point, action)),
        }
    }

    /// The actions at `point`, strictest first.
    pub fn actions(&self, point: Point) -> impl Iterator<Item = Action> {
        [Action::Deny, Action::Warn, Action::Dryrun].into_iter().filter(move |action| self.includes(point, *action))
    }
}
