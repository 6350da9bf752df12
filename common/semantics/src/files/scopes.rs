//! The cluster-scoped kinds that are known without discovery.

pub(super) fn is_cluster_scoped(group: &str, kind: &str) -> bool {
    match group {
        "" => matches!(kind, "ComponentStatus" | "Namespace" | "Node" | "PersistentVolume"),
        "authorization.k8s.io" => kind != "LocalSubjectAccessReview",
        "certificates.k8s.io" => kind != "PodCertificateRequest",
        "networking.k8s.io" => matches!(kind, "IPAddress" | "IngressClass" | "ServiceCIDR"),
        "quota.openshift.io" => kind == "ClusterResourceQuota",
        "rbac.authorization.k8s.io" => kind.starts_with("Cluster"),
        "redhatcop.redhat.io" => matches!(kind, "GroupConfig" | "NamespaceConfig" | "UserConfig"),
        "resource.k8s.io" => !kind.starts_with("ResourceClaim"),
        "storage.k8s.io" => kind != "CSIStorageCapacity",
        "security.openshift.io" => kind == "SecurityContextConstraints",
        "scheduling.k8s.io" => kind == "PriorityClass",
        crate::GROUP => kind.starts_with("Cluster") || matches!(kind, "PolicyWaiver" | "ViolationBaseline"),
        "admissionregistration.k8s.io"
        | "apiextensions.k8s.io"
        | "apiregistration.k8s.io"
        | "authentication.k8s.io"
        | "flowcontrol.apiserver.k8s.io"
        | "internal.apiserver.k8s.io"
        | "node.k8s.io"
        | "storagemigration.k8s.io"
        | "constraints.gatekeeper.sh"
        | "expansion.gatekeeper.sh"
        | "fixtures.witgate.dev"
        | "externaldata.gatekeeper.sh"
        | "mutations.gatekeeper.sh"
        | "syncset.gatekeeper.sh"
        | "templates.gatekeeper.sh"
        | "config.openshift.io"
        | "console.openshift.io"
        | "machineconfiguration.openshift.io"
        | "oauth.openshift.io"
        | "project.openshift.io"
        | "user.openshift.io" => true,
        _ => false,
    }
}

/// Whether [`is_cluster_scoped`] knows all of the group's kinds. Only Kubernetes may have a group without a dot.
pub(super) fn is_known(group: &str) -> bool {
    const WITH_NAMESPACED_KINDS: [&str; 6] =
        ["coordination", "discovery", "events", "networking", "rbac.authorization", "storage"];
    !group.contains('.')
        || group == crate::GROUP
        || group.strip_suffix(".k8s.io").is_some_and(|name| WITH_NAMESPACED_KINDS.contains(&name))
}
