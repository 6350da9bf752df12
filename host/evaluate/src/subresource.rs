//! Requests that act on an object without carrying it: `exec`, `scale`, `eviction` and the like.
//!
//! Every policy can match these by the kind that they carry. A policy whose conventions say so also follows them to
//! the object, which is called the parent here.

use std::collections::BTreeSet;

use futures::future::BoxFuture;
use kube::{api::ApiResource, core::GroupVersionKind};
use serde_json::Value;
use witgate_api::{
    model::Point,
    resources::{KindSelector, Operation},
};
use witgate_semantics::{
    kubernetes::{items, text},
    request::{Kind, Resource},
    string_map,
};

use crate::{Failure, Finding, Lookup, Review, WorldError, validate::Evaluation, wildcards, world::find_stored};

/// The kinds that a CONNECT carries, each with its parent's. All are of the core group.
pub const CONNECTIONS: [(&str, &str); 6] = [
    ("NodeProxyOptions", "Node"),
    ("PodAttachOptions", "Pod"),
    ("PodExecOptions", "Pod"),
    ("PodPortForwardOptions", "Pod"),
    ("PodProxyOptions", "Pod"),
    ("ServiceProxyOptions", "Service"),
];

/// The other kinds whose parent is always of one kind of the core group: group, kind, and the parent's kind.
const ACTIONS: [(&str, &str, &str); 3] = [
    ("", "Binding", "Pod"),
    ("authentication.k8s.io", "TokenRequest", "ServiceAccount"),
    ("policy", "Eviction", "Pod"),
];

/// The built-in resources that can be scaled: group, resource and kind.
const SCALABLE: [(&str, &str, &str); 4] = [
    ("", "replicationcontrollers", "ReplicationController"),
    ("apps", "deployments", "Deployment"),
    ("apps", "replicasets", "ReplicaSet"),
    ("apps", "statefulsets", "StatefulSet"),
];

pub(crate) const REPLICAS: &str = ".spec.replicas";

struct Parent {
    kind: Kind,
    /// Where a workload keeps its replicas.
    replicas_path: String,
}

impl Review {
    pub(crate) fn is_scale(&self) -> bool {
        self.subresource() == "scale"
    }

    /// The kind of the core group that it acts on without carrying it.
    pub(crate) fn parent_kind(&self) -> Option<&'static str> {
        let mut known = CONNECTIONS.into_iter().map(|(kind, parent)| ("", kind, parent)).chain(ACTIONS);
        known.find(|&(group, kind, _)| kind == self.kind() && group == self.group()).map(|(.., parent)| parent)
    }

    pub(crate) fn has_parent(&self) -> bool {
        self.is_scale() || self.is_request() && self.parent_kind().is_some()
    }
}

/// What a policy on these kinds is sent for CONNECT, besides those kinds themselves.
pub(crate) fn connections_to(selectors: &[KindSelector]) -> Option<KindSelector> {
    let is_selected = |parent| selectors.iter().any(|selector| wildcards::selects(selector, "", parent));
    let kinds: Vec<_> =
        CONNECTIONS.into_iter().filter(|(_, parent)| is_selected(parent)).map(|(kind, _)| kind.to_owned()).collect();
    (!kinds.is_empty()).then(|| KindSelector { api_groups: vec![String::new()], kinds })
}

impl<'a> Evaluation<'a> {
    /// What the policies that follow subresources say of a review that [has a parent](Review::has_parent).
    pub(crate) fn parent_findings(self) -> BoxFuture<'a, Vec<Finding>> {
        // A rise leads back to `validate`, so the future needs a type that can be named.
        Box::pin(self.follow_to_parent())
    }

    async fn follow_to_parent(self) -> Vec<Finding> {
        let Self { evaluator, set, review, options, world } = self;
        let parent = Parent::of(self).await;
        // The options of a CONNECT have no metadata, so a bare object carries the name.
        let own_kind = Kind { group: review.group().to_owned(), kind: review.kind().to_owned(), ..Kind::default() };
        let mut matched = set.matching_any_labels(&review.with_bare_object(own_kind), options);
        let is_rise = review.is_scale() && matches!(review.replicas(), [old, new] if new > old);
        let mut scaled = Vec::new();
        for kind in parent.as_ref().map_or_else(|_| possible_kinds(self), |parent| vec![parent.kind.clone()]) {
            let of_parent = set.matching_any_labels(&review.about(kind), options).into_iter();
            if review.operation() == Operation::Connect {
                // `*` does not count: a policy written for Pods would fail on what an `exec` carries.
                matched.extend(of_parent.filter(|one| one.policy.matcher.lists(Operation::Connect)));
            } else if is_rise {
                scaled.extend(of_parent);
            }
        }
        for list in [&mut matched, &mut scaled] {
            list.retain(|one| one.policy.validates());
            list.sort_by_key(|one| (one.policy.id().namespace.is_some(), one.policy.id()));
            list.dedup_by_key(|one| one.policy.id());
        }
        if scaled.is_empty() && matched.iter().all(|one| one.policy.matcher.labels.is_none()) {
            return self.findings_of(matched).await;
        }

        let stored = match parent {
            Ok(parent) => {
                let lookup =
                    Lookup::new(&parent.kind.api_version(), &parent.kind.kind, review.namespace(), Some(review.name()));
                match find_stored(world, &lookup).await.transpose() {
                    Some(stored) => stored.map(|stored| (parent, stored)),
                    None if review.is_scale() || options.point == Point::Test => {
                        Err(Failure::of_lookup(&lookup, WorldError::Refused("it does not exist".to_owned())))
                    }
                    // The API server will say that it does not exist, which a drain takes for done.
                    None => return Vec::new(),
                }
            }
            Err(failure) => Err(failure),
        };
        match stored.as_ref().map(|(_, stored)| string_map(&stored["metadata"]["labels"])) {
            Ok(labels) => matched.retain(|one| one.policy.matcher.matches_labels(&labels)),
            Err(failure) => {
                for one in matched.iter_mut().filter(|one| one.policy.matcher.labels.is_some()) {
                    one.undecided = Some(failure.clone());
                }
            }
        }
        let mut findings = self.findings_of(matched).await;
        if !scaled.is_empty() {
            match stored.and_then(|(parent, stored)| parent.scaled(review, &stored)) {
                Ok(update) => findings.extend(evaluator.validate(set, &update, *options, world).await),
                Err(failure) => findings.extend(scaled.iter().map(|one| self.failure_of(one.policy, failure.clone()))),
            }
        }
        findings
    }
}

impl Parent {
    async fn of(evaluation: Evaluation<'_>) -> Result<Self, Failure> {
        let Resource { group, version, resource } = &evaluation.review.request.envelope.resource;
        let parent = |group: &str, version: &str, kind: &str, path: &str| Self {
            kind: Kind { group: group.to_owned(), version: version.to_owned(), kind: kind.to_owned() },
            replicas_path: path.to_owned(),
        };
        if let Some(kind) = evaluation.review.parent_kind() {
            return Ok(parent("", "v1", kind, REPLICAS));
        }
        if let Some((.., kind)) = SCALABLE.into_iter().find(|known| (known.0, known.1) == (group, resource)) {
            return Ok(parent(group, version, kind, REPLICAS));
        }
        let name = format!("{resource}.{group}");
        let lookup = Lookup::new("apiextensions.k8s.io/v1", "CustomResourceDefinition", None, Some(&name));
        if let Some(definition) = find_stored(evaluation.world, &lookup).await? {
            let spec = &definition["spec"];
            let served = items(&spec["versions"]).find(|served| served["name"] == **version);
            let path = served.and_then(|served| served["subresources"]["scale"]["specReplicasPath"].as_str());
            return Ok(parent(group, version, text(&spec["names"]["kind"]), path.unwrap_or(REPLICAS)));
        }
        // An aggregated API has no CRD to tell its kind.
        let plural = |kind: &Kind| ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, &kind.kind)).plural;
        let named = possible_kinds(evaluation).into_iter().find(|kind| plural(kind) == *resource);
        let unknown = || Failure::Rule(format!("cannot tell the kind of {name}; name that kind in spec.match.kinds"));
        Ok(Self { kind: named.ok_or_else(unknown)?, replicas_path: REPLICAS.to_owned() })
    }

    /// The update of the workload that a Scale stands for.
    fn scaled(&self, review: &Review, workload: &Value) -> Result<Review, Failure> {
        let update = review.about(self.kind.clone()).resizing(workload, &self.replicas_path, review.replicas());
        update.ok_or_else(|| Failure::Rule(format!("finds no replicas at {}", self.replicas_path)))
    }
}

/// The kinds that policies list in the group of the request's resource. `*` may be one of them.
fn possible_kinds(Evaluation { set, review, .. }: Evaluation<'_>) -> Vec<Kind> {
    let Resource { group, version, .. } = &review.request.envelope.resource;
    let selectors = set.policies_for(review).flat_map(|policy| &policy.matcher.given.kinds);
    let listed = selectors.flat_map(|selector| selector.kinds.iter().filter(|kind| selector.covers(group, kind)));
    let kinds: BTreeSet<_> = listed.map(String::as_str).chain(["*"]).collect();
    let in_group = |kind: &str| Kind { group: group.clone(), version: version.clone(), kind: kind.to_owned() };
    kinds.into_iter().map(in_group).collect()
}
