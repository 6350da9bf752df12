use std::{
    borrow::Cow,
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicBool},
    time::SystemTime,
};

use itertools::Itertools;
use serde::Deserialize;
use witgate_api::{
    model::{Enforcement, Id, Point, Policy},
    resources::{Action, InvalidSpec, KindSelector, Location, Operation},
};
use witgate_sandbox::{Description, GroupKind, GuestKind};
use witgate_semantics::{NAMESPACE_NAME_LABEL, image};

use crate::{
    Code, Evaluator, Lane, LoadError, Review,
    guest::{CheckedSource, Guest},
    matching::{Candidate, Matcher, candidates, selector},
};

/// A policy whose code and match have been checked.
#[derive(Debug)]
pub struct LoadedPolicy {
    policy: Policy,
    pub(crate) matcher: Matcher,
    pub(crate) guest: Arc<Guest>,
    mutates: bool,
    /// Whether its match, its overrides or its source read the request's Namespace. A compiled module does not tell.
    pub(crate) reads_namespace: bool,
    /// Whether the API server is known to have webhook rules for it.
    pub(crate) has_rules: AtomicBool,
}

impl Evaluator {
    pub async fn load_policy(&self, mut policy: Policy, code: Code) -> Result<Arc<LoadedPolicy>, LoadError> {
        if let Code::Component(component) = &code
            && policy.matches.kinds.is_empty()
        {
            let selector = |GroupKind { group, kind }| KindSelector { api_groups: vec![group], kinds: vec![kind] };
            policy.matches.kinds = component.description().kinds.iter().cloned().map(selector).collect();
        }
        if let Code::Component(component) = &code
            && policy.matches.operations.is_empty()
        {
            policy.matches.operations = described_operations(component.description());
        }
        default_operations(&mut policy);
        let matcher = Matcher::new(&policy.matches)?;
        for (index, entry) in policy.rollout.action_overrides.iter().enumerate() {
            let field = format!("spec.actionOverrides[{index}].namespaceSelector");
            selector(&field, &Some(entry.namespace_selector.clone()))?;
        }
        let guest =
            self.load_guest(GuestKind::Policy, &policy.id, policy.principal(), code, &policy.parameters).await?;
        // A package from before Rego could mutate says that it does not, and its `patch` stays without effect.
        let described = guest.description().map(|description| description.mutates);
        let mutates =
            guest.checked.as_ref().map_or(described == Some(true), |source| source.mutates && described != Some(false));
        let loaded = LoadedPolicy::new(policy, matcher, guest, mutates);
        let kinds = &loaded.policy.matches.kinds;
        let is_wildcard =
            |selector: &KindSelector| selector.kinds.is_empty() || selector.kinds.iter().any(|kind| kind == "*");
        if loaded.claims_keys() && (kinds.is_empty() || kinds.iter().any(is_wildcard)) {
            let problem = "a policy that claims keys must name its kinds, since witgate reads every object of them";
            return Err(InvalidSpec::new("spec.match.kinds", problem).into());
        }
        Ok(loaded)
    }
}

/// The operations that a module checks unless its resource says otherwise. Empty if it leaves that open.
///
/// The contract's `description` is released and has no such field, so they are a keyword of the parameters' schema.
pub fn described_operations(description: &Description) -> Vec<Operation> {
    #[derive(Deserialize)]
    struct Keywords {
        #[serde(rename = "x-witgate-operations")]
        operations: Vec<Operation>,
    }
    let keywords = description.parameters_schema.as_deref().and_then(|schema| serde_json::from_str(schema).ok());
    keywords
        .map(|Keywords { operations }| operations.into_iter().unique_by(|one| one.name()).collect())
        .unwrap_or_default()
}

fn default_operations(policy: &mut Policy) {
    if policy.matches.operations.is_empty() && policy.conventions.judges_writes_by_default {
        policy.matches.operations = vec![Operation::Create, Operation::Update];
    }
}

impl LoadedPolicy {
    fn new(policy: Policy, matcher: Matcher, guest: Arc<Guest>, mutates: bool) -> Arc<Self> {
        let mut loaded = Self { policy, matcher, guest, mutates, reads_namespace: false, has_rules: false.into() };
        loaded.reads_namespace = loaded.matcher.selects_namespaces()
            || loaded.overrides_by_labels()
            || loaded.source_mentions("namespaceObject");
        Arc::new(loaded)
    }

    /// A policy whose code is not available. It fails, under its action, on every request that it matches.
    ///
    /// Where its selectors are what is broken, it keeps its kinds and operations alone.
    pub fn broken(mut policy: Policy, mutates: bool, cause: impl ToString) -> Arc<Self> {
        default_operations(&mut policy);
        let matcher = Matcher::new(&policy.matches).unwrap_or_else(|_| Matcher::of_kinds(&policy.matches));
        let guest = Arc::new(Guest::missing(policy.principal(), cause.to_string()));
        Self::new(policy, matcher, guest, mutates)
    }

    /// With its kinds and operations defaulted.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn id(&self) -> &Id {
        &self.policy.id
    }

    /// `sha256:…` of the component or the source. Empty for a broken policy.
    pub fn digest(&self) -> &str {
        self.guest.digest()
    }

    /// Its operations, if they are those that its module describes.
    pub fn described_operations(&self) -> Vec<Operation> {
        let described = self.guest.description().map(described_operations);
        described.filter(|described| *described == self.policy.matches.operations).unwrap_or_default()
    }

    pub fn mutates(&self) -> bool {
        self.mutates || self.policy.edit().is_some()
    }

    /// Whether it has anything to say in the validating stage. A compiled module always may.
    pub fn validates(&self) -> bool {
        self.policy.rule().is_none()
            && self.guest.checked.as_ref().is_none_or(|source| source.validates || source.claims)
    }

    /// None where the policy has no action.
    pub fn lane(&self, point: Point) -> Option<Lane> {
        let strictest = self.policy.strictest_action(point)?;
        Some(Lane { tenant: self.id().namespace.is_some(), fail_closed: strictest == Action::Deny })
    }

    /// Whether it only warns or records at `point`, in every namespace and at any time.
    pub(crate) fn is_advisory(&self, point: Point) -> bool {
        self.policy.strictest_action(point) != Some(Action::Deny)
    }

    /// Whether its action depends on a label of the Namespace that can change.
    pub fn overrides_by_labels(&self) -> bool {
        self.policy.rollout.label_keys().any(|key| key != NAMESPACE_NAME_LABEL)
    }

    /// Its enforcement at a location and a time, by its overrides and its date.
    pub fn enforcement_in(&self, location: Location, now: SystemTime) -> Cow<'_, Enforcement> {
        self.enforcement_at(self.final_action_in(location), now)
    }

    /// Its action at a location once its date has passed. None if its actions differ by point.
    pub fn final_action_in(&self, location: Location) -> Option<Action> {
        let Enforcement::Everywhere(action) = self.policy.enforcement else { return None };
        Some(self.policy.rollout.final_action_in(action, location))
    }

    /// As [`Self::final_action_in`]. A Namespace that is relabelled gets the stricter of its old and its new action.
    pub(crate) fn final_action_for(&self, review: &Review) -> Option<Action> {
        if self.policy.rollout.action_overrides.is_empty() {
            return self.final_action_in(Location::Cluster);
        }
        let action = |candidate: &Candidate| match (candidate.namespace, &candidate.namespace_labels) {
            (None, _) => self.final_action_in(Location::Cluster),
            (_, Some(labels)) => self.final_action_in(Location::Namespace(labels)),
            _ if self.overrides_by_labels() => self.final_action_in(Location::Unknown),
            (Some(name), None) => {
                let known = BTreeMap::from([(NAMESPACE_NAME_LABEL.to_owned(), name.to_owned())]);
                self.final_action_in(Location::Namespace(&known))
            }
        };
        candidates(review).iter().filter_map(action).reduce(Action::stricter)
    }

    /// Its enforcement for the review's object at the time `now`.
    pub(crate) fn enforcement_for(&self, review: &Review, now: SystemTime) -> Cow<'_, Enforcement> {
        self.enforcement_at(self.final_action_for(review), now)
    }

    pub(crate) fn enforcement_at(&self, final_action: Option<Action>, now: SystemTime) -> Cow<'_, Enforcement> {
        final_action.map_or(Cow::Borrowed(&self.policy.enforcement), |action| {
            Cow::Owned(Enforcement::Everywhere(self.policy.rollout.action_at(action, now)))
        })
    }

    /// Whether its source, inline or in a module, holds this text.
    pub fn source_mentions(&self, text: &str) -> bool {
        self.guest.checked.iter().flat_map(|checked| &checked.source.files).any(|file| file.text.contains(text))
    }

    pub fn reads_inventory(&self) -> bool {
        self.guest.checked.as_deref().is_some_and(CheckedSource::reads_inventory)
    }

    /// Whether it may look up the cluster's objects. A compiled module says so in its description.
    pub fn looks_up(&self) -> bool {
        match &self.guest.checked {
            Some(checked) => checked.looks_up,
            None => self
                .guest
                .description()
                .is_some_and(|description| description.reads.iter().any(|read| read.group != image::GROUP)),
        }
    }

    pub fn claims_keys(&self) -> bool {
        match &self.guest.checked {
            Some(checked) => checked.claims,
            None => self.guest.module.as_ref().is_some_and(|module| module.has_claims()),
        }
    }

    /// Whether the objects of a kind hold keys for it. Those that the rest of its match leaves out do too.
    pub fn claims_for(&self, group: &str, kind: &str) -> bool {
        self.claims_keys() && self.policy.matches.kinds.iter().any(|selector| selector.names(group, kind))
    }

    /// Likely mistakes in its source. Each is one line that starts with its place.
    pub fn warnings(&self) -> &[String] {
        self.guest.checked.as_deref().map_or(&[], |checked| &checked.warnings)
    }
}
