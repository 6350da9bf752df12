//! Whether an address is a workload's.
//!
//! The API server's own addresses cannot be listed: its calls may come from a node, a tunnel's end, or an agent in
//! `kube-system`, and an aggregated API server is itself a Pod. But they never come from an ordinary Pod, and Pods'
//! addresses can be looked up.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::{
    authentication::v1::UserInfo,
    authorization::v1::{ResourceAttributes, SubjectAccessReviewSpec},
    core::v1::Pod,
};
use kube::{Api, Client, api::ListParams};
use parking_lot::Mutex;
use witgate_cluster::{explain, is_allowed, service_account_user};
use witgate_evaluate::Glob;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// A new Pod's address is published a moment after it works, so a new caller is looked up again soon.
const SHORTEST_CACHE_TIME: Duration = Duration::from_millis(250);
const LONGEST_CACHE_TIME: Duration = Duration::from_secs(60);
/// Managed clusters run their tunnel's agent here, whether or not policies are enforced in it.
const SYSTEM: &str = "kube-system";

pub(super) struct Callers {
    client: Client,
    trusted_namespaces: Vec<String>,
    /// Only the callers that knew the password. Requests from one address share a lookup.
    known: Mutex<HashMap<IpAddr, Arc<tokio::sync::Mutex<Caller>>>>,
}

struct Caller {
    first_seen: Instant,
    good_until: Instant,
    workload_namespace: Option<String>,
}

impl Callers {
    pub(super) fn new(client: Client, exempt_namespaces: Vec<String>) -> Self {
        let trusted_namespaces = exempt_namespaces.into_iter().chain([SYSTEM.to_owned()]).collect();
        Self { client, trusted_namespaces, known: Mutex::default() }
    }

    /// The namespace of the workload that has `address`, if one has. While the API server cannot be asked, the
    /// last answer stands, since refusing its calls would stop the cluster.
    pub(super) async fn workload_namespace(&self, address: IpAddr) -> Option<String> {
        // That is a process in this replica's own Pod, or under hostNetwork one on the host's network.
        if address == Ipv4Addr::LOCALHOST || address == Ipv6Addr::LOCALHOST {
            return None;
        }
        let caller = self.entry(address);
        let mut caller = caller.lock().await;
        if caller.good_until <= Instant::now() {
            let found =
                tokio::time::timeout(REQUEST_TIMEOUT, self.look_up(address)).await.map_err(|late| late.to_string());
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

    fn entry(&self, address: IpAddr) -> Arc<tokio::sync::Mutex<Caller>> {
        let mut known = self.known.lock();
        if let Some(caller) = known.get(&address) {
            return caller.clone();
        }
        let now = Instant::now();
        known.retain(|_, caller| !caller.try_lock().is_ok_and(|caller| caller.good_until + LONGEST_CACHE_TIME < now));
        let caller = Caller { first_seen: now, good_until: now, workload_namespace: None };
        known.entry(address).or_insert(Arc::new(caller.into())).clone()
    }

    async fn look_up(&self, address: IpAddr) -> kube::Result<Option<String>> {
        // A Pod that has ended still shows the address that it had.
        let fields =
            format!("status.podIP={address},spec.hostNetwork=false,status.phase!=Succeeded,status.phase!=Failed");
        let from_cache = ListParams::default().fields(&fields).match_any();
        let mut workload_namespace = None;
        for pod in Api::<Pod>::all(self.client.clone()).list(&from_cache).await? {
            let namespace = pod.metadata.namespace.unwrap_or_default();
            let account = pod.spec.and_then(|spec| spec.service_account_name).unwrap_or_default();
            if Glob::any_matches(&self.trusted_namespaces, &namespace)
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
        is_allowed(self.client.clone(), &user, asked).await
    }
}
