mod applying;
mod interests;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ptr,
    sync::{Arc, atomic::Ordering::Relaxed},
};

pub use applying::{Applying, ApplyingPolicy, ApplyingWaiver};
pub use interests::{Interest, Scaling};
use itertools::Itertools;
use witgate_api::{
    model::{Exclusions, Id, Point, Rule},
    resources::{KindSelector, Operation, Provenance},
};

use crate::{
    EvalOptions, Failure, Glob, Lane, LoadedPolicy, Requirement, Review, TenantRules, Waiver, glob,
    index::Index,
    matching::{Candidate, candidates},
    rules::{Footprint, conflicts},
    wildcards,
};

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
    pub(crate) rules: Arc<TenantRules>,
    exclusions: Exclusions,
    requirements: Vec<Arc<Requirement>>,
    /// The keys of the labels that any policy's match reads, or the exclusions.
    pub(crate) selected_labels: Arc<HashSet<String>>,
    /// The parts of an object that the mutators in `edits` read or write.
    pub(crate) footprint: Footprint,
    pub(crate) has_claims: bool,
}

/// One owner's policies, ordered by identity.
#[derive(Debug, Default)]
struct Group {
    policies: Vec<Arc<LoadedPolicy>>,
    index: Index,
    /// Those that mutate and deny.
    denying_mutators: Vec<Arc<LoadedPolicy>>,
    /// Those that depend on the request's Namespace.
    namespace_readers: Vec<Arc<LoadedPolicy>>,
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
        let mut policies: Vec<_> = policies.into_iter().sorted_by(|a, b| a.id().cmp(b.id())).collect();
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
            if policy.mutates() && !policy.is_advisory(Point::Admission) {
                group.denying_mutators.push(policy.clone());
            }
            if policy.reads_namespace {
                group.namespace_readers.push(policy.clone());
            }
            set.has_claims |= policy.claims_keys();
            Arc::make_mut(&mut set.selected_labels).extend(policy.matcher.label_keys());
            group.policies.push(policy);
        }
        set.footprint = Footprint::of(set.edits.policies.iter().filter_map(|loaded| loaded.policy().edit()));
        for waiver in &waivers {
            for id in &waiver.policies {
                set.waivers.entry(id.clone()).or_default().push(waiver.clone());
            }
        }
        set
    }

    /// Sets what the policies that obey exclusions leave alone.
    #[must_use]
    pub fn with_exclusions(mut self, exclusions: Exclusions) -> Self {
        Arc::make_mut(&mut self.selected_labels).extend(exclusions.label.map(str::to_owned));
        Self { exclusions, ..self }
    }

    #[must_use]
    pub fn with_requirements(self, requirements: Vec<Arc<Requirement>>) -> Self {
        Self { requirements, ..self }
    }

    pub fn requirements(&self) -> &[Arc<Requirement>] {
        &self.requirements
    }

    /// The requirements that bear on `review`, if the mutating entry of `lane` is asked.
    pub fn requirements_for(&self, review: &Review, lane: Option<Lane>) -> &[Arc<Requirement>] {
        let creates_pod = review.operation() == Operation::Create
            && (review.group(), review.kind(), review.subresource()) == ("", "Pod", "");
        if creates_pod && lane == Some(Requirement::LANE) { &self.requirements } else { &[] }
    }

    /// Some of its policies, under the same waivers, rules and exclusions.
    #[must_use]
    pub fn with_only(&self, policies: impl IntoIterator<Item = Arc<LoadedPolicy>>) -> Self {
        let mut set = Self::new(policies, Vec::new(), self.rules.clone()).with_exclusions(self.exclusions.clone());
        let waivers = set.policies().filter_map(|policy| self.waivers.get_key_value(policy.id()));
        set.waivers = waivers.map(|(id, waivers)| (id.clone(), waivers.clone())).collect();
        set
    }

    /// Includes the waivers that have expired.
    pub fn waivers_of(&self, policy: &Id) -> &[Waiver] {
        self.waivers.get(policy).map_or(&[], Vec::as_slice)
    }

    pub fn exclusions(&self) -> &Exclusions {
        &self.exclusions
    }

    pub fn policies(&self) -> impl Iterator<Item = &Arc<LoadedPolicy>> {
        self.tenants.values().chain([&self.cluster, &self.edits, &self.expansions]).flat_map(|group| &group.policies)
    }

    /// The mutators and expansions that were left out because they contradict others, each with the cause.
    pub fn conflicts(&self) -> &BTreeMap<Id, String> {
        &self.conflicts
    }

    /// Notes that the API server has the rules for these policies, and so calls the entry of each.
    pub fn confirm_rules(&self) {
        for policy in self.policies() {
            policy.has_rules.store(true, Relaxed);
        }
    }

    /// Whether a change of the review's Namespace may change a verdict in `lane`.
    pub fn depends_on_namespace(&self, review: &Review, lane: Option<Lane>) -> bool {
        let Some(namespace) = review.namespace_object() else { return false };
        let candidates = candidates(review);
        let may_stand_for_other_kind = review.has_parent() || self.has_expansions();
        let may_match = |policy: &Arc<LoadedPolicy>| {
            // An entry that mutates may run the mutators of the other action too.
            let is_in_lane = lane.is_none() || policy.lane(Point::Admission) == lane || policy.mutates();
            is_in_lane
                && candidates.iter().any(|candidate| {
                    policy.matcher.matches_namespace_name(candidate)
                        && (may_stand_for_other_kind || policy.matcher.matches_kind(candidate))
                })
        };
        let mut groups = [&self.cluster, &self.edits].into_iter().chain(self.tenant_group(review));
        self.exclusions.label.is_some_and(|label| !namespace["metadata"]["labels"][label].is_null())
            || groups.any(|group| group.namespace_readers.iter().any(may_match))
    }

    /// The options with which mutators are asked, or None if another webhook entry runs them.
    ///
    /// An owner's mutators have one order whatever their action, so one webhook entry has to run them all. That is the
    /// entry that fails closed, if the API server calls it for this kind. No patch can change whether it does.
    pub(crate) fn options_for_mutators(&self, review: &Review, options: EvalOptions) -> Option<EvalOptions> {
        let Some(lane) = options.lane else { return Some(options) };
        let closed = EvalOptions { lane: Some(Lane { fail_closed: true, ..lane }), ..options };
        let candidates = candidates(review);
        let is_called = |group: &Group| {
            let is_asked = self.asking(group, review, &candidates, &closed);
            group.denying_mutators.iter().any(|policy| {
                policy.has_rules.load(Relaxed)
                    && is_asked(policy)
                    && candidates.iter().any(|candidate| policy.matcher.matches_kind(candidate))
            })
        };
        let runs_all = if lane.tenant {
            self.tenant_group(review).is_some_and(is_called)
        } else {
            is_called(&self.cluster) || is_called(&self.edits)
        };
        (lane.fail_closed || !runs_all).then_some(EvalOptions { any_action: runs_all, ..options })
    }

    /// The cluster's policies that apply to `review`.
    pub(crate) fn of_cluster(&self, review: &Review, options: &EvalOptions) -> Vec<Matched<'_>> {
        if options.lane.is_some_and(|lane| lane.tenant) {
            return Vec::new();
        }
        self.matching(&self.cluster, review, options)
    }

    /// The declarative mutators that match `review`. They never touch what configures them.
    pub(crate) fn edits(&self, review: &Review, options: &EvalOptions) -> Vec<Matched<'_>> {
        let group = review.group();
        if self.edit_count() == 0 || group == witgate_api::GROUP {
            return Vec::new();
        }
        let mut matched = self.matching(&self.edits, review, options);
        matched.retain(|one| {
            one.policy.policy().conventions.configuration_group_suffix.is_none_or(|suffix| !group.ends_with(suffix))
        });
        matched
    }

    pub(crate) fn edit_count(&self) -> usize {
        self.edits.policies.len()
    }

    pub(crate) fn expansions(&self, review: &Review, options: &EvalOptions) -> Vec<Matched<'_>> {
        self.matching(&self.expansions, review, options)
    }

    pub(crate) fn has_expansions(&self) -> bool {
        !self.expansions.policies.is_empty()
    }

    /// The policies of the review's own namespace that apply to it.
    pub(crate) fn of_tenant(&self, review: &Review, options: &EvalOptions) -> Vec<Matched<'_>> {
        self.admitted_tenant_group(review).map(|group| self.matching(group, review, options)).unwrap_or_default()
    }

    fn tenant_group(&self, review: &Review) -> Option<&Group> {
        self.tenants.get(review.namespace()?)
    }

    fn admitted_tenant_group(&self, review: &Review) -> Option<&Group> {
        self.tenant_group(review).filter(|_| self.rules.admit(review) && self.rules.admit(review.root()))
    }

    /// The cluster's policies and those of the review's namespace, whatever they match.
    pub(crate) fn policies_for(&self, review: &Review) -> impl Iterator<Item = &Arc<LoadedPolicy>> {
        [&self.cluster].into_iter().chain(self.tenant_group(review)).flat_map(|group| &group.policies)
    }

    /// The policies that follow subresources and apply to `review` if its labels fit. It visits all policies, so it is
    /// for rare requests.
    pub(crate) fn matching_any_labels(&self, review: &Review, options: &EvalOptions) -> Vec<Matched<'_>> {
        let candidates = candidates(review);
        let mut matched = Vec::new();
        for group in [&self.cluster].into_iter().chain(self.admitted_tenant_group(review)) {
            let is_asked = self.asking(group, review, &candidates, options);
            for policy in &group.policies {
                if policy.policy().conventions.follows_subresources && is_asked(policy) {
                    matched.extend(Matched::new(policy, policy.matcher.matches_any(candidates.iter())));
                }
            }
        }
        matched
    }

    /// Whether a label can decide which policies apply.
    pub(crate) fn selects_by(&self, label: &str) -> bool {
        self.selected_labels.contains(label)
    }

    /// The name of a waiver that exempts `review` from all of `policy`.
    pub(crate) fn waiver(&self, policy: &LoadedPolicy, review: &Review, options: &EvalOptions) -> Option<String> {
        let covers = |waiver: &&Waiver| waiver.is_whole() && waiver.applies_to(policy, review, options.now);
        self.waivers_of(policy.id()).iter().find(covers).map(|waiver| waiver.name.clone())
    }

    pub(crate) fn waives_workloads_in(&self, namespace: &str) -> bool {
        let mut workloads = self.waivers.values().flatten().flat_map(|waiver| &waiver.workloads);
        workloads.any(|workload| glob::matches(&workload.namespace, namespace))
    }

    fn matching<'a>(&self, group: &'a Group, review: &Review, options: &EvalOptions) -> Vec<Matched<'a>> {
        let candidates = candidates(review);
        let is_asked = self.asking(group, review, &candidates, options);
        let found = group.index.find(&candidates).into_iter().map(|position| &group.policies[position]);
        let asked = found.filter(|policy| is_asked(policy));
        asked.filter_map(|policy| Matched::new(policy, policy.matcher.matches(&candidates))).collect()
    }

    /// Tells whether a policy of `group` may see `review`, before its own match is tried.
    fn asking(
        &self,
        group: &Group,
        review: &Review,
        candidates: &[Candidate],
        options: &EvalOptions,
    ) -> impl Fn(&LoadedPolicy) -> bool {
        let is_excluded = candidates.first().is_some_and(|object| self.excludes(group, review, object, options.point));
        let is_scaling_down = review.is_scaling_down();
        let stands_for_scale = review.stands_for_scale();
        // A request without a lane came by webhook rules that are not witgate's.
        let wildcards_skip_it = options.lane.is_some() && wildcards::skips_request(review);
        move |policy| {
            let conventions = &policy.policy().conventions;
            let is_skipped = is_excluded && conventions.obeys_exclusions
                || is_scaling_down && conventions.allows_scaling_down
                || stands_for_scale && !conventions.follows_subresources;
            let must_be_named = wildcards_skip_it || conventions.follows_subresources && review.is_scale();
            let names_kind = |kinds: &KindSelector| kinds.names(review.group(), review.kind());
            options.asks(policy)
                && !is_skipped
                && (!must_be_named || policy.matcher.given.kinds.iter().any(names_kind))
                && (options.point != Point::Admission
                    || review.operation().is_among(&policy.policy().admission_operations))
        }
    }

    /// Whether the policies of `group` that obey exclusions leave `review` alone.
    fn excludes(&self, group: &Group, review: &Review, object: &Candidate, point: Point) -> bool {
        let Exclusions { validation, mutation, audit, users, label } = &self.exclusions;
        // A bare `*` takes in cluster-scoped objects too.
        let namespace = object.namespace.unwrap_or_default();
        let namespaces = match point {
            Point::Test => return false,
            Point::Audit => return Glob::any_matches(audit, namespace),
            // A child is mutated as a step of validating its parent.
            Point::Admission if ptr::eq(group, &self.edits) && review.provenance == Provenance::Original => mutation,
            Point::Admission => validation,
        };
        Glob::any_matches(namespaces, namespace)
            || Glob::any_matches(users, review.root().user())
            || label.zip(object.namespace_labels.as_ref()).is_some_and(|(label, labels)| labels.contains_key(label))
    }
}

impl<'a> Matched<'a> {
    fn new(policy: &'a Arc<LoadedPolicy>, matches: Result<bool, Failure>) -> Option<Self> {
        (matches != Ok(false)).then(|| Self { policy, undecided: matches.err() })
    }
}
