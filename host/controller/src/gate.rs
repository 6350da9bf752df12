//! Keeps Pods from posing as the API server, and from learning of tenants' policies.
//!
//! An API server shows a webhook no credentials unless its administrator configures them, which managed clusters do not
//! allow. So each entry's path starts with a password. The API server prints that path when a call gets no answer, and
//! nothing else that a configuration can make it send stays out of that message. So the password is replaced after
//! whatever may have made a call fail, and the caller's address must not be a workload's either.

pub(crate) mod heartbeat;
pub(crate) mod passwords;

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
    time::Duration,
};

use futures::future::BoxFuture;
use http::StatusCode;
use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec, UserInfo},
    authorization::v1::{NonResourceAttributes, ResourceAttributes, SubjectAccessReviewSpec},
    core::v1::Pod,
};
use kube::{
    Api,
    api::{ListParams, PostParams},
};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::{sync::Semaphore, time::Instant};
use witgate_cluster::{explain, is_allowed, service_account_user};
use witgate_webhook::{Response, text};

use crate::{Services, admission::decisions::REPLICA_PATH};

/// `witgate status` looks for this text, since the API server passes on nothing else of a refusal.
pub const CALLER_REFUSED: &str = "only the API server may ask for a verdict";
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
/// A new Pod's address is published a moment after it works, so a new caller is looked up again soon.
const SHORTEST_CACHE_TIME: Duration = Duration::from_millis(250);
const LONGEST_CACHE_TIME: Duration = Duration::from_secs(60);
/// Managed clusters run their tunnel's agent here, whether or not policies are enforced in it.
const SYSTEM: &str = "kube-system";
const TOKEN_CACHE_TIME: Duration = Duration::from_secs(300);
const REVIEW_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct AccessControl {
    services: Services,
    /// Only the callers that knew the password. Requests from one address share a lookup.
    callers: Mutex<HashMap<IpAddr, Arc<tokio::sync::Mutex<Caller>>>>,
    /// The digests of the scrapers' tokens that were admitted, and when.
    scrapers: Mutex<HashMap<[u8; 32], Instant>>,
    /// One review at a time, so that made-up tokens put no load on the API server.
    turn: Semaphore,
}

struct Caller {
    first_seen: Instant,
    good_until: Instant,
    workload_namespace: Option<String>,
}

impl witgate_webhook::Gate for AccessControl {
    fn route<'a>(&'a self, caller: IpAddr, path: &'a str) -> BoxFuture<'a, Result<&'a str, Box<Response>>> {
        Box::pin(async move {
            // Replicas ask each other here, and pass on the proof that the user gave.
            if path == REPLICA_PATH {
                return Ok(path);
            }
            let passwords = &self.services.tls.passwords;
            let route = passwords.route(path, Instant::now());
            let route = route.ok_or_else(|| text(StatusCode::FORBIDDEN, CALLER_REFUSED))?;
            let Some(namespace) = self.workload_namespace(caller).await else { return Ok(route) };
            passwords.expose_path(path, "a workload's Pod knows it");
            let fix = "if the API server's calls pass through it, add that to webhook.exemptNamespaces";
            let refusal = format!("{CALLER_REFUSED}, and {caller} is a Pod in the namespace {namespace}; {fix}");
            Err(text(StatusCode::FORBIDDEN, refusal).into())
        })
    }

    fn note_unanswered(&self, path: &str) {
        self.services.tls.passwords.expose_path(path, "a call ended before its answer");
    }

    fn admit_scraper<'a>(&'a self, token: &'a str) -> BoxFuture<'a, Result<(), Box<Response>>> {
        Box::pin(async move {
            let digest = Sha256::digest(token).into();
            if self.scrapers.lock().get(&digest).is_some_and(|since| since.elapsed() < TOKEN_CACHE_TIME) {
                return Ok(());
            }
            let reviewed = tokio::time::timeout(REVIEW_TIMEOUT, self.review(token)).await;
            let verdict = reviewed.unwrap_or_else(|late| Err(unchecked(&late.to_string())));
            verdict.map_err(|(code, cause)| text(code, cause))?;
            let mut scrapers = self.scrapers.lock();
            scrapers.retain(|_, since| since.elapsed() < TOKEN_CACHE_TIME);
            scrapers.insert(digest, Instant::now());
            Ok(())
        })
    }
}

impl AccessControl {
    pub(crate) fn new(services: Services) -> Self {
        Self { services, callers: Mutex::default(), scrapers: Mutex::default(), turn: Semaphore::new(1) }
    }

    /// The namespace of the workload that has `address`, if one has. While the API server cannot be asked, the
    /// last answer stands, since refusing its calls would stop the cluster.
    async fn workload_namespace(&self, address: IpAddr) -> Option<String> {
        // That is a process in this replica's own Pod, or under hostNetwork one on the host's network.
        if address == Ipv4Addr::LOCALHOST || address == Ipv6Addr::LOCALHOST {
            return None;
        }
        let caller = self.caller(address);
        let mut caller = caller.lock().await;
        if caller.good_until <= Instant::now() {
            let found =
                tokio::time::timeout(LOOKUP_TIMEOUT, self.look_up(address)).await.map_err(|late| late.to_string());
            match found.and_then(|found| found.map_err(|error| explain(&error))) {
                Ok(Some(namespace)) if caller.workload_namespace.is_none() => {
                    tracing::warn!(%address, namespace, "refused a Pod that knows the webhooks' password");
                    caller.workload_namespace = Some(namespace);
                }
                Ok(found) => caller.workload_namespace = found,
                Err(cause) => tracing::warn!(%address, cause, "cannot tell whether a caller is a Pod"),
            }
            // A workload's address may pass to the API server's agent at any time.
            let age = if caller.workload_namespace.is_some() { Duration::ZERO } else { caller.first_seen.elapsed() };
            caller.good_until = Instant::now() + age.clamp(SHORTEST_CACHE_TIME, LONGEST_CACHE_TIME);
        }
        caller.workload_namespace.clone()
    }

    fn caller(&self, address: IpAddr) -> Arc<tokio::sync::Mutex<Caller>> {
        let mut known = self.callers.lock();
        if let Some(caller) = known.get(&address) {
            return caller.clone();
        }
        let now = Instant::now();
        known.retain(|_, caller| !caller.try_lock().is_ok_and(|caller| caller.good_until + LONGEST_CACHE_TIME < now));
        let caller = Caller { first_seen: now, good_until: now, workload_namespace: None };
        known.entry(address).or_insert(Arc::new(caller.into())).clone()
    }

    /// The API server's own addresses cannot be listed: its calls may come from a node, a tunnel's end, or an agent in
    /// `kube-system`, and an aggregated API server is itself a Pod. But they never come from an ordinary Pod, and Pods'
    /// addresses can be looked up.
    async fn look_up(&self, address: IpAddr) -> kube::Result<Option<String>> {
        // A Pod that has ended still shows the address that it had.
        let fields =
            format!("status.podIP={address},spec.hostNetwork=false,status.phase!=Succeeded,status.phase!=Failed");
        let from_cache = ListParams::default().fields(&fields).match_any();
        let mut workload_namespace = None;
        for pod in Api::<Pod>::all(self.services.cluster.client()).list(&from_cache).await? {
            let namespace = pod.metadata.namespace.unwrap_or_default();
            let account = pod.spec.and_then(|spec| spec.service_account_name).unwrap_or_default();
            if namespace == SYSTEM
                || self.services.is_exempt(&namespace)
                || self.may_call_webhooks(&namespace, &account).await?
            {
                return Ok(None);
            }
            workload_namespace = Some(namespace);
        }
        Ok(workload_namespace)
    }

    /// An aggregated API server finds the webhooks by watching their configurations, which no tenant can allow.
    async fn may_call_webhooks(&self, namespace: &str, account: &str) -> kube::Result<bool> {
        let neighbours = format!("system:serviceaccounts:{namespace}");
        let groups = ["system:authenticated", "system:serviceaccounts", neighbours.as_str()];
        let user = UserInfo {
            username: Some(service_account_user(namespace, account)),
            groups: Some(groups.map(str::to_owned).into()),
            ..UserInfo::default()
        };
        let configurations = ResourceAttributes {
            verb: Some("watch".to_owned()),
            group: Some("admissionregistration.k8s.io".to_owned()),
            resource: Some("validatingwebhookconfigurations".to_owned()),
            ..ResourceAttributes::default()
        };
        let asked = SubjectAccessReviewSpec { resource_attributes: Some(configurations), ..Default::default() };
        is_allowed(self.services.cluster.client(), &user, asked).await
    }

    /// Asks the API server whether a token may read `/metrics`, as Kubernetes' own components do.
    async fn review(&self, token: &str) -> Result<(), (StatusCode, String)> {
        let _turn = self.turn.acquire().await;
        let failed = |error| unchecked(&explain(&error));
        let spec = TokenReviewSpec { token: token.to_owned().into(), ..TokenReviewSpec::default() };
        let review = TokenReview { spec, ..TokenReview::default() };
        let client = self.services.cluster.client();
        let answer = Api::all(client.clone()).create(&PostParams::default(), &review).await.map_err(failed)?;
        let user = answer.status.filter(|status| status.authenticated == Some(true)).and_then(|status| status.user);
        let user = user.ok_or((StatusCode::UNAUTHORIZED, "the API server does not know this token".to_owned()))?;
        let metrics = NonResourceAttributes { path: Some("/metrics".to_owned()), verb: Some("get".to_owned()) };
        let asked = SubjectAccessReviewSpec { non_resource_attributes: Some(metrics), ..Default::default() };
        if is_allowed(client, &user, asked).await.map_err(failed)? {
            return Ok(());
        }
        let (name, rule) = (user.username.unwrap_or_default(), "{nonResourceURLs: [/metrics], verbs: [get]}");
        Err((StatusCode::FORBIDDEN, format!("{name} may not read metrics; bind it to a ClusterRole with {rule}")))
    }
}

fn unchecked(cause: &str) -> (StatusCode, String) {
    (StatusCode::SERVICE_UNAVAILABLE, format!("cannot check the token: {cause}"))
}
