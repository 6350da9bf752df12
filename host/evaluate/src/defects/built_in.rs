//! The kinds of Kubernetes 1.34, with every alpha and beta API switched on. A test compares them with an API server's.

use witgate_api::resources::Operation::{self, Connect, Create, Delete, Update};

const STORED: &[Operation] = &[Create, Update, Delete];

/// Each group with its versions and its stored kinds.
const GROUPS: &[(&str, &str, &str)] = &[
    (
        "",
        "v1",
        "ConfigMap Endpoints Event LimitRange Namespace Node PersistentVolume PersistentVolumeClaim Pod PodTemplate \
         ReplicationController ResourceQuota Secret Service ServiceAccount",
    ),
    ("admissionregistration.k8s.io", "v1 v1beta1 v1alpha1", ""),
    ("apiextensions.k8s.io", "v1", "CustomResourceDefinition"),
    ("apiregistration.k8s.io", "v1", "APIService"),
    ("apps", "v1", "ControllerRevision DaemonSet Deployment ReplicaSet StatefulSet"),
    ("authentication.k8s.io", "v1", ""),
    ("authorization.k8s.io", "v1", ""),
    ("autoscaling", "v2 v1", "HorizontalPodAutoscaler"),
    ("batch", "v1", "CronJob Job"),
    (
        "certificates.k8s.io",
        "v1 v1beta1 v1alpha1",
        "CertificateSigningRequest ClusterTrustBundle PodCertificateRequest",
    ),
    ("coordination.k8s.io", "v1 v1beta1 v1alpha2", "Lease LeaseCandidate"),
    ("discovery.k8s.io", "v1", "EndpointSlice"),
    ("events.k8s.io", "v1", "Event"),
    ("flowcontrol.apiserver.k8s.io", "v1", "FlowSchema PriorityLevelConfiguration"),
    ("internal.apiserver.k8s.io", "v1alpha1", "StorageVersion"),
    ("networking.k8s.io", "v1 v1beta1", "IPAddress Ingress IngressClass NetworkPolicy ServiceCIDR"),
    ("node.k8s.io", "v1", "RuntimeClass"),
    ("policy", "v1", "PodDisruptionBudget"),
    ("rbac.authorization.k8s.io", "v1", "ClusterRole ClusterRoleBinding Role RoleBinding"),
    (
        "resource.k8s.io",
        "v1 v1beta2 v1beta1 v1alpha3",
        "DeviceClass DeviceTaintRule ResourceClaim ResourceClaimTemplate ResourceSlice",
    ),
    ("scheduling.k8s.io", "v1", "PriorityClass"),
    (
        "storage.k8s.io",
        "v1 v1beta1 v1alpha1",
        "CSIDriver CSINode CSIStorageCapacity StorageClass VolumeAttachment VolumeAttributesClass",
    ),
    ("storagemigration.k8s.io", "v1alpha1", "StorageVersionMigration"),
];

/// The other kinds, with the operations for which the API server calls webhooks.
const OTHERS: &[(&str, &str, &[Operation])] = &[
    ("", "Binding", &[Create]),
    ("", "ComponentStatus", &[]),
    (
        "",
        "NodeProxyOptions PodAttachOptions PodExecOptions PodPortForwardOptions PodProxyOptions ServiceProxyOptions",
        &[Connect],
    ),
    // So that no webhook can keep an administrator from removing it.
    (
        "admissionregistration.k8s.io",
        "MutatingAdmissionPolicy MutatingAdmissionPolicyBinding MutatingWebhookConfiguration \
         ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding ValidatingWebhookConfiguration",
        &[],
    ),
    ("authentication.k8s.io", "SelfSubjectReview TokenRequest TokenReview", &[Create]),
    (
        "authorization.k8s.io",
        "LocalSubjectAccessReview SelfSubjectAccessReview SelfSubjectRulesReview SubjectAccessReview",
        &[Create],
    ),
    ("autoscaling", "Scale", &[Update]),
    ("policy", "Eviction", &[Create]),
];

/// Groups, kinds and operations.
pub(super) fn kinds() -> impl Iterator<Item = (&'static str, &'static str, &'static [Operation])> {
    let lists = GROUPS.iter().map(|&(group, _, kinds)| (group, kinds, STORED)).chain(OTHERS.iter().copied());
    lists.flat_map(|(group, kinds, operations)| kinds.split_whitespace().map(move |kind| (group, kind, operations)))
}

pub(super) fn versions(group: &str) -> impl Iterator<Item = &'static str> {
    GROUPS.iter().filter(move |listed| listed.0 == group).flat_map(|(_, versions, _)| versions.split_whitespace())
}

pub(super) fn is_group(group: &str) -> bool {
    GROUPS.iter().any(|listed| listed.0 == group)
}

/// None for a kind whose operations follow from its verbs.
pub(super) fn unusual_operations(group: &str, kind: &str) -> Option<&'static [Operation]> {
    let found = OTHERS.iter().find(|listed| listed.0 == group && listed.1.split_whitespace().any(|name| name == kind));
    found.map(|(.., operations)| *operations)
}
