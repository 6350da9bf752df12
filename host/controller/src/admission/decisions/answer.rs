//! How the replicas answer a [question about decisions](super::query).

use std::{
    collections::{HashMap, HashSet},
    error::Error,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use bytes::Bytes;
use futures::future::{BoxFuture, OptionFuture, join_all};
use http::StatusCode;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Api, Client, Config, ResourceExt,
    api::{DeleteParams, ListParams},
};
use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde::{Deserialize, Serialize};
use serde_json::json;
use witgate_api::resources::{DecisionQuery, DecisionQuerySpec, WasmPolicy};
use witgate_cluster::names;
use witgate_evaluate::{Applying, Review};
use witgate_limits::Limit;
use witgate_webhook::{Response, Route, text};

use super::{
    Answer, Origin, Outcome, Selection, TenantPolicy,
    query::{VALID_FOR, in_order, query_name},
    recent::{Entry, Readers, Selected},
};
use crate::{
    Services,
    admission::{
        Admission, Coverage,
        guard::{Refusal, Request, finish_by},
    },
    audit::AuditState,
    gate::heartbeat::other_replicas,
    lease,
};

/// Where replicas ask each other.
pub(crate) const REPLICA_PATH: &str = "/decisions/replica";
const REPLICA_TIMEOUT: Duration = Duration::from_secs(3);
/// The answer, escaped once more, must fit in an object.
const ANSWER_BYTES: usize = 1 << 20;
/// Further followers cost two more requests for each replica and question.
const MOST_FOLLOWERS: usize = 1000;
/// Twice the time between a follower's questions.
const FOLLOWER_TIME: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
struct Question {
    namespace: String,
    secret: String,
    id: Option<String>,
    selection: Option<Selection>,
    /// How many replicas share the room in the answer.
    #[serde(default)]
    replicas: usize,
}

/// That a query was created in a namespace.
#[derive(Clone)]
struct Proof {
    expires: Timestamp,
    namespace_uid: String,
    namespace_created: Option<Timestamp>,
}

/// The proofs of the clients that ask again and again, by namespace and query. The API server still authorises each
/// question.
#[derive(Default)]
pub(crate) struct Followers(Mutex<HashMap<(String, String), Proof>>);

impl Admission {
    /// Gives followers the time to read the last decisions of a replica that is about to end.
    pub(crate) async fn wait_for_followers(&self) {
        let has_followers = self.followers.0.lock().values().any(|proof| Timestamp::now() < proof.expires);
        let last_added = self.decisions.lock().last_added().filter(|_| has_followers);
        if let Some(added) = last_added {
            tokio::time::sleep_until((added + FOLLOWER_TIME).into()).await;
        }
    }
}

/// Adds what every replica has recorded. Only a dry run gets an answer, so none is ever stored.
pub(crate) async fn answer_query(
    admission: Arc<Admission>,
    request: Request,
) -> Result<witgate_webhook::Answer, Refusal> {
    let services = &admission.services;
    let DecisionQuerySpec { secret, id, selection, .. } =
        Deserialize::deserialize(&request.object()?["spec"]).map_err(Refusal::malformed)?;
    let allow = witgate_webhook::Answer::allow(&request.uid);
    let Some(secret) = secret.filter(|_| request.dry_run) else { return Ok(allow) };
    let selection = selection.as_deref().map(serde_json::from_str).transpose().map_err(Refusal::malformed)?;
    let others = other_replicas(services).await.map_err(Refusal::cannot("find the other replicas"))?;
    let namespace = request.namespace.unwrap_or_default();
    let question = Question { namespace, secret, id, selection, replicas: others.len() + 1 };
    let mut answer = answer_alone(&admission, &question).await?;

    let selection = question.selection.as_ref();
    if selection.is_some_and(|selection| selection.audit) {
        let lease = services.leases().get_opt(lease::NAME).await.map_err(Refusal::cannot("read the lease"))?;
        let audit = AuditState::of_lease(lease.as_ref()).map(|state| state.within(&question.namespace));
        return Ok(with_answer(allow, &Answer { audit, ..Answer::default() }));
    }
    let is_first = selection.is_none_or(|selection| selection.after.is_empty());
    let asked = join_all(others.iter().map(|(_, address)| ask_replica(services, *address, &question)));
    let cleanup = OptionFuture::from(is_first.then(|| delete_expired(&admission, &question.namespace)));
    let (answers, _) = tokio::join!(asked, cleanup);
    for ((replica, _), theirs) in others.into_iter().zip(answers) {
        match theirs {
            Ok(theirs) if theirs.positions.is_empty() && selection.is_some_and(Selection::needs_support) => {
                answer.unreachable.push(replica);
            }
            Ok(theirs) => {
                answer.decisions.extend(theirs.decisions);
                answer.positions.extend(theirs.positions);
                answer.restarted.extend(theirs.restarted);
                answer.has_more |= theirs.has_more;
                answer.has_gap |= theirs.has_gap;
            }
            Err(error) => {
                if is_first {
                    tracing::warn!(replica, error, "cannot ask a replica for its decisions");
                }
                answer.unreachable.push(replica);
            }
        }
    }
    in_order(&mut answer.decisions);
    if is_first && selection.is_some_and(|selection| selection.overview) {
        let caller = request.user_info.username.unwrap_or_default();
        answer.applying = Some(applying(services, &question.namespace, &caller).await?);
    }
    Ok(with_answer(allow, &answer))
}

fn with_answer(allow: witgate_webhook::Answer, answer: &Answer) -> witgate_webhook::Answer {
    let patch = json!([{"op": "add", "path": "/spec/answer", "value": json!(answer).to_string()}]);
    allow.with_patch(patch.to_string().as_bytes())
}

/// The inner error says why no policy is known to be in force.
async fn applying(services: &Services, namespace: &str, caller: &str) -> Result<Result<Applying, String>, Refusal> {
    if services.is_exempt(namespace) {
        return Ok(Ok(Applying::default()));
    }
    let Coverage { set, facts, obstacles } = services.coverage.borrow().clone();
    let Some((set, facts)) = set.zip(facts) else {
        // The obstacle's message is for administrators, and may name anything.
        let reason = obstacles.rules.map_or("Pending", |obstacle| obstacle.reason);
        return Ok(Err(format!("the webhook rules are not in force ({reason})")));
    };
    let current = Api::<Namespace>::all(services.cluster.client()).get(namespace).await;
    let current = json!(current.map_err(Refusal::cannot("read the Namespace"))?);
    let review = Review::from_object(&current).map_err(Refusal::malformed)?;
    Ok(Ok(set.applying_to(&review, caller, &facts.kinds, SystemTime::now())))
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
    let Services { options, evaluator, namespace: home, .. } = &admission.services;
    let selection = question.selection.clone().unwrap_or_default();
    let proof = prove(admission, question, selection.follow).await?;
    let readers = match question.namespace == *home && !selection.overview {
        true => Readers::Cluster,
        false if selection.all_namespaces => {
            return Err(Refusal::forbidden(format!("only a query in {home} may ask about all namespaces")));
        }
        false => Readers::Tenant(Origin::Namespace(proof.namespace_uid.clone())),
    };
    let after = selection.after.get(&options.pod_name);
    // Only a follower has seen the entries beyond a history's usual length, and it may ask for any of them.
    let searched = Selection { follow: selection.follow || question.id.is_some(), ..selection.clone() };
    let Selected { mut entries, mut end, has_gap } = admission.decisions.lock().select(&readers, &searched, after);
    entries.retain(|entry| question.id.as_ref().is_none_or(|id| entry.record.for_owner.id == *id));
    if matches!(readers, Readers::Tenant(_)) {
        let dropped = drop_inherited(admission, &question.namespace, &proof, &mut entries).await;
        dropped.map_err(Refusal::cannot("check the query"))?;
    }
    if question.selection.is_none() && question.id.is_none() {
        // Release 0.1.0 wants the newest, and cannot read an answer with this outcome in it.
        entries.retain(|entry| entry.record.for_owner.outcome != Outcome::Patched);
        entries.reverse();
    }

    let mut answer = Answer { has_gap, ..Answer::default() };
    let (mut room, mut last_taken) = (ANSWER_BYTES / question.replicas.max(1), None);
    for entry in &entries {
        let Some(decision) = entry.view(&readers, question.id.is_some()) else { continue };
        let bytes = serde_json::to_string(&decision).map_or(0, |text| text.len());
        if let Some(time) = last_taken.filter(|_| bytes > room) {
            (end.time, answer.has_more) = (time, true);
            break;
        }
        (room, last_taken) = (room.saturating_sub(bytes), Some(entry.added));
        answer.decisions.push(decision);
    }
    let before_restart = after.filter(|after| after.process != end.process);
    answer.restarted.extend(before_restart.map(|after| (options.pod_name.clone(), after.time)));
    answer.positions.insert(options.pod_name.clone(), end);
    answer.limits = Limit::ALL.iter().map(|limit| format!("{limit}={}", evaluator.limits().show(*limit))).collect();
    Ok(answer)
}

async fn prove(admission: &Admission, question: &Question, is_follower: bool) -> Result<Proof, Refusal> {
    let Question { namespace, secret, .. } = question;
    let unproven =
        || Refusal::forbidden("no recent DecisionQuery in this namespace is named after this secret".to_owned());
    if !names::is_label(namespace) {
        return Err(unproven());
    }
    let key = (namespace.clone(), query_name(secret));
    let is_valid = |proof: &Proof| Timestamp::now() < proof.expires;
    if let Some(proof) = admission.followers.0.lock().get(&key).cloned().filter(is_valid) {
        return Ok(proof);
    }
    let unreadable = Refusal::cannot("check the query");
    // No watch will do, since it may be behind. The query is read second, to show that it is in this namespace.
    let current = Api::<Namespace>::all(admission.services.cluster.client()).get_metadata_opt(namespace).await;
    let query = queries(admission, namespace).get_metadata_opt(&key.1).await;
    let expires = query.map_err(unreadable)?.as_ref().and_then(expiry).ok_or_else(unproven)?;
    let current = current.map_err(unreadable)?.ok_or_else(unproven)?;
    let namespace_created = current.creation_timestamp().map(|time| time.0);
    let proof = Proof { expires, namespace_uid: current.uid().ok_or_else(unproven)?, namespace_created };
    let proof = Some(proof).filter(is_valid).ok_or_else(unproven)?;
    if is_follower {
        let mut followers = admission.followers.0.lock();
        followers.retain(|_, proof| is_valid(proof));
        if followers.len() < MOST_FOLLOWERS {
            followers.insert(key, proof.clone());
        }
    }
    Ok(proof)
}

/// A replica whose watch of policies is behind judges a new namespace by the policies of the last one of its name. So a
/// policy that is older than the namespace counts only if it is still there.
async fn drop_inherited(
    admission: &Admission,
    namespace: &str,
    proof: &Proof,
    entries: &mut Vec<Entry>,
) -> kube::Result<()> {
    let is_older = |policy: &TenantPolicy| proof.namespace_created.is_some_and(|time| policy.created < time);
    if entries.iter().flat_map(|entry| &entry.record.policy).any(is_older) {
        let policies = Api::<WasmPolicy>::namespaced(admission.services.cluster.client(), namespace);
        let policies = policies.list_metadata(&ListParams::default()).await?;
        let present: HashSet<_> = policies.iter().filter_map(ResourceExt::uid).collect();
        let belongs = |policy: &TenantPolicy| !is_older(policy) || present.contains(&policy.uid);
        entries.retain(|entry| entry.record.policy.as_ref().is_none_or(belongs));
    }
    Ok(())
}

async fn delete_expired(admission: &Admission, namespace: &str) -> kube::Result<()> {
    let queries = queries(admission, namespace);
    let some = queries.list_metadata(&ListParams::default().limit(10)).await?;
    for query in some.iter().filter(|query| expiry(*query).is_none_or(|end| end <= Timestamp::now())) {
        queries.delete(&query.name_any(), &DeleteParams::default()).await?;
    }
    Ok(())
}

fn queries(admission: &Admission, namespace: &str) -> Api<DecisionQuery> {
    Api::namespaced(admission.services.cluster.client(), namespace)
}

fn expiry(query: &impl ResourceExt) -> Option<Timestamp> {
    query.creation_timestamp()?.0.checked_add(VALID_FOR).ok()
}
