//! The results in the cluster's Reports, and how current audit says that they are.

use anyhow::bail;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, api::ListParams};
use witgate_cluster::{explain, is_missing_kind};
use witgate_controller::{
    admission::decisions::{AskError, Selection},
    audit::{AuditState, Phase, Report, ReportedResult, Reports, Unreported},
};
use witgate_reconcile::CollectionKeeper;

use super::{
    Query,
    gaps::{Gaps, Reason},
    list::{List, is_forbidden},
    policies::Policies,
    summary::place,
};
use crate::verbs::{decisions::ask, status};

const ONLY_STORED: &str =
    "Workloads that have no Pods now were not checked. Run this command with --local to check them.";

pub(super) async fn read(query: &Query<'_>, gaps: &mut Gaps) -> anyhow::Result<Vec<ReportedResult>> {
    // These come first, so that the Reports are at least as new as what they say.
    let (state, policies) = tokio::join!(audit_state(query), Policies::list(query));
    let unread_kinds = state.iter().flatten().flat_map(|state| state.unread_kinds.clone()).collect::<Vec<_>>();
    let is_reported = add_gaps_of(state, gaps);
    let mut results = reports(query, is_reported, &unread_kinds, gaps).await?.into_results();
    let policies = policies?;
    gaps.note = policies.may_check_pods(query).then_some(ONLY_STORED);
    // The error that replaces an object's results names only one of the tenant's policies.
    let others = results.extract_if(.., |result| !query.includes(&result.policy));
    let cut = others.filter(|result| matches!(result.unreported(), Some(Unreported::OverLimit)));
    gaps.add_cut(cut.map(|result| result.namespace).filter(|namespace| policies.may_have_one_in(namespace)));
    if is_reported {
        policies.check(query, &results, gaps).await?;
    }
    Ok(results)
}

async fn reports(
    query: &Query<'_>,
    is_reported: bool,
    unread_kinds: &[String],
    gaps: &mut Gaps,
) -> anyhow::Result<Reports> {
    let list = async |namespaced, namespace| {
        let list = List { client: query.cluster.client(), kind: &Report::resource(namespaced), namespace };
        list.objects::<Report>(ListParams::default().labels(CollectionKeeper::SELECTOR)).await
    };
    let mut listed = list(true, query.namespace).await;
    if query.namespace.is_none() && listed.as_ref().is_err_and(is_forbidden) {
        let home = query.home();
        gaps.add(Reason::Forbidden, format!("you may not list the Reports of all namespaces, so this has only {home}"));
        listed = list(true, Some(home)).await;
    }
    let mut reports = Reports::default();
    match listed {
        Ok(listed) => listed.into_iter().for_each(|report| reports.add(report)),
        Err(error) if is_missing_kind(&error) => {
            if is_reported {
                gaps.add(Reason::NotFinished, "the cluster does not serve Reports yet");
            }
            return Ok(reports);
        }
        Err(error) => bail!("cannot list the Reports: {}", explain(&error)),
    }
    if query.namespace.is_some() && !reports.has_withheld() && unread_kinds.is_empty() {
        return Ok(reports);
    }
    match list(false, None).await {
        Ok(listed) => listed.into_iter().for_each(|report| reports.add(report)),
        // A withheld message says so itself.
        Err(error) if is_forbidden(&error) && query.namespace.is_some() => {
            gaps.add_all(Reason::UnreadKind, "audit cannot read these kinds for the cluster's policies", unread_kinds);
        }
        Err(error) if is_forbidden(&error) => {
            gaps.add(Reason::Forbidden, "you may not list ClusterReports, so cluster-scoped objects are missing");
        }
        Err(error) => bail!("cannot list the ClusterReports: {}", explain(&error)),
    }
    if let Some(namespace) = query.namespace {
        reports.retain_within(namespace, unread_kinds);
    }
    Ok(reports)
}

/// From the Lease, which also answers while every replica is down. A tenant may not read it, and asks a replica.
async fn audit_state(query: &Query<'_>) -> Result<Option<AuditState>, String> {
    let client = query.cluster.client();
    let lease = async {
        let Some(namespace) = status::controller::namespace(&client).await? else { return Ok(None) };
        Api::<Lease>::namespaced(client.clone(), &namespace).get_opt("witgate").await
    };
    let state = match lease.await {
        Ok(lease) => AuditState::of_lease(lease.as_ref()),
        Err(error) if is_forbidden(&error) => ask_replica(query).await.map_err(|error| error.to_string())?,
        Err(error) => return Err(explain(&error)),
    };
    Ok(state.map(|state| if let Some(namespace) = query.namespace { state.within(namespace) } else { state }))
}

async fn ask_replica(query: &Query<'_>) -> Result<Option<AuditState>, AskError> {
    let mut selection = Selection { audit: true, ..Selection::default() };
    Ok(ask(query.cluster, query.home(), async |asked| asked.next(&mut selection).await).await?.audit)
}

/// Says whether audit may be writing Reports.
fn add_gaps_of(state: Result<Option<AuditState>, String>, gaps: &mut Gaps) -> bool {
    const UNKNOWN: &str = "cannot tell whether audit is on and has finished";
    let older = || "the controller does not say; use the same version of witgate".to_owned();
    let AuditState { phase, unwritten, has_more_unwritten, .. } = match state.and_then(|state| state.ok_or_else(older))
    {
        Ok(state) => state,
        Err(cause) => {
            gaps.add(Reason::Unknown, format!("{UNKNOWN}: {cause}"));
            return true;
        }
    };
    let off = |cause| format!("{cause}, so any Reports are old; -f checks the objects without audit");
    match phase {
        Phase::Off => gaps.add(Reason::AuditOff, off("audit is switched off")),
        Phase::NoReports => gaps.add(Reason::AuditOff, off("the chart's audit.reports is false")),
        Phase::Stopped => gaps.add(Reason::Stale, "no replica of witgate holds the lease, so the results may be old"),
        Phase::Checking => {
            gaps.add(Reason::NotFinished, "audit has not finished checking the objects; try again later")
        }
        Phase::Current if has_more_unwritten => {
            gaps.add(Reason::NotFinished, "audit has many Reports still to write; try again later");
        }
        Phase::Current => {
            let message = "audit has not written its latest results for these; if that lasts, its log says why";
            gaps.add_all(Reason::NotFinished, message, unwritten.iter().map(|name| place(name)));
        }
    }
    !matches!(phase, Phase::Off | Phase::NoReports)
}
