//! What a cluster needs in order to recover, or audit to report, and so only a policy that names the kind may judge.
//!
//! Webhook rules keep these from wildcards. But policies share an entry, so one that names a kind has it sent to all.

use witgate_api::resources::KindSelector;

use crate::Review;

/// Groups, resources and the kinds that their requests carry. With `*`, the whole group is spared.
pub const SPARED: [(&str, &str, &[&str]); 8] = [
    ("", "nodes", &["Node", "NodeProxyOptions"]),
    // Without these two, a new node never turns ready.
    ("certificates.k8s.io", "certificatesigningrequests", &["CertificateSigningRequest"]),
    ("storage.k8s.io", "csinodes", &["CSINode"]),
    ("authentication.k8s.io", "*", &[]),
    ("authorization.k8s.io", "*", &[]),
    ("coordination.k8s.io", "*", &[]),
    ("openreports.io", "*", &[]),
    (witgate_api::GROUP, "*", &[]),
];

pub(crate) fn is_spared(review: &Review) -> bool {
    let mut of_group = SPARED.iter().filter(|(group, ..)| *group == review.group());
    of_group.any(|(_, resource, kinds)| *resource == "*" || kinds.contains(&review.kind()))
}

pub(crate) fn is_named(review: &Review, selectors: &[KindSelector]) -> bool {
    let is_wildcard = |own: &KindSelector| own.kinds.is_empty() || own.kinds.iter().any(|kind| kind == "*");
    selectors.iter().any(|own| !is_wildcard(own) && own.covers(review.group(), review.kind()))
}
