//! Whether Gatekeeper itself is installed, and the mode that follows. No tenant can forge the signs.

use std::sync::Arc;

use k8s_openapi::api::admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration};
use kube::api::ApiResource;
use serde_json::Value;
use tokio::sync::Notify;
use witgate_cluster::{Account, Target, Watch};

use crate::{Mode, items, mirror::listed, text, translate::STATUS_GROUP};

pub(crate) const VALIDATION_WEBHOOK: &str = "validation.gatekeeper.sh";
pub(crate) const MUTATION_WEBHOOK: &str = "mutation.gatekeeper.sh";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Presence {
    /// The name of a webhook configuration of Gatekeeper's.
    pub(crate) webhook: Option<String>,
    /// Whether its Pods have left status objects, which are deleted with them.
    pub(crate) pods: bool,
}

impl Presence {
    /// The mode, and why it is less than was `chosen`.
    pub(crate) fn mode(&self, chosen: Option<Mode>) -> (Mode, Option<String>) {
        let pods = self.pods.then(|| format!("the {STATUS_GROUP} objects of its Pods"));
        let webhook = self.webhook.as_ref().map(|name| format!("the webhook configuration {name}"));
        let (mode, sign, effect) = match (chosen, webhook.or(pods.clone()), pods) {
            (None, Some(sign), _) => (Mode::Observe, sign, "only observes its kinds"),
            // Both would write each status for ever.
            (Some(Mode::Own), _, Some(sign)) => (Mode::Enforce, sign, "enforces its kinds and writes none of them"),
            (chosen, ..) => return (chosen.unwrap_or(Mode::Own), None),
        };
        let why = format!("Gatekeeper is installed (see {sign}), so witgate {effect}");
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
    items(&configuration["webhooks"]).filter(|own| [VALIDATION_WEBHOOK, MUTATION_WEBHOOK].contains(&text(own, "/name")))
}

pub(crate) fn is_sent(entry: &Value, operation: &str) -> bool {
    items(&entry["rules"]).flat_map(|rule| items(&rule["operations"])).any(|own| own == operation || own == "*")
}

/// A webhook configuration's name, if it is Gatekeeper's.
pub(crate) fn sign(configuration: &Value) -> Option<String> {
    entries(configuration).next().map(|_| text(configuration, "/metadata/name").to_owned())
}

pub(crate) struct Webhooks([Watch<Option<String>>; 2]);

impl Webhooks {
    pub(crate) fn new(account: &Account, wake: &Arc<Notify>) -> Self {
        Self(webhook_resources().map(|resource| {
            let (project, wake) = (|json: &str| sign(&serde_json::from_str(json).ok()?), wake.clone());
            Watch::spawn(account, Target::new(&resource, None), project, move |_| wake.notify_one())
        }))
    }

    pub(crate) fn listed(&self) -> Result<(), String> {
        self.0.iter().try_for_each(listed)
    }

    pub(crate) fn of_gatekeeper(&self) -> Option<String> {
        self.0.iter().flat_map(Watch::values).flatten().max()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn witgate_owns_only_what_gatekeeper_would_not_write_too() {
        let modes = |webhook: bool, pods| {
            let presence = Presence { webhook: webhook.then(String::new), pods };
            [None, Some(Mode::Observe), Some(Mode::Enforce), Some(Mode::Own)]
                .map(|chosen| presence.mode(chosen).0.name())
        };
        assert_eq!(modes(false, false), ["own", "observe", "enforce", "own"]);
        assert_eq!(modes(true, false), ["observe", "observe", "enforce", "own"]);
        assert_eq!(modes(false, true), ["observe", "observe", "enforce", "enforce"]);
    }
}
