//! The kinds that exist, as far as a cluster's discovery or a set of files tells.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use witgate_api::resources::Operation::{self, Connect, Create, Delete, Update};
use witgate_semantics::{
    Files,
    kubernetes::{items, text, type_of},
    names::{is_kind, is_subdomain, quoted},
};

/// Two shorter names that differ by one letter, such as Role and Rule, may well be two kinds.
const DISTINCTIVE: usize = 7;
/// No kind or group has a longer name, and comparing names takes the product of their lengths.
const LONGEST_NAME: usize = 253;
const STORED_VERBS: [&str; 3] = ["create", "update", "delete"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KnownKind {
    pub group: String,
    pub kind: String,
    /// Empty where they are not known.
    pub versions: BTreeSet<String>,
    /// None where that is not known, or depends on the resource.
    pub namespaced: Option<bool>,
    /// The operations for which the API server calls webhooks.
    pub operations: BTreeSet<Operation>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KnownKinds {
    /// By kind, then by group.
    kinds: BTreeMap<String, BTreeMap<String, KnownKind>>,
    /// For a cluster, the groups whose discovery is down. None for files, which need not show any custom kind.
    unavailable: Option<BTreeSet<String>>,
}

impl KnownKind {
    /// `verbs` are as discovery lists them. With None, the kind may have any operation.
    pub fn new(group: &str, kind: &str, namespaced: Option<bool>, verbs: Option<&[String]>) -> Self {
        let operation = |verb: &String| match verb.as_str() {
            "create" => Some(Create),
            "update" | "patch" => Some(Update),
            "delete" | "deletecollection" => Some(Delete),
            _ => None,
        };
        let unusual = OTHERS.iter().find(|other| other.0 == group && other.1.split(' ').any(|name| name == kind));
        let operations = match (unusual, verbs) {
            (Some((.., operations)), _) => operations.iter().copied().collect(),
            (None, Some(verbs)) => verbs.iter().filter_map(operation).collect(),
            (None, None) => [Create, Update, Delete, Connect].into(),
        };
        Self { group: group.to_owned(), kind: kind.to_owned(), versions: BTreeSet::new(), namespaced, operations }
    }

    #[must_use]
    pub fn in_versions<'a>(self, versions: impl IntoIterator<Item = &'a str>) -> Self {
        Self { versions: versions.into_iter().map(str::to_owned).collect(), ..self }
    }
}

impl KnownKinds {
    /// All that a cluster serves, but for what the `unavailable` groups may have.
    pub fn of_cluster(kinds: impl IntoIterator<Item = KnownKind>, unavailable: BTreeSet<String>) -> Self {
        let mut known = Self { kinds: BTreeMap::new(), unavailable: Some(unavailable) };
        for kind in kinds {
            known.add(kind);
        }
        known
    }

    /// Kubernetes' own kinds.
    pub fn built_in() -> Self {
        let (mut known, scopes) = (Self { kinds: BTreeMap::new(), unavailable: None }, Files::default());
        let verbs = STORED_VERBS.map(str::to_owned);
        for &(group, versions, stored) in GROUPS {
            let others = OTHERS.iter().filter(|other| other.0 == group).map(|other| other.1);
            for kind in others.chain([stored]).flat_map(str::split_whitespace) {
                let namespaced = match kind {
                    "Scale" => None,
                    "NodeProxyOptions" => Some(false),
                    "TokenRequest" => Some(true),
                    _ => Some(scopes.namespaced(&format!("{group}/v1"), kind)),
                };
                known.add(KnownKind::new(group, kind, namespaced, Some(&verbs)).in_versions(versions.split(' ')));
            }
        }
        known
    }

    /// Adds the kind that a CRD defines.
    pub fn add_definition(&mut self, crd: &Value) {
        let (spec, verbs) = (&crd["spec"], STORED_VERBS.map(str::to_owned));
        let namespaced = Some(spec["scope"] != "Cluster");
        let kind = KnownKind::new(text(&spec["group"]), text(&spec["names"]["kind"]), namespaced, Some(&verbs));
        self.add(kind.in_versions(items(&spec["versions"]).map(|version| text(&version["name"]))));
    }

    /// Adds the kind and version of an object in a file. Call it after [`Self::add_definition`].
    pub fn add_object(&mut self, object: &Value) {
        let ((group, kind), api_version) = (type_of(object), text(&object["apiVersion"]));
        match self.kinds.get_mut(kind).and_then(|groups| groups.get_mut(group)) {
            Some(known) if known.versions.is_empty() => {}
            Some(known) => drop(known.versions.insert(api_version.rsplit('/').next().unwrap_or_default().to_owned())),
            None => self.add(KnownKind::new(group, kind, None, None)),
        }
    }

    /// A kind may be served by several resources and in several versions.
    fn add(&mut self, new: KnownKind) {
        let groups = self.kinds.entry(new.kind.clone()).or_default();
        let Some(known) = groups.get_mut(&new.group) else {
            groups.insert(new.group.clone(), new);
            return;
        };
        known.namespaced = known.namespaced.filter(|_| known.namespaced == new.namespaced);
        known.operations.extend(new.operations);
        known.versions.extend(new.versions);
    }

    pub fn all(&self) -> impl Iterator<Item = &KnownKind> {
        self.kinds.values().flat_map(BTreeMap::values)
    }

    /// The kinds of this name, in any group.
    pub fn named(&self, kind: &str) -> impl Iterator<Item = &KnownKind> + use<'_> {
        self.kinds.get(kind).into_iter().flat_map(BTreeMap::values)
    }

    /// Whether `group` may have kinds that are not known. None stands for any group.
    pub(super) fn may_lack_kinds_of(&self, group: Option<&str>) -> bool {
        match (&self.unavailable, group) {
            (Some(unavailable), None) => !unavailable.is_empty(),
            (Some(unavailable), Some(group)) => unavailable.contains(group),
            (None, None) => true,
            // The group of a CRD has a dot.
            (None, Some(group)) => is_subdomain(group) && group.contains('.') && !is_built_in(group),
        }
    }

    /// The fix for a name that is all but that of a known kind. No `groups` means any.
    pub(super) fn misspelling(&self, groups: &[&str], kind: &str) -> Option<String> {
        if let Some(known) = self.named(kind).find(|known| groups.iter().any(|group| resembles(group, &known.group))) {
            return Some(whereabouts(known));
        }
        let typos = usize::from(kind.len() >= DISTINCTIVE);
        self.nearest(kind, typos, groups).map(|known| format!("did you mean {}?", known.kind))
    }

    /// The likely fix for a kind that is certainly not in `groups`.
    pub(super) fn advice(&self, groups: &[&str], kind: &str) -> String {
        if let Some(fix) = self.misspelling(groups, kind) {
            return fix;
        }
        if let Some(known) = self.named(kind).min_by_key(|known| !is_built_in(&known.group)) {
            return whereabouts(known);
        }
        if let Some((_, subresource)) = kind.split_once('/') {
            return match subresource {
                "exec" | "attach" | "portforward" => {
                    "for that, name PodExecOptions or the like, with CONNECT".to_owned()
                }
                _ => "write a kind alone, such as Deployment".to_owned(),
            };
        }
        if !is_kind(kind) {
            return "write one kind to an item, such as Deployment".to_owned();
        }
        let typos = if kind.len() < DISTINCTIVE { 1 } else { 2 };
        match (self.nearest(kind, typos, groups), self.nearest(kind, 1, &[])) {
            (Some(known), _) => format!("did you mean {}?", known.kind),
            (None, Some(known)) => format!("did you mean {}? {}", known.kind, whereabouts(known)),
            (None, None) => "check the spelling, or install its CRD".to_owned(),
        }
    }

    /// The known group that `group` was probably meant as.
    pub(super) fn group_like(&self, group: &str) -> Option<&str> {
        self.all().map(|known| known.group.as_str()).find(|known| resembles(group, known))
    }

    /// Case and a plural's ending count for nothing.
    fn nearest(&self, kind: &str, typos: usize, groups: &[&str]) -> Option<&KnownKind> {
        let given = Some(kind.to_ascii_lowercase()).filter(|name| name.len() <= LONGEST_NAME)?;
        let singular = |ending: &str, stem_ending: &str| Some(given.strip_suffix(ending)?.to_owned() + stem_ending);
        let forms = [Some(given.clone()), singular("s", ""), singular("es", ""), singular("ies", "y")];
        let distance = |known: &KnownKind| {
            let name = known.kind.to_ascii_lowercase();
            if forms.iter().flatten().any(|form| *form == name) {
                return Some(0);
            }
            let is_close = name.len().abs_diff(given.len()) <= typos;
            is_close.then(|| strsim::osa_distance(&name, &given)).filter(|distance| *distance <= typos)
        };
        let is_in_reach = |known: &&KnownKind| groups.is_empty() || groups.contains(&known.group.as_str());
        let near = self.all().filter(is_in_reach).filter_map(|known| Some((distance(known)?, known)));
        near.min_by_key(|(distance, _)| *distance).map(|(_, known)| known)
    }
}

/// Whether `given` is `known` with a version, in another case, with or without Kubernetes' domain, or with one typo.
fn resembles(given: &str, known: &str) -> bool {
    if given == known || given.len() > LONGEST_NAME {
        return false;
    }
    let name = given.split('/').next().unwrap_or_default().to_ascii_lowercase();
    if known.is_empty() {
        return ["", "v1", "core"].contains(&name.as_str());
    }
    name.trim_end_matches(".k8s.io") == known.trim_end_matches(".k8s.io")
        || known.split('.').next() == Some(&name)
        || (name.len().abs_diff(known.len()) <= 1 && strsim::osa_distance(&name, known) <= 1)
}

fn whereabouts(known: &KnownKind) -> String {
    format!("{} is in {}", known.kind, group_name(&known.group))
}

pub(super) fn group_name(group: &str) -> String {
    match group {
        "" => "the core group, which is written \"\"".to_owned(),
        _ if is_subdomain(group) => format!("the group {group}"),
        _ => format!("the group {}", quoted(group)),
    }
}

/// The groups of Kubernetes 1.34, each with its versions and its stored kinds. Every alpha and beta API is switched on.
/// A test compares them with an API server's.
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

fn is_built_in(group: &str) -> bool {
    GROUPS.iter().any(|listed| listed.0 == group)
}
