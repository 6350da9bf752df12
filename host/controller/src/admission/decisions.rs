//! What policies recently decided, for their owners to read and replay.
//!
//! A decision is cut down to what its readers may see before it is kept, so no later step can leak the rest.

mod query;
mod replay;

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use jiff::Timestamp;
pub(crate) use query::REPLICA_PATH;
pub use query::{Answer, AskError, ask, ask_about_audit};
pub(super) use query::{ReplicaRoute, answer_query};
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
const NAME_BYTES: usize = 320;
const RING_ENTRIES: usize = 100;
const RING_BYTES: usize = 1 << 20;
const ALL_BYTES: usize = 32 << 20;

/// What one policy made of one request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Decision {
    pub id: String,
    pub time: Timestamp,
    pub replica: String,
    pub outcome: Outcome,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Denied,
    Warned,
    DryRun,
    Waived,
    /// The policy only logged.
    Allowed,
}

/// Who will read a decision.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Audience {
    /// Whoever administers the policy, and so may act as its ServiceAccount.
    Owner,
    /// Whoever may read the policy's Events or status.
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
            Self::Allowed => "allowed",
        }
    }

    fn of(finding: &Finding) -> Self {
        match finding.enforcement().actions(Point::Admission).next() {
            _ if !finding.objects() => Self::Allowed,
            _ if finding.waiver.is_some() => Self::Waived,
            Some(Action::Deny) => Self::Denied,
            Some(Action::Warn) => Self::Warned,
            Some(Action::Dryrun) | None => Self::DryRun,
        }
    }
}

impl Decision {
    pub(crate) fn new(
        replica: &str,
        review: &Review,
        finding: &Finding,
        synced_data: &SyncedData,
        audience: Audience,
    ) -> Self {
        let withheld = if involves_secret(review, finding) || synced_data.shows(&finding.policy, "v1", "Secret") {
            Some("the policy was shown a Secret")
        } else if audience != Audience::Owner && (!finding.answers.is_empty() || finding.policy.reads_inventory()) {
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
        Self {
            id: format!("{:012x}", rand::random::<u64>() >> 16),
            time: Timestamp::try_from(finding.now).unwrap_or_default(),
            replica: replica.to_owned(),
            outcome: Outcome::of(finding),
            policy: finding.policy.id().clone(),
            digest: finding.policy.digest().to_owned(),
            operation: review.operation(),
            kind: truncate(review.kind(), NAME_BYTES),
            namespace: review.namespace().map(|namespace| truncate(namespace, NAME_BYTES)),
            name: truncate(review.name(), NAME_BYTES),
            user: truncate(review.user(), NAME_BYTES),
            messages,
            failure,
            log: log[log.ceil_char_boundary(log.len().saturating_sub(LOG_BYTES))..].to_owned(),
            waiver: finding.waiver.clone(),
            withheld: withheld.map(str::to_owned),
            replayable: false,
            replay: None,
        }
    }

    /// Such as `CREATE Pod team-a/web`.
    pub fn request(&self) -> String {
        let namespace = self.namespace.as_ref().map(|namespace| format!("{namespace}/")).unwrap_or_default();
        format!("{} {} {namespace}{}", self.operation.name(), self.kind, self.name)
    }

    /// The messages, the failure and the remarks, without the log.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        let withheld = self.withheld.iter().map(|why| format!("(messages are left out, since {why})"));
        let waiver = self.waiver.iter().map(|waiver| format!("(waived by {waiver})"));
        self.messages.iter().chain(&self.failure).cloned().chain(withheld).chain(waiver)
    }

    /// About how many bytes the decision takes.
    fn weight(&self) -> usize {
        let texts =
            self.messages.iter().chain(&self.failure).chain([&self.log, &self.name, &self.user, &self.policy.name]);
        size_of::<Self>() + texts.map(String::len).sum::<usize>() + self.replay.as_ref().map_or(0, Replay::weight)
    }
}

fn involves_secret(review: &Review, finding: &Finding) -> bool {
    review.kind() == "Secret" || finding.answers.iter().any(|answer| answer.query.kind == "Secret")
}

fn truncate(text: &str, bytes: usize) -> String {
    if text.len() <= bytes { text.to_owned() } else { format!("{}…", &text[..text.floor_char_boundary(bytes)]) }
}

/// The recent decisions of one replica, in memory and bounded.
/// A namespace has two rings, so that a chatty policy's log lines do not push its denials out.
#[derive(Default)]
pub(crate) struct DecisionLog {
    rings: HashMap<(Readers, bool), Ring>,
    bytes: usize,
}

/// Who may read a decision.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Readers {
    /// The readers of witgate's own namespace.
    Cluster,
    /// The readers of the namespace with this UID. Its name may pass to another owner.
    Namespace(String),
}

pub(crate) struct LoggedDecision {
    pub(crate) decision: Decision,
    /// None for a cluster policy.
    pub(crate) policy: Option<TenantPolicy>,
}

/// Tells a tenant's policy from one of an earlier namespace of the same name.
#[derive(Clone)]
pub(crate) struct TenantPolicy {
    pub(crate) uid: String,
    pub(crate) created: Timestamp,
}

#[derive(Default)]
struct Ring {
    entries: VecDeque<(Arc<LoggedDecision>, usize)>,
    bytes: usize,
}

impl Ring {
    /// Returns the bytes that it freed.
    fn drop_oldest(&mut self) -> usize {
        let freed = self.entries.pop_front().map_or(0, |(_, bytes)| bytes);
        self.bytes -= freed;
        freed
    }
}

impl DecisionLog {
    pub(crate) fn add(&mut self, readers: Readers, recorded: LoggedDecision) {
        let bytes = recorded.decision.weight();
        let ring = self.rings.entry((readers, recorded.decision.outcome == Outcome::Allowed)).or_default();
        ring.entries.push_back((Arc::new(recorded), bytes));
        ring.bytes += bytes;
        self.bytes += bytes;
        while ring.entries.len() > RING_ENTRIES || ring.bytes > RING_BYTES {
            self.bytes -= ring.drop_oldest();
        }
        // The largest ring is halved, so a busy namespace cannot erase a quiet one's record.
        while self.bytes > ALL_BYTES {
            let Some(largest) = self.rings.values_mut().max_by_key(|ring| ring.bytes) else { break };
            let half = largest.bytes / 2;
            while largest.bytes > half {
                self.bytes -= largest.drop_oldest();
            }
            self.rings.retain(|_, ring| ring.bytes > 0);
        }
    }

    pub(crate) fn forget(&mut self, readers: &Readers) {
        for allowed in [false, true] {
            self.bytes -= self.rings.remove(&(readers.clone(), allowed)).map_or(0, |ring| ring.bytes);
        }
    }

    fn of(&self, readers: &Readers) -> impl Iterator<Item = &Arc<LoggedDecision>> {
        let rings = [false, true].map(|allowed| self.rings.get(&(readers.clone(), allowed)));
        rings.into_iter().flatten().flat_map(|ring| &ring.entries).map(|(recorded, _)| recorded)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn decision(outcome: &str, bytes: usize) -> LoggedDecision {
        let fields = json!({
            "id": "1", "time": "2030-01-01T00:00:00Z", "replica": "", "outcome": outcome, "digest": "",
            "policy": {"kind": "WasmPolicy", "name": "a"}, "operation": "CREATE", "kind": "Pod", "name": "", "user": "",
            "messages": [], "replayable": false,
        });
        let decision = Decision { log: "x".repeat(bytes), ..serde_json::from_value(fields).unwrap() };
        LoggedDecision { decision, policy: None }
    }

    #[test]
    fn neither_log_lines_nor_busy_neighbours_erase_a_denial() {
        let (mut record, quiet) = (DecisionLog::default(), Readers::Namespace("quiet".to_owned()));
        record.add(quiet.clone(), decision("denied", 0));
        for index in 0..500 {
            record.add(quiet.clone(), decision("allowed", 0));
            record.add(Readers::Namespace(format!("busy-{}", index % 100)), decision("denied", 300_000));
        }
        assert_eq!(record.of(&quiet).filter(|recorded| recorded.decision.outcome == Outcome::Denied).count(), 1);
        assert_eq!(record.of(&quiet).count(), 1 + RING_ENTRIES);

        record.forget(&quiet);
        assert_eq!(record.of(&quiet).count(), 0);
        let entries = record.rings.values().flat_map(|ring| &ring.entries);
        let held: usize = entries.map(|(recorded, _)| recorded.decision.weight()).sum();
        assert!(held == record.bytes && held <= ALL_BYTES, "{held}");
    }
}
