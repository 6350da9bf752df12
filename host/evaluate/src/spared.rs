//! What a cluster needs in order to recover, or audit to report, and so only a policy that names the kind may judge.
//!
//! Webhook rules keep these from wildcards. But policies share an entry, so one that names a kind has it sent to all.

use witgate_api::resources::KindSelector;

use crate::Review;

/// API groups, of which every kind is spared. So are Nodes.
pub const SPARED_GROUPS: [&str; 5] =
    ["authentication.k8s.io", "authorization.k8s.io", "coordination.k8s.io", "openreports.io", witgate_api::GROUP];

pub(crate) fn is_spared(review: &Review) -> bool {
    SPARED_GROUPS.contains(&review.group())
        || review.group().is_empty() && matches!(review.kind(), "Node" | "NodeProxyOptions")
}

pub(crate) fn is_named(review: &Review, selectors: &[KindSelector]) -> bool {
    let is_wildcard = |own: &KindSelector| own.kinds.is_empty() || own.kinds.iter().any(|kind| kind == "*");
    selectors.iter().any(|own| !is_wildcard(own) && own.covers(review.group(), review.kind()))
}
