//! The requests that a tenant's policy may judge at all.

use itertools::Itertools;
use witgate_api::resources::KindSelector;

use crate::{Glob, Review};

/// The administrator's bounds on tenants' policies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TenantRules {
    /// The allow list.
    pub kinds: Vec<KindSelector>,
    /// Users whose requests tenants never see. A name may start or end with `*`.
    pub exempt_users: Vec<String>,
}

const DEFAULT_KINDS: &[(&str, &[&str])] = &[
    ("", &["ConfigMap", "PersistentVolumeClaim", "Pod", "ReplicationController", "Service"]),
    ("apps", &["DaemonSet", "Deployment", "ReplicaSet", "StatefulSet"]),
    ("batch", &["CronJob", "Job"]),
    ("networking.k8s.io", &["Ingress"]),
];

/// These change a Pod's spec. The others, such as `status`, belong to the platform.
const SUBRESOURCES: &[&str] = &["", "ephemeralcontainers", "resize"];

impl Default for TenantRules {
    fn default() -> Self {
        Self::installed_in("witgate-system")
    }
}

impl TenantRules {
    /// The default rules. Cluster templates write as the ServiceAccounts of `namespace`, so those are exempt.
    pub fn installed_in(namespace: &str) -> Self {
        let selector = |(group, kinds): &(&str, &[&str])| KindSelector {
            api_groups: vec![(*group).to_owned()],
            kinds: kinds.iter().map(|kind| (*kind).to_owned()).collect(),
        };
        let exempt_users = vec![format!("system:serviceaccount:{namespace}:*")];
        Self { kinds: DEFAULT_KINDS.iter().map(selector).collect(), exempt_users }
    }

    /// The part of `wanted` that is on the allow list. An empty `wanted` means any kind, an empty result none.
    pub fn narrow(&self, wanted: &[KindSelector]) -> Vec<KindSelector> {
        if wanted.is_empty() {
            return self.kinds.clone();
        }
        let both = |(a, b): (&KindSelector, &KindSelector)| {
            Some(KindSelector { api_groups: common(&a.api_groups, &b.api_groups)?, kinds: common(&a.kinds, &b.kinds)? })
        };
        self.kinds.iter().cartesian_product(wanted).filter_map(both).collect()
    }

    /// Whether the policies of the review's namespace may judge it.
    pub(crate) fn admit(&self, review: &Review) -> bool {
        // A client can write a deletion time into a new object, so only the stored one counts.
        let stored = if review.is_request() { &review.request.old_object } else { &review.request.object };
        let namespace = review.namespace_object();
        self.kinds.iter().any(|allowed| allowed.covers(review.group(), review.kind()))
            && review.group() != witgate_api::GROUP
            && SUBRESOURCES.contains(&review.subresource())
            && stored.as_ref().is_none_or(|object| !object.is_terminating)
            && namespace.is_none_or(|namespace| namespace["metadata"]["deletionTimestamp"].is_null())
            && !Glob::any_matches(&self.exempt_users, review.user())
    }
}

/// The names in both lists, where an empty list or `*` means any. None if they share nothing.
fn common(a: &[String], b: &[String]) -> Option<Vec<String>> {
    let is_any = |names: &[String]| names.is_empty() || names.iter().any(|name| name == "*");
    if is_any(a) || is_any(b) {
        return Some(if is_any(a) { b } else { a }.to_vec());
    }
    let shared: Vec<_> = a.iter().filter(|name| b.contains(name)).cloned().collect();
    (!shared.is_empty()).then_some(shared)
}
