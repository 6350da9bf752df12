//! What a policy for every kind leaves alone, so that it cannot stop the control plane. A policy that names the kind
//! still judges it.
//!
//! Webhook rules, matching and audit all read this one list. Matching needs it because policies share a webhook entry:
//! one that names a kind has it sent to all.

use witgate_api::resources::KindSelector;
use witgate_semantics::kubernetes::is_controller;

use crate::Review;

/// The user as whom the API server writes its own roles, Service, Namespaces, priority classes and APIServices.
/// It does not start while those are refused.
pub const API_SERVER: &str = "system:apiserver";

/// Groups and kinds, whoever writes them. `*` stands for all kinds of the group.
pub const SKIPPED_KINDS: &[(&str, &str)] = &[
    // Electing leaders, and checking who may do what.
    ("authentication.k8s.io", "*"),
    ("authorization.k8s.io", "*"),
    ("coordination.k8s.io", "*"),
    // The API server's own state.
    ("flowcontrol.apiserver.k8s.io", "*"),
    ("internal.apiserver.k8s.io", "*"),
    ("networking.k8s.io", "IPAddress"),
    ("networking.k8s.io", "ServiceCIDR"),
    ("storagemigration.k8s.io", "*"),
    // Adding and draining nodes.
    ("", "Node"),
    ("", "NodeProxyOptions"),
    ("certificates.k8s.io", "*"),
    ("policy", "Eviction"),
    ("resource.k8s.io", "ResourceSlice"),
    ("storage.k8s.io", "CSINode"),
    // Starting Pods that have been admitted.
    ("", "Binding"),
    ("storage.k8s.io", "CSIStorageCapacity"),
    ("storage.k8s.io", "VolumeAttachment"),
    // Reporting, and repairing a policy.
    ("", "Event"),
    ("events.k8s.io", "Event"),
    ("openreports.io", "*"),
    (witgate_api::GROUP, "*"),
];

/// Groups and kinds that users write too, each with the built-in controller whose writes are skipped. What a controller
/// makes of a user's template, such as a Pod, is never skipped.
pub const SKIPPED_WRITES: &[(&str, &str, &str)] = &[
    ("", "ConfigMap", "root-ca-cert-publisher"),
    ("", "Endpoints", "endpoint-controller"),
    ("", "PersistentVolume", "persistent-volume-binder"),
    ("", "PersistentVolume", "pv-protection-controller"),
    ("", "PersistentVolumeClaim", "persistent-volume-binder"),
    ("", "PersistentVolumeClaim", "pvc-protection-controller"),
    ("", "ServiceAccount", "service-account-controller"),
    ("apps", "ControllerRevision", "daemon-set-controller"),
    ("apps", "ControllerRevision", "statefulset-controller"),
    ("discovery.k8s.io", "EndpointSlice", "endpointslice-controller"),
    ("discovery.k8s.io", "EndpointSlice", "endpointslicemirroring-controller"),
    ("rbac.authorization.k8s.io", "ClusterRole", "clusterrole-aggregation-controller"),
];

pub fn skips_kind(group: &str, kind: &str) -> bool {
    SKIPPED_KINDS.contains(&(group, kind)) || SKIPPED_KINDS.contains(&(group, "*"))
}

/// Whether `selector` takes a kind, where a kind that wildcards skip has to be named.
pub fn selects(selector: &KindSelector, group: &str, kind: &str) -> bool {
    if skips_kind(group, kind) { selector.names(group, kind) } else { selector.covers(group, kind) }
}

pub(crate) fn skips_request(review: &Review) -> bool {
    let (group, kind, user) = (review.group(), review.kind(), review.user());
    let is_skipped_write =
        |write: &(&str, &str, &str)| (write.0, write.1) == (group, kind) && is_controller(user, write.2);
    user == API_SERVER || skips_kind(group, kind) || SKIPPED_WRITES.iter().any(is_skipped_write)
}
