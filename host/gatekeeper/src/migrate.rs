//! Says what would break or change if witgate took over from Gatekeeper, and what to do next. It only reads.

mod installation;
mod objects;

use kube::{
    Client,
    api::{ApiResource, ListParams},
};
use serde_json::Value;
use witgate_cluster::{
    Cluster,
    survey::{self, SurveyError},
};
use witgate_compat::migration::{Concern, Level, Report};
use witgate_evaluate::Evaluator;

use self::installation::Witgate;
use crate::{
    Mode,
    definitions::{self, Served},
    mirror::parse,
    presence::{self, Presence},
};

struct Check {
    client: Client,
    concerns: Vec<Concern>,
}

/// `namespace` is witgate's own, whether or not it is installed yet.
pub async fn check(cluster: &Cluster, evaluator: &Evaluator, namespace: &str) -> Result<Report, SurveyError> {
    let mut check = Check { client: cluster.client(), concerns: Vec::new() };
    let witgate = check.witgate(namespace).await?;
    let mut kinds = Vec::new();
    for served in check.list(&definitions::resource(), ListParams::default()).await?.iter().filter_map(Served::of) {
        if served.resource.group != witgate_compat::STATUS_GROUP || presence::is_pod_status(&served.resource) {
            kinds.push((check.list(&served.resource, ListParams::default()).await?, served.resource));
        }
    }
    let mut webhooks = Vec::new();
    for resource in presence::webhook_resources() {
        webhooks.extend(check.list(&resource, ListParams::default()).await?);
    }
    let statuses = kinds.iter().filter(|(_, resource)| presence::is_pod_status(resource)).flat_map(|(all, _)| all);
    let pods = statuses.into_iter().any(|status| status["metadata"]["namespace"] == *witgate.options.namespace);
    let presence = Presence { webhook: webhooks.iter().filter_map(presence::sign).max(), pods };

    let counted = check.objects(&kinds, &webhooks, evaluator, &witgate).await;
    check.installation(&webhooks, &witgate).await?;
    check.concerns.sort();
    check.concerns.dedup();
    let (mode, _) = presence.mode(witgate.options.mode);
    let is_there = presence != Presence::default();
    let state = vec![
        format!("Gatekeeper is {}installed.", if is_there { "" } else { "not " }),
        match witgate.is_installed {
            true => format!("witgate's mode for its kinds is {}.", mode.name()),
            false => format!("witgate is not installed in {namespace}."),
        },
        counted,
    ];
    let mut report = Report { product: "Gatekeeper", state, concerns: check.concerns, next_step: String::new() };
    next_step(&witgate, mode, is_there, report.is_blocked()).clone_into(&mut report.next_step);
    Ok(report)
}

fn next_step(witgate: &Witgate, mode: Mode, gatekeeper_is_there: bool, is_blocked: bool) -> &'static str {
    match (mode, gatekeeper_is_there) {
        _ if is_blocked => "Fix or remove what is unsupported, and check again.",
        _ if !witgate.is_installed => "Install witgate's chart. Beside Gatekeeper, it only observes.",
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

impl Check {
    fn note(&mut self, level: Level, about: impl ToString, message: impl ToString) {
        self.concerns.push(Concern { level, about: about.to_string(), message: message.to_string() });
    }

    async fn list(&self, resource: &ApiResource, params: ListParams) -> Result<Vec<Value>, SurveyError> {
        Ok(survey::list(&self.client, resource, &params)
            .await?
            .iter()
            .map(|object| parse(&object.to_string(), resource))
            .collect())
    }
}
