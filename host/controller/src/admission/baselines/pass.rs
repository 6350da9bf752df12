//! Brings one ViolationBaseline up to date with what the watches showed when the pass was planned.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use k8s_openapi::api::{apps::v1::ControllerRevision, core::v1::Pod};
use kube::{
    Api, Client,
    api::{ApiResource, DeleteParams, PostParams, Preconditions},
};
use serde_json::{Value, json};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};
use witgate_api::{
    model::{Point, READER},
    resources::{Action, Location, ViolationBaseline, ViolationBaselineSpec},
};
use witgate_cluster::{Event, Severity, explain};
use witgate_evaluate::{
    LoadedPolicy, PolicySet, World,
    baseline::{Violations, digest, merge},
};
use witgate_semantics::kubernetes::{owner_of, text};

use super::{
    Followed, Mutators, Scope,
    entry::{Entry, Evidence, Planned},
    stamps::{Stamped, creation_of},
    workloads::{Shape, Watched, Workload},
};
use crate::{
    Services,
    audit::fetch::{PageStart, Reader},
};

/// The bytes of the workloads in a baseline of the cluster's policies, and in one of a tenant's.
const ROOM: (usize, usize) = (768 << 10, 128 << 10);
/// One owner's Pods are much alike.
const PODS_PER_OWNER: usize = 5;
/// How long a pass for the cluster's policies waits for the tenant's mutators, in all.
const TENANT_TIME: Duration = Duration::from_secs(2);

pub(super) struct Pass {
    scope: Scope,
    started: SystemTime,
    namespace_uid: String,
    /// Whether the watch has shown its ViolationBaseline.
    is_stored: bool,
    policies: Vec<Planned>,
    /// The policies, and all that mutates or expands what they see.
    set: PolicySet,
    /// For the cluster's policies: `set` with the tenant's mutators, and since when those are unchanged.
    with_tenants: Option<(PolicySet, SystemTime)>,
    workloads: Vec<Workload>,
    /// The last pass has taken in the changes before this time.
    settled: Option<SystemTime>,
}

pub(super) struct Outcome {
    pub(super) started: SystemTime,
    /// Each one's UID and revision, and whether it denied.
    pub(super) policies: Vec<(String, String, bool)>,
    mutators_since: Option<SystemTime>,
    pub(super) is_failed: bool,
    /// By the policy's UID.
    pub(super) problems: HashMap<String, String>,
    /// Whether a violation is recorded that only Pods show, so that only they can show its fix.
    pub(super) follows_pods: bool,
}

/// The violations of one workload's Pods.
#[derive(Default)]
struct OfPods {
    all: Violations,
    /// Without the Pods of ReplicaSets and Jobs that have an earlier template, and will make no more. None if none is left.
    unretired: Option<Violations>,
}

impl Pass {
    pub(super) fn new<'a>(
        scope: Scope,
        watched: &Watched,
        followed: impl Iterator<Item = (&'a String, &'a Followed)>,
        (set, mut members): (&PolicySet, Vec<Arc<LoadedPolicy>>),
        of_tenant: Option<&Mutators>,
        last: Option<&Outcome>,
    ) -> Self {
        // In this order, so that a workload which changes after the Namespace is read is newer than `started`.
        let started = SystemTime::now();
        let namespace = watched.namespaces.get(&scope.namespace);
        let workloads = watched.workloads_in(&scope.namespace);
        let plan = |(uid, Followed { subject, since, .. }): (&String, &Followed)| {
            let (namespace, loaded) = (namespace.as_ref()?, &subject.loaded);
            let policy = loaded.policy();
            let enforcement = loaded.enforcement_in(Location::Namespace(&namespace.value), started);
            let denies = enforcement.includes(Point::Admission, Action::Deny);
            let date = policy.rollout.deny_from.as_ref().map(|time| SystemTime::from(time.0));
            let matches = &policy.matches;
            let revision =
                json!([loaded.digest(), policy.parameters, matches.kinds, matches.label_selector, matches.name]);
            loaded.matches_namespace(&scope.namespace, &namespace.value).then(|| Planned {
                uid: uid.clone(),
                subject: subject.clone(),
                revision: digest(&revision),
                denies,
                began: if denies { date.unwrap_or(namespace.earliest).max(namespace.earliest) } else { started },
                loaded: subject.is_new.then_some(*since),
            })
        };
        let policies: Vec<_> = followed.filter_map(plan).collect();
        members.retain(|member| policies.iter().all(|planned| planned.subject.loaded.id() != member.id()));
        members.extend(policies.iter().map(|planned| planned.subject.loaded.clone()));
        let with_tenants =
            of_tenant.map(|Mutators { all, since }| (set.with_only(members.iter().chain(all).cloned()), *since));
        let is_alike = |last: &&Outcome| {
            last.policies == summary(&policies) && last.mutators_since == of_tenant.map(|mutators| mutators.since)
        };
        let settled = last.filter(is_alike).map(|last| last.started);
        let namespace_uid = namespace.map(|namespace| namespace.uid).unwrap_or_default();
        let is_stored = watched.baselines.get(&scope.baseline_name()).is_some();
        Self {
            scope,
            started,
            namespace_uid,
            is_stored,
            policies,
            set: set.with_only(members),
            with_tenants,
            workloads,
            settled,
        }
    }

    pub(super) async fn run(self, services: &Services, world: &dyn World, turns: &Semaphore) -> (Scope, Outcome) {
        let _turn = if self.scope.of_tenant { None } else { turns.acquire().await.ok() };
        let (started, policies) = (self.started, summary(&self.policies));
        let mutators_since = self.with_tenants.as_ref().map(|(_, since)| *since);
        let mut outcome = Outcome {
            started,
            policies,
            mutators_since,
            is_failed: false,
            problems: HashMap::new(),
            follows_pods: false,
        };
        // Boxed, since many passes may wait for their turn.
        if let Err(cause) = Box::pin(self.update(services, world, &mut outcome)).await {
            outcome.is_failed = true;
            outcome.problems.extend(self.policies.iter().map(|planned| (planned.uid.clone(), cause.clone())));
        }
        outcome.is_failed |= !outcome.problems.is_empty();
        for cause in outcome.problems.values_mut() {
            *cause = format!("in the namespace {}, {cause}", self.scope.namespace);
        }
        (self.scope, outcome)
    }

    async fn update(&self, services: &Services, world: &dyn World, outcome: &mut Outcome) -> Result<(), String> {
        if self.policies.is_empty() && !self.is_stored {
            return Ok(());
        }
        let (api, name) = (Api::<ViolationBaseline>::all(services.cluster.client()), self.scope.baseline_name());
        let stored = api.get_opt(&name).await.map_err(|error| explain(&error))?;
        let known = stored.as_ref().map(|stored| &stored.spec).filter(|spec| spec.namespace_uid == self.namespace_uid);
        let mut entries: Vec<_> = self.policies.iter().map(|planned| Entry::new(planned, known)).collect();
        if !entries.is_empty() {
            self.examine(services, world, &mut entries).await?;
        }
        for entry in &entries {
            outcome.problems.extend(entry.problem.clone().map(|problem| (entry.planned.uid.clone(), problem)));
            outcome.follows_pods |= entry.follows_pods();
        }
        self.fit(services, &mut entries);
        let policies = entries.into_iter().filter_map(Entry::finish).collect();
        let spec = ViolationBaselineSpec { namespace_uid: self.namespace_uid.clone(), policies };
        let written = match stored {
            None if spec.policies.is_empty() => Ok(()),
            None => api.create(&PostParams::default(), &ViolationBaseline::new(&name, spec)).await.map(drop),
            Some(stored) if spec.policies.is_empty() => {
                let unchanged = Preconditions { resource_version: stored.metadata.resource_version, uid: None };
                api.delete(&name, &DeleteParams::default().preconditions(unchanged)).await.map(drop)
            }
            Some(stored) if stored.spec == spec => Ok(()),
            Some(stored) => {
                api.replace(&name, &PostParams::default(), &ViolationBaseline { spec, ..stored }).await.map(drop)
            }
        };
        written.map_err(|error| explain(&error))
    }

    async fn examine(&self, services: &Services, world: &dyn World, entries: &mut [Entry<'_>]) -> Result<(), String> {
        let client = services.cluster.as_service_account(&services.namespace, READER).client();
        let namespace = world.namespace(&self.scope.namespace).await.map_err(|error| error.to_string())?;
        let namespace = namespace.ok_or("the Namespace is gone")?;
        let of_pods = self.violations_of_pods(services, world, &client, &namespace, entries).await?;
        let mut children = HashMap::<_, Vec<_>>::new();
        for Workload { stamped, .. } in &self.workloads {
            children.entry(stamped.value.parent.as_ref()).or_default().push(stamped);
        }
        let mut tenant_time = TENANT_TIME;
        for workload in &self.workloads {
            let Workload { resource, name, stamped } = workload;
            let children = children.get(&Some(&stamped.uid)).map_or(&[][..], Vec::as_slice);
            let is_settled = self.settled.is_some_and(|settled| stamped.latest < settled);
            let (mut object, mut is_rolling_out) = (None, workload.is_rolling_out(children));
            if entries.iter().any(|entry| entry.needs_spec(stamped, is_settled)) {
                let read = Reader { client: &client, kind: resource }.get(Some(&self.scope.namespace), name).await;
                let read = read.map_err(|problem| problem.message)?.filter(|object| object.uid == stamped.uid);
                object = read.and_then(|object| serde_json::from_str::<Value>(&object.json).ok());
                // A spec that the watch has not shown yet is left to the next pass.
                is_rolling_out |= object.take_if(|object| Shape::of(object).spec != stamped.value.spec).is_some();
            }
            let (mut of_spec, mut mutated) = (None, None);
            if let Some(object) = &object {
                let violations = |set| services.evaluator.violations_of_workload(set, object, &namespace, world);
                of_spec = Some(violations(&self.set).await);
                if let Some((set, since)) = self.with_tenants.as_ref().filter(|_| !tenant_time.is_zero())
                    && entries.iter().any(|entry| entry.counts_mutators(*since))
                {
                    let start = Instant::now();
                    mutated = timeout(tenant_time, violations(set)).await.ok().map(|found| (found, *since));
                    tenant_time = tenant_time.saturating_sub(start.elapsed());
                }
            }
            for entry in entries.iter_mut().filter(|entry| entry.is_about(stamped)) {
                let mutated = mutated.as_ref().filter(|(_, since)| entry.counts_mutators(*since));
                let pods = of_pods.get(&stamped.uid).and_then(|OfPods { all, unretired }| {
                    if entry.counts_retired_pods() { Some(all) } else { unretired.as_ref() }
                });
                let evidence = Evidence {
                    digest: stamped.value.spec.clone(),
                    spec: of_spec.as_ref().and_then(|found| entry.own_part(found)),
                    is_old: entry.planned.is_old(stamped),
                    is_rolling_out,
                    // A failure that a tenant's patch causes must not hold up the policy.
                    mutated: mutated.and_then(|(found, _)| entry.planned.part_of(found).ok()),
                    pods: pods.and_then(|found| entry.own_part(found)),
                };
                entry.add(workload, children, evidence);
            }
        }
        Ok(())
    }

    /// By the UID of each workload that has Pods. These have passed admission, so they prove what a workload had.
    async fn violations_of_pods(
        &self,
        services: &Services,
        world: &dyn World,
        client: &Client,
        namespace: &Arc<Value>,
        entries: &[Entry<'_>],
    ) -> Result<HashMap<String, OfPods>, String> {
        let by_uid: HashMap<_, _> = self.workloads.iter().map(|one| (&*one.stamped.uid, &one.stamped)).collect();
        let is_needed = |stamped: &Stamped<Shape>| entries.iter().any(|entry| entry.needs_pods(stamped));
        let (mut all, mut counts) = (HashMap::<String, OfPods>::new(), HashMap::<String, usize>::new());
        if !by_uid.values().any(|stamped| is_needed(stamped)) {
            return Ok(all);
        }
        // A StatefulSet or a DaemonSet needs a new ControllerRevision for each change, which no spec shows.
        for kind in [ApiResource::erase::<Pod>(&()), ApiResource::erase::<ControllerRevision>(&())] {
            let is_checked =
                entries.iter().any(|entry| entry.planned.subject.loaded.checks_new(&kind.group, &kind.kind));
            let mut next = is_checked.then(PageStart::default);
            counts.clear();
            while let Some(start) = next {
                let page = Reader { client, kind: &kind }.page(Some(&self.scope.namespace), start).await;
                let (objects, rest) = page.map_err(|problem| problem.message)?;
                next = rest;
                for object in objects.into_iter().filter_map(|object| serde_json::from_str::<Value>(&object.json).ok())
                {
                    let owner = owner_of(&object).and_then(|(reference, _)| by_uid.get(text(&reference["uid"])));
                    let Some(owner) = owner.filter(|_| object["metadata"]["deletionTimestamp"].is_null()) else {
                        continue;
                    };
                    let parent = owner.value.parent.as_deref().and_then(|uid| by_uid.get(uid));
                    let workload = parent.filter(|parent| is_needed(parent)).unwrap_or(owner);
                    let count = counts.entry(owner.uid.clone()).or_default();
                    // An older Pod has only been adopted.
                    if is_needed(workload) && *count < PODS_PER_OWNER && creation_of(&object) >= Some(workload.created)
                    {
                        *count += 1;
                        let found = services.evaluator.violations_of_made(&self.set, object, namespace, world).await;
                        let of_pods = all.entry(workload.uid.clone()).or_default();
                        if owner.is_active || owner.value.template == workload.value.template {
                            merge(of_pods.unretired.get_or_insert_default(), found.clone());
                        }
                        merge(&mut of_pods.all, found);
                    }
                }
            }
        }
        Ok(all)
    }

    /// Leaves out the workloads for which there is no room. Those that are stored already come first.
    fn fit(&self, services: &Services, entries: &mut [Entry]) {
        let mut room = if self.scope.of_tenant { ROOM.1 } else { ROOM.0 };
        for of_stored in [true, false] {
            for Entry { planned, stored, workloads, .. } in entries.iter_mut() {
                let is_stored = |uid: &String| stored.as_ref().is_some_and(|stored| stored.workloads.contains_key(uid));
                let count = workloads.len();
                workloads.retain(|uid, workload| {
                    let size = || json!([uid, workload]).to_string().len();
                    is_stored(uid) != of_stored || room.checked_sub(size()).map(|left| room = left).is_some()
                });
                if workloads.len() < count {
                    let note = format!(
                        "the namespace {} has too many existing violations to record; the new Pods of {} workloads may \
                         keep none",
                        self.scope.namespace,
                        count - workloads.len()
                    );
                    let regarding = planned.reference();
                    services.events.record(Event {
                        regarding,
                        severity: Severity::Warning,
                        reason: "BaselineFull",
                        note,
                    });
                }
            }
        }
    }
}

fn summary(policies: &[Planned]) -> Vec<(String, String, bool)> {
    policies.iter().map(|planned| (planned.uid.clone(), planned.revision.clone(), planned.denies)).collect()
}
