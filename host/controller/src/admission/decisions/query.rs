//! Both ends of a question about decisions.
//!
//! The client creates a DecisionQuery named after the hash of a secret, which the API server allows or not. It then
//! shows the secret in a dry-run update, to which the webhook adds the answer. Someone who calls the webhook directly
//! knows no secret of any query in another's namespace, and the answer is never stored.

use std::{collections::HashSet, sync::Arc};

use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams},
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};
use witgate_api::resources::{DecisionQuery, DecisionQuerySpec, WasmPolicy};
use witgate_cluster::{explain, names};
use witgate_limits::Limit;

use super::{Decision, LoggedDecision, Readers, TenantPolicy};
use crate::admission::{Admission, guard::Refusal};

/// A query that its client failed to delete is good for this long.
const VALID_FOR: SignedDuration = SignedDuration::from_mins(5);
/// The answer, escaped once more, must fit in an object.
const ANSWER_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Question {
    pub(crate) namespace: String,
    pub(crate) secret: String,
    pub(crate) id: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    /// Oldest first.
    pub decisions: Vec<Decision>,
    /// The replicas whose decisions are missing.
    pub unreachable: Vec<String>,
    /// The controller's limits, as `--limit` takes them.
    pub limits: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum AskError {
    #[error("{0:?} cannot name a namespace")]
    Namespace(String),
    #[error("{}", explain(.0))]
    Refused(kube::Error),
    #[error("no witgate replica answered; check that the controller is running")]
    Unanswered,
    #[error("the controller's answer is not understood; use the same version of witgate")]
    Garbled(#[from] serde_json::Error),
}

/// A namespace's recent decisions, or with `id` that one alone with what replays it.
pub async fn ask(client: Client, namespace: &str, id: Option<&str>) -> Result<Answer, AskError> {
    if !names::is_label(namespace) {
        return Err(AskError::Namespace(namespace.to_owned()));
    }
    let secret = hex::encode(rand::random::<[u8; 32]>());
    let queries = Api::<DecisionQuery>::namespaced(client, namespace);
    let name = query_name(&secret);
    let query = DecisionQuery::new(&name, DecisionQuerySpec::default());
    queries.create(&PostParams::default(), &query).await.map_err(AskError::Refused)?;
    let question = Patch::Merge(json!({"spec": {"secret": secret, "id": id}}));
    let answered = queries.patch(&name, &PatchParams::default().dry_run(), &question).await;
    // The controller deletes one that stays behind.
    let _ = queries.delete(&name, &DeleteParams::default()).await;
    Ok(serde_json::from_str(&answered.map_err(AskError::Refused)?.spec.answer.ok_or(AskError::Unanswered)?)?)
}

fn query_name(secret: &str) -> String {
    hex::encode(Sha256::digest(secret))
}

/// What every replica has recorded.
pub(crate) async fn answer_for_all(admission: &Admission, question: &Question) -> Result<Answer, Refusal> {
    let mut answer = answer_alone(admission, question).await?;
    let others = admission.replicas.others().await;
    let others =
        others.map_err(|error| Refusal::unavailable(format!("cannot find the other replicas: {}", explain(&error))))?;
    let asked = join_all(others.iter().map(|other| admission.replicas.ask(other, question)));
    let (answers, _) = tokio::join!(asked, delete_expired(admission, &question.namespace));
    for (replica, theirs) in others.into_iter().zip(answers) {
        match theirs {
            Ok(theirs) => answer.decisions.extend(theirs.decisions),
            Err(error) => {
                tracing::warn!(replica = replica.name, error, "cannot ask a replica for its decisions");
                answer.unreachable.push(replica.name);
            }
        }
    }
    answer.decisions.sort_by(|one, other| (other.time, &other.id).cmp(&(one.time, &one.id)));
    answer.decisions.dedup_by(|one, other| one.id == other.id);
    let mut bytes = 0;
    answer.decisions.retain(|decision| {
        bytes += decision.weight();
        bytes <= ANSWER_BYTES
    });
    answer.decisions.reverse();
    Ok(answer)
}

/// What this replica has recorded.
pub(crate) async fn answer_alone(admission: &Admission, question: &Question) -> Result<Answer, Refusal> {
    let Question { namespace, secret, id } = question;
    let unproven =
        || Refusal::forbidden("no recent DecisionQuery in this namespace is named after this secret".to_owned());
    if !names::is_label(namespace) {
        return Err(unproven());
    }
    let unreadable = |error| Refusal::unavailable(format!("cannot check the query: {}", explain(&error)));
    // No watch will do, since it may be behind. The query is read second, to show that it is in this namespace.
    let current = Api::<Namespace>::all(admission.services.cluster.client()).get_opt(namespace).await;
    let query = queries(admission, namespace).get_metadata_opt(&query_name(secret)).await;
    query.map_err(unreadable)?.filter(is_recent).ok_or_else(unproven)?;
    let current = current.map_err(unreadable)?.ok_or_else(unproven)?;

    let recorded = recorded_for(admission, &current).await.map_err(unreadable)?;
    let recorded = recorded.iter().map(|recorded| &recorded.decision);
    let decisions = match id {
        Some(id) => recorded.filter(|decision| decision.id == *id).cloned().collect(),
        None => recorded.map(|decision| Decision { replay: None, ..decision.clone() }).collect(),
    };
    let limits = admission.services.evaluator.limits();
    let limits = Limit::ALL.iter().map(|limit| format!("{limit}={}", limits.show(*limit))).collect();
    Ok(Answer { decisions, unreachable: Vec::new(), limits })
}

/// A replica whose watch of policies is behind judges a new namespace by the policies of the last one of its name. So a
/// policy that is older than the namespace counts only if it is still there.
async fn recorded_for(admission: &Admission, namespace: &Namespace) -> kube::Result<Vec<Arc<LoggedDecision>>> {
    let name = namespace.name_any();
    let readers = admission.readers_in(&name, namespace.metadata.uid.as_deref());
    let mut recorded: Vec<_> = match &readers {
        Some(readers) => admission.decisions.lock().of(readers).cloned().collect(),
        None => Vec::new(),
    };
    let is_older = |policy: &TenantPolicy| namespace.creation_timestamp().is_some_and(|time| policy.created < time.0);
    if readers != Some(Readers::Cluster) && recorded.iter().flat_map(|recorded| &recorded.policy).any(is_older) {
        let policies = Api::<WasmPolicy>::namespaced(admission.services.cluster.client(), &name);
        let policies = policies.list_metadata(&ListParams::default()).await?;
        let present: HashSet<_> = policies.iter().filter_map(ResourceExt::uid).collect();
        let belongs = |policy: &TenantPolicy| !is_older(policy) || present.contains(&policy.uid);
        recorded.retain(|recorded| recorded.policy.as_ref().is_none_or(belongs));
    }
    Ok(recorded)
}

async fn delete_expired(admission: &Admission, namespace: &str) -> kube::Result<()> {
    let queries = queries(admission, namespace);
    for query in
        queries.list_metadata(&ListParams::default().limit(10)).await?.iter().filter(|query| !is_recent(*query))
    {
        queries.delete(&query.name_any(), &DeleteParams::default()).await?;
    }
    Ok(())
}

fn queries(admission: &Admission, namespace: &str) -> Api<DecisionQuery> {
    Api::namespaced(admission.services.cluster.client(), namespace)
}

fn is_recent(query: &impl ResourceExt) -> bool {
    query.creation_timestamp().is_some_and(|created| Timestamp::now().duration_since(created.0) < VALID_FOR)
}
