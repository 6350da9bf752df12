use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::{Instant, SystemTime},
};

use witgate_api::{
    model::{Exclusions, Expansion, Id, Origin, Point, Policy, Rule},
    resources::{Action, KindSelector, Operation},
};
use witgate_limits::Limits;

use crate::{
    Failure, LoadedPolicy, Review, TenantRules, Waiver,
    exclusions::Excluder,
    index::Index,
    matching::candidates,
    rules::{Footprint, conflicts},
    spared,
};

/// The policies behind one webhook entry. They share an owner class and what happens when witgate is down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Lane {
    pub tenant: bool,
    /// Holds the policies that deny. The other lanes hold those that warn or only record.
    pub fail_closed: bool,
}

impl Lane {
    /// Tenants come first, so that the cluster's mutators have the last word.
    pub const ALL: [Self; 4] = [
        Self { tenant: true, fail_closed: true },
        Self { tenant: true, fail_closed: false },
        Self { tenant: false, fail_closed: true },
        Self { tenant: false, fail_closed: false },
    ];

    /// What follows `/validate/` or `/mutate/`.
    pub fn path(self) -> &'static str {
        match (self.tenant, self.fail_closed) {
            (true, true) => "tenant-deny",
            (true, false) => "tenant-warn",
            (false, true) => "cluster-deny",
            (false, false) => "cluster-warn",
        }
    }
}

/// The circumstances of one evaluation.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    pub point: Point,
    /// None takes all policies.
    pub lane: Option<Lane>,
    pub deadline: Instant,
    /// What guests read as the time, and what waivers expire by.
    pub now: SystemTime,
}

impl Pass {
    /// All policies, starting now.
    pub fn new(point: Point, limits: &Limits) -> Self {
        Self { point, lane: None, deadline: Instant::now() + limits.request_time, now: SystemTime::now() }
    }
}

/// The requests that one policy needs to see.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interest {
    /// Never empty. For a tenant, already narrowed to the allow list.
    pub kinds: Vec<KindSelector>,
    /// Never empty, and without `*`.
    pub operations: Vec<Operation>,
    /// The tenant's namespace.
    pub namespace: Option<String>,
}

/// The policies and waivers in force at one moment.
#[derive(Debug, Default)]
pub struct PolicySet {
    cluster: Group,
    edits: Group,
    expansions: Group,
    /// Rules that are not in force, with the cause.
    conflicts: BTreeMap<Id, String>,
    tenants: HashMap<String, Group>,
    waivers: HashMap<Id, Vec<Waiver>>,
    rules: Arc<TenantRules>,
    excluder: Excluder,
    /// The keys of the labels that any policy's match reads.
    selected_labels: HashSet<String>,
    /// That of `edits`.
    pub(crate) footprint: Footprint,
}

/// One owner's policies, ordered by identity.
#[derive(Debug, Default)]
struct Group {
    policies: Vec<Arc<LoadedPolicy>>,
    index: Index,
}

/// A policy that applies, or that cannot tell whether it does.
pub(crate) struct Matched<'a> {
    pub(crate) policy: &'a Arc<LoadedPolicy>,
    pub(crate) undecided: Option<Failure>,
}

impl PolicySet {
    pub fn new(
        policies: impl IntoIterator<Item = Arc<LoadedPolicy>>,
        waivers: Vec<Waiver>,
        rules: Arc<TenantRules>,
    ) -> Self {
        let mut policies: Vec<_> = policies.into_iter().collect();
        policies.sort_by(|a, b| a.id().cmp(b.id()));
        let conflicts = conflicts::find(policies.iter().map(|policy| policy.policy()));
        policies.retain(|policy| !conflicts.contains_key(policy.id()));
        let mut set = Self { rules, conflicts, ..Self::default() };
        for policy in policies {
            let group = match (&policy.id().namespace, policy.policy().rule()) {
                (Some(namespace), _) => set.tenants.entry(namespace.clone()).or_default(),
                (None, None) => &mut set.cluster,
                (None, Some(Rule::Edit(_))) => &mut set.edits,
                (None, Some(Rule::Expansion(_))) => &mut set.expansions,
            };
            group.index.insert(group.policies.len(), &policy.matcher);
            set.selected_labels.extend(policy.matcher.label_keys());
            group.policies.push(policy);
        }
        set.footprint = Footprint::of(set.edits.policies.iter().filter_map(|loaded| match loaded.policy().rule()? {
            Rule::Edit(edit) => Some(edit),
            Rule::Expansion(_) => None,
        }));
        for waiver in &waivers {
            for id in &waiver.policies {
                set.waivers.entry(id.clone()).or_default().push(waiver.clone());
            }
        }
        set
    }

    /// Has the policies of Gatekeeper's kinds leave some things alone.
    #[must_use]
    pub fn with_exclusions(self, exclusions: Exclusions) -> Self {
        Self { excluder: Excluder::new(exclusions), ..self }
    }

    /// Some of its policies, under the same waivers, rules and exclusions.
    #[must_use]
    pub fn with_only(&self, policies: impl IntoIterator<Item = Arc<LoadedPolicy>>) -> Self {
        let mut set = Self::new(policies, Vec::new(), self.rules.clone()).with_exclusions(self.exclusions().clone());
        let waivers = set.policies().filter_map(|policy| self.waivers.get_key_value(policy.id()));
        set.waivers = waivers.map(|(id, waivers)| (id.clone(), waivers.clone())).collect();
        set
    }

    /// Those that have expired too.
    pub fn waivers_of(&self, policy: &Id) -> &[Waiver] {
        self.waivers.get(policy).map_or(&[], Vec::as_slice)
    }

    pub fn exclusions(&self) -> &Exclusions {
        &self.excluder.given
    }

    pub fn policies(&self) -> impl Iterator<Item = &Arc<LoadedPolicy>> {
        self.tenants.values().chain([&self.cluster, &self.edits, &self.expansions]).flat_map(|group| &group.policies)
    }

    /// The mutators and expansions that were left out because they contradict others, each with the cause.
    pub fn conflicts(&self) -> &BTreeMap<Id, String> {
        &self.conflicts
    }

    /// What the validating or the mutating webhook entry of `lane` has to be sent, in a stable order.
    pub fn interests(&self, lane: Lane, mutating: bool) -> Vec<Interest> {
        let is_in_lane = |policy: &&Arc<LoadedPolicy>| policy.lane(Point::Admission) == Some(lane);
        let is_asked =
            |policy: &&Arc<LoadedPolicy>| if mutating { policy.mutates() } else { policy.policy().rule().is_none() };
        let mut policies: Vec<_> = self.policies().filter(is_in_lane).filter(is_asked).collect();
        policies.sort_by_key(|policy| policy.id());
        let mut interests: Vec<_> = policies.into_iter().filter_map(|policy| self.interest(policy, mutating)).collect();
        if !mutating {
            interests.extend(self.interests_in_parents(&interests));
        }
        interests
    }

    /// The kinds of stored object that one of its policies has to be shown. None if it does not audit.
    pub fn audited_kinds(&self, loaded: &LoadedPolicy) -> Vec<KindSelector> {
        let policy = loaded.policy();
        let judges_creation = policy.rule().is_none() && Operation::Create.is_among(&policy.matches.operations);
        if !judges_creation || loaded.lane(Point::Audit).is_none() {
            return Vec::new();
        }
        let (kinds, namespace) = (self.kinds_of(policy), policy.id.namespace.clone());
        let direct = [Interest { kinds, operations: vec![Operation::Create], namespace }];
        self.interests_in_parents(&direct).into_iter().chain(direct).flat_map(|interest| interest.kinds).collect()
    }

    fn kinds_of(&self, policy: &Policy) -> Vec<KindSelector> {
        match &policy.matches.kinds {
            wanted if policy.id.namespace.is_some() => self.rules.narrow(wanted),
            wanted if wanted.is_empty() => vec![KindSelector::default()],
            wanted => wanted.clone(),
        }
    }

    /// Whoever judges Pods must also see the workloads that are expanded into Pods.
    fn interests_in_parents(&self, direct: &[Interest]) -> Vec<Interest> {
        let expansions = self.expansions.policies.iter().filter_map(|loaded| match loaded.policy().rule()? {
            Rule::Expansion(expansion) => Some((expansion, &loaded.policy().matches.kinds)),
            Rule::Edit(_) => None,
        });
        let all: Vec<&Expansion> = expansions.clone().map(|(expansion, _)| expansion).collect();
        let mut implied = Vec::new();
        for (expansion, parents) in expansions {
            let children = conflicts::descendants(&expansion.child, all.iter().copied());
            let covers = |kinds: &KindSelector| children.iter().any(|child| kinds.covers(&child.group, &child.kind));
            for interest in direct.iter().filter(|interest| interest.kinds.iter().any(covers)) {
                let kinds = if interest.namespace.is_some() { self.rules.narrow(parents) } else { parents.clone() };
                implied.extend((!kinds.is_empty()).then(|| Interest { kinds, ..interest.clone() }));
            }
        }
        implied.dedup();
        implied
    }

    fn interest(&self, loaded: &LoadedPolicy, mutating: bool) -> Option<Interest> {
        let policy = loaded.policy();
        let kinds = self.kinds_of(policy);
        let mut operations = vec![Operation::Create, Operation::Update];
        if !mutating {
            operations.extend([Operation::Delete, Operation::Connect]);
        }
        operations.retain(|one| one.is_among(&policy.matches.operations) && one.is_among(&policy.admission_operations));
        let namespace = policy.id.namespace.clone();
        (!kinds.is_empty() && !operations.is_empty()).then_some(Interest { kinds, operations, namespace })
    }

    /// The cluster's policies that apply to `review`.
    pub(crate) fn of_cluster(&self, review: &Review, pass: &Pass) -> Vec<Matched<'_>> {
        if pass.lane.is_some_and(|lane| lane.tenant) { Vec::new() } else { self.matching(&self.cluster, review, pass) }
    }

    /// The declarative mutators that match `review`. They never touch what configures them.
    pub(crate) fn edits(&self, review: &Review, pass: &Pass) -> Vec<Matched<'_>> {
        let is_configuration = || review.group() == witgate_api::GROUP || review.group().ends_with(".gatekeeper.sh");
        if self.edit_count() == 0 || is_configuration() { Vec::new() } else { self.matching(&self.edits, review, pass) }
    }

    pub(crate) fn edit_count(&self) -> usize {
        self.edits.policies.len()
    }

    pub(crate) fn expansions(&self, review: &Review, pass: &Pass) -> Vec<Matched<'_>> {
        self.matching(&self.expansions, review, pass)
    }

    pub(crate) fn has_expansions(&self) -> bool {
        !self.expansions.policies.is_empty()
    }

    /// The policies of the review's own namespace that apply to it.
    pub(crate) fn of_tenant(&self, review: &Review, pass: &Pass) -> Vec<Matched<'_>> {
        match review.namespace().and_then(|namespace| self.tenants.get(namespace)) {
            Some(group) if self.rules.admit(review) && self.rules.admit(review.root()) => {
                self.matching(group, review, pass)
            }
            _ => Vec::new(),
        }
    }

    /// Whether a label can decide which policies apply.
    pub(crate) fn selects_by(&self, label: &str) -> bool {
        self.selected_labels.contains(label) || self.exclusions().label == Some(label)
    }

    /// Whether the same policies are sure to apply to two drafts of one review, which spares matching them anew.
    pub(crate) fn matches_alike(&self, before: &Review, after: &Review) -> bool {
        let Some((before, after)) = before.object.as_ref().zip(after.object.as_ref()) else { return false };
        let [old, new] = [before, after].map(|object| object.labels.iter().filter(|(key, _)| self.selects_by(key)));
        (&before.name, &before.generate_name, before.is_terminating)
            == (&after.name, &after.generate_name, after.is_terminating)
            && old.eq(new)
    }

    /// The name of a waiver that exempts `review` from `policy`.
    pub(crate) fn waiver(&self, policy: &LoadedPolicy, review: &Review, pass: &Pass) -> Option<String> {
        let waivers = self.waivers.get(policy.id())?;
        let covers = |waiver: &&Waiver| waiver.covers(review, pass.now) || waiver.covers(review.root(), pass.now);
        waivers.iter().find(covers).map(|waiver| waiver.name.clone())
    }

    fn matching<'a>(&self, group: &'a Group, review: &Review, pass: &Pass) -> Vec<Matched<'a>> {
        let (candidates, mutating) = (candidates(review), std::ptr::eq(group, &self.edits));
        let is_excluded =
            candidates.first().is_some_and(|own| self.excluder.excludes(review, own, pass.point, mutating));
        // A request without a lane came by webhook rules that are not witgate's.
        let is_spared = pass.lane.is_some() && spared::is_spared(review);
        let is_asked = |policy: &&Arc<LoadedPolicy>| {
            policy.lane(pass.point).is_some_and(|lane| pass.lane.is_none_or(|asked| asked == lane))
                && (!is_spared || spared::is_named(review, &policy.matcher.kinds))
                && !(is_excluded && policy.policy().origin == Origin::Gatekeeper)
                && (pass.point != Point::Admission
                    || review.operation().is_among(&policy.policy().admission_operations))
        };
        let asked =
            group.index.find(&candidates).into_iter().map(|position| &group.policies[position]).filter(is_asked);
        let matched = asked.filter_map(|policy| match policy.matcher.matches(&candidates) {
            Ok(false) => None,
            result => Some(Matched { policy, undecided: result.err() }),
        });
        matched.collect()
    }
}

impl LoadedPolicy {
    /// None where the policy has no action.
    pub fn lane(&self, point: Point) -> Option<Lane> {
        let strictest = self.policy().enforcement.actions(point).next()?;
        Some(Lane { tenant: self.id().namespace.is_some(), fail_closed: strictest == Action::Deny })
    }
}
