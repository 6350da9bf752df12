//! Says what would break or change if witgate took over from Gatekeeper, and what to do next. It only reads.

mod installation;
mod objects;

use kube::api::{ApiResource, ListParams};
use serde_json::Value;
use witgate_controller::{
    installation::{Installation, ReadError, list},
    migration::Report,
};

use crate::{
    Gatekeeper, Mode, NAME,
    definitions::{self, Served},
    mirror::parse,
    presence::{self, Presence},
};

struct Check<'a> {
    installation: &'a Installation,
    options: &'a Gatekeeper,
    report: Report,
}

pub(crate) async fn check(options: &Gatekeeper, installation: &Installation) -> Result<Report, ReadError> {
    let mut check = Check { installation, options, report: Report::new(NAME) };
    let mut kinds = Vec::new();
    for served in check.list(&definitions::resource(), ListParams::default()).await?.iter().filter_map(Served::of) {
        if served.resource.group != crate::translate::STATUS_GROUP || presence::is_pod_status(&served.resource) {
            kinds.push((check.list(&served.resource, ListParams::default()).await?, served.resource));
        }
    }
    let mut webhooks = Vec::new();
    for resource in presence::webhook_resources() {
        webhooks.extend(check.list(&resource, ListParams::default()).await?);
    }
    let statuses = kinds.iter().filter(|(_, resource)| presence::is_pod_status(resource)).flat_map(|(all, _)| all);
    let pods = statuses.into_iter().any(|status| status["metadata"]["namespace"] == *options.namespace);
    let presence = Presence { webhook: webhooks.iter().filter_map(presence::sign).max(), pods };

    let counted = check.objects(&kinds, &webhooks).await;
    check.installation(&webhooks).await?;
    let (mode, _) = presence.mode(options.mode);
    let is_there = presence != Presence::default();
    let mut report = check.report;
    report.state.push(format!("Gatekeeper is {}installed.", if is_there { "" } else { "not " }));
    report.note_mode(installation, mode);
    report.state.push(counted);
    Ok(report.finish(next_step(installation, mode, is_there)))
}

fn next_step(installation: &Installation, mode: Mode, gatekeeper_is_there: bool) -> &'static str {
    match (mode, gatekeeper_is_there) {
        _ if installation.deployment.is_none() => "Install witgate's chart. Beside Gatekeeper, it only observes.",
        (Mode::Off, true) => "Upgrade witgate's chart with gatekeeper.mode=observe.",
        (Mode::Observe, true) => {
            "Once the metric witgate_audit_disagreements stays at 0, upgrade witgate's chart with gatekeeper.mode=enforce."
        }
        (_, true) => {
            "Delete Gatekeeper's webhook configurations and Deployments. Keep its CRDs, which hold the policies, and \
             the namespace of its Config."
        }
        (Mode::Own, false) => "None: witgate has taken over.",
        (Mode::Enforce, false) => "Upgrade witgate's chart with gatekeeper.mode=own.",
        (_, false) => "Nothing enforces Gatekeeper's kinds. Upgrade witgate's chart with gatekeeper.mode=own.",
    }
}

impl Check<'_> {
    async fn list(&self, resource: &ApiResource, params: ListParams) -> Result<Vec<Value>, ReadError> {
        let objects = list(&self.installation.cluster.client(), resource, &params).await?;
        Ok(objects.iter().map(|object| parse(&object.to_string(), resource)).collect())
    }
}
