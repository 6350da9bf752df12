//! Both ends of a question about decisions.
//!
//! The client creates a DecisionQuery named after the hash of a secret, which the API server allows or not. It then
//! shows the secret in a dry-run update, to which the webhook adds the answer. Someone who calls the webhook directly
//! knows no secret of any query in another's namespace, and the answer is never stored.

use std::{
    collections::HashSet,
    error::Error,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::future::{BoxFuture, join_all};
use http::StatusCode;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Api, Client, Config, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams},
};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use witgate_api::resources::{DecisionQuery, DecisionQuerySpec, WasmPolicy};
use witgate_cluster::{explain, names};
use witgate_limits::Limit;
use witgate_webhook::{Response, Route, text};

use super::{Decision, LoggedDecision, Readers, TenantPolicy};
use crate::{
    Services,
    admission::{
        Admission,
        guard::{Refusal, Request, finish_by},
    },
    audit::AuditState,
    gate::heartbeat::other_replicas,
    lease,
};

/// Where replicas ask each other.
pub(crate) const REPLICA_PATH: &str = "/decisions/replica";
const REPLICA_TIMEOUT: Duration = Duration::from_secs(3);
/// A query that its client failed to delete is good for this long.
const VALID_FOR: SignedDuration = SignedDuration::from_mins(5);
/// The answer, escaped once more, must fit in an object.
const ANSWER_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Question {
    namespace: String,
    secret: String,
    id: Option<String>,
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
    send(client, namespace, json!({"id": id})).await
}

/// How current a namespace's Reports are, for a user who may not read witgate's Lease.
pub async fn ask_about_audit(client: Client, namespace: &str) -> Result<Option<AuditState>, AskError> {
    send(client, namespace, json!({"audit": true})).await
}

async fn send<T: DeserializeOwned>(client: Client, namespace: &str, mut spec: Value) -> Result<T, AskError> {
    if !names::is_label(namespace) {
        return Err(AskError::Namespace(namespace.to_owned()));
    }
    let secret = hex::encode(rand::random::<[u8; 32]>());
    let queries = Api::<DecisionQuery>::namespaced(client, namespace);
    let name = query_name(&secret);
    let query = DecisionQuery::new(&name, DecisionQuerySpec::default());
    queries.create(&PostParams::default(), &query).await.map_err(AskError::Refused)?;
    spec["secret"] = secret.into();
    let question = Patch::Merge(json!({"spec": spec}));
    let answered = queries.patch(&name, &PatchParams::default().dry_run(), &question).await;
    // The controller deletes one that stays behind.
    let _ = queries.delete(&name, &DeleteParams::default()).await;
    Ok(serde_json::from_str(&answered.map_err(AskError::Refused)?.spec.answer.ok_or(AskError::Unanswered)?)?)
}

fn query_name(secret: &str) -> String {
    hex::encode(Sha256::digest(secret))
}

/// Adds what every replica has recorded. Only a dry run gets an answer, so none is ever stored.
pub(crate) async fn answer_query(
    admission: Arc<Admission>,
    request: Request,
) -> Result<witgate_webhook::Answer, Refusal> {
    let DecisionQuerySpec { secret, id, audit, .. } =
        Deserialize::deserialize(&request.object()?["spec"]).map_err(Refusal::malformed)?;
    let allow = witgate_webhook::Answer::allow(&request.uid);
    let Some(secret) = secret.filter(|_| request.dry_run) else { return Ok(allow) };
    let question = Question { namespace: request.namespace.unwrap_or_default(), secret, id };
    let mut answer = answer_alone(&admission, &question).await?;
    if audit {
        let lease =
            admission.services.leases().get_opt(lease::NAME).await.map_err(Refusal::cannot("read the lease"))?;
        let state = AuditState::of_lease(lease.as_ref()).map(|state| state.within(&question.namespace));
        return Ok(with_answer(allow, &state));
    }
    let others = other_replicas(&admission.services).await.map_err(Refusal::cannot("find the other replicas"))?;
    let asked = join_all(others.iter().map(|(_, address)| ask_replica(&admission.services, *address, &question)));
    let (answers, _) = tokio::join!(asked, delete_expired(&admission, &question.namespace));
    for ((replica, _), theirs) in others.into_iter().zip(answers) {
        match theirs {
            Ok(theirs) => answer.decisions.extend(theirs.decisions),
            Err(error) => {
                tracing::warn!(replica, error, "cannot ask a replica for its decisions");
                answer.unreachable.push(replica);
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
    Ok(with_answer(allow, &answer))
}

fn with_answer(allow: witgate_webhook::Answer, answer: &impl Serialize) -> witgate_webhook::Answer {
    let patch = json!([{"op": "add", "path": "/spec/answer", "value": json!(answer).to_string()}]);
    allow.with_patch(patch.to_string().as_bytes())
}

/// The other replica checks the question's secret for itself, so replicas need no credentials for each other.
async fn ask_replica(
    services: &Services,
    address: SocketAddr,
    question: &Question,
) -> Result<Answer, Box<dyn Error + Send + Sync>> {
    let bundle = services.tls.bundle.borrow().clone();
    let authorities = CertificateDer::pem_slice_iter(bundle.as_bytes()).map(|der| der.map(|der| der.to_vec()));
    let mut config = Config::new(format!("https://{address}").parse()?);
    config.root_cert = Some(authorities.collect::<Result<_, _>>()?);
    config.tls_server_name = Some(services.options.server_name());
    config.default_retry = false;
    let client = Client::try_from(config)?;
    let request = http::Request::post(REPLICA_PATH).header("content-type", "application/json");
    let request = request.body(serde_json::to_vec(question)?)?;
    Ok(tokio::time::timeout(REPLICA_TIMEOUT, client.request(request)).await??)
}

pub(crate) struct ReplicaRoute(pub(crate) Arc<Admission>);

impl Route for ReplicaRoute {
    fn path(&self) -> &'static str {
        REPLICA_PATH
    }

    fn handle(&self, request: http::Request<Bytes>, deadline: Instant) -> BoxFuture<'_, Response> {
        let respond = async move {
            let question = serde_json::from_slice(request.body()).map_err(Refusal::malformed)?;
            let answer = finish_by(deadline, &self.0.services, answer_alone(&self.0, &question)).await?;
            Ok(text(StatusCode::OK, json!(answer)))
        };
        Box::pin(async { respond.await.unwrap_or_else(Refusal::into_response) })
    }
}

/// What this replica has recorded.
async fn answer_alone(admission: &Admission, question: &Question) -> Result<Answer, Refusal> {
    let Question { namespace, secret, id } = question;
    let unproven =
        || Refusal::forbidden("no recent DecisionQuery in this namespace is named after this secret".to_owned());
    if !names::is_label(namespace) {
        return Err(unproven());
    }
    let unreadable = Refusal::cannot("check the query");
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
    let logged = |readers: &Readers| admission.decisions.lock().of(readers).cloned().collect();
    let mut recorded: Vec<_> = readers.as_ref().map(logged).unwrap_or_default();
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
    let some = queries.list_metadata(&ListParams::default().limit(10)).await?;
    for query in some.iter().filter(|query| !is_recent(*query)) {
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
