//! Compares how Gatekeeper is set up with how witgate is.

use k8s_openapi::api::{
    admissionregistration::v1::ValidatingAdmissionPolicy, apps::v1::Deployment, core::v1::Namespace,
};
use kube::api::{ApiResource, ListParams};
use serde_json::Value;
use witgate_controller::installation::{ReadError, arguments};
use witgate_evaluate::Glob;
use witgate_semantics::{kubernetes::items, objects::text};

use super::Check;
use crate::{
    detection::{self, VALIDATION_WEBHOOK},
    id_of,
    kinds::TEMPLATE,
    translate::IGNORE_LABEL,
};

/// The chart's default, for a cluster where witgate is not installed yet.
const DEFAULT_EXEMPT: [&str; 2] = ["kube-system", "kube-node-lease"];

/// Flags of Gatekeeper's that have no equivalent, each with what happens instead.
const LOST_FLAGS: [(&str, &str); 5] = [
    ("mutation-annotations", "witgate does not annotate what it mutates"),
    ("enable-violation-export", "witgate exports no violations; audit writes reports instead"),
    ("disable-enforcementaction-validation", "witgate refuses a Constraint with an action of another name"),
    ("audit-from-cache", "witgate audits every kind that a policy matches, synced or not"),
    ("log-denies", "denials are in Events and in `witgate decisions`, and not in the log"),
];

/// Flags that switch off what is always on in witgate.
const LOST_SWITCHES: [(&str, &str); 2] = [
    ("enable-generator-resource-expansion", "witgate applies every ExpansionTemplate"),
    ("enable-external-data", "witgate calls every Provider that a policy asks"),
];

impl Check<'_> {
    pub(super) async fn check_installation(&mut self, webhooks: &[Value]) -> Result<(), ReadError> {
        let witgate = self.installation.deployment.as_ref();
        let exempt = witgate.map_or(DEFAULT_EXEMPT.into(), |deployment| flag(deployment, "exempt-namespace"));
        let exempt: Vec<_> = exempt.into_iter().map(str::to_owned).collect();
        let of_gatekeeper = ListParams::default().labels("gatekeeper.sh/system=yes");
        for deployment in self.list(&ApiResource::erase::<Deployment>(&()), of_gatekeeper).await? {
            self.check_flags(&deployment, &exempt);
        }
        let labelled =
            self.list(&ApiResource::erase::<Namespace>(&()), ListParams::default().labels(IGNORE_LABEL)).await?;
        let labelled: Vec<_> = labelled.iter().map(|namespace| text(namespace, "/metadata/name")).collect();
        let mut all_entries = webhooks.iter().flat_map(|configuration| items(&configuration["webhooks"]));
        let ours = all_entries.find(|entry| entry["name"] == "cluster-deny.validate.witgate.dev");
        let fails_closed = ours.is_none_or(|entry| entry["failurePolicy"] != "Ignore");
        for entry in webhooks.iter().flat_map(detection::entries) {
            self.check_webhook(entry, &exempt, fails_closed, &labelled);
        }
        for name in labelled.iter().filter(|name| fails_closed && !Glob::any_matches(&exempt, name)) {
            let risk = "its ignore label holds only while witgate answers; add it to webhook.exemptNamespaces";
            self.at_risk(format!("Namespace {name}"), format!("{risk} if it must work while witgate is down"));
        }
        for policy in self.list(&ApiResource::erase::<ValidatingAdmissionPolicy>(&()), ListParams::default()).await? {
            if items(&policy["metadata"]["ownerReferences"]).any(|owner| owner["kind"] == TEMPLATE.row.name) {
                let risk = "Gatekeeper generated it, and witgate will not update it";
                self.at_risk(id_of(&policy), format!("{risk}; delete it and its bindings once Gatekeeper is gone"));
            }
        }
        Ok(())
    }

    fn check_flags(&mut self, deployment: &Value, exempt: &[String]) {
        let options = self.options;
        let namespace = text(deployment, "/metadata/namespace");
        if namespace != options.namespace {
            self.unsupported(id_of(deployment), format!("set gatekeeper.namespace={namespace} in witgate's chart"));
        }
        for (name, instead) in LOST_FLAGS.into_iter().filter(|(name, _)| flag(deployment, name).contains(&"true")) {
            self.at_risk(format!("--{name}"), instead);
        }
        for (name, instead) in LOST_SWITCHES.into_iter().filter(|(name, _)| flag(deployment, name).contains(&"false")) {
            self.at_risk(format!("--{name}=false"), instead);
        }
        if flag(deployment, "enable-k8s-native-validation").contains(&"false") && !options.no_cel {
            self.at_risk("--enable-k8s-native-validation", "CEL would win over Rego; set gatekeeper.cel=false");
        }
        let allowed =
            Glob::list(&[&options.ignorable_namespaces[..], exempt, std::slice::from_ref(&options.namespace)].concat());
        for (name, before, after) in [("", "", ""), ("-prefix", "", "*"), ("-suffix", "*", "")] {
            for value in flag(deployment, &format!("exempt-namespace{name}")) {
                let pattern = format!("{before}{value}{after}");
                if !allowed.iter().any(|glob| glob.matches(&pattern)) {
                    let fix = format!("add {pattern:?} to gatekeeper.ignorableNamespaces");
                    self.at_risk(
                        format!("--exempt-namespace{name}={value}"),
                        format!("the ignore label would be refused there; {fix}"),
                    );
                }
            }
        }
    }

    fn check_webhook(&mut self, entry: &Value, exempt: &[String], fails_closed: bool, labelled: &[&str]) {
        let about = format!("webhook {}", text(entry, "/name"));
        if fails_closed && entry["failurePolicy"] == "Ignore" {
            let fix = "set webhook.failurePolicy=Ignore to keep that";
            self.at_risk(&about, format!("it lets requests in while it is down, and witgate refuses them; {fix}"));
        }
        let selector = &entry["namespaceSelector"];
        let is_by_name = |term: &&Value| term["key"] == "kubernetes.io/metadata.name" && term["operator"] == "NotIn";
        let (by_name, others): (Vec<_>, Vec<_>) = items(&selector["matchExpressions"]).partition(is_by_name);
        let left_out: Vec<_> =
            by_name.iter().flat_map(|term| items(&term["values"])).filter_map(Value::as_str).collect();
        for name in left_out.iter().filter(|name| !labelled.contains(name) && !Glob::any_matches(exempt, name)) {
            self.at_risk(format!("Namespace {name}"), "Gatekeeper leaves it out; add it to webhook.exemptNamespaces");
        }
        let is_checked = |name: &&String| {
            **name != self.installation.namespace
                && !left_out.contains(&name.as_str())
                && !labelled.contains(&name.as_str())
        };
        for name in exempt.iter().filter(is_checked) {
            let risk = "Gatekeeper judges requests there, and witgate would not";
            self.at_risk(
                format!("Namespace {name}"),
                format!("{risk}; take it out of webhook.exemptNamespaces to keep that"),
            );
        }
        let is_set = |field: &Value| field.as_object().is_some_and(|fields| !fields.is_empty());
        if others.iter().any(|term| term["key"] != IGNORE_LABEL)
            || is_set(&selector["matchLabels"])
            || is_set(&entry["objectSelector"])
            || items(&entry["matchConditions"]).next().is_some()
        {
            let fix = "say the same in the Constraints' match, the Config or a PolicyWaiver";
            self.at_risk(&about, format!("it has selectors or conditions of its own, which witgate's lack; {fix}"));
        }
        for (operation, is_on, value) in
            [("DELETE", self.options.delete, "Delete"), ("CONNECT", self.options.connect, "Connect")]
        {
            if entry["name"] == VALIDATION_WEBHOOK && !is_on && detection::is_sent(entry, operation) {
                self.unsupported(
                    &about,
                    format!("it judges {operation} requests; set gatekeeper.enable{value}Operations=true"),
                );
            }
        }
    }
}

/// The values of a flag. A flag without a value is `true`.
fn flag<'a>(deployment: &'a Value, name: &str) -> Vec<&'a str> {
    let pairs = arguments(deployment).map(|argument| argument.split_once('=').unwrap_or((argument, "true")));
    pairs.filter(|(key, _)| key.trim_start_matches('-') == name).map(|(_, value)| value).collect()
}
