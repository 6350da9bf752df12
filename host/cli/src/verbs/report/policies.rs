//! Whether the policies that a report is about exist and have been audited. One that has not would look unbroken.

use std::collections::HashMap;

use anyhow::{anyhow, bail};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::api::{ApiResource, ListParams, ObjectMeta};
use serde::Deserialize;
use serde_json::Value;
use witgate_api::{
    GROUP,
    format::{Meaning, Role},
    model::{Id, Policy},
    resources::{AuditCounts, ClusterWasmPolicy, PolicySpec, PolicyStatus, WasmPolicy},
};
use witgate_cluster::{Resource, explain};
use witgate_controller::{
    admission::decisions::{PolicyName, Selection},
    audit::ReportedResult,
};
use witgate_evaluate::baseline::MADE_KINDS;
use witgate_semantics::{Packed, kubernetes::text, names::is_subdomain};

use super::{
    Query,
    gaps::{Gaps, Reason},
    list::{List, is_forbidden},
};
use crate::{formats::FORMATS, verbs::decisions::ask};

pub(super) const SKIPPED: &str = "audit skips these policies, which check no stored object";
const NOT_IN_FORCE: &str = "the current spec of these policies is not in force";

#[derive(Deserialize)]
struct StoredPolicy {
    metadata: ObjectMeta,
    /// It may be one that the controller cannot read either.
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: PolicyStatus,
}

/// witgate's own policies, as far as the query includes them.
#[derive(Default)]
pub(super) struct Policies {
    stored: Vec<(Id, StoredPolicy)>,
    may_list_cluster: bool,
    may_list_tenants: bool,
}

impl Policies {
    pub(super) async fn list(query: &Query<'_>) -> anyhow::Result<Self> {
        let mut policies = Self::default();
        policies.may_list_cluster = policies.add(query, &ApiResource::erase::<ClusterWasmPolicy>(&()), None).await?;
        policies.may_list_tenants =
            policies.add(query, &ApiResource::erase::<WasmPolicy>(&()), query.namespace).await?;
        Ok(policies)
    }

    /// False if listing them is forbidden.
    async fn add(&mut self, query: &Query<'_>, kind: &ApiResource, namespace: Option<&str>) -> anyhow::Result<bool> {
        let list = List { client: query.cluster.client(), kind, namespace };
        let listed = match list.objects::<StoredPolicy>(ListParams::default()).await {
            Err(error) if is_forbidden(&error) => return Ok(false),
            listed => listed.map_err(|error| anyhow!("cannot list {}: {}", kind.plural, explain(&error)))?,
        };
        let identified = listed.into_iter().map(|stored| {
            let ObjectMeta { namespace, name, .. } = stored.metadata.clone();
            (Id { kind: kind.kind.clone(), namespace, name: name.unwrap_or_default() }, stored)
        });
        self.stored.extend(identified.filter(|(id, _)| query.includes(id)));
        Ok(true)
    }

    pub(super) fn may_have_one_in(&self, namespace: &str) -> bool {
        !self.may_list_tenants || self.stored.iter().any(|(id, _)| id.namespace.as_deref() == Some(namespace))
    }

    /// False only for a named policy that is known to check nothing that a workload makes.
    pub(super) fn may_check_pods(&self, query: &Query<'_>) -> bool {
        let checks = |(_, stored): &(Id, StoredPolicy)| {
            let kinds = stored.status.active.as_ref().map_or(&[][..], |active| &active.kinds);
            kinds.is_empty() || kinds.iter().any(|one| MADE_KINDS.iter().any(|(group, kind)| one.covers(group, kind)))
        };
        query.policy.is_none() || self.stored.is_empty() || self.stored.iter().any(checks)
    }

    /// The Lease tells how far the cluster's policies are. Only its own status tells that of a tenant's policy.
    pub(super) async fn check(
        &self,
        query: &Query<'_>,
        results: &[ReportedResult],
        gaps: &mut Gaps,
    ) -> anyhow::Result<()> {
        let mut reported = HashMap::<_, AuditCounts>::new();
        results.iter().for_each(|result| result.result.add_to(reported.entry(&result.policy).or_default()));
        let (mut skipped, mut not_in_force, mut unchecked, mut unwritten) = Default::default();
        for (id, StoredPolicy { metadata, spec, status }) in &self.stored {
            let model = PolicySpec::deserialize(spec).ok().and_then(|spec| spec.to_model(id.clone()).ok());
            let is_whole = id.namespace.is_some() || query.namespace.is_none();
            let shown = reported.get(id).map_or(0, |counts| counts.violations);
            let troubled: &mut Vec<_> = match status.audit {
                _ if status.active.as_ref().map(|active| active.generation) != metadata.generation => &mut not_in_force,
                _ if query.policy.is_some() && add_if_not_ready(id, &status.conditions, gaps) => continue,
                None if model.is_some_and(|model| !model.is_audited()) => &mut skipped,
                None if status.active.as_ref().is_some_and(|active| active.only_mutates) => &mut skipped,
                None => &mut unchecked,
                Some(counts) if is_whole && counts.violations > shown => &mut unwritten,
                Some(_) => continue,
            };
            troubled.push(id);
        }
        if query.policy.is_some() {
            gaps.add_all(Reason::NotAudited, SKIPPED, skipped);
        }
        gaps.add_all(Reason::NotAudited, NOT_IN_FORCE, not_in_force);
        gaps.add_all(Reason::NotFinished, "audit has not checked every object against these policies", unchecked);
        gaps.add_all(Reason::NotFinished, "these policies have violations that are in no Report yet", unwritten);
        if !self.may_list_tenants {
            gaps.add(Reason::Unknown, "you may not list WasmPolicies, so some may not have been audited yet");
        }
        if !self.may_list_cluster {
            add_broken_of_cluster(query, gaps).await;
        }
        match query.policy {
            Some(named) if results.is_empty() => self.check_of_formats(query, named, gaps).await,
            _ => Ok(()),
        }
    }

    /// For a name that has no results. A policy of another project's kind may have it.
    async fn check_of_formats(&self, query: &Query<'_>, name: &PolicyName, gaps: &mut Gaps) -> anyhow::Result<()> {
        match find_of_formats(query, name, gaps).await {
            Ok(found) if !found.is_empty() => {
                let skipped = found.iter().filter(|policy| !policy.is_audited());
                gaps.add_all(Reason::NotAudited, SKIPPED, skipped.map(|policy| &policy.id));
            }
            _ if !self.stored.is_empty() => {}
            Ok(_) if self.may_list_cluster && self.may_list_tenants => bail!("there is no policy named {name}"),
            Err(error) if !is_forbidden(&error) => bail!("cannot look for the policy {name}: {}", explain(&error)),
            _ => gaps.add(Reason::Unknown, format!("you may not list all policies, so there may be none named {name}")),
        }
        Ok(())
    }
}

/// Such a policy may be in force and still match nothing.
fn add_if_not_ready(id: &Id, conditions: &[Condition], gaps: &mut Gaps) -> bool {
    let found = conditions.iter().find(|condition| condition.type_ == "Ready" && condition.status == "False");
    found.inspect(|ready| gaps.add(Reason::NotAudited, format!("{id} is not ready: {}", ready.message))).is_some()
}

/// For a tenant, who may not read the cluster's policies.
async fn add_broken_of_cluster(query: &Query<'_>, gaps: &mut Gaps) {
    let mut selection = Selection { overview: true, ..Selection::default() };
    let answer = ask(query.cluster, query.home(), async |asked| asked.next(&mut selection).await).await;
    match answer.map_err(|error| error.to_string()).and_then(|answer| answer.applying.transpose()) {
        Ok(applying) => {
            let broken = applying.into_iter().flat_map(|applying| applying.policies).filter(|policy| policy.is_broken);
            gaps.add_all(
                Reason::NotAudited,
                NOT_IN_FORCE,
                broken.map(|policy| policy.id).filter(|id| query.includes(id)),
            );
        }
        Err(_) if gaps.all.iter().any(|gap| gap.reason == Reason::Unknown) => {}
        Err(cause) => {
            gaps.add(Reason::Unknown, format!("cannot tell whether the cluster's policies are in force: {cause}"))
        }
    }
}

async fn find_of_formats(query: &Query<'_>, named: &PolicyName, gaps: &mut Gaps) -> kube::Result<Vec<Policy>> {
    let mut objects = Vec::new();
    for Resource { api, .. } in query.cluster.discover().await?.kinds().iter().map(|served| &served.resource) {
        let params = match FORMATS.role(&api.group, &api.kind).filter(|_| api.group != GROUP) {
            Some(Role::Support) => ListParams::default(),
            Some(Role::Policy) if named.has_kind(&api.kind) && is_subdomain(&named.name) => {
                ListParams::default().fields(&format!("metadata.name={}", named.name))
            }
            _ => continue,
        };
        let list = List { client: query.cluster.client(), kind: api, namespace: None };
        for object in list.objects::<Value>(params).await? {
            let id = Id { kind: api.kind.clone(), namespace: None, name: text(&object["metadata"]["name"]).to_owned() };
            if query.includes(&id) && FORMATS.role(&api.group, &api.kind) == Some(Role::Policy) {
                add_if_not_ready(&id, &Vec::deserialize(&object["status"]["conditions"]).unwrap_or_default(), gaps);
            }
            objects.push(Packed::from(object));
        }
    }
    let objects: Vec<_> = objects.iter().collect();
    let translations = FORMATS.iter().flat_map(|format| format.translate(&objects));
    let policies = translations.filter_map(|translation| match translation.result {
        Ok(Meaning::Policy(policy, _)) => Some(policy),
        _ => None,
    });
    Ok(policies.filter(|policy| query.includes(&policy.id)).collect())
}
