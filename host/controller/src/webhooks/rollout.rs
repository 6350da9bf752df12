//! Where a policy that may deny does not, because of its overrides or its date.
//!
//! Such a policy is always in the `deny` lane. Two entries with equal rules call that lane, and only one of them fails
//! closed. A match condition and its negation send each request to exactly one. So the condition decides what happens
//! while no replica answers, and never who judges a request or what the verdict is.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::SystemTime,
};

use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    ResourceExt,
    api::{ApiResource, PartialObjectMeta},
};
use serde_json::json;
use tokio::sync::watch;
use witgate_api::{
    model::Point,
    resources::{Action, KindSelector, Location, Operation},
};
use witgate_cluster::{Catalog, Cluster, Target, Watch};
use witgate_evaluate::{Interest, Lane, LoadedPolicy, PolicySet};
use witgate_semantics::NAMESPACE_NAME_LABEL;

use super::rules::{EntryRules, LONGEST_EXPRESSION, Requests, requests_of};

/// As for a selector, a Namespace counts as being in itself. A cluster-scoped object is in `''`.
const NAMESPACE: &str = "request.resource.group == '' && request.resource.resource == 'namespaces' \
    ? (has(request.name) ? request.name : '') : (has(request.namespace) ? request.namespace : '')";
/// The request's operation and resource, in each form in which [`covers`] may list them.
const KEYS: &str = "[request.operation + ' ' + request.resource.group + '/' + request.resource.resource, \
    request.operation + ' ' + request.resource.group + '/*', request.operation + ' */*']";

type Labels = BTreeMap<String, String>;
/// By name. It holds only the labels that overrides read.
pub(super) type LabelsByNamespace = BTreeMap<String, Labels>;

/// Follows the labels of Namespaces while any policy has overrides.
#[derive(Default)]
pub(super) struct Namespaces {
    watch: Option<Watch<Arc<Labels>>>,
    changes: watch::Sender<bool>,
    keys: BTreeSet<String>,
    known: Arc<LabelsByNamespace>,
}

impl Namespaces {
    /// Gives the same `Arc` for as long as its content holds.
    pub(super) async fn read(&mut self, cluster: &Cluster, set: &PolicySet) -> Arc<LabelsByNamespace> {
        let rollouts = || set.policies().map(|loaded| &loaded.policy().rollout);
        if rollouts().all(|rollout| rollout.action_overrides.is_empty()) {
            if self.watch.take().is_some() {
                *self = Self::default();
            }
            return self.known.clone();
        }
        let watch = self.watch.get_or_insert_with(|| {
            let target = Target::new(&ApiResource::erase::<Namespace>(&()), None);
            let labels = |json: &str| {
                let namespace = serde_json::from_str::<PartialObjectMeta<Namespace>>(json);
                Arc::new(namespace.map(|namespace| namespace.labels().clone()).unwrap_or_default())
            };
            let changes = self.changes.clone();
            Watch::spawn(cluster.account(), target, labels, move |_| _ = changes.send_replace(true))
        });
        // A Namespace that is not known fails closed, and a broken watch shows in every policy's status.
        drop(watch.synced().await);
        let keys: BTreeSet<_> = rollouts().flat_map(|rollout| rollout.label_keys().cloned()).collect();
        if self.changes.send_replace(false) || keys != self.keys {
            let entry = |labels: Arc<Labels>| {
                let read = labels.iter().filter(|(key, _)| keys.contains(*key));
                let read = read.map(|(key, value)| (key.clone(), value.clone())).collect();
                Some((labels.get(NAMESPACE_NAME_LABEL)?.clone(), read))
            };
            let current: LabelsByNamespace = watch.values().into_iter().filter_map(entry).collect();
            if current != *self.known {
                self.known = Arc::new(current);
            }
            self.keys = keys;
        }
        self.known.clone()
    }

    /// Waits until [`Self::read`] may give something else.
    pub(super) async fn changed(&self) {
        drop(self.changes.subscribe().wait_for(|is_changed| *is_changed).await);
    }
}

/// What decides the two entries of one `deny` lane.
pub(super) struct DenyLane<'a> {
    pub(super) set: &'a PolicySet,
    pub(super) lane: Lane,
    pub(super) mutating: bool,
    pub(super) catalog: &'a Catalog,
    pub(super) namespaces: &'a LabelsByNamespace,
    pub(super) now: SystemTime,
}

/// One owner's policies in the lane.
#[derive(Default)]
struct Policies<'a> {
    /// What the policies need that deny in every namespace by now.
    fixed: Vec<Interest>,
    varying: Vec<(&'a LoadedPolicy, Vec<Interest>)>,
}

impl DenyLane<'_> {
    /// The entry that fails closed, and the one that fails open.
    pub(super) fn entries(&self, mut interests: Vec<Interest>) -> [EntryRules; 2] {
        let entry = |interests: &[Interest]| EntryRules::new(interests, self.lane.tenant, self.catalog);
        let owners = self.owners();
        if owners.is_empty() {
            return [entry(&interests), entry(&[])];
        }
        let varying = || owners.values().flat_map(|policies| &policies.varying);
        let mut concerned: Vec<_> = varying().flat_map(|(_, interests)| interests).cloned().collect();
        let mut tests = Vec::new();
        // While no replica answers, nobody could list a relabelled namespace anew. So it has to keep its action.
        let keys = varying().flat_map(|(loaded, _)| loaded.policy().rollout.label_keys());
        let keys: BTreeSet<_> = keys.filter(|key| *key != NAMESPACE_NAME_LABEL).collect();
        if !self.mutating && !self.lane.tenant && !keys.is_empty() {
            let namespaces = KindSelector { api_groups: vec![String::new()], kinds: vec!["Namespace".to_owned()] };
            let interest = Interest::in_one(Operation::Update, vec![namespaces], None);
            concerned.push(interest.clone());
            interests.push(interest);
            tests.push(format!(
                "!(keys[0] == 'UPDATE /namespaces' && {}.exists(key, \
                 object.metadata.?labels[?key].orValue(' ') != oldObject.metadata.?labels[?key].orValue(' ')))",
                json!(keys)
            ));
        }
        tests.insert(0, covers(&requests_of(&concerned, self.catalog)));
        let head = format!("[{NAMESPACE}].exists(name, [{KEYS}].exists(keys, {} && (", tests.join(" && "));
        let clauses = self.clauses(&owners, LONGEST_EXPRESSION.saturating_sub(head.len()));
        if clauses.is_empty() {
            return [entry(&interests), entry(&[])];
        }
        entry(&interests).divided_by(&format!("{head}{})))", clauses.join(" || ")))
    }

    /// The owners that have a policy whose action varies, by namespace.
    fn owners(&self) -> BTreeMap<Option<&str>, Policies<'_>> {
        let Self { set, lane, mutating, now, .. } = *self;
        let varies = |loaded: &LoadedPolicy| {
            let rollout = &loaded.policy().rollout;
            !rollout.action_overrides.is_empty() || rollout.pending_date(now).is_some()
        };
        let in_lane = || set.policies().filter(|loaded| loaded.lane(Point::Admission) == Some(lane));
        let mut owners = BTreeMap::<_, Policies>::new();
        for loaded in in_lane().filter(|loaded| varies(loaded)).sorted_by_key(|loaded| loaded.id()) {
            let interests = set.interests_of_policy(loaded, mutating);
            if !interests.is_empty() {
                owners.entry(loaded.id().namespace.as_deref()).or_default().varying.push((loaded, interests));
            }
        }
        for loaded in in_lane().filter(|loaded| !varies(loaded)) {
            if let Some(policies) = owners.get_mut(&loaded.id().namespace.as_deref()) {
                policies.fixed.extend(set.interests_of_policy(loaded, mutating));
            }
        }
        if let Some(policies) = owners.get_mut(&None) {
            policies.fixed.extend(set.interest_of_requirements(lane, mutating));
        }
        owners
    }

    /// Tests of which any lets a request fail open. A namespace that does not fit into `room` fails closed.
    fn clauses(&self, owners: &BTreeMap<Option<&str>, Policies>, mut room: usize) -> Vec<String> {
        // The namespaces by the test for the requests that are denied there. None stands for all namespaces.
        let mut groups = BTreeMap::<String, Option<Vec<&str>>>::new();
        for (tenant, policies) in owners {
            let denying = |location: Location| -> Vec<bool> {
                let actions = policies.varying.iter().map(|(loaded, _)| loaded.final_action_in(location));
                actions.map(|action| action == Some(Action::Deny)).collect()
            };
            let places: Vec<_> = match *tenant {
                Some(name) => vec![(name, self.namespaces.get(name).map_or(Location::Unknown, Location::Namespace))],
                None => {
                    groups.insert(self.is_denied(policies, &denying(Location::Unknown)), None);
                    let known = self.namespaces.iter().map(|(name, labels)| (&**name, Location::Namespace(labels)));
                    [("", Location::Cluster)].into_iter().chain(known).collect()
                }
            };
            for (denying, names) in places.into_iter().map(|(name, place)| (denying(place), name)).into_group_map() {
                if let Some(group) = groups.entry(self.is_denied(policies, &denying)).or_insert(Some(Vec::new())) {
                    group.extend(names);
                }
            }
        }
        // Short tests for many namespaces come first, so that no tenant can take the room of others.
        let cost = |test: &str, names: &Option<Vec<&str>>| names.as_ref().map(|names| test.len() / names.len());
        let mut clauses = Vec::new();
        for (test, names) in groups.into_iter().sorted_by_key(|(test, names)| cost(test, names)) {
            let Some(left) = room.checked_sub(test.len() + "name in [] && !() || ".len()) else { continue };
            room = left;
            let Some(names) = names else {
                clauses.push(format!("!({test})"));
                continue;
            };
            let fits = |name: &&str| room.checked_sub(name.len() + r#""","#.len()).map(|left| room = left).is_some();
            let names: Vec<_> = names.into_iter().sorted().filter(fits).collect();
            clauses.push(format!("name in {} && !({test})", json!(names)));
        }
        clauses
    }

    /// The test for the requests that the fixed policies and the `denying` ones of the others may deny.
    fn is_denied(&self, policies: &Policies, denying: &[bool]) -> String {
        let mut by_date = BTreeMap::from([(None, policies.fixed.clone())]);
        for ((loaded, interests), _) in policies.varying.iter().zip(denying).filter(|(_, denies)| **denies) {
            by_date.entry(loaded.policy().rollout.pending_date(self.now)).or_default().extend_from_slice(interests);
        }
        let test = |(date, interests): (Option<Timestamp>, Vec<Interest>)| {
            let covered = covers(&requests_of(&interests, self.catalog));
            match date {
                None => Some(covered),
                // The object changes between the two mutating entries, and the validating entry fails closed anyway.
                Some(_) if self.mutating => None,
                Some(date) => Some(format!("{covered} && {}", is_written_since(date))),
            }
        };
        by_date.into_iter().filter_map(test).join(" || ")
    }
}

fn covers(requests: &Requests) -> String {
    let keys = requests.iter().map(|(group, resource, operation)| format!("{} {group}/{resource}", operation.name()));
    if requests.is_empty() {
        "false".to_owned()
    } else {
        format!("keys.exists(key, key in {})", json!(Vec::from_iter(keys)))
    }
}

/// A match condition has no clock, but the API server has put the time into the object. So writes fail closed from `date`
/// even if no replica is there to change the rules.
fn is_written_since(date: Timestamp) -> String {
    let is_late = |time: &str| format!("has({time}) && {time} != null && string({time}) >= '{date:.0}'");
    format!(
        "object != null && has(object.metadata) && ({} || has(object.metadata.managedFields) \
         && object.metadata.managedFields.exists(entry, {}))",
        is_late("object.metadata.creationTimestamp"),
        is_late("entry.time")
    )
}
