//! What policies decided: for the log, and for their owners to read and replay.
//!
//! A decision is cut down to what its readers may see before it is kept, so no later step can leak the rest. All views
//! of a decision have the same id.

mod answer;
mod log;
mod query;
mod recent;
mod replay;

pub(crate) use answer::REPLICA_PATH;
pub(super) use answer::{Followers, ReplicaRoute, answer_query};
use jiff::Timestamp;
pub use log::DecisionLog;
pub use query::{Answer, AskError, PolicyName, Query, Selection};
pub(super) use recent::{Origin, RecentDecisions, Record, TenantPolicy};
pub(super) use replay::RecordedPolicy;
pub use replay::{Replay, ReplayError};
use serde::{Deserialize, Serialize};
use witgate_api::{
    model::{Id, Point},
    resources::{Action, Operation},
};
use witgate_evaluate::{Failure, Finding, Review, SyncedData};

const MESSAGES: usize = 20;
const MESSAGE_BYTES: usize = 1 << 10;
const LOG_BYTES: usize = 8 << 10;
const PATCH_LINES: usize = 40;
const NAME_BYTES: usize = 320;

/// What one policy made of one request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Decision {
    pub id: String,
    pub time: Timestamp,
    pub replica: String,
    pub outcome: Outcome,
    /// The action that held for the request, even if the violation was waived.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub action: Option<Action>,
    pub policy: Id,
    pub digest: String,
    pub operation: Operation,
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
    pub user: String,
    pub messages: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
    /// What its patch changes, as the lines of a diff. Only the outcome `patched` says that it was applied.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub patch: Vec<String>,
    /// The end of what the guest logged.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub log: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiver: Option<String>,
    /// Why the guest's own words are left out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub withheld: Option<String>,
    pub replayable: bool,
    /// Given only for a decision that is asked for by its id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replay: Option<Replay>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[value(rename_all = "lower")]
pub enum Outcome {
    Denied,
    Warned,
    DryRun,
    Waived,
    Patched,
    // The policy only logged.
    Allowed,
}

/// Who will read a decision.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Audience {
    /// Whoever administers the policy, and so may act as its ServiceAccount.
    Owner,
    /// Whoever may read the policy's Events or status, or the controller's log.
    Reader,
    /// The tenant whose request a cluster policy judged.
    Requester,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Self::Denied => "denied",
            Self::Warned => "warned",
            Self::DryRun => "dryrun",
            Self::Waived => "waived",
            Self::Patched => "patched",
            Self::Allowed => "allowed",
        }
    }

    fn of(finding: &Finding) -> Self {
        match finding.enforcement().actions(Point::Admission).next() {
            _ if finding.patched.as_ref().is_some_and(|patched| patched.is_applied) => Self::Patched,
            _ if !finding.objects() && finding.patched.is_none() => Self::Allowed,
            _ if finding.waiver.is_some() => Self::Waived,
            Some(Action::Deny) => Self::Denied,
            Some(Action::Warn) => Self::Warned,
            Some(Action::Dryrun) | None => Self::DryRun,
        }
    }
}

impl Decision {
    fn new(
        id: &str,
        replica: &str,
        review: &Review,
        finding: &Finding,
        synced_data: &SyncedData,
        audience: Audience,
    ) -> Self {
        let withheld = if involves_secret(review, finding) || synced_data.shows(&finding.policy, "v1", "Secret") {
            Some("the policy was shown a Secret")
        } else if audience != Audience::Owner
            && (finding.answers.iter().any(|one| !one.is_public()) || finding.policy.reads_inventory())
        {
            Some("the policy read other objects")
        } else {
            None
        };
        let mut said = finding.messages();
        let messages = said.by_ref().take(finding.violations.len()).take(MESSAGES).filter(|_| withheld.is_none());
        let messages = messages.map(|message| truncate(&message, MESSAGE_BYTES)).collect();
        let failure = finding.error.as_ref().zip(said.last()).map(|(failure, message)| match failure {
            // These hold none of the guest's words, nor anything about a cluster policy's lookups or source.
            Failure::Breach(_) | Failure::TenantMemory(_) | Failure::Thread(_) => truncate(&message, MESSAGE_BYTES),
            _ if withheld.is_none() && audience != Audience::Requester => truncate(&message, MESSAGE_BYTES),
            _ => "the policy failed".to_owned(),
        });
        let log = if withheld.is_none() && audience == Audience::Owner { finding.log.as_str() } else { "" };
        // Others may have no right to read the object.
        let changes = finding.patched.iter().filter(|_| withheld.is_none()).flat_map(|patched| &*patched.changes);
        let mut lines = changes.flat_map(|change| change.diff_lines(audience == Audience::Owner));
        let mut patch: Vec<_> = lines.by_ref().take(PATCH_LINES).map(|line| truncate(&line, MESSAGE_BYTES)).collect();
        patch.extend(lines.next().map(|_| "…".to_owned()));
        Self {
            patch,
            time: Timestamp::try_from(finding.now).unwrap_or_default(),
            outcome: Outcome::of(finding),
            action: finding.enforcement().actions(Point::Admission).next(),
            digest: finding.policy.digest().to_owned(),
            messages,
            failure,
            log: log[log.ceil_char_boundary(log.len().saturating_sub(LOG_BYTES))..].to_owned(),
            waiver: finding.waiver.clone(),
            withheld: withheld.map(str::to_owned),
            ..Self::denial(id, replica, review, finding.policy.id().clone())
        }
    }

    /// A denial that has no message yet.
    fn denial(id: &str, replica: &str, review: &Review, policy: Id) -> Self {
        Self {
            id: id.to_owned(),
            time: Timestamp::now(),
            replica: replica.to_owned(),
            outcome: Outcome::Denied,
            action: Some(Action::Deny),
            policy,
            digest: String::new(),
            operation: review.operation(),
            kind: truncate(review.kind(), NAME_BYTES),
            namespace: review.namespace().map(|namespace| truncate(namespace, NAME_BYTES)),
            name: truncate(review.name(), NAME_BYTES),
            user: truncate(review.user(), NAME_BYTES),
            messages: Vec::new(),
            failure: None,
            patch: Vec::new(),
            log: String::new(),
            waiver: None,
            withheld: None,
            replayable: false,
            replay: None,
        }
    }

    /// Such as `CREATE Pod team-a/web`.
    pub fn request(&self) -> String {
        let namespace = self.namespace.as_ref().map(|namespace| format!("{namespace}/")).unwrap_or_default();
        format!("{} {} {namespace}{}", self.operation.name(), self.kind, self.name)
    }

    /// The messages, the failure, the patch and the remarks, without the log.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        let left_out = if self.outcome == Outcome::Patched { "the patch is" } else { "messages are" };
        let withheld = self.withheld.iter().map(move |why| format!("({left_out} left out, since {why})"));
        let waiver = self.waiver.iter().map(|waiver| format!("(waived by {waiver})"));
        self.messages.iter().chain(&self.failure).chain(&self.patch).cloned().chain(withheld).chain(waiver)
    }

    /// About how many bytes the decision's texts take.
    fn weight(&self) -> usize {
        let Self { id, replica, policy, digest, kind, name, user, log, .. } = self;
        let optional = [&self.failure, &self.namespace, &self.waiver, &self.withheld, &policy.namespace];
        let always = [id, replica, &policy.kind, &policy.name, digest, kind, name, user, log];
        self.messages
            .iter()
            .chain(&self.patch)
            .chain(optional.into_iter().flatten())
            .chain(always)
            .map(String::len)
            .sum()
    }
}

fn involves_secret(review: &Review, finding: &Finding) -> bool {
    review.kind() == "Secret" || finding.answers.iter().any(|answer| answer.query.kind == "Secret")
}

fn truncate(text: &str, bytes: usize) -> String {
    if text.len() <= bytes { text.to_owned() } else { format!("{}…", &text[..text.floor_char_boundary(bytes)]) }
}
