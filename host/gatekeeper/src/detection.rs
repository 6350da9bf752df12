//! Whether Gatekeeper itself is installed, and the mode that follows. No tenant can forge the objects that show it.

use k8s_openapi::api::admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration};
use kube::api::ApiResource;
use serde_json::Value;
use witgate_controller::format::Mode;
use witgate_semantics::{kubernetes::items, objects::text};

use crate::translate::STATUS_GROUP;

pub(crate) const VALIDATION_WEBHOOK: &str = "validation.gatekeeper.sh";
pub(crate) const MUTATION_WEBHOOK: &str = "mutation.gatekeeper.sh";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct GatekeeperInstallation {
    /// The name of a webhook configuration of Gatekeeper's.
    pub(crate) webhook: Option<String>,
    /// Whether its Pods have left status objects, which are deleted with them.
    pub(crate) pods: bool,
}

impl GatekeeperInstallation {
    /// The mode, and a warning if the installation makes witgate do less than it otherwise would.
    pub(crate) fn mode(&self, chosen: Option<Mode>) -> (Mode, Option<String>) {
        let pods = self.pods.then(|| format!("the {STATUS_GROUP} objects of its Pods"));
        let webhook = self.webhook.as_ref().map(|name| format!("the webhook configuration {name}"));
        let (mode, found, effect) = match (chosen, webhook.or(pods.clone()), pods) {
            (None, Some(found), _) => (Mode::Observe, found, "only observes its kinds"),
            // Both would write each status for ever.
            (Some(Mode::Own), _, Some(found)) => (Mode::Enforce, found, "enforces its kinds and writes none of them"),
            (chosen, ..) => return (chosen.unwrap_or(Mode::Own), None),
        };
        let why = format!("Gatekeeper is installed (see {found}), so witgate {effect}");
        (mode, Some(format!("{why}; `witgate migrate check` gives the next step")))
    }
}

pub(crate) fn is_pod_status(resource: &ApiResource) -> bool {
    resource.group == STATUS_GROUP && ["ConstraintTemplatePodStatus", "MutatorPodStatus"].contains(&&*resource.kind)
}

pub(crate) fn webhook_resources() -> [ApiResource; 2] {
    [ApiResource::erase::<ValidatingWebhookConfiguration>(&()), ApiResource::erase::<MutatingWebhookConfiguration>(&())]
}

/// The entries of a webhook configuration by which Gatekeeper enforces.
pub(crate) fn entries(configuration: &Value) -> impl Iterator<Item = &Value> {
    items(&configuration["webhooks"])
        .filter(|entry| [VALIDATION_WEBHOOK, MUTATION_WEBHOOK].contains(&text(entry, "/name")))
}

pub(crate) fn is_sent(entry: &Value, operation: &str) -> bool {
    items(&entry["rules"]).flat_map(|rule| items(&rule["operations"])).any(|sent| sent == operation || sent == "*")
}

/// A webhook configuration's name, if it is Gatekeeper's.
pub(crate) fn name_if_gatekeepers(configuration: &Value) -> Option<String> {
    entries(configuration).next().map(|_| text(configuration, "/metadata/name").to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn witgate_owns_only_what_gatekeeper_would_not_write_too() {
        let modes = |webhook: bool, pods| {
            let installation = GatekeeperInstallation { webhook: webhook.then(String::new), pods };
            [None, Some(Mode::Observe), Some(Mode::Enforce), Some(Mode::Own)]
                .map(|chosen| installation.mode(chosen).0.name())
        };
        assert_eq!(modes(false, false), ["own", "observe", "enforce", "own"]);
        assert_eq!(modes(true, false), ["observe", "observe", "enforce", "own"]);
        assert_eq!(modes(false, true), ["observe", "observe", "enforce", "enforce"]);
    }
}
