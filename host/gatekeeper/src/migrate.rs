//! Says what would break or change if witgate took over from Gatekeeper, and what to do next. It only reads.

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::api::{
    admissionregistration::v1::ValidatingAdmissionPolicy, apps::v1::Deployment, core::v1::Namespace,
};
use kube::api::{ApiResource, ListParams};
use serde_json::Value;
use witgate_api::{
    model::{ObjectType, Point, Policy, Rule},
    resources::Operation,
};
use witgate_controller::{
    format::Mode,
    installation::{Installation, ReadError, arguments, list},
    migration::{Level, Report},
};
use witgate_evaluate::{Glob, PolicySet, SyncedKind};
use witgate_reconcile::definitions;
use witgate_semantics::{kubernetes::items, objects::text};

use crate::{
    Gatekeeper, NAME,
    definitions::ServedKind,
    id_of,
    kinds::{Group, TEMPLATE},
    loader::{LoadedObject, Loader},
    translate::{IGNORE_LABEL, STATUS_GROUP},
    watches::{self, GatekeeperInstallation, MUTATION_WEBHOOK, VALIDATION_WEBHOOK},
};

/// The chart's default, for a cluster where witgate is not installed yet.
const DEFAULT_EXEMPT: [&str; 2] = ["kube-system", "kube-node-lease"];

/// Flags of Gatekeeper's that have no equivalent, each with what happens instead.
const LOST_FLAGS: [(&str, &str); 7] = [
    ("mutation-annotations", "witgate does not annotate what it mutates"),
    ("enable-violation-export", "witgate exports no violations; audit writes reports instead"),
    ("disable-enforcementaction-validation", "witgate refuses a Constraint with an action of another name"),
    ("audit-from-cache", "witgate audits every kind that a policy matches, synced or not"),
    ("log-denies", "witgate's decision log has other field names; change what reads the log"),
    ("enable-generator-resource-expansion=false", "witgate applies every ExpansionTemplate"),
    ("enable-external-data=false", "witgate calls every Provider that a policy asks"),
];

struct Check<'a> {
    installation: &'a Installation,
    options: &'a Gatekeeper,
    report: Report,
}

pub(crate) async fn check(options: &Gatekeeper, installation: &Installation) -> Result<Report, ReadError> {
    let mut check = Check { installation, options, report: Report::new(NAME) };
    let (mut objects, mut pods) = (Vec::new(), false);
    for served in check.list(&definitions::resource(), ListParams::default()).await?.iter().filter_map(ServedKind::of) {
        if served.resource.group != STATUS_GROUP {
            objects.extend(check.list(&served.resource, ListParams::default()).await?);
        } else if watches::is_pod_status(&served.resource) {
            let statuses = check.list(&served.resource, ListParams::default()).await?;
            pods |= statuses.iter().any(|status| status["metadata"]["namespace"] == *options.namespace);
        }
    }
    let mut webhooks = Vec::new();
    for resource in watches::webhook_resources() {
        webhooks.extend(check.list(&resource, ListParams::default()).await?);
    }
    let found =
        GatekeeperInstallation { webhook: webhooks.iter().filter_map(watches::name_if_gatekeepers).max(), pods };

    let counted = check.check_objects(objects, &webhooks).await;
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
        Ok(objects.iter().map(|object| watches::parse(&object.to_string(), resource)).collect())
    }

    /// Returns a sentence that counts the objects.
    async fn check_objects(&mut self, mut objects: Vec<Value>, webhooks: &[Value]) -> String {
        let evaluator = &self.installation.evaluator;
        let loader = Loader::for_checks(evaluator, self.options);
        objects.sort_by_key(Group::of);
        let mut templates = HashMap::new();
        let mut policies = Vec::new();
        let mut synced = Vec::new();
        for object in &objects {
            let id = id_of(object);
            let Some(group) = Group::of(object) else {
                self.unsupported(id, "witgate does not serve this kind; audit writes reports instead of exports");
                continue;
            };
            let template = templates.get(&id.kind.to_lowercase()).map(Arc::as_ref);
            match loader.load(group, object, template).await {
                Err(fault) => self.unsupported(id, fault.message),
                Ok(LoadedObject::Template(template)) => drop(templates.insert(id.name, template)),
                Ok(LoadedObject::Policy(loaded)) => policies.push(loaded),
                Ok(LoadedObject::Settings(settings)) => {
                    if group == Group::Config {
                        self.check_config(object);
                    }
                    synced.extend(settings.synced);
                }
                Ok(LoadedObject::Provider(_)) => {
                    let fix = "have it trust the ca.crt of the Secret witgate-tls";
                    self.at_risk(id, format!("if it checks its callers, as Ratify does, {fix}"));
                }
            }
        }
        let entries: Vec<_> = webhooks.iter().flat_map(watches::webhook_entries).collect();
        if !entries.is_empty() {
            for loaded in &policies {
                self.check_new_requests(loaded.policy(), &entries);
            }
        }
        let declare =
            |kind: &ObjectType| SyncedKind { api_version: kind.api_version(), kind: kind.kind.clone(), gap: None };
        evaluator.synced_data().declare(synced.iter().map(declare).collect());
        for template in templates.values() {
            let is_used = policies.iter().any(|policy| policy.id().kind == template.model.kind);
            if is_used && let Some(gap) = template.gap(evaluator.synced_data()) {
                self.at_risk(template.code.id(), gap);
            }
        }
        for (id, cause) in PolicySet::new(policies, Vec::new(), Arc::default()).conflicts() {
            self.at_risk(id, format!("it is not in force: {cause}"));
        }
        let count = |wanted| objects.iter().filter(|object| Group::of(object) == Some(wanted)).count();
        let [templates, constraints, mutators] = [Group::Templates, Group::Constraints, Group::Mutations].map(count);
        let others = objects.len() - templates - constraints - mutators;
        format!(
            "Checked: templates {templates}, Constraints {constraints}, mutators {mutators}, other objects {others}."
        )
    }

    /// Notes a policy that would begin to act on requests that Gatekeeper's webhook `entries` are not sent.
    fn check_new_requests(&mut self, policy: &Policy, entries: &[&Value]) {
        let webhook = match policy.rule() {
            Some(Rule::Edit(_)) => MUTATION_WEBHOOK,
            None if policy.enforcement.actions(Point::Admission).next().is_some() => VALIDATION_WEBHOOK,
            _ => return,
        };
        let Some(entry) = entries.iter().find(|entry| entry["name"] == webhook) else {
            let risk = format!("Gatekeeper has no webhook {webhook}, so it acts on no request now");
            return self.at_risk(&policy.id, format!("{risk}; under witgate it would"));
        };
        for operation in [Operation::Delete, Operation::Connect] {
            if policy.admission_operations.contains(&operation) && !is_sent(entry, operation.name()) {
                let risk = format!("Gatekeeper is sent no {} requests", operation.name());
                self.at_risk(&policy.id, format!("{risk}; under witgate it would judge them"));
            }
        }
    }

    fn check_config(&mut self, config: &Value) {
        let id = id_of(config);
        if let Some(cause) = self.options.misplaced_config(config, &self.installation.namespace) {
            self.unsupported(&id, cause);
        }
        if items(&config["spec"]["validation"]["traces"]).next().is_some() {
            self.at_risk(&id, "spec.validation.traces has no effect; use `witgate decisions` and `witgate replay`");
        }
    }

    async fn check_installation(&mut self, webhooks: &[Value]) -> Result<(), ReadError> {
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
        for entry in webhooks.iter().flat_map(watches::webhook_entries) {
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
        for (lost, instead) in LOST_FLAGS {
            let (name, value) = lost.split_once('=').unwrap_or((lost, "true"));
            if flag(deployment, name).contains(&value) {
                self.at_risk(format!("--{lost}"), instead);
            }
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
                    let risk = format!("the ignore label would be refused there; {fix}");
                    self.at_risk(format!("--exempt-namespace{name}={value}"), risk);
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
        let is_checked =
            |name: &str| name != self.installation.namespace && !left_out.contains(&name) && !labelled.contains(&name);
        for name in exempt.iter().filter(|name| is_checked(name)) {
            let risk = "Gatekeeper judges requests there, and witgate would not";
            let fix = "take it out of webhook.exemptNamespaces to keep that";
            self.at_risk(format!("Namespace {name}"), format!("{risk}; {fix}"));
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
        let optional = [("DELETE", self.options.delete, "Delete"), ("CONNECT", self.options.connect, "Connect")];
        for (operation, is_on, value) in optional {
            if entry["name"] == VALIDATION_WEBHOOK && !is_on && is_sent(entry, operation) {
                let fix = format!("set gatekeeper.enable{value}Operations=true");
                self.unsupported(&about, format!("it judges {operation} requests; {fix}"));
            }
        }
    }
}

/// The values of a flag. A flag without a value is `true`.
fn flag<'a>(deployment: &'a Value, name: &str) -> Vec<&'a str> {
    let pairs = arguments(deployment).map(|argument| argument.split_once('=').unwrap_or((argument, "true")));
    pairs.filter(|(key, _)| key.trim_start_matches('-') == name).map(|(_, value)| value).collect()
}

fn is_sent(entry: &Value, operation: &str) -> bool {
    items(&entry["rules"]).flat_map(|rule| items(&rule["operations"])).any(|sent| sent == operation || sent == "*")
}
