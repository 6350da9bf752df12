//! Says what would break or change if witgate took over from Gatekeeper, and what to do next. It only reads.

mod installation;
mod objects;

use kube::api::{ApiResource, ListParams};
use serde_json::Value;
use witgate_controller::{
    format::Mode,
    installation::{Installation, ReadError, list},
    migration::{Level, Report},
};

use crate::{
    Gatekeeper, NAME,
    definitions::{self, ServedKind},
    detection::{self, GatekeeperInstallation},
    watches::parse,
};

struct Check<'a> {
    installation: &'a Installation,
    options: &'a Gatekeeper,
    report: Report,
}

pub(crate) async fn check(options: &Gatekeeper, installation: &Installation) -> Result<Report, ReadError> {
    let mut check = Check { installation, options, report: Report::new(NAME) };
    let mut kinds = Vec::new();
    for served in check.list(&definitions::resource(), ListParams::default()).await?.iter().filter_map(ServedKind::of) {
        if served.resource.group != crate::translate::STATUS_GROUP || detection::is_pod_status(&served.resource) {
            kinds.push((check.list(&served.resource, ListParams::default()).await?, served.resource));
        }
    }
    let mut webhooks = Vec::new();
    for resource in detection::webhook_resources() {
        webhooks.extend(check.list(&resource, ListParams::default()).await?);
    }
    let mut statuses = kinds.iter().filter(|(_, resource)| detection::is_pod_status(resource)).flat_map(|(all, _)| all);
    let pods = statuses.any(|status| status["metadata"]["namespace"] == *options.namespace);
    let found =
        GatekeeperInstallation { webhook: webhooks.iter().filter_map(detection::name_if_gatekeepers).max(), pods };

    let counted = check.check_objects(&kinds, &webhooks).await;
    check.check_installation(&webhooks).await?;
    let (mode, _) = found.mode(options.mode);
    let is_there = found != GatekeeperInstallation::default();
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
    fn at_risk(&mut self, about: impl ToString, message: impl ToString) {
        self.report.note(Level::AtRisk, about, message);
    }

    fn unsupported(&mut self, about: impl ToString, message: impl ToString) {
        self.report.note(Level::Unsupported, about, message);
    }

    async fn list(&self, resource: &ApiResource, params: ListParams) -> Result<Vec<Value>, ReadError> {
        let objects = list(&self.installation.cluster.client(), resource, &params).await?;
        Ok(objects.iter().map(|object| parse(&object.to_string(), resource)).collect())
    }
}
