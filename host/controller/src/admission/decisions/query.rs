//! A question about decisions, and how a client asks it.
//!
//! The client creates a DecisionQuery named after the hash of a secret, which the API server allows or not. It then
//! shows the secret in a dry-run update, to which the webhook adds the answer. Someone who calls the webhook directly
//! knows no secret of any query in another's namespace, and the answer is never stored.

use std::{collections::BTreeMap, fmt, str::FromStr, time::Instant};

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use kube::{
    Api, Client,
    api::{DeleteParams, Patch, PatchParams, PostParams},
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};
use witgate_api::{
    model::Id,
    resources::{DecisionQuery, DecisionQuerySpec},
};
use witgate_cluster::{explain, names};
use witgate_evaluate::Applying;

use super::{Decision, Outcome};
use crate::audit::AuditState;

/// A query that its client failed to delete is good for this long.
pub(super) const VALID_FOR: SignedDuration = SignedDuration::from_mins(5);

/// Which decisions are wanted. Release 0.1.0 sends none, and gets the newest that fit in one answer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Selection {
    /// Adds the decisions of tenants' policies, as the log shows them. Only for a query in witgate's namespace.
    pub all_namespaces: bool,
    pub policy: Option<PolicyName>,
    /// Empty for all.
    pub outcomes: Vec<Outcome>,
    /// Whether the client will ask again and again.
    pub follow: bool,
    /// Asks what applies to the namespace, and only for the latest decision of each cluster policy and outcome there.
    pub overview: bool,
    /// Asks only how current the namespace's Reports are, for a user who may not read witgate's Lease.
    pub audit: bool,
    /// How far each replica's decisions have been read.
    pub after: BTreeMap<String, Position>,
}

impl Selection {
    pub(super) fn takes(&self, policy: &Id, outcome: Outcome) -> bool {
        self.policy.as_ref().is_none_or(|name| name.is(policy))
            && (self.outcomes.is_empty() || self.outcomes.contains(&outcome))
    }

    /// Whether release 0.1.0, which ignores a selection, would answer another question.
    pub(super) fn needs_support(&self) -> bool {
        self.all_namespaces || self.follow || self.overview
    }
}

/// A policy as a user names it, in any form that witgate prints.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PolicyName {
    /// Its kind, its namespace, or both.
    qualifiers: Vec<String>,
    pub name: String,
}

impl PolicyName {
    pub fn is(&self, id: &Id) -> bool {
        let fits = |word: &String| word.eq_ignore_ascii_case(&id.kind) || Some(word) == id.namespace.as_ref();
        self.name == id.name && self.qualifiers.iter().all(fits)
    }

    /// Whether it may name a policy of this cluster-scoped kind.
    pub fn has_kind(&self, kind: &str) -> bool {
        self.is(&Id { kind: kind.to_owned(), namespace: None, name: self.name.clone() })
    }
}

impl FromStr for PolicyName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut qualifiers = text.split(['/', ' ']).map(str::to_owned).collect_vec();
        let is_whole = qualifiers.len() <= 3 && qualifiers.iter().all(|word| !word.is_empty());
        let name = qualifiers.pop().filter(|_| is_whole).ok_or("write NAME, KIND/NAME or KIND/NAMESPACE/NAME")?;
        Ok(Self { qualifiers, name })
    }
}

impl fmt::Display for PolicyName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.qualifiers.iter().chain([&self.name]).join("/"))
    }
}

/// A place among the decisions of one replica.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Position {
    pub(super) process: u32,
    pub(super) time: Timestamp,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Answer {
    /// Oldest first.
    pub decisions: Vec<Decision>,
    /// The replicas whose decisions are missing.
    pub unreachable: Vec<String>,
    /// The controller's limits, as `--limit` takes them.
    pub limits: Vec<String>,
    /// How far this answer goes in each replica's decisions. Empty from release 0.1.0.
    pub positions: BTreeMap<String, Position>,
    /// Whether there are decisions that did not fit.
    pub has_more: bool,
    /// Whether decisions may have been evicted before they were read.
    pub has_gap: bool,
    /// The replicas that have restarted since the selection's positions, each with the time of its position.
    pub restarted: Vec<(String, Timestamp)>,
    /// For an overview. An error says why nothing is known to apply.
    pub applying: Option<Result<Applying, String>>,
    /// For a question about audit, if the lease holder says.
    pub audit: Option<AuditState>,
}

#[derive(Debug, thiserror::Error)]
pub enum AskError {
    #[error("{0:?} cannot name a namespace")]
    Namespace(String),
    #[error("{}", explain(.0))]
    Refused(kube::Error),
    #[error("no witgate replica answered; check that the controller is running")]
    Unanswered,
    #[error("the controller is of an older release, which cannot answer this; upgrade it")]
    Unsupported,
    #[error("the controller's answer is not understood; use the same version of witgate")]
    Garbled(#[from] serde_json::Error),
}

impl AskError {
    /// Whether the same question may get an answer later.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Refused(kube::Error::Api(status)) => status.code >= 500 || status.code == 429,
            Self::Refused(_) | Self::Unanswered | Self::Unsupported => true,
            Self::Namespace(_) | Self::Garbled(_) => false,
        }
    }
}

/// Asks questions in one namespace, with one stored DecisionQuery for as long as that is valid.
pub struct Query {
    queries: Api<DecisionQuery>,
    /// The secret, and when its DecisionQuery was created.
    stored: Option<(String, Instant)>,
}

impl Query {
    pub fn new(client: Client, namespace: &str) -> Result<Self, AskError> {
        if !names::is_label(namespace) {
            return Err(AskError::Namespace(namespace.to_owned()));
        }
        Ok(Self { queries: Api::namespaced(client, namespace), stored: None })
    }

    /// One decision, with what replays it.
    pub async fn get(&mut self, id: &str) -> Result<Answer, AskError> {
        self.ask(DecisionQuerySpec { id: Some(id.to_owned()), ..DecisionQuerySpec::default() }).await
    }

    /// All the decisions of `selection`.
    pub async fn list(&mut self, mut selection: Selection) -> Result<Answer, AskError> {
        let mut all = self.next(&mut selection).await?;
        while all.has_more {
            let page = self.next(&mut selection).await?;
            all.decisions.extend(page.decisions);
            all.unreachable = all.unreachable.into_iter().chain(page.unreachable).unique().collect();
            all.has_more = page.has_more;
        }
        in_order(&mut all.decisions);
        Ok(all)
    }

    /// The decisions after the positions of `selection` that fit in one answer. Moves the positions past them.
    pub async fn next(&mut self, selection: &mut Selection) -> Result<Answer, AskError> {
        let spec = DecisionQuerySpec { selection: Some(json!(selection).to_string()), ..DecisionQuerySpec::default() };
        let mut answer = self.ask(spec).await?;
        if answer.positions.is_empty() && selection.needs_support() {
            return Err(AskError::Unsupported);
        }
        answer.decisions.retain(|decision| selection.takes(&decision.policy, decision.outcome));
        selection.after.extend(answer.positions.clone());
        Ok(answer)
    }

    /// Deletes the stored DecisionQuery. The controller deletes one that stays behind.
    pub async fn close(&mut self) {
        if let Some((secret, _)) = self.stored.take() {
            let _ = self.queries.delete(&query_name(&secret), &DeleteParams::default()).await;
        }
    }

    async fn ask(&mut self, mut spec: DecisionQuerySpec) -> Result<Answer, AskError> {
        if self.stored.as_ref().is_some_and(|(_, created)| created.elapsed() > VALID_FOR.unsigned_abs() / 2) {
            self.close().await;
        }
        loop {
            let is_new = self.stored.is_none();
            let secret = self.secret().await?;
            let name = query_name(&secret);
            spec.secret = Some(secret);
            let question = Patch::Merge(json!({"spec": spec}));
            match self.queries.patch(&name, &PatchParams::default().dry_run(), &question).await {
                Ok(answered) => return Ok(serde_json::from_str(&answered.spec.answer.ok_or(AskError::Unanswered)?)?),
                // It may have been deleted, or have expired while this machine slept.
                Err(kube::Error::Api(status)) if !is_new && matches!(status.code, 403 | 404) => self.close().await,
                Err(error) => return Err(AskError::Refused(error)),
            }
        }
    }

    async fn secret(&mut self) -> Result<String, AskError> {
        if let Some((secret, _)) = &self.stored {
            return Ok(secret.clone());
        }
        let secret = hex::encode(rand::random::<[u8; 32]>());
        let query = DecisionQuery::new(&query_name(&secret), DecisionQuerySpec::default());
        self.queries.create(&PostParams::default(), &query).await.map_err(AskError::Refused)?;
        self.stored = Some((secret.clone(), Instant::now()));
        Ok(secret)
    }
}

pub(super) fn query_name(secret: &str) -> String {
    hex::encode(Sha256::digest(secret))
}

/// Oldest first, and each once.
pub(super) fn in_order(decisions: &mut Vec<Decision>) {
    decisions.sort_by(|one, other| (one.time, &one.id).cmp(&(other.time, &other.id)));
    decisions.dedup_by(|one, other| one.id == other.id);
}
