use std::{borrow::Cow, sync::Arc, time::SystemTime};

use kube::core::Selector;
use serde::{Deserialize, Serialize};
use witgate_api::{
    model::{Enforcement, Id, Point},
    resources::Action,
};
use witgate_limits::{Breach, Limit};
use witgate_sandbox::{CallError, Violation};
use witgate_semantics::{claims, lookup, patch};

use crate::{Answer, ChangeLog, LoadedPolicy, Lookup, WorldError, quota::Reservation};

/// What one policy had to say about one review. A policy that allows silently leaves none. Violations that are waived or
/// tolerated one by one are in further findings of the same policy.
#[derive(Clone, Debug)]
pub struct Finding {
    pub policy: Arc<LoadedPolicy>,
    /// Ordered by message.
    pub violations: Vec<Violation>,
    pub error: Option<Failure>,
    /// The PolicyWaiver that takes its effect away.
    pub waiver: Option<String>,
    /// Whether its violations are old ones, which `existingViolations: Allow` turns into warnings.
    pub is_existing: bool,
    /// The messages of the same call's violations that are in other findings.
    pub other_messages: Vec<String>,
    /// The policy's action for this object once its date has passed.
    pub(crate) final_action: Option<Action>,
    pub log: String,
    /// What a mutator's patch changes.
    pub patched: Option<Patched>,
    /// What the policy looked up.
    pub answers: Vec<Answer>,
    /// The messages of those violations that other objects' claims have caused.
    pub clashes: Vec<String>,
    /// The request as the policy saw it, but for `earlier_changes`. With `now` and `answers` this replays the call; the
    /// seed follows from the uid.
    pub input: Arc<str>,
    /// What the mutators before it had changed in the object of `input`.
    pub earlier_changes: ChangeLog,
    pub now: SystemTime,
    /// The expansion that made the object, where it is not the review's own.
    pub implied_by: Option<Arc<LoadedPolicy>>,
    /// Counts a large finding against its tenant for as long as it lives.
    pub(crate) _reservation: Option<Arc<Reservation>>,
}

#[derive(Clone, Debug)]
pub struct Patched {
    /// Never empty.
    pub changes: Arc<[patch::Change]>,
    /// False under `dryrun` or a waiver.
    pub is_applied: bool,
}

impl Finding {
    /// What it leads to unless it is waived: the policy's action for this object and at this time. An old violation only
    /// warns, and the expansion that implied the finding may have an action of its own.
    pub fn enforcement(&self) -> Cow<'_, Enforcement> {
        let of_expansion = || self.implied_by.as_ref()?.policy().expansion()?.action;
        match self.is_existing.then_some(Action::Warn).or_else(of_expansion) {
            Some(action) => Cow::Owned(Enforcement::Everywhere(action)),
            None => self.policy.enforcement_at(self.final_action, self.now),
        }
    }

    /// Why a policy that denies only warns of it, as a suffix for its messages. Otherwise empty.
    pub fn remark(&self) -> Cow<'static, str> {
        match self.policy.policy().rollout.pending_date(self.now) {
            _ if self.is_existing => " (allowed as an existing violation)".into(),
            Some(date) if self.final_action == Some(Action::Deny) => format!(" (denied from {date})").into(),
            _ => "".into(),
        }
    }

    /// Moves the violations whose messages are chosen into a second finding. A failure stays.
    pub fn split_off(&mut self, mut is_chosen: impl FnMut(&str) -> bool) -> Option<Self> {
        let violations: Vec<_> = self.violations.extract_if(.., |violation| is_chosen(&violation.message)).collect();
        if violations.is_empty() {
            return None;
        }
        let log = if self.objects() { String::new() } else { std::mem::take(&mut self.log) };
        let mut part = Self { violations, error: None, log, ..self.clone() };
        part.other_messages.extend(self.violations.iter().map(|violation| violation.message.clone()));
        self.other_messages.extend(part.violations.iter().map(|violation| violation.message.clone()));
        Some(part)
    }

    /// Its violations and its failure, as users read them, each with its JSON details.
    pub fn results(&self) -> impl Iterator<Item = (Cow<'_, str>, Option<&str>)> {
        let violations = self.violations.iter().map(|found| (found.message.as_str().into(), found.details.as_deref()));
        let failure = self.error.iter().map(|error| match error {
            Failure::Reported(message) if self.policy.policy().conventions.reports_errors_as_failures => {
                format!("the policy failed: {message}")
            }
            Failure::Match(_) | Failure::Reported(_) => error.to_string(),
            _ => format!("the policy {error}"),
        });
        violations.chain(failure.map(|message| (message.into(), None))).map(|(message, details)| {
            match &self.implied_by {
                Some(expansion) => (format!("[Implied by {}] {message}", expansion.id().name).into(), details),
                None => (message, details),
            }
        })
    }

    pub fn messages(&self) -> impl Iterator<Item = Cow<'_, str>> {
        self.results().map(|(message, _)| message)
    }

    /// Whether it leads to `action`: it objects, is not waived, and it has that action at `point`.
    pub fn leads_to(&self, action: Action, point: Point) -> bool {
        self.objects() && self.waiver.is_none() && self.enforcement().includes(point, action)
    }

    /// Whether it holds a violation or a failure, and not just a log.
    pub fn objects(&self) -> bool {
        !self.violations.is_empty() || self.error.is_some()
    }

    pub(crate) fn has_unwaived_violations(&self) -> bool {
        !self.violations.is_empty() && self.waiver.is_none()
    }

    /// Whether both are one policy's, on the submitted object or on what one expansion made of it.
    pub(crate) fn is_of_same_policy(&self, other: &Self) -> bool {
        let [expansion, others] = [self, other].map(|finding| finding.implied_by.as_deref().map(LoadedPolicy::id));
        self.policy.id() == other.policy.id() && expansion == others
    }

    pub fn is_worth_keeping(&self) -> bool {
        self.objects() || !self.log.is_empty() || self.patched.is_some()
    }
}

/// As in Kubernetes, a CEL expression that cannot be evaluated is reported as a violation. It may hide any other.
pub(crate) fn is_cel_error(message: &str) -> bool {
    message.trim_start_matches('[').starts_with("expression '") && message.contains("' resulted in error: ")
}

/// Why a guest gave no usable answer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Breach(#[from] Breach),
    #[error("crashed: {0}")]
    Trap(String),
    /// The guest's own error.
    #[error("{0}")]
    Reported(String),
    #[error("is not loaded: {0}")]
    NotLoaded(String),
    #[error("unable to match constraints: {0}")]
    Match(String),
    #[error("made an invalid lookup: {0}")]
    Query(String),
    #[error("could not look up {lookup}: {cause}")]
    Lookup { lookup: Box<Lookup>, cause: WorldError },
    #[error("made an invalid claim: {0}")]
    InvalidClaim(String),
    #[error("could not check its keys: {0}")]
    Claims(WorldError),
    #[error("returned a patch that {0}")]
    Patch(String),
    #[error("returned a patch that would take the object out of the match of {}", .0.policy)]
    Dodge(Box<Dodged>),
    /// The failure of a declarative mutator or an expansion.
    #[error("{0}")]
    Rule(String),
    #[error("was stopped, since its namespace's requests hold more than their {0} MiB in lookups and results")]
    TenantMemory(usize),
    #[error("could not be given a thread: {0}")]
    Thread(String),
}

/// A cluster policy that a tenant's patch would escape. Labels are all of a match that a patch can change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dodged {
    pub(crate) policy: Id,
    pub(crate) labels: Selector,
}

impl Failure {
    pub(crate) fn of_lookup(lookup: &Lookup, cause: WorldError) -> Self {
        Self::Lookup { lookup: Box::new(lookup.clone()), cause }
    }

    /// Whether the same call could succeed later with nothing changed.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Breach(breach) => matches!(breach.limit, Limit::RequestTime | Limit::Queue),
            Self::Lookup { cause, .. } | Self::Claims(cause) => matches!(cause, WorldError::Unavailable(_)),
            Self::TenantMemory(_) | Self::Thread(_) => true,
            _ => false,
        }
    }
}

impl From<patch::Error> for Failure {
    fn from(error: patch::Error) -> Self {
        match error {
            patch::Error::Breach(breach) => Self::Breach(breach),
            patch::Error::Refused(problem) => Self::Patch(problem),
        }
    }
}

impl From<lookup::Error> for Failure {
    fn from(error: lookup::Error) -> Self {
        match error {
            lookup::Error::Breach(breach) => Self::Breach(breach),
            lookup::Error::Invalid(problem) => Self::Query(problem),
        }
    }
}

impl From<claims::Error> for Failure {
    fn from(error: claims::Error) -> Self {
        match error {
            claims::Error::Breach(breach) => Self::Breach(breach),
            claims::Error::Invalid(problem) => Self::InvalidClaim(problem),
        }
    }
}

impl From<CallError> for Failure {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Breach(breach) => Self::Breach(breach),
            CallError::Trap(cause) => Self::Trap(cause),
            CallError::Failed(message) => Self::Reported(message),
        }
    }
}
