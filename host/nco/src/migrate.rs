//! Says what would be created or changed if witgate took over, and what to do next. It only reads, and makes dry runs.

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::api::apps::v1::Deployment;
use kube::api::{ApiResource, ListParams};
use serde_json::Value;
use witgate_api::model::{Id, PROTECTED_KINDS};
use witgate_controller::{
    format::{ClusterFormat, Mode},
    installation::{self, Installation, ReadError},
    migration::{
        Level::{AtRisk, Unsupported},
        Report,
    },
    templating::{Differ, Difference, TemplateKinds},
};
use witgate_reconcile::{ObjectKey, Verb};
use witgate_semantics::kubernetes::{items, text};

use crate::{
    Nco, OPERATOR,
    config::{KINDS, Kind},
    detection::OperatorInstallation,
};

const NEVER_MADE: &str = "the operator has not made it. It makes nothing for a subject while any one template prints \
                          nothing or fails, and reads only the first YAML document. If it is not wanted, change the config";

struct Check<'a> {
    options: &'a Nco,
    report: Report,
    /// The objects that would be adopted as they are.
    unchanged: usize,
    /// The first config and subject that generate each object.
    sources: HashMap<ObjectKey, String>,
}

pub(crate) async fn check(options: &Nco, installation: &Installation) -> Result<Report, ReadError> {
    let Installation { cluster, evaluator, namespace, deployment } = installation;
    let client = cluster.client();
    let all = ListParams::default();
    let mode = deployment.is_some().then_some(OperatorInstallation::read(&client).await?.mode(options.mode).0);
    let mut check = Check { options, report: Report::new(OPERATOR), unchanged: 0, sources: HashMap::new() };

    let mut is_running = false;
    for deployment in installation::list(&client, &ApiResource::erase::<Deployment>(&()), &all).await? {
        if installation::containers(&deployment).any(|container| text(&container["image"]).contains(OPERATOR)) {
            check.operator(&deployment, mode);
            is_running |= deployment["spec"]["replicas"] != 0 || deployment["status"]["replicas"].as_u64() > Some(0);
        }
    }

    // The stored configs are left out: each is compared by itself, and none takes over the objects of another.
    let format: Arc<dyn ClusterFormat> = Arc::new(Nco { mode: Some(Mode::Off), ..options.clone() });
    let differ = Differ::new(cluster.clone(), evaluator.clone(), TemplateKinds::new(&[format]), namespace).await;
    // The dry runs need the ServiceAccount that the chart makes.
    let can_compare = mode.is_some_and(|mode| mode != Mode::Off);
    let mut configs = 0;
    for kind in &KINDS {
        for config in installation::list(&client, &kind.row.resource(), &all).await? {
            configs += 1;
            check.config(&differ, kind, &config, can_compare).await;
        }
    }

    let mut report = check.report;
    report.state.push(format!("The operator is {}running.", if is_running { "" } else { "not " }));
    report.note_mode(installation, mode.unwrap_or_default());
    report.state.push(if can_compare {
        format!("Configs: {configs}. Objects that would be adopted unchanged: {}.", check.unchanged)
    } else {
        format!("Configs: {configs}. Their objects are compared once witgate observes.")
    });
    Ok(report.finish(next_step(mode, is_running)))
}

fn next_step(mode: Option<Mode>, is_running: bool) -> &'static str {
    match mode {
        None => "Install witgate's chart, and check again. Beside the operator, it only observes.",
        Some(Mode::Off) => "Upgrade witgate's chart with nco.mode=observe, and check again.",
        _ if is_running => {
            "Stop the operator. Keep its CRDs and configs: deleting either while it runs deletes all that it generated."
        }
        Some(Mode::Own) => "None: witgate has taken over.",
        Some(_) => "Nothing repairs the generated objects. Upgrade witgate's chart with nco.mode=own.",
    }
}

impl Check<'_> {
    fn operator(&mut self, deployment: &Value, mode: Option<Mode>) {
        let mut variables = installation::containers(deployment).flat_map(|container| items(&container["env"]));
        // As Go's ParseBool.
        let is_true = |value: &Value| ["1", "t", "T", "true", "True", "TRUE"].iter().any(|word| value == word);
        let allows = variables.any(|env| env["name"] == "ALLOW_SYSTEM_NAMESPACES" && is_true(&env["value"]));
        if allows != self.options.system_namespaces {
            let fix = format!(
                "it differs in ALLOW_SYSTEM_NAMESPACES; set nco.allowSystemNamespaces={allows} in witgate's chart"
            );
            self.report.note(if mode.is_some() { Unsupported } else { AtRisk }, ObjectKey::of(deployment), fix);
        }
    }

    async fn config(&mut self, differ: &Differ, kind: &Kind, config: &Value, can_compare: bool) {
        let name = text(&config["metadata"]["name"]);
        let id = Id { kind: kind.row.name.to_owned(), namespace: None, name: name.to_owned() };
        if !config["metadata"]["deletionTimestamp"].is_null() {
            let risk = "it is being deleted; witgate lets it go, and leaves the objects that it has not adopted yet";
            return self.report.note(AtRisk, id, risk);
        }
        for warning in kind.warnings(&config["spec"]) {
            self.report.note(AtRisk, &id, warning);
        }
        let settings = self.options.config_settings();
        let template = match kind.check_selection(config).and_then(|()| kind.template(name, &config["spec"], &settings))
        {
            Ok(template) => template,
            Err(fault) => return self.report.note(Unsupported, id, fault),
        };
        let differences = match differ.load(template, None).await {
            Ok(loaded) if can_compare => differ.diff(&[loaded]).await,
            Ok(_) => Vec::new(),
            Err(problem) => vec![Difference::blocked(&id, problem)],
        };
        let is_kept = |key: &&ObjectKey| {
            PROTECTED_KINDS.iter().any(|(group, kind)| key.is(group, kind))
                && !self.options.deletable.contains(&key.kind)
        };
        if let Some(key) = differences.iter().filter_map(|difference| difference.object.as_ref()).find(is_kept) {
            let risk = format!("the operator deletes a {} that is no longer generated, and witgate keeps it", key.kind);
            self.report.note(AtRisk, &id, format!("{risk}; list the kind in nco.allowDeletionOf to have it deleted"));
        }
        for difference in differences {
            self.difference(difference);
        }
    }

    fn difference(&mut self, Difference { template, subject, object, preview }: Difference) {
        let source = subject.map_or(template.clone(), |subject| format!("{template} for {subject}"));
        let about = object.as_ref().map_or(source.clone(), |object| format!("{object} ({source})"));
        let first = object.map(|object| self.sources.entry(object).or_insert_with(|| source.clone()).clone());
        if let Some(first) = first.filter(|first| *first != source) {
            let risk = "witgate lets one of them keep it, and reports an error for the other; generate it once";
            return self.report.note(AtRisk, about, format!("{first} generates it too. {risk}"));
        }
        let why = preview.why.unwrap_or_default();
        let (level, message) = match preview.verb {
            Verb::Adopt if preview.changes.is_empty() => {
                self.unchanged += 1;
                return;
            }
            Verb::Create => (AtRisk, format!("witgate would create it: {NEVER_MADE}")),
            Verb::Adopt | Verb::Update | Verb::Recreate => {
                let fields: Vec<_> = preview.changes.iter().map(|change| change.path.as_str()).collect();
                (AtRisk, format!("witgate would change {}; `witgate diff` shows the values", fields.join(", ")))
            }
            Verb::Delete | Verb::Withdraw => (AtRisk, format!("witgate would delete it, since {why}")),
            Verb::Release | Verb::Wait => (AtRisk, format!("witgate would stop repairing it, since {why}")),
            Verb::Blocked => (Unsupported, why),
        };
        self.report.note(level, about, message);
    }
}
